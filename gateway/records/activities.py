"""What is reported: a request, the turn in it, that turn's model calls and tool calls, and a person's decisions."""

import asyncio
from collections.abc import Mapping, Sequence
from contextvars import ContextVar
from dataclasses import dataclass
from time import monotonic
from typing import Any, Literal, Self

from gateway.core.tokens import Usage
from gateway.errors import GatewayError

request_id: ContextVar[str | None] = ContextVar("request_id", default=None)
current_request: ContextVar["RequestActivity | None"] = ContextVar("current_request", default=None)
"""For the code that learns who is asking, and for what."""

ToolOutcome = Literal["ok", "cached", "failed", "denied", "refused", "cancelled", "waiting"]
"""`denied`: unknown, not permitted, or stopped by a hook or its schema. `refused`: not approved.
`waiting`: a background turn has put it down until a person decides, and then makes it again."""


def polls(method: str, route: str) -> bool:
    """Whether a request is of the kind that a probe, a scraper or an open dashboard sends every few seconds."""
    return method == "GET" and route.startswith(("/health", "/ready", "/metrics", "/dashboard"))


class Observer:
    """`began` and `ended` are called on the event loop, in the task that works. They must be quick, and not raise."""

    def began(self, activity: "Activity") -> None:
        """Only the fields that are known beforehand are set."""

    def ended(self, activity: "Activity") -> None:
        """Observers hear of an end in the reverse of their order."""

    async def save(self) -> None:
        """Return once what has been reported is on disk, or once it is clear that it cannot be. Never raise."""


@dataclass(slots=True)
class Activity:
    """Use it in a `with`, and fill in its fields as they become known."""

    observers: Sequence[Observer]
    started: float = 0.0
    seconds: float = 0.0
    error: str | None = None
    """An error's code or type, or `cancelled`. A provider may have chosen it, so it is no bounded label."""
    error_status: int = 0
    """The HTTP status that goes with the error, if any does."""
    message: str | None = None
    """The error in words. It may quote a user, so it is for the ledger, and not for logs or spans."""
    trace: Any = None
    """For the tracer's own use."""
    draft: Any = None
    """For the ledger's own use."""

    def fail(self, error: GatewayError) -> None:
        self.error, self.error_status, self.message = error.code or error.type, error.status, error.message

    async def save(self) -> None:
        for observer in self.observers:
            await observer.save()

    def __enter__(self) -> Self:
        self.started = monotonic()
        for observer in self.observers:
            observer.began(self)
        return self

    def __exit__(self, _: object, error: BaseException | None, __: object) -> None:
        self.seconds = monotonic() - self.started
        if isinstance(error, GatewayError):
            self.fail(error)
        elif error:
            is_cancelled = isinstance(error, asyncio.CancelledError | GeneratorExit)
            self.error = "cancelled" if is_cancelled else type(error).__name__
        for observer in reversed(self.observers):
            observer.ended(self)


@dataclass(slots=True, kw_only=True)
class RequestActivity(Activity):
    id: str
    method: str
    headers: Mapping[str, str]
    """Names are in lower case. They hold the caller's credentials."""
    route: str = ""
    """The path's template; empty where none matched."""
    status: int = 0
    """0 where the client left before any reply."""
    key: str | None = None
    user: str | None = None
    session_id: str | None = None
    model: str | None = None
    """As the client named it. It is known even where the request is refused before its turn."""
    turn: "TurnActivity | None" = None
    change: Any = None
    """What the audit trail may show of a request that changes something. It holds no secret."""


@dataclass(slots=True, kw_only=True)
class TurnActivity(Activity):
    key: str
    user: str | None = None
    model: str
    """As the client named it: an agent, or any text at all."""
    is_agent: bool
    mode: str
    session_id: str | None
    usage: Usage
    """Summed over the steps. Empty where a relayed reply reported none, and no budget called for an estimate."""
    last_call: "ModelActivity | None" = None
    """The latest that a model answered."""

    def end_with(self, call: "ModelActivity | None") -> None:
        """A relayed reply may hold the provider's error. Nothing is raised then, but the turn has failed."""
        self.last_call = call
        if call and call.error and self.mode == "standard":
            self.error, self.error_status, self.message = call.error, call.error_status, call.message


@dataclass(slots=True, kw_only=True)
class ModelActivity(Activity):
    """One try at one upstream."""

    key: str
    operation: str = "chat"
    """`relay` for another path, such as `embeddings`."""
    upstream: str
    provider: str = ""
    """As OpenTelemetry names it, or else the upstream's name."""
    model: str
    """The one that this upstream was asked for."""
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
    wants_content: bool = False
    """An observer sets this at the beginning, to be given `prompt` and `answer`."""
    prompt: str | None = None
    answer: str | None = None

    def output_began(self) -> None:
        self.first_output = monotonic() - self.started


@dataclass(slots=True, kw_only=True)
class ToolActivity(Activity):
    key: str
    tool: str | None
    """None where the name is not a registered tool's."""
    call_id: str
    success: bool = False
    cached: bool = False
    asked_for: str = ""
    """The name that was called, registered or not."""
    arguments: Any = None
    """As the caller gave them, before any hook."""
    user: str | None = None
    session_id: str | None = None
    has_side_effects: bool = False
    admitted: bool = False
    """It passed every check, so it ran or came from the cache."""
    waited: float = 0.0
    """Seconds spent waiting for a person."""
    is_parked: bool = False
    approved: bool | None = None
    approver: str | None = None
    reason: str | None = None
    event_id: str | None = None
    """For the ledger's own use."""

    @property
    def outcome(self) -> ToolOutcome:
        if self.error == "cancelled":
            return "cancelled"
        if self.is_parked:
            return "waiting"
        if self.success:
            return "cached" if self.cached else "ok"
        if self.approved is False:
            return "refused"
        return "failed" if self.admitted or self.error else "denied"


@dataclass(slots=True, kw_only=True)
class DecisionActivity(Activity):
    """An approval was decided. `key` and `user` are those of the call that was waiting."""

    key: str
    user: str | None
    session_id: str | None
    tool: str
    call_id: str
    arguments: Any
    approved: bool
    approver: str | None
    """None where time ran out."""
    reason: str | None

    async def report(self) -> None:
        with self:
            pass
        await self.save()
