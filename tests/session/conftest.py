from contextlib import AsyncExitStack

import pytest

from gateway.common.redis_link import RedisLink
from gateway.session import SessionManager
from gateway.store import MemoryStore, RedisStore, SqliteStore


@pytest.fixture(params=["memory", "sqlite", "redis", "cluster"])
def place(request):
    """A kind of store, and its URL where it has one."""
    kind = request.param
    return kind, request.getfixturevalue(f"{kind}_url") if kind in ("redis", "cluster") else None


@pytest.fixture
async def store(place, tmp_path):
    kind, url = place
    async with AsyncExitStack() as stack:
        if url:
            link = RedisLink(url)
            stack.push_async_callback(link.close)
            store = RedisStore(link)
        else:
            store = MemoryStore() if kind == "memory" else SqliteStore(tmp_path / "sessions.db")
        await store.open()
        stack.push_async_callback(store.close)
        yield store


@pytest.fixture
def sessions(store, tmp_path):
    return SessionManager(store, workspaces=tmp_path / "workspaces")
