"""One session: its permissions and its tape."""

import asyncio
import copy
import shutil
import time
from collections.abc import AsyncIterator, Callable, Iterable, Sequence
from contextlib import asynccontextmanager
from datetime import UTC, datetime, timedelta
from functools import lru_cache
from pathlib import Path
from typing import Any

import msgspec
from msgspec.structs import replace

from gateway.common.heavy import make_way
from gateway.common.patterns import matches
from gateway.core.decoding import convert
from gateway.core.messages import SYSTEM_ROLES, Message, check_messages
from gateway.errors import ConflictError, GoneError
from gateway.session import layout, values
from gateway.session.draft import Draft
from gateway.session.reader import PAGE, Reach, Reader
from gateway.session.records import Entry, SessionRecord, SessionSpec, as_json, new_uid
from gateway.session.tape import Tape
from gateway.session.tapes import Tapes
from gateway.session.values import Packed
from gateway.store import Change, Store, User

_MICROSECOND = timedelta(microseconds=1)

Fill = Callable[[Change, SessionRecord], None]
"""Adds to a session's write, once its entries have their ids. It is given the session as that is about to be."""


class Session:
    """A handle on a stored session. `record` is as last read; the async methods read it afresh."""

    def __init__(self, record: SessionRecord, store: Store, tapes: Tapes, workspaces: Path, reach: Reach) -> None:
        self.record = record
        self.home = layout.home_of(record.key, record.session_id)
        """The owner of its records in the store."""
        self.unstored: list[Change] | None = None
        """Set for a session that its first write creates. These changes list it."""
        self.writer: User | None = None
        """The named user who writes through this handle. What they add is erased with them."""
        self._store = store
        self._tapes = tapes
        self._workspaces = workspaces
        self._reach = reach

    def __repr__(self) -> str:
        return f"Session({self.session_id!r})"

    @property
    def session_id(self) -> str:
        return self.record.session_id

    @property
    def workspace(self) -> Path:
        return _folder(self._workspaces, self.record.key, self.session_id, self.record.created_at)

    @property
    def reader(self) -> Reader:
        """Of the entries up to the record as last read."""
        return Reader(self.record, self.home, self._store, self._tapes, self._reach, self.unstored is None)

    async def refresh(self) -> None:
        """Raises `GoneError` if it has been deleted. Its folder then goes again, since a tool that was running at the
        time may have made it anew. Every call in a session ends in a write, and a write that fails comes here."""
        if self.unstored is not None:
            return
        record = await layout.load(self._store, self.home)
        if record is None or record.uid != self.record.uid:
            if record is None or record.created_at != self.record.created_at:  # else an import has the folder now
                await asyncio.to_thread(shutil.rmtree, self.workspace, ignore_errors=True)
            raise GoneError(f"The session {self.session_id!r} has been deleted.")
        self.record = record

    def change(self, *, even_when_full: bool = False) -> Change:
        """For records that go with this session. The change fails if it has gone already."""
        return Change(self.home, even_when_full=even_when_full).expect(layout.UID, self.record.uid.encode())

    async def update(self, changes_to: Callable[[SessionRecord], dict[str, Any]]) -> None:
        """Change settings, without losing a change that another request makes at the same moment."""
        while True:
            await self.refresh()
            changes = changes_to(self.record)
            convert({name: changes[name] for name in changes.keys() & SessionSpec.__struct_fields__}, SessionSpec)
            changed = replace(self.record, stamp=new_uid(), **changes)
            # A full store must not keep a permission from being taken away.
            change = Change(self.home, even_when_full=True).expect(layout.STATE, layout.state_of(self.record))
            if await self._store.commit(layout.put_whole(change, changed)):
                self.record = changed
                return

    # Permissions

    def permits(self, name: str) -> bool:
        """By the record as last read."""
        record = self.record
        if record.denied_tools and matches(record.denied_tools, name):
            return False
        return matches(record.allowed_tools, name)

    async def is_tool_allowed(self, name: str) -> bool:
        await self.refresh()
        return self.permits(name)

    async def get_allowed_tools(self) -> list[str] | None:
        """Names and globs, less the names that are denied. None: all that are not denied."""
        await self.refresh()
        allowed = self.record.allowed_tools
        return allowed and [name for name in allowed if not matches(self.record.denied_tools, name)]

    async def set_allowed_tools(self, names: Iterable[str] | None) -> None:
        """Replace the allowed list; denials stay. None resets both."""
        allowed = None if names is None else _listed(names)
        await self.update(
            lambda held: {"allowed_tools": allowed, "denied_tools": [] if names is None else held.denied_tools}
        )

    async def allow_tool(self, name: str) -> None:
        await self.allow_tools([name])

    async def allow_tools(self, names: Iterable[str]) -> None:
        """Lift the denial of these tools, and add them to the allowed list if there is one."""
        names = _listed(names)

        def change(record: SessionRecord) -> dict[str, Any]:
            allowed = record.allowed_tools
            return {
                "allowed_tools": None if allowed is None else list(dict.fromkeys([*allowed, *names])),
                "denied_tools": [name for name in record.denied_tools if name not in names],
            }

        await self.update(change)

    async def disallow_tool(self, name: str) -> None:
        def change(record: SessionRecord) -> dict[str, Any]:
            return {
                "allowed_tools": record.allowed_tools and [each for each in record.allowed_tools if each != name],
                "denied_tools": list(dict.fromkeys([*record.denied_tools, name])),
            }

        await self.update(change)

    async def reset_tool_permissions(self) -> None:
        await self.set_allowed_tools(None)

    # The tape

    async def add_message(self, message: Message | str | None = None, content: Any = None, **fields: Any) -> None:
        """Append an OpenAI message, given whole or as a role, its content and any other fields.

        A system or developer message takes the place of the earlier one.
        """
        given = {"role": message} if isinstance(message, str) else dict(message or {})
        given |= fields if content is None else {**fields, "content": content}
        [message] = check_messages([as_json(given, "message")])
        async with self.exclusive() as tape:
            draft = Draft(tape, tape.head)
            if message["role"] in SYSTEM_ROLES:
                draft.set_system(message)
            else:
                draft.accept(message)
            await self.save(draft)

    async def get_messages(self, after: int = 0) -> list[Message]:
        """The current branch as the model sees it, tool steps included; with `after`, only later entries."""
        await self.refresh()
        tape = await self.tape()
        entries = [tape.system, *tape.branch] if tape.system else tape.branch
        whole = [await self.reader.whole(entry) for entry in entries if entry.id > after]
        return [copy.deepcopy(entry.message) for entry in whole if entry.message]

    async def entries(self, after: int = 0, limit: int = PAGE) -> list[Entry]:
        """A page of the whole tape, old branches included."""
        entries = await self.reader.page(after, limit)
        while entries and len(entries) < limit and entries[-1].id < self.record.last_entry:
            if not (more := await self.reader.page(entries[-1].id, limit - len(entries))):
                break
            entries += more
        return entries

    async def writes(self) -> list[layout.Write]:
        """Where it has no `user`: those that named users have made, the earliest first."""
        stored = self._store.records(self.home, layout.WRITES)
        return [msgspec.json.decode(record.value, type=layout.Write) async for record in stored]

    async def author_of(self, entry: Entry) -> str | None:
        """The named user whose request added this entry."""
        if self.record.users:
            for write in await self.writes():
                if write.after < entry.id <= write.last:
                    return write.user
        return self.record.user

    async def tape(self) -> Tape:
        """The whole tape, up to the record as last read."""
        return await self.reader.whole_tape()

    @asynccontextmanager
    async def exclusive(self, wait: float | None = None) -> AsyncIterator[Tape]:
        """Take this session's turn, on any replica. Raises TimeoutError after `wait` seconds.

        Of a long tape it reads only what a prompt can hold. It is refused while a background response has the session.
        """
        if self.record.response_id:
            await self.refresh()
            self._check_free()
        async with self._store.lease(self.home, wait):
            await self.refresh()
            self._check_free()
            yield await self.reader.tape_for_a_turn()

    def _check_free(self) -> None:
        if running := self.record.response_id:
            raise ConflictError(
                f"The background response {running} is still running in the session {self.session_id!r}. "
                f"Wait for it, or cancel it with POST /v1/responses/{running}/cancel.",
                code="session_busy",
                headers={"x-should-retry": "false"},
            )

    async def save(self, draft: Draft, tokens: int = 0, fill: Fill | None = None, first: Sequence[Change] = ()) -> bool:
        """Store the draft's new entries as one unit, with the tokens that they cost.

        The changes in `first` are made before. False, with nothing stored, if what `fill` expects is not so.
        """
        tape = draft.tape
        # Most chains are never followed. One that is will have its tape read then.
        is_one_off = draft.is_complete and self.unstored is not None
        for entry in draft.unsaved:
            entry.aside = draft.is_aside
        async with tape.lock:
            while True:
                await self._agree_with(tape)
                if draft.is_alone and (tape.head is not draft.head or tape.has_strayed):
                    raise ConflictError(f"Another turn wrote to the session {self.session_id!r} during this one.")
                before = self.record
                change = Change(self.home)
                if draft.amended:
                    change.put(layout.entry_name(before, draft.amended.id), values.row_of(draft.amended))
                packed = await self._pack(change, tape, draft.unsaved, draft.parent)
                if packed and await self._write(change, len(packed.rows), tokens, fill, first):
                    if not is_one_off:
                        await self._grow(tape, draft.unsaved, packed)
                    break
                if not await self._has_changed_since(before):
                    return False
        draft.unsaved = []
        draft.amended = None
        draft.head = tape.head
        draft.parent = draft.entries[-1] if draft.entries else None
        return True

    async def add_beside(self, entry: Entry) -> None:
        """Tape an entry that is no message, such as a direct call. It does not wait for a running turn."""
        tape = await self.reader.recent_tape()
        async with tape.lock:
            while True:
                await self._agree_with(tape)
                change = Change(self.home)
                packed = await self._pack(change, tape, [entry], tape.head)
                if packed and await self._write(change, 1, 0, None, ()):
                    await self._grow(tape, [entry], packed)
                    return
                await self.refresh()

    async def touch(self, tokens: int = 0, fill: Fill | None = None, first: Sequence[Change] = ()) -> bool:
        """Count as activity, and add to the session's spend. It works in a full store too, and is otherwise `save`."""
        while True:
            before = self.record
            if await self._write(Change(self.home, even_when_full=True), 0, tokens, fill, first):
                return True
            if not await self._has_changed_since(before):
                return False

    def put_away(self) -> None:
        """Drop this process's copy of the tape, since no turn is coming soon."""
        self._tapes.drop(self.record.uid)

    async def _has_changed_since(self, before: SessionRecord) -> bool:
        await self.refresh()
        return layout.state_of(self.record) != layout.state_of(before)

    async def _agree_with(self, tape: Tape) -> None:
        """Bring the record and the tape to the same last entry. The process's other requests share the tape."""
        if self.record.last_entry < tape.last_id:
            await self.refresh()
        if self.record.last_entry < tape.last_id:  # the store has lost writes, so our copy is of another tape
            self.put_away()
            raise ConflictError(f"The stored tape of the session {self.session_id!r} changed during this turn.")
        if self.record.last_entry > tape.last_id:
            await self.reader.catch_up(tape)
            if self.record.last_entry != tape.last_id:
                await self._agree_with(tape)

    async def _pack(self, change: Change, tape: Tape, entries: list[Entry], parent: Entry | None) -> Packed | None:
        """Add the entries to the change. None if the record has been read again meanwhile, and has moved on."""
        _number(entries, tape.last_id, parent)
        packed = await values.pack(entries)
        if self.record.last_entry != tape.last_id:
            return None
        packed.add_to(change, self.record)
        return packed

    async def _grow(self, tape: Tape, entries: list[Entry], packed: Packed) -> None:
        packed.let_go()
        for start in range(0, len(entries), values.BATCH):
            if start:
                await make_way()
            end = start + values.BATCH
            self.reader.grow(tape, entries[start:end], packed.rows[start:end])

    async def _write(
        self, change: Change, entries: int, tokens: int, fill: Fill | None, first: Sequence[Change]
    ) -> bool:
        """Commit the change with the session's new state, unless the stored state is no longer the one last read."""
        record = replace(self.record, last_active=time.time())
        record.last_entry += entries
        record.tokens_spent += tokens
        if fill:
            fill(change, record)
        if self.unstored is None:
            change.expect(layout.STATE, layout.state_of(self.record))
        else:
            change.expect(layout.STATE, None)
            change.even_when_full = False
            first = [*first, *self.unstored]
        commit = self._store.commit
        writer = self.writer
        if writer and writer.name != record.user:
            layout.Write(writer.name, record.last_active, self.record.last_entry, record.last_entry).add_to(change)
            if writer.name not in record.everybody:
                record.users = [*record.everybody, writer.name]
                record.stamp = new_uid()
                first = [*layout.linking(record, [writer.name], is_listed=self.unstored != []), *first]
                commit = writer.commit_unless_erased
        if self.unstored is None and record.stamp == self.record.stamp:
            layout.put_state(change, record)
        else:
            layout.put_whole(change, record)
        if not await commit(*first, change):
            return False
        self.record = record
        self.unstored = None
        return True


def _number(entries: list[Entry], last_id: int, parent: Entry | None) -> None:
    """Each also gets a time of its own, since the ids of a conversation's items are made from that."""
    previous = None
    for entry_id, entry in enumerate(entries, last_id + 1):
        entry.id = entry_id
        entry.parent_id = parent.id if parent else None
        if previous and entry.created_at <= previous.created_at:
            entry.created_at = previous.created_at + _MICROSECOND
        previous = entry
        if entry.kind == "message":
            parent = entry


def _listed(names: Iterable[str]) -> list[str]:
    """One name is not taken for its letters: the `*` of `file_*` would allow every tool."""
    return [names] if isinstance(names, str) else list(names)


@lru_cache(1024)
def _folder(workspaces: Path, key: str, session_id: str, created_at: datetime) -> Path:
    """The time tells it from an earlier session's of this id and, unlike the uid, survives an import."""
    return workspaces / "sessions" / layout.address(key, f"{session_id}/{created_at.astimezone(UTC).isoformat()}")
