"""Counting against limits: requests in any minute, and what is spent of a budget or held for the calls in flight."""

import asyncio
import logging
import math
import random
import time
from abc import ABC, abstractmethod
from collections import defaultdict, deque
from contextlib import suppress
from typing import NamedTuple, Self
from weakref import WeakValueDictionary

from gateway.common.redis_link import EVEN_WHEN_FULL, RedisLink
from gateway.common.tasks import uninterrupted
from gateway.config import KeySettings
from gateway.errors import RateLimitError, UnavailableError
from gateway.identity.budgets import SPEND_OF_KEYS, Budget, Counter
from gateway.session import layout
from gateway.store import Change, Store

log = logging.getLogger("toolway")

_LEASE_WAIT_SECONDS = 1.5
_ROOM_WAIT_SECONDS = 30
_ROOM_POLL_SECONDS = 0.02
_HOLD_SECONDS = 30
"""How long Redis keeps a hold that is not renewed, as when its process has died."""
_UNSTORED_SHARE = 0.01
"""Of what is left of a budget: the most that a server may have spent without the others knowing."""


class Hold(NamedTuple):
    id: str
    counter: Counter
    amount: int

    @classmethod
    def on(cls, budget: Budget, amount: int) -> Self:
        return cls(f"{random.getrandbits(64):x}", budget.counter, min(amount, budget.limit))


class Meter(ABC):
    """A key with no limit is not counted, so it needs no store."""

    def __init__(self) -> None:
        self._queues: WeakValueDictionary[str, asyncio.Lock] = WeakValueDictionary()

    async def count_request(self, key: KeySettings) -> None:
        limit = key.requests_per_minute
        if limit and (wait := await self._admit(key.name, limit)):
            raise RateLimitError(
                f"The key {key.name!r} has made its {limit} requests for this minute (requests_per_minute).",
                headers={"retry-after": str(math.ceil(wait))},
            )

    async def check(self, budget: Budget) -> None:
        if await self.spent(budget.counter) >= budget.limit:
            raise budget.used_up()

    async def take(self, hold: Hold, budget: Budget, deadline: float) -> None:
        """Set an amount aside for a call. It may begin while some of the budget is neither spent nor set aside."""
        if not await self._take(hold, budget.limit):
            await self._wait_for_room(hold, budget, min(deadline, time.monotonic() + _ROOM_WAIT_SECONDS))

    @abstractmethod
    async def release(self, hold: Hold) -> None:
        """It may never have been taken. This must not fail."""

    async def charge(self, budget: Budget, amount: int) -> None:
        """The model has answered by now, so a failure to count is no reason to withhold the answer."""
        if amount:
            try:
                await self._spend(budget.counter, min(amount, 2**53))
            except UnavailableError as error:
                log.warning("%s: spend against %s could not be stored: %s", budget.owner, budget.setting, error.message)

    @abstractmethod
    async def spent(self, counter: Counter) -> int: ...

    @abstractmethod
    async def raise_to(self, counter: Counter, total: int) -> None:
        """Make the spend at least this much, in one step."""

    @abstractmethod
    async def flush(self) -> None:
        """Bring the store up to date. Call it about once a second."""

    async def _wait_for_room(self, hold: Hold, budget: Budget, until: float) -> None:
        """Most calls cost much less than is held for them. Waiters queue, so that only the first asks the store."""
        queue = self._queues.setdefault(hold.counter.name, asyncio.Lock())
        try:
            async with asyncio.timeout(until - time.monotonic()), queue:
                while not await self._take(hold, budget.limit):
                    await self.check(budget)
                    await asyncio.sleep(_ROOM_POLL_SECONDS)
        except TimeoutError:
            raise budget.taken() from None

    @abstractmethod
    async def _admit(self, name: str, limit: int) -> float:
        """Count a request and return 0, or return the seconds until there is room for one."""

    @abstractmethod
    async def _spend(self, counter: Counter, amount: int) -> None:
        """The amount counts even if the task is cancelled meanwhile."""

    @abstractmethod
    async def _take(self, hold: Hold, limit: int) -> bool:
        """False, with nothing held, if the spend and the other holds reach the limit."""


