"""Loading rows of text, from a delimited file or a sheet, so that each is either in the table or in a note."""

from collections.abc import Iterable, Iterator, Sequence
from itertools import chain, islice, repeat
from pathlib import Path
from typing import NamedTuple

from gateway.tools.data_analysis import columns, layout
from gateway.tools.data_analysis.table import Table, distinct_names, excerpt, literal, matches
from gateway.toolspec import ToolError

MAX_COLUMNS = 2000
MAX_ROW_CHARS = 500_000
SAMPLE_ROWS = 200
# A row travels as one line that needs no quotes. DuckDB could parse CSV itself, but where it pads short rows it also
# drops, without a word, all that follows an unclosed quote.
CELL_END = "\x1f"
_LINE_BREAK = "\x1e"


class _RawRow(NamedTuple):
    rowid: int
    cells: list[str]


def line_of(cells: Iterable[str]) -> str:
    return CELL_END.join(cells).replace("\n", _LINE_BREAK)


def _cells(line: str) -> list[str]:
    return [cell.strip() for cell in line.replace(_LINE_BREAK, "\n").split(CELL_END)]


def load(table: Table, lines: Iterator[str]) -> None:
    """Make `data` from every row of the file, blank ones included, each as `line_of` gives it."""
    top = [*islice(lines, SAMPLE_ROWS + min(table.arguments.header_row or 0, 100_000))]
    head = [*map(_cells, top)]
    header, start = _find_header(table, head)
    width = len(header) if header is not None else max(map(len, head))
    if width > MAX_COLUMNS:
        raise ToolError(f"The table has {width:,} columns, and {MAX_COLUMNS:,} is the most that can be read.")
    table.first_row = start + 1
    _load_raw(table, chain(top[start:], lines), width)

    keys = [f"c{index}" for index in range(width)]
    table.run(f"DELETE FROM raw WHERE coalesce({', '.join(keys)}) IS NULL")
    if header:
        _remove_repeats(table, header)
    names = _names(table, header or [""] * width)
    last = _last_row(table)
    while last and layout.is_footnote(last.cells):
        table.notes.append(f"Row {last.rowid + table.first_row} is a footnote, and is left out: {excerpt(last.cells)}.")
        table.run(f"DELETE FROM raw WHERE rowid = {last.rowid}")
        last = _last_row(table)
    expressions = None
    if last and layout.is_total(last.cells):
        expressions = _without_total(table, names, last)
    expressions = expressions or columns.expressions(table, names)
    _note_totals(table, names)
    columns.create_data(table, expressions)


def _find_header(table: Table, head: Sequence[list[str]]) -> tuple[list[str] | None, int]:
    """The column names, if there are any, and the index of the first row of data."""
    given = table.arguments.header_row
    if not any(map(layout.filled, head)):
        raise ToolError(f"{table.arguments.path!r} is empty.")
    if given and (given > len(head) or not layout.filled(head[given - 1])):
        raise ToolError(f"Row {given} is empty, so it cannot be the header_row.")
    if given == 0:
        return None, 0
    first = None
    if given:
        start = given - 1
    else:
        start = layout.find_start(head)
        first = _first_of_two_headers(head, start)
        if first is not None:
            start = first
    if above := [cell for row in head[:start] for cell in row if cell]:
        table.notes.append(
            f"The table starts at row {start + 1} (header_row changes that). Left out above it: {excerpt(above, 300)}."
        )
    if first is not None:
        return _two_headers(table, head, first)
    header = head[start]
    below = head[start + 1 :]
    if not given and not layout.is_header(header, below):
        table.notes.append(f"Row {start + 1} looks like data. If it names the columns, pass header_row={start + 1}.")
        return None, start
    if below and layout.is_units(below[0], below[1:]) and not columns.all_missing(below[0]):
        table.notes.append(f"Row {start + 2} gives units, and is left out: {excerpt(below[0], 300)}.")
        return header, start + 2
    return header, start + 1


def _first_of_two_headers(head: Sequence[list[str]], start: int) -> int | None:
    for index in range(max(start - 1, 0), min(start + 1, len(head) - 1)):
        upper, lower, *below = head[index:]
        if layout.are_one_header(upper, lower, below) and not columns.all_missing(lower[1:]):
            return index
    return None


def _two_headers(table: Table, head: Sequence[list[str]], first: int) -> tuple[list[str], int]:
    upper, lower, following = head[first : first + 3]
    names = layout.joined_names(upper, lower)
    end = first + 2
    if not names[0] and all(upper[1:]) and following[0] and layout.filled(following) == 1:  # pandas names its index so
        names[0] = following[0]
        end += 1
    table.notes.append(f"Rows {first + 1} to {end} together name the columns (header_row takes one row).")
    return names, end


