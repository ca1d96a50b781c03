"""What one request spends: held against its key's and its session's budgets, and charged to both."""

from gateway.core.tokens import Usage, add_usage
from gateway.errors import AuthenticationError
from gateway.identity.budgets import NOTHING, Cost, Hold, budgets_of_key, dollars_of_session, tokens_of_session
from gateway.identity.meter import Meter
from gateway.identity.policy import Policy, current_policy
from gateway.records import ModelActivity


class Bill:
    """For each try of a model call: `reserve` a `new_hold`, `add` its cost, and `release`. Then `settle`, once."""

    def __init__(self, policy: Policy, meter: Meter) -> None:
        self.key_name = policy.principal.key.name
        self.usage: Usage = {}
        self.last_call: ModelActivity | None = None
        self.unstored = 0
        """Tokens that are yet to be added to the session's spend."""
        self.waits_for_room = True
        """While other calls hold the rest of a budget. A background run goes back to its queue instead."""
        self.policy = policy
        self._meter = meter
        self._uncharged = NOTHING

    @classmethod
    def of_this_task(cls) -> "Bill | None":
        """A new one, for the request that the task works for, if there is one."""
        policy = current_policy.get()
        return cls(policy, policy.meter) if policy and policy.meter else None

    @property
    def has_budget(self) -> bool:
        key = self.policy.current_key() or self.policy.principal.key
        if key.tokens_per_day or key.usd_per_day or key.usd_per_month:
            return True
        session = self.policy.session
        return bool(session and (session.record.max_usd is not None or session.record.max_tokens is not None))

    async def check(self, *, needs_room: bool = False) -> None:
        """Raise if a budget is spent. With `needs_room`, also if the calls in flight hold the rest of one."""
        hold = self.new_hold()
        hold.most = NOTHING if needs_room else None
        await self._meter.reserve(hold)

    def new_hold(self, *, is_free: bool = False) -> Hold:
        """On the budgets that there are now.

        A turn may have waited long, or run long, since its credentials were read, so they are checked too.
        """
        key = self.policy.check_credentials()
        if is_free:
            return Hold(key)
        hold = Hold(key, of_key=budgets_of_key(key), unstored=self.unstored)
        if session := self.policy.session:
            budgets = dollars_of_session(session)
            if session.record.max_tokens is not None:
                budgets.append(tokens_of_session(session))
            hold.of_session = budgets
        return hold

    async def reserve(self, hold: Hold, deadline: float) -> None:
        """Count a try against the hold's budgets, as the most that it may cost."""
        principal = self.policy.principal
        if not principal.is_counted:
            principal.is_counted = True
            hold.is_request = bool(hold.key.requests_per_minute)
        if not (hold.most or hold.is_request):
            return
        await self._meter.reserve(hold, deadline if self.waits_for_room else 0)
        try:
            self.policy.check_credentials()  # it may have waited
        except AuthenticationError:
            await self.release(hold)
            raise

    def add(self, call: ModelActivity) -> None:
        self.last_call = call
        if call.usage:
            tokens = call.usage["total_tokens"]
            add_usage(self.usage, call.usage)
            self.unstored += tokens
            self._uncharged = Cost(self._uncharged.tokens + tokens, self._uncharged.usd + (call.usd or 0))

    async def release(self, hold: Hold) -> None:
        """However the try has ended. It is charged to the budgets that there are now: it may be another day."""
        cost = self._uncharged
        self._uncharged = NOTHING
        session = self.policy.session
        hold.of_key = budgets_of_key(self.policy.current_key() or hold.key) or hold.of_key
        hold.of_session = dollars_of_session(session) if session else ()
        await self._meter.settle(hold, cost)

    async def settle(self) -> None:
        """Add to the session's spend what no stored step has, such as the tokens of a turn that failed."""
        session = self.policy.session
        if self.unstored and session:
            cost = Cost(self.unstored, 0)
            self.unstored = 0
            await self._meter.settle(Hold(self.policy.principal.key, of_session=[tokens_of_session(session)]), cost)
