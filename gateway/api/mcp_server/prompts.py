"""The prompts of the gateway's servers, which are named and permitted as tools are, and completion."""

import asyncio
from functools import partial
from typing import TYPE_CHECKING, Any, NamedTuple

from mcp import types

from gateway.api.mcp_server import rounds
from gateway.api.mcp_server.calls import McpCall, failure_of
from gateway.api.mcp_server.messages import Json, McpRequest, ProtocolError
from gateway.api.mcp_server.resources import uris_of
from gateway.api.mcp_server.uris import Uris, offers
from gateway.core.calls import Call, mint_id
from gateway.core.encoding import text_or_json
from gateway.executor import Listing
from gateway.tools.mcp.connection import McpRefusal
from gateway.tools.mcp.reading import GetPrompt
from gateway.tools.mcp.tool import as_json
from gateway.toolspec import ToolError

if TYPE_CHECKING:
    from gateway.tools.mcp.server import Server

_NO_COMPLETION: Json = {"values": []}


class ServerPrompt(NamedTuple):
    server: "Server"
    listed: types.Prompt


def visible_prompts(request: McpRequest) -> dict[str, ServerPrompt]:
    """Of two that have one name, the first server's is offered."""
    prompts: dict[str, ServerPrompt] = {}
    for server, offer in offers(request):
        for listed in offer.prompts:
            prompts.setdefault(server.name_of(listed.name), ServerPrompt(server, listed))
    options = request.services.registry.policy
    return {name: prompts[name] for name in request.policy.allowed(list(prompts)) if options(name).enabled is not False}


async def list_prompts(request: McpRequest) -> Json:
    await request.services.executor.discover(request.policy)
    listed = [as_json(each.listed) | {"name": name} for name, each in visible_prompts(request).items()]
    return {"prompts": request.services.secrets.redact_data(listed)}


async def get_prompt(request: McpRequest) -> Json:
    return await rounds.run(request, partial(_get, request.params["name"], request.params.get("arguments") or {}))


async def complete(request: McpRequest) -> Json:
    """It is asked at every key that is pressed, so it is no call: it needs the permission, and leaves no trace."""
    server, reference = await _referred_to(request, request.params["ref"])
    executor = request.services.executor
    ctx = executor.context(request.policy)
    context = (request.params.get("context") or {}).get("arguments")

    async def ask(client: Any) -> Json:
        if client.server_capabilities.completions is None:
            return _NO_COMPLETION
        return as_json((await client.complete(reference, request.params["argument"], context)).completion)

    try:
        async with asyncio.timeout(executor.limits.tool_seconds):
            completion = await server.send(ctx, ask)
    except TimeoutError:
        raise ProtocolError(types.INTERNAL_ERROR, f"The MCP server {server.name} did not answer in time.") from None
    except ToolError as error:
        code = error.error.code if isinstance(error, McpRefusal) else types.INTERNAL_ERROR
        raise ProtocolError(code, ctx.host.masked(str(error))) from None
    values = [ctx.host.masked(each) for each in completion["values"]]
    return {"completion": completion | {"values": values}}


async def _find(request: McpRequest, name: str) -> ServerPrompt:
    await request.services.executor.discover(request.policy)
    prompt = visible_prompts(request).get(name)
    if prompt is None:
        raise ProtocolError(types.INVALID_PARAMS, f"Unknown prompt: {name[:100]}")
    return prompt


async def _get(name: str, arguments: Json, call: McpCall) -> Json:
    request = call.request
    server, listed = await _find(request, name)
    call.own = Listing(GetPrompt(server), source=server)
    asked = Call(mint_id(), call.own.name, "", {"name": listed.name, "arguments": arguments})
    outcome = (await request.services.executor.execute(call, asked)).formatted_result()
    result = outcome.result
    if not result.success:
        raise await failure_of(call, outcome)
    if result.mcp_content is None:  # a hook has changed it
        return {"messages": [{"role": "user", "content": {"type": "text", "text": text_or_json(result.data)}}]}
    uris = Uris(request)
    messages = [each | {"content": uris.in_block(server, each["content"])} for each in result.mcp_content["messages"]]
    return result.mcp_content | {"messages": messages}


async def _referred_to(
    request: McpRequest, reference: Json
) -> tuple["Server", types.PromptReference | types.ResourceTemplateReference]:
    if reference["type"] == "ref/prompt":
        server, listed = await _find(request, reference["name"])
        return server, types.PromptReference(name=listed.name)
    found = (await uris_of(request)).find(reference["uri"])
    if found is None:
        raise ProtocolError(types.INVALID_PARAMS, f"Unknown resource template: {reference['uri'][:200]}")
    return found[0].server, types.ResourceTemplateReference(uri=found[1])
