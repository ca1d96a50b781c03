"""Tells English from other languages. A text that gives too little to go by, such as a code or a name, is neither."""

import math
import re
import threading
from typing import Literal

from retrieval.terms import UNSPACED

Language = Literal["english", "other", "unclear"]

_PIECE_CHARS = 500
_PIECES = 24
"""A long document is judged by so many pieces, spread evenly."""
_LETTER = re.compile(r"[^\W\d_]")
_LATIN = re.compile("[a-zA-Z\u00c0-\u024f\u1e00-\u1eff]")
_UNSPACED_LETTER = re.compile(f"[{UNSPACED}]")
_MIN_OTHER_SCRIPT = 0.15
"""Of the letters. It is low, since a Chinese manual may be mostly code."""
_ENGLISH_WORDS = frozenset(
    """and are been can could does from has have how its not should than that the their there these they this were
    what when where which who why with would you your""".split()  # noqa: SIM905
)
"""Small words that are rare in other languages. They settle most English prose without the identifier's model."""
_MIN_ENGLISH_WORDS = 0.06
_MIN_LEAD = 4
"""Over English, in log-likelihood per root of the length. Names and jargon give other languages a smaller lead."""
_NOT_SPOKEN = ("la", "zxx")
"""The identifier's labels for Latin, which it sees in science, and for text in no language."""
_identifying = threading.Lock()


def is_foreign(document: str) -> bool:
    """Whether enough of a document is in another language that an English model would misread it."""
    step = max(_PIECE_CHARS, len(document) // _PIECES)
    pieces = [document[start : start + _PIECE_CHARS] for start in range(0, len(document), step)]
    if _is_in_another_script("".join(pieces)):
        return True
    foreign = sum(len(piece) for piece in pieces if _latin_language(piece) == "other")
    return 3 * foreign > sum(map(len, pieces))


def language_of(query: str) -> Language:
    if _is_in_another_script(query):
        return "other"
    return _latin_language(query)


def _is_in_another_script(text: str) -> bool:
    if text.isascii():
        return False
    latin = len(_LATIN.findall(text))
    other = len(_LETTER.findall(text)) - latin
    if other <= 1 and latin:  # a symbol, as in "5 μm"
        return False
    other += 2 * len(_UNSPACED_LETTER.findall(text))  # each says as much as three letters
    return other > _MIN_OTHER_SCRIPT * (latin + other)


def _latin_language(text: str) -> Language:
    words = re.findall(r"[^\W\d_]+", text.casefold())
    if not words:
        return "unclear"
    if sum(word in _ENGLISH_WORDS for word in words) >= _MIN_ENGLISH_WORDS * len(words):
        return "english"
    with _identifying:  # its first call loads the model
        import py3langid  # type: ignore[import-untyped]

        scores = dict(py3langid.rank(text))
    best = next(iter(scores))
    if best == "en":
        return "english"
    lead = (scores[best] - scores["en"]) / math.sqrt(len(text))
    if lead >= _MIN_LEAD and best not in _NOT_SPOKEN:
        return "other"
    return "unclear"
