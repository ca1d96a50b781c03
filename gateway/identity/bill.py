"""What one request spends: held against its key's and its session's budgets, and charged to both."""

from collections.abc import Awaitable, Callable
from contextlib import suppress
from contextvars import ContextVar

from gateway.common.tasks import uninterrupted
from gateway.core.tokens import Usage, add_usage
from gateway.errors import ForbiddenError, GoneError, RateLimitError, UnavailableError
from gateway.identity.budgets import Budget, Cost, budget_of_session, budgets_of_key
from gateway.identity.meters import Hold, Meter
from gateway.identity.policy import Policy
from gateway.records import ModelActivity
from gateway.session import Session

Holds = list[tuple[Meter, Hold]]

payer: ContextVar["Callable[[], Bill] | None"] = ContextVar("payer", default=None)
"""Makes a bill for the caller that this task works for, so that a model call inside a tool is charged to it too."""


class Arrears:
    """Sessions' spend that a store which was down could not take. It still counts, and is stored later."""

    def __init__(self) -> None:
        self._owed: dict[str, tuple[Session, int]] = {}

    def of(self, session: Session) -> int:
        return self._owed.get(session.record.uid, (session, 0))[1]

    async def pay(self, session: Session, tokens: int) -> None:
        try:
            await session.touch(tokens)
        except GoneError:
            pass
        except UnavailableError:
            self._owed[session.record.uid] = session, self.of(session) + tokens

    async def flush(self) -> None:
        with suppress(UnavailableError):
            for uid, (session, tokens) in list(self._owed.items()):
                with suppress(GoneError):
                    await session.touch(tokens)
                if left := self._owed.pop(uid)[1] - tokens:
                    self._owed[uid] = session, left


class Bill:
    def __init__(self, policy: Policy, meter: Meter, session_meter: Meter, arrears: Arrears) -> None:
        self.key_name = policy.principal.key.name
        self.usage: Usage = {}
        self.last_call: ModelActivity | None = None
        self.unstored = 0
        """Tokens that are yet to be added to the session's spend."""
        self._policy = policy
        self._meter = meter
        self._session_meter = session_meter
        self._arrears = arrears
        self._checked: list[tuple[Meter, Budget]] = []
        """The budgets as they were at the latest `check`."""

    @property
    def has_budget(self) -> bool:
        """As of the latest `check`."""
        session = self._policy.session
        return bool(self._checked or (session and session.record.max_tokens is not None))

    async def check(self) -> None:
        """Before each model call. A turn may have waited long, or run long, since its credentials were read."""
        self._policy.check_credentials()
        self._checked = self._budgets()
        for meter, budget in self._checked:
            await meter.check(budget)
        session = self._policy.session
        if session is None or (limit := session.record.max_tokens) is None:
            return
        if session.record.tokens_spent + self._arrears.of(session) + self.unstored >= limit:
            raise RateLimitError(
                f"The session {session.session_id!r} has spent its {limit} tokens (max_tokens).",
                code="insufficient_quota",
                headers={"x-should-retry": "false"},
            )

    async def hold(self, holds: Holds, model: str, most: Cost, deadline: float) -> None:
        """Count a try against the budgets as the `most` that it may cost. `release` the holds, however this ends."""
        for meter, budget in self._checked:
            if budget.is_money and most.usd is None:
                raise ForbiddenError(
                    f"{budget.owner} has a budget in dollars ({budget.setting}), and the model {model[:200]!r} has "
                    "no known price. An admin can give it one under its upstream's `prices`.",
                    param="model",
                    code="model_not_priced",
                )
            hold = Hold.on(budget, budget.amount_of(most))
            holds.append((meter, hold))
            await meter.take(hold, budget, deadline)
        self._policy.check_credentials()  # it may have waited

    async def release(self, holds: Holds) -> None:
        await _every_one([meter.release(hold) for meter, hold in holds])

    async def add(self, call: ModelActivity) -> None:
        self.last_call = call
        if call.usage:
            add_usage(self.usage, call.usage)
            self.unstored += call.usage["total_tokens"]
            cost = Cost(call.usage["total_tokens"], call.usd)
            await _every_one([meter.charge(budget, budget.amount_of(cost)) for meter, budget in self._budgets()])

    async def settle(self) -> None:
        """Add to the session's spend what no stored step has, such as the tokens of a turn that failed."""
        if self.unstored and self._policy.session:
            tokens, self.unstored = self.unstored, 0
            await uninterrupted(self._arrears.pay(self._policy.session, tokens))

    def _budgets(self) -> list[tuple[Meter, Budget]]:
        budgets = [(self._meter, budget) for budget in budgets_of_key(self._policy.key)]
        if self._policy.session and (budget := budget_of_session(self._policy.session.record)):
            budgets.append((self._session_meter, budget))
        return budgets


async def _every_one(steps: list[Awaitable[None]]) -> None:
    """In order, and even if the task is cancelled during an earlier one."""
    if steps:
        try:
            await steps[0]
        finally:
            await _every_one(steps[1:])
