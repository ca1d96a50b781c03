"""A server that is a program of ours, and speaks on its standard input and output.

To the SDK this is a transport. But a call of a tool goes straight down the pipe, under an id that the SDK never
reaches, since the SDK's way there and back would add over half to the CPU of a call.
"""

import asyncio
import itertools
import os
import shutil
import sysconfig
import threading
from collections import deque
from collections.abc import AsyncIterator, Awaitable, Callable
from contextlib import asynccontextmanager, suppress
from functools import partial
from pathlib import Path
from subprocess import PIPE
from typing import Any, cast

import anyio
import msgspec
import pydantic_core
from mcp import types
from mcp.client.stdio import FORCE_KILL_TIMEOUT, PROCESS_TERMINATION_TIMEOUT, get_default_environment
from mcp.os.posix.utilities import terminate_posix_process_tree
from mcp.shared.exceptions import ConnectionClosedError, MCPError
from mcp.shared.message import SessionMessage

from gateway.core.decoding import without_half_characters
from gateway.tools.mcp.lenience import mended_result
from gateway.tools.mcp.settings import McpServerSettings
from gateway.toolspec import in_thread

Json = dict[str, Any]
OnProgress = Callable[[float, float | None, str | None], Awaitable[None]]

MAX_LINE_CHARS = 64 * 1024

_FIRST_ID = 1_000_000_000
_ENVELOPE = (types.PROTOCOL_VERSION_META_KEY, types.CLIENT_INFO_META_KEY, types.CLIENT_CAPABILITIES_META_KEY)


class Program(asyncio.SubprocessProtocol):
    def __init__(self, server: McpServerSettings, note: Callable[[str], None], on_exit: Callable[[], None]) -> None:
        """`note` is given each line of its standard error."""
        self._server = server
        self._note = note
        self._on_exit = on_exit
        self._unfinished: list[bytes] = []  # the pieces of a line
        self._for_the_sdk: deque[Any] = deque()
        self._has_output = asyncio.Event()
        self._has_ended = False
        self._has_exited = asyncio.Event()
        self._ids = itertools.count(_FIRST_ID)
        self._calls: dict[int, asyncio.Queue[Json | None]] = {}
        self._envelope: Json = {}  # what the newer protocol has each request say of its client

    @asynccontextmanager
    async def started(self) -> AsyncIterator[tuple[Any, Any]]:
        """The SDK's streams. On leaving, the program is ended, with all that it has started."""
        server = self._server
        sender, incoming = anyio.create_memory_object_stream[Any]()
        outgoing, receiver = anyio.create_memory_object_stream[SessionMessage]()
        async with sender, incoming, outgoing, receiver, _lines_to(self._note) as stderr:
            with anyio.CancelScope(shield=True):
                await asyncio.get_running_loop().subprocess_exec(
                    lambda: self,
                    _program(server),
                    *server.arguments,
                    stdin=PIPE,
                    stdout=PIPE,
                    stderr=stderr,
                    env=get_default_environment() | server.environment,
                    cwd=server.cwd,
                    start_new_session=True,
                )
            try:
                async with anyio.create_task_group() as tasks:
                    tasks.start_soon(self._pass_to_the_sdk, sender)
                    tasks.start_soon(self._pass_from_the_sdk, receiver)
                    yield incoming, outgoing
                    tasks.cancel_scope.cancel()
            finally:
                with anyio.CancelScope(shield=True):
                    await self._stop()

    async def call_tool(
        self,
        name: str,
        arguments: Json,
        *,
        progress_callback: OnProgress,
        input_responses: dict[str, types.ElicitResult] | None,
        request_state: str | None,
        allow_input_required: bool,
    ) -> types.CallToolResult | types.InputRequiredResult:
        """As the SDK's session has it."""
        if self._has_ended:
            raise _closed()
        number = next(self._ids)
        params: Json = {"name": name, "arguments": arguments, "_meta": {"progressToken": number, **self._envelope}}
        if input_responses:
            params["inputResponses"] = {
                key: each.model_dump(exclude_none=True) for key, each in input_responses.items()
            }
        if request_state is not None:
            params["requestState"] = request_state
        news = self._calls[number] = asyncio.Queue()
        try:
            self._write({"jsonrpc": "2.0", "id": number, "method": "tools/call", "params": params})
            message = await news.get()
            while message and "method" in message:
                await _tell(progress_callback, message["params"])
                message = await news.get()
        except asyncio.CancelledError:
            self._write({"jsonrpc": "2.0", "method": "notifications/cancelled", "params": {"requestId": number}})
            raise
        finally:
            del self._calls[number]
        if message is None:
            raise _closed()
        if message.get("error") is not None:
            raise MCPError.from_error_data(types.ErrorData.model_validate(message["error"]))
        result = message.get("result")
        if not isinstance(result, dict):
            raise ValueError("its answer has no result")
        if allow_input_required and result.get("resultType") == "input_required":
            return types.InputRequiredResult.model_validate(result, by_name=False)
        with suppress(pydantic_core.ValidationError):
            return types.CallToolResult.model_validate(result, by_name=False)
        return types.CallToolResult.model_validate(mended_result(result), by_name=False)

    # Writing

    async def _pass_from_the_sdk(self, receiver: Any) -> None:
        async for each in receiver:
            message = each.message.model_dump(mode="json", by_alias=True, exclude_unset=True)
            if "method" in message and "id" in message:
                meta = (message.get("params") or {}).get("_meta") or {}
                self._envelope = {key: meta[key] for key in _ENVELOPE if key in meta}
            self._write(message)

    def _write(self, message: Json) -> None:
        if not self._input.is_closing():
            self._input.write(msgspec.json.encode(message) + b"\n")

    # Reading

    def pipe_data_received(self, fd: int, data: bytes | str) -> None:
        *lines, rest = cast("bytes", data).split(b"\n")
        if lines and self._unfinished:
            lines[0] = b"".join([*self._unfinished, lines[0]])
            self._unfinished = []
        if rest:
            self._unfinished.append(rest)
        for line in lines:
            self._take(line)
        if self._for_the_sdk:
            self._output.pause_reading()  # until the SDK has taken them
            self._has_output.set()

    def _take(self, line: bytes) -> None:
        message = _parsed(line)
        if self._has_ended or not isinstance(message, dict):  # such as a line of its log
            return
        number = _call_of(message)
        if number is None:
            self._for_the_sdk.append(message)
        elif number in self._calls:
            self._calls[number].put_nowait(message)

    async def _pass_to_the_sdk(self, sender: Any) -> None:
        with suppress(anyio.BrokenResourceError):
            while self._for_the_sdk or not self._has_ended:
                await self._has_output.wait()
                while self._for_the_sdk:
                    with suppress(pydantic_core.ValidationError):
                        message = self._for_the_sdk.popleft()
                        await sender.send(
                            SessionMessage(types.jsonrpc_message_adapter.validate_python(message, by_name=False))
                        )
                self._has_output.clear()
                self._resume_reading()
            await sender.aclose()
            self._on_exit()

    def _resume_reading(self) -> None:
        if not self._output.is_closing():
            self._output.resume_reading()

    # Its life

    def connection_made(self, transport: asyncio.BaseTransport) -> None:
        self._process = cast("asyncio.SubprocessTransport", transport)
        self._input = cast("asyncio.WriteTransport", self._process.get_pipe_transport(0))
        self._output = cast("asyncio.ReadTransport", self._process.get_pipe_transport(1))

    def pipe_connection_lost(self, fd: int, exc: Exception | None) -> None:
        if fd == 1 or exc:
            self._end()

    def process_exited(self) -> None:
        self._has_exited.set()

    def _end(self) -> None:
        self._has_ended = True
        self._has_output.set()
        for news in self._calls.values():
            news.put_nowait(None)

    async def _stop(self) -> None:
        """As the protocol has it: close its input, give it a moment, and then use signals."""
        self._end()
        self._resume_reading()  # it must not be kept from ending by a full pipe
        self._input.close()
        if not await self._exits_within(PROCESS_TERMINATION_TIMEOUT):
            await terminate_posix_process_tree(cast("Any", _Leader(self._process.get_pid())), FORCE_KILL_TIMEOUT)
            await self._exits_within(FORCE_KILL_TIMEOUT)
        with suppress(PermissionError):
            self._process.close()

    async def _exits_within(self, seconds: float) -> bool:
        with anyio.move_on_after(seconds):
            await self._has_exited.wait()
        return self._has_exited.is_set()


