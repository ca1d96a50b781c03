"""Telling a client that a list has changed, or a resource.

A stream compares what its caller may see with what it saw before, whenever a server has news and every few seconds. So
a changed permission is announced too, and a change that the caller may not see is not.

In the older protocol, `resources/subscribe` may reach another replica than the stream did. So the client's URIs are a
record in the store, and the stream writes a second one when it has taken them up.
"""

import asyncio
import time
from collections.abc import Awaitable, Callable, Iterable
from contextlib import AsyncExitStack, suppress
from functools import partial
from typing import TYPE_CHECKING, Any

import msgspec
from mcp import types
from mcp.shared.subscriptions import SUBSCRIPTION_ID_META_KEY, ResourceUpdated, ServerEvent

from gateway.api.mcp_server.messages import Json, McpRequest, ProtocolError, notification
from gateway.api.mcp_server.prompts import visible_prompts
from gateway.api.mcp_server.resources import locate, uris_of
from gateway.api.mcp_server.tools import visible_tools
from gateway.api.mcp_server.uris import Uris
from gateway.errors import UnavailableError
from gateway.store import Change
from gateway.toolspec import ToolError

if TYPE_CHECKING:
    from gateway.tools.mcp.server import Server

MOST_URIS = 1000

_TICK_SECONDS = 1
_COMPARE_SECONDS = 5
_TAKE_UP_SECONDS = 2
_SUBSCRIPTION_SECONDS = 86400
_WANTED = "mcp-subscribed"
_TAKEN_UP = "mcp-watched"
_LISTS = ("tools", "prompts", "resources")


async def listen(request: McpRequest) -> Json:
    """The newer protocol's stream."""
    if request.send is None:
        raise ProtocolError(types.INVALID_REQUEST, "This needs `Accept: text/event-stream`.", status=406)
    asked = request.params["notifications"]
    lists = [name for name in _LISTS if asked.get(f"{name}ListChanged")]
    meta = {"_meta": {SUBSCRIPTION_ID_META_KEY: request.id}}
    async with _Stream(request, lists, meta) as stream:
        await stream.open()
        await stream.watch((asked.get("resourceSubscriptions") or [])[:MOST_URIS])
        honoured: Json = {f"{name}ListChanged": True for name in lists}
        if stream.watched:
            honoured["resourceSubscriptions"] = list(stream.watched)
        await request.send(
            notification("notifications/subscriptions/acknowledged", {"notifications": honoured, **meta})
        )
        while stream.is_open:
            await stream.pass_on_news()
    return meta


async def announce(request: McpRequest, on_open: Callable[[], Awaitable[None]] | None = None) -> None:
    """The older protocol's stream."""
    async with _Stream(request, _LISTS, {}) as stream:
        await stream.open()
        if on_open:
            await on_open()
        taken_up = None
        renewed = 0.0
        while stream.is_open:
            if request.services.mcp.servers:
                with suppress(UnavailableError):
                    wanted = await request.services.store.value(request.home, request.record_name(_WANTED))
                    if wanted and (wanted != taken_up or time.time() - renewed > _SUBSCRIPTION_SECONDS / 2):
                        await stream.watch(msgspec.json.decode(wanted))
                        await _replace(request, wanted, {_WANTED: wanted, _TAKEN_UP: wanted})
                        taken_up = wanted
                        renewed = time.time()
            await stream.pass_on_news()


async def subscribe(request: McpRequest) -> Json:
    uri = request.params["uri"]
    locate(request, await uris_of(request), uri)
    if not request.client.session:
        raise ProtocolError(types.INVALID_REQUEST, "A subscription needs the Mcp-Session-Id that `initialize` gave.")
    await _change_subscriptions(request, uri, is_wanted=True)
    return {}


async def unsubscribe(request: McpRequest) -> Json:
    await _change_subscriptions(request, request.params["uri"], is_wanted=False)
    return {}


async def _change_subscriptions(request: McpRequest, uri: str, *, is_wanted: bool) -> None:
    """So that no update is missed, it waits a moment for the stream to take the change up."""
    store = request.services.store
    while True:
        before = await store.value(request.home, request.record_name(_WANTED))
        uris = set(msgspec.json.decode(before or b"[]"))
        if (uri in uris) == is_wanted:
            return
        if is_wanted and len(uris) >= MOST_URIS:
            raise ProtocolError(types.INVALID_PARAMS, f"A client can subscribe to {MOST_URIS:,} resources at most.")
        if await _replace(request, before, {_WANTED: msgspec.json.encode(sorted(uris ^ {uri}))}):
            break
    deadline = time.monotonic() + _TAKE_UP_SECONDS
    while time.monotonic() < deadline:
        await asyncio.sleep(0.05)
        watched = await store.value(request.home, request.record_name(_TAKEN_UP))
        if (uri in msgspec.json.decode(watched or b"[]")) == is_wanted:
            return


