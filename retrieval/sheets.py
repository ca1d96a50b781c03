"""Excel workbooks as text. openpyxl streams the cells; Docling would hold them all, and drop a code's leading zeros."""

import io
import re
from collections.abc import Iterator
from datetime import datetime
from functools import cache
from typing import Any

from openpyxl import load_workbook  # type: ignore[import-untyped]
from openpyxl.utils import range_boundaries  # type: ignore[import-untyped]
from PIL import Image

from retrieval import tables
from retrieval.package import RELATION, Package
from retrieval.reading import Reading

_MERGED = re.compile(rb"<(?:\w+:)?mergeCell\s+ref=[\"']([A-Z]+\d+:[A-Z]+\d+)")
_UNSAVED_FORMULA = re.compile(rb"</f>(?:<v ?/>|<v></v>)?</c>")
_PICTURES = (".png", ".jpg", ".jpeg", ".gif", ".bmp", ".tif", ".tiff")


def workbook(data: bytes, reading: Reading) -> str:
    """Each sheet under its name. Hidden sheets are left out, and a formula gives its saved value."""
    package = Package(data, ".xlsx")
    book = load_workbook(io.BytesIO(data), read_only=True, data_only=True, keep_links=False)
    [main] = package.related("", "officeDocument").values()
    grids = package.related(main, "worksheet")
    parts = grids | package.related(main, "chartsheet")
    sections = []
    for number, listed in enumerate(package.xml(main).iter("{*}sheet"), 1):
        name = listed.get("name")
        key = listed.get(f"{RELATION}id")
        if listed.get("state", "visible") != "visible":
            reading.note(f"the hidden sheet {name!r} was left out")
            continue
        if key not in parts:
            reading.note(f"the sheet {name!r} was left out")
            continue
        package.note_unread(parts[key], reading, ("sheet", number))
        blocks = list(_beside_cells(package, parts[key], reading, number))
        if key in grids:
            xml = package.archive.read(parts[key])
            if _has_unsaved_formula(xml):
                reading.note("formulas with no saved value were left out, so save it in Excel", ("sheet", number))
            blocks.insert(0, tables.from_sheet(_rows(book[name], xml)))
        if any(blocks):
            sections += [f"# {name}", *filter(None, blocks)]
    return "\n\n".join(sections)


def _has_unsaved_formula(xml: bytes) -> bool:
    """One whose value is the empty text says so in its cell's type."""
    cells = (xml[xml.rfind(b"<c ", 0, found.start()) : found.start()] for found in _UNSAVED_FORMULA.finditer(xml))
    return any(b't="str"' not in cell for cell in cells)


def _rows(sheet: Any, xml: bytes) -> list[list[str]]:
    sheet.reset_dimensions()  # some programs save a wrong size
    rows = [[_cell_text(cell) for cell in row] for row in sheet.iter_rows()]
    width = max(map(len, rows), default=0)
    for merged in _MERGED.findall(xml):  # which openpyxl does not give for a sheet that it streams
        left, top, right, bottom = range_boundaries(merged.decode())
        if top <= len(rows) and left <= len(rows[top - 1]) and rows[top - 1][left - 1]:
            text = rows[top - 1][left - 1]
            for row in rows[top - 1 : bottom]:
                if row is rows[top - 1] or any(row):
                    tables.spread(row, text, left - 1, min(right, width))
    return rows


def _beside_cells(package: Package, sheet: str, reading: Reading, number: int) -> Iterator[str]:
    """Text boxes, SmartArt, the titles of charts, the text in pictures, and notes."""
    for drawing in package.related(sheet, "drawing").values():
        yield from package.paragraphs(drawing)
        for kind in ("diagramData", "chart"):
            for part in package.related(drawing, kind).values():
                yield from package.paragraphs(part)
        package.note_unread(drawing, reading, ("sheet", number))
        for part in package.related(drawing, "image").values():
            if part.lower().endswith(_PICTURES):
                try:
                    picture = Image.open(io.BytesIO(package.archive.read(part))).convert("RGBA")
                except (OSError, Image.DecompressionBombError):
                    reading.note("a picture that cannot be opened was left out", ("sheet", number))
                    continue
                yield reading.ocr(picture, ("sheet", number))
    for part in package.related(sheet, "comments").values():
        for note in package.xml(part).iter("{*}comment"):
            text = "".join(piece.text or "" for piece in note.iter("{*}t"))
            yield f"Note on {note.get('ref')}: {' '.join(text.split())}"


def _cell_text(cell: Any) -> str:
    """Close to what the sheet shows: 15% is stored as 0.15, 00420 as 420, and a date with a time of midnight."""
    value = cell.value
    if isinstance(value, datetime):
        return value.isoformat(" ").removesuffix(" 00:00:00")
    if isinstance(value, bool) or not isinstance(value, int | float):
        return "" if value is None else str(value)
    is_percent, digits, currency = _number_style(cell.number_format)
    if is_percent:
        return f"{value * 100:.12g}%"
    return currency + f"{value:.15g}".zfill(digits)


@cache
def _number_style(code: str) -> tuple[bool, int, str]:
    is_percent = "%" in re.sub(r'"[^"]*"|\\.', "", code)
    digits = len(code) if set(code) == {"0"} else 0
    currency = re.search(r"(?<!\[)[$€£¥₩₹]", code)  # [$-409] names a language
    return is_percent, digits, currency[0] if currency else ""
