"""One configured MCP server, as a source of tools, and the right connection to it for each caller.

One connection belongs to nobody, and gives the common list. Everybody's requests go over it only where that can leak
nothing, or the configuration says `shared`. Otherwise it is the spare: the next private place takes it, and another is
started. A server that is told who the user is has connections for each user.
"""

import asyncio
from collections.abc import AsyncIterator, Awaitable, Callable, Collection, Mapping, Sequence
from contextlib import AsyncExitStack, asynccontextmanager, suppress
from functools import partial
from typing import Any, NamedTuple, TypeVar

from mcp import Client
from mcp.client.oauth import AuthorizationRequiredError, OAuthError
from msgspec.structs import replace

from gateway.common.redaction import Secrets
from gateway.tools import headers
from gateway.tools.mcp.catalog import Catalog
from gateway.tools.mcp.connection import STARTING, Ask, Connection, OnChange, not_connected
from gateway.tools.mcp.oauth import OAuthClient
from gateway.tools.mcp.offer import ServerOffer
from gateway.tools.mcp.pool import Account, Held, Owner, Pool
from gateway.tools.mcp.reading import ReadResource
from gateway.tools.mcp.records import ServerRecords
from gateway.tools.mcp.servers import WAIT_SECONDS
from gateway.tools.mcp.settings import McpServerSettings
from gateway.tools.mcp.tool import McpTool
from gateway.tools.source import Registry, Source, Viewer, alias, is_legal_name
from gateway.toolspec import Tool, ToolContext, ToolError, ToolResult, Vault

T = TypeVar("T")


class _Proof(NamedTuple):
    """What tells the server who the user is."""

    credentials: dict[str, str]
    grant_id: str | None = None

    @property
    def version(self) -> tuple[str | None, ...]:
        return (self.grant_id, *self.credentials.values())


class _NoProofError(ToolError):
    """The caller has no credential for the server."""


_NOBODY = _Proof({})


