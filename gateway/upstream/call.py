"""The only way to a model: routing, retries, fallback, adapting to refusals, and counting the cost."""

from collections.abc import Awaitable, Callable
from typing import TypeVar

import msgspec

from gateway.common.tasks import uninterrupted
from gateway.core.prompt import Prompt, with_defaults
from gateway.core.tokens import Usage, add_usage, usage_of
from gateway.dialects import tuning
from gateway.dialects.costs import Receipt, allowance
from gateway.dialects.faults import is_safety_stop, is_transient
from gateway.dialects.fields import stops_of, tools_of
from gateway.dialects.stops import StopCutter
from gateway.dialects.tagged import TaggedCalls
from gateway.errors import UpstreamError
from gateway.executor.plugins import Plugins
from gateway.identity import Bill
from gateway.identity.budgets import Cost, Hold
from gateway.records import ModelActivity, Recorder
from gateway.records.activities import current_request
from gateway.upstream.adapting import Adapter
from gateway.upstream.attempt import Attempt, Outcome
from gateway.upstream.client import Upstream
from gateway.upstream.content import content_of
from gateway.upstream.hooks import through_hooks
from gateway.upstream.question import ModelQuestion, Show
from gateway.upstream.rates import Tokens
from gateway.upstream.response import UpstreamResponse
from gateway.upstream.route import Route

A = TypeVar("A", bound=Attempt)

_SET_BY_THE_PROMPT = {"model", "messages", "stream", "stream_options", "tools", "tool_choice"}


