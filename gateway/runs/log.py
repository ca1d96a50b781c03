"""A run's log: what has happened in it, and how that is stored. Its waits and its claim are written apart.

It stays in memory unless something needs it to last: a tape, a stored response, a repeat, or a follow-up that will want
the hidden steps. Then it is committed before each side effect, after each step and at the end. A commit is one change,
with the run's new messages and its record. A background run's events go into it too, and are what it goes on from.
"""

import asyncio
from collections.abc import AsyncIterator, Sequence
from contextlib import suppress
from time import monotonic

import msgspec
from msgspec import Raw

from gateway.common.tasks import uninterrupted
from gateway.errors import GatewayError, UnavailableError
from gateway.events import ToolReturned
from gateway.identity import Bill
from gateway.records.ledger.carrying import CarriedWork, Work
from gateway.runs import history, steps
from gateway.runs.events import Attached, Ended, EventBatch, LogEvent, Paused, Started, Stepped, cancelled
from gateway.runs.loop import State
from gateway.runs.records import StoredRun, batch_name, part_name
from gateway.runs.writer import RunWriter
from gateway.session import Entry
from gateway.session.draft import Draft
from gateway.session.records import Failure
from gateway.store import Record, Store
from gateway.turn import files

_GATHER_SECONDS = 0.1


