"""What happens to every request, whatever its route."""

import random
import re
import time
from collections.abc import Mapping
from contextlib import suppress
from typing import Any
from urllib.parse import urlsplit

import msgspec
from litestar import Litestar

from gateway.api import mcp, turns
from gateway.api.failures import answer_error, dialect_of
from gateway.api.request import CONTEXT, ApiRequest, Incoming
from gateway.api.services import Services
from gateway.api.urls import with_whole_ids
from gateway.common.hosts import is_loopback
from gateway.common.patterns import matches
from gateway.errors import ErrorScope, ForbiddenError, GatewayError
from gateway.records import RequestActivity
from gateway.records.activities import current_request, request_id

Headers = list[tuple[bytes, bytes]]

_GIVEN_ID = re.compile(r"[A-Za-z0-9_.:-]{1,128}")
_PROXY_ENDINGS = ("-real-ip", "-client-ip", "-connecting-ip", "-external-address")
_PREFLIGHT = [(b"access-control-allow-methods", b"GET, POST, PUT, PATCH, DELETE"), (b"access-control-max-age", b"600")]


class Front:
    """The ASGI app."""

    def __init__(self, litestar: Litestar, services: Services) -> None:
        self.litestar = litestar
        self._services = services
        self._origins = [origin.rstrip("/").lower() for origin in services.config.cors_origins]
        self._hosts = [host.lower() for host in services.config.allowed_hosts]

    async def __call__(self, scope: Any, receive: Any, send: Any) -> None:
        if scope["type"] == "websocket":
            return await send({"type": "websocket.close"})  # type: ignore[no-any-return]
        if scope["type"] != "http":
            return await self.litestar(scope, receive, send)
        headers = {name.decode("latin-1"): value.decode(errors="backslashreplace") for name, value in scope["headers"]}
        given = headers.get("x-request-id")
        identifier = given if given and _GIVEN_ID.fullmatch(given) else _new_id()
        request_id.set(identifier)
        activity = RequestActivity(self._services.recorder, id=identifier, method=scope["method"], headers=headers)
        activity.path = scope["path"]
        current_request.set(activity)
        cors = self._cors(headers["origin"]) if "origin" in headers else []
        added = [(b"x-request-id", identifier.encode()), (b"x-content-type-options", b"nosniff"), *cors]

        def send_with_headers(message: Any) -> Any:  # not a coroutine of its own: every chunk of a stream passes here
            if message["type"] == "http.response.start":
                activity.status = message["status"]
                message["headers"] = [*message.get("headers", ()), *added]
            return send(message)

        with ErrorScope(), activity:
            if self._services.access.keyring.open and (refusal := self._refusal(scope, headers, bool(cors))):
                body = msgspec.json.encode(dialect_of(scope["path"]).error_reply(refusal)[1])
                await _answer(send_with_headers, refusal.status, [(b"content-type", b"application/json")], body)
            elif cors and scope["method"] == "OPTIONS":
                asked = headers.get("access-control-request-headers", "").encode()
                await _answer(send_with_headers, 204, [(b"access-control-allow-headers", asked), *_PREFLIGHT], b"")
            elif scope["method"] == "POST" and scope["path"] in turns.TURN_PATHS:
                await self._turn({**scope, CONTEXT: (self._services, activity)}, receive, send_with_headers)
                activity.route = scope["path"]
            elif scope["method"] == "POST" and scope["path"] == mcp.PATH and not scope["query_string"]:
                await _mcp_message({**scope, CONTEXT: (self._services, activity)}, receive, send_with_headers)
                activity.route = mcp.PATH
            else:
                # A copy, since Litestar rewrites its path.
                scope = {**with_whole_ids(scope), CONTEXT: (self._services, activity)}
                await self.litestar(scope, receive, send_with_headers)
                activity.route = scope.get("path_template", "")
        return None

    async def _turn(self, scope: Any, receive: Any, send: Any) -> None:
        """What Litestar would do for these routes. Its own way there costs a fifth of a relayed request."""
        request = Incoming(scope, receive)
        try:
            principal = await request.authenticate(may_count_later=True)
            try:
                respond = await turns.take_turn(request, turns.TURN_PATHS[scope["path"]])
                await respond(scope, receive, send)
            finally:
                if not principal.is_counted:  # it was refused on the way to its model call
                    with suppress(GatewayError):
                        await self._services.access.count(principal)
        except Exception as error:
            await _answer_error(ApiRequest(scope, receive, send), error)

    def _cors(self, origin: str) -> Headers:
        if not matches(self._origins, origin.lower()):
            return []
        allowed = (b"access-control-allow-origin", origin.encode())
        return [allowed, (b"access-control-expose-headers", b"*"), (b"vary", b"origin")]

    def _refusal(self, scope: Any, headers: Mapping[str, str], trusted_origin: bool) -> GatewayError | None:
        """With no keys, being on this machine is the only credential, and a web page must not be able to borrow it."""
        host = headers.get("host", "localhost").lower()
        if scope.get("client") and _is_remote(scope["client"][0]):
            return ForbiddenError("With no keys, only this machine is served. Set TOOLWAY_API_KEY.")
        if header := next(filter(_is_a_proxys, headers), None):
            return ForbiddenError(
                f"This request came through a proxy (it has {header[:100]}), and with no keys it would be an admin's. "
                "Make a key with `toolway keys create NAME --admin`, or set TOOLWAY_API_KEY."
            )
        if not (is_loopback(name := _host_name(host)) or matches(self._hosts, name) or host in self._hosts):
            return ForbiddenError(
                f"The Host {name[:100]!r} is not this machine's. Add it to allowed_hosts, or set a key."
            )
        origin = headers.get("origin")
        if origin is not None and not trusted_origin and origin.lower().partition("://")[2] != host:
            return ForbiddenError(f"The Origin {origin[:100]!r} may not call this gateway. Add it to cors_origins.")
        return None


async def _mcp_message(scope: Any, receive: Any, send: Any) -> None:
    """Like a turn, it is spared Litestar's router."""
    request = ApiRequest(scope, receive, send)
    try:
        await mcp.admit(request)
        respond = await mcp.take_message(request, None, False)
        await respond(scope, receive, send)
    except Exception as error:
        await _answer_error(request, error)


async def _answer_error(request: ApiRequest, error: Exception) -> None:
    await answer_error(request, error).to_asgi_response(None, request)(request.scope, request.receive, request.send)


def _new_id() -> str:
    """It begins with the time, so that the ledger's index of ids grows at its end, which is much the cheapest."""
    return f"req_{time.time_ns() // 1_000_000:011x}{random.getrandbits(52):013x}"


def _is_a_proxys(header: str) -> bool:
    """Such as Forwarded, X-Forwarded-Host, X-Real-IP or CF-Connecting-IP."""
    return "forwarded" in header or header == "via" or header.endswith(_PROXY_ENDINGS)


def _is_remote(peer: str) -> bool:
    """A peer that is no address, such as an in-process test client, is not."""
    return not is_loopback(peer) and (":" in peer or peer[:1].isdigit())


def _host_name(host: str) -> str:
    try:
        return urlsplit(f"//{host}").hostname or ""
    except ValueError:
        return ""


async def _answer(send: Any, status: int, headers: Headers, body: bytes) -> None:
    await send({"type": "http.response.start", "status": status, "headers": headers})
    await send({"type": "http.response.body", "body": body})