class _Leader(msgspec.Struct):
    """As much of a process as the SDK needs to end its group."""

    pid: int
    returncode: None = None


def _closed() -> ConnectionClosedError:
    return ConnectionClosedError(code=types.CONNECTION_CLOSED, message="Connection closed")


def _parsed(line: bytes) -> Any:
    with suppress(ValueError):
        return pydantic_core.from_json(line)
    with suppress(ValueError):
        return pydantic_core.from_json(without_half_characters(line.decode(errors="replace").encode()))
    return None


def _call_of(message: Json) -> int | None:
    """The id of the call that it answers or tells the progress of, if that is not the SDK's."""
    number = None
    if "method" not in message:
        number = message.get("id")
    elif message["method"] == "notifications/progress" and isinstance(message.get("params"), dict):
        number = message["params"].get("progressToken")
    if isinstance(number, str) and number.isdecimal() and len(number) < 20:
        number = int(number)
    return number if isinstance(number, int) and number >= _FIRST_ID else None


async def _tell(on_progress: OnProgress, params: Json) -> None:
    with suppress(pydantic_core.ValidationError):
        progress = types.ProgressNotificationParams.model_validate(params, by_name=False)
        await on_progress(progress.progress, progress.total, progress.message)


def _program(server: McpServerSettings) -> str:
    """A server installed beside Toolway is found even where that environment was never activated."""
    command = os.path.expanduser(server.command or "")  # noqa: PTH111 - it keeps a `./`
    folder = server.cwd or Path()
    if not folder.is_dir():
        raise FileNotFoundError(f"its `cwd`, {folder}, is not a folder")
    if os.sep in command:
        command = str(folder.absolute() / command)
    path = server.environment.get("PATH", os.environ.get("PATH", os.defpath))
    if found := shutil.which(command, path=os.pathsep.join([path, sysconfig.get_path("scripts")])):
        return found
    advice = "put its arguments in `args`" if " " in command else "install it, or give the path of an executable"
    raise FileNotFoundError(f"its `command` was not found; {advice}")


@asynccontextmanager
async def _lines_to(note: Callable[[str], None]) -> AsyncIterator[Any]:
    """A file for a child to write to. `note` is called, in another thread, with each line."""
    reading, writing = os.pipe()

    def read() -> None:
        with os.fdopen(reading, errors="replace") as pipe:
            for line in iter(partial(pipe.readline, MAX_LINE_CHARS), ""):
                if line.strip():
                    note(line.strip())

    reader = threading.Thread(target=read, daemon=True)
    reader.start()
    try:
        with os.fdopen(writing, "w") as file:
            yield file
    finally:
        await in_thread(partial(reader.join, 0.5))  # for its last words
