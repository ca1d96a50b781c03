"""`KnowledgeBase`, which the gateway, the commands and library users all work through."""

import asyncio
import logging
import threading
import time
from collections.abc import Callable, Iterable
from concurrent.futures import ThreadPoolExecutor
from importlib.util import find_spec
from pathlib import Path
from typing import TYPE_CHECKING, Literal, TypeVar

from retrieval.errors import DocumentError, KnowledgeError
from retrieval.folder import Folder
from retrieval.loaders import load
from retrieval.progress import Progress
from retrieval.rewriting import Messages, Rewriter, rewrite, transcript
from retrieval.settings import RERANKERS, Settings
from retrieval.types import Chunk, Document, DocumentInfo, Result, Source, Status

if TYPE_CHECKING:  # these bring in numpy and Qdrant, which take seconds, so they wait until the base is opened
    from retrieval.index import Index
    from retrieval.models import Reranker

T = TypeVar("T")

POLL_SECONDS = 1
RETRY_SECONDS = 15
PATIENCE_SECONDS = 20
"""For so long after the start `caveat` waits for indexing, so that a first question finds all of a small folder."""
CLOSE_SECONDS = 10
MAX_QUERY_CHARS = 2000
_EXTRA = ("sentence_transformers", "qdrant_client", "rank_bm25", "Stemmer", "markdownify", "mammoth", "pypdf")

log = logging.getLogger("toolway.knowledge")


