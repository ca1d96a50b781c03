"""The figures of the last minutes or hours, slot by slot, for the dashboard's charts."""

import time
from collections import defaultdict
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field, replace
from typing import Any, Literal, NamedTuple

from gateway.errors import BadRequestError, UnavailableError
from gateway.records.histograms import quantile
from gateway.records.ledger.database import Database, placeholders
from gateway.records.ledger.schema import PERIODS, SLOT_COUNTS, SLOT_SUMS, SlotKind

Label = Literal["key", "model", "name"]
"""`name` is a call's upstream, or a tool."""


class Figures(NamedTuple):
    """The `SLOT_SUMS`."""

    total: int = 0
    failures: int = 0
    cached: int = 0
    microseconds: int = 0
    input_tokens: int = 0
    output_tokens: int = 0
    saved: int = 0
    buckets: Sequence[int] = ()

    @classmethod
    def of(cls, sums: Sequence[int]) -> "Figures":
        return cls._make([*sums[: len(SLOT_COUNTS)], sums[len(SLOT_COUNTS) :]])

    @classmethod
    def sum(cls, parts: Sequence["Figures"]) -> "Figures":
        rows = [(*part[:-1], *part.buckets) for part in parts if part.total]
        return cls.of(list(map(sum, zip(*rows, strict=True)))) if rows else cls()

    @property
    def saved_usd(self) -> float:
        return self.saved / 1e9

    def quantile(self, share: float) -> float | None:
        return quantile(self.buckets, self.microseconds / 1e6, share)


@dataclass(frozen=True)
class History:
    """One kind of thing, over a period that ends now. It is empty while the database is away."""

    database: Database
    kind: SlotKind
    period: str
    step: int
    slots: range
    only: Mapping[Label, Sequence[str]] = field(default_factory=dict)

    @classmethod
    def of(cls, database: Database, kind: SlotKind, period: str) -> "History":
        if period not in PERIODS:
            raise BadRequestError(f"period must be one of {', '.join(PERIODS)}.", param="period")
        step, length = PERIODS[period]
        last = int(time.time() // step)
        return cls(database, kind, period, step, range(last - length + 1, last + 1))

    def where(self, label: Label, *values: str) -> "History":
        return replace(self, only={**self.only, label: values})

    async def over_time(self) -> list[Figures]:
        found = {slot: Figures.of(sums) for slot, *sums in await self._sums("slot", SLOT_SUMS)}
        return [found.get(slot, Figures()) for slot in self.slots]

    async def by(self, label: Label) -> defaultdict[str, Figures]:
        return defaultdict(Figures, {name: Figures.of(sums) for name, *sums in await self._sums(label, SLOT_SUMS)})

    async def counts_over_time(self, label: Label) -> defaultdict[str, list[Figures]]:
        """Only `total` and `failures`, which is much quicker."""
        found = defaultdict[str, list[Figures]](lambda: [Figures()] * len(self.slots))
        for slot, name, total, failures in await self._sums(f"slot, {label}", ("total", "failures")):
            found[name][slot - self.slots.start] = Figures(total, failures)
        return found

    async def _sums(self, groups: str, columns: Sequence[str]) -> Sequence[Any]:
        where = "step = ? AND kind = ? AND slot >= ? AND slot < ?"
        values: list[Any] = [self.step, self.kind, self.slots.start, self.slots.stop]
        for label, names in self.only.items():
            where += f" AND {label} IN ({placeholders(len(names)) or 'NULL'})"
            values += [name.replace("\0", "") for name in names]
        sums = ", ".join(f"CAST(sum({column}) AS BIGINT)" for column in columns)
        try:
            return await self.database.read(
                f"SELECT {groups}, {sums} FROM slots WHERE {where} GROUP BY {groups}", values
            )
        except UnavailableError:
            return []
