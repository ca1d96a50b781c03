"""A call and the cache: whether it may be answered from there, who shares its result, and what it ends.

Some calls show only as they run that nobody else may have their result.
"""

import json
from collections.abc import Awaitable, Callable
from time import perf_counter
from typing import Any

import httpx

from gateway.cache import Fetched, Read, ToolCallCache
from gateway.common.heavy import off_loop_if_heavy
from gateway.core.encoding import canonical
from gateway.errors import ScopedError
from gateway.executor.calls import ToolCall
from gateway.executor.registry import Listing
from gateway.executor.running import RunningCall
from gateway.formatters import plain
from gateway.tools.source import BUILT_IN
from gateway.toolspec import Freshness, Host, ToolResult

Run = Callable[[], Awaitable[ToolResult]]

_SHOWN_CHARS = 300


class _NotToShareError(ScopedError):
    """Ends a shared run with nothing stored. Callers who had joined it then make their own."""


def tags_ended_by(listing: Listing, arguments: dict[str, Any]) -> list[str]:
    if listing.tags.invalidates is not None:
        is_read_over_http = listing.side_effects and not listing.writes(arguments)
        return [] if is_read_over_http else listing.tags.ended_by(arguments)
    if not listing.writes(arguments):
        return []
    has_no_entries = listing.source is BUILT_IN and not (listing.cache or listing.tool.http_method(arguments))
    return [] if has_no_entries else listing.tags.ended_by(arguments)


def must_follow(reader: Listing, writer: Listing, arguments: dict[str, Any], written: dict[str, Any]) -> bool:
    """Whether a call could read what an earlier call of the same step writes."""
    if reader.writes(arguments) or not writer.writes(written):
        return False
    if writer.tool.calls_tools:
        return True
    if reader.source is BUILT_IN and writer.source is BUILT_IN:
        return reader is writer or reader.cache_scope == "session"  # which is so of those that read files
    tags = {reader.name, *reader.tags.of_entry(arguments)}
    return reader.source is writer.source or not tags.isdisjoint(writer.tags.ended_by(written))


class CachedCall:
    """One call's way through the cache."""

    def __init__(self, cache: ToolCallCache, running: RunningCall, listing: Listing, call: ToolCall, run: Run) -> None:
        self._cache = cache
        self._running = running
        self._listing = listing
        self._call = call
        self._run = run
        self._is_http_get = listing.obeys_replies(call.arguments)
        self._own: tuple[ToolResult, Freshness] | None = None
        """What the tool gave, once it has run."""

    async def answer(self, version: str | None, given: Any) -> Fetched:
        """`version` is the tool's own, and None keeps the call out of the cache. `given` are the caller's arguments."""
        if version is None:
            return Fetched(await self._run())
        if not (self._listing.cache or self._is_http_get):
            return Fetched(await self._watched())
        stamp = None
        while True:
            self._listing.per_user |= self._running.asked_for_credential  # as a hook may have
            read = await self._read(version)
            read.shown_arguments = lambda: self._shown(given)
            read.stamp = stamp
            try:
                return await self._cache.read(read, self._to_share(self._listing.per_user))
            except _NotToShareError:
                if self._own and self._running.is_one_off:
                    return Fetched(self._own[0])
                if self._own:
                    stamp = read.stamp

    def _to_share(self, was_per_user: bool) -> Callable[[Freshness], Awaitable[ToolResult]]:
        running = self._running

        async def run(freshness: Freshness) -> ToolResult:
            if self._own:
                result, earlier = self._own
                vars(freshness).update(vars(earlier))
                return result
            if self._is_http_get:
                running.freshness = freshness
            result = await self._run()
            if freshness.etag and running.masked(freshness.etag) != freshness.etag:
                freshness.etag = ""
            self._own = (result, freshness)
            self._listing.per_user |= running.asked_for_credential
            # A hit would skip the permissions and approvals of the tools that this call has called.
            if running.is_one_off or (running.asked_for_credential and not was_per_user):
                raise _NotToShareError
            return result

        return run

    async def _watched(self) -> ToolResult:
        started = perf_counter()
        result = await self._run()
        if result.success and self._listing.might_be_cached:
            seconds = perf_counter() - started
            read = Read(self._listing.name, self._call.arguments, self._running.site.policy.owner)
            digests = await off_loop_if_heavy([read.arguments, result.data], lambda: read.digests(result))
            self._cache.watch(*digests, seconds)
        return result

    async def _read(self, version: str) -> Read:
        listing = self._listing
        site = self._running.site
        policy = site.policy
        arguments = self._call.arguments
        read = Read(
            listing.name,
            arguments,
            version=version,
            ttl=listing.cache_ttl,
            tags=listing.tags.of_entry(arguments),
            key=policy.principal.key.name,
            user=policy.user,
            account=policy.principal.key.account,
            is_ahead=site.is_ahead,
            afresh=policy.reads_afresh,
            if_reply_allows=not listing.cache,
            is_write=bool(tags_ended_by(listing, arguments)),
        )
        if listing.per_user:
            read.version += f" {policy.owner} {await self._running.credentials_version()}"
        if listing.cache_scope == "session":
            session = policy.place.session
            read.scope = session.record.uid if session else policy.owner
            private = [policy.user, plain(policy.context), str(policy.workspace)]
            read.variant = canonical(private).decode()
        elif listing.cache_scope == "caller" or listing.per_user:
            read.scope = policy.owner
        elif listing.cache_scope == "key":
            read.scope = f"key:{read.account}"
        return read

    def _shown(self, arguments: Any) -> str:
        text = json.dumps(arguments, ensure_ascii=False, default=str)[: 20 * _SHOWN_CHARS]
        return self._running.masked(text)[:_SHOWN_CHARS]


def _has_broken_off(error: BaseException) -> bool:
    """A plugin's own client has given up on its request. The plugin may have raised another error from that one."""
    broken = (TimeoutError, ConnectionError, httpx.TransportError)
    return isinstance(error, broken) or isinstance(error.__cause__ or error.__context__, broken)


async def as_write(
    cache: ToolCallCache, tags: list[str], host: Host, within_limit: Callable[[Run], Awaitable[ToolResult]], work: Run
) -> ToolResult:
    """Run a tool between two endings of its tags. `within_limit` may give up on it, while it goes on."""
    async with cache.writing(tags) as write:

        async def tracked() -> ToolResult:
            try:
                result = await work()
            except Exception as error:
                write.may_go_on = host.may_go_on or _has_broken_off(error)
                raise
            write.may_go_on = host.may_go_on
            return result

        return await within_limit(tracked)
