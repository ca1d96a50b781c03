"""Runs that outlive their connection: taking one in, reading it, and stopping it.

Its messages, its task and a job are stored in one change. Whichever replica gets the job hands it to a `Worker`.
"""

import asyncio
import math
import sys
from collections import Counter
from contextlib import suppress

import msgspec
from cachetools import TTLCache

from gateway.dialects.responses.background import BackgroundWriter
from gateway.errors import AuthenticationError, ConflictError, GatewayError, GoneError, RateLimitError, UnavailableError
from gateway.identity import Policy, Principal
from gateway.jobs import Job, Queue, Webhooks
from gateway.jobs.queue import KIND, RUN
from gateway.runs.engine import Engine
from gateway.runs.events import StoredError
from gateway.runs.following import Feed, render
from gateway.runs.gate import Gate
from gateway.runs.log import Log
from gateway.runs.records import RunRecord, StoredRun, load_run, run_name
from gateway.runs.run import Run
from gateway.runs.task import Task
from gateway.runs.worker import CANCEL, RESTORED, Worker, cancellation_of
from gateway.session import Session
from gateway.store import Change, Record, Store

_CANCELS_AT_ONCE = 16
_CANCEL_WAIT_SECONDS = 30
_MOST_POLLED = 256
_POLLED_SECONDS = 60


