"""Word and PowerPoint files as Markdown, by way of Docling.

What Docling would lose is first rewritten in the file as plain text: SmartArt, check boxes and superscripts.
"""

import re
from collections.abc import Iterable, Iterator
from itertools import count, groupby
from pathlib import PurePath
from typing import Any

from docling.backend.mspowerpoint_backend import MsPowerpointDocumentBackend
from docling.backend.msword_backend import MsWordDocumentBackend
from docling.datamodel.base_models import InputFormat
from docling.datamodel.document import InputDocument
from docling_core.types import doc as items
from lxml import etree  # type: ignore[import-untyped]

from retrieval import tables
from retrieval.package import DRAWING, RELATION, Package
from retrieval.reading import Reading, shifted

_WORD = "{http://schemas.openxmlformats.org/wordprocessingml/2006/main}"
_WORD_2010 = "{http://schemas.microsoft.com/office/word/2010/wordml}"
_SLIDE = "{http://schemas.openxmlformats.org/presentationml/2006/main}"
_DIAGRAM = "{http://schemas.openxmlformats.org/drawingml/2006/diagram}"
_PAGE_NUMBER = re.compile(r"(?:page)?[\s–-]*(?:\d{1,3}\s*)?(?:(?:of|/)\s*\d{0,3})?[\s–-]*", re.IGNORECASE)
"""A longer number is a telephone's, a date or a reference."""
_ICON_PIXELS = 20_000
_LISTED = (items.ListItem, items.ListGroup)


def word(data: bytes, reading: Reading) -> str:
    """The body, and after it the page headers and footers, the footnotes and the comments."""
    package = Package(data, ".docx")
    pattern = r"word/(document|header|footer|footnotes|endnotes)\d*\.xml"
    parts = {name: package.xml(name) for name in sorted(package.names) if re.fullmatch(pattern, name)}
    for name, root in parts.items():
        package.note_unread(name, reading)
        _spell_out_check_boxes(root)
        for shift in root.iterfind(f".//{_WORD}r/{_WORD}rPr/{_WORD}vertAlign"):
            if shift.get(f"{_WORD}val") != "baseline":
                _spell_out_shift(shift.getparent().getparent(), up=shift.get(f"{_WORD}val") == "superscript")
        for diagram, texts in _smart_art(package, name, root):
            paragraph = next(diagram.iterancestors(f"{_WORD}p"))
            for text in reversed(texts):
                paragraph.addnext(etree.Element(f"{_WORD}p"))
                _add(paragraph.getnext(), _WORD, "r", "t").text = text
    document = _convert(package, parts, InputFormat.DOCX, MsWordDocumentBackend)
    writer = _Writer(document, reading)
    body: list[str] = []
    margins = []
    for child in writer.children(document.body):
        if child.content_layer == items.ContentLayer.BODY:
            body += writer.blocks(child)
        else:
            margins += [" ".join(block.split()) for block in writer.blocks(child)]
    margins = [line for line in dict.fromkeys(margins) if not _PAGE_NUMBER.fullmatch(line)]
    return _joined(body + margins)


def slides(data: bytes, reading: Reading) -> tuple[str | None, list[str]]:
    """The first slide's title, and each slide, with its speaker's notes."""
    package = Package(data, ".pptx")
    [main] = package.related("", "officeDocument").values()
    names = package.related(main, "slide")
    parts = {}
    for number, listed in enumerate(package.xml(main).iter(f"{_SLIDE}sldId"), 1):
        name = names[listed.get(f"{RELATION}id")]
        root = parts[name] = package.xml(name)
        package.note_unread(name, reading, ("slide", number))
        for shift in root.iterfind(f".//{DRAWING}r/{DRAWING}rPr[@baseline]"):
            if height := float(shift.get("baseline").rstrip("%")):
                _spell_out_shift(shift.getparent(), up=height > 0)
        for diagram, texts in _smart_art(package, name, root):
            _make_text_box(next(diagram.iterancestors(f"{_SLIDE}graphicFrame")), texts)
        _mend_frames(root)
    document = _convert(package, parts, InputFormat.PPTX, MsPowerpointDocumentBackend)
    groups = [child.resolve(document) for child in document.body.children]
    titles = []
    pages: list[str] = []
    for group in groups:
        if group.label != items.GroupLabel.CHAPTER:  # a comment
            pages[-1] = _joined([pages[-1], *_Writer(document, reading, len(pages)).blocks(group)])
            continue
        writer = _Writer(document, reading, len(pages) + 1)
        shapes = writer.children(group)
        heading = next((shape for shape in shapes if isinstance(shape, items.TitleItem)), None)
        title = " ".join(writer.text(heading).split()) if heading else ""
        body = _joined(block for shape in shapes if shape is not heading for block in writer.blocks(shape))
        titles.append(title)
        pages.append(_joined([f"# {title or f'Slide {len(titles)}'}", body]) if title or body else "")
    return next(iter(titles), None), pages


