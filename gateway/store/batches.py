"""A change as the bytes that the Redis store's scripts read, and a record from the bytes that they keep."""

import math
import os
import struct
from collections.abc import Iterator
from typing import NamedTuple

from gateway.store import lua
from gateway.store.base import PIECE_BYTES, Change, Record, pieces

STEPS_AT_ONCE = 500
EXPIRY = b"\xff"
"""What the index has in place of a kind, on the lines that say when records expire."""

_LONGEST_FIELD = 256 * 1024
"""A longer value is kept in pieces, which are read one by one."""
_TIME = struct.Struct(">d")
_ID_BYTES = 8


class StepBatch(NamedTuple):
    """As much of a change as Redis does at once."""

    steps: bytes
    lines: list[bytes]
    """Those of the index that its records need."""


class Meta(NamedTuple):
    expires: float | None
    due: float | None
    id: bytes
    pieces: int

    @classmethod
    def read(cls, stored: bytes) -> "Meta":
        expires, due, write_id, count = lua.META.unpack_from(stored, lua.DEADLINE_BYTES)
        return cls(None if math.isnan(expires) else expires, None if math.isnan(due) else due, write_id, count)


class Line(NamedTuple):
    """A line of the index. It stands for one write of a record, so a later write never depends on it."""

    id: bytes
    owner: str
    name: str

    @classmethod
    def read(cls, line: bytes, heading: bytes) -> "Line":
        rest = line[len(heading) + _TIME.size :]
        owner, _, name = rest[_ID_BYTES:].partition(b"\xff")
        return cls(rest[:_ID_BYTES], owner.decode(), name.decode())


def heading_of(kind: str) -> bytes:
    """What the lines of the records that are due begin with."""
    return kind.encode() + b"\xfe"


def sortable(moment: float) -> bytes:
    return _TIME.pack(moment if moment > 0 else 0)


def piece_field(write_id: bytes, number: int) -> bytes:
    return b"\xfe%s%d" % (write_id, number)


def expectations_of(change: Change) -> bytes:
    steps = []
    for name, value in change.expected.items():
        if value is None:
            steps.append(step(lua.EXPECT_NONE, name.encode()))
        else:
            steps.append(step(lua.EXPECT_VALUE, name.encode(), value=value))
    return b"".join(steps)


def count_steps(change: Change) -> int:
    return len(change.deleted) + len(change.records)


def count_bytes(change: Change) -> int:
    return sum(len(record.value) for record in change.records)


def whole_batch(change: Change) -> StepBatch:
    lines: list[bytes] = []
    return StepBatch(b"".join(_steps(change, lines)), lines)


def batches_of(change: Change) -> Iterator[StepBatch]:
    lines: list[bytes] = []
    steps: list[bytes] = []
    size = 0
    for each in _steps(change, lines):
        steps.append(each)
        size += len(each)
        if size >= PIECE_BYTES or len(steps) == STEPS_AT_ONCE:
            yield StepBatch(b"".join(steps), lines.copy())
            lines.clear()
            steps.clear()
            size = 0
    if steps:
        yield StepBatch(b"".join(steps), lines)


def step(letter: bytes, name: bytes = b"", meta: bytes = b"", value: bytes | memoryview = b"") -> bytes:
    length = lua.LENGTH.pack
    return b"".join((letter, length(len(name)), name, length(len(meta)), meta, length(len(value)), value))


def _steps(change: Change, lines: list[bytes]) -> Iterator[bytes]:
    """It adds to `lines` as it goes."""
    if change.drops_all:
        yield step(lua.DROP)
    for name in change.deleted:
        yield step(lua.DELETE, name.encode())
    for record in change.records:
        is_large = len(record.value) > _LONGEST_FIELD
        if record.due is None and record.expires is None and not is_large:
            yield step(lua.PUT, record.name.encode(), value=record.value)
            continue
        write_id = os.urandom(_ID_BYTES)
        cut = pieces(record.value) if is_large else []
        for number, piece in enumerate(cut):
            yield step(lua.PIECE, piece_field(write_id, number), value=piece)
        meta = lua.META.pack(_or_nan(record.expires), _or_nan(record.due), write_id, len(cut))
        for heading, moment in ((heading_of(record.kind), record.due), (EXPIRY, record.expires)):
            line = b""
            if moment is not None:
                line = _line(heading, moment, write_id, record)
                lines.append(line)
            meta += lua.LENGTH.pack(len(line)) + line
        yield step(lua.PUT, record.name.encode(), meta, b"" if is_large else record.value)


def _line(heading: bytes, moment: float, write_id: bytes, record: Record) -> bytes:
    return b"".join((heading, sortable(moment), write_id, record.owner.encode(), b"\xff", record.name.encode()))


def _or_nan(moment: float | None) -> float:
    return math.nan if moment is None else moment
