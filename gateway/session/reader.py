"""Reading a session's stored entries: a page of them, their large values, or the tape that they make."""

import asyncio
from collections.abc import Callable
from contextlib import suppress
from dataclasses import dataclass
from operator import attrgetter
from typing import NoReturn

import msgspec

from gateway.common.heavy import HEAVY_BYTES, make_way
from gateway.errors import GoneError, LostError, UnavailableError
from gateway.session import bookmarks, layout, values
from gateway.session.bookmarks import Bookmark
from gateway.session.records import Entry, SessionRecord, Value
from gateway.session.tape import Tape
from gateway.session.tapes import LARGEST_KEPT_BYTES, Tapes
from gateway.store import Change, Store

PAGE = 500
PAGE_BYTES = 32 << 20

_REVIEW_BYTES = 1 << 20
_SHORT_ENTRIES = 30
_NEEDED = 1.2
_BOOKMARKED = 1.5
"""In windows. A model may count fewer tokens than we do, and a turn may go back a little."""

_apart_of = attrgetter("apart")


@dataclass(frozen=True)
class Reach:
    """The most that a prompt takes from a tape."""

    window: Callable[[], int] = lambda: 128_000
    """The largest of any upstream, in tokens. A reload may change it."""
    attachment_bytes: int = 32 << 20


