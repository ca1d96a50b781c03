"""`ToolCallCache`: results by tool, arguments and scope, with identical calls in flight run once."""

import asyncio
import hashlib
import json
import math
import secrets
from collections.abc import AsyncIterator, Awaitable, Callable, Mapping, Sequence
from contextlib import asynccontextmanager, suppress
from dataclasses import dataclass, field
from time import perf_counter
from typing import Any, NamedTuple

import msgspec
from cachetools import TTLCache

from gateway.cache.memory import MemoryCacheStore
from gateway.cache.prompts import PromptWatch
from gateway.cache.redis import RedisCacheStore
from gateway.cache.stats import CacheStats, summarise
from gateway.cache.store import (
    NO_STAMP,
    About,
    CacheStore,
    Counts,
    Entry,
    Key,
    Label,
    LimitName,
    Limits,
    Lookup,
    digest,
)
from gateway.common.redis_link import RedisLink
from gateway.errors import BadRequestError, UnavailableError
from gateway.formatters import plain
from gateway.toolspec import Attachment, Freshness, ToolResult

Run = Callable[[Freshness], Awaitable[ToolResult]]

HOLD_SECONDS = 30
"""A write that timed out, was cancelled or died with its process may still take effect for this long."""
_LONGEST_TTL = 1e9
_MOST_WATCHED = 5000
_PREVIEW_BYTES = 2000


@dataclass(slots=True)
class Read:
    """A call that the cache may answer."""

    tool: str
    arguments: Mapping[str, Any]
    scope: str = ""
    """Who shares the entry."""
    version: str = ""
    variant: str = ""
    """What else tells it from others in its scope."""
    ttl: float | None = None
    tags: Sequence[str] = ()
    """Beside the tool's name."""
    key: str | None = None
    user: str | None = None
    account: str = ""
    """Those who would share the entry if its scope were `key`."""
    shown_arguments: Callable[[], str] = str
    """For an operator who looks at the entry."""
    is_ahead: bool = False
    """A prefetch: nobody has asked for it yet."""
    afresh: bool = False
    if_reply_allows: bool = False
    """It is cached only where its `Freshness` says so, and counts only then."""
    is_write: bool = False
    """Running it ends its own tags, so its stamp is taken afterwards."""
    stamp: int | None = None
    """Set by the cache. Keep it in a second try that reuses the result of the first."""

    def groups(self) -> list[str]:
        groups = [digest(self.tool), _scope_group(self.scope)]
        if self.user:
            groups.append(_user_group(self.key, self.user))
        return groups

    def digests(self, result: ToolResult) -> tuple[Key, str]:
        """For `ToolCallCache.watch`."""
        return _key_of(self), _digest_of(_encode(result))


class Answer(NamedTuple):
    result: ToolResult
    cached: bool = False
    prefetched: bool = False
    age: float = 0.0
    """Seconds since the result was stored."""


class ShownEntry(msgspec.Struct):
    id: str
    """End it with `DELETE /api/cache/entries/{id}`."""
    key: str | None
    """The name of the key whose call stored it."""
    user: str | None
    """For whom that call was made."""
    arguments: str
    """The beginning of their JSON. Secrets are masked."""
    result: str
    """The beginning of its JSON."""
    bytes: int
    """The whole result's size."""
    age_seconds: float
    """Seconds since it was stored."""
    hits: int
    """Calls that it has answered."""
    prefetched: bool
    """It was stored before anybody asked."""


@dataclass(slots=True)
class Write:
    may_go_on: bool = True
    """Until the tool has ended by itself."""


@dataclass(slots=True)
class _Flight:
    """One look-up and, on a miss, one run, on behalf of every caller who asks in the meantime."""

    read: Read
    tags: list[str]
    task: asyncio.Task[Entry] = field(init=False)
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


