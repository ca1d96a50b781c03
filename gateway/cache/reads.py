"""A call that the cache may answer, and its result as an entry holds it."""

import hashlib
import json
from collections.abc import Callable, Mapping, Sequence
from typing import Any, NamedTuple

import msgspec

from gateway.cache.store import About, CacheEntry, Key, Label, digest
from gateway.formatters import plain
from gateway.toolspec import Attachment, ToolResult

_LONGEST_TTL = 1e9


class Read(msgspec.Struct):
    """A call that the cache may answer."""

    tool: str
    arguments: Mapping[str, Any]
    scope: str = ""
    """Who shares the entry."""
    version: str = ""
    variant: str = ""
    """What else tells it from others in its scope."""
    ttl: float | None = None
    tags: Sequence[str] = ()
    """Beside the tool's name."""
    key: str | None = None
    user: str | None = None
    account: str = ""
    """Those who would share the entry if its scope were `key`."""
    shown_arguments: Callable[[], str] = str
    """For an operator who looks at the entry."""
    is_ahead: bool = False
    """A prefetch: nobody has asked for it yet."""
    afresh: bool = False
    if_reply_allows: bool = False
    """It is cached only where its `Freshness` says so, and counts only then."""
    is_write: bool = False
    """Running it ends its own tags, so its stamp is taken afterwards."""
    stamp: int | None = None
    """Set by the cache. Keep it in a second try that reuses the result of the first."""

    def groups(self) -> list[str]:
        groups = [digest(self.tool), scope_group(self.scope)]
        if self.user:
            groups.append(user_group(self.key, self.user))
        return groups

    def digests(self, result: ToolResult) -> tuple[Key, str]:
        """For `ToolCallCache.watch`."""
        return key_of(self), digest_of(encode(result))


class Fetched(NamedTuple):
    result: ToolResult
    cached: bool = False
    prefetched: bool = False
    age: float = 0.0
    """Seconds since the result was stored."""


def key_of(read: Read) -> Key:
    return Key.of(read.tool, read.arguments, read.scope, read.version, read.variant)


def digest_of(payload: bytes) -> str:
    return hashlib.blake2b(payload, digest_size=8).hexdigest()


def scope_group(scope: str) -> str:
    return digest(f"\0scope {scope}")


def user_group(key: str | None, user: str) -> str:
    return digest(f"\0user {json.dumps([key, user])}")


def about_of(read: Read, key: Key, tags: list[str]) -> About:
    about = About(tool=key.tool, question=key.question, tags=tags, groups=read.groups(), prefetched=read.is_ahead)
    about.account = digest(read.account)
    about.label = json.dumps(Label(read.key, read.user, read.shown_arguments()))
    if read.ttl is not None:
        about.ttl = min(read.ttl, _LONGEST_TTL)
    return about


def label_of(about: About) -> Label:
    return Label(*json.loads(about.label))


def hit(entry: CacheEntry) -> Fetched:
    return Fetched(decode(entry.payload), True, entry.about.prefetched, entry.age)


# A payload is `[data]` for plain data, and `[data, success, error]` for a `ToolResult`. Any attachments, and
# an MCP server's blocks and HTTP headers follow those.


def encode(result: ToolResult) -> bytes:
    beside = [result.attachments, result.mcp_content, result.headers]
    if not any(beside):
        beside = []
    return msgspec.json.encode([result.data, result.success, result.error and plain(result.error), *beside])


def decode(payload: bytes) -> ToolResult:
    return result_of(*msgspec.json.decode(payload))


def result_of(
    data: Any,
    success: bool = True,
    error: str | None = None,
    attachments: Any = None,
    mcp_content: Any = None,
    headers: Any = None,
) -> ToolResult:
    attachments = msgspec.convert(attachments, list[Attachment]) if attachments else ()
    return ToolResult(success, data, error, attachments=attachments, mcp_content=mcp_content, headers=headers)