class LocalMeter(Meter):
    """Keeps requests and holds in memory, and spend in the store, which outlasts a restart and which may be shared."""

    def __init__(self, store: Store) -> None:
        super().__init__()
        self._store = store
        self._requests: defaultdict[str, deque[float]] = defaultdict(deque)
        self._holds: dict[Counter, dict[str, int]] = {}
        self._left: dict[Counter, int] = {}
        """Of each budget that has holds: what was unspent when the latest was taken."""
        self._lately_read: dict[Counter, int] = {}
        """Stored totals that are far from their limits, and so need not be read again before the next `flush`."""
        self._unstored: dict[Counter, int] = {}
        self._storing: dict[Counter, int] = {}
        """The total that is on its way to the store. What it adds is no longer in `_unstored`."""

    async def spent(self, counter: Counter) -> int:
        return self._with_own(counter, await self._stored_lately(counter))

    async def raise_to(self, counter: Counter, total: int) -> None:
        if total <= await self.spent(counter):
            return
        try:
            async with self._store.lease(counter.name, _LEASE_WAIT_SECONDS):
                stored = await self._stored(counter)
                missing = total - self._with_own(counter, stored)
                if missing > 0:
                    await self._put(counter, stored + missing)
                self._lately_read.pop(counter, None)
        except TimeoutError:
            raise UnavailableError("Another process is storing a budget's spend. Try again.") from None

    async def flush(self) -> None:
        self._lately_read.clear()
        for counter in list(self._unstored):
            await uninterrupted(self._store_spend(counter))

    async def _admit(self, name: str, limit: int) -> float:
        times, now = self._requests[name], time.monotonic()
        while times and times[0] <= now - 60:
            times.popleft()
        if len(times) >= limit:
            return times[-limit] + 60 - now
        times.append(now)
        return 0

    async def _spend(self, counter: Counter, amount: int) -> None:
        self._add_unstored(counter, amount)
        # A write to disk for every request would double its cost. Far from the limit, `flush` is soon enough.
        # A session's spend cannot wait, since its next turn may be on another replica.
        if counter.home or self._unstored[counter] >= self._left.get(counter, 0) * _UNSTORED_SHARE:
            await uninterrupted(self._store_spend(counter))

    async def _take(self, hold: Hold, limit: int) -> bool:
        counter, stored = hold.counter, await self._stored_lately(hold.counter)
        left = limit - self._with_own(counter, stored)
        held = sum(self._holds.get(counter, {}).values())
        if held + hold.amount < left * _UNSTORED_SHARE and not counter.home:
            self._lately_read[counter] = stored
        else:
            self._lately_read.pop(counter, None)
        if held >= left:
            return False
        self._left[counter] = left
        self._holds.setdefault(counter, {})[hold.id] = hold.amount
        return True

    async def release(self, hold: Hold) -> None:
        holds = self._holds.get(hold.counter, {})
        holds.pop(hold.id, None)
        if not holds:
            self._holds.pop(hold.counter, None)
            self._left.pop(hold.counter, None)

    def _add_unstored(self, counter: Counter, amount: int) -> None:
        self._unstored[counter] = self._unstored.get(counter, 0) + amount

    def _with_own(self, counter: Counter, stored: int) -> int:
        return max(stored, self._storing.get(counter, 0)) + self._unstored.get(counter, 0)

    async def _stored_lately(self, counter: Counter) -> int:
        return self._lately_read[counter] if counter in self._lately_read else await self._stored(counter)

    async def _stored(self, counter: Counter) -> int:
        if counter.home:
            return int(await self._store.value(counter.home, layout.SPEND) or 0)
        return int(await self._store.value(SPEND_OF_KEYS, counter.name) or 0)

    async def _put(self, counter: Counter, total: int) -> None:
        """The spend of a session that has been deleted is dropped."""
        if counter.home:
            change = Change(counter.home).expect(layout.UID, counter.name.encode())
            change.put(layout.SPEND, b"%d" % total)
        else:
            change = Change(SPEND_OF_KEYS).put(counter.name, b"%d" % total, expires=time.time() + counter.ttl)
        await self._store.commit(change)

    async def _store_spend(self, counter: Counter) -> None:
        """Whoever gets the lease stores the spend of all who wait for it. After a timeout, `flush` does."""
        with suppress(TimeoutError):
            async with self._store.lease(counter.name, _LEASE_WAIT_SECONDS):
                if counter not in self._unstored:
                    return
                stored = await self._stored(counter)
                amount = self._unstored.pop(counter)
                self._storing[counter] = total = stored + amount
                try:
                    await self._put(counter, total)
                except Exception:
                    self._add_unstored(counter, amount)
                    raise
                finally:
                    del self._storing[counter]
                    self._lately_read.pop(counter, None)


