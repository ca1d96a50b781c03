"""The auto loop, with no I/O: a run's events fold into its `State`, and `next_action` says what follows from that.

So a background run goes on from its log, on any replica. A call that a crash cut short runs again, unless it had
started a side effect that is not idempotent: see `calls`. Any other run ends with its process: see `repeats`.
"""

from typing import Any

from msgspec import Struct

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

_HEADWAY = (Replied, ToolReturned, Stepped, Paused)
_ABOUT_A_CALL = (ToolCalled, ToolReturned, Started, ApprovalRequired, ApprovalDecided, Attached)


class Step(Struct):
    """A reply of the model's, and what is known of its calls, by their ids."""

    reply: Replied
    our_calls: list[Call]
    clients_calls: list[Call]
    announced: set[str] = set()
    approvals: dict[str, Approval] = {}
    """The latest question about each."""
    questions: dict[tuple[str, WaitKind], Approval] = {}
    """Those that the run has been put down for, with their kinds."""
    decided: set[str] = set()
    started: dict[str, Started] = {}
    reports: dict[str, CallReport] = {}
    contents: dict[str, Any] = {}

    @classmethod
    def of(cls, reply: Replied) -> "Step":
        step = cls(reply, [], [])
        for call in reply.calls:
            if call.id in reply.clients_calls:
                step.clients_calls.append(call)
            else:
                step.our_calls.append(call)
        return step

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


class State(Struct):
    steps: int = 0
    """How many times the model has answered."""
    step: Step | None = None
    """The latest, until it is over."""
    usage: Usage = {}
    said: list[Delta] = []
    unconfirmed: list[Delta] = []
    """What the model has said of a reply that it has yet to finish."""
    results: list[list[CallReport]] = []
    """Of each step that is over."""
    idle_steps: int = 0
    """The latest steps in a row in which every call, and its result, had been seen before."""
    side_effects: list[str] = []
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
        if isinstance(event, _HEADWAY):
            self.tries = 0
        if isinstance(event, _ABOUT_A_CALL):
            if isinstance(event, Started):
                self.side_effects.append(event.tool_name)
            if self.step:
                self.step.add(event)
            return
        match event:
            case Replied():
                self._open_step(event)
            case Stepped():
                self._close_step(event)
            case Ended():
                self.ended = event
            case Began():
                self.tries += 1
                self.is_waiting = False
            case Abandoned():
                self.unconfirmed = []
            case Paused():
                self.is_waiting = event.is_waiting

    def _open_step(self, reply: Replied) -> None:
        self.steps += 1
        self.step = Step.of(reply)
        self.is_waiting = False
        self.usage = reply.usage
        self.said += self.unconfirmed
        self.unconfirmed = []

    def _close_step(self, stepped: Stepped) -> None:
        assert self.step
        self.results.append(self.step.results)
        self.step = None
        if stepped.is_idle:
            self.idle_steps += 1
        else:
            self.idle_steps = 0


class Rules(Struct, frozen=True):
    """What a run may do. They are settled before it begins."""

    max_steps: int
    calls_per_step: int
    max_tool_calls: int | None = None
    client_has_tools: bool = False
    may_call: bool = True
    """False where `tool_choice` is `none`."""


class AskModel(Struct, frozen=True):
    last: StopReason | None = None
    """Why this step must be the last, if it must."""


class RunCalls(Struct, frozen=True):
    calls: list[Call]
    too_many: list[Call]
    reason: str
    """What the model is told of those."""


class EndStep(Struct, frozen=True):
    """Give the calls their results."""


class Pause(Struct, frozen=True):
    """Until a person answers."""


class Finish(Struct, frozen=True):
    stop_reason: StopReason
    clients_calls: list[Call]


Action = AskModel | RunCalls | EndStep | Pause | Finish


def next_action(state: State, rules: Rules) -> Action:
    step = state.step
    if step is None:
        return AskModel(_why_last(state, rules))
    if state.is_waiting:
        return Pause()
    for call in step.our_calls:
        if call.id not in step.reports:
            return _run_calls(state, rules, step)
    if step.clients_calls:
        return Finish("client_tools", step.clients_calls)
    if step.our_calls:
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


def _run_calls(state: State, rules: Rules, step: Step) -> RunCalls:
    limit = rules.calls_per_step
    reason = f"A step can make {limit} calls (limits.calls_per_step), so this one did not run."
    left = _calls_left(state, rules)
    if left is not None and left < limit:
        limit = left
        reason = "The request allows no more calls (max_tool_calls), so this one did not run."
    allowed = [call for call in step.our_calls[:limit] if call.id not in step.reports]
    too_many = [call for call in step.our_calls[limit:] if call.id not in step.reports]
    return RunCalls(allowed, too_many, reason)


def _calls_left(state: State, rules: Rules) -> int | None:
    if rules.max_tool_calls is None:
        return None
    made = sum(min(len(results), rules.calls_per_step) for results in state.results)
    return max(rules.max_tool_calls - made, 0)
