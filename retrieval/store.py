"""The base's only durable state, in Qdrant, embedded or on a server. Every call returns once its change is durable.

| Qdrant collection | holds |
|---|---|
| `NAME_documents` | A point for each record, and one for the format and the revision |
| `NAME_refusals` | Why the latest uploads that failed could not be read |
| `NAME_passages_EMBEDDER…`, `NAME_hybrid_EMBEDDER` | Vectors, as `embedded` and `served` lay them out |
"""

import logging
import re
import threading
import time
from collections.abc import Iterable, Iterator, Sequence
from contextlib import AbstractContextManager, contextmanager, nullcontext, suppress
from pathlib import Path
from typing import Any, NamedTuple, TypeVar
from uuid import NAMESPACE_URL, uuid4, uuid5

import msgspec
from qdrant_client import QdrantClient, models
from qdrant_client.common.client_exceptions import QdrantException
from qdrant_client.http.exceptions import ApiException, ResponseHandlingException, UnexpectedResponse

from retrieval.errors import KnowledgeError
from retrieval.records import Record, digest
from retrieval.settings import Settings
from retrieval.transactions import one_transaction
from retrieval.types import DEFAULT_COLLECTION, Address

T = TypeVar("T")

FORMAT = 2
"""Format 1 had no collections, and no keyword vectors on a server."""
MAX_REFUSALS = 100
"""For each collection."""
_HEADER = 0
"""The id of the point that holds the format and the revision."""
MIN_SERVER_VERSION = (1, 19)
"""An earlier Qdrant ignores, in silence, the filter that keeps other collections out of the keyword scores."""

log = logging.getLogger("toolway.knowledge")


class Header(NamedTuple):
    format: int
    revision: str | None
    """It changes whenever the records do."""


