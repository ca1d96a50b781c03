"""A run's place in a conversation: what it goes on from, which messages are new, and what it leaves for the next.

A request that names a response, or holds the items of one, is placed by those ids. So two runs with one parent share
nothing that comes after it. Only a session's own turns are placed by their text.

A client sends a reply back without the steps that it did not see. The run keeps those, and the ids of its calls and
items name the run. A session has them on its tape too, but a follow-up may leave the session out, or reshape the reply.
"""

import re
from collections.abc import Mapping, Sequence
from itertools import dropwhile, takewhile

import msgspec
from msgspec.structs import replace

from gateway.common.heavy import HEAVY_BYTES, in_batches, make_way
from gateway.core.ask import EarlierSteps
from gateway.core.calls import Call
from gateway.core.messages import SYSTEM_ROLES, Message, call_ids, gist, text_of
from gateway.core.transcript import split_instructions, with_results_first
from gateway.dialects.responses import ids
from gateway.errors import BadRequestError
from gateway.identity import Policy
from gateway.identity.places import Place
from gateway.runs.records import find_run
from gateway.session import Entry, Session, SessionManager, history
from gateway.session.draft import Draft
from gateway.session.tape import Tape
from gateway.turn import confirmation, pinned, reasoning
from gateway.turn.notes import Notes
from gateway.turn.turn import Position, Turn

_OUR_CALL_ID = re.compile(r"call_tw([A-Za-z0-9]{24})\d{1,6}")
_ENTRIES = msgspec.json.Decoder(list[Entry])
_SEARCHED_ENTRIES = 200


async def lay_onto(tape: Tape, turn: Turn, sessions: SessionManager, notes: Notes, *, is_alone: bool) -> Draft:
    """The conversation up to where the request goes on from, and its new messages."""
    messages = turn.ask.messages()
    is_heavy = len(turn.ask.fields["messages"]) > HEAVY_BYTES
    if is_heavy:
        await make_way()
    if turn.ask.api == "chat":  # the other APIs' have been put in order
        messages = _in_order(messages, turn)
    system, sent = split_instructions(messages)
    if turn.session and not _has_enough(tape, sent, turn):
        tape = await turn.session.tape()
    parent, new = place_of(tape, sent, turn)
    if sent and not new and await _is_anothers_unfinished_turn(parent, tape, turn):
        parent, new = _place_afresh(tape, sent, turn)
    if turn.policy.principal.pinned:
        pinned.check_messages([system, *new] if system else new)
    draft = Draft(tape, parent, is_alone=is_alone)
    draft.is_aside = not turn.names_its_session and tape.has_replies_past(parent)
    if turn.session and turn.position:
        held = await _system_at(turn.position, draft, turn.session)
        opening = held.message if held else None
        if not (parent or opening):
            opening = system
        elif system and len(new) == len(sent):
            new = _with_instructions(new, system, opening)
        draft.set_system(opening)
    elif system or _is_whole_transcript(turn):
        draft.set_system(system)
    first_new = len(messages) - len(new)
    earlier = {index - first_new: steps for index, steps in turn.ask.earlier.items()}
    kept = await reasoning.restore(notes, new) if turn.wants_reasoning_back else {}
    await add_messages(draft, new, earlier, kept, turn.policy, sessions)
    draft.close_calls()
    if is_heavy:
        await make_way()
    if not (draft.entries or draft.system or turn.ask.instructions):
        raise BadRequestError("messages holds nothing to answer.", param="messages")
    return draft


def _with_instructions(new: list[Message], system: Message, opening: Message | None) -> list[Message]:
    """In a chain or a conversation, instructions add up. Some clients send the same ones with every request."""
    if text_of(system) in text_of(opening or {}):
        return new
    results = list(takewhile(lambda message: message["role"] == "tool", new))
    return [*results, system, *new[len(results) :]]


def _in_order(messages: list[Message], turn: Turn) -> list[Message]:
    is_only_news = turn.session and all(message["role"] in ("user", *SYSTEM_ROLES) for message in messages)
    if is_only_news and messages[0]["role"] == "user" and not _is_whole_transcript(turn):
        # Such a request sets the session's system prompt, wherever among its messages that stands.
        return sorted(messages, key=lambda message: message["role"] == "user")
    return with_results_first(messages)


