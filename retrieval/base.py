"""`KnowledgeBase`, which the gateway, the commands and library users all work through."""

import asyncio
import heapq
import logging
import threading
import time
from collections.abc import Callable, Iterable
from concurrent.futures import ThreadPoolExecutor
from functools import partial
from importlib.util import find_spec
from pathlib import Path
from typing import TYPE_CHECKING, Literal, TypeVar

from retrieval.errors import DocumentError, KnowledgeError
from retrieval.folder import Folder
from retrieval.ordering import OrderedWrites
from retrieval.progress import Progress
from retrieval.rewriting import Messages, Rewriter, rewrite, transcript
from retrieval.settings import Settings
from retrieval.types import (
    DEFAULT_COLLECTION,
    MAX_ID_CHARS,
    Address,
    Chunk,
    Document,
    DocumentInfo,
    Result,
    Source,
    Status,
    check_collection,
    shown,
    whole_characters,
)

if TYPE_CHECKING:  # these bring in numpy and Qdrant, which take seconds, so they wait until the base is opened
    from retrieval.index import Index
    from retrieval.models import Rerankers

T = TypeVar("T")

POLL_SECONDS = 1
RETRY_SECONDS = 15
PATIENCE_SECONDS = 20
"""For so long after the start `caveat` waits for indexing, so that a first question finds all of a small folder."""
CLOSE_SECONDS = 10
MAX_QUERY_CHARS = 2000
_EXTRA = ("sentence_transformers", "qdrant_client", "rank_bm25", "py3langid", "Stemmer", "markdownify")

log = logging.getLogger("toolway.knowledge")


