"""A user's own sign-ins to MCP servers. No token ever comes out."""

from typing import TYPE_CHECKING, Annotated

from litestar import Router, delete, get, post
from litestar.params import FromPath, PathParameter
from msgspec import Struct

from gateway.api.credentials import keeper_and_user
from gateway.api.request import ApiRequest
from gateway.api.services import Services
from gateway.errors import NotFoundError
from gateway.executor.sign_ins import Errand
from gateway.formatters import SignInLink
from gateway.identity import Policy

if TYPE_CHECKING:
    from gateway.tools.mcp.oauth import OAuthClient
    from gateway.tools.mcp.server import Server

ServerName = Annotated[str, PathParameter(description="The server's name under `mcp_servers`.")]


class UserConnection(Struct):
    server: str
    """The MCP server's name."""
    connected: bool
    """Whether the user has signed in to it. The server is not asked, so it may have ended that since."""
    scopes: list[str]
    """What they have allowed."""


class UserConnections(Struct):
    connections: list[UserConnection]
    """Each server with `oauth` that the caller may use, or that the user is connected to."""


class Disconnected(Struct):
    server: str
    """The MCP server's name."""
    revoked: bool
    """Whether the authorization server confirmed that the tokens have ended. They are deleted either way."""
    deleted: bool = True
    """Always true."""


@get("/")
async def list_connections(request: ApiRequest, user: FromPath[str]) -> UserConnections:
    """The MCP servers that a user can sign in to, and whether they have."""
    return UserConnections(await connections_of(request, *keeper_and_user(request, user)))


@post("/{server:str}", status_code=200)
async def make_sign_in_link(request: ApiRequest, user: FromPath[str], server: ServerName) -> SignInLink:
    """A link for the user to sign in with, before any call needs it."""
    _, user = keeper_and_user(request, user)
    policy = await request.policy()
    require_use(request.services, policy, server)
    return await request.services.sign_ins.link(policy, user, server)


@delete("/{server:str}", status_code=200)
async def disconnect(request: ApiRequest, user: FromPath[str], server: ServerName) -> Disconnected:
    """Delete and revoke the user's tokens. Calls ask for a sign-in from now on."""
    services = request.services
    keeper, user = keeper_and_user(request, user)
    vault = services.sign_ins.vault(Errand(keeper, user, server))
    revoked = await oauth_of(services, server).disconnect(vault)
    sharers = {keeper, *(key.name for key in services.access.keyring.all() if key.keeper == keeper)}
    services.mcp.named(server).forget(lambda account: account[0] in sharers and account[1] == user)
    return Disconnected(server, revoked)


async def connections_of(request: ApiRequest, keeper: str, user: str) -> list[UserConnection]:
    policy = await request.policy()
    found = []
    for server in request.services.mcp.servers:
        if server.oauth is None:
            continue
        grant = await server.oauth.grant(request.services.sign_ins.vault(Errand(keeper, user, server.name)))
        if grant and not grant.is_expired:
            found.append(UserConnection(server.name, True, list(grant.scopes)))
        elif _may_use(policy, server):
            found.append(UserConnection(server.name, False, []))
    return found


def require_use(services: Services, policy: Policy, name: str) -> None:
    oauth_of(services, name)
    if not _may_use(policy, services.mcp.named(name)):
        raise _no_such_server(name)


def _may_use(policy: Policy, server: "Server") -> bool:
    """Its tools may be unknown until the user has signed in, so this goes by how the permitted names begin."""
    patterns = policy.principal.key.tools
    if patterns is None or (patterns and not server.settings.prefix):
        return True
    prefix = f"{server.name}__"
    return any(each.startswith(prefix) or ("*" in each and prefix.startswith(each.split("*")[0])) for each in patterns)


def oauth_of(services: Services, name: str) -> "OAuthClient":
    for server in services.mcp.servers:
        if server.name == name and server.oauth:
            return server.oauth
    raise _no_such_server(name)


def _no_such_server(name: str) -> NotFoundError:
    return NotFoundError(f"There is no MCP server named {name[:100]!r} to sign in to.", param="server")


router = Router(
    "/api/users/{user:str}/connections",
    route_handlers=[list_connections, make_sign_in_link, disconnect],
    tags=["credentials"],
)
