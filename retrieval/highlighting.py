"""Finds the sentence of a document, or the row of a table, that matches a query best."""

import heapq
import re
from collections import Counter
from dataclasses import dataclass
from itertools import pairwise

from retrieval.markdown import Span, overlaps
from retrieval.models import Embedder
from retrieval.ranking import Match
from retrieval.records import Record
from retrieval.splitting import SENTENCE_END
from retrieval.terms import terms

_TABLE_PASSAGES = 8
"""A table's passages score much alike, so the row is sought in so many of the best."""
_MAX_EMBEDDED = 64
_HEADING = re.compile(r"\s*#{1,6} .*\s*")
_BREAK = re.compile(rf"{SENTENCE_END.pattern}|\n\s*\n|\n(?= *(?:[-*+|]|\d+\.) )")
_ROW = re.compile(r"^ *(?:\|.*|[^:\n]{1,120}: [^\n]*?; [^:;\n]{1,120}: .*)$", re.MULTILINE)
"""Of a Markdown table, or of a sheet, where each value follows the name of its column."""
_TABLE_HEAD = re.compile(r"^(?: *\|.*\n)? *\|[ :|]*-[-:| ]*$", re.MULTILINE)


@dataclass(frozen=True)
class _Line:
    """A sentence or a row."""

    passage: int
    span: Span
    text: str
    is_row: bool


def highlight_of(match: Match, query: str, embedder: Embedder | None) -> tuple[int, Span]:
    """The number of a passage, and a span in it. Where words do not decide, the embedder does, if there is one."""
    record = match.record
    lines = _lines(record, match.best)
    best = _nearest_in_words(lines, query)
    if any(line.is_row for line in best or lines):
        numbers = heapq.nlargest(_TABLE_PASSAGES, match.passages, key=match.passages.__getitem__)
        rows = [line for number in numbers if number != match.best for line in _lines(record, number) if line.is_row]
        best = _nearest_in_words(lines + rows, query)
    if best and not best[0].is_row:
        return best[0].passage, best[0].span

    candidates = (best or lines)[:_MAX_EMBEDDED]
    if embedder and len(candidates) > 1:
        similarities = embedder.passages([line.text for line in candidates]) @ embedder.query(query)
        candidates = [candidates[int(similarities.argmax())]]
    if best or len(candidates) == 1:
        return candidates[0].passage, candidates[0].span
    passage = record.passages[match.best]
    return match.best, (passage.start, passage.end)


def _lines(record: Record, number: int) -> list[_Line]:
    passage = record.passages[number]
    text = record.markdown
    rows = [row.span() for row in _ROW.finditer(text, passage.start, passage.end)]
    heads = [head.span() for head in _TABLE_HEAD.finditer(text, passage.start, passage.end)]
    breaks = {found.end() for found in _BREAK.finditer(text, passage.start, passage.end)}
    cuts = {at for at in breaks if not overlaps((at, at), rows)}.union(*rows, (passage.start, passage.end))
    lines = [_Line(number, span, text[slice(*span)], span in rows) for span in pairwise(sorted(cuts))]
    lines = [line for line in lines if line.text.strip()]

    # A heading or a table's head often has the query's words, but the fact that was asked for is under it.
    def is_label(line: _Line) -> bool:
        return overlaps(line.span, heads) or bool(passage.heading and _HEADING.fullmatch(line.text))

    return [line for line in lines if not is_label(line)] or lines


def _nearest_in_words(lines: list[_Line], query: str) -> list[_Line]:
    """Those with most of the query's terms, where a term that many have counts for less. None, if none has any.

    In a row, two terms that are neighbours as in the query count too: `Room: 12` is not `Room: 3; Seats: 12`.
    """
    query_terms = terms(query)
    wanted = {*query_terms, *map(" ".join, pairwise(query_terms))}
    shared = []
    for line in lines:
        found = terms(line.text)
        if line.is_row:
            found += list(map(" ".join, pairwise(found)))
        shared.append(wanted.intersection(found))
    holders = Counter(term for each in shared for term in each)
    if not holders:
        return []
    scores = [sum(1 / holders[term] for term in sorted(each)) for each in shared]
    most = max(scores)
    return [line for line, score in zip(lines, scores, strict=True) if score == most]
