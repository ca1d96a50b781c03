"""Requests, errors, latency and tokens over time, and the health of what the gateway depends on."""

import asyncio
from dataclasses import dataclass
from typing import Any, Literal

from litestar import Response, get
from litestar.params import FromQuery

from gateway.api.request import ApiRequest
from gateway.dashboard import figures
from gateway.dashboard.charts import Chart, History
from gateway.dashboard.health import Health
from gateway.dashboard.rendering import page
from gateway.telemetry.activities import polls
from gateway.telemetry.series import Kind

Label = Literal["key", "model", "upstream"]

_SOURCES: dict[Label, tuple[Kind, Kind]] = {
    "key": ("request", "model"),
    "model": ("turn", "turn"),
    "upstream": ("model", "model"),
}
"""What counts as a request under each label, and what has its tokens."""
_MOST_ROWS = 20


@dataclass
class Slice:
    """The traffic of one key, model or upstream, or all of it."""

    name: str
    requests: History
    tokens: History

    def requests_chart(self) -> Chart:
        slots = self.requests.slots()
        rows = {"OK": [slot.count - slot.failures for slot in slots], "Errors": [slot.failures for slot in slots]}
        return Chart(self.requests.times, rows, bars=True)

    def latency_chart(self) -> Chart:
        slots = self.requests.slots()
        rows = {"p50": [slot.quantile(0.5) for slot in slots], "p95": [slot.quantile(0.95) for slot in slots]}
        return Chart(self.requests.times, rows, figures.duration)

    def tokens_chart(self) -> Chart:
        slots = self.tokens.slots()
        rows = {"Input": [slot.input_tokens for slot in slots], "Output": [slot.output_tokens for slot in slots]}
        return Chart(self.tokens.times, rows, bars=True)


@get("/traffic")
async def traffic_page(
    request: ApiRequest,
    period: FromQuery[str] = "15m",
    by: FromQuery[Label] = "key",
    name: FromQuery[str | None] = None,
) -> Response[str]:
    health: Health = request.app.state["health"]
    history = await History.read(request.services, period)
    analysis = await asyncio.to_thread(_analyse, history, by, name)
    chosen = {} if name is None else {"by": by, "name": name}
    return await page(request, "traffic.html", history=history, chosen=chosen, parts=await health.parts(), **analysis)


def _analyse(history: History, by: Label, chosen: str | None) -> dict[str, Any]:
    kinds = history.by("kind")
    kinds["request"] = kinds["request"].only(lambda series: not polls(series.method, series.route))
    shown, breakdowns = Slice("", kinds["request"], kinds["model"]), {}
    for label, sources in _SOURCES.items():
        requests, tokens = (kinds[kind].by(label) for kind in sources)
        busiest = sorted(requests, key=lambda name: (-requests[name].total().count, name))[:_MOST_ROWS]
        breakdowns[label] = [Slice(name, requests[name], tokens[name]) for name in busiest]
        if label == by and chosen is not None:
            shown = Slice(chosen, requests[chosen], tokens[chosen])
    return {"shown": shown, "breakdowns": breakdowns, "first_token": kinds["first_token"].by("upstream")}
