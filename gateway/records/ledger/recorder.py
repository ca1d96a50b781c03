"""Turning activities into records."""

import os
import time
from contextvars import ContextVar
from dataclasses import dataclass, field
from datetime import UTC, datetime, timedelta
from typing import Any

from gateway.core.tokens import detail_of
from gateway.records import Activity, DecisionActivity, ModelActivity, Observer, RequestActivity, ToolActivity
from gateway.records.activities import TurnActivity, request_id
from gateway.records.ledger.masking import Mask
from gateway.records.ledger.rows import AuditEvent, Kind, ModelCallRecord, Outcome, RequestRecord, ToolCallRecord, now
from gateway.records.ledger.writer import Writer

_MOST_TOKENS = 10**9  # a provider can report any number
_MOST_TOOL_CALLS = 200  # in one request's record; the audit trail has them all
_CONTENT_CHARS = 32_000
_RECORDED_AT_ONCE = 64
_API = ("/v1", "/openai", "/anthropic", "/api", "/mcp", "/dashboard/api", "/dashboard/chat")
_WATCHING = ("/api/requests", "/api/audit", "/api/usage", "/api/ledger", "/api/approvals", "/dashboard")


@dataclass(slots=True)
class _Draft:
    """What is known of a request. It is open while anything that the request began is running."""

    first: Activity
    """The HTTP request or, where there is none, a turn or a single call."""
    began: float = field(default_factory=time.time)
    running: int = 0
    turn: TurnActivity | None = None
    model_calls: list[ModelActivity] = field(default_factory=list)
    tool_calls: list[ToolCallRecord] = field(default_factory=list)
    request_id: str | None = None
    seconds: float = 0


_current: ContextVar[_Draft | None] = ContextVar("draft", default=None)


