"""The HTTP client for OAuth's own requests, whose addresses a server chooses. It keeps `http_request`'s rules."""

import socket
from collections.abc import Sequence
from contextlib import suppress
from ipaddress import ip_address

import httpx2
from mcp.client.oauth import OAuthError

from gateway.common.hosts import is_loopback
from gateway.tools.http_request.rules import Address, HostRules
from gateway.tools.http_request.settings import PORTS
from gateway.tools.mcp.transports import trusted_certificates
from gateway.toolspec import ToolError, in_thread


class GuardedTransport(httpx2.AsyncBaseTransport):
    """A name is resolved once, and the connection is made to an address that was checked.

    That must be public, or in `allow_hosts`. The origins that the operator has `configured` may be anywhere, and if
    one is on this machine, so may the others be.
    """

    def __init__(self, configured: Sequence[str], allow_hosts: Sequence[str]) -> None:
        urls = [httpx2.URL(url) for url in configured]
        self._configured = {(url.host, _port_of(url)) for url in urls}
        local = ["localhost", "127.0.0.0/8", "::1"] if any(is_loopback(url.host) for url in urls) else []
        self._rules = HostRules([*allow_hosts, *local])
        self._transports: list[httpx2.AsyncHTTPTransport] = []

    async def handle_async_request(self, request: httpx2.Request) -> httpx2.Response:
        host = request.url.raw_host.decode()
        transport = httpx2.AsyncHTTPTransport(verify=await in_thread(trusted_certificates))
        self._transports.append(transport)
        *others, last = await self._addresses(request.url)

        async def send_to(address: Address) -> httpx2.Response:
            pinned = httpx2.Request(
                request.method,
                request.url.copy_with(host=str(address)),
                headers=request.headers,
                content=await request.aread(),
                extensions={**request.extensions, "sni_hostname": host},
            )
            return await transport.handle_async_request(pinned)

        for address in others:
            with suppress(httpx2.ConnectError, httpx2.ConnectTimeout):  # nothing was sent
                return await send_to(address)
        return await send_to(last)

    async def aclose(self) -> None:
        for transport in self._transports:
            await transport.aclose()

    async def _addresses(self, url: httpx2.URL) -> list[Address]:
        host = url.raw_host.decode()
        port = _port_of(url)
        try:
            found = await in_thread(lambda: socket.getaddrinfo(host, port, type=socket.SOCK_STREAM))
        except OSError:
            raise httpx2.ConnectError(f"The host {host} was not found.") from None
        resolved = [str(entry[4][0]) for entry in found]
        if (url.host, port) in self._configured:
            return [ip_address(address) for address in resolved]
        try:
            return self._rules.reachable(host, port, resolved)
        except ToolError:
            problem = f"The host {host} has a private address, which `oauth.allow_hosts` does not list"
            raise OAuthError(problem, reason="unsafe_url") from None


def _port_of(url: httpx2.URL) -> int:
    return url.port or PORTS.get(url.scheme, 0)
