"""The store that replicas share. An owner's keys have one hash tag, so that its scripts work on a cluster.

One sorted set, the index, has a line for each record that is due or expires. On a single Redis the script that writes
a record also writes its lines. On a cluster it cannot, so a line is added before its record and taken out after, and
readers skip those that are stale. Our keys have no TTL: a record expires by Redis's clock, whatever a replica's says.
"""

import asyncio
import logging
import math
import secrets
import time
from collections import defaultdict
from collections.abc import AsyncIterator, Sequence
from contextlib import suppress
from typing import Any

from cachetools import TTLCache

from gateway.common.redis_link import EVEN_WHEN_FULL, Argument, RedisLink
from gateway.common.tasks import uninterrupted
from gateway.errors import ConfigError, UnavailableError
from gateway.store import batches, lua
from gateway.store.base import PIECE_BYTES, STORE_VERSION, Change, Record, Store, check_format, joined
from gateway.store.batches import EXPIRY, STEPS_AT_ONCE, Line, Meta

log = logging.getLogger("toolway")

LEASE_SECONDS = 6
"""How long a crashed replica holds up a session. A living one renews its lease three times in that span."""
CHECK_SECONDS = 60
"""How often the policy and the format are read again. An operator can change them, and so can a failover."""
STALE_SECONDS = 50
"""A line of the index may be ahead of its record. It is taken out once it has been seen without one for this long."""
UPGRADE_RETRY_SECONDS = 5
UNKNOWN_POLICY = (
    "Redis does not tell its maxmemory-policy. Let its user run INFO, or make sure that the policy is noeviction: "
    "any other can drop permissions, spend, and the records that keep side effects from repeating."
)

FORMAT = "toolway:format"
UPGRADING = "toolway:upgrading:{toolway:format}"
_INDEX = "toolway:index"
_STAGED_SECONDS = 60
_OWNERS_AT_ONCE = 16
_LINES_AT_ONCE = 200

_Cell = tuple[bytes | None, bytes | None]
"""A record's value and meta, as they are stored."""


