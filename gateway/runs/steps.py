"""A step as entries of the tape: the model's message, and a result for each call."""

import hashlib
from collections.abc import Set
from typing import Any

import msgspec

from gateway.common.heavy import HEAVY_BYTES, off_loop_if_heavy
from gateway.core.calls import Call
from gateway.executor import CallReport
from gateway.runs.loop import Step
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


async def outcome_of(report: CallReport) -> str:
    """A digest of the call together with its result."""

    def digest() -> str:
        whole = [report.metadata.tool_name, report.arguments, report.result]
        return hashlib.sha256(msgspec.json.encode(whole, order="sorted")).hexdigest()[:32]

    return await off_loop_if_heavy([report.arguments, report.result.data], digest, HEAVY_BYTES)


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
