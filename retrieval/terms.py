"""Turns text into the terms of the keyword index: English stems, and Chinese characters and their pairs."""

import re
import unicodedata
from collections import Counter

import Stemmer  # type: ignore[import-not-found]

_UNSPACED = "\u0e00-\u0e7f\u3040-\u30ff\u3400-\u9fff\uac00-\ud7af\U00020000-\U0003134f"  # Thai, kana, Han, Hangul
_RUNS = re.compile(rf"([{_UNSPACED}]+)|([^\W_{_UNSPACED}]+)")
_ACCENTS = re.compile("[\u0300-\u036f]")
STOP_WORDS = frozenset(
    """a about also am an and any are as at be been being both but by can could did do does each for from had has have
    he her here him his how i if in into is it its me my no nor not of on or our s she should so some such t than that
    the their them then there these they this those to us was we were what when where which while who whom whose why
    will with would you your""".split()  # noqa: SIM905
)
_FOREIGN_WORDS = frozenset(
    """das dem den der die ein eine ist mit nicht und von avec dans des est et la le les pour que une del el los las
    para por una che di il não os uma een het van och att""".split()  # noqa: SIM905
)


def _runs(text: str) -> list[tuple[str, str]]:
    """Each run of an unspaced script, or else a word, with case, width and accents folded."""
    return _RUNS.findall(unicodedata.normalize("NFC", _ACCENTS.sub("", unicodedata.normalize("NFKD", text))).casefold())


def _pairs(run: str) -> list[str]:
    return [run[at : at + 2] for at in range(len(run) - 1)]


def terms(text: str) -> list[str]:
    runs = _runs(text)
    # A stemmer must not be shared between threads, and a new one costs less than a word.
    found: list[str] = Stemmer.Stemmer("english", 0).stemWords([w for _, w in runs if w and w not in STOP_WORDS])
    for run, _ in runs:
        if run:
            found += [*run, *_pairs(run)]
    return found


def keywords(text: str, count: int = 8) -> list[str]:
    """The words, or pairs of characters, that a text repeats most."""
    counts: Counter[str] = Counter()
    for run, word in _runs(text):
        if run:
            counts.update(pair for pair in _pairs(run) if not set(pair) & set("的了是在和与也就都而及或这那"))
        elif len(word) > 2 and word not in STOP_WORDS and not word.isdigit():
            counts[word] += 1
    return [word for word, _ in counts.most_common(count)]


def may_be_english(text: str) -> bool:
    """False for a text that is largely in another script, or has more of other languages' small words than ours."""
    sample = text[:2000].casefold()
    letters = re.findall(r"[^\W\d_]", sample)
    words = re.findall(r"\w+", sample)
    foreign, english = (sum(word in known for word in words) for known in (_FOREIGN_WORDS, STOP_WORDS))
    return sum(letter.isascii() for letter in letters) >= 0.7 * len(letters) and foreign <= max(english, 2)
