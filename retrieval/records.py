"""A document as it is stored: cleaned, and cut into chunks and passages."""

import re
from base64 import b32encode
from collections.abc import Iterator
from functools import partial
from hashlib import blake2b
from itertools import accumulate, pairwise
from uuid import UUID

import msgspec

from retrieval.cleaning import clean, without_page_numbers
from retrieval.language import is_foreign
from retrieval.loaders import is_read_better_now
from retrieval.markdown import Outline, Span, Table, head_above, plain, without
from retrieval.models import Embedder
from retrieval.settings import Settings
from retrieval.splitting import SENTENCE_END, Splitter
from retrieval.terms import keywords
from retrieval.types import Address, Chunk, Document, DocumentInfo, Source

MAX_TITLE_CHARS = 300
MAX_SUMMARY_CHARS = 200
_SHORT_TABLE_CHARS = 200


def digest(*parts: object) -> str:
    return blake2b(msgspec.json.encode(parts), digest_size=12).hexdigest()


class Passage(msgspec.Struct, frozen=True, array_like=True):
    """A span that the embedder reads whole. It lies in one chunk, on one page and under one heading."""

    start: int
    end: int
    chunk: int
    page: int | None
    heading: str | None


class Entry(msgspec.Struct, kw_only=True, frozen=True):
    """What is known of a record without its text."""

    info: DocumentInfo
    key: str
    recipe: str
    passages: int
    document_digest: str
    file_digest: str | None
    received: float
    is_foreign: bool
    """Its text does not look like English."""

    @property
    def address(self) -> Address:
        return self.info.collection, self.info.doc_id

    def point_ids(self) -> list[str]:
        return _point_ids(self.key, self.passages)


class Record(msgspec.Struct, kw_only=True, frozen=True):
    """The stored form. Spans are offsets into `markdown`, and the passages cover it with no overlap."""

    source: Source
    key: str
    """A digest of the document and the recipe under which it was embedded. The ids of its vectors begin with it."""
    recipe: str
    """A digest of the settings that shaped it."""
    title: str
    summary: str
    keywords: list[str]
    markdown: str
    markup: list[Span]
    """What the plain text leaves out."""
    chunks: list[Span]
    passages: list[Passage]
    tables: list[Table] = []
    """Those that are long enough to be cut."""
    received: float = 0
    """When its write was asked for. Of two replicas that write it at once, the one that was asked later wins."""

    @property
    def doc_id(self) -> str:
        return self.source.document.doc_id

    @property
    def collection(self) -> str:
        return self.source.document.collection

    def point_ids(self) -> list[str]:
        return _point_ids(self.key, len(self.passages))

    def label(self, passage: Passage) -> str:
        """Six characters for a model to cite. They follow the text, so every search and replica gives the same."""
        digits = digest(self.source.address, passage.page, self.text(passage))
        return b32encode(bytes.fromhex(digits))[:6].decode().lower()

    def text(self, passage: Passage) -> str:
        return self.markdown[passage.start : passage.end]

    def plain(self, span: Span) -> str:
        return without(self.markdown, self.markup, span)

    def columns(self, at: int) -> str:
        """The head of the table that a text from this offset on begins within, or nothing."""
        return head_above(self.markdown, self.tables, at)

    def in_context(self, passage: Passage) -> str:
        """A passage as the keyword index and the reranker read it."""
        return f"{_context(self.title, passage.heading)}\n{self.columns(passage.start)}{self.text(passage)}"

    def to_embed(self, passage: Passage, embedder: Embedder) -> str:
        context = _short_context(self.title, passage.heading, self.columns(passage.start), embedder)
        return f"{context}\n{self.text(passage)}"

    def is_worth_uploading_again(self) -> bool:
        """Format 1 recorded neither a document's upload nor its time, but its id is its file's name."""
        source = self.source
        is_upload = source.upload or not (source.file or self.received)
        return bool(is_upload) and is_read_better_now(source.upload or self.doc_id, source.reading)

    def info(self) -> DocumentInfo:
        return DocumentInfo(
            doc_id=self.doc_id,
            title=self.title,
            file=self.source.file,
            characters=len(self.markdown),
            chunks=len(self.chunks),
            summary=self.summary,
            keywords=self.keywords,
            collection=self.collection,
            url=self.source.document.url,
            upload=self.source.upload,
            warning=self.source.warning,
            outdated=self.is_worth_uploading_again(),
        )

    def entry(self) -> Entry:
        return Entry(
            info=self.info(),
            key=self.key,
            recipe=self.recipe,
            passages=len(self.passages),
            document_digest=digest(self.source.document),
            file_digest=self.source.file_digest,
            received=self.received,
            is_foreign=is_foreign(titled(self.source.document)),
        )

    def chunk(self, span: Span) -> Chunk:
        text = self.columns(span[0]) + self.markdown[slice(*span)]
        return Chunk(
            doc_id=self.doc_id,
            title=self.title,
            summary=self.summary,
            keywords=self.keywords,
            markdown=text,
            url=self.source.document.url,
        )


