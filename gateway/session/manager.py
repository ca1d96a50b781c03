"""Creating, finding and deleting sessions."""

import asyncio
import shutil
import uuid
from collections.abc import AsyncGenerator, Awaitable, Callable
from contextlib import suppress
from functools import partial
from itertools import chain
from pathlib import Path
from typing import Any
from zoneinfo import ZoneInfo

import msgspec

from gateway.common.tasks import uninterrupted
from gateway.config import DEFAULT_KEY, PEOPLE_KEY, SessionSettings
from gateway.core.decoding import convert
from gateway.errors import ConflictError, GoneError, NotFoundError
from gateway.session import layout
from gateway.session.reader import Reach
from gateway.session.records import SessionRecord, SessionSpec, as_json, check_context, check_session_id
from gateway.session.session import Session
from gateway.session.tapes import Tapes
from gateway.store import Change, MemoryStore, Store, User, users

_PAGE = 200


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
        self._tapes = Tapes()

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
            if await self.swap(held, record):
                return self.handle(record)

    def begin(self, session_id: str, *, key: str, is_listed: bool = True) -> Session:
        """A session that is stored only with its first write. Its id must be one that nobody else can have."""
        session = self.handle(SessionRecord(key=key, session_id=session_id, ttl=self.settings.ttl))
        session.unstored = [layout.listing(session.record)] if is_listed else []
        return session

    async def at_home(self, home: str, *names: str) -> tuple[Session | None, list[bytes | None]]:
        """The session that lives there, if one does, and other records of its home as they were at the same moment."""
        settings, state, *found = await self.store.get(home, layout.SETTINGS, layout.STATE, *names)
        record = layout.decode(settings, state)
        if record and record.expired(self.store.clock.now()) and await self._expire(record):
            return None, [None] * len(names)
        if record is None or record.gone:
            return None, found
        return self.handle(record), found

    async def get_session(self, session_id: str, *, key: str = DEFAULT_KEY) -> Session | None:
        record = await self._load(key, session_id)
        return self.handle(record) if record and not record.gone else None

    async def require_session(self, session_id: str, *, key: str = DEFAULT_KEY) -> Session:
        if record := await self._load(key, session_id):
            return self._living(record)
        raise NotFoundError(f"There is no session {session_id!r}.", param="session_id")

    async def get_or_create_session(
        self, session_id: str | None = None, *, key: str = DEFAULT_KEY, by: str | None = None
    ) -> Session:
        """`by` is the user who asks. A session that is made for them is erased with them."""
        if session_id is None:
            return await self.create_session(key=key)
        while (record := await self._load(key, session_id)) is None:
            record = SessionRecord(
                key=key, session_id=session_id, ttl=self.settings.ttl, users=[by] if by else msgspec.UNSET
            )
            if users.key_of(key) == PEOPLE_KEY:  # nobody else can write to it
                record.user = by
            if await self.swap(None, record):
                break
        return self._living(record)

    async def delete_session(self, session_id: str, *, key: str = DEFAULT_KEY) -> bool:
        """Remove the session and all that it stored. False where there was none."""
        while (record := await self._load(key, session_id)) and not record.gone:
            if await self.remove(record):
                return True
        return False

    async def cleanup_expired_sessions(self) -> int:
        """Delete the sessions that have been idle past their TTL, and return how many."""
        total = 0
        while due := await self.store.due(layout.STATE, self.store.clock.now(), _PAGE):
            records = [await layout.load(self.store, each.owner) for each in due]
            removed = sum([await self._expire(record) for record in records if record])
            if not removed:
                break
            total += removed
        return total

    async def cleanup_caller_workspaces(self) -> int:
        """Delete the workspaces of callers with no session that have been idle too long, and return how many."""
        ttl = self.settings.caller_workspace_ttl
        return await self._remove_idle_workspaces("callers", ttl) if ttl else 0

    async def cleanup_conversation_workspaces(self, idle_seconds: float) -> int:
        """The same, for turns that had no session, user or stored response."""
        return await self._remove_idle_workspaces("conversations", idle_seconds)

    async def _remove_idle_workspaces(self, kind: str, idle_seconds: float) -> int:
        return await asyncio.to_thread(_remove_idle, self.workspaces / kind, self.store.clock.now() - idle_seconds)

    async def list_sessions(
        self, *, key: str | None = DEFAULT_KEY, after: tuple[str, str] | None = None, deleted: bool = False
    ) -> AsyncGenerator[Session]:
        """In order of key and id, from after that pair. A key of None lists every key's."""
        living = self._listed(layout.LIVING, key, after)
        if not deleted:
            async for record in living:
                if not record.expired(self.store.clock.now()):
                    yield self.handle(record)
            return
        records = [record async for record in living]
        records += [record async for record in self._listed(layout.GONE, key, after)]
        for record in sorted(records, key=lambda record: (record.key, record.session_id)):
            yield self.handle(record)

    async def list_sessions_of(self, user: str, *, key: str = DEFAULT_KEY, after: str = "") -> AsyncGenerator[Session]:
        """Those that the user has a part in, in order of id, from after that one."""
        index = users.index_of(users.digest_of(key, user))
        last = layout.link_after(after)
        while links := await self.store.scan(index, users.SESSIONS, last, _PAGE):
            for link in links:
                session_id, uid = layout.read_link(link.name)
                record = await layout.load(self.store, layout.home_of(users.account_of(key, user), session_id))
                is_living = record and record.uid == uid and not record.expired(self.store.clock.now())
                if record and is_living and link.value != layout.UNLISTED:
                    yield self.handle(record)
                await asyncio.sleep(0)
            last = links[-1].name

    def put_away(self, uid: str) -> None:
        """Drop this process's copy of a session's tape."""
        self._tapes.drop(uid)

    async def has_any(self, key: str) -> bool:
        """Whether the key has a session, or the marker of a deleted one."""
        for owner in (layout.LIVING, layout.GONE):
            async for _ in self._listed(owner, key, None):
                return True
        return False

    async def remove(self, record: SessionRecord) -> bool:
        """Delete the session and all that it stored, unless it has changed since this record was read."""
        # Once the record has gone, nothing leads to the session's files. So a cancellation must not stop this.
        return await uninterrupted(self._remove_with_belongings(record))

    async def swap(self, old: SessionRecord | None, new: SessionRecord | None) -> bool:
        """Put another session, or none, in the place of `old` as it was read. Its files are left as they are."""
        either = old or new
        assert either
        change = Change(layout.home_of(either.key, either.session_id), even_when_full=new is None or new.gone)
        if old:
            change.expect(layout.STATE, layout.state_of(old)).drop_all()
        else:
            change.expect(layout.STATE, None)
        before: list[Change] = []
        commit = self.store.commit
        if new:
            layout.put_whole(change, new)
            before = [*layout.linking(new, new.everybody), layout.listing(new)]
            if new.everybody:
                commit = User(self.store, users.key_of(new.key), new.everybody[0]).commit_unless_erased
        after: list[Change] = []
        if old:
            after = [layout.unlisting(old), *layout.unlinking(old, leaves_marker=bool(new and new.gone))]
        if await commit(*before, change, *after):
            return True
        if new:
            await self.store.commit(layout.unlisting(new), *layout.unlinking(new))
        return False

    async def _listed(
        self, owner: str, key: str | None, after: tuple[str, str] | None
    ) -> AsyncGenerator[SessionRecord]:
        last = layout.line_after(*after) if after else ""
        while lines := await self.store.scan(owner, layout.lines_of_key(key), last, _PAGE):
            for line in lines:
                owning_key, session_id, uid = layout.read_line(line.name)
                record = await layout.load(self.store, layout.home_of(owning_key, session_id))
                if record and record.uid == uid:
                    yield record
                await asyncio.sleep(0)  # a session's settings can be large, and a store in memory never yields
            last = lines[-1].name

    async def _load(self, key: str, session_id: str) -> SessionRecord | None:
        check_session_id(session_id)
        home = layout.home_of(key, session_id)
        record = await layout.load(self.store, home)
        if record and record.expired(self.store.clock.now()):
            await self._expire(record)
            record = await layout.load(self.store, home)
        if record and record.gone:  # the marker of an erased user's session does not have its id
            record.session_id = session_id
        return record

    async def _expire(self, record: SessionRecord) -> bool:
        """False if it is not idle after all: a turn has its lease, or a run that has yet to end holds it."""
        home = layout.home_of(record.key, record.session_id)
        lease = partial(self.store.lease, even_when_full=True)
        try:
            # Those who expire it queue first, or each would take the other for a running turn.
            async with lease(f"expiry:{home}"), lease(home, wait=0):
                fresh = await layout.load(self.store, home)
                if not (fresh and fresh.expired(self.store.clock.now())):
                    return False
                if await self.store.scan(home, layout.HOLDS, limit=1):
                    await self.handle(fresh).touch()
                    return False
                return await self.remove(fresh)
        except (TimeoutError, GoneError):
            return False

    async def _remove_with_belongings(self, record: SessionRecord) -> bool:
        if not await self.swap(record, record.marker()):
            return False
        self.put_away(record.uid)
        await asyncio.to_thread(shutil.rmtree, self.handle(record).workspace, ignore_errors=True)
        if self._forget:
            await self._forget(record.uid)
        for name in record.everybody:
            await layout.unlist_if_empty(self.store, users.key_of(record.key), name)
        return True

    def _living(self, record: SessionRecord) -> Session:
        if record.gone:
            raise GoneError(
                f"The restricted session {record.session_id!r} has expired or been deleted. "
                "Create it again with POST /api/sessions.",
                param="session_id",
            )
        return self.handle(record)

    def handle(self, record: SessionRecord) -> Session:
        return Session(record, self.store, self._tapes, self.workspaces, self.reach)


def _remove_idle(folder: Path, since: float) -> int:
    removed = 0
    for workspace in folder.glob("*"):
        with suppress(OSError):  # it is changing, or another replica is removing it
            if all(each.lstat().st_mtime < since for each in chain([workspace], workspace.rglob("*"))):
                shutil.rmtree(workspace)
                removed += 1
    return removed
