"""A turn while it runs: its bill, its place in the conversation, and its log."""

import asyncio
import errno
import logging
import shutil
import time
from collections.abc import AsyncIterator
from contextlib import AsyncExitStack, asynccontextmanager, suppress
from time import monotonic

from gateway.common.tasks import uninterrupted
from gateway.dialects import ReplyWriter
from gateway.dialects.base import Ending
from gateway.dialects.responses import ids
from gateway.dialects.sink import Sink
from gateway.errors import GatewayError, GoneError, SideEffectError, TurnTimeoutError, UpstreamError
from gateway.events import Emit, Finished
from gateway.executor.pages import PageSize
from gateway.records import TurnActivity
from gateway.runs import history
from gateway.runs.auto import AutoMode, check_possible
from gateway.runs.calls import CallRunner
from gateway.runs.engine import Engine
from gateway.runs.events import Ended, StoredError
from gateway.runs.log import Log
from gateway.runs.records import DAY, RunRecord
from gateway.runs.responses import not_found
from gateway.runs.standard import PendingReply, StandardMode
from gateway.runs.writer import RunWriter
from gateway.session import Entry, Session
from gateway.session.draft import Draft
from gateway.session.tape import Tape
from gateway.turn import Turn, files, reasoning
from gateway.turn.conversation import Conversation
from gateway.turn.notes import Notes
from gateway.turn.step import UpstreamModel
from gateway.turn.toolset import Toolset
from gateway.turn.turn import Position
from gateway.upstream.route import Route

logger = logging.getLogger("toolway")

_SPARE_SECONDS = 60


