"""One configured MCP server, as a source of tools, and the right connection to it for each caller.

One connection belongs to nobody. What it lists is in the registry. Everybody's requests go over it only where that
can leak nothing, or the configuration says `shared`. Otherwise it is the spare: the next private place takes it, and
another is started. A server that is told who the user is has connections for each user.

A caller who has a connection of their own sees what that one lists.
"""

import asyncio
from collections.abc import AsyncIterator, Awaitable, Callable, Sequence
from contextlib import AsyncExitStack, asynccontextmanager, suppress
from dataclasses import dataclass, field
from typing import Any, TypeVar
from weakref import WeakKeyDictionary

from cachetools import LRUCache
from mcp import Client, types
from mcp.shared.subscriptions import PromptsListChanged, ResourcesListChanged, ServerEvent, ToolsListChanged
from msgspec.structs import replace

from gateway.common.redaction import Secrets
from gateway.errors import ConfigError
from gateway.tools import headers
from gateway.tools.mcp.connection import STARTING, Ask, Connection, OnChange
from gateway.tools.mcp.offer import ServerOffer
from gateway.tools.mcp.pool import Account, Held, Owner, Pool
from gateway.tools.mcp.servers import WAIT_SECONDS
from gateway.tools.mcp.settings import McpServerSettings
from gateway.tools.mcp.tool import McpTool
from gateway.tools.source import LeftOut, Registry, Source, Viewer, alias, is_legal_name
from gateway.toolspec import Tool, ToolContext, ToolError

T = TypeVar("T")

INSTRUCTION_CHARS = 8000
MOST_USERS_LISTS = 1000

_LIST_EVENTS: list[ServerEvent] = [ToolsListChanged(), PromptsListChanged(), ResourcesListChanged()]


@dataclass(eq=False)
class _List:
    """An offer, and the tools that were made from it."""

    offer: ServerOffer
    tools: list[Tool] = field(default_factory=list)


@dataclass(eq=False)
class _Watcher:
    viewer: Viewer
    on_change: OnChange
    seen: _List | None


