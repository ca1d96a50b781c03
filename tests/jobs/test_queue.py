"""Jobs that are due later, on a clock that the test moves."""

import time
from contextlib import asynccontextmanager, closing
from types import SimpleNamespace

import pytest
import redis

from gateway.common.redis_link import RedisLink
from gateway.common.tasks import Background
from gateway.jobs import Job, Queue, queue, shelf
from gateway.store import MemoryStore, RedisStore, SqliteStore
from tests.support.background import until

pytestmark = pytest.mark.anyio

HOUR = 3600


@pytest.fixture
def clock(monkeypatch):
    clock = SimpleNamespace(now=time.time(), time=lambda: clock.now, monotonic=time.monotonic)
    monkeypatch.setattr(queue, "time", clock)
    monkeypatch.setattr(shelf, "time", clock)
    monkeypatch.setattr(queue, "_POLL_SECONDS", 0.01)
    return clock


@asynccontextmanager
async def replica(store, done):
    async def work(job):
        done.append(job.subject)

    background = Background()
    jobs = Queue(store, background)
    jobs.handle("test", work, 1)
    await store.open()
    jobs.start()
    try:
        yield jobs
    finally:
        await background.close()
        await store.close()


@pytest.mark.slow
async def test_a_job_for_tomorrow_is_done_once_after_restarts(clock, tmp_path):
    path, done = tmp_path / "sessions.db", []
    async with replica(SqliteStore(path), done) as jobs:
        for hours in (5, 24):
            await jobs.put(Job(kind="test", subject=f"in {hours} hours", due=clock.now + hours * HOUR))

    for hours, expected in ((6, ["in 5 hours"]), (20, ["in 5 hours", "in 24 hours"])):
        clock.now += hours * HOUR
        async with replica(store := SqliteStore(path), done):
            await until(lambda expected=expected: done == expected)
            while await shelf.Shelf(store).due_soon():  # it is removed once its handler has returned
                pass


async def test_a_job_is_not_lost_where_its_writer_stalls_until_its_time(clock):
    class Stalling(MemoryStore):
        async def put_note(self, name, value, *arguments, **options):
            if b"stalled" in value and not done:
                clock.now += 120
                await jobs.put(Job(kind="test", subject="meanwhile", due=clock.now + 60))
                clock.now += 60
                await until(lambda: done)
            return await super().put_note(name, value, *arguments, **options)

    store, done = Stalling(), []
    async with replica(store, done) as jobs:
        await jobs.put(Job(kind="test", subject="stalled", due=clock.now + 60))
        await until(lambda: "stalled" in done, 10)


async def test_redis_keeps_nothing_of_jobs_that_are_done(clock, redis_url):
    """Every replica reads the queue each second, so what stayed in it would cost more and more."""
    done, link = [], RedisLink(redis_url)
    async with replica(RedisStore(link), done) as jobs:
        for seconds in (0, 60):
            await jobs.put(Job(kind="test", subject=str(seconds), due=clock.now + seconds))
        clock.now += 61
        await until(lambda: len(done) == 2)
        with closing(redis.Redis.from_url(redis_url)) as client:
            await until(lambda: client.keys("*jobs*") == [b"toolway:note:jobs:1:cursor"], 10)
    await link.close()
