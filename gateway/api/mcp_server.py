"""The SDK's half of `/mcp`: our tools and results in MCP's terms. It is imported on first use."""

import asyncio
from dataclasses import dataclass
from importlib.metadata import version
from typing import Any

from mcp import types
from mcp.server import Server
from mcp.server.streamable_http_manager import StreamableHTTPSessionManager

from gateway.access import Grant
from gateway.errors import GatewayError
from gateway.executor import Listing, ToolExecutor

_VERSION = version("toolway")


async def answer(
    executor: ToolExecutor, grant: Grant, output_format: str | None, scope: Any, receive: Any, send: Any
) -> None:
    """Serve one ASGI request, whose caller, origin and size have been checked."""
    async with asyncio.TaskGroup() as tasks:
        tools = _Tools(executor, grant, output_format, tasks)
        server: Server[Any] = Server(
            "toolway",
            version=_VERSION,
            on_list_tools=tools.list,
            on_call_tool=tools.call,
            get_tool_input_schema=lambda _: None,  # else each call lists every tool, for headers that we never read
        )
        manager = StreamableHTTPSessionManager(
            server, json_response=True, stateless=True, max_request_body_size=executor.limits.body_bytes
        )
        async with manager.run():
            await manager.handle_request(scope, receive, send)


@dataclass
class _Tools:
    executor: ToolExecutor
    grant: Grant
    output_format: str | None
    tasks: asyncio.TaskGroup

    async def list(self, _ctx: object, _params: object) -> types.ListToolsResult:
        return types.ListToolsResult(tools=[_described(listing) for listing in self.executor.permitted(self.grant)])

    async def call(self, _ctx: object, params: types.CallToolRequestParams) -> types.CallToolResult:
        # The SDK cancels its tasks again and again until they end, so a call that must finish would spin in one.
        return await asyncio.shield(self.tasks.create_task(self._run(params.name, params.arguments or {})))

    async def _run(self, name: str, arguments: dict[str, Any]) -> types.CallToolResult:
        try:
            outcome = await self.executor.call(self.grant, name, arguments, self.output_format)
        except GatewayError as error:
            return types.CallToolResult(content=[types.TextContent(text=error.message)], is_error=True)
        result, text = outcome.result, outcome.formatted
        plain = result.data if result.success else result.error if result.data is None else None
        if self.output_format is None and isinstance(plain, str) and len(plain) <= self.executor.limits.result_chars:
            text = plain  # MCP has text of its own, so it need not be quoted as JSON
        return types.CallToolResult(
            content=[types.TextContent(text=text)],
            structured_content=result.data if result.success and isinstance(result.data, dict) else None,
            is_error=not result.success,
        )


def _described(listing: Listing) -> types.Tool:
    return types.Tool(
        name=listing.name,
        description=listing.tool.description,
        input_schema={**listing.tool.parameters, "type": "object"},
        annotations=types.ToolAnnotations(read_only_hint=not listing.side_effects),
    )
