"""Reading JSON and JSON Lines into the table `data`."""

import json
import re
import shutil
from pathlib import Path
from typing import TextIO

from duckdb import DuckDBPyRelation, InvalidInputException

from gateway.tools.data_analysis import columns, grid
from gateway.tools.data_analysis.table import Table, distinct_names, identifier
from gateway.toolspec import ToolError

_COPY = Path("data.json")
_BLANK = re.compile(r"\s*")
# A column of type JSON holds values of several types, such as 12 and "n/a".
_TEXTS = {"VARCHAR": "nullif(trim({}), '')", "JSON": "nullif(trim({} ->> '$'), '')"}
_CELLS = _TEXTS | {"DOUBLE": "nullif({}, 'NaN')"}  # Python writes NaN for a missing number


def load(table: Table, text: TextIO) -> None:
    with _COPY.open("w", encoding="utf-8") as copy:
        shutil.copyfileobj(text, copy)
    with _COPY.open(encoding="utf-8") as copy:
        start = copy.read(1 << 20).lstrip()
    if not start:
        raise ToolError(f"{table.arguments.path!r} is empty.")
    # One object may be the whole file. DuckDB takes twice this much memory, so it is not asked for without need.
    many = re.match(r"\[|[^\n]*}\s*\n\s*{", start)
    records = _read(table, largest=1 << 24 if many else max(1 << 24, _COPY.stat().st_size))
    if not many and table.run("SELECT count(*) FROM records")[0] == 1:
        records = _by_column(table, records) or _unwrapped(table, records)
    kinds = dict(zip(records.columns, map(str, records.types), strict=True))
    cells = [
        f"{_CELLS.get(kind, '{}').format(identifier(name))} AS c{index}"
        for index, (name, kind) in enumerate(kinds.items())
    ]
    records.project(", ".join(cells)).to_table("raw")
    table.run("DROP TABLE records")
    names = {f"c{index}": name for index, name in enumerate(distinct_names(kinds))}
    typed = {key for key, kind in zip(names, kinds.values(), strict=True) if kind not in _TEXTS}
    columns.create_data(table, columns.expressions(table, names, typed))


def _read(table: Table, largest: int) -> DuckDBPyRelation:
    try:
        # No date has these formats, which keeps DuckDB from guessing what 01-02-2024 means.
        table.run(
            f"""CREATE TABLE records AS FROM read_json('{_COPY}', sample_size = -1, maximum_object_size = {largest},
            dateformat = 'never %Y', timestampformat = 'never %Y', field_appearance_threshold = 0,
            map_inference_threshold = {grid.MAX_COLUMNS})"""
        )
    except InvalidInputException:
        _check_syntax(table.arguments.path)
        raise
    return table.database.table("records")


def _check_syntax(path: str) -> None:
    """DuckDB's own message counts records, not lines, and can be one off."""
    text = _COPY.read_text(encoding="utf-8")
    end = 0
    decoder = json.JSONDecoder(object_pairs_hook=len)  # keeps no object in memory
    try:
        while (blank := _BLANK.match(text, end)) and blank.end() < len(text):
            end = decoder.raw_decode(text, blank.end())[1]
    except json.JSONDecodeError as error:
        raise ToolError(
            f"{path!r} is not valid JSON at line {error.lineno}, column {error.colno}: {error.msg}."
        ) from None


def _by_column(table: Table, records: DuckDBPyRelation) -> DuckDBPyRelation | None:
    """The rows of {"a": [1, 2], "b": [3, 4]}, or of {"a": {"0": 1, "1": 2}} as pandas writes it."""
    kinds = {kind.id for kind in records.types}
    each = "COLUMNS(*)"
    if kinds == {"list"} and not _lists_of_records(records):
        labels = f"len({each})"
        values = each
    elif kinds <= {"struct", "map"}:
        labels = f"json_keys(to_json({each}))"
        values = f"json_extract(to_json({each}), '$.*')"
    else:
        return None
    first, *others = table.run(f"SELECT {labels} FROM records")
    numbered = isinstance(first, int) or (first and all(map(str.isdigit, first)))
    if not numbered or any(other != first for other in others):
        return None
    return table.database.sql(f'SELECT unnest({values}) AS "\\0" FROM records')


def _unwrapped(table: Table, records: DuckDBPyRelation) -> DuckDBPyRelation:
    """The records inside an object such as {"count": 2, "items": [...]}."""
    lists = _lists_of_records(records)
    if table.arguments.sheet and table.arguments.sheet not in lists:
        raise ToolError(f"There is no list of records under {table.arguments.sheet!r}. The lists are {lists}.")
    if not lists:
        return records
    key = table.arguments.sheet or lists[0]
    if others := [name for name in records.columns if name != key]:
        table.notes.append(f"The rows are the list under {key!r} (sheet changes that). Other keys: {others[:20]}.")
    return table.database.sql(f"SELECT unnest({identifier(key)}, max_depth := 2) FROM records")


def _lists_of_records(records: DuckDBPyRelation) -> list[str]:
    kinds = zip(records.columns, records.types, strict=True)
    return [name for name, kind in kinds if re.fullmatch(r"(?s)STRUCT.*\[]", str(kind))]
