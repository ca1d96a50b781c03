"""What goes into the knowledge base and what comes out of it."""

from typing import Literal

import msgspec

from retrieval.errors import DocumentError

MAX_ID_CHARS = 1000


class Document(msgspec.Struct, kw_only=True, frozen=True, forbid_unknown_fields=True):
    """A text to be found. One with the `doc_id` of an earlier one replaces it."""

    doc_id: str
    title: str | None = None
    """By default the first heading, or else the id."""
    content: str
    """Form feeds separate its pages, if it has any."""
    format: Literal["markdown", "text"] = "markdown"

    def check(self) -> None:
        if not isinstance(self.doc_id, str) or not self.doc_id.strip() or len(self.doc_id) > MAX_ID_CHARS:
            raise DocumentError(f"A doc_id must be text of 1 to {MAX_ID_CHARS} characters, not {self.doc_id!r:.60}")
        if not (self.content.strip() or (self.title or "").strip()):
            raise DocumentError(f"The document {self.doc_id!r} has no content")
        try:
            msgspec.json.encode(self)
        except UnicodeEncodeError as error:
            raise DocumentError(f"The document {self.doc_id!r} is not valid Unicode: {error}") from None


class Source(msgspec.Struct, frozen=True):
    """A document as it was given, kept so that it can be indexed again under other settings."""

    document: Document
    file: str | None = None
    file_digest: str | None = None


class DocumentInfo(msgspec.Struct, kw_only=True, frozen=True):
    """An indexed document."""

    doc_id: str
    title: str
    file: str | None
    """Its file under `knowledge_dir`, if that is where it came from."""
    characters: int
    chunks: int
    summary: str
    keywords: list[str]


class Chunk(msgspec.Struct, kw_only=True, frozen=True):
    """A part of a document, with what says where it belongs."""

    doc_id: str
    title: str
    summary: str
    keywords: list[str]
    markdown: str


class Result(msgspec.Struct, kw_only=True, frozen=True):
    """A document that matches a query."""

    doc_id: str
    title: str
    content: str
    """Plain text, for people: all of the document, or as many of its best passages as the budget allows."""
    score: float
    """Between 0 and 1. It orders the results of one search, and means nothing between searches."""
    page: int | None
    """Where the best passage is."""
    heading: str | None
    markdown: str
    """The text of `content` in Markdown, with marks such as `[page 3]` for a model to cite."""


class Status(msgspec.Struct, kw_only=True, frozen=True):
    """What the base holds and what it is doing."""

    state: Literal["starting", "indexing", "ready", "failed"]
    documents: int
    passages: int
    done: int
    """How many of the `total` files or documents in hand have been dealt with."""
    total: int
    embedded: int
    """Passages embedded since the base was opened."""
    unreadable: dict[str, str]
    """The cause for each file of the folder that could not be read."""
    warnings: list[str]
    error: str | None
    """Why the state is `failed`. The base keeps trying."""
