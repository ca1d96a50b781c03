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
    elif kind == "memory":
        store = MemoryStore()
    else:
        store = SqliteStore(tmp_path / "sessions.db")
    await store.open()
    yield store
    await store.close()


class _Watched:
    """A store that keeps count of what is asked of it, and can show all that it holds."""

    def __init__(self, *arguments):
        super().__init__(*arguments)
        self.owners = set()
        self.calls = 0
        self.records_scanned = 0

    async def commit(self, *changes):
        self.calls += 1
        self.owners.update(change.owner for change in changes)
        return await super().commit(*changes)

    async def get(self, owner, *names):
        self.calls += 1
        return await super().get(owner, *names)

    async def scan(self, *arguments, **options):
        found = await super().scan(*arguments, **options)
        self.calls += 1
        self.records_scanned += len(found)
        return found

    async def everything(self):
        """The names and values of its records."""
        found = []
        for owner in list(self.owners):
            after = ""
            while page := await super().scan(owner, "", after):
                found += page
                after = page[-1].name
        return b"".join(record.name.encode() + record.value for record in found)


class WatchedStore(_Watched, MemoryStore):
    pass


class WatchedSqlite(_Watched, SqliteStore):
    pass


class WatchedRedis(_Watched, RedisStore):
    def __init__(self, url):
        self.link = RedisLink(url)
        super().__init__(self.link)

    async def close(self):
        await super().close()
        await self.link.close()


def written(changes, kind):
    """The records of this kind that the changes put."""
    return [record for change in changes for record in change.records if record.kind == kind]
