"""Creating, finding and deleting sessions."""

import asyncio
import shutil
import time
import uuid
from collections.abc import AsyncGenerator, Awaitable, Callable
from contextlib import suppress
from itertools import chain
from pathlib import Path
from typing import Any
from zoneinfo import ZoneInfo

import msgspec
from cachetools import TTLCache

from gateway.common.tasks import uninterrupted
from gateway.config import DEFAULT_KEY, SessionSettings
from gateway.core.decoding import convert
from gateway.errors import ConflictError, GoneError, NotFoundError
from gateway.session.reader import LARGEST_KEPT_BYTES, Reach
from gateway.session.records import SessionRecord, SessionSpec, as_json, check_context, check_session_id
from gateway.session.session import Session
from gateway.session.stores import MemoryStore, Store
from gateway.session.tape import Tape

_TAPE_CACHE_BYTES = 64 * 1024 * 1024
_TAPE_CACHE_SECONDS = 120  # since it last grew. Another replica may have deleted it, and would not tell us.
_FIRST_PAGE, _PAGE = 10, 200


class SessionManager:
    """Ids are per key: `key` is the name of the API key that a session belongs to."""

    def __init__(
        self,
        store: Store | None = None,
        settings: SessionSettings | None = None,
        workspaces: Path = Path(".toolway/workspaces"),
        forget: Callable[[str], Awaitable[object]] | None = None,
        reach: Reach | None = None,
    ) -> None:
        """`forget` is given the uid of each deleted session, to drop what others hold under it."""
        self.store = store or MemoryStore()
        self.settings = settings or SessionSettings()
        self.zone = ZoneInfo(self.settings.timezone)
        self.workspaces = workspaces
        self.reach = reach or Reach()
        self._forget = forget
        # A huge tape counts for less than it weighs. Reading it again at every turn would take as much memory.
        self._tapes: TTLCache[str, Tape] = TTLCache(
            _TAPE_CACHE_BYTES, _TAPE_CACHE_SECONDS, getsizeof=lambda tape: min(tape.size + 1000, LARGEST_KEPT_BYTES)
        )

    async def create_session(self, session_id: str | None = None, *, key: str = DEFAULT_KEY, **spec: Any) -> Session:
        """Create a session with the fields of `SessionSpec`. This is the one way to revive a deleted restricted id."""
        chosen = msgspec.structs.asdict(convert(spec, SessionSpec))
        chosen["session_id"] = uuid.uuid4().hex if session_id is None else session_id
        chosen["context"] = as_json(chosen["context"], "context")
        check_context(chosen["context"])
        chosen["ttl"] = self.settings.ttl if chosen["ttl"] is None else chosen["ttl"]
        return await self.add(SessionRecord(key=key, **chosen))

    async def add(self, record: SessionRecord) -> Session:
        while True:
            held = await self._load(record.key, record.session_id)
            if held and not held.gone:
                raise ConflictError(f"The session {record.session_id!r} already exists.", param="session_id")
            if await self.store.swap(held, record):
                return self._session(record)

    async def get_session(self, session_id: str, *, key: str = DEFAULT_KEY) -> Session | None:
        record = await self._load(key, session_id)
        return self._session(record) if record and not record.gone else None

    async def require_session(self, session_id: str, *, key: str = DEFAULT_KEY) -> Session:
        if record := await self._load(key, session_id):
            return self._living(record)
        raise NotFoundError(f"There is no session {session_id!r}.", param="session_id")

    async def get_or_create_session(self, session_id: str | None = None, *, key: str = DEFAULT_KEY) -> Session:
        if session_id is None:
            return await self.create_session(key=key)
        while (record := await self._load(key, session_id)) is None:
            record = SessionRecord(key=key, session_id=session_id, ttl=self.settings.ttl)
            if await self.store.swap(None, record):
                break
        return self._living(record)

    async def delete_session(self, session_id: str, *, key: str = DEFAULT_KEY) -> bool:
        """Remove the session and all that it stored. False where there was none."""
        while (record := await self._load(key, session_id)) and not record.gone:
            if await self._remove(record):
                return True
        return False

    async def cleanup_expired_sessions(self) -> int:
        """Delete the sessions that have been idle past their TTL, and return how many."""
        total = 0
        while removed := sum([await self._expire(record) for record in await self.store.due(time.time(), _PAGE)]):
            total += removed
        return total

    async def cleanup_caller_workspaces(self) -> int:
        """Delete the workspaces of callers with no session that have been idle too long, and return how many."""
        ttl = self.settings.caller_workspace_ttl
        return await asyncio.to_thread(_remove_idle, self.workspaces / "callers", time.time() - ttl) if ttl else 0

    async def cleanup_conversation_workspaces(self, idle_seconds: float) -> int:
        """The same, for turns that had no session, user or stored response."""
        return await asyncio.to_thread(_remove_idle, self.workspaces / "conversations", time.time() - idle_seconds)

    async def list_sessions(
        self, *, key: str | None = DEFAULT_KEY, after: tuple[str, str] | None = None, deleted: bool = False
    ) -> AsyncGenerator[Session]:
        """In order of key and id, from after that pair. A key of None lists every key's."""
        read, size = self.store.sessions if deleted else self.store.living, _FIRST_PAGE
        while page := await read(key, after, size):
            for record in page:
                if deleted or not (record.gone or record.expired()):
                    yield self._session(record)
            after, size = (page[-1].key, page[-1].session_id), min(size * 4, _PAGE)

    async def _load(self, key: str, session_id: str) -> SessionRecord | None:
        check_session_id(session_id)
        record = await self.store.load(key, session_id)
        if record and record.expired():
            await self._expire(record)
            record = await self.store.load(key, session_id)
        return record

    async def _expire(self, record: SessionRecord) -> bool:
        address = self.store.address(record.key, record.session_id)
        try:
            async with self.store.lease_to_expire(address):
                fresh = await self.store.load(record.key, record.session_id)
                return bool(fresh and fresh.expired() and await self._remove(fresh))
        except TimeoutError:  # a turn is running, so it is not idle
            return False

    async def _remove(self, record: SessionRecord) -> bool:
        """Once the record has gone, nothing leads to the session's files. So a cancellation must not stop this."""
        return await uninterrupted(self._remove_with_belongings(record))

    async def _remove_with_belongings(self, record: SessionRecord) -> bool:
        if not await self.store.swap(record, record.marker()):
            return False
        self._tapes.pop(record.uid, None)
        await asyncio.to_thread(shutil.rmtree, self._session(record).workspace, ignore_errors=True)
        await self.store.drop_notes(record.uid)
        if self._forget:
            await self._forget(record.uid)
        return True

    def _living(self, record: SessionRecord) -> Session:
        if record.gone:
            raise GoneError(
                f"The restricted session {record.session_id!r} has expired or been deleted. "
                "Create it again with POST /api/sessions.",
                param="session_id",
            )
        return self._session(record)

    def _session(self, record: SessionRecord) -> Session:
        return Session(record, self.store, self._tapes, self.workspaces, self.reach)


def _remove_idle(folder: Path, since: float) -> int:
    removed = 0
    for workspace in folder.glob("*"):
        with suppress(OSError):  # it is changing, or another replica is removing it
            if all(each.lstat().st_mtime < since for each in chain([workspace], workspace.rglob("*"))):
                shutil.rmtree(workspace)
                removed += 1
    return removed