class Store:
    def __init__(self, settings: Settings, path: Path | None) -> None:
        self.documents = f"{settings.collection}_documents"
        self._refusals = f"{settings.collection}_refusals"
        self._name = settings.collection
        self._existing: set[str] = set()
        # The embedded Qdrant is not safe for threads.
        self._lock: AbstractContextManager[Any] = nullcontext() if settings.qdrant_url else threading.Lock()
        self._folder = None if settings.qdrant_url else path
        self._client = _connect(settings, path)
        self._keep_private()

    def close(self) -> None:
        with self._lock:
            self._client.close()

    @contextmanager
    def qdrant(self) -> Iterator[QdrantClient]:
        try:
            with self._lock:
                yield self._client
        except (ApiException, QdrantException) as error:
            self._existing.clear()
            raise KnowledgeError(f"Qdrant failed; check rag.qdrant_url and rag.qdrant_api_key. {error}") from error

    def check_server(self) -> None:
        """Refuse a server that is too old. One behind a proxy that hides its version gets a warning."""
        needed = "{}.{}".format(*MIN_SERVER_VERSION)
        with self.qdrant() as qdrant:
            qdrant.collection_exists(self.documents)  # so that a wrong address or key is reported as such
            try:
                version = qdrant.info().version
            except (UnexpectedResponse, ResponseHandlingException, AssertionError, ValueError):
                version = ""
        numbers = re.match(r"v?(\d+)\.(\d+)", version)
        if numbers is None:
            log.warning("The server at rag.qdrant_url does not give its version. It must be Qdrant %s or later", needed)
        elif (int(numbers[1]), int(numbers[2])) < MIN_SERVER_VERSION:
            raise KnowledgeError(
                f"The server at rag.qdrant_url is Qdrant {numbers[1]}.{numbers[2]}. Upgrade it to {needed} or later."
            )

    def exists(self, name: str) -> bool:
        if name not in self._existing:
            with self.qdrant() as qdrant:
                if not qdrant.collection_exists(name):
                    return False
            self._existing.add(name)
        return True

    def create(self, name: str, **config: Any) -> None:
        """Make a Qdrant collection, unless it is there."""
        if self.exists(name):
            return
        with self.qdrant() as qdrant:
            try:
                qdrant.create_collection(name, **config)
            except (UnexpectedResponse, ValueError):
                if not qdrant.collection_exists(name):  # or else another replica or thread was first
                    raise
            self._keep_private()

    def _keep_private(self) -> None:
        """The embedded Qdrant makes its files as the umask has it. The folder above them is private from the start."""
        if self._folder:
            names = ("meta.json", ".lock", "collection", "collection/**/*")
            for path in [path for name in names for path in self._folder.glob(name)]:
                with suppress(OSError):  # a journal may be gone again
                    path.chmod(path.stat().st_mode & 0o700)

    def scroll(
        self, name: str, fields: list[str], where: models.Filter | None = None, page: int = 1000
    ) -> Iterator[models.Record]:
        offset = None
        while True:
            with self.qdrant() as qdrant:
                points, offset = qdrant.scroll(name, where, limit=page, offset=offset, with_payload=fields or False)
            yield from points
            if offset is None:
                return

    def retrieve(self, name: str, ids: Sequence[str], **parts: Any) -> Iterator[models.Record]:
        """Those of the points that exist."""
        if not self.exists(name):
            return
        for some in in_groups(ids, 1000):
            with self.qdrant() as qdrant:
                points = qdrant.retrieve(name, some, **parts)
            yield from points

    def upsert(self, name: str, points: Sequence[models.PointStruct], **condition: Any) -> None:
        for some in in_groups(points, 128):
            with self.qdrant() as qdrant, one_transaction(qdrant, name):
                qdrant.upsert(name, list(some), wait=True, **condition)

    def delete(self, name: str, ids: Sequence[str]) -> None:
        if not ids or not self.exists(name):
            return
        for some in in_groups(ids, 128):
            with self.qdrant() as qdrant, one_transaction(qdrant, name):
                qdrant.delete(name, models.PointIdsList(points=list(some)), wait=True)

    def header(self) -> Header:
        with self.qdrant() as qdrant:
            points = qdrant.retrieve(self.documents, [_HEADER])
        header = (points and points[0].payload) or {"format": 1}
        if header["format"] not in (1, FORMAT):
            raise KnowledgeError(
                f"The index has format {header['format']}, and this version of Toolway reads up to format {FORMAT}. "
                "Upgrade Toolway, or set rag.collection to another name to begin a new index."
            )
        return Header(header["format"], header.get("revision"))

    def new_revision(self) -> None:
        self.upsert(self.documents, [revision_point()])

    def refusals(self) -> dict[Address, str]:
        """The cause for each, oldest first."""
        if not self.exists(self._refusals):
            return {}
        payloads = [point.payload or {} for point in self.scroll(self._refusals, ["collection", "name", "cause", "at"])]
        return {(each["collection"], each["name"]): each["cause"] for each in sorted(payloads, key=lambda p: p["at"])}

    def note_uploads(self, collection: str, causes: dict[str, str | None]) -> None:
        """Keep why each of these files was refused. None forgets an earlier refusal."""
        earlier = [name for held_in, name in self.refusals() if held_in == collection]
        refused = [name for name, cause in causes.items() if cause][-MAX_REFUSALS:]
        kept = [*(name for name in earlier if name not in causes), *refused][-MAX_REFUSALS:]
        if not refused and kept == earlier:
            return
        self.create(self._refusals, vectors_config={})
        points = []
        for name in refused:
            payload = {"collection": collection, "name": name, "cause": causes[name], "at": time.time()}
            points.append(models.PointStruct(id=point_id((collection, name)), vector={}, payload=payload))
        self.upsert(self._refusals, points)
        self.delete(self._refusals, [point_id((collection, name)) for name in earlier if name not in kept])
        self.new_revision()

    def vectors_name(self, layout: str, embedder_identity: str) -> str:
        return f"{self._name}_{layout}_{digest(embedder_identity)}"

    def vector_collections(self) -> list[str]:
        """Those of every embedder."""
        ours = re.compile(rf"{self._name}_(passages|hybrid)(_[0-9a-f]{{24}}){{1,2}}")
        with self.qdrant() as qdrant:
            return [each.name for each in qdrant.get_collections().collections if ours.fullmatch(each.name)]

    def drop_vectors_except(self, prefixes: Iterable[str]) -> None:
        kept = tuple(prefixes)
        for name in self.vector_collections():
            if not name.startswith(kept):
                with self.qdrant() as qdrant:
                    qdrant.delete_collection(name)
                self._existing.discard(name)


def in_groups(items: Sequence[T], size: int) -> list[Sequence[T]]:
    return [items[start : start + size] for start in range(0, len(items), size)]


def point_id(address: Address) -> str:
    collection, name = address
    namespace = NAMESPACE_URL if collection == DEFAULT_COLLECTION else uuid5(NAMESPACE_URL, collection)
    return str(uuid5(namespace, name))


def record_point(record: Record, **fields: Any) -> models.PointStruct:
    payload = {"record": msgspec.json.encode(record).decode(), **fields}
    return models.PointStruct(id=point_id(record.source.address), vector={}, payload=payload)


def revision_point() -> models.PointStruct:
    return models.PointStruct(id=_HEADER, vector={}, payload={"format": FORMAT, "revision": uuid4().hex})


def decoded(points: Iterable[models.Record], field: str, kind: type[T]) -> Iterator[T]:
    """A JSON field of those points that have it."""
    for point in points:
        if point.payload and point.payload.get(field):
            yield msgspec.json.decode(point.payload[field], type=kind)


def _connect(settings: Settings, path: Path | None) -> QdrantClient:
    if url := settings.qdrant_url:
        # This is for a URL that names no port. Qdrant's own port speaks plain HTTP, unless it is set up otherwise.
        port = 443 if url.startswith("https:") else 6333
        return QdrantClient(url, port=port, api_key=settings.qdrant_api_key, timeout=30, check_compatibility=False)
    if path is None:
        return QdrantClient(":memory:")
    for folder in (*reversed(path.parents), path):
        if not folder.exists():
            folder.mkdir(mode=0o700, exist_ok=True)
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
