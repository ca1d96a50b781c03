"""The default store: one SQLite file, which the server and the commands can use at once."""

import asyncio
import fcntl
import hashlib
import os
import sqlite3
import time
from collections.abc import Mapping
from contextlib import closing, suppress
from functools import cached_property
from pathlib import Path
from typing import Any

import msgspec

from gateway import private
from gateway.common.heavy import LIGHT
from gateway.errors import ConfigError, UnavailableError
from gateway.session.records import STORE_VERSION, SessionRecord, check_format
from gateway.session.stores.base import PIECE_BYTES, Store, even_when_full, pieces
from gateway.session.stores.database import Database, is_full
from gateway.session.stores.reserve import Reserve

_LIVING = "NOT json_extract(CAST(record AS TEXT), '$.gone')"
_SCHEMA = (
    """CREATE TABLE IF NOT EXISTS sessions (
        key TEXT NOT NULL, session_id TEXT NOT NULL, uid TEXT NOT NULL, stamp TEXT NOT NULL, ttl REAL NOT NULL,
        record BLOB NOT NULL, last_entry INTEGER NOT NULL, last_active REAL NOT NULL, tokens_spent INTEGER NOT NULL,
        PRIMARY KEY (key, session_id)) WITHOUT ROWID""",
    """CREATE TABLE IF NOT EXISTS entries (
        uid TEXT NOT NULL, id INTEGER NOT NULL, entry BLOB NOT NULL, PRIMARY KEY (uid, id)) WITHOUT ROWID""",
    """CREATE TABLE IF NOT EXISTS notes (
        name TEXT PRIMARY KEY, note_group TEXT, expires_at REAL NOT NULL, value BLOB NOT NULL)""",
    "CREATE INDEX IF NOT EXISTS notes_by_group ON notes (note_group)",
    "CREATE INDEX IF NOT EXISTS notes_by_expiry ON notes (expires_at)",
    """CREATE TABLE IF NOT EXISTS pieces (
        uid TEXT NOT NULL, digest TEXT NOT NULL, number INTEGER NOT NULL, piece BLOB NOT NULL,
        PRIMARY KEY (uid, digest, number))""",
    "CREATE TABLE IF NOT EXISTS discarded (uid TEXT PRIMARY KEY) WITHOUT ROWID",  # tapes that are yet to be erased
    f"CREATE INDEX IF NOT EXISTS living ON sessions (key, session_id) WHERE {_LIVING}",
    f"PRAGMA user_version = {STORE_VERSION}",
)
_SELECT = "SELECT record, last_entry, last_active, tokens_spent FROM sessions"
_SELECT_LIVING = f"{_SELECT} INDEXED BY living WHERE {_LIVING}"
_ONE = "WHERE key = ? AND session_id = ?"
_COLUMNS = {"entries": ("id", "entry"), "notes": ("rowid", "value"), "pieces": ("rowid", "piece")}
_ROW_BYTES = {"entries": 200, "notes": 16_000, "pieces": 8000}
"""What deleting a row writes, besides its content. A tape's entries lie together, and other rows each on their page."""
_LONGEST_ROW = 64 * 1024
"""A search of `entries` reads the whole of each row that it passes, so one huge row would slow every session's writes.
Such a row is left empty there, and kept in `pieces` with no digest and with its entry's id as the number."""
_ROW = """CASE WHEN length(entry) THEN entry
    ELSE (SELECT piece FROM pieces WHERE pieces.uid = entries.uid AND digest = '' AND number = entries.id) END"""
_RECORD = msgspec.json.Decoder(SessionRecord)


