"""The settings of the knowledge base: the `rag` section of the configuration."""

import re
from pathlib import Path
from typing import Annotated, Literal

import msgspec

from retrieval.errors import DocumentError
from retrieval.types import DEFAULT_COLLECTION, check_collection

Positive = Annotated[int, msgspec.Meta(ge=1)]
Fusion = Literal["score", "rrf"]

EMBEDDERS = {
    "en": "ibm-granite/granite-embedding-30m-english",
    "multilingual": "sentence-transformers/paraphrase-multilingual-MiniLM-L12-v2",
}
EARLIER_ENGLISH_EMBEDDER = "sentence-transformers/all-MiniLM-L6-v2"
"""An index that was built with it keeps it, so that an upgrade embeds nothing again."""
RERANKERS = {
    "en": "cross-encoder/ms-marco-MiniLM-L6-v2",
    "multilingual": "cross-encoder/mmarco-mMiniLMv2-L12-H384-v1",
}


class CollectionSettings(msgspec.Struct, kw_only=True, frozen=True, forbid_unknown_fields=True):
    """A collection that has a folder. One that only takes uploads needs no settings."""

    dir: Path
    """The folder of documents that is indexed and watched."""


class Settings(msgspec.Struct, kw_only=True, frozen=True, forbid_unknown_fields=True):
    """The knowledge base."""

    enabled: bool | None = None
    """Null turns the knowledge base on where `knowledge_dir` exists or `collections` has any. True needs no folder."""
    knowledge_dir: Path = Path("knowledge")
    """The watched folder of the collection `default`."""
    collections: dict[str, CollectionSettings] = {}
    """Other watched folders, by the names of their collections."""
    language: Literal["auto", "en", "multilingual"] = "auto"
    """`auto` gives English documents the English models, and others the multilingual ones. The rest force one kind."""
    embedder: str | None = None
    """A sentence-transformers model, by name or folder, for all documents, in place of the defaults."""
    query_prefix: str | None = None
    """Text that the embedder expects before a query. Null: what its family or its own files call for."""
    passage_prefix: str | None = None
    """The same, before a passage."""
    qdrant_url: str | None = None
    """A Qdrant server, in place of the embedded one. Several workers or replicas need it."""
    qdrant_api_key: str | None = None
    """The key of the Qdrant server."""
    collection: Annotated[str, msgspec.Meta(pattern=r"^[A-Za-z0-9_-]{1,64}$")] = "toolway"
    """What the names of the base's Qdrant collections begin with."""
    fusion: Fusion = "score"
    """How keyword and vector hits are merged: by their scaled scores, or by their ranks."""
    short_threshold: Annotated[int, msgspec.Meta(ge=0)] = 5000
    """A document with fewer characters than this stays one chunk."""
    chunk_size: Annotated[int, msgspec.Meta(ge=100)] = 6000
    """The most characters in a chunk of a longer document."""
    chunk_overlap: Annotated[int, msgspec.Meta(ge=0)] = 500
    """The most characters that a chunk repeats of the one before."""
    clean_patterns: tuple[str, ...] = ()
    """Regular expressions for text to remove from documents, besides the built-in rules. Code and tables are spared."""
    rerank: bool | None = None
    """Whether a cross-encoder reorders the best hits. Null: only where `reranker` names one."""
    reranker: str | None = None
    """A cross-encoder, by name or folder, in place of the defaults."""
    rerank_pool_size: Positive = 20
    """How many of the best hits are reranked."""
    top_k: Positive = 5
    """How many documents a search returns."""
    rewrite_model: str | None = None
    """A light model that makes a follow-up question self-contained. Null searches for the query as it is."""

    @property
    def folders(self) -> dict[str, Path]:
        """The watched folder of each collection that has one."""
        named = {name: Path(collection.dir) for name, collection in self.collections.items()}
        return {DEFAULT_COLLECTION: Path(self.knowledge_dir)} | named

    @property
    def is_on(self) -> bool:
        if self.enabled is None:
            return bool(self.collections) or Path(self.knowledge_dir).is_dir()
        return self.enabled

    def relative_to(self, folder: Path) -> "Settings":
        """The same, with relative paths beginning at this folder."""
        collections = {name: CollectionSettings(dir=folder / each.dir) for name, each in self.collections.items()}
        return msgspec.structs.replace(self, knowledge_dir=folder / self.knowledge_dir, collections=collections)

    def __post_init__(self) -> None:
        if any(isinstance(collection, dict) for collection in self.collections.values()):  # as Python callers write it
            typed = {n: CollectionSettings(**c) if isinstance(c, dict) else c for n, c in self.collections.items()}
            msgspec.structs.force_setattr(self, "collections", typed)
        try:
            for name in self.collections:
                check_collection(name)
        except DocumentError as error:
            raise ValueError(f"collections: {error}") from None
        if self.chunk_overlap >= self.chunk_size:
            raise ValueError(f"chunk_overlap ({self.chunk_overlap}) must be less than chunk_size ({self.chunk_size})")
        if self.qdrant_url is not None and not re.match(r"https?://[^/\s]", self.qdrant_url):
            raise ValueError("qdrant_url must be a URL that begins with http:// or https://")
        for pattern in self.clean_patterns:
            try:
                re.compile(pattern)
            except re.error as error:
                raise ValueError(f"clean_patterns: {pattern!r} is not a regular expression: {error}") from None
