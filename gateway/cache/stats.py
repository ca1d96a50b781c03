"""The cache's statistics, as `/api/cache` reports them."""

from collections import Counter
from typing import TypedDict

from gateway.cache.store import Counts, Limits


class ToolStats(TypedDict):
    """A call that shared the result of an identical one in flight is a hit. An entry that expired is no eviction."""

    hits: int
    misses: int
    hit_rate: float
    evictions: int
    size: int
    bytes: int
    time_saved_ms: float


class CacheStats(ToolStats, Limits):
    tools: dict[str, ToolStats]


def summarise(limits: Limits, counts: Counts) -> CacheStats:
    tools = {tool: _stats(counts[tool]) for tool in sorted(counts)}
    return {**_stats(sum(counts.values(), Counter())), **limits, "tools": tools}


def _stats(counts: Counter[str]) -> ToolStats:
    calls = counts["hits"] + counts["misses"]
    return ToolStats(
        hits=counts["hits"],
        misses=counts["misses"],
        hit_rate=counts["hits"] / calls if calls else 0.0,
        evictions=counts["evictions"],
        size=counts["size"],
        bytes=counts["bytes"],
        time_saved_ms=counts["saved_us"] / 1000,
    )