class SqliteStore(Store):
    keeps_values = True
    shares_leases = True

    def __init__(self, path: str | Path) -> None:
        super().__init__()
        self.path = Path(path).absolute()
        self._reserve = Reserve(self.path.with_suffix(".reserve"))

    async def open(self) -> None:
        await asyncio.to_thread(lambda: self._database)

    async def close(self) -> None:
        if database := vars(self).get("_database"):
            await database.close()
            os.close(self._leases)

    @cached_property
    def _database(self) -> Database:
        """Connected by `open`, or else at its first use."""
        try:
            try:
                database = self._connect()
            except sqlite3.Error as error:
                if not is_full(error):
                    raise
                self._reserve.release()
                database = self._connect()
        except (OSError, sqlite3.Error) as error:
            raise ConfigError(f"{self.path} cannot be opened: {error}. Mend that, or set another data_dir.") from None
        self._reserve.refill()
        return database

    def _connect(self) -> Database:
        """One process at a time: when two switch a new file to WAL mode, SQLite refuses one without waiting."""
        version = self._check_file()
        if "_leases" not in vars(self):
            self._leases = os.open(self.path.with_suffix(".leases"), os.O_RDWR | os.O_CREAT, 0o600)
        fcntl.lockf(self._leases, fcntl.LOCK_EX, 1, _byte_for("connecting"))
        try:
            database = Database(self.path, self._reserve)
            if version < STORE_VERSION:
                with closing(sqlite3.connect(self.path)) as db:
                    db.executescript(f"BEGIN IMMEDIATE; {'; '.join(_SCHEMA)}; COMMIT")
                    if db.execute("PRAGMA auto_vacuum").fetchone() == (0,):
                        with suppress(sqlite3.Error):  # with no room for a copy, free pages are only used again
                            db.executescript("PRAGMA auto_vacuum=INCREMENTAL; VACUUM; PRAGMA wal_checkpoint(TRUNCATE)")
            return database
        finally:
            fcntl.lockf(self._leases, fcntl.LOCK_UN, 1, _byte_for("connecting"))

    def _check_file(self) -> int:
        """Its format version: 0 for one that has no tables yet."""
        if not self.path.exists():
            private.make_folder(self.path.parent)
            self.path.touch(mode=0o600)
            return 0
        with closing(sqlite3.connect(f"{self.path.as_uri()}?mode=ro", uri=True)) as untouched:
            [version] = untouched.execute("PRAGMA user_version").fetchone()
        check_format(version, str(self.path))
        return int(version)

    async def load(self, key: str, session_id: str) -> SessionRecord | None:
        return next(map(_record, self._database.read(f"{_SELECT} {_ONE}", (key, session_id))), None)

    async def swap(self, old: SessionRecord | None, new: SessionRecord | None) -> bool:
        either = old or new
        assert either
        name = either.key, either.session_id

        def swap(db: sqlite3.Connection) -> bool:
            held = db.execute(f"SELECT stamp FROM sessions {_ONE}", name).fetchone()
            if (held and held[0]) != (old and old.stamp):
                return False
            settings = (new.stamp, new.ttl, msgspec.json.encode(new)) if new else ()
            if old and new and old.uid == new.uid:
                db.execute(f"UPDATE sessions SET stamp = ?, ttl = ?, record = ? {_ONE}", (*settings, *name))
                return True
            if old:
                db.execute(f"DELETE FROM sessions {_ONE}", name)
                db.execute("INSERT OR IGNORE INTO discarded VALUES (?)", (old.uid,))
                _erase_some(db, old.uid)
            if new:
                row = (*name, new.uid, *settings, new.last_entry, new.last_active, new.tokens_spent)
                db.execute("INSERT INTO sessions VALUES (?, ?, ?, ?, ?, ?, ?, ?, ?)", row)
            return True

        if old is None:
            return await self._database.write(swap)
        if new and new.uid == old.uid:
            with even_when_full():
                return await self._database.write(swap)
        swapped = await self._database.delete(swap)
        with suppress(UnavailableError):  # the session is gone, and `sweep_notes` will finish this
            await self._erase(old.uid)
        return swapped

    async def _erase(self, uid: str) -> None:
        """In steps, since each needs as much room on the disk as it frees."""
        while self._database.read("SELECT 1 FROM discarded WHERE uid = ?", (uid,)):
            await self._database.delete(lambda db: _erase_some(db, uid))
        await self._database.shrink()

    async def sessions(self, key: str | None, after: tuple[str, str] | None, limit: int) -> list[SessionRecord]:
        return await self._listed(f"{_SELECT} WHERE", key, after, limit)

    async def living(self, key: str | None, after: tuple[str, str] | None, limit: int) -> list[SessionRecord]:
        return await self._listed(f"{_SELECT_LIVING} AND", key, after, limit)

    async def _listed(
        self, select: str, key: str | None, after: tuple[str, str] | None, limit: int
    ) -> list[SessionRecord]:
        start = max(after or ("", ""), (key or "", ""))
        sql = f"{select} (key, session_id) > (?, ?) ORDER BY key, session_id LIMIT ?"
        await asyncio.sleep(0)  # many pages may hold only sessions that have just expired
        records = []
        for row in self._database.read(sql, (*start, limit)):
            records.append(_record(row))
            if len(row[0]) > LIGHT:
                await asyncio.sleep(0)
        return [record for record in records if key in (None, record.key)]

    async def due(self, now: float, limit: int) -> list[SessionRecord]:
        sql = f"{_SELECT_LIVING} AND ttl > 0 AND last_active + ttl <= ? LIMIT ?"  # a scan, so not on the event loop
        return list(map(_record, await self._database.write(lambda db: db.execute(sql, (now, limit)).fetchall())))

    async def append(self, record: SessionRecord, last_entry: int, rows: list[bytes], tokens: int) -> bool:
        return await self.append_with_values(record, last_entry, rows, tokens, {})

    async def append_with_values(
        self, record: SessionRecord, last_entry: int, rows: list[bytes], tokens: int, values: Mapping[str, bytes]
    ) -> bool:
        def append(db: sqlite3.Connection) -> bool:
            changed = db.execute(
                "UPDATE sessions SET last_entry = last_entry + ?, last_active = ?, tokens_spent = tokens_spent + ? "
                f"{_ONE} AND uid = ? AND (? OR last_entry = ?)",
                (len(rows), time.time(), tokens, record.key, record.session_id, record.uid, not rows, last_entry),
            ).rowcount
            if changed:
                _insert_rows(db, record.uid, last_entry + 1, rows)
                for digest, value in values.items():
                    cut = [(record.uid, digest, number, piece) for number, piece in enumerate(pieces(value))]
                    db.executemany("INSERT OR IGNORE INTO pieces VALUES (?, ?, ?, ?)", cut)
            return bool(changed)

        return await self._database.write(append, sum(map(len, [*rows, *values.values()])))

    async def entries(self, record: SessionRecord, after: int, limit: int) -> list[bytes]:
        await asyncio.sleep(0)  # a long tape is read in many pages, and must not hold up the loop
        sql = f"SELECT {_ROW} FROM entries WHERE uid = ? AND id > ? ORDER BY id LIMIT ?"
        return [row for (row,) in self._database.read(sql, (record.uid, after, limit))]

    async def value(self, record: SessionRecord, digest: str) -> bytes | None:
        sql = "SELECT piece FROM pieces WHERE uid = ? AND digest = ? AND number = ?"
        found: list[bytes] = []
        while rows := self._database.read(sql, (record.uid, digest, len(found))):
            found += rows[0]
            await asyncio.sleep(0)
        return b"".join(found) or None

    async def put_note(
        self, name: str, value: bytes, ttl: float, *, group: str | None = None, only_new: bool = False
    ) -> bool:
        now = time.time()
        sql = (
            "INSERT INTO notes VALUES (:name, :group, :expiry, :value) ON CONFLICT (name) DO UPDATE "
            "SET note_group = :group, expires_at = :expiry, value = :value WHERE NOT :only_new OR expires_at <= :now"
        )
        values = {"name": name, "group": group, "expiry": now + ttl, "value": value, "only_new": only_new, "now": now}
        return await self._database.write(lambda db: db.execute(sql, values).rowcount > 0, len(value))

    async def get_note(self, name: str) -> bytes | None:
        rows = self._database.read("SELECT value FROM notes WHERE name = ? AND expires_at > ?", (name, time.time()))
        return bytes(rows[0][0]) if rows else None

    async def delete_note(self, name: str) -> None:
        await self._database.delete(lambda db: db.execute("DELETE FROM notes WHERE name = ?", (name,)).rowcount)

    async def notes(self, group: str) -> dict[str, bytes]:
        sql = "SELECT name, value FROM notes WHERE note_group = ? AND expires_at > ?"
        return dict(self._database.read(sql, (group, time.time())))

    async def note_names(self, prefix: str) -> list[str]:
        return [name for (name,) in self._database.read("SELECT name FROM notes WHERE name GLOB ?", (f"{prefix}*",))]

    async def sweep_notes(self) -> None:
        now = time.time()
        while self._database.read("SELECT 1 FROM notes WHERE expires_at <= ? LIMIT 1", (now,)):
            await self._database.delete(lambda db: _delete_some(db, "notes", "expires_at <= ?", now))
        for (uid,) in self._database.read("SELECT uid FROM discarded"):  # left by a crash
            await self._erase(uid)
        await self._database.shrink()
        await asyncio.to_thread(self._reserve.refill)

    async def _claim(self, name: str) -> bool:
        """A lease is a lock on one byte of an empty file. The kernel drops it when the process dies."""
        try:
            fcntl.lockf(self._leases, fcntl.LOCK_EX | fcntl.LOCK_NB, 1, _byte_for(name))
        except (BlockingIOError, PermissionError):
            return False
        return True

    async def _release(self, name: str) -> None:
        fcntl.lockf(self._leases, fcntl.LOCK_UN, 1, _byte_for(name))


