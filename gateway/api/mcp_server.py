"""The SDK's half of `/mcp`: our tools and results in MCP's terms. It is imported on first use."""

import asyncio
import base64
from dataclasses import dataclass, field
from importlib.metadata import version
from typing import Any
from urllib.parse import quote

from mcp import MCPError, types
from mcp.server import Server
from mcp.server.streamable_http_manager import StreamableHTTPSessionManager

from gateway.core.calls import Call
from gateway.errors import GatewayError
from gateway.executor import Listing, ToolExecutor
from gateway.executor.attachments import is_bytes
from gateway.executor.search import SearchTools
from gateway.identity import Policy
from gateway.toolspec import Attachment, Tool, ToolError

_VERSION = version("toolway")


async def answer(tools: "ServedTools", scope: Any, receive: Any, send: Any) -> None:
    """Serve one ASGI request, whose caller, origin and size have been checked."""
    async with tools.tasks:
        server: Server[Any] = Server(
            "toolway",
            version=_VERSION,
            on_list_tools=tools.list,
            on_call_tool=tools.call,
            get_tool_input_schema=lambda _: None,  # else each call lists every tool, for headers that we never read
        )
        manager = StreamableHTTPSessionManager(
            server, json_response=True, stateless=True, max_request_body_size=tools.executor.limits.body_bytes
        )
        async with manager.run():
            await manager.handle_request(scope, receive, send)


@dataclass
class ServedTools:
    executor: ToolExecutor
    policy: Policy
    output_format: str | None
    by_search: bool
    tasks: asyncio.TaskGroup = field(default_factory=asyncio.TaskGroup)

    async def list(self, _ctx: object, _params: object) -> types.ListToolsResult:
        if search := await self._search():
            return types.ListToolsResult(tools=[_described(search, False), _described(search.call_tool, True)])
        await self.executor.discover(self.policy)
        permitted = self.executor.permitted(self.policy)
        return types.ListToolsResult(tools=[_described(each.tool, each.side_effects) for each in permitted])

    async def call(self, _ctx: object, params: types.CallToolRequestParams) -> types.CallToolResult:
        # The SDK cancels its tasks again and again until they end, so a call that must finish would spin in one.
        outcome = await asyncio.shield(self.tasks.create_task(self._run(params.name, params.arguments or {})))
        if isinstance(outcome, MCPError):
            raise outcome
        return outcome

    async def _search(self) -> SearchTools | None:
        if not self.by_search:
            return None
        executor, policy = self.executor, self.policy
        await executor.discover(policy)
        is_taken = executor.tools_of(policy).__contains__
        return SearchTools(executor.search(policy), executor.permitted(policy), policy.allows, is_taken)

    async def _run(self, name: str, arguments: dict[str, Any]) -> types.CallToolResult | MCPError:
        if not (search := await self._search()):
            return await self._run_registered(name, arguments)
        meant = search.call_tool.unwrapped(Call("", name, "", arguments))
        if meant.arguments is None:
            return _text("The arguments are not a JSON object, so nothing ran.", is_error=True)
        own = next((each for each in (search, search.call_tool) if each.name == meant.name), None)
        if own is None:
            return await self._run_registered(meant.name, meant.arguments)
        try:
            return _text(await own.execute(**Listing(own).schema.check(meant.arguments)))
        except ToolError as error:
            return _text(str(error), is_error=True)

    async def _run_registered(self, name: str, arguments: dict[str, Any]) -> types.CallToolResult | MCPError:
        try:
            outcome = await self.executor.call(self.policy, name, arguments, self.output_format)
        except GatewayError as error:
            if error.code == "tool_not_found":
                how = self.executor.registry.how_to_enable(name)
                return MCPError(types.INVALID_PARAMS, f"Unknown tool: {name[:100]}" + (f". {how}" if how else ""))
            return _text(error.message, is_error=True)
        result, text = outcome.result, outcome.formatted
        plain = result.data if result.success else result.error if result.data is None else None
        fits = isinstance(plain, str) and len(plain) <= self.executor.limits.result_chars
        if self.output_format is None and fits and not is_bytes(result):
            text = str(plain)  # MCP has text of its own, so it need not be quoted as JSON
        blocks = [types.TextContent(text=text), *(_block(each) for each in result.attachments if each.data)]
        return types.CallToolResult.model_validate(
            {
                "content": result.mcp_content or blocks,
                "structuredContent": result.data if result.success and isinstance(result.data, dict) else None,
                "isError": not result.success,
            }
        )


def _text(text: str, *, is_error: bool = False) -> types.CallToolResult:
    return types.CallToolResult(content=[types.TextContent(text=text)], is_error=is_error)


def _block(attachment: Attachment) -> types.ContentBlock:
    data, media_type = base64.b64encode(attachment.data or b"").decode(), attachment.media_type or ""
    if media_type.startswith("image/"):
        return types.ImageContent(data=data, mime_type=media_type)
    if media_type.startswith("audio/"):
        return types.AudioContent(data=data, mime_type=media_type)
    uri = f"workspace:///{quote(attachment.path or '')}"
    return types.EmbeddedResource(resource=types.BlobResourceContents(uri=uri, blob=data, mime_type=media_type))


def _described(tool: Tool, has_side_effects: bool) -> types.Tool:
    return types.Tool(
        name=tool.name,
        description=tool.description,
        input_schema={**tool.parameters, "type": "object"},
        annotations=types.ToolAnnotations(read_only_hint=not has_side_effects),
    )