def _load_raw(table: Table, lines: Iterator[str], width: int) -> None:
    number = table.first_row
    has_breaks = False
    short: list[int] = []
    with Path("rows").open("w", encoding="utf-8", newline="") as file:
        while batch := [*islice(lines, 2000)]:
            if set(map(str.count, batch, repeat(CELL_END))) != {width - 1}:
                batch = [_fitted(line, width, row, short) for row, line in enumerate(batch, number)]
            # One more cell on each line, or DuckDB would skip the empty lines of a single column and lose count.
            text = f"{CELL_END}\n".join([*batch, ""])
            if "\0" in text:
                row = number + text.count("\n", 0, text.index("\0"))
                raise ToolError(f"Row {row} has a NUL character, so the file is damaged or is not text.")
            longest = max(batch, key=len)
            if len(longest) > MAX_ROW_CHARS:
                raise ToolError(f"Row {number + batch.index(longest)} is longer than {MAX_ROW_CHARS:,} characters.")
            has_breaks |= _LINE_BREAK in text
            file.write(text)
            number += len(batch)
    types = {f"c{index}": "VARCHAR" for index in range(width + 1)}
    cell = f"replace(COLUMNS(*), '{_LINE_BREAK}', chr(10))" if has_breaks else "COLUMNS(*)"
    table.run(
        f"""CREATE TABLE raw AS SELECT nullif(COLUMNS(*), '') AS "\\0" FROM (SELECT trim({cell}) AS "\\0" FROM (
        SELECT * EXCLUDE c{width} FROM read_csv('rows', auto_detect = false, header = false, delim = '{CELL_END}',
        quote = '', escape = '', new_line = '\\n', max_line_size = {4 * MAX_ROW_CHARS + 2}, columns = {types})))"""
    )
    if short:
        table.notes.append(
            f"Rows with fewer cells than the header: {len(short):,}, from row {short[0]}. They end in NULLs."
        )


def _fitted(line: str, width: int, number: int, short: list[int]) -> str:
    """A row at the table's width. Its number joins `short` if values may be missing from it."""
    if line.count(CELL_END) == width - 1:
        return line
    row = _cells(line)
    if any(row[width:]):
        raise ToolError(
            f"Row {number} has {len(row)} cells, but the table has {width} columns: {excerpt(row)}. Put quotes around "
            "a value that has the delimiter in it. If the columns are wrong, pass header_row or delimiter."
        )
    if len(row) < width and any(row) and not layout.is_footnote([*row, ""]):
        short.append(number)
    return line_of((row + [""] * width)[:width])


def _remove_repeats(table: Table, header: Sequence[str]) -> None:
    """Files that were joined end to end have their header more than once."""
    if layout.filled(header) > 1:
        same = " AND ".join(f"c{index} = {literal(name)}" for index, name in enumerate(header) if name)
        if count := table.run(f"DELETE FROM raw WHERE {same}")[0]:
            table.notes.append(f"Rows that repeat the header are left out: {count:,}.")


def _names(table: Table, header: Sequence[str]) -> dict[str, str]:
    """The name of each column of `raw` that has a name or a value."""
    kept = {
        f"c{index}": " ".join(name.replace("\0", "").split())
        for index, name in enumerate(header)
        if name or table.run(f"SELECT 1 FROM raw WHERE c{index} IS NOT NULL LIMIT 1")
    }
    names = distinct_names(name or f"column{number}" for number, name in enumerate(kept.values(), 1))
    return dict(zip(kept, names, strict=True))


def _last_row(table: Table) -> _RawRow | None:
    found = table.run("SELECT rowid, * FROM raw ORDER BY rowid DESC LIMIT 1")
    if found is None:
        return None
    rowid, *cells = found
    return _RawRow(rowid, cells)


def _without_total(table: Table, names: dict[str, str], last: _RawRow) -> dict[str, str] | None:
    """Leave out a last row that is called a total, if it is indeed a column's sum, and give the rest's expressions."""
    notes_before = len(table.notes)
    that_row = f"raw WHERE rowid = {last.rowid}"
    table.run(f"CREATE TABLE total AS FROM {that_row}; BEGIN; DELETE FROM {that_row}")
    expressions = columns.expressions(table, names)
    numbers = [f"TRY_CAST(TRY({expression}) AS DOUBLE)" for expression in expressions.values()]
    sums = table.run(f"SELECT {', '.join(f'sum({number})' for number in numbers)} FROM raw")
    stated = table.run(f"SELECT {', '.join(numbers)} FROM total")
    is_a_sum = any(a and b and abs(a - b) <= abs(b) / 200 for a, b in zip(sums, stated, strict=True))
    # A formula that was never calculated leaves a total with no numbers at all.
    if is_a_sum or layout.filled(last.cells) == 1:
        table.run("COMMIT")
        number = last.rowid + table.first_row
        table.notes.append(f"Row {number} is the total of the others, and is left out: {excerpt(last.cells)}.")
        return expressions
    table.run("ROLLBACK")
    del table.notes[notes_before:]
    return None


def _note_totals(table: Table, names: dict[str, str]) -> None:
    """A subtotal cannot be told from a firm that is called Total, so it stays, and the model is warned."""
    label = f"coalesce({', '.join(names)})"
    count, row, text = table.run(
        f"SELECT count(*), min(rowid), arg_min({label}, rowid) FROM raw WHERE {matches(label, layout.TOTAL)}"
    )
    if count:
        table.notes.append(
            f"Rows that may be totals are kept: {count:,}, from row {row + table.first_row} ({text!r}). "
            "If they are, leave them out of sums."
        )
