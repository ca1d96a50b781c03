"""Listening to a reply that is being relayed, for as little as the gateway needs to know of it."""

import re
from collections import deque
from collections.abc import Callable
from contextlib import suppress
from typing import Any

import msgspec

from gateway.core.tokens import Usage, estimate
from gateway.dialects.base import Dialect
from gateway.dialects.costs import Receipt
from gateway.dialects.faults import error_in
from gateway.dialects.reading import IncomingReply
from gateway.dialects.sse import EventReader
from gateway.errors import UpstreamError

_DONE = re.compile(rb"(?<![^\r\n])data: ?\[DONE\]")
_DATA = re.compile(rb"data: ?([\[{][^\r\n]*)(?:\r\n|\n|\r){0,2}")
_FINISH = re.compile(rb'"(?:finish|stop)_reason": ?"(?!null)\w')
_MODEL = re.compile(rb'"model": ?"([^"\\]{1,200})"')
_TIER = re.compile(rb'"service_tier": ?"(\w{1,50})"')
_TEXT = r'"(?:content|arguments|reasoning_content|reasoning|delta|text|thinking|partial_json)": ?"'
_WRITTEN = re.compile(_TEXT + r'([^"\\]*(?:\\.[^"\\]*)*)"')
_COUNTED_AT_ONCE = 32_768  # bytes; a shorter reply that reports its usage is never searched


class _Skimmed(msgspec.Struct):
    id: Any = None
    model: Any = None
    choices: list[msgspec.Raw] | None = None
    usage: Any = None
    service_tier: Any = None
    output: Any = None
    """The items of a whole response."""
    response: Any = None
    """Where a stream of the Responses API has its usage."""
    message: Any = None
    """Where a stream of the Messages API has that of its input."""


_SKIM = msgspec.json.Decoder(_Skimmed)


class Tap:
    """Parsing every chunk would double the cost of a relay, so most pass after a search for a few bytes."""

    id: str | None = None
    model: str | None = None
    done = False
    """The stream's last event has come, or the whole body."""
    failure: UpstreamError | None = None
    """The first error that the provider put into its reply."""
    _tokens = 0

    def __init__(
        self,
        dialect: Dialect,
        redact: Callable[[bytes], bytes],
        reply: IncomingReply | None = None,
        *,
        estimates: bool = True,
        hides_usage: bool = False,
    ) -> None:
        self.reply = reply
        """Is fed the whole reply, and dropped if that cannot be read."""
        self.receipt = Receipt()
        self.estimates = estimates
        """Without this, a reply that reports no usage goes uncounted."""
        self._dialect = dialect
        self._events = EventReader() if reply else None
        self._latest: deque[bytes] = deque(maxlen=8)
        self._uncounted = bytearray()
        self._redact = redact
        self._hides_usage = hides_usage

    @property
    def usage(self) -> Usage | None:
        return self._dialect.read_usage(self.receipt.usage) if self.receipt.usage else None

    @property
    def finished(self) -> bool:
        """Whether either ending has come. It is asked at the end, so the search waits until then."""
        return self.done or any(map(_FINISH.search, self._latest))

    def written(self) -> int:
        """An estimate of the tokens so far, if `estimates` is set."""
        if self._uncounted:
            self._count()
        return self._tokens

    @property
    def whole_reply(self) -> IncomingReply | None:
        return self.reply if self.reply and (self.done or self.reply.finish_reason) else None

    def feed_body(self, body: bytes) -> bytes:
        self.done = True
        self._skim(body)
        if self.estimates and not self.receipt.usage:
            self._uncounted += body
        if self.reply:
            try:
                self.reply.feed_body(body)
            except UpstreamError:
                self.reply = None
        return self._check(body, [body]) if b"rror" in body or b"status_msg" in body else body

    def feed(self, block: bytes) -> bytes:
        """Take whole lines of a stream, or nothing at its end, and return what the client gets."""
        self._latest.append(block)
        if self.model is None:
            self._note_model(block)
        if self.reply and self._events:
            try:
                for payload in self._events.feed(block) if block else self._events.flush():
                    self.reply.feed(payload)
            except UpstreamError:
                self.reply = None
        if self.estimates:
            self._uncounted += block
            if len(self._uncounted) > _COUNTED_AT_ONCE:
                self._count()
        text = block.decode("latin-1")  # `in` is several times quicker on text than on bytes
        if "[DONE]" in text and _DONE.search(block, text.index("[DONE]") - len("data: ")):
            self.done = True
        if self._dialect.has_last_event(block):
            self.done = True
        if '_tokens"' in text:
            start = text.rfind("\n", 0, text.index('_tokens"')) + 1  # the lines before this one have no counts
            block = block[:start] + _DATA.sub(self._take_usage, block[start:])
        if "rror" in text or "status_msg" in text:
            return self._check(block, _DATA.findall(block))
        return block

    def _note_model(self, block: bytes) -> None:
        if named := _MODEL.search(block):
            self.model = named[1].decode(errors="replace")
            if self._dialect.name == "chat" and (tier := _TIER.search(block)):  # its chunk of usage may not say
                self.receipt.service_tier = tier[1].decode()

    def _count(self) -> None:
        self._tokens += sum(map(estimate, _WRITTEN.findall(self._uncounted.decode(errors="replace"))))
        self._uncounted.clear()

    def _take_usage(self, event: re.Match[bytes]) -> bytes:
        chunk = self._skim(event[1])
        return b"" if self._hides_usage and chunk and chunk.usage and not chunk.choices else event[0]

    def _skim(self, payload: bytes) -> _Skimmed | None:
        try:
            chunk = _SKIM.decode(payload)
        except (ValueError, RecursionError):
            return None
        if isinstance(chunk.model, str) and isinstance(chunk.id, str):
            self.id = chunk.id
            self.model = chunk.model
        receipt = self.receipt
        usage = chunk.usage
        inner = chunk.response or chunk.message
        if isinstance(inner, dict):
            usage = inner.get("usage")
            chunk.service_tier = inner.get("service_tier")
            chunk.output = inner.get("output")
        if chunk.service_tier:
            receipt.service_tier = chunk.service_tier
        if chunk.output:
            receipt.count_searches(chunk.output)
        if isinstance(usage, dict):
            receipt.update_usage(usage)
        return chunk

    def _check(self, data: bytes, payloads: list[bytes]) -> bytes:
        for payload in payloads:
            with suppress(ValueError, RecursionError):
                self.failure = self.failure or error_in(msgspec.json.decode(payload))
        return self._redact(data)
