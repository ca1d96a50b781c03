"""The ledger, as the rest of the gateway uses it."""

from collections.abc import AsyncIterator, Callable
from contextlib import suppress
from dataclasses import replace
from datetime import UTC, datetime
from typing import Any, Literal, Protocol, TypedDict, Unpack

import msgspec
from msgspec import Struct

from gateway.common.redaction import Secrets
from gateway.config import Config
from gateway.errors import ConfigError, UnavailableError
from gateway.records.activities import RequestActivity, ToolActivity
from gateway.records.ledger import erasing, reading
from gateway.records.ledger.aside import Aside
from gateway.records.ledger.database import Database, NoDatabase
from gateway.records.ledger.history import History
from gateway.records.ledger.making import RowMaker
from gateway.records.ledger.masking import Mask
from gateway.records.ledger.ranges import Range, read_range
from gateway.records.ledger.reading import Filter, Found
from gateway.records.ledger.rows import (
    MOST_TOOL_CALLS,
    AuditEvent,
    Kind,
    ModelCallRecord,
    Outcome,
    RequestRecord,
    RequestSummary,
    Rows,
)
from gateway.records.ledger.schema import SlotKind, position_of
from gateway.records.ledger.sqlite import SqliteDatabase
from gateway.records.ledger.usage import UsageQuery, UsageRow, read_usage
from gateway.records.ledger.writer import LedgerWriter
from gateway.store import MemoryStore, Store
from gateway.store.base import SteadyClock

_EVENT = msgspec.json.Decoder(AuditEvent)
_API = ("/v1", "/openai", "/anthropic", "/api", "/mcp", "/dashboard/api", "/dashboard/chat")
_WATCHING = (
    "/api/requests",
    "/api/audit",
    "/api/usage",
    "/api/ledger",
    "/api/approvals",
    "/dashboard",
    "/api/sessions/{session_id}/chat",
)


class DecidedCall(Protocol):
    """A call that waited for a person."""

    key: str
    user: str | None
    session_id: str | None
    tool_name: str
    call_id: str
    arguments: Any


