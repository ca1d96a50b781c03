"""Answering a read: one look-up and one run for identical calls, and what is counted of them."""

import asyncio
from collections.abc import Awaitable, Callable
from contextlib import suppress
from dataclasses import dataclass, field
from time import perf_counter

from cachetools import TTLCache

from gateway.cache.memory import MemoryCacheStore
from gateway.cache.reads import Fetched, Read, about_of, decode, digest_of, encode, hit, key_of, label_of
from gateway.cache.store import NO_STAMP, About, CacheEntry, CacheStore, Key, Lookup, digest
from gateway.errors import UnavailableError
from gateway.toolspec import Freshness, ToolResult

Run = Callable[[Freshness], Awaitable[ToolResult]]

_MOST_WATCHED = 5000


@dataclass(slots=True)
class _Flight:
    """One look-up and, on a miss, one run, on behalf of every caller who asks in the meantime."""

    read: Read
    tags: list[str]
    task: asyncio.Task[CacheEntry] = field(init=False)
    looked: asyncio.Event = field(default_factory=asyncio.Event)
    has_begun: bool = False
    stamp: int = NO_STAMP
    lookup: Lookup = Lookup(NO_STAMP)  # noqa: RUF009
    started_at: float = 0.0
    """When the tool began to run."""
    is_shared: bool = True
    """False where the reply is for one call alone."""
    is_storing: bool = False
    is_superseded: bool = False
    """A later call has asked to read afresh."""
    waiting: int = 0
    uses: int = 0
    """Calls that have joined it, other than prefetches."""


