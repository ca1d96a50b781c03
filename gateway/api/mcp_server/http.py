"""Streamable HTTP. An answer is JSON, unless something goes ahead of it or it takes long: then it is a stream."""

from collections.abc import Mapping

import msgspec
from mcp import types
from mcp.shared.inbound import MCP_PROTOCOL_VERSION_HEADER, find_duplicated_routing_header
from mcp.types.version import HANDSHAKE_PROTOCOL_VERSIONS, LATEST_MODERN_VERSION

from gateway.api.exchange import Exchange
from gateway.api.mcp_server import changes, methods
from gateway.api.mcp_server.messages import (
    Client,
    Json,
    McpRequest,
    Message,
    ProtocolError,
    WithdrawnError,
    read_message,
)
from gateway.api.request import ApiRequest
from gateway.common.heavy import HEAVY_BYTES, off_loop
from gateway.core.options import GatewayOptions
from gateway.dialects import sse
from gateway.dialects.sink import JSON_HEADERS
from gateway.errors import BadRequestError

_SESSION_HEADER = "mcp-session-id"
_UNSTATED_VERSION = "2025-03-26"  # the last whose clients name no version in a header


class McpExchange(Exchange):
    """With no body, it is the older protocol's stream of change notices."""

    def __init__(self, request: ApiRequest, body: bytes | None, agent: str | None, by_search: bool) -> None:
        super().__init__(request, McpExchange._serve)  # type: ignore[arg-type]
        self._body = body
        self._agent = agent
        self._by_search = by_search

    async def _serve(self) -> None:
        if self._body is None:
            await self._announce_changes()
            return
        request_id = None
        try:
            message = await _read(self._body)
            request_id = message.id
            await self._take(message)
        except ProtocolError as error:
            await self._services.access.count(self.principal)
            await self._answer(error.status, error.reply(request_id))

    async def _take(self, message: Message) -> None:
        if message.id is None and message.method == "notifications/cancelled":
            self.principal.is_counted = True  # if it were refused, the call would go on waiting beside its retry
        await self._services.access.count(self.principal)
        request = await self._request_of(message)
        if message.method is None or message.id is None:
            await methods.take_notice(request, message)
            self.begin(202, {})
            await self.end(b"")
            return
        if request.client.is_modern:
            self._check_headers()
            request.client = methods.modern_client(request)
        if request.method == "subscriptions/listen":
            self._stay_open()
        try:
            reply = await methods.answer(request)
        except WithdrawnError:
            if request.send is None:
                raise ProtocolError(types.INTERNAL_ERROR, "The request was cancelled.") from None
            await self.end(b"")
            return
        if request.method == "initialize":
            await self._answer(200, reply, {**JSON_HEADERS, _SESSION_HEADER: request.client.session})
        else:
            await self._answer(200, reply)

    async def _announce_changes(self) -> None:
        request = await self._request_of(Message("2.0"))
        if request.client.is_modern or not (request.client.session and request.send):
            problem = "A stream of notices needs `Accept: text/event-stream` and the Mcp-Session-Id of `initialize`."
            raise BadRequestError(problem, status=405, headers={"allow": "POST"})
        self._stay_open()
        await changes.announce(request, self._keep_open)
        await self.end(b"")

    async def _request_of(self, message: Message) -> McpRequest:
        headers = self._request.plain_headers
        options = GatewayOptions()
        policy = await self._request.policy(options)
        if self._agent is not None:
            policy.use_agent(self._agent, self._services.engine.agents)
        accepted = headers.get("accept", "")
        can_stream = sse.CONTENT_TYPE in accepted
        if can_stream:
            request_id = message.id
            self.keep_alive = self._keep_open
            self.last_event = lambda error: _event(ProtocolError.internal(error).reply(request_id))
        return McpRequest(
            services=self._services,
            policy=policy,
            client=_client_of(headers),
            id=message.id,
            method=message.method or "",
            params=message.params or {},
            send=self._send_ahead if can_stream else None,
            headers=headers,
            output_format=options.format,
            by_search=self._by_search,
        )

    def _check_headers(self) -> None:
        """A proxy in front of us may have acted on the other of two copies."""
        lines = self._request.scope["headers"]
        if len(lines) == len(self._request.plain_headers):  # type: ignore[arg-type]
            return
        if name := find_duplicated_routing_header((name.decode("latin-1"), "") for name, _ in lines):
            raise ProtocolError(types.HEADER_MISMATCH, f"The header {name} appears more than once.", status=400)

    def _stay_open(self) -> None:
        """A stream of notices is no turn. It lasts as long as its client, and must not keep turns out."""
        self.has_time_limit = False
        self._services.gate.leave(self.stop)

    async def _keep_open(self) -> None:
        await self.write(sse.KEEP_ALIVE)

    async def _send_ahead(self, message: Json) -> None:
        await self.write(_event(message))

    async def _answer(self, status: int, reply: Json, headers: Mapping[str, str] = JSON_HEADERS) -> None:
        if self._started:
            await self.end(_event(reply))
        else:
            self.begin(status, headers)
            await self.end(msgspec.json.encode(reply))


async def _read(body: bytes) -> Message:
    if len(body) > HEAVY_BYTES:
        return await off_loop(lambda: read_message(body))
    return read_message(body)


def _client_of(headers: Mapping[str, str]) -> Client:
    """A version that we do not know is treated as the newest, whose checks say which there are."""
    version = headers.get(MCP_PROTOCOL_VERSION_HEADER, _UNSTATED_VERSION)
    if version in HANDSHAKE_PROTOCOL_VERSIONS:
        return Client.of_session(version, headers.get(_SESSION_HEADER, ""))
    return Client(LATEST_MODERN_VERSION)


def _event(message: Json) -> bytes:
    return b"event: message\ndata: %b\n\n" % msgspec.json.encode(message)
