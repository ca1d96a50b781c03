"""Finding the table in a grid of text: its delimiter, its header, and the rows around it that are not data."""

import csv
import re
from collections import Counter
from collections.abc import Sequence
from itertools import zip_longest
from statistics import median_high

Row = Sequence[str]

_FIGURE = re.compile(r"[-+−(]?[$€£¥]? ?\d[\d\s.,'/:T+Z-]*(e[-+]?\d+)?[%)€]?", re.IGNORECASE)
_YEAR = re.compile(r"(19|20)\d\d")
_UNIT = re.compile(r"[(\[（].*[)\]）]")
_FOOTNOTE = re.compile(
    r"#(?!\w)|[*©]|```|(sources?|notes?|generated|exported|printed|end of|quelle)\b|注|数据来源", re.IGNORECASE
)
_MOST_ROWS_TO_DATA = 3
TOTAL = r"(?i)(((grand|sub)[- ]?)?totals?\b.{0,20}|sum|summe|gesamt(summe)?|totale|totaal|合计|总计|合計|小计)[:：]?"


def find_delimiter(lines: Sequence[str]) -> str | None:
    """The character that splits the most lines into the same number of cells. None for a single column."""
    lines = [line for line in lines if line.strip()]
    if lines and "," not in lines[0] and all(re.fullmatch(r"-?\d[\d.]*(,\d+)*\s*", line) for line in lines[1:]):
        return next((mark for mark in "\t;|" if mark in lines[0]), None)  # the commas are in numbers

    def agreement(delimiter: str) -> int:
        widths = [len(row) for row in csv.reader(lines, delimiter=delimiter, skipinitialspace=True)]
        agreeing = max(Counter(width for width in widths if width > 1).values(), default=0)
        return agreeing if agreeing and (widths[0] > 1 or 3 * agreeing > len(widths)) else 0

    best = max("\t;|,", key=agreement)  # a comma is the likeliest to be there by chance, so it loses a tie
    return best if agreement(best) else None


def find_start(rows: Sequence[Row]) -> int:
    """The index of the table's first row, below any title or details of the export."""
    counts = [1 if _is_remark(row) else filled(row) for row in rows]
    start = 0
    for index in range(1, min(len(rows), 50)):
        # After a gap, a row of names that is wider than all before it begins the table.
        # It need only be as wide as a lone title, which a comma may have split, if figures follow it.
        below_title = sum(map(bool, counts[:index])) == 1 and any(map(_has_figures, rows[index + 1 : index + 2]))
        is_widest = counts[index] + below_title > max(counts[:index])
        if not counts[index - 1] and is_widest and not _has_figures(rows[index]):
            start = index
    usual = median_high([count for count in counts[start:] if count > 1] or [1])
    start = next((index for index in range(start, len(rows)) if counts[index] >= usual), start)
    # As pandas writes its index, and as reports do. A gap, or a row with only a label, may follow.
    unnamed = next((index for index in reversed(range(start)) if any(rows[index][1:])), None)
    if unnamed is not None and start - unnamed <= _MOST_ROWS_TO_DATA and not rows[unnamed][0]:
        is_wide_enough = usual > 2 or _has_figures(rows[start])
        if filled(rows[unnamed]) == usual - 1 and is_wide_enough and _may_be_names(rows[unnamed]):
            return unnamed
    above = rows[start - 1] if start else []
    if _has_figures(rows[start]) and not _has_figures(above) and 2 * filled(above) > usual:
        return start - 1
    return start


def are_one_header(upper: Row, lower: Row, below: Sequence[Row]) -> bool:
    """Whether the upper row names groups of the lower one's columns, unlike a title or a header above data."""
    first = next((row for row in below if filled(row) > 1), [])
    if filled(upper) < 2 or _is_remark(upper) or not (_may_be_names(upper) and _may_be_names(lower)):
        return False
    width = max(len(upper), len(lower), len(first))
    upper, lower, first = ([*row, *[""] * (width - len(row))] for row in (upper, lower, first))
    above_figures = [
        top or name for top, name, cell in zip(upper, lower, first, strict=True) if _FIGURE.fullmatch(cell)
    ]
    groups = Counter(group for group, name in zip(_spread(upper), lower, strict=True) if group and name)
    if not (above_figures and all(above_figures) and max(groups.values(), default=0) > 1):
        return False
    names = [name for name in lower if name]
    return len(set(names)) < len(names) or not (upper[0] and lower[0]) or upper[0] == lower[0]


def joined_names(upper: Row, lower: Row) -> list[str]:
    names = []
    for own, group, name in zip_longest(upper, _spread([*upper, *[""] * len(lower)]), lower, fillvalue=""):
        names.append(" ".join(dict.fromkeys(filter(None, [group, name]))) if name else own)
    return names[: max(len(upper), len(lower))]


def is_header(row: Row, below: Sequence[Row]) -> bool:
    """False where a row has figures, and each of its cells is of the same kind as the one under it."""
    following = next(filter(filled, below), None)
    if following is None or not _has_figures(row):
        return True
    pairs = [(a, b) for a, b in zip(row, following, strict=False) if a and b]
    years_above_numbers = sum(bool(_YEAR.fullmatch(a)) and not _YEAR.fullmatch(b) for a, b in pairs)
    return years_above_numbers > 0 or any(_kind(a) != _kind(b) for a, b in pairs)


def is_units(row: Row, below: Sequence[Row]) -> bool:
    """Whether a row gives units: short words above columns of figures, and no ordinary value anywhere."""
    below = [other for other in below if filled(other)][:20]
    words = [(index, cell) for index, cell in enumerate(row) if cell and cell != "-"]
    if len(below) < 2 or not words or _has_figures(row):
        return False
    if all(_UNIT.fullmatch(cell) for _, cell in words):
        return True

    def is_unit(index: int, cell: str) -> bool:
        return len(cell) <= 12 and all(_FIGURE.fullmatch(other[index]) for other in below if any(other[index:][:1]))

    return all(is_unit(*word) for word in words) and any(map(_has_figures, below))


def is_footnote(row: Sequence[str | None]) -> bool:
    cells = [cell for cell in row if cell]
    return len(row) > 1 and len(cells) == 1 and bool(_FOOTNOTE.match(cells[0]))


def is_total(row: Sequence[str | None]) -> bool:
    return bool(re.fullmatch(TOTAL, next(filter(None, row), "")))


def filled(row: Row) -> int:
    return sum(map(bool, row))


def _is_remark(row: Row) -> bool:
    """A detail such as `Exported by:,Ann`."""
    cells = [cell for cell in row if cell]
    return len(cells) == 2 and cells[0].endswith(":") and not cells[1].endswith(":")


def _spread(row: Row) -> list[str]:
    """A merged cell has its text in its first column."""
    spread = list(row)
    for index in range(1, len(spread)):
        spread[index] = spread[index] or spread[index - 1]
    return spread


def _may_be_names(row: Row) -> bool:
    return not _has_figures([cell for cell in row if not _YEAR.fullmatch(cell)])


def _has_figures(row: Row) -> bool:
    return any(map(_FIGURE.fullmatch, row))


def _kind(cell: str) -> str:
    if not _FIGURE.fullmatch(cell):
        return "text"
    return "date" if re.search(r"\d[-/]\d|\d\.\d+\.\d{4}", cell) else "number"
