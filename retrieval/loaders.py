"""Reads files as documents: Markdown, text, HTML, PDF, Word, PowerPoint, Excel, CSV, TSV and JSONL."""

import re
from collections.abc import Callable
from contextlib import suppress
from copy import copy
from pathlib import PurePosixPath
from typing import Any

import msgspec

from retrieval import tables, workers
from retrieval.errors import DocumentError
from retrieval.reading import Reading, shifted
from retrieval.types import DEFAULT_COLLECTION, WEB_URL, Document, Source

Loader = Callable[[str, bytes, Reading], list[Document]]

READING = 3
"""Raise it when a loader gives other text for the same file, and watched files are read again."""
_IMPROVED = dict.fromkeys((".pdf", ".docx", ".pptx", ".xlsx", ".html", ".htm"), 3)
"""The `READING` at which a kind of file last came to be read better."""
MAX_FILE_BYTES = 500_000_000

_UNICODE = ("utf-8", "utf-16le", "utf-16be", "utf-32le", "utf-32be")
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


def load_sources(
    name: str, data: bytes, collection: str = DEFAULT_COLLECTION, check: Callable[[], None] = lambda: None
) -> list[Source]:
    """The same, each with a warning if a part of it could not be read. `check` raises to stop the reading."""
    if not data.strip():
        raise DocumentError("it is empty")
    check_size(len(data))
    loader = loader_for(name)
    is_only_decoded = loader in (_text, _markdown, _jsonl)
    parsed = parse(name, data, 0) if is_only_decoded else workers.parse(name, data, check)
    documents = [msgspec.structs.replace(each, collection=collection) for each in parsed.documents]
    if not any(document.content.strip() for document in documents):
        raise DocumentError("; ".join(filter(None, ["it has no text", parsed.warning])))
    for document in documents:
        document.check()
    return [Source(document, warning=parsed.warning, reading=READING) for document in documents]


def parse(name: str, data: bytes, ocr_seconds: float) -> workers.Parsed:
    """Read a file in this process, with no limit."""
    reading = Reading(ocr_seconds)
    try:
        return workers.Parsed(loader_for(name)(name, data, reading), reading.warning())
    except DocumentError:
        raise
    except Exception as error:  # a parser that is given a broken file can fail in any way
        raise DocumentError(_cause(error)) from error


def _cause(error: BaseException) -> str:
    while error.__cause__:
        error = error.__cause__
    if isinstance(error, MemoryError) or re.search("bad_alloc|allocate memory|Memory allocation", str(error)):
        return "it needs more memory than a file may take to be read; split it"
    if isinstance(error, ImportError):
        return f'its reader cannot be loaded ({error}); run `pip install ".[rag]"` in your clone of Toolway'
    detail = re.sub(r"file '<.*?>' ", "it ", str(error))[:200] or type(error).__name__
    return f"it is damaged, or not what its name says ({detail})"


def check_size(size: int) -> None:
    if size > MAX_FILE_BYTES:
        raise DocumentError(f"it is larger than {MAX_FILE_BYTES // 10**6} MB; split it")


def is_read_better_now(name: str, reading: int) -> bool:
    return reading < _IMPROVED.get(PurePosixPath(name).suffix.lower(), 0)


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


def _text(name: str, data: bytes, reading: Reading) -> list[Document]:
    return [Document(doc_id=name, title=PurePosixPath(name).stem, content=_decode(data), format="text")]


def _markdown(name: str, data: bytes, reading: Reading) -> list[Document]:
    import yaml

    text = _decode(data)
    fields = None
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