def _convert(package: Package, parts: dict[str, Any], kind: InputFormat, backend: Any) -> items.DoclingDocument:
    """Docling's own converter would import its PDF models, and hide why a file is refused."""
    file = package.with_parts(parts)
    described = InputDocument.model_construct(file=PurePath(f"file.{kind.value}"), document_hash="0", format=kind)
    document: items.DoclingDocument = backend(described, file).convert()
    return document


def _add(parent: Any, namespace: str, *names: str) -> Any:
    """Add elements, each within the one before, and return the innermost."""
    for name in names:
        parent = etree.SubElement(parent, namespace + name)
    return parent


def _spell_out_shift(run: Any, *, up: bool) -> None:
    for text in run.iterchildren("{*}t"):
        text.text = shifted(text.text or "", up=up)


def _spell_out_check_boxes(root: Any) -> None:
    """Docling knows one box to a paragraph, and none of the older kind."""
    for box in list(root.iter(f"{_WORD_2010}checkbox")):
        control = box.getparent().getparent()
        for text in control.iter(f"{_WORD}t"):
            if len(text.text or "") == 1:
                text.text = _box(box.find(f"{_WORD_2010}checked"), _WORD_2010)
                break
        box.getparent().remove(box)
    for box in list(root.iter(f"{_WORD}checkBox")):
        state = box.find(f"{_WORD}checked")
        if state is None:
            state = box.find(f"{_WORD}default")
        run = next(box.iterancestors(f"{_WORD}r"))
        run.addprevious(etree.Element(f"{_WORD}r"))
        _add(run.getprevious(), _WORD, "t").text = _box(state, _WORD)


def _box(state: Any, namespace: str) -> str:
    is_ticked = state is not None and state.get(f"{namespace}val") not in ("0", "false", "off")
    return "[x]" if is_ticked else "[ ]"


def _smart_art(package: Package, part: str, root: Any) -> Iterator[tuple[Any, list[str]]]:
    for diagram in list(root.iter(f"{_DIAGRAM}relIds")):
        if model := package.related(part, "diagramData").get(diagram.get(f"{RELATION}dm")):
            yield diagram, package.paragraphs(model)


def _make_text_box(frame: Any, texts: list[str]) -> None:
    """Put one in the frame's place."""
    shape = etree.Element(f"{_SLIDE}sp")
    properties = _add(shape, _SLIDE, "nvSpPr")
    properties.append(frame.find(f".//{_SLIDE}cNvPr"))
    _add(properties, _SLIDE, "cNvSpPr")
    _add(properties, _SLIDE, "nvPr")
    _add(_add(shape, _SLIDE, "spPr"), DRAWING, "xfrm").extend(frame.findall(f"{_SLIDE}xfrm/*"))
    body = _add(shape, _SLIDE, "txBody")
    for text in texts:
        _add(body, DRAWING, "p", "r", "t").text = text
    frame.getparent().replace(frame, shape)


def _mend_frames(slide: Any) -> None:
    """Docling would refuse the whole file for a frame that is empty, as LibreOffice leaves some, or has no position."""
    for frame in list(slide.iter(f"{_SLIDE}graphicFrame")):
        if frame.find(f"{DRAWING}graphic") is None:
            frame.getparent().remove(frame)
        elif frame.find(f"{_SLIDE}xfrm") is None:
            frame.insert(1, etree.Element(f"{_SLIDE}xfrm"))


