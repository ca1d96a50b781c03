"""Reading what formats 1 and 2 stored: sessions, their tapes and large values, and notes.

Format 1 is format 2 without large values. A note is a named value that expires, and may be in a group.
"""

import sqlite3
import time
from abc import ABC, abstractmethod
from collections.abc import AsyncIterator, Sequence
from contextlib import closing
from functools import partial
from typing import Any, NamedTuple

import msgspec

from gateway.common.redis_link import RedisLink
from gateway.session import SessionRecord, layout
from gateway.store.base import PIECE_BYTES, Change
from gateway.store.database import SqliteFile
from gateway.store.redis import UPGRADING

_FOR_EVER = 9 * 365 * 86400
"""A note could not be without an expiry, so one that was to stay got a distant one."""
_PAGE = 100


class Note(NamedTuple):
    name: str
    value: bytes
    expires: float | None
    group: str | None
    """Mostly the uid of the session that it goes with."""

    def copied(self, owner: str, name: str) -> Change:
        return Change(owner).put(name, self.value, expires=self.expires)


class OldData(ABC):
    @abstractmethod
    async def exists(self) -> bool: ...

    @abstractmethod
    def sessions(self) -> AsyncIterator[SessionRecord]: ...

    @abstractmethod
    def rows(self, session: SessionRecord) -> AsyncIterator[bytes]:
        """Its entries, from the first."""

    @abstractmethod
    def values(self, session: SessionRecord) -> AsyncIterator[tuple[str, bytes]]:
        """Its large values, each after its digest."""

    @abstractmethod
    def note_names(self) -> AsyncIterator[str]: ...

    @abstractmethod
    async def note(self, name: str) -> Note | None:
        """None too for one that has expired."""

    @abstractmethod
    async def delete_tapes(self, sessions: Sequence[SessionRecord]) -> None: ...

    @abstractmethod
    async def delete(self) -> None:
        """All of it. `exists` is true until the last step."""


class OldTables(OldData):
    def __init__(self, database: SqliteFile) -> None:
        self._database = database

    async def exists(self) -> bool:
        return bool(self._tables())

    async def sessions(self) -> AsyncIterator[SessionRecord]:
        sql = """SELECT record, last_entry, last_active, tokens_spent FROM old_sessions
            WHERE (key, session_id) > (?, ?) ORDER BY key, session_id LIMIT ?"""
        after = "", ""
        while rows := self._database.read(sql, (*after, _PAGE)):
            for row in rows:
                session = _session(*row)
                after = session.key, session.session_id
                yield session

    async def rows(self, session: SessionRecord) -> AsyncIterator[bytes]:
        for number in range(1, session.last_entry + 1):
            found = self._database.read("SELECT entry FROM old_entries WHERE uid = ? AND id = ?", (session.uid, number))
            if not found:
                return
            [(row,)] = found
            if not row:  # a huge one was kept as a piece with no digest
                sql = "SELECT piece FROM old_pieces WHERE uid = ? AND digest = '' AND number = ?"
                [(row,)] = self._database.read(sql, (session.uid, number))
            yield row

    async def values(self, session: SessionRecord) -> AsyncIterator[tuple[str, bytes]]:
        if "old_pieces" not in self._tables():
            return
        digests = "SELECT DISTINCT digest FROM old_pieces WHERE uid = ? AND digest != ''"
        pieces = "SELECT piece FROM old_pieces WHERE uid = ? AND digest = ? ORDER BY number"
        for (digest,) in self._database.read(digests, (session.uid,)):
            yield digest, b"".join(piece for (piece,) in self._database.read(pieces, (session.uid, digest)))

    async def note_names(self) -> AsyncIterator[str]:
        sql = "SELECT name FROM old_notes WHERE name > ? ORDER BY name LIMIT ?"
        after = ""
        while rows := self._database.read(sql, (after, _PAGE)):
            for (after,) in rows:
                yield after

    async def note(self, name: str) -> Note | None:
        sql = "SELECT value, expires_at, note_group FROM old_notes WHERE name = ? AND expires_at > ?"
        for value, expires, group in self._database.read(sql, (name, time.time())):
            return Note(name, value, _unless_distant(expires), group)
        return None

    async def delete_tapes(self, sessions: Sequence[SessionRecord]) -> None:
        uids = [session.uid for session in sessions]
        for table in self._tables() & {"old_entries", "old_pieces"}:
            await self._delete_rows(table, f"uid IN ({', '.join('?' * len(uids))})", uids)

    async def delete(self) -> None:
        tables = self._tables()
        for table in tables & _COLUMNS.keys():
            await self._delete_rows(table, "true", [])

        def drop(db: sqlite3.Connection) -> None:
            for table in tables:
                db.execute(f"DROP TABLE {table}")

        await self._database.delete(drop)
        await self._database.shrink()

    async def _delete_rows(self, table: str, condition: str, values: Sequence[str]) -> None:
        """In steps, since each needs as much room on the disk as it frees."""
        while self._database.read(f"SELECT 1 FROM {table} WHERE {condition} LIMIT 1", values):
            await self._database.delete(partial(_delete_some, table, condition, values))

    def _tables(self) -> set[str]:
        sql = "SELECT name FROM sqlite_master WHERE type = 'table' AND name GLOB 'old_*'"
        return {name for (name,) in self._database.read(sql)}


_COLUMNS = {
    "old_sessions": ("key, session_id", "record"),
    "old_entries": ("uid, id", "entry"),
    "old_pieces": ("uid, digest, number", "piece"),
    "old_notes": ("rowid", "value"),
}
"""What tells a table's rows apart, and what holds their content."""


