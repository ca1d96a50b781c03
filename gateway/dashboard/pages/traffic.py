"""Requests, errors, latency and tokens over time, and the health of what the gateway depends on."""

from dataclasses import dataclass, replace
from typing import Literal

from litestar import Response, get
from litestar.params import FromQuery

from gateway.api.request import ApiRequest
from gateway.dashboard import figures
from gateway.dashboard.charts import Period, TimeChart
from gateway.dashboard.health import Health
from gateway.dashboard.rendering import ledger_page
from gateway.records.ledger.history import Figures, History, Label

By = Literal["key", "model", "upstream"]

_LABELS: dict[By, Label] = {"key": "key", "model": "model", "upstream": "name"}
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
) -> Response[str]:
    """A request may try several upstreams, so whatever concerns an upstream counts tries."""
    health: Health = request.app.state["health"]
    history = await request.services.ledger.history("request", period)
    shown = Period.of(history, request.services.sessions.zone)
    failures = {"failed": "true", "since": shown.since}
    if name is not None:
        history, failures = history.where(_LABELS[by], name), _narrowed(failures, by, name)
        if by == "upstream":
            history = replace(history, kind="call")
    slots = await history.over_time()
    return await ledger_page(
        request,
        "traffic.html",
        period=shown,
        chosen={} if name is None else {"by": by, "name": name},
        total=Figures.sum(slots),
        failures=failures,
        charts=_charts(shown.times, slots),
        tables={label: await _table(history, label, shown.times, failures) for label in _LABELS},
        first_token=await replace(history, kind="first_token").by("name"),
        parts=await health.parts(),
    )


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


def _charts(times: list[str], slots: list[Figures]) -> dict[str, TimeChart]:
    latency = {"p50": [slot.quantile(0.5) for slot in slots], "p95": [slot.quantile(0.95) for slot in slots]}
    tokens = {"Input": [slot.input_tokens for slot in slots], "Output": [slot.output_tokens for slot in slots]}
    return {
        "requests": _requests_chart(times, slots),
        "latency": TimeChart(times, latency, figures.duration),
        "tokens": TimeChart(times, tokens, bars=True),
    }


def _requests_chart(times: list[str], slots: list[Figures]) -> TimeChart:
    rows = {"OK": [slot.total - slot.failures for slot in slots], "Errors": [slot.failures for slot in slots]}
    return TimeChart(times, rows, bars=True)
