"""Lists of names and globs, as keys, agents, sessions and requests use them.

The syntax is that of `fnmatch`: `*`, `?`, `[a-z]` and `[!a-z]`. The matching is not, because callers write globs, and
`fnmatch` turns one into a regular expression that can take seconds to compile.
"""

import re
import threading
from collections import defaultdict
from collections.abc import Collection, Iterable

from cachetools import LRUCache, cached

MAX_NAME_CHARS = 1024
"""A longer name matches only itself and `*`."""

_STEP = re.compile(r"\[!?+\]?+[^\]]*+\]|.", re.DOTALL)  # a set, or one character. A set's first `]` does not end it.
_MEMBER = re.compile(r"(.)(?:-(.))?", re.DOTALL)  # of a set: a character, or a range
_REMEMBERED_NAMES = 2048
_REMEMBERED_CHARACTERS = 128
_CACHED_GLOB_CHARS = 600_000
_ONE = ord("1")


def matches(patterns: Collection[str] | None, name: str) -> bool:
    """Null is no restriction, and an empty list matches nothing."""
    if patterns is None or name in patterns or "*" in patterns:
        return True
    if not is_glob("".join(patterns)) or len(name) > MAX_NAME_CHARS:
        return False
    return _automaton(tuple(patterns)).accepts(name)


def matching(patterns: Collection[str], names: list[str]) -> list[str]:
    """Those of the names that match. The globs are looked up once for all of them."""
    if "*" in patterns:
        return names
    if not is_glob("".join(patterns)):
        return list(filter(patterns.__contains__, names))
    accepts = _automaton(tuple(patterns)).accepts
    return [name for name in names if name in patterns or (len(name) <= MAX_NAME_CHARS and accepts(name))]


def is_glob(pattern: str) -> bool:
    return "*" in pattern or "?" in pattern or "[" in pattern


class _Automaton:
    """Follows all the globs of a list at once, and reads each character of a name once (the Shift-And algorithm).

    Each glob has a bit for its start, and then a bit for each of its steps: a character, a `?` or a set. A bit is on
    while the glob, up to that step, matches what has been read. A `*` keeps the bit before it on.
    """

    def __init__(self, patterns: tuple[str, ...]) -> None:
        self.weight = 1000 + sum(map(len, patterns))
        self._literals: dict[str, list[int]] = defaultdict(list)
        self._ranges: list[tuple[str, str, int]] = []
        self._masks: dict[str, int] = {}
        self._answers: dict[str, bool] = {}
        starts = []
        stars = []
        inverted = []
        ends = []
        bit = 0
        for glob in filter(is_glob, patterns):
            starts.append(bit)
            for step in _STEP.findall(glob):
                if step == "*":
                    stars.append(bit)
                    continue
                bit += 1
                if step == "?":
                    inverted.append(bit)  # any character is one that is not in an empty set
                elif len(step) == 1:
                    self._literals[step].append(bit)
                elif step[1] == "!":
                    inverted.append(bit)
                    self._add_set(step[2:-1], bit)
                else:
                    self._add_set(step[1:-1], bit)
            ends.append(bit)
            bit += 1
        self._width = bit + 1
        self._starts, self._stars, self._inverted, self._ends = map(self._number, (starts, stars, inverted, ends))

    def accepts(self, name: str) -> bool:
        if (answer := self._answers.get(name)) is not None:
            return answer
        state = self._starts
        for character in name:
            if not state:
                break
            state = ((state << 1) & self._steps_that_take(character)) | (state & self._stars)
        answer = bool(state & self._ends)
        if len(self._answers) < _REMEMBERED_NAMES and len(name) <= 64:  # as long as a tool's can be
            self._answers[name] = answer
        return answer

    def _add_set(self, members: str, bit: int) -> None:
        for low, high in _MEMBER.findall(members):
            if high:
                self._ranges.append((low, high, bit))
            else:
                self._literals[low].append(bit)

    def _steps_that_take(self, character: str) -> int:
        if (mask := self._masks.get(character)) is None:
            in_range = [bit for low, high, bit in self._ranges if low <= character <= high]
            mask = self._number([*self._literals.get(character, ()), *in_range]) ^ self._inverted
            if len(self._masks) < _REMEMBERED_CHARACTERS:
                self._masks[character] = mask
        return mask

    def _number(self, bits: Iterable[int]) -> int:
        """Written as binary digits, since setting a bit of a long integer copies all of it."""
        digits = bytearray(b"0" * self._width)
        for bit in bits:
            digits[bit] = _ONE
        return int(digits[::-1], 2)


@cached(LRUCache(_CACHED_GLOB_CHARS, getsizeof=lambda held: held.weight), key=tuple, lock=threading.Lock())
def _automaton(patterns: tuple[str, ...]) -> _Automaton:
    return _Automaton(patterns)
