"""The default store: one SQLite file, which the server and the commands can use at once.

A deletion needs as much room on the disk as it frees. So what is large is first only cut loose, and then erased in
steps: a dropped owner loses its name, and the pieces of a large value are listed as `discarded`.
"""

import asyncio
import copy
import fcntl
import hashlib
import os
import sqlite3
import time
from collections.abc import Sequence
from contextlib import closing, suppress
from functools import lru_cache
from pathlib import Path
from typing import Any

from gateway.errors import ConfigError, UnavailableError
from gateway.store.base import PIECE_BYTES, STORE_VERSION, Change, Record, Store, check_format, joined, pieces
from gateway.store.database import SqliteFile, is_full, prepare_file
from gateway.store.reserve import Reserve

_DISCARD = "WHEN old.first_piece IS NOT NULL BEGIN INSERT INTO discarded VALUES (old.first_piece, old.last_piece); END"
_SCHEMA = (
    "CREATE TABLE owners (id INTEGER PRIMARY KEY, owner TEXT UNIQUE)",
    # It has a rowid, since a table without one spends a whole page more on any row of over a kilobyte.
    """CREATE TABLE records (
        id INTEGER NOT NULL, name TEXT NOT NULL, due REAL, expires REAL, first_piece INTEGER, last_piece INTEGER,
        kind TEXT, value BLOB NOT NULL, PRIMARY KEY (id, name))""",
    "CREATE INDEX by_due ON records (kind, due) WHERE due IS NOT NULL",
    "CREATE INDEX by_expiry ON records (expires) WHERE expires IS NOT NULL",
    "CREATE TABLE pieces (number INTEGER PRIMARY KEY AUTOINCREMENT, piece BLOB NOT NULL)",
    "CREATE TABLE discarded (first_piece INTEGER PRIMARY KEY, last_piece INTEGER NOT NULL)",
    f"CREATE TRIGGER on_delete AFTER DELETE ON records {_DISCARD}",
    f"CREATE TRIGGER on_update AFTER UPDATE OF first_piece ON records {_DISCARD}",
    f"PRAGMA user_version = {STORE_VERSION}",
)
_OLD_TABLES = ("sessions", "entries", "notes", "pieces", "discarded")
_ANY_OLD = "SELECT 1 FROM sqlite_master WHERE name = 'old_sessions'"

_LONGEST_ROW = 64 * 1024
"""A longer value is stored in pieces, so that reading or deleting it can stop for other requests."""
_ROW_BYTES = 200
_SCATTERED_BYTES = 8000
"""What deleting a row writes, besides its value. It is scattered if it is indexed, or not next to the one before."""
_LONG_PAGE = 100

_COLUMNS = "owner, name, value, due, expires, first_piece, last_piece"
_ALIVE = "(expires IS NULL OR expires > ?)"
_OF_OWNER = f"SELECT {_COLUMNS} FROM owners CROSS JOIN records USING (id) WHERE owner = ? AND {_ALIVE}"
_SCAN = f"{_OF_OWNER} AND name >= ? AND name < (? || x'ff') ORDER BY name LIMIT ?"
_DUE = f"""SELECT {_COLUMNS} FROM records INDEXED BY by_due CROSS JOIN owners USING (id)
    WHERE kind = ? AND due <= ? AND owner IS NOT NULL AND {_ALIVE} ORDER BY due LIMIT ?"""
_VALUE = f"SELECT value, first_piece, last_piece FROM records WHERE id = ? AND name = ? AND {_ALIVE}"
_PUT = """INSERT INTO records VALUES (?, ?, ?, ?, ?, ?, ?, ?) ON CONFLICT (id, name) DO UPDATE SET
    due = excluded.due, expires = excluded.expires, first_piece = excluded.first_piece,
    last_piece = excluded.last_piece, kind = excluded.kind, value = excluded.value"""
_DELETE = "DELETE FROM records WHERE id = ? AND name = ?"
_DELETE_IF_EMPTY = "DELETE FROM owners WHERE id = ?1 AND NOT EXISTS (SELECT 1 FROM records WHERE id = ?1)"
_ANY_LOOSE = "SELECT 1 FROM discarded UNION ALL SELECT 1 FROM owners WHERE owner IS NULL LIMIT 1"

_holders: dict[tuple[Path, str], Store] = {}
"""Who has each lease. The kernel's lock is the whole process's, so it does not keep two stores of one process apart."""


