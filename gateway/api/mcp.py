"""`/mcp`: the routes of the MCP server, and how a client that has only its URL finds where to sign in."""

import sys
from importlib import import_module
from typing import Annotated, Any
from urllib.parse import quote

from litestar import Router, get, post
from litestar.params import FromQuery, PathParameter
from litestar.types import ASGIApp
from msgspec import Struct

from gateway.api.request import ApiRequest
from gateway.api.services import Services
from gateway.common.patterns import matches
from gateway.errors import AuthenticationError, BadRequestError, ForbiddenError, NotFoundError
from gateway.identity import Principal
from gateway.toolspec import in_thread

PATH = "/mcp"

_CANCELLATION_BYTES = 1000
"""A message as short as this counts against the rate only once it has been read, and is not a cancellation."""
_HTTP = "gateway.api.mcp_server.http"
_METADATA = "/.well-known/oauth-protected-resource"

AgentName = Annotated[str, PathParameter(description="The agent whose tools are offered.")]


class ProtectedResource(Struct, omit_defaults=True):
    """OAuth's metadata of a protected resource (RFC 9728)."""

    resource: str
    """The URL of the MCP server."""
    authorization_servers: list[str]
    """The issuer whose tokens it takes."""
    bearer_methods_supported: list[str]
    """A token goes in the header `Authorization`."""
    resource_name: str
    """What to call it."""
    scopes_supported: list[str] | None = None
    """What to ask the issuer for: `identity.scopes`, where that is set."""


@post("/", status_code=200)
async def serve_mcp(request: ApiRequest, tool_search: FromQuery[bool] = False) -> ASGIApp:
    """Take one MCP message. The headers for the session, the user, the tools and the format apply."""
    return await take_message(request, None, tool_search)


@post("/{agent:str}", status_code=200)
async def serve_agent_mcp(request: ApiRequest, agent: AgentName, tool_search: FromQuery[bool] = False) -> ASGIApp:
    """As `/mcp`, with only this agent's tools."""
    check_agent(request.services, request.principal, agent)
    return await take_message(request, agent, tool_search)


@get("/")
async def follow_mcp(request: ApiRequest, tool_search: FromQuery[bool] = False) -> ASGIApp:
    """The stream of change notices, in revisions before 2026-07-28. It needs the `Mcp-Session-Id` of `initialize`."""
    return await _exchange(request, None, None, tool_search)


@get("/{agent:str}")
async def follow_agent_mcp(request: ApiRequest, agent: AgentName, tool_search: FromQuery[bool] = False) -> ASGIApp:
    """As `/mcp`, with only this agent's tools."""
    check_agent(request.services, request.principal, agent)
    return await _exchange(request, None, agent, tool_search)


@get(PATH)
async def describe_mcp(request: ApiRequest) -> ProtectedResource:
    """Where the users of `/mcp` sign in. It is there only with `identity`."""
    return _metadata(request, None)


@get(PATH + "/{agent:str}")
async def describe_agent_mcp(request: ApiRequest, agent: AgentName) -> ProtectedResource:
    """The same for `/mcp/{agent}`. It does not say whether there is such an agent."""
    return _metadata(request, agent)


def check_agent(services: Services, principal: Principal, name: str) -> None:
    if not matches(principal.key.models, name):
        raise ForbiddenError(f"The agent {name[:100]!r} is not permitted.", param="agent")
    if name not in services.engine.agents:
        raise NotFoundError(f"There is no agent named {name[:100]!r}.", param="agent")


async def take_message(request: ApiRequest, agent: str | None, tool_search: bool) -> ASGIApp:
    if not request.plain_headers.get("content-type", "").startswith("application/json"):
        raise BadRequestError("Content-Type must be application/json.", param="Content-Type", status=415)
    return await _exchange(request, await request.read_json(), agent, tool_search)


async def admit(request: Any, _: object = None) -> None:
    """The guard of these routes. With `identity`, a refusal leads to the metadata, and so to the issuer."""
    length = request.plain_headers.get("content-length", "")
    may_cancel = request.scope["method"] == "POST" and length.isdecimal() and int(length) <= _CANCELLATION_BYTES
    try:
        await request.authenticate(counts=not may_cancel)
    except (AuthenticationError, ForbiddenError) as error:
        if request.services.config.identity:
            challenge = error.headers.get("www-authenticate", "Bearer")
            if isinstance(error, ForbiddenError):
                challenge = 'Bearer error="insufficient_scope"'
            agent = request.scope.get("path_params", {}).get("agent")
            metadata = f'resource_metadata="{request.own_url()}{_METADATA}{_path(agent)}"'
            error.headers["www-authenticate"] = f"{challenge}{',' if '=' in challenge else ''} {metadata}"
        raise
    request.principal.require_unpinned()


async def _exchange(request: ApiRequest, body: bytes | None, agent: str | None, tool_search: bool) -> ASGIApp:
    module: Any = sys.modules.get(_HTTP)
    if not hasattr(module, "McpExchange"):  # absent, or still loading for another request
        module = await in_thread(lambda: import_module(_HTTP))  # loading the SDK would stall others for a second
    exchange: ASGIApp = module.McpExchange(request, body, agent, tool_search)
    return exchange


def _metadata(request: ApiRequest, agent: str | None) -> ProtectedResource:
    identity = request.services.config.identity
    if identity is None:
        raise NotFoundError("This gateway has no `identity`, so nobody signs in to it. Send an API key.")
    return ProtectedResource(
        request.own_url() + _path(agent), [identity.issuer], ["header"], "Toolway", identity.scopes
    )


def _path(agent: str | None) -> str:
    return PATH if agent is None else f"{PATH}/{quote(agent, safe='')}"


router = Router(
    PATH, route_handlers=[serve_mcp, serve_agent_mcp, follow_mcp, follow_agent_mcp], guards=[admit], tags=["mcp"]
)
metadata_router = Router(_METADATA, route_handlers=[describe_mcp, describe_agent_mcp], tags=["mcp"])
