"""Changing the cache's limits so that the change outlasts a restart. In Redis it does so by itself."""

from typing import Annotated

import msgspec
from msgspec import Meta, Struct

from gateway.cache import ToolCallCache
from gateway.config import CacheSettings
from gateway.store import Store
from gateway.session.records import FOR_EVER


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
    for name, value in msgspec.to_builtins(limits).items():
        await store.put_note(_note(name), msgspec.json.encode([value, getattr(configured, name)]), FOR_EVER)


async def saved(store: Store, configured: CacheSettings) -> CacheLimits:
    limits = CacheLimits()
    for name in CacheLimits.__struct_fields__:
        if note := await store.get_note(_note(name)):
            value, replaced = msgspec.json.decode(note)
            if replaced == getattr(configured, name):
                setattr(limits, name, value)
            else:
                await store.delete_note(_note(name))
    return limits


def _note(name: str) -> str:
    return f"cache-limit:1:{name}"
