"""What one request spends: held against its key's and its session's budgets, and charged to both."""

from gateway.config import KeySettings
from gateway.core.tokens import Usage, add_usage
from gateway.errors import AuthenticationError, ForbiddenError
from gateway.identity.budgets import NOTHING, Cost, Hold, budgets_of_key, dollars_of_session, tokens_of_session
from gateway.identity.meter import Meter
from gateway.identity.policy import Policy, current_policy
from gateway.records import ModelActivity


class Bill:
    """For each try of a model call: `hold`, `add` what it cost, and `release`. Then `settle`, once."""

    def __init__(self, policy: Policy, meter: Meter) -> None:
        self.key_name = policy.principal.key.name
        self.usage: Usage = {}
        self.last_call: ModelActivity | None = None
        self.unstored = 0
        """Tokens that are yet to be added to the session's spend."""
        self.waits_for_room = True
        """While other calls hold the rest of a budget. A background run goes back to its queue instead."""
        self._policy = policy
        self._meter = meter
        self._uncharged = NOTHING

    @classmethod
    def of_this_task(cls) -> "Bill | None":
        """A new one, for the request that the task works for, if there is one."""
        policy = current_policy.get()
        return cls(policy, policy.meter) if policy and policy.meter else None

    @property
    def policy(self) -> Policy:
        return self._policy

    @property
    def has_budget(self) -> bool:
        key = self._policy.current_key() or self._policy.principal.key
        if key.tokens_per_day or key.usd_per_day or key.usd_per_month:
            return True
        session = self._policy.session
        return bool(session and (session.record.max_usd is not None or session.record.max_tokens is not None))

    async def check(self, *, needs_room: bool = False) -> None:
        """Raise if a budget is spent. With `needs_room`, also if the calls in flight hold the rest of one."""
        key = self._policy.check_credentials()
        await self._meter.reserve(self._new_hold(key, NOTHING if needs_room else None))

    async def hold(self, model: str, most: Cost | None, deadline: float) -> Hold:
        """Count a try against the budgets as the `most` that it may cost. None: it is free, or there is no budget.

        A turn may have waited long, or run long, since its credentials were read, so they are checked too.
        """
        key = self._policy.check_credentials()
        hold = Hold(key) if most is None else self._new_hold(key, most)
        if most and most.usd is None:
            _refuse_dollars(hold, model)
        principal = self._policy.principal
        hold.is_request = bool(key.requests_per_minute and not principal.is_counted)
        principal.is_counted = True
        if not (most or hold.is_request):
            return hold
        await self._meter.reserve(hold, deadline if self.waits_for_room else 0)
        try:
            self._policy.check_credentials()  # it may have waited
        except AuthenticationError:
            await self.release(hold)
            raise
        return hold

    def add(self, call: ModelActivity) -> None:
        self.last_call = call
        if call.usage:
            tokens = call.usage["total_tokens"]
            add_usage(self.usage, call.usage)
            self.unstored += tokens
            self._uncharged = Cost(self._uncharged.tokens + tokens, (self._uncharged.usd or 0) + (call.usd or 0))

    async def release(self, hold: Hold) -> None:
        """However the try has ended. It is charged to the budgets that there are now: it may be another day."""
        cost = self._uncharged
        self._uncharged = NOTHING
        session = self._policy.session
        hold.of_key = budgets_of_key(self._policy.current_key() or hold.key) or hold.of_key
        hold.of_session = dollars_of_session(session) if session else ()
        await self._meter.settle(hold, cost)

    async def settle(self) -> None:
        """Add to the session's spend what no stored step has, such as the tokens of a turn that failed."""
        session = self._policy.session
        if self.unstored and session:
            cost = Cost(self.unstored, 0)
            self.unstored = 0
            await self._meter.settle(Hold(self._policy.principal.key, of_session=[tokens_of_session(session)]), cost)

    def _new_hold(self, key: KeySettings, most: Cost | None) -> Hold:
        hold = Hold(key, of_key=budgets_of_key(key), most=most, unstored=self.unstored)
        if session := self._policy.session:
            budgets = dollars_of_session(session)
            if session.record.max_tokens is not None:
                budgets.append(tokens_of_session(session))
            hold.of_session = budgets
        return hold


def _refuse_dollars(hold: Hold, model: str) -> None:
    for budget in (*hold.of_key, *hold.of_session):
        if budget.is_money:
            raise ForbiddenError(
                f"{budget.owner} has a budget in dollars ({budget.setting}), and the model {model[:200]!r} has "
                "no known price. An admin can give it one under its upstream's `prices`.",
                param="model",
                code="model_not_priced",
            )
