"""Runs a route's reading of the base as a call of `knowledge_search`, so that no route is a way round a hook."""

import re
from collections.abc import Awaitable, Callable
from dataclasses import dataclass, field
from typing import Any

import msgspec

from gateway.core.calls import Call, mint_id
from gateway.errors import ForbiddenError
from gateway.executor import CallSite, Listing, ToolExecutor
from gateway.executor.pages import PageSize
from gateway.formatters import OutputFormat
from gateway.identity import Policy
from gateway.tools.knowledge import KnowledgeBaseTool, answer, for_the_model, searching
from gateway.toolspec import Tool, ToolContext
from retrieval import KnowledgeError, Result

Found = tuple[list[Result], str | None]
"""The results, and any note on them."""
Find = Callable[[str, ToolContext, list[str] | None], Awaitable[Found]]
"""Is given the query and the collections as the hooks left them."""

_WHOLE = PageSize(2**53)
_PLAIN_FIELDS = ("doc_id", "collection", "title", "url", "label", "page", "heading")


class _RouteTool(Tool):
    """Shows hooks what the real tool would, and keeps the fuller results for the route."""

    name = KnowledgeBaseTool.name
    parameters = KnowledgeBaseTool.parameters
    side_effects = False
    timeout = 600  # a first search may have to download the embedder

    def __init__(self, find: Find) -> None:
        self._find = find
        self.results: list[Result] = []
        self.failure: KnowledgeError | None = None

    async def execute(self, query: str, ctx: ToolContext, collections: list[str] | None = None) -> dict[str, Any]:
        with searching():
            try:
                self.results, note = await self._find(query, ctx, collections)
            except KnowledgeError as error:
                self.failure = error
                raise
        return answer(self.results, note)


@dataclass
class _RouteSite(CallSite):
    listing: Listing = field(kw_only=True)

    def own_tool(self, name: str) -> Listing | None:
        return self.listing if name == self.listing.name else None


async def through_hooks(
    executor: ToolExecutor, policy: Policy, query: str, collections: list[str] | None, find: Find
) -> Found:
    """The caller has checked the permission for the tool. A hook that refuses the call raises `ForbiddenError`."""
    tool = _RouteTool(find)
    arguments: dict[str, Any] = {"query": query}
    if collections is not None:
        arguments["collections"] = collections
    listing = Listing(tool)
    configured = executor.registry.get(tool.name)
    if configured and configured.deny:
        listing.deny = configured.deny
        listing.is_guarded = True
    site = _RouteSite(policy, OutputFormat.JSON, _WHOLE, listing=listing)
    outcome = (await executor.execute(site, Call(mint_id(), tool.name, "", arguments))).result
    if tool.failure:
        raise tool.failure
    if not outcome.success:
        raise ForbiddenError(outcome.error or "A hook refused the search.")
    data = outcome.data if isinstance(outcome.data, dict) else {"note": outcome.data}
    found = {(result.collection, result.doc_id): result for result in tool.results}
    left = [each for each in data.get("results") or () if isinstance(each, dict)]
    note = data.get("note")
    return [_as_hooks_left_it(each, found) for each in left], note if isinstance(note, str) else None


def _as_hooks_left_it(fields: dict[str, Any], found: dict[tuple[str, str], Result]) -> Result:
    """A result has its text in several forms. Where a hook changed it, all of them are made from the hook's."""
    original = found.get((str(fields.get("collection")), str(fields.get("doc_id"))))
    if original and fields == for_the_model(original):
        return original
    labels = [place.label for place in original.passages] if original else []
    text = re.sub(r"\[(\w+)\]\n", lambda mark: "" if mark[1] in labels else mark[0], str(fields.get("content", "")))
    given = {name: fields[name] for name in _PLAIN_FIELDS if name in fields}
    ranking = {"score": original.score, "weak": original.weak} if original else {"score": 0}
    absent = {"doc_id": "", "title": "", "page": None, "heading": None}
    return msgspec.convert(absent | given | ranking | {"content": text, "markdown": text}, Result, strict=False)
