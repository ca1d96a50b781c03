"""OpenAPI's ways of writing a value into a path, a query or a header."""

import re
from collections.abc import Callable, Iterator
from typing import Any
from urllib.parse import quote, unquote

from gateway.core.encoding import text_or_json

BY_PLACE = {
    "path": ("simple", "label", "matrix"),
    "query": ("form", "spaceDelimited", "pipeDelimited", "tabDelimited", "deepObject"),
    "header": ("simple",),
}
"""The first is the default."""

_DELIMITERS = {"spaceDelimited": "%20", "pipeDelimited": "%7C", "tabDelimited": "%09"}
_HARMLESS_IN_A_VALUE = re.compile("%(2F|3A|3F|40|21|24|27|28|29|2A|2C|5B|5D)")
"""Reserved characters, less those that could begin another parameter or end the query."""


def text(value: Any) -> str:
    if isinstance(value, float) and value.is_integer():  # JSON Schema takes 5.0 for an integer, and servers do not
        value = int(value)
    return text_or_json(value)


def escaped(value: Any) -> str:
    return quote(text(value), safe="")


def with_reserved(pair: str) -> str:
    return _HARMLESS_IN_A_VALUE.sub(lambda escape: unquote(escape[0]), pair)


def simple(value: Any, explode: bool, write: Callable[[Any], str] = escaped, between: str = ",") -> str:
    if isinstance(value, dict):
        return between.join(f"{write(key)}{'=' if explode else between}{write(item)}" for key, item in value.items())
    return between.join(map(write, value)) if isinstance(value, list) else write(value)


def in_path(name: str, value: Any, style: str, explode: bool, lost: list[str]) -> str:
    if style == "label":
        return "." + simple(value, explode, between="." if explode else ",")
    if style == "matrix":
        return "".join(f";{pair}" for pair in in_query(name, value, "form", explode, lost))
    return simple(value, explode)


def in_query(name: str, value: Any, style: str, explode: bool, lost: list[str]) -> Iterator[str]:
    """Each `name=value`. The names of the parts that leave no trace in them are added to `lost`."""
    if value is None or value in ([], {}):
        lost.append(name)
    elif style == "deepObject" and isinstance(value, dict | list):
        for key, item in value.items() if isinstance(value, dict) else enumerate(value):
            yield from in_query(f"{name}[{key}]", item, style, explode, lost)
    elif explode and isinstance(value, dict):
        for key, item in value.items():
            yield from in_query(key, item, style if isinstance(item, list) else "deepObject", explode, lost)
    elif explode:
        for item in value if isinstance(value, list) else [value]:
            yield f"{escaped(name)}={escaped(item)}"
    else:
        yield f"{escaped(name)}={simple(value, False, between=_DELIMITERS.get(style, ','))}"
