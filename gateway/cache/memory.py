"""The store of one process, on cachetools."""

import math
import time
from collections import Counter, defaultdict
from collections.abc import Callable
from typing import NamedTuple

from cachetools import Cache, TLRUCache

from gateway.cache.store import CacheEntry, Counts, Key, LimitName, Limits


class _Held(NamedTuple):
    entry: CacheEntry
    stored_at: float
    ttl: float | None


class MemoryCacheStore:
    def __init__(self, limits: Limits) -> None:
        self._limits = limits
        self._counts: Counts = defaultdict(Counter)
        # cachetools has one bound, which is fixed. Ours are two, and change, so `_trim` applies them.
        self._held: TLRUCache[Key, _Held] = TLRUCache(
            math.inf, self._expiry, getsizeof=lambda held: len(held.entry.payload)
        )

    def hit(self, key: Key) -> CacheEntry | None:
        """`get` with no waiting, and with no miss counted."""
        try:
            entry = self._held[key].entry
        except KeyError:
            return None
        counts = self._counts[key.tool]
        counts["hits"] += 1
        counts["saved_us"] += entry.cost_us
        return entry

    async def get(self, key: Key) -> CacheEntry | None:
        entry = self.hit(key)
        if entry is None:
            self._counts[key.tool]["misses"] += 1
        return entry

    async def put(self, key: Key, entry: CacheEntry, ttl: float | None) -> None:
        self._held.pop(key, None)
        if len(entry.payload) <= self._limits["max_bytes"]:
            self._held[key] = _Held(entry, time.monotonic(), ttl)
            self._trim()

    async def count(self, tool: str, *, hits: int = 0, misses: int = 0, saved_us: int = 0) -> None:
        self._counts[tool].update(hits=hits, misses=misses, saved_us=saved_us)

    async def clear(self, tool: str | None) -> None:
        self._drop(lambda key: tool in (None, key.tool))

    async def forget(self, scope: str) -> None:
        self._drop(lambda key: key.scope == scope)

    async def set_limit(self, name: LimitName, value: float) -> None:
        self._limits[name] = value
        if name == "ttl":  # an expiry is worked out on insertion, so insert each again, in the order of use
            with self._held.timer:  # stops the clock
                self._held.update([self._held.popitem() for _ in range(len(self._held))])
        self._trim()

    async def report(self) -> tuple[Limits, Counts]:
        counts: Counts = defaultdict(Counter, {tool: counts.copy() for tool, counts in self._counts.items()})
        for key in self._held:
            held = Cache.__getitem__(self._held, key)  # not a use of the entry
            counts[key.tool].update(size=1, bytes=len(held.entry.payload))
        return self._limits, counts

    def _expiry(self, _key: Key, held: _Held, _now: float) -> float:
        return held.stored_at + (self._limits["ttl"] if held.ttl is None else held.ttl)

    def _trim(self) -> None:
        with self._held.timer:
            while len(self._held) > self._limits["max_size"] or self._held.currsize > self._limits["max_bytes"]:
                key, _ = self._held.popitem()
                self._counts[key.tool]["evictions"] += 1

    def _drop(self, matches: Callable[[Key], bool]) -> None:
        for key in list(filter(matches, self._held)):
            self._held.pop(key, None)
