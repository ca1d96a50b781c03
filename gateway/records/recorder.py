"""Where activities go when they end."""

import asyncio
from time import monotonic
from typing import TYPE_CHECKING

from gateway.records.activities import (
    Activity,
    ModelActivity,
    RequestActivity,
    ToolActivity,
    current_request,
)
from gateway.records.ledger import Ledger
from gateway.records.metrics import Metrics
from gateway.records.requests import Ended, RequestLog

if TYPE_CHECKING:
    from gateway.records.spans import Spans

_HOLD_SECONDS = 0.1
_MOST_HELD = 200


class Recorder:
    """It holds what has ended for a moment. Many in a row cost a fraction of each by itself, since the code then stays
    in the processor's cache."""

    def __init__(
        self, log: RequestLog | None = None, ledger: Ledger | None = None, spans: "Spans | None" = None
    ) -> None:
        self.ledger = ledger if ledger and ledger.is_on else None
        self.keeps_content = bool(self.ledger and self.ledger.settings.content)
        self.spans = spans
        self._log = log
        self._metrics: Metrics | None = None
        self._ended: list[Ended] = []
        self._whole: list[RequestActivity] = []
        """The requests of which nothing is running any more."""
        self._timer: asyncio.TimerHandle | None = None
        if self.ledger:
            self.ledger.catch_up = self.hand_over

    def count_in(self, metrics: Metrics) -> None:
        """They come later than the rest, since their labels need the upstreams, which need a recorder."""
        self._metrics = metrics
        metrics.catch_up = self.hand_over

    def end(self, activity: Activity, request: RequestActivity, error: BaseException | None) -> None:
        """Calls are handed on as they end, and not with their request, since a turn may run for many minutes."""
        request.last_end = monotonic()
        activity.seconds = request.last_end - activity.started
        if error:
            activity.fail(error)
        if self.spans:
            self.spans.ended(activity)
        if isinstance(activity, ToolActivity):
            activity.seconds += activity.seconds_before
            if self.ledger:
                self.ledger.add_tool_call(activity, request)
        elif isinstance(activity, ModelActivity) and self.ledger:
            request.model_calls.append(activity)
            if self.keeps_content:
                self.ledger.rows.cut_content(activity)
        self._ended.append((activity, request))
        request.running -= 1
        if not request.running:
            if request.method or not _is_only_a_prefetch(request, activity):
                self._whole.append(request)
            if not request.method:
                _close_own_request(request, activity)
        if len(self._ended) >= _MOST_HELD:
            self.hand_over()
        elif self._timer is None:
            self._timer = asyncio.get_running_loop().call_later(_HOLD_SECONDS, self.hand_over)

    def hand_over(self) -> None:
        if self._timer:
            self._timer.cancel()
            self._timer = None
        ended = self._ended
        whole = self._whole
        if not ended:
            return
        self._ended = []
        self._whole = []
        if self.ledger:
            self.ledger.add_requests(whole)
        if self._metrics:
            self._metrics.count([activity for activity, _ in ended])
        if self._log:
            self._log.write(ended)


def _is_only_a_prefetch(request: RequestActivity, last: Activity) -> bool:
    """Such a call is in the audit trail, under the id of the request that led to it, and is no request itself."""
    return isinstance(last, ToolActivity) and last.is_prefetch and not request.model_calls


def _close_own_request(request: RequestActivity, last: Activity) -> None:
    """One that was made for a turn or a call outside any HTTP request."""
    if request.turn is None:
        request.fail_as(last)
    if current_request.get() is request:
        current_request.set(None)
