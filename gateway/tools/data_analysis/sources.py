"""Reading each kind of file into the table `data`."""

import csv
import mmap
import os
import re
import shutil
from collections import defaultdict
from collections.abc import Iterator
from contextlib import suppress
from itertools import chain, islice
from pathlib import Path, PurePosixPath
from typing import Any, BinaryIO, TextIO

import duckdb
import msgspec

from gateway.core.encoding import json_text
from gateway.tools.data_analysis import formulas, grid, layout, records
from gateway.tools.data_analysis.request import KEPT_FILE
from gateway.tools.data_analysis.table import Table, literal
from gateway.tools.files.text import as_text, not_text
from gateway.toolspec import ToolError

_WORKBOOKS = (b"PK\x03\x04", b"\xd0\xcf\x11\xe0")
_MAX_CELL_CHARS = 1 << 19
_WORTH_KEEPING = 256 * 1024


def load(table: Table, file: BinaryIO, *, may_keep: bool) -> None:
    suffix = PurePosixPath(table.arguments.path).suffix.lower()
    magic = file.read(4)
    size = file.seek(0, os.SEEK_END)
    file.seek(0)
    if suffix == ".parquet" or magic == b"PAR1":
        _load_parquet(table, file)
        return
    if magic in _WORKBOOKS:
        _load_workbook(table, file)
    else:
        _load_text(table, file, suffix)
    if may_keep and size >= _WORTH_KEEPING:
        _keep(table)


def load_kept(table: Table, file: BinaryIO) -> None:
    with mmap.mmap(file.fileno(), 0, access=mmap.ACCESS_READ) as content:
        Path("kept.db").write_bytes(content)
    table.run("ATTACH 'kept.db' (READ_ONLY); SET search_path = 'memory,kept'")
    table.notes += msgspec.json.decode(table.run("SELECT comment FROM duckdb_tables()")[0])


def _keep(table: Table) -> None:
    """In DuckDB's own format, which loses no type. Without room for it, the next call only takes longer."""
    notes = literal(json_text(table.notes))
    with suppress(duckdb.Error):
        table.run("ATTACH 'kept.db'")
        try:
            table.run(f"CREATE TABLE kept.data AS FROM data; COMMENT ON TABLE kept.data IS {notes}; CHECKPOINT kept")
        finally:
            table.run("DETACH kept")
        Path("kept.db").rename(KEPT_FILE)


def _load_text(table: Table, file: BinaryIO, suffix: str) -> None:
    path = table.arguments.path
    encoding = table.arguments.encoding
    text = as_text(file, encoding)
    try:
        start = text.read(100)
        if "\0" in start:
            raise not_text(path, encoding)
        if start.startswith("\ufeff"):  # it would become part of the first column's name
            raise ToolError(f"{path!r} begins with a BOM, which {encoding} keeps. Pass `encoding`: utf-16 or utf-32.")
        is_json = suffix in (".json", ".jsonl", ".ndjson") or re.match(r'\s*(\[\s*)?{\s*"', start)
        text.seek(0)
        if is_json:
            records.load(table, text)
        else:
            _load_delimited(table, text)
    except UnicodeError:
        raise not_text(path, encoding) from None


