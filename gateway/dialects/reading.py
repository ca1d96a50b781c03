"""The part of reading a provider's reply that is the same in every API."""

import re
from abc import ABC, abstractmethod
from functools import reduce
from typing import Any

import msgspec

from gateway.core.calls import Call
from gateway.core.reply import Delta, Reply
from gateway.core.state import ProviderState, ReplyPart
from gateway.core.tokens import detail_of, estimate, estimate_message
from gateway.dialects.costs import Receipt
from gateway.dialects.growing import CallDraft
from gateway.dialects.sse import EventReader
from gateway.errors import UpstreamError

_EVENTS = re.compile(rb"\s*(data|event|id|retry|):")


class IncomingReply(Reply, ABC):
    """A reply that is put together from a stream's events, or from a whole body."""

    api: str
    _expected: str
    """What a reply of this API is called, for an error."""
    ended = False
    """The API's last event has come. Chat has none of its own, and ends with `[DONE]`."""
    follows_dropped_reasoning = False
    _unstored_tokens = 0
    """Of what has arrived and is not in the message: reasoning, and arguments that are still growing."""
    _is_whole = False

    def __init__(self) -> None:
        super().__init__()
        self.receipt = Receipt()
        self.drafts: list[CallDraft] = []
        """Its calls as far as a stream has brought them."""
        self._parts: list[ReplyPart] = []

    def feed(self, payload: Any) -> Delta | None:
        """Take an event or a whole reply, and return what of it the client may see."""
        try:
            return self._read(payload) or None
        except (AttributeError, TypeError, LookupError):
            raise UpstreamError(f"sent something that is not {self._expected}", code="malformed_reply") from None

    def feed_body(self, body: bytes) -> Delta | None:
        """Take a reply that was not streamed, or whose content type said so."""
        if _EVENTS.match(body):
            return self._feed_events(body)
        try:
            payload = msgspec.json.decode(body)
        except (ValueError, RecursionError):
            raise UpstreamError("sent a reply that is not JSON; check its base_url", code="malformed_reply") from None
        self._is_whole = True
        delta = self.feed(payload)
        if not self.finish_reason:
            raise UpstreamError("sent a reply with no message in it", code="malformed_reply")
        return delta

    def is_complete(self, *, had_done_marker: bool) -> bool:
        return bool(self.finish_reason)

    def take_calls_from_text(self, calls: list[Call], text: str) -> None:
        """`text` is the content less those calls."""
        self.whole_calls += calls
        self.texts.pop("content", None)
        if text.strip():
            self.texts["content"] = [text]

    def cut_at(self, sequence: str, text: str) -> None:
        """`text` is what came before the stop sequence. The model would have written nothing else."""
        self._unstored_tokens += max(self.estimate_output() - self._unstored_tokens - estimate(text), 0)
        self.stop_sequence = sequence
        self.finish_reason = "stop"
        self.texts["content"] = [text]
        self.whole_calls = []
        self._parts = []

    @property
    def has_output(self) -> bool:
        return bool(self._unstored_tokens or any(self.texts.values()) or self.whole_calls)

    def estimate_output(self) -> int:
        """For a reply that came with no usage, or was cut off before it."""
        return estimate_message(self.message(self.calls_as_given())) + self._unstored_tokens

    def state(self) -> ProviderState | None:
        has_data = self._parts and any(part.data for part in self._parts)
        if not (has_data or self.follows_dropped_reasoning):
            return None
        tokens = detail_of(self.usage or {}, "completion_tokens_details", "reasoning_tokens")
        return ProviderState(1, self.api, self._parts, tokens or self._unstored_tokens, self.follows_dropped_reasoning)

    @abstractmethod
    def _read(self, payload: Any) -> Delta:
        """Raises the error that the payload holds, if it holds one."""

    def _note_origin(self, fields: dict[str, Any]) -> None:
        if isinstance(model := fields.get("model"), str):
            self.model = model
        if isinstance(reply_id := fields.get("id"), str):
            self.id = reply_id
        if tier := fields.get("service_tier"):
            self.receipt.service_tier = tier

    def _count_unstored(self, text: str) -> None:
        self._unstored_tokens += estimate(text)

    def _feed_events(self, body: bytes) -> Delta | None:
        events = EventReader()
        delta: Delta | None = reduce(joined, map(self.feed, events.feed(body) + events.flush()), None)
        if not self.is_complete(had_done_marker=events.done):
            raise ended_too_soon()
        return delta


def ended_too_soon() -> UpstreamError:
    return UpstreamError("ended its reply too soon", code="upstream_disconnected")


def as_text(value: Any) -> str:
    """A provider's value that has to be text, or null."""
    if not isinstance(value, str | None):
        raise TypeError
    return value or ""


def joined(first: Any, second: Any) -> Any:
    """Two deltas as one."""
    if isinstance(first, dict) and isinstance(second, dict):
        return {name: joined(first.get(name), second.get(name)) for name in first | second}
    if type(first) in (str, list) and type(second) is type(first):
        return first + second
    return second or first