class ModelCall:
    def __init__(
        self, route: Route, bill: Bill | None, recorder: Recorder, plugins: Plugins | None, operation: str = "chat"
    ) -> None:
        """`plugins` are given only where one has `before_model`."""
        self.route = route
        self.upstream: Upstream = route.upstream
        """Where the next try goes. After `run`, the one that answered."""
        self.model = route.model
        self.usage: Usage | None = None
        """Of the latest try that cost anything."""
        self._bill = bill
        self._recorder = recorder
        self._plugins = plugins
        self._operation = operation
        self._adapter: Adapter | None = None

    @property
    def adapter(self) -> Adapter:
        if self._adapter is None:
            self._adapter = Adapter(self.upstream, self.model)
        return self._adapter

    def alongside(self) -> "ModelCall":
        """Another call, such as a summary's, that begins at the upstream which this one has got to."""
        return ModelCall(self.route.copy(), self._bill, self._recorder, self._plugins)

    def follow(self, other: "ModelCall") -> None:
        """Go on from where that call has got to, so that an upstream which failed it is not tried again."""
        if other.upstream is not self.upstream:
            self.route = other.route.copy()
            self._move()

    def _move(self) -> None:
        """To where the route has got to."""
        self.upstream = self.route.upstream
        self.model = self.route.model
        self._adapter = None

    def question(self, prompt: Prompt, show: Show | None = None) -> ModelQuestion:
        """Put a prompt to the present upstream, in the first of its APIs that can carry it."""
        settings = self.upstream.settings
        fields = with_defaults(settings.params, prompt.fields)
        for name in _SET_BY_THE_PROMPT & fields.keys():
            del fields[name]
        if not prompt.tools:
            fields.pop("parallel_tool_calls", None)
        prompt = msgspec.structs.replace(prompt, fields=fields)
        adapter = self.adapter
        dialect, body = adapter.write(prompt)
        reply = dialect.new_reply()
        reply.follows_dropped_reasoning = adapter.drops_reasoning
        tagged = TaggedCalls(tools_of(prompt)) if settings.text_tool_calls and prompt.concerns_tools else None
        reply.ignored = adapter.changed
        stops = None
        if adapter.changed and any(name in tuning.STOPS for name in adapter.changed):
            stops = stops_of(prompt)
        request = self.upstream.request(dialect, msgspec.json.encode(body))
        return ModelQuestion(prompt, request, reply, show, tagged, StopCutter(stops) if stops else None)

    async def ask(self, prompt: Prompt) -> ModelQuestion:
        """For a prompt that is the same whichever upstream answers."""

        async def prepare() -> ModelQuestion:
            return self.question(prompt)

        return await self.run(prepare)

    async def run(
        self, prepare: Callable[[], Awaitable[A]], shrink: Callable[[UpstreamError], bool] | None = None
    ) -> A:
        """Try until an upstream answers, and return that try.

        `prepare` makes each try, for the upstream that is next. `shrink` is told of each failure, and says whether the
        next prompt will be short enough to mend it.
        """
        while True:
            attempt = await prepare()
            if self._plugins:
                policy = self._bill.policy if self._bill else None
                attempt.request = await through_hooks(
                    self._plugins, attempt.request, self.model, self.upstream.name, policy
                )
            try:
                await self._make(attempt)
            except UpstreamError as error:
                await self._recover(error, attempt, shrink)
                continue
            self.route.succeeded()
            if self._adapter:
                self._adapter.remember()
            return attempt

    async def _recover(
        self, error: UpstreamError, attempt: Attempt, shrink: Callable[[UpstreamError], bool] | None
    ) -> None:
        """Get ready for another try, or raise the error."""
        upstream = self.upstream
        upstream.complete_error(error)
        if is_safety_stop(error):
            raise error
        if attempt.reached_client:
            if is_transient(error):
                self.route.rest(error)
            raise error
        if (shrink and shrink(error)) or (self._adapter and self._adapter.adapt(error)):
            return
        await self.route.retry(error)
        if self.route.upstream is not upstream:
            self._move()

    async def _most(self, attempt: Attempt, hold: Hold) -> Cost:
        """What a try may cost. Its price matters only to a budget in dollars."""
        prompt, _ = attempt.estimate() or (0, 0)
        allowed = allowance(attempt.request.body)
        tokens = Tokens.capped(int(prompt * self.upstream.token_scale(self.model)), allowed.output_tokens)
        in_dollars = hold.in_dollars()
        if in_dollars is None:
            return Cost(tokens.prompt + tokens.output, 0)
        price = await self.upstream.prices.of(self.model, allowed.terms)
        if price is None:
            raise in_dollars.needs_price(self.model)
        return Cost(tokens.prompt + tokens.output, price.of(tokens, Receipt()))

    async def _make(self, attempt: Attempt) -> None:
        """One try, within the budgets."""
        upstream = self.upstream
        bill = self._bill
        deadline = self.route.deadline
        if bill:
            hold = bill.new_hold(is_free=attempt.is_free)
            if hold.of_key or hold.of_session:
                hold.most = await self._most(attempt, hold)
            await bill.reserve(hold, deadline)
        activity = ModelActivity(
            self._recorder,
            key=bill.key_name if bill else "",
            operation=self._operation,
            upstream=upstream.name,
            provider=upstream.provider,
            model=self.model,
            is_fallback=self.route.fell_back,
        )
        try:
            with activity, await upstream.send(attempt.request, deadline, activity) as response:
                if self._recorder.keeps_content:
                    response.copy = bytearray()
                try:
                    await attempt.read(response, activity)
                except BaseException as error:
                    # The provider bills a reply that we hang up on, and one that breaks off, like any other.
                    if attempt.has_output() or not isinstance(error, UpstreamError):
                        await uninterrupted(self._account(attempt, response, activity))
                    raise
                await self._account(attempt, response, activity)
        finally:
            if bill:
                await bill.release(hold)

    async def _account(self, attempt: Attempt, response: UpstreamResponse, activity: ModelActivity) -> None:
        outcome = attempt.outcome()
        activity.response_id = outcome.id
        activity.response_model = outcome.model
        activity.finish_reason = outcome.finish_reason
        self.usage = usage = self._usage_of(attempt, outcome)
        if usage:
            receipt = outcome.receipt
            activity.usage = _with_side_calls(usage, receipt)
            activity.is_estimate = outcome.usage != usage and usage["total_tokens"] > 0
            if activity.is_estimate:  # a client that hangs up must not escape the price of the tier that it chose
                receipt = receipt.or_else(allowance(attempt.request.body).terms)
            charge = await self.upstream.prices.charge(usage, receipt, self.model, outcome.model)
            activity.usd = charge.usd
            activity.saved_usd = charge.saved_usd
        if response.copy is not None:
            activity.prompt, activity.answer = content_of(attempt.request, bytes(response.copy))
        if outcome.failure:
            activity.fail(outcome.failure)
            if request := current_request.get():
                request.fail(outcome.failure)
        if self._bill:
            self._bill.add(activity)

    def _usage_of(self, attempt: Attempt, outcome: Outcome) -> Usage | None:
        """What the provider reported, with an estimate for what it did not."""
        upstream = self.upstream
        reported = outcome.usage
        if not reported and outcome.receipt.side_calls():  # the provider has compacted, and done nothing else
            return usage_of(0, 0)
        if reported and reported["prompt_tokens"] and attempt.prompt_tokens:
            upstream.learn_token_scale(self.model, attempt.prompt_tokens, reported["prompt_tokens"])
        estimated = None if reported and outcome.finished else attempt.estimate()
        if estimated is None:
            return reported
        reported = reported or usage_of(0, 0)
        prompt = reported["prompt_tokens"] or int(estimated[0] * upstream.token_scale(self.model))
        return reported | usage_of(prompt, max(reported["completion_tokens"], estimated[1]))


def _with_side_calls(usage: Usage, receipt: Receipt) -> Usage:
    calls = receipt.side_calls()
    if not calls:
        return usage
    total: Usage = {}
    for each in (usage, *(call.usage for call in calls)):
        add_usage(total, each)
    return total
