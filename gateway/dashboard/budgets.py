"""How much of each key's budgets is gone."""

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


class Use(NamedTuple):
    key: str
    budget: Budget
    spent: int

    @property
    def share(self) -> float:
        return self.spent / self.budget.limit


async def uses_of_budgets(access: Access, only: str = "") -> list[Use]:
    """The fullest first. There are none while the store is away."""
    keys = [key for key in access.keyring.all() if only in ("", key.name)]
    try:
        uses = [Use(key.name, each, await access.meter.spent(each)) for key in keys for each in budgets_of_key(key)]
    except UnavailableError:
        return []
    return sorted(uses, key=lambda use: -use.share)


def used_up(uses: list[Use]) -> dict[str, str]:
    """By a key's name, the limit that it has reached."""
    return {use.key: LIMIT_NAMES[use.budget.setting] for use in uses if use.spent >= use.budget.limit}
