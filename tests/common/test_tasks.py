import asyncio

import pytest

from gateway.common.tasks import Background, uninterrupted
from gateway.errors import UnavailableError
from tests.support.background import until


@pytest.mark.anyio
@pytest.mark.parametrize("fault", [UnavailableError("Redis is away."), OSError("No space left"), KeyError("bug")])
async def test_a_housekeeping_job_goes_on_after_any_failure(fault, caplog):
    background, runs = Background(), []

    async def job():
        runs.append(1)
        if len(runs) == 1:
            raise fault

    background.every(0.001, job)
    await until(lambda: len(runs) >= 3, timeout=10)
    await background.close()

    assert caplog.text.count("will be tried again") == 1


@pytest.mark.anyio
@pytest.mark.parametrize("fails", [False, True])
async def test_uninterrupted_work_ends_before_a_cancellation_takes_effect(fails):
    began, may_end, steps = asyncio.Event(), asyncio.Event(), []

    async def work():
        began.set()
        await may_end.wait()
        steps.append("work")
        if fails:
            raise OSError

    async def caller():
        try:
            await uninterrupted(work())
        except asyncio.CancelledError:
            steps.append("cancelled")
            raise

    task = asyncio.create_task(caller())
    await began.wait()
    for _ in range(3):
        task.cancel()
        await asyncio.sleep(0)
    assert steps == []

    may_end.set()
    await asyncio.wait([task])

    assert steps == ["work", "cancelled"]
    assert task.cancelled()
