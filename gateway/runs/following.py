"""Reading a background run's log, from any replica, as the run goes on or after its end."""

import asyncio
from collections.abc import AsyncIterator, Iterable
from time import monotonic
from typing import Any

from msgspec.structs import replace

from gateway.dialects.responses.background import BackgroundWriter
from gateway.events import ApprovalRequired, Event, ToolCalled
from gateway.identity import Policy
from gateway.runs.events import Began, Ended, LogEvent
from gateway.runs.gate import Gate, stopping
from gateway.runs.log import read_batches
from gateway.runs.records import run_name
from gateway.runs.responses import not_found
from gateway.runs.task import Task
from gateway.store import Store

_SHORTEST_PAUSE = 0.03  # seconds
_LONGEST_PAUSE = 0.5

News = Began | Event | Ended


class Feed:
    """One reader's way through a log. It gives each piece of news with the name of the model that was answering."""

    def __init__(self, store: Store, home: str, run_id: str, task: Task, policy: Policy | None = None) -> None:
        """`policy` is the reader's, unless that is the gateway or its program."""
        self.home = home
        self.run_id = run_id
        self.task = task
        self.has_ended = False
        self.batches_read = 0
        self.hides_additions = bool(policy and policy.principal.proof == "token" and not task.asked_by.token_hash)
        """A token can follow a run that its key began. It must not see what hooks have added to a call."""
        self._store = store
        self._policy = policy
        self._asked: dict[str, Any] = {}
        """The arguments that the model gave, by call id."""

    def writer(self, *, stream: bool, after: int = -1) -> BackgroundWriter:
        return writer_for(self.task, stream=stream, after=after)

    async def so_far(self) -> AsyncIterator[tuple[News, str]]:
        """What is new since the last call."""
        async for batch in read_batches(self._store, self.home, self.run_id, self.batches_read):
            self.batches_read += 1
            for event in batch.events():
                if isinstance(event, News):
                    self.has_ended = isinstance(event, Ended)
                    yield self._as_the_reader_may_see_it(event), batch.model
            if self.has_ended:
                return

    async def to_the_end(self, gate: Gate) -> AsyncIterator[tuple[News, str]]:
        last_news = monotonic()
        while True:
            checked = None
            async for news in self.so_far():
                if self._policy and checked != self.batches_read:  # a stream may stay open for days
                    checked = self.batches_read
                    await self._policy.refresh()
                    self._policy.check_credentials()
                last_news = monotonic()
                yield news
            if self.has_ended:
                return
            if gate.closed:
                raise stopping()
            pause = min(max((monotonic() - last_news) / 10, _SHORTEST_PAUSE), _LONGEST_PAUSE)
            if pause == _LONGEST_PAUSE and not await self._store.value(self.home, run_name(self.run_id)):
                raise not_found(self.run_id)
            await asyncio.sleep(pause)

    def _as_the_reader_may_see_it(self, event: News) -> News:
        if not self.hides_additions:
            return event
        if isinstance(event, ToolCalled):
            self._asked[event.call_id] = event.arguments
        if isinstance(event, ApprovalRequired):
            return ApprovalRequired(replace(event.approval, arguments=self._asked.get(event.approval.call_id, {})))
        return event


def writer_for(task: Task, *, stream: bool, after: int = -1) -> BackgroundWriter:
    return BackgroundWriter(replace(task.ask, stream=stream), task.facts, task.model, after)


def render(writer: BackgroundWriter, news: News, model: str) -> bytes:
    if isinstance(news, Began):
        return writer.start()
    if not isinstance(news, Ended):
        return writer.render(news, model)
    writer.ended_at = news.at
    if news.ending:
        return writer.finish(news.ending, model)
    writer.set_usage(news.usage)
    if news.failure:
        return writer.fail(news.failure.error(), model)
    return writer.cancel()


def final_response(task: Task, events: Iterable[LogEvent], ended: Ended, model: str) -> tuple[bytes, str]:
    """The response that these events make, and its status."""
    writer = writer_for(task, stream=False)
    for event in events:
        if isinstance(event, News):
            render(writer, event, model)
    return render(writer, ended, model), writer.response()["status"]
