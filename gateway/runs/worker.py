"""Taking a background run as far as it can go now: to its end, or to a call that waits for a person."""

import asyncio
from contextlib import suppress
from functools import partial
from time import monotonic

import msgspec

from gateway.common.tasks import uninterrupted
from gateway.dialects import ReplyWriter
from gateway.dialects.base import Ending
from gateway.dialects.sink import Collector
from gateway.errors import (
    AuthenticationError,
    ConflictError,
    GatewayError,
    LostError,
    RateLimitError,
    SideEffectError,
    UnavailableError,
)
from gateway.events import Abandoned, Event
from gateway.executor.links import own_url
from gateway.executor.waits import messages_name, wait_name
from gateway.identity import Policy
from gateway.identity.budgets import IN_FLIGHT
from gateway.jobs import Job, Queue, Webhooks
from gateway.jobs.queue import RUN, job_name
from gateway.records import RequestActivity
from gateway.records.activities import current_request, request_id
from gateway.records.ledger.carrying import CarriedWork
from gateway.runs.engine import Engine
from gateway.runs.events import Began, Ended, Paused, StoredError
from gateway.runs.following import final_response
from gateway.runs.gate import Gate, stopping
from gateway.runs.log import Log
from gateway.runs.records import run_name
from gateway.runs.run import Run, answered
from gateway.runs.task import Task
from gateway.store import Record, Store, User

CANCEL = "cancel"
"""The kind of job that stops a run. Its body is an error to fail the run with, if there is one.

It has workers of its own, and a worker that has the run watches for it.
"""
RESTORED = "restored_from_backup"

_WATCH_SECONDS = 0.1
_CANCEL_CHECK_SECONDS = 0.3


