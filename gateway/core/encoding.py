"""Writing JSON, and naming data by it."""

import hashlib
from typing import Any

import msgspec


def json_text(value: Any) -> str:
    return msgspec.json.encode(value).decode()


def text_or_json(value: Any) -> str:
    """Text as it is, and anything else as JSON."""
    return value if isinstance(value, str) else json_text(value)


def canonical(value: Any) -> bytes:
    """The same for equal data, whatever the order of its keys. It is for comparing and hashing."""
    return msgspec.json.encode(value, order="sorted")


def json_digest(value: Any) -> str:
    """A short name for data, with its keys in the order that they have. These are stored, so it must never change."""
    return hashlib.sha256(msgspec.json.encode(value)).hexdigest()[:32]
