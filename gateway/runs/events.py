"""The events of a run's log, besides those of `gateway.events` that its client may be told of."""

import time
from collections.abc import Sequence
from typing import Any, ClassVar, get_args

import msgspec
from msgspec import Raw, Struct, field

import gateway.errors
from gateway.core.calls import Call
from gateway.core.messages import Message
from gateway.core.tokens import Usage
from gateway.dialects.base import Ending
from gateway.errors import ConflictError, GatewayError
from gateway.events import Event, Finished, Report, StopReason
from gateway.executor.calls import Answer
from gateway.records.ledger.carrying import Work


class Began(Struct):
    """A worker has taken a background run up."""

    kind: ClassVar = "began"


class Replied(Struct, kw_only=True):
    """The model has answered, which opens a step."""

    kind: ClassVar = "replied"
    message: Message
    calls: list[Call]
    clients_calls: list[str] = []
    """The ids of those that the client is to run."""
    upstream: str | None = None
    usage: Usage = {}
    """Of the whole run so far."""
    last_usage: Usage = {}
    extras: Message = {}
    """What the client gets of the reply besides its text and its calls, such as annotations."""
    cut_short: str | None = None
    """The finish reason, where the model was stopped."""
    stop_reason: StopReason | None = None
    """Set where this had to be the last step."""
    confirmed: dict[str, tuple[str, Answer]] = {}
    """In a step of the gateway's own, which makes calls that the user has confirmed: each one's wait and answer."""
    ignored: Sequence[str] = ()
    stop_sequence: str | None = None


class Started(Struct):
    """A call is about to do what may not be done twice."""

    kind: ClassVar = "started"
    call_id: str
    tool_name: str
    is_repeatable: bool


class Attached(Struct):
    """What the model gets of a result that has files. A stored report has lost them."""

    kind: ClassVar = "attached"
    call_id: str
    content: Any


class Stepped(Struct):
    """The open step is over, and on the tape."""

    kind: ClassVar = "stepped"
    is_idle: bool = False
    """An earlier step had each of its calls, with the same result. The model may be going round in circles."""


class Paused(Struct):
    """The worker has put the run down in good order: to wait for a person, or because its replica is stopping."""

    kind: ClassVar = "paused"
    is_waiting: bool = False


class StoredError(Struct):
    name: str
    """Of its class in `gateway.errors`."""
    message: str
    status: int
    code: str | None
    param: str | None

    @classmethod
    def of(cls, error: GatewayError) -> "StoredError":
        return cls(type(error).__name__, error.message, error.status, error.code, error.param)

    def error(self) -> GatewayError:
        kind: type[GatewayError] = getattr(gateway.errors, self.name, GatewayError)
        error = kind.__new__(kind)  # some classes word their own message, and this one is worded already
        GatewayError.__init__(error, self.message, param=self.param, code=self.code, status=self.status)
        return error


class Ended(Struct):
    """The last event. With neither an ending nor a failure, the run was cancelled."""

    kind: ClassVar = "ended"
    ending: Ending | None = None
    failure: StoredError | None = None
    usage: Usage = {}
    """Of a run with no `ending`: what its steps had used."""
    at: float = field(default_factory=time.time)

    def error(self) -> GatewayError | None:
        if self.failure:
            return self.failure.error()
        return None if self.ending else cancelled()

    def finished(self) -> Finished:
        """For a program: the last event of the turn, or else its error."""
        if error := self.error():
            raise error
        ending = self.ending
        assert ending
        report = ending.report or Report(None, 1, "answered", [])
        told = ending.ignored, ending.stop_sequence
        return Finished(ending.message, ending.reason, ending.usage, report, ending.last_usage, *told)


LogEvent = Event | Began | Replied | Started | Attached | Stepped | Paused | Ended

_BY_KIND = {each.kind: each for each in get_args(LogEvent)}


class EventBatch(Struct):
    """Events as they are stored."""

    model: str
    """The one that was answering."""
    seconds: float
    """That workers have spent on the run so far."""
    encoded: list[tuple[str, Raw]]
    work: Work | None = None
    """What the ledger has yet to be given."""

    def events(self) -> list[LogEvent]:
        return [msgspec.json.decode(raw, type=_BY_KIND[kind]) for kind, raw in self.encoded]


def cancelled() -> GatewayError:
    return ConflictError("The turn was cancelled.", code="cancelled")
