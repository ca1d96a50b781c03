"""How many pieces of code are alive at once.

Running code has one of a few slots that all keys share. Code that begins to wait for a person gives its slot up, and
takes one of its own key's places, which it keeps until it ends. So no key's waits can hold up another's code.
"""

import asyncio
from collections import Counter
from collections.abc import AsyncIterator, Callable
from contextlib import asynccontextmanager

from gateway.toolspec import ToolError


class Slots:
    def __init__(self, max_concurrent: int, max_waiting: int) -> None:
        self._shared = asyncio.Semaphore(max_concurrent)
        self._max_waiting = max_waiting
        self._waiting: Counter[str] = Counter()
        """By key."""

    @asynccontextmanager
    async def taken(self, key: str) -> AsyncIterator[Callable[[], None]]:
        """Gives what to call before each wait for a person. That raises `ToolError` if the key has no place left."""
        has_waited = False

        def step_aside() -> None:
            nonlocal has_waited
            if has_waited:
                return
            if self._waiting[key] >= self._max_waiting:
                raise ToolError(
                    f"This call needs approval, and {self._max_waiting} other pieces of code are waiting for one "
                    "(max_waiting), so it did not run. Call the tool directly, and not from code."
                )
            has_waited = True
            self._waiting[key] += 1
            self._shared.release()

        await self._shared.acquire()
        try:
            yield step_aside
        finally:
            if has_waited:
                self._waiting[key] -= 1
            else:
                self._shared.release()
