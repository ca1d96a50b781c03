"""A query's whole result as a CSV file or a workbook, in which text stays text."""

import csv
import datetime
import math
import re
from collections.abc import Iterator
from decimal import Decimal
from typing import Any

from duckdb import DuckDBPyConnection

from gateway.tools.data_analysis.answers import NUMBERS, readable_columns
from gateway.tools.data_analysis.table import distinct_names
from gateway.toolspec import ToolError

RESULT = "query_result"
"""The table that holds the rows to save."""

_SHEET_ROWS = 1_048_575
_SHEET_COLUMNS = 16_384
_CELL_CHARS = 32_767
_EXACT_DIGITS = 15  # a spreadsheet's numbers have no more
_FORMULA = re.compile(r"\s*[=+\-@＝＋－＠]|[\t\r]")
_DATE_FORMATS = {"date": "yyyy-mm-dd", "timestamp": "yyyy-mm-dd hh:mm:ss"}


def write_csv(database: DuckDBPyConnection, path: str, max_bytes: int) -> int:
    """Returns the number of rows. The BOM makes Excel read it as UTF-8."""
    result = database.table(RESULT)
    is_text = [kind.id not in NUMBERS for kind in result.types]
    count = 0
    with open(path, "w", encoding="utf-8-sig", newline="") as file:  # noqa: PTH123
        writer = csv.writer(file)
        writer.writerow(map(_not_a_formula, distinct_names(result.columns)))
        for rows in _batches(database):
            writer.writerows(
                [_not_a_formula(each) if text else each for each, text in zip(row, is_text, strict=True)]
                for row in rows
            )
            count += len(rows)
            if file.tell() > max_bytes:
                raise ToolError(f"The file would pass the workspace's quota of {max_bytes:,} bytes. Select less.")
    return count


def write_xlsx(database: DuckDBPyConnection, path: str) -> int:
    """Returns the number of rows."""
    import xlsxwriter  # type: ignore[import-untyped]

    result = database.table(RESULT)
    names = distinct_names(result.columns)
    kinds = [kind.id for kind in result.types]
    if len(names) > _SHEET_COLUMNS:
        raise ToolError(f"A sheet holds {_SHEET_COLUMNS:,} columns. Save it as CSV.")
    count = 0
    with xlsxwriter.Workbook(path, {"constant_memory": True, "tmpdir": "."}) as book:
        sheet = book.add_worksheet()
        bold = book.add_format({"bold": True})
        dates = {kind: book.add_format({"num_format": shown}) for kind, shown in _DATE_FORMATS.items()}
        sheet.freeze_panes(1, 0)
        for column, name in enumerate(names):
            least_width = 20 if kinds[column] == "timestamp" else 14
            sheet.set_column(column, column, min(max(len(name) + 2, least_width), 50))
            _write_text(sheet, 0, column, name, bold)
        for rows in _batches(database):
            for row in rows:
                count += 1
                if count > _SHEET_ROWS:
                    raise ToolError(f"A sheet holds {_SHEET_ROWS:,} rows. Save it as CSV.")
                for column, value in enumerate(row):
                    _write_cell(sheet, count, column, value, dates.get(kinds[column]))
    return count


def _write_cell(sheet: Any, row: int, column: int, value: Any, date_format: Any) -> None:
    if value is None:
        return
    if isinstance(value, bool):
        sheet.write_boolean(row, column, value)
    elif _fits_a_cell(value):
        sheet.write_number(row, column, float(value))
    elif date_format and re.match(r"(19|[2-9]\d)\d\d-[^(]*$", value):  # a spreadsheet's dates begin in 1900
        sheet.write_datetime(row, column, datetime.datetime.fromisoformat(value), date_format)
    else:
        _write_text(sheet, row, column, str(value))


def _write_text(sheet: Any, row: int, column: int, text: str, *style: Any) -> None:
    if len(text) > _CELL_CHARS:
        raise ToolError(f"Row {row} has more than the {_CELL_CHARS:,} characters that a cell holds. Save it as CSV.")
    if text.startswith("<r>") and text.endswith("</r>"):  # xlsxwriter would take this for its own markup
        sheet.write_rich_string(row, column, text[:1], text[1:2], text[2:], *style)
    else:
        sheet.write_string(row, column, text, *style)


def _fits_a_cell(value: Any) -> bool:
    if isinstance(value, int | Decimal):
        return len(Decimal(value).normalize().as_tuple().digits) <= _EXACT_DIGITS
    return isinstance(value, float) and math.isfinite(value)


def _not_a_formula(value: Any) -> Any:
    return f"'{value}" if isinstance(value, str) and _FORMULA.match(value) else value


def _batches(database: DuckDBPyConnection) -> Iterator[list[tuple[Any, ...]]]:
    rows = database.execute(f"SELECT {readable_columns(database.table(RESULT))} FROM {RESULT}")
    while batch := rows.fetchmany(10_000):
        yield batch
