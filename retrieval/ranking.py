"""From the hits of the two indexes to documents in order: fusion and reranking."""

from collections.abc import Callable, Collection, Hashable, Sequence
from dataclasses import dataclass, field, replace
from typing import Literal, TypeVar

from retrieval.index import Hits, Index
from retrieval.language import is_foreign, language_of
from retrieval.models import Embedder, Rerankers
from retrieval.records import Record, titled
from retrieval.settings import EMBEDDERS, Fusion
from retrieval.store import in_groups
from retrieval.terms import terms, word_terms

K = TypeVar("K", bound=Hashable)
Method = Fusion | Literal["bm25", "dense"]

PASSAGE_POOL = 400
DOCUMENT_POOL = 100
KEYWORD_WEIGHT = 0.6
KEYWORD_WEIGHTS = {EMBEDDERS["en"]: 0.5}
"""For the embedders that have been measured to deserve more of the score."""
RRF_K = 60
MIN_CLOSENESS = 0.3
MIN_SHARED_TERMS = 0.7
"""A match is weak where its closeness, and the share of the query's terms in its best passage, are under these."""
ACROSS_LANGUAGES = 0.8
"""A document cannot have the words of a query in another language, so this much of its vector score stands in."""
MAX_RARE_WORDS = 32
"""So many of a query's words are looked up, longest first, to see whether one document alone has them."""


@dataclass(frozen=True)
class Match:
    record: Record
    score: float
    passages: dict[int, float] = field(default_factory=dict)
    """The scores of those that were hits, by their number."""
    is_weak: bool = False
    has_rare_word: bool = False
    """No other document has one of the query's words. It is looked up only where some match is weak."""

    @property
    def best(self) -> int:
        return max(self.passages, key=self.passages.__getitem__)

    def with_best(self, number: int) -> "Match":
        """The same, where this passage scores as the best does, and comes before it."""
        others = {other: score for other, score in self.passages.items() if other != number}
        return replace(self, passages={number: self.passages[self.best], **others})


@dataclass
class _Nearest:
    """The passages that are nearest to a query in meaning, among those of every embedder."""

    hits: Hits = field(default_factory=dict)
    closeness: dict[str, float] = field(default_factory=dict)
    """Of each document's nearest passage: 0 is that of an unrelated text, and 1 that of the query itself."""
    in_another_language: set[str] = field(default_factory=set)
    """The documents that are not in the query's language, but are close to it, and closer than any that is."""


def rank(index: Index, query: str, method: Method, limit: int, collections: Collection[str]) -> list[Match]:
    """A document scores in each index as its best passage does, and the two scores are then fused."""
    pool = max(PASSAGE_POOL, 4 * limit)
    embedders = index.embedders_in(collections)
    query_terms = terms(query)
    keyword: Hits = {}
    if method != "dense":
        keyword = index.keyword_hits(query_terms, collections, pool)
    nearest = _Nearest()
    if method != "bm25":
        nearest = _nearest(index, embedders, query, collections, pool)
    scale = _by_rank if method == "rrf" else _by_score
    weight = _keyword_weight(index, embedders, query)

    passages: dict[str, dict[int, float]] = {}
    across = {hit for hit in nearest.hits if hit[0] in nearest.in_another_language}
    for (key, number), score in _fuse(keyword, nearest.hits, across, weight, scale, pool).items():
        passages.setdefault(key, {})[number] = score
    documents = _fuse(
        _best(keyword), _best(nearest.hits), nearest.in_another_language, weight, scale, max(DOCUMENT_POOL, limit)
    )

    def matches_of(keys: Sequence[str]) -> list[Match]:
        records = index.records_by_key(keys)
        found = [Match(records[key], documents.get(key, 0), passages[key]) for key in keys if key in records]
        return [replace(match, is_weak=_is_weak(match, nearest, set(query_terms))) for match in found]

    matches = []
    ranked = sorted(documents, key=documents.__getitem__, reverse=True)
    for some in in_groups(ranked, limit):  # more than once only where vectors have no record
        matches += matches_of(some)
        if len(matches) >= limit:
            break
    if method in ("bm25", "dense") or not any(match.is_weak for match in matches):
        return matches[:limit]

    holders = _sole_holders(index, query, collections)
    for key, number in holders.items():
        passages.setdefault(key, {}).setdefault(number, 0)
    if missing := holders.keys() - {match.record.key for match in matches}:
        matches += sorted(matches_of(sorted(missing)), key=lambda match: -match.score)
    return _rare_words_first([replace(each, has_rare_word=each.record.key in holders) for each in matches])[:limit]


