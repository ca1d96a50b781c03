"""Reading a message, from its events or whole. Tools that the provider ran itself are no calls of ours."""

from dataclasses import dataclass, field
from functools import reduce
from typing import Any

from gateway.core.calls import Call
from gateway.core.encoding import json_text
from gateway.core.reply import Delta
from gateway.core.state import ReplyPart
from gateway.dialects.costs import read_messages_usage
from gateway.dialects.faults import error_in, with_status_of_its_kind
from gateway.dialects.growing import CallDraft
from gateway.dialects.reading import IncomingReply, as_text, joined
from gateway.errors import UpstreamError

_FINISH_REASONS = {
    "tool_use": "tool_calls",
    "max_tokens": "length",
    "model_context_window_exceeded": "length",
    "refusal": "content_filter",
    **dict.fromkeys(("pause_turn", "server_timeout", "compaction"), "length"),  # the model had not finished
}
_GROWING_FIELDS = {
    "text_delta": "text",
    "thinking_delta": "thinking",
    "signature_delta": "signature",
    "input_json_delta": "partial_json",
}


@dataclass
class _Block:
    opening: dict[str, Any]
    pieces: dict[str, list[str]] = field(default_factory=dict)

    def whole(self, name: str) -> str:
        return "".join(self.pieces.get(name, ()))


class MessagesReply(IncomingReply):
    api = "messages"
    _expected = "a message"

    def __init__(self) -> None:
        super().__init__()
        self._blocks: dict[int, _Block] = {}

    def _read(self, payload: Any) -> Delta:
        if error := error_in(payload):
            raise with_status_of_its_kind(error)
        if self._is_whole:
            return self._start(payload) | self._stop(payload) if "content" in payload else {}
        kind = payload.get("type")
        if kind == "content_block_delta":
            name = _GROWING_FIELDS.get(payload["delta"]["type"])
            return self._grow(self._blocks[payload["index"]], name, payload["delta"][name]) if name else {}
        if kind == "content_block_start":
            return self._open(payload["index"], payload["content_block"])
        if kind == "message_start":
            return self._start(payload["message"])
        if kind == "message_delta":
            self._count(payload.get("usage"))
            return self._stop(payload["delta"]) if payload["delta"].get("stop_reason") else {}
        if kind == "message_stop":
            self.ended = True
            return self._stop({})
        return {}

    def _start(self, message: dict[str, Any]) -> Delta:
        self._note_origin(message)
        self._count(message.get("usage"))
        opened = (self._open(index, block) for index, block in enumerate(message.get("content") or ()))
        visible: Delta = reduce(joined, opened, {})
        return visible

    def _count(self, usage: dict[str, Any] | None) -> None:
        self.receipt.update_usage({**(usage or {})})
        self.usage = read_messages_usage(self.receipt.usage)

    def _open(self, index: int, opening: dict[str, Any]) -> Delta:
        block = self._blocks[index] = _Block(opening)
        visible: Delta = {}
        if opening["type"] in ("text", "thinking"):
            for name in ("text", "thinking", "signature"):
                visible |= self._grow(block, name, opening.get(name))
        elif opening["type"] == "tool_use":
            pieces = block.pieces["partial_json"] = []
            self.drafts.append(CallDraft(as_text(opening["id"]), as_text(opening["name"]), pieces))
        return visible

    def _grow(self, block: _Block, name: str, piece: Any) -> Delta:
        if not (text := as_text(piece)):
            return {}
        block.pieces.setdefault(name, []).append(text)
        if name == "text":
            self.texts.setdefault("content", []).append(text)
            return {"content": text}
        if name != "signature":
            self._count_unstored(text)
        return {"reasoning_content": text} if name == "thinking" else {}

    def _stop(self, ending: dict[str, Any]) -> Delta:
        if self.finish_reason:
            return {}
        reason = ending.get("stop_reason")
        if reason == "schema_enforcement_failed":
            raise UpstreamError(f"stopped with the reason {reason!r}")
        self.finish_reason = _FINISH_REASONS.get(reason or "", "stop")
        self.stop_sequence = as_text(ending.get("stop_sequence")) or None
        self._keep_blocks()
        if reason != "refusal":
            return {}
        refusal = as_text((ending.get("stop_details") or {}).get("explanation")) or "The model declined to answer."
        self.texts["refusal"] = [refusal]
        return {"refusal": refusal}

    def _keep_blocks(self) -> None:
        offset = 0
        for block in self._blocks.values():
            kind = block.opening["type"]
            if text := block.whole("text"):
                self._parts.append(ReplyPart("text", start=offset, end=offset + len(text)))
                offset += len(text)
            elif kind == "thinking" and block.whole("signature"):  # unsigned, it would be refused
                signed = {"type": kind, "thinking": block.whole("thinking"), "signature": block.whole("signature")}
                self._parts.append(ReplyPart("reasoning", signed))
            elif kind == "redacted_thinking":
                self._parts.append(ReplyPart("reasoning", block.opening))
            elif kind == "tool_use":
                arguments = block.whole("partial_json") or json_text(block.opening.get("input"))
                self.whole_calls.append(Call.read(as_text(block.opening["id"]), block.opening["name"], arguments))
                self._parts.append(ReplyPart("call"))