_ADMIT = """
local clock = redis.call('TIME')
local now = clock[1] * 1000 + math.floor(clock[2] / 1000)
local oldest = redis.call('LINDEX', KEYS[1], ARGV[1] - 1)
if oldest and oldest + 60000 > now then return oldest + 60000 - now end
redis.call('LPUSH', KEYS[1], now)
while redis.call('LINDEX', KEYS[1], -1) + 60000 <= now do redis.call('RPOP', KEYS[1]) end
redis.call('EXPIRE', KEYS[1], 60)
return 0
"""
_SPEND = "redis.call('INCRBY', KEYS[1], ARGV[1]) redis.call('EXPIRE', KEYS[1], ARGV[2])"
_RAISE = """
if tonumber(redis.call('GET', KEYS[1]) or 0) < tonumber(ARGV[1]) then
  redis.call('SET', KEYS[1], ARGV[1], 'EX', ARGV[2])
end
"""

# KEYS: the holds, as a hash of "AMOUNT EXPIRY" by id, and the spend. ARGV: the id, the amount, its seconds, the limit.
_HOLD = """
local now = tonumber(redis.call('TIME')[1])
local function hold()
  redis.call('HSET', KEYS[1], ARGV[1], ARGV[2] .. ' ' .. now + ARGV[3])
  redis.call('EXPIRE', KEYS[1], ARGV[3])
end
"""
_TAKE = """
local used, holds = tonumber(redis.call('GET', KEYS[2]) or 0), redis.call('HGETALL', KEYS[1])
for i = 1, #holds, 2 do
  local amount, expiry = string.match(holds[i + 1], '(%d+) (%d+)')
  if tonumber(expiry) > now then used = used + amount else redis.call('HDEL', KEYS[1], holds[i]) end
end
if used >= tonumber(ARGV[4]) then return 0 end
hold()
return 1
"""
_RENEW = "if redis.call('HEXISTS', KEYS[1], ARGV[1]) == 1 then hold() end"


class RedisMeter(Meter):
    """It counts in a full Redis too, or a key with limits could not delete anything. Its keys are small."""

    def __init__(self, redis: RedisLink) -> None:
        super().__init__()
        self._redis = redis
        self._renew_at: dict[Hold, float] = {}

    async def spent(self, counter: Counter) -> int:
        return int(await self._redis.command("GET", _spend_key(counter)) or 0)

    async def raise_to(self, counter: Counter, total: int) -> None:
        await self._redis.script(EVEN_WHEN_FULL + _RAISE, [_spend_key(counter)], [total, counter.ttl])

    async def flush(self) -> None:
        for hold in [hold for hold, due in self._renew_at.items() if due <= time.monotonic()]:
            if hold in self._renew_at:  # its call may have ended during an earlier renewal
                await self._hold(_RENEW, hold)

    async def _admit(self, name: str, limit: int) -> float:
        return int(await self._redis.script(EVEN_WHEN_FULL + _ADMIT, [f"toolway:requests:{name}"], [limit])) / 1000

    async def _spend(self, counter: Counter, amount: int) -> None:
        await uninterrupted(self._redis.script(EVEN_WHEN_FULL + _SPEND, [_spend_key(counter)], [amount, counter.ttl]))

    async def _take(self, hold: Hold, limit: int) -> bool:
        is_taken = bool(await self._hold(_TAKE, hold, limit))
        if not is_taken:
            del self._renew_at[hold]
        return is_taken

    async def release(self, hold: Hold) -> None:
        if self._renew_at.pop(hold, None):
            with suppress(UnavailableError):  # it expires by itself
                await uninterrupted(self._redis.command("HDEL", _holds_key(hold.counter), hold.id))

    async def _hold(self, script: str, hold: Hold, limit: int = 0) -> object:
        """The hold is noted first, so that it is released even if Redis's answer is never read."""
        self._renew_at[hold] = time.monotonic() + _HOLD_SECONDS / 3
        keys = [_holds_key(hold.counter), _spend_key(hold.counter)]
        return await self._redis.script(
            EVEN_WHEN_FULL + _HOLD + script, keys, [hold.id, hold.amount, _HOLD_SECONDS, limit]
        )


def _spend_key(counter: Counter) -> str:
    """It has no hash tag, whatever the key's name is."""
    return f"toolway:{counter.name}".replace("}", "%7D")


def _holds_key(counter: Counter) -> str:
    """In a cluster, this tag puts it on the same node as the spend."""
    return f"toolway:holds:1:{{{_spend_key(counter)}}}"
