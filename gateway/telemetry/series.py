"""What is counted. Every series is a row of whole numbers, so that rows from anywhere can simply be added up."""

from collections.abc import Iterable
from operator import add
from typing import Literal, NamedTuple

Kind = Literal["request", "turn", "model", "first_token", "tool"]

BOUNDS = (
    *(0.0001, 0.00025, 0.0005, 0.001, 0.0025, 0.005, 0.01, 0.025, 0.05, 0.1, 0.15, 0.25, 0.5, 0.75),
    *(1, 1.5, 2, 3, 5, 7.5, 10, 15, 20, 30, 60, 120, 300, 900),
)
"""The upper ends of the buckets, in seconds; one more holds the rest. A change is a new format in Redis."""

COUNT, MICROSECONDS, INPUT_TOKENS, OUTPUT_TOKENS, BUCKETS = range(5)
WIDTH = BUCKETS + len(BOUNDS) + 1


class Series(NamedTuple):
    """A kind leaves empty the labels that mean nothing to it. Redis holds these, so a change is a new format."""

    kind: Kind
    outcome: str = ""
    key: str = ""
    model: str = ""
    upstream: str = ""
    mode: str = ""
    tool: str = ""
    route: str = ""
    method: str = ""
    status: str = ""


Row = list[int]
Table = dict[Series, Row]


def merge(into: Table, rows: Iterable[tuple[Series, Row]]) -> None:
    """Rows are replaced, never changed, so tables may share them."""
    for series, row in rows:
        into[series] = list(map(add, held, row)) if (held := into.get(series)) else row


class Tally:
    """The sum of some series."""

    def __init__(self, rows: Table) -> None:
        self.rows = rows
        self._sums = list(map(sum, zip(*rows.values(), strict=True))) or [0] * WIDTH
        self.count = self._sums[COUNT]
        self.seconds = self._sums[MICROSECONDS] / 1e6
        self.input_tokens = self._sums[INPUT_TOKENS]
        self.output_tokens = self._sums[OUTPUT_TOKENS]
        self.buckets = self._sums[BUCKETS:]

    @classmethod
    def of(cls, table: Table, kind: Kind) -> "Tally":
        return cls({series: row for series, row in table.items() if series.kind == kind})

    @property
    def failures(self) -> int:
        """A client that leaves is no failure."""
        return self.count - self.counted("ok", "cached", "cancelled")

    def counted(self, *outcomes: str) -> int:
        return sum(row[COUNT] for series, row in self.rows.items() if series.outcome in outcomes)

    def by(self, *labels: str) -> dict[tuple[str, ...], "Tally"]:
        groups: dict[tuple[str, ...], Table] = {}
        for series, row in self.rows.items():
            groups.setdefault(tuple(getattr(series, label) for label in labels), {})[series] = row
        return {values: Tally(groups[values]) for values in sorted(groups)}

    def quantile(self, share: float) -> float | None:
        """Seconds, interpolated within a bucket as Prometheus does it. Of a single value, it is that value."""
        if self.count <= 1:
            return self.seconds if self.count else None
        rank = share * self.count
        for low, high, held in zip((0, *BOUNDS), BOUNDS, self.buckets, strict=False):
            if held >= rank:
                return low + (high - low) * rank / held
            rank -= held
        return BOUNDS[-1]
