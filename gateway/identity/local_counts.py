"""Counting with no Redis. Requests and holds are in memory. Spend is in the store, which other processes may share."""

import time
from collections import defaultdict, deque
from collections.abc import Sequence
from contextlib import suppress

from msgspec import Struct

from gateway.common.tasks import uninterrupted
from gateway.config import KeySettings
from gateway.errors import GoneError, UnavailableError
from gateway.identity.budgets import NOTHING, SESSION_TOKENS, SPEND_OF_KEYS, Budget, Cost, Hold, too_many_requests
from gateway.session import layout
from gateway.store import Change, Store

_LEASE_WAIT_SECONDS = 1.5
_UNSTORED_SHARE = 0.01
"""Of what is left of a budget: the most that a server may have spent without the others knowing."""


class _Tally(Struct):
    """What this process knows of one counter, while it is in use."""

    budget: Budget
    stored: int = 0
    """The highest total that has been read, or is on its way to the store."""
    is_fresh: bool = False
    """It is far from its limit, and so need not be read again before the next `flush`."""
    unstored: int = 0
    """Spend that has yet to go to the store, or that a store which was down could not take. It counts already."""
    writers: int = 0
    holds: dict[Hold, int] = {}


class LocalCounts:
    def __init__(self, store: Store) -> None:
        self._store = store
        self._requests: defaultdict[str, deque[float]] = defaultdict(deque)
        self._forgets_at = 0.0
        self._tallies: dict[str, _Tally] = {}
        self._held: dict[Hold, list[_Tally]] = {}

    def count_request(self, key: KeySettings) -> None:
        limit = key.requests_per_minute
        assert limit
        times = self._requests[key.account]
        now = time.monotonic()
        while times and times[0] <= now - 60:
            times.popleft()
        if len(times) >= limit:
            raise too_many_requests(key, times[-limit] + 60 - now)
        times.append(now)

    async def take(self, hold: Hold, budgets: Sequence[Budget]) -> Budget | None:
        """Returns a budget whose rest others hold, if there is one. Then nothing is held."""
        if not budgets:
            return None
        tallies = self._held[hold] = []
        for budget in budgets:
            tally = self._tallies.setdefault(budget.counter.name, _Tally(budget))
            tally.holds[hold] = 0  # so that `flush` keeps the tally meanwhile
            tallies.append(tally)
            if not tally.is_fresh:
                stored = await self._read(budget)
                tally.stored = max(tally.stored, stored)

        # Nothing is awaited from here on, so no other call can take the same room.
        full = None
        for budget, tally in zip(budgets, tallies, strict=True):
            left = budget.limit - tally.stored - tally.unstored
            held = sum(tally.holds.values())
            amount = 0
            if budget.setting == SESSION_TOKENS:
                left -= hold.unstored
            elif hold.most:
                amount = tally.holds[hold] = budget.amount_of(hold.most)
            tally.is_fresh = held + amount < left * _UNSTORED_SHARE and not budget.counter.session
            if left <= 0:
                raise budget.used_up()
            if hold.most and held >= left:
                full = budget
        if full or hold.most is None or hold.most is NOTHING:
            self.add(hold, (), NOTHING)
        return full

    def add(self, hold: Hold, budgets: Sequence[Budget], cost: Cost) -> list[Budget]:
        """Free the hold, and count the cost. Returns the budgets whose spend must be stored now."""
        for tally in self._held.pop(hold, ()):
            tally.holds.pop(hold, None)
        urgent = []
        for budget in budgets:
            amount = budget.amount_of(cost)
            if not amount:
                continue
            tally = self._tallies.setdefault(budget.counter.name, _Tally(budget))
            tally.budget = budget
            left = budget.limit - tally.stored - tally.unstored
            tally.unstored += amount
            # A write to disk for every request would double its cost. Far from the limit, `flush` is soon enough.
            # A session's spend cannot wait, since its next turn may be on another replica.
            if budget.counter.session or tally.unstored >= left * _UNSTORED_SHARE:
                urgent.append(budget)
        return urgent

    async def store(self, budget: Budget) -> None:
        """Whoever gets the lease stores the spend of all who wait for it. After a timeout, `flush` does."""
        tally = self._tallies.get(budget.counter.name)
        if tally is None:
            return
        if budget.setting == SESSION_TOKENS:  # the session adds them in one step
            await self._store_tally(tally)
            return
        with suppress(TimeoutError):
            async with self._store.lease(budget.counter.name, _LEASE_WAIT_SECONDS):
                await self._store_tally(tally)

    async def spent(self, budget: Budget) -> int:
        stored = await self._read(budget)
        tally = self._tallies.get(budget.counter.name, _Tally(budget))
        return max(stored, tally.stored) + tally.unstored

    async def raise_to(self, budget: Budget, total: int) -> None:
        if total <= await self.spent(budget):
            return
        try:
            async with self._store.lease(budget.counter.name, _LEASE_WAIT_SECONDS):
                stored = await self._read(budget)
                tally = self._tallies.get(budget.counter.name, _Tally(budget))
                missing = total - stored - tally.unstored
                if missing > 0:
                    await self._write(budget, stored, missing)
                    tally.stored = stored + missing
        except TimeoutError:
            raise UnavailableError("Another process is storing a budget's spend. Try again.") from None

    async def flush(self) -> None:
        self._forget_idle_accounts()
        for name, tally in list(self._tallies.items()):
            tally.is_fresh = False
            if not (tally.unstored or tally.holds or tally.writers):
                del self._tallies[name]
        for tally in list(self._tallies.values()):
            if tally.unstored:
                await uninterrupted(self.store(tally.budget))

    def _forget_idle_accounts(self) -> None:
        """Each person has an account, so there is no end to them."""
        now = time.monotonic()
        if now >= self._forgets_at:
            self._forgets_at = now + 60
            for account in [account for account, times in self._requests.items() if times[-1] <= now - 60]:
                del self._requests[account]

    async def _store_tally(self, tally: _Tally) -> None:
        if not tally.unstored:
            return
        stored = await self._read(tally.budget)
        amount = tally.unstored
        tally.unstored = 0
        tally.stored = stored + amount
        tally.writers += 1
        try:
            await self._write(tally.budget, stored, amount)
        except Exception:
            tally.stored = stored
            tally.unstored += amount
            raise
        finally:
            tally.writers -= 1
            tally.is_fresh = False

    async def _read(self, budget: Budget) -> int:
        session = budget.counter.session
        if session is None:
            return int(await self._store.value(SPEND_OF_KEYS, budget.counter.name) or 0)
        if budget.setting == SESSION_TOKENS:
            return session.record.tokens_spent
        return int(await self._store.value(session.home, layout.SPEND) or 0)

    async def _write(self, budget: Budget, stored: int, more: int) -> None:
        """The spend of a session that has been deleted is dropped."""
        counter = budget.counter
        total = b"%d" % (stored + more)
        if counter.session is None:
            await self._store.commit(Change(SPEND_OF_KEYS).put(counter.name, total, expires=time.time() + counter.ttl))
        elif budget.setting == SESSION_TOKENS:
            with suppress(GoneError):
                await counter.session.touch(more)
        else:
            await self._store.commit(counter.session.change().put(layout.SPEND, total))
