"""The front page: the cache."""

from litestar import Response, get
from litestar.params import FromQuery

from gateway.api.request import ApiRequest
from gateway.dashboard import figures
from gateway.dashboard.charts import Chart, History
from gateway.dashboard.rendering import page


@get("/")
async def cache_page(request: ApiRequest, period: FromQuery[str] = "15m") -> Response[str]:
    services = request.services
    stats = await services.cache.get_stats()
    cacheable = [listing.name for listing in services.registry if listing.cache]
    history = (await History.read(services, period)).of("tool").only(lambda series: series.tool in cacheable)
    rates = [slot.counted("cached") / slot.count if slot.count else None for slot in history.slots()]
    chart = Chart(history.times, {"Hit rate": rates}, figures.percent, top=1)
    return await page(request, "cache.html", stats=stats, history=history, chart=chart, cacheable=cacheable)
