"""The dashboard: `pages` are rendered on the server, and the scripts in static/ keep them live.

A page only reads. To change something, its script calls the ordinary API, which is mounted here a second time, behind
the dashboard's guard (`access`), so that a browser's cookie reaches it. The `menu` says who sees what.
"""

import asyncio
from typing import Any

from litestar import Router, route
from litestar.types import ASGIApp

from gateway.api.request import ApiRequest
from gateway.api.services import Services

PREFIX = "toolway_prefix"
"""Where a request's scope keeps the path that the gateway is mounted at."""


@route(["/", "/{rest:path}"], http_method=["GET", "POST", "PUT", "PATCH", "DELETE"])
async def dashboard(request: ApiRequest) -> ASGIApp:
    """So many routes would slow every start-up, so their `app` is made at the first visit."""
    state = request.app.state
    if "dashboard" not in state:
        state.dashboard = asyncio.create_task(asyncio.to_thread(_create_app, request.services))
    scope: Any = request.scope
    scope[PREFIX] = scope.get("root_path", "")
    scope["root_path"] = ""  # it has been taken off the path already
    app: ASGIApp = await asyncio.shield(state.dashboard)
    return app


def _create_app(services: Services) -> ASGIApp:
    from gateway.dashboard.app import create_app

    return create_app(services)


router = Router("/dashboard", route_handlers=[dashboard], include_in_schema=False)