def titled(document: Document) -> str:
    """The text by which its language is judged."""
    return f"{document.title or ''}\n{document.content}"


def _point_ids(key: str, passages: int) -> list[str]:
    return [str(UUID(f"{key}{number:08x}")) for number in range(passages)]


def passage_of(point_id: str) -> tuple[str, int]:
    """The key of a vector's record, and the number of its passage."""
    digits = point_id.replace("-", "")
    return digits[:-8], int(digits[-8:], 16)


def _context(title: str, heading: str | None) -> str:
    return f"{title}: {heading}" if heading and heading != title else title


def _short_context(title: str, heading: str | None, columns: str, embedder: Embedder) -> str:
    parts = filter(None, [_context(title, heading), columns.partition("\n")[0]])
    return "\n".join(part[: embedder.fitting(part, embedder.window // 4)] for part in parts)


def prepare(source: Source, recipe: str, settings: Settings, embedder: Embedder) -> Record:
    document = source.document
    pages = [clean(page, settings.clean_patterns) for page in without_page_numbers(document.content.split("\f"))]
    text = "\n\n".join(pages)
    outline = Outline(text)
    is_markdown = document.format == "markdown"
    headings = {span[0]: _one_line(plain(name)) for span, name in outline.headings if is_markdown}
    markup = outline.markup() if is_markdown else []
    title = _one_line(document.title or "") or next(iter(headings.values()), "") or document.doc_id

    splitter = Splitter(outline, list(headings))
    whole = len(text) < settings.short_threshold or not text
    chunks = [(0, len(text))] if whole else list(splitter.chunks(settings.chunk_size, settings.chunk_overlap))
    page_starts = accumulate((len(page) + 2 for page in pages[:-1]), initial=0) if len(pages) > 1 else ()
    tables = [table for table in outline.tables if table.end - table.start > _SHORT_TABLE_CHARS]

    def room(heading: str | None, at: int) -> int:
        context = _short_context(title, heading, head_above(text, tables, at), embedder)
        return embedder.window - embedder.tokens(context)

    passages = []
    for section in _sections(outline, chunks, list(page_starts), headings):
        spans = splitter.passages((section.start, section.end), embedder.fitting, partial(room, section.heading))
        passages += [msgspec.structs.replace(section, start=start, end=end) for start, end in spans]

    body = without(text, [span for span, _ in outline.headings if is_markdown])[: 10 * MAX_SUMMARY_CHARS]
    return Record(
        source=source,
        key=digest(document, recipe),
        recipe=recipe,
        title=title,
        summary=_summary(plain(body) if is_markdown else body),
        keywords=keywords(without(text, markup)),
        markdown=text,
        markup=markup,
        chunks=chunks,
        tables=tables,
        passages=passages or [Passage(0, 0, 0, None, None)],  # a title alone can be found too
    )


def _sections(outline: Outline, chunks: list[Span], pages: list[int], headings: dict[int, str]) -> Iterator[Passage]:
    """The text cut wherever its chunk, page or heading changes. A heading with no text joins the next."""
    chunk_starts = {end: number for number, (_, end) in enumerate(chunks, 1)}
    page_starts = {start: number for number, start in enumerate(pages, 1)}
    heading_ends = {start: end for (start, end), _ in outline.headings if start in headings}
    start = 0
    chunk = 0
    page = None
    heading = None
    for at, end in pairwise(sorted({0, *chunk_starts, *page_starts, *headings})):
        chunk = chunk_starts.get(at, chunk)
        page = page_starts.get(at, page)
        heading = headings.get(at, heading)
        if outline.text[heading_ends.get(at, at) : end].strip() or end in chunk_starts:
            yield Passage(start, end, chunk, page, heading)
            start = end


def _one_line(text: str) -> str:
    return re.sub(r"\s+", " ", text).strip()[:MAX_TITLE_CHARS]


def _summary(body: str) -> str:
    """The opening sentences."""
    opening = _one_line(body)
    if len(opening) <= MAX_SUMMARY_CHARS:
        return opening
    ends = [sentence.end() for sentence in SENTENCE_END.finditer(opening, 0, MAX_SUMMARY_CHARS)]
    return opening[: ends[-1]].rstrip() if ends else opening[: MAX_SUMMARY_CHARS - 1] + "…"
