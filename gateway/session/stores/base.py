"""What a store must do."""

import asyncio
import hashlib
import random
from abc import ABC, abstractmethod
from collections.abc import AsyncIterator, Iterator, Mapping
from contextlib import asynccontextmanager, contextmanager, nullcontext
from contextvars import ContextVar
from weakref import WeakValueDictionary

from gateway.session.records import SessionRecord

PIECE_BYTES = 1 << 20
"""How much a store moves at a time, so that other requests get their turn."""

is_urgent: ContextVar[bool] = ContextVar("is_urgent", default=False)


@contextmanager
def even_when_full() -> Iterator[None]:
    """A full store takes the writes of this block, and of the tasks that it starts.

    It is for the small writes that stop something, such as a key or a run. SQLite has only its reserve to give.
    """
    token = is_urgent.set(True)
    try:
        yield
    finally:
        is_urgent.reset(token)


class Store(ABC):
    """Keeps session records, their tapes, and notes: small values that expire, such as a stored reply.

    A write is atomic, and durable when it returns. A store that cannot be reached raises `UnavailableError`.
    """

    keeps_values = False
    """Whether it has `append_with_values` and `value`. If not, large values stay in their entries."""
    shares_leases = False
    """Whether another process can tell that this one holds a lease."""

    def __init_subclass__(cls) -> None:
        """One that changes how entries are written, say to encrypt them, must go on seeing all that they hold."""
        if "append" in vars(cls) and "append_with_values" not in vars(cls):
            cls.keeps_values = False

    def __init__(self) -> None:
        self._queues: WeakValueDictionary[str, asyncio.Lock] = WeakValueDictionary()

    async def open(self) -> None:  # noqa: B027
        """Raise `ConfigError` if the store cannot be used, as when its format is newer than ours."""

    async def close(self) -> None:  # noqa: B027
        """Release connections and files."""

    async def ping(self) -> None:
        await self.get_note("ping")

    async def warning(self) -> str | None:
        """What the operator should know, if the store may be set up to lose data."""
        return None

    @staticmethod
    def address(key: str, session_id: str) -> str:
        """A name for a session that is safe in a path and in a Redis key."""
        return hashlib.sha256(f"{key}\0{session_id}".encode()).hexdigest()[:32]

    # Records

    @abstractmethod
    async def load(self, key: str, session_id: str) -> SessionRecord | None: ...

    @abstractmethod
    async def swap(self, old: SessionRecord | None, new: SessionRecord | None) -> bool:
        """Put `new` in the place of `old`, unless the stored stamp is no longer `old`'s. None is no record.

        If the uid stays, the tape and the three counters stay too. Otherwise the old tape is deleted.
        A full store refuses only a new session, since a change may be taking a permission away.
        """

    @abstractmethod
    async def sessions(self, key: str | None, after: tuple[str, str] | None, limit: int) -> list[SessionRecord]:
        """Records in order of key and id, those that are expired or `gone` included."""

    async def living(self, key: str | None, after: tuple[str, str] | None, limit: int) -> list[SessionRecord]:
        """Like `sessions`, but it may leave out those that are expired or `gone`. The latter pile up for ever."""
        return await self.sessions(key, after, limit)

    @abstractmethod
    async def due(self, now: float, limit: int) -> list[SessionRecord]:
        """Records that have expired."""

    # Tapes

    @abstractmethod
    async def append(self, record: SessionRecord, last_entry: int, rows: list[bytes], tokens: int) -> bool:
        """Add encoded entries, add to the spend, and mark the session active.

        False, with nothing changed, if its uid is another, or if there are rows and `last_entry` is not its last.
        """

    @abstractmethod
    async def entries(self, record: SessionRecord, after: int, limit: int) -> list[bytes]:
        """Encoded entries. Their ids run from 1 without gaps."""

    async def is_intact(self, record: SessionRecord) -> bool:
        """False if entries have vanished from under the record, as they can in a store that evicts."""
        return True

    async def append_with_values(
        self, record: SessionRecord, last_entry: int, rows: list[bytes], tokens: int, values: Mapping[str, bytes]
    ) -> bool:
        """`append`, with the large values that the rows refer to, by digest. They last as long as the tape."""
        raise NotImplementedError

    async def value(self, record: SessionRecord, digest: str) -> bytes | None:
        raise NotImplementedError

    # Notes

    @abstractmethod
    async def put_note(
        self, name: str, value: bytes, ttl: float, *, group: str | None = None, only_new: bool = False
    ) -> bool:
        """False if `only_new` is set and the note exists."""

    @abstractmethod
    async def get_note(self, name: str) -> bytes | None: ...

    @abstractmethod
    async def delete_note(self, name: str) -> None: ...

    @abstractmethod
    async def notes(self, group: str) -> dict[str, bytes]: ...

    async def note_names(self, prefix: str) -> list[str]:
        """Only the `toolway` command asks, so a program's own store can do without. Expired notes may be named."""
        raise NotImplementedError

    async def delete_from_group(self, name: str, group: str) -> None:
        """`delete_note`, for a group that lives on. A store that lists a group's names apart forgets this one."""
        await self.delete_note(name)

    async def drop_notes(self, group: str) -> None:
        for name in await self.notes(group):
            await self.delete_note(name)

    async def sweep_notes(self) -> None:  # noqa: B027
        """Free the space of expired notes, in a store that does not do so by itself."""

    # Leases

    @asynccontextmanager
    async def lease(self, name: str, wait: float | None = None) -> AsyncIterator[None]:
        """Hold a name against every process that shares the store. Raises TimeoutError after `wait` seconds.

        This process's own waiters queue in order, so only the first of them polls the store.
        """
        free = name not in self._queues
        queue = self._queues.setdefault(name, asyncio.Lock())
        loop = asyncio.get_running_loop()
        deadline = None if wait is None else loop.time() + wait
        async with nullcontext() if free else asyncio.timeout_at(deadline):
            await queue.acquire()
        try:
            while not await self._claim(name):
                if deadline is not None and loop.time() >= deadline:
                    raise TimeoutError
                await asyncio.sleep(random.uniform(0.01, 0.04))
            try:
                yield
            finally:
                await self._release(name)
        finally:
            queue.release()

    @asynccontextmanager
    async def lease_to_expire(self, address: str) -> AsyncIterator[None]:
        """A session's lease, even if the store is full. Raises TimeoutError at once if a turn holds it."""
        # Those who expire it queue first, or each would take the other for a running turn.
        with even_when_full():
            async with self.lease(f"expiry:{address}"), self.lease(address, wait=0):
                yield

    async def _claim(self, name: str) -> bool:
        """Try to take the name from other processes. A claim must end by itself if this process dies."""
        return True

    async def _release(self, name: str) -> None:  # noqa: B027
        """Give up a claim. This must not fail, and must finish even if it is cancelled."""


def pieces(value: bytes) -> list[memoryview]:
    return [memoryview(value)[start : start + PIECE_BYTES] for start in range(0, len(value), PIECE_BYTES)]
