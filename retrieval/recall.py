"""Parent recall: a hit brings back its whole document, or as many of its best passages as the budget allows."""

import dataclasses
from collections.abc import Callable, Iterator

from msgspec.structs import replace

from retrieval.highlighting import highlight_of
from retrieval.markdown import Span
from retrieval.models import Embedder
from retrieval.ranking import Match
from retrieval.records import Passage, Record
from retrieval.types import Place, Result

Measure = Callable[[str], int]
Chosen = dict[int, Passage]
"""Passages by their numbers. The best one may have been cut short."""

GAP = "[…]"
MIN_EXCERPT_CHARS = 200
_MAX_MISFITS = 10
"""After a passage that does not fit, a shorter one may. So many are tried."""


def recall(
    matches: list[Match],
    query: str,
    embedder_of: Callable[[Record], Embedder],
    max_chars: int | None,
    measure: Measure = len,
    passage_cost: int = 0,
) -> list[Result]:
    """`passage_cost` is what the caller will add to each passage, besides its heading."""
    highlights = []
    matches = list(matches)
    for place, match in enumerate(matches):
        # Embedding sentences takes longer than the whole search, so only the best document gets that.
        embedder = embedder_of(match.record) if place == 0 else None
        number, span = highlight_of(match, query, embedder)
        highlights.append(span)
        if number != match.best:
            matches[place] = match.with_best(number)
    if max_chars is None:
        chosen = [dict(enumerate(match.record.passages)) for match in matches]
    else:
        matches = [_with_heads_within(match, max_chars // 2, measure) for match in matches]
        chosen = _choose(matches, highlights, max_chars, measure, passage_cost)
    return [
        _result(match, passages, highlight)
        for match, passages, highlight in zip(matches, chosen, highlights, strict=True)
        if passages
    ]


def cited(record: Record, label: str) -> Result | None:
    """The passage that has this label, as a result of its own."""
    for number, passage in enumerate(record.passages):
        if record.label(passage) == label:
            span = passage.start, passage.end
            result = _result(Match(record, 1, {number: 1}), {number: passage}, span)
            return replace(result, content=(record.columns(passage.start) + record.plain(span)).strip())
    return None


def _with_heads_within(match: Match, most: int, measure: Measure) -> Match:
    """A table's head is repeated above its later rows, unless it would leave no room for them."""
    record = match.record
    tables = [table for table in record.tables if measure(record.columns(table.rows_start)) <= most]
    return dataclasses.replace(match, record=replace(record, tables=tables))


def _choose(
    matches: list[Match], highlights: list[Span], budget: int, measure: Measure, passage_cost: int
) -> list[Chosen]:
    """First the heart of each document's best passage, then whole passages by their worth."""

    def cost_of(record: Record, passage: Passage) -> int:
        added = passage_cost and passage_cost + measure(passage.heading or "")
        return added + measure(f"\n\n{GAP}\n\n{_mark(passage)}\n{record.columns(passage.start)}{record.text(passage)}")

    chosen: list[Chosen] = [{} for _ in matches]
    for place, match in enumerate(matches):
        record = match.record
        passage = match.record.passages[match.best]
        budget -= measure(record.doc_id + record.title + record.collection + (record.source.document.url or ""))
        heart = highlights[place][0]
        share = min(budget, cost_of(record, replace(passage, start=heart, end=heart)) + 3 * MIN_EXCERPT_CHARS)
        while (cost := cost_of(record, passage)) > share:
            length = (passage.end - passage.start) * 3 // 4
            if length < (MIN_EXCERPT_CHARS if place else 1):
                if cost <= budget:  # it is all escapes
                    break
                return chosen
            passage = _around(passage, highlights[place], length)
        budget -= cost
        chosen[place][match.best] = passage

    others = [(-worth, place, number) for place, match in enumerate(matches) for number, worth in _worths(match)]
    misfits = 0
    for _, place, number in sorted(others):
        record = matches[place].record
        cut = chosen[place].get(number)
        cost = cost_of(record, record.passages[number]) - (cost_of(record, cut) if cut else 0)
        if cost <= budget:
            budget -= cost
            chosen[place][number] = record.passages[number]
            continue
        misfits += 1
        if misfits > _MAX_MISFITS:
            break
    return chosen


def _around(passage: Passage, highlight: Span, length: int) -> Passage:
    """So much of the passage, with the highlight in the middle, or else with its beginning."""
    margin = max(0, length - (highlight[1] - highlight[0])) // 2
    start = max(passage.start, min(highlight[0] - margin, passage.end - length))
    return replace(passage, start=start, end=start + length)


def _worths(match: Match) -> Iterator[tuple[int, float]]:
    """A passage is worth its own score and its document's, and a little more for lying near the best one."""
    best = match.best
    for number, passage in enumerate(match.record.passages):
        nearness = 0.2 / max(abs(number - best), 0.5) + 0.05 * (passage.chunk == match.record.passages[best].chunk)
        yield number, match.passages.get(number, 0) + match.score + nearness


def _mark(passage: Passage) -> str:
    place = [passage.page and f"page {passage.page}", passage.heading and f"under: {passage.heading}"]
    return f"[{', '.join(part for part in place if part)}]" if any(place) else ""


def _result(match: Match, chosen: Chosen, highlight: Span) -> Result:
    record = match.record
    plain = _Text()
    markdown = _Text()
    places = []
    end = 0
    page = None
    for number, passage in sorted(chosen.items()):
        skipped = passage.start > end
        if skipped:
            plain.add_gap()
            markdown.add_gap()
        label = record.label(record.passages[number])
        places.append(Place(label=label, page=passage.page, heading=passage.heading, start=markdown.length))
        mark = _mark(passage)
        if mark and (skipped or passage.page != page):
            markdown.add(f"{mark}\n")
        if skipped:
            plain.add(record.columns(passage.start))
            markdown.add(record.columns(passage.start))
        plain.add(record.plain((passage.start, passage.end)))
        markdown.add(record.text(passage))
        end = passage.end
        page = passage.page
    if end < len(record.markdown):
        plain.add_gap()
        markdown.add_gap()
    best = chosen[match.best]
    return Result(
        doc_id=record.doc_id,
        collection=record.collection,
        title=record.title,
        url=record.source.document.url,
        content=plain.joined(),
        markdown=markdown.joined(),
        score=round(match.score, 4),
        page=best.page,
        heading=best.heading,
        label=record.label(record.passages[match.best]),
        highlight=record.plain((max(highlight[0], best.start), min(highlight[1], best.end))).strip(),
        weak=match.is_weak,
        passages=places,
    )


class _Text:
    """Stretches of a document, with one blank line on each side of a gap."""

    def __init__(self) -> None:
        self.length = 0
        self._pieces: list[str] = []
        self._at_start_of_stretch = True

    def add(self, text: str) -> None:
        if self._at_start_of_stretch:
            text = text.lstrip("\n")
        if text:
            self._pieces.append(text)
            self.length += len(text)
            self._at_start_of_stretch = False

    def add_gap(self) -> None:
        if self._pieces:
            last = self._pieces.pop()
            self.length -= len(last)
            self.add(last.rstrip("\n") + "\n\n")
        self.add(f"{GAP}\n\n")
        self._at_start_of_stretch = True

    def joined(self) -> str:
        return "".join(self._pieces).rstrip("\n")