class ToolCallCache:
    """Bounded in time, entries and bytes; the least recently used entry goes first. A limit of 0 keeps nothing.

    Results are held as JSON, so every caller has a copy of its own. While Redis is down, reads act as an empty cache
    would, endings take effect when it is back, and the other methods raise `UnavailableError`.
    """

    def __init__(
        self, ttl: float = 300, max_size: int = 1000, max_bytes: int = 67_108_864, *, redis: RedisLink | None = None
    ) -> None:
        limits = Limits(ttl=ttl, max_size=max_size, max_bytes=max_bytes)
        for name, value in limits.items():
            _check_limit(name, value)
        self._store: CacheStore = MemoryCacheStore(limits) if redis is None else RedisCacheStore(redis, limits)
        self._flights: dict[Key, _Flight] = {}
        self.prompts = PromptWatch(self._store.count)
        self._watched: TTLCache[str, str] = TTLCache(_MOST_WATCHED, ttl)

    # Reading

    async def get(self, tool_name: str, parameters: Mapping[str, Any], *, scope: str = "") -> Any:
        """What was `set`, or None."""
        read = Read(tool_name, parameters, scope)
        lookup = await self._store.get(_key_of(read), read.groups(), is_use=True, afresh=False)
        if lookup.miss or lookup.entry is None:
            self._count_miss(read, lookup)
            await self._store.flush()
            return None
        fields = msgspec.json.decode(lookup.entry.payload)
        return fields[0] if len(fields) == 1 else _result(*fields)

    async def set(
        self, tool_name: str, parameters: Mapping[str, Any], result: Any, *, scope: str = "", ttl: float | None = None
    ) -> None:
        """Keep a `ToolResult`, unless it is a failure, or plain data. `ttl` replaces the cache's own."""
        if not isinstance(result, ToolResult):
            payload = msgspec.json.encode([plain(result)])
        elif result.success:
            payload = _encode(ToolResult(data=plain(result.data)))
        else:
            return
        read = Read(tool_name, parameters, scope, ttl=ttl)
        key = _key_of(read)
        await self._store.put(key, _about(read, key, read.groups()), payload, None)

    async def get_or_run(
        self,
        tool_name: str,
        parameters: Mapping[str, Any],
        run: Callable[[], Awaitable[ToolResult]],
        *,
        scope: str = "",
        version: str = "",
        ttl: float | None = None,
    ) -> tuple[ToolResult, bool]:
        """The result, and whether it was cached: `read`, for a call with no tags."""
        answer = await self.read(Read(tool_name, parameters, scope, version, ttl=ttl), lambda _: run())
        return answer.result, answer.cached

    async def read(self, read: Read, run: Run) -> Answer:
        """`run` gives a result whose data is already `plain`.

        Identical calls in this process share one run, which is cancelled only when all of them have left.
        """
        key = _key_of(read)
        if isinstance(self._store, MemoryCacheStore) and not (read.afresh or read.is_ahead):
            entry = self._store.hit(key)
            if entry:  # the common case needs no task
                return _hit(entry)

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
        return Answer(_decode(entry.payload)) if flight.lookup.miss else _hit(entry)

    # Ending entries

    async def invalidate(self, *tags: str) -> None:
        """End every entry that has one of the tags. A tool's name is a tag of all its entries."""
        await self._store.end_for_all([digest(tag) for tag in tags])

    @asynccontextmanager
    async def writing(self, tags: Sequence[str]) -> AsyncIterator[Write]:
        """Around a call with side effects. The tags end before it and after it, and nothing is stored in between."""
        ended = [digest(tag) for tag in tags]
        holder = secrets.token_hex(8)
        write = Write()
        holding = None
        if isinstance(self._store, MemoryCacheStore):  # it dies with this process, so the hold need not lapse
            await self._store.end(ended, holder, math.inf)
        else:
            await self._store.end(ended, holder, HOLD_SECONDS)
            holding = asyncio.create_task(self._keep_holding(ended, holder))
        try:
            yield write
        finally:
            if holding:
                holding.cancel()
            await self._store.end_for_all(ended, holder, HOLD_SECONDS if write.may_go_on else 0)

    async def clear(self, tool_name: str | None = None) -> None:
        """Drop one tool's entries, or all. The counts of hits, misses and evictions go on."""
        await self._store.drop(None if tool_name is None else digest(tool_name))

    async def forget(self, scope: str) -> None:
        """Drop every entry of a scope."""
        await self._store.drop(_scope_group(scope))

    async def erase(self, key: str, user: str) -> None:
        """Drop every entry that this user's calls have stored, in any scope."""
        await self._store.drop(_user_group(key, user))

    async def remove(self, entry_id: str) -> bool:
        """Drop one of `entries`. False: there is no such entry."""
        return await self._store.remove(entry_id)

    # Operating it

    async def entries(self, tool_name: str, most: int = 100) -> list[ShownEntry]:
        """Some of a tool's entries, the newest of them first."""
        shown = []
        for entry_id, entry, size in await self._store.entries(digest(tool_name), most, _PREVIEW_BYTES):
            about = entry.about
            label = _label(about)
            result = entry.payload.decode(errors="ignore").removeprefix("[").removesuffix(",true,null]")
            age = round(entry.age, 3)
            shown.append(ShownEntry(entry_id, *label, result, size, age, about.hits, about.prefetched))
        return sorted(shown, key=lambda each: each.age_seconds)

    async def set_ttl(self, ttl: float) -> None:
        """Seconds from when an entry was stored. It applies to those held, unless they have a TTL of their own."""
        await self._set_limit("ttl", ttl)

    async def set_max_size(self, max_size: int) -> None:
        await self._set_limit("max_size", max_size)

    async def set_max_bytes(self, max_bytes: int) -> None:
        await self._set_limit("max_bytes", max_bytes)

    async def get_stats(self) -> CacheStats:
        return summarise(*await self._store.report())

    def watch(self, key: Key, result_digest: str, seconds: float) -> None:
        """For advice: a call of a tool that is not cached, and whether the cache would have been right about it."""
        earlier = self._watched.get(key.id)
        self._count(key.tool, watched=1)
        if earlier == result_digest:
            self._count(key.tool, repeats=1, repeats_us=round(seconds * 1e6))
            return
        if earlier:
            self._count(key.tool, repeats_changed=1)
        self._watched[key.id] = result_digest

    async def report(self) -> tuple[Limits, Counts]:
        """What `get_stats` sums up, with the evidence for advice."""
        return await self._store.report()

    async def check_in(self) -> None:
        """With Redis, call this every `CHECK_IN_SECONDS`, so that other processes notice when this one is cut off."""
        if isinstance(self._store, RedisCacheStore):
            await self._store.check_in()

    async def close(self) -> None:
        if isinstance(self._store, RedisCacheStore):
            await self._store.leave()

    async def _set_limit(self, name: LimitName, value: float) -> None:
        _check_limit(name, value)
        await self._store.set_limit(name, value)

    async def _keep_holding(self, tags: Sequence[str], holder: str) -> None:
        while True:
            await asyncio.sleep(HOLD_SECONDS / 3)
            await self._store.end(tags, holder, HOLD_SECONDS)

    # Flights

    async def _join(self, key: Key, flight: _Flight, read: Read) -> Answer | None:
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
                return Answer(_decode((await asyncio.shield(flight.task)).payload), cached=True)
            is_too_late = flight.is_storing
            flight.uses += 1
            is_first_use = flight.uses == 1
            entry = await asyncio.shield(flight.task)
        finally:
            self._leave(key, flight)

        result = _decode(entry.payload)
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
            self._count_miss(read, flight.lookup)
        await self._store.flush()
        return Answer(result, result.success, entry.about.prefetched, entry.age)

    async def _fly(self, key: Key, flight: _Flight, run: Run) -> Entry:
        read = flight.read
        flight.has_begun = True
        try:
            lookup = await self._store.get(key, flight.tags, is_use=not read.is_ahead, afresh=read.afresh)
            flight.lookup = lookup
            flight.stamp = read.stamp = lookup.stamp if read.stamp is None else min(read.stamp, lookup.stamp)
            flight.looked.set()
            if lookup.entry and not lookup.miss:
                return lookup.entry
            return await self._fetch(key, flight, run)
        finally:
            flight.looked.set()
            self._land(key, flight)

    async def _fetch(self, key: Key, flight: _Flight, run: Run) -> Entry:
        read = flight.read
        lookup = flight.lookup
        expired = lookup.entry
        freshness = Freshness(known_etag=expired.about.etag if expired else "")
        if read.is_ahead:
            self._count(key.tool, prefetches=1)
        elif not read.if_reply_allows:
            self._count_miss(read, lookup)
        flight.started_at = perf_counter()
        result = await run(freshness)

        about = _about(read, key, flight.tags)
        about.cost_us = round((perf_counter() - flight.started_at) * 1e6)
        about.fresh_for = freshness.seconds
        about.etag = freshness.etag
        if expired and freshness.is_unchanged:
            payload = expired.payload
            about.etag = about.etag or expired.about.etag
            if freshness.seconds is None:
                about.fresh_for = expired.about.fresh_for
        else:
            payload = _encode(result)
        if read.if_reply_allows and about.fresh_for is None:
            about.fresh_for = 0
        about.result_digest = _digest_of(payload)

        flight.is_shared = freshness.may_be_stored and about.fresh_for != 0
        is_kept = result.success and freshness.may_be_stored and (about.fresh_for != 0 or bool(about.etag))
        if read.if_reply_allows and is_kept:
            self._count_miss(read, lookup)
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
        return Entry(about, payload)

    def _count(self, tool: str, **amounts: int) -> None:
        self._store.count(tool, amounts)

    def _count_miss(self, read: Read, lookup: Lookup) -> None:
        self._store.count(read.tool, {"misses": 1, f"misses_{lookup.miss}": 1})

    def _leave(self, key: Key, flight: _Flight) -> None:
        flight.waiting -= 1
        if not flight.waiting:
            self._land(key, flight)  # at once, so that nobody joins a run that is being cancelled
            flight.task.cancel()

    def _land(self, key: Key, flight: _Flight) -> None:
        if self._flights.get(key) is flight:
            del self._flights[key]