class SqliteStore(Store):
    def __init__(self, path: str | Path) -> None:
        super().__init__()
        self.path = Path(path).absolute()
        self._reserve = Reserve(self.path.with_suffix(".reserve"))
        self._connected: SqliteFile | None = None
        self._database: SqliteFile | None = None
        """The same, once it is in today's format."""
        self._opening = asyncio.Lock()
        self._leases = -1

    async def open(self) -> None:
        await self._opened()

    async def close(self) -> None:
        if self._connected:
            await self._connected.close()
        if self._leases >= 0:
            os.close(self._leases)
            self._leases = -1

    async def get(self, owner: str, *names: str) -> list[bytes | None]:
        database = self._database or await self._opened()
        values = {}
        for name, value, first_piece, last_piece in database.read(_get(len(names)), (owner, time.time(), *names)):
            if first_piece is not None:
                value = await _from_pieces(database, first_piece, last_piece)
                if value is None:
                    return await self.get(owner, *names)
            values[name] = value
        return list(map(values.get, names))

    async def scan(self, owner: str, prefix: str, after: str = "", limit: int = 1000) -> list[Record]:
        database = self._database or await self._opened()
        first = prefix
        if after:
            first = max(prefix, after + "\0")
        rows = []
        room = PIECE_BYTES
        with database.rows(_SCAN, (owner, time.time(), first, prefix, limit)) as found:
            for row in found:
                rows.append(row)
                room -= len(row[2])
                if room <= 0 or row[-1] is not None:
                    break
        if room <= 0 or len(rows) >= _LONG_PAGE:
            await asyncio.sleep(0)  # a long tape is read in many pages, and must not hold up the loop
        records = await _whole(database, rows)
        if records is None:
            return await self.scan(owner, prefix, after, limit)
        return records

    async def due(self, kind: str, until: float, limit: int = 1000) -> list[Record]:
        database = self._database or await self._opened()
        records = await _whole(database, database.read(_DUE, (kind, until, time.time(), limit)))
        if records is None:
            return await self.due(kind, until, limit)
        return records

    async def commit(self, *changes: Change) -> bool:
        database = self._database or await self._opened()
        size = 0
        is_urgent = True
        drops = False
        deletes = False
        for change in changes:
            is_urgent &= change.is_urgent
            drops |= change.drops_all
            deletes |= bool(change.deleted)
            for record in change.records:
                size += len(record.value) + _ROW_BYTES

        def commit(db: sqlite3.Connection) -> bool:
            is_met = all(_apply(db, change) for change in changes)
            if drops:
                _erase_some(db)  # for most owners this is the only step
            return is_met

        is_met = await database.write(commit, size, is_urgent=is_urgent, frees=drops)
        if drops or deletes or size > _LONGEST_ROW:  # it may have cut something loose
            with suppress(UnavailableError):  # the change is made, and `sweep` will finish this
                if drops or database.read(_ANY_LOOSE):
                    await _erase(database)
        return is_met

    async def sweep(self) -> None:
        database = self._database or await self._opened()
        now = self.clock.now()
        while database.read("SELECT 1 FROM records WHERE expires <= ? LIMIT 1", (now,)):
            await database.delete(lambda db: _delete_some(db, "expires <= ?", now))
        await database.delete(lambda _: None)  # it empties the log, which has the text of deleted records
        await _erase(database)
        await asyncio.to_thread(self._reserve.refill)

    async def scrub(self) -> None:
        await (await self._opened()).scrub()

    async def finish_scrubbing(self) -> None:
        await (await self._opened()).finish_scrubbing()

    # Leases

    async def _claim(self, name: str, even_when_full: bool) -> bool:
        """A lease is a lock on one byte of an empty file. The kernel drops it when the process dies."""
        if self._database is None:
            await self._opened()
        try:
            fcntl.lockf(self._leases, fcntl.LOCK_EX | fcntl.LOCK_NB, 1, _byte_for(name))
        except (BlockingIOError, PermissionError):
            return False
        return _holders.setdefault((self.path, name), self) is self

    async def _release(self, name: str) -> None:
        if self._leases >= 0:
            fcntl.lockf(self._leases, fcntl.LOCK_UN, 1, _byte_for(name))
        del _holders[self.path, name]

    # Opening

    async def _opened(self) -> SqliteFile:
        """By `open`, or else at its first use."""
        async with self._opening:
            if self._connected is None:
                self._connected = await asyncio.to_thread(self._connect)
            if self._database is None and self._connected.read(_ANY_OLD):
                await self._upgrade(self._connected)
            self._database = self._connected
            return self._database

    async def _upgrade(self, database: SqliteFile) -> None:
        from gateway.upgrade import OldTables, upgrade

        unguarded = copy.copy(self)  # everybody else waits
        unguarded._database = database
        try:
            await upgrade(OldTables(database), unguarded)
        except UnavailableError as error:
            raise ConfigError(f"{self.path}: {error.message}") from None

    def _connect(self) -> SqliteFile:
        try:
            try:
                database = self._connect_alone()
            except sqlite3.Error as error:
                if not is_full(error):
                    raise
                self._reserve.release()
                database = self._connect_alone()
        except (OSError, sqlite3.Error) as error:
            raise ConfigError(f"{self.path} cannot be opened: {error}. Mend that, or set another data_dir.") from None
        self._reserve.refill()
        return database

    def _connect_alone(self) -> SqliteFile:
        """One process at a time: when two switch a new file to WAL mode, SQLite refuses one without waiting."""
        version = prepare_file(self.path)
        check_format(version, str(self.path))
        if self._leases < 0:
            self._leases = os.open(self.path.with_suffix(".leases"), os.O_RDWR | os.O_CREAT, 0o600)
        fcntl.lockf(self._leases, fcntl.LOCK_EX, 1, _byte_for("connecting"))
        try:
            if version < STORE_VERSION:
                _create_tables(self.path)
            return SqliteFile(self.path, _unavailable, self._reserve)
        finally:
            fcntl.lockf(self._leases, fcntl.LOCK_UN, 1, _byte_for("connecting"))


