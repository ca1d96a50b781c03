"""Handing calls to the client, and finding the steps that it did not see when it comes back with their results.

With a session those steps are on the tape. Without one they are kept as a note, which the calls' ids name.
"""

import re

import msgspec

from gateway.chat.turn import Turn
from gateway.protocol.calls import Call, mint_id
from gateway.protocol.messages import Message, call_ids
from gateway.session import Entry

KEPT_SECONDS = 86400

_OUR_ID = re.compile(r"call_tw([A-Za-z0-9]{24})\d{1,6}")
_ENTRIES = msgspec.json.Decoder(list[Entry])


def new_aliases(calls: list[Call]) -> dict[str, str]:
    """Unguessable ids for the client, each with the model's own."""
    handle = mint_id(24)
    return {f"call_tw{handle}{index}": call.id for index, call in enumerate(calls)}


async def keep(turn: Turn, steps: list[Entry]) -> None:
    """The last of the steps carries the aliases."""
    name = _note(turn, next(iter(steps[-1].aliases or ())))
    await turn.engine.store.put_note(name, msgspec.json.encode(steps), KEPT_SECONDS, group=turn.grant.note_group)


def was_handed_over(message: Message) -> bool:
    return message["role"] == "assistant" and any(map(_OUR_ID.fullmatch, call_ids(message)))


async def restore(turn: Turn, message: Message) -> list[Entry]:
    """The entries that the client's copy of a reply stands for."""
    given = call_ids(message)
    if note := await turn.engine.store.get_note(_note(turn, next(filter(_OUR_ID.fullmatch, given)))):
        steps = _ENTRIES.decode(note)
        if set(given) <= set(steps[-1].aliases or ()):
            steps[-1].shown = message
            return steps
    # They have expired, or are another caller's. Not every provider accepts ids as long as ours.
    aliases = {each: each[-9:] for each in given}
    calls = [call | {"id": aliases[call["id"]]} for call in message["tool_calls"]]
    return [Entry(kind="message", message=message | {"tool_calls": calls}, shown=message, aliases=aliases)]


def _note(turn: Turn, call_id: str) -> str:
    found = _OUR_ID.fullmatch(call_id)
    assert found
    return f"steps:1:{turn.grant.owner}:{found[1]}"