def _insert_rows(db: sqlite3.Connection, uid: str, first_id: int, rows: list[bytes]) -> None:
    numbered = []
    for number, row in enumerate(rows, first_id):
        if len(row) > _LONGEST_ROW:
            db.execute("INSERT INTO pieces VALUES (?, '', ?, ?)", (uid, number, row))
            numbered.append((uid, number, b""))
        else:
            numbered.append((uid, number, row))
    db.executemany("INSERT INTO entries VALUES (?, ?, ?)", numbered)


def _erase_some(db: sqlite3.Connection, uid: str) -> None:
    """One step of erasing what a deleted session has left. For most sessions it is the only one."""
    room = PIECE_BYTES
    for table, condition in (("entries", "uid = ?"), ("notes", "note_group = ?"), ("pieces", "uid = ?")):
        if (room := _delete_some(db, table, condition, uid, room)) <= 0:
            return
    db.execute("DELETE FROM discarded WHERE uid = ?", (uid,))


def _delete_some(db: sqlite3.Connection, table: str, condition: str, value: object, room: int = PIECE_BYTES) -> int:
    """Delete rows until they have taken up `room` bytes, and return what is left of it."""
    key, content = _COLUMNS[table]
    chosen = []
    with closing(db.execute(f"SELECT {key}, length({content}) FROM {table} WHERE {condition}", (value,))) as rows:
        for name, size in rows:
            chosen.append((value, name))
            if (room := room - size - _ROW_BYTES[table]) <= 0:
                break
    db.executemany(f"DELETE FROM {table} WHERE {condition} AND {key} = ?", chosen)
    return room


def _record(row: Any) -> SessionRecord:
    record = _RECORD.decode(row[0])
    record.last_entry, record.last_active, record.tokens_spent = row[1:]
    return record


def _byte_for(name: str) -> int:
    return int.from_bytes(hashlib.blake2b(name.encode(), digest_size=7).digest())
