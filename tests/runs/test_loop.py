"""The loop does no I/O: events go in, and the next action comes out."""

import msgspec
import pytest

from gateway import ToolResult, ToolResultFormatter
from gateway.core.calls import Call
from gateway.events import Abandoned, Output, ToolCalled, ToolReturned
from gateway.executor import CallReport
from gateway.runs.events import Began, EventBatch, Paused, Replied, Started, Stepped
from gateway.runs.loop import AskModel, EndStep, Finish, Pause, Rules, RunCalls, State, next_action
from gateway.runs.steps import repeated_calls

RULES = Rules(max_steps=5, calls_per_step=2)
A, B, C = (Call.read(name, "stock", "{}") for name in "abc")
WRITE = Call.read("w", "order", "{}")


def replied(*calls, **fields):
    return Replied(message={"role": "assistant", "content": None}, calls=list(calls), **fields)


def returned(call, data=3):
    shown = ToolResultFormatter().format_result(ToolResult(data=data), tool_name=call.name)
    return ToolReturned(CallReport(call.id, {}, shown.result, shown.formatted, shown.metadata))


def whole_step(call, is_idle=False):
    return replied(call), returned(call), Stepped(is_idle)


def state_after(*events):
    state = State()
    for event in events:
        state.add(event)
    return state


def action_after(*events, **rules):
    return next_action(state_after(*events), msgspec.structs.replace(RULES, **rules))


def test_it_asks_runs_the_calls_and_asks_again_until_there_is_an_answer():
    events = [replied(A, B), returned(B), returned(A), Stepped(), replied()]

    first, both, rest, end, again, last = (action_after(*events[:count]) for count in range(6))

    assert (first, again, last) == (AskModel(), AskModel(), Finish("answered", []))
    assert (both.calls, rest.calls, type(end)) == ([A, B], [A], EndStep)
    assert [report.call_id for report in state_after(*events).reports] == ["a", "b"]


def test_the_clients_calls_end_the_turn_once_ours_have_run():
    step = replied(A, B, clients_calls=["b"])

    assert action_after(step).calls == [A]
    assert action_after(step, returned(A)) == Finish("client_tools", [B])


def test_calls_past_the_limit_of_a_step_do_not_run():
    action = action_after(replied(A, B, C))

    assert (action.calls, action.too_many, "calls_per_step" in action.reason) == ([A, B], [C], True)


def test_max_tool_calls_counts_over_all_steps():
    action = action_after(*whole_step(A), replied(B, C), max_tool_calls=2)

    assert (action.calls, action.too_many, "max_tool_calls" in action.reason) == ([B], [C], True)


@pytest.mark.parametrize(
    ("events", "rules", "why"),
    [
        ((), {"may_call": False}, "answered"),
        (whole_step(A), {"max_steps": 2}, "max_steps"),
        (whole_step(A), {"max_tool_calls": 1}, "max_steps"),
        (whole_step(A), {"max_tool_calls": 1, "client_has_tools": True}, None),
        (whole_step(A) + whole_step(A, is_idle=True), {}, None),
        (whole_step(A) + whole_step(A, is_idle=True) * 2, {}, "repeated"),
        (whole_step(A, is_idle=True) + whole_step(B) + whole_step(B, is_idle=True), {}, None),
    ],
)
def test_why_a_step_must_be_the_last(events, rules, why):
    assert action_after(*events, **rules) == AskModel(why)


@pytest.mark.parametrize(
    ("earlier", "data", "repeated"),
    [
        ((), 3, set()),
        (whole_step(A), 3, {"b"}),
        (whole_step(A), 4, set()),
        (whole_step(A) + whole_step(WRITE), 3, set()),
        ((whole_step(WRITE) + whole_step(A) + whole_step(WRITE)), 3, {"b"}),
    ],
    ids=["first", "same", "another result", "after a write", "after the same write"],
)
def test_which_calls_are_repeats(earlier, data, repeated):
    state = state_after(*earlier, replied(B), returned(B, data))

    assert repeated_calls(state, lambda name, _: name == "order") == repeated


def test_a_run_that_waits_for_a_person_goes_on_when_it_is_taken_up():
    events = [Began(), replied(A), ToolCalled("a", "stock", {}), Paused(is_waiting=True)]

    assert type(action_after(*events)) is Pause
    assert type(action_after(*events, Began())) is RunCalls


def test_output_counts_only_once_its_reply_is_whole():
    half, whole = Output([{"content": "Half"}]), Output([{"content": "Whole."}])

    assert state_after(half, Abandoned(), whole, replied()).said == [{"content": "Whole."}]


def test_only_workers_that_get_no_further_count_as_tries():
    assert state_after(Began(), Began(), Began()).tries == 3
    assert state_after(Began(), Began(), replied(A), Began()).tries == 1


def test_events_that_were_stored_give_the_same_action():
    events = [Began(), *whole_step(A), replied(B, C), Started("b", "stock", False), returned(C)]
    batch = EventBatch("m", 0, [(event.kind, msgspec.Raw(msgspec.json.encode(event))) for event in events])

    state = state_after(*msgspec.json.decode(msgspec.json.encode(batch), type=EventBatch).events())

    assert next_action(state, RULES) == action_after(*events)
    assert (state.side_effects, state.step.has_side_effect_under_way) == (["stock"], True)
