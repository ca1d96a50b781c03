"""One configured MCP server: its connections, and its tools' place in the registry."""

from contextlib import suppress
from typing import Any

from mcp import types
from msgspec.structs import replace

from gateway.errors import ConfigError
from gateway.tools import headers
from gateway.tools.mcp.connection import STARTING, Connection, ServerOffer
from gateway.tools.mcp.settings import McpServerSettings
from gateway.tools.mcp.tool import McpTool
from gateway.tools.mcp.users import UserConnections
from gateway.tools.source import LeftOut, Registry, alias
from gateway.toolspec import ToolContext, ToolError

INSTRUCTION_CHARS = 8000


class Server:
    def __init__(self, name: str, settings: McpServerSettings, registry: Registry) -> None:
        self.name = name
        self.registered: dict[str, McpTool] = {}
        self.left_out: list[LeftOut] = []
        self._settings = settings
        self._registry = registry
        self._listed: dict[str, types.Tool] = {}
        self._refused: dict[str, str] = {}  # why the registry would not take a tool, by its name here
        self._lists_to_anybody = False
        self.users = (
            UserConnections(name, settings, self._offer_to_user) if headers.per_user(settings.headers) else None
        )
        self.shared = Connection(name, replace(settings, headers=headers.shared(settings.headers)), self._offer)
        """Where users have connections of their own, this one only lists the tools."""

    @property
    def awaits_a_user(self) -> bool:
        return self.users is not None and not self._listed

    async def list_as(self, ctx: ToolContext) -> None:
        assert self.users
        with suppress(ToolError):  # this user has no credential for it
            async with self.users.of(ctx) as (connection, is_new):
                if is_new or connection.error == STARTING:  # one that has failed tries again by itself
                    await connection.attempted()

    async def close(self) -> None:
        await self.shared.close()
        if self.users:
            await self.users.close()

    async def _call(self, tool: str, arguments: dict[str, Any], ctx: ToolContext) -> types.CallToolResult:
        if self.users is None:
            return await self.shared.call(tool, arguments, ctx.progress)
        async with self.users.of(ctx) as (connection, _):
            await connection.attempted()
            if connection.error:
                raise ToolError(f"The MCP server {self.name} cannot be reached as this user: {connection.error}")
            return await connection.call(tool, arguments, ctx.progress)

    def _offer(self, _: Connection, catalogue: ServerOffer) -> None:
        self._lists_to_anybody = bool(catalogue.tools)
        if catalogue.tools or self.users is None:
            self._register(catalogue)

    def _offer_to_user(self, _: Connection, catalogue: ServerOffer) -> None:
        """Users may be shown different tools, so their lists only add to ours. Instructions may be personal."""
        if not self._lists_to_anybody:
            self._register(ServerOffer([*self._listed.values(), *catalogue.tools], catalogue.unreadable, None))

    def _register(self, catalogue: ServerOffer) -> None:
        """Bring the registry in line with a list. What has not changed is left alone."""
        before, now = self._listed, {alias(self.name, tool.name): tool for tool in catalogue.tools}
        self._listed = now
        for name in [name for name in before if before[name] != now.get(name)]:
            self._refused.pop(name, None)
            if self.registered.pop(name, None):
                self._registry.remove(name)
        for name in [name for name in now if before.get(name) != now[name]]:
            try:
                tool = McpTool(name, now[name], self._call, per_user=self.users is not None)
                self._registry.add(tool)
            except ConfigError as error:
                self._refused[name] = str(error)
            else:
                self.registered[name] = tool

        instructions = self._introduced(catalogue.instructions)
        for tool in self.registered.values():
            tool.instructions = instructions
        reasons = catalogue.unreadable | {now[name].name: reason for name, reason in self._refused.items()}
        known, self.left_out = self.left_out, [LeftOut(f"MCP server {self.name}", *each) for each in reasons.items()]
        for each in set(self.left_out) - set(known):
            each.warn()

    def _introduced(self, instructions: str | None) -> str | None:
        if not (self._settings.instructions and instructions and instructions.strip()):
            return None
        return f"The server of the tools {self.name}__* says this of them:\n{instructions.strip()[:INSTRUCTION_CHARS]}"