class Server(Source):
    def __init__(
        self,
        name: str,
        settings: McpServerSettings,
        registry: Registry,
        records: ServerRecords,
        sources: Collection[str] = (),
    ) -> None:
        """`sources` names all the servers and APIs, whose prefixes are their own."""
        super().__init__("MCP server", name)
        self.settings = settings
        self.is_per_user = settings.is_per_user
        self.catalog = Catalog(self, registry, records, self._tools_in)
        self.pool = Pool(name, settings, lambda held: self.catalog.forget_connection(held.connection))
        self.oauth: OAuthClient | None = None
        if settings.oauth_settings:
            self.oauth = OAuthClient(name, settings.url or "", settings.oauth_settings, records)
            self.has_sign_in = True
        self._prefixes = tuple(f"{source}__" for source in sources)
        self._holds_state: bool | None = None
        self._sign_in_tools = [_StandIn(self, alias(name, "sign_in"))]
        self.spare = self._connect_for_nobody()

    @property
    def error(self) -> str | None:
        """Why it is not connected."""
        if self.spare.error == STARTING and self.catalog.common:  # the last spare has just been taken
            return None
        if self.answers_only_users:
            return None
        return self.spare.error

    @property
    def answers_only_users(self) -> bool:
        return self.is_per_user and self.spare.is_refused

    def name_of(self, name: str) -> str:
        """Ours, for one of its tools or prompts."""
        if not self.settings.prefix and is_legal_name(name) and not name.startswith(self._prefixes):
            return name
        return alias(self.name, name)

    async def close(self) -> None:
        await asyncio.gather(self.spare.close(), self.pool.close())

    # Requests

    async def send(
        self,
        ctx: ToolContext,
        request: Callable[[Client], Awaitable[T]],
        ask: Ask | None = None,
        *,
        tool: str | None = None,
    ) -> T:
        """Make a request on the caller's connection. Raises `ToolError`.

        `ask` answers the questions that it causes. `tool` is our name for the tool that it calls.
        """
        async with self._connection(ctx) as connection:
            if tool and self.catalog.unsettled and self.catalog.withholds(connection, tool):
                raise ToolError(f"The definition of {tool} has changed, and awaits the operator. Nothing was run.")
            return await connection.send(ctx.host, request, ask)

    @asynccontextmanager
    async def watching(self, ctx: ToolContext, on_change: OnChange, uris: Sequence[str] = ()) -> AsyncIterator[None]:
        """Tells of changes to the caller's lists, once they are in effect, and to the resources at `uris`."""
        async with AsyncExitStack() as stack:
            if uris:
                connection = await stack.enter_async_context(self._connection(ctx))
                await stack.enter_async_context(connection.subscribed(uris, on_change))
            stack.enter_context(self.catalog.watching(Viewer.of(ctx), on_change))
            yield

    # Connections

    def held_by(self, viewer: Viewer) -> Held | None:
        return self.pool.get(self._owner(viewer))

    def forget(self, is_gone: Callable[[Account], bool]) -> None:
        """Close the connections that these callers have used, and drop their lists."""
        for held in self.pool:
            if any(map(is_gone, held.callers)):
                self.pool.drop(held)
        self.catalog.forget_users(is_gone)

    @asynccontextmanager
    async def _connection(self, ctx: ToolContext) -> AsyncIterator[Connection]:
        held = None
        try:
            held = await self._held(ctx)
            if held is None:
                yield self.spare
                return
            with self.pool.using(held):
                connection = held.connection
                await connection.attempted()
                if connection.challenge:
                    raise connection.challenge.with_traceback(None)
                if connection.error and self.is_per_user:
                    raise ToolError(f"The MCP server {self.name} cannot be reached as this user: {connection.error}")
                yield connection
        except AuthorizationRequiredError as error:
            challenge = error.challenge.model_dump_json() if error.challenge else None
            raise await ctx.host.sign_in_first(self.name, challenge) from None
        finally:
            for token in held.connection.tokens if held else ():  # the request may have refreshed one
                ctx.host.hide(token)

    async def _held(self, ctx: ToolContext) -> Held | None:
        """The caller's own connection. None where it is everybody's."""
        viewer = Viewer.of(ctx)
        proof = _NOBODY
        if self.is_per_user:
            proof = await self._proof(ctx)
        elif self.settings.shared:
            return None
        elif self.error and not self.held_by(viewer):
            await self.spare.attempted()
            if self.error:
                raise not_connected(self.name)
        if not (self.is_per_user or self._holds_state):
            return None

        deadline = asyncio.get_running_loop().time() + self.settings.connect_timeout
        while True:
            held = self.held_by(viewer)
            if held and held.proof != proof.version:
                self.pool.retire(held)
                self.catalog.forget_user((ctx.key, ctx.user))
            elif held:
                held.callers.add((ctx.key, ctx.user))
                return held
            elif self.pool.make_room():
                self.pool.add(self._open(ctx, proof))
            else:
                await self.pool.one_is_free(deadline)

    def _owner(self, viewer: Viewer) -> Owner:
        is_for_a_place = self._holds_state is not False and not self.settings.shared
        place = viewer.place if is_for_a_place else None
        account = (viewer.key, viewer.user) if self.is_per_user else None
        return Owner(place, account)

    def _open(self, ctx: ToolContext, proof: _Proof) -> Held:
        connection = self._connect_as(ctx, proof) if self.is_per_user else self._take_spare()
        ctx.host.keep_place()
        is_anonymous = not (ctx.user or ctx.session_id)
        return Held(self._owner(Viewer.of(ctx)), connection, proof.version, is_anonymous, ctx.host.place_check())

    def _take_spare(self) -> Connection:
        taken = self.spare
        taken.polls = False
        self.catalog.hand_over(taken)
        self.spare = self._connect_for_nobody()
        return taken

    def _connect_for_nobody(self) -> Connection:
        settings = replace(self.settings, headers=headers.shared(self.settings.headers))
        connection = Connection(self.name, settings, self._offered)
        connection.polls = True
        connection.may_be_refused = self.is_per_user
        return connection

    def _connect_as(self, ctx: ToolContext, proof: _Proof) -> Connection:
        own_headers = headers.fill(self.settings.headers, ctx.user, proof.credentials)
        settings = replace(self.settings, headers={})
        settings.headers.update(own_headers)  # past the check for placeholders, since a user's name may look like one
        secrets = Secrets(settings.secrets())
        secrets.add(proof.credentials.values(), shortest=1)
        auth = partial(self.oauth.auth, self._vault(ctx)) if self.oauth else None
        return Connection(self.name, settings, self._offered, secrets=secrets, auth=auth)

    async def _offered(self, connection: Connection, offer: ServerOffer) -> None:
        self._holds_state = connection.holds_state
        if connection is self.spare or not (self.is_per_user or connection.is_used):
            await self.catalog.set_common(offer)
        elif not self.is_per_user:
            self.spare.doubt()  # the change may be everybody's, though only this connection was told
        held = next((held for held in self.pool if held.connection is connection), None)
        if held and not connection.holds_state:
            self.pool.move(held, held.owner._replace(place=None))
        if held:
            await self.catalog.set_own(held, offer)

    # Who the user is

    async def _proof(self, ctx: ToolContext) -> _Proof:
        try:
            credentials = await headers.credentials_for(self.settings.headers, ctx)
            headers.fill(self.settings.headers, ctx.user, credentials)
        except ToolError as error:
            raise _NoProofError(f"Sign in first: the MCP server {self.name} acts for each user. {error}") from None
        if self.oauth is None:
            return _Proof(credentials)
        grant = await self.oauth.grant(self._vault(ctx))
        if grant is None or grant.is_expired:
            raise AuthorizationRequiredError
        for secret in grant.secrets:
            ctx.host.hide(secret)
        return _Proof(credentials, grant.id)

    def _vault(self, ctx: ToolContext) -> Vault:
        vault = ctx.host.vault()
        if vault is None:
            raise _NoProofError(
                f"Each user must sign in to the MCP server {self.name}, and the request names no user. Send X-User-Id."
            )
        return vault

    async def lacks_sign_in(self, ctx: ToolContext) -> bool:
        assert self.oauth
        vault = self._vault(ctx)
        try:
            await self.oauth.auth(vault).get_access_token()
        except OAuthError as error:  # if it is only away, the call says so
            return isinstance(error, AuthorizationRequiredError)
        return False

    # Who sees what

    @property
    def is_personal(self) -> bool:
        return self.is_per_user or self.catalog.lists_differ or bool(self.catalog.unsettled)

    async def discover(self, ctx: ToolContext) -> None:
        if self.catalog.unsettled:
            await self.catalog.settle(Viewer.of(ctx))
        if not (self.is_per_user and ctx.user):
            return
        try:
            with suppress(TimeoutError):
                async with asyncio.timeout(WAIT_SECONDS):
                    await self._discover(ctx)
        except (_NoProofError, AuthorizationRequiredError):  # they have none, or no longer have one
            account = (ctx.key, ctx.user)
            for held in self.pool:
                if held.owner.account == account:
                    self.pool.retire(held)
            self.catalog.forget_user(account)
        except ToolError:  # every connection is in use, so their last list must do
            return

    async def _discover(self, ctx: ToolContext) -> None:
        held = await self._held(ctx)
        assert held
        with self.pool.using(held):
            if held.connection.error == STARTING:  # one that has failed tries again by itself
                await held.connection.attempted()
            await held.connection.freshen()

    def tools_for(self, viewer: Viewer) -> Sequence[Tool] | None:
        own = self.catalog.own_list(viewer)
        if own is None and self.oauth and viewer.user and not self.catalog.registered:
            return self._sign_in_tools
        if own is None or own is self.catalog.common:
            return None
        return own.tools

    def stand_in(self, viewer: Viewer, name: str) -> Tool | None:
        if not (self.is_per_user and name.startswith(f"{self.name}__") and is_legal_name(name)):
            return None
        if self.oauth and name == self._sign_in_tools[0].name:  # a run that has waited at it comes back to it
            return self._sign_in_tools[0]
        return None if self.catalog.own_list(viewer) else _StandIn(self, name)

    def offer_for(self, viewer: Viewer) -> ServerOffer | None:
        """As it was last discovered."""
        return self.catalog.offer_for(viewer)

    def _tools_in(self, offer: ServerOffer) -> list[Tool]:
        tools: list[Tool] = [McpTool(self, listed) for listed in offer.tools]
        if offer.resources or offer.templates:
            tools.append(ReadResource(self, offer))
        return tools


class _StandIn(Tool):
    """In place of the tools that a server lists only to a user who has signed in. A call says what is missing."""

    side_effects = False
    per_user = True
    context_parameter = None

    def __init__(self, server: Server, name: str) -> None:
        self.name = name
        self.description = (
            f"Ask the user to sign in to {server.name}. Its other tools appear once they have. "
            f"Call this when the user wants something of {server.name}."
        )
        self._server = server

    async def cache_version(self, arguments: Mapping[str, Any], ctx: ToolContext) -> None:
        return None

    async def run(self, arguments: Mapping[str, Any], ctx: ToolContext) -> ToolResult:
        async with self._server._connection(ctx):
            signed_in = f"The user is signed in to {self._server.name}, and its tools can now be called."
        if self.name == alias(self._server.name, "sign_in"):
            return ToolResult(data=signed_in)
        return ToolResult(error=f"Nothing was run. {signed_in}")
