"""Where one call goes next when a try fails: the same upstream, another member of its pool, or a fallback.

A retry waits for a random time: up to 0.25 s at first, and doubling up to 8 s. The provider's `Retry-After`,
`retry-after-ms` or `retryDelay` sets the wait instead. The retries are skipped if that is over `max_retry_wait`, if the
reply says `x-should-retry: false`, or if the account has no credit. No upstream gets a second round.
"""

import asyncio
import copy
import logging
import random
from collections.abc import Callable
from time import monotonic

from msgspec import Struct

from gateway.common.retry_after import retry_after
from gateway.dialects import faults
from gateway.errors import UpstreamError
from gateway.upstream.client import Upstream

log = logging.getLogger("toolway")

_WHOLE_UPSTREAM_IS_OUT = ("upstream_unreachable", "oauth_failed")


class Stop(Struct, frozen=True):
    upstream: Upstream
    model: str
    is_fallback: bool = False


class Route:
    upstream: Upstream
    model: str

    def __init__(self, stops: list[Stop], deadline: float, on_move: Callable[[Upstream], None] | None = None) -> None:
        """`on_move` is told where another member of the pool than the first has answered."""
        self.deadline = deadline
        self._first = stops[0].upstream
        self._ahead = stops
        self._on_move = on_move
        self._go_to_best(stops)

    def copy(self) -> "Route":
        other = copy.copy(self)
        other._ahead = list(self._ahead)
        other._retries = 0
        return other

    def succeeded(self) -> None:
        self.upstream.health.answered(self.model)
        if self._on_move and self.upstream is not self._first and not self.fell_back:
            self._on_move(self.upstream)

    async def retry(self, error: UpstreamError) -> None:
        """Get ready for the next try. If there is none, raise the error."""
        is_out = faults.is_transient(error) or faults.is_out_of_credit(error)
        if is_out or faults.is_garbled_call(error):
            ahead = self._ahead
        elif error.status in (401, 403) and self.upstream.settings.pool:  # the other members have keys of their own
            is_out = error.status == 401  # a 403 may be about this request alone
            ahead = [stop for stop in self._ahead if stop.upstream.settings.pool == self.upstream.settings.pool]
        else:
            self.upstream.health.answered(self.model)
            raise error
        log.warning("The upstream %r failed with %s (%s)", self.upstream.name, error.status, error.code)
        if (wait := self._wait_to_retry(error)) is not None:
            self._retries += 1
            await asyncio.sleep(wait)
            return
        if is_out:
            self.rest(error)
        if not ahead:
            raise error
        self._go_to_best(ahead)

    def rest(self, error: UpstreamError) -> None:
        """Keep other calls away from the upstream that has failed."""
        if error.code != "reply_too_large":
            self.upstream.health.failed(None if error.code in _WHOLE_UPSTREAM_IS_OUT else self.model)

    def _wait_to_retry(self, error: UpstreamError) -> float | None:
        """None where this upstream gets no more tries."""
        settings = self.upstream.settings
        if faults.is_garbled_call(error):
            return 0 if self._retries < max(settings.retries, 1) else None
        asked = retry_after(error.headers)
        is_hopeless = error.status in (401, 403) or (faults.is_out_of_credit(error) and asked is None)
        if is_hopeless or self._retries >= settings.retries or error.headers.get("x-should-retry") == "false":
            return None
        if self._ahead and not self.upstream.health.is_well(self.model):  # a trial is one request
            return None
        if asked is None:
            wait = random.uniform(0.5, 1) * min(0.25 * 2.0**self._retries, 8)
        elif asked <= settings.max_retry_wait:
            wait = asked * random.uniform(1, 1.1)
        else:
            return None
        return wait if monotonic() + wait < self.deadline else None

    def _go_to_best(self, stops: list[Stop]) -> None:
        """The first that is not resting. If all are, one is tried even so."""
        for best in stops:
            if best.upstream.health.admits(best.model):
                break
        else:
            best = stops[0]
        self._ahead.remove(best)
        self.upstream = best.upstream
        self.model = best.model
        self.fell_back = best.is_fallback
        self._retries = 0
