"""Who shares a cached result. Some calls show only as they run that nobody else may have theirs."""

from collections.abc import Awaitable, Callable

import msgspec

from gateway.cache import ToolCallCache
from gateway.errors import ScopedError
from gateway.executor.calls import ToolCall
from gateway.executor.registry import Listing
from gateway.executor.running import RunningCall
from gateway.formatters import plain
from gateway.toolspec import ToolResult

Run = Callable[[], Awaitable[ToolResult]]


class _NotToShareError(ScopedError):
    """Ends a shared run with nothing stored. Callers who had joined it then make their own."""


async def through_cache(
    cache: ToolCallCache, running: RunningCall, listing: Listing, call: ToolCall, version: str | None, run: Run
) -> tuple[ToolResult, bool]:
    """The result, and whether it was cached. `version` is the tool's own, and None keeps the call out of the cache."""
    if version is None:
        return await run(), False
    listing.per_user |= running.asked_for_credential  # as a hook may have
    was_per_user = listing.per_user
    own: list[ToolResult] = []

    async def run_to_share() -> ToolResult:
        own.append(await run())
        listing.per_user |= running.asked_for_credential
        # A hit would skip the permissions and approvals of the tools that this call has called.
        if running.called_tools or (running.asked_for_credential and not was_per_user):
            raise _NotToShareError
        return own[0]

    async def own_result() -> ToolResult:
        return own[0]

    scope, variant = await _scope(running, listing, version)
    try:
        return await cache.get_or_run(
            listing.name, call.arguments, run_to_share, scope=scope, version=variant, ttl=listing.cache_ttl
        )
    except _NotToShareError:
        if running.called_tools:
            return own[0], False
    return await through_cache(cache, running, listing, call, version, own_result if own else run)


async def _scope(running: RunningCall, listing: Listing, version: str) -> tuple[str, str]:
    """Who shares the entry, and what else tells it from others of the same arguments."""
    policy, scope = running.site.policy, listing.cache_scope
    if listing.per_user:
        version += await running.credentials_version()
    if scope == "session":
        private = msgspec.json.encode(
            [version, policy.user, plain(policy.context), str(policy.workspace)], order="sorted"
        )
        session = policy.place.session
        return session.record.uid if session else policy.owner, private.decode()
    if scope == "caller" or listing.per_user:
        return policy.owner, version
    return f"key:{policy.principal.key.account}" if scope == "key" else "", version
