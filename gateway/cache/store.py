"""What the cache asks of the place that keeps its entries."""

import hashlib
import json
from collections import Counter
from collections.abc import Mapping, Sequence
from typing import Any, Literal, NamedTuple, Protocol, TypedDict

from msgspec import Struct

from gateway.formatters import plain

LimitName = Literal["ttl", "max_size", "max_bytes"]
MissReason = Literal["new", "scope", "expired", "evicted", "invalidated"]

Counts = dict[str, Counter[str]]
"""For each tool: `size`, `bytes`, and whatever has been counted, such as `hits`."""

NO_STAMP = -1
"""Of a read that began while a write held one of its tags, or while the store was away. It is never current."""
REVALIDATE_SECONDS = 3600
"""An entry with an ETag is kept this long after its TTL."""
MOST_TAGS = 50_000
"""Endings that are remembered. When the oldest is forgotten, all entries from before it end."""
MOST_TRACES = 20_000
"""Calls of which digests outlive the entry, to say why the next one misses."""

# Unlike msgspec, this tells NaN from null, and takes any string.
_CANONICAL = json.JSONEncoder(sort_keys=True, default=lambda value: {f"\0{type(value).__name__}": plain(value)})


class CacheBounds(TypedDict):
    ttl: float
    """Seconds for which a result is kept, unless its tool has its own."""
    max_size: int
    """The most results that are kept."""
    max_bytes: int
    """The most bytes of results that are kept."""


class Key(NamedTuple):
    """Arguments and scopes can be long or private, so this has only their digests."""

    tool: str
    question: str
    """Of the tool, its version and its arguments. It is the same in every scope."""
    id: str

    @classmethod
    def of(cls, tool: str, parameters: Mapping[str, Any], scope: str, version: str = "", variant: str = "") -> "Key":
        question = digest(_CANONICAL.encode([tool, version, dict(parameters)]))
        return cls(tool, question, digest(f"{question}{len(scope)} {scope}{variant}"))


class About(Struct, kw_only=True, omit_defaults=True):
    """All of an entry but its result."""

    tool: str
    question: str
    tags: list[str]
    """Digests. The ending of any of them ends the entry."""
    groups: list[str]
    """Those of the tags by which it can be found: its tool's, its scope's and its user's."""
    result_digest: str = ""
    cost_us: int = 0
    """How long the call took, which each hit saves."""
    ttl: float | None = None
    """In place of the cache's own."""
    fresh_for: float | None = None
    """Seconds, where the reply has a limit of its own."""
    etag: str = ""
    prefetched: bool = False
    hits: int = 0
    account: str = ""
    """A digest."""
    label: str = ""
    """For an operator, as JSON: a `Label`."""


class Label(NamedTuple):
    key: str | None = None
    user: str | None = None
    arguments: str = ""
    """The beginning of their JSON, with no secrets."""


class CacheEntry(NamedTuple):
    about: About
    payload: bytes
    age: float = 0.0


class Lookup(NamedTuple):
    stamp: int
    miss: MissReason | None = None
    entry: CacheEntry | None = None
    """With a miss, it is one that has expired and can be revalidated."""
    earlier_digest: str = ""
    """Of the result that has expired."""
    neighbour: About | None = None
    """The entry of another scope that answers the same question."""


class Listed(NamedTuple):
    id: str
    entry: CacheEntry
    """With only the beginning of its payload."""
    size: int


class CacheStore(Protocol):
    """Only `drop`, `remove`, `entries`, `set_limit` and `report` can fail, with `UnavailableError`."""

    async def get(self, key: Key, tags: Sequence[str], *, is_use: bool, afresh: bool) -> Lookup:
        """`is_use` counts a hit, though no miss. `afresh` ends the entry first."""

    async def is_current(self, tags: Sequence[str], stamp: int) -> bool:
        """Whether none of the tags has ended since that stamp."""

    async def put(self, key: Key, about: About, payload: bytes, stamp: int | None) -> None:
        """Nothing is stored unless the stamp is current. None stands for this moment."""

    async def end(self, tags: Sequence[str], holder: str = "", seconds: float = 0) -> None:
        """End the tags, and set how much longer `holder` holds them.

        If the store is away, all its entries end before it next serves this process.
        """

    async def end_for_all(self, tags: Sequence[str], holder: str = "", seconds: float = 0) -> None:
        """The same, but it returns only once no process can be served an older entry, and is never cut short."""

    def count(self, tool: str, amounts: Mapping[str, int]) -> None:
        """Other processes see it after the next call of any other method."""

    async def flush(self) -> None:
        """Let them see it now."""

    async def drop(self, group: str | None) -> None:
        """End the entries of a group, or all, and remove what they hold."""

    async def remove(self, entry_id: str) -> bool: ...

    async def entries(self, group: str, most: int, payload_bytes: int) -> list[Listed]: ...

    async def set_limit(self, name: LimitName, value: float) -> None: ...

    async def report(self) -> tuple[CacheBounds, Counts]: ...


def digest(text: str) -> str:
    return hashlib.blake2b(text.encode(errors="surrogatepass"), digest_size=16).hexdigest()
