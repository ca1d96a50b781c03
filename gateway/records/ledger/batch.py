"""Records as the statements that store them, and that add them to the totals and to the charts' slots."""

import os
import random
import time
from bisect import bisect_left
from collections import defaultdict
from collections.abc import Iterator, Sequence
from dataclasses import dataclass, field
from functools import lru_cache
from itertools import chain
from typing import Any

import msgspec

from gateway.core.encoding import json_text
from gateway.records.histograms import BOUNDS, add_row
from gateway.records.ledger import erasing, schema
from gateway.records.ledger.database import Statement, placeholders
from gateway.records.ledger.joining import Joined, JoinedEvent
from gateway.records.ledger.rows import AuditEvent, RequestRecord
from gateway.records.ledger.usage import Share, add_shares

_ROWS_AT_ONCE = (256, 32, 4, 1)
"""Few sizes, so that each statement is prepared once. One for each row would take turns with the event loop at the
interpreter's lock, and fall behind."""
_FINEST_STEP = min(step for step, _ in schema.PERIODS.values())
_TOTAL, _FAILED, _CACHED, _MICROSECONDS, _INPUT, _OUTPUT, _SAVED, _BUCKETS = range(len(schema.SLOT_COUNTS) + 1)
_DELETE_IF_UNCHANGED = "DELETE FROM requests WHERE position = ? AND record = ?"
_REPLACING_AN_EVENT = "ON CONFLICT (id) DO UPDATE SET " + ", ".join(
    f"{name} = excluded.{name}" for name in ("user_id", "session_id", "failed", "record", "approver")
)
_FAILURES = ("failed", "denied")
_Place = tuple[str, int, str, str, str]
"""A kind, a finest slot, a key, a model and a name."""


@dataclass
class Batch:
    requests: list[RequestRecord]
    parts: list[RequestRecord]
    """Requests of which the database may have a row already."""
    events: list[AuditEvent]
    lost: int
    """The records that were dropped before this batch."""
    mark: tuple[int, str] = field(default_factory=lambda: (int(time.time()), os.urandom(8).hex()))
    """Is stored with it. A batch whose commit went unanswered is known by this, and is not added twice."""

    @property
    def size(self) -> int:
        return len(self.requests) + len(self.parts) + len(self.events)

    def scrub(self, erasures: erasing.Erasures) -> None:
        self.requests = [erasing.scrubbed(row, erasures) for row in self.requests]
        self.parts = [erasing.scrubbed(row, erasures) for row in self.parts]
        self.events = [erasing.scrubbed(row, erasures) for row in self.events]

    def statements(self, parts: list[Joined], events: list[JoinedEvent]) -> list[Statement]:
        """With its parts and its events as they are once joined.

        Should another process take a position, or change a row that was joined, an insert fails, and so does this try.
        """
        statements = [Statement("INSERT INTO batches VALUES (?, ?)", self.mark)]
        if self.lost:
            statements.append(Statement("INSERT INTO losses VALUES (?, ?)", (self.mark[0], self.lost)))
        sums = _Sums()
        for position, _, stored in parts:
            if stored:
                statements.append(Statement(_DELETE_IF_UNCHANGED, (position, stored)))
                sums.add_requests([msgspec.json.decode(stored, type=RequestRecord)], sign=-1)
        requests = [*self.requests, *(part.row for part in parts)]
        taken = [part.position for part in parts]
        statements += _inserts("requests", _request_rows(requests, _positions(self.requests, set(taken)) + taken))
        rows = [event.row for event in events]
        statements += _inserts("events", _event_rows(rows, _positions(rows, set())), _REPLACING_AN_EVENT)
        people = sorted((erasing.digest_of(*person), *person) for person in erasing.people_in([*requests, *rows]))
        statements += _inserts("users", people, "ON CONFLICT (digest) DO NOTHING")
        sums.add_requests(requests)
        sums.add_events([event.row for event in events if event.is_first_end])
        for table, totals in sums.totals().items():
            statements += _inserts(table, totals, schema.adding(table, schema.TOTAL_LABELS, schema.TOTAL_SUMS))
        slots = sums.slots(self.mark[0])
        statements += _inserts("slots", slots, schema.adding("slots", schema.SLOT_LABELS, schema.SLOT_SUMS))
        return statements


