"""What a reply's headers allow a cache to do with it (RFC 9111). A header that cannot be read allows nothing."""

import re
import time
from collections.abc import Mapping
from email.utils import mktime_tz, parsedate_tz
from urllib.request import parse_http_list

from gateway.toolspec import Freshness

_ETAG = re.compile(r"[!-~]{1,256}")
_LONGEST_SECONDS = 2**31


def note(freshness: Freshness, status: int, headers: Mapping[str, str], seconds_taken: float) -> None:
    """Of the reply to the GET itself."""
    directives = _directives(headers)
    note_hop(freshness, headers)
    lifetime = _lifetime(directives, headers)
    if lifetime is not None:
        age = (_seconds(headers.get("age", "")) or 0) + seconds_taken
        freshness.seconds = max(lifetime - age, 0)
    freshness.is_unchanged = status == 304 and bool(freshness.known_etag)
    if status in (200, 203) or freshness.is_unchanged:
        etag = headers.get("etag", "")
        freshness.etag = etag if _ETAG.fullmatch(etag) else ""
    elif freshness.seconds:  # a redirect may lead elsewhere next time, and a part is not the whole
        freshness.seconds = None


def note_hop(freshness: Freshness, headers: Mapping[str, str]) -> None:
    """Of any reply on the way to the result. It can forbid, and allows nothing."""
    directives = _directives(headers)
    if "no-store" in directives or "*" in parse_http_list(headers.get("vary", "")):
        freshness.may_be_stored = False
    if _lifetime(directives, headers) == 0:
        freshness.seconds = 0


def _directives(headers: Mapping[str, str]) -> dict[str, str]:
    """One that is given twice, with two values, has none."""
    directives: dict[str, str] = {}
    for directive in parse_http_list(headers.get("cache-control", "").lower()):
        name, _, value = (part.strip(' "') for part in directive.partition("="))
        if directives.setdefault(name, value) != value:
            directives[name] = ""
    return directives


def _lifetime(directives: Mapping[str, str], headers: Mapping[str, str]) -> float | None:
    if "no-cache" in directives:
        return 0
    if "max-age" in directives:
        return _seconds(directives["max-age"]) or 0
    if "expires" not in headers:
        return None
    expires = _time(headers["expires"]) or 0
    sent = _time(headers.get("date", "")) or time.time()
    return min(max(expires - sent, 0), _LONGEST_SECONDS)


def _seconds(text: str) -> float | None:
    if not (text.isascii() and text.isdigit()):
        return None
    return min(float(text), _LONGEST_SECONDS)


def _time(text: str) -> int | None:
    try:
        parsed = parsedate_tz(text)
        return mktime_tz(parsed) if parsed else None
    except (ValueError, OverflowError):
        return None
