"""The resources of the gateway's servers. A read is a call of the tool `SERVER__read_resource`."""

import base64
from functools import partial

from mcp import types

from gateway.api.mcp_server import rounds
from gateway.api.mcp_server.calls import McpCall, failure_of
from gateway.api.mcp_server.messages import Json, McpRequest, ProtocolError
from gateway.api.mcp_server.uris import ResourceHolder, Uris
from gateway.core.encoding import text_or_json
from gateway.errors import ForbiddenError, NotFoundError
from gateway.tools.mcp.tool import as_json
from gateway.toolspec import ToolResult

_NOT_FOUND_BEFORE_2026 = -32002


async def uris_of(request: McpRequest) -> Uris:
    await request.services.executor.discover(request.policy)
    return Uris(request)


async def list_resources(request: McpRequest) -> Json:
    uris = await uris_of(request)
    listed = [uris.in_resource(server, as_json(each)) for server, offer, _ in uris.holders for each in offer.resources]
    return {"resources": request.services.secrets.redact_data(listed)}


async def list_templates(request: McpRequest) -> Json:
    uris = await uris_of(request)
    listed = [
        as_json(each) | {"uriTemplate": uris.public_template(server, each.uri_template)}
        for server, offer, _ in uris.holders
        for each in offer.templates
    ]
    return {"resourceTemplates": request.services.secrets.redact_data(listed)}


async def read_resource(request: McpRequest) -> Json:
    return await rounds.run(request, partial(_read, request.params["uri"]))


def locate(request: McpRequest, uris: Uris, uri: str) -> tuple[ResourceHolder, str]:
    found = uris.find(uri)
    if found is None or not found[1]:
        raise _not_found(request, uri)
    return found


async def _read(uri: str, call: McpCall) -> Json:
    request = call.request
    uris = await uris_of(request)
    holder, own_uri = locate(request, uris, uri)
    try:
        outcome = await request.services.executor.call(request.policy, holder.reader, {"uri": own_uri}, site=call)
    except (NotFoundError, ForbiddenError):
        raise _not_found(request, uri) from None
    result = outcome.result
    if not result.success:
        failure = await failure_of(call, outcome)
        if failure.error["code"] in (types.INVALID_PARAMS, _NOT_FOUND_BEFORE_2026):
            raise _not_found(request, uri, str(result.error))
        raise failure
    if result.mcp_content is None:
        return {"contents": _as_changed(uri, result)}
    contents = [
        each | {"uri": uri} if each["uri"] == own_uri else uris.in_resource(holder.server, each)
        for each in result.mcp_content["contents"]
    ]
    return result.mcp_content | {"contents": contents}


def _as_changed(uri: str, result: ToolResult) -> list[Json]:
    """A hook has changed the result, so the server's own form of it is gone."""
    files = [
        {"uri": uri, "mimeType": each.media_type, "blob": base64.b64encode(each.data).decode()}
        for each in result.attachments
        if each.data
    ]
    return [{"uri": uri, "text": text_or_json(result.data)}, *files]


def _not_found(request: McpRequest, uri: str, message: str = "Resource not found") -> ProtocolError:
    code = types.INVALID_PARAMS if request.client.is_modern else _NOT_FOUND_BEFORE_2026
    return ProtocolError(code, message, {"uri": uri})
