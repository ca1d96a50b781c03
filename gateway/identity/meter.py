"""The one way to count against a limit: `reserve` before the work, and `settle` after it."""

import asyncio
import logging
import time
from contextlib import suppress
from weakref import WeakValueDictionary

from gateway.common.redis_link import RedisLink
from gateway.common.tasks import uninterrupted
from gateway.config import KeySettings
from gateway.errors import UnavailableError
from gateway.identity.budgets import NOTHING, Budget, Cost, Hold, budgets_of_key
from gateway.identity.local_counts import LocalCounts
from gateway.identity.redis_counts import RedisCounts
from gateway.store import Store

log = logging.getLogger("toolway")

_ROOM_WAIT_SECONDS = 30
_ROOM_POLL_SECONDS = 0.02


class Meter:
    """Keys are counted in Redis, if there is one. A session's spend is kept beside it, and is deleted with it."""

    def __init__(self, store: Store, redis: RedisLink | None) -> None:
        self._local = LocalCounts(store)
        self._redis = RedisCounts(redis) if redis else None
        self._queues: WeakValueDictionary[str, asyncio.Lock] = WeakValueDictionary()

    async def reserve(self, hold: Hold, deadline: float = 0) -> None:
        """Count the request, and set aside the most that its call may cost. Raises `RateLimitError`, with nothing held.

        A call may begin while some of each budget is neither spent nor set aside. It waits a while for that.
        """
        try:
            full = await self._take(hold)
            if full:
                await self._wait_for_room(hold, full, deadline)
        except BaseException:
            await self.settle(hold, NOTHING)
            raise

    async def settle(self, hold: Hold, cost: Cost) -> None:
        """Charge the hold's budgets, and free what was set aside. It counts even if the task is cancelled meanwhile.

        The model has answered by now, so a failure to count is logged, and is no reason to withhold the answer.
        """
        if self._redis is None:
            urgent = self._local.add(hold, (*hold.of_key, *hold.of_session), cost)
        else:
            urgent = self._local.add(hold, hold.of_session, cost)
        if urgent or (self._redis and hold.of_key):
            await uninterrupted(self._write(hold, cost, urgent))

    async def count_request(self, key: KeySettings) -> None:
        """By itself. It needs no settling."""
        if not key.requests_per_minute:
            return
        if self._redis:
            await self.reserve(Hold(key, is_request=True))
        else:
            self._local.count_request(key)

    def gains_by_counting_later(self, key: KeySettings) -> bool:
        """Whether to count a request along with its model call. A key that has lately been too fast is counted at
        once, so that a flood is refused before its bodies are read."""
        if self._redis is None or not key.requests_per_minute:
            return False
        return bool(budgets_of_key(key)) and key.account not in self._redis.too_fast

    async def spent(self, budget: Budget) -> int:
        """Of a key's budget."""
        return await (self._redis or self._local).spent(budget)

    async def raise_to(self, budget: Budget, total: int) -> None:
        """Make the spend of a key's budget at least this much, in one step."""
        await (self._redis or self._local).raise_to(budget, total)

    async def flush(self) -> None:
        """Store the spend that is still only in memory, and keep the holds alive. Call it about once a second."""
        if self._redis:
            with suppress(UnavailableError):
                await self._redis.renew()
        with suppress(UnavailableError):
            await self._local.flush()

    async def _take(self, hold: Hold) -> Budget | None:
        """All or nothing. Returns a budget whose rest others hold, if there is one."""
        if self._redis is None:
            if hold.is_request:
                hold.is_request = False
                self._local.count_request(hold.key)
            return await self._local.take(hold, (*hold.of_key, *hold.of_session))
        full = None
        if hold.of_session:
            full = await self._local.take(hold, hold.of_session)
        if not full and (hold.of_key or hold.is_request):
            full = await self._redis.take(hold)
        if full:
            self._local.add(hold, hold.of_session, NOTHING)
        return full

    async def _wait_for_room(self, hold: Hold, full: Budget, deadline: float) -> None:
        """Most calls cost much less than is held for them. Waiters queue, so that only the first asks the store."""
        seconds = min(deadline - time.monotonic(), _ROOM_WAIT_SECONDS)
        if seconds <= 0:
            raise full.taken()
        queue = self._queues.setdefault(full.counter.name, asyncio.Lock())
        try:
            async with asyncio.timeout(seconds), queue:
                while still_full := await self._take(hold):
                    full = still_full
                    await asyncio.sleep(_ROOM_POLL_SECONDS)
        except TimeoutError:
            raise full.taken() from None

    async def _write(self, hold: Hold, cost: Cost, urgent: list[Budget]) -> None:
        if self._redis and hold.of_key:
            try:
                await self._redis.add(hold, cost)
            except UnavailableError as error:
                _warn(hold.of_key[0], error)
        for budget in urgent:
            try:
                await self._local.store(budget)
            except UnavailableError as error:
                _warn(budget, error)


def _warn(budget: Budget, error: UnavailableError) -> None:
    log.warning("%s: spend against %s could not be stored: %s", budget.owner, budget.setting, error.message)