def rerank(matches: list[Match], query: str, rerankers: Rerankers, pool: int) -> list[Match]:
    """Order the first `pool` by what the reranker makes of their best passages. The rest follow, with no score."""
    texts = [match.record.in_context(match.record.passages[match.best]) for match in matches[:pool]]
    has_foreign = any(is_foreign(titled(match.record.source.document)) for match in matches[:pool])
    scores = rerankers.choose(is_foreign=has_foreign).scores(query, texts) + [0.0] * len(matches[pool:])
    rescored = [replace(match, score=score) for match, score in zip(matches, scores, strict=True)]
    return _rare_words_first(sorted(rescored, key=lambda match: -match.score))


def _nearest(index: Index, embedders: list[Embedder], query: str, collections: Collection[str], pool: int) -> _Nearest:
    nearest = _Nearest()
    for embedder in embedders:
        vector = embedder.query(query)
        hits = index.vector_hits(embedder, vector, collections, pool)
        chance = embedder.chance_similarity(vector)
        closeness = {hit: (score - chance) / max(1 - chance, 1e-6) for hit, score in hits.items()}
        documents = _best(closeness)
        if embedder is not index.main_embedder and language_of(query) == "english":
            floor = max([MIN_CLOSENESS, *nearest.closeness.values()])
            nearest.in_another_language = {key for key in documents if documents[key] >= floor}
        nearest.closeness |= documents
        nearest.hits |= closeness if len(embedders) > 1 else hits  # two models' similarities cannot be compared
    nearest.hits = dict(sorted(nearest.hits.items(), key=lambda hit: -hit[1])[:pool])
    return nearest


def _keyword_weight(index: Index, embedders: list[Embedder], query: str) -> float:
    """That of the embedder which has the documents in the query's language."""
    embedder = index.main_embedder
    if embedders and (len(embedders) == 1 or language_of(query) == "other"):
        embedder = embedders[-1]
    return KEYWORD_WEIGHTS.get(embedder.name, KEYWORD_WEIGHT)


def _is_weak(match: Match, nearest: _Nearest, query_terms: set[str]) -> bool:
    record = match.record
    if nearest.closeness.get(record.key, 0) >= MIN_CLOSENESS:
        return False
    shared = query_terms.intersection(terms(record.in_context(record.passages[match.best])))
    return len(shared) <= MIN_SHARED_TERMS * len(query_terms)


def _sole_holders(index: Index, query: str, collections: Collection[str]) -> dict[str, int]:
    """Each document that alone has some word of the query, with the number of a passage that has it."""
    holders: dict[str, int] = {}
    for term in sorted(word_terms(query), key=len, reverse=True)[:MAX_RARE_WORDS]:
        limit = 8
        hits = index.keyword_hits([term], collections, limit)
        while len(hits) == limit and len(_best(hits)) == 1:
            limit *= 8
            hits = index.keyword_hits([term], collections, limit)
        if len(_best(hits)) == 1:
            holders.setdefault(*next(iter(hits)))
    return holders


def _rare_words_first(matches: list[Match]) -> list[Match]:
    """Lift each match that has a rare word to the place, and the score, of the first weak match above it."""
    place = next((place for place, match in enumerate(matches) if match.is_weak), None)
    if place is None:
        return matches
    rest = matches[place:]
    lifted = sorted((match for match in rest if match.has_rare_word), key=lambda match: match.is_weak)
    others = [match for match in rest if not match.has_rare_word]
    return [*matches[:place], *(replace(match, score=rest[0].score) for match in lifted), *others]


def _best(hits: Hits) -> dict[str, float]:
    best: dict[str, float] = {}
    for (key, _), score in hits.items():
        best.setdefault(key, score)
    return best


def _fuse(
    keyword: dict[K, float],
    vector: dict[K, float],
    in_another_language: Collection[K],
    keyword_weight: float,
    scale: Callable[[list[float], int], list[float]],
    pool: int,
) -> dict[K, float]:
    by_words = dict(zip(keyword, scale(list(keyword.values())[:pool], pool), strict=False))
    by_meaning = dict(zip(vector, scale(list(vector.values())[:pool], pool), strict=False))
    fused: dict[K, float] = {}
    for key in by_words | by_meaning:
        words = by_words.get(key, 0)
        meaning = by_meaning.get(key, 0)
        if key in in_another_language:
            words += (1 - words) * ACROSS_LANGUAGES * meaning
        fused[key] = keyword_weight * words + (1 - keyword_weight) * meaning
    return fused


def _by_score(scores: list[float], pool: int) -> list[float]:
    """Min-max scaling. A list that does not fill the pool is scaled from 0, or a close second of two would get 0."""
    if not scores:
        return []
    floor = scores[-1] if len(scores) == pool else min(0, scores[-1])
    return [(score - floor) / (scores[0] - floor) if scores[0] > floor else 1.0 for score in scores]


def _by_rank(scores: list[float], pool: int) -> list[float]:
    return [(RRF_K + 1) / (RRF_K + place) for place in range(1, len(scores) + 1)]
