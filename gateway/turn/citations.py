"""Finds the labels that an answer cites, among those that `knowledge_search` gave in the conversation."""

import re
from collections.abc import Set
from typing import Any, NamedTuple
from urllib.parse import quote, urlencode

import msgspec
from msgspec import Struct

from gateway.core.messages import Message
from gateway.events import CitedSource
from gateway.executor import CallReport
from gateway.executor.links import Links
from gateway.executor.passage_links import link_to
from gateway.identity import Policy
from gateway.session import Entry
from gateway.turn.turn import Turn

_TOOL = "knowledge_search"
_EARLIER_SEARCHES = 50
_BRACKETS = re.compile(r"[\[【]([^\[\]【】\n]{6,200})[\]】]")  # some models are trained to cite in the second kind
_LABEL = re.compile(r"\b[a-z2-7]{6}\b", re.ASCII)


class _Passage(Struct, kw_only=True):
    label: str
    page: int | None = None
    heading: str | None = None


class _Hit(_Passage, kw_only=True):
    doc_id: str
    collection: str
    title: str = ""
    url: str | None = None
    other_passages: list[_Passage] = []


class _Given(NamedTuple):
    hit: _Hit
    passage: _Passage


async def cite(
    message: Message, turn: Turn, reports: list[CallReport], entries: list[Entry], links: Links | None
) -> tuple[Message, list[CitedSource]]:
    """The message with an annotation for each citation, and the sources in the order of their first mention.

    `reports` are this turn's calls, and `entries` the conversation.
    """
    mentions = [
        (label, brackets.span())
        for brackets in _BRACKETS.finditer(message.get("content") or "")
        for label in dict.fromkeys(_LABEL.findall(brackets[1].lower()))
    ]
    if not mentions:
        return message, []
    labels = dict.fromkeys(label for label, _ in mentions)
    given = await _given_labels(labels.keys(), turn, reports, entries)
    sources = {
        label: _source(*given[label], turn.policy, links)
        for label in labels
        if label in given and turn.policy.may_search(given[label].hit.collection)
    }
    if not sources:
        return message, []
    ours = [_annotation(sources[label], *span) for label, span in mentions if label in sources]
    return message | {"annotations": [*(message.get("annotations") or ()), *ours]}, list(sources.values())


async def _given_labels(
    sought: Set[str], turn: Turn, reports: list[CallReport], entries: list[Entry]
) -> dict[str, _Given]:
    """Those of this turn's searches, and of as many earlier ones as it takes to find the `sought`."""
    given: dict[str, _Given] = {}
    for report in reports:
        if report.metadata.tool_name == _TOOL:
            given |= _labels_in(report.result.data)
    earlier = [entry for entry in entries if entry.call and entry.call.tool_name == _TOOL][-_EARLIER_SEARCHES:]
    while earlier and not sought <= given.keys():
        entry = earlier.pop()
        if turn.session:  # a large result is stored apart from its entry
            entry = await turn.session.reader.whole(entry)
        given = _labels_in(entry.call and entry.call.result) | given
    return given


def _labels_in(data: Any) -> dict[str, _Given]:
    """A result is as hooks left it, so it may be of any shape."""
    given: dict[str, _Given] = {}
    results = data.get("results") if isinstance(data, dict) else None
    for fields in results if isinstance(results, list) else ():
        try:
            hit = msgspec.convert(fields, _Hit)
        except msgspec.ValidationError:
            continue
        given |= {passage.label: _Given(hit, passage) for passage in (hit, *hit.other_passages)}
    return given


def _source(hit: _Hit, passage: _Passage, policy: Policy, links: Links | None) -> CitedSource:
    document = urlencode({"collection": hit.collection, "doc_id": hit.doc_id})
    passage_url = f"/api/knowledge/passages/{quote(passage.label)}?{document}"
    url = hit.url
    if links and not url:
        url = link_to(links, policy, hit.collection, hit.doc_id, passage.label)
    return CitedSource(
        doc_id=hit.doc_id,
        collection=hit.collection,
        title=hit.title,
        url=url or passage_url,
        page=passage.page,
        heading=passage.heading,
        label=passage.label,
        passage_url=passage_url,
    )


def _annotation(source: CitedSource, start: int, end: int) -> dict[str, Any]:
    citation = {"start_index": start, "end_index": end, "url": source.url, "title": source.title}
    return {"type": "url_citation", "url_citation": citation}
