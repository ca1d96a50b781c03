"""Keeping work on large data off the event loop, where it would hold up every other request."""

import asyncio
import contextvars
from collections.abc import AsyncIterator, Callable, Sequence, Sized
from concurrent.futures import ThreadPoolExecutor
from typing import Any, TypeVar

T = TypeVar("T")

LIGHT = 20_000
"""The `weight` of data that Python goes through in a millisecond or two."""
PER_VALUE = 40
HEAVY_BYTES = 1 << 20
"""JSON that takes some milliseconds to decode or to encode."""

_TEXT = (str, bytes)
_HOLDERS = (dict, list, tuple)
_WEIGHTLESS = (int, float, type(None))
_BATCH = 2000
_WAY_SECONDS = 0.003

# Threads take turns with the loop at the interpreter's lock, so each busy one lengthens its wait. That lock belongs to
# the process, and so does this pool.
_THREADS = ThreadPoolExecutor(2, thread_name_prefix="toolway-heavy")


def weight(data: Any, most: int) -> int:
    """The characters of the data, plus `PER_VALUE` for each value in it. Counting stops once it is past `most`."""
    if isinstance(data, bytes):
        return len(data)
    total = 0
    waiting = [data]
    for value in waiting:  # which grows as it is read
        if isinstance(value, _TEXT):
            total += len(value)
        elif isinstance(value, _HOLDERS):
            total += PER_VALUE * len(value)
            if total <= most:
                waiting += value
                if isinstance(value, dict):
                    waiting += value.values()
        elif not isinstance(value, _WEIGHTLESS):
            total += _foreign_weight(value, most)
        if total > most:
            break
    return total


def _foreign_weight(value: Any, most: int) -> int:
    """What a dataclass or a data frame holds is not known until it is converted, so it is taken to be heavy."""
    holds_more = isinstance(value, Sized) or hasattr(value, "__dict__") or hasattr(value, "__struct_fields__")
    return most + 1 if holds_more or hasattr(value, "__dataclass_fields__") else 0


async def off_loop(work: Callable[[], T]) -> T:
    """For work that computes. Work that waits, or that may never end, needs a thread of its own: see `in_thread`."""
    return await asyncio.get_running_loop().run_in_executor(_THREADS, contextvars.copy_context().run, work)


async def off_loop_if_heavy(data: Any, work: Callable[[], T], light: int = LIGHT) -> T:
    """Do work whose cost follows the size of `data`. For light data a thread would cost more than the work."""
    return work() if weight(data, light) <= light else await off_loop(work)


async def make_way() -> None:
    """Between the stages of heavy work that stays on the loop. A small request takes several rounds of the loop, and
    `sleep(0)` would give it only one."""
    await asyncio.sleep(_WAY_SECONDS)


async def in_batches(items: Sequence[T]) -> AsyncIterator[Sequence[T]]:
    """Where there are many items, it makes way before each batch and after the last."""
    if len(items) <= _BATCH:
        yield items
        return
    for start in range(0, len(items), _BATCH):
        await make_way()
        yield items[start : start + _BATCH]
    await make_way()
