"""Changing the cache's limits so that the change outlasts a restart. In Redis it does so by itself."""

from typing import Annotated

import msgspec
from msgspec import Meta, Struct

from gateway.cache import ToolCallCache
from gateway.config import CacheSettings
from gateway.store import Change, Store

OWNER = "cache-limits"


class CacheLimits(Struct, forbid_unknown_fields=True, omit_defaults=True):
    ttl: Annotated[float, Meta(ge=0, le=1e9)] | None = None
    """Seconds for which a result is kept, unless its tool has its own."""
    max_size: Annotated[int, Meta(ge=0, le=2**53)] | None = None
    """The most results to keep."""
    max_bytes: Annotated[int, Meta(ge=0, le=2**53)] | None = None
    """The most bytes of results to keep."""


async def apply(limits: CacheLimits, cache: ToolCallCache) -> None:
    if limits.ttl is not None:
        await cache.set_ttl(limits.ttl)
    if limits.max_size is not None:
        await cache.set_max_size(limits.max_size)
    if limits.max_bytes is not None:
        await cache.set_max_bytes(limits.max_bytes)


async def save(limits: CacheLimits, store: Store, configured: CacheSettings) -> None:
    """Each is saved with the value that the configuration has, so that a later change there wins."""
    change = Change(OWNER)
    for name, value in msgspec.to_builtins(limits).items():
        change.put(name, msgspec.json.encode([value, getattr(configured, name)]))
    await store.commit(change)


async def saved(store: Store, configured: CacheSettings) -> CacheLimits:
    limits = CacheLimits()
    async for record in store.records(OWNER, ""):
        value, replaced = msgspec.json.decode(record.value)
        if replaced == getattr(configured, record.name):
            setattr(limits, record.name, value)
        else:
            await store.commit(Change(OWNER).delete(record.name))
    return limits
