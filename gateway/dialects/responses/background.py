"""A background response. It is written anew for each reader, so the same records must always give the same events."""

from typing import Any

from gateway.core.ask import Ask
from gateway.dialects.base import Ending, TurnFacts
from gateway.dialects.responses.output import WireEvent
from gateway.dialects.responses.writer import ResponseWriter, error_event
from gateway.errors import GatewayError
from gateway.events import Abandoned, ApprovalDecided, ApprovalRequired, Event, ToolReturned
from gateway.executor import Approval


class BackgroundWriter(ResponseWriter):
    def __init__(self, ask: Ask, facts: TurnFacts, model: str, after: int) -> None:
        """The reader has had the events up to the number `after`."""
        super().__init__(ask, facts)
        self._after = after
        self._waiting: dict[str, Approval] = {}
        self._has_begun = True
        self._fields |= {"status": "queued", "model": model, "gateway": {"waiting_for": []}}

    def queue(self) -> bytes:
        self._tell("created")
        self._tell("queued")
        return self._flush()

    def start(self) -> bytes:
        """A worker has taken the turn up. Code that was waiting for an approval has gone with the last one."""
        parked = {call_id: each for call_id, each in self._waiting.items() if each.response_id}
        if self._fields["status"] == "queued" or parked != self._waiting:
            self._waiting = parked
            self._fields |= {"status": "in_progress", "gateway": self._waits()}
            self._tell("in_progress")
        return self._flush()

    def render(self, event: Event, model: str) -> bytes:
        if isinstance(event, Abandoned):
            abandoned = self._output.abandon_text()
            self._tell("in_progress", gateway={"event": event.kind, "item_ids": abandoned})
            return self._flush()
        if self._changes_the_wait(event):
            self._fields["gateway"] = self._waits()
            if not self._ask.options.events:  # or else the event itself brings the news
                self._tell("in_progress")
        return super().render(event, model)

    def finish(self, ending: Ending, model: str) -> bytes:
        self._fields["gateway"] = {}
        return super().finish(ending, model)

    def cancel(self) -> bytes:
        """The API has no event for this."""
        self._output.close_all()
        self._fields["gateway"] = {}
        return self._end("cancelled", event="incomplete")

    def _waits(self) -> dict[str, Any]:
        waiting = list(self._waiting.values())
        links = {each.server: {"server": each.server, "url": each.url} for each in waiting if each.kind == "sign_in"}
        if links:
            return {"waiting_for": waiting, "sign_in": list(links.values())}
        return {"waiting_for": waiting}

    def _changes_the_wait(self, event: Event) -> bool:
        if isinstance(event, ApprovalRequired):
            self._waiting[event.approval.call_id] = event.approval
            return True
        if isinstance(event, ApprovalDecided | ToolReturned):
            call_id = event.report.call_id if isinstance(event, ToolReturned) else event.call_id
            return self._waiting.pop(call_id, None) is not None
        return False

    def _end(self, status: str, event: str | None = None) -> bytes:
        self._fields["gateway"] = {**self._fields["gateway"], "waiting_for": []}
        return super()._end(status, event)

    def _numbered(self, event: WireEvent) -> bytes:
        data = super()._numbered(event)
        return data if event["sequence_number"] > self._after else b""


def broken_off(error: GatewayError) -> bytes:
    """Ends one reader's stream, though the response goes on. It has no number, since each belongs to the response."""
    return error_event(error)
