"""A turn while it runs: its session's lease, its bill, and the side effects that it has started."""

from collections.abc import AsyncIterator, Awaitable, Callable
from contextlib import AsyncExitStack, asynccontextmanager, nullcontext
from time import monotonic
from typing import TypeVar

from gateway.access.idempotency import Claim
from gateway.dialects import ReplyWriter
from gateway.dialects.sink import Sink
from gateway.errors import GatewayError, SideEffectError, TurnTimeoutError, UpstreamError
from gateway.events import Emit, Finished, Report
from gateway.executor.pages import PageSize
from gateway.relay.standard import CannotRelayError, StandardMode
from gateway.runs.engine import Engine
from gateway.session import Session
from gateway.session.tape import Tape
from gateway.telemetry import TurnActivity
from gateway.turn import Turn, files, places
from gateway.turn.batch import CallRunner
from gateway.turn.conversation import Conversation
from gateway.turn.loop import Loop, check_possible
from gateway.turn.notes import Notes
from gateway.turn.placing import as_it_was, lay_onto
from gateway.turn.progress import Log
from gateway.turn.step import Model, UpstreamModel
from gateway.turn.toolset import Toolset
from gateway.turn.turn import Place

T = TypeVar("T")


class Run:
    def __init__(self, engine: Engine, turn: Turn, log: Log | None = None) -> None:
        """With a `log`, this is one stretch of a background turn, whose messages are on its tape already."""
        self.engine = engine
        self.turn = turn
        self.bill = engine.access.bill(turn.grant)
        self.claim: Claim | None = None
        """Set where the request may be sent again, and must not repeat its work."""
        self.side_effects: list[str] = []
        """The tools with side effects that have been started."""
        self.activity = TurnActivity(
            engine.observers,
            key=turn.grant.caller.key.name,
            user=turn.grant.user,
            model=turn.name,
            is_agent=turn.agent is not None,
            mode=turn.mode,
            session_id=turn.session_id,
            usage=self.bill.usage,
        )
        self.needs_translation = False
        """It was to be relayed, and has come to an upstream that cannot take it."""
        self._log = log
        self._notes = Notes(engine.store, turn.grant, turn.own_tape)
        self._model: Model | None = None
        self._standard: StandardMode | None = None
        self._messages: Conversation | None = None
        self._report: Report | None = None

    @property
    def model_name(self) -> str:
        """Of the model that is answering."""
        answering = self._model or self._standard
        return answering.name if answering else self.turn.model

    @property
    def relayed_to(self) -> str | None:
        return self._standard.relayed_to if self._standard else None

    @property
    def place(self) -> Place | None:
        """Of the reply on the tape, once it is stored."""
        return self._messages.place if self._messages else None

    async def perform(self, work: Callable[[], Awaitable[T]]) -> T:
        """Time and bill the whole turn. Side tasks queue where the spend is capped, or many could pass the cap."""
        session = self.turn.grant.session
        with self.activity:
            try:
                if session and self.turn.ask.is_side_task and session.record.max_tokens is not None:
                    async with self._holding(session):
                        return await work()
                return await work()
            finally:
                self.activity.end_with(self.bill.last_call)
                await self.bill.settle()

    async def check(self) -> None:
        """Raise what is sure to go wrong, for a turn that will run only later."""
        if self.turn.mode == "auto":
            check_possible(self.turn.ask)
            Toolset(self.turn, self.engine.executor, self._notes, PageSize(self.engine.config.limits.result_chars))
        await self.bill.check()

    async def standard(self, sink: Sink, writer: ReplyWriter | None = None) -> None:
        """With a `writer`, the request has been translated, and so is its reply."""
        engine, turn = self.engine, self.turn
        async with self.conversation() if writer or turn.session or turn.agent else nullcontext() as conversation:
            self._standard = StandardMode(turn, sink, writer, engine.executor, self.bill, self._notes, conversation)
            try:
                await self._standard.run(engine.upstreams)
            except CannotRelayError:
                self.needs_translation = True

    async def auto(self, emit: Emit, model: Model | None = None) -> Finished:
        """Emits every event but the last, which it returns once the turn is stored and its session is free."""
        engine, turn = self.engine, self.turn
        check_possible(turn.ask)
        window = engine.upstreams.serving(turn.model).window
        runner = CallRunner(turn, engine.executor, self._notes, window, self._before_side_effect, self._log)
        try:
            async with self.conversation() as conversation:
                runner.history = conversation.draft.entries
                runner.grant.place = turn.grant.place
                self._model = model or UpstreamModel(turn, conversation, engine.upstreams, self.bill)
                loop = Loop(turn, conversation, self._model, runner, self.bill, emit, self._log)
                self._report = loop.report
                return await loop.run()
        except GatewayError as error:
            if isinstance(error, UpstreamError):
                error.body = None  # the client is talking to us, and gets our envelope
            raise self.failure(error) from None

    def failure(self, error: GatewayError) -> GatewayError:
        """What to tell the client. Once a side effect has run, it must not be an error that SDKs retry."""
        if self.side_effects and not isinstance(error, SideEffectError):
            return SideEffectError(error.message, self.side_effects, self._report)
        return error

    @asynccontextmanager
    async def conversation(self) -> AsyncIterator[Conversation]:
        """Hold the session, and lay the request's messages on its tape."""
        turn = self.turn
        messages = [] if self._log else turn.ask.messages()
        async with AsyncExitStack() as stack:
            tape = await stack.enter_async_context(self._holding(turn.session)) if turn.session else Tape()
            draft = await (as_it_was(tape, turn) if self._log else lay_onto(tape, messages, turn, self._notes))
            if turn.mode == "auto":
                await places.enter(turn, draft.entries, self._notes)
                stack.push_async_callback(places.leave, turn, self._notes)
                await files.receive(draft, turn.grant, self.engine.executor)
            digest = self.claim.digest if self.claim else None
            self._messages = conversation = Conversation(turn, draft, self._notes, self.bill, digest)
            stack.push_async_callback(conversation.close)
            yield conversation

    @asynccontextmanager
    async def _holding(self, session: Session) -> AsyncIterator[Tape]:
        """Wait until the session's earlier turns are over. Its spend is settled before the next one reads it."""
        response_id = self._log.response_id if self._log else None
        if self.turn.ask.is_side_task:  # it stays off the tape, so a background response is not in its way
            response_id = session.record.response_id or None
        async with AsyncExitStack() as stack:
            try:
                wait = self.turn.deadline - monotonic()
                tape = await stack.enter_async_context(session.exclusive(wait, response_id=response_id))
            except TimeoutError:
                raise TurnTimeoutError.after(self.engine.config.limits.turn_seconds) from None
            stack.push_async_callback(self.bill.settle)
            yield tape

    async def _before_side_effect(self, tool_name: str) -> None:
        if self.claim:
            await self.claim.record_side_effect(tool_name)
        if not self._log:  # no client can send a background turn again, and its log has them all
            self.side_effects.append(tool_name)
