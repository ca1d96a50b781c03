"""A call under way for an MCP client: its progress, its questions, and its cancellation.

It runs in a task of its own, and the request follows its news. A cancellation may reach any replica, so it is a record
in the store. A call looks for that while it is slow, and once more before a side effect.
"""

import asyncio
import time
from collections.abc import Awaitable, Callable
from contextlib import suppress

import msgspec
from mcp import types
from mcp.shared.inbound import ERROR_CODE_HTTP_STATUS

from gateway.api.mcp_server import questions
from gateway.api.mcp_server.messages import Json, McpRequest, ProtocolError, WithdrawnError, notification
from gateway.common.tasks import uninterrupted
from gateway.errors import UnavailableError
from gateway.executor import Approval, Listing
from gateway.executor.calls import Answer, Decision, DirectSite, Question, ToolCall, WaitKind
from gateway.executor.pages import PageSize
from gateway.formatters import FormattedResult, OutputFormat
from gateway.store import Change
from gateway.toolspec import ToolError, ToolResult

CANCELLED = "mcp-cancelled"
POLL_SECONDS = 0.2

_PROGRESS_SECONDS = 0.5  # while a person decides. Clients give up on a call that they hear nothing of.
_PROGRESS_CHARS = 1000
_CANCELLATION_SECONDS = 60


class Progress(msgspec.Struct, omit_defaults=True):
    progress: float
    message: str
    total: float | None = None


class McpCall(DirectSite):
    def __init__(self, request: McpRequest) -> None:
        limits = request.services.config.limits
        super().__init__(request.policy, OutputFormat(request.output_format or "json"), PageSize(limits.result_chars))
        self.shows_apps = "apps" in request.client.abilities
        self.request = request
        self.own: Listing | None = None
        """A tool that is in no list, and whose permission has been checked."""
        self.cancellation: str | None = None
        """The name of the record that cancels it, once that is no longer its request's."""
        self._news: asyncio.Queue[Progress | Approval | None] = asyncio.Queue()
        self._began = time.time()
        self._waiting: set[str] = set()
        self._has_waited = False
        self._progress = -1.0
        self._offset = 0.0
        self._told_at = 0.0

    def start(self, work: Callable[["McpCall"], Awaitable[Json]]) -> None:
        self.ask_user = self._ask_user
        self._task = asyncio.create_task(self._run(work))

    async def next(self) -> Progress | Approval | Json | None:
        """Progress, a question for the client, or at last the result. None: nothing has happened for a moment."""
        timer = asyncio.get_running_loop().call_later(POLL_SECONDS, self._news.put_nowait, None)
        try:
            news = await self._news.get()
        finally:
            timer.cancel()
        if news is None and self._task.done():
            return self._task.result()
        if time.time() - self._began >= POLL_SECONDS:
            with suppress(UnavailableError):
                await self._check_wanted()
        if news is None and self._waiting and time.time() - self._told_at >= _PROGRESS_SECONDS:
            self._offset = self._progress + 2
            return self._advance(self._progress + 1, "Waiting for a person to answer.")
        return news

    async def stop(self) -> None:
        """Once this returns, nothing of the call runs or waits."""
        task = self._task
        if not task.done():
            task.cancel()
            await uninterrupted(asyncio.wait([task]))
        if not task.cancelled():
            task.exception()  # nobody may be left to hear of it
        # Both hold us, and a cycle is freed late.
        del self._task
        self.ask_user = None

    async def _run(self, work: Callable[["McpCall"], Awaitable[Json]]) -> Json:
        try:
            return await work(self)
        finally:
            self._news.put_nowait(None)

    async def _check_wanted(self) -> None:
        if await is_cancelled(self.request, self._began, self.cancellation):
            raise WithdrawnError

    def _advance(self, progress: float, message: str, total: float | None = None) -> Progress:
        self._progress = progress
        self._told_at = time.time()
        return Progress(progress, message, total)

    # What the executor asks of a site

    def own_tool(self, name: str) -> Listing | None:
        return self.own if self.own and self.own.name == name else None

    def awaiting_approval(self, approval: Approval) -> None:
        self._has_waited = True
        self._waiting.add(approval.call_id)
        self._news.put_nowait(None)

    def decided(self, call_id: str, kind: WaitKind, answer: Answer) -> None:
        self._waiting.discard(call_id)

    async def _ask_user(self, approval: Approval) -> Decision:
        self._has_waited = True
        async with questions.opened(self.request, approval):
            self._waiting.add(approval.call_id)
            self._news.put_nowait(approval)
            return await questions.decision(self.request, approval)

    def measured_progress(self, call_id: str, text: str, done: float | None, total: float | None) -> None:
        """The numbers must rise, so a tool's own go on from those of any wait before it."""
        text = text[:_PROGRESS_CHARS]
        if done is None or self._offset + done <= self._progress:
            self._news.put_nowait(self._advance(self._progress + 1, text))
        else:
            self._news.put_nowait(self._advance(self._offset + done, text, total and self._offset + total))

    async def before_side_effect(self, tool_name: str) -> None:
        if self._has_waited:
            await self._check_wanted()
        await super().before_side_effect(tool_name)


async def tell_progress(request: McpRequest, progress: Progress) -> None:
    token = (request.params.get("_meta") or {}).get("progressToken")
    if token is not None and request.send:
        params = {"progressToken": token, **msgspec.to_builtins(progress)}
        await request.send(notification("notifications/progress", params))


async def cancel(request: McpRequest, name: str) -> None:
    now = time.time()
    change = Change(request.home, even_when_full=True).put(name, b"%f" % now, expires=now + _CANCELLATION_SECONDS)
    await request.commit(change)


async def is_cancelled(request: McpRequest, began: float, name: str | None = None) -> bool:
    """Clients with no session may use an id again, so for them a cancellation from before it `began` does not count."""
    stored = await request.services.store.value(request.home, name or request.record_name(CANCELLED, request.id))
    return stored is not None and (bool(name or request.client.session) or float(stored) >= began)


def refusal_in(request: McpRequest, result: ToolResult) -> ProtocolError | None:
    """The error with which a server refused the request, where it did."""
    error = (result.mcp_content or {}).get("error")
    if error is None:
        return None
    status = 200
    if error["code"] == types.MISSING_REQUIRED_CLIENT_CAPABILITY and request.client.is_modern:
        status = ERROR_CODE_HTTP_STATUS[error["code"]]
    return ProtocolError(error["code"], str(result.error), error.get("data"), status=status)


async def offer_sign_in(call: McpCall, outcome: FormattedResult) -> Json:
    """Show the user where they must sign in, if the client can. Returns the links, for where no model reads them."""
    executor = call.request.services.executor
    if "url" in call.request.client.abilities:
        assert outcome.metadata
        subject = ToolCall(outcome.metadata.tool_name, {}, executor.context(call.policy))
        for link in outcome.sign_in:
            message = f"Sign in to {link.server}, and then try again."
            question = Question("sign_in", message=message, url=link.url, server=link.server)
            with suppress(ToolError):
                await executor.waits.ask(call, subject, question, call.awaiting_approval)
    return {"toolway/sign_in": msgspec.to_builtins(outcome.sign_in)}


async def failure_of(call: McpCall, outcome: FormattedResult) -> ProtocolError:
    """For a request whose result cannot be an error."""
    links = await offer_sign_in(call, outcome) if outcome.sign_in else None
    refusal = refusal_in(call.request, outcome.result)
    return refusal or ProtocolError(types.INTERNAL_ERROR, str(outcome.result.error), links)
