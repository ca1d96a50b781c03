"""The text of a PDF, by way of PDFium: its pages, the values of its form, its notes, and its scans through OCR."""

import ctypes
import re
from collections.abc import Iterator
from typing import Any

import pypdfium2 as pdfium  # type: ignore[import-untyped]
from pypdfium2 import raw

from retrieval.errors import DocumentError
from retrieval.pdf_scripts import scripts
from retrieval.reading import Reading
from retrieval.types import whole_characters

Box = tuple[float, float, float, float]
"""Left, bottom, right and top."""

_STAMP_CHARS = 50
"""A scan may have this much typed text: a page number, or the scanner's mark."""
_SYMBOLS = 10
"""So many characters that a font does not name may be bullets or the brackets of a formula."""
_LARGE_PICTURE = 0.1
"""The share of a typed page that a picture must cover to be read."""
_OCR_PIXELS = 2000
"""Along the page's longer side."""
_BROKEN_WORD = re.compile(r"(?<!\w)(\w+)(?:[\ufffe\x02]\n?|[-\xad]\n)(\w+)")
"""PDFium puts a mark of its own for most hyphens at the end of a line."""


def read(data: bytes, reading: Reading) -> tuple[str, list[str]]:
    """The title, if it has one, and the pages."""
    try:
        file = pdfium.PdfDocument(data)
    except pdfium.PdfiumError as error:
        if error.err_code in (raw.FPDF_ERR_PASSWORD, raw.FPDF_ERR_SECURITY):
            raise DocumentError("it has a password; save a copy without one") from None
        raise
    with file:
        file.init_forms()
        if file.get_formtype() == raw.FORMTYPE_XFA_FULL:
            reading.note("its XFA form was left out, so print it to a PDF")
        if file.count_attachments():
            reading.note("the files that are attached to it were left out")
        pages = []
        for number in range(1, len(file) + 1):
            try:
                page = file[number - 1]
                pages.append(_page(file, page, reading, ("page", number)))
                page.close()
            except pdfium.PdfiumError:
                reading.note("a damaged page was left out", ("page", number))
                pages.append("")
        title = whole_characters(file.get_metadata_value("Title")).strip()
    return title, _with_whole_words("\f".join(pages)).split("\f")


def _page(file: Any, page: Any, reading: Reading, place: tuple[str, int]) -> str:
    typed = page.get_textpage()
    meaningless = _meaningless(typed)
    text = _text(typed, meaningless).replace("\r\n", "\n").strip()
    if len(meaningless) > _SYMBOLS:
        reading.note("text in a font that does not name its letters was left out", place)
    if len(meaningless) > max(_SYMBOLS, len(text) / 2):
        parts = [re.sub(r"\ufffd[\s\ufffd]*", "", text), _recognise(page, None, reading, place)]
    elif len(text) < _STAMP_CHARS and _is_drawn(page):
        recognised = _recognise(page, None, reading, place)
        if not recognised:
            reading.note("a picture in which no text was read was left out", place)
        has_typed_text = "".join(text.split()) in "".join(recognised.split())
        parts = [recognised] if has_typed_text else [text, recognised]
    else:
        parts = [text, *(_recognise(page, box, reading, place) for box in _large_pictures(page, typed))]
    parts.append("\n".join(_annotations(file, page, typed)))
    return whole_characters("\n\n".join(filter(None, parts))).replace("\f", "\n")


def _meaningless(typed: Any) -> list[int]:
    """The characters for which the font gives only its own code. In the old fonts of TeX, that is the letter's."""
    handle = typed.raw
    unmapped = [at for at in range(typed.count_chars()) if raw.FPDFText_HasUnicodeMapError(handle, at) == 1]
    letters = sum(ord("a") <= raw.FPDFText_GetUnicode(handle, at) <= ord("z") for at in unmapped)
    return [] if letters > len(unmapped) / 2 else unmapped


def _text(typed: Any, left_out: list[int]) -> str:
    """With its superscripts and subscripts. The replacement character stands for each run that is left out."""
    replacements = scripts(typed) | dict.fromkeys(left_out, "\ufffd")
    pieces = []
    start = 0
    for end in sorted([*replacements, typed.count_chars()]):
        if end > start:
            pieces.append(typed.get_text_range(start, end - start))
        pieces.append(replacements.get(end, ""))
        start = end + 1
    return re.sub("\ufffd+", "\ufffd", "".join(pieces))


def _is_drawn(page: Any) -> bool:
    """Whether it has a picture, or so many outlines that they may be letters."""
    kinds = [each.type for each in page.get_objects()]
    return raw.FPDF_PAGEOBJ_IMAGE in kinds or kinds.count(raw.FPDF_PAGEOBJ_PATH) > _STAMP_CHARS


def _large_pictures(page: Any, typed: Any) -> Iterator[Box]:
    """Those with next to no typed text over them. A scan that has been through OCR has its text there."""
    least = _LARGE_PICTURE * page.get_width() * page.get_height()
    for picture in page.get_objects([raw.FPDF_PAGEOBJ_IMAGE]):
        box = picture.get_bounds()
        container = picture.container
        while container:
            box = container.get_matrix().on_rect(*box)
            container = container.container
        left, bottom, right, top = box
        if (right - left) * (top - bottom) >= least and len(typed.get_text_bounded(*box).strip()) < _STAMP_CHARS:
            yield box


