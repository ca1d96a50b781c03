"""Any Python value as strict JSON data.

| value | becomes |
|---|---|
| NaN and the infinities | `"NaN"`, `"Infinity"`, `"-Infinity"` |
| a decimal, or an integer too large for a double | a string of all its digits |
| a date, time or duration | ISO 8601 |
| bytes | `"base64:..."` |
| a set | a sorted list |
| a dataclass, struct, pydantic model or named tuple | an object |
| a key that is not a string | its JSON text |
| a lone surrogate | U+FFFD |
| anything else | its `str` |
"""

import base64
import dataclasses
import math
from collections import UserString
from collections.abc import Iterable, Mapping, Set
from datetime import date, time, timedelta
from decimal import Decimal
from enum import Enum
from functools import singledispatch
from itertools import islice
from typing import Any

import msgspec

from gateway.core.encoding import json_text
from gateway.toolspec import ToolError
from retrieval.types import whole_characters

MAX_DEPTH = 100
MAX_DIGITS = 100_000
MAX_LAZY_ITEMS = 1_000_000
_DOUBLE_BITS = 1023


def plain(value: Any) -> Any:
    """A copy of `value` made only of None, bool, int, finite float, valid str, list, and dict with str keys."""
    return _plain(value, 0)


def _plain(value: Any, depth: int) -> Any:
    kind = type(value)
    if kind is str:
        return value if value.isascii() else whole_characters(value)
    if value is None or kind is bool:
        return value
    if kind is int:
        return value if value.bit_length() <= _DOUBLE_BITS else _digits(value)
    if kind is float:
        return value if math.isfinite(value) else str(Decimal(value))
    if depth >= MAX_DEPTH:
        raise ToolError(f"The result contains itself, or is nested more than {MAX_DEPTH} levels deep.")
    if kind is dict:
        return _object(value, depth + 1)
    if kind is list or kind is tuple:
        return [_plain(item, depth + 1) for item in value]
    if isinstance(value, Enum):
        return _plain(value.value, depth + 1)
    return _plain(_simpler(value), depth + 1)


def _object(value: dict[Any, Any], depth: int) -> dict[str, Any]:
    result: dict[str, Any] = {}
    for key, item in list(value.items()):  # in a thread, the tool's own dict could change meanwhile
        name = _plain(key, depth)
        if type(name) is not str:
            name = json_text(name)
        while name in result:  # 1 beside "1"
            name += "_"
        result[name] = _plain(item, depth)
    return result


def _digits(number: int) -> str:
    if number.bit_length() * math.log10(2) > MAX_DIGITS:
        raise ToolError(f"The result holds a number of more than {MAX_DIGITS:,} digits.")
    return str(Decimal(number))  # str(int) stops at 4,300 digits


@singledispatch
def _simpler(value: Any) -> Any:
    """One step towards JSON. numpy, pandas and pydantic are known by their methods, so that none is imported."""
    if isinstance(value, type):
        return str(value)
    if dataclasses.is_dataclass(value):
        return {field.name: getattr(value, field.name) for field in dataclasses.fields(value)}
    if hasattr(value, "model_dump"):
        return value.model_dump()
    if hasattr(value, "_asdict"):
        return value._asdict()
    if hasattr(value, "columns") and hasattr(value, "to_dict"):
        return value.to_dict("records")
    if hasattr(value, "tolist"):
        lossy = getattr(getattr(value, "dtype", None), "char", "") in ("M", "m", "g", "G")  # times and long doubles
        return (value.astype(str) if lossy else value).tolist()
    if not isinstance(value, Iterable):
        return str(value)
    items = list(islice(value, MAX_LAZY_ITEMS + 1))
    if len(items) > MAX_LAZY_ITEMS:
        raise ToolError(f"The result yields more than {MAX_LAZY_ITEMS:,} items.")
    return items


_simpler.register(str, str.__str__)
_simpler.register(UserString, str)
_simpler.register(int, int)
_simpler.register(float, float)
_simpler.register(Mapping, dict)
_simpler.register(
    timedelta, lambda value: msgspec.to_builtins(timedelta(value.days, value.seconds, value.microseconds))
)


@_simpler.register
def _moment(value: date | time) -> str:
    return value.isoformat()


@_simpler.register
def _binary(value: bytes | bytearray | memoryview) -> str:
    return f"base64:{base64.b64encode(bytes(value)).decode()}"


@_simpler.register
def _decimal(value: Decimal) -> str:
    return format(value, "f") if abs(value.adjusted()) < 100 else str(value)


@_simpler.register(Set)
def _set(value: Set[Any]) -> list[Any]:
    try:
        return sorted(value)
    except TypeError:
        return sorted(value, key=repr)


@_simpler.register
def _struct(value: msgspec.Struct) -> dict[str, Any]:
    return {name: item for name, item in msgspec.structs.asdict(value).items() if item is not msgspec.UNSET}
