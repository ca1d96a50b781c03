"""Durations as histograms, which can be added up wherever they were counted."""

from collections.abc import Sequence
from operator import add
from typing import TypeVar

K = TypeVar("K")

BOUNDS = (
    *(0.0001, 0.00025, 0.0005, 0.001, 0.0025, 0.005, 0.01, 0.025, 0.05, 0.1, 0.15, 0.25, 0.5, 0.75),
    *(1, 1.5, 2, 3, 5, 7.5, 10, 15, 20, 30, 60, 120, 300, 900),
)
"""The upper ends of the buckets, in seconds; one more holds the rest. A change is a new format, in Redis and in the
ledger."""


def add_row(sums: dict[K, list[int]], place: K, row: list[int]) -> None:
    """Rows are replaced, never changed, so tables may share them."""
    if place in sums:
        row = list(map(add, sums[place], row))
    sums[place] = row


def quantile(buckets: Sequence[int], total_seconds: float, share: float) -> float | None:
    """Seconds, interpolated within a bucket as Prometheus does it. Of a single value, it is that value."""
    count = sum(buckets)
    if count <= 1:
        return total_seconds if count else None
    rank = share * count
    for low, high, held in zip((0, *BOUNDS), BOUNDS, buckets, strict=False):
        if held >= rank:
            return low + (high - low) * rank / held
        rank -= held
    return BOUNDS[-1]
