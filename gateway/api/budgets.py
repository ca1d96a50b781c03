"""How much of each key's budgets is gone, for the metrics and the dashboard."""

from typing import NamedTuple

from gateway.errors import UnavailableError
from gateway.identity import Access
from gateway.identity.budgets import Budget, budgets_of_key

LIMIT_NAMES = {
    "usd_per_day": "Dollars a day",
    "usd_per_month": "Dollars a month",
    "tokens_per_day": "Tokens a day",
    "requests_per_minute": "Requests a minute",
}


class BudgetUse(NamedTuple):
    key: str
    budget: Budget
    spent: int

    @property
    def share(self) -> float:
        return self.spent / self.budget.limit

    @property
    def left(self) -> float:
        """In dollars or in tokens."""
        left = max(self.budget.limit - self.spent, 0)
        return self.budget.in_dollars(left) if self.budget.is_money else left


async def uses_of_budgets(access: Access, only: str = "") -> list[BudgetUse]:
    """The fullest first. There are none while the store is away."""
    keys = [key for key in access.keyring.all() if only in ("", key.name)]
    try:
        uses = [
            BudgetUse(key.name, each, await access.meter.spent(each)) for key in keys for each in budgets_of_key(key)
        ]
    except UnavailableError:
        return []
    return sorted(uses, key=lambda use: -use.share)


def used_up(uses: list[BudgetUse]) -> dict[str, str]:
    """By a key's name, the limit that it has reached."""
    return {use.key: LIMIT_NAMES[use.budget.setting] for use in uses if use.spent >= use.budget.limit}
