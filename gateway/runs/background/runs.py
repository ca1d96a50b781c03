"""A background turn's life: taken in, advanced by whichever replica gets its job, and closed."""

import asyncio
import dataclasses
import time
from collections import Counter
from collections.abc import Awaitable, Callable
from contextlib import AbstractAsyncContextManager, suppress
from typing import Any

import msgspec
from msgspec import UNSET, Raw
from msgspec.structs import replace

from gateway.access import Caller, Grant
from gateway.dialects.responses.background import BackgroundWriter
from gateway.dialects.responses.items import Item
from gateway.errors import AuthenticationError, ConflictError, GoneError, LostError, RateLimitError
from gateway.executor.approvals import pending_in
from gateway.jobs import Job, Queue, Webhooks
from gateway.jobs.shelf import Shelf
from gateway.runs.background import journal as journals
from gateway.runs.background import restores
from gateway.runs.background.following import Follower, render, writer_for
from gateway.runs.background.journal import Closed, Journal
from gateway.runs.background.plan import Plan, cancellation_name, plan_name
from gateway.runs.background.worker import Worker
from gateway.runs.engine import Engine
from gateway.runs.gate import Gate
from gateway.runs.responses import StoredResponse
from gateway.runs.run import Run
from gateway.session import Session, Store
from gateway.session.draft import Draft
from gateway.session.records import FOR_EVER
from gateway.session.stores import even_when_full
from gateway.turn.progress import Progress
from gateway.turn.results import result_of

_RUN, _CANCEL = "run:1", "cancel:1"
_CANCELS_AT_ONCE = 16
_CANCEL_WAIT_SECONDS = 30
_LOOK_AGAIN_SECONDS = 10


