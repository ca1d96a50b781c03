"""The index on a Qdrant server, which replicas share. A replica keeps none of it in memory.

A passage is one point, with its embedding, its BM25 weights as a sparse vector, and its collection. Qdrant filters
by collection before it ranks, and works out how rare a term is from those collections alone (since Qdrant 1.19).

Each embedder has a Qdrant collection. Rarity is worked out within one, so the main embedder's also has a point, with
no embedding, for each passage of the other's.
"""

import logging
import threading
from collections import Counter
from collections.abc import Collection, Iterator, Sequence
from itertools import islice
from typing import Any

import msgspec
import numpy as np
from qdrant_client import models

from retrieval import bm25
from retrieval.index import Census, Hits, Index
from retrieval.models import Embedder, Vectors
from retrieval.progress import Progress
from retrieval.records import Entry, Record, passage_of
from retrieval.settings import Settings
from retrieval.store import FORMAT, Store, decoded, point_id, record_point, revision_point
from retrieval.terms import terms
from retrieval.types import Address

MAX_COLLECTIONS = 10_000
MAX_FLAGGED = 100
"""Of each kind."""
_REQUEST_CHARS = 4_000_000
"""Records share a request up to this size. Qdrant takes 32 MB by default."""
_RECORD_FIELDS = ("collection", "key", "upload", "flags")
"""Those that are filtered on, and so have a payload index."""
_DENSE = "dense"
_SPARSE = "keywords"
_KEYWORDS_ONLY = "keywords_only"

log = logging.getLogger("toolway.knowledge")


