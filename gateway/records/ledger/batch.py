"""Records as the statements that store them, and that add them to the totals and to the charts' slots."""

import os
import random
import time
from collections.abc import Iterator, Sequence
from dataclasses import dataclass, field
from functools import lru_cache
from itertools import chain
from operator import add
from typing import Any

import msgspec

from gateway.records.histograms import bucket_of
from gateway.records.ledger import schema
from gateway.records.ledger.database import Statement
from gateway.records.ledger.rows import AuditEvent, RequestRecord
from gateway.records.ledger.usage import Share, add_shares

_ROWS_AT_ONCE = (256, 32, 4, 1)
"""Few sizes, so that each statement is prepared once. One for each row would take turns with the event loop at the
interpreter's lock, and fall behind."""
_FINEST_STEP = min(step for step, _ in schema.PERIODS.values())
_BUCKETS = len(schema.SLOT_COUNTS)
_FAILURES = ("failed", "denied")

_encode = msgspec.json.Encoder().encode


@dataclass
class Batch:
    requests: list[RequestRecord]
    events: list[AuditEvent]
    lost: int
    """The records that were dropped before this batch."""
    mark: tuple[int, str] = field(default_factory=lambda: (int(time.time()), os.urandom(8).hex()))
    """Is stored with it. A batch whose commit went unanswered is known by this, and is not added twice."""

    def statements(self) -> list[Statement]:
        """Should a position be taken, by another process, the batch fails, and gets others at its next try."""
        positions = _Positions()
        statements = [Statement("INSERT INTO batches VALUES (?, ?)", self.mark)]
        if self.lost:
            statements.append(Statement("INSERT INTO losses VALUES (?, ?)", (self.mark[0], self.lost)))
        statements += _inserts("requests", [_request_row(each, positions) for each in self.requests])
        finish = "ON CONFLICT (id) DO UPDATE SET failed = excluded.failed, record = excluded.record"
        statements += _inserts("events", [_event_row(each, positions) for each in self.events], finish)
        for table, rows in self._totals().items():
            statements += _inserts(table, rows, _adding(table, schema.TOTAL_LABELS, schema.TOTAL_SUMS))
        statements += _inserts("slots", self._slots(), _adding("slots", schema.SLOT_LABELS, schema.SLOT_SUMS))
        return statements

    def _totals(self) -> dict[str, list[tuple[Any, ...]]]:
        """By table. The rows are sorted, here and in `_slots`, so that two replicas lock them in one order."""
        hours: dict[tuple[Any, ...], Share] = {}
        for request in self.requests:
            add_shares(hours, request, int(request.created_at.timestamp() // schema.HOUR))
        days: dict[tuple[Any, ...], Share] = {}
        key_days: dict[tuple[Any, ...], Share] = {}
        for (hour, key, user, model), share in hours.items():
            days.setdefault((hour // 24, key, user, model), Share()).add(share)
            key_days.setdefault((hour // 24, key, "", model), Share()).add(share)
        return {
            "totals": _total_rows(schema.HOUR, hours) + _total_rows(schema.DAY, days),
            "key_totals": _total_rows(schema.DAY, key_days),
        }

    def _slots(self) -> list[tuple[Any, ...]]:
        finest = _Slots()
        for request in self.requests:
            finest.add_request(request)
        for event in self.events:
            finest.add_event(event)
        rows: dict[tuple[Any, ...], list[int]] = {}
        for (kind, slot, *labels), row in finest.rows.items():
            for step, length in schema.PERIODS.values():
                if slot * _FINEST_STEP < self.mark[0] - step * (length + 1):
                    continue  # it has waited so long that this chart no longer reaches it
                place = (step, kind, slot * _FINEST_STEP // step, *labels)
                rows[place] = list(map(add, rows[place], row)) if place in rows else row
        return [(*place, *rows[place]) for place in sorted(rows)]


class _Slots:
    """Rows of `SLOT_SUMS`, by kind, slot, key, model and name. Something counts in the slot in which it began."""

    def __init__(self) -> None:
        self.rows: dict[tuple[str, int, str, str, str], list[int]] = {}

    def add_request(self, request: RequestRecord) -> None:
        slot, key, model = int(request.created_at.timestamp() // _FINEST_STEP), request.key or "", request.model or ""
        tokens = request.input_tokens, request.output_tokens
        self._count(("request", slot, key, model, ""), request.duration_ms, request.failed, tokens)
        for call in request.model_calls:
            tokens = call.input_tokens, call.output_tokens
            place = ("call", slot, key, model, call.upstream)
            self._count(place, call.duration_ms, call.failed, tokens, call.cached_tokens, call.saved_usd)
            if call.first_token_ms is not None:
                self._count(("first_token", slot, key, model, call.upstream), call.first_token_ms)

    def add_event(self, event: AuditEvent) -> None:
        if event.kind == "tool_call" and event.duration_ms is not None:
            place = ("tool", int(event.created_at.timestamp() // _FINEST_STEP), "", "", event.tool_name or "")
            running = max(event.duration_ms - (event.waited_ms or 0), 0)
            self._count(place, running, event.outcome in _FAILURES, cached=event.outcome == "cached")

    def _count(
        self,
        place: tuple[str, int, str, str, str],
        ms: float,
        failed: bool = False,
        tokens: tuple[int, int] = (0, 0),
        cached: int = 0,
        saved_usd: float | None = None,
    ) -> None:
        row = self.rows.get(place)
        if row is None:
            row = self.rows[place] = [0] * len(schema.SLOT_SUMS)
        row[0] += 1
        row[1] += failed
        row[2] += cached
        row[3] += int(ms * 1000)
        row[4] += tokens[0]
        row[5] += tokens[1]
        if saved_usd:
            row[6] += round(saved_usd * 1e9)
        row[_BUCKETS + bucket_of(ms / 1000)] += 1


class _Positions:
    def __init__(self) -> None:
        self._offset = random.randrange(1000)
        self._taken: set[int] = set()

    def of(self, record: RequestRecord | AuditEvent) -> int:
        position = schema.position_of(record.created_at) + self._offset
        while position in self._taken:
            position += 1
        self._taken.add(position)
        return position


def _total_rows(step: int, shares: dict[tuple[Any, ...], Share]) -> list[tuple[Any, ...]]:
    return [(step, *labels, *shares[labels].sums()) for labels in sorted(shares)]


def _request_row(request: RequestRecord, positions: _Positions) -> tuple[Any, ...]:
    failed_upstreams = [call.upstream for call in request.model_calls if call.error and call.failed]
    return (
        positions.of(request),
        request.id,
        request.key or "",
        request.user,
        request.session_id,
        request.model or "",
        int(request.failed),
        _encode(sorted(set(failed_upstreams))).decode() if failed_upstreams else None,
        _encode(request).decode(),
    )


def _event_row(event: AuditEvent, positions: _Positions) -> tuple[Any, ...]:
    labels = (event.id, event.kind, event.key, event.user, event.session_id, event.tool_name)
    return (positions.of(event), *labels, int(event.outcome in _FAILURES), _encode(event).decode())


def _inserts(table: str, rows: Sequence[tuple[Any, ...]], ending: str = "") -> Iterator[Statement]:
    done = 0
    for size in _ROWS_AT_ONCE:
        while len(rows) - done >= size:
            values = list(chain.from_iterable(rows[done : done + size]))
            yield Statement(_insert(table, size, len(rows[0]), ending), values)
            done += size


@lru_cache
def _insert(table: str, rows: int, columns: int, ending: str) -> str:
    row = f"({', '.join('?' * columns)})"
    return f"INSERT INTO {table} VALUES {', '.join([row] * rows)} {ending}"


@lru_cache
def _adding(table: str, labels: tuple[str, ...], sums: tuple[str, ...]) -> str:
    """Only `usd` can be null, and it stays so until something with a price is added."""
    changes = [f"{name} = {table}.{name} + excluded.{name}" for name in sums if name != "usd"]
    if "usd" in sums:
        changes.append(f"usd = coalesce({table}.usd + excluded.usd, {table}.usd, excluded.usd)")
    return f"ON CONFLICT ({', '.join(labels)}) DO UPDATE SET {', '.join(changes)}"
