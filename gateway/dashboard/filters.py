"""The form above a list of records."""

from collections.abc import Sequence
from dataclasses import dataclass
from datetime import datetime, tzinfo
from typing import Any

from gateway.api.ledger import span
from gateway.api.request import ApiRequest
from gateway.dashboard.figures import NONE
from gateway.records.ledger.reading import Filter

_SHOWN = 50


@dataclass
class FilterForm:
    filter: Filter
    given: dict[str, str]
    """The fields that are filled in, as their inputs show them."""

    @classmethod
    def of(cls, request: ApiRequest, fields: Sequence[str]) -> "FilterForm":
        query = request.query_params
        zone = request.services.sessions.zone
        given = {name: text for name in fields if (text := query.get(name, "").strip())}
        labels: dict[str, Any] = {name: "" if text == NONE else text for name, text in given.items()}
        since, until = span(query.get("since"), query.get("until"), zone)
        failed = query.get("failed") == "true"
        wanted = Filter(
            **labels, failed=failed or None, since=since, until=until, after=query.get("after"), limit=_SHOWN
        )
        others = {"since": as_input(since, zone), "until": as_input(until, zone), "failed": "true" if failed else ""}
        return cls(wanted, given | {name: text for name, text in others.items() if text})


def as_input(moment: datetime | None, zone: tzinfo) -> str:
    if moment is None or not 1 < moment.year < 9999:
        return ""
    return moment.astimezone(zone).strftime("%Y-%m-%dT%H:%M:%S")
