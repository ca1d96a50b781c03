"""The table that is being read, and the pieces of SQL that every step needs.

The file's cells first go into `raw`, whose `rowid` is the row's place in the file. `data` is made from it.
"""

import re
from collections.abc import Iterable, Mapping
from dataclasses import dataclass, field
from typing import Any, NamedTuple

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


class Cell(NamedTuple):
    row: int
    """Its number in the file."""
    text: str


@dataclass(frozen=True)
class Column:
    """A column of text in `raw`, before it has a type."""

    table: Table
    name: str
    key: str
    """Its name in `raw`, as SQL."""
    value: str
    """SQL for its text, which is NULL where the value is missing."""

    def first(self, condition: str = "true") -> Cell | None:
        """The first value that meets an SQL condition."""
        found = self.table.run(
            f"SELECT rowid, {self.key} FROM raw WHERE {self.value} IS NOT NULL AND ({condition}) LIMIT 1"
        )
        if found is None:
            return None
        rowid, text = found
        return Cell(rowid + self.table.first_row, text)

    def first_unlike(self, pattern: str) -> Cell | None:
        return self.first(f"NOT {matches(self.value, pattern)}")

    def is_all(self, pattern: str, example: str) -> bool:
        """Whether every value matches. `example` is one of them, and mostly saves the query."""
        return re.fullmatch(pattern, example) is not None and not self.first_unlike(pattern)

    def cite(self, cell: Cell) -> str:
        return f"Column {self.name!r} has {excerpt([cell.text])} in row {cell.row}"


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
        free = name
        number = 1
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
    doubt: Cell | None = None
    """A cell on which they disagree."""
    misfit: Cell | None = None
    """Where none fits: a cell that is in the way."""

    @property
    def proven(self) -> str | None:
        return next(iter(self.options)) if len(self.options) == 1 else None
