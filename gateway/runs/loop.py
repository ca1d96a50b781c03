"""The auto loop, with no I/O: a run's events fold into its `State`, and `next_action` says what follows from that.

So a run that is read back from its log, on any replica, goes on exactly as one that was never put down.
"""

from dataclasses import dataclass, field
from typing import Any, NamedTuple

from gateway.core.calls import Call
from gateway.core.reply import Delta
from gateway.core.tokens import Usage
from gateway.events import (
    Abandoned,
    ApprovalDecided,
    ApprovalRequired,
    Output,
    StopReason,
    ToolCalled,
    ToolReturned,
)
from gateway.executor import Approval, CallReport
from gateway.executor.calls import WaitKind
from gateway.runs.events import Attached, Began, Ended, LogEvent, Paused, Replied, Started, Stepped


@dataclass(slots=True)
class Step:
    """A reply of the model's, and what is known of its calls, by their ids."""

    reply: Replied
    announced: set[str] = field(default_factory=set)
    approvals: dict[str, Approval] = field(default_factory=dict)
    """The latest question about each."""
    questions: dict[tuple[str, WaitKind], Approval] = field(default_factory=dict)
    """Those that the run has been put down for, with their kinds."""
    decided: set[str] = field(default_factory=set)
    started: dict[str, Started] = field(default_factory=dict)
    reports: dict[str, CallReport] = field(default_factory=dict)
    contents: dict[str, Any] = field(default_factory=dict)

    @property
    def our_calls(self) -> list[Call]:
        return [call for call in self.reply.calls if call.id not in self.reply.clients_calls]

    @property
    def results(self) -> list[CallReport]:
        """In the order of the calls."""
        return [self.reports[call.id] for call in self.reply.calls if call.id in self.reports]

    @property
    def waiting(self) -> list[Approval]:
        """The approvals that the run has been put down for."""
        over = self.decided | self.reports.keys()
        return [each for each in self.approvals.values() if each.response_id and each.call_id not in over]

    @property
    def has_side_effect_under_way(self) -> bool:
        return bool(self.started.keys() - self.reports.keys())

    def may_have_run(self, call_id: str) -> bool:
        is_waiting = call_id in self.approvals and call_id not in self.decided
        return call_id in self.started or (call_id in self.announced and not is_waiting)

    def add(self, event: LogEvent) -> None:
        match event:
            case ToolCalled():
                self.announced.add(event.call_id)
            case ToolReturned():
                self.reports[event.report.call_id] = event.report
            case Started():
                self.started[event.call_id] = event
            case ApprovalRequired():
                approval = event.approval
                self.approvals[approval.call_id] = approval
                self.decided.discard(approval.call_id)
                if approval.response_id:
                    self.questions[approval.call_id, approval.kind] = approval
            case ApprovalDecided():
                self.decided.add(event.call_id)
            case Attached():
                self.contents[event.call_id] = event.content


