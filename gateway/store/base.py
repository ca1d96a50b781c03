"""What a store must do."""

import asyncio
import random
import time
from abc import ABC, abstractmethod
from collections.abc import AsyncIterator
from typing import Self
from weakref import WeakValueDictionary

from msgspec import Struct

from gateway.common.heavy import off_loop
from gateway.errors import ConfigError

STORE_VERSION = 3
_LEAST_JUMP_SECONDS = 1
_JUMP_LASTS_SECONDS = 60
_ELAPSED = getattr(time, "CLOCK_BOOTTIME", time.CLOCK_MONOTONIC)
"""It goes on while the machine sleeps, so waking is no jump. On Linux, `time.monotonic` does not."""
PIECE_BYTES = 1 << 20
"""How much a store moves at a time, so that other requests get their turn."""


class Record(Struct, frozen=True, order=True):
    owner: str
    """What it belongs to, such as a session. An owner's records change together, and can be dropped together."""
    name: str
    """Unique within its owner. The part before the first colon is its kind, as in `job:…`."""
    value: bytes
    due: float | None = None
    """From this time on, in seconds since 1970, `Store.due` lists it."""
    expires: float | None = None
    """From this time on, it is as if it had been deleted."""

    @property
    def kind(self) -> str:
        return self.name.partition(":")[0]


class Change:
    """What is to happen to one owner's records, all or not at all. First it drops, then it deletes, then it puts."""

    __slots__ = ("deleted", "drops_all", "even_when_full", "expected", "owner", "records")

    def __init__(self, owner: str, *, even_when_full: bool = False) -> None:
        """`even_when_full` is for a small write that ends or frees something. A change that only deletes is one."""
        self.owner = owner
        self.even_when_full = even_when_full
        self.expected: dict[str, bytes | None] = {}
        self.drops_all = False
        self.deleted: list[str] = []
        self.records: list[Record] = []

    def expect(self, name: str, value: bytes | None) -> Self:
        """Change nothing unless the record has this value, which should be small. None: unless there is no record."""
        self.expected[name] = value
        return self

    def put(self, name: str, value: bytes, *, due: float | None = None, expires: float | None = None) -> Self:
        self.records.append(Record(self.owner, name, value, due, expires))
        return self

    def delete(self, *names: str) -> Self:
        self.deleted += names
        return self

    def drop_all(self) -> Self:
        self.drops_all = True
        return self

    @property
    def is_urgent(self) -> bool:
        """A full store makes a commit whose changes are all urgent."""
        return self.even_when_full or not self.records


class SteadyClock:
    """The time by which things are erased, and waits end. A clock that is fast for a moment must neither destroy
    anything nor put a deadline off, so a jump forward counts only once it has lasted."""

    def __init__(self) -> None:
        self._offset = time.time() - time.clock_gettime(_ELAPSED)
        self._jumped_at: float | None = None

    def now(self) -> float:
        elapsed = time.clock_gettime(_ELAPSED)
        offset = time.time() - elapsed
        has_lasted = self._jumped_at is not None and elapsed - self._jumped_at >= _JUMP_LASTS_SECONDS
        if has_lasted or offset < self._offset + _LEAST_JUMP_SECONDS:
            self._offset = offset
            self._jumped_at = None
        elif self._jumped_at is None:
            self._jumped_at = elapsed
        return elapsed + self._offset


