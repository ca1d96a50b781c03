"""The front page: the cache of tool results, and beside it the providers' caches of prompts."""

from litestar import Response, get
from litestar.params import FromQuery

from gateway.api.request import ApiRequest
from gateway.dashboard import figures
from gateway.dashboard.charts import Period, TimeChart
from gateway.dashboard.rendering import ledger_page
from gateway.records.ledger.history import Figures


@get("/")
async def cache_page(request: ApiRequest, period: FromQuery[str] = "15m") -> Response[str]:
    services = request.services
    stats = await services.cache.get_stats()
    cacheable = [listing.name for listing in services.registry if listing.cache]
    history = (await services.ledger.history("tool", period)).where("name", *cacheable)
    rates = [slot.cached / slot.total if slot.total else None for slot in await history.over_time()]
    shown = Period.of(history, services.sessions.zone)
    chart = TimeChart(shown.times, {"Hit rate": rates}, figures.percent, top=1)
    calls = await services.ledger.history("call", period)
    slots = await calls.over_time()
    shares = [slot.cached / slot.input_tokens if slot.input_tokens else None for slot in slots]
    return await ledger_page(
        request,
        "cache.html",
        stats=stats,
        period=shown,
        chart=chart,
        cacheable=cacheable,
        prompts=Figures.sum(slots),
        prompts_chart=TimeChart(shown.times, {"Cached share": shares}, figures.percent, top=1),
        prompts_by_upstream=sorted(each for each in (await calls.by("name")).items() if each[1].input_tokens),
    )
