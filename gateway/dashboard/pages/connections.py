"""A person's own sign-ins to MCP servers."""

from litestar import Response, get

from gateway.api.connections import connections_of
from gateway.api.request import ApiRequest
from gateway.dashboard.connecting import leading_away
from gateway.dashboard.rendering import page


@get("/connections")
async def connections_page(request: ApiRequest) -> Response[str]:
    principal = request.principal
    connections = await connections_of(request, principal.key.keeper, principal.name)
    return leading_away(await page(request, "connections.html", connections=connections, user=principal.name))
