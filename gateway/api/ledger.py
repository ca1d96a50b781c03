"""The ledger: requests, the audit trail, and usage."""

import csv
import io
import re
from contextlib import suppress
from datetime import UTC, date, datetime, time, timedelta, tzinfo
from typing import Annotated, Any, Literal, cast, get_args

from litestar import Response, Router, get
from litestar.params import FromPath, FromQuery, QueryParameter
from msgspec import Struct

from gateway.api.request import ApiRequest, auditor_only
from gateway.errors import BadRequestError, NotFoundError
from gateway.records.ledger.ledger import LedgerStatus
from gateway.records.ledger.reading import Filter
from gateway.records.ledger.rows import AuditEvent, Kind, RequestRecord, RequestSummary
from gateway.records.ledger.schema import TOTAL_SUMS
from gateway.records.ledger.usage import Group, UsageQuery, UsageRow

Text = FromQuery[str | None]
Key = Annotated[str | None, QueryParameter(description="A key's name.")]
Limit = Annotated[int, QueryParameter(ge=1, le=1000)]
Since = Annotated[str | None, QueryParameter(description="An ISO 8601 time or date, or seconds since 1970.")]
Until = Annotated[str | None, QueryParameter(description="As `since`. A time is left out, and a date is included.")]

_SECONDS = re.compile(r"\d{1,11}(\.\d+)?", re.ASCII)
_LOST_PLUS = re.compile(r"(?<=\d:\d\d) (?=\d\d:?\d\d$)|(?<=\.\d{3}) |(?<=\.\d{6}) ")
_FORMULA_STARTS = ("=", "+", "-", "@", "\t", "\r", "\n")


class RequestList(Struct):
    requests: list[RequestSummary]
    """One page, newest first."""
    next: str | None
    """Pass it as `after` for the next page."""


class EventList(Struct):
    events: list[AuditEvent]
    """One page, newest first."""
    next: str | None
    """Pass it as `after` for the next page."""


class UsageTable(Struct):
    rows: list[UsageRow]
    """One for each group, or one in all without `group_by`."""


@get("/requests")
async def list_requests(
    request: ApiRequest,
    key: Key = None,
    user: Text = None,
    model: Text = None,
    session_id: Text = None,
    failed: FromQuery[bool | None] = None,
    failed_upstream: Annotated[str | None, QueryParameter(description="A try at this upstream failed.")] = None,
    since: Since = None,
    until: Until = None,
    after: Text = None,
    limit: Limit = 100,
) -> RequestList:
    """The requests that match every filter, the newest first."""
    start, end = span(since, until)
    wanted = Filter(
        key=key or None,
        user=user or None,
        model=model or None,
        session_id=session_id or None,
        failed=failed,
        failed_upstream=failed_upstream or None,
        since=start,
        until=end,
        after=after,
        limit=limit,
    )
    return RequestList(*await request.services.ledger.requests(wanted))


@get("/requests/{request_id:str}")
async def read_request(request: ApiRequest, request_id: FromPath[str]) -> RequestRecord:
    """One request, by its `x-request-id`, with each try at a model and each tool call."""
    return await require_request(request, request_id)


@get("/audit")
async def list_audit_events(
    request: ApiRequest,
    tool: Text = None,
    key: Key = None,
    user: Annotated[str | None, QueryParameter(description="Who asked.")] = None,
    approver: Annotated[str | None, QueryParameter(description="Who decided: a person, or else a key's name.")] = None,
    session_id: Text = None,
    kind: FromQuery[Kind | None] = None,
    failed: FromQuery[bool | None] = None,
    since: Since = None,
    until: Until = None,
    after: Text = None,
    limit: Limit = 100,
) -> EventList:
    """Tool calls, decisions and changes, the newest first."""
    start, end = span(since, until)
    wanted = Filter(
        tool=tool or None,
        key=key or None,
        user=user or None,
        session_id=session_id or None,
        approver=approver or None,
        kind=kind,
        failed=failed,
        since=start,
        until=end,
        after=after,
        limit=limit,
    )
    return EventList(*await request.services.ledger.events(wanted))


