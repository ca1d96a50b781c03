"""Prometheus metrics."""

from collections.abc import Mapping
from contextlib import suppress
from typing import Any

from litestar import Response, Router, get

from gateway.api.request import ApiRequest, auditor_only
from gateway.errors import UnavailableError

_CONTENT_TYPE = "text/plain; version=0.0.4"


@get("/", media_type="text/plain")
async def read_metrics(request: ApiRequest) -> Response[str]:
    """Requests, tokens, tools, cache and upstreams, in Prometheus's text format. With Redis, of all the replicas."""
    from prometheus_client import generate_latest

    from gateway.records.prometheus import Snapshot

    services = request.services
    totals, worker = await services.metrics.read()
    cache: Mapping[str, Mapping[str, Any]] = {}
    if not worker:
        with suppress(UnavailableError):
            cache = (await services.cache.get_stats())["tools"]
    mcp_up = {server.name: server.connected for server in services.mcp.status()}
    redis_up, writer = not worker if services.redis else None, services.ledger.writer
    snapshot = Snapshot(totals, worker, cache, redis_up, mcp_up, writer.waiting, writer.lost)
    return Response(generate_latest(snapshot).decode(), media_type=_CONTENT_TYPE)


router = Router("/metrics", route_handlers=[read_metrics], guards=[auditor_only], tags=["metrics"])
