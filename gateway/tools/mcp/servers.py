"""All the configured MCP servers: starting them, closing them, and how they are."""

import asyncio
from collections.abc import Mapping
from contextlib import suppress
from importlib import import_module
from typing import TYPE_CHECKING

import msgspec

from gateway.tools.mcp.settings import McpServerSettings
from gateway.tools.source import Registry
from gateway.toolspec import in_thread

if TYPE_CHECKING:
    from gateway.tools.mcp.server import Server

WAIT_SECONDS = 10
"""For a server's first list, at start-up or for a user."""


class McpStatus(msgspec.Struct, frozen=True, kw_only=True):
    name: str
    connected: bool
    tools: int
    """How many of its tools are registered. They stay while the server is away."""
    error: str | None
    """Why it is not connected."""


class McpServers:
    def __init__(self, settings: Mapping[str, McpServerSettings], registry: Registry) -> None:
        self._settings = settings
        self._registry = registry
        self.servers: list[Server] = []

    async def start(self, wait: float = WAIT_SECONDS) -> None:
        """Connect to every server, waiting at most `wait` seconds. A late server's tools appear when it is up."""
        if not self._settings:
            return
        await in_thread(lambda: import_module("gateway.tools.mcp.server"))
        from gateway.tools.mcp.server import Server

        self.servers = [Server(name, settings, self._registry) for name, settings in self._settings.items()]
        with suppress(TimeoutError):
            async with asyncio.timeout(wait):
                await asyncio.gather(*(server.spare.attempted() for server in self.servers))

    async def close(self) -> None:
        """Disconnect, and end the programs that were started."""
        await asyncio.gather(*(server.close() for server in self.servers))

    def status(self) -> list[McpStatus]:
        return [
            McpStatus(name=each.name, connected=not each.error, tools=len(each.registered), error=each.error)
            for each in self.servers
        ]
