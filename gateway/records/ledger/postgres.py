"""The ledger in PostgreSQL, in a schema of its own, for replicas to share.

A pooler such as PgBouncer may run each transaction on another of its connections, which other programs use too. So
nothing outlasts a transaction: no setting, and no prepared statement.
"""

import asyncio
from collections.abc import AsyncIterator, Sequence
from contextlib import asynccontextmanager
from functools import lru_cache
from typing import Any

import asyncpg

from gateway.common.redaction import Secrets
from gateway.records.ledger import schema
from gateway.records.ledger.database import Database, Statement, check_version, unavailable

_CONNECT_SECONDS = 3
_QUERY_SECONDS = 15
_CREATION_LOCK = 0x746F6F6C776179  # "toolway"
_WORDS = schema.Words(
    position="BIGINT",
    keyed="",
    name='TEXT COLLATE "C"',
    field="(record::json ->> '{}')",
    digest="encode(sha256(convert_to(key || chr(1) || user_id, 'UTF8')), 'hex')",
    group="substring({text} from '{pattern}')",
)
_BEGIN = """BEGIN;
SET LOCAL search_path = toolway;
SET LOCAL jit = off; -- compiling a sum of many columns takes longer than running it
SET LOCAL idle_in_transaction_session_timeout = '30s' -- a replica that hangs must not keep the totals locked
"""


class PostgresDatabase(Database):
    name = "PostgreSQL"
    is_shared = True

    def __init__(self, url: str, secrets: Secrets) -> None:
        self._url = url
        self._secrets = secrets
        self._reader = _Slot()
        self._writer = _Slot()

    async def read(self, sql: str, values: Sequence[Any] = ()) -> Sequence[Any]:
        async with self._transaction(self._reader) as connection:
            return [tuple(row) for row in await connection.fetch(_numbered(sql), *values)]

    async def write(self, statements: Sequence[Statement], *, erases: bool = False) -> int:
        async with self._transaction(self._writer) as connection:
            reports = [await connection.execute(_numbered(sql), *values) for sql, values in statements]
        return sum(int(report.split()[-1]) for report in reports)

    async def close(self) -> None:
        self._reader.drop()
        self._writer.drop()

    @asynccontextmanager
    async def _transaction(self, slot: "_Slot") -> AsyncIterator["asyncpg.Connection[Any]"]:
        """After any failure the connection is dropped, which also ends its transaction, and waits for nobody."""
        try:
            async with asyncio.timeout(_QUERY_SECONDS) as timeout, slot.lock:
                try:
                    if slot.connection is None or slot.connection.is_closed():
                        slot.connection = await asyncpg.connect(
                            self._url,
                            timeout=_CONNECT_SECONDS,
                            statement_cache_size=0,
                            server_settings={"application_name": "toolway"},
                        )
                        await _prepare(slot.connection, timeout)
                    await slot.connection.execute(_BEGIN)
                    yield slot.connection
                    await slot.connection.execute("COMMIT")
                except BaseException:
                    slot.drop()
                    raise
        except TimeoutError:
            raise unavailable("PostgreSQL does not answer") from None
        except asyncpg.DataError:
            raise  # trying again would not help
        except (asyncpg.PostgresError, asyncpg.InterfaceError, OSError) as error:
            raise unavailable(self._secrets.redact(str(error))) from None


class _Slot:
    def __init__(self) -> None:
        self.lock = asyncio.Lock()
        self.connection: asyncpg.Connection[Any] | None = None

    def drop(self) -> None:
        if self.connection:
            self.connection.terminate()
            self.connection = None


async def _prepare(connection: "asyncpg.Connection[Any]", timeout: asyncio.Timeout) -> None:
    await connection.execute(f"{_BEGIN}; SELECT pg_advisory_xact_lock({_CREATION_LOCK})")
    if await connection.fetchval(
        "SELECT count(*) FROM pg_tables WHERE (schemaname, tablename) = ('toolway', 'format')"
    ):
        version = await connection.fetchval("SELECT version FROM toolway.format")
        check_version(version)
        if version < schema.VERSION:
            timeout.reschedule(None)  # a large ledger takes longer than any query
            for sql in (*schema.upgrade_from_1(_WORDS), f"UPDATE format SET version = {schema.VERSION}"):
                await connection.execute(sql)
            timeout.reschedule(asyncio.get_running_loop().time() + _QUERY_SECONDS)
    else:
        await connection.execute("CREATE SCHEMA IF NOT EXISTS toolway")
        for sql in (*schema.tables(_WORDS), f"CREATE TABLE format AS SELECT {schema.VERSION} AS version"):
            await connection.execute(sql)
    await connection.execute("COMMIT")


@lru_cache(256)
def _numbered(sql: str) -> str:
    first, *rest = sql.split("?")
    return first + "".join(f"${number}{part}" for number, part in enumerate(rest, 1))
