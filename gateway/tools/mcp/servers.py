"""All the configured MCP servers, and their tools' place in the registry."""

import asyncio
import logging
from collections.abc import Mapping, Sequence
from contextlib import suppress
from importlib import import_module
from typing import TYPE_CHECKING, Protocol

import msgspec

from gateway.errors import ConfigError
from gateway.tools.mcp.settings import McpServerSettings
from gateway.toolspec import Tool, in_thread

if TYPE_CHECKING:
    from mcp import types

    from gateway.tools.mcp.connection import Connection

log = logging.getLogger("toolway")


class Registry(Protocol):
    def add(self, tool: Tool, /) -> object: ...
    def remove(self, name: str, /) -> object: ...


class McpStatus(msgspec.Struct, frozen=True, kw_only=True):
    name: str
    connected: bool
    tools: int
    """How many of its tools are registered. They stay while the server is away."""
    error: str | None
    """Why it is not connected."""


class McpServers:
    """`quota_bytes` is that of a workspace, where the images and other files in a result are saved."""

    def __init__(
        self, servers: Mapping[str, McpServerSettings], registry: Registry, *, quota_bytes: int = 256 * 1024 * 1024
    ) -> None:
        self._servers = servers
        self._registry = registry
        self._quota_bytes = quota_bytes
        self._connections: dict[str, Connection] = {}
        self._listed: dict[str, dict[str, types.Tool]] = {name: {} for name in servers}
        self._registered: dict[str, set[str]] = {name: set() for name in servers}

    async def start(self, wait: float = 10) -> None:
        """Connect to every server, waiting at most `wait` seconds. A late server's tools appear when it is up."""
        if not self._servers:
            return
        await in_thread(lambda: import_module("gateway.tools.mcp.tool"))
        from gateway.tools.mcp.connection import Connection

        self._connections = {name: Connection(name, server, self._offer) for name, server in self._servers.items()}
        with suppress(TimeoutError):
            async with asyncio.timeout(wait):
                await asyncio.gather(*(connection.attempted() for connection in self._connections.values()))

    async def close(self) -> None:
        """Disconnect, and end the programs that were started."""
        await asyncio.gather(*(connection.close() for connection in self._connections.values()))

    def status(self) -> list[McpStatus]:
        return [
            McpStatus(name=name, connected=not link.error, tools=len(self._registered[name]), error=link.error)
            for name, link in self._connections.items()
        ]

    def _offer(self, connection: "Connection", tools: Sequence["types.Tool"]) -> None:
        """Bring the registry in line with a server's list. What has not changed is left alone."""
        from gateway.tools.mcp.tool import McpTool, alias

        server = connection.name
        before, registered = self._listed[server], self._registered[server]
        self._listed[server] = now = {alias(server, tool.name): tool for tool in tools}
        for name in [name for name in registered if before[name] != now.get(name)]:
            self._registry.remove(name)
            registered.remove(name)
        for name in [name for name in now if before.get(name) != now[name]]:
            try:
                self._registry.add(McpTool(name, now[name], connection, self._quota_bytes))
            except ConfigError as error:
                log.warning("The tool %r of the MCP server %s is left out: %s", now[name].name, server, error)
            else:
                registered.add(name)