@get("/usage")
async def read_usage(
    request: ApiRequest,
    group_by: Annotated[
        str, QueryParameter(description="Any of key, user, model, role, agent and day, with commas between.")
    ] = "",
    key: Key = None,
    since: Since = None,
    until: Until = None,
    format: FromQuery[Literal["json", "csv"]] = "json",
) -> Response[Any]:
    """Tokens and money. Without `group_by`, one row has the sum of all."""
    start, end = span(since, until)
    query = UsageQuery(group_by=_groups(group_by), key=key or None, since=start, until=end)
    rows = await request.services.ledger.usage(query)
    if format == "json":
        return Response(UsageTable(rows))
    headers = {"content-disposition": 'attachment; filename="usage.csv"'}
    return Response(_as_csv([*query.group_by, *TOTAL_SUMS], rows), media_type="text/csv", headers=headers)


@get("/ledger")
async def read_ledger_status(request: ApiRequest) -> LedgerStatus:
    """Whether records are being written, and how many are waiting or were lost."""
    return await request.services.ledger.status()


async def require_request(request: ApiRequest, request_id: str, at: datetime | None = None) -> RequestRecord:
    ledger = request.services.ledger
    if record := await ledger.request(request_id, at):
        return record
    kept = f"It keeps them for {ledger.settings.days:g} days."
    raise NotFoundError(f"The ledger has no request {request_id[:128]!r}. {kept}", param="id")


def span(since: str | None, until: str | None, zone: tzinfo = UTC) -> tuple[datetime | None, datetime | None]:
    """`zone` is that of a time which names none."""
    return moment("since", since, zone), moment("until", until, zone, day_ends=True)


def moment(name: str, text: str | None, zone: tzinfo = UTC, *, day_ends: bool = False) -> datetime | None:
    if not text or not (text := text.strip()):
        return None
    with suppress(ValueError, OverflowError):
        if _SECONDS.fullmatch(text):
            return datetime.fromtimestamp(float(text), UTC)
        if len(text) == len("2000-01-01"):
            return datetime.combine(date.fromisoformat(text) + timedelta(days=day_ends), time(), zone)
        parsed = datetime.fromisoformat(_LOST_PLUS.sub("+", text))  # in a URL, a bare + reads as a space
        return parsed.replace(tzinfo=parsed.tzinfo or zone).astimezone(UTC)
    problem = f"{name} must be a date such as 2026-03-01, a time such as 2026-03-01T09:30:00Z, or seconds since 1970."
    raise BadRequestError(problem, param=name, code="invalid_value")


def _groups(text: str) -> list[Group]:
    names = list(dict.fromkeys(text.replace(",", " ").split()))
    if not set(names) <= set(get_args(Group)):
        raise BadRequestError(
            "group_by takes any of key, user, model, role, agent and day.", param="group_by", code="invalid_value"
        )
    return cast(list[Group], names)


def _as_csv(columns: list[str], rows: list[UsageRow]) -> str:
    output = io.StringIO()
    writer = csv.writer(output)
    writer.writerow(columns)
    writer.writerows([_cell(getattr(row, column)) for column in columns] for row in rows)
    return output.getvalue()


def _cell(value: object) -> object:
    """A user chooses their own name, and a spreadsheet must not take it for a formula."""
    if isinstance(value, str) and (value.startswith(_FORMULA_STARTS) or value.lstrip().startswith(_FORMULA_STARTS)):
        return f"'{value}"
    return f"{value:.12f}".rstrip("0").rstrip(".") if isinstance(value, float) else value


router = Router(
    "/api",
    route_handlers=[list_requests, read_request, list_audit_events, read_usage, read_ledger_status],
    guards=[auditor_only],
    tags=["ledger"],
)
