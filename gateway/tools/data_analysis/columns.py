"""Giving each column a type. A column has one only if every value fits it, so no value is lost to a guess."""

import re
from collections.abc import Collection, Iterable, Mapping

from gateway.tools.data_analysis import dates, numbers
from gateway.tools.data_analysis.table import Cell, Column, ColumnReading, Readings, Table, identifier, matches
from gateway.toolspec import ToolError

# These mean "missing" only among numbers, dates or booleans: in a column of text, NA may be Namibia.
_MISSING = r"(?i)n/?a|n\.a\.|nan|null|none|nat|\\N|--?|–|—|#(N/A|DIV/0!|VALUE!|REF!|NAME\?|NUM!|NULL!)"
_WORDS = ("true", "false", "inf", "infinity")
_NUMERIC = r"[-+(]?[$€£]?\d[\d.,/ -]*[%)]?"


def all_missing(cells: Iterable[str]) -> bool:
    return all(re.fullmatch(_MISSING, cell) for cell in cells if cell)


def expressions(table: Table, names: Mapping[str, str], typed: Collection[str] = ()) -> dict[str, str]:
    """SQL over `raw` for each name, given the names by key. The `typed` keys are taken as they are."""
    result = {name: key for key, name in names.items()}
    figures: dict[Column, Readings] = {}
    days: dict[Column, Readings] = {}
    for key, name in names.items():
        if key in typed:
            continue
        found = _first_value(table, name, key)
        if found is None:
            continue
        column, example = found
        if readings := dates.readings(column, example):
            days[column] = readings
        elif readings := numbers.readings(column, example):
            figures[column] = readings
        elif not column.first(f"lower({column.value}) NOT IN ('true', 'false')"):
            result[name] = f"CAST({column.value} AS BOOLEAN)"
        else:
            _note_if_mostly_numbers(column, column.first())

    for group, choose in ((figures, _choose_mark), (days, _choose_order)):
        proven = {readings.proven for readings in group.values()} - {None}
        elsewhere = proven.pop() if len(proven) == 1 else None
        for column, readings in group.items():
            if not readings.options:
                _note_misfit(column, readings, is_date=group is days)
                continue
            reading = next(iter(readings.options.values()))
            if readings.doubt:
                reading = choose(column, readings, elsewhere)
            result[column.name] = reading.expression
            table.notes += filter(None, [reading.note, _missing_note(column)])
    return result


def create_data(table: Table, expressions: Mapping[str, str]) -> None:
    selected = ", ".join(f"{expression} AS {identifier(name)}" for name, expression in expressions.items())
    table.run(f"CREATE TABLE data AS SELECT {selected} FROM raw; DROP TABLE raw")


def _first_value(table: Table, name: str, key: str) -> tuple[Column, str] | None:
    column = Column(table, name, key, key)
    first = column.first(f"NOT {matches(key, _MISSING)}")
    if not first:
        return None
    could_be_typed = any(map(str.isdigit, first.text)) or first.text.lower().lstrip("+-") in _WORDS
    if could_be_typed and column.first(f"strlen({key}) < 8 AND {matches(key, _MISSING)}"):
        column = Column(table, name, key, f"(CASE WHEN NOT {matches(key, _MISSING)} THEN {key} END)")
    return column, first.text


def _choose_mark(column: Column, readings: Readings, elsewhere: str | None) -> ColumnReading:
    """1,234 is settled by the argument, by the other columns, or by the kind of file."""
    assert readings.doubt
    table = column.table
    text = readings.doubt.text
    if mark := table.arguments.decimal or elsewhere:
        return readings.options[mark]
    # Where the comma is the decimal mark, spreadsheets separate cells with semicolons.
    if table.delimiter == "," or (table.delimiter != ";" and "." in text):
        if "," in text:
            table.notes.append(f"{column.cite(readings.doubt)}, read as thousands. If it is not, pass decimal=','.")
        return readings.options["."]
    raise ToolError(
        f"{column.cite(readings.doubt)}, which is ambiguous: the mark may separate thousands or decimals. "
        "Pass decimal='.' if a point marks decimals in this file, or decimal=',' if a comma does."
    )


def _choose_order(column: Column, readings: Readings, elsewhere: str | None) -> ColumnReading:
    assert readings.doubt
    if given := column.table.arguments.date_order:
        return readings.options[given]
    order = elsewhere
    if not order and re.match(r"\d+\.", readings.doubt.text):
        order = "DMY"
    if order:
        column.table.notes.append(f"{column.cite(readings.doubt)}, read as {order}. If it is not, pass date_order.")
        return readings.options[order]
    raise ToolError(
        f"{column.cite(readings.doubt)}, which is an ambiguous date, and no other date shows whether the day or the "
        "month comes first. Pass date_order='DMY' or date_order='MDY'. Ask the user if you cannot tell."
    )


def _note_misfit(column: Column, readings: Readings, is_date: bool) -> None:
    assert readings.misfit
    if is_date:
        column.table.notes.append(f"{column.cite(readings.misfit)}, which fits no date like the rest, so it is text.")
    else:
        _note_if_mostly_numbers(column, readings.misfit)


def _note_if_mostly_numbers(column: Column, misfit: Cell | None) -> None:
    """Text sorts 9 after 10, so the model must know when one cell kept a column from being numbers or dates."""
    sample = f"(SELECT {column.value} AS text FROM raw WHERE text IS NOT NULL LIMIT 200)"
    share = column.table.run(f"SELECT avg({matches('text', _NUMERIC)}::INT) FROM {sample}")[0]
    if misfit and share >= 0.5 and not misfit.text.isdigit():
        is_name = column.table.delimiter and misfit.row == column.table.first_row and misfit.text[0].isalpha()
        advice = f" If that row names the columns, pass header_row={misfit.row}." if is_name else ""
        column.table.notes.append(
            f"{column.cite(misfit)}, so it is text. TRY_CAST reads only plain numbers such as 1234.5, so first "
            f"replace any units, thousands separators and decimal commas.{advice}"
        )


def _missing_note(column: Column) -> str | None:
    if column.value == column.key:
        return None
    count, examples = column.table.run(
        f"SELECT count(*), list_sort(list(DISTINCT {column.key})) FROM raw WHERE {matches(column.key, _MISSING)}"
    )
    return f"In column {column.name!r}, {', '.join(examples[:5])} is read as missing ({count:,} of the rows)."
