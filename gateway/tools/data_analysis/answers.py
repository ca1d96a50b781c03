"""The two results: a profile of the table `data`, and the rows of a query over it."""

import json
import math
from decimal import Decimal
from typing import Any

from duckdb import DuckDBPyRelation, ParserException, Statement, StatementType

from gateway.core.decoding import as_data
from gateway.tools.data_analysis.table import Table, distinct_names, identifier
from gateway.tools.files.pages import most_that_fit
from gateway.toolspec import ToolError

NUMBERS = {"float", "double", "decimal"} | {
    sign + size for sign in ("", "u") for size in ("tinyint", "smallint", "integer", "bigint", "hugeint")
}
_NESTED = {"list", "array", "struct", "map"}
_SAMPLE_ROWS = 5
_SAMPLE_CHARS = 200
_MAX_NOTES = 20
_FEW_VALUES = 20


def profile(table: Table, max_chars: int) -> dict[str, Any]:
    data = table.database.sql("FROM data")
    count = table.run("SELECT count(*) FROM data")[0]
    columns = [_describe(table, name, kind, count) for name, kind in zip(data.columns, data.types, strict=True)]
    sample = [{name: _brief(value) for name, value in row.items()} for row in _rows(data, _SAMPLE_ROWS)]

    def page(n: int) -> dict[str, Any]:
        """The columns matter more than the sample, so they take the room first."""
        cut = (
            f"Only {n} of {len(columns)} columns fit here. For the rest, query: SELECT column_name FROM (DESCRIBE data)"
        )
        shown = {"row_count": count, "columns": columns[:n], "sample": sample[: max(n - len(columns), 0)]}
        return shown | _notes(table, cut if n < len(columns) else None)

    return page(most_that_fit(len(columns) + len(sample), page, max_chars))


def select(table: Table) -> DuckDBPyRelation:
    statements = table.database.extract_statements(table.arguments.sql or "")
    if len(statements) != 1 or not _is_query(table, statements[0]):
        raise ToolError("`sql` must be one SELECT over the table `data`. Nothing can be changed or written.")
    return table.database.sql(statements[0].query)


def query(table: Table, result: DuckDBPyRelation, max_rows: int, max_chars: int) -> dict[str, Any]:
    rows = _rows(result, max_rows + 1)

    def page(n: int) -> dict[str, Any]:
        cut = f"There are more rows than these {n:,}. Aggregate, select less, or go on with ORDER BY and OFFSET {n}."
        return {"rows": rows[:n]} | _notes(table, cut if n < len(rows) else None)

    count = most_that_fit(min(len(rows), max_rows), page, max_chars)
    if rows and not count:
        raise ToolError(
            f"The first row is over {max_chars:,} characters. Select fewer columns, or cut text with left()."
        )
    return page(count)


def _is_query(table: Table, statement: Statement) -> bool:
    if statement.type != StatementType.MULTI:
        return statement.type == StatementType.SELECT
    # Whatever has a PIVOT in it is of this type, also an INSERT. Only a query can stand in brackets.
    try:
        return len(table.database.extract_statements(f"FROM ({statement.query.rstrip().rstrip(';')}\n)")) == 1
    except ParserException:
        return False


def hint(table: Table) -> str:
    """What a model needs to mend its query."""
    data = table.database.sql("FROM data")
    columns = ", ".join(f"{identifier(name)} {kind}" for name, kind in zip(data.columns, data.types, strict=True))
    return "\n".join(["", f"The table `data` has: {columns[:2000]}", *table.notes[:_MAX_NOTES]])


def _notes(table: Table, cut: str | None) -> dict[str, Any]:
    notes = table.notes[:_MAX_NOTES]
    if len(table.notes) > _MAX_NOTES:
        notes.append(f"{len(table.notes) - _MAX_NOTES} more notes on columns are not shown.")
    if cut:
        return {"truncated": True, "notes": [*notes, cut]}
    return {"notes": notes} if notes else {}


def _describe(table: Table, name: str, kind: Any, count: int) -> dict[str, Any]:
    column = identifier(name)
    measures = {"missing": f"{count} - count({column})", "distinct": f"count(DISTINCT {column})"}
    if kind.id in NUMBERS or kind.id.startswith(("date", "time")):
        measures |= {"min": f"min({column})", "max": f"max({column})"}
    if kind.id in NUMBERS:
        finite = f"({column}::DOUBLE) FILTER (abs({column}::DOUBLE) < 1e150)"  # stddev fails on what it cannot square
        measures |= {"mean": f"avg({column})", "median": f"median({column}::DOUBLE)", "std": f"stddev_samp{finite}"}
    selected = ", ".join(f"{sql} AS {identifier(label)}" for label, sql in measures.items())
    facts = {"name": name, "type": _brief(str(kind))} | _rows(table.database.sql(f"SELECT {selected} FROM data"), 1)[0]
    if kind.id in ("varchar", "boolean") and 0 < facts["distinct"] <= min(_FEW_VALUES, count - 1):
        counts = table.database.sql(
            f"SELECT {column}::VARCHAR, count(*) FROM data WHERE {column} IS NOT NULL GROUP BY 1 ORDER BY 2 DESC, 1"
        )
        facts["counts"] = {_brief(value): times for value, times in counts.fetchall()}
    return facts


def _rows(relation: DuckDBPyRelation, limit: int) -> list[dict[str, Any]]:
    """Rows as JSON's types. DuckDB itself spells out dates and the like, which Python cannot always hold."""
    kinds = [kind.id for kind in relation.types]
    names = distinct_names(relation.columns)
    return [
        {name: _plain(value, kind) for name, value, kind in zip(names, row, kinds, strict=True)}
        for row in relation.limit(limit).project(readable_columns(relation)).fetchall()
    ]


def readable_columns(relation: DuckDBPyRelation) -> str:
    """SQL that selects all of its columns, each in a type that Python can hold."""
    return ", ".join(_cast(f"#{number}", kind.id) for number, kind in enumerate(relation.types, 1))


def _cast(column: str, kind: str) -> str:
    if kind in NUMBERS or kind == "boolean":
        return column
    return f"to_json({column})" if kind in _NESTED else f"{column}::VARCHAR"


def _plain(value: Any, kind: str) -> Any:
    if kind in _NESTED and value is not None:
        return as_data(value)
    if isinstance(value, Decimal):
        return float(value) if Decimal(repr(float(value))) == value else str(value)
    if isinstance(value, float):  # 15 digits, as in a spreadsheet, so that 0.1 + 0.2 is 0.3
        return float(f"{value:.15g}") if math.isfinite(value) else str(value)
    return value


def _brief(value: Any) -> Any:
    text = value if isinstance(value, str) else json.dumps(value, ensure_ascii=False)
    return value if len(text) <= _SAMPLE_CHARS else text[:_SAMPLE_CHARS] + "…"
