"""One configured MCP server, as a source of tools.

A server that lists its tools to anybody has them in the registry. One that lists them only to a user who has a
credential has a list for each, which nobody else sees.
"""

import asyncio
from collections.abc import Sequence
from contextlib import suppress
from dataclasses import dataclass
from typing import Any

from cachetools import LRUCache
from mcp import types
from msgspec.structs import replace

from gateway.errors import ConfigError
from gateway.tools import headers
from gateway.tools.mcp.connection import STARTING, Connection, ServerOffer
from gateway.tools.mcp.servers import WAIT_SECONDS
from gateway.tools.mcp.settings import McpServerSettings
from gateway.tools.mcp.tool import McpTool
from gateway.tools.mcp.users import MAX_CONNECTIONS, UserConnections
from gateway.tools.source import LeftOut, Registry, Source, Viewer, alias
from gateway.toolspec import ToolContext, ToolError

INSTRUCTION_CHARS = 8000


@dataclass
class _OwnList:
    """One user's. It outlasts its connection, which may go idle in the middle of a turn."""

    connection: Connection
    offer: ServerOffer | None = None
    """What the tools were made from."""
    tools: Sequence[McpTool] = ()


class Server(Source):
    def __init__(self, name: str, settings: McpServerSettings, registry: Registry) -> None:
        super().__init__("MCP server", name)
        self.registered: dict[str, McpTool] = {}
        self._settings = settings
        self._registry = registry
        self._listed: dict[str, types.Tool] = {}
        self._refused: dict[str, str] = {}  # why the registry would not take a tool, by its name here
        self._own_lists: LRUCache[Viewer, _OwnList] = LRUCache(2 * MAX_CONNECTIONS)
        self.users = UserConnections(name, settings) if headers.per_user(settings.headers) else None
        self.shared = Connection(name, replace(settings, headers=headers.shared(settings.headers)), self._register)
        """Where users have connections of their own, this one only lists the tools."""

    @property
    def is_personal(self) -> bool:
        return self.users is not None and not self._listed

    async def discover(self, ctx: ToolContext) -> None:
        assert self.users
        viewer = Viewer(ctx.key, ctx.user)
        try:
            async with self.users.of(ctx) as connection:
                known = self._own_lists.get(viewer)
                if known is None or known.connection is not connection:
                    self._own_lists[viewer] = _OwnList(connection)
                if connection.error == STARTING:  # one that has failed tries again by itself
                    with suppress(TimeoutError):
                        await asyncio.wait_for(connection.attempted(), WAIT_SECONDS)
        except ToolError:  # this user has no credential for it, or no longer has one
            self._own_lists.pop(viewer, None)

    def tools_for(self, viewer: Viewer) -> Sequence[McpTool]:
        own = self._own_lists.get(viewer)
        if own is None:
            return ()
        offer = own.connection.offer
        if offer and offer is not own.offer:
            own.offer = offer
            own.tools = self._tools_in(offer)
        return own.tools

    async def close(self) -> None:
        await self.shared.close()
        if self.users:
            await self.users.close()

    async def _call(self, tool: str, arguments: dict[str, Any], ctx: ToolContext) -> types.CallToolResult:
        if self.users is None:
            return await self.shared.call(tool, arguments, ctx.progress)
        async with self.users.of(ctx) as connection:
            await connection.attempted()
            if connection.error:
                raise ToolError(f"The MCP server {self.name} cannot be reached as this user: {connection.error}")
            return await connection.call(tool, arguments, ctx.progress)

    def _tools_in(self, offer: ServerOffer) -> list[McpTool]:
        """Of one user's list."""
        for name, reason in offer.unreadable.items():
            LeftOut(str(self), name, reason).warn()
        tools = [self._tool(listed) for listed in offer.tools]
        for tool in tools:
            tool.instructions = self._introduced(offer.instructions)
        return tools

    def _tool(self, listed: types.Tool) -> McpTool:
        return McpTool(alias(self.name, listed.name), listed, self._call, per_user=self.users is not None)

    def _register(self, offer: ServerOffer) -> None:
        """Bring the registry in line with a list. What has not changed is left alone."""
        before = self._listed
        now = {alias(self.name, tool.name): tool for tool in offer.tools}
        self._listed = now
        for name in [name for name in before if before[name] != now.get(name)]:
            self._refused.pop(name, None)
            if self.registered.pop(name, None):
                self._registry.remove(name)
        for name in [name for name in now if before.get(name) != now[name]]:
            try:
                tool = self._tool(now[name])
                self._registry.add(tool, self)
            except ConfigError as error:
                self._refused[name] = str(error)
            else:
                self.registered[name] = tool

        instructions = self._introduced(offer.instructions)
        for tool in self.registered.values():
            tool.instructions = instructions
        self.leave_out(offer.unreadable | {now[name].name: reason for name, reason in self._refused.items()})

    def _introduced(self, instructions: str | None) -> str | None:
        if not (self._settings.instructions and instructions and instructions.strip()):
            return None
        return f"The server of the tools {self.name}__* says this of them:\n{instructions.strip()[:INSTRUCTION_CHARS]}"
