"""The connection to one MCP server, kept up for as long as the gateway runs.

One task owns it, since the SDK's contexts must be left by the task that entered them. That task connects, lists the
tools, and lists them again whenever there is news or doubt. The list doubles as the sign of life: where it fails,
the task starts afresh. Calls run in their callers' tasks, side by side.
"""

import asyncio
import logging
import math
from collections import deque
from collections.abc import Awaitable, Callable
from importlib.metadata import version
from typing import Any, NamedTuple

import anyio
from mcp import Client, types
from mcp.client.subscriptions import SubscriptionLost
from mcp.shared.exceptions import ConnectionClosedError, MCPError, SessionNotFoundError
from mcp.types.version import MODERN_PROTOCOL_VERSIONS

from gateway.common.redaction import Secrets
from gateway.tools.mcp.lenience import Lenience
from gateway.tools.mcp.settings import McpServerSettings
from gateway.tools.mcp.transports import over_http, over_stdio
from gateway.toolspec import ToolError

log = logging.getLogger("toolway")

RELIST_SECONDS = 30
FIRST_RETRY_SECONDS = 0.5
LAST_RETRY_SECONDS = 30
RELISTEN_SECONDS = 1
QUIET_SECONDS = 0.1  # between two lists, however many changes are announced
GOODBYE_SECONDS = 5
MAX_PAGES = 1000
NOTE_CHARS = 300
STARTING = "it is still starting"


class ServerOffer(NamedTuple):
    """What a server offers."""

    tools: list[types.Tool]
    unreadable: dict[str, str]
    """The names of other tools, each with what is wrong with it."""
    instructions: str | None


