"""Taking a background turn as far as it can go now: to its end, or to a call that waits for a person."""

import asyncio
from contextlib import suppress
from functools import partial
from time import monotonic

from gateway.common.tasks import uninterrupted
from gateway.dialects import ReplyWriter
from gateway.dialects.base import Ending
from gateway.dialects.sink import Collector
from gateway.errors import ConflictError, GatewayError, SideEffectError, UnavailableError
from gateway.events import Abandoned, Event, Output
from gateway.executor.calls import ParkedError
from gateway.executor.links import own_url
from gateway.runs.background import restores
from gateway.runs.background.journal import Began, Ended, Failure, Journal, Paused
from gateway.runs.background.plan import Plan, cancellation_name
from gateway.runs.engine import Engine
from gateway.runs.gate import Gate, stopping
from gateway.runs.run import Run
from gateway.session import Session
from gateway.telemetry import RequestActivity
from gateway.telemetry.activities import current_request, request_id

_WATCH_SECONDS = 0.1
_CANCEL_CHECK_SECONDS = 0.3


class Worker:
    """What it raises leaves the turn in the queue, to be taken up again like one whose process has died."""

    def __init__(self, engine: Engine, gate: Gate, plan: Plan, session: Session, journal: Journal) -> None:
        self._engine = engine
        self._gate = gate
        self._plan = plan
        self._session = session
        self._journal = journal
        self._run: Run | None = None
        self._is_out_of_grace = False

    async def work(self) -> None:
        """Afterwards the journal has ended, or else the turn waits for its approvals."""
        journal, most = self._journal, self._engine.config.limits.run_tries
        if await self._is_cancelled():
            await journal.write(Ended())
        elif await self._plan.predates_a_restore(self._engine.store):
            await journal.write(Ended(failure=Failure.of(restores.failure())))
        elif journal.tries >= most:
            problem = f"The response was tried {most} times, and its worker failed each time (limits.run_tries)."
            await journal.write(self._failed(GatewayError(problem, code="too_many_tries")))
        else:
            self._gate.enter(self._stop, even_if_full=True)  # it may be full of those who wait for this turn
            try:
                await journal.write(Began(), *([Abandoned()] if journal.progress.unconfirmed else []))
                await self._supervise()
            finally:
                self._gate.leave(self._stop)

    def _stop(self, _: GatewayError) -> None:
        self._is_out_of_grace = True

    async def _is_cancelled(self) -> bool:
        """Deleting its session cancels it too."""
        read, response_id = self._engine.store.get_note, self._plan.response_id
        return bool(await read(cancellation_name(response_id))) or not await self._plan.session(self._engine)

    async def _supervise(self) -> None:
        task = asyncio.create_task(self._take_turn())
        try:
            is_cancelled = await self._watch(task)
        finally:
            if task.cancel():
                await uninterrupted(asyncio.wait([task]))
        if not task.cancelled():
            await self._journal.write(task.result())
        elif is_cancelled:
            await self._journal.write(Ended())
        else:
            await self._journal.write(Paused())
            raise stopping()

    async def _watch(self, task: "asyncio.Task[Ended | Paused]") -> bool:
        """Returns when the turn is over or has to stop, and says whether somebody has cancelled it."""
        next_check = monotonic() + _CANCEL_CHECK_SECONDS
        while not (await asyncio.wait([task], timeout=_WATCH_SECONDS))[0]:
            self._journal.check()
            # A side effect that is under way gets the time to finish, so that its outcome is known.
            if self._is_out_of_grace or (self._gate.closed and not self._journal.progress.step.in_flight):
                return False
            if monotonic() >= next_check:
                next_check = monotonic() + _CANCEL_CHECK_SECONDS
                with suppress(UnavailableError):
                    if await self._is_cancelled():
                        return True
        return False

    async def _take_turn(self) -> Ended | Paused:
        """Each stretch of the turn is logged and counted as a request of its own."""
        name = f"{self._plan.response_id}.{self._journal.count}"
        request = RequestActivity(self._engine.observers, id=name, method="RUN", headers={}, route="/v1/responses")
        request.key, request.status = self._plan.key, 200
        request_id.set(name)
        own_url.set(partial(str, self._plan.own_url))
        current_request.set(request)
        with request:
            try:
                return await self._go_on(request)
            except GatewayError as error:
                request.fail(error)
                request.status = error.status
                has_tries_left = self._journal.tries < self._engine.config.limits.run_tries
                if has_tries_left and isinstance(error, UnavailableError | ConflictError):
                    raise
                return self._failed(error)

    async def _go_on(self, request: RequestActivity) -> Ended | Paused:
        journal = self._journal
        turn = await self._plan.turn(self._engine, self._session, journal.progress, journal.seconds)
        self._run = run = Run(self._engine, turn, journal)
        request.turn = run.activity
        return await run.perform(lambda: self._answer(run))

    async def _answer(self, run: Run) -> Ended | Paused:
        if self._journal.progress.checkpoint.calls:  # they come before the model is asked, which checks this too
            await run.bill.check()
        try:
            ending = await self._standard(run) if run.turn.mode == "standard" else Ending.of(await run.auto(self._emit))
        except ParkedError:
            return Paused(is_parked=True)
        self._journal.model = run.model_name
        return Ended(ending, place=run.place)

    async def _emit(self, event: Event) -> None:
        assert self._run
        self._journal.model = self._run.model_name
        self._journal.add(event)
        if not isinstance(event, Output):
            await self._journal.write()

    async def _standard(self, run: Run) -> Ending:
        writer = _ToJournal(self._journal)
        await run.standard(Collector(), writer)
        return writer.ending

    def _failed(self, error: GatewayError) -> Ended:
        if ran := self._journal.progress.side_effects:
            error = SideEffectError(error.message, ran)
        return Ended(failure=Failure.of(error))


class _ToJournal(ReplyWriter):
    """Standard mode's writer, where there is no client."""

    ending: Ending

    def __init__(self, journal: Journal) -> None:
        self._journal = journal

    def render(self, event: Event, model: str) -> bytes:
        self._journal.model = model
        self._journal.add(event)
        return b""

    def finish(self, ending: Ending, model: str) -> bytes:
        self.ending = ending
        return b""

    def fail(self, error: GatewayError, model: str) -> bytes:
        return b""

    def keep_alive(self, model: str) -> bytes:
        return b""
