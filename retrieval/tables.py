"""Tables as text. Each row names its columns, so that it can be found and understood in any passage."""

import csv
import io
import re
from collections import Counter
from collections.abc import Iterator
from itertools import groupby, islice, pairwise, zip_longest

from retrieval.errors import DocumentError

Row = list[str]

_DELIMITERS = ",;\t|"
_SAMPLE_ROWS = 50
_MAX_HEADER_ROWS = 4
_AMOUNT = re.compile(r"[-+(]?[$€£¥₩₹]?-?(?:[\d.,]*[.,]\d+|\d+)[%)]?|\d{4}-\d\d-\d\d.*")
_YEAR_OR_DATE = re.compile(r"(?:19|20)\d\d(?:-\d\d-\d\d)?")


class _Covered(str):
    """The text of a merged cell, in a column after its first."""


def spread(row: Row, text: str, start: int, end: int) -> None:
    """Put a cell that may be merged across columns into its row."""
    text = " ".join(text.split())
    row += [""] * (end - len(row))
    row[start:end] = [text, *[_Covered(text)] * (end - start - 1)]


def from_sheet(rows: list[Row]) -> str:
    """A sheet may hold several tables, one below or beside another."""
    tables = (table for stacked in _stacked(_tidy(rows)) for side in _side_by_side(stacked) for table in _stacked(side))
    return "\n\n".join(filter(None, map(_as_text, tables)))


def as_text(rows: list[Row]) -> str:
    return _as_text(_tidy(rows))


def as_markdown(rows: list[Row]) -> str:
    """For a table in a text, whose header is at its top."""
    rows = [row for row in _tidy(rows) if any(row)]
    titles = []
    while len(rows) > 1 and len(rows[0]) > 1 and rows[0][0] and all(type(cell) is _Covered for cell in rows[0][1:]):
        titles.append(rows.pop(0)[0])
    if not rows:
        return ""
    depth = _header_depth(rows)
    header = _labels(rows[:depth])
    lines = [header, ["---"] * len(header), *rows[depth:]]
    table = "\n".join("| " + " | ".join(cell.replace("|", r"\|") for cell in line) + " |" for line in lines)
    return "\n\n".join([*titles, table])


def labelled(header: Row, cells: Row) -> str:
    pairs = []
    before = None
    for name, cell in zip_longest(header, cells, fillvalue=""):
        if cell and not (type(cell) is _Covered and name in ("", before)):
            pairs.append(f"{name}: {cell}" if name else cell)
        before = name
    return "; ".join(pairs)


def _tidy(rows: list[Row]) -> list[Row]:
    return [[cell if type(cell) is _Covered else " ".join(cell.split()) for cell in row] for row in rows]


def _own_cells(row: Row) -> int:
    return sum(1 for cell in row if cell and type(cell) is not _Covered)


def _is_value(cell: str) -> bool:
    """Whether it is a number that would not name a column."""
    return bool(_AMOUNT.fullmatch(cell)) and not _YEAR_OR_DATE.fullmatch(cell)


def _number_columns(rows: list[Row]) -> set[int]:
    columns = ([cell for cell in column if cell] for column in zip_longest(*rows[:_SAMPLE_ROWS]))
    return {at for at, cells in enumerate(columns) if sum(bool(_AMOUNT.fullmatch(c)) for c in cells) > len(cells) / 2}


def _header_at(rows: list[Row]) -> int:
    """Titles and notes may stand above the header, which is the first row that fills most of the columns."""
    filled = [_own_cells(row) for row in rows[:_SAMPLE_ROWS]]
    at = next(number for number, count in enumerate(filled) if count > max(filled) / 2)
    while at and _groups_columns(rows[at - 1], rows[at]):
        at -= 1
    return at


def _groups_columns(upper: Row, lower: Row) -> bool:
    """Whether the upper row names groups of the lower one's columns, as a year does its quarters."""
    if not any(upper) or any(map(_is_value, upper + lower)):
        return False
    first = next((at for at, cell in enumerate(lower) if cell), 0)
    if _own_cells(upper) == 1 and any(upper[: first + 1]):  # a title
        return False
    pairs = list(zip_longest(upper, lower, fillvalue=""))
    if any(type(above) is _Covered and below and type(below) is not _Covered for above, below in pairs):
        # Unless it leaves the ungrouped columns alone, the lower row may be the first of the body.
        is_grouped = [type(a) is _Covered or type(b) is _Covered for a, b in pairwise([*upper, ""])]
        others = [pair for pair, grouped in zip(pairs, is_grouped, strict=False) if not grouped]
        return all(not above or below in ("", above) for above, below in others)
    named = [at for at, cell in enumerate(upper) if cell]
    is_spaced = named[-1] >= len(named)  # and so not a note such as `Author, Ann`
    repeats = _own_cells(lower) > len(set(filter(None, lower)))
    return is_spaced and 2 * len(named) <= _own_cells(lower) + 2 * repeats


def _header_depth(rows: list[Row]) -> int:
    depth = 1
    while depth < min(_MAX_HEADER_ROWS, len(rows) - 1):
        upper, lower = rows[depth - 1 : depth + 1]
        over_numbers = [at for at in _number_columns(rows[depth + 1 :]) if any(lower[at : at + 1])]
        are_words = over_numbers and not any(_AMOUNT.fullmatch(cell) for cell in lower)
        own = {at for at, cell in enumerate(upper) if cell and type(cell) is not _Covered}
        has_gap = not lower[0] or not own.issuperset(over_numbers)
        if not (_groups_columns(upper, lower) or (are_words and has_gap)):
            break
        depth += 1
    return depth


