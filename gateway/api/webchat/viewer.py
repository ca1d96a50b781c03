"""What one caller is shown of a session's calls, files, sources and questions."""

from collections.abc import Iterator
from contextlib import suppress
from typing import Any

import msgspec

from gateway.api.approvals import is_own, may_answer
from gateway.api.request import ApiRequest
from gateway.api.webchat import pictures
from gateway.api.webchat.turns import ChatCall, ChatFile, ChatSource, ChatStep, ChatWait
from gateway.common.words import in_words, spelt_out
from gateway.core.encoding import text_or_json
from gateway.errors import NotFoundError
from gateway.events import CitedSource
from gateway.executor import Approval, passage_links
from gateway.executor.guards import NOT_APPROVED, NOT_CONFIRMED
from gateway.identity import Policy, Principal
from gateway.session import Session
from gateway.session.records import CallRecord, FileRecord

_LONGEST_DETAIL = 20_000


class ChatViewer:
    def __init__(self, request: ApiRequest, owner: Principal, session: Session) -> None:
        """`owner` is the caller, or the key whose session an admin is reading."""
        services = request.services
        self.session = session
        self.sees_details = request.principal.proof != "token"
        self.policy = Policy(owner, session, keyring=services.access.keyring)
        self.policy.user = session.record.user or owner.user
        self.policy.context = session.record.context
        self.policy.workspaces = session.workspace.parent.parent
        self._request = request
        self._executor = services.executor
        self._links = services.links

    # Steps

    def step(self, tool_name: str, arguments: Any) -> ChatStep:
        step = ChatStep(self._executor.title_of(self.policy, tool_name), "running")
        if self.sees_details:
            step.call = ChatCall(tool_name, _as_json(arguments)[:_LONGEST_DETAIL])
        return step

    def end_step(self, step: ChatStep, call: CallRecord, result: str) -> None:
        if call.success:
            step.state = "done"
        elif (call.error or "").startswith((NOT_CONFIRMED, NOT_APPROVED)):
            step.state = "refused"
        else:
            step.state = "failed"
        step.title = self._executor.title_of(self.policy, call.tool_name)  # the model may have named `call_tool`
        step.progress = ""
        if step.call:
            step.call.tool_name = call.tool_name
            step.call.result = result[:_LONGEST_DETAIL]
            step.call.cached = call.cached
            step.call.elapsed_ms = call.elapsed_ms

    # Links. They are paths, since a page may reach the gateway by another address than its `public_url`.

    def file(self, made: FileRecord) -> ChatFile:
        """As it is now."""
        link = self._path_of(self._links.url(self.policy, made.path))
        return ChatFile(made.path, link, made.media_type in pictures.TYPES, made.size)

    def picture(self, entry_id: int, index: int) -> str | None:
        return self._path_of(pictures.link_to(self._links, self.policy, entry_id, index))

    def source(self, cited: CitedSource) -> ChatSource:
        link: str | None = cited.url
        if f"{passage_links.PATH}?ticket=" in cited.url or cited.url == cited.passage_url:  # it may have expired
            url = passage_links.link_to(self._links, self.policy, cited.collection, cited.doc_id, cited.label)
            link = self._path_of(url)
        return ChatSource(cited.label, cited.title or cited.doc_id, link, cited.page, cited.heading)

    def _path_of(self, url: str | None) -> str | None:
        return url and url.removeprefix(self._links.base)

    # Waits

    async def wait(self, approval: Approval) -> ChatWait:
        request = self._request
        title = self._executor.title_of(self.policy, approval.tool_name)
        wait = ChatWait(id=approval.id, kind=approval.kind, title=title, server=approval.server)
        if approval.kind == "approval":
            wait.may_refuse = request.principal.approver and request.principal.key.may_approve(approval.tool_name)
            wait.may_agree = wait.may_refuse and not is_own(request, approval)
        else:
            with suppress(NotFoundError):  # it has just been answered
                wait.may_refuse = await may_answer(request, await request.services.approvals.find(approval.id))
            wait.may_agree = wait.may_refuse
            wait.message = approval.message
            wait.requested_schema = approval.requested_schema
            wait.url = approval.url
        if approval.kind in ("approval", "confirmation") and (wait.may_refuse or self.sees_details):
            wait.fields = list(_fields_of(approval.arguments, []))
            wait.untrusted = approval.caused_by.tool_name if approval.caused_by else None
        return wait


def _fields_of(value: Any, path: list[str]) -> Iterator[tuple[str, str]]:
    """Numbers are written here, since JavaScript would round a long one."""
    if isinstance(value, dict) and (value or not path):
        for name, each in value.items():
            is_request_body = not path and name == "body" and isinstance(each, dict) and not each.keys() & value.keys()
            yield from _fields_of(each, path if is_request_body else [*path, in_words(name)])
    elif isinstance(value, list) and value:
        for number, each in enumerate(value, 1):
            yield from _fields_of(each, [*path, str(number)])
    else:
        yield spelt_out(" › ".join(path)), spelt_out(text_or_json(value))


def _as_json(arguments: Any) -> str:
    text = text_or_json(arguments)
    with suppress(msgspec.DecodeError):
        text = msgspec.json.format(text)
    return spelt_out(text)
