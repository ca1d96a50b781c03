"""Reading JSON. msgspec reads it all: a client's with errors that name the field, and others' once it is repaired."""

import codecs
import gc
import json
import re
from collections.abc import Iterator
from contextlib import suppress
from typing import Any, TypeVar

import msgspec

from gateway.errors import BadRequestError, TooLargeError

T = TypeVar("T")

_SMALL_ENOUGH_TO_BUILD = 1 << 20
_PIECE_BYTES = 1 << 18
_BRACES_AS_BRACKETS = bytes.maketrans(b"{}", b"[]")
_HALF_CHARACTER = re.compile(
    rb"\\u(?:d[89ab][0-9a-f]{2}(?!\\ud[c-f])|(?<!\\ud[89ab]..\\u)d[c-f][0-9a-f]{2})", re.IGNORECASE
)
_NOT_STRUCTURE = bytes(set(range(256)) - set(b'[]{}",'))


def nests_deeper(document: bytes, limit: int) -> bool:
    """Whether JSON nests more than `limit` levels. Every request passes here, so no loop runs for each value."""
    if len(document) <= _SMALL_ENOUGH_TO_BUILD:
        if len(document) - len(document.replace(b"[", b"").replace(b"{", b"")) <= limit:  # far quicker than `count`
            return False
        with suppress(ValueError, RecursionError):
            return _values_nest_deeper([msgspec.json.decode(document)], limit)
    return _brackets_nest_deeper(b"".join(_punctuation(document)), limit)


def _values_nest_deeper(level: list[Any], limit: int) -> bool:
    for _ in range(limit):
        if not (level := gc.get_referents(*level)):  # all that these lists and dicts hold
            return False
    return any(isinstance(value, list | dict) for value in level)


def _punctuation(document: bytes) -> Iterator[bytes]:
    """The brackets and commas outside strings, with braces as brackets. It goes piece by piece, since one operation on
    a whole large document would keep the interpreter from every other thread."""
    start = in_string = 0
    while start < len(document):
        piece = document[start : start + _PIECE_BYTES].replace(b"\\\\", b"")
        start += _PIECE_BYTES + piece.endswith(b"\\")  # past a character that the piece's last byte escapes
        skeleton = piece.replace(b'\\"', b"").translate(_BRACES_AS_BRACKETS, _NOT_STRUCTURE)
        between_quotes = skeleton.replace(b'""', b"").split(b'"')
        yield b"".join(between_quotes[in_string::2])
        in_string = (in_string + len(between_quotes) - 1) % 2


def _brackets_nest_deeper(punctuation: bytes, limit: int) -> bool:
    """Slower, but it builds no objects, which could take thirty times a document's size."""
    brackets = punctuation.replace(b",", b"")
    if b"[" * (limit + 1) in brackets:
        return True
    for _ in range(limit):  # each pass peels off the innermost level
        if b"[]" not in brackets:
            return False
        brackets = brackets.replace(b"[]", b"")
    return b"[]" in brackets


def check_body(body: bytes, max_depth: int, max_values: int | None = None) -> None:
    """Refuse what the JSON decoder would skip over, or choke on."""
    if max_values is not None and len(body) > max_values:
        too_deep = _brackets_nest_deeper(_counted_punctuation(body, max_values), max_depth)
    else:
        too_deep = nests_deeper(body, max_depth)
    if too_deep:
        raise BadRequestError(f"The body nests deeper than {max_depth} levels (limits.json_depth).", code="too_deep")
    if not body.isascii():
        _check_utf8(body)


def _counted_punctuation(body: bytes, max_values: int) -> bytes:
    pieces = []
    values = 0
    for piece in _punctuation(body):
        pieces.append(piece)
        values += len(piece) - piece.count(b"]")  # a comma or an opening bracket comes before each
        if values > max_values:
            raise TooLargeError(f"The body has more than {max_values} JSON values (limits.json_values).")
    return b"".join(pieces)


def _check_utf8(body: bytes) -> None:
    start = 0
    while start < len(body):
        end = start + _PIECE_BYTES
        try:
            start += codecs.utf_8_decode(body[start:end], "strict", end >= len(body))[1]
        except UnicodeDecodeError as error:
            raise BadRequestError(f"The body is not UTF-8 (byte {start + error.start}).", code="invalid_json") from None


def decode(body: bytes | msgspec.Raw, decoder: "msgspec.json.Decoder[T]", within: str = "") -> T:
    try:
        return decoder.decode(body)
    except msgspec.ValidationError as error:
        raise invalid(error, within) from None
    except msgspec.DecodeError as error:
        problem = str(error)
    mended = without_half_characters(bytes(body))
    if mended != bytes(body):
        return decode(mended, decoder, within)
    raise BadRequestError(f"The body is not valid JSON: {problem}.", code="invalid_json")


def without_half_characters(document: bytes) -> bytes:
    """A program that cuts text in UTF-16 can write half of an emoji. That becomes the replacement character."""
    masked = document.replace(b"\\\\", b"\xff")  # an escaped backslash begins no escape; UTF-8 has no such byte
    return _HALF_CHARACTER.sub(rb"\\ufffd", masked).replace(b"\xff", b"\\\\")


def repaired(text: str, *, quotes_nan: bool = False) -> str:
    """JSON as models and servers write it, made strict. Text that has any other fault comes back as it is.

    They leave line breaks bare inside a string, and write half characters. With `quotes_nan`, NaN and Infinity become
    strings.
    """
    try:
        value = json.loads(text, strict=False, parse_constant=str if quotes_nan else None)
        escaped = json.dumps(value, allow_nan=False).encode()
        return msgspec.json.encode(msgspec.json.decode(without_half_characters(escaped))).decode()
    except (ValueError, RecursionError):
        return text


def as_data(text: str) -> Any:
    """JSON that a server or a database wrote as data, and any other text as it is."""
    with suppress(ValueError, RecursionError):
        return msgspec.json.decode(text)
    with suppress(ValueError, RecursionError):
        return msgspec.json.decode(repaired(text, quotes_nan=True))
    return text


def convert(value: Any, to: type[T], within: str = "") -> T:
    try:
        return msgspec.convert(value, to)
    except msgspec.ValidationError as error:
        raise invalid(error, within) from None


def invalid(error: msgspec.ValidationError, within: str = "") -> BadRequestError:
    field, problem = explain(error, within)
    return BadRequestError(f"{field or 'The body'} {problem}.", param=field or None, code="invalid_value")


def explain(error: msgspec.ValidationError, within: str = "") -> tuple[str, str]:
    """The path of the field that failed validation, and the rest of a sentence that begins with it."""
    problem, _, location = str(error).partition(" - at `")
    path = within + location.rpartition("$")[2].rstrip("`")
    if named := re.fullmatch(r"Object (missing required|contains unknown) field `(.*)`", problem, re.DOTALL):
        path += f".{named[2][:100]}"
        problem = "is missing" if named[1].startswith("missing") else "is not a known field"
    else:
        problem = f"is not valid: {problem[:1].lower()}{problem[1:300]}"
    return path.lstrip("."), problem