def _delete_some(table: str, condition: str, values: Sequence[str], db: sqlite3.Connection) -> None:
    key, content = _COLUMNS[table]
    chosen = []
    room = PIECE_BYTES
    with closing(db.execute(f"SELECT length({content}), {key} FROM {table} WHERE {condition}", values)) as rows:
        for size, *row_key in rows:
            chosen.append(row_key)
            room -= size + 500
            if room <= 0:
                break
    if chosen:
        db.executemany(f"DELETE FROM {table} WHERE ({key}) = ({', '.join('?' * len(chosen[0]))})", chosen)


_NOTE = "toolway:note:"
_GROUP = "toolway:group:"
_PIECES = "toolway:pieces:"
_TAPE_KINDS = ("tape", "values", "unfinished")
_OLD_KEYS = (_NOTE, _GROUP, _PIECES, "toolway:{index}:", *(f"toolway:{kind}:{{" for kind in ("session", *_TAPE_KINDS)))
"""The cache, the rates and the spend of keys are in Redis too, and stay as they are."""
_READ_NOTE = "return {redis.call('GET', KEYS[1]), redis.call('PTTL', KEYS[1])}"
_READ_ROWS = """
local rows, room = {}, tonumber(ARGV[3])
for index = tonumber(ARGV[1]), ARGV[2] - 1 do
    local row = redis.call('LINDEX', KEYS[1], index)
    if not row or room <= 0 then break end
    rows[#rows + 1], room = row, room - #row
end
return rows
"""


class OldKeys(OldData):
    def __init__(self, redis: RedisLink) -> None:
        self._redis = redis
        self._groups: dict[str, str] | None = None

    async def exists(self) -> bool:
        return bool(await self._redis.command("EXISTS", UPGRADING))

    async def sessions(self) -> AsyncIterator[SessionRecord]:
        async for keys in self._redis.keys("toolway:session:{*"):
            for key in keys:
                fields = await self._redis.command("HMGET", key, "record", "last_entry", "last_active", "tokens_spent")
                if fields[0]:
                    yield _session(*fields)

    async def rows(self, session: SessionRecord) -> AsyncIterator[bytes]:
        """The list may have more, from a write that never finished."""
        count = 0
        while count < session.last_entry:
            end = min(count + _PAGE, session.last_entry)
            rows = await self._redis.script(_READ_ROWS, [_key("tape", session)], [count, end, PIECE_BYTES])
            if not rows:
                return
            count += len(rows)
            for row in rows:
                yield row

    async def values(self, session: SessionRecord) -> AsyncIterator[tuple[str, bytes]]:
        key = _key("values", session)
        fields = {field.decode() for field in await self._redis.command("HKEYS", key)}
        for digest in {field.partition(":")[0] for field in fields}:
            pieces: list[bytes] = []
            while f"{digest}:{len(pieces)}" in fields:
                pieces.append(await self._redis.command("HGET", key, f"{digest}:{len(pieces)}"))
            yield digest, b"".join(pieces)

    async def note_names(self) -> AsyncIterator[str]:
        async for keys in self._redis.keys(f"{_NOTE}*"):
            for key in keys:
                yield key.decode().removeprefix(_NOTE)

    async def note(self, name: str) -> Note | None:
        value, milliseconds = await self._redis.script(_READ_NOTE, [_NOTE + name], [])
        if value is None:
            return None
        if value.startswith(_PIECES.encode()):
            key, count = value.split()
            pieces = [await self._redis.command("LINDEX", key, number) for number in range(int(count))]
            if None in pieces:
                return None
            value = b"".join(pieces)
        if self._groups is None:
            self._groups = await self._read_groups()
        expires = _unless_distant(time.time() + milliseconds / 1000) if milliseconds >= 0 else None
        return Note(name, value, expires, self._groups.get(name))

    async def delete_tapes(self, sessions: Sequence[SessionRecord]) -> None:
        for session in sessions:
            await self._redis.command("UNLINK", *(_key(kind, session) for kind in _TAPE_KINDS))

    async def delete(self) -> None:
        async for keys in self._redis.keys("toolway:*"):
            old = [key for key in keys if key.decode(errors="replace").startswith(_OLD_KEYS)]
            at_once = 1 if self._redis.is_cluster else _PAGE  # a cluster takes only keys of one slot together
            for start in range(0, len(old), at_once):
                await self._redis.command("UNLINK", *old[start : start + at_once])
        await self._redis.command("DEL", UPGRADING)

    async def _read_groups(self) -> dict[str, str]:
        """By the note's name. One that has moved is still listed in its earlier group, with an earlier expiry."""
        latest: dict[str, tuple[float, str]] = {}
        async for keys in self._redis.keys(f"{_GROUP}*"):
            for key in keys:
                group = key.decode().removeprefix(_GROUP)
                start = 0
                while page := await self._redis.command("ZRANGE", key, start, start + 999, "WITHSCORES"):
                    for name, expiry in zip(map(bytes.decode, page[::2]), page[1::2], strict=True):
                        latest[name] = max(latest.get(name, (0, "")), (float(expiry), group))
                    start += 1000
        return {name: group for name, (_, group) in latest.items()}


def _key(kind: str, session: SessionRecord) -> str:
    return f"toolway:{kind}:{{{layout.address(session.key, session.session_id)}}}"


def _session(encoded: bytes, last_entry: Any, last_active: Any, tokens_spent: Any) -> SessionRecord:
    session = msgspec.json.decode(encoded, type=SessionRecord)
    session.last_entry = int(last_entry)
    session.last_active = float(last_active)
    session.tokens_spent = int(tokens_spent)
    return session


def _unless_distant(expires: float) -> float | None:
    return expires if expires < time.time() + _FOR_EVER else None
