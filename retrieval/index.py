"""What the embedded index and a server's have in common: records, their vectors, and the order of a commit.

A record is the commit point: its vectors are stored before it, and those that it replaces are deleted after it. A
vector with no record is ignored. So wherever a kill falls, each document is found whole, in one version.
"""

import threading
from abc import ABC, abstractmethod
from collections.abc import Callable, Collection, Iterator, Sequence
from dataclasses import dataclass, field, replace
from pathlib import Path

from retrieval.models import Embedder, Vectors
from retrieval.progress import Progress
from retrieval.records import Entry, Record, digest
from retrieval.settings import EARLIER_ENGLISH_EMBEDDER, EMBEDDERS, Settings
from retrieval.store import Store
from retrieval.types import Address, Source, shown

RECIPE = 2
"""Raise it when cleaning or splitting changes, and stored documents are indexed again."""

Hits = dict[tuple[str, int], float]
"""Scores, best first, by the key of a record and the number of its passage."""
Embedded = tuple[Record, Vectors | None]
"""A record and its vectors. None: they are stored already."""


@dataclass(frozen=True)
class Census:
    """What the index holds. It is replaced, never changed, so any thread can read it without waiting."""

    documents: dict[str, int] = field(default_factory=dict)
    """By collection."""
    passages: dict[str, int] = field(default_factory=dict)
    flagged: Sequence[Entry] = ()
    """Documents that have a warning, or are not in English. A server gives only the first of them."""
    refusals: dict[Address, str] = field(default_factory=dict)


class Index(ABC):
    """Safe for threads. Embedding holds no lock, so searches and small writes go on beside a long one."""

    def __init__(self, settings: Settings, store: Store, progress: Progress) -> None:
        self.settings = settings
        self.progress = progress
        self.store = store
        name = settings.embedder or _default_embedder(settings, store)
        self.embedder = Embedder(name, progress, settings.query_prefix, settings.passage_prefix)
        self.embedder_identity = self.embedder.identity()
        shape = settings.short_threshold, settings.chunk_size, settings.chunk_overlap, settings.clean_patterns
        self.recipe = digest(RECIPE, self.embedder_identity, shape)
        self.census = Census()
        self.version: object = None
        """Changes with the content. Replicas and restarts agree on it."""
        self.claims: dict[object, dict[Address, Source]] = {}
        """For each writer at work, the documents that it is going to store."""
        self.claiming = threading.Lock()
        self._committing = threading.RLock()

    def close(self) -> None:
        with self._committing:
            self.store.close()

    def entry(self, address: Address) -> Entry | None:
        return self.entries_at([address]).get(address)

    def warnings(self, wanted: Callable[[str], bool]) -> list[str]:
        flagged = sorted((e for e in self.census.flagged if wanted(e.info.collection)), key=lambda e: e.address)
        warnings = [f"{shown(*entry.address)}: {entry.info.warning}" for entry in flagged if entry.info.warning]
        foreign = [shown(*entry.address) for entry in flagged if entry.is_foreign]
        if foreign and self.embedder.name in (EMBEDDERS["en"], EARLIER_ENGLISH_EMBEDDER):
            others = " and other documents" if len(foreign) > 1 else ""
            advice = "Set rag.language to multilingual, or such text is found by its exact words alone."
            warnings.insert(0, f"The text of {foreign[0]!r}{others} does not look like English. {advice}")
        return warnings

    def commit(self, batch: Sequence[Embedded], is_wanted: Callable[[Record, Entry | None], bool]) -> None:
        """Store the records that are still wanted, given what each would now replace."""
        with self._committing:
            held = self.entries_at([record.source.address for record, _ in batch])
            batch = [each for each in batch if is_wanted(each[0], held.get(each[0].source.address))]
            if not batch:
                return
            self._put_vectors([(record, vectors) for record, vectors in batch if vectors is not None])
            self._put_records([record for record, _ in batch])
            replaced = (old for new, _ in batch if (old := held.get(new.source.address)) and old.key != new.key)
            self._delete_vectors(list(replaced))
            self.refresh()

    def remove(self, entries: Sequence[Entry]) -> None:
        """Remove these documents, except any that has been written again since it was looked up."""
        if not entries:
            return
        with self._committing:
            held = self.entries_at([entry.address for entry in entries])
            entries = [entry for entry in entries if held.get(entry.address) == entry]
            self._delete_records(entries)
            self._delete_vectors(entries)
            self.refresh()

    def note_uploads(self, collection: str, causes: dict[str, str | None]) -> None:
        with self._committing:
            self.store.note_uploads(collection, causes)
            self.census = replace(self.census, refusals=self.store.refusals())

    @abstractmethod
    def refresh(self) -> None:
        """Bring `census` and `version` up to date with what other processes have changed."""

    @abstractmethod
    def entries(self, collections: Collection[str]) -> Iterator[Entry]:
        """In no order."""

    @abstractmethod
    def entries_at(self, addresses: Sequence[Address]) -> dict[Address, Entry]: ...

    @abstractmethod
    def uploaded_as(self, collection: str, names: Collection[str]) -> Iterator[Entry]:
        """The documents that came from uploaded files of these names."""

    @abstractmethod
    def record(self, address: Address) -> Record | None: ...

    @abstractmethod
    def records_by_key(self, keys: Sequence[str]) -> dict[str, Record]: ...

    @abstractmethod
    def keyword_hits(self, terms: list[str], collections: Collection[str], limit: int) -> Hits:
        """Other collections have no part in the scores."""

    @abstractmethod
    def vector_hits(self, vector: Vectors, collections: Collection[str], limit: int) -> Hits: ...

    @abstractmethod
    def stale(self) -> list[Address]:
        """The documents that other settings shaped, or that lack a vector."""

    @abstractmethod
    def has_vectors(self, record: Record) -> bool:
        """Whether all its passages are stored, as the present embedder reads them."""

    @abstractmethod
    def sweep(self) -> None:
        """Delete the vectors that nothing needs."""

    @abstractmethod
    def _put_vectors(self, batch: Sequence[tuple[Record, Vectors]]) -> None: ...

    @abstractmethod
    def _put_records(self, records: Sequence[Record]) -> None: ...

    @abstractmethod
    def _delete_records(self, entries: Sequence[Entry]) -> None: ...

    @abstractmethod
    def _delete_vectors(self, entries: Sequence[Entry]) -> None: ...


def open_index(settings: Settings, path: Path | None, progress: Progress) -> Index:
    from retrieval.embedded import EmbeddedIndex
    from retrieval.served import ServedIndex

    store = Store(settings, path)
    try:
        store.create(store.documents, vectors_config={})
        return (ServedIndex if settings.qdrant_url else EmbeddedIndex)(settings, store, progress)
    except BaseException:
        store.close()
        raise


def _default_embedder(settings: Settings, store: Store) -> str:
    earlier = digest(EARLIER_ENGLISH_EMBEDDER)
    if settings.language == "en" and any(earlier in name for name in store.vector_collections()):
        return EARLIER_ENGLISH_EMBEDDER
    return EMBEDDERS[settings.language]
