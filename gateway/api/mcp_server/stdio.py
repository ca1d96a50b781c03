"""One client on standard input and output, a message to a line. It acts as the terminal does, with no key."""

import asyncio
import os
import sys
from dataclasses import dataclass, field
from pathlib import Path
from typing import BinaryIO

import msgspec
from mcp import types
from mcp.types.version import LATEST_HANDSHAKE_VERSION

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
from gateway.api.services import Services
from gateway.common.tasks import Background
from gateway.core.decoding import check_body
from gateway.core.options import GatewayOptions
from gateway.errors import ErrorScope, GatewayError
from gateway.identity import Policy, Principal
from gateway.toolspec import in_thread

_GOODBYE_SECONDS = 1  # for the requests that are under way when the input ends. Clients send a signal after two.


def take_standard_streams() -> tuple[BinaryIO, BinaryIO]:
    """Keep both for the protocol. From here on, whatever a plugin or its program prints goes to standard error."""
    incoming = os.fdopen(os.dup(0), "rb")
    outgoing = os.fdopen(os.dup(1), "wb")
    with Path(os.devnull).open("rb") as nothing:
        os.dup2(nothing.fileno(), 0)
    os.dup2(2, 1)
    sys.stdout = sys.stderr
    return incoming, outgoing


@dataclass
class StdioServer:
    services: Services
    outgoing: BinaryIO
    options: GatewayOptions
    agent: str | None = None
    by_search: bool = False
    _client: Client = field(default_factory=lambda: Client(LATEST_HANDSHAKE_VERSION))
    _tasks: Background = field(default_factory=Background)
    _running: dict[int | str | None, "asyncio.Task[None]"] = field(default_factory=dict)
    _writing: asyncio.Lock = field(default_factory=asyncio.Lock)

    async def serve(self, incoming: BinaryIO) -> None:
        """Until the client closes our input."""
        await self._policy()  # a wrong session id ends the command at once
        self._client.begin_session()
        try:
            while line := await in_thread(incoming.readline):
                if line.strip():
                    await self._take(line)
            if self._running:
                await asyncio.wait(self._running.values(), timeout=_GOODBYE_SECONDS)
        finally:
            await self._tasks.close()

    async def _take(self, line: bytes) -> None:
        limits = self.services.config.limits
        try:
            check_body(line, limits.json_depth, limits.json_values)
            message = read_message(line)
        except GatewayError as error:
            await self._send(ProtocolError(types.PARSE_ERROR, error.message).reply(None))
            return
        except ProtocolError as error:
            await self._send(error.reply(None))
            return
        if message.method == "notifications/cancelled":
            cancelled = (message.params or {}).get("requestId")
            if isinstance(cancelled, int | str) and cancelled in self._running:
                self._running[cancelled].cancel()
        elif message.method == "notifications/initialized":
            self._tasks.start(self._announce_changes(message))
        elif message.method is None or message.id is None:
            self._tasks.start(self._take_notice(message))
        else:
            task = self._running[message.id] = self._tasks.start(self._answer(message))
            task.add_done_callback(lambda _: self._running.pop(message.id, None))

    async def _answer(self, message: Message) -> None:
        with ErrorScope():
            try:
                reply = await self._reply_to(message)
            except WithdrawnError:
                return
            except ProtocolError as error:
                reply = error.reply(message.id)
            except Exception as error:
                reply = ProtocolError.internal(error).reply(message.id)
        await self._send(reply)

    async def _reply_to(self, message: Message) -> Json:
        request = await self._request_of(message)
        meta = request.params.get("_meta")
        if isinstance(meta, dict) and types.PROTOCOL_VERSION_META_KEY in meta:
            request.client = methods.modern_client(request)
        reply = await methods.answer(request)
        if request.method == "initialize":
            self._client = request.client
        return reply

    async def _take_notice(self, message: Message) -> None:
        await methods.take_notice(await self._request_of(message), message)

    async def _announce_changes(self, message: Message) -> None:
        await changes.announce(await self._request_of(message))

    async def _request_of(self, message: Message) -> McpRequest:
        return McpRequest(
            services=self.services,
            policy=await self._policy(),
            client=self._client,
            id=message.id,
            method=message.method or "",
            params=message.params or {},
            send=self._send,
            by_search=self.by_search,
        )

    async def _policy(self) -> Policy:
        policy = await self.services.access.policy(Principal(), self.options)
        if self.agent is not None:
            policy.use_agent(self.agent, self.services.engine.agents)
        return policy

    async def _send(self, message: Json) -> None:
        def write() -> None:
            self.outgoing.write(msgspec.json.encode(message) + b"\n")
            self.outgoing.flush()

        async with self._writing:
            await in_thread(write)
