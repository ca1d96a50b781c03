"""The cache's statistics and limits."""

from typing import Annotated

from litestar import Router, delete, get, patch
from litestar.params import FromQuery
from msgspec import Meta, Struct

from gateway.api.request import ApiRequest, admin_only
from gateway.cache.stats import CacheStats


class CacheLimits(Struct, forbid_unknown_fields=True):
    ttl: Annotated[float, Meta(ge=0, le=1e9)] | None = None
    max_size: Annotated[int, Meta(ge=0, le=2**53)] | None = None
    max_bytes: Annotated[int, Meta(ge=0, le=2**53)] | None = None


@get("/")
async def read_cache(request: ApiRequest) -> CacheStats:
    """Hits, misses, size and limits, overall and by tool."""
    return await request.services.cache.get_stats()


@patch("/", body=CacheLimits)
async def set_cache_limits(request: ApiRequest) -> CacheStats:
    """Change the limits that are given. A limit of 0 keeps nothing."""
    limits, cache = await request.parse(CacheLimits), request.services.cache
    if limits.ttl is not None:
        await cache.set_ttl(limits.ttl)
    if limits.max_size is not None:
        await cache.set_max_size(limits.max_size)
    if limits.max_bytes is not None:
        await cache.set_max_bytes(limits.max_bytes)
    return await cache.get_stats()


@delete("/", status_code=200)
async def clear_cache(request: ApiRequest, tool: FromQuery[str | None] = None) -> CacheStats:
    """Drop one tool's entries, or all."""
    await request.services.cache.clear(tool)
    return await request.services.cache.get_stats()


router = Router(
    "/api/cache", route_handlers=[read_cache, set_cache_limits, clear_cache], guards=[admin_only], tags=["cache"]
)