class KnowledgeBase:
    """Documents, and hybrid search over them.

    The index is kept at the settings' `qdrant_url`, or else in the folder `path`, or else in memory. Making one is
    instant: the index and the models are opened when first needed.

    Where a method takes `collections`, they are names, and None means all.
    """

    def __init__(
        self, settings: Settings | None = None, path: str | Path | None = None, rewriter: Rewriter | None = None
    ) -> None:
        if missing := [module for module in _EXTRA if find_spec(module) is None]:
            raise KnowledgeError(
                f"The knowledge base needs the rag extra ({missing[0]} is not installed). "
                'Run `pip install ".[rag]"` in your clone of Toolway.'
            )
        self.settings = settings or Settings()
        self._path = None if path is None else Path(path)
        self._rewriter = rewriter
        folders = self.settings.folders
        self._folders = [
            Folder(name, root, [folders[other] for other in folders if other != name]) for name, root in folders.items()
        ]
        self._progress = Progress()
        self._index: Index | None = None
        self._rerankers: Rerankers | None = None
        # Pools of our own: waiting for a model must not starve the event loop's pool, nor writes the searches.
        self._readers = ThreadPoolExecutor(4, "knowledge-read")
        self._writers = OrderedWrites()
        self._opening = threading.Lock()
        self._syncing = threading.Lock()
        self._watcher: threading.Thread | None = None
        self._repaired = False
        self._caught_up = False
        self._patient_until = 0.0
        self._error: str | None = None

    def start(self) -> None:
        """Index the folders, and keep watching them, in the background."""
        if self._watcher is None:
            self._patient_until = time.monotonic() + PATIENCE_SECONDS
            self._watcher = threading.Thread(target=self._watch, name="knowledge", daemon=True)
            self._watcher.start()

    async def sync(self) -> None:
        """Index what has changed in the folders, once."""
        await self._writers.run([], self._sync)

    async def close(self) -> None:
        """Stop indexing, and let go of the index. Whatever was finished is kept."""
        self._progress.closing.set()
        await asyncio.to_thread(self._close)

    async def ingest(self, documents: Iterable[Document]) -> list[DocumentInfo]:
        """Add or replace documents, and return once they can be found. If one is invalid, none is added."""
        given = list(documents)
        received = time.time()
        addresses = [(str(document.collection), str(document.doc_id)) for document in given]
        return await self._writers.run(addresses, lambda: self._ingest(given, received))

    async def ingest_files(
        self, files: Iterable[tuple[str, bytes]], collection: str = DEFAULT_COLLECTION
    ) -> tuple[list[DocumentInfo], dict[str, str]]:
        """Add files, each given as its name and its content. Return what was added, and why any file was not.

        A file replaces all that an earlier one of its name brought.
        """
        check_collection(collection)
        given = list(files)
        received = time.time()

        def add() -> tuple[list[DocumentInfo], dict[str, str]]:
            from retrieval.uploads import add_files

            return add_files(self._current(), collection, given, received)

        return await self._writers.run([(collection, name) for name, _ in given], add)

    async def remove(self, doc_id: str, collection: str = DEFAULT_COLLECTION) -> bool:
        """Remove a document, or all that came from an uploaded file of this name, and say whether there was any."""

        def remove() -> bool:
            from retrieval import uploads

            return uploads.remove(self._current(), collection, doc_id)

        return await self._writers.run([(collection, doc_id)], remove)

    def refusals(self) -> list[Address]:
        """The collection and the name of each upload that the status lists as unreadable. Never waits."""
        return list(self._index.census.refusals) if self._index else []

    async def note_refusals(self, causes: dict[str, str], collection: str = DEFAULT_COLLECTION) -> None:
        """Have the status list uploads that were refused before they came here, each with its cause."""
        check_collection(collection)
        noted: dict[str, str | None] = {name[:MAX_ID_CHARS]: cause for name, cause in causes.items()}
        await self._writers.run([], lambda: self._current().note_uploads(collection, noted))

    async def dismiss_refusal(self, name: str, collection: str = DEFAULT_COLLECTION) -> None:
        await self._writers.run([], lambda: self._current().note_uploads(collection, {name: None}))

    async def collections(self) -> list[str]:
        """The names of those that hold a document."""
        return await self._read(lambda: sorted(self._current().census.documents))

    async def documents(
        self,
        collections: Iterable[str] | None = None,
        *,
        where: Callable[[DocumentInfo], bool] | None = None,
        limit: int | None = None,
    ) -> list[DocumentInfo]:
        """The documents, or the first `limit` of those that pass `where`, in the order of collection and id."""

        def documents() -> list[DocumentInfo]:
            index = self._current()
            infos = filter(where, (entry.info for entry in index.entries(_among(index, collections))))
            return sorted(infos, key=_address) if limit is None else heapq.nsmallest(limit, infos, key=_address)

        return await self._read(documents)

    async def chunks(self, doc_id: str, collection: str = DEFAULT_COLLECTION) -> list[Chunk]:
        """A document's chunks in order, or none if there is no such document."""
        record = await self._read(lambda: self._current().record((collection, doc_id)))
        return [record.chunk(span) for span in record.chunks] if record else []

    async def passage(self, doc_id: str, label: str, collection: str = DEFAULT_COLLECTION) -> Result | None:
        """The passage that a result gave this label, unless it has been changed or removed since."""

        def passage() -> Result | None:
            from retrieval.recall import cited

            record = self._current().record((collection, doc_id))
            return cited(record, label) if record else None

        return await self._read(passage)

    def search(
        self,
        query: str,
        top_k: int | None = None,
        *,
        collections: Iterable[str] | None = None,
        max_chars: int | None = None,
        measure: Callable[[str], int] = len,
        passage_cost: int = 0,
    ) -> list[Result]:
        """The best documents, whole, or else cut to `max_chars` in all.

        `measure` counts a text's characters, and `passage_cost` is what the caller will add to each passage.
        """
        top_k = self.settings.top_k if top_k is None else top_k
        if top_k < 1:
            raise ValueError(f"top_k must be at least 1, not {top_k}")
        index = self._current()
        searched = _among(index, collections)
        if not query.strip() or not searched:
            if self._watcher and not self._caught_up:
                log.warning("A search found nothing, because the first index has not been built yet")
            return []
        if self._watcher is None:
            self._repair()

        from retrieval.ranking import rank, rerank
        from retrieval.recall import recall

        query = whole_characters(query[:MAX_QUERY_CHARS])
        pool = self.settings.rerank_pool_size if self._rerankers else 0
        matches = rank(index, query, self.settings.fusion, max(top_k, pool), searched)
        if self._rerankers:
            matches = rerank(matches, query, self._rerankers, pool)
        return recall(matches[:top_k], query, index.embedder_of, max_chars, measure, passage_cost)

    async def asearch(
        self,
        query: str,
        top_k: int | None = None,
        *,
        collections: Iterable[str] | None = None,
        messages: Messages = (),
        max_chars: int | None = None,
        measure: Callable[[str], int] = len,
        passage_cost: int = 0,
    ) -> list[Result]:
        """`search`, off the event loop. Given the conversation, a follow-up is first made self-contained."""
        if self._rewriter:
            query = await rewrite(query, messages, self._rewriter)
        search = partial(
            self.search, collections=collections, max_chars=max_chars, measure=measure, passage_cost=passage_cost
        )
        return await self._read(lambda: search(query, top_k))

    async def version(self, messages: Messages = ()) -> str:
        """Changes whenever the same search, in this conversation, could give another result."""
        conversation = transcript(messages) if self._rewriter else ""

        def version() -> str:
            from retrieval.records import digest

            return digest(self._current().version, repr(self.settings), conversation)

        return await self._read(version)

    async def caveat(self) -> str | None:
        """Why a search may now miss documents, if it may. Soon after `start`, it first waits for the folder."""
        while not (self._caught_up or self._error) and time.monotonic() < self._patient_until:  # noqa: ASYNC110
            await asyncio.sleep(0.05)
        state = self._state(self._progress.counts()[1])
        if state == "ready":
            return None
        cause = "Indexing has failed" if state == "failed" else "Indexing has not finished"
        return f"{cause}, so some documents may be missing from these results."

    def status(self, wanted: Callable[[str], bool] = lambda collection: True) -> Status:
        """Never waits. Documents and files are those of the `wanted` collections; the work in hand is everybody's."""
        index = self._index
        done, total = self._progress.counts()
        state = self._state(total)
        documents = {name: n for name, n in sorted(index.census.documents.items()) if wanted(name)} if index else {}
        unreadable = dict(index.census.refusals) if index else {}
        for folder in self._folders:
            unreadable |= {(folder.collection, name): cause for name, cause in folder.unreadable.items()}
        return Status(
            state=state,
            documents=sum(documents.values()),
            collections=documents,
            passages=sum(index.census.passages.get(name, 0) for name in documents) if index else 0,
            done=done,
            total=total,
            progress=round(self._progress.share(), 4),
            embedded=self._progress.embedded,
            unreadable={shown(*address): cause for address, cause in unreadable.items() if wanted(address[0])},
            warnings=self._missing_folders(wanted) + (index.warnings(wanted) if index else []),
            outdated=index.outdated_uploads(wanted) if index else [],
            error=self._error,
        )

    def _state(self, in_hand: int) -> Literal["starting", "indexing", "ready", "failed"]:
        if self._error:
            return "failed"
        if in_hand:
            return "indexing"
        if self._watcher and not self._caught_up:
            return "starting"
        if self._index and self._index.claims:
            return "indexing"
        return "ready"

    def _missing_folders(self, wanted: Callable[[str], bool]) -> list[str]:
        names = [each.collection for each in self._folders if each.is_missing and wanted(each.collection)]
        return [
            f"The folder rag.collections.{name}.dir does not exist."
            for name in names
            if name in self.settings.collections
        ]

    async def _read(self, work: Callable[[], T]) -> T:
        return await asyncio.get_running_loop().run_in_executor(self._readers, work)

    def _current(self) -> "Index":
        """The index, opened if need be, with what other processes have changed."""
        with self._opening:
            self._progress.check()
            if self._index is None:
                from retrieval.index import open_index
                from retrieval.models import Rerankers

                settings = self.settings
                if settings.rerank or (settings.rerank is None and settings.reranker):
                    self._rerankers = Rerankers(settings, self._progress)
                self._index = open_index(settings, self._path, self._progress)
        self._index.refresh()
        return self._index

    def _repair(self) -> None:
        if not self._repaired:
            from retrieval.writing import repair

            repair(self._current())
            self._repaired = True

    def _sync(self) -> None:
        with self._syncing:
            self._repair()
            for folder in self._folders:
                folder.sync(self._current())

    def _watch(self) -> None:
        reported: object = None
        warned: set[str] = set()
        while True:
            try:
                self._sync()
                self._caught_up = True
                index = self._current()
                if index.version != reported:
                    reported = index.version
                    self._log_status(warned)
                self._load_models(index)
                self._error = None
            except Exception as error:
                if str(error) != self._error and not self._progress.closing.is_set():
                    log.error("Indexing failed: %s", error, exc_info=not isinstance(error, KnowledgeError))
                    self._error = str(error)
            if self._progress.closing.wait(RETRY_SECONDS if self._error else POLL_SECONDS):
                return

    def _load_models(self, index: "Index") -> None:
        """Those that the documents need, so that no search waits for a model, and one that is missing is reported."""
        for embedder in index.embedders_in(index.census.documents) or [index.main_embedder]:
            embedder.load()
            if self._rerankers:
                self._rerankers.choose(is_foreign=embedder is not index.main_embedder).load()

    def _log_status(self, warned: set[str]) -> None:
        status = self.status()
        log.info("The knowledge base is up to date. Documents: %d, passages: %d", status.documents, status.passages)
        for warning in status.warnings:
            if warning not in warned:
                log.warning("%s", warning)
        warned.intersection_update(status.warnings)
        warned.update(status.warnings)

    def _close(self) -> None:
        deadline = time.monotonic() + CLOSE_SECONDS
        watcher = self._watcher
        # It stops after the batch in hand. Exiting in the middle of one would abort the process.
        while watcher and watcher.is_alive() and not self._progress.is_stalled() and time.monotonic() < deadline:
            watcher.join(0.05)
        with self._opening:
            if self._index is not None:
                self._index.close()

    def _ingest(self, documents: list[Document], received: float) -> list[DocumentInfo]:
        from retrieval.writing import Writer

        seen = set()
        for document in documents:
            document.check()
            if _address(document) in seen:
                raise DocumentError(f"Two of the documents have the doc_id {document.doc_id!r}")
            seen.add(_address(document))
        with Writer(self._current(), received) as writer:
            return writer.add([Source(document) for document in documents])


def _address(document: Document | DocumentInfo) -> Address:
    return document.collection, document.doc_id


def _among(index: "Index", collections: Iterable[str] | None) -> list[str]:
    """Those of the collections that hold a document."""
    if isinstance(collections, str):
        raise TypeError(f"collections must be a list of names, such as [{collections!r}]")
    held = index.census.documents.keys()
    return sorted(held if collections is None else held & set(collections))
