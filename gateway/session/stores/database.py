"""SQLite for an event loop: reads in place, and writes on one thread that commits them in groups."""

import asyncio
import queue
import sqlite3
import threading
from collections.abc import Callable, Sequence
from contextlib import suppress
from pathlib import Path
from typing import Any, TypeVar

from gateway.errors import UnavailableError

T = TypeVar("T")

_Job = tuple[Callable[[sqlite3.Connection], Any], "asyncio.Future[Any]"]

_LOCK_WAIT_SECONDS = 1.5


class Database:
    """In WAL mode a read never waits for a writer and takes microseconds, so it is not worth a thread. A commit waits
    for the disk, so all the writes that queue up meanwhile share the next one."""

    def __init__(self, path: Path) -> None:
        self._writer = sqlite3.connect(path, timeout=_LOCK_WAIT_SECONDS, isolation_level=None, check_same_thread=False)
        for pragma in ("journal_mode=WAL", "synchronous=FULL", "secure_delete=ON"):
            self._writer.execute(f"PRAGMA {pragma}")
        self._reader = sqlite3.connect(path, timeout=0.05, isolation_level=None, check_same_thread=False)
        self._jobs: queue.SimpleQueue[_Job | None] = queue.SimpleQueue()
        self._scrub = False
        self._closed = False
        self._thread = threading.Thread(target=self._work, name="toolway-sqlite", daemon=True)
        self._thread.start()

    def read(self, sql: str, parameters: Sequence[Any] = ()) -> list[Any]:
        try:
            return self._reader.execute(sql, parameters).fetchall()
        except sqlite3.Error as error:
            raise _unavailable(error) from None

    async def write(self, job: Callable[[sqlite3.Connection], T]) -> T:
        """Run the job in a transaction, and return once that is on disk."""
        if self._closed:
            raise UnavailableError("The session database has been closed.")
        done: asyncio.Future[T] = asyncio.get_running_loop().create_future()
        self._jobs.put((job, done))
        return await done

    def scrub(self) -> None:
        """For a job that deletes: empty the write-ahead log after the commit, since it still holds the old text."""
        self._scrub = True

    async def close(self) -> None:
        self._closed = True
        self._jobs.put(None)
        await asyncio.to_thread(self._thread.join)
        self._reader.close()
        self._writer.close()

    def _work(self) -> None:
        while True:
            batch = [self._jobs.get()]
            while not self._jobs.empty():
                batch.append(self._jobs.get())
            if jobs := [job for job in batch if job]:
                outcomes = self._commit(jobs)
                with suppress(RuntimeError):  # the loop has closed
                    jobs[0][1].get_loop().call_soon_threadsafe(_settle, jobs, outcomes)
            if None in batch:
                return

    def _commit(self, jobs: list[_Job]) -> list[Any] | Exception:
        try:
            with self._writer:
                self._writer.execute("BEGIN IMMEDIATE")
                results = [job(self._writer) for job, _ in jobs]
        except Exception as error:
            return error
        if self._scrub:
            self._scrub = False
            with suppress(sqlite3.Error):
                self._writer.execute("PRAGMA wal_checkpoint(TRUNCATE)")
        return results


def _settle(jobs: list[_Job], outcomes: list[Any] | Exception) -> None:
    for index, (_, done) in enumerate(jobs):
        if done.cancelled():
            continue
        if isinstance(outcomes, Exception):
            done.set_exception(_unavailable(outcomes))
        else:
            done.set_result(outcomes[index])


def _unavailable(error: Exception) -> UnavailableError:
    hint = "; the disk may be full" if "I/O" in str(error) else ""
    return UnavailableError(f"The session database is unavailable: {error}{hint}. What it holds is unharmed.")
