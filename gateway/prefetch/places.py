"""Where a value stands in a conversation, said without the value: a path in a call, or the shape of a word."""

import re
import zlib
from collections.abc import Iterator
from itertools import islice
from typing import Any, NamedTuple

import msgspec

from gateway.common.lazy import lazy
from gateway.core.encoding import canonical
from gateway.formatters.text import as_structure

USER = ""
"""The source of a user's message. Any other source is a tool's name."""

Step = int | str
"""The checksum of a key, or one of the three below. A key may itself be a value, such as a customer's name, and 16 bits
tell the fields of an object apart without saying what any is."""
ANY_ITEM = "[]"
ANY_FIELD = "*"
KEYS = "keys"

MOST_ITEMS = 32
"""Of a list or a text's matching words. Of an object, four times as many fields are read."""
_MOST_VALUES = 1000  # looked at in one search of one sighting
_DEEPEST = 10
_TEXT_CHARS = 8000
_JSON_CHARS = 256_000
_VALUE_CHARS = 200

_WORD = re.compile(r"#?[A-Za-z0-9]+(?:[-_.@+][A-Za-z0-9]+)*")
_FIELD_NAME = re.compile(r"[@$]?[A-Za-z_][A-Za-z_ -]*\d?")
_PREFIX = re.compile(r"#?[A-Za-z]{1,8}(?=[-_]?\d{2,}$)")
_RUNS = re.compile(r"(.)\1+")
_CLASSES = str.maketrans(
    "abcdefghijklmnopqrstuvwxyzABCDEFGHIJKLMNOPQRSTUVWXYZ0123456789", "a" * 26 + "A" * 26 + "9" * 10
)
_NO_CLASSES = str.maketrans("", "", "aA9")


class ValuePlace(msgspec.Struct, frozen=True, array_like=True):
    source: str
    path: tuple[Step, ...]
    shape: str | None = None
    """Set where the value is a word of the text at that path, and not the whole of it."""


class Occurrence(NamedTuple):
    text: str
    trail: tuple[int, ...]
    """The position taken at each step of the path."""


class Sighting(msgspec.Struct, dict=True):
    """A user's message, or a call with its result."""

    source: str
    data: Any
    """The message's text, or the result's data. None where it may not be used."""
    arguments: Any = None
    may_reuse_arguments: bool = True
    is_write: bool = False
    effort: int = 0
    """The values that have been looked at in following paths."""
    _found: dict[ValuePlace, list[Occurrence]] = {}

    def at(self, place: ValuePlace) -> list[Occurrence]:
        if place.source != self.source:
            return []
        if place not in self._found:
            found = self._follow(place.path)
            if place.shape:
                found = self._words_of_shape(found, place.shape)
            self._found[place] = list(islice((each for each in found if len(each.text) <= _VALUE_CHARS), MOST_ITEMS))
        return self._found[place]

    def places_of(self, text: str) -> list[ValuePlace]:
        """Where it is the whole value first, and then where it is a word."""
        whole = []
        within = []
        for path, value in self.values:
            if value == text and self.source != USER:
                whole.append(ValuePlace(self.source, path))
            elif text in value and text in _words(value):
                within.append(ValuePlace(self.source, path, shape_of(text)))
        return list(dict.fromkeys(whole or within))

    def _follow(self, path: tuple[Step, ...]) -> Iterator[Occurrence]:
        reached: list[tuple[Any, tuple[int, ...]]] = [(self._content, ())]
        for step in path:
            further = []
            for value, trail in reached[: 2 * MOST_ITEMS]:
                if isinstance(value, (dict, list)):
                    self.effort += min(len(value), 4 * MOST_ITEMS) // 4 + 1
                    further += [(child, (*trail, position)) for position, child in _children(value, step)]
            reached = further
        for value, trail in reached:
            if text := text_of_value(value):
                yield Occurrence(text, trail)

    def _words_of_shape(self, texts: Iterator[Occurrence], shape: str) -> Iterator[Occurrence]:
        room = _TEXT_CHARS
        for text, trail in texts:
            words = dict.fromkeys(_words(text[:room]))
            self.effort += len(words)
            yield from (
                Occurrence(word, (*trail, index)) for index, word in enumerate(words) if shape_of(word) == shape
            )
            room -= len(text)
            if room <= 0:
                return

    @lazy
    def call(self) -> bytes:
        """The arguments, to compare."""
        return canonical(self.arguments)

    @lazy
    def values(self) -> list[tuple[tuple[Step, ...], str]]:
        return list(islice(_walk(self._content, ()), _MOST_VALUES))

    @lazy
    def _content(self) -> Any:
        if self.source == USER:
            return self.data
        data = self.data
        if isinstance(data, str) and len(data) <= _JSON_CHARS:
            data = as_structure(data)
        return {"arguments": self.arguments if self.may_reuse_arguments else None, "result": data}


