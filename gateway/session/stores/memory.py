"""A store that lasts as long as the process."""

import time
from typing import NamedTuple

from msgspec.structs import replace

from gateway.session.records import SessionRecord
from gateway.session.stores.base import Store


class _Note(NamedTuple):
    value: bytes
    expires_at: float
    group: str | None


class MemoryStore(Store):
    def __init__(self) -> None:
        super().__init__()
        self._records: dict[tuple[str, str], SessionRecord] = {}
        self._tapes: dict[str, list[bytes]] = {}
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
            del self._records[name]
        if new:
            self._records[name] = replace(new)
        return True

    async def sessions(self, key: str | None, after: tuple[str, str] | None, limit: int) -> list[SessionRecord]:
        names = sorted(name for name in self._records if key in (None, name[0]) and name > (after or ("", "")))
        return [replace(self._records[name]) for name in names[:limit]]

    async def due(self, now: float, limit: int) -> list[SessionRecord]:
        return [replace(r) for r in self._records.values() if r.expires_at is not None and r.expires_at <= now][:limit]

    async def append(self, record: SessionRecord, last_entry: int, rows: list[bytes], tokens: int) -> bool:
        held = self._records.get((record.key, record.session_id))
        if held is None or held.uid != record.uid or (rows and held.last_entry != last_entry):
            return False
        self._tapes.setdefault(held.uid, []).extend(rows)
        held.last_entry += len(rows)
        held.tokens_spent += tokens
        held.last_active = time.time()
        return True

    async def entries(self, record: SessionRecord, after: int, limit: int) -> list[bytes]:
        return self._tapes.get(record.uid, [])[after : after + limit]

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
        await self.sweep_notes()
        return {name: note.value for name, note in self._notes.items() if note.group == group}

    async def sweep_notes(self) -> None:
        now = time.time()
        self._notes = {name: note for name, note in self._notes.items() if note.expires_at > now}
