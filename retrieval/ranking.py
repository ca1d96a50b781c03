"""From the hits of the two indexes to documents in order: fusion and reranking."""

from collections.abc import Callable, Hashable
from dataclasses import dataclass, field, replace
from typing import Literal, TypeVar

from retrieval.index import Hits, Index
from retrieval.models import Reranker
from retrieval.records import Record
from retrieval.settings import Fusion

K = TypeVar("K", bound=Hashable)
Method = Fusion | Literal["bm25", "dense"]

PASSAGE_POOL = 400
DOCUMENT_POOL = 100
KEYWORD_WEIGHT = 0.6
RRF_K = 60


@dataclass(frozen=True)
class Match:
    record: Record
    score: float
    passages: dict[int, float] = field(default_factory=dict)
    """The scores of those that were hits, by their number."""

    @property
    def best(self) -> int:
        return max(self.passages, key=self.passages.__getitem__)


def rank(index: Index, query: str, method: Method, limit: int) -> list[Match]:
    """A document scores in each index as its best passage does, and the two scores are then fused."""
    pool = max(PASSAGE_POOL, 4 * limit)
    keyword = index.keyword_hits(query, pool) if method != "dense" else {}
    vector = index.vector_hits(query, pool) if method != "bm25" else {}
    records = {key: record for key, _ in [*keyword, *vector] if (record := index.by_key(key))}
    scale = _by_rank if method == "rrf" else _by_score

    passages: dict[str, dict[int, float]] = {key: {} for key in records}
    for (key, number), score in _fuse(keyword, vector, scale, pool).items():
        if key in records:
            passages[key][number] = score
    documents = _fuse(_best(keyword, records), _best(vector, records), scale, max(DOCUMENT_POOL, limit))
    best = sorted(documents, key=documents.__getitem__, reverse=True)[:limit]
    return [Match(records[key], documents[key], passages[key]) for key in best]


def rerank(matches: list[Match], query: str, reranker: Reranker, pool: int) -> list[Match]:
    """Order the first `pool` by what the reranker makes of their best passages. The rest follow, with no score."""
    texts = [match.record.in_context(match.record.passages[match.best]) for match in matches[:pool]]
    scores = reranker.scores(query, texts) + [0.0] * len(matches[pool:])
    rescored = [replace(match, score=score) for match, score in zip(matches, scores, strict=True)]
    return sorted(rescored, key=lambda match: -match.score)


def _best(hits: Hits, records: dict[str, Record]) -> dict[str, float]:
    best: dict[str, float] = {}
    for (key, _), score in hits.items():
        if key in records:
            best.setdefault(key, score)
    return best


def _fuse(
    keyword: dict[K, float], vector: dict[K, float], scale: Callable[[list[float], int], list[float]], pool: int
) -> dict[K, float]:
    fused: dict[K, float] = {}
    for hits, weight in (keyword, KEYWORD_WEIGHT), (vector, 1 - KEYWORD_WEIGHT):
        for key, scaled in zip(hits, scale(list(hits.values())[:pool], pool), strict=False):
            fused[key] = fused.get(key, 0) + weight * scaled
    return fused


def _by_score(scores: list[float], pool: int) -> list[float]:
    """Min-max scaling. A list that does not fill the pool is scaled from 0, or a close second of two would get 0."""
    if not scores:
        return []
    floor = scores[-1] if len(scores) == pool else min(0, scores[-1])
    return [(score - floor) / (scores[0] - floor) if scores[0] > floor else 1.0 for score in scores]


def _by_rank(scores: list[float], pool: int) -> list[float]:
    return [(RRF_K + 1) / (RRF_K + place) for place in range(1, len(scores) + 1)]