def _joined(blocks: Iterable[str]) -> str:
    return "\n\n".join(block for block in blocks if block.strip())


class _Writer:
    """Docling's own Markdown counts lists anew, puts spaces within words, and knows one header row."""

    def __init__(self, document: items.DoclingDocument, reading: Reading, slide: int | None = None) -> None:
        self._document = document
        self._reading = reading
        self._slide = slide
        self._pictures = count(1)

    def children(self, item: Any) -> list[Any]:
        return [child.resolve(self._document) for child in item.children]

    def blocks(self, item: Any) -> Iterator[str]:
        if isinstance(item, items.TableItem):
            yield self._table(item.data)
            return
        if isinstance(item, items.ListGroup):
            for is_listed, run in groupby(self.children(item), lambda child: isinstance(child, _LISTED)):
                blocks = [block for child in run for block in self.blocks(child) if block]
                yield "\n".join(blocks) if is_listed else _joined(blocks)
            return
        if isinstance(item, items.InlineGroup):
            yield self.text(item)
            return
        below = self.children(item)
        if isinstance(item, items.PictureItem):
            yield self._picture(item)
        elif isinstance(item, items.TextItem):
            yield self._paragraph(item)
            below = below[len(self._runs(item)) :]
        for child in below:
            for block in self.blocks(child):
                yield re.sub(r"(?m)^", "   ", block) if isinstance(item, items.ListItem) else block

    def text(self, item: Any) -> str:
        if runs := self._runs(item):
            return "".join(map(self.text, runs))
        text: str = getattr(item, "text", "").replace("\v", "\n").replace("\f", "\n")
        if isinstance(item, items.FormulaItem):
            return f"${text}$"
        if not text.strip():
            return text
        if item.formatting and item.formatting.strikethrough:
            text = text.replace(text.strip(), f"~~{text.strip()}~~")
        if re.match("https?:|mailto:", str(item.hyperlink)):
            text = f"[{text}]({item.hyperlink})"
        return text

    def _runs(self, item: Any) -> list[Any]:
        """The children that make up its own text, where that is in several styles."""
        if isinstance(item, items.InlineGroup):
            return self.children(item)
        if isinstance(item, items.TextItem) and not item.text:
            return [child for child in self.children(item)[:1] if isinstance(child, items.InlineGroup)]
        return []

    def _paragraph(self, item: items.TextItem) -> str:
        text = self.text(item).strip()
        if not text:
            return ""
        if isinstance(item, items.TitleItem | items.SectionHeaderItem):
            return f"{'#' * min(getattr(item, 'level', 1), 6)} {' '.join(text.split())}"
        if isinstance(item, items.ListItem):
            return f"{item.marker if item.enumerated and item.marker else '-'} {text}"
        if isinstance(item, items.CodeItem):
            return f"```\n{item.text}\n```"
        return text

    def _table(self, table: items.TableData) -> str:
        rows = [[""] * table.num_cols for _ in range(table.num_rows)]
        for cell in table.table_cells:
            text = cell.text
            if isinstance(cell, items.RichTableCell):
                text = " ".join(self.blocks(cell.ref.resolve(self._document)))
            for row in rows[cell.start_row_offset_idx : cell.end_row_offset_idx]:
                tables.spread(row, text, cell.start_col_offset_idx, cell.end_col_offset_idx)
        return tables.as_text(rows) if self._slide else tables.as_markdown(rows)

    def _picture(self, item: items.PictureItem) -> str:
        if item.meta and item.meta.tabular_chart:
            return self._chart(item.meta.tabular_chart.chart_data)
        place = ("slide", self._slide) if self._slide else ("picture", next(self._pictures))
        if item.meta and item.meta.classification:
            self._reading.note("a chart with no saved values was left out", place)
        picture = item.image.pil_image if item.image else None
        if picture is None or picture.width * picture.height < _ICON_PIXELS:
            return ""
        return self._reading.ocr(picture, place)

    def _chart(self, values: items.TableData) -> str:
        header, *rows = [[cell.text for cell in row] for row in values.grid] or [[]]
        return _joined(tables.labelled(header, row) for row in rows)
