"""What a route is given."""

import re
from collections.abc import AsyncGenerator, Mapping
from functools import partial
from typing import Any, TypeVar
from urllib.parse import quote

import msgspec
from litestar import Request
from litestar.types import HTTPScope, Receive

from gateway.api.services import Services
from gateway.common.heavy import HEAVY_BYTES, off_loop
from gateway.core.decoding import check_body, decode
from gateway.core.options import GatewayOptions
from gateway.errors import BadRequestError, TooLargeError
from gateway.executor.links import own_url
from gateway.identity import Policy, Principal
from gateway.records import RequestActivity

T = TypeVar("T")

CONTEXT = "toolway"
"""Where the services and the request's activity are in its ASGI scope."""

_HOST = re.compile(r"[\w.:\[\]-]+", re.ASCII)
_COMPRESSED = re.compile(r"gzip|deflate|zstd|compress|\bbr\b", re.IGNORECASE)


class Incoming:
    """A request, as far as the gateway reads it itself. A turn needs no more."""

    def __init__(self, scope: Any, receive: Any) -> None:
        self.scope: HTTPScope = scope
        self.receive: Receive = receive
        self.services: Services = scope[CONTEXT][0]
        self.activity: RequestActivity = scope[CONTEXT][1]
        self.plain_headers = self.activity.headers
        """Names are in lower case, and values are read as UTF-8."""

    @property
    def principal(self) -> Principal:
        principal: Principal = self.scope["auth"]
        return principal

    async def authenticate(self, *, may_count_later: bool = False, counts: bool = True) -> Principal:
        principal = await self.services.access.authenticate(
            self.plain_headers, may_count_later=may_count_later, counts=counts
        )
        scope = self.scope
        scope["auth"] = principal
        own_url.set(partial(url_as_named, self.plain_headers, scope.get("scheme"), scope.get("root_path", "")))
        return principal

    def own_url(self) -> str:
        """Where clients reach the gateway, with no slash at its end."""
        configured = (self.services.config.public_url or "").rstrip("/")
        return configured or url_as_named(self.plain_headers, self.scope.get("scheme"), self.scope.get("root_path", ""))

    async def policy(self, options: GatewayOptions | None = None) -> Policy:
        """What this request may do, by its key and its headers."""
        options = (options or GatewayOptions()).fill_from(self.plain_headers)
        return await self.services.access.policy(self.principal, options)

    async def chunks(self, *, upload: bool = False) -> AsyncGenerator[bytes]:
        """The body as it arrives."""
        body = _Body(self, upload)
        while body.has_more:
            if chunk := await body.next_chunk():
                yield chunk

    async def read(self, *, upload: bool = False) -> bytes:
        body = _Body(self, upload)
        chunks = []
        while body.has_more:
            chunks.append(await body.next_chunk())
        return b"".join(chunks)

    async def read_json(self, *, upload: bool = False) -> bytes:
        """The body's bytes, once they are safe to decode. An empty body is an empty object."""
        body = (await self.read(upload=upload)).removeprefix(b"\xef\xbb\xbf") or b"{}"
        limits = self.services.config.limits
        if len(body) > HEAVY_BYTES:
            await off_loop(partial(check_body, body, limits.json_depth, limits.json_values))
        else:
            check_body(body, limits.json_depth, limits.json_values)
        return body

    async def parse(self, kind: type[T], *, upload: bool = False) -> T:
        """A route that calls this says `body=KIND` in its decorator, for the specification."""
        return decode(await self.read_json(upload=upload), msgspec.json.Decoder(kind))


class ApiRequest(Incoming, Request[Any, Principal, Any]):  # type: ignore[misc]  # Litestar narrows `scope` too
    """With all that Litestar reads of it."""

    def __init__(self, scope: Any, receive: Any, send: Any) -> None:
        Request.__init__(self, scope, receive, send)
        Incoming.__init__(self, scope, receive)


class _Body:
    """A body while it is read. One that says it is past the limit is refused unread."""

    def __init__(self, request: Incoming, upload: bool) -> None:
        self.has_more = True
        self._request = request
        self._limit_name = "upload_bytes" if upload else "body_bytes"
        self._limit: int = getattr(request.services.config.limits, self._limit_name)
        self._size = 0
        if (encoding := request.plain_headers.get("content-encoding")) and _COMPRESSED.search(encoding):
            problem = f"The body is compressed (Content-Encoding: {encoding[:50]}). Send it uncompressed."
            raise BadRequestError(
                problem, code="unsupported_encoding", status=415, headers={"accept-encoding": "identity"}
            )
        announced = request.plain_headers.get("content-length", "")
        if announced.isdecimal() and int(announced) > self._limit:
            raise _too_large(self._limit, self._limit_name)

    async def next_chunk(self) -> bytes:
        message: Any = await self._request.receive()
        if message["type"] == "http.disconnect":
            raise BadRequestError("The client left before it had sent the whole body.")
        chunk: bytes = message.get("body", b"")
        self.has_more = message.get("more_body", False)
        self._size += len(chunk)
        if self._size > self._limit:
            raise _too_large(self._limit, self._limit_name)
        return chunk


async def authenticate(request: Any, _: object) -> None:
    """The guard of every route that is not open."""
    await request.authenticate()


async def admin_only(request: Any, _: object) -> None:
    request.principal.require_admin()


async def auditor_only(request: Any, _: object) -> None:
    """An admin is one too."""
    request.principal.require_auditor()


def url_as_named(headers: Mapping[str, str], scheme: str | None, prefix: str) -> str:
    """As the client named us. It goes only into that client's own reply."""
    host = headers.get("host", "")
    scheme = "https" if "https" in (scheme, headers.get("x-forwarded-proto")) else "http"
    return (f"{scheme}://{host}" if _HOST.fullmatch(host) else "") + quote(prefix)


def _too_large(limit: int, name: str) -> TooLargeError:
    return TooLargeError(f"The body is larger than {limit} bytes (limits.{name}).")
