"""The store of one process, on cachetools. `redis.lua` has the same rules."""

import math
from collections import Counter, OrderedDict, defaultdict
from collections.abc import Mapping, Sequence
from contextlib import suppress
from dataclasses import dataclass
from itertools import islice
from time import monotonic

from cachetools import LRUCache, TLRUCache

from gateway.cache.store import (
    MOST_TAGS,
    MOST_TRACES,
    NO_STAMP,
    REVALIDATE_SECONDS,
    About,
    CacheBounds,
    CacheEntry,
    Counts,
    Key,
    LimitName,
    Listed,
    Lookup,
    MissReason,
)

_MOST_SWEPT = 1000


@dataclass(slots=True)
class _Held:
    about: About
    payload: bytes
    stamp: int
    stored_at: float


@dataclass(slots=True)
class _Trace:
    result_digest: str
    gone: MissReason = "expired"


class _Clock:
    """When each tag last ended, and who holds it."""

    def __init__(self) -> None:
        self.now = 0
        self._floor = 0
        self._ended: OrderedDict[str, int] = OrderedDict()
        self._holds: dict[str, dict[str, float]] = {}

    def stamp(self, tags: Sequence[str]) -> int:
        if self._holds and any(map(self._is_held, tags)):
            return NO_STAMP
        return self.now

    def is_current(self, tags: Sequence[str], stamp: int) -> bool:
        if stamp == self.now:
            return True
        return stamp >= self._floor and all(self._ended.get(tag, 0) <= stamp for tag in tags)

    def end(self, tags: Sequence[str], holder: str = "", seconds: float = 0) -> None:
        self.now += 1
        for tag in tags:
            self._ended[tag] = self.now
            self._ended.move_to_end(tag)
            if holder:
                self._holds.setdefault(tag, {})[holder] = monotonic() + seconds
                self._is_held(tag)
        while len(self._ended) > MOST_TAGS:
            tag, self._floor = self._ended.popitem(last=False)
            self._is_held(tag)

    def end_everything(self) -> None:
        self.now += 1
        self._floor = self.now

    def _is_held(self, tag: str) -> bool:
        """Holds that have lapsed are forgotten."""
        now = monotonic()
        holds = {holder: until for holder, until in self._holds.pop(tag, {}).items() if until > now}
        if holds:
            self._holds[tag] = holds
        return bool(holds)


