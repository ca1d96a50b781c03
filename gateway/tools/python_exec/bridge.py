"""The gateway's end of the line on which sandboxed code calls tools. Nothing that comes down it is trusted."""

import asyncio
import socket
from collections.abc import AsyncIterator
from contextlib import asynccontextmanager, suppress
from functools import partial
from typing import Any

import msgspec

from gateway.common.heavy import HEAVY_BYTES, off_loop_if_heavy
from gateway.common.tasks import uninterrupted
from gateway.core.decoding import check_body, decode
from gateway.errors import GatewayError, TooLargeError
from gateway.toolspec import Host, ToolResult

CALLS_AT_ONCE = 16
MAX_CALL_BYTES = 8 * 1024 * 1024
"""`client.py` has the same figure, so that the code gets an exception."""
MAX_CALL_VALUES = 500_000
"""In a call's arguments. Building many more would hold up every other request."""

_MAX_DEPTH = 100


class _Call(msgspec.Struct):
    id: int
    name: str
    arguments: msgspec.Raw


_CALL = msgspec.json.Decoder(_Call)
_ARGUMENTS = msgspec.json.Decoder(dict[str, Any])


@asynccontextmanager
async def serving(host: Host, own_name: str, max_calls: int) -> AsyncIterator[int]:
    """Gives the descriptor for the code. However it ends, none of the code's calls is left running."""
    ours, theirs = socket.socketpair()
    with ours, theirs:
        reader, writer = await asyncio.open_connection(sock=ours, limit=MAX_CALL_BYTES)
        bridge = _Bridge(host, own_name, max_calls, writer)
        bridge.tasks.add(asyncio.create_task(bridge.listen(reader)))
        try:
            yield theirs.fileno()
        finally:
            writer.transport.abort()
            for task in bridge.tasks:
                task.cancel()
            await uninterrupted(asyncio.wait(bridge.tasks))


class _Bridge:
    def __init__(self, host: Host, own_name: str, max_calls: int, writer: asyncio.StreamWriter) -> None:
        self.tasks: set[asyncio.Task[None]] = set()
        self._host = host
        self._own_name = own_name
        self._max_calls = max_calls
        self._writer = writer
        self._slots = asyncio.Semaphore(CALLS_AT_ONCE)
        self._made = 0

    async def listen(self, reader: asyncio.StreamReader) -> None:
        """What is not a call ends the line."""
        with suppress(ValueError, ConnectionError, GatewayError):
            while line := await reader.readline():
                await off_loop_if_heavy(line, partial(check_body, line, _MAX_DEPTH), HEAVY_BYTES)
                call = _CALL.decode(line)
                await self._slots.acquire()
                task = asyncio.create_task(self._answer(call))
                self.tasks.add(task)
                task.add_done_callback(self.tasks.discard)
        self._writer.close()

    async def _answer(self, call: _Call) -> None:
        try:
            result = await self._result(call)
            if result.success:
                reply = {"id": call.id, "data": _with_paths(result)}
            else:
                reply = {"id": call.id, "error": result.error}
            line = await off_loop_if_heavy(reply, lambda: msgspec.json.encode(reply) + b"\n")
            if not self._writer.is_closing():
                self._writer.write(line)
                with suppress(ConnectionError):
                    await self._writer.drain()
        finally:
            self._slots.release()

    async def _result(self, call: _Call) -> ToolResult:
        self._made += 1
        if self._made > self._max_calls:
            return ToolResult(error=f"Code can make {self._max_calls} calls (max_tool_calls), so this one did not run.")
        if call.name == self._own_name:
            return ToolResult(error=f"Code cannot call {self._own_name}.")
        encoded = bytes(call.arguments)
        try:
            await off_loop_if_heavy(encoded, partial(check_body, encoded, _MAX_DEPTH, MAX_CALL_VALUES), HEAVY_BYTES)
            arguments = decode(encoded, _ARGUMENTS, "arguments")
        except TooLargeError:
            return ToolResult(error=f"A call's arguments can have {MAX_CALL_VALUES:,} values. Pass more in a file.")
        except GatewayError as error:
            return ToolResult(error=error.message)
        return await self._host.call_tool(call.name, arguments)


def _with_paths(result: ToolResult) -> Any:
    """The model is told where a result's files were saved. Code finds that in `attachments`, unless the data says."""
    if not isinstance(result.data, dict):
        return result.data
    paths = [each.path for each in result.attachments]
    if all(path in result.data.values() for path in paths):
        return result.data
    return {"attachments": paths} | result.data
