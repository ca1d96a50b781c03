"""Reads files as documents: Markdown, text, HTML, PDF, Word, PowerPoint, Excel, CSV and JSONL."""

import io
import re
from collections.abc import Callable
from contextlib import suppress
from itertools import groupby
from pathlib import PurePosixPath

import msgspec

from retrieval import office, tables
from retrieval.errors import DocumentError
from retrieval.types import DEFAULT_COLLECTION, WEB_URL, Document, Source, whole_characters

Loader = Callable[[str, bytes], list[Document]]

READING = 2
"""Raise it when a loader gives other text for the same file, and watched files are read again."""

_UNICODE = ("utf-8", "utf-16le", "utf-16be", "utf-32le", "utf-32be")
_STAMP_CHARS = 50
"""A scanned page may have this much typed text: a page number, or the scanner's mark."""
_FRONT_MATTER = re.compile(r"\A--- *\n(\S.*?)\n--- *\n", re.DOTALL)
_HTML_FURNITURE = (
    "head, title, script, style, noscript, template, svg, nav, img[src^='data:'], [role=navigation], [role=search],"
    ".headerlink, .mw-editsection, .breadcrumb, .breadcrumbs, .cookie-banner, #cookie-banner"
)
_HTML_MARGINS = (
    "body > header:not(:has(h1)), footer:not(article footer, blockquote footer), [role=banner], [role=contentinfo],"
    "body:has(main, article) aside:not(main aside, article aside)"
)
"""Navigation where they hold only links. With other text they may be the opening hours, or a warning."""
_TO_A_PAGE = re.compile(r"^(?!mailto:|tel:)", re.IGNORECASE)


def load(name: str, data: bytes) -> list[Document]:
    """The documents in a file. Its name is the id, except where the lines of a JSONL file have their own."""
    return [source.document for source in load_sources(name, data)]


def load_sources(name: str, data: bytes, collection: str = DEFAULT_COLLECTION) -> list[Source]:
    """The same, each with a warning if a part of it could not be read."""
    try:
        loader = loader_for(name)
        documents = [msgspec.structs.replace(each, collection=collection) for each in loader(name, data)]
        if not any(document.content.strip() for document in documents):
            raise DocumentError("it has no text")
        for document in documents:
            document.check()
        warning = _scanned_pages(data, documents[0]) if loader is _pdf else None
    except DocumentError:
        raise
    except Exception as error:  # a parser that is given a broken file can fail in any way
        raise DocumentError(f"it is damaged, or not what its name says ({error or type(error).__name__})") from error
    return [Source(document, warning=warning) for document in documents]


def loader_for(name: str) -> Loader:
    if loader := LOADERS.get(PurePosixPath(name).suffix.lower()):
        return loader
    raise DocumentError(f"this kind of file is not read; save it as one of {', '.join(LOADERS)}")


def _decode(data: bytes, *, is_html: bool = False) -> str:
    """Unicode, or what a page declares. A guess is often wrong, and would garble the text without a word."""
    from bs4 import UnicodeDammit

    read = UnicodeDammit(data, user_encodings=["utf-8"], is_html=is_html)
    certain = read.original_encoding in (*_UNICODE, read.declared_html_encoding)
    if data and (read.unicode_markup is None or read.contains_replacement_characters or not certain):
        line = data.decode(errors="replace").partition("\ufffd")[0].count("\n") + 1
        raise DocumentError(f"line {line} is not in the UTF-8 encoding; save the file as UTF-8")
    text = read.unicode_markup or ""
    if "\0" in text:
        raise DocumentError("it is not text, or not UTF-8: it holds NUL characters")
    return re.sub(r"\r\n?", "\n", text)


def _text(name: str, data: bytes) -> list[Document]:
    return [Document(doc_id=name, title=PurePosixPath(name).stem, content=_decode(data), format="text")]


def _markdown(name: str, data: bytes) -> list[Document]:
    import yaml

    text, fields = _decode(data), None
    if front := _FRONT_MATTER.match(text):
        with suppress(yaml.YAMLError):  # then it is prose between two rules
            fields = yaml.load(front[1], yaml.BaseLoader)
    if not front or not isinstance(fields, dict):
        return [Document(doc_id=name, content=text)]
    title = fields.get("title") or fields.get("Title")
    title = title if isinstance(title, str) else None
    return [Document(doc_id=name, title=title, url=_web_url(fields.get("url")), content=text[front.end() :])]


def _web_url(value: object) -> str | None:
    """Files use a field named `url` for other things too, such as a path within a site."""
    return value.strip() if isinstance(value, str) and WEB_URL.fullmatch(value.strip()) else None


