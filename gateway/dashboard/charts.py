"""The geometry of charts. The `plot` macro draws it, in a box 100 by 100."""

import math
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass
from datetime import datetime, tzinfo
from itertools import groupby

from gateway.dashboard import figures
from gateway.records.ledger.history import History
from gateway.records.ledger.ranges import Range

Values = Sequence[float | None]


@dataclass
class Period:
    """The stretch of time that a page shows."""

    name: str
    step: int
    times: list[str]
    since: str
    """Its beginning, for a link to the requests in it."""
    until: str | None = None
    """Its end, unless that is now."""
    ticks: list[str] | None = None

    @classmethod
    def of(cls, history: History, zone: tzinfo) -> "Period":
        if isinstance(history, Range):
            return cls._of_range(history, zone)
        starts = [slot * history.step for slot in history.slots]
        style = "%H:%M:%S" if history.step < 60 else "%H:%M"
        times = [datetime.fromtimestamp(start, zone).strftime(style) for start in starts]
        return cls(history.period, history.step, times, str(starts[0]))

    @classmethod
    def _of_range(cls, held: Range, zone: tzinfo) -> "Period":
        def shown(moment: float, style: str = "%b %d %H:%M") -> str:
            return datetime.fromtimestamp(moment, zone).strftime(style)

        style = "%b %d %H:%M:%S" if held.step < 60 else "%b %d %H:%M"
        times = [shown(max(slot * held.step, held.start), style) for slot in held.slots]
        ticks = [shown(held.start), shown(held.end)]
        return cls(" to ".join(ticks), held.step, times, f"{held.start:.6f}", f"{held.end:.6f}", ticks)


class TimeChart:
    """Named rows of values, as lines or as stacked bars. None is a slot in which nothing happened."""

    def __init__(
        self,
        times: Sequence[str],
        rows: Mapping[str, Values],
        unit: Callable[[float], str] = figures.count,
        *,
        bars: bool = False,
        top: float | None = None,
        least: float | None = None,
        ticks: list[str] | None = None,
    ) -> None:
        """`least` is the smallest that the middle level may be."""
        self.rows = rows
        self.bars = bars
        self._times = times
        self._unit = unit
        self.width = 100 / len(times)
        columns = [[value for value in column if value is not None] for column in zip(*rows.values(), strict=True)]
        highest = max(sum(column) if bars else max(column, default=0) for column in columns)
        self.empty = not (highest if bars else any(columns))
        if least is None:
            least = 1 if bars else 0.0005
        self._top = top or 2 * _round_up(max(highest / 2, least))
        self.levels = [unit(self._top), unit(self._top / 2), "0"]
        quarters = (times[round(part * (len(times) - 1) / 4)] for part in range(4))
        self.ticks = ticks or [":".join(tick.split(":")[:2]) for tick in quarters] + ["now"]

    def line(self, name: str) -> str:
        return "".join(f"M{'L'.join(run)}" for run in self._runs(name) if len(run) > 1)

    def dots(self, name: str) -> str:
        """The points that no line joins, as strokes of no length, which round caps make dots."""
        return "".join(f"M{run[0]}h0" for run in self._runs(name) if len(run) == 1)

    def area(self, name: str) -> str:
        return "".join(f"M{run[0].split()[0]} 100L{'L'.join(run)}V100Z" for run in self._runs(name))

    def stack(self, name: str) -> str:
        """One row's bars, on top of those of the rows before it."""
        below = list(self.rows.values())[: list(self.rows).index(name)]
        shapes = []
        for slot, value in enumerate(self.rows[name]):
            if value:
                base = sum(row[slot] or 0 for row in below)
                left = (slot + 0.15) * self.width
                right = (slot + 0.85) * self.width
                shapes.append(f"M{left:.2f} {self._y(base)}V{self._y(base + value)}H{right:.2f}V{self._y(base)}Z")
        return "".join(shapes)

    def readings(self) -> list[str]:
        """What to say of each slot."""
        told = [[f"{name} {self._unit(v)}" if v is not None else "" for v in row] for name, row in self.rows.items()]
        return [" · ".join(filter(None, parts)) for parts in zip(self._times, *told, strict=True)]

    def _runs(self, name: str) -> list[list[str]]:
        points = (
            "" if value is None else f"{(slot + 0.5) * self.width:.2f} {self._y(value)}"
            for slot, value in enumerate(self.rows[name])
        )
        return [list(run) for present, run in groupby(points, bool) if present]

    def _y(self, value: float) -> str:
        return f"{100 - 100 * value / self._top:.1f}"


def _round_up(value: float) -> float:
    power = 10.0 ** math.floor(math.log10(value))
    return next(power * step for step in (1, 2, 3, 4, 5, 6, 8, 10) if power * step >= value)