class Connection:
    def __init__(
        self,
        name: str,
        server: McpServerSettings,
        on_offer: Callable[[ServerOffer], None] | None = None,
        secrets: Secrets | None = None,
    ) -> None:
        self.name = name
        self.error: str | None = STARTING
        """None while connected."""
        self.offer: ServerOffer | None = None
        """The latest. It is the same object until it changes, and stays while the server is away."""
        self._server = server
        self._on_offer = on_offer
        self._secrets = Secrets(server.secrets()).joined(secrets or Secrets())
        self._notes: deque[str] = deque(maxlen=5)
        self._client: Client | None = None
        self._lost: str | None = None  # why the present connection is known to be of no use
        self._lenience = Lenience()
        self._running = 0
        self._abandoned = False  # a call was given up on, and the server has not answered a list since
        self._doubt = asyncio.Event()  # the tools should be listed again now
        self._wanted = asyncio.Event()  # somebody is waiting for a connection
        self._attempt = asyncio.Event()  # set, and replaced, when an attempt to connect succeeds or fails
        self._scope = anyio.CancelScope()
        self._task = asyncio.create_task(self._keep_up(), name=f"mcp {name}")

    async def attempted(self) -> None:
        """Wait until the server is connected, or the present attempt has failed. This ends any pause between two."""
        if self._client is None and not self._task.done():
            self._wanted.set()
            await self._attempt.wait()

    async def close(self) -> None:
        self._scope.cancel()  # unlike `Task.cancel`, this lets the SDK finish killing the program
        await asyncio.shield(self._task)

    async def call(
        self, tool: str, arguments: dict[str, Any], tell: Callable[[str], Awaitable[None]], *, retry: bool = True
    ) -> types.CallToolResult:
        """`tell` is given the server's news of its progress."""

        async def on_progress(progress: float, total: float | None, message: str | None) -> None:
            await tell(message or (f"{progress:g} of {total:g}" if total else f"{progress:g}"))

        await self.attempted()
        if (client := self._client) is None:
            raise ToolError(f"The MCP server {self.name} is not connected, so nothing was run. Try again later.")
        self._running += 1
        try:
            return await client.call_tool(tool, arguments, progress_callback=on_progress)
        except asyncio.CancelledError:
            self._abandoned = True
            self._doubt.set()
            raise
        except ConnectionClosedError:
            self._doubt.set()
            raise ToolError(f"The MCP server {self.name} went away during the call, which may have run.") from None
        except Exception as error:
            if not (retry and isinstance(error, SessionNotFoundError)):
                raise ToolError(f"The MCP server {self.name} failed the call: {self._describe(error)}") from None
        finally:
            self._running -= 1
        # The server has restarted, and turned the call away unread, so it is safe to send again.
        if client is self._client:
            self._lose("it has forgotten our session")
        return await self.call(tool, arguments, tell, retry=False)

    async def _keep_up(self) -> None:
        pause = FIRST_RETRY_SECONDS
        reported = None
        with self._scope:
            while True:
                began = anyio.current_time()
                attempt = self._attempt
                self._lost = None
                self._notes.clear()
                try:
                    await self._serve()
                except Exception as error:
                    self.error = "; ".join([self._lost or self._describe(error), *dict.fromkeys(self._notes.copy())])
                if attempt.is_set() or self.error != reported:  # once for each loss, and not for every try
                    log.warning("The MCP server %s is not connected: %s", self.name, reported := self.error)
                if not attempt.is_set():
                    self._end_attempt()
                if anyio.current_time() - began > LAST_RETRY_SECONDS:
                    pause = FIRST_RETRY_SECONDS
                with anyio.move_on_after(pause):
                    await self._wanted.wait()
                pause = min(pause * 2, LAST_RETRY_SECONDS)
        self.error = "it was closed"
        self._end_attempt()

    async def _serve(self) -> None:
        """Connect, and raise when the connection is lost."""
        if self._server.url:
            transport = over_http(self._server, self._note)
        else:
            transport = over_stdio(self._server, self._note, lambda: self._lose("the program has exited"))
        client = Client(
            transport,
            client_info=types.Implementation(name="toolway", version=version("toolway")),
            message_handler=self._on_message,
            cache=None,
            middleware=[self._lenience],
            validate_tool_results=False,  # the tool has run by then, and the model is better off with its result
        )
        self._doubt.clear()
        with anyio.fail_after(self._server.connect_timeout) as limit:
            async with client, anyio.create_task_group() as tasks:
                self._take(await _list_tools(client, self._lenience))
                limit.deadline = math.inf
                self._client = client
                self.error = None
                self._abandoned = False
                self._notes.clear()
                self._end_attempt()
                log.info("The MCP server %s is connected", self.name)
                tasks.start_soon(self._listen, client)
                try:
                    await self._watch(client)
                except Exception as error:
                    self._lose(self._describe(error))
                    raise
                finally:
                    self._client = None
                    limit.deadline = anyio.current_time() + GOODBYE_SECONDS

    async def _watch(self, client: Client) -> None:
        while True:
            with anyio.move_on_after(RELIST_SECONDS):
                await self._doubt.wait()
            self._doubt.clear()
            if self._lost:
                raise ConnectionError(self._lost)
            with anyio.move_on_after(self._server.connect_timeout) as limit:
                self._take(await _list_tools(client, self._lenience))
                self._abandoned = False
            if limit.cancelled_caught and (self._abandoned or not self._running):  # else it is busy with a long call
                raise TimeoutError
            await anyio.sleep(QUIET_SECONDS)

    async def _listen(self, client: Client) -> None:
        """In the newer protocol, a server announces changes only on a stream that the client asks for."""
        tools = client.server_capabilities.tools
        while client.protocol_version in MODERN_PROTOCOL_VERSIONS and tools and tools.list_changed:
            try:
                async with client.listen(tools_list_changed=True) as changes:
                    self._doubt.set()  # for a change before the stream was open
                    async for _ in changes:
                        self._doubt.set()
            except (SubscriptionLost, ConnectionClosedError):
                self._doubt.set()
            except MCPError:
                return  # it offers no such stream, so the regular list must do
            await anyio.sleep(RELISTEN_SECONDS)

    async def _on_message(self, message: object) -> None:
        if isinstance(message, types.ToolListChangedNotification):
            self._doubt.set()

    def _take(self, offer: ServerOffer) -> None:
        if offer.instructions:  # they go to the model
            offer = offer._replace(instructions=self._secrets.redact(offer.instructions))
        if offer != self.offer:
            self.offer = offer
        if self._on_offer:
            self._on_offer(offer)

    def _lose(self, reason: str) -> None:
        self._lost = self._lost or reason
        self._client = None
        self.error = self._lost
        self._doubt.set()

    def _end_attempt(self) -> None:
        self._wanted.clear()
        self._attempt.set()
        self._attempt = asyncio.Event()

    def _note(self, line: str) -> None:
        line = self._secrets.redact(line)
        log.debug("%s: %s", self.name, line)
        self._notes.append(line[:NOTE_CHARS])

    def _describe(self, error: BaseException) -> str:
        while isinstance(error, BaseExceptionGroup):
            error = error.exceptions[0]
        if isinstance(error, TimeoutError):
            return f"no answer within its connect_timeout of {self._server.connect_timeout:g} s"
        return self._secrets.redact(str(error) or type(error).__name__)


async def _list_tools(client: Client, lenience: Lenience) -> ServerOffer:
    tools: list[types.Tool] = []
    cursor = None
    for _ in range(MAX_PAGES):
        page = await client.list_tools(cursor=cursor)
        tools += map(lenience.with_own_schemas, page.tools)
        if not (cursor := page.next_cursor):
            return ServerOffer(tools, lenience.unreadable, client.instructions)
    raise ValueError(f"its list of tools goes on for more than {MAX_PAGES:,} pages")