class Recorder(Observer):
    def __init__(self, writer: Writer, mask: Mask, *, keeps_content: bool) -> None:
        self._latest_calls: dict[str, tuple[float, ModelCallRecord]] = {}
        self._ended: list[_Draft] = []
        self._writer = writer
        self._mask = mask
        self._keeps_content = keeps_content

    def began(self, activity: Activity) -> None:
        if isinstance(activity, DecisionActivity):
            return
        draft = _current.get()
        if draft is None or not draft.running or isinstance(activity, RequestActivity):
            _current.set(draft := _Draft(activity))
        activity.draft = draft
        draft.running += 1
        if isinstance(activity, ModelActivity):
            activity.wants_content = self._keeps_content
        elif isinstance(activity, TurnActivity):
            draft.turn = draft.turn or activity
        elif isinstance(activity, ToolActivity) and activity.has_side_effects:
            self._writer.add_event(self._call_event(activity, "unfinished"))

    def ended(self, activity: Activity) -> None:
        if isinstance(activity, DecisionActivity):
            self._writer.add_event(self._decision_event(activity))
            return
        draft: _Draft = activity.draft
        if isinstance(activity, ModelActivity):
            draft.model_calls.append(activity)
            if self._keeps_content:  # cut now, so that no large prompt waits in memory
                activity.prompt = self._mask.ending(activity.prompt, _CONTENT_CHARS)
                activity.answer = self._mask.text(activity.answer, _CONTENT_CHARS)
        elif isinstance(activity, ToolActivity):
            self._writer.add_event(event := self._call_event(activity, activity.outcome))
            if len(draft.tool_calls) < _MOST_TOOL_CALLS:
                draft.tool_calls.append(_tool_call(activity, event, draft))
        activity.draft = None
        draft.running -= 1
        if not draft.running:
            self._close(draft, activity)

    def hand_over(self) -> None:
        """Make records of the requests that have ended. Many in a row cost a fraction of each by itself, since the
        code then stays in the processor's cache."""
        ended, self._ended = self._ended, []
        for draft in ended:
            self._writer.add_request(self._request(draft))

    def latest_call(self, upstream: str) -> tuple[float, ModelCallRecord | None]:
        """When its last try in this process ended, and that try."""
        self.hand_over()
        return self._latest_calls.get(upstream, (0, None))

    async def save(self) -> None:
        self.hand_over()
        await self._writer.save()

    async def change(self, kind: Kind, key: str, action: str, arguments: Any = None, user: str | None = None) -> None:
        """Put a change that has been made into the audit trail, and wait until that is on disk."""
        mask = self._mask
        event = AuditEvent(
            id=_new_id("evt"),
            kind=kind,
            key=key,
            user=mask.label(user),
            request_id=mask.text(request_id.get()),
            action=mask.text(action, 500),
            arguments=mask.data(arguments),
            outcome="ok",
        )
        self._writer.add_event(event)
        await self.save()

    def _close(self, draft: _Draft, last: Activity) -> None:
        first = draft.first
        if isinstance(first, RequestActivity) and not _is_traffic(first):
            return
        draft.request_id, draft.seconds = request_id.get(), last.started + last.seconds - first.started
        self._ended.append(draft)
        if len(self._ended) >= _RECORDED_AT_ONCE:
            self.hand_over()

    def _request(self, draft: _Draft) -> RequestRecord:
        label, first, turn = self._mask.label, draft.first, draft.turn
        calls = [self._model_call(activity, draft) for activity in draft.model_calls]
        asker: Any = turn or first
        if isinstance(first, RequestActivity):
            identifier = self._mask.text(first.id) if "x-request-id" in first.headers else first.id
            route, status = f"{first.method} {first.route}", first.status
        else:
            identifier, route, status = draft.request_id, "turn" if turn else "call", 0
        cause = turn if turn and turn.error and not first.error_status else first
        record = RequestRecord(
            id=identifier or _new_id("req"),
            created_at=datetime.fromtimestamp(draft.began, UTC),
            key=asker.key or None,
            user=label(getattr(asker, "user", None)),
            session_id=label(getattr(asker, "session_id", None)),
            route=route,
            model=label(getattr(asker, "model", None)) or (calls[0].model if calls else None),
            upstream=calls[-1].upstream if calls else None,
            status=status,
            failed=status >= 400 or cause.error not in (None, "cancelled"),
            error=label(cause.error),
            message=self._mask.text(cause.message),
            duration_ms=_ms(draft.seconds),
            input_tokens=0,
            cached_tokens=0,
            output_tokens=0,
            usd=None,
            model_calls=calls,
            tool_calls=draft.tool_calls,
        )
        for call in calls:
            record.input_tokens += call.input_tokens
            record.cached_tokens += call.cached_tokens
            record.output_tokens += call.output_tokens
            if call.usd is not None:
                record.usd = (record.usd or 0) + call.usd
        return record

    def _model_call(self, activity: ModelActivity, draft: _Draft) -> ModelCallRecord:
        mask = self._mask
        call = ModelCallRecord(
            upstream=activity.upstream,
            model=mask.label(activity.model) or "",
            start_ms=_since_beginning(activity, draft),
            duration_ms=_ms(activity.seconds),
            first_token_ms=activity.first_output and _ms(activity.first_output),
            status=activity.status,
            request_id=mask.text(activity.provider_request_id, 200),
            estimated=activity.is_estimate,
            usd=activity.usd,
            saved_usd=activity.saved_usd,
        )
        if activity.error:
            call.error, call.message = mask.label(activity.error), mask.text(activity.message)
        if usage := activity.usage:
            call.input_tokens = min(usage["prompt_tokens"], _MOST_TOKENS)
            call.output_tokens = min(usage["completion_tokens"], _MOST_TOKENS)
            if "prompt_tokens_details" in usage:
                call.cached_tokens, call.cache_write_tokens = (
                    min(max(detail_of(usage, "prompt_tokens_details", name) or 0, 0), _MOST_TOKENS)
                    for name in ("cached_tokens", "cache_write_tokens")
                )
        if self._keeps_content:
            call.prompt, call.answer = activity.prompt, activity.answer
        ended = draft.began + (call.start_ms + call.duration_ms) / 1000
        if call.error != "cancelled" and ended >= self._latest_calls.get(call.upstream, (0,))[0]:
            self._latest_calls[call.upstream] = ended, call
        return call

    def _call_event(self, call: ToolActivity, outcome: Outcome) -> AuditEvent:
        event = self._event("tool_call", call, call.asked_for, outcome)
        call.event_id = event.id = call.event_id or event.id  # the second takes the place of the first
        if outcome != "unfinished":
            event.message = self._mask.text(call.message)
            event.duration_ms, event.waited_ms = _ms(call.seconds), _ms(call.waited)
        return event

    def _decision_event(self, decision: DecisionActivity) -> AuditEvent:
        outcome: Outcome = "approved" if decision.approved else "refused" if decision.approver else "timed_out"
        return self._event("decision", decision, decision.tool, outcome)

    def _event(self, kind: Kind, about: ToolActivity | DecisionActivity, tool: str, outcome: Outcome) -> AuditEvent:
        mask = self._mask
        return AuditEvent(
            id=_new_id("evt"),
            kind=kind,
            created_at=now() - timedelta(seconds=about.seconds),
            key=about.key,
            user=mask.label(about.user),
            session_id=mask.label(about.session_id),
            request_id=mask.text(request_id.get()),
            tool_name=mask.label(tool),
            call_id=mask.text(about.call_id, 200),
            arguments=mask.data(about.arguments),
            outcome=outcome,
            approver=about.approver,
            reason=mask.text(about.reason),
        )


def _tool_call(activity: ToolActivity, event: AuditEvent, draft: _Draft) -> ToolCallRecord:
    return ToolCallRecord(
        call_id=event.call_id or "",
        tool_name=event.tool_name or "",
        arguments=event.arguments,
        outcome=activity.outcome,
        message=event.message,
        start_ms=_since_beginning(activity, draft),
        duration_ms=_ms(activity.seconds),
        waited_ms=_ms(activity.waited),
        approver=event.approver,
        reason=event.reason,
    )


def _is_traffic(request: RequestActivity) -> bool:
    """Probes, pages, sign-ins and paths that do not exist are not the API's traffic. Nor is watching that traffic."""
    is_watching = request.method == "GET" and request.route.startswith(_WATCHING) and request.status != 401
    return request.route.startswith(_API) and not is_watching


def _since_beginning(activity: Activity, draft: _Draft) -> float:
    return _ms(activity.started - draft.first.started)


def _ms(seconds: float) -> float:
    return int(seconds * 100_000) / 100


def _new_id(prefix: str) -> str:
    return f"{prefix}_{time.time_ns() // 1_000_000:011x}{os.urandom(7).hex()}"
