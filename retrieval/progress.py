"""How far long work has come, and the signal that stops it."""

import logging
import threading
import time
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from dataclasses import dataclass, field
from typing import TypeVar

from retrieval.errors import KnowledgeError

T = TypeVar("T")
LOG_EVERY_SECONDS = 10

log = logging.getLogger("toolway.knowledge")


@dataclass(eq=False)
class _Job:
    total: int
    done: int = 0
    is_counted: bool = True
    thread: int = field(default_factory=threading.get_ident)


class Progress:
    def __init__(self) -> None:
        self.closing = threading.Event()
        self.embedded = 0
        self._jobs: list[_Job] = []
        self._stalled: set[int] = set()
        self._logged_at = time.monotonic()

    def counts(self) -> tuple[int, int]:
        """What is done, and the total, of all the work in hand. Of a job and one within it, the longer counts."""
        counted = sorted((job for job in list(self._jobs) if job.is_counted), key=lambda job: job.total)
        jobs = {job.thread: job for job in counted}.values()
        return sum(job.done for job in jobs), sum(job.total for job in jobs)

    def share(self) -> float:
        """Of the work in hand, from 0 to 1. A job within another is a part of that one's current item."""
        by_thread: dict[int, float] = {}
        for job in self._jobs[::-1]:
            by_thread[job.thread] = (job.done + by_thread.get(job.thread, 0)) / max(job.total, 1)
        return sum(by_thread.values()) / max(len(by_thread), 1)

    def over(self, items: Sequence[T], *, counted: bool = True) -> Iterator[T]:
        """Yield the items, taking each as done when the next is asked for. Uncounted ones only move the `share`."""
        job = _Job(len(items), is_counted=counted)
        self._jobs.append(job)
        try:
            for done, item in enumerate(items):
                job.done = done
                self.check()
                yield item
        finally:
            self._jobs.remove(job)

    @contextmanager
    def stalled(self) -> Iterator[None]:
        """Wraps a long step that cannot be interrupted and touches no index, so that closing need not wait for it."""
        self._stalled.add(threading.get_ident())
        try:
            yield
        finally:
            self._stalled.discard(threading.get_ident())
        self.check()

    def is_stalled(self) -> bool:
        return bool(self._stalled)

    def check(self) -> None:
        if self.closing.is_set():
            raise KnowledgeError("The knowledge base has been closed.")

    def advance(self, embedded: int) -> None:
        self.check()
        self.embedded += embedded
        if time.monotonic() - self._logged_at > LOG_EVERY_SECONDS:
            self._logged_at = time.monotonic()
            log.info("Indexing: %d of %d done, %d passages embedded", *self.counts(), self.embedded)
