"""A server's resources and prompts as tools, so that reading one passes all that a call does."""

from collections.abc import Mapping
from typing import TYPE_CHECKING, Any

from mcp import types

from gateway.common.heavy import off_loop_if_heavy
from gateway.tools.mcp.asking import send_asking
from gateway.tools.mcp.offer import ServerOffer
from gateway.tools.mcp.tool import Files, ServerTool, as_json, meta_of
from gateway.tools.source import Viewer, alias
from gateway.toolspec import ToolContext, ToolResult

if TYPE_CHECKING:
    from gateway.tools.mcp.server import Server


def reader_name(server: "Server", offer: ServerOffer) -> str:
    """It has the server's name even with `prefix: false`, and gives way to a tool of the server's own."""
    name = "read_resource"
    taken = {server.name_of(each.name) for each in offer.tools if name in each.name}
    while alias(server.name, name) in taken:
        name += "_"
    return alias(server.name, name)


class ReadResource(ServerTool):
    side_effects = False
    parameters = {
        "type": "object",
        "properties": {"uri": {"type": "string", "description": "A resource's URI, or a template that is filled in."}},
        "additionalProperties": False,
    }

    def __init__(self, server: "Server", offer: ServerOffer) -> None:
        super().__init__(server)
        self.name = reader_name(server, offer)
        self.description = f"Read a resource of the MCP server {server.name}. With no uri, list its resources."

    async def cache_version(self, arguments: Mapping[str, Any], ctx: ToolContext) -> str | None:
        return "" if arguments.get("uri") else None

    async def request(self, arguments: Mapping[str, Any], ctx: ToolContext) -> ToolResult:
        uri = arguments.get("uri")
        if not uri:
            return self._list(ctx)
        given: types.ReadResourceResult = await send_asking(
            self._server, self.name, ctx, lambda client, **answers: client.session.read_resource(uri, **answers)
        )
        contents = [as_json(each) for each in given.contents]
        result = await off_loop_if_heavy(contents, lambda: _as_text(given))
        result.mcp_content = {"contents": contents, **meta_of(given)}
        return result

    def _list(self, ctx: ToolContext) -> ToolResult:
        offer = self._server.offer_for(Viewer.of(ctx))
        listed = [*offer.resources, *offer.templates] if offer else []
        return ToolResult(data=[as_json(each, "uri", "uri_template", "name", "description") for each in listed])


class GetPrompt(ServerTool):
    """Only `/mcp` calls it. A prompt is for a person to choose, so no model is offered this."""

    side_effects = False
    parameters = {
        "type": "object",
        "properties": {"name": {"type": "string"}, "arguments": {"type": "object"}},
        "required": ["name", "arguments"],
    }

    def __init__(self, server: "Server") -> None:
        super().__init__(server)
        self.name = alias(server.name, "get_prompt")

    async def request(self, arguments: Mapping[str, Any], ctx: ToolContext) -> ToolResult:
        given: types.GetPromptResult = await send_asking(
            self._server,
            self.name,
            ctx,
            lambda client, **answers: client.session.get_prompt(arguments["name"], arguments["arguments"], **answers),
        )
        files = Files()
        text = "\n\n".join(files.as_text(each.content) for each in given.messages)
        original = as_json(given, "description", "messages") | meta_of(given)
        return ToolResult(data=text, attachments=files.attachments, mcp_content=original)


def _as_text(given: types.ReadResourceResult) -> ToolResult:
    """One text needs no heading."""
    if len(given.contents) == 1 and isinstance(given.contents[0], types.TextResourceContents):
        return ToolResult(data=given.contents[0].text)
    files = Files()
    texts = [files.as_text(types.EmbeddedResource(resource=each)) for each in given.contents]
    return ToolResult(data="\n\n".join(texts), attachments=files.attachments)
