"""Asking the user to confirm calls, where the client cannot answer until the turn is over.

The calls get a result that says so, and the turn ends with the question, whose entry names the stored waits. The next
turn answers them, and begins with a step of the gateway's own, which makes the confirmed calls again. So the history is
a legal one at every point, and needs no session.
"""

from dataclasses import replace

from gateway.core.calls import mint_id
from gateway.core.reply import Reply
from gateway.errors import BadRequestError
from gateway.executor import Approval, Waits
from gateway.executor.calls import Decision, Wait
from gateway.records.activities import current_request
from gateway.runs import steps
from gateway.runs.events import Replied, Stepped
from gateway.runs.log import Log
from gateway.runs.repeats import RETRY_COUNT
from gateway.session import Entry
from gateway.turn import Turn, confirmation

_PASSED_OVER = "The call did not run: the turn ended, to ask the user about another. Make it again if it is needed."


async def ask(turn: Turn, log: Log, waits: Waits, deferred: dict[str, Wait]) -> list[Approval]:
    """Close the open step, and open one whose reply is the question."""
    step = log.state.step
    assert step
    results = steps.interrupted(step, has_reply_entry=True)
    for call, result in zip(step.reply.calls, results, strict=True):
        if result.message and call.id not in step.reports:
            result.message["content"] = confirmation.NOT_YET_RUN if call.id in deferred else _PASSED_OVER
    await log.end_step(results, Stepped())
    asked = [deferred[call.id] for call in step.reply.calls if call.id in deferred]
    session = log.writer.session
    # A session that is not the user's own outlasts their erasure, which the question must not.
    is_shared = session and turn.policy.user and session.record.user != turn.policy.user
    home = None if is_shared else log.writer.home
    for index, wait in enumerate(asked):
        await waits.leave(wait, confirmation.wait_id(turn.id, index), home, turn.policy)
    approvals = [wait.approval for wait in asked]
    reply = Replied(message=confirmation.as_the_model_sees_it(approvals), calls=[], stop_reason="confirmation")
    reply.usage = step.reply.usage
    reply.last_usage = step.reply.last_usage
    log.add(reply)
    return approvals


def may_be_answered(turn: Turn, entries: list[Entry]) -> bool:
    question, said = _last_exchange(entries)
    return bool(said and (turn.ask.decisions or (question and question.asks)) and not turn.ask.is_side_task)


async def answer(turn: Turn, entries: list[Entry], waits: Waits) -> Replied | None:
    """Settle what the last turn asked. Returns the step that makes the confirmed calls, if there are any."""
    question, said = _last_exchange(entries)
    decisions = {}
    if question and question.asks:
        is_yes = _says_yes(question, said, waits) and not _is_sent_again(entries)
        decisions = dict.fromkeys(question.asks, Decision(is_yes))
    decisions |= {name: Decision(*given) for name, given in turn.ask.decisions.items()}
    reply = Replied(message={}, calls=[])
    for approval_id, decision in decisions.items():
        taken = await waits.take(approval_id, decision, turn.policy)
        if taken and decision.approve:
            call = replace(taken.call, id=mint_id(), replaced_id=None, extras={})
            reply.calls.append(call)
            reply.confirmed[call.id] = (approval_id, taken.answer)
    if reply.calls:
        reply.message = Reply().message(reply.calls)
        return reply
    approved = [name for name, given in turn.ask.decisions.items() if given.approve]
    if approved and len(said) == 1:  # with a message beside it, it may be an old one that a client keeps sending
        problem = f"No confirmation {approved[-1][:100]!r} is waiting for this caller, so nothing ran."
        raise BadRequestError(
            f"{problem} It may have been answered, or have expired.", param="input", code="not_waiting"
        )
    return None


def _last_exchange(entries: list[Entry]) -> tuple[Entry | None, list[Entry]]:
    """The latest reply, and the user's messages since."""
    start = len(entries)
    while start and entries[start - 1].role == "user":
        start -= 1
    return entries[start - 1] if start else None, entries[start:]


def _says_yes(question: Entry, said: list[Entry], waits: Waits) -> bool:
    """Words confirm only a question that was put in words."""
    if len(said) != 1 or not confirmation.turn_that_asked(question.seen or {}):
        return False
    return confirmation.is_yes(said[0].seen or {}, waits.yes_words)


def _is_sent_again(entries: list[Entry]) -> bool:
    """An SDK's retry of the yes that led to this question. Its reply was lost, so the user has not seen it."""
    request = current_request.get()
    if request is None or request.headers.get(RETRY_COUNT, "0") == "0":
        return False
    *earlier, last = entries
    before = next((entry for entry in reversed(earlier) if entry.role == "user"), None)
    return before is not None and before.gist == last.gist
