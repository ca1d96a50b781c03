"""rank-bm25, fit for a base that changes: texts come and go, and a query scores only those that hold its terms."""

import sys
from collections import Counter, defaultdict
from collections.abc import Hashable, Iterable, Sequence
from typing import Generic, TypeVar

import numpy as np
from rank_bm25 import BM25Okapi  # type: ignore[import-untyped]

from retrieval import bm25

K = TypeVar("K", bound=Hashable)


def counted(terms: Iterable[str]) -> Counter[str]:
    return Counter(map(sys.intern, terms))


class KeywordIndex(BM25Okapi, Generic[K]):  # type: ignore[misc]
    """Texts, as counted terms, under keys. Not safe for threads."""

    k1 = bm25.K1
    b = bm25.B

    def __init__(self) -> None:  # the parent's takes a whole corpus, and cannot take an empty one
        self.doc_freqs: list[Counter[str]] = []
        self.doc_len = np.zeros(64)
        self._keys: list[K] = []
        self._slots: dict[K, int] = {}
        self._holders: defaultdict[str, list[int]] = defaultdict(list)
        self._removed_holders: Counter[str] = Counter()
        self.total_length = 0

    def add(self, key: K, terms: Counter[str]) -> None:
        slot = self._slots[key] = len(self._keys)
        if slot == len(self.doc_len):
            self.doc_len = np.resize(self.doc_len, 2 * slot)
        self._keys.append(key)
        self.doc_freqs.append(terms)
        self.doc_len[slot] = terms.total()
        self.total_length += terms.total()
        for term in terms:
            self._holders[term].append(slot)

    def remove(self, key: K) -> None:
        """Empty the text's slot. Once most slots are empty, the index is built afresh."""
        slot = self._slots.pop(key)
        self._removed_holders.update(self.doc_freqs[slot].keys())
        self.total_length -= self.doc_freqs[slot].total()
        self.doc_freqs[slot] = Counter()
        if len(self._keys) > 2 * len(self._slots):
            kept = [(key, self.doc_freqs[slot]) for key, slot in self._slots.items()]
            KeywordIndex.__init__(self)
            for entry in kept:
                self.add(*entry)

    def __len__(self) -> int:
        return len(self._slots)

    def holders(self, term: str) -> int:
        """How many of the texts have the term."""
        return len(self._holders.get(term, ())) - self._removed_holders[term]

    def best(self, weights: dict[str, float], mean_length: float, limit: int) -> dict[K, float]:
        self.idf = weights
        self.avgdl = mean_length
        scores = np.zeros(len(self._keys))
        for term in weights:
            if slots := self._holders.get(term):
                scores[slots] += self.get_batch_scores([term], slots)
        found = np.flatnonzero(scores)
        return {self._keys[slot]: float(scores[slot]) for slot in found[np.argsort(-scores[found])[:limit]]}


def search(indexes: Sequence[KeywordIndex[K]], query: list[str], limit: int) -> dict[K, float]:
    """The texts that score highest, best first, as if these indexes were one and there were no other."""
    texts = sum(map(len, indexes))
    length = sum(index.total_length for index in indexes)
    if not length:
        return {}
    weights = {}
    for term, times in Counter(query).items():
        holders = sum(index.holders(term) for index in indexes)
        weights[term] = times * bm25.rarity(holders, texts)
    hits = [hit for index in indexes for hit in index.best(weights, length / texts, limit).items()]
    return dict(sorted(hits, key=lambda hit: -hit[1])[:limit])