class BackgroundRuns:
    def __init__(self, engine: Engine, gate: Gate, queue: Queue, webhooks: Webhooks) -> None:
        self.gate = gate
        self._engine = engine
        self._store = engine.store
        self._queue = queue
        self._webhooks = webhooks
        self._arriving: Counter[str] = Counter()
        """By key, the runs that are being taken in, of which the queue knows nothing yet."""
        self._polled: TTLCache[tuple[str, bool], tuple[Feed, BackgroundWriter]] = TTLCache(
            _MOST_POLLED, _POLLED_SECONDS
        )
        """The responses that clients are polling, as far as they have been read."""

    def serve(self) -> None:
        """From now on, this process works on stored runs. One that only runs a command must leave them alone."""
        self._queue.handle(RUN, self._advance, self._engine.config.limits.background_runs)
        self.serve_cancellations()

    def serve_cancellations(self) -> None:
        self._queue.handle(CANCEL, self._advance, _CANCELS_AT_ONCE)

    # For clients

    async def submit(self, run: Run, *, is_the_programs: bool = False) -> Feed:
        """Once this returns, the run will come to an end, whatever becomes of this process."""
        key = run.log.run.key
        most = self._engine.config.limits.queued_runs
        if self._queue.backlog(RUN, key) + self._arriving[key] >= most:
            problem = f"This key already has {most} background responses queued or running (limits.queued_runs)."
            raise RateLimitError(problem, headers={"retry-after": "5"})
        self._arriving[key] += 1
        try:
            task = await self._take_in(run, is_the_programs)
        finally:
            self._arriving -= Counter([key])
        return self._feed(run.log.writer.home, run.log.run.id, task, run.turn.policy.principal)

    async def _take_in(self, run: Run, is_the_programs: bool) -> Task:
        writer = run.log.writer
        await run.check()
        async with run.placed():
            task = Task.of(run.turn, is_the_programs)
            job = Job(home=writer.home, kind=RUN, subject=writer.run.id, party=writer.run.key).record()
            await writer.start_side_effect("a background response")
            writer.keep("task", msgspec.json.encode(task))
            writer.put(job)
            await run.log.commit()
        self._queue.notice([job])
        return task

    async def find(self, run_id: str, reader: Principal | None = None) -> Feed | None:
        run = await self._engine.responses.load(run_id, "task")
        return self.feed_of(run, reader) if run else None

    def feed_of(self, run: StoredRun, reader: Principal | None = None) -> Feed | None:
        """None unless it is a background run, which was read with its task."""
        stored = run.parts["task"]
        return self._feed(run.home, run.record.id, _task(stored), reader) if stored else None

    async def as_it_stands(self, fresh: Feed) -> bytes:
        """Only what is new since the last time is read."""
        name = fresh.run_id, fresh.hides_additions
        if name in self._polled:
            feed, writer = self._polled.pop(name)
        else:
            feed = fresh
            writer = fresh.writer(stream=False)
        async for news, model in feed.so_far():
            render(writer, news, model)
        if not feed.has_ended:
            self._polled[name] = feed, writer
        return msgspec.json.encode(writer.response())

    def forget_polled(self) -> None:
        """They are read again from the store."""
        self._polled.clear()

    async def cancel(self, run_id: str) -> StoredRun | None:
        """Returns the run once it has ended. A tool that cannot be stopped is waited for, though not for long."""
        run = await self._engine.responses.load(run_id, "response")
        if run is None or run.record.outcome:
            return run
        await self._wake(run, CANCEL)
        with suppress(TimeoutError):
            async with asyncio.timeout(_CANCEL_WAIT_SECONDS):
                while run and not run.record.outcome and not self.gate.closed:
                    await asyncio.sleep(0.03)
                    run = await self._engine.responses.load(run_id, "response")
        return run

    async def delete(self, run: StoredRun) -> None:
        """Any stored response. One that is running is cancelled first."""
        ended: StoredRun | None = run
        if run.record.is_background and not run.record.outcome:
            ended = await self.cancel(run.record.id)
            if ended and not ended.record.outcome:
                raise ConflictError("The response has been cancelled, but a tool is still running. Try again soon.")
        if ended:
            await self._engine.responses.delete(ended)

    async def delete_session(self, session: Session) -> None:
        """Its run is cancelled first, so that the ledger learns what that did and how it ended."""
        record = session.record
        if record.response_id:
            await self.cancel(record.response_id)
        await self._engine.responses.delete_outside(session)
        await self._engine.sessions.delete_session(record.session_id, key=record.key)

    def _feed(self, home: str, run_id: str, task: Task, reader: Principal | None) -> Feed:
        policy = Policy(reader, reader.session, keyring=self._engine.access.keyring) if reader else None
        return Feed(self._store, home, run_id, task, policy)

    async def _wake(self, run: StoredRun, kind: str) -> None:
        change = Change(run.home, even_when_full=True)
        change.records.append(Job(home=run.home, kind=kind, subject=run.record.id, party=run.record.key).record())
        await self._store.commit(change)
        self._queue.notice(change.records)

    # For approvals

    async def can_go_on(self, run_id: str) -> bool:
        run = await self._engine.responses.load(run_id, "task")
        if run is None or run.session is None or run.record.outcome:
            return False
        try:
            _task(run.parts["task"]).principal(self._engine.access.keyring, run.session)
        except AuthenticationError:
            await self._wake(run, RUN)  # it ends, and so frees its session
            return False
        return not await cancellation_of(self._store, run.home, run_id)

    # For the queue

    async def _advance(self, job: Job) -> Record | None:
        """Take the run as far as it goes now. Doing so twice is harmless. Returns the job for when it is next due."""
        run = await load_run(self._engine.sessions, job.home, job.subject, "task")
        if run is None:
            return None
        due = run.record.expires_at
        if run.record.outcome and due and due <= self._store.clock.now():
            await self._engine.responses.delete(run)
            return None
        if not run.record.outcome:
            try:
                due = await self._work_on(run)
            except GoneError:
                return None
        if job.kind != RUN or due is None:
            return None
        return Job(home=job.home, kind=RUN, subject=job.subject, party=job.party).record(due)

    async def _work_on(self, run: StoredRun) -> float | None:
        try:
            worker = await self._worker(run)
            return await worker.work()
        except UnavailableError as error:
            # After a write has failed, only the store knows how far the run has come.
            stored = await load_run(self._engine.sessions, run.home, run.record.id, "task")
            if stored and not stored.record.outcome:
                worker = await self._worker(stored)
                await worker.fail_if_out_of_tries(error)
            raise

    async def _worker(self, run: StoredRun) -> Worker:
        log = await Log.resume(self._store, run)
        return Worker(self._engine, self.gate, self._queue, self._webhooks, _task(run.parts["task"]), log)


async def fail_unfinished(store: Store) -> None:
    """For a store that has been put back from a backup, and so has forgotten what its runs did afterwards."""
    problem = (
        "The response was unfinished in a backup that has been restored. It may have gone on after the backup was "
        "made, so check what it did before you ask again."
    )
    cause = msgspec.Raw(msgspec.json.encode(StoredError.of(GatewayError(problem, code=RESTORED))))
    for record in await store.due(KIND, math.inf, sys.maxsize):  # every unfinished run has a job
        job = msgspec.json.decode(record.value, type=Job)
        run = await store.value(job.home, run_name(job.subject)) if job.kind == RUN else None
        if run and not msgspec.json.decode(run, type=RunRecord).outcome:
            cancel = Job(home=job.home, kind=CANCEL, subject=job.subject, party=job.party, body=cause)
            change = Change(job.home)
            change.records.append(cancel.record())
            await store.commit(change)


def _task(stored: bytes | None) -> Task:
    assert stored
    return msgspec.json.decode(stored, type=Task)
