"""Our tools and their results, in MCP's terms."""

import base64
from collections.abc import Mapping
from functools import partial
from typing import Any
from urllib.parse import quote

import msgspec
from mcp import types
from mcp.shared.inbound import validate_mcp_param_headers

from gateway.api.mcp_server import rounds
from gateway.api.mcp_server.calls import McpCall, offer_sign_in, refusal_in
from gateway.api.mcp_server.messages import Json, McpRequest, ProtocolError
from gateway.api.mcp_server.uris import Uris
from gateway.core.calls import Call
from gateway.errors import GatewayError
from gateway.executor import Listing
from gateway.executor.attachments import is_bytes
from gateway.executor.search import SearchTools
from gateway.formatters import FormattedResult
from gateway.tools.mcp.tool import McpTool
from gateway.toolspec import Attachment, ToolError, ToolResult


def visible_tools(request: McpRequest) -> list[Json]:
    if request.by_search:
        search = _search(request)
        return [_plainly(search, False), _plainly(search.call_tool, True)]
    executor = request.services.executor
    listings = executor.permitted(request.policy)
    if "apps" in request.client.abilities:  # any other client would give them to its model
        listings += [each for each in executor.tools_of(request.policy).of_apps() if request.policy.allows(each.name)]
    uris = Uris(request)
    return [_described(request, each, uris) for each in listings]


async def list_tools(request: McpRequest) -> Json:
    await request.services.executor.discover(request.policy)
    return {"tools": visible_tools(request)}


async def call_tool(request: McpRequest) -> Json:
    name = request.params["name"]
    arguments = request.params.get("arguments") or {}
    if request.by_search:
        return await _call_by_search(request, name, arguments)
    if request.client.is_modern and request.headers is not None:
        _check_headers(request, request.headers, name, arguments)
    return await rounds.run(request, partial(_run, name, arguments))


def _check_headers(request: McpRequest, headers: Mapping[str, str], name: str, arguments: Json) -> None:
    """A schema may have some arguments repeated in headers, on which a proxy in front of us may have acted."""
    listing = request.services.executor.tools_of(request.policy).get(name)
    if listing is None or b"x-mcp-header" not in msgspec.json.encode(dict(listing.tool.parameters)):
        return
    rejection = validate_mcp_param_headers(listing.tool.parameters, arguments, headers)
    if rejection and request.policy.allows(name):
        raise ProtocolError.of(rejection)


def _search(request: McpRequest) -> SearchTools:
    executor = request.services.executor
    policy = request.policy
    is_taken = executor.tools_of(policy).__contains__
    return SearchTools(executor.search(policy), executor.permitted(policy), policy.allows, is_taken)


async def _call_by_search(request: McpRequest, name: str, arguments: Json) -> Json:
    await request.services.executor.discover(request.policy)
    search = _search(request)
    meant = search.call_tool.unwrapped(Call("", name, "", arguments))
    if meant.arguments is None:
        return _text("The arguments are not a JSON object, so nothing ran.", is_error=True)
    own = next((each for each in (search, search.call_tool) if each.name == meant.name), None)
    if own is None and meant.name != name:
        return await rounds.run(request, partial(_run_for_model, meant.name, meant.arguments))
    if own is None:
        return await rounds.run(request, partial(_run, meant.name, meant.arguments))
    try:
        return _text(await own.execute(**Listing(own).schema.check(meant.arguments)))
    except ToolError as error:
        return _text(str(error), is_error=True)


async def _run_for_model(name: str, arguments: Json, call: McpCall) -> Json:
    """An app calls its tools by their names, and not through `call_tool`."""
    call.shows_apps = False
    return await _run(name, arguments, call)


async def _run(name: str, arguments: Json, call: McpCall) -> Json:
    request = call.request
    executor = request.services.executor
    try:
        outcome = await executor.call(request.policy, name, arguments, site=call)
    except GatewayError as error:
        if error.code == "tool_not_found":
            problem = f"Unknown tool: {name[:100]}"
            if how := executor.registry.how_to_enable(name):
                problem += f". {how}"
            raise ProtocolError(types.INVALID_PARAMS, problem) from None
        return _text(error.message, is_error=True)
    refusal = refusal_in(request, outcome.result)
    if refusal and refusal.status != 200:  # it is about the client, and the model could do nothing with it
        raise refusal
    result = _result(request, name, outcome)
    if outcome.sign_in:
        result["_meta"] = await offer_sign_in(call, outcome)
    return result


def _result(request: McpRequest, name: str, outcome: FormattedResult) -> Json:
    result = outcome.result
    given = result.mcp_content or {}
    answer: Json = {"content": _content(request, name, outcome), "isError": not result.success}
    structured = given.get("structuredContent")
    if structured is None and result.success and isinstance(result.data, dict):
        structured = result.data
    if isinstance(structured, dict) or (structured is not None and request.client.is_modern):
        answer["structuredContent"] = structured
    if "_meta" in given:
        answer["_meta"] = given["_meta"]
    return answer


def _content(request: McpRequest, name: str, outcome: FormattedResult) -> list[Json]:
    """A server's own blocks, unless they are text that has to be cut or rewritten."""
    result = outcome.result
    listing = request.services.executor.tools_of(request.policy).get(name)
    blocks: list[Json] = (result.mcp_content or {}).get("content", [])
    if listing and any(block["type"] != "text" for block in blocks):
        uris = Uris(request)
        return [uris.in_block(listing.source, block) for block in blocks]
    text = outcome.formatted
    if request.output_format is None and not (listing and listing.selection):
        limit = request.services.config.limits.result_chars
        if blocks and sum(len(block["text"]) for block in blocks) <= limit:
            return blocks
        plain = _plain_text(result)
        if plain is not None and len(plain) <= limit and not is_bytes(result):
            text = plain
    return [{"type": "text", "text": text}, *(_block(each) for each in result.attachments if each.data)]


def _plain_text(result: ToolResult) -> str | None:
    """Of a result that is only an error, or only text."""
    if result.data is None:
        return result.error
    if result.success and isinstance(result.data, str):
        return result.data
    return None


def _text(text: str, *, is_error: bool = False) -> Json:
    return {"content": [{"type": "text", "text": text}], "isError": is_error}


def _block(attachment: Attachment) -> Json:
    data = base64.b64encode(attachment.data or b"").decode()
    media_type = attachment.media_type or ""
    kind = media_type.partition("/")[0]
    if kind in ("image", "audio"):
        return {"type": kind, "data": data, "mimeType": media_type}
    uri = f"workspace:///{quote(attachment.path or '')}"
    return {"type": "resource", "resource": {"uri": uri, "blob": data, "mimeType": media_type}}


def _plainly(tool: Any, has_side_effects: bool) -> Json:
    return {
        "name": tool.name,
        "description": tool.description,
        "inputSchema": {**tool.parameters, "type": "object"},
        "annotations": {"readOnlyHint": not has_side_effects},
    }


def _described(request: McpRequest, listing: Listing, uris: Uris) -> Json:
    """Whether a tool only reads is for the configuration to say. All else is its server's."""
    tool = listing.tool
    described = _plainly(tool, listing.side_effects)
    if not isinstance(tool, McpTool):
        return described
    details = dict(tool.details)
    details["annotations"] = details.get("annotations", {}) | described["annotations"]
    if "_meta" in details:
        details["_meta"] = uris.in_meta(listing.source, details["_meta"])
    if tool.returns and (request.client.is_modern or tool.returns.get("type") == "object"):
        details["outputSchema"] = tool.returns
    return described | details
