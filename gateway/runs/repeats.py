"""Keeping a turn from being taken twice, where its client sends the request again."""

import hashlib
from collections.abc import Awaitable, Callable, Mapping
from contextlib import suppress
from datetime import timedelta

import msgspec

from gateway.access.idempotency import KEPT_SECONDS, Claim
from gateway.core.ask import Ask
from gateway.core.messages import text_of
from gateway.core.state import without_state
from gateway.core.tokens import usage_of
from gateway.dialects import DIALECTS, Dialect
from gateway.dialects.base import Ending
from gateway.dialects.sink import JSON_HEADERS, STREAM_HEADERS, Sink
from gateway.errors import SideEffectError, UnavailableError
from gateway.events import Output, Report
from gateway.runs.once import REPLAYED, answer_once
from gateway.runs.run import Run
from gateway.session.records import now

Reply = Callable[[Sink], Awaitable[None]]


async def guard(run: Run, given: Ask, sink: Sink, headers: Mapping[str, str], reply: Reply) -> None:
    """`given` is the request as it came, before any translation."""
    turn, dialect, retries = run.turn, DIALECTS[given.api], headers.get("x-stainless-retry-count")
    if key := headers.get("idempotency-key"):
        run.claim = claim = Claim(run.engine.store, turn.grant, key, _sameness(given))
        limits = run.engine.config.limits
        await answer_once(
            claim, sink, limits, turn.deadline, work=reply, recover=lambda: _from_tape(run, dialect, sink)
        )
    elif retries and turn.mode == "auto" and not turn.grant.session:
        await _unless_repeated(run, lambda: reply(sink), is_retry=retries != "0")
    else:
        await reply(sink)


async def _unless_repeated(run: Run, reply: Callable[[], Awaitable[None]], is_retry: bool) -> None:
    """SDKs retry after their own time-out, where no error can reach them. They send no key, but mark the retry.

    So the request stands in for a key, from its first side effect until the client has heard how the turn ended.
    Claude Code also sends a stream that has failed once more, unstreamed and unmarked.
    """
    ask, engine = run.turn.ask, run.engine
    key = hashlib.sha256(msgspec.json.encode([ask.fields, ask.options, ask.instructions, ask.storage])).hexdigest()
    run.claim = claim = Claim(engine.store, run.turn.grant, key, None, engine.config.limits.turn_seconds)
    may_follow_stream = ask.api == "messages" and not ask.stream
    if is_retry or may_follow_stream:
        progress = await claim.load()
        if progress.side_effects and (is_retry or progress.report):
            raise SideEffectError("the first try at this request did not finish.", progress.side_effects)
    try:
        await reply()
    except SideEffectError as error:
        with suppress(UnavailableError):
            await (claim.record_report(error.report) if ask.api == "messages" and ask.stream else claim.forget())
        raise
    if run.side_effects:
        with suppress(UnavailableError):
            await claim.forget()


def _sameness(ask: Ask) -> list[object]:
    """All that makes two requests the same."""
    options = {name: value for name, value in msgspec.structs.asdict(ask.options).items() if value is not None}
    return [ask.api, {name: ask.get(name) for name in ask.fields}, options, ask.is_side_task]


async def _from_tape(run: Run, dialect: Dialect, sink: Sink) -> bool:
    """A replica may have died after it stored the turn, and before it stored the reply."""
    turn = run.turn
    if turn.session is None or run.claim is None:
        return False
    entry = await turn.session.reply_to(run.claim.digest)
    if not (entry and entry.seen and now() - entry.created_at < timedelta(seconds=KEPT_SECONDS)):
        return False
    has_calls = "tool_calls" in entry.seen
    report = Report(turn.session_id, 0, "client_tools" if has_calls else "answered", [])
    ending = Ending(without_state(entry.seen), "tool_calls" if has_calls else "stop", usage_of(0, 0), {}, report)
    writer = dialect.new_writer(turn.ask, turn.facts)
    said = writer.render(Output([{"content": text_of(entry.seen)}]), turn.model)
    sink.begin(200, (STREAM_HEADERS if turn.ask.stream else JSON_HEADERS) | REPLAYED)
    await sink.end(said + writer.finish(ending, turn.model))
    return True