def _from_html(name: str, html: str) -> list[Document]:
    from bs4 import BeautifulSoup
    from bs4.element import NavigableString
    from markdownify import MarkdownConverter

    page = BeautifulSoup(html, "lxml")  # which knows the end tags that HTML lets a page leave out
    title = named.get_text() if (named := page.select_one("title:not(svg title)")) else None
    for element in page.select(_HTML_FURNITURE):
        element.extract()
    for margin in page.select(_HTML_MARGINS):
        words = margin.find_all(string=re.compile(r"\w"))
        if all(text.find_parent("a", href=_TO_A_PAGE) for text in words if type(text) is NavigableString):
            margin.extract()
    for choice in page.select("option, button + button"):  # or their words would run together
        choice.insert_before(" ")
    for text in page.find_all(string=re.compile(r"\|")):
        if text.find_parent(["td", "th"]) and type(text) is NavigableString:  # or it would end its cell
            text.replace_with(text.replace("|", r"\|"))
    converter = MarkdownConverter(
        heading_style="atx", bullets="-", escape_asterisks=False, escape_underscores=False, table_infer_header=True
    )
    return [Document(doc_id=name, title=title, content=converter.convert_soup(page))]


def _html(name: str, data: bytes) -> list[Document]:
    return _from_html(name, _decode(data, is_html=True))


def _docx(name: str, data: bytes) -> list[Document]:
    return _from_html(name, office.word_as_html(data))


def _pptx(name: str, data: bytes) -> list[Document]:
    title, slides = office.slides(data)
    return [Document(doc_id=name, title=title or PurePosixPath(name).stem, content="\f".join(slides))]


def _xlsx(name: str, data: bytes) -> list[Document]:
    return [Document(doc_id=name, title=PurePosixPath(name).stem, content=office.workbook(data))]


def _csv(name: str, data: bytes) -> list[Document]:
    return [Document(doc_id=name, title=PurePosixPath(name).stem, content=tables.from_csv(_decode(data)))]


def _pdf(name: str, data: bytes) -> list[Document]:
    import pypdf

    reader = pypdf.PdfReader(io.BytesIO(data))
    if reader.is_encrypted and not reader.decrypt(""):
        raise DocumentError("it has a password; save a copy without one")
    text = "\f".join(page.extract_text().replace("\f", "\n") for page in reader.pages)
    text = whole_characters(text)  # a broken font can map to half of a character
    if not text.strip():
        raise DocumentError("it has no text, so it is probably a scan; run it through OCR first")
    title = str(reader.metadata.title or "").strip() if reader.metadata else ""
    return [Document(doc_id=name, title=title or PurePosixPath(name).stem, content=text, format="text")]


def _scanned_pages(data: bytes, document: Document) -> str | None:
    """A warning that names the pages that have a picture and next to no text."""
    import pypdf

    texts = document.content.split("\f")
    bare = [number for number, text in enumerate(texts, 1) if len(text.strip()) < _STAMP_CHARS]
    if not bare:
        return None
    pages = pypdf.PdfReader(io.BytesIO(data)).pages
    # A page's list of images is no guide: LibreOffice gives every page those of the whole file.
    drawn = {number: pages[number - 1].get_contents() for number in bare}
    scanned = [
        n
        for n, page in drawn.items()
        if page is not None and any(op in (b"Do", b"INLINE IMAGE") for _, op in page.operations)
    ]
    if not scanned:
        return None
    runs = [[number for _, number in run] for _, run in groupby(enumerate(scanned), lambda pair: pair[1] - pair[0])]
    listed = ", ".join(f"{run[0]}-{run[-1]}" if len(run) > 2 else ", ".join(map(str, run)) for run in runs)
    which = f"pages {listed} are pictures" if len(scanned) > 1 else f"page {listed} is a picture"
    return f"{which} with little or no text, probably scanned; run the file through OCR, or that part cannot be found"


class _Line(msgspec.Struct):
    doc_id: str | int | None = None
    id: str | int | None = None
    beir_id: str | int | None = msgspec.field(default=None, name="_id")
    title: str | None = None
    content: str | None = None
    text: str | None = None
    url: object = None


def _jsonl(name: str, data: bytes) -> list[Document]:
    documents: dict[str, Document] = {}
    for number, text in enumerate(_decode(data).split("\n"), 1):
        if not text.strip():
            continue
        try:
            line = msgspec.json.decode(text, type=_Line)
            if line.content is None and line.text is None:
                raise DocumentError('it needs a "content" or a "text"')
            doc_id = next(i for i in (line.doc_id, line.beir_id, line.id, f"{name}#{number}") if i is not None)
            content = line.content or line.text or ""
            document = Document(doc_id=str(doc_id), title=line.title, url=_web_url(line.url), content=content)
            if document.doc_id in documents:
                raise DocumentError(f"an earlier line has the id {document.doc_id!r} too")
            if document.content or document.title:
                document.check()
                documents[document.doc_id] = document
        except msgspec.DecodeError as error:
            raise DocumentError(f'line {number}: {error}; each line must be like {{"id": "1", "text": "…"}}') from None
        except DocumentError as error:
            raise DocumentError(f"line {number}: {error}") from None
    return list(documents.values())


LOADERS: dict[str, Loader] = {
    ".md": _markdown,
    ".markdown": _markdown,
    ".txt": _text,
    ".html": _html,
    ".htm": _html,
    ".pdf": _pdf,
    ".docx": _docx,
    ".pptx": _pptx,
    ".xlsx": _xlsx,
    ".csv": _csv,
    ".jsonl": _jsonl,
}