class Server(Source):
    def __init__(self, name: str, settings: McpServerSettings, registry: Registry) -> None:
        super().__init__("MCP server", name)
        self.settings = settings
        self.is_per_user = settings.is_per_user
        self.registered: dict[str, Tool] = {}
        self.pool = Pool(name, settings, self._dropped)
        self._registry = registry
        self._holds_state: bool | None = None
        self._common: _List | None = None
        self._own: WeakKeyDictionary[Connection, _List] = WeakKeyDictionary()
        self._lists_differ = False
        self._of_user: LRUCache[Account, _List] = LRUCache(MOST_USERS_LISTS)
        """A user's latest outlasts their connection, which may go idle in the middle of a turn."""
        self._watchers: set[_Watcher] = set()
        self.spare = self._connect_for_nobody()

    @property
    def error(self) -> str | None:
        """Why it is not connected."""
        if self.spare.error == STARTING and self._common:  # the last spare has just been taken
            return None
        return self.spare.error

    def name_of(self, name: str) -> str:
        """Ours, for one of its tools or prompts."""
        if not self.settings.prefix and is_legal_name(name):
            return name
        return alias(self.name, name)

    async def close(self) -> None:
        await asyncio.gather(self.spare.close(), self.pool.close())

    # Requests

    async def send(self, ctx: ToolContext, request: Callable[[Client], Awaitable[T]], ask: Ask | None = None) -> T:
        """Make a request on the caller's connection. `ask` answers the questions that it causes. Raises `ToolError`."""
        async with self._connection(ctx) as connection:
            return await connection.send(request, ask)

    async def _call(self, tool: str, arguments: dict[str, Any], ctx: ToolContext) -> types.CallToolResult:
        async def on_progress(progress: float, total: float | None, message: str | None) -> None:
            await ctx.progress(message or (f"{progress:g} of {total:g}" if total else f"{progress:g}"))

        return await self.send(ctx, lambda client: client.call_tool(tool, arguments, progress_callback=on_progress))

    @asynccontextmanager
    async def watching(self, ctx: ToolContext, on_change: OnChange, uris: Sequence[str] = ()) -> AsyncIterator[None]:
        """Tells of changes to the caller's lists, once they are in effect, and to the resources at `uris`."""
        viewer = Viewer.of(ctx)
        async with AsyncExitStack() as stack:
            if uris:
                connection = await stack.enter_async_context(self._connection(ctx))
                await stack.enter_async_context(connection.subscribed(uris, on_change))
            watcher = _Watcher(viewer, on_change, self._list_for(viewer))
            self._watchers.add(watcher)
            stack.callback(self._watchers.discard, watcher)
            yield

    # Connections

    @asynccontextmanager
    async def _connection(self, ctx: ToolContext) -> AsyncIterator[Connection]:
        held = await self._held(ctx)
        if held is None:
            yield self.spare
            return
        with self.pool.using(held):
            connection = held.connection
            await connection.attempted()
            if connection.error and self.is_per_user:
                raise ToolError(f"The MCP server {self.name} cannot be reached as this user: {connection.error}")
            yield connection

    async def _held(self, ctx: ToolContext) -> Held | None:
        """The caller's own connection. None where it is everybody's."""
        viewer = Viewer.of(ctx)
        credentials: dict[str, str] = {}
        if self.is_per_user:
            credentials = await headers.credentials_for(self.settings.headers, ctx)
        elif self.settings.shared:
            return None
        elif self.error and not self.pool.get(self._owner(viewer)):
            await self.spare.attempted()
            if self.error:
                raise ToolError(f"The MCP server {self.name} is not connected, so nothing was run. Try again later.")
        if not (self.is_per_user or self._holds_state):
            return None

        deadline = asyncio.get_running_loop().time() + self.settings.connect_timeout
        while True:
            held = self.pool.get(self._owner(viewer))
            if held and held.credentials != tuple(credentials.values()):
                self.pool.retire(held)
            elif held:
                held.callers.add((ctx.key, ctx.user))
                return held
            elif self.pool.make_room():
                self.pool.add(self._open(ctx, credentials))
            else:
                await self.pool.one_is_free(deadline)

    def _owner(self, viewer: Viewer) -> Owner:
        is_for_a_place = self._holds_state is not False and not self.settings.shared
        return Owner(viewer.place if is_for_a_place else None, (viewer.key, viewer.user) if self.is_per_user else None)

    def _open(self, ctx: ToolContext, credentials: dict[str, str]) -> Held:
        is_anonymous = not (ctx.user or ctx.session_id)
        connection = self._connect_as(ctx, credentials) if self.is_per_user else self._take_spare()
        return Held(self._owner(Viewer.of(ctx)), connection, tuple(credentials.values()), is_anonymous)

    def _take_spare(self) -> Connection:
        taken = self.spare
        taken.polls = False
        if self._common and taken.offer:
            self._own[taken] = self._common
        self.spare = self._connect_for_nobody()
        return taken

    def _connect_for_nobody(self) -> Connection:
        settings = replace(self.settings, headers=headers.shared(self.settings.headers))
        connection = Connection(self.name, settings, self._offered)
        connection.polls = True
        return connection

    def _connect_as(self, ctx: ToolContext, credentials: dict[str, str]) -> Connection:
        own_headers = headers.fill(self.settings.headers, ctx.user, credentials)
        settings = replace(self.settings, headers={})
        settings.headers.update(own_headers)  # past the check for placeholders, since a user's name may look like one
        secrets = Secrets()
        secrets.add(credentials.values(), shortest=1)
        return Connection(self.name, settings, self._offered, secrets=secrets)

    def _dropped(self, held: Held) -> None:
        self._own.pop(held.connection, None)
        self._changed()

    def _forget_account(self, account: Account) -> None:
        self._of_user.pop(account, None)
        for held in self.pool:
            if held.owner.account == account:
                self.pool.retire(held)
        self._changed()

    # Who sees what

    @property
    def is_personal(self) -> bool:
        return self.is_per_user and not self.registered

    async def discover(self, ctx: ToolContext) -> None:
        if not self.is_per_user:
            return
        try:
            with suppress(TimeoutError):
                async with asyncio.timeout(WAIT_SECONDS):
                    await self._discover(ctx)
        except ToolError:  # this user has no credential for it, or no longer has one
            self._forget_account((ctx.key, ctx.user))

    async def _discover(self, ctx: ToolContext) -> None:
        held = await self._held(ctx)
        assert held
        with self.pool.using(held):
            if held.connection.error == STARTING:  # one that has failed tries again by itself
                await held.connection.attempted()
            await held.connection.freshen()

    def tools_for(self, viewer: Viewer) -> Sequence[Tool]:
        found = self._list_for(viewer)
        if found is None or found is self._common:
            return ()
        return found.tools

    def offer_for(self, viewer: Viewer) -> ServerOffer | None:
        """As it was last discovered."""
        found = self._list_for(viewer)
        return found.offer if found else None

    def _list_for(self, viewer: Viewer) -> _List | None:
        held = self.pool.get(self._owner(viewer))
        if held and held.connection in self._own:
            return self._own[held.connection]
        return self._of_user.get((viewer.key, viewer.user), self._common)

    async def _offered(self, connection: Connection, offer: ServerOffer) -> None:
        self._holds_state = connection.holds_state
        held = next((held for held in self.pool if held.connection is connection), None)
        is_everybodys = connection is self.spare or not (self.is_per_user or connection.is_used)
        if is_everybodys:
            self._set_common(offer)
        elif not self.is_per_user:
            self.spare.doubt()  # the change may be everybody's, though only this connection was told
        if held:
            self._set_own(held, offer)
        self._changed()

    def _set_common(self, offer: ServerOffer) -> None:
        before = self._common
        if before and before.offer == offer:
            return
        self._common = self._made_from(offer, before)
        self._register(self._common)
        for connection, own in list(self._own.items()):
            if own.offer == offer:
                self._own[connection] = self._common
            elif before:
                connection.doubt()

    def _set_own(self, held: Held, offer: ServerOffer) -> None:
        if self._common and self._common.offer == offer:
            own = self._common
        else:
            own = self._made_from(offer, None)
            for name, reason in offer.unreadable.items():
                LeftOut(str(self), name, reason).warn()
        self._own[held.connection] = own
        if held.owner.account:
            self._of_user[held.owner.account] = own
            if not held.connection.holds_state:
                self.pool.move(held, held.owner._replace(place=None))

    def _made_from(self, offer: ServerOffer, before: _List | None) -> _List:
        """A tool that is as it was `before` stays the same object."""
        made = _List(offer, self._tools_in(offer))
        if before:
            was = {self.name_of(listed.name): listed for listed in before.offer.tools}
            now = {self.name_of(listed.name): listed for listed in offer.tools}
            kept = {tool.name: tool for tool in before.tools if was.get(tool.name) == now.get(tool.name)}
            made.tools = [kept.get(tool.name, tool) for tool in made.tools]
        instructions = self._introduced(offer)
        for tool in made.tools:
            tool.instructions = instructions
        return made

    def _tools_in(self, offer: ServerOffer) -> list[Tool]:
        return [McpTool(self.name_of(listed.name), listed, self._call, self.is_per_user) for listed in offer.tools]

    def _introduced(self, offer: ServerOffer) -> str | None:
        instructions = (offer.instructions or "").strip()[:INSTRUCTION_CHARS]
        if not (self.settings.instructions and instructions):
            return None
        if self.settings.prefix:
            return f"The server of the tools {self.name}__* says this of them:\n{instructions}"
        return f"The MCP server {self.name} says this of its tools:\n{instructions}"

    def _register(self, common: _List) -> None:
        """Bring the registry in line with a list. What has not changed is left alone."""
        wanted = {tool.name: tool for tool in common.tools}
        for name in [name for name, tool in self.registered.items() if wanted.get(name) is not tool]:
            del self.registered[name]
            self._registry.remove(name)
        own_names = {self.name_of(listed.name): listed.name for listed in common.offer.tools}
        refused = {}
        for name in [name for name in wanted if name not in self.registered]:
            try:
                self._registry.add(wanted[name], self)
            except ConfigError as error:
                refused[own_names.get(name, name)] = str(error)
            else:
                self.registered[name] = wanted[name]
        self.leave_out(common.offer.unreadable | refused)

    def _changed(self) -> None:
        self._lists_differ = any(own is not self._common for own in self._own.values())
        for watcher in list(self._watchers):
            before = watcher.seen
            watcher.seen = self._list_for(watcher.viewer)
            if watcher.seen is before:
                continue
            for event, was, now in zip(_LIST_EVENTS, _parts_of(before), _parts_of(watcher.seen), strict=True):
                if was != now:
                    watcher.on_change(event)


def _parts_of(found: _List | None) -> list[list[Any]]:
    if found is None:
        return [[], [], []]
    offer = found.offer
    return [offer.tools, offer.prompts, [*offer.resources, *offer.templates]]
