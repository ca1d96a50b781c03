"""A request to which the gateway adds nothing. It goes up as its client wrote it, and so its reply comes back."""

from collections.abc import Mapping
from functools import partial
from typing import Any

import msgspec

from gateway.core.ask import Ask
from gateway.dialects import DIALECTS
from gateway.dialects.reading import IncomingReply
from gateway.dialects.sink import Sink
from gateway.dialects.tap import Tap
from gateway.identity import Bill, Policy
from gateway.records import Recorder, TurnActivity
from gateway.relay.relayed import Relayed
from gateway.turn.turn import opening_of
from gateway.upstream import Affinity, ModelCall, Upstreams
from gateway.upstream.route import Route


class Relay(msgspec.Struct):
    ask: Ask
    policy: Policy
    model: str
    deadline: float
    headers: Mapping[str, str]
    """Those of the client's that go up with it."""
    query: str
    stored_at: str | None
    """The one upstream that has what the request refers to."""
    route: Route | None = None
    """Where it has got to, once it has been sent."""


class _CannotRelayError(Exception):
    """The request has come to an upstream that cannot take it as it is."""


async def relay(given: Relay, upstreams: Upstreams, bill: Bill, recorder: Recorder, sink: Sink) -> bool:
    """Answer a request of which nothing is kept. False: it has to be translated, and nothing has been sent."""
    activity = TurnActivity(
        recorder,
        key=bill.key_name,
        user=given.policy.user,
        model=given.model,
        is_agent=False,
        mode="standard",
        session_id=None,
        usage=bill.usage,
    )
    with activity:
        try:
            answered = await send(given, upstreams, bill, sink)
        finally:
            activity.end_with(bill.last_call)
    if answered is None:
        return False
    await sink.end(answered.ending)
    return True


async def send(given: Relay, upstreams: Upstreams, bill: Bill, sink: Sink) -> Relayed | None:
    """Pass on all of the reply but its `ending`. None: the route has come to an upstream that needs it translated."""
    ask = given.ask
    affinity = Affinity(partial(opening_of, ask, given.policy), given.stored_at)
    call = upstreams.call(given.model, given.deadline, bill, affinity)
    given.route = call.route

    async def prepare() -> Relayed:
        upstream = call.upstream
        if ask.api not in upstream.apis or given.stored_at not in (None, upstream.name):
            raise _CannotRelayError
        return await as_attempt(ask, dict(ask.fields), call, bill, sink, headers=given.headers, query=given.query)

    try:
        return await call.run(prepare)
    except _CannotRelayError:
        return None


async def as_attempt(
    ask: Ask,
    body: dict[str, Any],
    call: ModelCall,
    bill: Bill,
    sink: Sink,
    *,
    headers: Mapping[str, str] | None = None,
    query: str = "",
    reply: IncomingReply | None = None,
) -> Relayed:
    """One try at an upstream that speaks the client's API. `body` is changed to suit it, and `reply` is fed."""
    upstream = call.upstream
    dialect = DIALECTS[ask.api]
    if call.model != ask.model:
        body["model"] = call.model
    adds_usage = False
    if ask.stream and ask.api == "chat" and not ask.wants_streamed_usage:
        adds_usage = bill.has_budget or await upstream.prices.of(call.model) is not None
    if adds_usage:
        body["stream_options"] = (ask.get("stream_options") or {}) | {"include_usage": True}
    has_our_history = body.get("messages") is not ask.fields.get("messages")
    if has_our_history or adds_usage or ask.has_developer_message:
        body = call.adapter.mend(dialect, body, has_our_history=has_our_history)
    request = upstream.request(dialect, msgspec.json.encode(body), headers, query)
    tap = Tap(dialect, upstream.secrets.redact_bytes, reply, hides_usage=adds_usage)
    return Relayed(request, tap, sink, asked_to_stream=ask.stream)
