"""A key is metered only while it has a budget. What it spent before it was given one is in the ledger."""

import asyncio
from collections import defaultdict
from collections.abc import Awaitable, Callable, Iterable, Mapping
from contextlib import suppress
from datetime import datetime

from gateway.config import KeySettings
from gateway.errors import UnavailableError
from gateway.identity.budgets import Budget, Cost, budgets_of_key
from gateway.identity.keys import Keyring
from gateway.identity.meter import Meter

SpendSince = Callable[[datetime], Awaitable[Mapping[str, tuple[int, float | None]]]]
"""Tokens and dollars, by the key's name."""


async def count_earlier_spend(keys: Iterable[KeySettings], meter: Meter, spend_since: SpendSince) -> None:
    """Bring the keys' budgets up to what is on record. Doing so twice, or on every replica at once, is harmless."""
    periods: defaultdict[datetime, list[tuple[str, Budget]]] = defaultdict(list)
    for key in keys:
        for budget in budgets_of_key(key):
            assert budget.began
            periods[budget.began].append((key.name, budget))
    for began, budgets in periods.items():
        spend = await spend_since(began)
        for name, budget in budgets:
            if name in spend:
                tokens, usd = spend[name]
                await meter.raise_to(budget, budget.amount_of(Cost(tokens, usd or 0)))


class ConfiguredBudgets:
    """Counts the earlier spend of the file's keys, once after each reading of the file."""

    def __init__(self, keyring: Keyring, meter: Meter, spend_since: SpendSince) -> None:
        self._keyring = keyring
        self._meter = meter
        self._spend_since = spend_since
        self._counting = asyncio.Lock()
        self._tried: Mapping[str, KeySettings] | None = None
        self._counted: Mapping[str, KeySettings] | None = None

    async def wait(self) -> None:
        """Before a budget is checked. It waits for one try only, so a ledger that is down stops no request."""
        if self._tried is not self._keyring.configured:
            async with self._counting:
                if self._tried is not self._keyring.configured:
                    await self._count()

    async def poll(self) -> None:
        async with self._counting:
            if self._counted is not self._keyring.configured:
                await self._count()

    async def _count(self) -> None:
        keys = self._keyring.configured
        with suppress(UnavailableError):
            await count_earlier_spend(keys.values(), self._meter, self._spend_since)
            self._counted = keys
        self._tried = keys
