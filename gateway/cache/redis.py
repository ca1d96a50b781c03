"""The store that replicas share. Its logic is in `redis.lua`; what is here deals with a Redis that is away.

A process that cannot report an ending *owes* one: its next call to get through ends every entry. The others cannot
know that, so each process checks in, and promises to do so again within `PROMISE_SECONDS`. While one is overdue, none
is served. A write that could not be reported therefore returns only once its process is overdue.
"""

import asyncio
import logging
import secrets
from collections import Counter, defaultdict
from collections.abc import Mapping, Sequence
from importlib.resources import files
from time import monotonic
from typing import Any

import msgspec
from cachetools import LRUCache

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
)
from gateway.common.redis_link import EVEN_WHEN_FULL, RedisFullError, RedisLink
from gateway.common.tasks import uninterrupted
from gateway.errors import UnavailableError

log = logging.getLogger("toolway")

# One hash tag, because the bounds hold over all entries, and a script reaches only one slot of a cluster.
_CONTENTS = ("entries", "sizes", "by_use", "by_expiry", "by_group", "state", "ended", "traces", "older_traces")
KEYS = (
    *(f"toolway:v2:{{cache}}:{name}" for name in _CONTENTS),
    *(f"toolway:v1:{{cache}}:{name}" for name in ("counts", "limits", "nothing")),
)
LARGEST_BYTES = 4 << 20
"""A larger result is not cached, since Redis would serve nobody else while it moved that."""
STALL_SECONDS = 0.25
"""After a failure that took this long, calls go round Redis until it answers a probe."""
CHECK_IN_SECONDS = 0.5
PROMISE_SECONDS = 2
ABSENT_SECONDS = 15
"""A process that has been overdue for this long is taken to be dead."""

_MOST_UNREPORTED = 100
_ABOUT = msgspec.json.Decoder(About)
_FAILED: Any = object()
_ONLY_WITH_ROOM = "redis.call('LPUSHX', KEYS[12], '') "
"""A write that changes nothing, but that a full Redis refuses."""