class ServedIndex(Index):
    def __init__(self, settings: Settings, store: Store, progress: Progress) -> None:
        super().__init__(settings, store, progress)
        self._names = {each: store.vectors_name("hybrid", identity) for each, identity in self.identities.items()}
        self._passages = self._names[self.main_embedder]
        self._indexed: set[str] = set()
        """The Qdrant collections of passages that are known to have their payload index."""
        self._embedded: dict[Embedder, dict[str, int]] = {}
        """How many passages of each collection each embedder has."""
        self._counting = threading.Lock()
        if store.header().format != FORMAT:
            self._upgrade()
        self.refresh()

    def refresh(self) -> None:
        if self.store.header().revision == self.version:
            return
        with self._counting:
            revision = self.store.header().revision  # read first: a change during the rest then shows next time
            if revision == self.version:
                return
            flagged = {
                entry.address: entry
                for flag in ("warning", "foreign")
                for entry in islice(self._entries(_where(flags=[flag]), MAX_FLAGGED), MAX_FLAGGED)
            }
            documents = self._counts(self.store.documents)
            passages = self._counts(self._passages)
            others = {embedder: self._counts(self._names[embedder]) for embedder in self.embedders[1:]}
            own = Counter(passages)
            for counts in others.values():
                own.subtract(counts)
            self._embedded = {self.main_embedder: +own, **others}
            self.census = Census(documents, passages, list(flagged.values()), self.store.refusals())
            self.version = revision

    def entries(self, collections: Collection[str]) -> Iterator[Entry]:
        return self._entries(_where(collection=collections)) if collections else iter(())

    def entries_at(self, addresses: Sequence[Address]) -> dict[Address, Entry]:
        points = self.store.retrieve(self.store.documents, list(map(point_id, addresses)), with_payload=["entry"])
        return {entry.address: entry for entry in decoded(points, "entry", Entry)}

    def uploaded_as(self, collection: str, names: Collection[str]) -> Iterator[Entry]:
        return self._entries(_where(collection=[collection], upload=names)) if names else iter(())

    def record(self, address: Address) -> Record | None:
        points = self.store.retrieve(self.store.documents, [point_id(address)], with_payload=["record"])
        return next(decoded(points, "record", Record), None)

    def records_by_key(self, keys: Sequence[str]) -> dict[str, Record]:
        points = self.store.scroll(self.store.documents, ["record"], _where(key=keys), page=64)
        return {record.key: record for record in decoded(points, "record", Record)}

    def keyword_hits(self, terms: list[str], collections: Collection[str], limit: int) -> Hits:
        if not terms:
            return {}
        rarity = models.SearchParams(idf=models.IdfCorpusParams(corpus=_where(collection=collections)))
        return self._hits(self._passages, _sparse(bm25.sparse_query(terms)), _SPARSE, collections, limit, rarity)

    def vector_hits(self, embedder: Embedder, vector: Vectors, collections: Collection[str], limit: int) -> Hits:
        return self._hits(self._names[embedder], vector.tolist(), _DENSE, collections, limit)

    def embedders_in(self, collections: Collection[str]) -> list[Embedder]:
        return [embedder for embedder, counts in self._embedded.items() if not counts.keys().isdisjoint(collections)]

    def stale(self) -> list[Address]:
        stale = []
        entries = self.entries(self.census.documents)
        while some := list(islice(entries, 256)):
            for embedder in self.embedders:
                own = [entry for entry in some if self.embedder_of(entry) is embedder]
                stored = self._stored(embedder, [i for entry in own for i in entry.point_ids()])
                stale += [e.address for e in own if self.is_outdated(e) or not stored.issuperset(e.point_ids())]
        return stale

    def has_vectors(self, embedder: Embedder, record: Record) -> bool:
        return self._stored(embedder, record.point_ids()).issuperset(record.point_ids())

    def sweep(self) -> None:
        """These embedders' vectors stay even with no record, since they may be another replica's work in hand."""
        self.store.drop_vectors_except(self._names.values())

    def _stored(self, embedder: Embedder, ids: Sequence[str]) -> set[str]:
        """Those of the passages that have this embedder's embedding, and their keywords in the main collection."""
        points = self.store.retrieve(self._names[embedder], ids, with_payload=[_KEYWORDS_ONLY])
        stored = {str(point.id) for point in points if not (point.payload or {}).get(_KEYWORDS_ONLY)}
        if embedder is not self.main_embedder:
            stored &= {str(point.id) for point in self.store.retrieve(self._passages, ids, with_payload=False)}
        return stored

    def _entries(self, where: models.Filter, page: int = 1000) -> Iterator[Entry]:
        return decoded(self.store.scroll(self.store.documents, ["entry"], where, page), "entry", Entry)

    def _counts(self, name: str) -> dict[str, int]:
        if not self.store.exists(name):
            return {}
        if name != self.store.documents:
            self._index_passages(name)
        with self.store.qdrant() as qdrant:
            hits = qdrant.facet(name, "collection", limit=MAX_COLLECTIONS, exact=True).hits
        return {str(hit.value): hit.count for hit in hits if hit.count}

    def _hits(
        self, name: str, query: Any, using: str, collections: Collection[str], limit: int, params: Any = None
    ) -> Hits:
        if not self.store.exists(name):
            return {}
        where = _where(collection=collections)
        with self.store.qdrant() as qdrant:
            found = qdrant.query_points(
                name, query, using, query_filter=where, search_params=params, limit=limit, with_payload=False
            )
        return {passage_of(str(point.id)): point.score for point in found.points}

    def _put_vectors(self, batch: Sequence[tuple[Record, Vectors]]) -> None:
        points: dict[str, list[models.PointStruct]] = {name: [] for name in self._names.values()}
        for record, vectors in batch:
            name = self._names[self.embedder_of(record)]
            payload = {"collection": record.collection}
            for i, passage, vector in zip(record.point_ids(), record.passages, vectors, strict=True):
                weights = _sparse(bm25.sparse_passage(terms(record.in_context(passage))))
                both = {_DENSE: vector.tolist(), _SPARSE: weights}
                points[name].append(models.PointStruct(id=i, vector=both, payload=payload))
                if name != self._passages:
                    marked = {**payload, _KEYWORDS_ONLY: True}
                    points[self._passages].append(models.PointStruct(id=i, vector={_SPARSE: weights}, payload=marked))
        for name, some in points.items():
            if some:
                self._create_passages(name, batch[0][1].shape[1])  # the default embedders' vectors are of one size
                self.store.upsert(name, some)

    def _create_passages(self, name: str, size: int) -> None:
        if not self.store.exists(name):
            # The vectors have length 1, so their product is the cosine.
            dense = {_DENSE: models.VectorParams(size=size, distance=models.Distance.DOT)}
            sparse = {_SPARSE: models.SparseVectorParams(modifier=models.Modifier.IDF)}
            self.store.create(name, vectors_config=dense, sparse_vectors_config=sparse)
            self._indexed.discard(name)
        self._index_passages(name)

    def _index_passages(self, name: str) -> None:
        """Whoever made the Qdrant collection may have been killed before its index. Making one twice is harmless."""
        if name not in self._indexed:
            self._index_fields(name, ["collection"])
            self._indexed.add(name)

    def _put_records(self, records: Sequence[Record]) -> None:
        *earlier, last = self._requests(records)
        for points in [*earlier, [*last, revision_point()]]:
            self.store.upsert(self.store.documents, points)

    def _delete_records(self, entries: Sequence[Entry]) -> None:
        self.store.delete(self.store.documents, [point_id(entry.address) for entry in entries])

    def _delete_vectors(self, entries: Sequence[Entry]) -> None:
        if entries:
            try:
                for name in reversed(self._names.values()):  # the main one last, as it was written first
                    self.store.delete(name, [i for entry in entries for i in entry.point_ids()])
            finally:
                self.store.new_revision()

    def _index_fields(self, name: str, fields: Sequence[str]) -> None:
        for field in fields:
            with self.store.qdrant() as qdrant:
                qdrant.create_payload_index(name, field, models.PayloadSchemaType.KEYWORD, wait=True)

    def _upgrade(self) -> None:
        """Give a new index its layout, or one of format 1, whose embeddings are copied. It resumes after a kill."""
        store = self.store
        self._index_fields(store.documents, _RECORD_FIELDS)
        old_vectors = store.vectors_name("passages", self.identities[self.main_embedder])
        not_upgraded = models.Filter(must=[models.IsEmptyCondition(is_empty=models.PayloadField(key="key"))])
        records = decoded(store.scroll(store.documents, ["record"], not_upgraded, page=64), "record", Record)
        while some := list(islice(records, 64)):
            self.progress.check()
            log.info("Upgrading %d documents to format %d of the index", len(some), FORMAT)
            ids = [i for record in some for i in record.point_ids()]
            found = {str(point.id): point.vector for point in self.store.retrieve(old_vectors, ids, with_vectors=True)}
            whole = [record for record in some if all(i in found for i in record.point_ids())]
            self._put_vectors([(record, np.array([found[i] for i in record.point_ids()])) for record in whole])
            for points in self._requests(some):  # another replica may have finished first, and changed them since
                store.upsert(
                    store.documents, points, update_filter=not_upgraded, update_mode=models.UpdateMode.UPDATE_ONLY
                )
        store.new_revision()

    def _requests(self, records: Sequence[Record]) -> list[list[models.PointStruct]]:
        requests: list[list[models.PointStruct]] = [[]]
        size = 0
        for record in records:
            chars = len(record.markdown) + len(record.source.document.content)
            if size and size + chars > _REQUEST_CHARS:
                requests.append([])
                size = 0
            size += chars
            requests[-1].append(self._point(record))
        return requests

    def _point(self, record: Record) -> models.PointStruct:
        entry = record.entry()
        flags = []
        if entry.info.warning or entry.info.outdated:
            flags.append("warning")
        if self.is_misread(entry):
            flags.append("foreign")
        fields = {"collection": record.collection, "key": record.key, "upload": record.source.upload, "flags": flags}
        return record_point(record, entry=msgspec.json.encode(entry).decode(), **fields)


def _where(**fields: Collection[str]) -> models.Filter:
    """Each of these fields has one of its values."""
    conditions = [
        models.FieldCondition(key=key, match=models.MatchAny(any=list(any_of))) for key, any_of in fields.items()
    ]
    return models.Filter(must=[*conditions])


def _sparse(weights: dict[int, float]) -> models.SparseVector:
    return models.SparseVector(indices=list(weights), values=list(weights.values()))
