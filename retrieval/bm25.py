"""rank-bm25, made fit for a base that changes: texts come and go, and a query scores only those that hold its terms."""

import math
import sys
from collections import Counter, defaultdict
from collections.abc import Hashable, Iterable
from typing import Generic, TypeVar

import numpy as np
from rank_bm25 import BM25Okapi  # type: ignore[import-untyped]

K = TypeVar("K", bound=Hashable)


def counted(terms: Iterable[str]) -> Counter[str]:
    return Counter(map(sys.intern, terms))


class KeywordIndex(BM25Okapi, Generic[K]):  # type: ignore[misc]
    """Texts, as counted terms, under keys. Not safe for threads."""

    k1, b = 1.5, 0.75

    def __init__(self) -> None:  # the parent's takes a whole corpus, and cannot take an empty one
        self.doc_freqs: list[Counter[str]] = []
        self.doc_len = np.zeros(64)
        self._keys: list[K] = []
        self._slots: dict[K, int] = {}
        self._holders: defaultdict[str, list[int]] = defaultdict(list)
        self._removed_holders: Counter[str] = Counter()
        self._total_length = 0

    def add(self, key: K, terms: Counter[str]) -> None:
        slot = self._slots[key] = len(self._keys)
        if slot == len(self.doc_len):
            self.doc_len = np.resize(self.doc_len, 2 * slot)
        self._keys.append(key)
        self.doc_freqs.append(terms)
        self.doc_len[slot] = terms.total()
        self._total_length += terms.total()
        for term in terms:
            self._holders[term].append(slot)

    def remove(self, key: K) -> None:
        """Empty the text's slot. Once most slots are empty, the index is built afresh."""
        slot = self._slots.pop(key)
        self._removed_holders.update(self.doc_freqs[slot].keys())
        self._total_length -= self.doc_freqs[slot].total()
        self.doc_freqs[slot] = Counter()
        if len(self._keys) > 2 * len(self._slots):
            kept = [(key, self.doc_freqs[slot]) for key, slot in self._slots.items()]
            KeywordIndex.__init__(self)
            for entry in kept:
                self.add(*entry)

    def best(self, query: list[str], limit: int) -> dict[K, float]:
        """The texts that score highest, best first."""
        if not self._total_length:
            return {}
        self.avgdl = self._total_length / len(self._slots)
        scores = np.zeros(len(self._keys))
        for term, times in Counter(query).items():
            if slots := self._holders.get(term):
                # Lucene's IDF, which stays positive. The parent's is 0 or less for a term in half of the texts.
                holders = len(slots) - self._removed_holders[term]
                self.idf = {term: times * math.log(1 + (len(self._slots) - holders + 0.5) / (holders + 0.5))}
                scores[slots] += self.get_batch_scores([term], slots)
        found = np.flatnonzero(scores)
        return {self._keys[slot]: float(scores[slot]) for slot in found[np.argsort(-scores[found])[:limit]]}
