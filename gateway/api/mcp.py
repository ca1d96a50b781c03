"""The caller's permitted tools, as an MCP server on streamable HTTP.

Each request gets a server of its own, so nothing is kept between two, and any replica can answer.
"""

import asyncio
import sys
from collections.abc import MutableMapping
from importlib import import_module
from typing import Any

from litestar import Router, post
from litestar.params import FromQuery
from litestar.types import ASGIApp

from gateway.api.exchange import Exchange
from gateway.api.request import ApiRequest
from gateway.core.options import GatewayOptions
from gateway.dialects import sse
from gateway.errors import BadRequestError
from gateway.toolspec import in_thread

Message = MutableMapping[str, Any]

_SERVER = "gateway.api.mcp_server"


@post("/", status_code=200)
async def serve_mcp(request: ApiRequest, tool_search: FromQuery[bool] = False) -> ASGIApp:
    """Answer one MCP message. The headers for the session, the user, the tools and the format apply."""
    request.principal.require_unpinned()
    if not request.plain_headers.get("content-type", "").startswith("application/json"):
        raise BadRequestError("Content-Type must be application/json.", param="Content-Type", status=415)
    return _McpExchange(request, await request.read_json(), tool_search)


class _McpExchange(Exchange):
    """The SDK answers in JSON. A call that takes long, as for an approval, becomes a stream that is kept alive."""

    def __init__(self, request: ApiRequest, body: bytes, tool_search: bool) -> None:
        super().__init__(request, lambda _: self._answer())
        self._tool_search = tool_search
        self._unread: asyncio.Queue[Message] = asyncio.Queue()
        self._unread.put_nowait({"type": "http.request", "body": body})

    async def _answer(self) -> None:
        options = GatewayOptions()
        policy = await self._request.policy(options)
        if not hasattr(sys.modules.get(_SERVER), "answer"):  # absent, or still loading for another request
            await in_thread(lambda: import_module(_SERVER))  # loading the SDK would stall other requests for a second
        from gateway.api.mcp_server import ServedTools, answer

        if sse.CONTENT_TYPE in self._request.plain_headers.get("accept", ""):
            self.keep_alive = lambda: self.write(sse.KEEP_ALIVE)
        sent: list[Message] = []

        async def send(message: Message) -> None:
            sent.append(message)

        tools = ServedTools(self._services.executor, policy, options.format, self._tool_search)
        await answer(tools, dict(self._request.scope), self._unread.get, send)
        start, *parts = sent
        body = b"".join(part.get("body", b"") for part in parts)
        headers = {name.decode(): value.decode() for name, value in start["headers"] if name != b"content-length"}
        self.begin(start["status"], headers)
        await self.end(b"event: message\ndata: %b\n\n" % body if self._started else body)


router = Router("/mcp", route_handlers=[serve_mcp], tags=["mcp"])