def _unavailable(error: Exception) -> UnavailableError:
    hint = "; the disk may be full" if "I/O" in str(error) else ""
    return UnavailableError(f"The session database is unavailable: {error}{hint}. What it holds is unharmed.")


def _create_tables(path: Path) -> None:
    """Those of an earlier format get new names, so that an earlier release that is still running cannot use them."""
    with closing(sqlite3.connect(path, isolation_level=None)) as db:
        db.execute("PRAGMA auto_vacuum=INCREMENTAL")  # on a new file, this must come before the first write
        db.execute("PRAGMA journal_mode=WAL")
        db.execute("BEGIN IMMEDIATE")
        if db.execute("PRAGMA user_version").fetchone()[0] >= STORE_VERSION:  # another process came first
            return
        for (table,) in db.execute("SELECT name FROM sqlite_master WHERE type = 'table'").fetchall():
            if table in _OLD_TABLES:
                db.execute(f"ALTER TABLE {table} RENAME TO old_{table}")
        for statement in _SCHEMA:
            db.execute(statement)
        db.execute("COMMIT")
        if db.execute("PRAGMA auto_vacuum").fetchone() == (0,):
            with suppress(sqlite3.Error):  # with no room for a copy, free pages are only used again
                db.executescript("PRAGMA auto_vacuum=INCREMENTAL; VACUUM; PRAGMA wal_checkpoint(TRUNCATE)")


def _byte_for(name: str) -> int:
    return int.from_bytes(hashlib.blake2b(name.encode(), digest_size=7).digest())


@lru_cache
def _get(names: int) -> str:
    """The query for so many names of one owner."""
    return f"""SELECT name, value, first_piece, last_piece FROM owners CROSS JOIN records USING (id)
        WHERE owner = ? AND {_ALIVE} AND name IN ({", ".join("?" * names)})"""


async def _whole(database: SqliteFile, rows: Sequence[Any]) -> list[Record] | None:
    """The rows as records. None if a large value was deleted or replaced while it was being read."""
    records = []
    for owner, name, value, due, expires, first_piece, last_piece in rows:
        if first_piece is not None:
            value = await _from_pieces(database, first_piece, last_piece)
            if value is None:
                return None
        records.append(Record(owner, name, value, due, expires))
    return records


async def _from_pieces(database: SqliteFile, first: int, last: int) -> bytes | None:
    """None if it was deleted or replaced meanwhile."""
    found = []
    for number in range(first, last + 1):
        piece = database.read("SELECT piece FROM pieces WHERE number = ?", (number,))
        if not piece:
            return None
        found.append(piece[0][0])
        await asyncio.sleep(0)
    return await joined(found)


