"""One connection to an MCP server, kept up until it is closed.

One task owns it, since the SDK's contexts must be left by the task that entered them. That task connects, reads the
server's lists, and reads them again whenever there is news or doubt. They double as the sign of life: where they fail,
the task starts afresh. Requests run in their callers' tasks, side by side.
"""

import asyncio
import logging
import math
import random
from collections import deque
from collections.abc import AsyncIterator, Awaitable, Callable, Sequence
from contextlib import asynccontextmanager, suppress
from contextvars import Context, ContextVar
from dataclasses import dataclass
from importlib.metadata import version
from typing import Any, TypeVar

import anyio
import httpx2
from mcp import Client, types
from mcp.client.oauth import AuthorizationRequiredError, OAuthError
from mcp.client.subscriptions import SubscriptionLost
from mcp.shared.exceptions import ConnectionClosedError, MCPError, SessionNotFoundError
from mcp.shared.subscriptions import ResourceUpdated, ServerEvent
from mcp.types.version import MODERN_PROTOCOL_VERSIONS
from opentelemetry.trace import get_current_span

from gateway.common.redaction import Secrets
from gateway.tools.mcp.lenience import Lenience
from gateway.tools.mcp.offer import OfferReader, ServerOffer
from gateway.tools.mcp.program import Program
from gateway.tools.mcp.settings import McpServerSettings
from gateway.tools.mcp.transports import BusyError, Http
from gateway.toolspec import Host, ToolError

T = TypeVar("T")
Ask = Callable[[types.ElicitRequestParams], Awaitable[types.ElicitResult]]
OnChange = Callable[[ServerEvent], None]
OnOffer = Callable[["Connection", ServerOffer], Awaitable[None]]

log = logging.getLogger("toolway")

RELIST_SECONDS = 30
"""Where the server does not say how long its lists are fresh."""
LEAST_RELIST_SECONDS = 1
MOST_RELIST_SECONDS = 24 * 3600
FIRST_RETRY_SECONDS = 0.5
LAST_RETRY_SECONDS = 30
RELISTEN_SECONDS = 1
QUIET_SECONDS = 0.1  # between two lists, however many changes are announced
GOODBYE_SECONDS = 5
NOTE_CHARS = 300
STARTING = "it is still starting"

_FROM_SSE_SERVERS = (400, 404, 405)
"""How one that has only HTTP+SSE answers a POST to its URL."""
_NO_ANSWER = (types.CONNECTION_CLOSED, types.REQUEST_TIMEOUT, types.PARSE_ERROR)
"""Errors that stand in for an answer which was lost, on its way to us or to a proxy."""
_LIST_NOTICES = (
    types.ToolListChangedNotification,
    types.PromptListChangedNotification,
    types.ResourceListChangedNotification,
)


class McpRefusal(ToolError):  # noqa: N818
    """The server answered with a protocol error."""

    def __init__(self, message: str, error: types.ErrorData) -> None:
        super().__init__(message)
        self.error = error


def not_connected(name: str) -> ToolError:
    return ToolError(f"The MCP server {name} is not connected, so nothing was run. Try again later.")


class _Client(Client):
    program: Program | None = None


def tool_caller(client: Client) -> Any:
    """What has the quickest `call_tool`. A call that is being traced needs the SDK's, which passes the trace on."""
    if isinstance(client, _Client) and client.program and not get_current_span().is_recording():
        return client.program
    return client.session


@dataclass(eq=False)
class _Request:
    ask: Ask | None
    is_unfinished: bool = False
    """HTTP has said that the server may still be at work on it."""


_sending: ContextVar[_Request | None] = ContextVar("mcp_request", default=None)
"""The SDK carries it to a question that comes in the answer to a request, or on that request's own stream."""


