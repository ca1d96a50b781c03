"""Timers for what every request must be ready for and few need, such as a time-out."""

import asyncio
from collections.abc import Callable
from contextvars import Context, copy_context
from math import inf
from time import monotonic

_LEAST_DELAY_SECONDS = 0.02
_DELAY_SECONDS_EACH = 0.0001


class Alarms:
    """They share one of the loop's timers, since to make and cancel one is a thirtieth of a relayed request.

    An alarm may ring a little late. Times are by the monotonic clock.
    """

    def __init__(self) -> None:
        self._set: dict[Callable[[], None], tuple[float, Context]] = {}
        self._timer: asyncio.TimerHandle | None = None
        self._next_look = inf

    def set(self, ring: Callable[[], None], due: float) -> None:
        """It rings once, in the context of the task that has set it."""
        self._set[ring] = due, copy_context()
        self._look_soon_after(due)

    def clear(self, ring: Callable[[], None]) -> None:
        self._set.pop(ring, None)

    def _look_soon_after(self, due: float) -> None:
        """A look goes through all the alarms, so the more there are, the more of them it waits for."""
        when = due + _LEAST_DELAY_SECONDS + _DELAY_SECONDS_EACH * len(self._set)
        if when >= self._next_look:
            return
        if self._timer:
            self._timer.cancel()
        self._next_look = when
        # An empty context, or the timer would keep the request that happened to start it.
        self._timer = asyncio.get_running_loop().call_later(
            self._next_look - monotonic(), self._look, context=Context()
        )

    def _look(self) -> None:
        self._next_look = inf
        now = monotonic()
        try:
            for ring in [ring for ring, (due, _) in self._set.items() if due <= now]:
                if alarm := self._set.pop(ring, None):  # an earlier one may have cleared it
                    alarm[1].run(ring)
        finally:
            if self._set:
                self._look_soon_after(min(due for due, _ in self._set.values()))


class TimeLimit:
    """`asyncio.timeout_at`, on an alarm. Use it in a plain `with`."""

    def __init__(self, alarms: Alarms, due: float) -> None:
        task = asyncio.current_task()
        assert task
        self._alarms = alarms
        self._due = due
        self._task = task
        self._cancellations_before = task.cancelling()
        self._has_passed = False

    def __enter__(self) -> None:
        if self._due <= monotonic():
            raise TimeoutError
        self._alarms.set(self._pass, self._due)

    def __exit__(self, kind: type[BaseException] | None, *_: object) -> None:
        self._alarms.clear(self._pass)
        if self._has_passed and self._task.uncancel() <= self._cancellations_before and kind is asyncio.CancelledError:
            raise TimeoutError

    def _pass(self) -> None:
        self._has_passed = True
        self._task.cancel()
