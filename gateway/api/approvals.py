"""Calls that wait for a person."""

from typing import Any

from litestar import Router, get, post
from litestar.params import FromPath
from msgspec import Struct, structs

from gateway.api.request import ApiRequest
from gateway.errors import ForbiddenError
from gateway.executor import Approval
from gateway.executor.calls import Decision, Wait, asks_the_user
from gateway.executor.waits import is_the_callers


class ApprovalList(Struct):
    approvals: list[Approval]
    """All that wait for the approver's tools, of every key, oldest first."""


class ApprovalInFull(Approval, kw_only=True):
    messages: list[dict[str, Any]]
    """The latest 20 messages before the call, as text, each cut to 4,000 characters."""


class Decided(Struct):
    id: str
    """The approval's id."""
    approve: bool
    """The decision that was recorded."""


@get("/")
async def list_approvals(request: ApiRequest) -> ApprovalList:
    """What is waiting, on every replica, oldest first."""
    return ApprovalList(await pending_for(request))


@get("/{approval_id:str}")
async def read_approval(request: ApiRequest, approval_id: FromPath[str]) -> ApprovalInFull:
    """A call that is waiting. An approver also gets the conversation that led to it."""
    approvals = request.services.approvals
    approval = await _theirs_to_decide(request, approval_id)
    return ApprovalInFull(**structs.asdict(approval), messages=await approvals.conversation(approval_id))


@post("/{approval_id:str}", status_code=200, body=Decision)
async def decide_approval(request: ApiRequest, approval_id: FromPath[str]) -> Decided:
    """Approve or refuse a call. The model reads the reason for a refusal. An `approval` needs an approver. Any other
    kind is for the caller that made the call, or for the key that acts for its user."""
    approval = await _theirs_to_decide(request, approval_id)
    decision = await request.parse(Decision)
    principal = request.principal
    person = principal.person.user if principal.person else None
    if approval.kind != "approval":
        if approval.key == principal.key.name:  # an admin who chats as another key answers under their own name
            person = approval.user
    elif decision.approve and is_own(request, approval):
        raise ForbiddenError("Nobody approves their own call. Another approver must decide it.", code="own_call")
    await request.services.approvals.decide(
        approval_id,
        decision.approve,
        decision.reason,
        by=person or principal.name,
        with_key=principal.key.name if person else None,
        content=decision.content,
    )
    return Decided(approval_id, decision.approve)


async def pending_for(request: ApiRequest) -> list[Approval]:
    request.principal.require_approver()
    key = request.principal.key
    return [each for each in await request.services.approvals.pending() if key.may_approve(each.tool_name)]


def is_own(request: ApiRequest, approval: Approval) -> bool:
    return request.principal.made_the_call(approval.key, approval.user, request.services.access.keyring)


async def may_answer(request: ApiRequest, wait: Wait) -> bool:
    """A question to the user. An admin who has sent a message as another key is the user of that one turn."""
    principal = request.principal
    if is_the_callers(wait, principal):
        return True
    if not (principal.admin and wait.approval.response_id):
        return False
    feed = await request.services.runs.find(wait.approval.response_id)
    return feed is not None and feed.task.asked_by.operator == principal.key.account


async def _theirs_to_decide(request: ApiRequest, approval_id: str) -> Approval:
    if asks_the_user(approval_id):
        wait = await request.services.approvals.find(approval_id)
        if not await may_answer(request, wait):
            raise ForbiddenError("This asks the user, so only the caller that made the call can answer it.")
        return wait.approval
    request.principal.require_approver()
    approval = await request.services.approvals.get(approval_id)
    if not request.principal.key.may_approve(approval.tool_name):
        raise ForbiddenError(f"{request.principal.key.label} is not an approver of this call's tool.")
    return approval


router = Router("/api/approvals", route_handlers=[list_approvals, read_approval, decide_approval], tags=["approvals"])
