"""The record of a request while it is being made. Use each activity in a `with`, and fill in what becomes known.

A turn or a call joins the request that its task works for. Outside any request, it gets a record of its own.
"""

import asyncio
import time
from collections.abc import Mapping
from contextvars import ContextVar
from time import monotonic
from typing import TYPE_CHECKING, Any, Literal, Self

from msgspec import Struct

from gateway.core.tokens import Usage
from gateway.errors import GatewayError

if TYPE_CHECKING:
    from gateway.records.ledger.carrying import CarriedWork
    from gateway.records.ledger.rows import AuditEvent
    from gateway.records.recorder import Recorder

request_id: ContextVar[str | None] = ContextVar("request_id", default=None)
current_request: ContextVar["RequestActivity | None"] = ContextVar("current_request", default=None)
"""For the code that learns who is asking, and for what."""

ToolOutcome = Literal["ok", "cached", "failed", "denied", "refused", "cancelled", "waiting", "unfinished"]
"""`denied`: unknown, not permitted, or stopped by a hook or its schema. `refused`: not approved.
`waiting`: a background run has put it down until a person decides.
`unfinished`: it has side effects and is under way, or its process died before it ended."""

POLLED = ("/health", "/ready", "/metrics", "/dashboard", "/chat")
"""The routes that a probe, a scraper or an open dashboard reads every few seconds, and the chat's scripts."""


class Activity(Struct, eq=False):
    recorder: "Recorder"
    started: float = 0.0
    """By the monotonic clock."""
    seconds: float = 0.0
    error: str | None = None
    """An error's code or type, or `cancelled`. A provider may have chosen it, so it is no bounded label."""
    error_status: int = 0
    """The HTTP status that goes with the error, if any does."""
    message: str | None = None
    """The error in words. It may quote a user, so it is for the ledger, and not for logs or spans."""
    trace: Any = None
    """For the tracer's own use."""

    def fail(self, error: BaseException) -> None:
        if isinstance(error, GatewayError):
            self.error = error.code or error.type
            self.error_status = error.status
            self.message = error.message
        elif isinstance(error, asyncio.CancelledError | GeneratorExit):
            self.error = "cancelled"
        else:
            self.error = type(error).__name__

    def fail_as(self, other: "Activity") -> None:
        self.error = other.error
        self.error_status = other.error_status
        self.message = other.message


class RequestActivity(Activity, kw_only=True):
    id: str
    method: str
    """Empty for work outside any HTTP request."""
    headers: Mapping[str, str]
    """Names are in lower case. They hold the caller's credentials."""
    began: float = 0.0
    """In seconds since 1970."""
    path: str = ""
    """It is never recorded, since it may name a user."""
    route: str = ""
    """The path's template; empty where none matched."""
    status: int = 0
    """0 where the client left before any reply."""
    key: str | None = None
    user: str | None = None
    roles: tuple[str, ...] = ()
    session_id: str | None = None
    model: str | None = None
    """As the client named it. It is known even where the request is refused before its turn."""
    change: Any = None
    """What the audit trail may show of a request that changes something. It holds no secret."""
    concerns: tuple[str, str] | None = None
    """The key and the user whose things it changes. Its path may tell of them, so its event is erased with them."""

    turn: "TurnActivity | None" = None
    model_calls: list["ModelActivity"] = []
    tool_calls: list["AuditEvent"] = []
    running: int = 0
    """Itself and its parts. A call may outlast the reply, and the ledger waits for it."""
    last_end: float = 0.0
    """When the last of them ended, by the monotonic clock."""

    is_continued: bool = False
    """It has made a background run, whose work joins its row in the ledger."""
    continues: "CarriedWork | None" = None
    """Set where this is a worker's stretch of such a run."""

    def __enter__(self) -> Self:
        self.began = time.time()
        self.started = monotonic()
        self.running = 1
        if self.recorder.spans:
            self.recorder.spans.began(self)
        return self

    def __exit__(self, _: object, error: BaseException | None, __: object) -> None:
        self.recorder.end(self, self, error)


