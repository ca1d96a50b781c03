"""How many prefetches one source gets at once, and when it gets none. Calls that were asked for are never held up.

A process has at most `limits.prefetches_per_source` in flight to a source. They stop for 30 s, or for the
`Retry-After`, at a 429, a 503 or an error that names a rate limit. They also stop after three other failures in a row,
until a call succeeds or 30 s pass. "Not found" is no failure.
"""

import asyncio
import re
from collections import defaultdict
from collections.abc import Awaitable, Callable
from dataclasses import dataclass
from time import monotonic

_MOST_WAITING = 64
_LONGEST_WAIT_SECONDS = 2  # by then the model has asked, or gone on
_FAILURES_TO_STOP = 3
_PAUSE_SECONDS = 30
_LONGEST_PAUSE_SECONDS = 3600

# A tool of any source reports its trouble only in words.
_OVERLOADED = re.compile(r"\b(?:HTTP|status|error|code):? (?:429|503)\b|^429\b|rate.?limit|too many requests", re.I)
_RETRY_AFTER = re.compile(r"Retry-After: (\d{1,9})\b")
_WRONG_GUESS = re.compile(r"\bHTTP (?:400|404|410|422)\b|\bnot found\b|\bno such\b", re.I)


@dataclass
class _Failures:
    """In a row. They end with a success, or with a pause."""

    count: int = 0
    last_at: float = 0.0

    @property
    def are_too_many(self) -> bool:
        return self.count >= _FAILURES_TO_STOP and monotonic() < self.last_at + _PAUSE_SECONDS


class Pacer:
    def __init__(self, at_once: int) -> None:
        self._slots = asyncio.Semaphore(at_once)
        self._most_pending = at_once + _MOST_WAITING
        self._pending = 0
        self._of_source = _Failures()
        self._of_tool: defaultdict[str, _Failures] = defaultdict(_Failures)
        """One tool may be down while the others answer."""
        self._limited_until = 0.0
        """A limit lasts for its time, whatever succeeds meanwhile."""

    def admits(self, tool: str) -> bool:
        is_failing = self._of_source.are_too_many or self._of_tool[tool].are_too_many
        return not is_failing and monotonic() >= self._limited_until

    async def run(self, tool: str, prefetch: Callable[[], Awaitable[object]]) -> None:
        """When its turn comes, or not at all."""
        if not self.admits(tool) or self._pending >= self._most_pending:
            return
        deadline = monotonic() + _LONGEST_WAIT_SECONDS
        self._pending += 1
        try:
            async with self._slots:
                if self.admits(tool) and monotonic() < deadline:
                    await prefetch()
        finally:
            self._pending -= 1

    def note(self, tool: str, error: str | None) -> None:
        """How one of the source's calls ended, prefetched or not."""
        if error is None:
            self._of_source.count = 0
            self._of_tool.pop(tool, None)
            return
        beginning = error[:300]
        if _OVERLOADED.search(beginning):
            asked = _RETRY_AFTER.search(beginning)
            seconds = min(int(asked[1]), _LONGEST_PAUSE_SECONDS) if asked else _PAUSE_SECONDS
            self._limited_until = max(self._limited_until, monotonic() + seconds)
        elif not _WRONG_GUESS.search(beginning):
            for failures in (self._of_source, self._of_tool[tool]):
                failures.count += 1
                failures.last_at = monotonic()
