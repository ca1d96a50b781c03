"""Money and tokens by day, by key, user, model, role and agent, and how much of each budget is gone."""

from collections import defaultdict
from dataclasses import dataclass, replace
from datetime import UTC, date, datetime, time, timedelta
from typing import Literal

from litestar import Response, get
from litestar.params import FromQuery

from gateway.api.budgets import used_up, uses_of_budgets
from gateway.api.request import ApiRequest
from gateway.dashboard import figures
from gateway.dashboard.charts import TimeChart
from gateway.dashboard.rendering import ledger_page
from gateway.records.ledger.schema import TOTAL_SUMS
from gateway.records.ledger.usage import Share, UsageQuery, UsageRow

By = Literal["key", "user", "model", "role", "agent"]
Span = Literal["7d", "30d", "90d"]

_CHARTED = 4
_MOST_ROWS = 50


@dataclass
class SpendTable:
    lines: list[tuple[UsageRow | Share, str]]
    """Each with its cost. If some are left out, the last line is their sum."""
    left_out: int
    total: Share
    total_cost: str


@get("/spend")
async def spend_page(
    request: ApiRequest, period: FromQuery[Span] = "30d", by: FromQuery[By] = "key", key: FromQuery[str] = ""
) -> Response[str]:
    ledger = request.services.ledger
    today = datetime.now(UTC).date()
    days = [today - timedelta(days=ago) for ago in reversed(range(int(period.removesuffix("d"))))]
    query = UsageQuery(since=datetime.combine(days[0], time(), UTC), key=key or None)
    rows = await ledger.usage(replace(query, group_by=[by]))
    rows.sort(key=lambda row: (-(row.usd or 0), -row.input_tokens - row.output_tokens))
    daily = await ledger.usage(replace(query, group_by=["day"]))
    charted = [getattr(row, by) or "" for row in rows[:_CHARTED] if row.usd]
    parts = await ledger.usage(replace(query, group_by=["day", by], only=(by, charted))) if charted else []
    tokens = {
        "Input": _over(days, {row.day: row.input_tokens for row in daily}),
        "Output": _over(days, {row.day: row.output_tokens for row in daily}),
    }
    times = [day.strftime("%b %d") for day in days]
    budgets = await uses_of_budgets(request.services.access, key)
    return await ledger_page(
        request,
        "spend.html",
        query={"period": period, "by": by} | ({"key": key} if key else {}),
        since=days[0],
        table=_table(rows),
        daily=daily,
        usd=sum(row.usd or 0 for row in daily) if any(row.usd is not None for row in daily) else None,
        today=next((row.usd for row in daily if row.day == today), None),
        money=TimeChart(times, _money(days, daily, parts, by, charted), figures.money, bars=True, least=0.0005),
        tokens=TimeChart(times, tokens, bars=True),
        budgets=budgets,
        used_up=used_up(budgets),
    )


def _table(rows: list[UsageRow]) -> SpendTable:
    left_out = rows[_MOST_ROWS:]
    lines: list[UsageRow | Share] = [*rows[:_MOST_ROWS]]
    if left_out:
        lines.append(_sum_of(left_out))
    costs, total_cost = figures.column_of_money([line.usd for line in lines])
    return SpendTable(list(zip(lines, costs, strict=True)), len(left_out), _sum_of(rows), total_cost)


def _sum_of(rows: list[UsageRow]) -> Share:
    total = Share()
    for row in rows:
        total.add(Share(*(getattr(row, name) for name in TOTAL_SUMS)))
    return total


def _money(
    days: list[date], daily: list[UsageRow], parts: list[UsageRow], by: By, charted: list[str]
) -> dict[str, list[float]]:
    """A row for each of the biggest spenders, and one for all the others."""
    spent = defaultdict[str, dict[object, float]](dict)
    rest: dict[object, float] = {row.day: row.usd or 0 for row in daily}
    for row in parts:
        spent[getattr(row, by) or ""][row.day] = row.usd or 0
        rest[row.day] = round(rest.get(row.day, 0) - (row.usd or 0), 9)
    rows = {name or figures.NONE: _over(days, spent[name]) for name in charted}
    if any(rest.values()) or not rows:
        rows["(others)"] = _over(days, rest)
    return rows


def _over(days: list[date], values: dict[object, float]) -> list[float]:
    return [max(values.get(day, 0), 0) for day in days]