class Store(ABC):
    """Keeps records of any size. A store that cannot be reached, or is full, raises `UnavailableError`."""

    def __init__(self) -> None:
        self._queues: WeakValueDictionary[str, asyncio.Lock] = WeakValueDictionary()
        self.clock = SteadyClock()
        self.erased_at: dict[str, float] = {}
        """By their digests, the users whose erasure this process has lately heard of, and when it did."""

    @abstractmethod
    async def get(self, owner: str, *names: str) -> list[bytes | None]:
        """The values of these records, as they all were at one moment. None for one that is not there."""

    @abstractmethod
    async def scan(self, owner: str, prefix: str, after: str = "", limit: int = 1000) -> list[Record]:
        """The records whose names begin with `prefix` and sort after `after`, in the order of their UTF-8 bytes.

        It may stop short of `limit` where they are large, so only an empty list says that there are no more.
        """

    @abstractmethod
    async def commit(self, *changes: Change) -> bool:
        """Make the changes in order, and return once they are durable.

        At the first whose expectation is not met it stops, and returns False. That, or a crash, may leave the earlier
        ones made. So what only points to a record goes before it.
        """

    @abstractmethod
    async def due(self, kind: str, until: float, limit: int = 1000) -> list[Record]:
        """The records of this kind, of any owner, that are due by that time. The earliest come first."""

    async def open(self) -> None:  # noqa: B027
        """Raise `ConfigError` if the store cannot be used, as when its format is newer than ours."""

    async def close(self) -> None:  # noqa: B027
        """Release connections and files."""

    async def sweep(self) -> None:  # noqa: B027
        """Free the space of the records that have expired. It is called about once a minute."""

    async def scrub(self) -> None:  # noqa: B027
        """Remove any stray copies of deleted records from its files. If that takes long, it is only noted."""

    async def finish_scrubbing(self) -> None:  # noqa: B027
        """Do what any process has noted. It is called every few seconds."""

    async def _claim(self, name: str, even_when_full: bool) -> bool:
        """Try to take a lease from other processes. The claim must end by itself if this process dies."""
        return True

    async def _release(self, name: str) -> None:  # noqa: B027
        """Give up a claim. This must not fail, and must finish even if it is cancelled."""

    # Made of those

    async def value(self, owner: str, name: str) -> bytes | None:
        [found] = await self.get(owner, name)
        return found

    async def records(self, owner: str, prefix: str) -> AsyncIterator[Record]:
        """All that `scan` would give, page after page."""
        after = ""
        while page := await self.scan(owner, prefix, after):
            for record in page:
                yield record
            after = page[-1].name

    def lease(self, name: str, wait: float | None = None, *, even_when_full: bool = False) -> "Lease":
        """For `async with`: hold a name against every process that shares the store.

        Raises TimeoutError after `wait` seconds.
        """
        return Lease(self, name, wait, even_when_full)


class Lease:
    """This process's own waiters queue in order, so only the first of them polls the store."""

    _queue: asyncio.Lock

    def __init__(self, store: Store, name: str, wait: float | None, even_when_full: bool) -> None:
        self._store = store
        self._name = name
        self._wait = wait
        self._even_when_full = even_when_full

    async def __aenter__(self) -> None:
        loop = asyncio.get_running_loop()
        deadline = None if self._wait is None else loop.time() + self._wait
        queue = self._store._queues.get(self._name)
        if queue is None:
            queue = self._store._queues[self._name] = asyncio.Lock()
            await queue.acquire()
        else:
            async with asyncio.timeout_at(deadline):
                await queue.acquire()
        try:
            while not await self._store._claim(self._name, self._even_when_full):
                if deadline is not None and loop.time() >= deadline:
                    raise TimeoutError
                await asyncio.sleep(random.uniform(0.01, 0.04))
        except BaseException:
            queue.release()
            raise
        self._queue = queue

    async def __aexit__(self, *_: object) -> None:
        try:
            await self._store._release(self._name)
        finally:
            self._queue.release()


def pieces(value: bytes) -> list[memoryview]:
    whole = memoryview(value)
    return [whole[start : start + PIECE_BYTES] for start in range(0, len(value), PIECE_BYTES)]


async def joined(parts: list[bytes]) -> bytes:
    if len(parts) <= 2:
        return b"".join(parts)
    return await off_loop(lambda: b"".join(parts))  # for so many bytes, `join` lets other threads run


def check_format(version: int, where: str, newest: int = STORE_VERSION) -> None:
    if version > newest:
        raise ConfigError(
            f"{where} has format version {version}, and this Toolway reads up to {newest}. "
            "It was left untouched; upgrade Toolway to use it."
        )
