"""The cache's statistics, limits and entries."""

from typing import Annotated

import msgspec
from litestar import Router, delete, get, patch
from litestar.params import FromPath, FromQuery, QueryParameter

from gateway.api import cache_limits
from gateway.api.cache_limits import CacheLimits
from gateway.api.request import ApiRequest, admin_only
from gateway.cache.calls import ShownEntry
from gateway.cache.stats import CacheStats
from gateway.errors import BadRequestError, NotFoundError


class CacheEntries(msgspec.Struct):
    entries: list[ShownEntry]
    """The newest first."""


@get("/")
async def read_cache(request: ApiRequest) -> CacheStats:
    """Hits, misses, size and limits, overall and by tool."""
    return await request.services.cache.get_stats()


@patch("/", body=CacheLimits)
async def set_cache_limits(request: ApiRequest) -> CacheStats:
    """Change the limits that are given, until the configuration changes them. A limit of 0 keeps nothing."""
    limits = await request.parse(CacheLimits)
    services = request.services
    request.activity.change = msgspec.to_builtins(limits)
    if not services.redis:
        await cache_limits.save(limits, services.store, services.config.cache)
    await cache_limits.apply(limits, services.cache)
    return await services.cache.get_stats()


@delete("/", status_code=200)
async def clear_cache(
    request: ApiRequest, tool: FromQuery[str | None] = None, tag: FromQuery[str | None] = None
) -> CacheStats:
    """End the entries that have a tag, such as `order:17`; or drop one tool's; or, with neither, all."""
    cache = request.services.cache
    if tag is None:
        await cache.clear(tool)
    elif tool is None:
        await cache.invalidate(tag)
    else:
        raise BadRequestError("Give either tool or tag. A tool's name is a tag of all its entries.", param="tag")
    return await cache.get_stats()


@get("/entries")
async def list_cache_entries(
    request: ApiRequest, tool: Annotated[str, QueryParameter(description="The tool's name.")]
) -> CacheEntries:
    """Up to 100 of a tool's entries."""
    return CacheEntries(await request.services.cache.entries(tool))


@delete("/entries/{entry_id:str}", status_code=200)
async def end_cache_entry(request: ApiRequest, entry_id: FromPath[str]) -> CacheStats:
    """End one entry."""
    if not await request.services.cache.remove(entry_id):
        raise NotFoundError("There is no such entry in the cache. It may have expired.")
    return await request.services.cache.get_stats()


router = Router(
    "/api/cache",
    route_handlers=[read_cache, set_cache_limits, clear_cache, list_cache_entries, end_cache_entry],
    guards=[admin_only],
    tags=["cache"],
)
