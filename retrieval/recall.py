"""Parent recall: a hit brings back its whole document, or as many of its best passages as the budget allows."""

from collections.abc import Callable, Iterator

from msgspec.structs import replace

from retrieval.ranking import Match
from retrieval.records import Passage, Record
from retrieval.types import Result

Measure = Callable[[str], int]

GAP = "[…]"
MIN_EXCERPT_CHARS = 200


def recall(matches: list[Match], max_chars: int | None, measure: Measure) -> list[Result]:
    if max_chars is None:
        return [_result(match, match.record.passages) for match in matches]
    chosen = _choose(matches, max_chars, measure)
    return [_result(match, passages) for match, passages in zip(matches, chosen, strict=True) if passages]


def _choose(matches: list[Match], budget: int, measure: Measure) -> list[list[Passage]]:
    """First the best passage of each document, then the others by their worth."""
    chosen: list[list[Passage]] = [[] for _ in matches]
    for match, passages in zip(matches, chosen, strict=True):
        record, passage = match.record, match.record.passages[match.best]
        budget -= measure(record.doc_id + record.title + (passage.heading or ""))
        while (cost := _cost(record, passage, measure)) > budget:
            length = (passage.end - passage.start) * 3 // 4
            if length < (MIN_EXCERPT_CHARS if chosen[0] else 1):
                return chosen
            passage = replace(passage, end=passage.start + length)
        budget -= cost
        passages.append(passage)

    others = [(-worth, place, number) for place, match in enumerate(matches) for number, worth in _worths(match)]
    for _, place, number in sorted(others):
        record = matches[place].record
        if (cost := _cost(record, record.passages[number], measure)) > budget:
            break
        budget -= cost
        chosen[place].append(record.passages[number])
    return [sorted(passages, key=lambda passage: passage.start) for passages in chosen]


def _worths(match: Match) -> Iterator[tuple[int, float]]:
    """A passage is worth its own score and its document's, and a little more for lying near the best one."""
    best = match.best
    for number, passage in enumerate(match.record.passages):
        if number != best:
            nearness = 0.2 / abs(number - best) + 0.05 * (passage.chunk == match.record.passages[best].chunk)
            yield number, match.passages.get(number, 0) + match.score + nearness


def _cost(record: Record, passage: Passage, measure: Measure) -> int:
    return measure(f"\n\n{GAP}\n\n{_mark(passage)}\n{record.text(passage)}")


def _mark(passage: Passage) -> str:
    place = [passage.page and f"page {passage.page}", passage.heading and f"under: {passage.heading}"]
    return f"[{', '.join(part for part in place if part)}]" if any(place) else ""


def _result(match: Match, passages: list[Passage]) -> Result:
    record = match.record
    plain, markdown = [""], [""]  # unbroken stretches of the document
    end, page = 0, None
    for passage in passages:
        if skipped := passage.start > end:
            plain.append("")
            markdown.append("")
        if (skipped or passage.page != page) and (mark := _mark(passage)):
            markdown[-1] += f"{mark}\n"
        plain[-1] += record.plain((passage.start, passage.end))
        markdown[-1] += record.text(passage)
        end, page = passage.end, passage.page
    tail = [""] if end < len(record.markdown) else []
    best = record.passages[match.best]
    return Result(
        doc_id=record.doc_id,
        title=record.title,
        content=_joined(plain + tail),
        markdown=_joined(markdown + tail),
        score=round(match.score, 4),
        page=best.page,
        heading=best.heading,
    )


def _joined(stretches: list[str]) -> str:
    return f"\n\n{GAP}\n\n".join(stretch.strip("\n") for stretch in stretches).strip("\n")