def _html(name: str, data: bytes, reading: Reading) -> list[Document]:
    from bs4 import BeautifulSoup
    from bs4.element import NavigableString
    from markdownify import MarkdownConverter

    page = BeautifulSoup(_decode(data, is_html=True), "lxml")  # which knows the end tags that a page may leave out
    named = page.select_one("title:not(svg title)")
    title = named.get_text() if named else None
    for element in page.select(_HTML_FURNITURE):
        element.extract()
    for margin in page.select(_HTML_MARGINS):
        words = margin.find_all(string=re.compile(r"\w"))
        if all(text.find_parent("a", href=_TO_A_PAGE) for text in words if type(text) is NavigableString):
            margin.extract()
    for choice in page.select("option, button + button"):  # or their words would run together
        choice.insert_before(" ")
    for shift in page.select("sup:not(:has(*)), sub:not(:has(*))"):
        shift.replace_with(shifted(shift.get_text(), up=shift.name == "sup"))
    for table in page.select("table:has([rowspan])"):
        _repeat_merged_cells(table)
    for text in page.find_all(string=re.compile(r"\|")):
        if text.find_parent(["td", "th"]) and type(text) is NavigableString:  # or it would end its cell
            text.replace_with(text.replace("|", r"\|"))
    converter = MarkdownConverter(
        heading_style="atx", bullets="-", escape_asterisks=False, escape_underscores=False, table_infer_header=True
    )
    return [Document(doc_id=name, title=title, content=converter.convert_soup(page))]


def _repeat_merged_cells(table: Any) -> None:
    """Copy a cell that is merged down into each of its rows, or the cells after it would slide left."""
    merged: dict[int, tuple[Any, int]] = {}
    """By column: the cell, and the number of the row after its last."""
    for number, row in enumerate(table.select(":scope > tr, :scope > * > tr")):
        own = [cell.extract() for cell in row.find_all(["td", "th"], recursive=False)]
        merged = {column: each for column, each in merged.items() if each[1] > number}
        column = 0
        while own or column in merged:
            if column in merged:
                cell = copy(merged[column][0])
            else:
                cell = own.pop(0)
                merged[column] = cell, number + _span(cell, "rowspan")
            row.append(cell)
            column += _span(cell, "colspan")


def _span(cell: Any, name: str) -> int:
    value = cell.get(name, "").strip()
    return max(int(value), 1) if value.isdecimal() else 1


def _docx(name: str, data: bytes, reading: Reading) -> list[Document]:
    from retrieval import office

    return [Document(doc_id=name, content=office.word(data, reading))]


def _pptx(name: str, data: bytes, reading: Reading) -> list[Document]:
    from retrieval import office

    title, slides = office.slides(data, reading)
    return [Document(doc_id=name, title=title or PurePosixPath(name).stem, content="\f".join(slides))]


def _xlsx(name: str, data: bytes, reading: Reading) -> list[Document]:
    from retrieval import sheets

    return [Document(doc_id=name, title=PurePosixPath(name).stem, content=sheets.workbook(data, reading))]


def _csv(name: str, data: bytes, reading: Reading) -> list[Document]:
    text = tables.from_csv(_decode(data), prefers_tabs=name.lower().endswith(".tsv"))
    return [Document(doc_id=name, title=PurePosixPath(name).stem, content=text)]


def _pdf(name: str, data: bytes, reading: Reading) -> list[Document]:
    from retrieval import pdf

    title, pages = pdf.read(data, reading)
    return [Document(doc_id=name, title=title or PurePosixPath(name).stem, content="\f".join(pages), format="text")]


class _JsonLine(msgspec.Struct):
    doc_id: str | int | None = None
    id: str | int | None = None
    beir_id: str | int | None = msgspec.field(default=None, name="_id")
    title: str | None = None
    content: str | None = None
    text: str | None = None
    url: object = None


def _jsonl(name: str, data: bytes, reading: Reading) -> list[Document]:
    documents: dict[str, Document] = {}
    for number, text in enumerate(_decode(data).split("\n"), 1):
        if not text.strip():
            continue
        try:
            line = msgspec.json.decode(text, type=_JsonLine)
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
    ".xlsm": _xlsx,
    ".csv": _csv,
    ".tsv": _csv,
    ".jsonl": _jsonl,
}
