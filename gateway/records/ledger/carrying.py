"""A background run's work, which belongs to the request that made the run, and which no kill may lose.

Each commit of the run's log carries the calls that have ended since the one before. Before the run is put down or ends,
the ledger is given them all. A worker that dies leaves them to the next, and the ledger knows those that it has.
"""

import time
from collections.abc import Container
from typing import TYPE_CHECKING

from msgspec import Struct
from msgspec.structs import replace

from gateway.errors import GatewayError
from gateway.records.activities import RequestActivity
from gateway.records.ledger.making import milliseconds, tool_call
from gateway.records.ledger.rows import AuditEvent, ModelCallRecord, RequestRecord, Rows, now

if TYPE_CHECKING:
    from gateway.records.ledger.ledger import Ledger


class Work(Struct, omit_defaults=True):
    """What one commit carries."""

    model_calls: list[ModelCallRecord] = []
    tool_calls: list[AuditEvent] = []
    is_all: bool = False
    """The ledger has what the earlier commits carried."""


class CarriedWork:
    def __init__(self, ledger: "Ledger", origin: RequestActivity, carried: list[Work]) -> None:
        """`origin` says who made the run, when and under which id."""
        self._ledger = ledger
        self._origin = origin
        self._stretch: RequestActivity | None = None
        self._model_calls: list[ModelCallRecord] = []
        self._tool_calls: dict[str, AuditEvent] = {}
        self._news = Work()
        for work in carried:
            self._add(work)

    def follow(self, stretch: RequestActivity) -> None:
        """Take the calls of this worker's stretch of the run as they end."""
        self._stretch = stretch
        stretch.continues = self

    def take_news(self) -> Work | None:
        """For the next commit. Prompts and answers are left out, since the tape has them."""
        self._gather()
        news = self._news
        self._news = Work()
        news.model_calls = [replace(call, prompt=None, answer=None) for call in news.model_calls]
        return news if news != Work() else None

    async def put_down(self) -> None:
        """Only the calls that wait are carried further, since the run may end without them."""
        if await self._ledger.writer.keep(self.rows()):
            waiting = [event for event in self._tool_calls.values() if event.outcome == "waiting"]
            self._news = Work(tool_calls=waiting, is_all=True)
            self._add(self._news)

    async def end(self, error: GatewayError | None, started: Container[str]) -> None:
        """`started` has the ids of the open step's calls whose side effects have begun."""
        self._gather()
        for event in list(self._tool_calls.values()):
            if event.outcome == "waiting" and event.call_id in started:
                self._tool_calls[event.id] = replace(event, outcome="unfinished")
            elif event.outcome == "waiting":
                waited = milliseconds((now() - event.created_at).total_seconds())
                self._tool_calls[event.id] = replace(event, outcome="cancelled", duration_ms=waited, waited_ms=waited)
        rows = self.rows()
        if error:
            [request] = rows.requests
            request.error = self._ledger.rows.mask.labels[error.code or error.type]
            request.message = self._ledger.rows.mask.text(error.message)
            request.failed = request.error != "cancelled"
        if await self._ledger.writer.keep(rows):
            self._news = Work(is_all=True)
            self._add(self._news)

    def rows(self) -> Rows:
        """All that the ledger may lack."""
        self._gather()
        return Rows([self._request_row()], list(self._tool_calls.values()))

    @property
    def is_recorded(self) -> bool:
        self._gather()
        return not self._model_calls and all(event.outcome == "waiting" for event in self._tool_calls.values())

    def _request_row(self) -> RequestRecord:
        row = self._ledger.rows.request(self._origin)
        row.route = "turn"
        row.duration_ms = milliseconds(max(time.time() - self._origin.began, 0))
        if self._stretch and self._stretch.turn:  # which knows the roles, and whether the model is an agent
            own = self._ledger.rows.request(self._stretch)
            row.role = own.role
            row.agent = own.agent
        for call in self._model_calls:
            row.add_model_call(call)
        row.tool_calls = [tool_call(event, row.created_at) for event in self._tool_calls.values()]
        return row

    def _gather(self) -> None:
        stretch = self._stretch
        if stretch is None:
            return
        later_by = stretch.began - self._origin.began
        fresh = Work([self._ledger.rows.model_call(call, stretch, later_by) for call in stretch.model_calls])
        fresh.tool_calls = stretch.tool_calls
        stretch.model_calls = []
        stretch.tool_calls = []
        self._add(fresh)
        self._news.model_calls += fresh.model_calls
        self._news.tool_calls += fresh.tool_calls

    def _add(self, work: Work) -> None:
        if work.is_all:
            self._model_calls = []
            self._tool_calls = {}
        self._model_calls += work.model_calls
        for event in work.tool_calls:
            first = self._tool_calls.get(event.id, event)
            self._tool_calls[event.id] = replace(event, created_at=first.created_at)
