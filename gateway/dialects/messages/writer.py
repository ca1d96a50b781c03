"""A turn's events as one message, whole or streamed. The gateway's own calls are hidden, as in Chat."""

from typing import Any

import msgspec

from gateway.core.ask import Ask
from gateway.core.calls import read_arguments
from gateway.core.encoding import json_text
from gateway.core.reply import Delta, kinds_of_text
from gateway.core.tokens import Usage, detail_of, estimate_body
from gateway.dialects import sse
from gateway.dialects.asking import SEAL
from gateway.dialects.base import Ending, ReplyWriter, TurnFacts, details_of
from gateway.dialects.growing import rest_of
from gateway.dialects.messages.blocks import Block
from gateway.dialects.messages.errors import error_event
from gateway.errors import GatewayError
from gateway.events import Event, Output

_STOP_REASONS = {"tool_calls": "tool_use", "length": "max_tokens", "content_filter": "refusal"}
_OPENINGS: dict[str, Block] = {"text": {"text": "", "citations": None}, "thinking": {"thinking": "", "signature": ""}}
_NOT_STOPPED = dict.fromkeys(("stop_reason", "stop_sequence", "stop_details", "container"))
_NOT_REPORTED = dict.fromkeys(("cache_creation", "inference_geo", "server_tool_use", "service_tier", "speed"))
"""Anthropic's schema requires these fields, if only as null."""


