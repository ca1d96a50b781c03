"""Fixtures that run a test on every kind of store."""

from contextlib import AsyncExitStack

import pytest

from gateway.common.redis_link import RedisLink
from gateway.store import MemoryStore, RedisStore, SqliteStore


@pytest.fixture(params=["memory", "sqlite", "redis", "cluster"])
def place(request):
    """A kind of store, and its URL where it has one."""
    kind = request.param
    return kind, request.getfixturevalue(f"{kind}_url") if kind in ("redis", "cluster") else None


@pytest.fixture
async def redis_store():
    """`redis_store(url)` is a store with a connection of its own, as another replica has."""
    async with AsyncExitStack() as stack:

        def connect(url):
            link = RedisLink(url)
            stack.push_async_callback(link.close)
            return RedisStore(link)

        yield connect


@pytest.fixture
async def store(place, redis_store, tmp_path):
    kind, url = place
    if url:
        store = redis_store(url)
    else:
        store = MemoryStore() if kind == "memory" else SqliteStore(tmp_path / "sessions.db")
    await store.open()
    yield store
    await store.close()
