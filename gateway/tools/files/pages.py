"""Keeping a result small enough that the formatter need not cut it."""

import json
from bisect import bisect_right
from collections.abc import Callable


def most_that_fit(count: int, page: Callable[[int], object], max_chars: int) -> int:
    """The largest n, up to `count`, for which `page(n)` is within `max_chars` as JSON. It may be 0."""

    def length(n: int) -> int:
        return len(json.dumps(page(n), ensure_ascii=False))

    return count if length(count) <= max_chars else bisect_right(range(1, count), max_chars, key=length)
