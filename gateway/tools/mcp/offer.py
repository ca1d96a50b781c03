"""What a server offers, and reading all the pages of its lists."""

import logging
from collections.abc import Awaitable, Callable
from typing import Any, NamedTuple, TypeVar

from mcp import Client, types
from mcp.shared.exceptions import ConnectionClosedError, MCPError, SessionNotFoundError
from pydantic import ValidationError

from gateway.tools.mcp.lenience import Lenience

T = TypeVar("T")

log = logging.getLogger("toolway")

MAX_PAGES = 1000


class ServerOffer(NamedTuple):
    tools: list[types.Tool]
    unreadable: dict[str, str]
    """The names of other tools, each with what is wrong with it."""
    instructions: str | None
    capabilities: types.ServerCapabilities
    resources: list[types.Resource]
    templates: list[types.ResourceTemplate]
    prompts: list[types.Prompt]


class OfferReader:
    """Reads each list that the server says it has, once."""

    def __init__(self, client: Client, lenience: Lenience) -> None:
        self.ttl: float | None = None
        """The fewest seconds for which the server called any page fresh."""
        self._client = client
        self._lenience = lenience
        self._unreadable: dict[str, str] = {}

    async def read(self) -> ServerOffer:
        client = self._client
        has = client.server_capabilities
        offer = ServerOffer([], self._unreadable, client.instructions, has, [], [], [])
        if has.tools or not (has.resources or has.prompts):  # some servers declare nothing
            offer.tools.extend(await self._all(client.list_tools, self._tools_on))
        if has.resources:
            offer.resources.extend(await self._if_any(client.list_resources, lambda page: page.resources))
            templates = await self._if_any(client.list_resource_templates, lambda page: page.resource_templates)
            offer.templates.extend(templates)
        if has.prompts:
            offer.prompts.extend(await self._if_any(client.list_prompts, lambda page: page.prompts))
        return offer

    def _tools_on(self, page: types.ListToolsResult) -> list[types.Tool]:
        self._unreadable |= self._lenience.unreadable
        return [self._lenience.with_own_schemas(tool) for tool in page.tools]

    async def _if_any(self, fetch: Callable[..., Awaitable[Any]], items_on: Callable[[Any], list[T]]) -> list[T]:
        """A list that the server refuses or garbles does not cost it its tools."""
        try:
            return await self._all(fetch, items_on)
        except (ConnectionClosedError, SessionNotFoundError):
            raise
        except (MCPError, ValidationError, _EndlessListError) as error:
            log.debug("An MCP server's %s failed with %s", fetch.__name__, type(error).__name__)
            return []

    async def _all(self, fetch: Callable[..., Awaitable[Any]], items_on: Callable[[Any], list[T]]) -> list[T]:
        """An empty cursor is a cursor. Yet some servers mean the end by it, and then refuse it or start over."""
        pages: list[list[T]] = []
        cursor = None
        while len(pages) < MAX_PAGES:
            try:
                page = await fetch(cursor=cursor)
            except MCPError as error:
                if cursor == "" and error.code in (types.INVALID_PARAMS, types.INTERNAL_ERROR):
                    break
                raise
            items = items_on(page)
            if cursor == "" and items in pages:
                break
            pages.append(items)
            if page.ttl_ms:
                self.ttl = min(page.ttl_ms / 1000, self.ttl or float("inf"))
            cursor = page.next_cursor
            if cursor is None:
                break
        else:
            raise _EndlessListError(f"one of its lists goes on for more than {MAX_PAGES:,} pages")
        return [item for items in pages for item in items]


class _EndlessListError(ValueError):
    pass