async def _erase(database: SqliteFile) -> None:
    while database.read(_ANY_LOOSE):
        await database.delete(_erase_some)
    await database.shrink()


# What follows runs on the database's own thread, in a transaction.


def _apply(db: sqlite3.Connection, change: Change) -> bool:
    [owner_id] = db.execute("SELECT id FROM owners WHERE owner = ?", (change.owner,)).fetchone() or [None]
    for name, value in change.expected.items():
        if _value(db, owner_id, name) != value:
            return False
    if owner_id and change.drops_all:
        db.execute("UPDATE owners SET owner = NULL WHERE id = ?", (owner_id,))
        owner_id = None
    if owner_id and change.deleted:
        db.executemany(_DELETE, [(owner_id, name) for name in change.deleted])
        if not change.records:
            db.execute(_DELETE_IF_EMPTY, (owner_id,))
    if change.records and not owner_id:
        owner_id = db.execute("INSERT INTO owners (owner) VALUES (?)", (change.owner,)).lastrowid
    rows = []
    for record in {record.name: record for record in change.records}.values():  # of one name, the last counts
        kind = None if record.due is None else record.kind
        if len(record.value) <= _LONGEST_ROW:
            rows.append((owner_id, record.name, record.due, record.expires, None, None, kind, record.value))
        else:
            _put_in_pieces(db, owner_id, record, kind)
    db.executemany(_PUT, rows)
    return True


def _value(db: sqlite3.Connection, owner_id: int | None, name: str) -> bytes | None:
    if owner_id is None:
        return None
    row = db.execute(_VALUE, (owner_id, name, time.time())).fetchone()
    if row is None:
        return None
    if row[1] is None:
        return bytes(row[0])
    found = db.execute("SELECT piece FROM pieces WHERE number BETWEEN ? AND ? ORDER BY number", row[1:])
    return b"".join(piece for (piece,) in found)


def _put_in_pieces(db: sqlite3.Connection, owner_id: int | None, record: Record, kind: str | None) -> None:
    if _value(db, owner_id, record.name) == record.value:  # such as a photo that is sent again
        sql = "UPDATE records SET due = ?, expires = ?, kind = ? WHERE id = ? AND name = ?"
        db.execute(sql, (record.due, record.expires, kind, owner_id, record.name))
        return
    sql = "INSERT INTO pieces (piece) VALUES (?)"
    numbers = [db.execute(sql, (piece,)).lastrowid for piece in pieces(record.value)]
    db.execute(_PUT, (owner_id, record.name, record.due, record.expires, numbers[0], numbers[-1], kind, b""))


def _erase_some(db: sqlite3.Connection) -> None:
    """One step of erasing what has been cut loose."""
    room = PIECE_BYTES
    dropped = db.execute("SELECT id FROM owners WHERE owner IS NULL LIMIT 1").fetchone()
    if dropped:
        room = _delete_some(db, "id = ?", dropped[0])
        db.execute(_DELETE_IF_EMPTY, dropped)
    while room > 0:
        row = db.execute("SELECT first_piece, last_piece FROM discarded LIMIT 1").fetchone()
        if row is None:
            return
        first, last = row
        room -= db.execute("SELECT length(piece) FROM pieces WHERE number = ?", (last,)).fetchone()[0]
        db.execute("DELETE FROM pieces WHERE number = ?", (last,))
        if first == last:
            db.execute("DELETE FROM discarded WHERE first_piece = ?", (first,))
        else:
            db.execute("UPDATE discarded SET last_piece = ? WHERE first_piece = ?", (last - 1, first))


def _delete_some(db: sqlite3.Connection, condition: str, value: object) -> int:
    """Delete records until that has written about `PIECE_BYTES`, and return what is left of those."""
    sql = f"SELECT rowid, id, name, length(value), coalesce(due, expires) FROM records WHERE {condition}"
    chosen = []
    room = PIECE_BYTES
    previous = 0
    with closing(db.execute(sql, (value,))) as rows:
        for rowid, owner_id, name, size, indexed_at in rows:
            chosen.append((owner_id, name))
            is_scattered = indexed_at is not None or rowid != previous + 1
            room -= size + (_SCATTERED_BYTES if is_scattered else _ROW_BYTES)
            previous = rowid
            if room <= 0:
                break
    db.executemany(_DELETE, chosen)
    db.executemany(_DELETE_IF_EMPTY, {(owner_id,) for owner_id, _ in chosen})
    return room
