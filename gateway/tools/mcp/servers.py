"""All the configured MCP servers: starting them, closing them, and how they are."""

import asyncio
from collections.abc import Callable, Collection, Mapping
from contextlib import suppress
from importlib import import_module
from typing import TYPE_CHECKING

import msgspec

from gateway.errors import NotFoundError
from gateway.tools.mcp.records import ServerRecords
from gateway.tools.mcp.settings import McpServerSettings
from gateway.tools.source import Registry
from gateway.toolspec import in_thread

if TYPE_CHECKING:
    from gateway.tools.mcp.server import Server

WAIT_SECONDS = 10
"""For a server's first list, at start-up or for a user."""


class McpStatus(msgspec.Struct, frozen=True, kw_only=True):
    name: str
    """As under `mcp_servers`."""
    connected: bool
    """Whether it answers."""
    tools: int
    """How many of its tools are registered. They stay while the server is away."""
    error: str | None
    """Why it is not connected."""
    answers_only_users: bool
    """It lists its tools only to those who have signed in, or have a credential."""
    connections: int
    """How many callers have a connection of their own, in this worker."""


class McpServers:
    def __init__(
        self,
        settings: Mapping[str, McpServerSettings],
        registry: Registry,
        records: Mapping[str, ServerRecords],
        apis: Collection[str] = (),
    ) -> None:
        self._records = records
        self._sources = [*settings, *apis]
        self._settings = settings
        self._registry = registry
        self.servers: list[Server] = []

    async def start(self, wait: float = WAIT_SECONDS) -> None:
        """Connect to every server, waiting at most `wait` seconds. A late server's tools appear when it is up."""
        if not self._settings:
            return
        await in_thread(lambda: import_module("gateway.tools.mcp.server"))
        from gateway.tools.mcp.server import Server

        for name, settings in self._settings.items():
            self.servers.append(Server(name, settings, self._registry, self._records[name], self._sources))
        unprefixed = [server.catalog for server in self.servers if not server.settings.prefix]
        for catalog in unprefixed:
            catalog.rivals = unprefixed
        with suppress(TimeoutError):
            async with asyncio.timeout(wait):
                await asyncio.gather(*(server.spare.attempted() for server in self.servers))

    async def close(self) -> None:
        """Disconnect, and end the programs that were started."""
        await asyncio.gather(*(server.close() for server in self.servers))

    def named(self, name: str) -> "Server":
        for server in self.servers:
            if server.name == name:
                return server
        raise NotFoundError(f"There is no MCP server named {name[:100]!r}.", param="name")

    async def settle(self) -> None:
        """Offer the definitions that have been accepted since, on whichever replica."""
        for server in self.servers:
            if server.catalog.unsettled:
                await server.catalog.settle()

    async def leave_deleted_places(self) -> None:
        """Close their connections, so that no server goes on holding what it was told there."""
        for server in self.servers:
            await server.pool.retire_those_of_deleted_places()

    def forget(self, is_gone: Callable[[tuple[str, str | None]], bool]) -> None:
        """Close the connections of some callers, each a key's name and a user, and drop their lists."""
        for server in self.servers:
            server.forget(is_gone)

    def status(self) -> list[McpStatus]:
        return [
            McpStatus(
                name=each.name,
                connected=not each.error,
                tools=len(each.catalog.registered),
                error=each.error,
                answers_only_users=each.answers_only_users,
                connections=len(each.pool),
            )
            for each in self.servers
        ]
