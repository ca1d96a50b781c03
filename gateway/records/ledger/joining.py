"""Joining rows to what the database has of them, so that one which comes in parts, or comes again, counts once."""

from collections.abc import Iterable
from typing import NamedTuple

import msgspec
from msgspec.structs import replace

from gateway.records.ledger.database import Database, placeholders
from gateway.records.ledger.rows import MOST_TOOL_CALLS, AuditEvent, CallRow, RequestRecord, ToolCallRecord
from gateway.records.ledger.schema import POSITIONS_OF_A_MOMENT, position_of

_STAGES = {"waiting": 0, "unfinished": 1, "cancelled": 2}
"""A call's row only moves forward. A background run that stops with its replica makes its cancelled calls again."""
_ENDED = 3
_IDS_AT_ONCE = 500


class Joined(NamedTuple):
    position: int
    row: RequestRecord
    stored: str | None
    """The row that it takes the place of, as the database has it."""


class JoinedEvent(NamedTuple):
    row: AuditEvent
    is_first_end: bool
    """The charts count it."""


async def join_requests(database: Database, parts: Iterable[RequestRecord], events: list[JoinedEvent]) -> list[Joined]:
    """A request is known by its id and its beginning, since a client may use an id again. A new one gets the first free
    position, so two processes that both add it collide, and one of them tries again."""
    wholes: dict[tuple[int, str], RequestRecord] = {}
    decided: dict[str, AuditEvent | ToolCallRecord] = {event.id: event for event, _ in events if event.approver}
    for part in parts:
        part.tool_calls = [with_decision(call, decided.get(call.event_id or "", call)) for call in part.tool_calls]
        name = position_of(part.created_at), part.id
        wholes[name] = _union(wholes[name], part) if name in wholes else part
    joined: dict[int, Joined] = {}
    for (first, request_id), row in sorted(wholes.items()):
        sql = "SELECT position, id, record FROM requests WHERE position >= ? AND position < ?"
        near = await database.read(sql, [first, first + POSITIONS_OF_A_MOMENT])
        for position, its_id, record in near:
            stored = msgspec.json.decode(record, type=RequestRecord)
            if its_id == request_id and stored.created_at == row.created_at:
                joined[position] = Joined(position, _union(stored, row), record)
                break
        else:
            taken = {position for position, _, _ in near}
            position = first
            while position in taken or position in joined:
                position += 1
            joined[position] = Joined(position, row, None)
    return list(joined.values())


async def join_events(database: Database, events: list[AuditEvent]) -> list[JoinedEvent]:
    """Those that say something new."""
    stored: dict[str, AuditEvent] = {}
    for start in range(0, len(events), _IDS_AT_ONCE):
        ids = [event.id for event in events[start : start + _IDS_AT_ONCE]]
        found = await database.read(f"SELECT id, record FROM events WHERE id IN ({placeholders(len(ids))})", ids)
        stored |= {event_id: msgspec.json.decode(record, type=AuditEvent) for event_id, record in found}
    joined = []
    for event in events:
        earlier = stored.get(event.id)
        if earlier is None:
            joined.append(JoinedEvent(event, _has_ended(event.outcome)))
        elif supersedes(event.outcome, earlier.outcome):
            is_first_end = _has_ended(event.outcome) and not _has_ended(earlier.outcome)
            joined.append(
                JoinedEvent(replace(with_decision(event, earlier), created_at=earlier.created_at), is_first_end)
            )
    return joined


def supersedes(outcome: str, earlier: str) -> bool:
    """Whether a call's row with this outcome takes the place of one with the earlier."""
    return earlier in _STAGES and _STAGES.get(outcome, _ENDED) >= _STAGES[earlier]


def with_decision(later: CallRow, earlier: AuditEvent | ToolCallRecord) -> CallRow:
    """The worker that follows a dead one may not know who let the call run."""
    if later.approver or not earlier.approver:
        return later
    return replace(later, approver=earlier.approver, approver_key=earlier.approver_key, reason=earlier.reason)


def _has_ended(outcome: str) -> bool:
    return outcome not in ("waiting", "unfinished")


def _union(earlier: RequestRecord, later: RequestRecord) -> RequestRecord:
    """The part that has a status is the HTTP request's own."""
    head, other = (later, earlier) if later.status else (earlier, later)
    row = replace(head, input_tokens=0, cached_tokens=0, output_tokens=0, usd=None, model_calls=[])
    row.session_id = head.session_id or other.session_id
    row.role = head.role or other.role
    row.agent = head.agent or other.agent
    row.duration_ms = max(head.duration_ms, other.duration_ms)
    if (other.failed and not head.failed) or not head.error:
        row.failed = head.failed or other.failed
        row.error = other.error
        row.message = other.message
    tries = {(call.start_ms, call.duration_ms): call for call in (*later.model_calls, *earlier.model_calls)}
    for name in sorted(tries):
        row.add_model_call(tries[name])
    calls = {call.event_id or call.call_id: call for call in earlier.tool_calls}
    for call in later.tool_calls:
        call_name = call.event_id or call.call_id
        before = calls.get(call_name)
        if before is None:
            calls[call_name] = call
        elif supersedes(call.outcome, before.outcome):
            calls[call_name] = replace(with_decision(call, before), start_ms=before.start_ms)
    row.tool_calls = list(calls.values())[:MOST_TOOL_CALLS]
    return row
