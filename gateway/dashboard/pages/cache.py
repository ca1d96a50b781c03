"""The front page: the cache of tool results, and beside it the providers' caches of prompts."""

from dataclasses import replace

from litestar import Response, get
from litestar.params import FromQuery

from gateway.api.request import ApiRequest
from gateway.cache.prompts import changes_in
from gateway.cache.stats import summarise
from gateway.dashboard import figures
from gateway.dashboard.cache_advice import advise, explain
from gateway.dashboard.charts import Period, TimeChart
from gateway.dashboard.rendering import ledger_page, page
from gateway.executor import Listing
from gateway.records.ledger.history import Figures

_MOST_ENTRIES = 100


@get("/")
async def cache_page(request: ApiRequest, period: FromQuery[str] = "15m") -> Response[str]:
    services = request.services
    limits, counts = await services.cache.report()
    stats = summarise(limits, counts)
    cacheable = [listing.name for listing in services.registry if listing.cache]
    history = (await services.ledger.history("tool", period)).where("name", *{*cacheable, *stats["tools"]})
    prefetches = replace(history, kind="prefetch")
    rates = list(map(_hit_rate, await history.over_time(), await prefetches.over_time()))
    shown = Period.of(history, services.sessions.zone)
    chart = TimeChart(shown.times, {"Hit rate": rates}, figures.percent, top=1)
    calls = await services.ledger.history("call", period)
    slots = await calls.over_time()
    shares = [slot.cached / slot.input_tokens if slot.input_tokens else None for slot in slots]
    return await ledger_page(
        request,
        "cache.html",
        stats=stats,
        scopes={listing.name: _scope_of(listing) for listing in services.registry},
        advice=advise(services.registry, counts, limits, services.engine.prefetcher.advice()),
        agents=[(changes, explain(changes)) for changes in changes_in(counts)],
        period=shown,
        chart=chart,
        cacheable=cacheable,
        prompts=Figures.sum(slots),
        prompts_chart=TimeChart(shown.times, {"Cached share": shares}, figures.percent, top=1),
        prompts_by_upstream=sorted(each for each in (await calls.by("name")).items() if each[1].input_tokens),
    )


def _hit_rate(calls: Figures, prefetches: Figures) -> float | None:
    """Of the calls that somebody asked for."""
    asked = calls.total - prefetches.total
    if asked <= 0:
        return None
    return (calls.cached - prefetches.cached) / asked


@get("/entries")
async def cache_entries_page(request: ApiRequest, tool: FromQuery[str]) -> Response[str]:
    entries = await request.services.cache.entries(tool, _MOST_ENTRIES)
    return await page(request, "cache_entries.html", name=tool, entries=entries, most=_MOST_ENTRIES)


def _scope_of(listing: Listing) -> str:
    if listing.per_user and listing.cache_scope != "session":
        return "caller"
    return listing.cache_scope