class MessageWriter(ReplyWriter):
    _pieces: list[str] | None = None
    """Of the last block, while it is open."""
    _early_calls = 0
    """How many have begun before the turn's end. The last of those is still open."""
    _has_begun = False

    def __init__(self, ask: Ask, facts: TurnFacts) -> None:
        self._ask = ask
        self._facts = facts
        self._blocks: list[Block] = []
        self._late_text: list[Delta] = []
        """What the model has said since an early call began, which has to wait for that call's end."""
        self._events: list[dict[str, Any]] = []

    def render(self, event: Event, model: str) -> bytes:
        self._begin(model)
        if self._ask.for_writer.get("is_silent"):
            return self._flush()
        if isinstance(event, Output) and event.is_step_line and not self._early_calls:
            self._write("thinking", event.reasoning)  # whether or not the client wants the model's own
        elif isinstance(event, Output):
            for delta in event.deltas:
                self._take(delta)
        elif self._ask.options.events:
            self._events.append({"type": "ping", "gateway": details_of(event)})
        return self._flush()

    def finish(self, ending: Ending, model: str) -> bytes:
        self._begin(model)
        calls = ending.message.get("tool_calls") or []
        reason = "refusal" if ending.message.get("refusal") else _STOP_REASONS.get(ending.reason, "end_turn")
        if self._early_calls and not self._end_early_call(calls):
            reason = "max_tokens"  # the one way in which this API says that a call is not whole
        if self._late_text:
            self._write_texts(self._late_text)
        self._close()
        for call in calls[self._early_calls :]:
            arguments = read_arguments(call["function"]["arguments"]) or {}
            self._open_call(call)
            self._blocks[-1]["input"] = arguments
            self._write_arguments(json_text(arguments))
            self._close()
        stop = _NOT_STOPPED | {"stop_reason": reason}
        if reason == "end_turn" and ending.stop_sequence is not None:
            stop |= {"stop_reason": "stop_sequence", "stop_sequence": ending.stop_sequence}
        if reason == "refusal":
            stop["stop_details"] = {"type": "refusal", "category": None, "explanation": ending.message.get("refusal")}
        more = {"usage": usage_of(ending.usage_as_context), **ending.ours(self._facts)}
        if not self._ask.stream:
            return msgspec.json.encode(self._message(model) | {"content": self._blocks, **stop, **more})
        self._events += [{"type": "message_delta", "delta": stop, **more}, {"type": "message_stop"}]
        return self._flush()

    def fail(self, error: GatewayError, model: str) -> bytes:
        return error_event(error)

    def keep_alive(self, model: str) -> bytes:
        self._begin(model)
        self._events.append({"type": "ping"})
        return self._flush()

    def _message(self, model: str) -> dict[str, Any]:
        head = {"id": f"msg_tw{self._facts.id}", "type": "message", "role": "assistant", "model": model}
        return head | {"content": [], "diagnostics": None, **_NOT_STOPPED}

    def _begin(self, model: str) -> None:
        if self._ask.stream and not self._has_begun:
            self._has_begun = True
            tokens = sum(estimate_body(bytes(self._ask.fields.get(name, b""))) for name in ("messages", "tools"))
            message = self._message(model) | {"usage": usage_of({"prompt_tokens": tokens})}
            self._events += [{"type": "message_start", "message": message}, {"type": "ping"}]

    def _take(self, delta: Delta) -> None:
        for fragment in delta.get("tool_calls", ()):
            if "id" in fragment:
                self._early_calls += 1
                self._open_call(fragment)
            else:
                self._write_arguments(fragment["function"]["arguments"])
        if self._early_calls:
            self._late_text.append(delta)
        else:
            self._write_texts([delta])

    def _write_texts(self, deltas: list[Delta]) -> None:
        for field, text in kinds_of_text(deltas):
            if field != "reasoning" or self._ask.for_writer.get("thinks"):
                self._write("thinking" if field == "reasoning" else "text", text)

    def _write(self, kind: str, text: str) -> None:
        if self._pieces is None or self._blocks[-1]["type"] != kind:
            self._close()
            self._open({"type": kind, **_OPENINGS[kind]})
            self._pieces = []
        self._pieces.append(text)
        self._tell("delta", delta={"type": f"{kind}_delta", kind: text})

    def _close(self) -> None:
        if self._pieces is None:
            return
        block = self._blocks[-1]
        if block["type"] != "tool_use":
            block[block["type"]] = "".join(self._pieces)
        self._pieces = None
        if block["type"] == "thinking":
            block["signature"] = SEAL + self._facts.id
            self._tell("delta", delta={"type": "signature_delta", "signature": block["signature"]})
        self._tell("stop")

    def _open_call(self, call: dict[str, Any]) -> None:
        self._close()
        name = call["function"]["name"]
        name = self._ask.for_writer.get("names", {}).get(name, name)
        self._open({"type": "tool_use", "id": call["id"], "name": name, "input": {}, "caller": {"type": "direct"}})
        self._pieces = []

    def _write_arguments(self, text: str) -> None:
        assert self._pieces is not None
        self._pieces.append(text)
        self._tell("delta", delta={"type": "input_json_delta", "partial_json": text})

    def _end_early_call(self, calls: list[dict[str, Any]]) -> bool:
        """False where it has not come to a call that the client may run."""
        if len(calls) < self._early_calls:
            return False
        sent = "".join(self._pieces or ())
        if rest := rest_of(calls[self._early_calls - 1]["function"]["arguments"], sent):
            self._write_arguments(rest)
        return read_arguments(sent + rest) is not None

    def _open(self, block: Block) -> None:
        self._blocks.append(block)
        self._tell("start", content_block=dict(block))

    def _tell(self, kind: str, **fields: Any) -> None:
        if self._ask.stream:
            self._events.append({"type": f"content_block_{kind}", "index": len(self._blocks) - 1, **fields})

    def _flush(self) -> bytes:
        data = b"".join(map(sse.named_event, self._events)) if self._ask.stream else b""
        self._events.clear()
        return data


def usage_of(usage: Usage) -> dict[str, Any]:
    """This API's `input_tokens` leaves out what was read from the cache or written to it."""
    read = written = 0
    if "prompt_tokens_details" in usage:
        read = detail_of(usage, "prompt_tokens_details", "cached_tokens") or 0
        written = detail_of(usage, "prompt_tokens_details", "cache_write_tokens") or 0
    thinking = detail_of(usage, "completion_tokens_details", "reasoning_tokens")
    return {
        **_NOT_REPORTED,
        "output_tokens_details": None if thinking is None else {"thinking_tokens": thinking},
        "input_tokens": max(usage.get("prompt_tokens", 0) - read - written, 0),
        "cache_read_input_tokens": read,
        "cache_creation_input_tokens": written,
        "output_tokens": usage.get("completion_tokens", 0),
    }
