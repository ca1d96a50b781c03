"""The operator's view of the MCP servers: how each is, and how its definitions have changed."""

from typing import Annotated

import msgspec
from litestar import Router, get, post
from litestar.params import PathParameter
from msgspec import Struct

from gateway.api.request import ApiRequest, admin_only
from gateway.api.services import Services
from gateway.executor.definitions import DefinitionChange
from gateway.tools.mcp import McpStatus

_MOST_ACCEPTED_SHOWN = 50


class McpServerView(McpStatus, frozen=True, kw_only=True):
    pin: bool
    """Whether a new or changed definition is withheld until it is accepted."""
    oauth: bool
    """Whether each user signs in to it."""
    changes: list[DefinitionChange]
    """All that are withheld, and then the latest 50 others."""


class McpServerList(Struct):
    servers: list[McpServerView]
    """In the configuration's order."""


class Acceptance(Struct, forbid_unknown_fields=True):
    ids: list[str] | None = None
    """The changes that you have read. By default, all that are withheld."""


class Accepted(Struct):
    accepted: list[DefinitionChange]
    """They are offered from now on, by every replica."""


@get("/")
async def list_mcp_servers(request: ApiRequest) -> McpServerList:
    """Each server's state in this worker, and the definitions that have changed, as diffs."""
    return McpServerList(await views_of(request.services))


@post("/{name:str}/accept", status_code=200, body=Acceptance)
async def accept_definitions(
    request: ApiRequest, name: Annotated[str, PathParameter(description="The server's name under `mcp_servers`.")]
) -> Accepted:
    """Offer the new and changed definitions that `pin` has withheld."""
    services = request.services
    server = services.mcp.named(name)
    asked = await request.parse(Acceptance)
    accepted = await services.definitions[name].accept(asked.ids)
    request.activity.change = {"accepted": [{"tool": each.tool, "id": each.id} for each in accepted]}
    await server.catalog.settle()
    return Accepted(accepted)


async def views_of(services: Services) -> list[McpServerView]:
    views = []
    for status in services.mcp.status():
        settings = services.mcp.named(status.name).settings
        changes = await services.definitions[status.name].changes()
        shown = sum(change.withheld for change in changes) + _MOST_ACCEPTED_SHOWN
        fields = msgspec.structs.asdict(status)
        fields["error"] = status.error and services.secrets.redact(status.error)
        views.append(McpServerView(**fields, pin=settings.pin, oauth=bool(settings.oauth), changes=changes[:shown]))
    return views


router = Router(
    "/api/mcp-servers", route_handlers=[list_mcp_servers, accept_definitions], guards=[admin_only], tags=["mcp"]
)
