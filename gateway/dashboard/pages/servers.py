"""The MCP servers: how each is, and how its definitions have changed."""

from datetime import UTC, datetime

from litestar import Response, get

from gateway.api.mcp_admin import views_of
from gateway.api.request import ApiRequest
from gateway.dashboard.rendering import page


@get("/servers")
async def servers_page(request: ApiRequest) -> Response[str]:
    servers = await views_of(request.services)
    return await page(request, "servers.html", servers=servers, moment=lambda at: datetime.fromtimestamp(at, UTC))
