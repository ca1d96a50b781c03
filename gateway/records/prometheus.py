"""The counters and the cache's statistics in Prometheus's text format. It is imported at the first scrape."""

from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass
from itertools import accumulate
from typing import Any, NamedTuple

from prometheus_client.core import CounterMetricFamily, GaugeMetricFamily, HistogramMetricFamily, Metric
from prometheus_client.registry import Collector
from prometheus_client.utils import floatToGoString

from gateway.records.counters import BUCKETS, COUNT, INPUT_TOKENS, MICROSECONDS, OUTPUT_TOKENS, Kind, Table, sums_by
from gateway.records.histograms import BOUNDS

_EDGES = [*map(floatToGoString, BOUNDS), "+Inf"]

_COUNTERS: list[tuple[str, str, Kind, tuple[str, ...]]] = [
    ("requests", "HTTP requests.", "request", ("route", "method", "status", "key")),
    ("turns", "Chat turns.", "turn", ("key", "model", "mode", "outcome")),
    ("upstream_requests", "Tries at an upstream.", "model", ("upstream", "model", "outcome")),
    ("tool_calls", "Tool calls.", "tool", ("tool", "outcome")),
]
_AMOUNTS: list[tuple[str, str, Kind, float]] = [
    ("usd", "US dollars spent on models whose price is known.", "billionths", 1e9),
    ("cached_tokens", "Input tokens that were read from the provider's cache.", "cached_tokens", 1),
]
_HISTOGRAMS: list[tuple[str, str, Kind, tuple[str, ...]]] = [
    ("request_duration", "A request, to the end of its reply.", "request", ("route",)),
    ("turn_duration", "A chat turn, with all its steps.", "turn", ("model", "mode")),
    ("upstream_duration", "One try at an upstream.", "model", ("upstream", "model")),
    (
        "time_to_first_token",
        "From asking an upstream to its stream's first event.",
        "first_token",
        ("upstream", "model"),
    ),
    ("tool_duration", "A tool call, with its hooks and any wait for approval.", "tool", ("tool",)),
]
_CACHE: list[tuple[type[CounterMetricFamily | GaugeMetricFamily], str, str, str, float]] = [
    (CounterMetricFamily, "hits", "Calls answered from the cache.", "hits", 1),
    (CounterMetricFamily, "misses", "Calls that the cache could not answer.", "misses", 1),
    (CounterMetricFamily, "evictions", "Entries dropped to make room.", "evictions", 1),
    (CounterMetricFamily, "saved_seconds", "The running time that hits have saved.", "time_saved_ms", 1000),
    (GaugeMetricFamily, "entries", "Entries held.", "size", 1),
    (GaugeMetricFamily, "bytes", "Bytes held.", "bytes", 1),
]


class BudgetLeft(NamedTuple):
    key: str
    setting: str
    is_money: bool
    amount: float
    """In dollars or in tokens."""


@dataclass
class Snapshot(Collector):
    totals: Table
    worker: str | None
    """One process's counts go under a label of their own, or Prometheus would take them for a reset of the sums."""
    cache: Mapping[str, Mapping[str, Any]]
    """By tool."""
    redis_up: bool | None
    mcp_up: Mapping[str, bool]
    ledger_waiting: int
    ledger_lost: int
    budgets: Sequence[BudgetLeft] = ()
    pending_approvals: int | None = None
    """None while the store is away."""

    def collect(self) -> Iterator[Metric]:
        for family in (*self._counters(), self._tokens(), *self._amounts(), self._webhooks(), *self._histograms()):
            if self.worker:
                for sample in family.samples:
                    sample.labels["worker"] = self.worker
            yield family
        yield from self._cache()
        yield from self._budgets()
        yield from self._health()

    def _counters(self) -> Iterator[Metric]:
        for name, description, kind, labels in _COUNTERS:
            family = CounterMetricFamily(f"toolway_{name}", description, labels=labels)
            for values, row in sums_by(self.totals, kind, labels):
                family.add_metric(values, row[COUNT])
            yield family

    def _tokens(self) -> Metric:
        labels = ("key", "upstream", "model")
        family = CounterMetricFamily("toolway_tokens", "Tokens sent to and from models.", labels=(*labels, "type"))
        for values, row in sums_by(self.totals, "model", labels):
            family.add_metric((*values, "input"), row[INPUT_TOKENS])
            family.add_metric((*values, "output"), row[OUTPUT_TOKENS])
        return family

    def _amounts(self) -> Iterator[Metric]:
        labels = ("key", "upstream", "model")
        for name, description, kind, per_unit in _AMOUNTS:
            family = CounterMetricFamily(f"toolway_{name}", description, labels=labels)
            for values, row in sums_by(self.totals, kind, labels):
                family.add_metric(values, row[COUNT] / per_unit)
            yield family

    def _webhooks(self) -> Metric:
        """They begin at 0, or an alert would miss the first."""
        family = CounterMetricFamily("toolway_webhooks_failed", "Tries at a webhook that failed.", labels=["outcome"])
        counts = {outcome: row[COUNT] for (outcome,), row in sums_by(self.totals, "failed_webhook", ("outcome",))}
        for outcome in ("retrying", "given_up"):
            family.add_metric([outcome], counts.get(outcome, 0))
        return family

    def _budgets(self) -> Iterator[Metric]:
        for unit, is_money in (("usd", True), ("tokens", False)):
            family = GaugeMetricFamily(
                f"toolway_budget_left_{unit}", "What a key has yet to spend of a budget.", labels=["key", "budget"]
            )
            for budget in self.budgets:
                if budget.is_money == is_money:
                    family.add_metric([budget.key, budget.setting], budget.amount)
            yield family

    def _histograms(self) -> Iterator[Metric]:
        for name, description, kind, labels in _HISTOGRAMS:
            family = HistogramMetricFamily(f"toolway_{name}_seconds", description, labels=labels)
            for values, row in sums_by(self.totals, kind, labels):
                buckets = list(zip(_EDGES, accumulate(row[BUCKETS:]), strict=True))
                family.add_metric(values, buckets, row[MICROSECONDS] / 1e6)
            yield family

    def _cache(self) -> Iterator[Metric]:
        for kind, name, description, field, per_unit in _CACHE:
            family = kind(f"toolway_cache_{name}", description, labels=["tool"])
            for tool, stats in self.cache.items():
                family.add_metric([tool], stats[field] / per_unit)
            yield family

    def _health(self) -> Iterator[Metric]:
        yield GaugeMetricFamily(
            "toolway_ledger_waiting", "Records that this process has yet to write.", self.ledger_waiting
        )
        yield CounterMetricFamily("toolway_ledger_lost", "Records that this process has dropped.", self.ledger_lost)
        if self.pending_approvals is not None:
            yield GaugeMetricFamily(
                "toolway_approvals_pending", "Calls that wait for an approver.", self.pending_approvals
            )
        if self.redis_up is not None:
            yield GaugeMetricFamily("toolway_redis_up", "Whether this process reaches Redis.", self.redis_up)
        family = GaugeMetricFamily("toolway_mcp_server_up", "Whether this process is connected.", labels=["server"])
        for server, up in self.mcp_up.items():
            family.add_metric([server], up)
        yield family
