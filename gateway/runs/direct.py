"""A tool that a client calls itself, with no model. Like a turn, it starts a side effect only once."""

import secrets
from dataclasses import dataclass, field
from time import monotonic
from typing import Any

import msgspec

from gateway.core.options import GatewayOptions
from gateway.dialects.sink import JSON_HEADERS, Sink
from gateway.errors import GatewayError, SideEffectError
from gateway.identity import Policy
from gateway.records import RequestActivity
from gateway.runs import repeats
from gateway.runs.engine import Engine
from gateway.runs.records import RunRecord
from gateway.runs.writer import RunWriter


@dataclass
class DirectRun:
    engine: Engine
    policy: Policy
    name: str
    arguments: dict[str, Any]
    options: GatewayOptions
    is_confirmed: bool = False
    _writer: RunWriter = field(init=False)

    def __post_init__(self) -> None:
        run = RunRecord(id=secrets.token_hex(12), key=self.policy.principal.key.account, caller=self.policy.owner)
        self._writer = RunWriter(self.engine.store, run, None)

    async def answer(self, sink: Sink, request: RequestActivity) -> None:
        if key := request.headers.get("idempotency-key"):
            await self._answer_once(sink, key)
        elif repeats.RETRY_COUNT in request.headers:
            await _send(sink, await self._call_unless_repeated(request))
        else:
            await _send(sink, await self._call())

    async def _answer_once(self, sink: Sink, key: str) -> None:
        limits = self.engine.config.limits
        deadline = monotonic() + limits.turn_seconds
        async with repeats.claim_of_key(self.engine.store, limits, self.policy, key, self._sameness, deadline) as claim:
            if earlier := await claim.take(self._writer.run):
                await earlier.send_again(sink)
                return
            self._writer.claim = claim
            body = await self._call()
            claim.outcome = repeats.ClaimOutcome(reply=repeats.SentReply(200, JSON_HEADERS["content-type"], body))
            await self._writer.write()
            await _send(sink, body)

    async def _call_unless_repeated(self, request: RequestActivity) -> bytes:
        engine = self.engine
        retry_count = request.headers[repeats.RETRY_COUNT]
        claim = repeats.claim_of_retry(engine.store, engine.config.limits, self.policy, self._sameness, retry_count)
        self._writer.claim = claim
        async with claim.trying():
            if claim.is_retry:
                await claim.refuse_a_repeat(engine.turned_away.latest_like(request))
            body = await self._call()
        if self._writer.run.side_effects:  # the reply may be lost on its way
            self._writer.run.outcome = "answered"
            claim.outcome = repeats.ClaimOutcome()
            await self._writer.write()
        return body

    @property
    def _sameness(self) -> list[object]:
        """All that makes two calls the same."""
        options = self.options
        sameness = [self.name, self.arguments, options.session_id, options.format, options.context]
        if self.is_confirmed:
            sameness.append("confirmed")
        return sameness

    def explain(self, error: GatewayError) -> GatewayError:
        """What to tell the client. Once the side effect has begun, it must not be an error that clients retry."""
        if self._writer.run.side_effects and not isinstance(error, SideEffectError):
            return SideEffectError(error.message, [self.name])
        return error

    async def _call(self) -> bytes:
        guard = self._writer.start_side_effect
        call = self.engine.executor.call
        result = await call(
            self.policy,
            self.name,
            self.arguments,
            self.options.format,
            before_side_effect=guard,
            is_confirmed=self.is_confirmed,
        )
        return msgspec.json.encode(result)


async def _send(sink: Sink, body: bytes) -> None:
    sink.begin(200, JSON_HEADERS)
    await sink.end(body)
