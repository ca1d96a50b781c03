"""Prometheus metrics."""

from collections.abc import Mapping
from contextlib import suppress
from typing import TYPE_CHECKING, Any

from litestar import Response, Router, get

from gateway.api.request import ApiRequest, auditor_only
from gateway.errors import UnavailableError
from gateway.identity import Access
from gateway.identity.budgets import budgets_of_key

if TYPE_CHECKING:
    from gateway.records.prometheus import BudgetLeft

_CONTENT_TYPE = "text/plain; version=0.0.4"


@get("/", media_type="text/plain")
async def read_metrics(request: ApiRequest) -> Response[str]:
    """Traffic, spend, tools, cache and upstreams, in Prometheus's text format. With Redis, of all the replicas."""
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
    if not worker:
        with suppress(UnavailableError):
            snapshot.pending_approvals = len(await services.approvals.pending())
            snapshot.budgets = await _budgets_left(services.access)
    return Response(generate_latest(snapshot).decode(), media_type=_CONTENT_TYPE)


async def _budgets_left(access: Access) -> list["BudgetLeft"]:
    """Of the keys. People have theirs each, and a name is no label."""
    from gateway.records.prometheus import BudgetLeft

    found = []
    for key in access.keyring.all():
        for budget in budgets_of_key(key):
            left = max(budget.limit - await access.meter.spent(budget), 0)
            amount = budget.in_dollars(left) if budget.is_money else left
            found.append(BudgetLeft(key.name, budget.setting, budget.is_money, amount))
    return found


router = Router("/metrics", route_handlers=[read_metrics], guards=[auditor_only], tags=["metrics"])
