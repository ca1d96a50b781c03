"""Measures retrieval on a labelled set in BEIR layout."""

import csv
import math
import random
import time
from collections.abc import Callable, Iterator
from dataclasses import dataclass
from pathlib import Path
from statistics import fmean, median

import msgspec

from retrieval.errors import DocumentError
from retrieval.folder import read
from retrieval.index import Index, open_index
from retrieval.loaders import load
from retrieval.models import Rerankers
from retrieval.progress import Progress
from retrieval.ranking import Match, Method, rank, rerank
from retrieval.settings import Settings
from retrieval.types import DEFAULT_COLLECTION, Document, Source
from retrieval.writing import Writer, repair

RECALL_AT = (1, 5, 10)
RERANK_POOLS = (20, 50)
METHODS: dict[str, Method] = {"BM25": "bm25", "dense": "dense", "rrf fusion": "rrf", "score fusion": "score"}


@dataclass(frozen=True)
class Query:
    text: str
    relevance: dict[str, int]
    """The grade of each relevant document."""


@dataclass(frozen=True)
class Row:
    """Means over the queries, and median times."""

    method: str
    queries: int
    recall: dict[int, float]
    ndcg: float
    wall_ms: float
    cpu_ms: float


def read_set(folder: Path) -> tuple[list[Document], list[Query]]:
    """The corpus, and the queries that have a relevant document."""
    qrels = next(filter(Path.is_file, [folder / "qrels.tsv", folder / "qrels/test.tsv"]), None)
    if qrels is None:
        raise DocumentError(f"{folder} needs corpus.jsonl, queries.jsonl, and qrels.tsv or qrels/test.tsv")
    grades: dict[str, dict[str, int]] = {}
    for number, row in enumerate(csv.reader(qrels.read_text("utf-8-sig").splitlines(), delimiter="\t"), 1):
        try:
            query_id, doc_id, grade = map(str.strip, row)
            if int(grade) > 0:
                grades.setdefault(query_id, {})[doc_id] = int(grade)
        except ValueError:
            if number > 1 and "".join(row).strip():  # the first line may be a header
                raise DocumentError(
                    f"{qrels}, line {number}: expected query-id, corpus-id and score, with tabs"
                ) from None
    queries = [Query(q.content, grades[q.doc_id]) for q in _lines(folder / "queries.jsonl") if q.doc_id in grades]
    if not queries:
        raise DocumentError(f"No query of {folder / 'queries.jsonl'} has a relevant document in {qrels}")
    return _lines(folder / "corpus.jsonl"), queries


def _lines(path: Path) -> list[Document]:
    try:
        return load(path.name, read(path))
    except DocumentError as error:
        raise DocumentError(f"{path}: {error}") from None


def evaluate(folder: Path, settings: Settings, sample: int = 50, keep: Path | None = None) -> Iterator[Row]:
    """Yield a row for each method. Reranking is tried on `sample` seeded queries, after a row without it on the same.

    The set gets an index of its own, in memory or in the folder `keep`: the configured base is never touched.
    """
    documents, queries = read_set(folder)
    index = open_index(msgspec.structs.replace(settings, qdrant_url=None, collection="evaluation"), keep, Progress())
    try:
        wanted = {document.doc_id for document in documents}
        index.remove([entry for entry in index.entries([DEFAULT_COLLECTION]) if entry.info.doc_id not in wanted])
        repair(index)
        with Writer(index) as writer:
            writer.add([Source(document) for document in documents])
        for name, method in METHODS.items():
            yield _measure(name, queries, _searcher(index, method))
        if sample:
            some = random.Random(0).sample(queries, min(sample, len(queries)))
            reranker = Rerankers(settings)
            yield _measure(f"{settings.fusion} fusion (sample)", some, _searcher(index, settings.fusion))
            for pool in RERANK_POOLS:
                yield _measure(f"rerank {pool} (sample)", some, _searcher(index, settings.fusion, reranker, pool))
    finally:
        index.close()


def _searcher(
    index: Index, method: Method, reranker: Rerankers | None = None, pool: int = 10
) -> Callable[[str], list[Match]]:
    def search(query: str) -> list[Match]:
        matches = rank(index, query, method, pool, [DEFAULT_COLLECTION])
        return rerank(matches, query, reranker, pool) if reranker else matches

    return search


def _measure(name: str, queries: list[Query], search: Callable[[str], list[Match]]) -> Row:
    search(queries[0].text)  # loads the models
    rankings = []
    wall = []
    cpu = []
    for query in queries:
        began = time.perf_counter(), time.process_time()
        matches = search(query.text)
        wall.append(time.perf_counter() - began[0])
        cpu.append(time.process_time() - began[1])
        rankings.append(([match.record.doc_id for match in matches], query))
    return Row(
        method=name,
        queries=len(queries),
        recall={
            k: fmean(len(q.relevance.keys() & ids[:k]) / len(q.relevance) for ids, q in rankings) for k in RECALL_AT
        },
        ndcg=fmean(ndcg(ids, query) for ids, query in rankings),
        wall_ms=1000 * median(wall),
        cpu_ms=1000 * median(cpu),
    )


def ndcg(doc_ids: list[str], query: Query) -> float:
    """Of the first ten."""
    grades = [query.relevance.get(doc_id, 0) for doc_id in doc_ids]
    return _dcg(grades) / _dcg(sorted(query.relevance.values(), reverse=True))


def _dcg(grades: list[int]) -> float:
    return sum(grade / math.log2(place + 1) for place, grade in enumerate(grades[:10], 1))
