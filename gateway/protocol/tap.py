"""Listening to a reply that is being relayed, for as little as the gateway needs to know of it."""

import re
from collections import deque
from collections.abc import Callable
from contextlib import suppress
from typing import Any

import msgspec

from gateway.errors import UpstreamError, drop_tracebacks
from gateway.protocol.faults import error_in
from gateway.protocol.reply import Reply
from gateway.protocol.sse import EventReader
from gateway.protocol.tokens import Usage, estimate, reported_usage

_DONE = re.compile(rb"^data: ?\[DONE\]", re.MULTILINE)
_DATA = re.compile(rb"data: ?([\[{][^\r\n]*)(?:\r\n|\n|\r){0,2}")
_FINISH = re.compile(rb'"finish_reason": ?"(?!null)\w')
_WRITTEN = re.compile(rb'"(?:content|arguments|reasoning_content|reasoning)": ?"([^"\\]*(?:\\.[^"\\]*)*)"')


class _Skimmed(msgspec.Struct):
    choices: list[msgspec.Raw] | None = None
    usage: Any = None
    response: Any = None
    """Where a stream of the Responses API has its usage."""


_SKIM = msgspec.json.Decoder(_Skimmed)


class Tap:
    """Parsing every chunk would double the cost of a relay, so most pass after a search for a few bytes."""

    def __init__(
        self,
        redact: Callable[[bytes], bytes],
        reply: Reply | None = None,
        *,
        estimates: bool = False,
        hides_usage: bool = False,
    ) -> None:
        self.usage: Usage | None = None
        self.written = 0
        """An estimate of the tokens so far, if `estimates` is set."""
        self.done = False
        """`[DONE]` has come, or the whole body."""
        self.failed = False
        self.reply = reply
        """Is fed the whole reply, and dropped if that cannot be read."""
        self._events = EventReader()
        self._latest: deque[bytes] = deque(maxlen=8)
        self._redact = redact
        self._estimates = estimates
        self._hides_usage = hides_usage

    @property
    def finished(self) -> bool:
        """Whether either ending has come. It is asked once, so the search waits until then."""
        return self.done or any(map(_FINISH.search, self._latest))

    @property
    def whole_reply(self) -> Reply | None:
        return self.reply if self.reply and (self.done or self.reply.finish_reason) else None

    def feed_body(self, body: bytes) -> bytes:
        self.done = True
        self._skim(body)
        if self.usage is None and self._estimates:
            self._estimate(body)
        if self.reply:
            try:
                self.reply.feed_body(body)
            except UpstreamError as error:
                self._drop_reply(error)
        return self._check(body, [body]) if b"rror" in body or b"status_msg" in body else body

    def feed(self, block: bytes) -> bytes:
        """Take whole lines of a stream, or nothing at its end, and return what the client gets."""
        self._latest.append(block)
        if self.reply:
            try:
                for payload in self._events.feed(block) if block else self._events.flush():
                    self.reply.feed(payload)
            except UpstreamError as error:
                self._drop_reply(error)
        if self._estimates:
            self._estimate(block)
        if b"[DONE]" in block and _DONE.search(block.replace(b"\r", b"\n")):
            self.done = True
        if b'_tokens"' in block:
            block = _DATA.sub(self._take_usage, block)
        return self._check(block, _DATA.findall(block)) if b"rror" in block or b"status_msg" in block else block

    def _drop_reply(self, error: UpstreamError) -> None:
        self.reply = None
        drop_tracebacks(error)

    def _estimate(self, data: bytes) -> None:
        for text in _WRITTEN.findall(data):
            self.written += estimate(text.decode(errors="replace"))

    def _take_usage(self, event: re.Match[bytes]) -> bytes:
        chunk = self._skim(event[1])
        return b"" if self._hides_usage and chunk and chunk.usage and not chunk.choices else event[0]

    def _skim(self, payload: bytes) -> _Skimmed | None:
        try:
            chunk = _SKIM.decode(payload)
        except (ValueError, RecursionError):
            return None
        usage = chunk.response.get("usage") if isinstance(chunk.response, dict) else chunk.usage
        self.usage = reported_usage(usage) or self.usage
        return chunk

    def _check(self, data: bytes, payloads: list[bytes]) -> bytes:
        for payload in payloads:
            with suppress(ValueError, RecursionError):
                self.failed = self.failed or error_in(msgspec.json.decode(payload)) is not None
        return self._redact(data)
