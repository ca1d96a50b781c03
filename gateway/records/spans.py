"""Activities as OpenTelemetry spans, named by its HTTP and GenAI conventions. None holds a message's text."""

from contextvars import ContextVar
from typing import Any

from opentelemetry import context, propagate, trace
from opentelemetry.context import Context
from opentelemetry.trace import Span, SpanKind, StatusCode

from gateway.common.redaction import Secrets
from gateway.core.tokens import Usage, detail_of
from gateway.records.activities import Activity, ModelActivity, RequestActivity, ToolActivity, TurnActivity

_LONGEST = 200

_turn: ContextVar[Context | None] = ContextVar("turn", default=None)
"""A turn's span is never made current: a turn may run in a generator, whose reader would find itself inside it."""


class Spans:
    def __init__(self, secrets: Secrets) -> None:
        self._tracer = trace.get_tracer("toolway")
        self._secrets = secrets

    def began(self, activity: Activity) -> None:
        if isinstance(activity, RequestActivity):
            _turn.set(None)
            parent = _parent_of(activity)
            span = self._start(activity.method, parent, SpanKind.SERVER, {"http.request.method": activity.method})
            activity.trace = span, context.attach(trace.set_span_in_context(span, parent))
        elif isinstance(activity, TurnActivity):
            span = self._start_turn(activity)
            activity.trace = span, _turn.get()
            _turn.set(trace.set_span_in_context(span))
        elif isinstance(activity, ModelActivity):
            activity.trace = self._start_model(activity), None
        elif isinstance(activity, ToolActivity):
            span = self._start_tool(activity)
            activity.trace = span, context.attach(trace.set_span_in_context(span))

    def ended(self, activity: Activity) -> None:
        if activity.trace is None:
            return
        span, before = activity.trace
        error = activity.error
        if isinstance(activity, RequestActivity):
            context.detach(before)
            span.update_name(f"{activity.method} {activity.route}".strip())
            found = {"http.route": activity.route or None, "http.response.status_code": activity.status or None}
            self._set(span, found | {"toolway.request_id": activity.id, "toolway.key": activity.key})
            if 400 <= activity.status < 500:  # the client's fault, and so no error of a server's span
                error = None
        elif isinstance(activity, TurnActivity):
            _turn.set(before)
            self._set(span, _tokens(activity.usage))
            if call := activity.last_call:
                self._set(span, {"gen_ai.provider.name": call.provider, "gen_ai.response.model": call.response_model})
        elif isinstance(activity, ModelActivity):
            reasons = [self._text(activity.finish_reason)] if activity.finish_reason else None
            self._set(span, _tokens(activity.usage) | {"gen_ai.response.finish_reasons": reasons})
            self._set(span, {"gen_ai.response.time_to_first_chunk": activity.first_output})
            self._set(span, {"gen_ai.response.id": activity.response_id})
            self._set(span, {"gen_ai.response.model": activity.response_model})
        elif isinstance(activity, ToolActivity):
            context.detach(before)
            self._set(span, {"toolway.cached": activity.cached})
            error = error or (None if activity.success else "tool_error")
        if error:
            self._set(span, {"error.type": error})
            span.set_status(StatusCode.ERROR)
        span.end()

    def _start_turn(self, turn: TurnActivity) -> Span:
        attributes = {"gen_ai.conversation.id": turn.session_id, "toolway.key": turn.key, "toolway.mode": turn.mode}
        attributes["gen_ai.agent.name" if turn.is_agent else "gen_ai.request.model"] = turn.model
        if turn.mode != "auto":
            return self._start("turn", None, SpanKind.INTERNAL, attributes)
        name = f"invoke_agent {turn.model}" if turn.is_agent else "invoke_agent"
        return self._start(name, None, SpanKind.INTERNAL, attributes | {"gen_ai.operation.name": "invoke_agent"})

    def _start_model(self, call: ModelActivity) -> Span:
        attributes = {
            "gen_ai.operation.name": call.operation,
            "gen_ai.provider.name": call.provider,
            "gen_ai.request.model": call.model or None,
            "toolway.upstream": call.upstream,
        }
        return self._start(f"{call.operation} {call.model}".strip(), _turn.get(), SpanKind.CLIENT, attributes)

    def _start_tool(self, call: ToolActivity) -> Span:
        attributes = {
            "gen_ai.operation.name": "execute_tool",
            "gen_ai.tool.name": call.tool,
            "gen_ai.tool.call.id": call.call_id,
            "gen_ai.tool.type": "function",
        }
        return self._start(f"execute_tool {call.tool or ''}".strip(), _turn.get(), SpanKind.INTERNAL, attributes)

    def _start(self, name: str, parent: Context | None, kind: SpanKind, attributes: dict[str, Any]) -> Span:
        return self._tracer.start_span(self._text(name), parent, kind, self._clean(attributes))

    def _set(self, span: Span, attributes: dict[str, Any]) -> None:
        span.set_attributes(self._clean(attributes))

    def _clean(self, attributes: dict[str, Any]) -> dict[str, Any]:
        given = ((name, value) for name, value in attributes.items() if value is not None)
        return {name: self._text(value) if isinstance(value, str) else value for name, value in given}

    def _text(self, text: str) -> str:
        return self._secrets.redact(text)[:_LONGEST]


def _parent_of(request: RequestActivity) -> Context:
    """A host that traces its own requests has continued the caller's trace already."""
    if trace.get_current_span().is_recording():
        return context.get_current()
    return propagate.extract(request.headers)


def _tokens(usage: Usage | None) -> dict[str, Any]:
    if not usage:
        return {}
    return {
        "gen_ai.usage.input_tokens": usage["prompt_tokens"],
        "gen_ai.usage.output_tokens": usage["completion_tokens"],
        "gen_ai.usage.cache_read.input_tokens": detail_of(usage, "prompt_tokens_details", "cached_tokens"),
        "gen_ai.usage.cache_write.input_tokens": detail_of(usage, "prompt_tokens_details", "cache_write_tokens"),
        "gen_ai.usage.reasoning.output_tokens": detail_of(usage, "completion_tokens_details", "reasoning_tokens"),
    }
