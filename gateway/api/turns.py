"""What the routes of all three APIs share: taking a turn, counting its tokens, and relaying another path."""

from collections.abc import Awaitable, Callable
from functools import partial
from time import monotonic
from typing import Any

import msgspec
from litestar.types import ASGIApp

from gateway.api.exchange import Exchange
from gateway.api.following import follow
from gateway.api.request import ApiRequest, Incoming
from gateway.common.patterns import matches
from gateway.dialects import DIALECTS, RESPONSES, Dialect
from gateway.dialects.asking import invalid
from gateway.dialects.faults import lacks_api
from gateway.dialects.responses import CompactingDialect
from gateway.dialects.sink import Sink
from gateway.errors import UpstreamError
from gateway.relay.passthrough import Passthrough
from gateway.relay.relay import relay
from gateway.runs import admission
from gateway.runs.admission import admit_other_path, check_path
from gateway.runs.counting import count_tokens
from gateway.runs.responder import Responder
from gateway.runs.responses import Recalled

PREFIXES = ("/v1", "/openai/v1")
ANTHROPIC_PREFIX = "/anthropic/v1"
TURN_PATHS = {f"{prefix}/{each.path}": each for prefix in PREFIXES for each in DIALECTS.values()}
TURN_PATHS[f"{ANTHROPIC_PREFIX}/messages"] = DIALECTS["messages"]

_NOTHING_RECALLED = Recalled()
"""Only a request to Responses names what is stored, or writes to what has been recalled for it."""


async def take_turn(request: Incoming, dialect: Dialect) -> ASGIApp:
    return Exchange(request, partial(_answer, request, dialect, await request.read_json()))


async def _answer(request: Incoming, dialect: Dialect, body: bytes, exchange: Exchange) -> None:
    """As a plain relay, where the gateway adds nothing to the request and keeps nothing of it. Else with a run."""
    services = request.services
    engine = services.engine
    principal = request.principal
    headers = request.plain_headers
    ask = dialect.read_request(body, headers)
    for name in dialect.required_fields:
        if ask.get(name) is None:
            raise invalid(name, "is missing")
    admission.check_size(engine, ask)
    recalled = await engine.responses.recall(principal, ask) if ask.storage else _NOTHING_RECALLED
    as_relay = await admission.relayed(engine, principal, ask, recalled, headers, _query(request))
    is_kept = headers.get("idempotency-key") or (ask.storage and ask.storage.keep)
    if as_relay and not is_kept:
        exchange.last_event = dialect.broken_off
        if await relay(as_relay, engine.upstreams, engine.access.bill(as_relay.policy), engine.recorder, exchange):
            return
    await engine.access.count(principal)
    responder = Responder(engine, services.runs, dialect, request.activity, exchange)
    exchange.explain = responder.explain
    exchange.keep_alive = responder.keep_alive
    exchange.last_event = responder.last_event
    feed = await responder.answer(principal, ask, recalled, as_relay)
    if feed:
        await follow(exchange, feed, services.gate)


async def compact(request: ApiRequest) -> ASGIApp:
    path = "responses/compact"
    engine = request.services.engine
    principal = request.principal
    body = await request.read_json()
    if may_be_the_providers(request, path):
        ask = RESPONSES.read_request(body, request.plain_headers)
        recalled = await engine.responses.recall(principal, ask)
        if await admission.relayed(engine, principal, ask, recalled, request.plain_headers, ""):
            return _relay_body(request, path, body)
    return Exchange(request, partial(_answer, request, CompactingDialect(), body))


async def count(request: ApiRequest, dialect: Dialect, path: str, **more: Any) -> ASGIApp:
    """The provider's own count where the request would be relayed to it, and otherwise an estimate."""
    ask = dialect.read_request(await request.read_json(), request.plain_headers)
    engine = request.services.engine

    async def estimate(exchange: Exchange) -> None:
        turn = await admission.translated(engine, request.principal, ask, recalled)
        await exchange.json(more | {"input_tokens": await count_tokens(engine, turn)})

    admission.check_size(engine, ask)
    recalled = await engine.responses.recall(request.principal, ask)
    as_relay = await admission.relayed(engine, request.principal, ask, recalled, request.plain_headers, "")
    if as_relay is None:
        return Exchange(request, estimate)
    upstream = as_relay.stored_at or engine.upstreams.serving(as_relay.model).name
    body = msgspec.json.encode(ask.fields | {"model": as_relay.model})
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
    return _relay_body(request, path, body)


def _relay_body(request: ApiRequest, path: str, body: bytes) -> ASGIApp:
    given = _passthrough(request, path, body)

    async def work(exchange: Exchange) -> None:
        engine = request.services.engine
        policy, passthrough = await admit_other_path(engine, request.principal, given)
        deadline = monotonic() + engine.config.limits.turn_seconds
        await passthrough.run(engine.upstreams, engine.access.bill(policy), deadline, exchange)

    return Exchange(request, work)


def may_be_the_providers(request: ApiRequest, path: str) -> bool:
    """Whether to ask the provider for a response or a conversation that the gateway has no record of."""
    first = next(iter(request.services.models), None)
    principal = request.principal
    speaks_it = first and "responses" in first.apis
    return bool(speaks_it and principal.proof != "token" and matches(principal.key.relay_paths, path))


def _passthrough(request: ApiRequest, path: str, body: bytes, upstream: str | None = None) -> Passthrough:
    headers = request.plain_headers
    query = _query(request)
    return Passthrough(method=request.method, path=path, query=query, headers=headers, body=body, upstream=upstream)


def _query(request: Incoming) -> str:
    return request.scope["query_string"].decode("latin-1")
