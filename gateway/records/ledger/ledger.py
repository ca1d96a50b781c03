"""The ledger, as the rest of the gateway uses it."""

from contextlib import suppress
from datetime import datetime

from msgspec import Struct

from gateway.common.redaction import Secrets
from gateway.config import Config
from gateway.errors import ConfigError, UnavailableError
from gateway.records.ledger import reading
from gateway.records.ledger.database import Database, NoDatabase
from gateway.records.ledger.history import History, Kind
from gateway.records.ledger.masking import Mask
from gateway.records.ledger.reading import Filter, Found
from gateway.records.ledger.recorder import Recorder
from gateway.records.ledger.rows import AuditEvent, RequestRecord, RequestSummary
from gateway.records.ledger.sqlite import SqliteDatabase
from gateway.records.ledger.usage import UsageQuery, UsageRow, read_usage
from gateway.records.ledger.writer import Writer


class LedgerStatus(Struct, kw_only=True):
    database: str
    """The kind of database that holds the ledger, such as `PostgreSQL`."""
    partial: bool
    """There may be replicas whose records are not in this ledger."""
    problem: str | None
    """Why it cannot be written or read now."""
    waiting: int
    """Records that this process has yet to write."""
    lost: int
    """Records that were dropped, within `ledger.days`."""


class Ledger:
    """Whatever is read holds all that this process has recorded. Other processes' records come within a second."""

    def __init__(self, config: Config, secrets: Secrets, *, beside_own_store: bool = False) -> None:
        """A program that has chosen where its data goes gets no file that it has not asked for."""
        self.settings = settings = config.ledger
        self.is_on = bool(settings.url or not beside_own_store) if settings.enabled is None else settings.enabled
        self.database = _database(config, secrets, self.is_on)
        self.writer = Writer(self.database, self.settings.backlog)
        self.recorder = Recorder(self.writer, Mask(secrets), keeps_content=self.settings.content)
        self._may_have_replicas = config.redis_url is not None

    async def flush(self) -> None:
        self.recorder.hand_over()
        if self.writer.waiting or self.writer.unreported:
            self.writer.start()

    async def prune(self) -> None:
        with suppress(UnavailableError):  # the writer has said so
            await self.writer.prune(self.settings.days)

    async def close(self) -> None:
        self.recorder.hand_over()
        await self.writer.close()
        await self.database.close()

    async def requests(self, wanted: Filter) -> Found[RequestSummary]:
        await self.recorder.save()
        return await reading.find_requests(self.database, wanted)

    async def request(self, request_id: str, at: datetime | None = None) -> RequestRecord | None:
        await self.recorder.save()
        return await reading.find_request(self.database, request_id, at)

    async def events(self, wanted: Filter) -> Found[AuditEvent]:
        await self.recorder.save()
        return await reading.find_events(self.database, wanted)

    async def usage(self, query: UsageQuery) -> list[UsageRow]:
        await self.recorder.save()
        return await read_usage(self.database, query, self.settings.days)

    async def spend_since(self, since: datetime) -> dict[str, tuple[int, float | None]]:
        """Tokens and dollars, by the key's name."""
        rows = await self.usage(UsageQuery(group_by=["key"], since=since))
        return {row.key: (row.input_tokens + row.output_tokens, row.usd) for row in rows if isinstance(row.key, str)}

    async def history(self, kind: Kind, period: str) -> History:
        await self.recorder.save()
        return History.of(NoDatabase() if self.writer.problem else self.database, kind, period)

    async def status(self) -> LedgerStatus:
        self.recorder.hand_over()
        writer = self.writer
        status = LedgerStatus(
            database=self.database.name,
            partial=self._may_have_replicas and not self.database.is_shared,
            problem=writer.problem,
            waiting=writer.waiting,
            lost=writer.lost,
        )
        if not writer.problem:
            try:
                [(stored,)] = await self.database.read("SELECT CAST(sum(records) AS BIGINT) FROM losses")
                status.lost = (stored or 0) + writer.unreported
            except UnavailableError as error:
                status.problem = error.message
        return status


def _database(config: Config, secrets: Secrets, is_on: bool) -> Database:
    if not is_on:
        return NoDatabase()
    if not config.ledger.url:
        return SqliteDatabase(config.data_dir / "ledger.db")
    try:
        from gateway.records.ledger.postgres import PostgresDatabase
    except ImportError:
        raise ConfigError(
            'ledger.url needs the postgres extra. Run `pip install ".[postgres]"` in your clone of Toolway.'
        ) from None
    return PostgresDatabase(config.ledger.url, secrets)
