"""The `knowledge_search` tool, over a `retrieval.KnowledgeBase`."""

from collections.abc import Iterator, Mapping
from contextlib import contextmanager
from typing import Any

from gateway.toolspec import Tool, ToolContext, ToolError
from retrieval import KnowledgeBase, KnowledgeError, Result
from retrieval.base import MAX_QUERY_CHARS

FRAME_CHARS = 200
"""Of the budget, kept back for the note, and again for the field names around each result."""


class KnowledgeBaseTool(Tool):
    name = "knowledge_search"
    description = (
        "Search the documents of the knowledge base. Returns the best ones, with the text that matches. "
        "Answer from that text, and cite the title, with the page or heading where there is one."
    )
    parameters = {
        "type": "object",
        "properties": {
            "query": {
                "type": "string",
                "maxLength": MAX_QUERY_CHARS,
                "description": "A question, or keywords, that stand alone.",
            }
        },
        "required": ["query"],
        "additionalProperties": False,
    }
    cache = True
    cache_scope = "caller"  # the version below tells conversations apart, where they matter

    def __init__(self, kb: KnowledgeBase) -> None:
        self.kb = kb

    async def start(self) -> None:
        self.kb.start()

    async def close(self) -> None:
        await self.kb.close()

    async def cache_version(self, arguments: Mapping[str, Any], ctx: ToolContext) -> str:
        note = await self.kb.caveat()
        with searching():
            return f"{await self.kb.version(ctx.messages)} {ctx.max_chars} {note}"

    async def execute(self, query: str, ctx: ToolContext) -> dict[str, Any]:
        if not query.strip():
            raise ToolError("The query is empty. Give a question, or a few words to search for.")
        note = await self.kb.caveat()
        budget = max(ctx.max_chars - FRAME_CHARS * (1 + self.kb.settings.top_k), ctx.max_chars // 3)
        with searching():
            results = await self.kb.asearch(query, messages=ctx.messages, max_chars=budget, measure=_formatted_size)
        return answer(results, note)


@contextmanager
def searching() -> Iterator[None]:
    """Turns a failure of the base into one that the model reads."""
    try:
        yield
    except KnowledgeError as error:
        raise ToolError(f"The knowledge base cannot be searched. {error}") from error


def answer(results: list[Result], note: str | None) -> dict[str, Any]:
    return ({"note": note} if note else {}) | {"results": [_cited(result) for result in results]}


def _formatted_size(text: str) -> int:
    """No less than the text takes in any output format, each of which escapes some characters."""
    return len(text) + 5 * sum(map(text.count, '\n\t"<>&')) + sum(map(text.count, "\\`*[]|~_"))


def _cited(result: Result) -> dict[str, Any]:
    fields = {"doc_id": result.doc_id, "title": result.title, "page": result.page, "heading": result.heading}
    return {name: value for name, value in fields.items() if value is not None} | {"content": result.markdown}
