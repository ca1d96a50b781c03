"""The index of one process. It holds every record in memory, and builds BM25 from them.

The embedded Qdrant filters slowly, so each collection's vectors are in a Qdrant collection of their own.
"""

import threading
from collections import Counter, defaultdict
from collections.abc import Collection, Iterator, Sequence
from dataclasses import replace

from qdrant_client import models

from retrieval.index import Census, Hits, Index
from retrieval.keyword_index import KeywordIndex, counted, search
from retrieval.models import Vectors
from retrieval.progress import Progress
from retrieval.records import Entry, Record, digest, passage_of
from retrieval.settings import Settings
from retrieval.store import FORMAT, Store, decoded, point_id, record_point
from retrieval.terms import terms
from retrieval.types import DEFAULT_COLLECTION, Address


class EmbeddedIndex(Index):
    version: int

    def __init__(self, settings: Settings, store: Store, progress: Progress) -> None:
        super().__init__(settings, store, progress)
        self.version = 0
        self._vectors_prefix = store.vectors_name("passages", self.embedder_identity)
        self._entries: dict[Address, Entry] = {}
        self._records: dict[str, Record] = {}
        """By key."""
        self._flagged: dict[Address, Entry] = {}
        self._documents: Counter[str] = Counter()
        self._keywords: defaultdict[str, KeywordIndex[tuple[str, int]]] = defaultdict(KeywordIndex)
        self._memory = threading.Lock()
        if store.header()[0] != FORMAT:  # its records and vectors are those of `default` as they stand
            store.new_revision()
        self.census = Census(refusals=store.refusals())
        for record in decoded(store.scroll(store.documents, ["record"], page=10_000), "record", Record):
            self._publish(record.source.address, record)
        self._count()

    def refresh(self) -> None:
        """No other process can change it."""

    def entries(self, collections: Collection[str]) -> Iterator[Entry]:
        with self._memory:
            return iter([entry for entry in self._entries.values() if entry.info.collection in collections])

    def entries_at(self, addresses: Sequence[Address]) -> dict[Address, Entry]:
        with self._memory:
            return {address: self._entries[address] for address in addresses if address in self._entries}

    def uploaded_as(self, collection: str, names: Collection[str]) -> Iterator[Entry]:
        return (entry for entry in self.entries([collection]) if entry.info.upload in names)

    def record(self, address: Address) -> Record | None:
        with self._memory:
            return self._records[entry.key] if (entry := self._entries.get(address)) else None

    def records_by_key(self, keys: Sequence[str]) -> dict[str, Record]:
        with self._memory:
            return {key: self._records[key] for key in keys if key in self._records}

    def keyword_hits(self, terms: list[str], collections: Collection[str], limit: int) -> Hits:
        with self._memory:
            return search([self._keywords[name] for name in collections if name in self._keywords], terms, limit)

    def vector_hits(self, vector: Vectors, collections: Collection[str], limit: int) -> Hits:
        points = []
        for name in filter(self.store.exists, map(self._vectors_of, collections)):
            with self.store.qdrant() as qdrant:
                points += qdrant.query_points(name, vector, limit=limit, with_payload=False).points
        points.sort(key=lambda point: -point.score)
        return {passage_of(str(point.id)): point.score for point in points[:limit]}

    def stale(self) -> list[Address]:
        with self._committing:
            entries = list(self.entries(self.census.documents))
            stored = set().union(*(self._vector_ids(self._vectors_of(name)) for name in self.census.documents))
        return [e.address for e in entries if e.recipe != self.recipe or not stored.issuperset(e.point_ids())]

    def has_vectors(self, record: Record) -> bool:
        return self.store.has(self._vectors_of(record.collection), record.point_ids())

    def sweep(self) -> None:
        self.store.drop_vectors_except(self._vectors_prefix)
        with self._committing:
            for name in self.store.vector_collections():
                self.store.delete(name, [i for i in self._vector_ids(name) if passage_of(i)[0] not in self._records])

    def _vectors_of(self, collection: str) -> str:
        return self._vectors_prefix + ("" if collection == DEFAULT_COLLECTION else f"_{digest(collection)}")

    def _vector_ids(self, name: str) -> set[str]:
        points = self.store.scroll(name, [], page=10_000) if self.store.exists(name) else ()
        return {str(point.id) for point in points}

    def _put_vectors(self, batch: Sequence[tuple[Record, Vectors]]) -> None:
        points: defaultdict[str, list[models.PointStruct]] = defaultdict(list)
        for record, vectors in batch:
            pairs = zip(record.point_ids(), vectors.tolist(), strict=True)
            points[self._vectors_of(record.collection)] += [models.PointStruct(id=i, vector=each) for i, each in pairs]
        for name, some in points.items():
            # The vectors have length 1, so their product is the cosine.
            shape = models.VectorParams(size=batch[0][1].shape[1], distance=models.Distance.DOT)
            self.store.create(name, vectors_config=shape)
            self.store.upsert(name, some)

    def _put_records(self, records: Sequence[Record]) -> None:
        self.store.upsert(self.store.documents, [record_point(record) for record in records])
        for record in records:
            self._publish(record.source.address, record)
        self._count()

    def _delete_records(self, entries: Sequence[Entry]) -> None:
        self.store.delete(self.store.documents, [point_id(entry.address) for entry in entries])
        for entry in entries:
            self._publish(entry.address, None)
        self._count()

    def _delete_vectors(self, entries: Sequence[Entry]) -> None:
        ids: defaultdict[str, list[str]] = defaultdict(list)
        for entry in entries:
            ids[self._vectors_of(entry.info.collection)] += entry.point_ids()
        for name, some in ids.items():
            self.store.delete(name, some)

    def _publish(self, address: Address, record: Record | None) -> None:
        """Put a record in the place of the document's last one, in memory."""
        collection = address[0]
        texts = [counted(terms(record.in_context(passage))) for passage in record.passages] if record else []
        entry = record.entry() if record else None
        with self._memory:
            keywords = self._keywords[collection]
            if old := self._entries.pop(address, None):
                for number in range(old.passages):
                    keywords.remove((old.key, number))
                del self._records[old.key]
                self._flagged.pop(address, None)
                self._documents[collection] -= 1
                self.version ^= int(old.key, 16)
            if record and entry:
                for number, text in enumerate(texts):
                    keywords.add((record.key, number), text)
                self._entries[address], self._records[record.key] = entry, record
                if entry.is_foreign or entry.info.warning:
                    self._flagged[address] = entry
                self._documents[collection] += 1
                self.version ^= int(record.key, 16)

    def _count(self) -> None:
        documents = dict(+self._documents)  # without the collections that have been emptied
        passages = {name: len(self._keywords[name]) for name in documents}
        self.census = replace(self.census, documents=documents, passages=passages, flagged=[*self._flagged.values()])
