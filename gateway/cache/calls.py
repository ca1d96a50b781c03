"""`ToolCallCache`: results by tool, arguments and scope, and the ways to end them."""

import asyncio
import math
import secrets
from collections.abc import AsyncIterator, Awaitable, Callable, Mapping, Sequence
from contextlib import asynccontextmanager
from dataclasses import dataclass
from typing import Any

import msgspec

from gateway.cache.flights import Flights, Run
from gateway.cache.memory import MemoryCacheStore
from gateway.cache.prompts import PromptWatch
from gateway.cache.reads import Fetched, Read, about_of, encode, key_of, label_of, result_of, scope_group, user_group
from gateway.cache.redis import RedisCacheStore
from gateway.cache.stats import CacheStats, summarise
from gateway.cache.store import CacheBounds, CacheStore, Counts, Key, LimitName, digest
from gateway.common.redis_link import RedisLink
from gateway.errors import BadRequestError
from gateway.formatters import plain
from gateway.toolspec import ToolResult

HOLD_SECONDS = 30
"""A write that timed out, was cancelled or died with its process may still take effect for this long."""
_PREVIEW_BYTES = 2000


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
class RunningWrite:
    may_go_on: bool = True
    """Until the tool has ended by itself."""


class ToolCallCache:
    """Bounded in time, entries and bytes; the least recently used entry goes first. A limit of 0 keeps nothing.

    Results are held as JSON, so every caller has a copy of its own. While Redis is down, reads act as an empty cache
    would, endings take effect when it is back, and the other methods raise `UnavailableError`.
    """

    def __init__(
        self, ttl: float = 300, max_size: int = 1000, max_bytes: int = 67_108_864, *, redis: RedisLink | None = None
    ) -> None:
        limits = CacheBounds(ttl=ttl, max_size=max_size, max_bytes=max_bytes)
        for name, value in limits.items():
            _check_limit(name, value)
        self._store: CacheStore = MemoryCacheStore(limits) if redis is None else RedisCacheStore(redis, limits)
        self._flights = Flights(self._store, ttl)
        self.prompts = PromptWatch(self._store.count)

    # Reading

    async def get(self, tool_name: str, parameters: Mapping[str, Any], *, scope: str = "") -> Any:
        """What was `set`, or None."""
        read = Read(tool_name, parameters, scope)
        lookup = await self._store.get(key_of(read), read.groups(), is_use=True, afresh=False)
        if lookup.miss or lookup.entry is None:
            self._flights.count_miss(read, lookup)
            await self._store.flush()
            return None
        fields = msgspec.json.decode(lookup.entry.payload)
        return fields[0] if len(fields) == 1 else result_of(*fields)

    async def set(
        self, tool_name: str, parameters: Mapping[str, Any], result: Any, *, scope: str = "", ttl: float | None = None
    ) -> None:
        """Keep a `ToolResult`, unless it is a failure, or plain data. `ttl` replaces the cache's own."""
        if not isinstance(result, ToolResult):
            payload = msgspec.json.encode([plain(result)])
        elif result.success:
            payload = encode(ToolResult(data=plain(result.data)))
        else:
            return
        read = Read(tool_name, parameters, scope, ttl=ttl)
        key = key_of(read)
        await self._store.put(key, about_of(read, key, read.groups()), payload, None)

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

    async def read(self, read: Read, run: Run) -> Fetched:
        """`run` gives a result whose data is already `plain`.

        Identical calls in this process share one run, which is cancelled only when all of them have left.
        """
        return await self._flights.read(read, run)

    # Ending entries

    async def invalidate(self, *tags: str) -> None:
        """End every entry that has one of the tags. A tool's name is a tag of all its entries."""
        await self._store.end_for_all([digest(tag) for tag in tags])

    @asynccontextmanager
    async def writing(self, tags: Sequence[str]) -> AsyncIterator[RunningWrite]:
        """Around a call with side effects. The tags end before it and after it, and nothing is stored in between."""
        ended = [digest(tag) for tag in tags]
        holder = secrets.token_hex(8)
        write = RunningWrite()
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
        await self._store.drop(scope_group(scope))

    async def erase(self, key: str, user: str) -> None:
        """Drop every entry that this user's calls have stored, in any scope."""
        await self._store.drop(user_group(key, user))

    async def remove(self, entry_id: str) -> bool:
        """Drop one of `entries`. False: there is no such entry."""
        return await self._store.remove(entry_id)

    # Operating it

    async def entries(self, tool_name: str, most: int = 100) -> list[ShownEntry]:
        """Some of a tool's entries, the newest of them first."""
        shown = []
        for entry_id, entry, size in await self._store.entries(digest(tool_name), most, _PREVIEW_BYTES):
            about = entry.about
            label = label_of(about)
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
        self._flights.watch(key, result_digest, seconds)

    async def report(self) -> tuple[CacheBounds, Counts]:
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


def _check_limit(name: str, value: Any) -> None:
    kinds = (int, float) if name == "ttl" else (int,)
    if type(value) not in kinds or not 0 <= value < math.inf:
        wanted = "a number of seconds" if name == "ttl" else "a whole number"
        raise BadRequestError(f"The cache's {name} must be {wanted}, 0 or more, not {value!r}.", param=name)
