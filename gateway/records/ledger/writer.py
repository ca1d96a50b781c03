"""The backlog of records, and getting each of them into the database exactly once."""

import asyncio
import logging
from collections import deque
from contextlib import suppress
from typing import get_args

from gateway.common.heavy import off_loop
from gateway.errors import UnavailableError
from gateway.records.ledger import erasing, schema
from gateway.records.ledger.aside import Aside
from gateway.records.ledger.batch import Batch
from gateway.records.ledger.database import Database, Statement
from gateway.records.ledger.joining import join_events, join_requests, supersedes, with_decision
from gateway.records.ledger.rows import AuditEvent, RequestRecord, Rows

log = logging.getLogger("toolway")

_BATCH = 2000
_LIGHT_BATCH = 50  # is prepared on the event loop in about a millisecond
_PATIENCE_SECONDS = 2
_PRUNED_AT_ONCE = 2000
_RECORD_BYTES = 1024
_FORGET_PSEUDONYMS = "UPDATE erasures SET pseudonym = NULL WHERE position < ? AND pseudonym IS NOT NULL"


class LedgerWriter:
    def __init__(self, database: Database, backlog: int, aside: Aside | None) -> None:
        """Requests and events each have a backlog of their own, so a flood of the one never pushes out the other."""
        self.problem: str | None = None
        """Why the last write failed. None once one has succeeded."""
        self.lost = 0
        """Records that this process has dropped."""
        self.unreported = 0
        """Those of them that the database has yet to be told of."""
        self._database = database
        self._backlog = backlog
        self._aside = aside
        self._requests: deque[tuple[RequestRecord, int, bool]] = deque()
        """Each with its weight, and whether it is a part."""
        self._weight = 0
        self._events: dict[str, AuditEvent] = {}
        self._batch: Batch | None = None
        self._writing: asyncio.Task[None] | None = None
        self._next_round: asyncio.Event | None = None

    @property
    def waiting(self) -> int:
        in_batch = self._batch.size if self._batch else 0
        return len(self._requests) + len(self._events) + in_batch

    def add_request(self, request: RequestRecord, *, is_part: bool = False) -> None:
        """An ordinary request weighs 1. One with many calls or with content counts as several."""
        weight = len(request.tool_calls) + len(request.model_calls) or 1
        for call in request.model_calls:
            weight += (len(call.prompt or "") + len(call.answer or "")) // _RECORD_BYTES
        if self._requests and self._weight + weight > self._backlog:
            self._lose(1)
        else:
            self._requests.append((request, weight, is_part))
            self._weight += weight

    def add_event(self, event: AuditEvent) -> None:
        if len(self._events) < self._backlog or event.id in self._events:
            self._put_event(event)
        elif event.duration_ms is not None or event.kind != "tool_call":  # or it comes again when the call ends
            self._lose(1)

    def add(self, rows: Rows) -> None:
        for request in rows.requests:
            self.add_request(request, is_part=True)
        for event in rows.events:
            self.add_event(event)

    async def keep(self, rows: Rows) -> bool:
        """Get them onto a disk: the ledger's, or else the store's. False if they can only wait in memory."""
        if self.problem:
            if await self._set_aside(rows):
                return True
            self.add(rows)
            return False
        self._add_however_full(rows)
        await self.save()
        return not self.problem or await self._set_aside(rows)

    async def take_back(self) -> None:
        """Write what any process has set aside. Returns at once where there is known to be nothing."""
        while self._aside and self._aside.may_have_rows and not self.problem:
            oldest = await self._aside.oldest()
            if not oldest:
                return
            for rows in oldest.values():
                self._add_however_full(rows)
            await self.start().wait()
            if not self.problem:
                await self._aside.remove(list(oldest))

    async def write_all(self) -> None:
        """Also what any process has set aside. Raises `UnavailableError` unless the database has it all then."""
        await self.start().wait()
        if self._aside:
            self._aside.may_have_rows = True
        await self.take_back()
        if self.problem:
            raise UnavailableError(self.problem)

    def _add_however_full(self, rows: Rows) -> None:
        """They are about to be written, so they do not wait for room."""
        for request in rows.requests:
            self._requests.append((request, 0, True))
        for event in rows.events:
            self._put_event(event)

    def _put_event(self, event: AuditEvent) -> None:
        earlier = self._events.get(event.id)
        if earlier is None:
            self._events[event.id] = event
        elif supersedes(event.outcome, earlier.outcome):
            self._events[event.id] = with_decision(event, earlier)

    async def _set_aside(self, rows: Rows) -> bool:
        return bool(self._aside and not self._aside.is_full and await self._aside.add(rows))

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
        left = self.waiting
        if left and self._aside and await self._aside.add(self._unwritten()):
            log.warning("%d records never reached the ledger, and wait in the store. %s", left, self.problem or "")
            left = 0
        left += self.unreported
        if left:
            log.error("%d records never reached the ledger, and are lost. %s", left, self.problem or "")

    def _unwritten(self) -> Rows:
        rows = Rows()
        if self._batch:
            rows.requests += self._batch.requests + self._batch.parts
            rows.events += self._batch.events
        rows.requests += [request for request, _, _ in self._requests]
        rows.events += self._events.values()
        return rows

    async def prune(self, days: float, now: float) -> None:
        """Delete what is past its time, a little at once, so that records are written in between."""
        write = self._database.write
        oldest = max(int(now - days * schema.DAY), 0)
        for table in ("requests", "events"):
            some = f"SELECT position FROM {table} WHERE position < ? ORDER BY position LIMIT {_PRUNED_AT_ONCE}"
            while await write([Statement(f"DELETE FROM {table} WHERE position IN ({some})", [oldest * 10**9])]):
                pass
        # Naming every kind lets the database use the primary key.
        slots = f"DELETE FROM slots WHERE step = ? AND kind IN {get_args(schema.SlotKind)} AND slot < ?"
        first_slots = {step: int(now // step) - kept for step, kept in schema.PERIODS.values()}
        first_slots[schema.KEPT_STEP] = min(first_slots[schema.KEPT_STEP], oldest // schema.KEPT_STEP)
        await write(
            [
                Statement("DELETE FROM batches WHERE written_at < ?", [int(now) - schema.DAY]),
                Statement("DELETE FROM erasures WHERE position < ?", [min(oldest, int(now) - 30 * schema.DAY) * 10**9]),
                Statement(_FORGET_PSEUDONYMS, [int(now - erasing.PSEUDONYM_SECONDS) * 10**9]),
                Statement("DELETE FROM losses WHERE written_at < ?", [oldest]),
                Statement("DELETE FROM totals WHERE step = ? AND slot < ?", [schema.HOUR, oldest // schema.HOUR]),
                *(Statement(slots, [step, first]) for step, first in first_slots.items()),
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
        batch = Batch([], [], events, self.unreported)
        for _ in range(min(len(self._requests), _BATCH)):
            request, weight, is_part = self._requests.popleft()
            self._weight -= weight
            if is_part:
                batch.parts.append(request)
            else:
                batch.requests.append(request)
        return batch

    async def _write(self, batch: Batch, is_retry: bool = False) -> None:
        size = batch.size
        try:
            try:
                await self._try(batch, is_retry)
            except UnavailableError:
                if is_retry or not batch.parts:
                    raise
                await self._try(batch, is_retry=True)  # another process may have written another part just then
            self.unreported -= batch.lost
        except UnavailableError as error:
            self._note(error.message)
            raise
        except Exception:
            log.exception("The ledger refused %d records, which are lost", size)
            self._lose(size)
        if self.problem:
            log.warning("The ledger is taking records again")
        self._batch = None
        self.problem = None

    async def _try(self, batch: Batch, is_retry: bool) -> None:
        database = self._database
        if is_retry and await database.read("SELECT 1 FROM batches WHERE written_at = ? AND id = ?", batch.mark):
            return
        rows: list[RequestRecord | AuditEvent] = [*batch.requests, *batch.parts, *batch.events]
        people = erasing.people_in(rows)
        oldest = schema.position_of(min(row.created_at for row in rows)) if people else 0
        known = await erasing.erasures_since(database, oldest) if people else {}
        if known:
            batch.scrub(known)
        events = await join_events(database, batch.events)
        parts = await join_requests(database, batch.parts, events)
        if batch.size < _LIGHT_BATCH:
            statements = batch.statements(parts, events)
        else:
            statements = await off_loop(lambda: batch.statements(parts, events))
        await database.write(statements)
        if people:
            await self._erase_again(people, oldest, known)

    async def _erase_again(self, people: set[tuple[str, str]], oldest: int, known: erasing.Erasures) -> None:
        """An erasure that began while a batch was being written may have missed its rows."""
        for digest, erased in (await erasing.erasures_since(self._database, oldest)).items():
            is_new = digest not in known or known[digest].position < erased.position
            if is_new and digest in {erasing.digest_of(*person) for person in people}:
                await erasing.erase(self._database, digest, erased.position)

    def _note(self, problem: str) -> None:
        if not self.problem:
            log.warning("%s Records wait in memory, up to ledger.backlog.", problem)
        self.problem = problem

    def _lose(self, records: int) -> None:
        self.lost += records
        self.unreported += records
