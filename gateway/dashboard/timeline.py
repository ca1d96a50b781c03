"""A session's entries, with where their time went: to the model, to a tool, or to waiting for a person."""

from contextlib import suppress
from dataclasses import dataclass
from datetime import datetime, timedelta
from itertools import takewhile

from gateway.config import PEOPLE_KEY
from gateway.errors import UnavailableError
from gateway.records.ledger import Ledger
from gateway.records.ledger.reading import Filter
from gateway.records.ledger.rows import AuditEvent
from gateway.session import Entry, SessionRecord
from gateway.store.users import key_of

_MOST_EVENTS = 1000


@dataclass
class Moment:
    entry: Entry
    event: AuditEvent | None = None
    """Of a tool call, if the ledger still has it."""
    model_seconds: float | None = None


async def timeline(ledger: Ledger, record: SessionRecord, entries: list[Entry]) -> list[Moment]:
    events: dict[str | None, AuditEvent] = {}
    if any(entry.call for entry in entries):
        with suppress(UnavailableError):
            found = await ledger.events(_calls_in(record, until=entries[-1].created_at))
            events = {event.call_id: event for event in found.records}
    moments = [Moment(entry, events.get(entry.call.call_id) if entry.call else None) for entry in entries]
    for index, moment in enumerate(moments[1:], 1):
        entry = moment.entry
        before = entries[index - 1]
        if entry.role == "assistant" and entry.upstream and entry.parent_id == before.id:
            # A step is stored after its calls have run, so the model was done when the first of them began.
            calls = takewhile(lambda each: each.entry.role == "tool" and each.entry.call, moments[index + 1 :])
            answered_at = min([entry.created_at, *map(_beginning, calls)])
            if answered_at > before.created_at:
                moment.model_seconds = (answered_at - before.created_at).total_seconds()
    return moments


def _calls_in(record: SessionRecord, until: datetime) -> Filter:
    """In the ledger, all the issuer's people have one key. Only the user tells their sessions of one id apart."""
    key = key_of(record.key)
    return Filter(
        key=key,
        user=record.everybody[0] if key == PEOPLE_KEY and record.everybody else None,
        session_id=record.session_id,
        kind="tool_call",
        since=record.created_at,
        until=until,
        limit=_MOST_EVENTS,
    )


def _beginning(moment: Moment) -> datetime:
    assert moment.entry.call
    if moment.event:
        return moment.event.created_at
    return moment.entry.created_at - timedelta(milliseconds=moment.entry.call.elapsed_ms)
