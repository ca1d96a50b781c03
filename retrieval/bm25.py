"""BM25, for passages and for tools. A term's score in a text is its `rarity` times its `weight` there.

`sparse_passage` and `sparse_query` give the weights as vectors, for a Qdrant server to multiply.
"""

import math
import zlib
from collections import Counter

K1 = 1.5
B = 0.75
TYPICAL_LENGTH = 150
"""In terms. A stored weight cannot follow the mean length of passages, so this stands for it."""


def rarity(holders: int, texts: int) -> float:
    """Lucene's IDF, which stays positive. That of rank-bm25 is 0 or less for a term in half of the texts."""
    return math.log(1 + (texts - holders + 0.5) / (holders + 0.5))


def worth(length: int, mean_length: float) -> float:
    """What one occurrence of a term counts for: less than 1 in a text that is longer than most."""
    return 1 / (1 - B + B * length / mean_length)


def weight(count: float, k1: float = K1) -> float:
    """`count` sums the `worth` of the occurrences. Each adds less than the one before."""
    return count * (k1 + 1) / (count + k1)


def sparse_query(terms: list[str]) -> dict[int, float]:
    return dict(Counter(zlib.crc32(term.encode()) for term in terms))


def sparse_passage(terms: list[str]) -> dict[int, float]:
    """Each term's weight. Qdrant applies the rarity."""
    each = worth(len(terms), TYPICAL_LENGTH)
    return {term: weight(times * each) for term, times in sparse_query(terms).items()}
