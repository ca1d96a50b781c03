"""Doing the stored jobs. Each is done at least once: it stays in the store until its handler has returned."""

import asyncio
import logging
import time
from collections import Counter
from collections.abc import AsyncIterator, Awaitable, Callable
from contextlib import AsyncExitStack, asynccontextmanager, suppress
from typing import NamedTuple

from msgspec.structs import replace

from gateway.common.tasks import Background
from gateway.errors import ErrorScope, GatewayError, UnavailableError
from gateway.jobs.shelf import Job, Shelf
from gateway.store import Store
from gateway.session.records import new_uid
from gateway.session.stores import even_when_full

log = logging.getLogger("toolway")

_POLL_SECONDS = 1.0
_BACKUP_SECONDS = 10


class _Handler(NamedTuple):
    work: Callable[[Job], Awaitable[None]]
    workers: int
    is_urgent: bool


class Queue:
    def __init__(self, store: Store, background: Background) -> None:
        self._store = store
        self._shelf = Shelf(store)
        self._background = background
        self._handlers: dict[str, _Handler] = {}
        self._known: dict[str, Job] = {}
        """The jobs that are due soon, as last read, and as changed here since."""
        self._running: dict[str, Job] = {}
        self._put_off: set[str] = set()
        """Those that were tried since the last reading, and were another replica's or failed."""
        self._changed = asyncio.Event()

    def start(self) -> None:
        self._background.start(self._poll())
        self._background.start(self._dispatch())

    def handle(
        self, kind: str, work: Callable[[Job], Awaitable[None]], workers: int, *, is_urgent: bool = False
    ) -> None:
        """From now on, this process does jobs of this kind. One whose `work` raises is tried again.

        An urgent one is done even when the store is full.
        """
        self._handlers[kind] = _Handler(work, workers, is_urgent)

    async def put(self, job: Job) -> None:
        if await self._shelf.put(job) and job.kind in self._handlers:
            self._known[job.id] = job
            self._changed.set()

    @asynccontextmanager
    async def then(self, job: Job) -> AsyncIterator[None]:
        """The job follows the block. If the block fails, or the process dies in it, it still does, a little later."""
        backup = replace(job, id=new_uid(), due=time.time() + _BACKUP_SECONDS)
        await self._shelf.put(backup)
        yield
        with suppress(UnavailableError):
            await self.put(job)
            await self._shelf.remove(backup)

    def backlog(self, kind: str, owner: str) -> int:
        """The subjects whose jobs are due or running. What other replicas did in the last second is not known."""
        now = time.time()
        return len({j.subject for j in self._known.values() if j.owner == owner and j.kind == kind and j.due <= now})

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
        before = set(self._known)
        with even_when_full():  # the shelf moves jobs as their time comes
            due = await self._shelf.due_soon()
        stored = {job.id: job for job in due if job.kind in self._handlers}
        self._known = stored | {name: job for name, job in self._known.items() if name not in before}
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
        """The oldest job of the owner with the fewest running. An owner with none never waits for a worker."""
        now = time.time()
        of_kind = Counter(job.kind for job in self._running.values())
        of_owner = Counter((job.kind, job.owner) for job in self._running.values())
        ready = (
            job
            for job in self._known.values()
            if job.due <= now and job.subject not in self._running and job.id not in self._put_off
            if of_kind[job.kind] < self._handlers[job.kind].workers or not of_owner[job.kind, job.owner]
        )
        return min(ready, key=lambda job: (of_owner[job.kind, job.owner], job.due), default=None)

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
            if is_done:
                self._known.pop(job.id, None)
            else:
                self._put_off.add(job.id)
            self._changed.set()

    async def _do_if_free(self, job: Job) -> bool:
        async with AsyncExitStack() as stack:
            if self._handlers[job.kind].is_urgent:
                stack.enter_context(even_when_full())
            try:
                await stack.enter_async_context(self._store.lease(f"job:{job.subject}", wait=0))
            except TimeoutError:
                return False
            if await self._shelf.has(job):
                await self._handlers[job.kind].work(job)
                await self._shelf.remove(job)
        return True
