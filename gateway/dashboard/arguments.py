"""A call's arguments, laid out for the person who must judge them."""

from collections.abc import Iterator
from contextlib import suppress
from typing import Any

import msgspec

from gateway.common.words import spelt_out
from gateway.dashboard.figures import pretty


def labelled_parts(value: Any, label: str = "") -> Iterator[tuple[str, str]]:
    """Arguments are one piece of JSON, unless they hold code or other text of several lines. Then each is a part."""
    if not _has_lines(value):
        yield spelt_out(label), pretty(value)
    elif isinstance(value, str):
        yield spelt_out(label), spelt_out(value)
    else:
        for name, each in value.items() if isinstance(value, dict) else enumerate(value):
            yield from labelled_parts(each, f"{label}.{name}" if label else str(name))


def gist(value: Any) -> str:
    """The parts on one line."""
    return " ".join(word for _, text in labelled_parts(value) for word in text.split())


def as_data(text: Any) -> Any:
    """What a text of JSON holds, where that has several lines to show. Otherwise the text itself."""
    if isinstance(text, str) and text.startswith(("{", "[")):
        with suppress(msgspec.DecodeError, RecursionError, UnicodeError):
            data = msgspec.json.decode(text)
            if _has_lines(data):
                return data
    return text


def _has_lines(value: Any) -> bool:
    if isinstance(value, dict | list):
        return any(map(_has_lines, value.values() if isinstance(value, dict) else value))
    return isinstance(value, str) and "\n" in value
