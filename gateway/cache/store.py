"""What the cache asks of the place that keeps its entries."""

import hashlib
import json
from collections import Counter
from collections.abc import Mapping
from typing import Any, Literal, NamedTuple, Protocol, TypedDict

from gateway.formatters import plain

LimitName = Literal["ttl", "max_size", "max_bytes"]

Counts = dict[str, Counter[str]]
"""For each tool: `hits`, `misses`, `evictions`, `size`, `bytes` and `saved_us`."""

# Unlike msgspec, this tells NaN from null, and takes any string.
_CANONICAL = json.JSONEncoder(sort_keys=True, default=lambda value: {f"\0{type(value).__name__}": plain(value)})


class Limits(TypedDict):
    ttl: float
    """Seconds for which a result is kept, unless its tool has its own."""
    max_size: int
    """The most results that are kept."""
    max_bytes: int
    """The most bytes of results that are kept."""


class Key(NamedTuple):
    """Arguments and scopes can be long or private, so only their digests are kept."""

    tool: str
    scope: str
    call: str

    @classmethod
    def of(cls, tool: str, parameters: Mapping[str, Any], scope: str, version: str = "") -> "Key":
        return cls(tool, digest(scope), digest(_CANONICAL.encode([tool, version, dict(parameters)])))


class CacheEntry(NamedTuple):
    payload: bytes
    cost_us: int
    """How long the call took, which each hit saves."""


class CacheStore(Protocol):
    """`get`, `put` and `count` never fail. The others raise `UnavailableError` if the store is down."""

    async def get(self, key: Key) -> CacheEntry | None:
        """Also counts the hit or the miss."""

    async def put(self, key: Key, entry: CacheEntry, ttl: float | None) -> None: ...

    async def count(self, tool: str, *, hits: int = 0, misses: int = 0, saved_us: int = 0) -> None:
        """Add calls that were answered without a `get` of their own."""

    async def clear(self, tool: str | None) -> None: ...

    async def forget(self, scope: str) -> None: ...

    async def set_limit(self, name: LimitName, value: float) -> None: ...

    async def report(self) -> tuple[Limits, Counts]: ...


def digest(text: str) -> str:
    return hashlib.blake2b(text.encode(errors="surrogatepass"), digest_size=16).hexdigest()
