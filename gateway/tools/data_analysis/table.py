"""The table that is being read, and the pieces of SQL that every step needs.

The file's cells first go into `raw`, whose `rowid` is the row's place in the file. `data` is made from it.
"""

from collections.abc import Iterable, Mapping
from dataclasses import dataclass, field
from typing import Any

from duckdb import DuckDBPyConnection

from gateway.tools.data_analysis.request import Arguments


@dataclass(eq=False)
class Table:
    database: DuckDBPyConnection
    arguments: Arguments
    notes: list[str] = field(default_factory=list)
    """Whatever was left out, or was read in a way that the model might not expect."""
    first_row: int = 1
    """The number in the file of the first row of `raw`."""
    delimiter: str | None = None

    def run(self, sql: str) -> Any:
        """Run statements to their end, and give the first row of the last, or None."""
        return next(iter(self.database.execute(sql).fetchall()), None)


@dataclass(frozen=True)
class Column:
    """A column of text in `raw`, before it has a type."""

    table: Table
    name: str
    key: str
    """Its name in `raw`, as SQL."""
    value: str
    """SQL for its text, which is NULL where the value is missing."""

    def first(self, condition: str = "true") -> tuple[int, str] | None:
        """The row number and text of the first value that meets an SQL condition."""
        found = self.table.run(
            f"SELECT rowid, {self.key} FROM raw WHERE {self.value} IS NOT NULL AND ({condition}) LIMIT 1"
        )
        return found and (found[0] + self.table.first_row, found[1])

    def cite(self, cell: tuple[int, str]) -> str:
        return f"Column {self.name!r} has {excerpt([cell[1]])} in row {cell[0]}"


def matches(text: str, pattern: str) -> str:
    return f"regexp_full_match({text}, {literal(pattern)})"


def literal(text: str) -> str:
    return "'" + text.replace("'", "''") + "'"


def identifier(name: str) -> str:
    return '"' + name.replace('"', '""') + '"'


def excerpt(cells: Iterable[str | None], limit: int = 120) -> str:
    text = " | ".join(filter(None, cells))
    return repr(text if len(text) <= limit else text[:limit] + "…")


def distinct_names(names: Iterable[str]) -> list[str]:
    """SQL cannot tell apart names that differ only in case, so a repeated one gets a number."""
    taken: dict[str, str] = {}
    for name in names:
        free, number = name, 1
        while free.lower() in taken:
            number += 1
            free = f"{name}_{number}"
        taken[free.lower()] = free
    return [*taken.values()]


@dataclass(frozen=True)
class ColumnReading:
    """A way to read every value of a column."""

    expression: str
    note: str | None = None


@dataclass(frozen=True)
class Readings:
    """The ways that fit a column, by the value of the argument that would choose each."""

    options: Mapping[str, ColumnReading]
    doubt: tuple[int, str] | None = None
    """A cell on which they disagree."""
    misfit: tuple[int, str] | None = None
    """Where none fits: a cell that is in the way."""

    @property
    def proven(self) -> str | None:
        return next(iter(self.options)) if len(self.options) == 1 else None