class EventDetails(TypedDict, total=False):
    """What an event may say, as in an `AuditEvent`."""

    user: str | None
    user_key: str
    session_id: str | None
    action: str | None
    tool_name: str | None
    arguments: Any
    outcome: Outcome
    message: str | None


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

    def __init__(
        self, config: Config, secrets: Secrets, store: Store | None = None, *, beside_own_store: bool = False
    ) -> None:
        """A program that has chosen where its data goes gets no file that it has not asked for."""
        self.settings = settings = config.ledger
        is_on_by_default = bool(settings.url) or not beside_own_store
        self.is_on = is_on_by_default if settings.enabled is None else settings.enabled
        self.database = _database(config, secrets, self.is_on)
        self._aside = None
        if self.is_on and store and not isinstance(store, MemoryStore):
            self._aside = Aside(store, settings.backlog)
        self.writer = LedgerWriter(self.database, settings.backlog, self._aside)
        self.rows = RowMaker(Mask(secrets))
        self.catch_up: Callable[[], None] = lambda: None
        """Has the recorder hand over what it holds."""
        self._clock = SteadyClock()
        self._may_have_replicas = config.redis_url is not None

    # What is written within a second

    def add_requests(self, requests: list[RequestActivity]) -> None:
        for request in requests:
            if request.continues:
                if not request.continues.is_recorded:  # its worker broke off
                    self.writer.add(request.continues.rows())
                continue
            # Probes, pages, sign-ins and paths that do not exist are not the API's traffic. Nor is watching it.
            is_watching = request.method == "GET" and request.route.startswith(_WATCHING) and request.status != 401
            if not request.method or (request.route.startswith(_API) and not is_watching):
                self.writer.add_request(self.rows.request(request), is_part=request.is_continued)

    def add_tool_call(self, call: ToolActivity, request: RequestActivity) -> None:
        """One that has started a side effect is left to `keep_call`."""
        call.event = self.rows.ended_call(call)
        if not call.has_started_effect:
            self.writer.add_event(call.event)
        if len(request.tool_calls) < MOST_TOOL_CALLS:
            request.tool_calls.append(call.event)

    def add_event(self, kind: Kind, key: str, **details: Unpack[EventDetails]) -> None:
        self.writer.add_event(self._event(kind, key, details))

    # What is on a disk before the work goes on

    async def keep_call(self, call: ToolActivity) -> None:
        """Before its side effect starts, and again once it has ended."""
        call.has_started_effect = True
        await self._keep(call.event or self.rows.started_call(call))

    async def keep_decision(
        self,
        call: DecidedCall,
        approved: bool,
        approver: str | None,
        reason: str | None,
        approver_key: str | None = None,
        kind: Literal["decision", "confirmation"] = "decision",
        request_id: str | None = None,
    ) -> None:
        """With no `approver`, time ran out. One who is a person has the key whose user they are.

        `request_id` is of the request that made the call, which is not the one that decides it.
        """
        outcome: Outcome = "timed_out"
        if approved:
            outcome = "approved"
        elif approver:
            outcome = "refused"
        event = self.rows.event(kind, outcome, call.key, call.user, call.arguments)
        self.rows.name_call(event, call.session_id, call.tool_name, call.call_id)
        self.rows.name_approver(event, approver, approver_key)
        event.reason = self.rows.mask.text(reason)
        event.request_id = self.rows.mask.text(request_id)
        await self._keep(event)

    async def keep_event(self, kind: Kind, key: str, **details: Unpack[EventDetails]) -> None:
        await self._keep(self._event(kind, key, details))

    def _event(self, kind: Kind, key: str, details: EventDetails) -> AuditEvent:
        mask = self.rows.mask
        event = self.rows.event(kind, details.get("outcome", "ok"), key, details.get("user"), details.get("arguments"))
        if event.user and details.get("user_key", key) != key:
            event.user_key = details["user_key"]
        event.action = mask.text(details.get("action"), 500)
        event.session_id = mask.labels[details.get("session_id")]
        event.tool_name = mask.labels[details.get("tool_name")]
        event.message = mask.text(details.get("message"))
        return event

    async def _keep(self, event: AuditEvent) -> None:
        self.catch_up()
        await self.writer.keep(Rows(events=[event]))

    # Users

    def digest_of(self, key: str, user: str) -> str:
        """What the ledger knows a user by, once it no longer has their name."""
        return erasing.digest_of(key, self.rows.mask.users[user] or "")

    async def users(self, key: str, after: str, limit: int) -> list[str]:
        """In the order of their UTF-8 bytes."""
        await self._save()
        sql = "SELECT user_id FROM users WHERE key = ? AND user_id > ? ORDER BY user_id LIMIT ?"
        return [user for (user,) in await self.database.read(sql, [key, after.replace("\0", ""), limit])]

    async def has_user(self, key: str, user: str) -> bool:
        await self._save()
        return bool(await self.database.read("SELECT 1 FROM users WHERE digest = ?", [self.digest_of(key, user)]))

    async def keys_with_users(self) -> list[str]:
        await self._save()
        keys = [""]
        while found := await self.database.read("SELECT key FROM users WHERE key > ? ORDER BY key LIMIT 1", keys[-1:]):
            keys.append(found[0][0])
        return keys[1:]

    async def rows_of(self, table: Literal["requests", "events"], key: str, user: str) -> AsyncIterator[list[str]]:
        """Pages of them as JSON, the oldest first."""
        await self._save()
        name = self.rows.mask.users[user] or ""
        if table == "requests":
            async for page in erasing.rows_of(self.database, table, "user_id", name, key):
                yield [row.record for row in page]
            return
        # An admin's change to their things is under the admin's key.
        async for page in erasing.rows_of(self.database, table, "user_id", name, None):
            if theirs := [row.record for row in page if erasing.key_of_user(_EVENT.decode(row.record)) == key]:
                yield theirs

    async def sessions_of(self, key: str, user: str) -> list[str]:
        await self._save()
        source = f"requests {self.database.through('requests_user_id')}"
        sql = f"SELECT DISTINCT session_id FROM {source} WHERE user_id = ? AND key = ? AND session_id IS NOT NULL"
        return [session_id for (session_id,) in await self.database.read(sql, [self.rows.mask.users[user], key])]

    async def turns_in(self, key: str, session_id: str, since: datetime) -> list[RequestSummary]:
        """The requests in a session that asked a model or called a tool, in the order in which they ended."""
        turns: list[RequestSummary] = []
        async for page in erasing.rows_of(self.database, "requests", "session_id", session_id, key):
            records = [msgspec.json.decode(row.record, type=RequestRecord) for row in page]
            turns += [each for each in records if (each.model_calls or each.tool_calls) and each.ended_at >= since]
        return sorted(turns, key=lambda turn: turn.ended_at)

    async def erase(self, digest: str, until: float) -> str:
        """Of the rows that began up to that time, those on their way too. Returns the user's pseudonym."""
        self.catch_up()
        await self.writer.write_all()
        return await erasing.erase(self.database, digest, position_of(datetime.fromtimestamp(until, UTC)))

    async def drop_prompts(self, key: str, session_id: str) -> None:
        self.catch_up()
        await self.writer.write_all()
        await erasing.drop_prompts(self.database, key, session_id)

    async def has_erased(self, digest: str, until: float) -> bool:
        return await erasing.is_erased(self.database, digest, position_of(datetime.fromtimestamp(until, UTC)))

    # Housekeeping

    async def flush(self) -> None:
        self.catch_up()
        if self.writer.waiting or self.writer.unreported:
            self.writer.start()
        with suppress(UnavailableError):  # requests report that the store is away
            await self.writer.take_back()

    async def prune(self) -> None:
        if self._aside:
            self._aside.may_have_rows = True  # of a replica that has gone
        with suppress(UnavailableError):  # the writer has said so
            await self.writer.prune(self.settings.days, self._clock.now())

    async def close(self) -> None:
        self.catch_up()
        await self.writer.close()
        await self.database.close()

    # Reading

    def latest_call(self, upstream: str) -> tuple[float, ModelCallRecord | None]:
        """When its last try in this process ended, and that try."""
        self.catch_up()
        return self.rows.latest_calls.get(upstream, (0, None))

    async def _save(self) -> None:
        self.catch_up()
        await self.writer.save()

    def _as_stored(self, wanted: Filter) -> Filter:
        """A person is found by their own name, and by the one that the rows show."""
        users = self.rows.mask.users
        user = wanted.user and users[wanted.user]
        approver = wanted.approver and users[wanted.approver]
        return replace(wanted, user=user, approver=approver)

    async def requests(self, wanted: Filter) -> Found[RequestSummary]:
        await self._save()
        return await reading.find_requests(self.database, self._as_stored(wanted), RequestSummary)

    async def whole_requests(self, wanted: Filter) -> Found[RequestRecord]:
        await self._save()
        return await reading.find_requests(self.database, self._as_stored(wanted), RequestRecord)

    async def request(self, request_id: str, at: datetime | None = None) -> RequestRecord | None:
        await self._save()
        return await reading.find_request(self.database, request_id, at)

    async def events(self, wanted: Filter) -> Found[AuditEvent]:
        await self._save()
        return await reading.find_events(self.database, self._as_stored(wanted))

    async def usage(self, query: UsageQuery) -> list[UsageRow]:
        await self._save()
        return await read_usage(self.database, query, self.settings.days)

    async def spend_since(self, since: datetime) -> dict[str, tuple[int, float | None]]:
        """Tokens and dollars, by the key's name."""
        rows = await self.usage(UsageQuery(group_by=["key"], since=since))
        return {row.key: (row.input_tokens + row.output_tokens, row.usd) for row in rows if isinstance(row.key, str)}

    async def history(self, kind: SlotKind, period: str) -> History:
        await self._save()
        return History.of(NoDatabase() if self.writer.problem else self.database, kind, period)

    async def range(self, start: float, end: float) -> Range:
        """As much of it as the ledger holds. The times are in seconds since 1970."""
        await self._save()
        return await read_range(self.database, start, end, self.settings.days)

    async def status(self) -> LedgerStatus:
        self.catch_up()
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