class RequestPart(Activity, kw_only=True):
    """A turn or a call."""

    key: str
    user: str | None = None
    session_id: str | None = None
    request: RequestActivity | None = None
    """Only while it runs."""

    def __enter__(self) -> Self:
        self.started = monotonic()
        request = current_request.get()
        if request is None or not request.running:
            request = self._own_request()
        self.request = request
        request.running += 1
        if isinstance(self, TurnActivity) and not (request.turn and request.turn.request):  # a tool may take a turn
            request.turn = self
        if self.recorder.spans:
            self.recorder.spans.began(self)
        return self

    def __exit__(self, _: object, error: BaseException | None, __: object) -> None:
        request = self.request
        assert request
        self.request = None
        self.recorder.end(self, request, error)

    def _own_request(self) -> RequestActivity:
        request = RequestActivity(self.recorder, self.started, id=request_id.get() or "", method="", headers={})
        request.began = time.time()
        request.key = self.key
        request.user = self.user
        request.session_id = self.session_id
        current_request.set(request)
        return request


class TurnActivity(RequestPart, kw_only=True):
    model: str
    """As the client named it: an agent, or any text at all."""
    is_agent: bool
    mode: str
    usage: Usage
    """Summed over the steps. Empty where a relayed reply reported none, and no budget called for an estimate."""
    last_call: "ModelActivity | None" = None
    """The latest that a model answered."""

    def end_with(self, call: "ModelActivity | None") -> None:
        """A relayed reply may hold the provider's error. Nothing is raised then, but the turn has failed."""
        self.last_call = call
        if call and call.error and self.mode == "standard":
            self.fail_as(call)


class ModelActivity(RequestPart, kw_only=True):
    """One try at one upstream."""

    operation: str = "chat"
    """`relay` for another path, such as `embeddings`."""
    upstream: str
    provider: str = ""
    """As OpenTelemetry names it, or else the upstream's name."""
    model: str
    """The one that this upstream was asked for."""
    is_fallback: bool = False
    response_id: str | None = None
    response_model: str | None = None
    """The one that the provider says has answered."""
    first_output: float | None = None
    """Seconds until the first event of a streamed reply."""
    status: int | None = None
    """Of the provider's reply."""
    provider_request_id: str | None = None
    usage: Usage | None = None
    is_estimate: bool = False
    """The provider did not report all of the usage."""
    usd: float | None = None
    saved_usd: float | None = None
    """By the provider's prompt cache."""
    finish_reason: str | None = None
    prompt: str | None = None
    """With `answer`, only where the recorder `keeps_content`."""
    answer: str | None = None

    def output_began(self) -> None:
        self.first_output = monotonic() - self.started


class ToolActivity(RequestPart, kw_only=True):
    tool: str | None
    """None where the name is not a registered tool's."""
    call_id: str
    success: bool = False
    cached: bool = False
    asked_for: str = ""
    """The name that was called, registered or not."""
    arguments: Any = None
    """As the caller gave them, before any hook."""
    admitted: bool = False
    """It passed every check, so it ran or came from the cache."""
    has_started_effect: bool = False
    waited: float = 0.0
    """Seconds spent waiting for a person."""
    seconds_before: float = 0.0
    """Those of them that passed before this try at the call, while its run was put down."""
    is_parked: bool = False
    was_cut_short: bool = False
    """An earlier try started its side effect and never ended, and this one does not run it."""
    approved: bool | None = None
    approver: str | None = None
    approver_key: str | None = None
    """Where the approver is a person: the key whose user they are."""
    confirmed: bool | None = None
    is_prefetch: bool = False
    reason: str | None = None
    event_id: str | None = None
    """Of its row in the audit trail. Every try at a background run's call has the same."""
    event: "AuditEvent | None" = None
    """That row, once the call has ended."""

    @property
    def outcome(self) -> ToolOutcome:
        if self.was_cut_short:
            return "unfinished"
        if self.error == "cancelled":
            return "cancelled"
        if self.is_parked:
            return "waiting"
        if self.success:
            return "cached" if self.cached else "ok"
        if self.approved is False:
            return "refused"
        return "failed" if self.admitted or self.error else "denied"
