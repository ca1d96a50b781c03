"""The text of Word, PowerPoint and Excel files."""

import html
import io
import re
import zipfile
from collections.abc import Iterable, Iterator
from datetime import datetime
from typing import Any

from retrieval import tables
from retrieval.errors import DocumentError

MAX_UNPACKED_BYTES = 500_000_000
_WORD = "{http://schemas.openxmlformats.org/wordprocessingml/2006/main}"
_PAGE_NUMBER = re.compile(r"(?:page)?[\s–-]*(?:\d{1,3}\s*)?(?:(?:of|/)\s*\d{0,3})?[\s–-]*", re.IGNORECASE)
"""A longer number is a telephone's, a date or a reference."""


def _opened(data: bytes, suffix: str) -> zipfile.ZipFile:
    if data.startswith(b"\xd0\xcf\x11\xe0"):  # Office's container for encrypted files, and for the old formats
        raise DocumentError(
            f"it has a password, or is in the old {suffix[:-1]} format; save it as {suffix} with no password"
        )
    archive = zipfile.ZipFile(io.BytesIO(data))
    if sum(part.file_size for part in archive.infolist()) > MAX_UNPACKED_BYTES:
        raise DocumentError(f"it unpacks to more than {MAX_UNPACKED_BYTES // 10**6} MB; split it")
    return archive


def word_as_html(data: bytes) -> str:
    """The body, and after it the page headers and footers, which mammoth leaves out."""
    import mammoth  # type: ignore[import-untyped]
    from lxml import etree  # type: ignore[import-untyped]

    archive = _opened(data, ".docx")
    body = mammoth.convert_to_html(
        io.BytesIO(data), style_map="p[style-name='Title'] => h1:fresh", convert_image=lambda image: []
    )
    lines = []
    for name in sorted(archive.namelist(), reverse=True):
        if re.fullmatch(r"word/(header|footer)\d*\.xml", name):
            part = etree.fromstring(archive.read(name), etree.XMLParser(resolve_entities=False))
            for paragraph in part.iter(f"{_WORD}p"):
                pieces = paragraph.iter(f"{_WORD}t", f"{_WORD}tab", f"{_WORD}br")
                lines.append("".join(piece.text or " " for piece in pieces).strip())
    margins = [f"<p>{html.escape(line)}</p>" for line in dict.fromkeys(lines) if not _is_page_number(line)]
    return "".join([body.value, *margins])


def _is_page_number(line: str) -> bool:
    return _PAGE_NUMBER.fullmatch(" ".join(line.split())) is not None


def slides(data: bytes) -> tuple[str | None, list[str]]:
    """The first slide's title, and each slide in Markdown, with its speaker's notes."""
    from pptx import Presentation

    _opened(data, ".pptx")
    titles, pages = [], []
    for number, slide in enumerate(Presentation(io.BytesIO(data)).slides, 1):
        title_shape = slide.shapes.title
        title = " ".join(title_shape.text.split()) if title_shape is not None and title_shape.has_text_frame else ""
        parts = list(_shape_texts(shape for shape in slide.shapes if shape != title_shape))
        if slide.has_notes_slide and (notes := slide.notes_slide.notes_text_frame) is not None:
            parts.append(notes.text)
        parts = [part.replace("\v", "\n").strip() for part in parts if part.strip()]
        titles.append(title)
        pages.append("\n\n".join([f"# {title or f'Slide {number}'}", *parts]) if title or parts else "")
    return next(iter(titles), None), pages


def _shape_texts(shapes: Iterable[Any]) -> Iterator[str]:
    for shape in shapes:
        if hasattr(shape, "shapes"):  # a group
            yield from _shape_texts(shape.shapes)
        elif shape.has_text_frame:
            yield shape.text_frame.text
        elif getattr(shape, "has_table", False):
            yield tables.as_text([cell.text for cell in row.cells] for row in shape.table.rows)
        elif getattr(shape, "has_chart", False) and shape.chart.has_title:
            yield shape.chart.chart_title.text_frame.text


def workbook(data: bytes) -> str:
    """Each sheet under its name. Hidden sheets are left out, and a formula gives its saved value."""
    from openpyxl import load_workbook  # type: ignore[import-untyped]

    _opened(data, ".xlsx")
    book = load_workbook(io.BytesIO(data), read_only=True, data_only=True)
    sections = []
    for sheet in book.worksheets:
        if sheet.sheet_state == "visible":
            sheet.reset_dimensions()  # some programs save a wrong size
            if text := tables.as_text(map(_cell_text, row) for row in sheet.iter_rows()):
                sections.append(f"# {sheet.title}\n\n{text}")
    return "\n\n".join(sections)


def _cell_text(cell: Any) -> str:
    """Close to what the sheet shows: 15% is stored as 0.15, 00420 as 420, and a date with a time of midnight."""
    value = cell.value
    if isinstance(value, datetime):
        return value.isoformat(" ").removesuffix(" 00:00:00")
    if isinstance(value, bool) or not isinstance(value, int | float):
        return "" if value is None else str(value)
    if "%" in re.sub(r'"[^"]*"|\\.', "", cell.number_format):
        return f"{value * 100:.12g}%"
    return f"{value:.15g}".zfill(len(cell.number_format) if set(cell.number_format) == {"0"} else 0)
