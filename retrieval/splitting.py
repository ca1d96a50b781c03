"""Cuts a text at its strongest boundaries: headings, then paragraphs, lines, sentences, clauses and words."""

import re
from collections.abc import Callable, Iterator

from retrieval.markdown import Outline, Span, overlaps

SENTENCE_END = re.compile(r"[.!?][\"'”’)]*\s+(?![a-z\s])|[。！？][”’」』）]*\s*")
_BOUNDARIES = (
    re.compile(r"\n\s*\n"),
    re.compile(rf"{SENTENCE_END.pattern}|\n(?= *(?:[-*+|]|\d+\.) )"),
    re.compile(r"\n"),
    re.compile(r"[,;:] |[，；：、]"),
    re.compile(r"\s+"),
)


class Splitter:
    """Splits one text."""

    def __init__(self, outline: Outline, headings: list[int]) -> None:
        self._text = outline.text
        self._blocks = outline.blocks
        self._headings = headings

    def chunks(self, size: int, overlap: int) -> Iterator[Span]:
        """Spans of at most `size` that cover the text. Each repeats at most `overlap` of the one before."""
        start = end = 0
        while end < len(self._text):
            limit = start + size
            floor = end + (limit - end) // 3
            if limit >= len(self._text):
                end = len(self._text)
            else:
                heading = max((at for at in self._headings if floor < at <= limit), default=None)
                end = heading or self._last_boundary(floor, limit)
            yield start, end
            start = self._first_boundary(max(start + 1, end - overlap), end)

    def passages(self, span: Span, fitting: Callable[[str, int], int], room: Callable[[int], int]) -> Iterator[Span]:
        """Spans that cover `span` and do not overlap. `room` gives the most tokens for one that begins at an offset."""
        start, end = span
        while start < end:
            tokens = room(start)
            limit = start + fitting(self._text[start : min(end, start + 8 * tokens)], tokens)
            cut = end if limit >= end else self._last_boundary(start + (limit - start) // 2, limit)
            yield start, cut
            start = cut

    def _last_boundary(self, floor: int, limit: int) -> int:
        for boundary in _BOUNDARIES:
            found = [match.end() for match in boundary.finditer(self._text, floor, limit)]
            if boundary in _BOUNDARIES[:2]:  # code and tables have no paragraphs or sentences, only lines
                found = [at for at in found if not overlaps((at, at), self._blocks)]
            if found:
                return found[-1]
        return limit

    def _first_boundary(self, floor: int, limit: int) -> int:
        found = (boundary.search(self._text, floor, limit) for boundary in _BOUNDARIES)
        return next((match.end() for match in found if match and match.end() < limit), floor)
