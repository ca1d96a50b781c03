"""Two tools that stand for many: `search_tools` finds them, and `call_tool` calls what was found.

What is found is told in the result, and not added to the request's tools. Those are at the start of the prompt, so any
change to them loses the provider's cache of the whole conversation.
"""

import asyncio
from collections import Counter
from collections.abc import Awaitable, Callable
from itertools import islice
from typing import Any

import msgspec
from cachetools import LRUCache

from gateway.common.heavy import off_loop
from gateway.core.calls import Call
from gateway.core.encoding import json_text, text_or_json
from gateway.executor.ranking import ToolIndex
from gateway.executor.registry import Listing, Tools
from gateway.toolspec import Tool, ToolError

FOUND = 8

_FAMILIES = 40
_MOST_INDEXES = 8


class ToolSearch:
    """An index is built at the first search of a list of tools. Most gateways have one list, which seldom changes."""

    def __init__(self) -> None:
        self._indexes: LRUCache[tuple[Listing, ...], ToolIndex] = LRUCache(_MOST_INDEXES)
        self._building = asyncio.Lock()

    async def find(self, query: str, tools: Tools, is_permitted: Callable[[str], bool]) -> list[Listing]:
        listings = tuple(tools)
        async with self._building:
            index = self._indexes.get(listings)
            if index is None:
                index = self._indexes[listings] = await off_loop(lambda: ToolIndex(list(listings)))
        return list(islice((each for each in index.ranked(query) if is_permitted(each.name)), FOUND))


Find = Callable[[str, Callable[[str], bool]], Awaitable[list[Listing]]]
"""Searches one principal's tools, for those that pass a test of their names."""


class SearchTools(Tool):
    parameters = {
        "type": "object",
        "properties": {"query": {"type": "string", "maxLength": 4000, "description": "What the tool should do"}},
        "required": ["query"],
        "additionalProperties": False,
    }
    side_effects = False

    def __init__(
        self, find: Find, permitted: list[Listing], allows: Callable[[str], bool], taken: Callable[[str], bool]
    ) -> None:
        """`allows` is asked at each search, since permissions change. `taken` tells the names of other tools."""
        self.name = _free("search_tools", taken)
        self.call_tool = CallTool(_free("call_tool", taken), self.name)
        self.description = (
            f"You have {len(permitted)} tools, too many to list. Search them by keywords, and call one that is found "
            f"with {self.call_tool.name}. Their names begin with: {_families(permitted)}."
        )
        self._find = find
        self._allows = allows
        self._has_code = any(each.tool.calls_tools for each in permitted)

    async def execute(self, query: str) -> str:
        if found := await self._find(query, self._allows):
            return "\n".join([f"Call any of these with {self.call_tool.name}:", *map(self._line, found)])
        return "No tool matches. Try other words."

    def _line(self, listing: Listing) -> str:
        function = msgspec.json.decode((listing.beside_code if self._has_code else listing).wire)["function"]
        description = " ".join(function["description"].split())
        return f"- {listing.name}: {description} Arguments: {json_text(function['parameters'])}"


class CallTool(Tool):
    """A good call is `unwrapped` before it runs, so permissions, hooks and the tape see the real one."""

    parameters = {
        "type": "object",
        "properties": {
            "name": {"type": "string"},
            "arguments": {"type": "object", "additionalProperties": True, "description": "As the search described"},
        },
        "required": ["name", "arguments"],
        "additionalProperties": False,
    }
    side_effects = False

    def __init__(self, name: str, search_name: str) -> None:
        self.name = name
        self.description = f"Call a tool that {search_name} has found."

    def unwrapped(self, call: Call) -> Call:
        """The call that this one stands for. Any other comes back as it is, and so does one that is malformed."""
        given = call.arguments or {}
        name = given.get("name")
        if call.name != self.name or not isinstance(name, str) or given.keys() - {"name", "arguments"}:
            return call
        return Call.read(call.id, name, text_or_json(given.get("arguments")))

    async def execute(self, name: str, arguments: dict[str, Any]) -> str:
        raise ToolError(f"Call {name[:100]!r} directly, and not with {self.name}.")


def _free(name: str, taken: Callable[[str], bool]) -> str:
    while taken(name):
        name += "_"
    return name


def _families(listings: list[Listing]) -> str:
    """A model searches only for what it supposes to exist, so it is told the servers or first words of the names."""
    names = sorted(each.name for each in listings)
    counts = Counter(name.partition("__" if "__" in name else "_")[0] for name in names)
    shown = [f"{name} ({count})" if count > 1 else name for name, count in counts.most_common(_FAMILIES)]
    return ", ".join(shown) + (" and more" if len(counts) > _FAMILIES else "")
