"""Finding requests and audit events, the newest first."""

from collections.abc import Callable
from dataclasses import dataclass
from datetime import datetime
from typing import Any, Generic, NamedTuple, TypeVar

import msgspec

from gateway.common.heavy import off_loop
from gateway.core.encoding import json_text
from gateway.errors import BadRequestError
from gateway.records.ledger.database import Database
from gateway.records.ledger.rows import AuditEvent, RequestRecord
from gateway.records.ledger.schema import POSITIONS_OF_A_MOMENT, position_of

T = TypeVar("T")

_LAST_POSITION = 2**63 - 1
_READ_AT_ONCE = 2000
_REQUEST = msgspec.json.Decoder(RequestRecord)


class Found(NamedTuple, Generic[T]):
    records: list[T]
    next: str | None


@dataclass(frozen=True, kw_only=True)
class Filter:
    """What is None is not asked for. An empty key or model finds the requests that had none."""

    key: str | None = None
    user: str | None = None
    session_id: str | None = None
    failed: bool | None = None
    since: datetime | None = None
    until: datetime | None = None
    after: str | None = None
    limit: int = 100

    model: str | None = None
    failed_upstream: str | None = None
    """With `model`, only for requests."""

    tool: str | None = None
    kind: str | None = None
    approver: str | None = None
    """With `tool` and `kind`, only for events."""


class _Condition(NamedTuple):
    sql: str
    values: tuple[Any, ...]
    best_index: str | None


async def find_requests(database: Database, wanted: Filter, kind: type[T]) -> Found[T]:
    conditions = [*_equals("session_id", wanted.session_id)]
    if wanted.failed_upstream is not None:
        # The column is a JSON list. The two databases have no function in common that looks for a text in another.
        has_it = "failed_upstreams IS NOT NULL AND replace(failed_upstreams, ?, '') <> failed_upstreams"
        name = json_text(wanted.failed_upstream)
        conditions.append(_Condition(has_it, (name,), "failed_upstreams"))
    conditions += [*_failed(wanted.failed), *_equals("user_id", wanted.user)]
    conditions += [*_equals("key", wanted.key), *_equals("model", wanted.model)]
    return await _find(database, "requests", conditions, wanted, kind)


async def find_events(database: Database, wanted: Filter) -> Found[AuditEvent]:
    conditions = [*_equals("session_id", wanted.session_id), *_failed(wanted.failed), *_equals("user_id", wanted.user)]
    conditions += _equals("approver", wanted.approver)
    conditions += [*_equals("tool", wanted.tool), *_equals("kind", wanted.kind), *_equals("key", wanted.key)]
    return await _find(database, "events", conditions, wanted, AuditEvent)


async def find_request(database: Database, request_id: str, at: datetime | None = None) -> RequestRecord | None:
    """Clients may choose their ids, and repeat them. This is the latest, or the one that began `at` that moment."""
    wanted = Filter(limit=1, after=str(position_of(at) + POSITIONS_OF_A_MOMENT) if at else None)
    found = await _find(database, "requests", _equals("id", request_id), wanted, RequestRecord)
    return found.records[0] if found.records else None


async def go_through(database: Database, start: float, end: float, take: Callable[[list[RequestRecord]], None]) -> None:
    """Hand over the requests that began between those times, page by page and off the event loop."""

    def take_page() -> None:
        requests = [_REQUEST.decode(record) for _, record in rows]
        take([each for each in requests if each.created_at.timestamp() >= start])

    sql = "SELECT position, record FROM requests WHERE position >= ? AND position < ? ORDER BY position LIMIT ?"
    first = round(start * 1e6) * 1000
    while rows := await database.read(sql, [first, round(end * 1e6) * 1000, _READ_AT_ONCE]):
        await off_loop(take_page)
        first = rows[-1][0] + 1


def _equals(column: str, value: str | None) -> list[_Condition]:
    return [] if value is None else [_Condition(f"{column} = ?", (value.replace("\0", "\\0"),), column)]


def _failed(failed: bool | None) -> list[_Condition]:
    return [] if failed is None else [_Condition(f"failed = {failed:d}", (), "failed" if failed else None)]


async def _find(
    database: Database, table: str, conditions: list[_Condition], wanted: Filter, kind: type[T]
) -> Found[T]:
    """The conditions come in the order of how few rows each is likely to leave. The first one's index is used."""
    index = next((each.best_index for each in conditions if each.best_index), None)
    first = position_of(wanted.since) if wanted.since else 0
    end = min(position_of(wanted.until) if wanted.until else _LAST_POSITION, _cursor(wanted.after))
    where = " AND ".join(["position >= ? AND position < ?", *(each.sql for each in conditions)])
    source = f"{table} {database.through(f'{table}_{index}') if index else ''}"
    values = [first, end, *(value for each in conditions for value in each.values), wanted.limit + 1]
    rows = await database.read(f"SELECT position, record FROM {source} WHERE {where} ORDER BY 1 DESC LIMIT ?", values)
    records = [msgspec.json.decode(record, type=kind) for _, record in rows[: wanted.limit]]
    return Found(records, str(rows[-2][0]) if len(rows) > wanted.limit else None)


def _cursor(after: str | None) -> int:
    if not after:
        return _LAST_POSITION
    if not (after.isascii() and after.isdecimal() and len(after) < 20):
        raise BadRequestError("after must be the `next` of the page before.", param="after", code="invalid_value")
    return min(int(after), _LAST_POSITION)
