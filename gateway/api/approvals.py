"""Calls that wait for a person."""

from typing import Any

from litestar import Router, get, post
from litestar.params import FromPath
from msgspec import Struct, structs

from gateway.api.request import ApiRequest
from gateway.executor import Approval
from gateway.executor.waits import Decision


class ApprovalList(Struct):
    approvals: list[Approval]
    """All that wait, of every key, oldest first."""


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
    request.principal.require_approver()
    return ApprovalList(await request.services.approvals.pending())


@get("/{approval_id:str}")
async def read_approval(request: ApiRequest, approval_id: FromPath[str]) -> ApprovalInFull:
    """A call that is waiting, with the conversation that led to it."""
    request.principal.require_approver()
    approvals = request.services.approvals
    approval = await approvals.get(approval_id)
    return ApprovalInFull(**structs.asdict(approval), messages=await approvals.conversation(approval_id))


@post("/{approval_id:str}", status_code=200, body=Decision)
async def decide_approval(request: ApiRequest, approval_id: FromPath[str]) -> Decided:
    """Approve or refuse a call. The model reads the reason for a refusal."""
    request.principal.require_approver()
    decision = await request.parse(Decision)
    await request.services.approvals.decide(
        approval_id, decision.approve, decision.reason, by=request.principal.key.name
    )
    return Decided(approval_id, decision.approve)


router = Router("/api/approvals", route_handlers=[list_approvals, read_approval, decide_approval], tags=["approvals"])
