"""`ToolCallCache`: results by tool, arguments and scope, with identical calls in flight run once."""

import asyncio
import math
import time
from collections.abc import Awaitable, Callable, Mapping
from dataclasses import dataclass, field
from typing import Any

import msgspec

from gateway.cache.memory import MemoryCacheStore
from gateway.cache.redis import RedisCacheStore
from gateway.cache.stats import CacheStats, summarise
from gateway.cache.store import CacheEntry, CacheStore, Key, LimitName, Limits, digest
from gateway.common.redis_link import RedisLink
from gateway.errors import BadRequestError
from gateway.formatters import plain
from gateway.toolspec import Attachment, ToolResult

Run = Callable[[], Awaitable[ToolResult]]


@dataclass(slots=True)
class _Flight:
    """One look-up and, on a miss, one run, on behalf of every caller who asks in the meantime."""

    task: asyncio.Task[tuple[bytes, bool]] = field(init=False)
    waiting: int = 0
    joined: int = 0


class ToolCallCache:
    """Bounded in time, entries and bytes; the least recently used entry goes first. A limit of 0 keeps nothing.

    Results are held as JSON, so every caller has a copy of its own. While Redis is down, `get`, `set` and
    `get_or_run` act as an empty cache would, and the other methods raise `UnavailableError`.
    """

    def __init__(
        self, ttl: float = 300, max_size: int = 1000, max_bytes: int = 67_108_864, *, redis: RedisLink | None = None
    ) -> None:
        limits = Limits(ttl=ttl, max_size=max_size, max_bytes=max_bytes)
        for name, value in limits.items():
            _check_limit(name, value)
        self._store: CacheStore = MemoryCacheStore(limits) if redis is None else RedisCacheStore(redis, limits)
        self._flights: dict[Key, _Flight] = {}

    async def get(self, tool_name: str, parameters: Mapping[str, Any], *, scope: str = "") -> Any:
        """What was `set`, or None."""
        entry = await self._store.get(Key.of(tool_name, parameters, scope))
        if entry is None:
            return None
        fields = msgspec.json.decode(entry.payload)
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
        await self._store.put(Key.of(tool_name, parameters, scope), CacheEntry(payload, cost_us=0), ttl)

    async def get_or_run(
        self,
        tool_name: str,
        parameters: Mapping[str, Any],
        run: Run,
        *,
        scope: str = "",
        version: str = "",
        ttl: float | None = None,
    ) -> tuple[ToolResult, bool]:
        """The result, and whether it was cached. `run` gives a result whose data is already `plain`.

        Identical calls in this process share one run, which is cancelled only when all of them have left.
        """
        key = Key.of(tool_name, parameters, scope, version)
        if isinstance(self._store, MemoryCacheStore) and (
            entry := self._store.hit(key)
        ):  # the common case needs no task
            return _decode(entry.payload), True

        flight = self._flights.get(key)
        joined = flight is not None
        if flight is None:
            flight = self._flights[key] = _Flight()
            flight.task = asyncio.create_task(self._fly(key, flight, run, ttl))
        flight.joined += joined
        flight.waiting += 1
        try:
            payload, found = await asyncio.shield(flight.task)
        finally:
            flight.waiting -= 1
            if not flight.waiting:
                self._land(key, flight)  # at once, so that nobody joins a run that is being cancelled
                flight.task.cancel()
        result = _decode(payload)
        return result, result.success and (found or joined)

    async def clear(self, tool_name: str | None = None) -> None:
        """Drop one tool's entries, or all. The counts of hits, misses and evictions go on."""
        self._disown(lambda key: tool_name in (None, key.tool))
        await self._store.clear(tool_name)

    async def forget(self, scope: str) -> None:
        """Drop every entry of a scope."""
        scope = digest(scope)
        self._disown(lambda key: key.scope == scope)
        await self._store.forget(scope)

    async def set_ttl(self, ttl: float) -> None:
        """Seconds from when an entry was stored. It applies to those held, unless they have a TTL of their own."""
        await self._set_limit("ttl", ttl)

    async def set_max_size(self, max_size: int) -> None:
        await self._set_limit("max_size", max_size)

    async def set_max_bytes(self, max_bytes: int) -> None:
        await self._set_limit("max_bytes", max_bytes)

    async def get_stats(self) -> CacheStats:
        return summarise(*await self._store.report())

    async def _set_limit(self, name: LimitName, value: float) -> None:
        _check_limit(name, value)
        await self._store.set_limit(name, value)

    async def _fly(self, key: Key, flight: _Flight, run: Run, ttl: float | None) -> tuple[bytes, bool]:
        try:
            entry = await self._store.get(key)
            found = success = entry is not None
            if entry is None:
                started = time.perf_counter()
                result = await run()
                entry = CacheEntry(_encode(result), cost_us=round((time.perf_counter() - started) * 1e6))
                success = result.success
                if success and self._flights.get(key) is flight:
                    await self._store.put(key, entry, ttl)
        finally:
            self._land(key, flight)
        if flight.joined and success:
            await self._store.count(key.tool, hits=flight.joined, saved_us=flight.joined * entry.cost_us)
        elif flight.joined:
            await self._store.count(key.tool, misses=flight.joined)
        return entry.payload, found

    def _land(self, key: Key, flight: _Flight) -> None:
        if self._flights.get(key) is flight:
            del self._flights[key]

    def _disown(self, matches: Callable[[Key], bool]) -> None:
        """These runs began before their entries were dropped: they answer their callers, and store nothing."""
        self._flights = {key: flight for key, flight in self._flights.items() if not matches(key)}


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
