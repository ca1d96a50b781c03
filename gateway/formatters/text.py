"""Text as a result. It reaches the model as it is, and where it is JSON, once and compact."""

import re
from typing import Any

import msgspec

from gateway.core.encoding import json_text

_PLAIN = msgspec.json.Decoder()
_EXACT = msgspec.json.Decoder(float_hook=msgspec.Raw)  # so that 1.10 keeps its digits
_OPENING = re.compile(r'(?:\[\s*)?\{\s*"|\[\s*"')  # of JSON that has quotes to escape
_WRAPPERS = ("result", "content")


def compact(text: str) -> str:
    """Blank text is quoted, since some providers refuse an empty message."""
    data = _read(text, _EXACT)
    if isinstance(data, str) and data.strip():
        return text
    return json_text(data)


def error_fields(message: str) -> dict[str, Any]:
    """JSON that ends the message stands beside it as `details`, where its quotes need no escapes."""
    opening = _OPENING.search(message)
    if opening is None:
        return {"error": message}
    details = _read(message[opening.start() :], _EXACT)
    if isinstance(details, str):
        return {"error": message}
    return {"error": message[: opening.start()].strip() or "The tool failed.", "details": details}


def as_structure(data: Any) -> Any:
    """The object or the list that JSON text stands for. Any other data is returned as it is."""
    if isinstance(data, str):
        return _read(data, _PLAIN)
    return data


def unwrapped(data: Any) -> Any:
    """An MCP server's structured content must be an object, so servers put a tool's text into one of a single field."""
    if isinstance(data, dict) and len(data) == 1:
        [(name, value)] = data.items()
        if name in _WRAPPERS and isinstance(value, str):
            return value
    return data


def _read(text: str, decoder: "msgspec.json.Decoder[Any]") -> Any:
    """An MCP server may send a list as a block for each item, and those are joined by empty lines."""
    if not text.lstrip().startswith(("{", "[")):
        return text
    try:
        return decoder.decode(text)
    except (ValueError, RecursionError):
        pass
    try:
        return [decoder.decode(block) for block in text.split("\n\n")]
    except (ValueError, RecursionError):
        return text