def _load_delimited(table: Table, text: TextIO) -> None:
    csv.field_size_limit(_MAX_CELL_CHARS)
    top = [line[: _MAX_CELL_CHARS // grid.SAMPLE_ROWS] for line in islice(text, grid.SAMPLE_ROWS)]
    declared = re.fullmatch(r'"?sep=(.)"?\s*', top[0] if top else "")  # Excel reads and writes this line
    if table.arguments.delimiter:
        delimiter = table.arguments.delimiter
    elif declared:
        delimiter = declared[1]
    else:
        delimiter = layout.find_delimiter(top) or grid.CELL_END
    if delimiter in '"\r\n':
        raise ToolError("The delimiter cannot be a quote or a line break.")
    table.delimiter = delimiter

    def lines() -> Iterator[str]:
        text.seek(0)
        return chain(["\n"], islice(text, 1, None)) if declared else text

    try:
        grid.load(table, _split(lines(), delimiter, quoted=True))
    except _QuoteError:
        if delimiter != "\t":
            raise
        table.notes[:] = ["Quotes in this tab-separated file do not enclose cells, so they are read as text."]
        grid.load(table, _split(lines(), delimiter, quoted=False))


class _QuoteError(ToolError):
    pass


def _split(lines: Iterator[str], delimiter: str, *, quoted: bool) -> Iterator[str]:
    """Rows for `grid`. Only a line with a quote in it goes through the parser, which takes five times as long."""
    held: list[str] = []
    source = iter(lambda: held.pop() if held else next(lines, ""), "")
    parser = csv.reader(source, delimiter=delimiter, skipinitialspace=True, strict=True)
    for number, line in enumerate(lines, 1):
        if not (quoted and '"' in line):
            yield line.rstrip("\n").replace(delimiter, grid.CELL_END)
            continue
        held.append(line)
        try:
            yield grid.line_of(next(parser))
        except csv.Error as error:
            raise _QuoteError(
                f"Row {number} has a quote that is not closed where its cell ends, or a cell that is too long "
                f'({error}). Close the quote, and write a quote inside quotes as "".'
            ) from None


def _load_workbook(table: Table, file: BinaryIO) -> None:
    import python_calamine as calamine

    try:
        workbook = calamine.CalamineWorkbook.from_filelike(file)
        visible = [s.name for s in workbook.sheets_metadata if s.visible == calamine.SheetVisibleEnum.Visible]
        name = table.arguments.sheet
        if name and name not in workbook.sheet_names:
            raise ToolError(f"There is no sheet {name!r}. The sheets are {workbook.sheet_names}.")
        candidates = []
        for sheet in map(workbook.get_sheet_by_name, [name] if name else visible or workbook.sheet_names):
            candidates.append(sheet)
            if sheet.width > 1 and sheet.height > 1:  # unlike a cover or a sheet of notes
                break
        else:
            sheet = max(candidates, key=lambda sheet: sheet.height)
    except calamine.CalamineError as error:
        raise ToolError(f"{table.arguments.path!r} cannot be read as a workbook: {error}.") from None
    if not name and len(workbook.sheet_names) > 1:
        table.notes.append(f"This is the sheet {sheet.name!r}, of {workbook.sheet_names}. Pass sheet for another.")
    if formulas.are_uncalculated(file):
        table.notes.append(formulas.NOTE)
    grid.load(table, _sheet_rows(sheet))


def _sheet_rows(sheet: Any) -> Iterator[str]:
    if not sheet.start:
        return
    merged = defaultdict(list)
    for (top, left), (bottom, _) in sheet.merged_cell_ranges or []:
        if bottom > top and left >= sheet.start[1]:
            merged[top].append((left - sheet.start[1], bottom))
    labels: list[tuple[int, int, str]] = []
    for index, values in enumerate(sheet.iter_rows()):
        row = [*map(_cell_text, values)]
        # A label that is merged down over several rows belongs to each. A number would be counted again.
        if labels or index in merged:
            labels = [label for label in labels if label[1] >= index]
            for column, _, text in labels:
                row[column] = text
            starting = [(column, bottom) for column, bottom in merged.get(index, []) if column < len(row)]
            labels += [(c, bottom, row[c]) for c, bottom in starting if not isinstance(values[c], int | float)]
        yield grid.line_of(row)


def _cell_text(value: object) -> str:
    if isinstance(value, float):
        if value.is_integer() and abs(value) <= 2**53:
            return str(int(value))
        text = f"{value:.15g}"  # the digits that Excel keeps
        return text + "0" if text[-4:-3] == "." and "e" not in text else text  # 1.2340 cannot be taken for 1,234
    return str(value).replace("\r\n", "\n").replace("\r", "\n")


def _load_parquet(table: Table, file: BinaryIO) -> None:
    """A view, because a Parquet file can hold far more than fits in memory."""
    with Path("data.parquet").open("wb") as copy:
        shutil.copyfileobj(file, copy)
    table.run("SET allowed_paths = ['data.parquet']; CREATE VIEW data AS FROM 'data.parquet'")