def _labels(header: list[Row]) -> Row:
    """Each column's name in full. A group's name that is not merged holds until the next."""
    columns = [list(column) for column in zip_longest(*header, fillvalue="")]
    for level, row in enumerate(header[:-1]):
        if not any(type(cell) is _Covered for cell in row):
            for before, column in pairwise(columns):
                if not column[level] and column[-1] and before[-1]:
                    column[level] = before[level]
    return [" ".join(dict.fromkeys(filter(None, column))) for column in columns]


def _as_text(table: list[Row]) -> str:
    rows = [row for row in table if _own_cells(row)]
    if not rows:
        return ""
    at = _header_at(rows)
    is_wide = any(_own_cells(row) > 1 for row in rows[:_SAMPLE_ROWS])
    if at + 1 == len(rows) or not is_wide or any(re.fullmatch(r"\W?([\d.,]*[.,]\d+|\d{1,3})", c) for c in rows[at]):
        return "\n\n".join(labelled([], row) for row in rows)
    end = at + _header_depth(rows[at:])
    header = _labels(rows[at:end])
    body = rows[end:]
    unused = [name for column, name in enumerate(header) if not any(any(row[column : column + 1]) for row in body)]
    lines = [labelled([], row) for row in [*rows[:at], unused]]
    for row in body:
        is_subtitle = type(row[-1]) is _Covered and _own_cells(row) == 1
        lines.append(labelled([] if is_subtitle else header, row))
    return "\n\n".join(filter(None, lines))


def _stacked(rows: list[Row]) -> Iterator[list[Row]]:
    """Empty rows end a table only if a new header follows them."""
    table: list[Row] = []
    titles: list[Row] = []
    gap = 0
    for is_filled, run in groupby(rows, any):
        block = list(run)
        if not is_filled:
            gap = len(block)
        elif all(_own_cells(row) < 2 for row in block):
            titles += block
        else:
            if table and _has_own_header(block, table, is_set_apart=gap > 1):
                yield table
                table = []
            table += [*titles, [], *block]
            titles = []
    yield table + titles


def _has_own_header(block: list[Row], above: list[Row], *, is_set_apart: bool) -> bool:
    at = _header_at(block)
    first = block[at]
    if at + 1 == len(block) or any(map(_is_value, first)):
        return False
    sample = [row for row in above[:_SAMPLE_ROWS] if _own_cells(row) > 1]
    if len(sample) < 2:  # a header, and this is its body
        return False
    named = {column for column, cell in enumerate(first) if cell}
    used = {column for row in sample for column, cell in enumerate(row) if cell}
    numbers = _number_columns(sample[1:]) | _number_columns(block[at + 1 :])
    if any(not _AMOUNT.fullmatch(first[column]) for column in named & numbers) or not named <= used:
        return True
    holds_years = any(_YEAR_OR_DATE.fullmatch(cell) for cell in sample[-1])
    return bool(named & numbers and not holds_years) or (is_set_apart and not named & numbers)


def _side_by_side(rows: list[Row]) -> Iterator[list[Row]]:
    """An empty column parts two tables, unless what follows it is only more values for the same rows."""
    used = {column for row in rows if _own_cells(row) > 1 for column, cell in enumerate(row) if cell}
    start = 0
    for column in sorted(used):
        if column - 1 in used or column + 1 not in used or sum(start <= other < column for other in used) < 2:
            continue
        left = [row[start:column] for row in rows]
        right = [row[column:] for row in rows]
        is_level = all(any(a) == any(b) for a, b in zip(left, right, strict=True) if _own_cells(a + b) > 1)
        if not is_level or 0 not in _number_columns([row for row in right if any(row)][1:]):
            yield left
            start = column
    yield [row[start:] for row in rows]


def from_csv(text: str, *, prefers_tabs: bool = False) -> str:
    if hint := re.match(r'"?sep=(.)"?\n', text, re.IGNORECASE):  # a first line that Excel reads
        text = text[hint.end() :]
        delimiter = hint[1]
    elif prefers_tabs and "\t" in text:
        delimiter = "\t"
    else:
        delimiter = max(_DELIMITERS, key=lambda candidate: _fit(text, candidate))
    reader = csv.reader(io.StringIO(text), delimiter=delimiter, skipinitialspace=True)
    try:
        return as_text(list(reader))
    except csv.Error as error:
        raise DocumentError(f"line {reader.line_num} cannot be read ({error}); look for an unclosed quote") from None


def _fit(text: str, delimiter: str) -> tuple[int, int]:
    """How many of the first rows it cuts into the same number of cells, and that number. Unlike `csv.Sniffer`, this
    copes with a title above the header."""
    rows = csv.reader(io.StringIO(text[:100_000]), delimiter=delimiter, skipinitialspace=True)
    widths = Counter(len(row) for row in islice(rows, _SAMPLE_ROWS) if len(row) > 1)
    return max(((count, width) for width, count in widths.items()), default=(0, 0))
