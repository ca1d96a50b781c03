"""Finds formulas that were never calculated. Their stored values are nothing, or a 0 that looks like any other."""

import re
import zipfile
from typing import BinaryIO

NOTE = (
    "This workbook has formulas that its program left to be calculated, so their cells may wrongly be NULL or 0. "
    "Compute them in SQL from the other columns, or ask the user to open the file in a spreadsheet and save it."
)

_FORMULA = re.compile(rb"<(?:\w+:)?f[ >]")
_LEFT_TO_CALCULATE = re.compile(rb"""fullCalcOnLoad=["'](?:1|true)""")
_CHUNK_BYTES = 1 << 20


def are_uncalculated(file: BinaryIO) -> bool:
    """A library that cannot calculate asks the spreadsheet to, or says nothing. Only then are the sheets searched."""
    try:
        with zipfile.ZipFile(file) as archive:
            settings = archive.read("xl/workbook.xml")
            if b"calcPr" in settings and not _LEFT_TO_CALCULATE.search(settings):
                return False
            sheets = [name for name in archive.namelist() if re.fullmatch(r"xl/worksheets/[^/]+\.xml", name)]
            return any(_has_formula(archive, name) for name in sheets)
    except (zipfile.BadZipFile, KeyError):  # another kind of workbook, such as xls or ods
        return False


def _has_formula(archive: zipfile.ZipFile, name: str) -> bool:
    with archive.open(name) as sheet:
        tail = b""
        while chunk := sheet.read(_CHUNK_BYTES):
            text = tail + chunk
            # Looking for bytes is many times faster than the pattern.
            if (b"<f" in text or b":f" in text) and _FORMULA.search(text):
                return True
            tail = text[-32:]
    return False
