"""What one server has listed, and who sees which list.

The common list is in the registry. A caller who has a connection of their own sees what that one lists. With `pin`, a
definition that nobody has accepted is in no list.
"""

import asyncio
import hashlib
import logging
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from dataclasses import dataclass, field
from typing import TYPE_CHECKING, Any
from weakref import WeakKeyDictionary

from cachetools import LRUCache
from mcp.shared.subscriptions import PromptsListChanged, ResourcesListChanged, ServerEvent, ToolsListChanged

from gateway.core.encoding import canonical
from gateway.errors import ConfigError, UnavailableError
from gateway.tools.mcp.connection import Connection, OnChange
from gateway.tools.mcp.offer import ServerOffer
from gateway.tools.mcp.pool import Account, Held
from gateway.tools.mcp.records import INSTRUCTIONS, Audience, Definition, ServerRecords
from gateway.tools.mcp.tool import as_json
from gateway.tools.source import LeftOut, Registry, Viewer
from gateway.toolspec import Tool

if TYPE_CHECKING:
    from gateway.tools.mcp.server import Server

log = logging.getLogger("toolway")

INSTRUCTION_CHARS = 8000
MOST_USERS_LISTS = 1000

_LIST_EVENTS: list[ServerEvent] = [ToolsListChanged(), PromptsListChanged(), ResourcesListChanged()]
_WITHHELD = "its definition is new or has changed, and the server is pinned. Accept it on the dashboard's Servers page"


@dataclass(eq=False)
class ServerList:
    given: ServerOffer
    audience: Audience
    offer: ServerOffer
    """Less what is withheld."""
    tools: list[Tool] = field(default_factory=list)
    withheld: list[Definition] = field(default_factory=list)
    is_on_record: bool = False
    """False while the store is away."""


@dataclass(eq=False)
class _Watcher:
    viewer: Viewer
    on_change: OnChange
    seen: ServerOffer | None


