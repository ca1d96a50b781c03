"""Names and values, as a person is to read them."""

import re
import unicodedata

_BETWEEN_WORDS = re.compile(r"[\s_-]+|(?<=[a-z0-9])(?=[A-Z])|(?<=[A-Z])(?=[A-Z][a-z]{2})")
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
