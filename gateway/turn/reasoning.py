"""A provider's reasoning, for a client that has no session and no place for it in its own API.

It is kept for a day, and found again by the reply that it belongs to and the message before that.
"""

from contextlib import suppress

import msgspec

from gateway.core.encoding import json_digest
from gateway.core.messages import Message, call_ids, text_of, without_extras
from gateway.core.state import PROVIDER_STATE, without_state
from gateway.errors import UnavailableError
from gateway.session import Entry
from gateway.turn.notes import Notes

_NOTE = "reasoning"
_MOST_LOOKED_UP = 200


async def keep(notes: Notes, before: Message, reply: Entry) -> None:
    message = reply.message or {}
    if reply.seen and message != without_extras(message):
        with suppress(UnavailableError):
            await notes.put(_NOTE, _name(before, reply.seen), msgspec.json.encode((reply.upstream, message)))


async def restore(notes: Notes, messages: list[Message]) -> dict[int, Entry]:
    """By index, the replies among the messages that have more to them than the client sent back."""
    replies = [index for index in range(1, len(messages)) if messages[index]["role"] == "assistant"][-_MOST_LOOKED_UP:]
    if not replies:
        return {}
    try:
        found = await notes.get(_NOTE, *(_name(messages[index - 1], messages[index]) for index in replies))
    except UnavailableError:
        return {}
    restored = {}
    for index, note in zip(replies, found, strict=True):
        if note:
            upstream, kept = msgspec.json.decode(note)
            restored[index] = Entry(kind="message", message=_merged(kept, messages[index]), upstream=upstream)
    return restored


def _merged(kept: Message, sent: Message) -> Message:
    """The client has the last word on the text and the arguments."""
    calls = zip(kept.get("tool_calls") or (), sent.get("tool_calls") or (), strict=False)
    if PROVIDER_STATE in kept:
        sent = without_state(sent)
    merged = kept | sent
    if "tool_calls" in sent:
        merged["tool_calls"] = [old | new for old, new in calls]
    return merged


def _name(before: Message, reply: Message) -> str:
    return json_digest([text_of(before).strip(), text_of(reply).strip(), call_ids(reply)])
