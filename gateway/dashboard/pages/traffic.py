"""Requests, errors, latency and tokens over time, and the health of what the gateway depends on."""

import math
import time
from dataclasses import dataclass, replace
from datetime import datetime
from typing import Literal

from litestar import Response, get
from litestar.params import FromQuery

from gateway.api.ledger import span
from gateway.api.request import ApiRequest
from gateway.dashboard import figures
from gateway.dashboard.charts import Period, TimeChart
from gateway.dashboard.filters import as_input
from gateway.dashboard.health import HealthCheck
from gateway.dashboard.rendering import ledger_page
from gateway.errors import BadRequestError
from gateway.records.ledger import Ledger
from gateway.records.ledger.history import Figures, History, Label
from gateway.records.ledger.schema import DAY, PERIODS

By = Literal["key", "model", "upstream"]

_LABELS: dict[By, Label] = {"key": "key", "model": "model", "upstream": "name"}
_DAYS = {"7d": 7, "30d": 30}
_BUSIEST = 20
_MOST_FAILING = 50


@dataclass
class TrafficRow:
    name: str
    figures: Figures
    chart: TimeChart
    failures: dict[str, str]
    """The filter that finds its failed requests."""


@dataclass
class TrafficTable:
    rows: list[TrafficRow]
    left_out: int


@get("/traffic")
async def traffic_page(
    request: ApiRequest,
    period: FromQuery[str] = "15m",
    by: FromQuery[By] = "key",
    name: FromQuery[str | None] = None,
    since: FromQuery[str] = "",
    until: FromQuery[str] = "",
) -> Response[str]:
    """A request may try several upstreams, so whatever concerns an upstream counts tries."""
    health: HealthCheck = request.app.state["health"]
    zone = request.services.sessions.zone
    start, end = span(since, until, zone)
    history = await _history(request.services.ledger, period, start, end)
    shown = Period.of(history, zone)
    when = {"period": period}
    if start or end:
        when = {"since": since, "until": until}
    failures = {"failed": "true", "since": shown.since}
    if shown.until:
        failures["until"] = shown.until
    if name is not None:
        history = history.where(_LABELS[by], name)
        failures = _narrowed(failures, by, name)
        if by == "upstream":
            history = replace(history, kind="call")
    slots = await history.over_time()
    return await ledger_page(
        request,
        "traffic.html",
        period=shown,
        when=when,
        inputs={"since": as_input(start, zone), "until": as_input(end, zone)},
        periods=[*PERIODS, *_DAYS],
        days=request.services.ledger.settings.days,
        chosen={} if name is None else {"by": by, "name": name},
        total=Figures.sum(slots),
        failures=failures,
        charts=_charts(shown, slots),
        tables={label: await _table(history, label, shown.times, failures) for label in _LABELS},
        first_token=await replace(history, kind="first_token").by("name"),
        parts=await health.parts(),
    )


async def _history(ledger: Ledger, period: str, start: datetime | None, end: datetime | None) -> History:
    now = time.time()
    if start or end:
        return await ledger.range(start.timestamp() if start else -math.inf, end.timestamp() if end else math.inf)
    if period in _DAYS:
        return await ledger.range(now - _DAYS[period] * DAY, now)
    if period not in PERIODS:
        raise BadRequestError(f"period must be one of {', '.join([*PERIODS, *_DAYS])}.", param="period")
    return await ledger.history("request", period)


async def _table(history: History, by: By, times: list[str], failures: dict[str, str]) -> TrafficTable:
    """The busiest rows, and any others that have failures."""
    if by == "upstream":
        history = replace(history, kind="call")
    label = _LABELS[by]
    sums = await history.by(label)
    names = sorted(sums, key=lambda name: (-sums[name].total, name))
    failing = sorted((name for name in names[_BUSIEST:] if sums[name].failures), key=lambda name: -sums[name].failures)
    shown = names[:_BUSIEST] + failing[:_MOST_FAILING]
    slots = await history.where(label, *shown).counts_over_time(label)
    rows = [
        TrafficRow(name, sums[name], _requests_chart(times, slots[name]), _narrowed(failures, by, name))
        for name in shown
    ]
    return TrafficTable(rows, len(names) - len(shown))


def _narrowed(failures: dict[str, str], by: By, name: str) -> dict[str, str]:
    if by == "upstream":  # another try may have saved the request
        return {each: value for each, value in failures.items() if each != "failed"} | {"failed_upstream": name}
    return failures | {by: name or figures.NONE}


def _charts(period: Period, slots: list[Figures]) -> dict[str, TimeChart]:
    latency = {"p50": [slot.quantile(0.5) for slot in slots], "p95": [slot.quantile(0.95) for slot in slots]}
    tokens = {"Input": [slot.input_tokens for slot in slots], "Output": [slot.output_tokens for slot in slots]}
    return {
        "requests": _requests_chart(period.times, slots, period.ticks),
        "latency": TimeChart(period.times, latency, figures.duration, ticks=period.ticks),
        "tokens": TimeChart(period.times, tokens, bars=True, ticks=period.ticks),
    }


def _requests_chart(times: list[str], slots: list[Figures], ticks: list[str] | None = None) -> TimeChart:
    rows = {"OK": [slot.total - slot.failures for slot in slots], "Errors": [slot.failures for slot in slots]}
    return TimeChart(times, rows, bars=True, ticks=ticks)
