"""Listing the gateway's tools, and calling one directly."""

from typing import Annotated, Any

from litestar import Router, get, post
from litestar.params import PathParameter
from litestar.types import ASGIApp
from msgspec import Struct

from gateway.api.exchange import Exchange
from gateway.api.request import ApiRequest
from gateway.core.options import GatewayOptions
from gateway.runs import direct


class ToolDescription(Struct):
    name: str
    """What a model or a client calls it by."""
    description: str
    """What it does, as the model is told."""
    parameters: dict[str, Any]
    """The JSON Schema of its arguments."""


class ToolList(Struct):
    tools: list[ToolDescription]
    """Those that the caller may use."""


class DirectCall(Struct, forbid_unknown_fields=True):
    arguments: dict[str, Any] = {}
    """By name, as the tool's `parameters` describe them."""
    confirmed: bool = False
    """The user has seen this call and confirmed it. Without this, one that needs confirmation gets an error result."""
    gateway: GatewayOptions | None = None
    """As in a chat request, for `session_id`, `format` and `context`."""


@get("/")
async def list_tools(request: ApiRequest) -> ToolList:
    """The tools that the caller may use, in the session if the request names one."""
    request.principal.require_unpinned()
    executor = request.services.executor
    policy = await request.policy()
    await executor.discover(policy)
    permitted = executor.permitted(policy)
    return ToolList([ToolDescription(**listing.describe()) for listing in permitted])


@post("/{name:str}", status_code=200, body=DirectCall)
async def call_tool(
    request: ApiRequest, name: Annotated[str, PathParameter(description="The tool's name.")]
) -> ASGIApp:
    """Run a tool, through the same permissions, hooks, cache and formatter as a model's call. A tool that fails
    still answers 200. With an `Idempotency-Key`, a repeat gets the first reply and runs nothing."""
    request.principal.require_unpinned()
    asked = await request.parse(DirectCall)

    async def work(exchange: Exchange) -> None:
        options = asked.gateway or GatewayOptions()
        policy = await request.policy(options)
        call = direct.DirectRun(request.services.engine, policy, name, asked.arguments, options, asked.confirmed)
        exchange.explain = call.explain
        await call.answer(exchange, request.activity)

    return Exchange(request, work)


router = Router("/api/tools", route_handlers=[list_tools, call_tool], tags=["tools"])
