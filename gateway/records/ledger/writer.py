"""The backlog of records, and getting each of them into the database exactly once."""

import asyncio
import logging
import time
from collections import deque
from contextlib import suppress

from gateway.common.heavy import off_loop
from gateway.errors import UnavailableError
from gateway.records.ledger import schema
from gateway.records.ledger.batch import Batch
from gateway.records.ledger.database import Database, Statement
from gateway.records.ledger.rows import AuditEvent, RequestRecord

log = logging.getLogger("toolway")

_BATCH = 2000
_LIGHT_BATCH = 50  # is prepared on the event loop in about a millisecond
_PATIENCE_SECONDS = 2
_PRUNED_AT_ONCE = 2000
_RECORD_BYTES = 1024


class Writer:
    def __init__(self, database: Database, backlog: int) -> None:
        """Requests and events each have a backlog of their own, so a flood of the one never pushes out the other."""
        self.problem: str | None = None
        """Why the last write failed. None once one has succeeded."""
        self.lost = 0
        """Records that this process has dropped."""
        self.unreported = 0
        """Those of them that the database has yet to be told of."""
        self._database = database
        self._backlog = backlog
        self._requests: deque[tuple[RequestRecord, int]] = deque()
        self._weight = 0
        self._events: dict[str, AuditEvent] = {}
        self._batch: Batch | None = None
        self._writing: asyncio.Task[None] | None = None
        self._next_round: asyncio.Event | None = None

    @property
    def waiting(self) -> int:
        in_batch = len(self._batch.requests) + len(self._batch.events) if self._batch else 0
        return len(self._requests) + len(self._events) + in_batch

    def add_request(self, request: RequestRecord) -> None:
        weight = _weight_of(request)
        if self._requests and self._weight + weight > self._backlog:
            self._lose(1)
        else:
            self._requests.append((request, weight))
            self._weight += weight

    def add_event(self, event: AuditEvent) -> None:
        if len(self._events) >= self._backlog and event.id not in self._events:
            self._lose(event.outcome != "unfinished")  # that one comes again when the call ends
        else:
            self._events[event.id] = event

    def start(self) -> asyncio.Event:
        """Have all that is waiting now written. The event is set once that has been done, or has failed."""
        self._next_round = self._next_round or asyncio.Event()
        if self._writing is None or self._writing.done():
            self._writing = asyncio.create_task(self._write_rounds())
        return self._next_round

    async def save(self) -> None:
        """Wait for the disk, but never long, and not at all for a ledger that is known to be down."""
        if self.problem or not self.waiting:
            return
        try:
            async with asyncio.timeout(_PATIENCE_SECONDS):
                await self.start().wait()
        except TimeoutError:
            self._note(f"The ledger has not taken its records within {_PATIENCE_SECONDS} s.")

    async def close(self) -> None:
        with suppress(TimeoutError):
            async with asyncio.timeout(2 * _PATIENCE_SECONDS):
                await self.start().wait()
        if self._writing and self._writing.cancel():
            await asyncio.wait([self._writing])
        if left := self.waiting + self.unreported:
            log.error("%d records never reached the ledger, and are lost. %s", left, self.problem or "")

    async def prune(self, days: float) -> None:
        """Delete what is past its time, a little at once, so that records are written in between."""
        now, write = time.time(), self._database.write
        oldest = max(int(now - days * schema.DAY), 0)
        for table in ("requests", "events"):
            some = f"SELECT position FROM {table} WHERE position < ? ORDER BY position LIMIT {_PRUNED_AT_ONCE}"
            while await write([Statement(f"DELETE FROM {table} WHERE position IN ({some})", [oldest * 10**9])]):
                pass
        slots = "DELETE FROM slots WHERE step = ? AND kind IN ('request', 'call', 'first_token', 'tool') AND slot < ?"
        await write(
            [
                Statement("DELETE FROM batches WHERE written_at < ?", [int(now) - schema.DAY]),
                Statement("DELETE FROM losses WHERE written_at < ?", [oldest]),
                Statement("DELETE FROM totals WHERE step = ? AND slot < ?", [schema.HOUR, oldest // schema.HOUR]),
                *(Statement(slots, [step, int(now // step) - kept]) for step, kept in schema.PERIODS.values()),
            ]
        )

    async def _write_rounds(self) -> None:
        while done := self._next_round:
            self._next_round = None
            with suppress(UnavailableError):
                if self._batch:
                    await self._write(self._batch, is_retry=True)
                most = max(len(self._requests), len(self._events), bool(self.unreported))
                for _ in range(0, most, _BATCH):
                    self._batch = self._take()
                    await self._write(self._batch)
            done.set()

    def _take(self) -> Batch:
        events = [self._events.pop(name) for name in list(self._events)[:_BATCH]]
        taken = [self._requests.popleft() for _ in range(min(len(self._requests), _BATCH))]
        self._weight -= sum(weight for _, weight in taken)
        return Batch([request for request, _ in taken], events, self.unreported)

    async def _write(self, batch: Batch, is_retry: bool = False) -> None:
        size = len(batch.requests) + len(batch.events)
        try:
            if not (is_retry and await self._has_arrived(batch)):
                await self._database.write(
                    batch.statements() if size < _LIGHT_BATCH else await off_loop(batch.statements)
                )
            self.unreported -= batch.lost
        except UnavailableError as error:
            self._note(error.message)
            raise
        except Exception:
            log.exception("The ledger refused %d records, which are lost", size)
            self._lose(size)
        if self.problem:
            log.warning("The ledger is taking records again")
        self._batch = self.problem = None

    async def _has_arrived(self, batch: Batch) -> bool:
        return bool(await self._database.read("SELECT 1 FROM batches WHERE written_at = ? AND id = ?", batch.mark))

    def _note(self, problem: str) -> None:
        if not self.problem:
            log.warning("%s Records wait in memory, up to ledger.backlog.", problem)
        self.problem = problem

    def _lose(self, records: int) -> None:
        self.lost += records
        self.unreported += records


def _weight_of(request: RequestRecord) -> int:
    """An ordinary request weighs 1. One with many calls or with content counts as several."""
    weight = len(request.tool_calls)
    for call in request.model_calls:
        weight += 1 + (len(call.prompt or "") + len(call.answer or "")) // _RECORD_BYTES
    return weight or 1
