"""The two indexes, kept in step.

A record is the commit point: its vectors are stored before it, and those that it replaces are deleted after it. The
keyword index is built from the records and never stored, and a vector with no record is ignored. So wherever a kill
falls, both indexes hold each document in the same version.
"""

import logging
import threading
from collections.abc import Iterable, Sequence
from pathlib import Path

import numpy as np

from retrieval.bm25 import KeywordIndex, counted
from retrieval.models import Embedder, Vectors
from retrieval.progress import Progress
from retrieval.records import Record, digest, passage_of, prepare
from retrieval.settings import EMBEDDERS, Settings
from retrieval.store import Store
from retrieval.terms import may_be_english, terms
from retrieval.types import Source

RECIPE = 1
"""Raise it when cleaning or splitting changes, and stored documents are indexed again."""
BATCH = 64
"""Passages embedded between two reports of progress, and stored in one call."""

Hits = dict[tuple[str, int], float]
"""Scores, best first, by the key of a record and the number of its passage."""

log = logging.getLogger("toolway.knowledge")


class Index:
    """Safe for threads. Embedding holds no lock, so searches and small writes go on beside a long one."""

    def __init__(self, settings: Settings, path: Path | None, progress: Progress) -> None:
        self.progress = progress
        self.embedder = Embedder(settings.embedder or EMBEDDERS[settings.language], progress)
        self.version = 0
        """Follows the content, so replicas and restarts agree on it."""
        self.passage_count = 0
        self._misfits: set[str] = set()
        """The documents that the English embedder cannot read."""
        self._settings = settings
        identity = self.embedder.identity()
        shape = settings.short_threshold, settings.chunk_size, settings.chunk_overlap, settings.clean_patterns
        self._recipe = digest(RECIPE, identity, shape)
        self._records: dict[str, Record] = {}
        self._by_key: dict[str, Record] = {}
        self._keywords: KeywordIndex[tuple[str, int]] = KeywordIndex()
        self._memory = threading.Lock()
        self._committing = threading.Lock()
        self._revision: str | None = None
        self._store = Store(settings, path, identity)
        self._load()

    def close(self) -> None:
        with self._committing:
            self._store.close()

    def __len__(self) -> int:
        return len(self._records)

    def get(self, doc_id: str) -> Record | None:
        return self._records.get(doc_id)

    def by_key(self, key: str) -> Record | None:
        return self._by_key.get(key)

    def records(self) -> list[Record]:
        with self._memory:
            return list(self._records.values())

    def sources(self) -> list[Source]:
        return [record.source for record in self.records()]

    def warnings(self) -> list[str]:
        misfits = sorted(self._misfits)
        others = f" and {len(misfits) - 1} more" if len(misfits) > 1 else ""
        advice = "Set rag.language to multilingual, or such text is found by its exact words alone."
        return [f"The text of {misfits[0]!r}{others} does not look like English. {advice}"] if misfits else []

    def keyword_hits(self, query: str, limit: int) -> Hits:
        with self._memory:
            return self._keywords.best(terms(query), limit)

    def vector_hits(self, query: str, limit: int) -> Hits:
        nearest = self._store.nearest(self.embedder.query(query), limit)
        return {passage_of(point_id): score for point_id, score in nearest}

    def refresh(self) -> None:
        """Take in what other processes have changed."""
        if self._store.shared and self._store.revision() != self._revision:
            self._load()

    def _load(self) -> None:
        with self._committing:
            revision = self._store.revision()  # read first: a change during the rest then shows next time
            stamps = self._store.stamps()
            for doc_id in self._records.keys() - stamps.keys():
                self._publish(doc_id, None)
            changed = [i for i, stamp in stamps.items() if (known := self.get(i)) is None or known.stamp != stamp]
            for record in self._store.records(changed):
                self._publish(record.doc_id, record)
            self._revision = revision

    def repair(self) -> None:
        """Index again what other settings shaped, or what lacks a vector, and sweep up after any kill."""
        with self._committing:
            records, stored = self.records(), self._store.vector_ids()
            if not self._store.shared:  # on a server, they may be another replica's work in hand
                self._store.delete_vectors(list(stored.difference(*(record.point_ids() for record in records))))
        stale = [r for r in records if r.recipe != self._recipe or not stored.issuperset(r.point_ids())]
        if stale:
            log.warning("The embedder or the settings have changed, so %d documents are indexed again", len(stale))
        for old in self.progress.over(stale):
            record = prepare(old.source, self._recipe, self._settings, self.embedder)
            vectors = self._embed(record)
            with self._committing:
                if self.get(old.doc_id) is old:  # or else it was replaced or removed meanwhile
                    self._commit(record, vectors)
        self._store.drop_other_embedders()

    def write(self, sources: Sequence[Source]) -> None:
        """Each document is durable, and can be found, before the next is begun."""
        for source in self.progress.over(sources):
            old = self.get(source.document.doc_id)
            if old and old.source == source and old.recipe == self._recipe:
                continue
            record = prepare(source, self._recipe, self._settings, self.embedder)
            vectors = self._embed(record)
            with self._committing:
                self._commit(record, vectors)

    def remove(self, doc_ids: Iterable[str]) -> None:
        for doc_id in doc_ids:
            with self._committing:
                if record := self.get(doc_id):
                    self._store.delete_record(doc_id)
                    self._publish(doc_id, None)
                    self._store.delete_vectors(record.point_ids())

    def _embed(self, record: Record) -> Vectors:
        batches = []
        for start in range(0, len(record.passages), BATCH):
            texts = [record.to_embed(passage, self.embedder) for passage in record.passages[start : start + BATCH]]
            batches.append(self.embedder.passages(texts))
            self.progress.advance(len(texts))
        return np.concatenate(batches)

    def _commit(self, record: Record, vectors: Vectors) -> None:
        old, ids = self.get(record.doc_id), record.point_ids()
        for start in range(0, len(ids), BATCH):
            self._store.put_vectors(ids[start : start + BATCH], vectors[start : start + BATCH])
        self._store.put_record(record)
        self._publish(record.doc_id, record)
        if old and old.key != record.key:
            self._store.delete_vectors(old.point_ids())

    def _publish(self, doc_id: str, record: Record | None) -> None:
        """Put a record in the place of the document's last one, in memory."""
        texts = [counted(terms(record.in_context(passage))) for passage in record.passages] if record else []
        with self._memory:
            if old := self._records.get(doc_id):
                for number in range(len(old.passages)):
                    self._keywords.remove((old.key, number))
                del self._by_key[old.key]
                self.version ^= int(old.key, 16)
                self.passage_count -= len(old.passages)
            if record:
                for number, text in enumerate(texts):
                    self._keywords.add((record.key, number), text)
                self._records[doc_id] = self._by_key[record.key] = record
                self.version ^= int(record.key, 16)
                self.passage_count += len(texts)
            else:
                del self._records[doc_id]
        self._check_language(doc_id, record)

    def _check_language(self, doc_id: str, record: Record | None) -> None:
        if record and self.embedder.name == EMBEDDERS["en"] and not may_be_english(record.markdown):
            self._misfits.add(doc_id)
            if len(self._misfits) == 1:
                log.warning(*self.warnings())
        else:
            self._misfits.discard(doc_id)
