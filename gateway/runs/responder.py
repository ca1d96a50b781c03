"""Answering an HTTP client with a run, in the client's API."""

from collections.abc import Mapping

import msgspec

from gateway.core.ask import Ask
from gateway.dialects import Dialect, ReplyWriter, sse
from gateway.dialects.base import Ending
from gateway.dialects.responses import objects
from gateway.dialects.responses.writer import ResponseWriter
from gateway.dialects.sink import JSON_HEADERS, STREAM_HEADERS, Sink
from gateway.errors import GatewayError, SideEffectError
from gateway.events import Event
from gateway.identity import Principal
from gateway.records import RequestActivity
from gateway.relay.relay import Relay, send
from gateway.runs import admission, repeats
from gateway.runs.background import BackgroundRuns
from gateway.runs.engine import Engine
from gateway.runs.events import Ended, cancelled
from gateway.runs.following import Feed
from gateway.runs.outgoing import Outgoing, last_bytes
from gateway.runs.relayed_copy import RelayedCopy
from gateway.runs.repeats import REPLAYED, RETRY_COUNT, Claim, ClaimOutcome
from gateway.runs.responses import Recalled
from gateway.runs.run import Run, reason_for
from gateway.runs.standard import PendingReply
from gateway.turn import Turn


class Responder:
    _ask: Ask
    """As it came, before any translation."""
    _recalled: Recalled
    _run: Run

    def __init__(
        self, engine: Engine, background: BackgroundRuns, dialect: Dialect, request: RequestActivity, sink: Sink
    ) -> None:
        self._engine = engine
        self._background = background
        self._dialect = dialect
        self._request = request
        self._sink = sink
        self._relay: Relay | None = None
        self._has_run = False
        self._claim: Claim | None = None
        """Where a repeat is to get the reply, or the report of its failure."""
        self._claim_of_retry: Claim | None = None
        self._may_be_a_repeat = False
        self._writer: ReplyWriter | None = None
        """Set once the gateway is writing a reply of its own."""
        self._outgoing = Outgoing(sink)

    async def answer(self, principal: Principal, ask: Ask, recalled: Recalled, relay: Relay | None) -> Feed | None:
        """Returns the feed of a background response, where the answer is its stream, which is yet to be sent.

        A `relay` is sent, unless it has been already and has come to an upstream that needs it translated.
        """
        engine = self._engine
        self._ask = ask
        self._recalled = recalled
        self._relay = relay
        if relay and not relay.route and await self._take(admission.as_turn(relay)):
            return None
        turn = await admission.translated(engine, principal, ask, self._recalled)
        if ask.storage and ask.storage.background:
            return await self._submit(turn)
        await self._take(turn)
        return None

    # A turn that the client waits for

    async def _take(self, turn: Turn) -> bool:
        """False where the turn was to be relayed, and has come to an upstream that cannot take it."""
        engine = self._engine
        limits = engine.config.limits
        run = self._begin(turn)
        key = self._request.headers.get("idempotency-key")
        if key:
            sameness = repeats.sameness_of(self._ask)
            async with repeats.claim_of_key(engine.store, limits, turn.policy, key, sameness, turn.deadline) as claim:
                if earlier := await claim.take(run.log.run):
                    await earlier.send_again(self._sink)
                    return True
                self._claim = run.log.writer.claim = claim
                self._outgoing.keep_for_a_repeat(limits.reply_bytes)
                return await self._reply()
        if RETRY_COUNT in self._request.headers and turn.mode == "auto":
            await self._reply_unless_repeated(self._claim_for_sdk(turn))
            return True
        return await self._reply()

    def _claim_for_sdk(self, turn: Turn) -> Claim:
        engine = self._engine
        ask = turn.ask
        request = [ask.fields, ask.options, ask.instructions, ask.storage]
        retry_count = self._request.headers[RETRY_COUNT]
        return repeats.claim_of_retry(engine.store, engine.config.limits, turn.policy, request, retry_count)

    async def _reply_unless_repeated(self, claim: Claim) -> None:
        run = self._run
        ask = run.turn.ask
        # In a session, a retry goes on with a turn that has no answer, unless it names the response that it follows.
        can_resume = run.turn.policy.session and not run.log.run.parent
        # Claude Code sends a stream that has failed once more, unstreamed and unmarked.
        may_be_unmarked = ask.api == "messages" and not can_resume
        self._may_be_a_repeat = claim.is_retry or (may_be_unmarked and not ask.stream)
        self._claim_of_retry = claim
        if not can_resume:
            run.log.writer.claim = claim
        if may_be_unmarked and ask.stream:
            self._claim = claim
        async with claim.trying():
            await self._reply()

    async def _reply(self) -> bool:
        run = self._run
        async with run.accounted(), run.placed():
            if self._may_be_a_repeat:  # only now, since in a session it may have queued behind its first try
                assert self._claim_of_retry
                await self._claim_of_retry.refuse_a_repeat(self._engine.turned_away.latest_like(self._request))
            try:
                replied = await self._get_reply()
                if replied is None:
                    return False
                data = await self._keep(replied)
                await run.end(Ended(replied.ending))
            except BaseException as error:
                self._keep_failure(error)
                await run.fail(error)
                raise
        await self._sink.end(data, complete=replied.is_complete)
        return True

    async def _get_reply(self) -> PendingReply | None:
        """Send all of it but its last bytes, which wait until the run is stored."""
        run = self._run
        turn = run.turn
        sink = self._outgoing if self._claim or run.log.run.is_response else self._sink
        relay = self._relay
        if relay and turn.is_relayed:
            relayed = await send(relay, self._engine.upstreams, run.bill, sink)
            return PendingReply.of(relayed, run.bill.usage) if relayed else None
        route = relay.route if relay else None
        if turn.mode == "standard" and turn.ask.api == "chat":
            return await run.standard(sink, route=route)
        self._writer = writer = self._dialect.new_writer(turn.ask, turn.facts)
        sink.begin(200, STREAM_HEADERS if turn.ask.stream else JSON_HEADERS)
        if turn.mode == "standard":
            return await run.standard(sink, writer, route)

        async def emit(event: Event) -> None:
            if data := writer.render(event, run.model_name):
                await sink.write(data)

        finished = await run.auto(emit)
        assert finished, "only a background run is put down"
        ending = Ending.of(finished)
        return PendingReply(ending, await last_bytes(writer, ending, run.model_name))

    # What is kept of it

    async def _keep(self, replied: PendingReply) -> bytes:
        """Ready the reply to be stored with the run's end. Returns its last bytes, as the client is to get them."""
        run = self._run
        data = replied.last_bytes
        if self._outgoing.copy:
            data = await self._outgoing.copy.last(data)
        elif run.log.run.is_response and (body := objects.response_in(data)):
            self._keep_response(bytes(body))
        if self._claim and replied.is_complete and (reply := self._outgoing.whole(data)):
            self._claim.outcome = ClaimOutcome(reply=reply)
        self._keep_end_for_a_retry()
        return data

    def _keep_end_for_a_retry(self) -> None:
        """The reply may be lost on its way."""
        claim = self._claim_of_retry
        if claim and self._run.log.run.side_effects:
            claim.outcome = claim.outcome or ClaimOutcome()
            self._run.log.writer.claim = claim

    def _keep_failure(self, error: BaseException) -> None:
        """A response that failed is stored if it did anything, or if its client has been told its id."""
        run = self._run
        if run.log.state.ended:
            return
        reason = run.explain(reason_for(error) if isinstance(error, Exception) else cancelled())
        has_side_effects = bool(run.log.run.side_effects)
        if self._claim and has_side_effects and isinstance(reason, SideEffectError) and isinstance(error, Exception):
            self._claim.outcome = ClaimOutcome(report=reason.report)
        if run.log.writer.claim and isinstance(error, Exception):
            self._keep_end_for_a_retry()
        is_worth_keeping = self._outgoing.has_sent or run.log.state.has_called_tools
        if isinstance(self._writer, ResponseWriter):
            self._writer.set_usage(run.bill.usage)
            if run.log.run.is_response and is_worth_keeping:
                self._keep_response(msgspec.json.encode(self._writer.as_failed(reason)))

    def _keep_response(self, body: bytes) -> None:
        responses = self._engine.responses
        writer = self._run.log.writer
        responses.start_lifetime(writer)
        self._keep_input()
        writer.keep("response", body)

    def _keep_input(self) -> None:
        turn = self._run.turn
        items = self._recalled.items_of(self._ask, self._engine.config.limits)
        is_whole = not (turn.position or self._run.log.run.parent)
        writer = self._run.log.writer
        self._engine.responses.keep_input(writer, self._ask, items, self._recalled.quoted, is_whole=is_whole)

    # A background turn

    async def _submit(self, turn: Turn) -> Feed | None:
        """A repeat gets the response that its first request made."""
        engine = self._engine
        limits = engine.config.limits
        headers = self._request.headers
        run = self._begin(turn)
        if key := headers.get("idempotency-key"):
            sameness = repeats.sameness_of(self._ask)
            async with repeats.claim_of_key(engine.store, limits, turn.policy, key, sameness, turn.deadline) as claim:
                feed = await self._feed_of_earlier(claim)
                if feed is None:
                    await claim.take(run.log.run)
                    return await self._submit_under(claim)
        elif RETRY_COUNT in headers:
            claim = self._claim_for_sdk(turn)
            async with repeats.in_turn(engine.store, limits, claim, turn.deadline):
                feed = await self._feed_of_earlier(claim) if claim.is_retry else None
                if feed is None:
                    return await self._submit_under(claim)
        else:
            return await self._submit_under(None)
        return await self._hand_over(feed, await self._background.as_it_stands(feed), REPLAYED)

    async def _feed_of_earlier(self, claim: Claim) -> Feed | None:
        run_id = claim.earlier.run_id
        return await self._background.find(run_id, self._run.turn.policy.principal) if run_id else None

    async def _submit_under(self, claim: Claim | None) -> Feed | None:
        self._run.log.writer.claim = claim
        self._keep_input()
        feed = await self._background.submit(self._run)
        return await self._hand_over(feed, msgspec.json.encode(feed.writer(stream=False).response()), {})

    async def _hand_over(self, feed: Feed, body: bytes, headers: Mapping[str, str]) -> Feed | None:
        if self._ask.stream:
            return feed
        self._sink.begin(200, {**JSON_HEADERS, **headers})
        await self._sink.end(body)
        return None

    def _begin(self, turn: Turn) -> Run:
        self._run = Run(self._engine, turn)
        self._outgoing.copy = None
        if self._relay and turn.is_relayed and self._run.log.run.is_response:
            items = self._recalled.items_of(self._ask, self._engine.config.limits)
            self._outgoing.copy = RelayedCopy(self._run, self._relay, items)
        self._has_run = not self._run.log.run.is_background
        return self._run

    # For the exchange

    def explain(self, error: GatewayError) -> GatewayError:
        if not self._has_run:
            return error
        error = self._run.explain(error)
        if self._run.log.run.is_response and self._run.log.writer.is_recorded:
            error.headers["x-response-id"] = self._run.log.run.id
        return error

    def last_event(self, error: GatewayError) -> bytes:
        if self._writer:
            return self._writer.fail(error, self._run.model_name)
        return self._dialect.broken_off(error)

    async def keep_alive(self) -> None:
        """A relayed stream is left as its provider sends it."""
        if not (self._has_run and self._run.turn.ask.stream):
            return
        if self._writer:
            await self._outgoing.write(self._writer.keep_alive(self._run.model_name))
        elif self._run.turn.mode == "auto":
            await self._sink.write(sse.KEEP_ALIVE)  # it is waiting for its turn
