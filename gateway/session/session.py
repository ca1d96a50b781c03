"""One session: its permissions and its tape."""

import asyncio
import copy
import shutil
from collections.abc import AsyncIterator, Callable, Iterable, MutableMapping
from contextlib import asynccontextmanager, suppress
from datetime import UTC, datetime
from functools import lru_cache
from pathlib import Path
from typing import Any

import msgspec

from gateway.common.heavy import in_batches
from gateway.common.patterns import matches
from gateway.core.decoding import convert
from gateway.core.messages import SYSTEM_ROLES, Message, check_messages
from gateway.errors import ConflictError, GoneError, LostError
from gateway.session import values
from gateway.session.draft import Draft
from gateway.session.reader import PAGE, Reach, Reader
from gateway.session.records import CallRecord, Entry, SessionRecord, SessionSpec, as_json, new_uid
from gateway.session.stores import Store
from gateway.session.tape import Tape


class Session:
    """A handle on a stored session. `record` is as last read; the async methods read it afresh."""

    def __init__(
        self,
        record: SessionRecord,
        store: Store,
        tapes: MutableMapping[str, Tape],
        workspaces: Path,
        reach: Reach,
    ) -> None:
        self.record = record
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
        return Reader(self.record, self._store, self._tapes, self._reach)

    async def refresh(self) -> None:
        """Raises `GoneError` if it has been deleted. Its folder then goes again, since a tool that was running at the
        time may have made it anew. Every call in a session ends in a write, and a write that fails comes here."""
        record = await self._store.load(self.record.key, self.session_id)
        if record is None or record.uid != self.record.uid:
            if record is None or record.created_at != self.record.created_at:  # else an import has the folder now
                await asyncio.to_thread(shutil.rmtree, self.workspace, ignore_errors=True)
            raise GoneError(f"The session {self.session_id!r} has been deleted.")
        self.record = record

    async def check_intact(self) -> None:
        """Raises `LostError` if the store has dropped the tape."""
        if self.record.last_entry and not await self._store.is_intact(self.record):
            raise LostError.of(self.session_id)

    async def update(self, change: Callable[[SessionRecord], dict[str, Any]]) -> None:
        """Change settings, without losing a change that another request makes at the same moment."""
        while True:
            await self.refresh()
            changes = change(self.record)
            convert({name: changes[name] for name in changes.keys() & SessionSpec.__struct_fields__}, SessionSpec)
            changed = msgspec.structs.replace(self.record, stamp=new_uid(), **changes)
            if await self._store.swap(self.record, changed):
                self.record = changed
                return

    # Permissions

    def permits(self, name: str) -> bool:
        """By the record as last read."""
        return matches(self.record.allowed_tools, name) and not matches(self.record.denied_tools, name)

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

    async def tape(self) -> Tape:
        """The whole tape, up to the record as last read."""
        return await self.reader.whole_tape()

    async def reply_to(self, request_digest: str) -> Entry | None:
        """The entry that answered an Idempotency-Key, if it is recent enough to be in a prompt."""
        await self.refresh()
        entry = (await self.reader.recent_tape()).replies.get(request_digest)
        return await self.reader.whole(entry) if entry else None

    @asynccontextmanager
    async def exclusive(self, wait: float | None = None, *, response_id: str | None = None) -> AsyncIterator[Tape]:
        """Take this session's turn, on any replica. Raises TimeoutError after `wait` seconds.

        Of a long tape it reads only what a prompt can hold. While a background response has the session, only a caller
        with that `response_id` gets it.
        """
        if self.record.response_id not in (msgspec.UNSET, response_id):
            await self.refresh()
            self._check_free(response_id)
        async with self._store.lease(self._store.address(self.record.key, self.session_id), wait):
            await self.refresh()
            self._check_free(response_id)
            await self.check_intact()
            yield await self.reader.tape_for_a_turn()

    def _check_free(self, response_id: str | None) -> None:
        if (running := self.record.response_id) not in (msgspec.UNSET, response_id):
            raise ConflictError(
                f"The background response {running} is still running in the session {self.session_id!r}. "
                f"Wait for it, or cancel it with POST /v1/responses/{running}/cancel.",
                code="session_busy",
                headers={"x-should-retry": "false"},
            )

    async def save(self, draft: Draft, tokens: int = 0) -> None:
        """Store the draft's new entries as one unit, with the tokens that they cost."""
        entries, tape = draft.unsaved, draft.tape
        async with tape.lock:
            while True:
                if tape.head is not draft.head or tape.has_strayed:
                    raise ConflictError(f"Another turn wrote to the session {self.session_id!r} during this one.")
                if await self._append(tape, entries, draft.parent, tokens):
                    break
        draft.unsaved, draft.head = [], tape.head
        draft.parent = draft.entries[-1] if draft.entries else None

    async def record_call(self, call: CallRecord) -> None:
        """Tape a direct call. It is no part of the conversation, so it does not wait for a running turn."""
        tape, entries = await self.reader.recent_tape(), [Entry(kind="call", call=call)]
        async with tape.lock:
            while not await self._append(tape, entries, tape.head, 0):
                pass

    def put_away(self) -> None:
        """Drop this process's copy of the tape, since no turn is coming soon."""
        self._tapes.pop(self.record.uid, None)

    async def touch(self, tokens: int = 0) -> None:
        """Count as activity, and add to the session's spend."""
        if not await self._store.append(self.record, 0, [], tokens):
            with suppress(GoneError):
                await self.refresh()

    async def _append(self, tape: Tape, entries: list[Entry], parent: Entry | None, tokens: int) -> bool:
        """False means that somebody else appended first; the tape has then caught up, for another try."""
        for number, entry in enumerate(entries, tape.last_id + 1):
            entry.id, entry.parent_id = number, parent.id if parent else None
            parent = entry if entry.kind == "message" else parent
        packed = await values.pack(entries, apart=self._store.keeps_values)
        if not await packed.append_to(self._store, self.record, tape.last_id, tokens):
            await self.refresh()
            if self.record.last_entry < tape.last_id:  # the store has lost writes, so our copy is of another tape
                self._tapes.pop(self.record.uid, None)
                raise ConflictError(f"The stored tape of the session {self.session_id!r} changed during this turn.")
            await self.reader.catch_up(tape)
            return False
        self.record.tokens_spent += tokens
        packed.let_go()
        async for batch in in_batches(list(zip(entries, packed.rows, strict=True))):
            self.reader.grow(tape, [entry for entry, _ in batch], [row for _, row in batch])
        return True


def _listed(names: Iterable[str]) -> list[str]:
    """One name is not taken for its letters: the `*` of `file_*` would allow every tool."""
    return [names] if isinstance(names, str) else list(names)


@lru_cache(1024)
def _folder(workspaces: Path, key: str, session_id: str, created_at: datetime) -> Path:
    """The time tells it from an earlier session's of this id and, unlike the uid, survives an import."""
    return workspaces / "sessions" / Store.address(key, f"{session_id}/{created_at.astimezone(UTC).isoformat()}")
