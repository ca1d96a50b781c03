"""Numbers and data as a person reads them. A figure that there is nothing to compute from is None, and a dash."""

import math
import time
from collections.abc import Sequence
from datetime import datetime, tzinfo
from typing import Any

import msgspec

from gateway.common.words import spelt_out

_NOTHING = "–"
_MOST_PLACES = 8
NONE = "(none)"
"""Stands for the key, user or model of requests that had none."""


def count(value: float) -> str:
    for size, suffix in ((1e9, "B"), (1e6, "M")):
        if value >= size:
            return f"{value / size:.1f}{suffix}"
    return f"{value / 1000:.0f}k" if value >= 100_000 else f"{value:,.0f}"


def money(usd: float | None) -> str:
    """Small sums keep two digits that count, so that nothing which cost something reads as free."""
    if usd is None:
        return _NOTHING
    if usd < 0:
        return f"-{money(-usd)}"
    if usd >= 0.1 or usd == 0:
        return f"${usd:,.2f}"
    return "$" + f"{float(f'{usd:.2g}'):.10f}".rstrip("0")


def column_of_money(sums: Sequence[float | None]) -> tuple[list[str], str]:
    """The sums and their total, to one number of places, and rounded so that what is shown adds up."""
    priced = [usd for usd in sums if usd is not None]
    if not priced:
        return [_NOTHING] * len(sums), _NOTHING
    places = min(max(len(money(usd).partition(".")[2]) for usd in [0, *priced]), _MOST_PLACES)
    exact = [round((usd or 0) * 10**places, 3) for usd in sums]
    units = [math.floor(each) for each in exact]
    total = round(sum(exact))
    most_cut_first = sorted(range(len(sums)), key=lambda index: units[index] - exact[index])
    for index in most_cut_first[: total - sum(units)]:
        units[index] += 1

    def shown(amount: int) -> str:
        return f"${amount / 10**places:,.{places}f}"

    return [_NOTHING if usd is None else shown(each) for usd, each in zip(sums, units, strict=True)], shown(total)


def percent(share: float | None) -> str:
    return _NOTHING if share is None else f"{share * 100:.1f}".removesuffix(".0") + "%"


def duration(seconds: float | None) -> str:
    if seconds is None:
        return _NOTHING
    for size, unit in ((86400, "d"), (3600, "h"), (60, "min"), (1, "s")):
        if seconds >= size * 0.9995:
            return f"{_short(seconds / size)} {unit}"
    return f"{_short(seconds * 1000)} ms"


def size(value: float) -> str:
    for power, unit in ((30, "GiB"), (20, "MiB"), (10, "KiB")):
        if value >= 2**power:
            return f"{_short(value / 2**power)} {unit}"
    return f"{value:.0f} B"


def exact_size(value: int) -> str:
    """For an input, whose value must not be rounded."""
    for unit, size in (("GiB", 2**30), ("MiB", 2**20), ("GB", 10**9), ("MB", 10**6)):
        if value and value % size == 0:
            return f"{value // size} {unit}"
    return str(value)


def when(moment: datetime, zone: tzinfo) -> str:
    return moment.astimezone(zone).strftime("%b %d %H:%M:%S")


def clock(moment: float, zone: tzinfo) -> str:
    return datetime.fromtimestamp(moment, zone).strftime("%H:%M:%S")


def ago(moment: float) -> str:
    seconds = time.time() - moment
    return "just now" if seconds < 60 else f"{duration(seconds // 60 * 60)} ago"


def until(moment: float) -> str:
    minutes, seconds = divmod(max(int(moment - time.time()), 0), 60)
    return f"{minutes}:{seconds:02}" if minutes < 60 else duration(minutes * 60)


def pretty(value: Any) -> str:
    """JSON, with invisible characters spelt out: whoever approves a call must see all that it holds."""
    return spelt_out(msgspec.json.format(msgspec.json.encode(value)).decode())


def _short(value: float) -> str:
    return f"{value:.0f}" if value >= 10 else f"{value:.2g}"


_FILTERS = (count, money, percent, duration, size, exact_size, when, clock, ago, until, pretty)
FILTERS = {each.__name__: each for each in _FILTERS}
