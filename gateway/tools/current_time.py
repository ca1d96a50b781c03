"""The `current_time` tool."""

import difflib
import re
import zoneinfo
from contextlib import suppress
from datetime import UTC, datetime, timedelta, timezone, tzinfo
from typing import TypedDict

from gateway.toolspec import ToolError, tool

_OFFSET = re.compile(r"(?:utc|gmt)? ?([-+])([01]?\d)(?::?([0-5]\d))?", re.IGNORECASE)


class Now(TypedDict):
    datetime: str
    weekday: str
    timezone: str
    unix: int


@tool(side_effects=False)
def current_time(timezone: str = "UTC") -> Now:
    """The current date and time."""
    zone = _zone(timezone.strip())
    now = datetime.now(zone)
    return {
        "datetime": now.isoformat(timespec="seconds"),
        "weekday": now.strftime("%A"),
        "timezone": str(zone),
        "unix": int(now.timestamp()),
    }


def _zone(name: str) -> tzinfo:
    if name.upper() in ("", "UTC", "Z"):
        return UTC
    if match := _OFFSET.fullmatch(name):
        offset = timedelta(hours=int(match[2]), minutes=int(match[3] or 0))
        return timezone(-offset if match[1] == "-" else offset)
    with suppress(KeyError, ValueError, OSError):
        return zoneinfo.ZoneInfo(name)
    return zoneinfo.ZoneInfo(_search(name[:100]))


def _search(name: str) -> str:
    """The zone that is meant by a name in another case, or by its city alone."""
    zones = sorted(zoneinfo.available_timezones(), reverse=True)
    known = {zone.rpartition("/")[2].lower(): zone for zone in zones} | {zone.lower(): zone for zone in zones}
    wanted = name.lower().replace(" ", "_")
    if wanted in known:
        return known[wanted]
    close = dict.fromkeys(known[match] for match in difflib.get_close_matches(wanted, known, cutoff=0.8))
    hint = f"Did you mean {' or '.join(close)}?" if close else "Use an IANA name such as Asia/Shanghai, or UTC+8."
    raise ToolError(f"Unknown time zone {name!r}. {hint}")