def _key_of(read: Read) -> Key:
    return Key.of(read.tool, read.arguments, read.scope, read.version, read.variant)


def _digest_of(payload: bytes) -> str:
    return hashlib.blake2b(payload, digest_size=8).hexdigest()


def _scope_group(scope: str) -> str:
    return digest(f"\0scope {scope}")


def _user_group(key: str | None, user: str) -> str:
    return digest(f"\0user {json.dumps([key, user])}")


def _about(read: Read, key: Key, tags: list[str]) -> About:
    about = About(tool=key.tool, question=key.question, tags=tags, groups=read.groups(), prefetched=read.is_ahead)
    about.account = digest(read.account)
    about.label = json.dumps(Label(read.key, read.user, read.shown_arguments()))
    if read.ttl is not None:
        about.ttl = min(read.ttl, _LONGEST_TTL)
    return about


def _label(about: About) -> Label:
    return Label(*json.loads(about.label))


def _hit(entry: Entry) -> Answer:
    return Answer(_decode(entry.payload), True, entry.about.prefetched, entry.age)


def _evidence(read: Read, lookup: Lookup, fetched: About) -> dict[str, int]:
    """For advice: whether a wider scope or a longer TTL would have given the same result as this miss."""
    if lookup.miss == "expired" and lookup.earlier_digest and fetched.fresh_for is None:
        is_same = lookup.earlier_digest == fetched.result_digest
        return {f"same_after_{read.ttl or 0:g}" if is_same else f"changed_after_{read.ttl or 0:g}": 1}
    if lookup.neighbour is None:
        return {}
    if lookup.neighbour.account != fetched.account:
        scope = "global"
    elif _label(lookup.neighbour).user != read.user:
        scope = "key"
    else:
        scope = "caller"
    is_same = lookup.neighbour.result_digest == fetched.result_digest
    return {f"same_in_{scope}" if is_same else f"differs_in_{scope}": 1}


# A payload is `[data]` for plain data, and `[data, success, error]` for a `ToolResult`. Any attachments, and
# an MCP server's blocks, follow those.


def _encode(result: ToolResult) -> bytes:
    beside = [result.attachments, result.mcp_content] if result.attachments or result.mcp_content else []
    return msgspec.json.encode([result.data, result.success, result.error and plain(result.error), *beside])


def _decode(payload: bytes) -> ToolResult:
    return _result(*msgspec.json.decode(payload))


def _result(
    data: Any, success: bool = True, error: str | None = None, attachments: Any = None, mcp_content: Any = None
) -> ToolResult:
    attachments = msgspec.convert(attachments, list[Attachment]) if attachments else ()
    return ToolResult(success, data, error, attachments=attachments, mcp_content=mcp_content)


def _check_limit(name: str, value: Any) -> None:
    kinds, wanted = ((int, float), "a number of seconds") if name == "ttl" else ((int,), "a whole number")
    if type(value) not in kinds or not 0 <= value < math.inf:
        raise BadRequestError(f"The cache's {name} must be {wanted}, 0 or more, not {value!r}.", param=name)