class Catalog:
    def __init__(
        self,
        server: "Server",
        registry: Registry,
        records: ServerRecords,
        tools_in: Callable[[ServerOffer], list[Tool]],
    ) -> None:
        self.common: ServerList | None = None
        self.registered: dict[str, Tool] = {}
        self.lists_differ = False
        self.unsettled: set[ServerList] = set()
        """Those that wait for the operator, or for the store."""
        self.rivals: list[Catalog] = [self]
        """Those whose tools may have the same names, in the configuration's order. The first to list a name has it."""
        self._server = server
        self._registry = registry
        self._records = records
        self._tools_in = tools_in
        self._own: WeakKeyDictionary[Connection, ServerList] = WeakKeyDictionary()
        self._of_user: LRUCache[Account, ServerList] = LRUCache(MOST_USERS_LISTS)
        """A user's latest outlasts their connection, which may go idle in the middle of a turn."""
        self._watchers: set[_Watcher] = set()
        self._reviewing = asyncio.Lock()

    # Who sees which

    def own_list(self, viewer: Viewer) -> ServerList | None:
        held = self._server.held_by(viewer)
        if held and held.connection in self._own:
            return self._own[held.connection]
        return self._of_user.get((viewer.key, viewer.user))

    def offer_for(self, viewer: Viewer) -> ServerOffer | None:
        found = self.own_list(viewer) or self.common
        return found.offer if found else None

    def withholds(self, connection: Connection, tool: str) -> bool:
        found = self._own.get(connection) or self.common
        return bool(found and any(each.name == tool for each in found.withheld))

    @contextmanager
    def watching(self, viewer: Viewer, on_change: OnChange) -> Iterator[None]:
        watcher = _Watcher(viewer, on_change, self.offer_for(viewer))
        self._watchers.add(watcher)
        try:
            yield
        finally:
            self._watchers.discard(watcher)

    # Lists come and go

    async def set_common(self, offer: ServerOffer) -> None:
        async with self._reviewing:
            before = self.common
            if before and before.given == offer:
                return
            made = ServerList(offer, "everybody", offer)
            await self._review(made, before)
            self.common = made
            self._make_tools(made, before)
        self._register_all()
        for connection, own in list(self._own.items()):
            if own.given == offer:
                self._own[connection] = made
            elif before:
                connection.doubt()
        self._changed()

    async def set_own(self, held: Held, offer: ServerOffer) -> None:
        own = self.common
        if own is None or own.given != offer:
            own = ServerList(offer, "user" if held.owner.account else "place", offer)
            await self._review(own)
            self._make_tools(own, None)
            for name, reason in offer.unreadable.items():
                LeftOut(str(self._server), name, reason).warn()
        if held in self._server.pool:  # it may have been closed meanwhile
            self._own[held.connection] = own
            if held.owner.account:
                self._of_user[held.owner.account] = own
        self._changed()

    def hand_over(self, spare: Connection) -> None:
        if self.common and spare.offer:
            self._own[spare] = self.common

    def forget_connection(self, connection: Connection) -> None:
        self._own.pop(connection, None)
        self._changed()

    def forget_users(self, is_gone: Callable[[Account], bool]) -> None:
        for account in list(filter(is_gone, self._of_user)):
            self.forget_user(account)

    def forget_user(self, account: Account) -> None:
        if self._of_user.pop(account, None):
            self._changed()

    def _changed(self) -> None:
        self.lists_differ = any(own is not self.common for own in self._own.values())
        if self.unsettled:
            self.unsettled &= {self.common, *self._own.values(), *self._of_user.values()}
        for watcher in list(self._watchers):
            before = watcher.seen
            watcher.seen = self.offer_for(watcher.viewer)
            if watcher.seen is before:
                continue
            for event, was, now in zip(_LIST_EVENTS, _parts_of(before), _parts_of(watcher.seen), strict=True):
                if was != now:
                    watcher.on_change(event)

    # Definitions

    async def settle(self, viewer: Viewer | None = None) -> None:
        """Offer what has been accepted since, on whichever replica: in the lists that this caller sees, or in all."""
        async with self._reviewing:
            await self._settle(viewer)
        self._changed()

    async def _settle(self, viewer: Viewer | None) -> None:
        lists = set(self.unsettled)
        if viewer:
            lists &= {self.common, self.own_list(viewer)}
        try:
            accepted = await self._records.accepted({one.digest for each in lists for one in each.withheld})
        except UnavailableError:
            return
        for each in lists:
            withheld = each.withheld
            if each.is_on_record:
                self._withhold(each, withheld, accepted)
            else:
                await self._review(each)
            if each.withheld != withheld:
                self._make_tools(each, each)
                self._register_all()
            elif not withheld and each.is_on_record:
                self.unsettled.discard(each)

    async def _review(self, made: ServerList, before: ServerList | None = None) -> None:
        """What is as it was `before` is no news. With `pin`, nothing is offered that could not be checked."""
        definitions = self._definitions_in(made.given)
        known: set[str] = set()
        accepted: set[str] = set()
        if before and before.is_on_record:
            known = {each.digest for each in self._definitions_in(before.given)}
            accepted = known - {each.digest for each in before.withheld}
        try:
            news = [each for each in definitions if each.digest not in known]
            accepted |= await self._records.review(news, made.audience)
            made.is_on_record = True
        except UnavailableError as error:
            log.warning("The definitions of the %s cannot be checked yet: %s", self._server, error.message)
        self._withhold(made, definitions, accepted)

    def _withhold(self, made: ServerList, definitions: list[Definition], accepted: set[str]) -> None:
        if self._server.settings.pin:
            made.withheld = [each for each in definitions if each.digest not in accepted]

    def _definitions_in(self, offer: ServerOffer) -> list[Definition]:
        bodies = {self._server.name_of(tool.name): as_json(tool) for tool in offer.tools}
        if self._introduced(offer):
            bodies[INSTRUCTIONS] = {"lines": (offer.instructions or "").splitlines()}
        return [Definition(name, body, _digest(name, body)) for name, body in bodies.items()]

    # Tools

    def _make_tools(self, made: ServerList, before: ServerList | None) -> None:
        """A tool that is as it was `before` stays the same object."""
        name_of = self._server.name_of
        was = {name_of(listed.name): listed for listed in before.offer.tools} if before else {}
        withheld = {each.name for each in made.withheld}
        now = {name_of(listed.name): listed for listed in made.given.tools if name_of(listed.name) not in withheld}
        made.offer = made.given._replace(tools=list(now.values()))
        if INSTRUCTIONS in withheld:
            made.offer = made.offer._replace(instructions=None)
        earlier_tools = before.tools if before else []
        kept = {tool.name: tool for tool in earlier_tools if was.get(tool.name) == now.get(tool.name)}
        made.tools = [kept.get(tool.name, tool) for tool in self._tools_in(made.offer)]
        instructions = self._introduced(made.offer)
        for tool in made.tools:
            tool.instructions = instructions
        if made.withheld or not made.is_on_record:
            self.unsettled.add(made)
        else:
            self.unsettled.discard(made)

    def _introduced(self, offer: ServerOffer) -> str | None:
        server = self._server
        instructions = (offer.instructions or "").strip()[:INSTRUCTION_CHARS]
        if not (server.settings.instructions and instructions):
            return None
        if server.settings.prefix:
            return f"The server of the tools {server.name}__* says this of them:\n{instructions}"
        return f"The MCP server {server.name} says this of its tools:\n{instructions}"

    def _register_all(self) -> None:
        """Whichever of the rivals answered first, every replica gives a name to the same one."""
        taken: dict[str, str] = {}
        for catalog in self.rivals:
            catalog._unregister(taken)
            taken = dict.fromkeys(catalog._wanted(), catalog._server.name) | taken
        for catalog in self.rivals:
            catalog._register(taken)

    def _wanted(self) -> dict[str, Tool]:
        return {tool.name: tool for tool in self.common.tools} if self.common else {}

    def _unregister(self, taken: dict[str, str]) -> None:
        wanted = self._wanted()
        for name, tool in list(self.registered.items()):
            if wanted.get(name) is not tool or name in taken:
                del self.registered[name]
                self._registry.remove(name)

    def _register(self, servers_by_tool: dict[str, str]) -> None:
        if self.common is None:
            return
        server = self._server
        refused = {each.name: _WITHHELD for each in self.common.withheld}
        for name, tool in self._wanted().items():
            if servers_by_tool[name] != server.name:
                refused[name] = f"the MCP server {servers_by_tool[name]} has a tool of this name. Give one a `prefix`"
            elif name not in self.registered:
                try:
                    self._registry.add(tool, server)
                    self.registered[name] = tool
                except ConfigError as error:
                    refused[name] = str(error)
        own_names = {server.name_of(listed.name): listed.name for listed in self.common.given.tools}
        reasons = {own_names.get(name, name): reason for name, reason in refused.items()}
        server.leave_out(self.common.given.unreadable | reasons)


def _digest(name: str, body: Any) -> str:
    return hashlib.sha256(canonical([name, body])).hexdigest()[:32]


def _parts_of(offer: ServerOffer | None) -> list[list[Any]]:
    if offer is None:
        return [[], [], []]
    return [offer.tools, offer.prompts, [*offer.resources, *offer.templates]]
