"""What a key or a session may spend."""

import math
import time
from collections.abc import Sequence
from datetime import UTC, datetime, timedelta
from functools import lru_cache
from typing import NamedTuple

from gateway.config import KeySettings
from gateway.errors import RateLimitError
from gateway.session import layout
from gateway.session.records import PER_DOLLAR, SessionRecord

_DAY = 86400
SPEND_OF_KEYS = "spend"
"""The owner of the counters of keys, where there is no Redis to count them."""


class Counter(NamedTuple):
    """Where a budget's spend is kept."""

    name: str
    ttl: int = 0
    home: str | None = None
    """Set for a session's, which lasts as long as the session does. Its name is the session's uid."""


class Cost(NamedTuple):
    tokens: int
    usd: float | None
    """None where the model has no known price."""


class Budget(NamedTuple):
    counter: Counter
    limit: int
    """In tokens, or in billionths of a dollar."""
    setting: str
    owner: str
    began: datetime | None = None
    renews: datetime | None = None

    @property
    def is_money(self) -> bool:
        return self.setting != "tokens_per_day"

    def amount_of(self, cost: Cost) -> int:
        return round((cost.usd or 0) * PER_DOLLAR) if self.is_money else cost.tokens

    def in_dollars(self, amount: int) -> float:
        return amount / PER_DOLLAR

    def used_up(self) -> RateLimitError:
        limit = f"${self.in_dollars(self.limit):g}" if self.is_money else f"{self.limit} tokens"
        period = {"day": " for today", "month": " for this month"}.get(self.setting.rpartition("_")[2], "")
        headers = {"x-should-retry": "false"}
        if self.renews:
            headers["retry-after"] = str(math.ceil(self.renews.timestamp() - time.time()))
        problem = f"{self.owner} has spent its {limit}{period} ({self.setting})."
        return RateLimitError(problem, code="insufficient_quota", headers=headers)

    def taken(self) -> RateLimitError:
        problem = f"{self.owner} has calls in flight that may use the rest of its {self.setting}. Try again after them."
        return RateLimitError(problem, code="budget_in_flight", headers={"retry-after": "5"})


def budgets_of_key(key: KeySettings) -> Sequence[Budget]:
    """Days and months are those of UTC."""
    return _budgets_on(int(time.time() // _DAY), key.name, key.tokens_per_day, key.usd_per_day, key.usd_per_month)


@lru_cache(4096)  # each model call asks several times
def _budgets_on(
    number: int, name: str, tokens_per_day: int | None, usd_per_day: float | None, usd_per_month: float | None
) -> Sequence[Budget]:
    """`number` is that of the day, since 1970."""
    owner, budgets = f"The key {name!r}", []
    today = datetime.fromtimestamp(number * _DAY, UTC)
    day = today, today + timedelta(days=1)
    if tokens_per_day:
        counter = Counter(f"tokens:{number}:{name}", _DAY)
        budgets.append(Budget(counter, tokens_per_day, "tokens_per_day", owner, *day))
    if usd_per_day:
        counter = Counter(f"usd:1:{number}:{name}", _DAY)
        budgets.append(Budget(counter, _billionths(usd_per_day), "usd_per_day", owner, *day))
    if usd_per_month:
        first = today.replace(day=1)
        month = first, (first + timedelta(days=31)).replace(day=1)
        counter = Counter(f"usd:1:{first:%Y-%m}:{name}", 31 * _DAY)
        budgets.append(Budget(counter, _billionths(usd_per_month), "usd_per_month", owner, *month))
    return budgets


def budget_of_session(record: SessionRecord) -> Budget | None:
    if record.max_usd is None:
        return None
    counter = Counter(record.uid, home=layout.home_of(record.key, record.session_id))
    return Budget(counter, _billionths(record.max_usd), "max_usd", f"The session {record.session_id!r}")


def _billionths(usd: float) -> int:
    return max(round(usd * PER_DOLLAR), 1) if usd else 0
