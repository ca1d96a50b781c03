"""SQLite for an event loop: reads in place, and writes on one thread that commits them in groups.

The store and the ledger each have a file of their own.
"""

import asyncio
import queue
import shutil
import sqlite3
import threading
from collections.abc import Callable, Iterator, Sequence
from contextlib import closing, contextmanager, suppress
from functools import partial
from pathlib import Path
from typing import Any, TypeVar

from msgspec import Struct

from gateway import private
from gateway.store import slack
from gateway.store.reserve import Reserve

T = TypeVar("T")

_LOCK_WAIT_SECONDS = 1.5
_LARGE_BYTES = 1 << 20
_PAGES_AT_ONCE = 256
_SMALL_BYTES = 8 << 20
_SCRUBBED_AT_ONCE = 2 << 20
_SCRUB_TRIES = 50


class _Job(Struct):
    work: Callable[[sqlite3.Connection], Any]
    done: asyncio.Future[Any]
    size: int
    frees: bool
    is_urgent: bool
    """It may use the reserve."""
    is_apart: bool = False
    """It runs outside any transaction."""


class _DiskFullError(Exception):
    pass


class SqliteFile:
    """In WAL mode a read never waits for a writer and takes microseconds, so it is not worth a thread. A commit waits
    for the disk, so all the writes that queue up meanwhile share the next one."""

    def __init__(self, path: Path, translate: Callable[[Exception], Exception], reserve: Reserve | None = None) -> None:
        """`translate` makes the error that a failed read or write raises."""
        self._path = path
        self._scrub_mark = path.with_suffix(".scrub")
        self._folder = path.parent
        self._translate = translate
        self._reserve = reserve
        self._writer = sqlite3.connect(path, timeout=_LOCK_WAIT_SECONDS, isolation_level=None, check_same_thread=False)
        try:
            for pragma in ("journal_mode=WAL", "synchronous=FULL", "secure_delete=ON"):
                self._writer.execute(f"PRAGMA {pragma}")
        except sqlite3.Error:
            self._writer.close()
            raise
        self._reader = sqlite3.connect(path, timeout=0.05, isolation_level=None, check_same_thread=False)
        self._jobs: queue.SimpleQueue[_Job | None] = queue.SimpleQueue()
        self._closed = False
        self._thread = threading.Thread(target=self._work, name="toolway-sqlite", daemon=True)
        self._thread.start()

    def read(self, sql: str, parameters: Sequence[Any] = ()) -> list[Any]:
        try:
            return self._reader.execute(sql, parameters).fetchall()
        except sqlite3.Error as error:
            raise self._translate(error) from None

    @contextmanager
    def rows(self, sql: str, parameters: Sequence[Any]) -> Iterator[Iterator[Any]]:
        """For a reader that may stop early. It must not wait for anything meanwhile."""
        try:
            with closing(self._reader.execute(sql, parameters)) as cursor:
                yield cursor
        except sqlite3.Error as error:
            raise self._translate(error) from None

    async def write(
        self, job: Callable[[sqlite3.Connection], T], size: int = 0, *, is_urgent: bool = False, frees: bool = False
    ) -> T:
        """Run the job in a transaction, and return once that is on disk. `size` is about how many bytes it adds.

        An urgent job works on a full disk too. After one that `frees`, no file has the text that was deleted.
        """
        done: asyncio.Future[T] = asyncio.get_running_loop().create_future()
        self._queue(_Job(job, done, size, frees, is_urgent))
        return await done

    def _queue(self, job: _Job) -> None:
        if self._closed:
            raise self._translate(sqlite3.ProgrammingError("it has been closed"))
        self._jobs.put(job)

    async def delete(self, job: Callable[[sqlite3.Connection], T]) -> T:
        """For a job that deletes about a megabyte at most."""
        return await self.write(job, is_urgent=True, frees=True)

    async def shrink(self) -> None:
        """Give the pages that are free back to the disk."""
        while self.read("PRAGMA auto_vacuum") != [(0,)] and self.read("PRAGMA freelist_count") != [(0,)]:
            await self.delete(lambda _: None)

    async def scrub(self) -> None:
        """Clear the `slack`, which may have copies of deleted rows. A large file is marked for `finish_scrubbing`."""
        is_small = self._path.stat().st_size <= _SMALL_BYTES
        if not (is_small and await self._scrub_all()):
            with suppress(OSError):
                self._scrub_mark.touch(mode=0o600)

    async def finish_scrubbing(self) -> None:
        """If this or any other process has asked for it. Other writes go on in between."""
        with suppress(FileNotFoundError):
            asked_at = self._scrub_mark.stat().st_mtime_ns
            if await self._scrub_all() and self._scrub_mark.stat().st_mtime_ns == asked_at:
                self._scrub_mark.unlink()

    async def _scrub_all(self) -> bool:
        """From the end, since pages move towards the beginning when the file shrinks."""
        for start in reversed(range(0, self._path.stat().st_size, _SCRUBBED_AT_ONCE)):
            work = partial(slack.clear, path=self._path, start=start, end=start + _SCRUBBED_AT_ONCE)
            for _ in range(_SCRUB_TRIES):
                done: asyncio.Future[bool] = asyncio.get_running_loop().create_future()
                self._queue(_Job(work, done, 0, frees=False, is_urgent=False, is_apart=True))
                if await done:
                    break
            else:
                return False
        return True

    async def close(self) -> None:
        self._closed = True
        self._jobs.put(None)
        await asyncio.to_thread(self._thread.join)
        self._reader.close()
        self._writer.close()

    def _work(self) -> None:
        is_closing = False
        while not is_closing:
            batch = [self._jobs.get()]
            while not self._jobs.empty():
                batch.append(self._jobs.get())
            together = []
            apart = []
            for job in batch:
                if job is None:
                    is_closing = True
                elif job.is_apart:
                    apart.append(job)
                else:
                    together.append(job)
            if together:
                self._report(together, self._outcomes(together))
            for job in apart:
                self._report([job], [self._outcome_apart(job)])

    def _report(self, jobs: list[_Job], outcomes: list[Any]) -> None:
        with suppress(RuntimeError):  # the loop has closed
            jobs[0].done.get_loop().call_soon_threadsafe(self._settle, jobs, outcomes)

    def _outcome_apart(self, job: _Job) -> Any:
        try:
            return job.work(self._writer)
        except Exception as error:
            return error

    def _outcomes(self, jobs: list[_Job]) -> list[Any]:
        """Each job's result or exception. One that is at fault, or does not fit, must not fail the others."""
        try:
            return self._commit(jobs)
        except Exception as error:
            full = is_full(error)
            if full:
                self._empty_log()  # of the write that failed
            elif isinstance(error, sqlite3.OperationalError):  # such as a lock, which each would wait for again
                return [error] * len(jobs)
            if len(jobs) > 1:
                return [outcome for job in jobs for outcome in self._outcomes([job])]
            if full and jobs[0].is_urgent and self._reserve:
                return [self._with_reserve(jobs[0], self._reserve)]
            return [error]

    def _with_reserve(self, job: _Job, reserve: Reserve) -> Any:
        reserve.release()
        self._empty_log()
        # Overwriting one huge row could take more than the reserve. Its pages are about to be cut off the file anyway.
        self._writer.execute("PRAGMA secure_delete=FAST")
        try:
            return self._commit([job])[0]
        except Exception as error:
            self._empty_log()
            return error
        finally:
            self._writer.execute("PRAGMA secure_delete=ON")
            reserve.refill()

    def _commit(self, jobs: list[_Job]) -> list[Any]:
        size = 0
        frees = False
        for job in jobs:
            size += job.size
            frees |= job.frees
        # A write that fits in the log, but not in the database as well, would stay in the log and block deleting.
        needs_room = size > _LARGE_BYTES and not all(job.is_urgent for job in jobs)
        if needs_room and shutil.disk_usage(self._folder).free < 2 * size:
            raise _DiskFullError("the disk is full")
        with self._writer:
            self._writer.execute("BEGIN IMMEDIATE")
            results = [job.work(self._writer) for job in jobs]
            if frees:
                [free_pages] = self._writer.execute("PRAGMA freelist_count").fetchone()
                for _ in range(min(free_pages, _PAGES_AT_ONCE)):  # Python steps this pragma only once, for one page
                    self._writer.execute("PRAGMA incremental_vacuum(1)").close()
        if frees or size > _LARGE_BYTES:  # the log still holds the deleted text, or would keep its size for ever
            self._empty_log()
        return results

    def _empty_log(self) -> None:
        with suppress(sqlite3.Error):
            self._writer.execute("PRAGMA wal_checkpoint(TRUNCATE)")

    def _settle(self, jobs: list[_Job], outcomes: list[Any]) -> None:
        for job, outcome in zip(jobs, outcomes, strict=True):
            if job.done.cancelled():
                continue
            if isinstance(outcome, Exception):
                job.done.set_exception(self._translate(outcome))
            else:
                job.done.set_result(outcome)


def prepare_file(path: Path) -> int:
    """Make the file if there is none, for its owner alone. Return its format version: 0 where it has no tables yet."""
    if not path.exists():  # closing any descriptor of a database would drop this process's locks on it
        private.make_folder(path.parent)
        path.touch(mode=0o600)
        return 0
    with closing(sqlite3.connect(f"{path.as_uri()}?mode=ro", uri=True)) as untouched:
        [version] = untouched.execute("PRAGMA user_version").fetchone()
    return int(version)


def is_full(error: Exception) -> bool:
    """A quota or a limit on file size shows as an I/O error, and so does a lack of room for the shared memory."""
    code = getattr(error, "sqlite_errorcode", 0) & 0xFF
    return isinstance(error, _DiskFullError) or code in (sqlite3.SQLITE_FULL, sqlite3.SQLITE_IOERR)
