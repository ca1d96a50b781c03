"""Names and values, as a person is to read them."""

import re
import unicodedata
from collections.abc import Iterable
from difflib import get_close_matches

HUMP = re.compile(r"(?<=[a-z0-9])(?=[A-Z])|(?<=[A-Z])(?=[A-Z][a-z]{2})")
_BETWEEN_WORDS = re.compile(rf"[\s_-]+|{HUMP.pattern}")
_UNSEEN = ("Cc", "Cf", "Zl", "Zp")


def in_words(name: str) -> str:
    """`refundOrder` and `refund_order` are both "Refund order". An acronym stays as it is."""
    words = [word if word.isupper() else word.lower() for word in _BETWEEN_WORDS.split(name) if word]
    text = " ".join(words) or name
    return text[:1].upper() + text[1:]


def spelt_out(text: str) -> str:
    """With its invisible characters as escapes: whoever agrees to a call must see all that it holds."""
    unseen = {each for each in set(text) - {"\n", "\t"} if unicodedata.category(each) in _UNSEEN}
    return text.translate({ord(each): ascii(each)[1:-1] for each in unseen})


def did_you_mean(name: str, known: Iterable[str]) -> str:
    """A sentence to add to an error, with a space before it. Empty if no known name is near."""
    nearest = get_close_matches(name, list(known), n=1)
    return f" Did you mean {nearest[0]}?" if nearest else ""