def _recognise(page: Any, box: Box | None, reading: Reading, place: tuple[str, int]) -> str:
    if not reading.has_time_for(place):
        return ""
    bitmap = page.render(scale=_OCR_PIXELS / max(page.get_size()), may_draw_forms=False)
    picture = bitmap.to_pil()
    if box:
        to_pixels = bitmap.get_posconv(page).to_bitmap
        across, down = zip(to_pixels(*box[:2]), to_pixels(*box[2:]), strict=True)
        left, right = (min(max(at, 0), picture.width) for at in sorted(across))
        top, bottom = (min(max(at, 0), picture.height) for at in sorted(down))
        picture = picture.crop((left, top, right, bottom))
    return reading.ocr(picture, place) if min(picture.size) > 10 else ""


def _annotations(file: Any, page: Any, typed: Any) -> Iterator[str]:
    """A line for each filled field of a form, each check box, and each note."""
    for index in range(raw.FPDFPage_GetAnnotCount(page)):
        annotation = raw.FPDFPage_GetAnnot(page, index)
        kind = raw.FPDFAnnot_GetSubtype(annotation)
        line = ""
        if kind == raw.FPDF_ANNOT_WIDGET:
            line = _field(file.formenv, annotation, typed)
        elif kind not in (raw.FPDF_ANNOT_LINK, raw.FPDF_ANNOT_POPUP):
            line = _string(raw.FPDFAnnot_GetStringValue, annotation, b"Contents")
        if line and not raw.FPDFAnnot_GetFlags(annotation) & raw.FPDF_ANNOT_FLAG_HIDDEN:
            yield line
        raw.FPDFPage_CloseAnnot(annotation)


def _field(form: Any, widget: Any, typed: Any) -> str:
    if not form:  # the file has lost its list of fields, but a widget may still hold its own value
        value = _string(raw.FPDFAnnot_GetStringValue, widget, b"V")
        return value and f"{_string(raw.FPDFAnnot_GetStringValue, widget, b'T')}: {value}"
    kind = raw.FPDFAnnot_GetFormFieldType(form, widget)
    is_box = kind in (raw.FPDF_FORMFIELD_CHECKBOX, raw.FPDF_FORMFIELD_RADIOBUTTON)
    value = _string(raw.FPDFAnnot_GetFormFieldValue, form, widget)
    if not (is_box or value) or raw.FPDFAnnot_GetFormFieldFlags(form, widget) & raw.FPDF_FORMFLAG_TEXT_PASSWORD:
        return ""
    described = _string(raw.FPDFAnnot_GetFormFieldAlternateName, form, widget)
    named = _string(raw.FPDFAnnot_GetFormFieldName, form, widget)
    if kind == raw.FPDF_FORMFIELD_RADIOBUTTON:  # whose description is that of its group
        choice = _printed_label(widget, typed, is_box) or _string(raw.FPDFAnnot_GetFormFieldExportValue, form, widget)
        return f"{described or named}: {choice}" if raw.FPDFAnnot_IsChecked(form, widget) else ""
    label = (described or _printed_label(widget, typed, is_box) or named).rstrip(":： ._")
    if is_box:
        return f"[{'x' if raw.FPDFAnnot_IsChecked(form, widget) else ' '}] {label}"
    for option in range(raw.FPDFAnnot_GetOptionCount(form, widget)):
        if kind == raw.FPDF_FORMFIELD_COMBOBOX and raw.FPDFAnnot_IsOptionSelected(form, widget, option):
            value = _string(raw.FPDFAnnot_GetOptionLabel, form, widget, option)
    return f"{label}: {value}"


def _printed_label(widget: Any, typed: Any, is_box: bool) -> str:
    """The text just after a box, or else the nearest before the field on its line, or else that just above it."""
    field = raw.FS_RECTF()
    raw.FPDFAnnot_GetRect(widget, field)
    boxes: list[Box] = [typed.get_rect(index) for index in range(typed.count_rects())]
    level = sorted(box for box in boxes if field.bottom < (box[1] + box[3]) / 2 < field.top)
    after = [box for box in level if is_box and -2 < box[0] - field.right < 20]
    before = [box for box in reversed(level) if box[0] < field.left]
    above = [box for box in boxes if -2 < box[1] - field.top < 15 and box[0] < field.right and box[2] > field.left]
    texts = (" ".join(typed.get_text_bounded(*box).split()) for box in after + before + above)
    return next((text for text in texts if any(map(str.isalpha, text))), "")


def _string(function: Any, *arguments: Any) -> str:
    """PDFium's functions give a text's size when they are first called, and then the text."""
    size = function(*arguments, None, 0)
    buffer = ctypes.create_string_buffer(size)
    function(*arguments, ctypes.cast(buffer, ctypes.POINTER(raw.FPDF_WCHAR)), size)
    return " ".join(buffer.raw[:-2].decode("utf-16-le", "replace").split())


def _with_whole_words(text: str) -> str:
    """Join the words that are broken over two lines. The rest of the text shows whether the hyphen is their own."""
    words = set(re.findall(r"\w+(?:-\w+)?", _BROKEN_WORD.sub(" ", text).lower()))

    def whole(broken: re.Match[str]) -> str:
        first, second = broken.groups()
        if (first + second).lower() in words:
            return first + second
        is_compound = f"{first}-{second}".lower() in words or all(
            len(half) > 3 and half.lower() in words for half in (first, second)
        )
        is_one_word = (first + second).isalpha() and first[-1].isupper() == second[0].isupper()
        return first + second if is_one_word and not is_compound else f"{first}-{second}"

    return re.sub("[\ufffe\x02]", "-", _BROKEN_WORD.sub(whole, text))
