"""Finding requests, and one request's tries and tool calls as a waterfall."""

from dataclasses import dataclass, replace
from datetime import datetime, timedelta
from typing import Any

from litestar import Response, get
from litestar.params import FromQuery

from gateway.api.ledger import moment, require_request
from gateway.api.request import ApiRequest
from gateway.dashboard.filters import FilterForm
from gateway.dashboard.rendering import ledger_page, page
from gateway.errors import NotFoundError
from gateway.records.ledger import Ledger
from gateway.records.ledger.reading import Filter
from gateway.records.ledger.rows import AuditEvent, ModelCallRecord, ToolCallRecord

_FIELDS = ("key", "user", "model", "session_id", "failed_upstream")
_MOMENT = timedelta(milliseconds=1)
_NEARBY = timedelta(hours=1)
_MOST_NEARBY = 500


@dataclass
class Bar:
    """A call's place in the waterfall, in hundredths of the request's time."""

    call: ModelCallRecord | ToolCallRecord
    is_tool: bool
    left: float
    width: float
    waiting: float
    """The part at its beginning: for a person, or for a model's first token."""

    @classmethod
    def of(cls, call: ModelCallRecord | ToolCallRecord, whole_ms: float) -> "Bar":
        scale = 100 / max(whole_ms, 0.01)
        waiting = call.waited_ms if isinstance(call, ToolCallRecord) else call.first_token_ms or 0
        width = max(call.duration_ms * scale, 0.4)
        left = min(call.start_ms * scale, 100 - width)
        return cls(call, isinstance(call, ToolCallRecord), left, width, waiting * scale)


@get("/requests")
async def requests_page(request: ApiRequest, id: FromQuery[str] = "") -> Response[str]:
    form = FilterForm.of(request, _FIELDS)
    ledger = request.services.ledger
    records: list[Any]
    if id.strip():
        record = await ledger.request(id.strip())
        records = [record] if record else []
        older = None
    else:
        records, older = await ledger.whole_requests(form.filter)
    return await ledger_page(request, "requests.html", form=form, id=id, records=records, older=older)


@get("/request")
async def request_page(request: ApiRequest, id: FromQuery[str], at: FromQuery[str] = "") -> Response[str]:
    when = moment("at", at)
    try:
        record = await require_request(request, id, when)
    except NotFoundError:
        events = await _events_so_far(request.services.ledger, id, when) if when else []
        if not events:
            raise
        return await page(request, "request_open.html", events=events)
    calls: list[ModelCallRecord | ToolCallRecord] = [*record.model_calls, *record.tool_calls]
    bars = [Bar.of(call, record.duration_ms) for call in sorted(calls, key=lambda call: call.start_ms)]
    return await page(request, "request.html", record=record, bars=bars)


async def _events_so_far(ledger: Ledger, request_id: str, at: datetime) -> list[AuditEvent]:
    """Those of a request that has an event at that moment, the oldest first. The ledger has no index for more."""
    if not 1 < at.year < 9999:
        return []
    at_that_moment = await ledger.events(Filter(since=at - _MOMENT, until=at + _MOMENT))
    known = [event for event in at_that_moment.records if event.request_id == request_id]
    if not known:
        return []
    first = known[0]
    around = Filter(key=first.key, user=first.user, session_id=first.session_id, since=at - _NEARBY, until=at + _NEARBY)
    nearby = await ledger.events(replace(around, limit=_MOST_NEARBY))
    events = {event.id: event for event in [*known, *nearby.records] if event.request_id == request_id}
    return sorted(events.values(), key=lambda event: event.created_at)