def text_of_value(value: Any) -> str | None:
    """An id may be a number in one place and a string in another, so values are compared as text."""
    if type(value) is str and value:
        return value
    if type(value) is int:
        return str(value)
    return None


def shape_of(word: str) -> str:
    """Its kinds of character and its punctuation: `9a__` for `mia_li_3668`. With no punctuation, also its length."""
    classes = word.translate(_CLASSES)
    marks = classes.translate(_NO_CLASSES)
    kinds = "".join(kind for kind in "9Aa" if kind in classes)
    return kinds + (marks or f"*{len(word)}")


def variety_of(word: str) -> str:
    """Tells words of one shape apart, as `ORD-12` from `SKU-34`, by the order of their kinds and 6 bits of a prefix."""
    order = _RUNS.sub(r"\1", word.translate(_CLASSES))[:4]
    prefix = _PREFIX.match(word)
    if prefix:
        return f"{order} {_checksum(prefix[0]) % 64}"
    return order


def widened(one: ValuePlace, other: ValuePlace) -> ValuePlace | None:
    """The place that covers both, if they differ only in their keys. So a map by names is learnt from two of them."""
    if one.source != other.source or one.shape != other.shape:
        return None
    if len(one.path) != len(other.path) or one.path[:1] != other.path[:1]:
        return None
    path: list[Step] = []
    for step, other_step in zip(one.path, other.path, strict=True):
        if step == other_step:
            path.append(step)
        elif {step, other_step}.isdisjoint((ANY_ITEM, KEYS)):
            path.append(ANY_FIELD)
        else:
            return None
    return ValuePlace(one.source, tuple(path), one.shape)


def _walk(value: Any, path: tuple[Step, ...]) -> Iterator[tuple[tuple[Step, ...], str]]:
    if len(path) > _DEEPEST:
        return
    if isinstance(value, list):
        for item in value[:MOST_ITEMS]:
            yield from _walk(item, (*path, ANY_ITEM))
    elif isinstance(value, dict):
        for key, item in islice(value.items(), 4 * MOST_ITEMS):
            yield (*path, KEYS), key
            step = _checksum(key) if _FIELD_NAME.fullmatch(key) else ANY_FIELD
            yield from _walk(item, (*path, step))
    else:
        yield path, (text_of_value(value) or "")[:_TEXT_CHARS]


def _children(value: Any, step: Step) -> Iterator[tuple[int, Any]]:
    if isinstance(value, list) and step == ANY_ITEM:
        yield from enumerate(value[:MOST_ITEMS])
    elif isinstance(value, dict) and step != ANY_ITEM:
        for position, (key, item) in enumerate(islice(value.items(), 4 * MOST_ITEMS)):
            if step == KEYS:
                yield position, key
            elif step == ANY_FIELD or step == _checksum(key):
                yield position, item


def _words(text: str) -> Iterator[str]:
    """`#12` may stand for itself or for 12."""
    for word in _WORD.findall(text, 0, _TEXT_CHARS):
        yield word
        if word.startswith("#"):
            yield word[1:]


def _checksum(text: str) -> int:
    return zlib.crc32(text[:_VALUE_CHARS].encode(errors="replace")) & 0xFFFF