class Log:
    def __init__(self, writer: RunWriter) -> None:
        self.writer = writer
        self.run = writer.run
        self.state = State()
        self.draft: Draft | None = None
        """The conversation, which the run's steps add to."""
        self.is_taped = False
        """Whether that is stored, on the tape of the run's session."""
        self.step_entry: Entry | None = None
        """The model's message of the open step, once it is in the draft."""
        self.bill: Bill | None = None
        """Its tokens are added to the session's spend together with the messages that they paid for."""
        self.model = ""
        """The one that is answering."""
        self.events: list[LogEvent] = []
        """Only a background run keeps them."""
        self.carried: list[Work] = []
        """For the ledger, by the commits of earlier workers."""
        self.work: CarriedWork | None = None
        """A worker sets it, where there is a ledger."""
        self._unwritten: list[tuple[str, Raw]] = []
        self._lock = asyncio.Lock()
        """Held while the draft and the events change together, and while they are written."""
        self._timer: asyncio.Task[None] | None = None
        self._failure: str | None = None
        self._began = monotonic()

    @classmethod
    async def resume(cls, store: Store, stored: StoredRun) -> "Log":
        """A background run's, as its last worker left it."""
        log = cls(RunWriter.resume(store, stored))
        seconds = 0.0
        async for batch in read_batches(store, stored.home, stored.record.id, 0, stored.record.batches):
            log.model = batch.model
            seconds = batch.seconds
            if batch.work:
                log.carried.append(batch.work)
            for event in batch.events():
                log.state.add(event)
                log.events.append(event)
        log._began = monotonic() - seconds
        return log

    @property
    def seconds(self) -> float:
        """That workers have spent on the run."""
        return monotonic() - self._began

    async def take_up_tape(self, *, needs_whole_tape: bool = False) -> Draft:
        """Read a background run's conversation back. An open step may be on the tape already."""
        assert self.writer.session
        assert self.run.position
        draft = await history.as_stored(self.writer.session, self.run.position, needs_whole_tape=needs_whole_tape)
        last = draft.entries[-1] if draft.entries else None
        if self.state.step and last and last.id != self.run.question and last.role == "assistant":
            self.step_entry = last
        self.draft = draft
        self.is_taped = True
        return draft

    def add(self, event: LogEvent) -> None:
        """A background run's event is stored a moment later."""
        self.state.add(event)
        if not self.run.is_background:
            return
        if isinstance(event, ToolReturned) and event.report.result.attachments:
            self.add(Attached(event.report.call_id, files.result_content(event.report.formatted, event.report)))
        self.events.append(event)
        self._unwritten.append((event.kind, Raw(msgspec.json.encode(event))))
        self._timer = self._timer or asyncio.create_task(self._write_soon())

    async def commit(self, *events: LogEvent) -> None:
        async with self._lock:
            for event in events:
                self.add(event)
            await self._commit()

    async def commit_open_step(self, started: Started | None = None) -> None:
        """With the model's message, ahead of its calls' results: one of them is about to start, or has to wait."""
        async with self._lock:
            assert self.state.step
            if started and self.state.step.started.get(started.call_id) != started:
                self.add(started)
            self._add_step_entry()
            await self._commit()

    async def end_step(self, results: list[Entry], stepped: Stepped) -> None:
        """A step that the cache answered costs nothing to take again, so it shares the next one's write to disk."""
        async with self._lock:
            self._add_step_entry()
            self._add_entries(results)
            self.step_entry = None
            self.add(stepped)
            if self.run.is_background or not all(entry.call and entry.call.cached for entry in results):
                await self._commit()

    async def end(self, ended: Ended, entries: Sequence[Entry] = ()) -> None:
        """`entries` are what the draft lacks of a run that has its answer. Any other's open step is closed here."""
        async with self._lock:
            if ended.ending:
                self.run.outcome = "answered"
                self._add_entries(entries)
            elif ended.failure:
                self.run.outcome = "failed"
                self._add_failure(ended.failure.error())
            else:
                self.run.outcome = "cancelled"
                self._add_failure(cancelled())
            self.run.untrusted = next((report.untrusted for report in self.state.reports if report.untrusted), None)
            self.add(ended)
            await self._commit()

    def check(self) -> None:
        """After one failed write, nobody knows what is stored of a background run until it has been read again."""
        if self._failure:
            raise UnavailableError(self._failure)

    def stop_timer(self) -> None:
        if self._timer:
            self._timer.cancel()
            self._timer = None

    def _add_entries(self, entries: Sequence[Entry]) -> None:
        for entry in entries:
            assert self.draft
            self.draft.add(entry)

    def _add_step_entry(self) -> None:
        if self.state.step and not self.step_entry:
            self.step_entry = steps.reply_entry(self.state.step)
            self._add_entries([self.step_entry])

    def _add_failure(self, error: GatewayError) -> None:
        step = self.state.step
        if self.draft is None:
            return
        if not (self.state.has_called_tools or self.run.is_background):
            self.is_taped = False  # its messages are left out, so that a retry adds nothing twice
            return
        if step and step.our_calls:
            self._add_entries(steps.interrupted(step, has_reply_entry=self.step_entry is not None))
        self.draft.mark_failed(Failure(code=error.code or error.type, message=error.message))

    async def _commit(self) -> None:
        """For the holder of the lock. A client that leaves meanwhile does not stop it."""
        self.stop_timer()
        draft = self.draft if self.is_taped else None
        if self._unwritten or self.writer.has_news or (draft and (draft.unsaved or draft.amended)):
            await uninterrupted(self._write(draft))

    async def _write_soon(self) -> None:
        await asyncio.sleep(_GATHER_SECONDS)
        self._timer = None
        with suppress(GatewayError):  # the worker hears of it from `check`
            async with self._lock:
                if self._unwritten:
                    await self._write(None)

    async def _write(self, draft: Draft | None) -> None:
        self.check()
        if self._unwritten:
            work = await self._work_to_carry()
            batch = msgspec.json.encode(EventBatch(self.model, self.seconds, self._unwritten, work))
            self.writer.put(Record(self.writer.home, batch_name(self.run.id, self.run.batches), batch))
            self.run.batches += 1
            self._unwritten = []
        tokens = self.bill.unstored if self.bill and draft else 0
        try:
            await self.writer.write(draft, tokens)
        except Exception as error:
            if self.run.is_background:
                self._failure = error.message if isinstance(error, GatewayError) else "The store has failed."
            raise
        if self.bill:
            self.bill.unstored -= tokens

    async def _work_to_carry(self) -> Work | None:
        """The ledger gets it all before a worker's last commit, since no other worker may come."""
        if self.work is None:
            return None
        if ended := self.state.ended:
            await self.work.end(ended.error(), self.state.step.started if self.state.step else ())
        elif any(kind == Paused.kind for kind, _ in self._unwritten):
            await self.work.put_down()
        return self.work.take_news()


async def read_batches(
    store: Store, home: str, run_id: str, first: int, end: int | None = None
) -> AsyncIterator[EventBatch]:
    """From the one of that number, up to `end` or to the last that there is."""
    number = first
    while number != end:
        after = batch_name(run_id, number - 1) if number else ""
        limit = 1000 if end is None else end - number
        page = await store.scan(home, part_name(run_id, "log"), after, limit)
        if not page:
            return
        for record in page:
            number += 1
            yield msgspec.json.decode(record.value, type=EventBatch)
            await asyncio.sleep(0)  # a long log must not hold up other requests