class Reader(msgspec.Struct):
    record: SessionRecord
    home: str
    store: Store
    tapes: Tapes
    reach: Reach
    is_stored: bool
    """False for a session that its first write is to create."""

    # Entries

    async def page(self, after: int, limit: int) -> list[Entry]:
        """Whole entries. It stops short of `limit` once they are large."""
        return await self.page_of(await self.stored_page(after, limit))

    async def timeline(self, after: int, limit: int) -> list[Entry]:
        """The same entries, for a person to look at. Where they are large, the older ones keep their stand-ins."""
        entries = await self.stored_page(after, limit)
        latest = await self.page_of(entries[::-1])
        return entries[: len(entries) - len(latest)] + latest[::-1]

    async def stored_page(self, after: int, limit: int) -> list[Entry]:
        entries: list[Entry] = []
        size = 0
        limit = min(limit, self.record.last_entry - after)
        while len(entries) < limit and size < PAGE_BYTES:
            rows = await self._rows(after + len(entries), min(limit - len(entries), PAGE))
            entries += map(values.unpack, rows)
            size += sum(map(len, rows))
        return entries

    async def _rows(self, after: int, limit: int) -> list[bytes]:
        """At least one, since the record says that there are more."""
        record = self.record
        found = await self.store.scan(self.home, layout.entries_of(record), layout.entry_name(record, after), limit)
        return [each.value for each in found] or await self._missing()

    async def page_of(self, entries: list[Entry]) -> list[Entry]:
        """The first of these, made whole: as many as are not too large together."""
        page: list[Entry] = []
        size = 0
        for entry in entries:
            size += sum(value.size for value in _values_of(entry))
            if page and size > PAGE_BYTES:
                break
            page.append(await self.whole(entry))
        return page

    async def whole(self, entry: Entry) -> Entry:
        return await values.restored(entry, entry.apart.values, self._value) if entry.apart else entry

    async def for_prompt(self, entries: list[Entry]) -> list[Entry]:
        """With their messages whole, but for the oldest attachments where there are more than a request can carry."""
        if not any(map(_apart_of, entries)):
            return entries
        entries = list(entries)
        room = self.reach.attachment_bytes
        for index in reversed([index for index, entry in enumerate(entries) if entry.apart]):
            wanted = []
            for value in reversed(_values_of(entries[index], "message")):
                room -= value.size if value.is_attachment else 0
                if room >= 0 or not value.is_attachment:
                    wanted.append(value)
            entries[index] = await values.restored(entries[index], wanted[::-1], self._value)
        return entries

    async def with_text(self, entry: Entry) -> Entry:
        """With its message whole, but for the attachments."""
        wanted = [value for value in _values_of(entry, "message") if not value.is_attachment]
        return await values.restored(entry, wanted, self._value) if wanted else entry

    async def _value(self, digest: str) -> bytes:
        value = await self.store.value(self.home, layout.value_name(digest)) or await self._missing()
        await (make_way() if len(value) > HEAVY_BYTES else asyncio.sleep(0))
        return value

    async def entry(self, entry_id: int) -> Entry:
        [row] = await self._rows(entry_id - 1, 1)
        return values.unpack(row)

    async def _missing(self) -> NoReturn:
        held = await layout.load(self.store, self.home)
        if held is None or held.uid != self.record.uid:
            raise GoneError(f"The session {self.record.session_id!r} has been deleted.")
        raise LostError.of(self.record.session_id)

    # Tapes

    async def whole_tape(self) -> Tape:
        tape = self.tapes.get(self.record.uid)
        if tape is None or not tape.is_whole:
            tape = Tape()
            self.tapes.keep(self.record.uid, tape)
        return await self._up_to_date(tape)

    async def recent_tape(self) -> Tape:
        """The tape from its bookmark on, or more."""
        uid = self.record.uid
        tape = self.tapes.get(uid)
        if tape is None:
            begun = await self._at_bookmark()
            tape = self.tapes.get(uid) or begun  # another request may have come first
            self.tapes.keep(uid, tape)
        await self._up_to_date(tape)
        return await self.whole_tape() if tape.has_strayed else tape

    async def tape_for_a_turn(self) -> Tape:
        """The same, with enough to fill the window. It also moves the bookmark."""
        if not self.is_stored:
            return Tape()
        tape = await self.recent_tape()
        window = self.reach.window()
        review = tape.size // _REVIEW_BYTES, window
        if tape.reviewed == review:
            return tape
        if not tape.is_whole and await bookmarks.depth_holding(tape, int(window * _NEEDED)) is None:
            tape = await self.whole_tape()
        tape.reviewed = review
        if tape.size >= _REVIEW_BYTES:
            await self._move_bookmark(tape, int(window * _BOOKMARKED))
        return tape

    async def catch_up(self, tape: Tape) -> None:
        """For the holder of the tape's lock."""
        while tape.last_id < self.record.last_entry:
            rows = await self._rows(tape.last_id, PAGE)
            self.grow(tape, [values.unpack(row) for row in rows], rows)
            if len(rows) == PAGE:
                await asyncio.sleep(0)  # a store in memory never yields
        if tape.system and tape.system.apart:
            tape.system = await self.whole(tape.system)

    def grow(self, tape: Tape, entries: list[Entry], rows: list[bytes]) -> None:
        tape.add(entries, sum(map(len, rows)))
        if self.tapes.get(self.record.uid) in (None, tape) and not tape.is_retired:
            self.tapes.keep(self.record.uid, tape)

    async def _up_to_date(self, tape: Tape) -> Tape:
        if tape.last_id < self.record.last_entry or (tape.system and tape.system.apart):
            async with tape.lock:
                await self.catch_up(tape)
        return tape

    # The bookmark

    @property
    def _bookmark_name(self) -> str:
        return f"bookmark:{self.record.uid}"

    async def _at_bookmark(self) -> Tape:
        if self.record.last_entry <= _SHORT_ENTRIES:
            return Tape()
        note = await self.store.value(self.home, self._bookmark_name)
        mark = msgspec.json.decode(note, type=Bookmark) if note else None
        if mark is None or mark.entry_id > self.record.last_entry:
            return Tape()
        first = await self.entry(mark.entry_id)
        tape = Tape.starting_at(
            first, mark.depth, mark.tokens, await self.entry(mark.task_id), mark.task_depth, mark.summary
        )
        if mark.system_id and mark.system_id < mark.entry_id:
            tape.system = await self.entry(mark.system_id)
        return tape

    async def _move_bookmark(self, tape: Tape, tokens: int) -> None:
        depth = await bookmarks.depth_holding(tape, tokens)
        if depth is None or depth <= tape.unread + _SHORT_ENTRIES:
            return
        note = msgspec.json.encode(bookmarks.bookmark_at(tape, depth))
        with suppress(UnavailableError):  # the old one will do
            change = Change(self.home).expect(layout.UID, self.record.uid.encode())
            await self.store.commit(change.put(self._bookmark_name, note))
            if tape.size > LARGEST_KEPT_BYTES and depth - tape.unread > len(tape.branch) - depth:
                tape.is_retired = True
                self.tapes.drop(self.record.uid)


def _values_of(entry: Entry, field: str | None = None) -> list[Value]:
    return [value for value in entry.apart.values if field in (None, value.place[0])] if entry.apart else []
