"""A turn's events as one response, whole or streamed."""

import time
from typing import Any

import msgspec

from gateway.core.ask import Ask
from gateway.core.messages import text_of
from gateway.core.reply import kinds_of_text
from gateway.core.tokens import Usage, detail_of
from gateway.dialects import sse
from gateway.dialects.base import Ending, ReplyWriter, TurnFacts, details_of
from gateway.dialects.faults import is_overflow
from gateway.dialects.responses import ids
from gateway.dialects.responses.items import listed
from gateway.dialects.responses.output import KeptTools, OutputItems, WireEvent
from gateway.errors import GatewayError, SideEffectError, UpstreamError
from gateway.events import Event, Output, ToolCalled, ToolReturned

_UNSET: dict[str, Any] = {
    **dict.fromkeys(("instructions", "max_output_tokens", "max_tool_calls", "previous_response_id")),
    **dict.fromkeys(("safety_identifier", "prompt_cache_key")),
    "temperature": 1,
    "top_p": 1,
    "top_logprobs": 0,
    "presence_penalty": 0,
    "frequency_penalty": 0,
    "tools": [],
    "tool_choice": "auto",
    "parallel_tool_calls": True,
    "truncation": "disabled",
    "service_tier": "default",
    "metadata": {},
}
"""What a response says of the settings that its request left out."""
_INCOMPLETE = {"length": "max_output_tokens", "content_filter": "content_filter"}


class ResponseWriter(ReplyWriter):
    ended_at: float | None = None
    """Set where the turn ended before now."""
    _sent = 0
    _has_begun = False

    def __init__(self, ask: Ask, facts: TurnFacts) -> None:
        kept = ask.for_writer
        self._ask = ask
        self._facts = facts
        self._compacts = kept.get("compacts", False)
        self._theirs: KeptTools = kept.get("tools", {})
        self._output = OutputItems(facts.id, kept.get("seals", False), has_events=ask.stream)
        own = {"id": ids.of_response(facts.id), "created_at": int(facts.created_at), "model": ask.model or ""}
        self._fields: dict[str, Any] = _NEW_RESPONSE | own | kept.get("echo", {})

    def response(self) -> dict[str, Any]:
        """As it stands."""
        return self._fields | {"output": self._output.items()}

    def render(self, event: Event, model: str) -> bytes:
        self._begin(model)
        if self._compacts:
            return self._flush()
        if isinstance(event, Output):
            for delta in event.deltas:
                for field, text in kinds_of_text([delta]):
                    self._output.write(field, text)
                for fragment in delta.get("tool_calls", ()):
                    self._output.grow_call(fragment, self._theirs)
            return self._flush()
        if isinstance(event, ToolCalled):
            self._output.open_call(event)
        elif isinstance(event, ToolReturned):
            self._output.close_call(event.report)
        if self._ask.options.events:
            self._tell("in_progress", gateway=details_of(event))
        return self._flush()

    def finish(self, ending: Ending, model: str) -> bytes:
        self._begin(model)
        output = self._output
        if self._compacts:
            output.add_compaction(summary_of(ending))
            return self._answer(ending, model, "completed")
        status = "completed"
        if ending.reason in _INCOMPLETE:
            status = "incomplete"
            self._fields["incomplete_details"] = {"reason": _INCOMPLETE[ending.reason]}
        message = ending.message
        text = text_of(message)
        calls = message.get("tool_calls") or ()
        questions = (ending.report and ending.report.waiting_for) or ()
        if not (text or calls or questions or status == "incomplete" or message.get("refusal")):
            output.write("content", "")  # clients look for a message
        if notes := message.get("annotations"):
            output.annotate(text, [each["url_citation"] for each in notes if "url_citation" in each])
        output.close_text(status, "commentary" if calls or questions else "final_answer")
        for call in calls:
            output.add_call(call, self._theirs, status)
        for approval in questions:
            output.add_question(approval, self._ask.for_writer.get("labels", ()))
        output.close_all()  # any call that began, and was then cut short
        return self._answer(ending, model, status)

    def _answer(self, ending: Ending, model: str, status: str) -> bytes:
        self._fields |= {"model": model, "usage": usage_of(ending.usage_as_context), **ending.ours(self._facts)}
        return self._end(status)

    def set_usage(self, usage: Usage) -> None:
        """For a turn that is to end with no answer."""
        self._fields["usage"] = usage_of(usage)

    def fail(self, error: GatewayError, model: str) -> bytes:
        self._begin(model)
        self._fields |= self._failure(error)
        return self._end("failed")

    def as_failed(self, error: GatewayError) -> dict[str, Any]:
        """The response that `fail` would give."""
        failure = self._failure(error)
        return self.response() | failure | {"status": "failed"}

    def _failure(self, error: GatewayError) -> dict[str, Any]:
        self._output.close_all()
        details = {"code": _code_of(error), "message": error.message}
        return {"error": details, "gateway": error.envelope().get("gateway") or {}}

    def keep_alive(self, model: str) -> bytes:
        """Codex does not count a comment as a sign of life."""
        self._begin(model)
        self._tell("in_progress")
        return self._flush()

    def _begin(self, model: str) -> None:
        if not self._has_begun:
            self._has_begun = True
            self._fields["model"] = model
            if self._ask.stream:
                self._tell("created")
                self._tell("in_progress")

    def _end(self, status: str, event: str | None = None) -> bytes:
        completed_at = int(self.ended_at or time.time()) if status == "completed" else None
        self._fields |= {"status": status, "completed_at": completed_at}
        if not self._ask.stream:
            return msgspec.json.encode(self.response())
        self._output.events.append({"type": f"response.{event or status}", "response": self.response()})
        return self._flush()

    def _tell(self, kind: str, **more: Any) -> None:
        """The output so far is left out. Sent with every such event, it would grow with the square of a turn."""
        self._output.events.append({"type": f"response.{kind}", "response": self._fields | {"output": []}, **more})

    def _flush(self) -> bytes:
        events = self._output.events
        data = b"".join(map(self._numbered, events)) if self._ask.stream else b""
        events.clear()
        return data

    def _numbered(self, event: WireEvent) -> bytes:
        event["sequence_number"] = self._sent
        self._sent += 1
        return sse.named_event(event)


