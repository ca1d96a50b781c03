"""Adds documents in batches, and settles who has an id, so that no file's documents displace another's.

- A file is uploaded again, or a watched one changes: its documents are replaced, and those that it no longer has are
  removed.
- Two writes to one name overlap: the later waits for the earlier, and wins. Between replicas, their clocks decide for
  each document.
- A JSONL line has an id that is taken: it gets `FILE#ID`.
- A watched file has the name of an uploaded document: it gets `FILE#file`.
- An upload has the name of a watched file: it is refused.
- A JSON document has an id that is taken: it replaces that document, unless that is a watched file's.
- A JSONL upload meets documents that were added as JSON, or uploaded before the index had collections: if one of its
  lines is the same as the document with its id, it replaces those that it meets. Otherwise all are kept.
"""

import logging
import time
from collections.abc import Iterator, Sequence
from types import TracebackType
from typing import TypeVar

import numpy as np
from msgspec.structs import replace

from retrieval.errors import DocumentError, KnowledgeError
from retrieval.index import Embedded, Index
from retrieval.models import Embedder, Vectors
from retrieval.records import Entry, Record, digest, prepare
from retrieval.store import in_groups
from retrieval.types import Address, DocumentInfo, Source

T = TypeVar("T")

BATCH = 256
"""The passages that are gathered, from any number of documents, before they are embedded and stored."""
STEP = 32
"""The passages that are embedded between two reports of progress."""

log = logging.getLogger("toolway.knowledge")


class Writer:
    """One piece of work, on one thread. What it was given is durable, and can be found, once its `with` block ends."""

    def __init__(self, index: Index, received: float | None = None) -> None:
        self._index = index
        self._received = received or time.time()
        self._claimed: dict[Address, Source] = {}
        self._replacing: dict[Address, Entry | None] = {}
        self._waiting: list[Record] = []
        self._reusing: set[Address] = set()
        """Those of the waiting records whose vectors are stored already."""
        self._waiting_passages = 0
        self._obsolete: list[Entry] = []

    def __enter__(self) -> "Writer":
        with self._index.claiming:
            self._index.claims[self] = self._claimed
        return self

    def __exit__(self, kind: type[BaseException] | None, *_: BaseException | TracebackType | None) -> None:
        try:
            if kind is None:
                self.flush()
        finally:
            with self._index.claiming:
                del self._index.claims[self]

    def over(self, items: Sequence[T]) -> Iterator[T]:
        """Yield files or documents, with progress that does not end before the last batch is stored."""
        for number, item in enumerate(self._index.progress.over(items), 1):
            yield item
            if number == len(items):
                self.flush()

    def add(self, sources: Sequence[Source]) -> list[DocumentInfo]:
        """Add documents that were given one by one. Each replaces whatever has its id, except a watched file."""
        with self._index.claiming:
            held = self._index.entries_at([source.address for source in sources])
            for entry in held.values():
                refuse_watched(self._index, entry, "edit that file, or use another doc_id")
            self._claimed.update({source.address: source for source in sources})
        return self._write(self.over(sources), held)

    def add_file(self, sources: Sequence[Source], before: Sequence[Entry]) -> list[DocumentInfo]:
        """Make these the documents of their file, in place of those that it had `before`."""
        with self._index.claiming:
            wanted = [source.address for source in sources]
            held = self._index.entries_at(wanted + [_renamed(source).address for source in sources])
            # Format 1 did not record a document's upload. One unchanged line shows that this is the same file.
            is_known = not before and any(_is_unchanged(source, held.get(source.address)) for source in sources)
            sources = [self._with_free_id(source, held, is_known) for source in sources]
            self._claimed.update({source.address: source for source in sources})
        infos = self._write(self._index.progress.over(sources), held)
        kept = {source.address for source in sources}
        self._obsolete += [entry for entry in before if entry.address not in kept]
        return [replace(info, replaced=True) for info in infos] if before else infos

    def rewrite(self, record: Record) -> None:
        """Index a stored document again, unless it is replaced or removed meanwhile. Only a change is embedded."""
        self._replacing[record.source.address] = record.entry()
        suited = self._index.embedder_for(record.source.document)
        for embedder in dict.fromkeys([self._index.main_embedder, suited]):
            if self._index.has_vectors(embedder, record):
                fresh = replace(self._prepare(record.source, embedder), key=record.key, received=record.received)
                if replace(fresh, recipe=record.recipe) == record:
                    self._reusing.add(record.source.address)
                    self._queue(fresh)
                    return
        self._queue(replace(self._prepare(record.source, suited), received=record.received))

    def flush(self) -> None:
        waiting = self._waiting
        self._waiting = []
        self._waiting_passages = 0
        if waiting:
            self._index.commit(self._embed(waiting), self._is_wanted)
        self._replacing.clear()
        self._reusing.clear()
        self._index.remove(self._obsolete)
        self._obsolete = []

    def _with_free_id(self, source: Source, held: dict[Address, Entry], is_known: bool) -> Source:
        """Two JSONL files may both count from 1, and a watched file may have the name of an upload."""
        renamed = _renamed(source)
        if (entry := held.get(renamed.address)) and _same_file(entry.info, source):
            return renamed
        holders = self._holders(source.address, held)
        if all(_same_file(holder, source) for holder in holders):
            return source
        if source.upload:
            doc_id = source.document.doc_id
            if doc_id == source.upload and (entry := held.get(source.address)):
                refuse_watched(self._index, entry, "edit that file, or give this one another name")
                if entry.info.file:  # which has gone, with its folder
                    return source
            is_named_for_it = doc_id == source.upload or doc_id.startswith(f"{source.upload}#")
            if (is_named_for_it or is_known) and not any(holder.file or holder.upload for holder in holders):
                return source
        if not all(_same_file(holder, source) for holder in self._holders(renamed.address, held)):
            raise DocumentError(f"other documents have the ids {source.address[1]!r} and {renamed.address[1]!r}")
        return renamed

    def _holders(self, address: Address, held: dict[Address, Entry]) -> list[Source | DocumentInfo]:
        """The document that has this id, and those that are about to."""
        holders: list[Source | DocumentInfo] = [held[address].info] if address in held else []
        return holders + [claimed[address] for claimed in self._index.claims.values() if address in claimed]

    def _write(self, sources: Iterator[Source], held: dict[Address, Entry]) -> list[DocumentInfo]:
        infos = []
        for source in sources:
            old = held.get(source.address)
            embedder = self._index.embedder_for(source.document)
            is_embedded = old and old.recipe == self._index.recipes[embedder] and _has_text_of(source, old)
            if old and is_embedded and _has_origin_of(source, old):
                infos.append(replace(old.info, replaced=True))
                continue
            stored = self._index.record(source.address) if is_embedded else None
            if stored and stored.source.document != source.document:
                stored = None
            record = replace(stored or self._prepare(source, embedder), source=source, received=self._received)
            infos.append(replace(record.info(), replaced=old is not None))
            self._replacing[source.address] = old
            if stored:
                self._reusing.add(source.address)
            self._queue(record)
        return infos

    def _prepare(self, source: Source, embedder: Embedder) -> Record:
        return prepare(source, self._index.recipes[embedder], self._index.settings, embedder)

    def _queue(self, record: Record) -> None:
        self._waiting.append(record)
        self._waiting_passages += len(record.passages)
        if self._waiting_passages >= BATCH or len(record.passages) > STEP:  # a long one is embedded as its own work
            self.flush()

    def _embed(self, waiting: list[Record]) -> list[Embedded]:
        new = [record for record in waiting if record.source.address not in self._reusing]
        by_key: dict[str, Vectors] = {}
        for embedder in self._index.embedders:
            if own := [record for record in new if self._index.embedder_of(record) is embedder]:
                by_key |= self._embed_with(embedder, own)
        return [(record, by_key.get(record.key)) for record in waiting]

    def _embed_with(self, embedder: Embedder, new: list[Record]) -> dict[str, Vectors]:
        progress = self._index.progress
        texts = [record.to_embed(passage, embedder) for record in new for passage in record.passages]
        by_length = sorted(range(len(texts)), key=lambda number: len(texts[number]))  # so that little is padded
        vectors: dict[int, Vectors] = {}
        for numbers in progress.over(in_groups(by_length, STEP), counted=False):
            vectors.update(zip(numbers, embedder.passages([texts[number] for number in numbers]), strict=True))
            progress.advance(len(numbers))
        in_order = (vectors[number] for number in range(len(texts)))
        return {record.key: np.array([next(in_order) for _ in record.passages]) for record in new}

    def _is_wanted(self, record: Record, now: Entry | None) -> bool:
        """Another writer, perhaps on another replica, may have reached the document since we looked."""
        source = record.source
        if now == self._replacing[source.address]:
            return True
        if source.address not in self._claimed:  # it was only being indexed again
            return False
        if now is None:  # it was removed, with any vectors that we meant to keep
            return source.address not in self._reusing
        if (source.file or source.upload) and not _same_file(now.info, source):
            raise KnowledgeError(f"The id {record.doc_id!r} was taken while its file was indexed. Add the file again.")
        return now.received <= record.received


