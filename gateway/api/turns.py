"""What the routes of all three APIs share: taking a turn, counting its tokens, and relaying another path."""

from collections.abc import Awaitable, Callable
from time import monotonic
from typing import Any

import msgspec
from litestar.types import ASGIApp

from gateway.api.exchange import Exchange
from gateway.api.following import follow
from gateway.api.request import ApiRequest
from gateway.common.patterns import matches
from gateway.dialects import DIALECTS, Dialect
from gateway.dialects.faults import lacks_api
from gateway.dialects.sink import Sink
from gateway.errors import UpstreamError
from gateway.relay.passthrough import Passthrough
from gateway.runs import admission
from gateway.runs.admission import admit_other_path, check_path
from gateway.runs.counting import count_tokens
from gateway.runs.responder import Responder

PREFIXES = ("/v1", "/openai/v1")
ANTHROPIC_PREFIX = "/anthropic/v1"
TURN_PATHS = {f"{prefix}/{each.path}": each for prefix in PREFIXES for each in DIALECTS.values()}
TURN_PATHS[f"{ANTHROPIC_PREFIX}/messages"] = DIALECTS["messages"]


async def take_turn(request: ApiRequest, dialect: Dialect) -> ASGIApp:
    body = await request.read_json()

    async def work(exchange: Exchange) -> None:
        services = request.services
        responder = Responder(services.engine, services.runs, dialect, request.activity, exchange)
        exchange.explain = responder.explain
        exchange.keep_alive = responder.keep_alive
        exchange.last_event = responder.last_event
        feed = await responder.answer(
            request.principal, dialect.read_request(body, request.plain_headers), _query(request)
        )
        if feed:
            await follow(exchange, feed, services.gate)

    return Exchange(request, work)


async def count(request: ApiRequest, dialect: Dialect, path: str, **more: Any) -> ASGIApp:
    """The provider's own count where the request would be relayed to it, and otherwise an estimate."""
    ask = dialect.read_request(await request.read_json(), request.plain_headers)
    engine = request.services.engine

    async def estimate(exchange: Exchange) -> None:
        turn = await admission.translated(engine, request.principal, ask, recalled)
        await exchange.json(more | {"input_tokens": await count_tokens(engine, turn)})

    admission.check_size(engine, ask)
    recalled = await engine.responses.recall(request.principal, ask)
    turn = await admission.relayed(engine, request.principal, ask, recalled, request.plain_headers, "")
    if not (turn and turn.relaying):
        return Exchange(request, estimate)
    upstream = turn.relaying.stored_at or engine.upstreams.serving(turn.model).name
    body = msgspec.json.encode(ask.fields | {"model": turn.model})
    return relay_to(upstream, request, path, body, otherwise=estimate)


def relay_to(
    upstream: str,
    request: ApiRequest,
    path: str,
    body: bytes = b"",
    *,
    otherwise: Callable[[Exchange], Awaitable[None]] | None = None,
) -> ASGIApp:
    """For a caller who is known to be allowed. `otherwise` answers where the provider has no such route."""

    async def work(exchange: Exchange) -> None:
        try:
            await ask_provider(upstream, request, path, exchange, body)
        except UpstreamError as error:
            if not (otherwise and lacks_api(error)):
                raise
            await otherwise(exchange)

    return Exchange(request, work)


async def ask_provider(upstream: str, request: ApiRequest, path: str, sink: Sink, body: bytes = b"") -> None:
    engine = request.services.engine
    bill = engine.access.bill(await request.policy())
    deadline = monotonic() + engine.config.limits.turn_seconds
    await _passthrough(request, path, body, upstream).run(engine.upstreams, bill, deadline, sink)


async def relay_path(request: ApiRequest, path: str) -> ASGIApp:
    """Any path that the key's `relay_paths` match."""
    check_path(request.principal, path)
    body = await request.read(upload="multipart/" in request.plain_headers.get("content-type", ""))
    given = _passthrough(request, path, body)

    async def work(exchange: Exchange) -> None:
        engine = request.services.engine
        policy, passthrough = await admit_other_path(engine, request.principal, given)
        deadline = monotonic() + engine.config.limits.turn_seconds
        await passthrough.run(engine.upstreams, engine.access.bill(policy), deadline, exchange)

    return Exchange(request, work)


def may_be_the_providers(request: ApiRequest, path: str) -> bool:
    """Whether to ask the provider for a response or a conversation that the gateway has no record of."""
    first, principal = next(iter(request.services.models), None), request.principal
    speaks_it = first and "responses" in first.apis
    return bool(speaks_it and not principal.token_of and matches(principal.key.relay_paths, path))


def _passthrough(request: ApiRequest, path: str, body: bytes, upstream: str | None = None) -> Passthrough:
    headers, query = request.plain_headers, _query(request)
    return Passthrough(method=request.method, path=path, query=query, headers=headers, body=body, upstream=upstream)


def _query(request: ApiRequest) -> str:
    return request.scope["query_string"].decode("latin-1")
