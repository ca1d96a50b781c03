"""A step as entries of the tape: the model's message, and a result for each call."""

import hashlib
from collections.abc import Callable, Set
from typing import Any

import msgspec

from gateway.common.heavy import HEAVY_BYTES, off_loop_if_heavy
from gateway.core.calls import Call
from gateway.executor import CallReport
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


async def outcomes(state: State, is_write: Callable[[str, Any], bool]) -> dict[str, str]:
    """By the id of each call of the open step: a digest of it, its result, and the last other write before it.

    So to ask again after a write is no repeat, while a round of the same writes and reads still is.
    """
    assert state.step
    reports = state.reports
    found = {}
    for index in range(len(reports) - len(state.step.reports), len(reports)):
        call = _call_of(reports[index])
        earlier = map(_call_of, reversed(reports[:index]))
        write = next((each for each in earlier if is_write(*each) and each != call), None)
        found[reports[index].call_id] = await _outcome_of(reports[index], write)
    return found


def _call_of(report: CallReport) -> tuple[str, Any]:
    return report.metadata.tool_name, report.arguments


async def _outcome_of(report: CallReport, write: tuple[str, Any] | None) -> str:
    def digest() -> str:
        whole = [*_call_of(report), report.result, *(write or ())]
        return hashlib.sha256(msgspec.json.encode(whole, order="sorted")).hexdigest()[:32]

    return await off_loop_if_heavy([report.arguments, report.result.data, write], digest, HEAVY_BYTES)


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
