"""What a key or a session may spend, and what a call holds of that."""

import math
import time
from collections.abc import Sequence
from datetime import UTC, datetime, timedelta
from functools import lru_cache
from typing import NamedTuple

from msgspec import Struct

from gateway.config import KeySettings
from gateway.errors import ForbiddenError, RateLimitError
from gateway.session import Session
from gateway.session.records import PER_DOLLAR

SPEND_OF_KEYS = "spend"
"""The owner of the counters of keys, where there is no Redis to count them."""
SESSION_TOKENS = "max_tokens"
IN_FLIGHT = "budget_in_flight"
MOST_COUNTED = 2**53
"""At a time. Lua's numbers are exact up to here."""

_DAY = 86400


class Cost(Struct, frozen=True):
    tokens: int
    usd: float


NOTHING = Cost(0, 0)


class Counter(NamedTuple):
    """Where a budget's spend is kept: under a key for a while, or with a session for as long as that lasts."""

    name: str
    key: str = ""
    ttl: int = 0
    session: Session | None = None


class Budget(NamedTuple):
    counter: Counter
    limit: int
    """In tokens, or in billionths of a dollar."""
    is_money: bool
    setting: str
    owner: str
    began: datetime | None = None
    renews: datetime | None = None

    def amount_of(self, cost: Cost) -> int:
        if self.is_money:
            return min(round(cost.usd * PER_DOLLAR), MOST_COUNTED)
        return min(cost.tokens, MOST_COUNTED)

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

    def needs_price(self, model: str) -> ForbiddenError:
        return ForbiddenError(
            f"{self.owner} has a budget in dollars ({self.setting}), and the model {model[:200]!r} has "
            "no known price. An admin can give it one under its upstream's `prices`.",
            param="model",
            code="model_not_priced",
        )

    def taken(self) -> RateLimitError:
        problem = f"{self.owner} has calls in flight that may use the rest of its {self.setting}. Try again after them."
        return RateLimitError(problem, code=IN_FLIGHT, headers={"retry-after": "5"})


class Hold(Struct, eq=False):
    """What a request, or one try of a model call, asks of the meter."""

    key: KeySettings
    is_request: bool = False
    """It counts against the key's rate."""
    of_key: Sequence[Budget] = ()
    of_session: Sequence[Budget] = ()
    most: Cost | None = None
    """What is to be set aside. With None, it is enough that no budget is spent, whatever others hold of it."""
    unstored: int = 0
    """Tokens that the session has spent, and that its run has yet to store."""

    def in_dollars(self) -> Budget | None:
        """The first of its budgets that is."""
        for budget in (*self.of_key, *self.of_session):
            if budget.is_money:
                return budget
        return None


def too_many_requests(key: KeySettings, seconds_left: float) -> RateLimitError:
    return RateLimitError(
        f"{key.label} has made its {key.requests_per_minute} requests for this minute (requests_per_minute).",
        headers={"retry-after": str(math.ceil(seconds_left))},
    )


def budgets_of_key(key: KeySettings) -> Sequence[Budget]:
    """Days and months are those of UTC."""
    if not (key.tokens_per_day or key.usd_per_day or key.usd_per_month):
        return ()
    number = int(time.time() // _DAY)
    return _budgets_on(number, key.account, key.label, key.tokens_per_day, key.usd_per_day, key.usd_per_month)


@lru_cache(4096)
def _budgets_on(
    number: int,
    name: str,
    owner: str,
    tokens_per_day: int | None,
    usd_per_day: float | None,
    usd_per_month: float | None,
) -> Sequence[Budget]:
    """`number` is that of the day, since 1970."""
    today = datetime.fromtimestamp(number * _DAY, UTC)
    day = today, today + timedelta(days=1)
    budgets = []
    if tokens_per_day:
        counter = Counter(f"tokens:{number}:{name}", name, _DAY)
        budgets.append(Budget(counter, tokens_per_day, False, "tokens_per_day", owner, *day))
    if usd_per_day:
        counter = Counter(f"usd:1:{number}:{name}", name, _DAY)
        budgets.append(Budget(counter, _billionths(usd_per_day), True, "usd_per_day", owner, *day))
    if usd_per_month:
        first = today.replace(day=1)
        month = first, (first + timedelta(days=31)).replace(day=1)
        counter = Counter(f"usd:1:{first:%Y-%m}:{name}", name, 31 * _DAY)
        budgets.append(Budget(counter, _billionths(usd_per_month), True, "usd_per_month", owner, *month))
    return budgets


def dollars_of_session(session: Session) -> list[Budget]:
    """One budget, or none."""
    record = session.record
    if record.max_usd is None:
        return []
    counter = Counter(record.uid, session=session)
    return [Budget(counter, _billionths(record.max_usd), True, "max_usd", f"The session {record.session_id!r}")]


def tokens_of_session(session: Session) -> Budget:
    """They are counted in the session's own record, even where it has no limit. No call holds any of them."""
    record = session.record
    counter = Counter(f"{record.uid}:tokens", session=session)
    return Budget(counter, record.max_tokens or 0, False, SESSION_TOKENS, f"The session {record.session_id!r}")


def _billionths(usd: float) -> int:
    return max(round(usd * PER_DOLLAR), 1) if usd else 0
