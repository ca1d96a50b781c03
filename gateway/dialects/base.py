"""What a dialect must do."""

from abc import ABC, abstractmethod
from collections.abc import Mapping, Sequence
from typing import Any

import msgspec
from msgspec import Struct

from gateway.core.ask import Ask
from gateway.core.messages import Message
from gateway.core.prompt import Prompt
from gateway.core.tokens import Usage, usage_of
from gateway.dialects.cures import Body, Remedy
from gateway.dialects.reading import IncomingReply
from gateway.errors import GatewayError, SideEffectError
from gateway.events import Event, Finished, Report, ToolReturned


class Destination(Struct, frozen=True):
    """What a dialect needs to know of the model that it writes to."""

    model: str
    window: int


class TurnFacts(Struct, frozen=True, array_like=True):
    """What a reply says of its turn, whatever the model does."""

    id: str
    created_at: float
    ignored: Sequence[str] = ()


class Ending(Struct, frozen=True, array_like=True):
    message: Message
    reason: str
    usage: Usage
    last_usage: Usage
    report: Report | None = None
    """Standard mode has none."""
    ignored: Sequence[str] = ()
    """The fields that the model would not take as they were given."""
    stop_sequence: str | None = None
    """The one that ended the text, where that is known."""

    @classmethod
    def of(cls, event: Finished) -> "Ending":
        last_usage = event.last_usage or event.usage
        return cls(
            event.message,
            event.finish_reason,
            event.usage,
            last_usage,
            event.report,
            event.ignored,
            event.stop_sequence,
        )

    @property
    def usage_as_context(self) -> Usage:
        """The last step's input, and all the output. Coding agents take the input for the size of their context."""
        if self.last_usage is self.usage:
            return self.usage
        counts = usage_of(self.last_usage.get("prompt_tokens", 0), self.usage.get("completion_tokens", 0))
        return self.usage | counts | {"prompt_tokens_details": self.last_usage.get("prompt_tokens_details")}

    def ours(self, facts: TurnFacts) -> dict[str, Any]:
        """The `gateway` field, if there is anything to say in it."""
        fields = self._notes()
        if self.report:
            fields = _fields_of(self.report) | {"usage": self.usage} | fields
        if not (fields or facts.ignored):
            return {}
        fields["ignored"] = list(dict.fromkeys([*facts.ignored, *self.ignored]))
        return {"gateway": fields}

    def ours_in_chat(self) -> dict[str, Any]:
        """Chat has its own place for the usage, and no use for an empty list."""
        notes = self._notes()
        if not self.report:
            return {"gateway": notes} if notes else {}
        return {"gateway": _fields_of(self.report) | notes if notes else self.report}

    def _notes(self) -> dict[str, Any]:
        notes: dict[str, Any] = {"ignored": self.ignored} if self.ignored else {}
        if self.stop_sequence is not None:
            notes["stop_sequence"] = self.stop_sequence
        return notes


class ReplyWriter(ABC):
    """Turns one turn into the bytes of one reply, whole or streamed. `model` is the one that is answering."""

    @abstractmethod
    def render(self, event: Event, model: str) -> bytes:
        """What to send now, which may be nothing."""

    @abstractmethod
    def finish(self, ending: Ending, model: str) -> bytes: ...

    @abstractmethod
    def fail(self, error: GatewayError, model: str) -> bytes:
        """How a stream ends that fails after it has begun."""

    @abstractmethod
    def keep_alive(self, model: str) -> bytes:
        """What a stream sends while it has nothing to say."""


class Dialect(ABC):
    """One API, as the gateway speaks it to providers and to clients."""

    name: str
    path: str
    """Under the upstream's `base_url`, and under the gateway's."""

    # To a provider

    remedies: Sequence[Remedy] = ()

    @abstractmethod
    def write_request(self, prompt: Prompt, to: Destination) -> Body:
        """Raises `CannotCarryError` where the API has no way to say a part of the prompt."""

    def headers(self, api_key: str | None) -> dict[str, str]:
        """Those that the API needs, with the key in its usual place."""
        return {"authorization": f"Bearer {api_key}"} if api_key else {}

    @abstractmethod
    def new_reply(self, choices: int = 1) -> IncomingReply:
        """Of several choices, only the first is read."""

    def has_last_event(self, lines: bytes) -> bool:
        """Whether they hold the event that ends a stream, in an API that has one besides `[DONE]`."""
        return False

    @abstractmethod
    def read_usage(self, usage: dict[str, Any]) -> Usage | None: ...

    # From a client

    required_fields: Sequence[str] = ()
    """For a reply. A request that only counts tokens may leave them out."""
    client_headers: Sequence[str] = ()
    """Those that are relayed with a request."""
    transcript_field = "messages"

    @abstractmethod
    def read_request(self, body: bytes, headers: Mapping[str, str]) -> Ask: ...

    def translate(self, ask: Ask) -> Ask:
        """Put a raw request into Chat's words."""
        return ask

    @abstractmethod
    def new_writer(self, ask: Ask, facts: TurnFacts) -> ReplyWriter: ...

    def error_reply(self, error: GatewayError) -> tuple[int, dict[str, Any]]:
        """A status and an envelope."""
        return error.status, error.envelope()

    @abstractmethod
    def error_event(self, error: GatewayError) -> bytes:
        """How a relayed stream ends that fails after it has begun."""

    def broken_off(self, error: GatewayError) -> bytes:
        """The `error_event`, after the blank line that the provider's last event may lack."""
        return b"\n" + self.error_event(error)


def status_that_is_not_retried(error: GatewayError) -> int:
    """Codex and Claude Code send a request again after a 424."""
    return 400 if isinstance(error, SideEffectError) else error.status


def details_of(event: Event) -> dict[str, Any]:
    """An event, for a client that has asked for `gateway.events`."""
    return {"event": event.kind, **_fields_of(event.report if isinstance(event, ToolReturned) else event)}


def _fields_of(struct: Struct) -> dict[str, Any]:
    return {name: value for name, value in msgspec.structs.asdict(struct).items() if value is not msgspec.UNSET}
