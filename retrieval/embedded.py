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
from retrieval.models import Embedder, Vectors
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
        self._prefixes = {each: store.vectors_name("passages", identity) for each, identity in self.identities.items()}
        self._entries: dict[Address, Entry] = {}
        self._records: dict[str, Record] = {}
        """By key."""
        self._flagged: dict[Address, Entry] = {}
        self._documents: Counter[str] = Counter()
        self._recipes: defaultdict[str, Counter[str]] = defaultdict(Counter)
        """How many documents of each collection have each recipe."""
        self._keywords: defaultdict[str, KeywordIndex[tuple[str, int]]] = defaultdict(KeywordIndex)
        self._memory = threading.Lock()
        if store.header().format != FORMAT:  # its records and vectors are those of `default` as they stand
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
            entry = self._entries.get(address)
            return self._records[entry.key] if entry else None

    def records_by_key(self, keys: Sequence[str]) -> dict[str, Record]:
        with self._memory:
            return {key: self._records[key] for key in keys if key in self._records}

    def keyword_hits(self, terms: list[str], collections: Collection[str], limit: int) -> Hits:
        with self._memory:
            return search([self._keywords[name] for name in collections if name in self._keywords], terms, limit)

    def vector_hits(self, embedder: Embedder, vector: Vectors, collections: Collection[str], limit: int) -> Hits:
        points = []
        for name in filter(self.store.exists, (self._vectors_of(embedder, each) for each in collections)):
            with self.store.qdrant() as qdrant:
                points += qdrant.query_points(name, vector, limit=limit, with_payload=False).points
        points.sort(key=lambda point: -point.score)
        return {passage_of(str(point.id)): point.score for point in points[:limit]}

    def embedders_in(self, collections: Collection[str]) -> list[Embedder]:
        with self._memory:
            held = {(name, recipe) for name in collections for recipe in +self._recipes[name]}
        found = {embedder for embedder in self.embedders for _, recipe in held if recipe == self.recipes[embedder]}
        for name, recipe in held:
            if recipe not in self.recipes.values():  # until it is indexed again, any embedder may have it
                found.update(each for each in self.embedders if self.store.exists(self._vectors_of(each, name)))
        return [embedder for embedder in self.embedders if embedder in found]

    def stale(self) -> list[Address]:
        with self._committing:
            entries = list(self.entries(self.census.documents))
            names = {self._vectors_of(self.embedder_of(entry), entry.info.collection) for entry in entries}
            stored = set().union(*map(self._vector_ids, names))
        return [e.address for e in entries if self.is_outdated(e) or not stored.issuperset(e.point_ids())]

    def has_vectors(self, embedder: Embedder, record: Record) -> bool:
        ids = record.point_ids()
        stored = self.store.retrieve(self._vectors_of(embedder, record.collection), ids, with_payload=False)
        return len(list(stored)) == len(ids)

    def sweep(self) -> None:
        self.store.drop_vectors_except(self._prefixes.values())
        with self._committing:
            for name in self.store.vector_collections():
                self.store.delete(name, [i for i in self._vector_ids(name) if passage_of(i)[0] not in self._records])

    def _vectors_of(self, embedder: Embedder, collection: str) -> str:
        return self._prefixes[embedder] + ("" if collection == DEFAULT_COLLECTION else f"_{digest(collection)}")

    def _vector_ids(self, name: str) -> set[str]:
        points = self.store.scroll(name, [], page=10_000) if self.store.exists(name) else ()
        return {str(point.id) for point in points}

    def _put_vectors(self, batch: Sequence[tuple[Record, Vectors]]) -> None:
        points: defaultdict[str, list[models.PointStruct]] = defaultdict(list)
        sizes = {}
        for record, vectors in batch:
            pairs = zip(record.point_ids(), vectors.tolist(), strict=True)
            name = self._vectors_of(self.embedder_of(record), record.collection)
            sizes[name] = vectors.shape[1]
            points[name] += [models.PointStruct(id=i, vector=each) for i, each in pairs]
        for name, some in points.items():
            # The vectors have length 1, so their product is the cosine.
            shape = models.VectorParams(size=sizes[name], distance=models.Distance.DOT)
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
            for embedder in self._holders_of(entry):
                ids[self._vectors_of(embedder, entry.info.collection)] += entry.point_ids()
        for name, some in ids.items():
            self.store.delete(name, some)

    def _holders_of(self, entry: Entry) -> list[Embedder]:
        """The embedders that may have its vectors."""
        return [each for each in self.embedders if self.recipes[each] == entry.recipe] or self.embedders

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
                self._recipes[collection][old.recipe] -= 1
                self.version ^= int(old.key, 16)
            if record and entry:
                for number, text in enumerate(texts):
                    keywords.add((record.key, number), text)
                self._entries[address] = entry
                self._records[record.key] = record
                if self.is_misread(entry) or entry.info.warning or entry.info.outdated:
                    self._flagged[address] = entry
                self._documents[collection] += 1
                self._recipes[collection][entry.recipe] += 1
                self.version ^= int(record.key, 16)

    def _count(self) -> None:
        documents = dict(+self._documents)  # without the collections that have been emptied
        passages = {name: len(self._keywords[name]) for name in documents}
        self.census = replace(self.census, documents=documents, passages=passages, flagged=[*self._flagged.values()])
