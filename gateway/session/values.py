"""Large values, such as photos and whole results, which are stored once and apart from the entries that hold them.

Such an entry's row is a pair: the entry with a small stand-in for each value, and the `Apart` that finds them again.
"""

import hashlib
from collections.abc import Awaitable, Callable, Iterator
from functools import partial
from typing import Any

import msgspec
from msgspec.structs import replace

from gateway.common.heavy import HEAVY_BYTES, make_way, off_loop
from gateway.session import layout
from gateway.session.records import Apart, Entry, Place, SessionRecord, Value
from gateway.store import Change

LARGE_BYTES = 32 * 1024
BATCH = 2000
"""Entries that are packed or indexed before other requests get their turn."""
LEFT_OUT = "[An earlier attachment was left out, to keep the request small enough.]"

_KEPT_CHARS = 300
_ROW = msgspec.json.Decoder(Entry | tuple[Entry, Apart])


class Packed(msgspec.Struct):
    rows: list[bytes] = []
    values: dict[str, bytes] = {}
    """By digest."""
    large: list[tuple[Entry, bytes]] = []
    """The entries that gave those values, each with its row."""

    def add_to(self, change: Change, record: SessionRecord) -> None:
        """After the record's last entry."""
        for digest, value in self.values.items():
            change.put(layout.value_name(digest), value)
        for entry_id, row in enumerate(self.rows, record.last_entry + 1):
            change.put(layout.entry_name(record, entry_id), row)

    def let_go(self) -> None:
        """Once they are stored, the entries keep only stand-ins. A system message is in every prompt, so it stays."""
        for entry, row in self.large:
            if entry.kind != "system":
                small = unpack(row)
                entry.message = small.message
                entry.shown = small.shown
                entry.call = small.call
                vars(entry).update(vars(small))


async def pack(entries: list[Entry]) -> Packed:
    packed = Packed()
    for count, entry in enumerate(entries, 1):
        row = msgspec.json.encode(entry)
        if len(row) > LARGE_BYTES:
            if len(row) > HEAVY_BYTES:
                await make_way()
            row = await off_loop(partial(_take_values, entry, packed.values))
            packed.large.append((entry, row))
        packed.rows.append(row)
        if count % BATCH == 0:
            await make_way()
    return packed


def row_of(stored: Entry) -> bytes:
    """Of an entry of a tape, whose large values are stored already."""
    return msgspec.json.encode((stored, stored.apart) if stored.apart else stored)


def unpack(row: bytes) -> Entry:
    found: Entry | tuple[Entry, Apart] = _ROW.decode(row)
    if isinstance(found, Entry):
        return found
    entry, apart = found
    vars(entry).update(apart=apart, gist=apart.gist, tokens=apart.tokens)
    return entry


async def restored(entry: Entry, wanted: list[Value], read: Callable[[str], Awaitable[bytes]]) -> Entry:
    """A copy of the entry, with these of its values back in their places."""
    fields = _fields(entry)
    for value in reversed(wanted):  # a list of parts was taken after the large parts in it
        holder = fields
        for step in value.place[:-1]:
            holder = holder[step]
        holder[value.place[-1]] = msgspec.json.decode(await read(value.digest))
    return _with_fields(entry, fields)


def _take_values(entry: Entry, values: dict[str, bytes]) -> bytes:
    """The entry's row."""
    fields = _fields(entry)
    taken = []
    for holder, place in _places(fields):
        held = holder[place[-1]]
        if len(encoded := msgspec.json.encode(held)) > LARGE_BYTES:
            digest = hashlib.sha256(encoded).hexdigest()
            values[digest] = encoded
            is_attachment = isinstance(place[-1], int) and held.get("type") != "text"
            holder[place[-1]] = {"type": "text", "text": LEFT_OUT} if is_attachment else _stand_in(held, place[-1])
            taken.append(Value(place, digest, len(encoded), is_attachment))
    return msgspec.json.encode((_with_fields(entry, fields), Apart(taken, entry.gist, entry.tokens)))


def _places(fields: dict[Any, Any]) -> Iterator[tuple[Any, Place]]:
    """Where a large value may be, each with the list or dict that holds it."""
    for name, holder in fields.items():
        if isinstance(parts := holder.get("content"), list):
            yield from ((parts, (name, "content", index)) for index in range(len(parts)))
        yield from ((holder, (name, key)) for key in holder if key not in ("role", "tool_call_id"))


def _stand_in(value: Any, name: str | int) -> Any:
    """It has what a turn looks at without reading the value: the ids and names of calls, and how a text ends."""
    if isinstance(value, str):
        return f"{value[:_KEPT_CHARS]} […] {value[-_KEPT_CHARS:]}"
    if isinstance(name, int):
        return {"type": "text", "text": _stand_in(value.get("text") or "", "text")}
    if name == "tool_calls":
        return [{"id": call["id"], "function": {"name": (call.get("function") or {}).get("name")}} for call in value]
    return None


def _fields(entry: Entry) -> dict[Any, Any]:
    """Copies of what holds the entry's values, to change."""
    fields = {name: dict(message) for name, message in (("message", entry.message), ("shown", entry.shown)) if message}
    for message in fields.values():
        if isinstance(message.get("content"), list):
            message["content"] = list(message["content"])
    if entry.call:
        fields["call"] = {"arguments": entry.call.arguments, "result": entry.call.result, "error": entry.call.error}
    return fields


def _with_fields(entry: Entry, fields: dict[Any, Any]) -> Entry:
    call = replace(entry.call, **fields["call"]) if entry.call else None
    return replace(entry, message=fields.get("message"), shown=fields.get("shown"), call=call)
