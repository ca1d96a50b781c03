"""Counting for Prometheus. Counting touches a dict and a list; all the rest waits for `flush`."""

import asyncio
import logging
from bisect import bisect_left
from collections import defaultdict
from collections.abc import Callable
from contextlib import suppress
from typing import Any, NamedTuple

from gateway.common.redis_link import RedisLink
from gateway.core.tokens import MOST_TOKENS, Usage, detail_of
from gateway.errors import UnavailableError
from gateway.records.activities import Activity, ModelActivity, RequestActivity, ToolActivity, TurnActivity
from gateway.records.counters import (
    BUCKETS,
    COUNT,
    INPUT_TOKENS,
    MICROSECONDS,
    OUTPUT_TOKENS,
    WIDTH,
    Row,
    Series,
    SharedCounters,
    Table,
)
from gateway.records.histograms import BOUNDS, add_row
from gateway.records.labels import OTHER, ModelLabels

log = logging.getLogger("toolway")

_METHODS = frozenset(("GET", "HEAD", "POST", "PUT", "PATCH", "DELETE", "OPTIONS"))
_LONGEST_MODEL = 200
_OUTCOMES = {None: "ok", "cancelled": "cancelled", "upstream_unreachable": "unreachable"}
_STATUS_OUTCOMES = {408: "timeout", 429: "rate_limited", 504: "timeout"}
_LABELS = {
    "request": ("outcome", "key", "route", "method", "status"),
    "turn": ("outcome", "key", "model", "mode"),
    "model": ("outcome", "key", "model", "upstream"),
    "first_token": ("model", "upstream"),
    "tool": ("outcome", "tool"),
    "cached_tokens": ("key", "model", "upstream"),
    "billionths": ("key", "model", "upstream"),
    "failed_webhook": ("outcome",),
}


class Reading(NamedTuple):
    totals: Table
    worker: str | None = None
    """Set while Redis is away: the counts are then those of this process alone, which this names."""


class Metrics:
    def __init__(self, labels: ModelLabels, redis: RedisLink | None = None) -> None:
        self.labels = labels
        self.catch_up: Callable[[], None] = lambda: None
        """Has the recorder hand over what it holds."""
        self._fresh: defaultdict[tuple[Any, ...], Row] = defaultdict(lambda: [0] * WIDTH)
        """By kind and the values of its `_LABELS`, with models still as their clients named them."""
        self._own: Table = {}
        self._shared = SharedCounters(redis) if redis else None
        self._flushing = asyncio.Lock()
        self._away = False

    def count(self, ended: list[Activity]) -> None:
        for activity in ended:
            outcome = _OUTCOMES.get(activity.error) or _failure(activity.error_status)
            seconds = activity.seconds
            if isinstance(activity, RequestActivity):
                method = activity.method if activity.method in _METHODS else OTHER
                if activity.status >= 400:
                    outcome = "error"
                self._count(("request", outcome, activity.key or "", activity.route, method, activity.status), seconds)
            elif isinstance(activity, TurnActivity):
                model = activity.model[:_LONGEST_MODEL]
                self._count(("turn", outcome, activity.key, model, activity.mode), seconds, activity.usage)
            elif isinstance(activity, ModelActivity):
                model = activity.model[:_LONGEST_MODEL]
                self._count(("model", outcome, activity.key, model, activity.upstream), seconds, activity.usage)
                if activity.usd:
                    self._add(("billionths", activity.key, model, activity.upstream), round(activity.usd * 1e9))
                if activity.usage and "prompt_tokens_details" in activity.usage:
                    cached = detail_of(activity.usage, "prompt_tokens_details", "cached_tokens") or 0
                    self._add(("cached_tokens", activity.key, model, activity.upstream), min(cached, MOST_TOKENS))
                if activity.first_output is not None:
                    self._count(("first_token", model, activity.upstream), activity.first_output)
            elif isinstance(activity, ToolActivity) and not activity.is_parked:
                self._count(("tool", _outcome_of_call(activity), activity.tool or "(unknown)"), seconds)

    def count_failed_webhook(self, is_last_try: bool) -> None:
        self._add(("failed_webhook", "given_up" if is_last_try else "retrying"), 1)

    async def flush(self) -> None:
        async with self._flushing:
            fresh = self._take_fresh()
            try:
                await self.labels.learn((each[4], each[3]) for each in fresh if each[:2] == ("model", "ok"))
            finally:
                self._enter(fresh)
            await self._send()

    async def read(self) -> Reading:
        """All that this process has counted, and what the others have flushed."""
        if not self._away:  # or each reader would wait for Redis in its turn
            await self.flush()
        if self._shared and not self._away:
            with suppress(UnavailableError):
                return Reading(await self._shared.read())
        self._enter(self._take_fresh())
        return Reading(dict(self._own), self._shared.writer if self._shared else None)

    async def close(self) -> None:
        async with self._flushing:
            self._enter(self._take_fresh())
            await self._send()

    def _count(self, labels: tuple[Any, ...], seconds: float, usage: Usage | None = None) -> None:
        row = self._fresh[labels]
        row[COUNT] += 1
        row[MICROSECONDS] += int(seconds * 1e6)
        row[BUCKETS + bisect_left(BOUNDS, seconds)] += 1
        if usage:
            row[INPUT_TOKENS] += min(usage["prompt_tokens"], MOST_TOKENS)
            row[OUTPUT_TOKENS] += min(usage["completion_tokens"], MOST_TOKENS)

    def _add(self, labels: tuple[Any, ...], amount: int) -> None:
        self._fresh[labels][COUNT] += max(amount, 0)

    def _take_fresh(self) -> dict[tuple[Any, ...], Row]:
        self.catch_up()
        fresh = dict(self._fresh)
        self._fresh.clear()
        return fresh

    def _enter(self, fresh: dict[tuple[Any, ...], Row]) -> None:
        for labels, row in fresh.items():
            series = self._series(*labels)
            add_row(self._own, series, row)
            if self._shared:
                add_row(self._shared.unsent, series, row)

    def _series(self, kind: Any, *values: Any) -> Series:
        series = Series(kind, **dict(zip(_LABELS[kind], map(str, values), strict=True)))
        return series._replace(model=self.labels.of(series.model))

    async def _send(self) -> None:
        if self._shared is None:
            return
        try:
            await self._shared.send()
        except UnavailableError as error:
            if not self._away:
                log.warning("Metrics are kept in this process until Redis is back. %s", error.message)
            self._away = True
        else:
            self._away = False


def _outcome_of_call(call: ToolActivity) -> str:
    if call.error == "cancelled":
        return "cancelled"
    if not call.success:
        return "error"
    return "cached" if call.cached else "ok"


def _failure(status: int) -> str:
    """By status, since an error's code may be any text that a provider chose."""
    return _STATUS_OUTCOMES.get(status) or ("rejected" if 400 <= status < 500 else "error")
