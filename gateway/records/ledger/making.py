"""Making the ledger's rows of activities, with all that a user, a model or a provider wrote masked and cut."""

import os
import time
from datetime import UTC, datetime, timedelta
from typing import Any

from msgspec.structs import replace

from gateway.core.tokens import MOST_TOKENS, detail_of
from gateway.records.activities import ModelActivity, RequestActivity, ToolActivity, request_id
from gateway.records.ledger.masking import Mask
from gateway.records.ledger.rows import (
    AuditEvent,
    Kind,
    ModelCallRecord,
    Outcome,
    RequestRecord,
    ToolCallRecord,
    now,
)

_CONTENT_CHARS = 32_000


class RowMaker:
    def __init__(self, mask: Mask) -> None:
        self.mask = mask
        self.latest_calls: dict[str, tuple[float, ModelCallRecord]] = {}
        """By upstream: when its last try in this process ended, and that try."""

    def forget_words(self) -> None:
        """Whoever's they are."""
        self.mask.labels.clear()
        self.mask.users.clear()
        for upstream, (ended, call) in self.latest_calls.items():
            self.latest_calls[upstream] = ended, replace(call, message=None, prompt=None, answer=None)

    def cut_content(self, call: ModelActivity) -> None:
        """As soon as the call ends, so that no large prompt waits in memory."""
        call.prompt = self.mask.ending(call.prompt, _CONTENT_CHARS)
        call.answer = self.mask.text(call.answer, _CONTENT_CHARS)

    def request(self, request: RequestActivity) -> RequestRecord:
        labels = self.mask.labels
        turn = request.turn
        asker = turn or request
        cause = turn if turn and turn.error and not request.error_status else request
        row = RequestRecord(
            id=request.id,
            created_at=datetime.fromtimestamp(request.began, UTC),
            key=asker.key or None,
            user=self.mask.users[asker.user],
            session_id=labels[asker.session_id],
            route=f"{request.method} {request.route}",
            model=labels[asker.model],
            upstream=None,
            status=request.status,
            failed=request.status >= 400 or cause.error not in (None, "cancelled"),
            error=labels[cause.error],
            message=cause.message and self.mask.text(cause.message),
            duration_ms=int((request.last_end - request.started) * 100_000) / 100,
            input_tokens=0,
            cached_tokens=0,
            output_tokens=0,
            usd=None,
            model_calls=[],
            tool_calls=[],
        )
        if request.roles:
            row.role = ",".join(sorted(request.roles))
        if turn and turn.is_agent:
            row.agent = row.model
        if not request.method:
            row.route = "turn" if turn else "call"
        if not request.method or "x-request-id" in request.headers:
            row.id = self.mask.text(request.id) or new_id("req")
        for call in request.model_calls:
            row.add_model_call(self.model_call(call, request))
        for event in request.tool_calls:
            row.tool_calls.append(tool_call(event, row.created_at))
        return row

    def model_call(self, call: ModelActivity, request: RequestActivity, later_by: float = 0) -> ModelCallRecord:
        """`later_by` is the seconds by which that `request` began after the one whose row this is for."""
        mask = self.mask
        start = call.started - request.started
        row = ModelCallRecord(
            upstream=call.upstream,
            model=mask.labels[call.model] or "",
            start_ms=int((start + later_by) * 100_000) / 100,
            duration_ms=int(call.seconds * 100_000) / 100,
            first_token_ms=call.first_output and milliseconds(call.first_output),
            fallback=call.is_fallback,
            status=call.status,
            request_id=call.provider_request_id and mask.text(call.provider_request_id, 200),
            estimated=call.is_estimate,
            usd=call.usd,
            saved_usd=call.saved_usd,
            prompt=call.prompt,
            answer=call.answer,
        )
        if call.error:
            row.error = mask.labels[call.error]
            row.message = mask.text(call.message)
        if usage := call.usage:
            row.input_tokens = min(usage["prompt_tokens"], MOST_TOKENS)
            row.output_tokens = min(usage["completion_tokens"], MOST_TOKENS)
            if "prompt_tokens_details" in usage:
                row.cached_tokens = _prompt_detail(usage, "cached_tokens")
                row.cache_write_tokens = _prompt_detail(usage, "cache_write_tokens")
        ended = request.began + start + call.seconds
        if call.error != "cancelled" and ended >= self.latest_calls.get(call.upstream, (0,))[0]:
            self.latest_calls[call.upstream] = ended, row
        return row

    def started_call(self, call: ToolActivity) -> AuditEvent:
        """The row of its end takes the place of this one."""
        seconds = time.monotonic() - call.started + call.seconds_before
        return self._call(call, "unfinished", seconds)

    def ended_call(self, call: ToolActivity) -> AuditEvent:
        event = self._call(call, call.outcome, call.seconds)
        event.message = self.mask.text(call.message)
        event.duration_ms = milliseconds(call.seconds)
        event.waited_ms = milliseconds(call.waited)
        return event

    def _call(self, call: ToolActivity, outcome: Outcome, seconds: float) -> AuditEvent:
        event = self.event("tool_call", outcome, call.key, call.user, call.arguments)
        self.name_call(event, call.session_id, call.asked_for, call.call_id)
        call.event_id = event.id = call.event_id or event.id
        event.created_at -= timedelta(seconds=seconds)
        self.name_approver(event, call.approver, call.approver_key)
        event.confirmed = call.confirmed
        event.prefetch = call.is_prefetch
        event.reason = self.mask.text(call.reason)
        return event

    def event(self, kind: Kind, outcome: Outcome, key: str, user: str | None, arguments: Any) -> AuditEvent:
        mask = self.mask
        return AuditEvent(
            id=new_id("evt"),
            kind=kind,
            created_at=now(),
            key=key,
            user=mask.users[user],
            request_id=mask.text(request_id.get()),
            arguments=mask.data(arguments),
            outcome=outcome,
        )

    def name_approver(self, event: AuditEvent, approver: str | None, key: str | None) -> None:
        event.approver = self.mask.users[approver]
        event.approver_key = key

    def name_call(self, event: AuditEvent, session_id: str | None, tool: str, call_id: str) -> None:
        event.session_id = self.mask.labels[session_id]
        event.tool_name = self.mask.labels[tool]
        event.call_id = self.mask.text(call_id, 200)


def tool_call(event: AuditEvent, request_began: datetime) -> ToolCallRecord:
    outcome: Any = event.outcome
    return ToolCallRecord(
        call_id=event.call_id or "",
        tool_name=event.tool_name or "",
        arguments=event.arguments,
        outcome=outcome,
        message=event.message,
        start_ms=milliseconds(max((event.created_at - request_began).total_seconds(), 0)),
        duration_ms=event.duration_ms or 0,
        waited_ms=event.waited_ms or 0,
        approver=event.approver,
        approver_key=event.approver_key,
        reason=event.reason,
        event_id=event.id,
    )


def milliseconds(seconds: float) -> float:
    return int(seconds * 100_000) / 100


def new_id(prefix: str) -> str:
    return f"{prefix}_{time.time_ns() // 1_000_000:011x}{os.urandom(7).hex()}"


def _prompt_detail(usage: Any, name: str) -> int:
    return min(max(detail_of(usage, "prompt_tokens_details", name) or 0, 0), MOST_TOKENS)
