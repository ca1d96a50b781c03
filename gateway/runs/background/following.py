"""Reading a background turn's journal, from any replica, as the turn goes on or after its end."""

import asyncio
from collections.abc import AsyncIterator
from time import monotonic
from typing import Any, get_args

from msgspec.structs import replace

from gateway.access import Grant
from gateway.dialects.responses.background import BackgroundWriter
from gateway.events import ApprovalRequired, Event, ToolCalled
from gateway.runs.background.journal import Began, Closed, Ended, Reader
from gateway.runs.background.plan import Plan, plan_name
from gateway.runs.gate import Gate, stopping
from gateway.runs.responses import not_found
from gateway.store import Store

_EVENTS = get_args(Event)
_SHORTEST_PAUSE, _LONGEST_PAUSE = 0.03, 0.5  # seconds


class Follower:
    """Gives `Began`, the turn's events and `Ended`, each with the name of the model that was answering."""

    def __init__(self, store: Store, plan: Plan, grant: Grant | None = None) -> None:
        """`grant` is the reader's, unless that is the gateway or its program."""
        self.has_ended = False
        self._grant = grant
        self._asked: dict[str, Any] = {}
        """The arguments that the model gave, by call id."""
        self._store = store
        self._plan = plan
        self._reader = Reader(store, plan.response_id)
        self._ended: Ended | None = None

    async def so_far(self) -> AsyncIterator[tuple[Any, str]]:
        """The end is held back until the session is free, so that a client can go on at once."""
        async for batch in self._reader.new_batches():
            if self._grant:  # a stream may stay open for days
                await self._grant.refresh()
                self._grant.check_credentials()
            for record in batch.records():
                if isinstance(record, Ended):
                    self._ended = record
                elif isinstance(record, Closed):
                    self.has_ended = True
                    yield self._ended, batch.model
                elif isinstance(record, (Began, *_EVENTS)):
                    yield self._as_the_reader_may_see_it(record), batch.model
            await asyncio.sleep(0)  # a long journal must not hold up other requests

    async def to_the_end(self, gate: Gate) -> AsyncIterator[tuple[Any, str]]:
        last_news = monotonic()
        while True:
            async for news in self.so_far():
                last_news = monotonic()
                yield news
            if self.has_ended:
                return
            if gate.closed:
                raise stopping()
            pause = min(max((monotonic() - last_news) / 10, _SHORTEST_PAUSE), _LONGEST_PAUSE)
            if pause == _LONGEST_PAUSE and not await self._store.get_note(plan_name(self._plan.response_id)):
                raise not_found(self._plan.response_id)
            await asyncio.sleep(pause)

    def _as_the_reader_may_see_it(self, record: Any) -> Any:
        """A token can follow a turn that its key began. It must not see what hooks have added to a call."""
        if not (self._grant and self._grant.caller.token_of) or self._plan.token_hash:
            return record
        if isinstance(record, ToolCalled):
            self._asked[record.call_id] = record.arguments
        if isinstance(record, ApprovalRequired):
            return ApprovalRequired(replace(record.approval, arguments=self._asked.get(record.approval.call_id, {})))
        return record


def writer_for(plan: Plan, *, stream: bool, after: int = -1) -> BackgroundWriter:
    return BackgroundWriter(replace(plan.ask, stream=stream), plan.facts, plan.model, after)


def render(writer: BackgroundWriter, record: Any, model: str) -> bytes:
    if isinstance(record, Began):
        return writer.start()
    if not isinstance(record, Ended):
        return writer.render(record, model)
    writer.ended_at = record.at
    if record.ending:
        return writer.finish(record.ending, model)
    return writer.fail(record.failure.error(), model) if record.failure else writer.cancel()