@dataclass(slots=True)
class State:
    steps: int = 0
    """How many times the model has answered."""
    step: Step | None = None
    """The latest, until it is over."""
    usage: Usage = field(default_factory=dict)
    said: list[Delta] = field(default_factory=list)
    unconfirmed: list[Delta] = field(default_factory=list)
    """What the model has said of a reply that it has yet to finish."""
    results: list[list[CallReport]] = field(default_factory=list)
    """Of each step that is over."""
    outcomes: set[str] = field(default_factory=set)
    """Their digests."""
    idle_steps: int = 0
    """The latest steps in a row in which every call, and its result, had been seen before."""
    side_effects: list[str] = field(default_factory=list)
    is_waiting: bool = False
    """Nothing is left to do until a person answers."""
    tries: int = 0
    """Workers in a row that took the run up, and neither got any further nor put it down."""
    ended: Ended | None = None

    @property
    def reports(self) -> list[CallReport]:
        """Of every call so far."""
        earlier = [report for results in self.results for report in results]
        return earlier + self.step.results if self.step else earlier

    @property
    def has_called_tools(self) -> bool:
        return bool(self.results or (self.step and self.step.our_calls))

    def add(self, event: LogEvent) -> None:
        if isinstance(event, Output):
            said = self.said if event.is_step_line else self.unconfirmed
            said += event.deltas
            return
        if isinstance(event, Replied | ToolReturned | Stepped | Paused):
            self.tries = 0
        match event:
            case Replied():
                self._open_step(event)
            case Stepped():
                self._close_step(event)
            case Started():
                self.side_effects.append(event.tool_name)
            case Began():
                self.tries += 1
                self.is_waiting = False
            case Abandoned():
                self.unconfirmed = []
            case Paused():
                self.is_waiting = event.is_waiting
            case Ended():
                self.ended = event
        if self.step:
            self.step.add(event)

    def _open_step(self, reply: Replied) -> None:
        self.steps += 1
        self.step = Step(reply)
        self.is_waiting = False
        self.usage = reply.usage
        self.said += self.unconfirmed
        self.unconfirmed = []

    def _close_step(self, stepped: Stepped) -> None:
        assert self.step
        self.results.append(self.step.results)
        self.step = None
        if self.outcomes.issuperset(stepped.outcomes) and stepped.outcomes:
            self.idle_steps += 1
        else:
            self.idle_steps = 0
        self.outcomes.update(stepped.outcomes)


class Rules(NamedTuple):
    """What a run may do. They are settled before it begins."""

    max_steps: int
    calls_per_step: int
    max_tool_calls: int | None = None
    client_has_tools: bool = False
    may_call: bool = True
    """False where `tool_choice` is `none`."""


class AskModel(NamedTuple):
    last: StopReason | None = None
    """Why this step must be the last, if it must."""


class RunCalls(NamedTuple):
    calls: list[Call]
    too_many: list[Call]
    reason: str
    """What the model is told of those."""


class EndStep(NamedTuple):
    """Give the calls their results."""


class Pause(NamedTuple):
    """Until a person answers."""


class Finish(NamedTuple):
    stop_reason: StopReason
    clients_calls: list[Call]


Action = AskModel | RunCalls | EndStep | Pause | Finish


def next_action(state: State, rules: Rules) -> Action:
    step = state.step
    if step is None:
        return AskModel(_why_last(state, rules))
    if state.is_waiting:
        return Pause()
    ours = step.our_calls
    theirs = [call for call in step.reply.calls if call.id in step.reply.clients_calls]
    if any(call.id not in step.reports for call in ours):
        return _run_calls(state, rules, step, ours)
    if theirs:
        return Finish("client_tools", theirs)
    if ours:
        return EndStep()
    return Finish(step.reply.stop_reason or "answered", [])


def _why_last(state: State, rules: Rules) -> StopReason | None:
    if not rules.may_call:
        return "answered"
    if state.idle_steps > 1:
        return "repeated"
    has_nothing_to_call = _calls_left(state, rules) == 0 and not rules.client_has_tools
    if has_nothing_to_call or state.steps + 1 >= rules.max_steps:
        return "max_steps"
    return None


def _run_calls(state: State, rules: Rules, step: Step, ours: list[Call]) -> RunCalls:
    limit = rules.calls_per_step
    reason = f"A step can make {limit} calls (limits.calls_per_step), so this one did not run."
    left = _calls_left(state, rules)
    if left is not None and left < limit:
        limit = left
        reason = "The request allows no more calls (max_tool_calls), so this one did not run."
    allowed = [call for call in ours[:limit] if call.id not in step.reports]
    too_many = [call for call in ours[limit:] if call.id not in step.reports]
    return RunCalls(allowed, too_many, reason)


def _calls_left(state: State, rules: Rules) -> int | None:
    if rules.max_tool_calls is None:
        return None
    made = sum(min(len(results), rules.calls_per_step) for results in state.results)
    return max(rules.max_tool_calls - made, 0)
