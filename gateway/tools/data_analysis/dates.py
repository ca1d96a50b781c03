"""Dates and times in their usual spellings, several of which may share a column."""

import re
from dataclasses import replace

from gateway.tools.data_analysis.table import Cell, Column, ColumnReading, Readings, identifier, literal, matches

_FIELDS = dict.fromkeys("mdHI", r"\d\d?") | dict.fromkeys("yMS", r"\d\d") | dict.fromkeys("ab", "[A-Za-z]{3}")
_FIELDS |= dict.fromkeys("AB", "[A-Za-z]{4,9}")
_FIELDS |= {"Y": r"\d{4}", "n": r"\d{1,9}", "z": r"[-+]\d\d(:?\d\d)?", "p": "[AaPp][Mm]"}
_NAMED = ["%d %b %Y", "%d-%b-%Y", "%d-%b-%y", "%d %b %y", "%d/%b/%Y", "%b %d, %Y", "%b %d %Y", "%b. %d, %Y"]
_CERTAIN = [
    *("%Y-%m-%d", "%Y/%m/%d", "%Y.%m.%d", "%Y年%m月%d日"),
    *(
        day + spelling.replace("%b", month)
        for day in ("", "%a, ", "%A, ")
        for month in ("%b", "%B")
        for spelling in _NAMED
    ),
]
_ORDERS = {
    "DMY": ["%d/%m/%Y", "%d.%m.%Y", "%d-%m-%Y", "%d/%m/%y", "%d-%m-%y", "%d.%m.%y"],
    "MDY": ["%m/%d/%Y", "%m.%d.%Y", "%m-%d-%Y", "%m/%d/%y", "%m-%d-%y"],
    "YMD": ["%y/%m/%d", "%y-%m-%d", "%y.%m.%d"],
}
_TIME = re.compile(r"(T|,? )\d\d?:\d\d(:\d\d)?(\.\d+)?( ?[AaPp][Mm])?(Z| UTC| GMT| ?[-+]\d\d(?::?\d\d)?)?$")
_VERSION = re.compile(r"\d\.\d+\.\d\d|\d+\.\d\.\d\d")
_FRILLS = r"(?i)(\d)(?:st|nd|rd|th)\b|\b(sep)t\b"  # as in 3rd Sept 2024
_DATE_NAME = re.compile(r"(?<![a-z])(?i:date|day|datum|fecha)(?![a-z])|Date|日期")
_COMPACT = r"(19|20)\d\d[01]\d[0-3]\d"
_SERIAL = r"[2-5]\d{4}(\.\d+)?"
_MAX_SPELLINGS = 12


def readings(column: Column, example: str) -> Readings | None:
    """How a column can be read in each order of day and month. None where its first value is no date."""
    # Two-digit years come first too rarely to make every such date doubtful, so that order must be asked for.
    orders = ["YMD"] if column.table.arguments.date_order == "YMD" else ["DMY", "MDY"]
    if not any(_format_of(example, order) for order in orders):
        return _from_digits(column, example) if _DATE_NAME.search(column.name) else None
    if re.search("[A-Za-z]{3}", example):
        column = replace(column, value=rf"regexp_replace({column.value}, {literal(_FRILLS)}, '\1\2', 'g')")
    options = {}
    misfits = []
    for order in orders:
        formats, misfit = _formats(column, order)
        if misfit:
            misfits.append(misfit)
            continue
        options[order] = _reading(column, formats)
        if not any(spelling.startswith(tuple(_ORDERS[order])) for spelling in formats):
            return Readings(dict.fromkeys(_ORDERS, options[order]))
    doubt = None
    if len(options) == 2:
        doubt = column.first(f"{options['DMY'].expression} <> {options['MDY'].expression}")
    return Readings(options, doubt, max(misfits, default=None))


def _from_digits(column: Column, example: str) -> Readings | None:
    """Only the column's name tells 20240105, or a spreadsheet's count of days, from a number."""
    parsed = f"try_strptime({column.value}, '%Y%m%d')::DATE"
    if column.is_all(_COMPACT, example) and not column.first(f"{parsed} IS NULL"):
        return Readings(dict.fromkeys(_ORDERS, ColumnReading(parsed)))
    if column.is_all(_SERIAL, example):
        column.table.notes.append(
            f"Column {column.name!r} has numbers such as {example}. If those are a spreadsheet's dates, "
            f"query DATE '1899-12-30' + floor({identifier(column.name)})::INT."
        )
    return None


def _formats(column: Column, order: str) -> tuple[list[str], Cell | None]:
    """Add the format of the first value that is still unread, until all are read or one cannot be."""
    formats: list[str] = []
    while cell := column.first(f"{_parsed(column, formats)} IS NULL"):
        spelling = _format_of(cell.text, order)
        if spelling is None or spelling in formats or len(formats) == _MAX_SPELLINGS:
            return formats, cell
        formats.append(spelling)
    return formats, None


def _format_of(text: str, order: str) -> str | None:
    clock = ""
    text = re.sub(_FRILLS, r"\1\2", text)
    if time := _TIME.search(text):
        gap, seconds, fraction, half, zone = (group or "" for group in time.groups())
        clock = f"{gap}{'%I' if half else '%H'}:%M{seconds and ':%S'}{fraction and '.%n'}"
        clock += re.sub(r"\w+", "%p", half) + re.sub(r"[-+].*", "%z", zone)
        text = text[: time.start()]
    if _VERSION.fullmatch(text):
        return None
    return next((day + clock for day in _ORDERS[order] + _CERTAIN if re.fullmatch(_shape(day), text)), None)


def _shape(spelling: str) -> str:
    """`strptime` alone would take 01/02/24 for a date in the year 24."""
    return re.sub("%(.)", lambda field: _FIELDS[field[1]], spelling.replace(".", r"\."))


def _parsed(column: Column, formats: list[str]) -> str:
    text = column.value
    cases = [f"WHEN {matches(text, _shape(f))} THEN try_strptime({text}, {literal(f)})::TIMESTAMP" for f in formats]
    return f"CASE {' '.join(cases)} END" if cases else "NULL"


def _reading(column: Column, formats: list[str]) -> ColumnReading:
    if not any("%M" in spelling for spelling in formats):
        return ColumnReading(f"CAST({_parsed(column, formats)} AS DATE)")
    note = None
    if any("%z" in spelling for spelling in formats):
        note = f"Times in column {column.name!r} are changed to UTC."
    return ColumnReading(_parsed(column, formats), note)
