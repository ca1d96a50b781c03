"""Loading rows of text, from a delimited file or a sheet, so that each is either in the table or in a note."""

from collections.abc import Iterator, Sequence
from itertools import chain, islice
from pathlib import Path

from gateway.tools.data_analysis import columns, layout
from gateway.tools.data_analysis.table import Table, distinct_names, excerpt, literal
from gateway.toolspec import ToolError

MAX_COLUMNS = 2000
SAMPLE_ROWS = 200
# Rows reach DuckDB in a form that needs no quotes: its own reader drops the rest of a file after an unclosed one.
_CELL_END, _LINE_BREAK = "\x1f", "\x1e"


def load(table: Table, rows: Iterator[list[str]]) -> None:
    """Make `data` from every row of the file, blank ones included."""
    given = table.arguments.header_row
    head = [[cell.strip() for cell in row] for row in islice(rows, SAMPLE_ROWS + min(given or 0, 100_000))]
    header, start = _find_header(table, head)
    width = len(header) if header is not None else max(map(len, head))
    if width > MAX_COLUMNS:
        raise ToolError(f"The table has {width:,} columns, and {MAX_COLUMNS:,} is the most that can be read.")
    table.first_row = start + 1
    _load_raw(table, chain(head[start:], rows), width)

    keys = [f"c{index}" for index in range(width)]
    table.run(f"DELETE FROM raw WHERE coalesce({', '.join(keys)}) IS NULL")
    if header:
        _remove_repeats(table, header)
    names = _names(table, header or [""] * width)
    while (last := _last_row(table)) and layout.is_footnote(last[1:]):
        table.notes.append(f"Row {last[0] + table.first_row} is a footnote, and is left out: {excerpt(last[1:])}.")
        table.run(f"DELETE FROM raw WHERE rowid = {last[0]}")
    if not (last and layout.is_total(last[1:]) and _load_without_total(table, names, last)):
        columns.create_data(table, columns.expressions(table, names))


def _find_header(table: Table, head: Sequence[list[str]]) -> tuple[list[str] | None, int]:
    """The column names, if there are any, and the index of the first row of data."""
    given = table.arguments.header_row
    if not any(map(layout.filled, head)):
        raise ToolError(f"{table.arguments.path!r} is empty.")
    if given and (given > len(head) or not layout.filled(head[given - 1])):
        raise ToolError(f"Row {given} is empty, so it cannot be the header_row.")
    if given == 0:
        return None, 0
    start = given - 1 if given else layout.find_start(head)
    if above := [cell for row in head[:start] for cell in row if cell]:
        table.notes.append(
            f"The table starts at row {start + 1} (header_row changes that). Left out above it: {excerpt(above, 300)}."
        )
    header, below = head[start], head[start + 1 :]
    if not given and not layout.is_header(header, below):
        table.notes.append(f"Row {start + 1} looks like data. If it names the columns, pass header_row={start + 1}.")
        return None, start
    if below and layout.is_units(below[0], below[1:]) and not columns.all_missing(below[0]):
        table.notes.append(f"Row {start + 2} gives units, and is left out: {excerpt(below[0], 300)}.")
        return header, start + 2
    return header, start + 1


def _load_raw(table: Table, rows: Iterator[list[str]], width: int) -> None:
    number, short, has_breaks = table.first_row, [], False
    with Path("rows").open("w", encoding="utf-8", newline="") as file:
        while batch := [*islice(rows, 2000)]:
            if set(map(len, batch)) != {width}:
                short += [n for n, row in enumerate(batch, number) if _fit(row, width, n)]
            lines = [*map(_CELL_END.join, batch)]
            text = "\n".join(lines)
            if _LINE_BREAK in text or "\0" in text or text.count(_CELL_END) != len(batch) * (width - 1):
                raise ToolError(f"{table.arguments.path!r} has control characters in it, so it is not a table of text.")
            if text.count("\n") >= len(batch):
                lines, has_breaks = [line.replace("\n", _LINE_BREAK) for line in lines], True
            # One more cell on each line, or DuckDB would skip the empty lines of a single column and lose count.
            file.write(f"{_CELL_END}\n".join([*lines, ""]))
            number += len(batch)
    cell = f"replace(c{{}}, '{_LINE_BREAK}', chr(10))" if has_breaks else "c{}"
    types = {f"c{index}": "VARCHAR" for index in range(width + 1)}
    cells = ", ".join(f"nullif(trim({cell.format(index)}), '') AS c{index}" for index in range(width))
    table.run(
        f"""CREATE TABLE raw AS SELECT {cells} FROM read_csv('rows', auto_detect = false, header = false,
        delim = '{_CELL_END}', quote = '', escape = '', new_line = '\\n', columns = {types})"""
    )
    if short:
        table.notes.append(
            f"Rows with fewer cells than the header: {len(short):,}, from row {short[0]}. They end in NULLs."
        )


def _fit(row: list[str], width: int, number: int) -> bool:
    """Bring a row to the table's width, and say whether it fell short."""
    if any(cell.strip() for cell in row[width:]):
        raise ToolError(
            f"Row {number} has {len(row)} cells, but the table has {width} columns: {excerpt(row)}. Put quotes around "
            "a value that has the delimiter in it. If the columns are wrong, pass header_row or delimiter."
        )
    was_short = len(row) < width and any(cell.strip() for cell in row) and not layout.is_footnote([*row, ""])
    row[:] = (row + [""] * width)[:width]
    return was_short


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


def _last_row(table: Table) -> tuple[int, *tuple[str, ...]] | None:
    last: tuple[int, *tuple[str, ...]] | None = table.run("SELECT rowid, * FROM raw ORDER BY rowid DESC LIMIT 1")
    return last


def _load_without_total(table: Table, names: dict[str, str], last: tuple[int, *tuple[str, ...]]) -> bool:
    """Leave out a last row that is called a total, if one of its numbers is indeed the sum of its column."""
    place, notes_before = f"Row {last[0] + table.first_row}", len(table.notes)
    table.run(f"CREATE TABLE total AS FROM raw WHERE rowid = {last[0]}; BEGIN; DELETE FROM raw WHERE rowid = {last[0]}")
    expressions = columns.expressions(table, names)
    numbers = [f"TRY_CAST(TRY({expression}) AS DOUBLE)" for expression in expressions.values()]
    sums = table.run(f"SELECT {', '.join(f'sum({number})' for number in numbers)} FROM raw")
    stated = table.run(f"SELECT {', '.join(numbers)} FROM total")
    # A formula that was never calculated leaves a total with no numbers at all.
    if layout.filled(last[1:]) == 1 or any(
        a and b and abs(a - b) <= abs(b) / 200 for a, b in zip(sums, stated, strict=True)
    ):
        table.run("COMMIT")
        table.notes.append(f"{place} is the total of the others, and is left out: {excerpt(last[1:])}.")
        columns.create_data(table, expressions)
        return True
    table.run("ROLLBACK")
    table.notes[notes_before:] = [f"{place} is kept, as it is not the sum of the others: {excerpt(last[1:])}."]
    return False