class _Sums:
    """What rows add to the totals and to the charts. Something counts in the hour and the slot in which it began."""

    def __init__(self) -> None:
        self._hours: dict[tuple[Any, ...], Share] = {}
        self.finest: defaultdict[_Place, list[int]] = defaultdict(lambda: [0] * len(schema.SLOT_SUMS))
        """Rows of `SLOT_SUMS`."""

    def add_requests(self, requests: list[RequestRecord], sign: int = 1) -> None:
        for request in requests:
            began = int(request.created_at.timestamp())
            add_shares(self._hours, request, began // schema.HOUR, sign)
            labels = (began // _FINEST_STEP, request.key or "", request.model or "")
            row = self._count(("request", *labels, ""), request.duration_ms, sign)
            row[_FAILED] += sign * request.failed
            row[_INPUT] += sign * request.input_tokens
            row[_OUTPUT] += sign * request.output_tokens
            for call in request.model_calls:
                row = self._count(("call", *labels, call.upstream), call.duration_ms, sign)
                row[_INPUT] += sign * call.input_tokens
                row[_OUTPUT] += sign * call.output_tokens
                row[_CACHED] += sign * call.cached_tokens
                if call.error:
                    row[_FAILED] += sign * call.failed
                if call.saved_usd:
                    row[_SAVED] += sign * round(call.saved_usd * 1e9)
                if call.first_token_ms is not None:
                    self._count(("first_token", *labels, call.upstream), call.first_token_ms, sign)

    def add_events(self, events: list[AuditEvent]) -> None:
        for event in events:
            if event.kind == "tool_call" and event.duration_ms is not None:
                place = ("tool", int(event.created_at.timestamp() // _FINEST_STEP), "", "", event.tool_name or "")
                row = self._count(place, max(event.duration_ms - (event.waited_ms or 0), 0), 1)
                row[_FAILED] += event.outcome in _FAILURES
                row[_CACHED] += event.outcome == "cached"
                if event.prefetch:
                    self._count(("prefetch", *place[1:]), 0, 1)[_CACHED] += event.outcome == "cached"

    def _count(self, place: _Place, ms: float, sign: int) -> list[int]:
        row = self.finest[place]
        row[_TOTAL] += sign
        row[_MICROSECONDS] += sign * int(ms * 1000)
        row[_BUCKETS + bisect_left(BOUNDS, ms / 1000)] += sign
        return row

    def totals(self) -> dict[str, list[tuple[Any, ...]]]:
        """By table. The rows are sorted, here and in `slots`, so that two replicas lock them in one order."""
        hours = self._hours
        days: dict[tuple[Any, ...], Share] = {}
        key_days: dict[tuple[Any, ...], Share] = {}
        for (hour, key, user, *others), share in hours.items():
            days.setdefault((hour // 24, key, user, *others), Share()).add(share)
            key_days.setdefault((hour // 24, key, "", *others), Share()).add(share)
        return {
            "totals": _total_rows(schema.HOUR, hours) + _total_rows(schema.DAY, days),
            "key_totals": _total_rows(schema.DAY, key_days),
        }

    def slots(self, now: int) -> list[tuple[Any, ...]]:
        rows: dict[tuple[Any, ...], list[int]] = {}
        for (kind, slot, *labels), row in self.finest.items():
            for step, length in schema.PERIODS.values():
                if step != schema.KEPT_STEP and slot * _FINEST_STEP < now - step * (length + 1):
                    continue  # it has waited so long that this chart no longer reaches it
                add_row(rows, (step, kind, slot * _FINEST_STEP // step, *labels), row)
        return [(*place, *rows[place]) for place in sorted(rows)]


def slots_of(requests: list[RequestRecord], step: int) -> Iterator[tuple[tuple[Any, ...], list[int]]]:
    """What requests add to slots of this length: kind, slot, key, model and name, which may repeat, and the sums."""
    sums = _Sums()
    sums.add_requests(requests)
    for (kind, slot, *labels), row in sums.finest.items():
        yield (kind, slot * _FINEST_STEP // step, *labels), row


def _positions(rows: Sequence[RequestRecord | AuditEvent], taken: set[int]) -> list[int]:
    """The offset makes it unlikely that another process has taken one."""
    offset = random.randrange(1000)
    positions = []
    for row in rows:
        position = schema.position_of(row.created_at) + offset
        while position in taken:
            position += 1
        taken.add(position)
        positions.append(position)
    return positions


def _total_rows(step: int, shares: dict[tuple[Any, ...], Share]) -> list[tuple[Any, ...]]:
    return [(step, *labels, *shares[labels].sums()) for labels in sorted(shares)]


def _request_rows(requests: list[RequestRecord], positions: list[int]) -> list[tuple[Any, ...]]:
    rows = []
    for position, request in zip(positions, requests, strict=True):
        failed_at = set()
        for call in request.model_calls:
            if call.error and call.failed:
                failed_at.add(call.upstream)
        failed_upstreams = json_text(sorted(failed_at)) if failed_at else None
        labels = (request.id, request.key or "", request.user, request.session_id, request.model or "")
        rows.append((position, *labels, int(request.failed), failed_upstreams, json_text(request)))
    return rows


def _event_rows(events: list[AuditEvent], positions: list[int]) -> list[tuple[Any, ...]]:
    rows = []
    for position, event in zip(positions, events, strict=True):
        labels = (event.id, event.kind, event.key, event.user, event.session_id, event.tool_name)
        rows.append((position, *labels, int(event.outcome in _FAILURES), json_text(event), event.approver))
    return rows


def _inserts(table: str, rows: Sequence[tuple[Any, ...]], ending: str = "") -> Iterator[Statement]:
    done = 0
    for size in _ROWS_AT_ONCE:
        while len(rows) - done >= size:
            values = list(chain.from_iterable(rows[done : done + size]))
            yield Statement(_insert(table, size, len(rows[0]), ending), values)
            done += size


@lru_cache
def _insert(table: str, rows: int, columns: int, ending: str) -> str:
    row = f"({placeholders(columns)})"
    return f"INSERT INTO {table} VALUES {', '.join([row] * rows)} {ending}"