async def as_stored(session: Session, position: Position, *, needs_whole_tape: bool) -> Draft:
    """For a background run that is taken up. Calls at its position that have no result stay open."""
    tape = await session.reader.tape_for_a_turn()
    if needs_whole_tape or not _ends_at(tape, position):
        tape = await session.tape()
    draft = Draft(tape, tape.message(position.entry_id or 0), is_alone=False)
    draft.is_aside = bool(draft.parent and draft.parent.aside)
    draft.system = await _system_at(position, draft, session)
    return draft


def place_of(tape: Tape, sent: list[Message], turn: Turn) -> tuple[Entry | None, list[Message]]:
    """The entry that the request goes on from, and those of its messages that are new. `sent` has no system message."""
    if not tape.head:
        return None, sent
    if turn.position and turn.position.entry_id:
        return tape.message(turn.position.entry_id), sent
    if turn.position:
        return history.place_at_end(tape, sent)
    if turn.quoted:
        return history.place_on_path(tape, tape.message(turn.quoted.entry_id or 0), sent)
    return history.place(tape, sent, replace=_is_whole_transcript(turn))


async def _is_anothers_unfinished_turn(parent: Entry | None, tape: Tape, turn: Turn) -> bool:
    """Only its own user's words are a retry of it. Its tools ran as that user."""
    if turn.session is None or parent is not tape.head or tape.answered == len(tape.seen):
        return False
    return await turn.session.author_of(tape.seen[-1]) != turn.policy.user


def _place_afresh(tape: Tape, sent: list[Message], turn: Turn) -> tuple[Entry | None, list[Message]]:
    """Where the request would go if its last message had other words."""
    is_transcript = _is_whole_transcript(turn) or any(message["role"] == "assistant" for message in sent)
    if turn.position or not is_transcript:
        return tape.head, sent
    before = tape.seen[-2] if len(tape.seen) > 1 else None
    return before, sent[-1:]


def _is_whole_transcript(turn: Turn) -> bool:
    """A request to Responses is, unless it names what it follows."""
    return turn.ask.options.history == "replace" or turn.chain is not None


def _has_enough(tape: Tape, sent: list[Message], turn: Turn) -> bool:
    """Whether enough of the tape has been read."""
    after = turn.ask.options.history_after
    if tape.is_whole or not turn.may_be_trimmed:
        return tape.is_whole
    if turn.position:
        return _ends_at(tape, turn.position) and not after
    return history.can_place(tape, sent, replace=_is_whole_transcript(turn), after=after)


def _ends_at(tape: Tape, position: Position) -> bool:
    return position.entry_id in (None, tape.head and tape.head.id)


async def _system_at(position: Position, draft: Draft, session: Session) -> Entry | None:
    """The tape's latest system message may be another branch's."""
    latest = draft.system
    if position.entry_id is None or position.system_id == (latest and latest.id):
        return latest
    if not position.system_id:
        return None
    return await session.reader.whole(await session.reader.entry(position.system_id))


async def add_messages(
    draft: Draft,
    new: list[Message],
    earlier: Mapping[int, EarlierSteps],
    kept: Mapping[int, Entry],
    policy: Policy,
    sessions: SessionManager,
) -> None:
    """Add the client's messages, each with what we have of it. Both mappings go by a message's index in `new`."""
    async for batch in in_batches(list(enumerate(new))):
        for index, message in batch:
            steps = None
            if message["role"] == "assistant":
                steps = await _steps_behind(message, earlier.get(index), policy, sessions)
            if steps:
                for entry in steps:
                    draft.add(entry)
            elif index in kept:
                draft.add(kept[index])
            else:
                draft.accept(message)


# Steps that the client did not see


def new_aliases(turn_id: str, calls: list[Call]) -> dict[str, str]:
    """Unguessable ids for the client, each with the model's own."""
    return {alias(turn_id, index): call.id for index, call in enumerate(calls)}


def alias(turn_id: str, index: int) -> str:
    return f"call_tw{turn_id}{index}"


def unseen_steps(earlier: list[Entry], last: list[Entry]) -> list[Entry]:
    """The end of a conversation, since the client's latest message."""
    start = len(earlier)
    while start and not earlier[start - 1].seen:
        start -= 1
    return list(dropwhile(lambda entry: entry.role == "tool", earlier[start:] + last))  # of calls that it left open