class RedisCacheStore:
    def __init__(self, link: RedisLink, limits: CacheBounds) -> None:
        self._link = link
        self._configured = (limits["ttl"], limits["max_size"], limits["max_bytes"])
        constants = (
            f"local MOST_TAGS, MOST_TRACES = {MOST_TAGS}, {MOST_TRACES} "
            f"local REVALIDATE_MS, ABSENT_MS = {REVALIDATE_SECONDS * 1000}, {ABSENT_SECONDS * 1000} "
        )
        script = constants + files("gateway.cache").joinpath("redis.lua").read_text(encoding="utf-8")
        self._script = _ONLY_WITH_ROOM + script
        self._script_even_when_full = EVEN_WHEN_FULL + script
        self._failing = False
        self._stalled = False
        self._probe: asyncio.Task[Any] | None = None
        self._counts: Counter[str] = Counter()
        self._name = secrets.token_hex(8)
        self._endings = 0
        self._owed = 0
        self._paid = 0
        self._unreported: LRUCache[str, tuple[Sequence[str], float]] = LRUCache(_MOST_UNREPORTED)
        """By holder: its tags, and until when it holds them. Redis may have heard of a hold, and not of its end."""
        self._servers_lead: float | None = None
        """The least by which Redis's time is ahead of `monotonic`. None unless the last check-in got through."""
        self._promised_until = 0.0

    async def get(self, key: Key, tags: Sequence[str], *, is_use: bool, afresh: bool) -> Lookup:
        reply = await self._run_unless_stalled("get", self._name, *key, " ".join(tags), int(is_use), int(afresh))
        if reply is _FAILED:
            return Lookup(NO_STAMP, "new")
        stamp, miss, entry, earlier_digest, neighbour = reply + [None] * (5 - len(reply))
        return Lookup(
            stamp,
            miss and miss.decode(),
            entry and _entry(*entry),
            (earlier_digest or b"").decode(),
            neighbour and _ABOUT.decode(neighbour),
        )

    async def is_current(self, tags: Sequence[str], stamp: int) -> bool:
        return bool(await self._run_unless_stalled("is_current", self._name, " ".join(tags), stamp) == 1)

    async def put(self, key: Key, about: About, payload: bytes, stamp: int | None) -> None:
        if len(payload) > LARGEST_BYTES:
            payload = b""
        await self._run_unless_stalled(
            "put", key.id, msgspec.json.encode(about), payload, "" if stamp is None else stamp
        )

    async def end(self, tags: Sequence[str], holder: str = "", seconds: float = 0) -> None:
        await self._end(tags, holder, seconds)

    async def end_for_all(self, tags: Sequence[str], holder: str = "", seconds: float = 0) -> None:
        await uninterrupted(self._end_or_become_overdue(tags, holder, seconds))

    async def _end(self, tags: Sequence[str], holder: str, seconds: float) -> bool:
        reply = _FAILED
        try:
            reply = await self._run_unless_stalled("end", self._name, " ".join(tags), holder, round(seconds * 1000))
        finally:
            if reply is _FAILED:
                self._owed += 1
                if holder:
                    self._unreported[holder] = (tags, monotonic() + seconds)
            else:
                self._endings += 1
                self._unreported.pop(holder, None)
        return reply is not _FAILED

    async def _end_or_become_overdue(self, tags: Sequence[str], holder: str, seconds: float) -> None:
        if await self._end(tags, holder, seconds):
            return
        owed = self._owed
        while self._paid < owed and monotonic() < self._promised_until:  # noqa: ASYNC110
            await asyncio.sleep(0.05)

    async def check_in(self) -> None:
        """The promise names a time, so that one which reaches Redis late is worth no more for it."""
        if self._servers_lead is None or self._paid < self._owed:
            await self._promise(0)
        if self._servers_lead is not None and self._paid == self._owed:
            self._promised_until = monotonic() + PROMISE_SECONDS
            await self._promise(int((self._promised_until + self._servers_lead) * 1000))
        while self._unreported and self._servers_lead is not None:
            holder, (tags, until) = self._unreported.popitem()
            if not await self._end(tags, holder, max(until - monotonic(), 0)):
                break

    async def leave(self) -> None:
        if self._promised_until or self._counts or self._paid < self._owed:
            await self._try("leave", self._name)

    def count(self, tool: str, amounts: Mapping[str, int]) -> None:
        self._counts.update({f"{name} {tool}": amount for name, amount in amounts.items()})

    async def flush(self) -> None:
        if self._counts:
            await self._run_unless_stalled("flush")

    async def drop(self, group: str | None) -> None:
        await (self._run("drop") if group is None else self._run("drop", group))

    async def remove(self, entry_id: str) -> bool:
        return bool(await self._run("remove", entry_id))

    async def entries(self, group: str, most: int, payload_bytes: int) -> list[Listed]:
        found = await self._run("entries", group, most, payload_bytes)
        return [Listed(entry_id.decode(), _entry(*entry), size) for entry_id, entry, size in found]

    async def set_limit(self, name: LimitName, value: float) -> None:
        await self._run("set_limit", name, value)

    async def report(self) -> tuple[CacheBounds, Counts]:
        ttl, max_size, max_bytes, tallies, sizes = await self._run("report")
        fields = tallies + sizes
        counts: Counts = defaultdict(Counter)
        for field, value in zip(fields[::2], fields[1::2], strict=True):
            name, tool = field.decode().split(" ", 1)
            if amount := int(value):
                counts[tool][name] = amount
        seconds = int(ttl) if ttl.isdigit() else float(ttl)
        return CacheBounds(ttl=seconds, max_size=int(max_size), max_bytes=int(max_bytes)), counts

    async def _promise(self, due_ms: int) -> None:
        reply = await self._try("check_in", self._name, due_ms, self._endings)
        self._servers_lead = None if reply is _FAILED else reply / 1000 - monotonic()

    async def _run(self, operation: str, *args: bytes | str | float) -> Any:
        script = self._script if operation == "put" else self._script_even_when_full
        owed = self._owed
        counts = self._counts
        self._counts = Counter()
        common = (*self._configured, int(self._paid < owed), msgspec.json.encode(dict(counts)) if counts else "")
        try:
            reply = await self._link.script(script, KEYS, (operation, *common, *args))
        except RedisFullError:  # after any other failure the script may have run, and they would count twice
            self._counts += counts
            raise
        self._paid = max(self._paid, owed)
        self._stalled = False
        if operation != "check_in":
            self._failing = False
        return reply

    async def _try(self, operation: str, *args: bytes | str | float) -> Any:
        started = monotonic()
        try:
            return await self._run(operation, *args)
        except UnavailableError as error:
            if not self._failing and operation not in ("check_in", "leave"):
                log.warning("Tool results are not being cached: %s", error.message)
                self._failing = True
            self._stalled = monotonic() - started > STALL_SECONDS
            return _FAILED

    async def _run_unless_stalled(self, operation: str, *args: bytes | str | float) -> Any:
        if not self._stalled:
            return await self._try(operation, *args)
        if self._probe is None or self._probe.done():
            self._probe = asyncio.create_task(self._try("flush"))
        return _FAILED


def _entry(about: bytes, payload: bytes, age_ms: int) -> CacheEntry:
    return CacheEntry(_ABOUT.decode(about), payload, max(age_ms, 0) / 1000)
