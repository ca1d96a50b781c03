"""A reply that takes a while: it passes the gate, keeps a quiet stream alive, and stops if the client leaves."""

import asyncio
from collections.abc import Awaitable, Callable, Mapping
from contextlib import suppress
from math import inf
from time import monotonic
from typing import Any

import msgspec

from gateway.api.failures import as_gateway_error
from gateway.api.request import Incoming
from gateway.dialects import CHAT, sse
from gateway.dialects.sink import JSON_HEADERS, STREAM_HEADERS
from gateway.errors import GatewayError, TurnTimeoutError
from gateway.identity import Principal

_WATCH_AFTER_SECONDS = 0.05  # a reply that is over by then never pays for a second task
_OVERTIME_SECONDS = 2  # the turn's own checks come first, since they know more about what went wrong


class Exchange:
    """An ASGI app, for a route to return, and the `Sink` that its work writes to."""

    def __init__(self, request: Incoming, work: Callable[["Exchange"], Awaitable[None]]) -> None:
        self.keep_alive: Callable[[], Awaitable[None]] | None = None
        """Set by work that may have something to write while a stream is quiet."""
        self.last_event: Callable[[GatewayError], bytes] = CHAT.broken_off
        """How a stream ends that fails after it has begun."""
        self.explain: Callable[[GatewayError], GatewayError] | None = None
        """Set by work that has something to add, however it fails."""
        self.has_time_limit = True
        self._request = request
        self._services = request.services
        self._work = work
        self._status = 200
        self._headers: Mapping[str, str] = STREAM_HEADERS
        self._started = False
        self._ended = False
        self._wrote = False
        self._stopped = False
        self._cause: GatewayError | None = None
        self._helpers: dict[str, asyncio.Task[None]] = {}

    @property
    def principal(self) -> Principal:
        return self._request.principal

    async def __call__(self, scope: Any, receive: Any, send: Any) -> None:
        self._receive = receive
        self._send = send
        self._began = monotonic()
        self._task = task = asyncio.current_task()
        assert task
        gate = self._services.gate
        try:
            gate.enter(self.stop)
            gate.alarms.set(self._watch, self._began + _WATCH_AFTER_SECONDS)
            try:
                await self._work(self)
            finally:
                gate.alarms.clear(self._watch)
                while self._helpers:
                    self._helpers.popitem()[1].cancel()
                self._task = self.keep_alive = None
        except asyncio.CancelledError:
            if not self._stopped or task.uncancel():
                raise
            self._request.activity.error = "cancelled"
            if self._cause:
                await self._fail(self._cause)
        except Exception as error:
            await self._fail(as_gateway_error(error))
        finally:
            gate.leave(self.stop)
            # The work holds us too, and a cycle is freed late.
            self.explain = None
            self.last_event = CHAT.broken_off

    def stop(self, cause: GatewayError | None) -> None:
        """Cancel the work. With no cause, nobody is left to tell."""
        if self._task and not (self._stopped or self._ended):
            self._stopped = True
            self._cause = cause
            self._task.cancel()

    def begin(self, status: int, headers: Mapping[str, str]) -> None:
        if not self._started:
            self._status = status
            self._headers = headers

    async def write(self, data: bytes) -> None:
        if not self._started:
            await self._send(self._start())
        self._wrote = True
        await self._send({"type": "http.response.body", "body": data, "more_body": True})

    async def end(self, data: bytes, *, complete: bool = True) -> None:
        self.keep_alive = None
        if not self._started:
            await self._send(self._start(len(data)))
        await self._send({"type": "http.response.body", "body": data})
        self._ended = True

    async def json(self, value: Any) -> None:
        self.begin(200, JSON_HEADERS)
        await self.end(msgspec.json.encode(value))

    def _start(self, length: int | None = None) -> dict[str, Any]:
        self._started = True
        headers = [(name.encode(), value.encode(errors="replace")) for name, value in self._headers.items()]
        if length is not None and self._status != 204:
            headers.append((b"content-length", b"%d" % length))
        return {"type": "http.response.start", "status": self._status, "headers": headers}

    async def _fail(self, error: GatewayError) -> None:
        """Before the reply has begun, an error is answered like any route's. After that, only a stream can tell."""
        if self.explain:
            error = self.explain(error)
        if not self._started:
            raise error
        self._request.activity.error = error.code or error.type
        if self._ended or sse.CONTENT_TYPE not in self._headers.get("content-type", ""):
            return  # a reply that is left unfinished is cut off, and the client can tell
        with suppress(TimeoutError):
            async with asyncio.timeout(_OVERTIME_SECONDS):  # the client may have stopped reading
                await self.end(self.last_event(error))

    def _watch(self) -> None:
        limits = self._services.config.limits
        now = monotonic()
        deadline = self._began + limits.turn_seconds + _OVERTIME_SECONDS if self.has_time_limit else inf
        if now >= deadline:
            self.stop(TurnTimeoutError.after(limits.turn_seconds))
            return
        if "listener" not in self._helpers:
            self._helpers["listener"] = asyncio.create_task(self._listen())
        elif self.keep_alive and not self._wrote and "comment" not in self._helpers:
            self._helpers["comment"] = asyncio.create_task(self._comment())
        self._wrote = False
        self._services.gate.alarms.set(self._watch, min(now + limits.keep_alive_seconds / 2, deadline))

    async def _listen(self) -> None:
        """The body has been read, so all that can be received is the end of the connection."""
        while (await self._receive())["type"] != "http.disconnect":
            pass
        self.stop(None)

    async def _comment(self) -> None:
        if self.keep_alive:
            await self.keep_alive()
        del self._helpers["comment"]
