"""Prometheus metrics."""

from collections.abc import Mapping
from contextlib import suppress
from typing import Any

from litestar import Response, Router, get

from gateway.api.budgets import uses_of_budgets
from gateway.api.request import ApiRequest, auditor_only
from gateway.errors import UnavailableError

_CONTENT_TYPE = "text/plain; version=0.0.4"


@get("/", media_type="text/plain")
async def read_metrics(request: ApiRequest) -> Response[str]:
    """Traffic, spend, tools, cache and upstreams, in Prometheus's text format. With Redis, of all the replicas."""
    from prometheus_client import generate_latest

    from gateway.records.prometheus import BudgetLeft, Snapshot

    services = request.services
    totals, worker = await services.metrics.read()
    cache: Mapping[str, Mapping[str, Any]] = {}
    if not worker:
        with suppress(UnavailableError):
            cache = (await services.cache.get_stats())["tools"]
    mcp_up = {server.name: server.connected for server in services.mcp.status()}
    redis_up = not worker if services.redis else None
    writer = services.ledger.writer
    snapshot = Snapshot(totals, worker, cache, redis_up, mcp_up, writer.waiting, writer.lost)
    if not worker:
        with suppress(UnavailableError):
            snapshot.pending_approvals = len(await services.approvals.pending())
            snapshot.budgets = [  # only the keys', since a person's name is no label
                BudgetLeft(use.key, use.budget.setting, use.budget.is_money, use.left)
                for use in await uses_of_budgets(services.access)
            ]
    return Response(generate_latest(snapshot).decode(), media_type=_CONTENT_TYPE)


router = Router("/metrics", route_handlers=[read_metrics], guards=[auditor_only], tags=["metrics"])
