"""JSON data laid out for reading, as text or Markdown: records become a table, and nesting an outline."""

import re
import unicodedata
from typing import Any

from gateway.core.encoding import json_text

MAX_OUTLINE_DEPTH = 8
"""What lies deeper is written as JSON."""
MAX_PADDED_WIDTH = 60
"""A wider cell juts out of its column, so that it does not widen every row."""

_NEWLINE = re.compile(r"\r\n|\r|\n")
_MARKUP = re.compile(
    r"""[\\`*\[\]<>|~]
      | &(?=\#?\w+;)                            # an entity
      | (?<![^\W_])_ | _(?![^\W_])              # an underscore, unless it is inside a word
      | ^\# | ^[-+](?!\d)                       # the start of a heading, a bullet or a rule""",
    re.VERBOSE,
)
_SLICE = re.compile(r".{1,50000}[\w#;]{0,40}", re.DOTALL)  # it does not end inside an entity
_NUMBERED = re.compile(r"^(\d+)([.)])(?=\s|$)")


class TextLayout:
    def render(self, data: Any) -> str:
        return "\n".join(self._lines(data, 0))

    def failure(self, error: str) -> str:
        return f"Error: {error}"

    def _lines(self, value: Any, depth: int) -> list[str]:
        if _fits_a_line(value, depth):
            return [self._inline(_cell(value))]
        if isinstance(value, str):
            return self._block(value)
        if isinstance(value, dict):
            return [line for name, item in value.items() for line in self._field(name, item, depth + 1)]
        if columns := _columns(value):
            rows = [[_cell(record[name]) if name in record else "" for name in columns] for record in value]
            return self._table([[self._inline(cell) for cell in row] for row in [columns, *rows]])
        return [line for item in value for line in self._bullet(item, depth + 1)]

    def _field(self, name: str, value: Any, depth: int) -> list[str]:
        lines = self._lines(value, depth)
        if _fits_a_line(value, depth):
            return [f"{self._label(name)} {lines[0]}"]
        return [self._label(name), *_indent(lines)]

    def _bullet(self, value: Any, depth: int) -> list[str]:
        lines = [self._inline(_cell(value))] if _is_row(value) else self._lines(value, depth)
        first, *rest = lines if lines[0] else lines[1:]
        return [f"- {first}", *_indent(rest)]

    def _label(self, name: str) -> str:
        return f"{self._inline(name)}:"

    def _inline(self, text: str) -> str:
        return _with_newlines_as("\\n", text)

    def _block(self, text: str) -> list[str]:
        return _with_newlines_as("\n", text).split("\n")

    def _table(self, rows: list[list[str]]) -> list[str]:
        widths = [min(max(map(_width, column)), MAX_PADDED_WIDTH) for column in zip(*rows, strict=True)]
        rows.insert(1, ["-" * width for width in widths])
        return [
            "  ".join(cell + " " * (width - _width(cell)) for cell, width in zip(row, widths, strict=True)).rstrip()
            for row in rows
        ]


class MarkdownLayout(TextLayout):
    """The data's own text is escaped or fenced, so that it never becomes markup."""

    def render(self, data: Any) -> str:
        return super().render(data).lstrip("\n")

    def failure(self, error: str) -> str:
        return "**Error:**" + ("\n" if _NEWLINE.search(error) else " ") + self.render(error)

    def _label(self, name: str) -> str:
        return f"- **{self._inline(name)}:**"

    def _inline(self, text: str) -> str:
        # In slices, since no other thread runs during a call of a regular expression.
        escaped = "".join(_MARKUP.sub(r"\\\g<0>", piece) for piece in _SLICE.findall(text.strip()))
        if numbered := _NUMBERED.match(escaped):
            escaped = f"{numbered[1]}\\{escaped[numbered.end(1) :]}"
        return _with_newlines_as("<br>", escaped)

    def _block(self, text: str) -> list[str]:
        fence = "`" * max([3, *(len(run) + 1 for run in re.findall("`+", text))])
        return [fence, *super()._block(text.removesuffix("\n")), fence]

    def _table(self, rows: list[list[str]]) -> list[str]:
        rows.insert(1, ["---"] * len(rows[0]))
        return ["", *(f"| {' | '.join(row)} |" for row in rows)]


def _with_newlines_as(mark: str, text: str) -> str:
    return text.replace("\r\n", "\n").replace("\r", "\n").replace("\n", mark)


def _fits_a_line(value: Any, depth: int) -> bool:
    if isinstance(value, str):
        return "\n" not in value and "\r" not in value
    if isinstance(value, list | dict) and value:
        return depth >= MAX_OUTLINE_DEPTH
    return True


def _is_row(value: Any) -> bool:
    return isinstance(value, list) and not any(isinstance(item, list | dict) for item in value)


def _cell(value: Any) -> str:
    return value if isinstance(value, str) and value.strip() else json_text(value)


def _columns(items: list[Any]) -> list[str]:
    """The columns of a list of records; none if it is not one, or if its table would be mostly empty."""
    if not all(isinstance(item, dict) for item in items):
        return []
    names = list({name: None for item in items for name in item})
    return names if len(names) * len(items) <= 4 * sum(map(len, items)) else []


def _indent(lines: list[str]) -> list[str]:
    return [line and f"  {line}" for line in lines]


def _width(text: str) -> int:
    """Columns in a terminal, where a Chinese character takes two."""
    if text.isascii():
        return len(text)
    return sum(2 if unicodedata.east_asian_width(c) in "WF" else not unicodedata.combining(c) for c in text)
