"""Prometheus's counters. Each is a row of whole numbers, so that replicas can add theirs up in Redis."""

import secrets
from typing import Literal, NamedTuple

import msgspec

from gateway.common.redis_link import RedisLink
from gateway.core.encoding import json_text
from gateway.records.histograms import BOUNDS, add_row

Kind = Literal["request", "turn", "model", "first_token", "tool", "cached_tokens", "billionths", "failed_webhook"]
"""The last three have only a `COUNT`. Billionths are of a dollar."""

COUNT, MICROSECONDS, INPUT_TOKENS, OUTPUT_TOKENS, BUCKETS = range(5)
WIDTH = BUCKETS + len(BOUNDS) + 1


class Series(NamedTuple):
    """A kind leaves empty the labels that mean nothing to it. Redis holds these, so a change is a new format."""

    kind: Kind
    outcome: str = ""
    key: str = ""
    model: str = ""
    upstream: str = ""
    mode: str = ""
    tool: str = ""
    route: str = ""
    method: str = ""
    status: str = ""


Row = list[int]
Table = dict[Series, Row]


def sums_by(table: Table, kind: Kind, labels: tuple[str, ...]) -> list[tuple[tuple[str, ...], Row]]:
    sums: dict[tuple[str, ...], Row] = {}
    for series, row in table.items():
        if series.kind == kind:
            add_row(sums, tuple(getattr(series, label) for label in labels), row)
    return sorted(sums.items())


_PREFIX = "toolway:{metrics}:1"
_TOTALS = f"{_PREFIX}:totals"

# KEYS: the writer's mark, and the totals. ARGV: the batch's number, and its rows.
_ADD = """
if tonumber(redis.call('GET', KEYS[1]) or 0) >= tonumber(ARGV[1]) then return end
redis.call('SET', KEYS[1], ARGV[1], 'EX', 86400)
for series, row in pairs(cjson.decode(ARGV[2])) do
  local held = cjson.decode(redis.call('HGET', KEYS[2], series) or '[]')
  for i = 1, #row do row[i] = string.format('%.0f', row[i] + (held[i] or 0)) end
  redis.call('HSET', KEYS[2], series, '[' .. table.concat(row, ',') .. ']')
end
"""
_READ = "return redis.call('HGETALL', KEYS[1])"

_series = msgspec.json.Decoder(Series).decode
_row = msgspec.json.Decoder(Row).decode


class SharedCounters:
    """Counts wait in `unsent` for as long as Redis is away. Call `send` from one task at a time."""

    def __init__(self, redis: RedisLink) -> None:
        self.unsent: Table = {}
        self.writer = secrets.token_hex(6)
        self._redis = redis
        self._batch: Table = {}
        self._number = 0

    async def send(self) -> None:
        """A batch whose reply was lost may have been added. It goes again under its number, and is added only once."""
        while self._batch or self.unsent:
            if not self._batch:
                self._batch = self.unsent
                self.unsent = {}
                self._number += 1
            rows = {json_text(series): row for series, row in self._batch.items()}
            keys = [f"{_PREFIX}:writer:{self.writer}", _TOTALS]
            await self._redis.script(_ADD, keys, [self._number, msgspec.json.encode(rows)])
            self._batch = {}

    async def read(self) -> Table:
        flat = await self._redis.script(_READ, [_TOTALS], [])
        return dict(zip(map(_series, flat[::2]), map(_row, flat[1::2]), strict=True))