class Worker:
    """What it raises leaves the run in the queue, to be taken up again like one whose process has died."""

    def __init__(self, engine: Engine, gate: Gate, queue: Queue, webhooks: Webhooks, task: Task, log: Log) -> None:
        assert log.writer.session
        self._engine = engine
        self._gate = gate
        self._queue = queue
        self._webhooks = webhooks
        self._task = task
        self._log = log
        self._session = log.writer.session
        self._is_out_of_grace = False
        self._lacks_room = False
        self._origin = task.origin(engine.recorder, log.run.id)
        if self._origin.user:
            log.writer.person = User(engine.store, task.key, self._origin.user)
        log.model = log.model or task.model
        if ledger := engine.recorder.ledger:
            log.work = CarriedWork(ledger, self._origin, log.carried)

    async def work(self) -> float | None:
        """Returns when the run is to be looked at again, if it waits for a budget or for an approval."""
        log = self._log
        most = self._engine.config.limits.run_tries
        if cancelled := await self._cancellation():
            await self._end(cancelled)
        elif log.state.tries >= most:
            problem = f"The response was tried {most} times, and its worker failed each time (limits.run_tries)."
            await self._end(self._failed(GatewayError(problem, code="too_many_tries")))
        elif not (await self._still_waits() or await self._still_lacks_room()):
            self._gate.enter(self._stop, even_if_full=True)  # it may be full of those who wait for this run
            try:
                await log.commit(Began(), *([Abandoned()] if log.state.unconfirmed else []))
                await self._supervise()
            finally:
                log.stop_timer()
                self._gate.leave(self._stop)
        if self._lacks_room:
            return self._engine.store.clock.now()
        if log.state.ended or log.state.step is None:
            return None
        self._session.put_away()
        return min(approval.expires_at for approval in log.state.step.waiting)

    async def fail_if_out_of_tries(self, cause: GatewayError) -> None:
        if self._log.state.tries >= self._engine.config.limits.run_tries:
            await self._end(self._failed(cause))

    async def _still_waits(self) -> bool:
        state = self._log.state
        if not (state.is_waiting and state.step and state.step.waiting):
            return False
        try:
            self._task.principal(self._engine.access.keyring, self._session)
        except AuthenticationError:
            return False
        waits = self._engine.executor.waits
        return all([await waits.is_open(self._session.home, approval) for approval in state.step.waiting])

    async def _still_lacks_room(self) -> bool:
        """Whether other calls hold the rest of a budget. Until they do not, a paused run is left as it is."""
        log = self._log
        if log.state.is_waiting or not (log.events and isinstance(log.events[-1], Paused)):
            return False
        access = self._engine.access
        try:
            policy = Policy(self._task.principal(access.keyring, self._session), self._session, keyring=access.keyring)
            await access.bill(policy).check(needs_room=True)
        except (AuthenticationError, RateLimitError) as error:
            self._lacks_room = error.code == IN_FLIGHT
        return self._lacks_room

    def _stop(self, _: GatewayError) -> None:
        self._is_out_of_grace = True

    async def _cancellation(self) -> Ended | None:
        return await cancellation_of(self._engine.store, self._session.home, self._log.run.id)

    async def _supervise(self) -> None:
        work = asyncio.create_task(self._take_turn())
        try:
            cancelled = await self._watch(work)
        finally:
            if work.cancel():
                await uninterrupted(asyncio.wait([work]))
        if not work.cancelled():
            work.result()
        elif self._log.state.ended:
            self._log.check()
        elif cancelled:
            await self._end(cancelled)
        else:
            await self._log.commit(Paused())
            raise stopping()

    async def _watch(self, work: "asyncio.Task[None]") -> Ended | None:
        """Returns when the work is over or has to stop: with the run's end, if somebody has cancelled it."""
        next_check = monotonic() + _CANCEL_CHECK_SECONDS
        while True:
            await asyncio.wait([work], timeout=_WATCH_SECONDS)
            if work.done():
                return None
            self._log.check()
            # A side effect that is under way gets the time to finish, so that its outcome is known.
            step = self._log.state.step
            if self._is_out_of_grace or (self._gate.closed and not (step and step.has_side_effect_under_way)):
                return None
            if monotonic() >= next_check:
                next_check = monotonic() + _CANCEL_CHECK_SECONDS
                with suppress(UnavailableError):
                    if cancelled := await self._cancellation():
                        return cancelled

    async def _take_turn(self) -> None:
        """Each stretch of the run has a log line and is counted, under the id of the request that made the run."""
        log = self._log
        name = self._origin.id
        request = RequestActivity(self._engine.recorder, id=name, method="RUN", headers={}, route="/v1/responses")
        request.key = self._task.key
        request.status = 200
        request_id.set(name)
        own_url.set(partial(str, self._task.own_url))
        current_request.set(request)
        self._gate.name(self._stop, request)
        if log.work:
            log.work.follow(request)
        with request:
            try:
                turn = await self._task.turn(self._engine, log.run, self._session, log.seconds)
                run = Run(self._engine, turn, log)
                run.bill.waits_for_room = False
                async with run.accounted():
                    await self._go_on(run)
            except GatewayError as error:
                request.fail(error)
                request.status = error.status
                if isinstance(error, RateLimitError) and error.code == IN_FLIGHT:
                    self._lacks_room = True
                    await log.commit(Paused())
                    return
                if log.state.ended or isinstance(error, UnavailableError | ConflictError):
                    raise
                await self._end(self._failed(error))

    async def _go_on(self, run: Run) -> None:
        await run.resume()
        if run.turn.mode == "standard":
            replied = await run.standard(Collector(), _ToLog(self._log))
            ended = Ended(replied.ending)
        elif finished := await run.auto(_tell_nobody):
            ended = answered(finished)
        else:
            return
        self._log.model = run.model_name
        webhooks = self._close(ended)
        await run.end(ended)
        self._queue.notice(webhooks)

    def _failed(self, error: GatewayError) -> Ended:
        if self._log.state.side_effects:
            error = SideEffectError(error.message, self._log.state.side_effects)
        return Ended(failure=StoredError.of(error))

    async def _end(self, ended: Ended) -> None:
        """With no answer. Its calls get their results, so that the next turn knows which of them ran."""
        log = self._log
        ended = msgspec.structs.replace(ended, usage=log.state.usage)
        if log.draft is None:
            with suppress(LostError):  # without its tape, it must still come to an end
                await log.take_up_tape()
        if step := log.state.step:
            for approval in step.approvals.values():
                log.writer.delete(wait_name(approval.id), messages_name(approval.id))
            if ended.failure and ended.failure.code == RESTORED:  # any call may have run since the backup
                step.announced = {call.id for call in step.our_calls}
                step.approvals = {}
        webhooks = self._close(ended)
        await log.end(ended)
        self._queue.notice(webhooks)

    def _close(self, ended: Ended) -> list[Record]:
        """Ready all that is stored with the run's end. Returns the jobs that tell of it."""
        writer = self._log.writer
        run = writer.run
        body, status = final_response(self._task, self._log.events, ended, self._log.model)
        self._engine.responses.start_lifetime(writer)
        writer.keep("response", body)
        writer.delete(job_name(RUN, run.id), job_name(CANCEL, run.id))
        if run.expires_at:  # then this job deletes it
            writer.put(Job(home=writer.home, kind=RUN, subject=run.id, party=run.key).record(run.expires_at))
        webhooks = self._webhooks.jobs(writer.home, f"response.{status}", run.id, {"id": run.id})
        writer.put(*webhooks)
        return webhooks


async def cancellation_of(store: Store, home: str, run_id: str) -> Ended | None:
    """How the run is to end, if it has been stopped. Deleting its session stops it too."""
    job, run = await store.get(home, job_name(CANCEL, run_id), run_name(run_id))
    if job:
        cause = msgspec.json.decode(job, type=Job).body
        return Ended(failure=msgspec.json.decode(cause, type=StoredError | None))
    return None if run else Ended()


async def _tell_nobody(event: Event) -> None:
    """Those who follow the run read its log."""


class _ToLog(ReplyWriter):
    """Standard mode's writer, where there is no client."""

    def __init__(self, log: Log) -> None:
        self._log = log

    def render(self, event: Event, model: str) -> bytes:
        self._log.model = model
        self._log.add(event)
        return b""

    def finish(self, ending: Ending, model: str) -> bytes:
        return b""

    def fail(self, error: GatewayError, model: str) -> bytes:
        return b""

    def keep_alive(self, model: str) -> bytes:
        return b""
