import asyncio
from contextvars import ContextVar
from time import monotonic

import pytest

from gateway.common.alarms import Alarms, TimeLimit

pytestmark = pytest.mark.anyio

whose = ContextVar("whose")


async def test_each_alarm_rings_once_in_its_setters_context_unless_it_is_cleared():
    alarms = Alarms()
    rung = asyncio.Queue()
    for name, seconds in (("never", 3600), ("late", 0.06), ("cleared", 0), ("early", 0)):
        whose.set(name)
        ring = lambda: rung.put_nowait(whose.get())  # noqa: E731
        alarms.set(ring, monotonic() + seconds)
        if name == "cleared":
            alarms.clear(ring)

    assert {await rung.get(), await rung.get()} == {"early", "late"}
    assert rung.empty()


async def test_a_time_limit_ends_only_the_work_inside_it():
    with pytest.raises(TimeoutError), TimeLimit(Alarms(), monotonic() + 0.01):
        await asyncio.Event().wait()

    assert asyncio.current_task().cancelling() == 0


async def test_a_cancellation_from_outside_is_no_time_out():
    async def work():
        with TimeLimit(Alarms(), monotonic() + 3600):
            await asyncio.Event().wait()

    task = asyncio.create_task(work())
    await asyncio.sleep(0)
    task.cancel()

    with pytest.raises(asyncio.CancelledError):
        await task