async def _replace(request: McpRequest, wanted_before: bytes | None, records: dict[str, bytes]) -> bool:
    change = Change(request.home).expect(request.record_name(_WANTED), wanted_before)
    for kind, value in records.items():
        change.put(request.record_name(kind), value, expires=time.time() + _SUBSCRIPTION_SECONDS)
    return await request.commit(change)


class _Stream(AsyncExitStack):
    def __init__(self, request: McpRequest, lists: Iterable[str], meta: Json) -> None:
        super().__init__()
        self.watched: dict[str, AsyncExitStack] = {}
        """By the URIs that the client knows."""
        self._request = request
        self._lists = lists
        self._meta = meta
        self._seen: dict[str, Any] = {}
        self._compare_at = 0.0
        self._updated: dict[str, None] = {}
        self._news = asyncio.Event()

    @property
    def is_open(self) -> bool:
        return not self._request.services.gate.closed and self._request.policy.current_key() is not None

    async def open(self) -> None:
        request = self._request
        executor = request.services.executor
        await executor.discover(request.policy)
        for server in request.services.mcp.servers:
            await self.enter_async_context(server.watching(executor.context(request.policy), self._list_changed))
        self.push_async_callback(self.watch, [])
        self._changed_lists()

    async def watch(self, wanted: list[str]) -> None:
        """These resources and no others, less any that the caller may not read or whose server is away."""
        for uri in self.watched.keys() - set(wanted):
            await self.watched.pop(uri).aclose()
        uris = Uris(self._request)
        for uri in wanted:
            found = uris.find(uri)
            if found and uri not in self.watched:
                with suppress(ToolError):
                    self.watched[uri] = await self._subscription(found[0].server, found[1], uri)

    async def pass_on_news(self) -> None:
        """Wait for some, or for a moment."""
        with suppress(TimeoutError):
            async with asyncio.timeout(_TICK_SECONDS):
                await self._news.wait()
        self._news.clear()
        if not (self._updated or self._compare_at <= time.monotonic()):
            return
        with suppress(UnavailableError):
            await self._request.policy.refresh()
        if not self.is_open:
            return
        for name in self._changed_lists():
            await self._send(f"notifications/{name}/list_changed", {})
        updated = self._updated
        self._updated = {}
        uris = Uris(self._request)
        for uri in updated:
            if found := uris.find(uri):
                await self._end_cached_reads(found[0].reader)
                await self._send("notifications/resources/updated", {"uri": uri})

    async def _end_cached_reads(self, reader: str) -> None:
        """The client is about to read it again."""
        services = self._request.services
        listing = services.executor.tools_of(self._request.policy).get(reader)
        if listing and listing.cache:
            with suppress(UnavailableError):
                await services.cache.invalidate(reader)

    async def _subscription(self, server: "Server", own_uri: str, uri: str) -> AsyncExitStack:
        stack = AsyncExitStack()
        ctx = self._request.services.executor.context(self._request.policy)
        await stack.enter_async_context(server.watching(ctx, partial(self._resource_changed, own_uri, uri), [own_uri]))
        return stack

    def _list_changed(self, event: ServerEvent) -> None:
        self._compare_at = 0
        self._news.set()

    def _resource_changed(self, own_uri: str, uri: str, event: ServerEvent) -> None:
        if isinstance(event, ResourceUpdated) and event.uri.startswith(own_uri):
            self._updated[uri + event.uri.removeprefix(own_uri)] = None
            self._news.set()

    def _changed_lists(self) -> list[str]:
        before = self._seen
        self._seen = {name: self._contents_of(name) for name in self._lists}
        self._compare_at = time.monotonic() + _COMPARE_SECONDS
        return [name for name, contents in before.items() if contents != self._seen[name]]

    def _contents_of(self, name: str) -> Any:
        request = self._request
        if name == "tools":
            return {each["name"]: each for each in visible_tools(request)}
        if name == "prompts":
            return visible_prompts(request)
        return [(each.reader, each.offer.resources, each.offer.templates) for each in Uris(request).holders]

    async def _send(self, method: str, params: Json) -> None:
        assert self._request.send
        await self._request.send(notification(method, params | self._meta))
