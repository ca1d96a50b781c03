"""The ledger in a file. It uses the store's driver, but reads on a thread, since a report can take a second."""

import asyncio
import re
import sqlite3
from collections.abc import Callable, Sequence
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path
from typing import Any, TypeVar

from gateway.records.ledger import erasing, schema
from gateway.records.ledger.database import Database, Statement, check_version, unavailable
from gateway.store.database import SqliteFile, prepare_file

T = TypeVar("T")

_WORDS = schema.Words(
    position="INTEGER",
    keyed="WITHOUT ROWID",
    name="TEXT",
    field="json_extract(record, '$.{}')",
    digest="digest_of(key, user_id)",
    group="first_group('{pattern}', {text})",
)


class SqliteDatabase(Database):
    name = "SQLite"

    def __init__(self, path: Path) -> None:
        self._path = path.absolute()
        self._thread = ThreadPoolExecutor(1, thread_name_prefix="toolway-ledger")
        self._file: SqliteFile | None = None
        self._has_tables = False

    async def read(self, sql: str, values: Sequence[Any] = ()) -> Sequence[Any]:
        file = await self._opened()
        return await self._on_thread(lambda: file.read(sql, values))

    async def write(self, statements: Sequence[Statement], *, erases: bool = False) -> int:
        file = await self._opened()
        return await file.write(lambda db: sum(db.execute(*each).rowcount for each in statements), frees=erases)

    async def close(self) -> None:
        await asyncio.to_thread(self._thread.shutdown)
        if self._file:
            await self._file.close()

    async def scrub(self) -> None:
        await (await self._opened()).scrub()

    async def finish_scrubbing(self) -> None:
        if self._file:
            await self._file.finish_scrubbing()

    def through(self, index: str) -> str:
        return f"INDEXED BY {index}"

    async def _opened(self) -> SqliteFile:
        file = self._file or await self._on_thread(self._connect)
        if not self._has_tables:
            await file.write(_create_tables)
            self._has_tables = True
        return file

    def _connect(self) -> SqliteFile:
        if self._file is None:  # an earlier job of this thread may have connected
            version = prepare_file(self._path)
            check_version(version)
            self._has_tables = version == schema.VERSION
            self._file = SqliteFile(self._path, _translated)
        return self._file

    async def _on_thread(self, work: Callable[[], T]) -> T:
        try:
            return await asyncio.wrap_future(self._thread.submit(work))
        except (sqlite3.Error, OSError, RuntimeError) as error:  # the last: it has been closed
            raise unavailable(error) from None


def _translated(error: Exception) -> Exception:
    """Any other error is the fault of a record, which would fail again however long it waited."""
    return unavailable(error) if isinstance(error, sqlite3.Error) else error


def _create_tables(db: sqlite3.Connection) -> None:
    [version] = db.execute("PRAGMA user_version").fetchone()
    if version >= schema.VERSION:  # another process has been quicker
        return
    db.create_function("digest_of", 2, erasing.digest_of)
    db.create_function("first_group", 2, _first_group)
    for sql in schema.upgrade_from_1(_WORDS) if version else schema.tables(_WORDS):
        db.execute(sql)
    db.execute(f"PRAGMA user_version={schema.VERSION}")


def _first_group(pattern: str, text: str | None) -> str | None:
    found = re.search(pattern, text or "")
    return found[1] if found else None
