"""The ways to a server over HTTP. Each passes to `note` the status that would explain a failure."""

import math
import os
import ssl
from collections.abc import AsyncIterator, Callable
from contextlib import asynccontextmanager
from functools import cache
from typing import Any

import anyio
import httpx2
from mcp.client.sse import sse_client
from mcp.client.streamable_http import streamable_http_client
from mcp.shared._per_request_error import PerRequestError

from gateway.common.retry_after import retry_after
from gateway.tools.mcp import surrogates
from gateway.tools.mcp.settings import McpServerSettings
from gateway.toolspec import in_thread

Streams = tuple[Any, Any]

MAX_EVENT_BYTES = 32 * 1024 * 1024  # the SDK's 1 MiB is less than a screenshot
MOST_RETRY_AFTER_SECONDS = 3600


class BusyError(PerRequestError):
    """The server has turned a request away, and asks us to slow down. The connection stays open."""

    def __init__(self, seconds: float | None) -> None:
        when = f"in {math.ceil(seconds)} s" if seconds else "later"
        super().__init__(f"it has too many requests, and ran nothing. Try again {when}.")
        self.seconds = seconds


class Http:
    """One attempt to reach a `url`."""

    def __init__(
        self,
        server: McpServerSettings,
        note: Callable[[str], None],
        auth: httpx2.Auth | None,
        on_unfinished: Callable[[], None],
    ) -> None:
        """`on_unfinished` is called, in a request's context, at a status that leaves its outcome open."""
        self.has_session = False
        self.status: int | None = None
        """Of the latest answer."""
        self._server = server
        self._note = note
        self._auth = auth
        self._on_unfinished = on_unfinished
        self._is_sse = False

    @asynccontextmanager
    async def streamable(self) -> AsyncIterator[Streams]:
        async with (
            await self._client() as http,
            streamable_http_client(
                self._server.url or "",
                http_client=http,
                max_sse_event_size=MAX_EVENT_BYTES,
                keep_open_on_network_error=True,
            ) as streams,
        ):
            yield streams

    @asynccontextmanager
    async def sse(self, on_end: Callable[[], None]) -> AsyncIterator[Streams]:
        async def fail_one_request(response: httpx2.Response) -> None:
            """After any other error the SDK sends nothing more, and tells nobody."""
            is_for_the_auth = self._auth and response.status_code in (401, 403, 404)
            if response.request.method == "POST" and response.is_error and not is_for_the_auth:
                raise PerRequestError(f"HTTP {response.status_code} {response.reason_phrase}")

        self._is_sse = True
        http = await self._client()
        http.event_hooks["response"].append(fail_one_request)
        transport = sse_client(
            self._server.url or "",
            httpx_client_factory=lambda headers=None, timeout=None, auth=None: http,
            max_sse_event_size=MAX_EVENT_BYTES,
        )
        async with transport as streams, _watched(streams, on_end) as watched:
            yield watched

    async def _client(self) -> httpx2.AsyncClient:
        given = {name: value.strip() for name, value in self._server.headers.items()}
        return httpx2.AsyncClient(
            headers={"accept-encoding": "identity"} | given,
            auth=self._auth,
            verify=await in_thread(trusted_certificates),
            timeout=httpx2.Timeout(self._server.connect_timeout, read=None),
            event_hooks={"response": [self._on_response]},
        )

    async def _on_response(self, response: httpx2.Response) -> None:
        status = response.status_code
        self.status = status
        if response.is_error:
            self._note(f"HTTP {status} {response.reason_phrase}")
        elif "mcp-session-id" in response.headers:
            self.has_session = True
        if status in (502, 504) or (status == 202 and not self._is_sse):  # there, every POST gets 202
            self._on_unfinished()
        if status == 429 or (status == 503 and "retry-after" in response.headers):
            seconds = retry_after(response.headers)
            raise BusyError(seconds and min(seconds, MOST_RETRY_AFTER_SECONDS))
        if response.headers.get("content-encoding", "identity") == "identity":
            response.stream = surrogates.MendedStream(response.stream)


def trusted_certificates() -> ssl.SSLContext:
    """Loading them blocks, and costs more than the rest of a connection."""
    return _certificates(os.environ.get("SSL_CERT_FILE"), os.environ.get("SSL_CERT_DIR"))


@cache
def _certificates(*settings: str | None) -> ssl.SSLContext:
    return httpx2.create_ssl_context()


@asynccontextmanager
async def _watched(streams: Streams, on_end: Callable[[], None]) -> AsyncIterator[Streams]:
    """The SDK tells only a pending request that the server has gone, so we watch its messages for the end."""
    incoming, outgoing = streams
    sender, receiver = anyio.create_memory_object_stream[Any]()

    async def forward() -> None:
        async with sender:
            async for message in incoming:
                await sender.send(message)
        on_end()

    async with receiver, anyio.create_task_group() as tasks:
        tasks.start_soon(forward)
        yield receiver, outgoing
        tasks.cancel_scope.cancel()
