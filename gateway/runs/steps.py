"""A step as entries of the tape: the model's message, and a result for each call."""

from collections.abc import Callable, Set
from typing import Any

from gateway.core.calls import Call
from gateway.runs.loop import State, Step
from gateway.session import Entry
from gateway.session.records import INTERRUPTED
from gateway.turn import files

REPEATED = (
    "[You have already made this same call, and got this same result. Do not repeat it: use it, or try another way.]"
)
NOT_RUN = "The call did not run: the turn ended first."


def reply_entry(step: Step) -> Entry:
    return Entry(kind="message", message=step.reply.message, hidden=True, upstream=step.reply.upstream)


def result_entries(step: Step, repeated: Set[str] = frozenset()) -> list[Entry]:
    """Of the gateway's calls. An earlier step had those whose ids are `repeated`, with the same results."""
    return [_result_entry(step, call, call.id in repeated) for call in step.our_calls]


def interrupted(step: Step, has_reply_entry: bool) -> list[Entry]:
    """What the tape lacks of a step that was cut short. The client never heard of its own calls, so they are left out
    if they still can be."""
    if has_reply_entry:
        return [_result_entry(step, call) for call in step.reply.calls]
    entry = reply_entry(step)
    calls = [call for call in step.reply.message["tool_calls"] if call["id"] not in step.reply.clients_calls]
    entry.message = step.reply.message | {"tool_calls": calls}
    return [entry, *result_entries(step)]


def repeated_calls(state: State, is_write: Callable[[str, Any], bool]) -> set[str]:
    """The ids of the open step's calls that an earlier step had, with the same result, and after the same write.

    So to ask again after a write is no repeat, while a round of the same writes and reads still is.
    """
    assert state.step
    if not state.results:
        return set()
    reports = state.reports
    calls = [(report.metadata.tool_name, report.arguments) for report in reports]

    def last_other_write(index: int) -> tuple[str, Any] | None:
        return next((call for call in reversed(calls[:index]) if is_write(*call) and call != calls[index]), None)

    def are_alike(one: int, other: int) -> bool:
        if calls[one] != calls[other] or reports[one].result != reports[other].result:
            return False
        return last_other_write(one) == last_other_write(other)

    first = len(reports) - len(state.step.reports)
    repeated = set()
    for index in range(first, len(reports)):
        if any(are_alike(earlier, index) for earlier in range(first)):
            repeated.add(reports[index].call_id)
    return repeated


def _result_entry(step: Step, call: Call, is_repeated: bool = False) -> Entry:
    report = step.reports.get(call.id)
    content: Any
    if report is None:
        content = INTERRUPTED if step.may_have_run(call.id) else NOT_RUN
    else:
        text = f"{report.formatted}\n\n{REPEATED}" if is_repeated else report.formatted
        content = step.contents.get(call.id) or files.result_content(text, report)
    message = {"role": "tool", "tool_call_id": call.id, "content": content}
    return Entry(kind="message", message=message, hidden=True, call=report.record() if report else None)
