"""Handing calls to the client, and finding the steps that it did not see when it sends a reply back.

Those steps are kept as a note under the turn's id, which is part of the ids of its calls and items. A session has them
on its tape too, but the follow-up may leave the session out, or reshape the reply so that the tape no longer matches.
"""

import re
from itertools import dropwhile

import msgspec

from gateway.core.ask import EarlierSteps
from gateway.core.calls import Call
from gateway.core.messages import Message, call_ids, gist
from gateway.session import Entry
from gateway.turn.notes import Notes

_NOTE = "steps:1"
_OUR_ID = re.compile(r"call_tw([A-Za-z0-9]{24})\d{1,6}")
_ENTRIES = msgspec.json.Decoder(list[Entry])


def new_aliases(turn_id: str, calls: list[Call]) -> dict[str, str]:
    """Unguessable ids for the client, each with the model's own."""
    return {f"call_tw{turn_id}{index}": call.id for index, call in enumerate(calls)}


def turn_in(call_id: str) -> str | None:
    """The id of the turn that gave the client this id for a call."""
    found = _OUR_ID.fullmatch(call_id)
    return found[1] if found else None


def unseen_steps(entries: list[Entry]) -> list[Entry]:
    """The end of a conversation, since the client's latest message."""
    start = len(entries) - 1
    while start and not entries[start - 1].seen:
        start -= 1
    return list(dropwhile(lambda entry: entry.role == "tool", entries[start:]))  # for calls that the client left open


async def keep(notes: Notes, turn_id: str, unseen: list[Entry]) -> None:
    """The last entry carries any aliases."""
    steps = [msgspec.structs.replace(entry, id=0, parent_id=None, request=None) for entry in unseen]
    await notes.put(_NOTE, turn_id, msgspec.json.encode(steps))


async def restore(notes: Notes, message: Message, earlier: EarlierSteps | None) -> list[Entry] | None:
    """The entries that the client's copy of a reply stands for. None where it stands only for itself."""
    if message["role"] != "assistant":
        return None
    given = call_ids(message)
    handed_over = next(filter(None, map(turn_in, given)), None)
    turn_id = handed_over or (earlier and earlier.turn_id)
    if turn_id and (note := await notes.get(_NOTE, turn_id)):
        steps = _ENTRIES.decode(note)
        if set(given) <= set(steps[-1].aliases or ()) and (given or gist(message) == steps[-1].gist):
            steps[-1].shown = message
            return steps
    # They have expired, or are another caller's, or the client has changed the reply.
    if not (handed_over or (earlier and earlier.replayed)):
        return None
    *hidden, last = (earlier and earlier.replayed) or [message]
    aliases = {
        each: each[-9:] if handed_over else each for each in given
    }  # not every provider takes ids as long as ours
    if given:
        last = last | {"tool_calls": [call | {"id": aliases[call["id"]]} for call in last["tool_calls"]]}
    entries = [Entry(kind="message", message=each, hidden=True) for each in hidden]
    return [*entries, Entry(kind="message", message=last, shown=message, aliases=aliases or None)]
