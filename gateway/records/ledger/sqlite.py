"""The ledger in a file, with one thread that writes and one that reads."""

import asyncio
import sqlite3
from collections.abc import Callable, Sequence
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path
from typing import Any, TypeVar

from gateway import private
from gateway.records.ledger import schema
from gateway.records.ledger.database import Database, Statement, check_version, unavailable

T = TypeVar("T")

_LOCK_WAIT_SECONDS = 1.5


class SqliteDatabase(Database):
    name = "SQLite"

    def __init__(self, path: Path) -> None:
        self._reader, self._writer = _Connection(path), _Connection(path)

    async def read(self, sql: str, values: Sequence[Any] = ()) -> Sequence[Any]:
        return await self._reader.run(lambda connection: connection.execute(sql, values).fetchall())

    async def write(self, statements: Sequence[Statement]) -> int:
        def transact(connection: sqlite3.Connection) -> int:
            with connection:
                connection.execute("BEGIN IMMEDIATE")
                return sum(connection.execute(*statement).rowcount for statement in statements)

        return await self._writer.run(transact)

    async def close(self) -> None:
        await self._reader.close()
        await self._writer.close()

    def through(self, index: str) -> str:
        return f"INDEXED BY {index}"


class _Connection:
    def __init__(self, path: Path) -> None:
        self._path = path.absolute()
        self._thread = ThreadPoolExecutor(1, thread_name_prefix="toolway-ledger")
        self._open: sqlite3.Connection | None = None

    async def run(self, work: Callable[[sqlite3.Connection], T]) -> T:
        try:
            return await asyncio.wrap_future(self._thread.submit(self._run, work))
        except (sqlite3.Error, OSError, RuntimeError) as error:  # the last: it has been closed
            raise unavailable(error) from None

    async def close(self) -> None:
        await asyncio.wrap_future(self._thread.submit(self._disconnect))
        self._thread.shutdown(wait=False)

    def _run(self, work: Callable[[sqlite3.Connection], T]) -> T:
        self._open = self._open or self._connect()
        return work(self._open)

    def _disconnect(self) -> None:
        if self._open:
            self._open.close()

    def _connect(self) -> sqlite3.Connection:
        private.make_folder(self._path.parent)
        if not self._path.exists():  # closing any descriptor of a database would drop this process's locks on it
            self._path.touch(0o600)
        connection = sqlite3.connect(self._path, timeout=_LOCK_WAIT_SECONDS, isolation_level=None)
        try:
            check_version(version := _version(connection))
            connection.execute("PRAGMA journal_mode=WAL")
            connection.execute("PRAGMA synchronous=FULL")
            if not version:
                _create(connection)
        except BaseException:
            connection.close()
            raise
        return connection


def _version(connection: sqlite3.Connection) -> int:
    return int(connection.execute("PRAGMA user_version").fetchone()[0])


def _create(connection: sqlite3.Connection) -> None:
    with connection:
        connection.execute("BEGIN IMMEDIATE")
        if not _version(connection):  # another process may have been quicker
            for sql in schema.tables("INTEGER", "WITHOUT ROWID"):
                connection.execute(sql)
            connection.execute(f"PRAGMA user_version={schema.VERSION}")
