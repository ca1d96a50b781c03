"""An HTTP client that connects only where the rules allow.

For each hop the name is resolved once, and the connection is made to an address that was checked, so a second DNS
answer cannot change it. Nothing is kept between requests: no connection, no cookie, and no proxy of the environment.
"""

import socket
import zlib
from collections.abc import Mapping
from contextlib import aclosing, suppress
from dataclasses import dataclass, replace
from importlib.metadata import version
from itertools import count
from time import monotonic

import httpx

from gateway.tools import headers as configured
from gateway.tools.http_request import freshness
from gateway.tools.http_request.rules import Address, HostRules, canonical
from gateway.tools.http_request.settings import PORTS, READS, HttpRequestSettings, Origin, origin
from gateway.toolspec import ToolContext, ToolError, in_thread

CONNECT_SECONDS = 8
REDIRECTS = (301, 302, 303, 307, 308)
SHOWN_HEADERS = ("etag", "last-modified", "link", "location", "retry-after")
_NOT_YET_DONE = (202, 502, 504)
_OWN_CACHING = ("cache-control", "pragma", "if-none-match", "if-modified-since")
"""A call that sends one of these has its own idea of what is fresh."""

Body = str | bytes | None


@dataclass(frozen=True, slots=True)
class HttpReply:
    url: str
    status: int
    headers: Mapping[str, str]
    body: bytes
    truncated: bool
    note: str = ""
    """What became of a write that was answered with a redirect, where the reply alone would mislead."""

    @property
    def content_type(self) -> str:
        return self.headers.get("content-type", "")

    @property
    def is_json(self) -> bool:
        return "json" in self.content_type.lower()

    def shown_headers(self) -> dict[str, str]:
        """Those that a model has a use for, as fields of a result."""
        return {name.replace("-", "_"): self.headers[name] for name in SHOWN_HEADERS if name in self.headers}


@dataclass(frozen=True, slots=True)
class _RedirectedWrite:
    """Whatever happens at the redirect's target must not read as the write's own failure, or it is sent again."""

    method: str
    answer: HttpReply

    def outcome(self) -> str:
        status = self.answer.status
        if status == 303:
            return f"The {self.method} was accepted (HTTP 303), so do not send it again."
        if not _is_followed_by_get(self.method, status):
            return f"The {self.method} was redirected (HTTP {status}), to be sent again at another address."
        return (
            f"The {self.method} was answered with a redirect (HTTP {status}), so it may have been accepted. "
            "Check before you send it again."
        )

    def failed(self, cause: str) -> HttpReply:
        """The redirect could not be followed. Where it says that the write was accepted, that is the answer."""
        note = f"{self.outcome()} Following the redirect failed: {cause}"
        if self.answer.status != 303:
            raise ToolError(note) from None
        return replace(self.answer, note=note)

    def ended(self, last: HttpReply) -> HttpReply:
        if not _is_followed_by_get(self.method, self.answer.status):  # then `last` answers the write itself
            return last
        if self.answer.status == 303 and last.status >= 400:
            return self.failed(f"HTTP {last.status} from {last.url}.")
        return replace(last, note=f"{self.outcome()} This is the reply to a GET of the redirect's target.")


