"""The structure of a Markdown text, as offsets into it: its code and tables, its headings, its markup."""

import re
from bisect import bisect_right
from collections.abc import Iterable, Iterator
from typing import NamedTuple

from markdown_it import MarkdownIt

Span = tuple[int, int]

_PARSER = MarkdownIt("commonmark", {"html": False}).enable("table").disable("inline")
_PARSER.parse("> -")  # its first use compiles the rules, and two threads must not meet in that
_INLINE_CODE = re.compile(r"(?<!`)(`{1,3})(?P<keep>[^`\n]+)\1(?!`)")
_FENCE = re.compile(r"^ {0,3}(?:```|~~~).*\n?", re.MULTILINE)
_HEADING_MARKS = re.compile(r"\A {0,3}#+ +|\n {0,3}(?:=+|-+) *$")
_INLINE_MARKUP = (
    # Marks that touch a letter or a digit are arithmetic or code: 2*3*4, handlers[0](event).
    re.compile(r"(?<![\w*])(\*{1,3})(?P<keep>[^\s*.,/)](?:[^*\n]*[^\s*/(])?)\1(?![\w*])", re.ASCII),
    re.compile(r"(?<![\w\]])!?\[(?P<keep>[^\[\]\n]*)\]\([^\s()]+(?: \"[^\"\n]*\")?\)", re.ASCII),
)


class Table(NamedTuple):
    start: int
    """Of its head."""
    rows_start: int
    end: int


class Outline:
    """Where things are in a text."""

    def __init__(self, text: str) -> None:
        self.text = text
        self.headings: list[tuple[Span, str]] = []
        self.blocks: list[Span] = []
        """Code blocks and tables."""
        self.tables: list[Table] = []
        self._fences: list[Span] = []
        lines = [0, *(newline.end() for newline in re.finditer("\n", text)), len(text)]
        tokens = _PARSER.parse(text)
        for position, token in enumerate(tokens):
            if token.map is None:
                continue
            span = lines[token.map[0]], lines[token.map[1]]
            if token.type in ("fence", "code_block", "table_open"):
                self.blocks.append(span)
            if token.type == "table_open":
                self.tables.append(Table(span[0], lines[token.map[0] + 2], span[1]))
            if token.type == "fence":
                self._fences.append(span)
            if token.type == "heading_open":
                self.headings.append((span, tokens[position + 1].content))
        self._inline_code = [code for code in _INLINE_CODE.finditer(text) if not overlaps(code.span(), self.blocks)]
        self._verbatim = merged([*self.blocks, *(code.span() for code in self._inline_code)])

    def matches(self, patterns: Iterable[re.Pattern[str]]) -> Iterator[Span]:
        """What the patterns match outside code and tables, less any group named `keep`."""
        for pattern in patterns:
            for match in pattern.finditer(self.text):
                spans = _around_keep(match)
                if not any(overlaps(span, self._verbatim) for span in spans):
                    yield from spans

    def markup(self) -> list[Span]:
        """What to leave out to get plain text. Lists and tables read well as they are."""
        spans = list(self.matches(_INLINE_MARKUP))
        spans += [span for code in self._inline_code for span in _around_keep(code)]
        for start, end in self._fences:
            fences = [line.span() for line in _FENCE.finditer(self.text, start, end)]
            spans += [fence for fence in fences if fence[0] == start or fence[1] == end]
        for (start, end), _ in self.headings:
            spans += [(start + m.start(), start + m.end()) for m in _HEADING_MARKS.finditer(self.text[start:end])]
        return merged(spans)


def _around_keep(match: re.Match[str]) -> list[Span]:
    if match.groupdict().get("keep") is None:
        return [match.span()]
    return [(match.start(), match.start("keep")), (match.end("keep"), match.end())]


def merged(spans: Iterable[Span]) -> list[Span]:
    """The spans in order, with those that touch or overlap made one, and none that is empty."""
    result: list[Span] = []
    for start, end in sorted(spans):
        if result and start <= result[-1][1]:
            result[-1] = result[-1][0], max(end, result[-1][1])
        elif start < end:
            result.append((start, end))
    return result


def overlaps(span: Span, spans: list[Span]) -> bool:
    """Whether a span reaches into any of these, which are in order and apart."""
    following = bisect_right(spans, span[0], key=lambda other: other[1])
    return following < len(spans) and spans[following][0] < span[1]


def without(text: str, cuts: list[Span], within: Span | None = None) -> str:
    """The text, or one span of it, less the cuts, which are in order and apart."""
    position, end = within or (0, len(text))
    kept = []
    for index in range(bisect_right(cuts, position, key=lambda cut: cut[1]), len(cuts)):
        if cuts[index][0] >= end:
            break
        kept.append(text[position : cuts[index][0]])
        position = cuts[index][1]
    return "".join([*kept, text[position:end]])


def head_above(text: str, tables: list[Table], at: int) -> str:
    """The lines that name a table's columns, if this offset is among its rows."""
    following = bisect_right(tables, at, key=lambda table: table.end)
    if following == len(tables) or at < tables[following].rows_start:
        return ""
    start, rows, _ = tables[following]
    return re.sub(r"(?<=---)-+|(?<= ) +", "", text[start:rows])  # without its padding


def plain(text: str) -> str:
    return without(text, Outline(text).markup())