class Run:
    """Use it inside `accounted` and `placed`: take its `auto` or its `standard` mode, and then `end` or `fail` it."""

    def __init__(self, engine: Engine, turn: Turn, log: Log | None = None) -> None:
        """With a `log`, it goes on from where that ends."""
        self.engine = engine
        self.turn = turn
        self.bill = engine.access.bill(turn.policy)
        self.log = log or _new_log(engine, turn)
        self.log.bill = self.bill
        self.activity = TurnActivity(
            engine.recorder,
            key=turn.policy.principal.key.name,
            user=turn.policy.user,
            model=turn.name,
            is_agent=turn.agent is not None,
            mode=turn.mode,
            session_id=turn.session_id,
            usage=self.bill.usage,
        )
        self._notes = Notes(engine.store, turn)
        self._model: UpstreamModel | StandardMode | None = None
        self._auto: AutoMode | None = None
        self._last_entries: list[Entry] = []

    @property
    def model_name(self) -> str:
        """Of the model that is answering."""
        return self._model.name if self._model else self.turn.model

    async def check(self) -> None:
        """Raise what is sure to go wrong, for a run that will begin only later."""
        if self.turn.mode == "auto":
            check_possible(self.turn.ask)
            Toolset(self.turn, self.engine.executor, self._notes, PageSize(self.engine.config.limits.result_chars))
        await self.bill.check()

    # Its beginning

    @asynccontextmanager
    async def accounted(self) -> AsyncIterator[None]:
        """Time and bill all that happens inside."""
        with self.activity:
            try:
                yield
            finally:
                self.activity.end_with(self.bill.last_call)
                await self.bill.settle()

    @asynccontextmanager
    async def placed(self) -> AsyncIterator[None]:
        """Lay the request's messages on its tape, and hold what the run needs of that until the block ends."""
        turn = self.turn
        if turn.mode == "auto":
            check_possible(turn.ask)
        async with AsyncExitStack() as stack:
            is_alone = turn.is_taped and not turn.chain
            tape = await self._take_tape(stack, is_alone)
            if self._needs_conversation:
                draft = await history.lay_onto(tape, turn, self.engine.sessions, self._notes, is_alone=is_alone)
                self.log.draft = draft
                if draft.unsaved:
                    draft.unsaved[-1].model = turn.name
            if turn.mode == "auto":
                await self._enter_place(draft)
                await files.receive(draft, turn.policy, self.engine.executor, turn.ask.documents)
                if turn.is_resent and files.has_received(draft):  # its items do not tell where those were saved
                    self.log.run.is_resent = False
                    self.log.is_taped = True
            yield

    @property
    def _needs_conversation(self) -> bool:
        """Without one, standard mode leaves the messages as the client sent them."""
        turn = self.turn
        is_translated = turn.ask.api != "chat" and not turn.is_relayed
        return bool(turn.mode == "auto" or is_translated or turn.session or turn.agent)

    async def _take_tape(self, stack: AsyncExitStack, is_alone: bool) -> Tape:
        """A session's turns queue for its lease. Runs on a chain need none, since each adds a branch of its own."""
        session = self.turn.session
        capped = self.turn.policy.session
        try:
            if session and is_alone:
                tape = await stack.enter_async_context(session.exclusive(self._seconds_left))
                stack.push_async_callback(self.bill.settle)  # before the next turn reads the spend
                return tape
            if capped and self.turn.ask.is_side_task and capped.record.max_tokens is not None:
                # Side tasks queue too where the spend is capped, or many could pass the cap.
                await stack.enter_async_context(self.engine.store.lease(capped.home, self._seconds_left))
                stack.push_async_callback(self.bill.settle)
                await capped.refresh()
        except TimeoutError:
            raise TurnTimeoutError.after(self.engine.config.limits.turn_seconds) from None
        if session is None:
            return Tape()
        if not self.log.run.is_background:
            await self._hold(session)
        stack.push_async_callback(self._let_go, session)
        return await session.reader.tape_for_a_turn()

    @property
    def _seconds_left(self) -> float:
        return self.turn.deadline - monotonic()

    async def _hold(self, session: Session) -> None:
        writer = self.log.writer
        writer.held_until = time.time() + self._seconds_left + _SPARE_SECONDS
        if session.unstored is None or self.turn.is_resent:  # no step of that one is going to store its chain
            try:
                await writer.hold(session)
            except GoneError:
                raise not_found(self.log.run.parent or session.session_id, "previous_response_id") from None

    async def _let_go(self, session: Session) -> None:
        """Of a chain, unless the run's last write has done so."""
        if session.unstored is not None:  # the run stored nothing, so nothing leads to its files
            if session.workspace.exists():
                await uninterrupted(asyncio.to_thread(shutil.rmtree, session.workspace, ignore_errors=True))
        elif self.log.writer.held and not self.log.run.is_background:
            with suppress(GatewayError):  # the hold lapses by itself
                await uninterrupted(self.engine.responses.let_go(session, self.log.run.id, bool(self.turn.chain)))

    async def resume(self) -> None:
        """In place of `placed`, for a background run, whose messages are on its tape already."""
        turn = self.turn
        needs_whole_tape = not turn.may_be_trimmed or bool(turn.ask.options.history_after)
        draft = await self.log.take_up_tape(needs_whole_tape=needs_whole_tape)
        if turn.mode == "auto" or turn.ask.options.tools:
            await self.engine.executor.discover(turn.policy)  # it may have been admitted by another process
        if turn.mode == "auto":
            await self._enter_place(draft)

    async def _enter_place(self, draft: Draft) -> None:
        policy = self.turn.policy
        if policy.needs_place:
            policy.place = await history.find_place(self.turn, draft.entries, self.engine.sessions)
            if self.turn.chain and policy.workspace != self.turn.chain.workspace:
                self.log.run.folder = str(policy.workspace.relative_to(policy.workspaces))

    # Its work

    async def auto(self, emit: Emit) -> Finished | None:
        """Emits every event but the last, which it returns. None: a background run waits for a person."""
        engine = self.engine
        turn = self.turn
        assert self.log.draft
        conversation = Conversation(turn, self.log.draft, self._notes)
        window = (await engine.upstreams.serving(turn.model).windows.of(turn.model)).tokens
        runner = CallRunner(turn, self.log, engine.executor, self._notes, window)
        written = self.log.state.usage.get("completion_tokens", 0)
        self._model = model = UpstreamModel(turn, conversation, engine.upstreams, self.bill, written)
        self._auto = AutoMode(
            turn, self.log, conversation, model, runner, self.bill, engine.executor.attachments.links, engine.prefetcher
        )
        try:
            finished = await self._auto.run(emit, engine.executor.limits.calls_per_step)
        except UpstreamError as error:
            error.body = None  # the client is talking to us, and gets our envelope
            raise
        self._last_entries = self._auto.last_entries
        return finished

    async def standard(self, sink: Sink, writer: ReplyWriter | None = None, route: Route | None = None) -> PendingReply:
        """With a `writer`, the request has been translated, and so is its reply. It goes on along a relay's `route`."""
        conversation = Conversation(self.turn, self.log.draft, self._notes) if self.log.draft else None
        self._model = StandardMode(self.turn, sink, writer, self.engine.executor, self.bill, self._notes, conversation)
        replied = await self._model.run(self.engine.upstreams, route)
        if replied.entry:
            self._last_entries = [replied.entry]
        return replied

    # Its end

    async def end(self, ended: Ended) -> None:
        """Store the answer, before the client gets the last of it."""
        log = self.log
        entries = self._last_entries
        is_handed_over = bool(entries and (entries[-1].aliases or entries[-1].asks))
        if entries:
            await self._leave_for_follow_ups(entries, is_handed_over)
        else:
            log.is_taped = False
        try:
            await log.end(ended, entries)
        except GatewayError as error:
            if log.is_taped or is_handed_over or self.turn.is_resent:
                raise
            logger.warning("A reply went out, but what is kept of it was not stored: %s", error.message)

    async def fail(self, error: BaseException) -> None:
        """Store what the run did, and why it ended."""
        if self.log.state.ended:
            return
        failure = StoredError.of(reason_for(error)) if isinstance(error, Exception) else None
        try:
            await uninterrupted(self.log.end(Ended(failure=failure)))
        except Exception as problem:
            logger.warning("A turn that failed could not be stored: %s", reason_for(problem).message)

    def explain(self, error: GatewayError) -> GatewayError:
        """What to tell the client. Once a side effect has run, it must not be an error that SDKs retry."""
        ran = self.log.run.side_effects
        if ran and not isinstance(error, SideEffectError):
            return SideEffectError(error.message, ran, self._auto.report() if self._auto else None)
        return error

    async def _leave_for_follow_ups(self, entries: list[Entry], is_handed_over: bool) -> None:
        """For a client that will send the reply back with its next request."""
        turn = self.turn
        log = self.log
        assert log.draft
        if log.run.is_response:
            entries[-1].turn = turn.id
        if turn.wants_reasoning_back and not (log.is_taped or is_handed_over):
            before = next((entry.seen for entry in reversed(log.draft.entries) if entry.seen), {})
            await reasoning.keep(self._notes, before, entries[-1])
        has_files = self._keep_place()
        if not (is_handed_over or (turn.ask.storage and not log.is_taped)):
            return
        steps = history.unseen_steps(log.draft.entries, entries)
        if is_handed_over or has_files or len(steps) > 1 or log.run.is_resent:
            if turn.session:
                steps = [await turn.session.reader.whole(entry) for entry in steps]
            if not log.run.is_response:
                log.run.expires_at = time.time() + DAY
            log.writer.keep("steps", history.encode_steps(steps))

    def _keep_place(self) -> bool:
        """Whether it leaves files in a place of its own. Tools make the folder whether or not they use it."""
        policy = self.turn.policy
        if self.turn.mode != "auto" or self.turn.chain or policy.place.kind != "conversation":
            return False
        try:
            policy.workspace.rmdir()
        except OSError as error:
            if error.errno == errno.ENOTEMPTY:
                self.log.run.folder = str(policy.workspace.relative_to(policy.workspaces))
        return self.log.run.folder is not None


def answered(finished: Finished) -> Ended:
    return Ended(Ending.of(finished))


def reason_for(error: Exception) -> GatewayError:
    return error if isinstance(error, GatewayError) else GatewayError("The gateway failed.", code="internal")


def _new_log(engine: Engine, turn: Turn) -> Log:
    storage = turn.ask.storage
    is_taped = turn.is_taped and turn.session is not None
    run = RunRecord(id=ids.of_response(turn.id), key=turn.policy.principal.key.account, caller=turn.policy.owner)
    run.is_on_chain = is_taped and turn.chain is not None
    run.folder = turn.folder
    if turn.is_resent:
        run.is_resent = True
        run.position = Position()
    if storage:
        run.parent = storage.previous
        run.is_response = storage.keep
        run.is_background = storage.background and not turn.is_relayed
    log = Log(RunWriter(engine.store, run, turn.session if is_taped else turn.policy.session))
    log.writer.person = turn.policy.person
    log.is_taped = is_taped and not turn.is_resent
    log.model = turn.model
    return log