class KnowledgeBase:
    """Documents, and hybrid search over them.

    The index is kept at the settings' `qdrant_url`, or else in the folder `path`, or else in memory. Making one is
    instant: the index and the models are opened when first needed.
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
        self._folder = Folder(Path(self.settings.knowledge_dir))
        self._progress = Progress()
        self._index: Index | None = None
        self._reranker: Reranker | None = None
        # Pools of our own: waiting for a model must not starve the event loop's pool, nor writes the searches.
        self._readers = ThreadPoolExecutor(4, "knowledge-read")
        self._writers = ThreadPoolExecutor(4, "knowledge-write")
        self._opening = threading.Lock()
        self._syncing = threading.Lock()
        self._watcher: threading.Thread | None = None
        self._repaired = self._caught_up = False
        self._patient_until = 0.0
        self._error: str | None = None

    def start(self) -> None:
        """Index `knowledge_dir`, and keep watching it, in the background."""
        if self._watcher is None:
            self._patient_until = time.monotonic() + PATIENCE_SECONDS
            self._watcher = threading.Thread(target=self._watch, name="knowledge", daemon=True)
            self._watcher.start()

    async def sync(self) -> None:
        """Index what has changed in `knowledge_dir`, once."""
        await _run(self._writers, self._sync)

    async def close(self) -> None:
        """Stop indexing, and let go of the index. Whatever was finished is kept."""
        self._progress.closing.set()
        await asyncio.to_thread(self._close)

    async def ingest(self, documents: Iterable[Document]) -> list[DocumentInfo]:
        """Add or replace documents, and return once they can be found. If one is invalid, none is added."""
        return await _run(self._writers, lambda: self._ingest(list(documents)))

    async def ingest_files(self, files: Iterable[tuple[str, bytes]]) -> tuple[list[DocumentInfo], dict[str, str]]:
        """Add files, each given as its name and its content. Return what was added, and why any file was not."""
        return await _run(self._writers, lambda: self._ingest_files(files))

    async def remove(self, doc_id: str) -> bool:
        """Remove a document, and say whether there was one."""
        return await _run(self._writers, lambda: self._remove(doc_id))

    async def documents(self) -> list[DocumentInfo]:
        """Every document, in the order of their ids."""
        records = await _run(self._readers, lambda: self._current().records())
        return sorted((record.info() for record in records), key=lambda info: info.doc_id)

    async def chunks(self, doc_id: str) -> list[Chunk]:
        """A document's chunks in order, or none if there is no such document."""
        record = await _run(self._readers, lambda: self._current().get(doc_id))
        return [record.chunk(span) for span in record.chunks] if record else []

    def search(
        self, query: str, top_k: int | None = None, *, max_chars: int | None = None, measure: Callable[[str], int] = len
    ) -> list[Result]:
        """The best documents, whole, or else cut to `max_chars` in all, as `measure` counts them."""
        top_k = self.settings.top_k if top_k is None else top_k
        if top_k < 1:
            raise ValueError(f"top_k must be at least 1, not {top_k}")
        index = self._current()
        if not query.strip() or not len(index):
            if self._watcher and not self._caught_up:
                log.warning("A search found nothing, because the first index has not been built yet")
            return []
        if self._watcher is None:
            self._repair()

        from retrieval.ranking import rank, rerank
        from retrieval.recall import recall

        query = query[:MAX_QUERY_CHARS].encode(errors="replace").decode()
        pool = self.settings.rerank_pool_size if self._reranker else 0
        matches = rank(index, query, self.settings.fusion, max(top_k, pool))
        if self._reranker:
            matches = rerank(matches, query, self._reranker, pool)
        return recall(matches[:top_k], max_chars, measure)

    async def asearch(
        self,
        query: str,
        top_k: int | None = None,
        *,
        messages: Messages = (),
        max_chars: int | None = None,
        measure: Callable[[str], int] = len,
    ) -> list[Result]:
        """`search`, off the event loop. Given the conversation, a follow-up is first made self-contained."""
        if self._rewriter:
            query = await rewrite(query, messages, self._rewriter)
        return await _run(self._readers, lambda: self.search(query, top_k, max_chars=max_chars, measure=measure))

    async def version(self, messages: Messages = ()) -> str:
        """Changes whenever the same search, in this conversation, could give another result."""
        conversation = transcript(messages) if self._rewriter else ""

        def version() -> str:
            from retrieval.records import digest

            return digest(self._current().version, repr(self.settings), conversation)

        return await _run(self._readers, version)

    async def caveat(self) -> str | None:
        """Why a search may now miss documents, if it may. Soon after `start`, it first waits for the folder."""
        while not (self._caught_up or self._error) and time.monotonic() < self._patient_until:  # noqa: ASYNC110
            await asyncio.sleep(0.05)
        if (state := self.status().state) == "ready":
            return None
        cause = "Indexing has failed" if state == "failed" else "Indexing has not finished"
        return f"{cause}, so some documents may be missing from these results."

    def status(self) -> Status:
        """Never waits."""
        index = self._index
        done, total = self._progress.counts()
        state: Literal["starting", "indexing", "ready", "failed"] = "indexing" if total else "ready"
        if self._watcher and not self._caught_up and not total:
            state = "starting"
        return Status(
            state="failed" if self._error else state,
            documents=len(index) if index else 0,
            passages=index.passage_count if index else 0,
            done=done,
            total=total,
            embedded=self._progress.embedded,
            unreadable=self._folder.unreadable,
            warnings=index.warnings() if index else [],
            error=self._error,
        )

    def _current(self) -> "Index":
        """The index, opened if need be, with what other processes have changed."""
        with self._opening:
            self._progress.check()
            if self._index is None:
                from retrieval.index import Index
                from retrieval.models import Reranker

                settings = self.settings
                if settings.rerank or (settings.rerank is None and settings.reranker):
                    self._reranker = Reranker(settings.reranker or RERANKERS[settings.language], self._progress)
                self._index = Index(settings, self._path, self._progress)
        self._index.refresh()
        return self._index

    def _repair(self) -> None:
        if not self._repaired:
            self._current().repair()
            self._repaired = True

    def _sync(self) -> None:
        with self._syncing:
            self._repair()
            self._folder.sync(self._current())

    def _watch(self) -> None:
        reported = None
        while True:
            try:
                self._sync()
                self._caught_up = True
                if (index := self._current()).version != reported:
                    reported = index.version
                    log.info(
                        "The knowledge base is up to date. Documents: %d, passages: %d", len(index), index.passage_count
                    )
                if len(index):  # so that no search has to wait for a model
                    index.embedder.load()
                    if self._reranker:
                        self._reranker.load()
                self._error = None
            except Exception as error:
                if str(error) != self._error and not self._progress.closing.is_set():
                    log.error("Indexing failed: %s", error, exc_info=not isinstance(error, KnowledgeError))
                    self._error = str(error)
            if self._progress.closing.wait(RETRY_SECONDS if self._error else POLL_SECONDS):
                return

    def _close(self) -> None:
        deadline, watcher = time.monotonic() + CLOSE_SECONDS, self._watcher
        # It stops after the batch in hand. Exiting in the middle of one would abort the process.
        while watcher and watcher.is_alive() and not self._progress.is_stalled() and time.monotonic() < deadline:
            watcher.join(0.05)
        with self._opening:
            if self._index is not None:
                self._index.close()

    def _ingest(self, documents: list[Document]) -> list[DocumentInfo]:
        index = self._current()
        seen = set()
        for document in documents:
            document.check()
            self._refuse_file(index, document.doc_id, "edit that file, or use another doc_id")
            if document.doc_id in seen:
                raise DocumentError(f"Two of the documents have the doc_id {document.doc_id!r}")
            seen.add(document.doc_id)
        index.write([Source(document) for document in documents])
        return [record.info() for document in documents if (record := index.get(document.doc_id))]

    def _ingest_files(self, files: Iterable[tuple[str, bytes]]) -> tuple[list[DocumentInfo], dict[str, str]]:
        added: dict[str, DocumentInfo] = {}
        unreadable = {}
        for name, data in self._progress.over(list(files)):
            try:
                documents = load(name, data)
                if taken := added.keys() & {document.doc_id for document in documents}:
                    raise DocumentError(f"an earlier file has the id {min(taken)!r} too")
                added |= {info.doc_id: info for info in self._ingest(documents)}
            except DocumentError as error:
                unreadable[name] = str(error)
        return list(added.values()), unreadable

    def _remove(self, doc_id: str) -> bool:
        index = self._current()
        self._refuse_file(index, doc_id, "remove it there")
        found = index.get(doc_id) is not None
        index.remove([doc_id])
        return found

    def _refuse_file(self, index: "Index", doc_id: str, advice: str) -> None:
        file = record.source.file if (record := index.get(doc_id)) else None
        if file and (path := Path(self.settings.knowledge_dir, file)).exists():
            raise DocumentError(f"The document {doc_id!r} comes from {path}, which is watched; {advice}")


async def _run(pool: ThreadPoolExecutor, work: Callable[[], T]) -> T:
    return await asyncio.get_running_loop().run_in_executor(pool, work)
