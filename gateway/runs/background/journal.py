"""The record of a background turn: numbered batches that are never changed, and go with its session.

A number can be written only once. So a worker that has lost its lease fails at its next write, and every reader sees
the same events in the same order.
"""

import asyncio
import time
from collections.abc import AsyncIterator
from contextlib import suppress
from time import monotonic
from typing import Any, ClassVar, get_args

import msgspec
from msgspec import Raw, Struct, field

import gateway.errors
from gateway.common.tasks import uninterrupted
from gateway.dialects.base import Ending
from gateway.errors import ConflictError, GatewayError, UnavailableError
from gateway.events import Event, Finished, Report, ToolReturned
from gateway.runs.background.plan import Plan
from gateway.store import Store
from gateway.session.records import FOR_EVER
from gateway.turn import files
from gateway.turn.progress import Attached, Checkpoint, Progress, Started
from gateway.turn.turn import Place

_GATHER_SECONDS = 0.1


class Began(Struct):
    """A worker has taken the turn up."""

    kind: ClassVar = "began"


class Paused(Struct):
    """The worker has put it down in good order: to wait for a person, or because its replica is stopping."""

    kind: ClassVar = "paused"
    is_parked: bool = False
    """Nothing is left to do until an approval is decided."""


class Failure(Struct):
    name: str
    """Of its class in `gateway.errors`."""
    message: str
    status: int
    code: str | None
    param: str | None

    @classmethod
    def of(cls, error: GatewayError) -> "Failure":
        return cls(type(error).__name__, error.message, error.status, error.code, error.param)

    def error(self) -> GatewayError:
        kind: type[GatewayError] = getattr(gateway.errors, self.name, GatewayError)
        error = kind.__new__(kind)  # some classes word their own message, and this one is worded already
        GatewayError.__init__(error, self.message, param=self.param, code=self.code, status=self.status)
        return error


class Ended(Struct):
    """With neither an ending nor a failure, it was cancelled."""

    kind: ClassVar = "ended"
    ending: Ending | None = None
    failure: Failure | None = None
    place: Place | None = None
    at: float = field(default_factory=time.time)

    def finished(self) -> Finished:
        """For a program: the last event of the turn, or else its error."""
        if not (ending := self.ending):
            raise self.failure.error() if self.failure else ConflictError("The turn was cancelled.", code="cancelled")
        report = ending.report or Report(None, 1, "answered", [])
        return Finished(ending.message, ending.reason, ending.usage, report, ending.last_usage)


class Closed(Struct):
    """The last record. The response is stored, and its session is free."""

    kind: ClassVar = "closed"


class Batch(Struct):
    model: str
    seconds: float
    """That workers have spent on the turn so far."""
    encoded: list[tuple[str, Raw]]

    def records(self) -> list[Any]:
        return [msgspec.json.decode(raw, type=_TYPES[kind]) for kind, raw in self.encoded]


_TYPES = {each.kind: each for each in (*get_args(Event), Checkpoint, Started, Attached, Began, Paused, Ended, Closed)}


class Reader:
    def __init__(self, store: Store, response_id: str) -> None:
        self.count = 0
        self._store = store
        self._response_id = response_id

    async def new_batches(self) -> AsyncIterator[Batch]:
        while note := await self._store.get_note(_name(self._response_id, self.count)):
            self.count += 1
            yield msgspec.json.decode(note, type=Batch)


class Journal:
    """For the one worker that holds the turn."""

    def __init__(self, store: Store, plan: Plan) -> None:
        self.response_id = plan.response_id
        self.progress = Progress(Checkpoint(plan.place))
        self.model = plan.model
        self.tries = 0
        """Workers in a row that took the turn up, and neither got any further nor put it down."""
        self.ended: Ended | None = None
        self.is_parked = False
        self.is_closed = False
        self.count = 0
        self._store = store
        self._group = plan.session_uid
        self._earlier_seconds, self._opened_at = 0.0, monotonic()
        self._unwritten: list[tuple[str, Raw]] = []
        self._lock = asyncio.Lock()
        self._later: asyncio.Task[None] | None = None
        self._failure: str | None = None

    @classmethod
    async def open(cls, store: Store, plan: Plan) -> "Journal":
        journal, reader = cls(store, plan), Reader(store, plan.response_id)
        async for batch in reader.new_batches():
            journal.model, journal._earlier_seconds = batch.model, batch.seconds
            for record in batch.records():
                journal._note(record)
        journal.count = reader.count
        return journal

    @property
    def seconds(self) -> float:
        return self._earlier_seconds + monotonic() - self._opened_at

    def add(self, record: Any) -> None:
        if isinstance(record, ToolReturned) and (report := record.report).result.attachments:
            self.add(Attached(report.call_id, files.result_content(report.formatted, report)))
        self._note(record)
        self._unwritten.append((record.kind, Raw(msgspec.json.encode(record))))
        self._later = self._later or asyncio.create_task(self._write_soon())

    async def write(self, *records: Any) -> None:
        for record in records:
            self.add(record)
        self.drop_timer()
        await uninterrupted(self._write())

    def check(self) -> None:
        """After one failed write, nobody knows what is stored until it has been read again."""
        if self._failure:
            raise UnavailableError(self._failure)

    def drop_timer(self) -> None:
        if self._later:
            self._later.cancel()
            self._later = None

    def _note(self, record: Any) -> None:
        self.progress.add(record)
        self.is_parked = isinstance(record, Paused) and record.is_parked
        if isinstance(record, Began):
            self.tries += 1
        elif isinstance(record, Checkpoint | ToolReturned | Paused):
            self.tries = 0
        elif isinstance(record, Ended):
            self.ended = record
        elif isinstance(record, Closed):
            self.is_closed = True

    async def _write_soon(self) -> None:
        await asyncio.sleep(_GATHER_SECONDS)
        self._later = None
        with suppress(GatewayError):  # the worker hears of it from `check`
            await self._write()

    async def _write(self) -> None:
        async with self._lock:
            self.check()
            if not self._unwritten:
                return
            note = msgspec.json.encode(Batch(self.model, self.seconds, self._unwritten))
            name, self._unwritten = _name(self.response_id, self.count), []
            try:
                if not await self._store.put_note(name, note, FOR_EVER, group=self._group, only_new=True):
                    raise UnavailableError("Another replica has taken over this response.")
            except Exception as error:
                self._failure = error.message if isinstance(error, GatewayError) else "The store has failed."
                raise
            self.count += 1


async def delete(store: Store, response_id: str) -> None:
    count = 0
    while await store.get_note(_name(response_id, count)):
        await store.delete_note(_name(response_id, count))
        count += 1


def _name(response_id: str, number: int) -> str:
    return f"run:1:{response_id}:{number}"
