"""The two ways in which work outlives the task that asked for it."""

import asyncio
import logging
from collections.abc import Awaitable, Callable, Coroutine
from typing import Any, TypeVar

from gateway.errors import GatewayError

T = TypeVar("T")

log = logging.getLogger("toolway")


class _End(asyncio.Future[object]):
    """It refuses to be cancelled. So a task that waits for it is cancelled only as it wakes."""

    def cancel(self, msg: object = None) -> bool:
        return False


async def uninterrupted(work: Coroutine[Any, Any, T]) -> T:
    """Finish the work even if the caller is cancelled meanwhile; the cancellation then takes effect."""
    loop = asyncio.get_running_loop()
    task = loop.create_task(work)
    end = _End(loop=loop)
    task.add_done_callback(end.set_result)
    try:
        await end
    except asyncio.CancelledError:
        if not task.cancelled():
            task.exception()  # nobody is left to hear of it
        raise
    return task.result()


class Background:
    """Owns tasks that nobody waits for, logs their failures, and stops them on closing."""

    def __init__(self) -> None:
        self._tasks: set[asyncio.Task[Any]] = set()

    def start(self, work: Coroutine[Any, Any, T]) -> "asyncio.Task[T]":
        task = asyncio.ensure_future(work)
        self._tasks.add(task)
        task.add_done_callback(self._finished)
        return task

    def every(self, seconds: float, work: Callable[[], Awaitable[object]]) -> None:
        async def repeat() -> None:
            while True:
                await asyncio.sleep(seconds)
                try:
                    await work()
                except GatewayError as error:
                    log.warning("Housekeeping failed, and will be tried again: %s", error.message)
                except Exception:
                    log.exception("Housekeeping failed, and will be tried again")

        self.start(repeat())

    async def close(self) -> None:
        for task in self._tasks:
            task.cancel()
        if self._tasks:
            await asyncio.wait(self._tasks, timeout=5)

    def _finished(self, task: "asyncio.Task[Any]") -> None:
        self._tasks.discard(task)
        if not task.cancelled() and (error := task.exception()):
            log.error("A background task failed", exc_info=error)
