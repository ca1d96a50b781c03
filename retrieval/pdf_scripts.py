"""The superscripts and subscripts of a PDF's page. A PDF does not mark them: they are smaller, and off the baseline."""

import ctypes
import math
from collections.abc import Iterator
from typing import Any, NamedTuple

from pypdfium2 import raw  # type: ignore[import-untyped]

from retrieval.reading import shifted

_LONGEST = 24
"""More characters than this are a line of small print, such as the one beside a large initial."""
_CJK = "\u2e80"
"""From here on, characters that differ in size and height are ruby, or the text that OCR has laid over a scan."""


class _Letter(NamedTuple):
    at: int
    text: str
    x: float
    y: float


def scripts(typed: Any) -> dict[int, str]:
    """What to write in place of the page's characters, by their index."""
    letters = list(_letters(typed))
    replacements: dict[int, str] = {}
    base = 0
    position = 1
    while position < len(letters):
        previous = letters[position - 1]
        letter = letters[position]
        run: list[_Letter] = []
        if letter.y != letters[base].y:
            run = _script(typed, letters[base], previous, letters[position : position + _LONGEST + 1])
        if run:
            text = " ".join(typed.get_text_range(letter.at, run[-1].at - letter.at + 1).split())
            replacements |= dict.fromkeys(range(previous.at + 1, run[-1].at + 1), "")
            replacements[letter.at] = shifted(text, up=_offset(typed, letters[base], letter)[1] > 0)
            position += len(run)
            continue
        if base < position - 1:
            replacements |= _without_false_break(typed, letters[base], previous, letter)
        base = position
        position += 1
    return replacements


def _letters(typed: Any) -> Iterator[_Letter]:
    handle = typed.raw
    x = ctypes.c_double()
    y = ctypes.c_double()
    for at in range(typed.count_chars()):
        text = chr(min(raw.FPDFText_GetUnicode(handle, at), 0x10FFFF))
        if not text.isspace():
            raw.FPDFText_GetCharOrigin(handle, at, x, y)
            yield _Letter(at, text, x.value, y.value)


def _script(typed: Any, base: _Letter, previous: _Letter, following: list[_Letter]) -> list[_Letter]:
    """The first of `following`, as far as they are one superscript or subscript of `base`.

    `previous` is `base`, or the end of its other script, as in SO₄²⁻.
    """
    if " " in _between(typed, previous, following[0]):
        return []
    run: list[_Letter] = []
    reached = _offset(typed, base, previous)[0]
    level = _offset(typed, base, following[0])[1]
    if not (0.15 < level < 0.7 or -0.4 < level < -0.07):
        return []
    for letter in following:
        along, up = _offset(typed, base, letter)
        is_next = 0 < along < reached + 1.3 and abs(up - level) < 0.05
        is_small = 0.45 < _size(typed, letter) / _size(typed, base) < 0.87
        if not (is_next and is_small and letter.text < _CJK):
            break
        run.append(letter)
        reached = along
    return run if len(run) <= _LONGEST else []


def _without_false_break(typed: Any, base: _Letter, last: _Letter, following: _Letter) -> dict[int, str]:
    """PDFium may take the return to the baseline for a new line."""
    if "\n" not in _between(typed, last, following) or abs(_offset(typed, base, following)[1]) > 0.05:
        return {}
    replacements = dict.fromkeys(range(last.at + 1, following.at), "")
    left, bottom, right, top = typed.get_charbox(last.at, loose=True)
    next_left, next_bottom, next_right, next_top = typed.get_charbox(following.at, loose=True)
    gap = max(next_left - right, left - next_right, next_bottom - top, bottom - next_top)
    if gap > 0.15 * _size(typed, base):
        replacements[last.at + 1] = " "
    return replacements


def _between(typed: Any, first: _Letter, second: _Letter) -> str:
    return "".join(chr(raw.FPDFText_GetUnicode(typed.raw, at)) for at in range(first.at + 1, second.at))


def _offset(typed: Any, base: _Letter, letter: _Letter) -> tuple[float, float]:
    """How far `letter` is along the line of `base`, and above it, in units of the font size of `base`."""
    size = _size(typed, base)
    if not size:
        return 0, 0
    matrix = _matrix(typed, base)
    angle = math.atan2(matrix.b, matrix.a)
    x = (letter.x - base.x) / size
    y = (letter.y - base.y) / size
    return x * math.cos(angle) + y * math.sin(angle), y * math.cos(angle) - x * math.sin(angle)


def _size(typed: Any, letter: _Letter) -> float:
    """As it is printed: many files set a size of 1, and scale it."""
    matrix = _matrix(typed, letter)
    return abs(float(raw.FPDFText_GetFontSize(typed.raw, letter.at))) * math.hypot(matrix.c, matrix.d)


def _matrix(typed: Any, letter: _Letter) -> Any:
    matrix = raw.FS_MATRIX()
    raw.FPDFText_GetMatrix(typed.raw, letter.at, matrix)
    return matrix
