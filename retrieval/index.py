"""What the embedded index and a server's have in common: records, their vectors, and the order of a commit.

A record is the commit point: its vectors are stored before it, and those that it replaces are deleted after it. A
vector with no record is ignored. So wherever a kill falls, each document is found whole, in one version.

By default there are two embedders: the main one for English, and one for other languages. Each has its own recipe and
its own vectors, and is loaded only if a document needs it. There is one keyword index for all.
"""

import threading
from abc import ABC, abstractmethod
from collections.abc import Callable, Collection, Iterator, Sequence
from dataclasses import dataclass, field, replace
from pathlib import Path

from retrieval.language import is_foreign
from retrieval.models import Embedder, Vectors
from retrieval.progress import Progress
from retrieval.records import Entry, Record, digest, titled
from retrieval.settings import EARLIER_ENGLISH_EMBEDDER, EMBEDDERS, Settings
from retrieval.store import Store
from retrieval.types import Address, Document, Source, shown

RECIPE = 3
"""Raise it when cleaning or splitting changes, and stored documents are indexed again."""
_ENGLISH_EMBEDDERS = (EMBEDDERS["en"], EARLIER_ENGLISH_EMBEDDER)
_NAMED_UPLOADS = 20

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
    """Documents that have a warning, or are outdated or misread. A server gives only the first of them."""
    refusals: dict[Address, str] = field(default_factory=dict)


class Index(ABC):
    """Safe for threads. Embedding holds no lock, so searches and small writes go on beside a long one."""

    def __init__(self, settings: Settings, store: Store, progress: Progress) -> None:
        self.settings = settings
        self.progress = progress
        self.store = store
        names = _embedder_names(settings, store)
        self.embedders = [Embedder(name, progress, settings.query_prefix, settings.passage_prefix) for name in names]
        self.main_embedder = self.embedders[0]
        self.identities = {embedder: embedder.identity() for embedder in self.embedders}
        shape = settings.short_threshold, settings.chunk_size, settings.chunk_overlap, settings.clean_patterns
        self.recipes = {embedder: digest(RECIPE, identity, shape) for embedder, identity in self.identities.items()}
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

    def embedder_for(self, document: Document) -> Embedder:
        """The one that suits its language."""
        if len(self.embedders) > 1 and is_foreign(titled(document)):
            return self.embedders[1]
        return self.main_embedder

    def embedder_of(self, record: Record | Entry) -> Embedder:
        """The one that its recipe names. An outdated recipe counts as the main embedder's."""
        return next((each for each, recipe in self.recipes.items() if recipe == record.recipe), self.main_embedder)

    def is_misread(self, entry: Entry) -> bool:
        """Whether it is not in English, and an English embedder has it."""
        return entry.is_foreign and self.embedder_of(entry).name in _ENGLISH_EMBEDDERS

    def is_outdated(self, entry: Entry) -> bool:
        """A foreign document that the main embedder has is not: an index from before there were two stays as it is."""
        embedder = self.embedder_of(entry)
        return entry.recipe != self.recipes[embedder] or not (embedder is self.main_embedder or entry.is_foreign)

    def entry(self, address: Address) -> Entry | None:
        return self.entries_at([address]).get(address)

    def outdated_uploads(self, wanted: Callable[[str], bool]) -> list[str]:
        infos = (entry.info for entry in self.census.flagged if entry.info.outdated and wanted(entry.info.collection))
        return sorted(shown(info.collection, info.upload or info.doc_id) for info in infos)

    def warnings(self, wanted: Callable[[str], bool]) -> list[str]:
        flagged = sorted((e for e in self.census.flagged if wanted(e.info.collection)), key=lambda e: e.address)
        warnings = [f"{shown(*entry.address)}: {entry.info.warning}" for entry in flagged if entry.info.warning]
        if outdated := self.outdated_uploads(wanted):
            named = ", ".join(outdated[:_NAMED_UPLOADS])
            if len(outdated) > _NAMED_UPLOADS:
                named += f" and {len(outdated) - _NAMED_UPLOADS} more"
            warnings.append(f"These uploads would gain from being sent again, since they are read better now: {named}.")
        misread = list(filter(self.is_misread, flagged))
        if misread:
            others = " and other documents" if len(misread) > 1 else ""
            remedy = (
                "Add it again" if len(self.embedders) > 1 else "Remove rag.language and rag.embedder, and add it again"
            )
            warnings.insert(
                0,
                f"The text of {shown(*misread[0].address)!r}{others} does not look like English, but was indexed as "
                f"English. {remedy}, or it is found by its exact words alone.",
            )
        return warnings

    def commit(self, batch: Sequence[Embedded], is_wanted: Callable[[Record, Entry | None], bool]) -> None:
        """Store the records that are still wanted, given what each would now replace."""
        with self._committing:
            held = self.entries_at([record.source.address for record, _ in batch])
            batch = [(new, vectors) for new, vectors in batch if is_wanted(new, held.get(new.source.address))]
            if not batch:
                return
            self._put_vectors([(record, vectors) for record, vectors in batch if vectors is not None])
            self._put_records([record for record, _ in batch])
            replaced = []
            for new, _ in batch:
                old = held.get(new.source.address)
                if old and old.key != new.key:
                    replaced.append(old)
            self._delete_vectors(replaced)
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
    def vector_hits(self, embedder: Embedder, vector: Vectors, collections: Collection[str], limit: int) -> Hits: ...

    @abstractmethod
    def embedders_in(self, collections: Collection[str]) -> list[Embedder]:
        """Those that have a document there."""

    @abstractmethod
    def stale(self) -> list[Address]:
        """The documents that other settings shaped, or that lack a vector."""

    @abstractmethod
    def has_vectors(self, embedder: Embedder, record: Record) -> bool:
        """Whether all its passages are stored, as this embedder reads them."""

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
        if settings.qdrant_url:
            store.check_server()
        store.create(store.documents, vectors_config={})
        if settings.qdrant_url:
            return ServedIndex(settings, store, progress)
        return EmbeddedIndex(settings, store, progress)
    except BaseException:
        store.close()
        raise


def _embedder_names(settings: Settings, store: Store) -> list[str]:
    """The main one, and then any for other languages."""
    if settings.embedder:
        return [settings.embedder]
    if settings.language == "multilingual":
        return [EMBEDDERS["multilingual"]]
    english = EMBEDDERS["en"]
    if any(digest(EARLIER_ENGLISH_EMBEDDER) in name for name in store.vector_collections()):
        english = EARLIER_ENGLISH_EMBEDDER
    if settings.language == "en":
        return [english]
    return [english, EMBEDDERS["multilingual"]]
