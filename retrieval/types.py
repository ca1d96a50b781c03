"""What goes into the knowledge base and what comes out of it."""

import re
from typing import Literal

import msgspec

from retrieval.errors import DocumentError

MAX_ID_CHARS = 1000
DEFAULT_COLLECTION = "default"
COLLECTION_NAME = re.compile(r"[A-Za-z0-9][A-Za-z0-9_.-]{0,63}")
WEB_URL = re.compile(r"https?://[^\s\x00-\x1f]{1,2000}", re.IGNORECASE)
"""A document's URL becomes a link, so it must not be one that runs a script."""

Address = tuple[str, str]
"""A collection, and the id of a document or the name of a file in it."""


def check_collection(name: str) -> None:
    if not isinstance(name, str) or not COLLECTION_NAME.fullmatch(name):
        raise DocumentError(
            f"{name!r:.80} cannot name a collection. Use up to 64 ASCII letters, digits, '_', '.' and '-', "
            "and begin with a letter or a digit"
        )


def shown(collection: str, name: str) -> str:
    """A document or a file, as messages name it."""
    return name if collection == DEFAULT_COLLECTION else f"{collection}:{name}"


def whole_characters(text: str) -> str:
    """Half of a surrogate pair cannot be encoded, so it becomes the replacement character."""
    return text.encode("utf-16", "surrogatepass").decode("utf-16", "replace")


class Document(msgspec.Struct, kw_only=True, frozen=True, forbid_unknown_fields=True):
    """A text to be found. One with the `doc_id` of an earlier one in its collection replaces it."""

    doc_id: str
    """Your name for it, unique within its collection."""
    title: str | None = None
    """By default the first heading, or else the id."""
    content: str
    """Form feeds separate its pages, if it has any."""
    format: Literal["markdown", "text"] = "markdown"
    """How `content` is written."""
    collection: str = DEFAULT_COLLECTION
    """The collection to put it in."""
    url: str | None = None
    """Where a person can read the original. Citations link to it."""

    def check(self) -> None:
        check_collection(self.collection)
        if self.url is not None and not WEB_URL.fullmatch(self.url):
            raise DocumentError(f"The url of {self.doc_id!r} must begin with http:// or https://, and have no spaces")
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
    """The file of a watched folder that it came from."""
    file_digest: str | None = None
    upload: str | None = None
    """The uploaded file that it came from."""
    warning: str | None = None
    reading: int = 0
    """The version of the readers that read its file. Those before 3 left no mark."""

    @property
    def address(self) -> Address:
        return self.document.collection, self.document.doc_id


class DocumentInfo(msgspec.Struct, kw_only=True, frozen=True):
    """An indexed document."""

    doc_id: str
    """Its id in its collection."""
    title: str
    """As it was given, or else its first heading, or its id."""
    file: str | None
    """Its file in the collection's watched folder, if that is where it came from."""
    characters: int
    """The length of its text, in characters."""
    chunks: int
    """How many parts it was cut into."""
    summary: str
    """A short extract of its text."""
    keywords: list[str]
    """Words that are typical of it."""
    collection: str = DEFAULT_COLLECTION
    """The collection that holds it."""
    url: str | None = None
    """Where a person can read the original, if that was given."""
    upload: str | None = None
    """The name of the uploaded file that it came from."""
    warning: str | None = None
    """What of its file could not be read."""
    outdated: bool = False
    """It was uploaded to an earlier release, and its kind of file is read better now. Upload it again."""
    replaced: bool = False
    """In the answer to adding it: its id, or its file's name, was in the collection already."""


class Chunk(msgspec.Struct, kw_only=True, frozen=True):
    """A part of a document, with what says where it belongs."""

    doc_id: str
    """The document's id in its collection."""
    title: str
    """The document's title."""
    summary: str
    """A short extract of the document."""
    keywords: list[str]
    """Words that are typical of the document."""
    markdown: str
    """The text of this part."""
    url: str | None = None
    """Where a person can read the original, if that was given."""


class Place(msgspec.Struct, kw_only=True, frozen=True):
    """A passage of a result."""

    label: str
    """What an answer cites it by, between square brackets."""
    page: int | None
    """Its page, from 1, if the document has pages."""
    heading: str | None
    """The heading above it, if there is one."""
    start: int
    """Where it begins in the result's `markdown`."""


class Result(msgspec.Struct, kw_only=True, frozen=True):
    """A document that matches a query."""

    doc_id: str
    """The document's id in its collection."""
    title: str
    """The document's title."""
    content: str
    """Plain text, for people: all of the document, or as many of its best passages as the budget allows."""
    score: float
    """Between 0 and 1. It orders the results of one search, and means nothing between searches."""
    page: int | None
    """Where the best passage is."""
    heading: str | None
    """The heading above the best passage, if there is one."""
    markdown: str
    """The text of `content` in Markdown, with marks such as `[page 3]` for a model to cite."""
    collection: str = DEFAULT_COLLECTION
    """The collection that holds it."""
    url: str | None = None
    """Where a person can read the original, if that was given."""
    label: str = ""
    """Names the best passage, for as long as its text stays the same."""
    highlight: str = ""
    """The part of `content` that matches best: a sentence, or else the best passage."""
    weak: bool = False
    """It is among the nearest documents, but is close to the query neither in meaning nor in words."""
    passages: list[Place] = []
    """The passages in `markdown` that an answer can cite."""

    def place_in(self, document: str) -> str:
        """For people: this name of its document, and then the page and the heading of its best passage."""
        page = self.page and f"page {self.page}"
        heading = self.heading != self.title and self.heading
        return ", ".join(part for part in (document, page, heading) if part)


class Status(msgspec.Struct, kw_only=True, frozen=True):
    """What the base holds and what it is doing."""

    state: Literal["starting", "indexing", "ready", "failed"]
    """What it is doing now."""
    documents: int
    """How many documents it holds."""
    passages: int
    """How many passages they were cut into."""
    done: int
    """How many of the `total` files or documents in hand have been dealt with."""
    total: int
    """How many files or documents are in hand to be indexed."""
    embedded: int
    """Passages embedded since the base was opened."""
    unreadable: dict[str, str]
    """The cause for each watched or uploaded file that could not be read."""
    warnings: list[str]
    """What an operator should know, though the base works."""
    error: str | None
    """Why the state is `failed`. The base keeps trying."""
    progress: float
    """The share of the work in hand that is done, from 0 to 1. It also moves within one long document."""
    collections: dict[str, int]
    """How many documents each holds."""
    outdated: list[str] = []
    """The uploads that would gain from being sent again, since their kind of file is read better now."""
