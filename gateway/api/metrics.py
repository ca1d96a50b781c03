"""Prometheus metrics."""

from collections.abc import Mapping
from contextlib import suppress
from typing import Any

from litestar import Response, Router, get

from gateway.api.request import ApiRequest, admin_only
from gateway.errors import UnavailableError
from gateway.telemetry.ledger import TOTALS

_CONTENT_TYPE = "text/plain; version=0.0.4"


@get("/", media_type="text/plain")
async def read_metrics(request: ApiRequest) -> Response[str]:
    """Requests, tokens, tools, cache and upstreams, in Prometheus's text format. With Redis, of all the replicas."""
    from prometheus_client import generate_latest

    from gateway.telemetry.prometheus import Snapshot

    services = request.services
    [totals], worker = await services.metrics.read([TOTALS])
    cache: Mapping[str, Mapping[str, Any]] = {}
    if not worker:
        with suppress(UnavailableError):
            cache = (await services.cache.get_stats())["tools"]
    mcp_up = {server.name: server.connected for server in services.mcp.status()}
    snapshot = Snapshot(totals, worker, cache, not worker if services.redis else None, mcp_up)
    return Response(generate_latest(snapshot).decode(), media_type=_CONTENT_TYPE)


router = Router("/metrics", route_handlers=[read_metrics], guards=[admin_only], tags=["metrics"])
