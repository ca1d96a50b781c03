"""Putting a response whose transcript was resent on its chain's tape, when another first follows it.

The tape ends up as if the response had been taped as it ran. So the entries are its own user's, whoever follows.
"""

from contextlib import suppress

import msgspec
from msgspec import Raw
from msgspec.structs import replace

from gateway.dialects.responses.items import read_items
from gateway.errors import GoneError
from gateway.identity import Policy
from gateway.runs import history
from gateway.runs.engine import Engine
from gateway.runs.records import StoredRun, part_name, run_name
from gateway.runs.responses import not_found
from gateway.session import Entry, Session, SessionRecord
from gateway.session.draft import Draft
from gateway.store import Change, User
from gateway.turn import Turn
from gateway.turn.notes import Notes
from gateway.turn.turn import Position


async def taped(engine: Engine, run: StoredRun, follower: Turn) -> StoredRun:
    """The run as it is stored afterwards. Of several followers at once, one does the work."""
    assert run.session
    with suppress(GoneError):
        turn = await _turn_of(engine, run, run.session, follower)
        draft = await _draft_of(engine, run, run.session, turn)

        def fill(change: Change, _: SessionRecord) -> None:
            record = replace(run.record, is_resent=False, position=Position.of(draft))
            change.expect(run_name(record.id), run.encoded)
            change.put(run_name(record.id), msgspec.json.encode(record), expires=record.expires_at)

        run.session.writer = turn.policy.person
        await run.session.save(draft, fill=fill)
    stored = await engine.responses.load(run.record.id)
    if stored is None or stored.record.is_resent:
        raise not_found(run.record.id, "previous_response_id")
    return stored


async def _turn_of(engine: Engine, run: StoredRun, chain: Session, follower: Turn) -> Turn:
    """The follower's, with the run's messages and its user."""
    policy = Policy(follower.policy.principal)
    for name in chain.record.everybody:
        person = User(engine.store, policy.principal.key.name, name)
        if person.digest == run.record.caller:
            policy.user = name
            policy.person = person
    transcript = read_items(await engine.responses.input_as_sent(run))
    fields = {"messages": Raw(msgspec.json.encode(transcript.messages))}
    ask = replace(follower.ask, fields=fields, earlier=transcript.earlier)
    return replace(follower, ask=ask, policy=policy, chain=chain)


async def _draft_of(engine: Engine, run: StoredRun, chain: Session, turn: Turn) -> Draft:
    tape = await chain.reader.tape_for_a_turn()
    draft = await history.lay_onto(tape, turn, engine.sessions, Notes(engine.store, turn), is_alone=False)
    steps = await engine.store.value(run.home, part_name(run.record.id, "steps"))
    for entry in msgspec.json.decode(steps or b"[]", type=list[Entry]):
        draft.add(entry)
    return draft