class MemoryCacheStore:
    def __init__(self, limits: CacheBounds) -> None:
        self._limits = limits
        self._counts: Counts = defaultdict(Counter)
        self._clock = _Clock()
        self._held: dict[str, _Held] = {}
        self._bytes = 0
        self._groups: dict[str, set[str]] = {}
        # cachetools has one bound, which is fixed. Ours are two, and change, so `_trim` applies them.
        self._order: TLRUCache[str, _Held] = TLRUCache(math.inf, self._kept_until)
        self._traces: LRUCache[str, _Trace] = LRUCache(MOST_TRACES)
        self._latest: LRUCache[str, str] = LRUCache(MOST_TRACES)
        """The id that was last stored for each question."""

    def hit(self, key: Key) -> CacheEntry | None:
        """A use of a fresh entry, with no waiting."""
        held = self._held.get(key.id)
        if held is None or not self._is_fresh(held):
            return None
        self._use(key, held)
        return _entry(held)

    def _use(self, key: Key, held: _Held) -> None:
        self._order.get(key.id)
        about = held.about
        counts = self._counts[key.tool]
        counts["hits"] += 1
        counts["saved_us"] += about.cost_us
        if about.prefetched and not about.hits:
            counts.update(prefetches_used=1, prefetch_saved_us=about.cost_us)
        about.hits += 1

    async def get(self, key: Key, tags: Sequence[str], *, is_use: bool, afresh: bool) -> Lookup:
        self._expire()
        stamp = self._clock.stamp(tags)
        held = self._held.get(key.id)
        if held and (afresh or not self._clock.is_current(tags, held.stamp)):
            self._drop(key.id, "invalidated")
            held = None
        if held and self._is_fresh(held):
            if is_use:
                self._use(key, held)
            return Lookup(stamp, None, _entry(held))
        if held:
            return Lookup(stamp, "expired", _entry(held), held.about.result_digest)
        if trace := self._traces.get(key.id):
            return Lookup(stamp, trace.gone, earlier_digest=trace.result_digest)
        neighbour = self._held.get(self._latest.get(key.question, ""))
        if neighbour and self._is_fresh(neighbour):
            return Lookup(stamp, "scope", neighbour=neighbour.about)
        return Lookup(stamp, "new")

    async def is_current(self, tags: Sequence[str], stamp: int) -> bool:
        return self._clock.is_current(tags, stamp)

    async def put(self, key: Key, about: About, payload: bytes, stamp: int | None) -> None:
        if stamp is None:
            stamp = self._clock.stamp(about.tags)
        if not self._clock.is_current(about.tags, stamp):
            if key.id not in self._held:
                self._traces[key.id] = _Trace("", "invalidated")
            return
        self._expire()
        self._drop(key.id, "expired")
        trace = self._traces[key.id] = _Trace(about.result_digest)
        if len(payload) > self._limits["max_bytes"]:
            trace.gone = "evicted"
            return
        held = self._held[key.id] = _Held(about, payload, stamp, monotonic())
        self._account(held, 1)
        for group in about.groups:
            self._groups.setdefault(group, set()).add(key.id)
        self._latest[key.question] = key.id
        self._schedule(key.id, held)
        self._trim()

    async def end(self, tags: Sequence[str], holder: str = "", seconds: float = 0) -> None:
        self._clock.end(tags, holder, seconds)

    end_for_all = end

    def count(self, tool: str, amounts: Mapping[str, int]) -> None:
        counts = self._counts[tool]
        for name, amount in amounts.items():
            counts[name] += amount

    async def flush(self) -> None:
        """No other process reads this store."""

    async def drop(self, group: str | None) -> None:
        if group is None:
            self._clock.end_everything()
            members = list(self._held)
        else:
            self._clock.end([group])
            members = list(self._groups.get(group, ()))
        for entry_id in members:
            self._drop(entry_id, "invalidated")

    async def remove(self, entry_id: str) -> bool:
        self._expire()
        return self._drop(entry_id, "invalidated")

    async def entries(self, group: str, most: int, payload_bytes: int) -> list[Listed]:
        self._expire()
        members = ((entry_id, self._held[entry_id]) for entry_id in self._groups.get(group, ()))
        current = ((entry_id, held) for entry_id, held in members if self._is_current(held))
        return [
            Listed(entry_id, _entry(held)._replace(payload=held.payload[:payload_bytes]), len(held.payload))
            for entry_id, held in islice(current, most)
        ]

    async def set_limit(self, name: LimitName, value: float) -> None:
        self._expire()
        self._limits[name] = value
        if name == "ttl":  # an expiry is worked out on insertion, so insert each again, in the order of use
            with self._order.timer:  # stops the clock
                self._expire()
                for entry_id, held in [self._order.popitem() for _ in range(len(self._order))]:
                    self._schedule(entry_id, held)
        self._trim()

    async def report(self) -> tuple[CacheBounds, Counts]:
        self._expire()
        for entry_id, held in list(islice(self._held.items(), _MOST_SWEPT)):
            if not self._is_current(held):
                self._drop(entry_id, "invalidated")
        return self._limits, {tool: +counts for tool, counts in self._counts.items() if +counts}

    def _is_current(self, held: _Held) -> bool:
        return self._clock.is_current(held.about.tags, held.stamp)

    def _is_fresh(self, held: _Held) -> bool:
        return monotonic() < held.stored_at + self._lifetime(held.about) and self._is_current(held)

    def _ttl(self, about: About) -> float:
        return self._limits["ttl"] if about.ttl is None else about.ttl

    def _lifetime(self, about: About) -> float:
        if about.fresh_for is None:
            return self._ttl(about)
        return min(about.fresh_for, self._ttl(about))

    def _kept_until(self, _id: str, held: _Held, _now: float) -> float:
        until = held.stored_at + self._lifetime(held.about)
        if held.about.etag and self._ttl(held.about):
            until += REVALIDATE_SECONDS
        return until

    def _schedule(self, entry_id: str, held: _Held) -> None:
        with self._order.timer:
            self._expire()  # or cachetools would, and not tell us
            self._order[entry_id] = held
            if entry_id not in self._order:
                self._drop(entry_id, "expired")

    def _expire(self) -> None:
        for entry_id, _ in self._order.expire():
            self._drop(entry_id, "expired")

    def _trim(self) -> None:
        with self._order.timer:
            self._expire()
            while len(self._held) > self._limits["max_size"] or self._bytes > self._limits["max_bytes"]:
                entry_id, held = self._order.popitem()
                if self._is_current(held):
                    self._counts[held.about.tool]["evictions"] += 1
                self._drop(entry_id, "evicted")

    def _drop(self, entry_id: str, why: MissReason) -> bool:
        held = self._held.pop(entry_id, None)
        if held is None:
            return False
        with suppress(KeyError):  # raised for one that has expired, too
            del self._order[entry_id]
        self._account(held, -1)
        for group in held.about.groups:
            self._groups[group].discard(entry_id)
            if not self._groups[group]:
                del self._groups[group]
        if not self._is_current(held):
            why = "invalidated"
        self._traces[entry_id] = _Trace(held.about.result_digest, why)
        return True

    def _account(self, held: _Held, sign: int) -> None:
        self._bytes += sign * len(held.payload)
        self._counts[held.about.tool].update(size=sign, bytes=sign * len(held.payload))


def _entry(held: _Held) -> CacheEntry:
    return CacheEntry(held.about, held.payload, monotonic() - held.stored_at)