class GuardedClient:
    def __init__(self, settings: HttpRequestSettings, rules: HostRules | None = None) -> None:
        self._settings = settings
        self._rules = rules or HostRules(settings.allow_hosts)
        self._credentials = {origin(site): headers for site, headers in settings.credentials.items()}
        self._tls = httpx.create_ssl_context()
        self._headers = {"user-agent": f"Toolway/{version('toolway')}", "accept": "*/*", "accept-encoding": "gzip"}

    async def fetch(self, method: str, target: str, headers: dict[str, str], body: Body, ctx: ToolContext) -> HttpReply:
        """Make a request and follow its redirects. The names in `headers` are in lower case."""
        url = _parsed(target.strip())
        reply = await self._first_exchange(method, url, headers, body, ctx)
        write: _RedirectedWrite | None = None
        try:
            for redirects in count():
                if not _is_redirect(reply.status, reply.headers):
                    break
                if method not in READS:
                    write = _RedirectedWrite(method, reply)
                    ctx.host.printed = write.outcome  # for a time-out
                previous = url
                url = _parsed(reply.headers["location"], previous)
                if redirects == self._settings.max_redirects:
                    raise ToolError(f"Gave up at {url}: max_redirects is {self._settings.max_redirects}.")
                if _origin(url) != _origin(previous):  # any other header could be a credential that the model was given
                    headers = {name: value for name, value in headers.items() if name in ("accept", "content-type")}
                if _is_followed_by_get(method, reply.status):
                    method = "GET"
                    body = None
                    headers = {name: value for name, value in headers.items() if name != "content-type"}
                reply = await self._exchange(method, url, headers, body, ctx)
                if ctx.host.freshness:
                    freshness.note_hop(ctx.host.freshness, reply.headers)
        except ToolError as error:
            if write is None:
                raise
            return write.failed(str(error))
        return write.ended(reply) if write else reply

    async def _first_exchange(
        self, method: str, url: httpx.URL, headers: dict[str, str], body: Body, ctx: ToolContext
    ) -> HttpReply:
        """The one of which the cache may hold an earlier reply."""
        rules = ctx.host.freshness
        if rules is None:
            return await self._exchange(method, url, headers, body, ctx)
        if not headers.keys().isdisjoint(_OWN_CACHING):
            rules.may_be_stored = False
        elif rules.known_etag:
            headers = headers | {"if-none-match": rules.known_etag}
        started = monotonic()
        reply = await self._exchange(method, url, headers, body, ctx)
        freshness.note(rules, reply.status, reply.headers, monotonic() - started)
        return reply

    async def _exchange(
        self, method: str, url: httpx.URL, headers: dict[str, str], body: Body, ctx: ToolContext
    ) -> HttpReply:
        _, host, port = _origin(url)
        own = await configured.filled(self._credentials.get(_origin(url), {}), ctx)
        headers = self._headers | headers | own | {"host": url.netloc.decode()}
        extensions = {"sni_hostname": host, "timeout": {"connect": CONNECT_SECONDS}}
        failure: httpx.HTTPError | None = None
        for address in await self._addresses(host, port):
            pinned = url.copy_with(host=str(address))
            request = httpx.Request(method, pinned, headers=headers, content=body, extensions=extensions)
            try:
                async with httpx.AsyncHTTPTransport(verify=self._tls) as transport:
                    reply = await self._read(url, await transport.handle_async_request(request))
                ctx.host.may_go_on |= reply.status in _NOT_YET_DONE
                return reply
            except (httpx.ConnectError, httpx.ConnectTimeout) as error:
                failure = error  # nothing was sent, so the next address may be tried
            except httpx.HTTPError as error:
                ctx.host.may_go_on = True
                raise ToolError(f"The request to {host} broke off, and may have taken effect: {_why(error)}") from None
        raise ToolError(f"Cannot connect to {host} on port {port}: {_why(failure)}")

    async def _addresses(self, host: str, port: int) -> list[Address]:
        if not self._rules.allows_host(host, port):
            allowed = ", ".join(self._settings.allow_hosts)
            raise ToolError(f"The host {host} (port {port}) is not allowed. allow_hosts has only: {allowed}.")
        try:
            found = await in_thread(lambda: socket.getaddrinfo(host, port, type=socket.SOCK_STREAM))
        except OSError:
            raise ToolError(f"The host {host} was not found. Check its spelling.") from None
        return self._rules.reachable(host, port, (str(entry[4][0]) for entry in found))

    async def _read(self, url: httpx.URL, response: httpx.Response) -> HttpReply:
        """httpx would inflate each chunk whole, a thousandfold at worst, so we inflate the raw bytes ourselves."""
        limit = self._settings.max_bytes
        body = bytearray()
        whole = True
        async with aclosing(response):
            if not _is_redirect(response.status_code, response.headers):
                async for chunk in response.aiter_raw():
                    body += chunk
                    if len(body) > limit:
                        whole = False
                        break
        content = bytes(body)
        encoding = response.headers.get("content-encoding", "").lower()
        if content and encoding not in ("", "identity"):
            inflater = zlib.decompressobj(zlib.MAX_WBITS | 32)  # gzip or deflate
            try:
                content = inflater.decompress(content, limit + 1)
            except zlib.error:
                answer = f"{url.host} answered HTTP {response.status_code}"
                raise ToolError(f"{answer}, in an encoding that cannot be read: {encoding}.") from None
            whole = inflater.eof and not inflater.unused_data and len(content) <= limit
        return HttpReply(str(url), response.status_code, response.headers, content[:limit], truncated=not whole)


def _is_redirect(status: int, headers: Mapping[str, str]) -> bool:
    return status in REDIRECTS and "location" in headers


def _is_followed_by_get(method: str, status: int) -> bool:
    """A browser would repeat a DELETE after a 302, which often points at the list that the item was deleted from."""
    if method in READS:
        return False
    return status in (302, 303) or (status == 301 and method == "POST")


def _parsed(target: str, base: httpx.URL | None = None) -> httpx.URL:
    with suppress(httpx.InvalidURL, ValueError):
        url = base.join(target) if base else httpx.URL(target)
        if url.userinfo:
            raise ToolError("A URL with a user name or a password in it is not allowed.")
        if url.scheme in PORTS and url.host and 0 < _origin(url)[2] < 2**16:
            return url
    subject = "The redirect's target" if base else "The URL"
    raise ToolError(f"{subject} {target[:200]!r} is not a full http:// or https:// URL.")


def _origin(url: httpx.URL) -> Origin:
    return url.scheme, canonical(url.raw_host.decode()), PORTS[url.scheme] if url.port is None else url.port


def _why(error: Exception | None) -> str:
    return str(error) or type(error).__name__
