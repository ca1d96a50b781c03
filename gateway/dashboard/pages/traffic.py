"""Requests, errors, latency and tokens over time, and the health of what the gateway depends on."""

from dataclasses import dataclass
from typing import Literal

from litestar import Response, get
from litestar.params import FromQuery

from gateway.api.request import ApiRequest
from gateway.dashboard import figures
from gateway.dashboard.charts import Chart, History
from gateway.dashboard.health import Health
from gateway.dashboard.rendering import page
from gateway.telemetry.activities import polls
from gateway.telemetry.series import Kind, Tally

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

    @classmethod
    def of(cls, history: History, label: Label = "key", name: str | None = None) -> "Slice":
        labels: dict[str, str] = {} if name is None else {label: name}
        requests, tokens = (history.of(kind, **labels) for kind in _SOURCES[label])
        return cls(name or "", requests, tokens)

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
    history = (await History.read(request.services, period)).only(lambda series: not polls(series.method, series.route))
    return await page(
        request,
        "traffic.html",
        history=history,
        chosen={} if name is None else {"by": by, "name": name},
        shown=Slice.of(history, by, name),
        breakdowns={label: _busiest(history, label) for label in _SOURCES},
        first_token={name: tally for (name,), tally in history.of("first_token").total().by("upstream").items()},
        parts=await health.parts(),
    )


def _busiest(history: History, label: Label) -> list[Slice]:
    tallies: dict[tuple[str, ...], Tally] = history.of(_SOURCES[label][0]).total().by(label)
    names = sorted(tallies, key=lambda name: -tallies[name].count)[:_MOST_ROWS]
    return [Slice.of(history, label, name) for (name,) in names]