class CompactedWriter(ResponseWriter):
    """The reply of `/responses/compact`: the input that takes the place of the request's."""

    def finish(self, ending: Ending, model: str) -> bytes:
        super().finish(ending, model)
        response = self.response()
        kept = listed(self._ask.for_writer["kept"], self._facts.id)
        fields = {name: response[name] for name in ("id", "created_at", "usage", "gateway") if name in response}
        return msgspec.json.encode(fields | {"object": "response.compaction", "output": kept + response["output"]})


def error_event(error: GatewayError, **more: Any) -> bytes:
    """The specification has the error's fields at the top. SDKs raise only for those under `error`."""
    envelope = error.envelope()
    return sse.named_event(envelope["error"] | envelope | {"type": "error", **more})


def summary_of(ending: Ending) -> str:
    """A client throws its history away for the summary, so half of one is a failure."""
    summary = text_of(ending.message).strip()
    if not summary or ending.reason in _INCOMPLETE:
        raise UpstreamError("The model did not write a whole summary of the conversation.", code="compaction_failed")
    return summary


def usage_of(usage: Usage) -> dict[str, Any]:
    prompt = usage.get("prompt_tokens", 0)
    completion = usage.get("completion_tokens", 0)
    cache = {"cached_tokens": 0, "cache_write_tokens": 0}
    if "prompt_tokens_details" in usage:
        cache = {name: detail_of(usage, "prompt_tokens_details", name) or 0 for name in cache}
    reasoning = detail_of(usage, "completion_tokens_details", "reasoning_tokens") or 0
    return {
        "input_tokens": prompt,
        "input_tokens_details": cache,
        "output_tokens": completion,
        "output_tokens_details": {"reasoning_tokens": reasoning},
        "total_tokens": prompt + completion,
    }


_NEW_RESPONSE = {
    "id": "",
    "object": "response",
    "created_at": 0,
    "completed_at": None,
    "status": "in_progress",
    "model": "",
    "error": None,
    "incomplete_details": None,
    "usage": usage_of({}),  # OpenAI's specification refuses null here, and Open Responses needs the field
    **_UNSET,
}


def _code_of(error: GatewayError) -> str:
    """Codex sends a request again after any code but a few."""
    if isinstance(error, SideEffectError):
        return "invalid_prompt"
    if is_overflow(error):
        return "context_length_exceeded"
    if error.status == 429:
        return "rate_limit_exceeded"
    return "invalid_prompt" if error.status < 500 else "server_error"