class Connection:
    def __init__(
        self,
        name: str,
        server: McpServerSettings,
        on_offer: OnOffer,
        *,
        secrets: Secrets | None = None,
        auth: Callable[[Callable[[str], None]], httpx2.Auth] | None = None,
    ) -> None:
        """`on_offer` is awaited with each new offer, before that takes effect. `secrets` has the settings' too.

        `auth` makes what signs its requests, given a function to tell of each token.
        """
        self.name = name
        self.error: str | None = STARTING
        """None while connected."""
        self.challenge: AuthorizationRequiredError | None = None
        """Set while it is not connected for want of a sign-in."""
        self.is_refused = False
        """The latest attempt to connect got 401 or 403."""
        self.may_be_refused = False
        """That is expected, since it has no user's credentials."""
        self.offer: ServerOffer | None = None
        """The latest. It is the same object until it changes, and stays while the server is away."""
        self.holds_state: bool | None = None
        """Whether the server can tell this connection from another. None until it has connected."""
        self.is_used = False
        """A caller's request has been sent on it."""
        self.polls = False
        """It reads the lists whenever they are stale, and not only once somebody needs them."""
        self.secrets = secrets or Secrets(server.secrets())
        self._server = server
        self._on_offer = on_offer
        self.tokens: deque[str] = deque(maxlen=4)
        """The latest that it has sent."""
        self._auth = auth(self._note_token) if auth else None
        self._notes: deque[str] = deque(maxlen=5)
        self._client: Client | None = None
        self._lost: str | None = None  # why the present connection is known to be of no use
        self._lenience = Lenience()
        self._running: list[_Request] = []
        self._abandoned = False  # a call was given up on, and the server has not answered a list since
        self._subscribers: dict[str, list[OnChange]] = {}  # by a resource's URI
        self._ttl: float | None = None
        self._stale_at = 0.0
        self._quiet_until = 0.0  # as the server has asked
        self._doubt = asyncio.Event()  # the lists should be read again now
        self._listed = asyncio.Event()  # set, and replaced, when a try at that ends
        self._wanted = asyncio.Event()  # somebody is waiting for a connection
        self._attempt = asyncio.Event()  # set, and replaced, when an attempt to connect succeeds or fails
        self._scope = anyio.CancelScope()
        self._task = asyncio.create_task(self._keep_up(), name=f"mcp {name}", context=Context())

    async def attempted(self) -> None:
        """Wait until the server is connected, or the present attempt has failed.

        This ends any pause between two, but one that the server has asked for.
        """
        if self._client is None and not self._task.done() and anyio.current_time() >= self._quiet_until:
            self._wanted.set()
            await self._attempt.wait()

    def doubt(self) -> None:
        """Have the lists read again."""
        self._doubt.set()

    async def freshen(self) -> None:
        """Read stale lists again. Only those that are past the server's own `ttlMs` are waited for."""
        if self._client and anyio.current_time() >= max(self._stale_at, self._quiet_until):
            self._doubt.set()
            if self._ttl:
                await self._listed.wait()

    async def close(self) -> None:
        self._scope.cancel()  # unlike `Task.cancel`, this lets the SDK finish killing the program
        await asyncio.shield(self._task)

    async def send(
        self, host: Host, request: Callable[[Client], Awaitable[T]], ask: Ask | None = None, *, retry: bool = True
    ) -> T:
        """Raises `ToolError`, or the SDK's `AuthorizationRequiredError`. Tells `host` if the request may yet run."""
        if self._client is None:
            await self.attempted()
        client = self._client
        if client is None:
            raise not_connected(self.name)
        self.is_used = True
        running = _Request(ask)
        self._running.append(running)
        token = _sending.set(running)
        try:
            return await request(client)
        except asyncio.CancelledError:
            self._abandoned = True
            self._doubt.set()
            raise
        except Exception as error:
            if not (retry and isinstance(error, SessionNotFoundError)):
                host.may_go_on |= running.is_unfinished or _is_unanswered(error)
                raise self._failure(error) from None
        finally:
            _sending.reset(token)
            self._running.remove(running)
        # The server has restarted, and turned the request away unread, so it is safe to send again.
        if client is self._client:
            self._lose("it has forgotten our session")
        return await self.send(host, request, ask, retry=False)

    def _failure(self, error: BaseException) -> BaseException:
        error = _first_of(error)
        if isinstance(error, AuthorizationRequiredError | ToolError):
            return error
        if isinstance(error, ConnectionClosedError):
            self._doubt.set()
            return ToolError(f"The MCP server {self.name} went away during the call, which may have run.")
        message = f"The MCP server {self.name} failed the call: {self._describe(error)}"
        if isinstance(error, MCPError):
            masked = self.secrets.redact_data(error.error.model_dump())
            return McpRefusal(message, types.ErrorData.model_validate(masked))
        return ToolError(message)

    async def _on_question(self, context: Any, params: types.ElicitRequestParams) -> types.ElicitResult:
        """An old server's question need not say which request caused it. It is declined unless only one can have."""
        cause = _sending.get()
        if cause is None and len(self._running) == 1 and not self._abandoned:
            cause = self._running[0]
        if cause is None or cause.ask is None or cause not in self._running:
            log.warning("A question of the MCP server %s was declined: it is not known which call caused it", self.name)
            return types.ElicitResult(action="decline")
        return await cause.ask(params)

    # Changes to single resources

    @asynccontextmanager
    async def subscribed(self, uris: Sequence[str], on_change: OnChange) -> AsyncIterator[None]:
        """The server has been asked by the time that this is entered. It is asked again on each new connection."""
        for uri in uris:
            self._subscribers.setdefault(uri, []).append(on_change)
        asked = asyncio.Event()
        task = asyncio.create_task(self._keep_subscribed(uris, on_change, asked), context=Context())
        try:
            with anyio.move_on_after(self._server.connect_timeout):
                await asked.wait()
            yield
        finally:
            task.cancel()
            for uri in uris:
                self._subscribers[uri].remove(on_change)
                if not self._subscribers[uri]:
                    del self._subscribers[uri]
                    await self._unsubscribe(uri)

    async def _keep_subscribed(self, uris: Sequence[str], on_change: OnChange, asked: asyncio.Event) -> None:
        while not self._task.done():
            reconnected = self._attempt
            try:
                if self._client:
                    await self._subscribe(self._client, uris, on_change, asked)
                asked.set()
                await reconnected.wait()
            except (SubscriptionLost, ConnectionClosedError, BusyError, OAuthError):
                asked.set()
                await anyio.sleep(RELISTEN_SECONDS)
            except MCPError:  # it takes no subscriptions
                asked.set()
                await reconnected.wait()

    async def _subscribe(self, client: Client, uris: Sequence[str], on_change: OnChange, asked: asyncio.Event) -> None:
        self.is_used = True
        if not _is_modern(client):
            for uri in uris:
                request = types.SubscribeRequest(params=types.SubscribeRequestParams(uri=uri))
                await client.session.send_request(request, types.EmptyResult)
            return
        async with client.listen(resource_subscriptions=uris) as changes:
            asked.set()
            async for change in changes:
                on_change(change)
        raise SubscriptionLost("the server has ended the stream")

    async def _unsubscribe(self, uri: str) -> None:
        if self._client and not _is_modern(self._client):
            request = types.UnsubscribeRequest(params=types.UnsubscribeRequestParams(uri=uri))
            with anyio.move_on_after(GOODBYE_SECONDS, shield=True), suppress(MCPError, BusyError, OAuthError):
                await self._client.session.send_request(request, types.EmptyResult)

    # The task that owns it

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
                    await self._connect()
                except Exception as error:
                    self._failed(_first_of(error))
                is_news = attempt.is_set() or self.error != reported  # once for each loss, and not for every try
                if is_news and not (self.challenge or (self.is_refused and self.may_be_refused)):
                    log.warning("The MCP server %s is not connected: %s", self.name, self.error)
                reported = self.error
                if not attempt.is_set() or self._quiet_until > anyio.current_time():
                    self._end_attempt()
                if anyio.current_time() - began > LAST_RETRY_SECONDS:
                    pause = FIRST_RETRY_SECONDS
                await anyio.sleep_until(self._quiet_until)
                with anyio.move_on_after(math.inf if self.challenge else _jittered(pause)):
                    await self._wanted.wait()
                pause = min(pause * 2, LAST_RETRY_SECONDS)
        self.error = "it was closed"
        self._end_attempt()

    def _failed(self, error: BaseException) -> None:
        self.error = "; ".join([self._lost or self._describe(error), *dict.fromkeys(self._notes.copy())])
        self.challenge = None
        if isinstance(error, AuthorizationRequiredError):
            self.challenge = error
        if isinstance(error, BusyError) and error.seconds:
            self._quiet_until = anyio.current_time() + error.seconds

    async def _connect(self) -> None:
        """Raises when the connection is lost."""
        if not self._server.url:
            program = Program(self._server, self._note, lambda: self._lose("the program has exited"))
            await self._serve(program.started(), None, program)
            return
        attempt = self._attempt
        http = Http(self._server, self._note, self._auth, _mark_unfinished)
        try:
            await self._serve(http.streamable(), http)
        except Exception as refusal:
            self.is_refused = http.status in (401, 403)
            if attempt.is_set() or http.status not in _FROM_SSE_SERVERS:
                raise
            try:
                await self._serve(http.sse(lambda: self._lose("its stream of events has ended")), None)
            except Exception as error:
                self.is_refused = http.status in (401, 403)
                if attempt.is_set() or self.is_refused or isinstance(_first_of(error), OAuthError | BusyError):
                    raise
                raise refusal from None

    async def _serve(self, transport: Any, streamable: Http | None, program: Program | None = None) -> None:
        client = _Client(
            transport,
            client_info=types.Implementation(name="toolway", version=version("toolway")),
            message_handler=self._on_message,
            elicitation_callback=self._on_question,
            cache=None,
            middleware=[self._lenience],
            validate_tool_results=False,  # the tool has run by then, and the model is better off with its result
        )
        client.program = program
        self._doubt.clear()
        with anyio.fail_after(self._server.connect_timeout) as limit:
            async with client, anyio.create_task_group() as tasks:
                self.holds_state = streamable is None or streamable.has_session
                await self._list(client)
                limit.deadline = math.inf
                self._client = client
                self.error = None
                self.challenge = None
                self.is_refused = False
                self._abandoned = False
                self._notes.clear()
                self._end_attempt()
                log.log(logging.INFO if self.polls else logging.DEBUG, "The MCP server %s is connected", self.name)
                tasks.start_soon(self._listen, client)
                try:
                    await self._watch(client)
                except Exception as error:
                    self._lose(self._describe(error))
                    if streamable and streamable.status == 404:
                        await self._let_requests_end()
                    raise
                finally:
                    self._client = None
                    self._end_listing()
                    limit.deadline = anyio.current_time() + GOODBYE_SECONDS

    async def _let_requests_end(self) -> None:
        """The server has forgotten our session. A request that hears so itself is sent again; one cut off cannot be."""
        with anyio.move_on_after(GOODBYE_SECONDS):
            while self._running:  # noqa: ASYNC110
                await anyio.sleep(QUIET_SECONDS)

    async def _watch(self, client: Client) -> None:
        pause = FIRST_RETRY_SECONDS
        while True:
            with anyio.CancelScope(deadline=self._stale_at if self.polls else math.inf):
                await self._doubt.wait()
            self._doubt.clear()
            if self._lost:
                raise ConnectionError(self._lost)
            if anyio.current_time() < self._quiet_until:
                self._stale_at = self._quiet_until
                continue
            try:
                await self._list_again(client)
                pause = FIRST_RETRY_SECONDS
            except BusyError as busy:  # it is alive, so calls go on
                self._quiet_until = anyio.current_time() + _jittered(max(busy.seconds or 0, pause))
                self._stale_at = self._quiet_until
                pause = min(pause * 2, LAST_RETRY_SECONDS)
            self._end_listing()
            await anyio.sleep(QUIET_SECONDS)

    async def _list_again(self, client: Client) -> None:
        with anyio.move_on_after(self._server.connect_timeout) as limit:
            await self._list(client)
            self._abandoned = False
        if limit.cancelled_caught and (self._abandoned or not self._running):  # else it is busy with a long call
            raise TimeoutError

    async def _list(self, client: Client) -> None:
        reader = OfferReader(client, self._lenience)
        offer = await reader.read()
        self._ttl = reader.ttl
        fresh_for = min(max(reader.ttl or RELIST_SECONDS, LEAST_RELIST_SECONDS), MOST_RELIST_SECONDS)
        self._stale_at = anyio.current_time() + _jittered(fresh_for)
        if offer.instructions:  # they go to the model
            offer = offer._replace(instructions=self.secrets.redact(offer.instructions))
        if offer != self.offer:
            await self._on_offer(self, offer)
            self.offer = offer

    async def _listen(self, client: Client) -> None:
        """In the newer protocol, a server announces changes only on a stream that the client asks for."""
        has = client.server_capabilities
        tools = bool(has.tools and has.tools.list_changed)
        prompts = bool(has.prompts and has.prompts.list_changed)
        resources = bool(has.resources and has.resources.list_changed)
        while _is_modern(client) and (tools or prompts or resources):
            try:
                async with client.listen(
                    tools_list_changed=tools, prompts_list_changed=prompts, resources_list_changed=resources
                ) as changes:
                    self._doubt.set()  # for a change before the stream was open
                    async for _ in changes:
                        self._doubt.set()
            except (SubscriptionLost, ConnectionClosedError):
                self._doubt.set()
            except BusyError as busy:
                await anyio.sleep(_jittered(busy.seconds or LAST_RETRY_SECONDS))
            except (MCPError, OAuthError):
                return  # it offers no such stream, so the regular list must do
            await anyio.sleep(RELISTEN_SECONDS)

    async def _on_message(self, message: object) -> None:
        if isinstance(message, _LIST_NOTICES):
            self._doubt.set()
        elif isinstance(message, types.ResourceUpdatedNotification) and self._client and not _is_modern(self._client):
            for on_change in list(self._subscribers.get(message.params.uri, ())):
                on_change(ResourceUpdated(message.params.uri))

    def _lose(self, reason: str) -> None:
        self._lost = self._lost or reason
        self._client = None
        self.error = self._lost
        self._doubt.set()

    def _end_attempt(self) -> None:
        self._wanted.clear()
        self._attempt.set()
        self._attempt = asyncio.Event()

    def _end_listing(self) -> None:
        self._listed.set()
        self._listed = asyncio.Event()

    def _note_token(self, token: str) -> None:
        if token not in self.tokens:
            if len(self.tokens) == self.tokens.maxlen:
                self.secrets.discard(self.tokens[0])
            self.tokens.append(token)
            self.secrets.add([token])

    def _note(self, line: str) -> None:
        line = self.secrets.redact(line)
        log.debug("%s: %s", self.name, line)
        self._notes.append(line[:NOTE_CHARS])

    def _describe(self, error: BaseException) -> str:
        error = _first_of(error)
        if isinstance(error, TimeoutError):
            return f"no answer within its connect_timeout of {self._server.connect_timeout:g} s"
        return self.secrets.redact(str(error) or type(error).__name__)


def _first_of(error: BaseException) -> BaseException:
    while isinstance(error, BaseExceptionGroup):
        error = error.exceptions[0]
    return error


def _mark_unfinished() -> None:
    request = _sending.get()
    if request:
        request.is_unfinished = True


def _is_unanswered(error: BaseException) -> bool:
    error = _first_of(error)
    return isinstance(error, MCPError) and error.code in _NO_ANSWER


def _is_modern(client: Client) -> bool:
    return client.protocol_version in MODERN_PROTOCOL_VERSIONS


def _jittered(seconds: float) -> float:
    """So that replicas do not ask in step."""
    return seconds * random.uniform(1, 1.2)
