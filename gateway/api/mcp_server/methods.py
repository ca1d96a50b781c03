"""What answers each of a client's messages, whatever the transport."""

from collections.abc import Awaitable, Callable
from importlib.metadata import version

from mcp import types
from mcp.shared.inbound import InboundLadderRejection, classify_inbound_request
from mcp.types.methods import CACHEABLE_METHODS, validate_client_request
from mcp.types.version import HANDSHAKE_PROTOCOL_VERSIONS, LATEST_HANDSHAKE_VERSION, MODERN_PROTOCOL_VERSIONS
from pydantic import ValidationError

from gateway.api.mcp_server import calls, changes, prompts, questions, resources, tools
from gateway.api.mcp_server.messages import Client, Json, McpRequest, Message, ProtocolError
from gateway.tools.mcp.tool import McpTool

_SERVER_INFO = {"name": "toolway", "version": version("toolway")}
_NOT_TO_KEEP = {"ttlMs": 0, "cacheScope": "private"}  # it is the caller's own, and a permission may end at any time


async def answer(request: McpRequest) -> Json:
    """The whole reply. Raises `ProtocolError` in place of one that is an error."""
    method = request.method
    handler = _OF_TOOLS.get(method)
    if handler is None and request.services.mcp.servers:
        handler = _OF_SERVERS.get(method)
    if handler is None:
        raise _no_such_method(request)
    try:
        validate_client_request(method, request.client.version, request.params)
    except KeyError:  # it is not in the client's revision
        raise _no_such_method(request) from None
    except ValidationError as error:
        first = error.errors(include_input=False)[0]
        place = ".".join(map(str, first["loc"]))[:200]
        raise ProtocolError(types.INVALID_PARAMS, f"Invalid request parameters: {place}: {first['msg']}") from None
    result = await handler(request)
    if request.client.is_modern:
        result.setdefault("resultType", "complete")
        result["_meta"] = {**result.get("_meta", {}), types.SERVER_INFO_META_KEY: _SERVER_INFO}
        if method in CACHEABLE_METHODS and result["resultType"] == "complete":
            result |= _NOT_TO_KEEP
    return {"jsonrpc": "2.0", "id": request.id, "result": result}


async def take_notice(request: McpRequest, message: Message) -> None:
    """Of a message that gets no answer."""
    if message.method is None:
        await questions.take_answer(request, str(message.id), message.result)
    elif message.method == "notifications/cancelled":
        await calls.cancel(request, request.record_name(calls.CANCELLED, request.params.get("requestId")))


def modern_client(request: McpRequest) -> Client:
    """In the newer protocol, each request says who sends it."""
    body = {"method": request.method, "params": request.params}
    route = classify_inbound_request(body, headers=request.headers)
    if isinstance(route, InboundLadderRejection):
        raise ProtocolError.of(route)
    return Client.declaring(route.protocol_version, route.client_capabilities)


async def _initialize(request: McpRequest) -> Json:
    asked = request.params["protocolVersion"]
    agreed = asked if asked in HANDSHAKE_PROTOCOL_VERSIONS else LATEST_HANDSHAKE_VERSION
    request.client = Client.declaring(agreed, request.params["capabilities"])
    request.client.begin_session()
    return {"protocolVersion": agreed, "serverInfo": _SERVER_INFO, **await _description(request)}


async def _discover(request: McpRequest) -> Json:
    return {"supportedVersions": MODERN_PROTOCOL_VERSIONS, **await _description(request)}


async def _description(request: McpRequest) -> Json:
    capabilities: Json = {"tools": {"listChanged": True}}
    description: Json = {"capabilities": capabilities}
    if not request.services.mcp.servers:
        return description
    capabilities["resources"] = {"listChanged": True, "subscribe": True}
    capabilities["prompts"] = {"listChanged": True}
    capabilities["completions"] = {}
    permitted = [each.tool for each in request.services.executor.permitted(request.policy)]
    texts = dict.fromkeys(each.instructions for each in permitted if isinstance(each, McpTool) and each.instructions)
    if texts:
        description["instructions"] = "\n\n".join(texts)
    return description


async def _ping(request: McpRequest) -> Json:
    return {}


def _no_such_method(request: McpRequest) -> ProtocolError:
    status = 404 if request.client.is_modern else 200
    return ProtocolError(types.METHOD_NOT_FOUND, "Method not found", request.method[:100], status=status)


Handler = Callable[[McpRequest], Awaitable[Json]]

_OF_TOOLS: dict[str, Handler] = {
    "initialize": _initialize,
    "server/discover": _discover,
    "ping": _ping,
    "tools/list": tools.list_tools,
    "tools/call": tools.call_tool,
    "subscriptions/listen": changes.listen,
}
_OF_SERVERS: dict[str, Handler] = {
    "resources/list": resources.list_resources,
    "resources/templates/list": resources.list_templates,
    "resources/read": resources.read_resource,
    "resources/subscribe": changes.subscribe,
    "resources/unsubscribe": changes.unsubscribe,
    "prompts/list": prompts.list_prompts,
    "prompts/get": prompts.get_prompt,
    "completion/complete": prompts.complete,
}
"""These exist only where the gateway has MCP servers of its own."""