class BackgroundRuns:
    def __init__(self, engine: Engine, gate: Gate, queue: Queue, webhooks: Webhooks) -> None:
        self.gate = gate
        self._engine = engine
        self._store = engine.store
        self._approvals = engine.executor.approvals
        self._queue = queue
        self._webhooks = webhooks
        self._arriving: Counter[str] = Counter()
        """By key, the turns that are being taken in, of which the queue knows nothing yet."""

    def serve(self) -> None:
        """From now on, this process works on stored turns. One that only runs a command must leave them alone."""
        self._queue.handle(_RUN, self._advance, self._engine.config.limits.background_runs)
        self._queue.handle(_CANCEL, self._advance, _CANCELS_AT_ONCE, is_urgent=True)

    # For clients

    async def submit(
        self,
        run: Run,
        given: list[Item],
        *,
        is_the_programs: bool = False,
        before_storing: Callable[[], Awaitable[None]] | None = None,
    ) -> Plan:
        """Once this returns, the turn will come to an end, whatever becomes of this process."""
        key, most = run.turn.grant.caller.key.name, self._engine.config.limits.queued_runs
        if self._queue.backlog(_RUN, key) + self._arriving[key] >= most:
            problem = f"This key already has {most} background responses queued or running (limits.queued_runs)."
            raise RateLimitError(problem, headers={"retry-after": "5"})
        self._arriving[key] += 1
        try:
            return await self._take_in(run, given, is_the_programs, before_storing)
        finally:
            self._arriving -= Counter([key])

    async def _take_in(
        self, run: Run, given: list[Item], is_the_programs: bool, before_storing: Callable[[], Awaitable[None]] | None
    ) -> Plan:
        turn, session = run.turn, run.turn.session
        assert session
        await run.check()
        async with run.conversation() as conversation:
            await conversation.save()
            plan = Plan.of(turn, conversation.place, is_the_programs)
            plan.restore = await restores.latest(self._store)
            if before_storing:
                await before_storing()
            async with self._queue.then(_job(_RUN, plan.response_id, plan.key, plan.session_id)):
                if not plan.has_own_tape:
                    await session.update(lambda _: {"response_id": plan.response_id})
                stored = StoredResponse.on_tape(plan.response_id, session, plan.has_own_tape)
                await self._engine.responses.keep(stored, given, FOR_EVER)
                await plan.save(self._store)
        return plan

    async def find(self, response_id: str) -> Plan | None:
        return await Plan.load(self._store, response_id)

    async def as_it_stands(self, plan: Plan, reader: Caller) -> dict[str, Any]:
        return (await _written(plan, self.follower(plan, reader))).response()

    def follower(self, plan: Plan, reader: Caller | None = None) -> Follower:
        grant = Grant(reader, reader.token_of, keyring=self._engine.access.keyring) if reader else None
        return Follower(self._store, plan, grant)

    async def cancel(self, plan: Plan) -> None:
        """Returns when the turn has ended. A tool that cannot be stopped is waited for, though not for long."""
        follower = self.follower(plan)
        async for _ in follower.so_far():
            pass
        if follower.has_ended:
            return
        with even_when_full():
            async with self._queue.then(_job(_CANCEL, plan.response_id, plan.key)):
                await self._store.put_note(cancellation_name(plan.response_id), b"1", FOR_EVER, group=plan.session_uid)
        with suppress(TimeoutError):
            async with asyncio.timeout(_CANCEL_WAIT_SECONDS):
                async for _ in follower.to_the_end(self.gate):
                    pass

    async def forget(self, plan: Plan) -> None:
        """Cancel it, and delete its plan and its journal."""
        await self.cancel(plan)
        if not (await Journal.open(self._store, plan)).is_closed:
            raise ConflictError("The response has been cancelled, but a tool is still running. Try again soon.")
        for name in (plan_name(plan.response_id), cancellation_name(plan.response_id)):
            await self._store.delete_note(name)
        await journals.delete(self._store, plan.response_id)

    # For approvals

    async def can_go_on(self, response_id: str) -> bool:
        plan = await self.find(response_id)
        stored = await self._engine.responses.load(response_id)
        session = await plan.session(self._engine) if plan else None
        if not (plan and session and stored) or stored.has_ended:
            return False
        if await self._must_end(plan, session):
            await self._queue.put(_job(_RUN, response_id, plan.key))  # it ends, and so frees its session
            return False
        return True

    def waking(self, response_id: str, key: str) -> AbstractAsyncContextManager[None]:
        return self._queue.then(_job(_RUN, response_id, key))

    # For the queue

    async def _advance(self, job: Job) -> None:
        """It does no harm to call this too often."""
        plan = await self.find(job.subject)
        if plan is None:
            await self._free_session_named_in(job)
        elif session := await plan.session(self._engine):
            journal = await Journal.open(self._store, plan)
            try:
                with suppress(GoneError):
                    await self._take_further(plan, session, journal)
            finally:
                journal.drop_timer()
        if plan and not await plan.session(self._engine):  # what was written since its deletion goes too
            await self._store.drop_notes(plan.session_uid)
            await self._approvals.forget(plan.session_uid)

    async def _take_further(self, plan: Plan, session: Session, journal: Journal) -> None:
        if not journal.ended and not await self._still_waits(plan, session, journal):
            await Worker(self._engine, self.gate, plan, session, journal).work()
        if not journal.ended:
            await self._park(plan, session, journal.progress)
        elif not journal.is_closed:
            await self._close(plan, session, journal)

    async def _still_waits(self, plan: Plan, session: Session, journal: Journal) -> bool:
        approvals = journal.progress.step.parked
        if not (journal.is_parked and approvals) or await self._must_end(plan, session):
            return False
        return all([await self._approvals.is_open(approval) for approval in approvals])

    async def _must_end(self, plan: Plan, session: Session) -> bool:
        """It has been cancelled or restored from a backup, or its key or token has been revoked."""
        if await plan.predates_a_restore(self._store):
            return True
        try:
            plan.caller(self._engine.access.keyring, session)
        except AuthenticationError:
            return True
        return bool(await self._store.get_note(cancellation_name(plan.response_id)))

    async def _park(self, plan: Plan, session: Session, progress: Progress) -> None:
        """A decision wakes it. So does the first time-out, and the need to keep its session from expiring."""
        times = [approval.expires_at for approval in progress.step.parked]
        if session.record.ttl:
            times.append(time.time() + session.record.ttl / 2)
            await session.touch()
        session.put_away()
        due = min(times, default=time.time() + _LOOK_AGAIN_SECONDS)
        await self._queue.put(replace(_job(_RUN, plan.response_id, plan.key), due=due))

    async def _close(self, plan: Plan, session: Session, journal: Journal) -> None:
        """Each of these steps can be repeated after a crash."""
        assert journal.ended
        if not journal.ended.ending:
            for approval in journal.progress.step.approvals.values():
                await self._approvals.withdraw(approval.id)
            with suppress(LostError):  # without its tape, it must still come to an end
                progress = journal.progress
                if await plan.predates_a_restore(self._store):
                    progress = _with_every_call_begun(progress)
                await _give_calls_their_results(session, plan, progress)
        await _free(session, plan.response_id)
        writer = await _written(plan, self.follower(plan))
        stored = StoredResponse.on_tape(plan.response_id, session, plan.has_own_tape)
        stored.body, stored.place = Raw(render(writer, journal.ended, journal.model)), journal.ended.place
        given = await self._engine.responses.given_items(stored)
        await self._engine.responses.keep(stored, given, session.record.ttl)
        await self._webhooks.send(f"response.{writer.response()['status']}", stored.id, {"id": stored.id})
        await journal.write(Closed())

    async def _free_session_named_in(self, job: Job) -> None:
        """The process that was taking the turn in has not stored the plan. If it lives, it has the session's lease."""
        session_id = msgspec.json.decode(job.body, type=str | None)
        if session_id and (session := await self._engine.sessions.get_session(session_id, key=job.owner)):
            async with self._store.lease(self._store.address(job.owner, session_id)):
                if await self.find(job.subject):
                    await self._queue.put(_job(_RUN, job.subject, job.owner))
                else:
                    await _free(session, job.subject)


