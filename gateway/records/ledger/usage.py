"""Tokens and money, summed by key, user, model, role, agent and day."""

import math
import time
from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from datetime import UTC, date, datetime
from typing import Any, Literal

from msgspec import UNSET, Struct, UnsetType

from gateway.records.ledger.database import Database, placeholders
from gateway.records.ledger.reading import go_through
from gateway.records.ledger.rows import RequestRecord
from gateway.records.ledger.schema import DAY, HOUR, TOTAL_SUMS

Group = Literal["key", "user", "model", "role", "agent", "day"]

_GROUPS = ("day", "key", "user", "model", "role", "agent")
"""In the order of a share's labels."""
_END_OF_TIME = DAY * 100_000


class UsageRow(Struct, kw_only=True):
    """It has those of `key`, `user`, `model`, `role`, `agent` and `day` that it is grouped by."""

    key: str | UnsetType | None = UNSET
    """The key's name."""
    user: str | UnsetType | None = UNSET
    """Null for the requests that had no user."""
    model: str | UnsetType | None = UNSET
    """The one that was called, also where the request named an agent or fell back."""
    role: str | UnsetType | None = UNSET
    """The person's. Several are one group, as in `finance,staff`, so that nothing counts twice. Null for a key."""
    agent: str | UnsetType | None = UNSET
    """Null for the requests that named a model."""
    day: date | UnsetType = UNSET
    """In UTC."""
    requests: int
    """Those that tried a model. Each counts under the model of its last try."""
    input_tokens: int
    """Tokens in the prompts, cached or not."""
    cached_tokens: int
    """Those of `input_tokens` that were read from the provider's cache."""
    output_tokens: int
    """Tokens that the model wrote."""
    unpriced_tokens: int
    """Those that `usd` leaves out, since their model has no known price."""
    usd: float | None
    """The cost in US dollars. Null where nothing had a price."""


@dataclass(slots=True)
class Share:
    """The `TOTAL_SUMS`."""

    requests: int = 0
    input_tokens: int = 0
    cached_tokens: int = 0
    output_tokens: int = 0
    unpriced_tokens: int = 0
    usd: float | None = None

    def add(self, other: "Share") -> None:
        self.requests += other.requests
        self.input_tokens += other.input_tokens
        self.cached_tokens += other.cached_tokens
        self.output_tokens += other.output_tokens
        self.unpriced_tokens += other.unpriced_tokens
        if other.usd is not None:
            self.usd = (self.usd or 0) + other.usd

    def sums(self) -> list[Any]:
        return [getattr(self, name) for name in TOTAL_SUMS]


def add_shares(shares: dict[tuple[Any, ...], Share], request: RequestRecord, slot: int, sign: int = 1) -> None:
    """Add a request's calls, by the slot and the other `TOTAL_LABELS`. A `sign` of -1 takes them out again."""
    for call in request.model_calls:
        place = (slot, request.key or "", request.user or "", call.model, request.role or "", request.agent or "")
        share = shares.get(place)
        if share is None:
            share = shares[place] = Share()
        share.input_tokens += sign * call.input_tokens
        share.cached_tokens += sign * call.cached_tokens
        share.output_tokens += sign * call.output_tokens
        if call.usd is None:
            share.unpriced_tokens += sign * (call.input_tokens + call.output_tokens)
        else:
            share.usd = (share.usd or 0) + sign * call.usd
        if call is request.model_calls[-1]:
            share.requests += sign


@dataclass(frozen=True, kw_only=True)
class UsageQuery:
    group_by: Sequence[Group] = ()
    since: datetime | None = None
    until: datetime | None = None
    key: str | None = None
    only: tuple[Group, Sequence[str]] | None = None
    """Leave out the rows that have another value in this group. It applies to whole hours and days."""


async def read_usage(database: Database, query: UsageQuery, detail_days: float) -> list[UsageRow]:
    """Whole days come from their totals, the hours at either end from theirs, and the rest from the requests."""
    start = min(max(query.since.timestamp(), 0), _END_OF_TIME) if query.since else 0
    end = min(max(query.until.timestamp(), 0), _END_OF_TIME) if query.until else _END_OF_TIME
    has_detail_from = time.time() - detail_days * DAY
    if start < has_detail_from:
        start = start // DAY * DAY
    if end < has_detail_from:
        end = math.ceil(end / DAY) * DAY
    shares: dict[tuple[Any, ...], Share] = {}
    for step, first, last in _spans(start, end, (DAY, HOUR)):
        if step:
            part = await _from_totals(database, query, step, first, last)
        else:
            part = await _from_requests(database, query, first, last)
        for labels, share in part:
            shares.setdefault(labels, Share()).add(share)
    return [_row(query.group_by, labels, shares[labels]) for labels in sorted(shares)]


def _spans(start: float, end: float, steps: tuple[int, ...]) -> Iterator[tuple[int, float, float]]:
    """Cover the time with as many of the longest steps as fit. What no step fits has the step 0."""
    if start >= end:
        return
    if not steps:
        yield 0, start, end
        return
    first = math.ceil(start / steps[0]) * steps[0]
    last = end // steps[0] * steps[0]
    if first >= last:
        yield from _spans(start, end, steps[1:])
        return
    yield steps[0], first, last
    yield from _spans(start, first, steps[1:])
    yield from _spans(last, end, steps[1:])


async def _from_totals(
    database: Database, query: UsageQuery, step: int, start: float, end: float
) -> list[tuple[tuple[Any, ...], Share]]:
    columns = {name: name for name in _GROUPS} | {"user": "user_id", "day": f"slot / {DAY // step}"}
    labels = [columns[name] for name in query.group_by]
    sums = [f"CAST(sum({name}) AS BIGINT)" for name in TOTAL_SUMS[:-1]] + ["sum(usd)"]
    needs_users = "user" in query.group_by or (query.only and query.only[0] == "user")
    table = "totals" if needs_users or step != DAY else "key_totals"
    sql = f"SELECT {', '.join(labels + sums)} FROM {table} WHERE step = ? AND slot >= ? AND slot < ?"
    values: list[Any] = [step, int(start // step), int(end // step)]
    if query.key is not None:
        sql += " AND key = ?"
        values.append(query.key.replace("\0", ""))
    if query.only:
        sql += f" AND {columns[query.only[0]]} IN ({placeholders(len(query.only[1]))})"
        values += query.only[1]
    rows = await database.read(f"{sql} GROUP BY {', '.join(labels) or 'step'}", values)
    return [(row[: len(labels)], Share(*row[len(labels) :])) for row in rows]


async def _from_requests(
    database: Database, query: UsageQuery, start: float, end: float
) -> list[tuple[tuple[Any, ...], Share]]:
    shares: dict[tuple[Any, ...], Share] = {}

    def add_page(requests: list[RequestRecord]) -> None:
        for request in requests:
            if query.key in (None, request.key or ""):
                add_shares(shares, request, int(request.created_at.timestamp() // DAY))

    await go_through(database, start, end, add_page)
    wanted = [_GROUPS.index(name) for name in query.group_by]
    return [(tuple(place[index] for index in wanted), share) for place, share in shares.items()]


def _row(group_by: Sequence[Group], labels: tuple[Any, ...], share: Share) -> UsageRow:
    fields: dict[str, Any] = dict(zip(TOTAL_SUMS, share.sums(), strict=True))
    for name, label in zip(group_by, labels, strict=True):
        fields[name] = datetime.fromtimestamp(label * DAY, UTC).date() if name == "day" else label or None
    fields["usd"] = share.usd and round(share.usd, 12)
    return UsageRow(**fields)
