"""A store that lasts as long as the process."""

import heapq
import time
from collections.abc import Iterable, Mapping
from typing import NamedTuple

from msgspec.structs import replace

from gateway.session.records import SessionRecord
from gateway.session.stores.base import Store


class _Note(NamedTuple):
    value: bytes
    expires_at: float
    group: str | None


class MemoryStore(Store):
    keeps_values = True

    def __init__(self) -> None:
        super().__init__()
        self._records: dict[tuple[str, str], SessionRecord] = {}
        self._living: set[tuple[str, str]] = set()
        self._tapes: dict[str, list[bytes]] = {}
        self._values: dict[str, dict[str, bytes]] = {}
        self._notes: dict[str, _Note] = {}

    async def load(self, key: str, session_id: str) -> SessionRecord | None:
        record = self._records.get((key, session_id))
        return record and replace(record)

    async def swap(self, old: SessionRecord | None, new: SessionRecord | None) -> bool:
        either = old or new
        assert either
        name = either.key, either.session_id
        held = self._records.get(name)
        if (held and held.stamp) != (old and old.stamp):
            return False
        if held and new and held.uid == new.uid:
            new = replace(new, last_entry=held.last_entry, last_active=held.last_active, tokens_spent=held.tokens_spent)
        elif held:
            self._tapes.pop(held.uid, None)
            self._values.pop(held.uid, None)
            self._living.discard(name)
            del self._records[name]
        if new:
            self._records[name] = replace(new)
            if not new.gone:
                self._living.add(name)
        return True

    async def sessions(self, key: str | None, after: tuple[str, str] | None, limit: int) -> list[SessionRecord]:
        return self._page(self._records, key, after, limit)

    async def living(self, key: str | None, after: tuple[str, str] | None, limit: int) -> list[SessionRecord]:
        return self._page(self._living, key, after, limit)

    def _page(
        self, names: Iterable[tuple[str, str]], key: str | None, after: tuple[str, str] | None, limit: int
    ) -> list[SessionRecord]:
        later = (name for name in names if key in (None, name[0]) and name > (after or ("", "")))
        return [replace(self._records[name]) for name in heapq.nsmallest(limit, later)]

    async def due(self, now: float, limit: int) -> list[SessionRecord]:
        records = (self._records[name] for name in self._living)
        return [replace(r) for r in records if r.expires_at is not None and r.expires_at <= now][:limit]

    async def append(self, record: SessionRecord, last_entry: int, rows: list[bytes], tokens: int) -> bool:
        return await self.append_with_values(record, last_entry, rows, tokens, {})

    async def append_with_values(
        self, record: SessionRecord, last_entry: int, rows: list[bytes], tokens: int, values: Mapping[str, bytes]
    ) -> bool:
        held = self._records.get((record.key, record.session_id))
        if held is None or held.uid != record.uid or (rows and held.last_entry != last_entry):
            return False
        self._tapes.setdefault(held.uid, []).extend(rows)
        self._values.setdefault(held.uid, {}).update(values)
        held.last_entry += len(rows)
        held.tokens_spent += tokens
        held.last_active = time.time()
        return True

    async def entries(self, record: SessionRecord, after: int, limit: int) -> list[bytes]:
        return self._tapes.get(record.uid, [])[after : after + limit]

    async def value(self, record: SessionRecord, digest: str) -> bytes | None:
        return self._values.get(record.uid, {}).get(digest)

    async def put_note(
        self, name: str, value: bytes, ttl: float, *, group: str | None = None, only_new: bool = False
    ) -> bool:
        if only_new and await self.get_note(name) is not None:
            return False
        self._notes[name] = _Note(value, time.time() + ttl, group)
        return True

    async def get_note(self, name: str) -> bytes | None:
        note = self._notes.get(name)
        return note.value if note and note.expires_at > time.time() else None

    async def delete_note(self, name: str) -> None:
        self._notes.pop(name, None)

    async def notes(self, group: str) -> dict[str, bytes]:
        now = time.time()
        return {name: note.value for name, note in self._notes.items() if note.group == group and note.expires_at > now}

    async def note_names(self, prefix: str) -> list[str]:
        return [name for name in self._notes if name.startswith(prefix)]

    async def sweep_notes(self) -> None:
        now = time.time()
        self._notes = {name: note for name, note in self._notes.items() if note.expires_at > now}