class RedisStore(Store):
    def __init__(self, redis: RedisLink) -> None:
        super().__init__()
        self._redis = redis
        self._is_usable = False
        self._checked_at: float | None = None
        self._holder = secrets.token_hex(12)
        self._renewals: dict[str, asyncio.Task[None]] = {}
        self._stale: list[bytes] = []
        """Lines that go out of the index with our next write to it."""
        self._suspects: TTLCache[bytes, float] = TTLCache(200_000, 3600)
        """When each line was first seen without its record."""
        self._upgrade: asyncio.Task[str | None] | None = None
        self._retry_upgrade_at = 0.0

    async def open(self) -> None:
        with suppress(UnavailableError):  # a plain relay works without Redis, so the check waits for it
            await self._check(upgrade_seconds=None)

    async def close(self) -> None:
        if self._upgrade:
            self._upgrade.cancel()
            await asyncio.wait([self._upgrade])
        with suppress(UnavailableError):
            await self._unindex()

    # Reading

    async def get(self, owner: str, *names: str) -> list[bytes | None]:
        await self._ready()
        values: list[bytes | None] = []
        for name, (value, meta) in zip(names, await self._cells(owner, names), strict=True):
            if value is None or meta is None:
                values.append(value)
            elif record := await self._record(owner, name, value, meta):
                values.append(record.value)
            else:
                return await self.get(owner, *names)
        return values

    async def scan(self, owner: str, prefix: str, after: str = "", limit: int = 1000) -> list[Record]:
        await self._ready()
        start = b"(" + after.encode() if after and after >= prefix else b"[" + prefix.encode()
        end = b"(" + prefix.encode() + b"\xff"
        while True:
            last, *found = await self._read(lua.SCAN, _keys(owner), start, end, min(limit, 1000), PIECE_BYTES)
            if found or last is None:
                break
            start = b"(" + last  # all of those have expired
        records = []
        for name, value, meta in zip(found[::3], found[1::3], found[2::3], strict=True):
            record = await self._record(owner, name.decode(), value, meta)
            if record is None:
                return await self.scan(owner, prefix, after, limit)
            records.append(record)
        return records

    async def due(self, kind: str, until: float, limit: int = 1000) -> list[Record]:
        await self._ready()
        await self._unindex()
        records: list[Record] = []
        async for page in self._lines(batches.heading_of(kind), until, min(limit, _LINES_AT_ONCE)):
            for line, value, meta in await self._confirmed(page):
                if record := await self._record(line.owner, line.name, value, meta):
                    records.append(record)
                if len(records) == limit:
                    return records
        return records

    async def _cells(self, owner: str, names: Sequence[str]) -> list[_Cell]:
        found = await self._read(lua.GET, _keys(owner), *names)
        return list(zip(found[::2], found[1::2], strict=True))

    async def _read(self, script: str, keys: list[str], *args: Argument) -> Any:
        while True:
            outcome, stale, result = await self._redis.script(script, keys, [time.time(), *args])
            self._stale += stale
            if outcome == lua.DONE:
                return result

    async def _record(self, owner: str, name: str, value: bytes, stored_meta: bytes | None) -> Record | None:
        """None if its value is large, and was deleted or replaced while it was being read."""
        if stored_meta is None:
            return Record(owner, name, value)
        meta = Meta.read(stored_meta)
        found = []
        for number in range(meta.pieces):
            piece = await self._redis.command("HGET", _keys(owner)[0], batches.piece_field(meta.id, number))
            if piece is None:
                return None
            found.append(piece)
        return Record(owner, name, value or await joined(found), meta.due, meta.expires)

    # Writing

    async def commit(self, *changes: Change) -> bool:
        await self._ready()
        if not changes:
            return True
        is_urgent = all(change.is_urgent for change in changes)
        if not self._redis.is_cluster and _is_ordinary(changes):
            return await self._commit_with_index(changes, is_urgent)
        for change in changes:
            if not _is_ordinary([change]):
                is_met = await self._commit_in_stages(change, is_urgent)
            elif self._redis.is_cluster:
                is_met = await self._commit_after_index(change, is_urgent)
            else:
                is_met = await self._commit_with_index([change], is_urgent)
            if not is_met:
                return False
        return True

    async def _commit_with_index(self, changes: Sequence[Change], is_urgent: bool) -> bool:
        parts = [(change, batches.whole_batch(change).steps) for change in changes]
        return await self._decide(parts, is_urgent, "index", _INDEX)

    async def _commit_after_index(self, change: Change, is_urgent: bool) -> bool:
        batch = batches.whole_batch(change)
        await self._index(batch.lines, is_urgent)
        is_met = await self._decide([(change, batch.steps)], is_urgent)
        if not is_met:
            self._stale += batch.lines
        return is_met

    async def _commit_in_stages(self, change: Change, is_urgent: bool) -> bool:
        """Its batches go to a list of their own, which one quick script then makes the owner's backlog."""
        staged = f"toolway:staged:{_tag(change.owner)}:{secrets.token_hex(8)}"
        script = EVEN_WHEN_FULL + lua.STAGE if is_urgent else lua.STAGE
        lines: list[bytes] = []
        count = 0
        is_met = False
        try:
            for batch in batches.batches_of(change):
                await self._redis.script(script, [staged], [batch.steps, _STAGED_SECONDS])
                lines += batch.lines
                count += 1
            await self._index(lines, is_urgent)
            is_met = await self._decide([(change, b"%d" % count)], is_urgent, "staged", staged)
        finally:
            if not is_met:
                with suppress(UnavailableError):  # it expires by itself
                    await self._redis.command("UNLINK", staged)
        if not is_met:
            self._stale += lines
        with suppress(UnavailableError):  # it is decided, and the owner's next reader will do the rest
            await self._cells(change.owner, [])
            await self._unindex()
        return is_met

    async def _decide(
        self, parts: Sequence[tuple[Change, bytes]], is_urgent: bool, role: str = "", *last_key: str
    ) -> bool:
        """Run `lua.COMMIT`, which says what the arguments are, until no backlog is in its way."""
        while True:
            keys: list[str] = []
            args: list[Argument] = [time.time(), int(is_urgent), role]
            for change, batch in parts:
                keys += _keys(change.owner)
                args += [batches.expectations_of(change), batch]
            outcome, stale, made = await self._redis.script(lua.COMMIT, [*keys, *last_key], args)
            self._stale += stale
            if outcome == lua.LAPSED:
                raise UnavailableError("Redis lost part of a large write, so none of it was made. Try again.")
            if outcome != lua.BUSY:
                return bool(outcome == lua.DONE)
            parts = parts[made:]

    # The index

    async def sweep(self) -> None:
        await self._ready()
        async for page in self._lines(EXPIRY, time.time(), _LINES_AT_ONCE):
            for owner, lines in _by_owner(page).items():
                steps = b"".join(batches.step(lua.EXPIRE, page[line].name.encode()) for line in lines)
                await self._decide([(Change(owner), steps)], is_urgent=True)
            await self._unindex()
        async for page in self._lines(EXPIRY, time.time(), _LINES_AT_ONCE):
            await self._confirmed(page)
        await self._unindex()

    async def _lines(self, heading: bytes, until: float, at_once: int) -> AsyncIterator[dict[bytes, Line]]:
        start = b"[" + heading
        end = b"(" + heading + batches.sortable(until) + b"\xff" * 9
        while found := await self._redis.command("ZRANGEBYLEX", _INDEX, start, end, "LIMIT", 0, at_once):
            yield {line: Line.read(line, heading) for line in found}
            if len(found) < at_once:
                return
            start = b"(" + found[-1]

    async def _confirmed(self, page: dict[bytes, Line]) -> list[tuple[Line, bytes, bytes]]:
        """The lines that stand for a record, in order, each with its value and meta."""
        cells: dict[bytes, _Cell] = {}

        async def read(lines: list[bytes]) -> None:
            keys = [key for line in lines for key in _keys(page[line].owner)]
            found = await self._read(lua.GET_EACH, keys, *(page[line].name for line in lines))
            cells.update(zip(lines, zip(found[::2], found[1::2], strict=True), strict=True))

        groups = list(_by_owner(page).values()) if self._redis.is_cluster else [list(page)]
        for start in range(0, len(groups), _OWNERS_AT_ONCE):
            await asyncio.gather(*map(read, groups[start : start + _OWNERS_AT_ONCE]))
        confirmed = []
        now = time.monotonic()
        for stored, line in page.items():
            value, meta = cells[stored]
            if value is not None and meta and Meta.read(meta).id == line.id:
                confirmed.append((line, value, meta))
            elif self._suspects.setdefault(stored, now) <= now - STALE_SECONDS:
                self._stale.append(stored)
        return confirmed

    async def _index(self, lines: list[bytes], is_urgent: bool) -> None:
        script = EVEN_WHEN_FULL + lua.INDEX if is_urgent else lua.INDEX
        for start in range(0, len(lines), STEPS_AT_ONCE):
            added = lines[start : start + STEPS_AT_ONCE]
            await self._redis.script(script, [_INDEX], [len(added), *added, *self._take_stale()])

    async def _unindex(self) -> None:
        while self._stale:
            await self._redis.command("ZREM", _INDEX, *self._take_stale())

    def _take_stale(self) -> list[bytes]:
        taken = self._stale[-STEPS_AT_ONCE:]
        del self._stale[-STEPS_AT_ONCE:]
        return taken

    # Leases

    async def _claim(self, name: str, even_when_full: bool) -> bool:
        await self._ready()
        is_claimed = await self._hold(name, even_when_full)
        if is_claimed:
            self._renewals[name] = asyncio.create_task(self._renew(name))
        return is_claimed

    async def _hold(self, name: str, even_when_full: bool) -> bool:
        script = EVEN_WHEN_FULL + lua.CLAIM if even_when_full else lua.CLAIM
        return bool(await self._redis.script(script, [f"toolway:lease:{name}"], [self._holder, LEASE_SECONDS]))

    async def _renew(self, name: str) -> None:
        """A full Redis refuses a new turn before it has cost anything, but lets a running one keep its lease."""
        while True:
            await asyncio.sleep(LEASE_SECONDS / 3)
            with suppress(UnavailableError):  # if the lease is lost, an expectation stops the later of two writers
                await self._hold(name, even_when_full=True)

    async def _release(self, name: str) -> None:
        self._renewals.pop(name).cancel()
        await uninterrupted(self._let_go(name))

    async def _let_go(self, name: str) -> None:
        with suppress(UnavailableError, TimeoutError):  # it expires by itself, and the client is waiting
            async with asyncio.timeout(0.5):
                await self._redis.script(lua.RELEASE, [f"toolway:lease:{name}"], [self._holder])

    # Whether this Redis can be used

    async def _ready(self) -> None:
        try:
            if not self._is_usable or self._checked_at is None:
                await self._check()
            elif time.monotonic() >= self._checked_at + CHECK_SECONDS:
                self._checked_at = time.monotonic()
                with suppress(UnavailableError):  # one node of a cluster may be away, and must not stop the others
                    await self._check()
        except ConfigError as error:
            self._is_usable = False
            raise UnavailableError(str(error)) from None

    async def _check(self, upgrade_seconds: float | None = 1) -> None:
        """The policy comes first, so that a Redis that is refused is left as it was."""
        policies = await self._redis.eviction_policies()
        evicting = policies - {"noeviction"}
        if evicting:
            # The volatile policies drop leases, and what keys have spent.
            raise ConfigError(
                f"Redis has maxmemory-policy {min(evicting)}, so when it is full it drops permissions, spend, and the "
                "records that keep side effects from repeating. Set maxmemory-policy to noeviction, in redis.conf or "
                "in your provider's settings."
            )
        version, has_old_data = await self._redis.script(
            EVEN_WHEN_FULL + lua.FORMAT, [FORMAT, UPGRADING], [STORE_VERSION]
        )
        check_format(version, "The data in Redis")
        if has_old_data:
            self._is_usable = False
            await self._wait_for_upgrade(upgrade_seconds)
        if not policies and self._checked_at is None:
            log.warning(UNKNOWN_POLICY)
        self._is_usable = True
        self._checked_at = time.monotonic()

    async def _wait_for_upgrade(self, seconds: float | None) -> None:
        """It has a task of its own, since the request that finds Redis back may not stay."""
        if self._upgrade is None or (self._upgrade.done() and time.monotonic() >= self._retry_upgrade_at):
            self._upgrade = asyncio.create_task(self._try_to_upgrade())
        task = self._upgrade
        await asyncio.wait([task], timeout=seconds)
        if not task.done() or task.cancelled():
            raise UnavailableError("The data in Redis is being upgraded to a new format. Try again shortly.")
        if problem := task.result():
            raise UnavailableError(problem)

    async def _try_to_upgrade(self) -> str | None:
        """What went wrong, if anything did."""
        from gateway.upgrade import OldKeys, upgrade

        unguarded = RedisStore(self._redis)
        unguarded._is_usable = True
        unguarded._checked_at = math.inf
        try:
            await upgrade(OldKeys(self._redis), unguarded)
        except UnavailableError as error:
            log.error(error.message)
            self._retry_upgrade_at = time.monotonic() + UPGRADE_RETRY_SECONDS
            return error.message
        return None


def _tag(owner: str) -> str:
    """It is never empty, and has no brace of its own."""
    return "{:" + owner.replace("%", "%25").replace("}", "%7D") + "}"


def _keys(owner: str) -> list[str]:
    tag = _tag(owner)
    return [f"toolway:records:{tag}", f"toolway:names:{tag}", f"toolway:backlog:{tag}"]


def _is_ordinary(changes: Sequence[Change]) -> bool:
    """Whether Redis can make them all at once, and hold nobody up."""
    if sum(map(batches.count_steps, changes)) > STEPS_AT_ONCE:
        return False
    return sum(map(batches.count_bytes, changes)) <= PIECE_BYTES


def _by_owner(page: dict[bytes, Line]) -> dict[str, list[bytes]]:
    lines = defaultdict(list)
    for stored, line in page.items():
        lines[line.owner].append(stored)
    return lines
