"""Doing the stored jobs. Each is done at least once: it stays in the store until its handler has returned.

A job is a record with a due time. So it is written in one change with whatever calls for it, and goes with its owner.
"""

import asyncio
import logging
import time
from collections import Counter
from collections.abc import Awaitable, Callable, Iterable
from contextlib import AsyncExitStack
from typing import NamedTuple

import msgspec
from msgspec import Raw, Struct, field

from gateway.common.tasks import Background
from gateway.errors import ErrorScope, GatewayError, UnavailableError
from gateway.session.records import new_uid
from gateway.store import Change, Record, Store

log = logging.getLogger("toolway")

KIND = "job"
RUN = "run"
"""The kind of job that carries a background run on. Its subject is the run's id, and its party the run's key."""
AT_ONCE = 0.0
"""As a due time. It is not the present, which a replica whose clock is fast would put in the others' future."""

_POLL_SECONDS = 1.0
_MOST_READ = 100_000


class Job(Struct, frozen=True, kw_only=True):
    home: str
    """The owner of its record."""
    kind: str
    subject: str
    """Jobs with the same subject never run at once. A new job replaces one of the same kind and subject."""
    party: str
    """Whom it is for, such as a key. Parties get equal shares of the workers."""
    body: Raw = Raw(b"null")
    created_at: float = field(default_factory=time.time)
    nonce: str = field(default_factory=new_uid)
    """So that finishing a job does not remove the one that has replaced it meanwhile."""

    @property
    def name(self) -> str:
        return job_name(self.kind, self.subject)

    def record(self, due: float = AT_ONCE) -> Record:
        return Record(self.home, self.name, msgspec.json.encode(self), due)


Work = Callable[[Job], Awaitable[Record | None]]
"""Returns the record that is to take the job's place, if there is more to do later."""


class _Handler(NamedTuple):
    work: Work
    workers: int


class Queue:
    def __init__(self, store: Store, background: Background) -> None:
        self.clock = store.clock
        """Due times are by this one."""
        self._store = store
        self._background = background
        self._handlers: dict[str, _Handler] = {}
        self._due: dict[str, Job] = {}
        """By name, as last read, and as changed here since."""
        self._running: dict[str, Job] = {}
        """By subject."""
        self._put_off: set[str] = set()
        """The nonces of those that were tried since the last reading, and were another replica's or failed."""
        self._changed = asyncio.Event()

    def start(self) -> None:
        self._background.start(self._poll())
        self._background.start(self._dispatch())

    def handle(self, kind: str, work: Work, workers: int) -> None:
        """From now on, this process does jobs of this kind. One whose `work` raises is tried again."""
        self._handlers[kind] = _Handler(work, workers)

    def notice(self, records: Iterable[Record]) -> None:
        """These have just been stored. The jobs among them need not wait for the next reading of the store."""
        for job in self._jobs_among(record for record in records if record.kind == KIND and record.due == AT_ONCE):
            self._due[job.name] = job
            self._changed.set()

    def backlog(self, kind: str, party: str) -> int:
        """The jobs that are due or running. What other replicas did in the last second is not known."""
        return sum(job.party == party and job.kind == kind for job in self._due.values())

    def _jobs_among(self, records: Iterable[Record]) -> list[Job]:
        jobs = [msgspec.json.decode(record.value, type=Job) for record in records]
        return [job for job in jobs if job.kind in self._handlers]

    async def _poll(self) -> None:
        while True:
            began = time.monotonic()
            if self._handlers:
                try:
                    await self._read()
                except UnavailableError:
                    pass  # requests report that the store is away
                except Exception:
                    log.exception("The queue could not be read")
            await asyncio.sleep(max(_POLL_SECONDS, min(10 * (time.monotonic() - began), 10)))

    async def _read(self) -> None:
        before = dict(self._due)
        stored = self._jobs_among(await self._store.due(KIND, self.clock.now(), _MOST_READ))
        noticed = {name: job for name, job in self._due.items() if before.get(name) is not job}
        self._due = {job.name: job for job in stored} | noticed
        self._put_off.clear()
        self._changed.set()

    async def _dispatch(self) -> None:
        while True:
            await self._changed.wait()
            self._changed.clear()
            while job := self._next():
                self._running[job.subject] = job
                self._background.start(self._do(job))

    def _next(self) -> Job | None:
        """The oldest job of the party with the fewest running. A party with none never waits for a worker."""
        of_kind = Counter(job.kind for job in self._running.values())
        of_party = Counter((job.kind, job.party) for job in self._running.values())
        ready = (
            job
            for job in self._due.values()
            if job.subject not in self._running and job.nonce not in self._put_off
            if of_kind[job.kind] < self._handlers[job.kind].workers or not of_party[job.kind, job.party]
        )
        return min(ready, key=lambda job: (of_party[job.kind, job.party], job.created_at), default=None)

    async def _do(self, job: Job) -> None:
        is_done = False
        try:
            with ErrorScope():
                is_done = await self._do_if_free(job)
        except GatewayError as error:
            log.debug("A job (%s) will be tried again: %s", job.kind, error.message)
        except Exception:
            log.exception("A job (%s) failed, and will be tried again", job.kind)
        finally:
            del self._running[job.subject]
            if not is_done:
                self._put_off.add(job.nonce)
            elif self._due.get(job.name) == job:
                del self._due[job.name]
            self._changed.set()

    async def _do_if_free(self, job: Job) -> bool:
        async with AsyncExitStack() as stack:
            try:
                await stack.enter_async_context(self._store.lease(f"job:{job.subject}", wait=0, even_when_full=True))
            except TimeoutError:
                return False
            stored = await self._store.value(job.home, job.name)
            if stored and msgspec.json.decode(stored, type=Job).nonce == job.nonce:
                later = await self._handlers[job.kind].work(job)
                change = Change(job.home, even_when_full=True).expect(job.name, stored).delete(job.name)
                if later:
                    change.records.append(later)
                await self._store.commit(change)
        return True


def job_name(kind: str, subject: str) -> str:
    return f"{KIND}:{kind}:{subject}"