def encode_steps(steps: Sequence[Entry]) -> bytes:
    """The last entry carries any aliases."""
    return msgspec.json.encode([replace(entry, id=0, parent_id=None) for entry in steps])


async def _steps_behind(
    message: Message, earlier: EarlierSteps | None, policy: Policy, sessions: SessionManager
) -> list[Entry] | None:
    """The entries that the client's copy of a reply stands for. None where it stands only for itself."""
    given = call_ids(message)
    handed_over = next(filter(None, map(_turn_in, given)), None)
    turn_id = handed_over or (earlier and earlier.turn_id) or confirmation.turn_that_asked(message)
    run = await find_run(sessions, ids.of_response(turn_id), "steps") if turn_id else None
    if run and run.record.caller == policy.owner and run.parts["steps"]:
        steps = _ENTRIES.decode(run.parts["steps"])
        if _is_copy_of(steps[-1], message):
            steps[-1].shown = message
            return steps
    # They have expired, or are another caller's, or the client has changed the reply.
    replayed = earlier.replayed if earlier else []
    untrusted = None
    if run and run.record.key == policy.principal.key.account:
        untrusted = run.record.untrusted
    if not (handed_over or replayed or untrusted):
        return None
    *hidden, last = replayed or [message]
    aliases = {each: each for each in given}
    if handed_over:  # not every provider takes ids as long as ours
        aliases = {each: each[-9:] for each in given}
    if given:
        last = last | {"tool_calls": [call | {"id": aliases[call["id"]]} for call in last["tool_calls"]]}
    entries = [Entry(kind="message", message=each, hidden=True) for each in hidden]
    return [*entries, Entry(kind="message", message=last, shown=message, aliases=aliases or None, untrusted=untrusted)]


def _is_copy_of(reply: Entry, message: Message) -> bool:
    """By the ids of its calls, or else by its words."""
    given = call_ids(message)
    if given:
        return set(given) <= set(reply.aliases or ())
    return gist(message) == reply.gist


def _turn_in(call_id: str) -> str | None:
    found = _OUR_CALL_ID.fullmatch(call_id)
    return found[1] if found else None


# The private place of a conversation that has neither a session nor a user


async def find_place(turn: Turn, entries: list[Entry], sessions: SessionManager) -> Place:
    """That of a run which this one follows up, if that left files. Else its chain's, or else a new one."""
    workspaces = turn.policy.workspaces
    folders = []
    if turn.folder:
        if turn.chain:  # a chain that once found that folder missing has gone on in its own
            folders.append(turn.chain.workspace)
        folders.append(workspaces / turn.folder)
    if not (turn.position or turn.quoted):
        for turn_id in _followed_turns(turn, entries):
            run = await find_run(sessions, ids.of_response(turn_id))
            if run is None or run.record.caller != turn.policy.owner:
                continue
            if run.record.folder:
                folders.append(workspaces / run.record.folder)
            elif run.session and run.record.is_on_chain:
                folders.append(run.session.workspace)
    for folder in folders:
        earlier = Place("conversation", folder, turn.chain)
        if earlier.touch():
            return earlier
    if turn.chain:
        return Place("conversation", turn.chain.workspace, turn.chain)
    return Place("conversation", workspaces.joinpath("conversations", turn.id))


def _followed_turns(turn: Turn, entries: list[Entry]) -> list[str]:
    """The latest turn whose items the request holds, that handed calls to the client, and that asked the user."""
    marked = [entry for entry in entries[-_SEARCHED_ENTRIES:] if entry.aliases or entry.asks]
    if not (marked or turn.ask.earlier):
        return []
    quoted = [steps.turn_id for steps in turn.ask.earlier.values() if steps.turn_id]
    aliases = [alias for entry in marked for alias in entry.aliases or ()]
    handed_over = [turn_id for turn_id in map(_turn_in, aliases) if turn_id]
    asked = [ids.turn_in(entry.asks[0]) or "" for entry in marked if entry.asks]
    return list(dict.fromkeys(quoted[-1:] + handed_over[-1:] + asked[-1:]))
