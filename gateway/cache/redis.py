"""The store that replicas share. Its logic is in `redis.lua`."""

import asyncio
import logging
import time
from collections import Counter, defaultdict
from importlib.resources import files
from typing import Any

from gateway.cache.store import CacheEntry, Counts, Key, LimitName, Limits
from gateway.common.redis_link import EVEN_WHEN_FULL, RedisLink
from gateway.errors import UnavailableError

log = logging.getLogger("toolway")

# One hash tag, because the bounds hold over all entries, and a script reaches only one slot of a cluster.
KEYS = tuple(
    f"toolway:v1:{{cache}}:{name}" for name in ("entries", "sizes", "by_use", "by_expiry", "by_id", "counts", "limits")
)
LARGEST_BYTES = 4 << 20
"""A larger result is not cached, since Redis would serve nobody else while it moved that."""
STALL_SECONDS = 0.25
"""After a failure that took this long, calls go round Redis until it answers a probe."""


class RedisCacheStore:
    def __init__(self, link: RedisLink, limits: Limits) -> None:
        self._link = link
        self._configured = (limits["ttl"], limits["max_size"], limits["max_bytes"])
        self._script = files("gateway.cache").joinpath("redis.lua").read_text(encoding="utf-8")
        self._script_even_when_full = EVEN_WHEN_FULL + self._script
        self._failing = False
        self._stalled = False
        self._probe: asyncio.Task[Any] | None = None

    async def get(self, key: Key) -> CacheEntry | None:
        found = await self._run_unless_stalled("get", key.tool, key.scope + key.call)
        return CacheEntry(*found) if found else None

    async def put(self, key: Key, entry: CacheEntry, ttl: float | None) -> None:
        if len(entry.payload) > LARGEST_BYTES:
            await self._run_unless_stalled("remove", key.scope + key.call)
        else:
            await self._run_unless_stalled("put", key.tool, key.scope + key.call, *entry, "" if ttl is None else ttl)

    async def count(self, tool: str, *, hits: int = 0, misses: int = 0, saved_us: int = 0) -> None:
        await self._run_unless_stalled("count", tool, hits, misses, saved_us)

    async def clear(self, tool: str | None) -> None:
        await (self._run("clear") if tool is None else self._run("clear", tool))

    async def forget(self, scope: str) -> None:
        await self._run("forget", scope)

    async def set_limit(self, name: LimitName, value: float) -> None:
        await self._run("set_limit", name, value)

    async def report(self) -> tuple[Limits, Counts]:
        ttl, max_size, max_bytes, tallies, sizes = await self._run("report")
        fields = tallies + sizes
        counts: Counts = defaultdict(Counter)
        for field, value in zip(fields[::2], fields[1::2], strict=True):
            name, tool = field.decode().split(" ", 1)
            if amount := int(value):
                counts[tool][name] = amount
        seconds = int(ttl) if ttl.isdigit() else float(ttl)
        return Limits(ttl=seconds, max_size=int(max_size), max_bytes=int(max_bytes)), counts

    async def _run(self, operation: str, *args: bytes | str | float) -> Any:
        script = self._script if operation == "put" else self._script_even_when_full
        reply = await self._link.script(script, KEYS, (operation, *self._configured, *args))
        self._failing = self._stalled = False
        return reply

    async def _try(self, operation: str, *args: bytes | str | float) -> Any:
        started = time.monotonic()
        try:
            return await self._run(operation, *args)
        except UnavailableError as error:
            if not self._failing:
                log.warning("Tool results are not being cached: %s", error.message)
            self._failing = True
            self._stalled = time.monotonic() - started > STALL_SECONDS
            return None

    async def _run_unless_stalled(self, operation: str, *args: bytes | str | float) -> Any:
        if not self._stalled:
            return await self._try(operation, *args)
        if self._probe is None or self._probe.done():
            self._probe = asyncio.create_task(self._try("report"))
        return None
