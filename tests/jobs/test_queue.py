"""Jobs that are due later, on a clock that the test moves."""

import asyncio
import math
import time
from contextlib import asynccontextmanager
from types import SimpleNamespace

import pytest

from gateway.common.tasks import Background
from gateway.jobs import Job, Queue, queue
from gateway.store import Change, MemoryStore, SqliteStore, base
from tests.support.background import until

pytestmark = pytest.mark.anyio

HOUR = 3600


@pytest.fixture
def clock(monkeypatch):
    """A change to `now` is time that passes, and one to `ahead` is a jump."""
    clock = SimpleNamespace(now=time.time(), ahead=0, time=lambda: clock.now + clock.ahead)
    clock.clock_gettime = lambda _: clock.now
    monkeypatch.setattr(base, "time", clock)
    monkeypatch.setattr(queue, "_POLL_SECONDS", 0.01)
    return clock


@asynccontextmanager
async def replica(store, work):
    background = Background()
    jobs = Queue(store, background)
    jobs.handle("test", work, 1)
    await store.open()
    jobs.start()
    try:
        yield
    finally:
        await background.close()
        await store.close()


def noting(done):
    async def work(job):
        done.append(job.subject)

    return work


async def put(store, subject, due=queue.AT_ONCE):
    change = Change("home")
    change.records.append(Job(home="home", kind="test", subject=subject, party="").record(due))
    await store.commit(change)


async def all_done(store, by=math.inf):
    while await store.due(queue.KIND, by):  # noqa: ASYNC110 - a job is removed once its handler has returned
        await asyncio.sleep(0.01)


async def test_a_job_for_tomorrow_is_done_once_after_restarts(clock, tmp_path):
    path, done = tmp_path / "sessions.db", []
    async with replica(store := SqliteStore(path), noting(done)):
        for hours in (5, 24):
            await put(store, f"in {hours} hours", clock.now + hours * HOUR)

    for hours, expected in ((6, ["in 5 hours"]), (20, ["in 5 hours", "in 24 hours"])):
        clock.now += hours * HOUR
        async with replica(store := SqliteStore(path), noting(done)):
            await all_done(store, clock.now)
        assert done == expected


async def test_jobs_are_done_after_the_clock_was_an_hour_fast(clock):
    store, done = MemoryStore(), []
    async with replica(store, noting(done)):
        clock.ahead = HOUR
        await put(store, "meanwhile")
        await until(lambda: done, 10)
        clock.ahead = 0

        await put(store, "a time-out", clock.now + 60)
        clock.now += 61

        await until(lambda: done == ["meanwhile", "a time-out"], 10)


async def test_a_job_that_is_put_again_while_it_runs_is_done_again(clock):
    store, done = MemoryStore(), []

    async def work(job):
        if not done:
            await put(store, job.subject)
        done.append(job.subject)

    async with replica(store, work):
        await put(store, "run")
        await all_done(store)

    assert done == ["run", "run"]
