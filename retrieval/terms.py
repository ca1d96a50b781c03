"""Turns text into the terms of the keyword index: English stems, and Chinese characters and their pairs."""

import re
import unicodedata
from collections import Counter
from functools import lru_cache

import snowballstemmer  # type: ignore[import-untyped]

UNSPACED = "\u0e00-\u0e7f\u3040-\u30ff\u3400-\u9fff\uac00-\ud7af\U00020000-\U0003134f"  # Thai, kana, Han, Hangul
_RUNS = re.compile(rf"([{UNSPACED}]+)|([^\W_{UNSPACED}]+)")
_ACCENTS = re.compile("[\u0300-\u036f]")
STOP_WORDS = frozenset(
    """a about also am an and any are as at be been being both but by can could did do does each for from had has have
    he her here him his how i if in into is it its me my no nor not of on or our s she should so some such t than that
    the their them then there these they this those to us was we were what when where which while who whom whose why
    will with would you your""".split()  # noqa: SIM905
)
_LONGEST_KEPT = 40
_SMALL_CHARACTERS = frozenset("的了是在和与也就都而及或这那")


def _runs(text: str) -> list[tuple[str, str]]:
    """Each run of an unspaced script, or else a word, with case, width and accents folded."""
    return _RUNS.findall(unicodedata.normalize("NFC", _ACCENTS.sub("", unicodedata.normalize("NFKD", text))).casefold())


def _pairs(run: str) -> list[str]:
    return [run[at : at + 2] for at in range(len(run) - 1)]


@lru_cache(20_000)
def _stem(word: str) -> str:
    """A stemmer must not be shared between threads. With the `rag` extra, it is PyStemmer's faster one."""
    return str(snowballstemmer.stemmer("english").stemWord(word))


def terms(text: str) -> list[str]:
    runs = _runs(text)
    words = [word for _, word in runs if word and word not in STOP_WORDS]
    found = [_stem(word) if len(word) <= _LONGEST_KEPT else _stem.__wrapped__(word) for word in words]
    for run, _ in runs:
        if run:
            found += [*run, *_pairs(run)]
    return found


def keywords(text: str, count: int = 8) -> list[str]:
    """The words, or pairs of characters, that a text repeats most."""
    counts: Counter[str] = Counter()
    for run, word in _runs(text):
        if run:
            counts.update(pair for pair in _pairs(run) if not set(pair) & _SMALL_CHARACTERS)
        elif len(word) > 2 and word not in STOP_WORDS and not word.isdigit():
            counts[word] += 1
    return [word for word, _ in counts.most_common(count)]


def word_terms(text: str) -> list[str]:
    """The terms that may each be a word, once each. In an unspaced script those are pairs of characters."""
    found = [term for term in terms(text) if len(term) > 1 or not re.match(f"[{UNSPACED}]", term)]
    return [term for term in dict.fromkeys(found) if not set(term) & _SMALL_CHARACTERS]
