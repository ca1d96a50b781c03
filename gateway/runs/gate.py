"""How many turns run at once, and how they end when the gateway stops."""

import asyncio
from collections.abc import Callable
from contextlib import suppress

from gateway.common.alarms import Alarms
from gateway.errors import GatewayError, UnavailableError
from gateway.records.activities import RequestActivity, current_request

Stop = Callable[[GatewayError], None]
"""Ends a running turn, and tells its client why."""


class Gate:
    def __init__(self, capacity: int) -> None:
        self.closed = False
        self.alarms = Alarms()
        """For watching over the turns."""
        self._capacity = capacity
        self._running: dict[Stop, RequestActivity | None] = {}
        self._empty = asyncio.Event()

    def __len__(self) -> int:
        return len(self._running)

    def __contains__(self, stop: Stop) -> bool:
        return stop in self._running

    def enter(self, stop: Stop, *, even_if_full: bool = False) -> None:
        if self.closed:
            raise stopping()
        if len(self._running) >= self._capacity and not even_if_full:
            problem = f"The gateway is already running {self._capacity} turns (limits.concurrent_turns)."
            raise UnavailableError(problem, code="overloaded", headers={"retry-after": "1"})
        self._running[stop] = current_request.get()

    def name(self, stop: Stop, request: RequestActivity) -> None:
        """Say whose turn it is, where no HTTP request does."""
        self._running[stop] = request

    def requests(self) -> list[tuple[Stop, RequestActivity]]:
        return [(stop, request) for stop, request in self._running.items() if request]

    def leave(self, stop: Stop) -> None:
        self._running.pop(stop, None)
        if self.closed and not self._running:
            self._empty.set()

    async def drain(self, grace: float) -> None:
        """Let no more in, wait up to `grace` seconds for those that are running, and then stop them."""
        self.closed = True
        await self._wait(grace)
        for stop in list(self._running):
            stop(stopping())
        await self._wait(5)

    async def _wait(self, seconds: float) -> None:
        if self._running:
            with suppress(TimeoutError):
                await asyncio.wait_for(self._empty.wait(), seconds)


def stopping() -> GatewayError:
    headers = {"retry-after": "1", "connection": "close"}
    return UnavailableError("The gateway is shutting down.", code="shutting_down", headers=headers)
