"""The connections of single users, to a server whose headers hold their credentials or their names."""

import asyncio
from collections.abc import AsyncIterator
from contextlib import asynccontextmanager
from dataclasses import dataclass

from msgspec.structs import replace

from gateway.common.redaction import Secrets
from gateway.tools import headers
from gateway.tools.mcp.connection import Connection
from gateway.tools.mcp.settings import McpServerSettings
from gateway.toolspec import ToolContext, ToolError

MAX_CONNECTIONS = 500
"""To one server, from one worker. Past it, the one that has been idle longest is closed."""

_Owner = tuple[str, str | None, tuple[str, ...]]
"""A key, a user and their credentials. One that changes gets a new connection, and the old one goes idle."""


@dataclass
class _Held:
    connection: Connection
    calls: int = 0
    expiry: asyncio.TimerHandle | None = None


class UserConnections:
    def __init__(self, name: str, server: McpServerSettings) -> None:
        self._name = name
        self._server = server
        self._held: dict[_Owner, _Held] = {}
        """The one that was used last comes last."""
        self._closing: set[asyncio.Task[None]] = set()

    @asynccontextmanager
    async def of(self, ctx: ToolContext) -> AsyncIterator[Connection]:
        """The caller's connection. Raises `ToolError` if a credential is missing."""
        credentials = await headers.credentials_for(self._server.headers, ctx)
        owner = (ctx.key, ctx.user, tuple(credentials.values()))
        held = self._held.pop(owner, None) or self._connect(ctx.user, credentials)
        self._held[owner] = held
        if held.expiry:
            held.expiry.cancel()
        held.calls += 1
        try:
            yield held.connection
        finally:
            held.calls -= 1
            if not held.calls and owner in self._held:
                held.expiry = asyncio.get_running_loop().call_later(self._server.idle_timeout, self._drop, owner)

    async def close(self) -> None:
        for owner in list(self._held):
            self._drop(owner)
        await asyncio.gather(*self._closing)

    def _connect(self, user: str | None, credentials: dict[str, str]) -> _Held:
        server = replace(self._server, headers={})
        own = headers.fill(self._server.headers, user, credentials)
        if len(self._held) >= MAX_CONNECTIONS:
            if (idle := next((owner for owner, held in self._held.items() if not held.calls), None)) is None:
                raise ToolError(f"{MAX_CONNECTIONS} users are calling the MCP server {self._name}. Try again later.")
            self._drop(idle)
        server.headers.update(own)  # past the check for placeholders, since a user's name may look like one
        secrets = Secrets()
        secrets.add(credentials.values(), shortest=1)
        return _Held(Connection(self._name, server, secrets=secrets))

    def _drop(self, owner: _Owner) -> None:
        held = self._held.pop(owner)
        if held.expiry:
            held.expiry.cancel()
        closing = asyncio.create_task(held.connection.close())
        self._closing.add(closing)
        closing.add_done_callback(self._closing.discard)
