"""A provider's reply while it is being read, under the limits on silence and size."""

import asyncio
import re
from contextlib import suppress
from time import monotonic
from typing import Self

import aiohttp

from gateway.common.alarms import Alarms
from gateway.common.lazy import lazy
from gateway.config import Limits
from gateway.dialects import sse
from gateway.errors import GatewayError, TurnTimeoutError, UpstreamError

_PASSED_HEADERS = re.compile(
    "content-(type|disposition)|retry-after(-ms)?|x-should-retry|openai-processing-ms|(x|anthropic)-ratelimit-.*",
    re.IGNORECASE,
)
_ID_HEADERS = ("x-request-id", "request-id", "apim-request-id", "x-amzn-requestid")
_MOST_COPIED = 1024 * 1024


class UpstreamResponse:
    """Nothing is read ahead of the caller, so a slow client slows the provider and memory stays bounded."""

    def __init__(self, raw: aiohttp.ClientResponse, limits: Limits, deadline: float, alarms: Alarms) -> None:
        self.status = raw.status
        self.request_id = next(filter(None, map(raw.headers.get, _ID_HEADERS)), None)
        """What the provider's support asks for."""
        self.copy: bytearray | None = None
        """If this is set, the beginning of the body is added to it as it is read."""
        self._raw = raw
        self._limits = limits
        self._deadline = deadline
        self._waiting_since: float | None = None
        self._alarms = alarms
        self._is_watched = False

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *_: object) -> None:
        if self._is_watched:
            self._alarms.clear(self._watch)
        self._raw.release()  # closes the connection if the reply is unfinished, which stops the provider

    @property
    def headers(self) -> dict[str, str]:
        """Those that may go on to the client. The body is decoded by now, so `content-encoding` must not."""
        given = self._raw.headers
        return {name.lower(): given[name] for name in filter(_PASSED_HEADERS.fullmatch, given)}

    def is_stream(self, asked: bool) -> bool:
        """The content type decides, where it says either."""
        kind = self._raw.headers.get("content-type", "")
        return sse.CONTENT_TYPE in kind or (asked and "json" not in kind)

    @lazy
    def _lines(self) -> sse.WholeLines:
        return sse.WholeLines()

    async def next_bytes(self) -> bytes:
        """What has arrived; empty at the end."""
        content = self._raw.content
        if not (self._is_watched or content.is_eof()):
            self._is_watched = True
            self._watch()
        self._waiting_since = monotonic()
        try:
            data = await content.readany()
            if self.copy is not None and len(self.copy) < _MOST_COPIED:
                self.copy += data
            return data
        except (aiohttp.ClientError, OSError):
            raise UpstreamError("broke off its reply", code="upstream_disconnected") from None
        finally:
            self._waiting_since = None

    async def next_lines(self) -> bytes:
        """The whole lines that have arrived; empty at the end."""
        while data := await self.next_bytes():
            if block := self._lines.feed(data):
                return block
            self.check_size(len(self._lines.rest))
        return self._lines.flush()

    async def read(self) -> bytes:
        pieces = []
        size = 0
        while data := await self.next_bytes():
            pieces.append(data)
            size += len(data)
            self.check_size(size)
            if self._raw.content.at_eof() and not self._raw.content.exception():
                break
        return b"".join(pieces)

    async def drain(self) -> bytes:
        """What follows the last event. The body's end gets a moment to arrive, so the connection can be reused."""
        content = self._raw.content
        with suppress(TimeoutError, aiohttp.ClientError, OSError, GatewayError):
            if not content.is_eof():
                async with asyncio.timeout(0.1):
                    await content.wait_eof()
            return self._lines.flush() + content.read_nowait()
        return self._lines.flush()

    def check_size(self, size: int) -> None:
        if size > self._limits.reply_bytes:
            problem = f"sent more than {self._limits.reply_bytes} bytes (limits.reply_bytes)"
            raise UpstreamError(problem, code="reply_too_large", headers={"x-should-retry": "false"})

    def _watch(self) -> None:
        """One alarm that sets itself again costs far less than a time-out around the read of every chunk."""
        now = monotonic()
        silence = self._limits.stream_silence_seconds
        silent_at = (self._waiting_since or now) + silence
        if now >= self._deadline:
            self._raw.content.set_exception(TurnTimeoutError.after(self._limits.turn_seconds))
        elif now >= silent_at:
            problem = f"was silent for {silence:g} s (limits.stream_silence_seconds)"
            self._raw.content.set_exception(UpstreamError(problem, status=504, code="upstream_timeout"))
        else:
            self._alarms.set(self._watch, min(silent_at, self._deadline))