async def fail_unfinished(store: Store) -> None:
    """For a store that has just been restored. Each turn fails when it is next looked at, so the parked are woken."""
    await restores.mark(store)
    shelf = Shelf(store)
    for approval in await pending_in(store):
        if approval.response_id:
            await shelf.put(_job(_RUN, approval.response_id, approval.key))


def _with_every_call_begun(progress: Progress) -> Progress:
    """A call that had not run at the backup may have run afterwards."""
    step = dataclasses.replace(progress.step, announced={call.id for call in progress.checkpoint.calls}, approvals={})
    return dataclasses.replace(progress, step=step)


async def _written(plan: Plan, follower: Follower) -> BackgroundWriter:
    writer = writer_for(plan, stream=False)
    async for record, model in follower.so_far():
        render(writer, record, model)
    return writer


async def _give_calls_their_results(session: Session, plan: Plan, progress: Progress) -> None:
    """So that the next turn knows which of them ran."""
    checkpoint = progress.checkpoint
    await session.refresh()
    if not checkpoint.calls or not (plan.has_own_tape or session.record.response_id == plan.response_id):
        return
    async with session.exclusive(response_id=plan.response_id) as tape:
        if not (tape.head and tape.head.id == checkpoint.place.entry_id):
            tape = await session.tape()
        draft = Draft(tape, tape.message(checkpoint.place.entry_id or 0))
        for call in checkpoint.calls:
            draft.add(result_of(call, progress.step))
        await session.save(draft)


async def _free(session: Session, response_id: str) -> None:
    await session.refresh()
    if session.record.response_id == response_id:
        await session.update(lambda record: {"response_id": UNSET} if record.response_id == response_id else {})


def _job(kind: str, response_id: str, key: str, session_id: str | None = None) -> Job:
    return Job(kind=kind, subject=response_id, owner=key, body=Raw(msgspec.json.encode(session_id)))
