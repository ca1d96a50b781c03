"""The `knowledge_search` tool, over a `retrieval.KnowledgeBase`."""

from collections.abc import Iterator, Mapping, Sequence
from contextlib import contextmanager
from typing import Any, NotRequired, TypedDict

import msgspec

from gateway.common.patterns import matches
from gateway.toolspec import Tool, ToolContext, ToolError
from retrieval import KnowledgeBase, KnowledgeError, Result
from retrieval.base import MAX_QUERY_CHARS

FRAME_CHARS = 200
"""Of the budget, kept back for the note, and again for the field names around each result."""
LABEL_CHARS = 70
"""And for each passage's label, in the text and in the list of passages."""
NO_GOOD_MATCH = (
    "Nothing in the knowledge base matches this query well. These are only the nearest documents: "
    "unless they really answer the question, say that you found nothing."
)
NOTHING_TO_SEARCH = "There are no documents in the collections that can be searched."
_LISTED_COLLECTIONS = 20


class _Cited(TypedDict):
    doc_id: str
    title: str
    content: str


class _Answer(TypedDict):
    results: list[_Cited]
    note: NotRequired[str]


class KnowledgeBaseTool(Tool):
    name = "knowledge_search"
    description = (
        "Search the knowledge base, and answer from its passages. "
        "Cite one by copying its [label] after the sentence that it supports."
    )
    parameters = {
        "type": "object",
        "properties": {
            "query": {"type": "string", "maxLength": MAX_QUERY_CHARS},
            "collections": {
                "type": "array",
                "items": {"type": "string", "maxLength": 128},
                "maxItems": 1024,
                "description": "Default: all",
            },
        },
        "required": ["query"],
        "additionalProperties": False,
    }
    returns = msgspec.json.schema(_Answer)
    cache = True
    cache_scope = "caller"  # the version below tells conversations and permissions apart

    def __init__(self, kb: KnowledgeBase) -> None:
        self.kb = kb

    async def start(self) -> None:
        self.kb.start()

    async def close(self) -> None:
        await self.kb.close()

    async def cache_version(self, arguments: Mapping[str, Any], ctx: ToolContext) -> str:
        note = await self.kb.caveat()
        with searching():
            permitted = await searchable(self.kb, ctx, None)
            return f"{await self.kb.version(ctx.messages)} {ctx.max_chars} {permitted} {note}"

    async def execute(self, query: str, ctx: ToolContext, collections: Sequence[str] | None = None) -> dict[str, Any]:
        if not query.strip():
            raise ToolError("The query is empty. Give a question, or a few words to search for.")
        caveat = await self.kb.caveat()
        budget = max(ctx.max_chars - FRAME_CHARS * (1 + self.kb.settings.top_k), ctx.max_chars // 3)
        with searching():
            searched = await searchable(self.kb, ctx, collections)
            if not searched and (permitted := await searchable(self.kb, ctx, None)):  # models make names up
                return answer([], no_such_collection(permitted))
            results = await self.kb.asearch(
                query,
                collections=searched,
                messages=ctx.messages,
                max_chars=budget,
                measure=_formatted_size,
                passage_cost=LABEL_CHARS,
            )
        return answer(results, note_on(results, caveat))


async def searchable(kb: KnowledgeBase, ctx: ToolContext, asked: Sequence[str] | None) -> list[str]:
    """The collections that the caller may search, and asks for. Models send an empty list to mean all."""
    return [name for name in await kb.collections() if ctx.may_search(name) and matches(asked or None, name)]


def no_such_collection(permitted: list[str]) -> str:
    names = ", ".join(permitted[:_LISTED_COLLECTIONS])
    if len(permitted) > _LISTED_COLLECTIONS:
        names += ", …"
    return f"Nothing was searched. Leave `collections` out, or choose from: {names}."


def note_on(results: list[Result], caveat: str | None) -> str | None:
    """A collection that may not be searched gets the same note as one that does not exist."""
    if not results:
        return caveat or NOTHING_TO_SEARCH
    if all(result.weak for result in results):
        return f"{caveat} {NO_GOOD_MATCH}" if caveat else NO_GOOD_MATCH
    return caveat


@contextmanager
def searching() -> Iterator[None]:
    """Turns a failure of the base into one that the model reads."""
    try:
        yield
    except KnowledgeError as error:
        raise ToolError(f"The knowledge base cannot be searched. {error}") from error


def answer(results: list[Result], note: str | None) -> dict[str, Any]:
    return _without_nulls(note=note or None, results=[for_the_model(result) for result in results])


def _formatted_size(text: str) -> int:
    """No less than the text takes in any output format, each of which escapes some characters."""
    return len(text) + 5 * sum(map(text.count, '\n\t"<>&')) + sum(map(text.count, "\\`*[]|~_"))


def for_the_model(result: Result) -> dict[str, Any]:
    """`label`, `page` and `heading` are those of the best passage."""
    pieces = []
    end = 0
    for place in result.passages:
        pieces += [result.markdown[end : place.start], f"[{place.label}]\n"]
        end = place.start
    others = [
        _without_nulls(label=place.label, page=place.page, heading=place.heading)
        for place in result.passages
        if place.label != result.label
    ]
    return _without_nulls(
        doc_id=result.doc_id,
        collection=result.collection,
        title=result.title,
        url=result.url,
        label=result.label,
        page=result.page,
        heading=result.heading,
        content="".join([*pieces, result.markdown[end:]]),
        other_passages=others or None,
    )


def _without_nulls(**fields: Any) -> dict[str, Any]:
    return {name: value for name, value in fields.items() if value is not None}
