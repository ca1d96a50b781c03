"""The base's only durable state: two kinds of Qdrant collection, embedded or on a server.

`NAME_documents` holds one point for each record, and one for the format and the revision. `NAME_passages_DIGEST` holds
the vectors of one embedder. Nothing here filters by payload, which the embedded Qdrant does slowly.
"""

import threading
from collections.abc import Iterator, Sequence
from contextlib import AbstractContextManager, contextmanager, nullcontext
from pathlib import Path
from typing import Any
from uuid import NAMESPACE_URL, uuid4, uuid5

import msgspec
from qdrant_client import QdrantClient, models
from qdrant_client.common.client_exceptions import QdrantException
from qdrant_client.http.exceptions import ApiException, UnexpectedResponse

from retrieval.errors import KnowledgeError
from retrieval.models import Vectors
from retrieval.records import Record, digest
from retrieval.settings import Settings

FORMAT = 1
_HEADER = 0
"""The id of the point that holds the format and the revision."""


class Store:
    """Records and vectors. Every call returns once its change is durable."""

    def __init__(self, settings: Settings, path: Path | None, embedder_identity: str) -> None:
        self.shared = settings.qdrant_url is not None
        self._documents = f"{settings.collection}_documents"
        self._passages_prefix = f"{settings.collection}_passages_"
        self._passages = self._passages_prefix + digest(embedder_identity)
        self._has_passages = False
        # The embedded Qdrant is not safe for threads.
        self._lock: AbstractContextManager[Any] = nullcontext() if self.shared else threading.Lock()
        self._client = _connect(settings, path)
        try:
            self._create(self._documents, {})
            self.revision()
        except KnowledgeError:
            self.close()
            raise

    def close(self) -> None:
        with self._lock:
            self._client.close()

    @contextmanager
    def _qdrant(self) -> Iterator[QdrantClient]:
        try:
            with self._lock:
                yield self._client
        except (ApiException, QdrantException) as error:
            self._has_passages = False
            raise KnowledgeError(f"Qdrant failed; check rag.qdrant_url and rag.qdrant_api_key. {error}") from error

    def _create(self, name: str, vectors: Any) -> None:
        with self._qdrant() as qdrant:
            try:
                if not qdrant.collection_exists(name):
                    qdrant.create_collection(name, vectors_config=vectors)
            except UnexpectedResponse:
                if not qdrant.collection_exists(name):  # or else another replica was first
                    raise

    def _scroll(self, name: str, fields: list[str]) -> Iterator[models.Record]:
        offset = None
        while True:
            with self._qdrant() as qdrant:
                points, offset = qdrant.scroll(name, limit=10_000, offset=offset, with_payload=fields or False)
            yield from points
            if offset is None:
                return

    def revision(self) -> str | None:
        """Changes whenever the records do."""
        with self._qdrant() as qdrant:
            points = qdrant.retrieve(self._documents, [_HEADER])
        header = (points and points[0].payload) or {"format": FORMAT}
        if header["format"] != FORMAT:
            raise KnowledgeError(
                f"The index has format {header['format']}, and this version of Toolway reads format {FORMAT}. "
                "Upgrade Toolway, or set rag.collection to another name to begin a new index."
            )
        return header.get("revision")

    def _new_revision(self) -> models.PointStruct:
        return models.PointStruct(id=_HEADER, vector={}, payload={"format": FORMAT, "revision": uuid4().hex})

    def stamps(self) -> dict[str, str]:
        """Something that changes with the record, for each doc_id."""
        payloads = (point.payload or {} for point in self._scroll(self._documents, ["doc_id", "stamp"]))
        return {payload["doc_id"]: payload["stamp"] for payload in payloads if payload}

    def records(self, doc_ids: Sequence[str]) -> Iterator[Record]:
        for start in range(0, len(doc_ids), 64):
            with self._qdrant() as qdrant:
                points = qdrant.retrieve(self._documents, [_point_id(i) for i in doc_ids[start : start + 64]])
            yield from (msgspec.json.decode(point.payload["record"], type=Record) for point in points if point.payload)

    def put_record(self, record: Record) -> None:
        payload = {"doc_id": record.doc_id, "stamp": record.stamp, "record": msgspec.json.encode(record).decode()}
        point = models.PointStruct(id=_point_id(record.doc_id), vector={}, payload=payload)
        with self._qdrant() as qdrant:
            qdrant.upsert(self._documents, [point, self._new_revision()], wait=True)

    def delete_record(self, doc_id: str) -> None:
        with self._qdrant() as qdrant:
            qdrant.delete(self._documents, models.PointIdsList(points=[_point_id(doc_id)]), wait=True)
            qdrant.upsert(self._documents, [self._new_revision()], wait=True)

    def _any_passages(self) -> bool:
        if not self._has_passages:
            with self._qdrant() as qdrant:
                self._has_passages = qdrant.collection_exists(self._passages)
        return self._has_passages

    def vector_ids(self) -> set[str]:
        return {str(point.id) for point in self._scroll(self._passages, [])} if self._any_passages() else set()

    def put_vectors(self, ids: Sequence[str], vectors: Vectors) -> None:
        if not self._any_passages():  # the vectors have length 1, so their product is the cosine
            self._create(self._passages, models.VectorParams(size=vectors.shape[1], distance=models.Distance.DOT))
        with self._qdrant() as qdrant:
            qdrant.upsert(self._passages, models.Batch(ids=list(ids), vectors=vectors.tolist()), wait=True)

    def delete_vectors(self, ids: Sequence[str]) -> None:
        if not self._any_passages():
            return
        for start in range(0, len(ids), 64):
            with self._qdrant() as qdrant:
                qdrant.delete(self._passages, models.PointIdsList(points=list(ids[start : start + 64])), wait=True)

    def nearest(self, vector: Vectors, limit: int) -> list[tuple[str, float]]:
        if not self._any_passages():
            return []
        with self._qdrant() as qdrant:
            found = qdrant.query_points(self._passages, vector, limit=limit, with_payload=False)
        return [(str(point.id), point.score) for point in found.points]

    def drop_other_embedders(self) -> None:
        with self._qdrant() as qdrant:
            names = {collection.name for collection in qdrant.get_collections().collections}
            for name in names - {self._passages}:
                if name.startswith(self._passages_prefix) and len(name) == len(self._passages):
                    qdrant.delete_collection(name)


def _point_id(doc_id: str) -> str:
    return str(uuid5(NAMESPACE_URL, doc_id))


def _connect(settings: Settings, path: Path | None) -> QdrantClient:
    if settings.qdrant_url:
        return QdrantClient(settings.qdrant_url, api_key=settings.qdrant_api_key, timeout=30, check_compatibility=False)
    if path is None:
        return QdrantClient(":memory:")
    try:
        return QdrantClient(path=str(path), force_disable_check_same_thread=True)
    except RuntimeError as error:
        raise KnowledgeError(
            f"Another process has the index in {path} open, and the embedded Qdrant allows only one. "
            "Stop it, or set rag.qdrant_url so that processes can share the base."
        ) from error
    except Exception as error:  # damaged files fail as JSON, SQLite or pickle
        raise KnowledgeError(
            f"The index in {path} cannot be opened ({error}). Restore that folder, or remove it to index afresh."
        ) from error
