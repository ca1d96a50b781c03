"""The API's other objects: lists of items, and what the gateway reads of a response in order to store it."""

import re
from collections.abc import Sequence
from contextlib import suppress
from typing import Any

import msgspec
from msgspec import Raw, Struct

from gateway.dialects.responses.items import Item
from gateway.errors import NotFoundError

_OPENING = re.compile(rb'"response": ?\{[^{}]*?"id": ?"([^"\\]{1,200})"')


class Gist(Struct):
    id: str
    output: list[Item] | None = None
    store: bool | None = None


class _LastEvent(Struct):
    response: Raw


def id_in(events: bytes) -> str | None:
    """From the beginning of a stream."""
    found = _OPENING.search(events)
    return found[1].decode(errors="replace") if found else None


def response_in(ending: bytes) -> Raw | None:
    """From a whole reply, or from the last events of a stream."""
    if ending.lstrip().startswith(b"{"):
        return Raw(ending)
    for line in reversed(ending.splitlines()):
        if line.startswith(b"data:"):
            with suppress(msgspec.DecodeError):
                return msgspec.json.decode(line[5:], type=_LastEvent).response
    return None


def gist_of(response: Raw) -> Gist | None:
    try:
        return msgspec.json.decode(response, type=Gist)
    except msgspec.DecodeError:
        return None


def page(items: Sequence[Item], after: str | None, limit: int) -> dict[str, Any]:
    """`items` are in the order that was asked for."""
    start = 0
    if after is not None:
        start = next((index + 1 for index, item in enumerate(items) if item["id"] == after), 0)
        if not start:
            raise NotFoundError(f"There is no item {after[:200]!r}.", param="after")
    data = items[start : start + limit]
    first = data[0]["id"] if data else ""
    last = data[-1]["id"] if data else ""
    return {"object": "list", "data": data, "first_id": first, "last_id": last, "has_more": len(items) > start + limit}