def repair(index: Index) -> None:
    """Index again what other settings shaped, or what lacks a vector, and sweep up after any kill."""
    if stale := index.stale():
        log.warning(
            "The embedder, the settings or the cleaning have changed, so %d documents are indexed again", len(stale)
        )
    with Writer(index) as writer:
        for address in writer.over(stale):
            if record := index.record(address):
                writer.rewrite(record)
    index.sweep()


def refuse_watched(index: Index, entry: Entry, advice: str) -> None:
    folder = index.settings.folders.get(entry.info.collection)
    file = entry.info.file
    if folder and file and (folder / file).exists():
        raise DocumentError(
            f"The document {entry.info.doc_id!r} comes from {folder / file}, which is watched; {advice}"
        )


def _renamed(source: Source) -> Source:
    """Under the id that it gets where its own is taken: `stores.jsonl#1`, or `good.md#file`."""
    name = source.file or source.upload
    doc_id = source.document.doc_id
    other_id = f"{name}#{'file' if doc_id == name else doc_id}"
    return replace(source, document=replace(source.document, doc_id=other_id))


def _same_file(holder: Source | DocumentInfo, source: Source) -> bool:
    return (holder.file, holder.upload) == (source.file, source.upload)


def _has_text_of(source: Source, entry: Entry) -> bool:
    return entry.document_digest == digest(source.document)


def _has_origin_of(source: Source, entry: Entry) -> bool:
    same_reading = (entry.file_digest, entry.info.warning) == (source.file_digest, source.warning)
    return same_reading and not entry.info.outdated and _same_file(entry.info, source)


def _is_unchanged(source: Source, entry: Entry | None) -> bool:
    return entry is not None and not (entry.info.file or entry.info.upload) and _has_text_of(source, entry)
