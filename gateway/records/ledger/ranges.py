"""The figures of any stretch of time that the ledger holds, where `history` has only those that end now."""

import math
import time
from collections.abc import Sequence
from dataclasses import dataclass, field
from functools import partial
from typing import Any

from gateway.common.heavy import off_loop
from gateway.errors import BadRequestError
from gateway.records.histograms import add_row
from gateway.records.ledger.batch import slots_of
from gateway.records.ledger.database import Database
from gateway.records.ledger.history import History
from gateway.records.ledger.reading import go_through
from gateway.records.ledger.rows import RequestRecord
from gateway.records.ledger.schema import DAY, HOUR, KEPT_STEP, SLOT_SUMS

Sums = dict[tuple[Any, ...], list[int]]
"""Rows of `SLOT_SUMS`, by the `_LABELS`."""

_LABELS = ("kind", "slot", "key", "model", "name")
_FINE_STEPS = (15, 30, 60, 120, 300)
_COARSE_STEPS = (KEPT_STEP, HOUR, 2 * HOUR, 3 * HOUR, 6 * HOUR, 12 * HOUR)
_MOST_SLOTS = 60


@dataclass(frozen=True, kw_only=True)
class Range(History):
    """It has been read whole. It holds requests and their tries, but no tools."""

    start: float
    end: float
    sums: Sums = field(repr=False)

    async def _sums(self, groups: str, columns: Sequence[str]) -> Sequence[Any]:
        return await off_loop(partial(self._add_up, groups.split(", "), columns))

    def _add_up(self, groups: list[str], columns: Sequence[str]) -> list[tuple[Any, ...]]:
        positions = [SLOT_SUMS.index(column) for column in columns]
        found: Sums = {}
        for place, row in self.sums.items():
            labels = dict(zip(_LABELS, place, strict=True))
            if labels["kind"] == self.kind and all(labels[label] in names for label, names in self.only.items()):
                add_row(found, tuple(labels[name] for name in groups), [row[position] for position in positions])
        return [(*place, *row) for place, row in found.items()]


async def read_range(database: Database, start: float, end: float, days: float) -> Range:
    """Whole half hours come from their slots, and the rest from the requests. So do all of a short range's figures."""
    now = time.time()
    if start >= end:
        raise BadRequestError("The range must begin before it ends.", param="since", code="invalid_value")
    start = max(start, now - days * DAY)
    end = min(end, now)
    if start >= end:
        problem = f"The ledger holds the last {days:g} days (ledger.days), and none of this range is in them."
        raise BadRequestError(problem, param="since", code="invalid_value")
    step = _step_for(end - start)
    sums: Sums = {}
    whole = await _whole_slots(database, start, end) if step >= KEPT_STEP else range(0)
    if whole:
        await _add_slots(sums, database, whole, step)
        await _add_requests(sums, database, start, whole.start * KEPT_STEP, step)
        await _add_requests(sums, database, whole.stop * KEPT_STEP, end, step)
    else:
        await _add_requests(sums, database, start, end, step)
    slots = range(int(start // step), math.ceil(end / step))
    return Range(database, "request", "", step, slots, start=start, end=end, sums=sums)


def _step_for(seconds: float) -> int:
    least = seconds / _MOST_SLOTS
    return next((step for step in (*_FINE_STEPS, *_COARSE_STEPS) if step >= least), math.ceil(least / DAY) * DAY)


async def _whole_slots(database: Database, start: float, end: float) -> range:
    """A ledger may have requests from before its first slot, since slots were once kept for only a day."""
    sql = "SELECT slot FROM slots WHERE step = ? AND kind = 'request' AND total > 0 ORDER BY slot LIMIT 1"
    for (first,) in await database.read(sql, [KEPT_STEP]):
        return range(max(math.ceil(start / KEPT_STEP), first), int(end // KEPT_STEP))
    return range(0)


async def _add_slots(sums: Sums, database: Database, slots: range, step: int) -> None:
    labels = f"kind, slot / {step // KEPT_STEP}, key, model, name"
    columns = ", ".join(f"CAST(sum({column}) AS BIGINT)" for column in SLOT_SUMS)
    where = "step = ? AND kind IN ('request', 'call', 'first_token') AND slot >= ? AND slot < ?"
    sql = f"SELECT {labels}, {columns} FROM slots WHERE {where} GROUP BY {labels}"
    for row in await database.read(sql, [KEPT_STEP, slots.start, slots.stop]):
        add_row(sums, tuple(row[: len(_LABELS)]), list(row[len(_LABELS) :]))


async def _add_requests(sums: Sums, database: Database, start: float, end: float, step: int) -> None:
    def add_page(requests: list[RequestRecord]) -> None:
        for place, row in slots_of(requests, step):
            add_row(sums, place, row)

    await go_through(database, start, end, add_page)
