"""The cache's statistics, as `/api/cache` reports them."""

from collections import Counter
from typing import TypedDict

from gateway.cache.store import CacheBounds, Counts


class MissesByReason(TypedDict):
    new: int
    """The cache knew of no such call."""
    scope: int
    """It held the result of the same call, but for another scope."""
    expired: int
    """The entry had outlived its TTL, or the reply's own limit."""
    evicted: int
    """The entry had been dropped to make room, or was too large to keep."""
    invalidated: int
    """A write or an operator had ended the entry, or the request asked to read afresh."""


class ToolStats(TypedDict):
    """A call that shared the result of an identical one in flight is a hit. An entry that expired is no eviction.

    A prefetch is neither a hit nor a miss.
    """

    hits: int
    """Calls that the cache answered."""
    misses: int
    """Calls that it could not answer."""
    misses_by_reason: MissesByReason
    """Why it could not."""
    hit_rate: float
    """The share of calls that were hits, from 0 to 1."""
    evictions: int
    """Results that were dropped to make room."""
    size: int
    """The number of results that it holds now."""
    bytes: int
    """Their size in bytes."""
    time_saved_ms: float
    """Milliseconds that the hits would have taken to run."""
    prefetches: int
    """Calls that were made before anybody asked."""
    prefetches_used: int
    """Those of them whose result was then asked for."""
    prefetch_saved_ms: float
    """The milliseconds of `time_saved_ms` that they saved."""


class CacheStats(ToolStats, CacheBounds):
    tools: dict[str, ToolStats]
    """The same figures for each tool, by its name."""


def summarise(limits: CacheBounds, counts: Counts) -> CacheStats:
    """A tool of which only evidence for advice has been counted is left out."""
    by_tool = {tool: _stats(counts[tool]) for tool in sorted(counts)}
    unused = _stats(Counter())
    tools = {tool: stats for tool, stats in by_tool.items() if stats != unused}
    return {**_stats(sum(counts.values(), Counter())), **limits, "tools": tools}


def _stats(counts: Counter[str]) -> ToolStats:
    calls = counts["hits"] + counts["misses"]
    known = {reason: counts[f"misses_{reason}"] for reason in ("scope", "expired", "evicted", "invalidated")}
    reasons = MissesByReason(
        new=counts["misses"] - sum(known.values()),
        scope=known["scope"],
        expired=known["expired"],
        evicted=known["evicted"],
        invalidated=known["invalidated"],
    )
    return ToolStats(
        hits=counts["hits"],
        misses=counts["misses"],
        misses_by_reason=reasons,
        hit_rate=counts["hits"] / calls if calls else 0.0,
        evictions=counts["evictions"],
        size=counts["size"],
        bytes=counts["bytes"],
        time_saved_ms=counts["saved_us"] / 1000,
        prefetches=counts["prefetches"],
        prefetches_used=counts["prefetches_used"],
        prefetch_saved_ms=counts["prefetch_saved_us"] / 1000,
    )