class Flights:
    def __init__(self, store: CacheStore, ttl: float) -> None:
        self._store = store
        self._flights: dict[Key, _Flight] = {}
        self._watched: TTLCache[str, str] = TTLCache(_MOST_WATCHED, ttl)
        """By id: the digest of the result of each recent call that was not cached."""

    async def read(self, read: Read, run: Run) -> Fetched:
        key = key_of(read)
        if isinstance(self._store, MemoryCacheStore) and not (read.afresh or read.is_ahead):
            entry = self._store.hit(key)
            if entry:  # the common case needs no task
                return hit(entry)

        flight = self._flights.get(key)
        if flight and not (read.afresh or read.if_reply_allows):
            answer = await self._join(key, flight, read)
            later = self._flights.get(key, flight)
            if answer is None and later is not flight and flight.is_shared:  # those whom it turned away share one
                answer = await self._join(key, later, read)
            if answer:
                return answer

        if flight and read.afresh:
            flight.is_superseded = True
        flight = self._flights[key] = _Flight(read, [*read.groups(), *map(digest, read.tags)])
        flight.has_begun = read.stamp is not None
        flight.task = asyncio.create_task(self._fly(key, flight, run))
        flight.waiting += 1
        try:
            entry = await asyncio.shield(flight.task)
        finally:
            self._leave(key, flight)
        return Fetched(decode(entry.payload)) if flight.lookup.miss else hit(entry)

    def watch(self, key: Key, result_digest: str, seconds: float) -> None:
        earlier = self._watched.get(key.id)
        self._count(key.tool, watched=1)
        if earlier == result_digest:
            self._count(key.tool, repeats=1, repeats_us=round(seconds * 1e6))
            return
        if earlier:
            self._count(key.tool, repeats_changed=1)
        self._watched[key.id] = result_digest

    async def _join(self, key: Key, flight: _Flight, read: Read) -> Fetched | None:
        """None where its result will not do for this call."""
        joined_at = perf_counter()
        is_ahead = flight.read.is_ahead
        flight.waiting += 1
        try:
            if flight.has_begun:  # so a write may have come between its stamp and this call
                await flight.looked.wait()
                if not await self._store.is_current(flight.tags, flight.stamp):
                    return None
            if read.is_ahead:
                return Fetched(decode((await asyncio.shield(flight.task)).payload), cached=True)
            is_too_late = flight.is_storing
            flight.uses += 1
            is_first_use = flight.uses == 1
            entry = await asyncio.shield(flight.task)
        finally:
            self._leave(key, flight)

        result = decode(entry.payload)
        if not flight.is_shared:
            return None
        if is_ahead and (is_too_late or not flight.lookup.miss or not result.success):
            return None  # a look-up of its own counts the entry's first use, and a failure is not this call's
        saved_us = entry.about.cost_us
        if is_ahead and is_first_use:
            saved_us = min(max(round((joined_at - flight.started_at) * 1e6), 0), saved_us)
            self._count(key.tool, prefetches_used=1, prefetch_saved_us=saved_us)
        if result.success:
            self._count(key.tool, hits=1, saved_us=saved_us)
        else:
            self.count_miss(read, flight.lookup)
        await self._store.flush()
        return Fetched(result, result.success, entry.about.prefetched, entry.age)

    async def _fly(self, key: Key, flight: _Flight, run: Run) -> CacheEntry:
        read = flight.read
        flight.has_begun = True
        try:
            lookup = await self._store.get(key, flight.tags, is_use=not read.is_ahead, afresh=read.afresh)
            flight.lookup = lookup
            if read.stamp is None or lookup.stamp < read.stamp:
                read.stamp = lookup.stamp
            flight.stamp = read.stamp
            flight.looked.set()
            if lookup.entry and not lookup.miss:
                return lookup.entry
            return await self._fetch(key, flight, run)
        finally:
            flight.looked.set()
            self._land(key, flight)

    async def _fetch(self, key: Key, flight: _Flight, run: Run) -> CacheEntry:
        read = flight.read
        lookup = flight.lookup
        expired = lookup.entry
        freshness = Freshness(known_etag=expired.about.etag if expired else "")
        if read.is_ahead:
            self._count(key.tool, prefetches=1)
        elif not read.if_reply_allows:
            self.count_miss(read, lookup)
        flight.started_at = perf_counter()
        result = await run(freshness)

        about = about_of(read, key, flight.tags)
        about.cost_us = round((perf_counter() - flight.started_at) * 1e6)
        about.fresh_for = freshness.seconds
        about.etag = freshness.etag
        if expired and freshness.is_unchanged:
            payload = expired.payload
            about.etag = about.etag or expired.about.etag
            if freshness.seconds is None:
                about.fresh_for = expired.about.fresh_for
        else:
            payload = encode(result)
        if read.if_reply_allows and about.fresh_for is None:
            about.fresh_for = 0
        about.result_digest = digest_of(payload)

        flight.is_shared = freshness.may_be_stored and about.fresh_for != 0
        is_kept = result.success and freshness.may_be_stored and (about.fresh_for != 0 or bool(about.etag))
        if read.if_reply_allows and is_kept:
            self.count_miss(read, lookup)
        elif read.if_reply_allows and result.success and freshness.may_be_stored and freshness.seconds is None:
            self.watch(key, about.result_digest, about.cost_us / 1e6)
        if is_kept and not read.is_ahead:
            self._store.count(key.tool, _evidence(read, lookup, about))
        if expired and result.success and not is_kept:
            with suppress(UnavailableError):
                await self._store.remove(key.id)

        if is_kept and not flight.is_superseded:
            about.hits = flight.uses
            flight.is_storing = True
            await self._store.put(key, about, payload, None if read.is_write else flight.stamp)
        elif not read.if_reply_allows:
            await self._store.flush()
        return CacheEntry(about, payload)

    def _count(self, tool: str, **amounts: int) -> None:
        self._store.count(tool, amounts)

    def count_miss(self, read: Read, lookup: Lookup) -> None:
        self._store.count(read.tool, {"misses": 1, f"misses_{lookup.miss}": 1})

    def _leave(self, key: Key, flight: _Flight) -> None:
        flight.waiting -= 1
        if not flight.waiting:
            self._land(key, flight)  # at once, so that nobody joins a run that is being cancelled
            flight.task.cancel()

    def _land(self, key: Key, flight: _Flight) -> None:
        if self._flights.get(key) is flight:
            del self._flights[key]


def _evidence(read: Read, lookup: Lookup, fetched: About) -> dict[str, int]:
    """For advice: whether a wider scope or a longer TTL would have given the same result as this miss."""
    if lookup.miss == "expired" and lookup.earlier_digest and fetched.fresh_for is None:
        is_same = lookup.earlier_digest == fetched.result_digest
        return {f"same_after_{read.ttl or 0:g}" if is_same else f"changed_after_{read.ttl or 0:g}": 1}
    if lookup.neighbour is None:
        return {}
    if lookup.neighbour.account != fetched.account:
        scope = "global"
    elif label_of(lookup.neighbour).user != read.user:
        scope = "key"
    else:
        scope = "caller"
    is_same = lookup.neighbour.result_digest == fetched.result_digest
    return {f"same_in_{scope}" if is_same else f"differs_in_{scope}": 1}
