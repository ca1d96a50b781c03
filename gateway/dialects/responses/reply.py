"""Reading a response, from its events or whole. Items that the provider ran itself are no calls of ours."""

from dataclasses import dataclass, field
from typing import Any

from gateway.core.calls import Call
from gateway.core.encoding import text_or_json
from gateway.core.reply import Delta
from gateway.core.state import ReplyPart
from gateway.dialects.costs import read_responses_usage
from gateway.dialects.faults import error_in, with_status_of_its_kind
from gateway.dialects.growing import CallDraft
from gateway.dialects.reading import IncomingReply, as_text, joined
from gateway.errors import UpstreamError

_FIELD_OF_DELTA = {
    "response.output_text.delta": "content",
    "response.refusal.delta": "refusal",
    "response.reasoning_summary_text.delta": "reasoning_content",
    "response.reasoning_text.delta": "reasoning_content",
}
_ARGUMENT_DELTAS = ("response.function_call_arguments.delta", "response.custom_tool_call_input.delta")
_ENDINGS = ("response.completed", "response.incomplete")
_PARAGRAPH = "\n\n"


@dataclass
class _Output:
    """One item of the response's output."""

    shown: dict[str, list[str]] = field(default_factory=dict)
    """The pieces that the client has been given, by field."""
    item: dict[str, Any] | None = None
    """Set once it is done."""


class ResponsesReply(IncomingReply):
    api = "responses"
    _expected = "a response"

    def __init__(self) -> None:
        super().__init__()
        self._outputs: dict[Any, _Output] = {}
        self._drafts_by_key: dict[Any, CallDraft] = {}
        self._begun: set[str] = set()
        """The fields that have had text."""

    def _read(self, payload: Any) -> Delta:
        if error := error_in(payload):
            raise with_status_of_its_kind(error)
        if (payload.get("response") or payload).get("status") in ("failed", "cancelled"):
            raise UpstreamError("gave up on its response")
        if self._is_whole:
            return self._finish(payload) if "output" in payload else {}
        kind = payload.get("type")
        if kind in _FIELD_OF_DELTA:
            return self._show(self._output_of(payload), _FIELD_OF_DELTA[kind], as_text(payload["delta"]))
        if kind == "response.reasoning_summary_part.added" and payload.get("summary_index"):
            return self._show(self._output_of(payload), "reasoning_content", _PARAGRAPH)
        if kind == "response.output_item.done":
            self._end_call(payload, payload["item"])
            return self._close(self._output_of(payload), payload["item"])
        if kind in _ENDINGS:
            return self._finish(payload["response"])
        if kind == "response.created":
            self._note_origin(payload["response"])
        elif kind in _ARGUMENT_DELTAS:
            self._count_unstored(as_text(payload["delta"]))
            if draft := self._drafts_by_key.get(_key_of(payload)):
                draft.pieces.append(as_text(payload["delta"]))
        elif kind == "response.output_item.added":
            self._begin_call(payload, payload.get("item") or {})
        return {}

    def _begin_call(self, event: dict[str, Any], item: dict[str, Any]) -> None:
        if item.get("type") == "custom_tool_call":
            self.drafts.append(CallDraft())  # it has a place among the calls, and no arguments to pass on
        elif item.get("type") == "function_call":
            draft = CallDraft(as_text(item.get("call_id")), as_text(item.get("name")))
            self._drafts_by_key[_key_of(event)] = draft
            self.drafts.append(draft)

    def _end_call(self, event: dict[str, Any], item: dict[str, Any]) -> None:
        """Some servers give a call's name, or its arguments, only once it is done."""
        draft = self._drafts_by_key.get(_key_of(event))
        if draft:
            draft.name = draft.name or as_text(item.get("name"))
            if not draft.pieces and isinstance(item.get("arguments"), str):
                draft.pieces.append(item["arguments"])

    def _output_of(self, event: dict[str, Any]) -> _Output:
        key = _key_of(event)
        if key not in self._outputs:
            self._outputs[key] = _Output()
        return self._outputs[key]

    def _show(self, output: _Output, name: str, text: str) -> Delta:
        """One item's text is set apart from the last one's."""
        if not text:
            return {}
        follows_another = name in self._begun and name not in output.shown
        self._begun.add(name)
        output.shown.setdefault(name, []).append(text)
        self._count_unstored(text)
        return {name: _PARAGRAPH + text if follows_another else text}

    def _close(self, output: _Output, item: dict[str, Any]) -> Delta:
        """The finished item may hold text that no delta did."""
        output.item = item
        visible: Delta = {}
        for name, whole in _texts_in(item).items():
            so_far = "".join(output.shown.get(name, ()))
            if whole.startswith(so_far):
                visible |= self._show(output, name, whole[len(so_far) :])
        return visible

    def _finish(self, response: dict[str, Any]) -> Delta:
        self._note_origin(response)
        self.usage = read_responses_usage(response.get("usage") or {})
        self.receipt.usage = response.get("usage") or {}
        visible: Delta = {}
        if not any(output.item for output in self._outputs.values()):  # whole, or a stream that closed no item
            for index, item in enumerate(response.get("output") or ()):
                output = self._outputs.get(item.get("id")) or self._outputs.setdefault(index, _Output())
                visible = joined(visible, self._close(output, item))
        for output in self._outputs.values():
            self._keep(output)
        self.receipt.count_searches([output.item for output in self._outputs.values()])
        reason = (response.get("incomplete_details") or {}).get("reason")
        if reason or response.get("status") == "incomplete":
            self.finish_reason = "content_filter" if reason == "content_filter" else "length"
        else:
            self.finish_reason = "tool_calls" if self.whole_calls else "stop"
        self.ended = True
        return visible

    def _keep(self, output: _Output) -> None:
        item = output.item or {"type": "message"}
        if item["type"] == "message":
            streamed = {name: "".join(pieces) for name, pieces in output.shown.items()}
            self._keep_message(item, _texts_in(item) if output.item else streamed)
        elif item["type"] == "reasoning":
            if item.get("encrypted_content") or item.get("content"):  # a bare id means nothing where none is stored
                self._parts.append(ReplyPart("reasoning", item))
        elif item["type"] in ("function_call", "custom_tool_call"):
            self.whole_calls.append(_call_of(item))
            self._parts.append(ReplyPart("call"))

    def _keep_message(self, item: dict[str, Any], texts: dict[str, str]) -> None:
        if refusal := texts.get("refusal"):
            self.texts.setdefault("refusal", []).append(refusal)
        if not (text := texts.get("content")):
            return
        pieces = self.texts.setdefault("content", [])
        if pieces:
            pieces.append(_PARAGRAPH)
        start = sum(map(len, pieces))
        pieces.append(text)
        labels = ("phase", "id") if any(part.kind == "reasoning" for part in self._parts) else ("phase",)
        self._parts.append(
            ReplyPart("text", {name: item[name] for name in labels if item.get(name)}, start, start + len(text))
        )
        if citations := _citations_in(item, start):
            self.extras.setdefault("annotations", []).extend(citations)


def _key_of(event: dict[str, Any]) -> Any:
    key = event.get("output_index")
    if key is None:  # llama.cpp gives only ids
        key = event.get("item_id") or (event.get("item") or {}).get("id")
    return key


def _texts_in(item: dict[str, Any]) -> dict[str, str]:
    content = item.get("content") or ()
    if item["type"] == "reasoning":
        return {"reasoning_content": _PARAGRAPH.join(part["text"] for part in item.get("summary") or content)}
    if item["type"] != "message":
        return {}
    return {
        "content": "".join(as_text(part.get("text")) for part in content),
        "refusal": "".join(as_text(part.get("refusal")) for part in content),
    }


def _call_of(item: dict[str, Any]) -> Call:
    call_id = as_text(item.get("call_id") or item.get("id"))
    name = as_text(item["name"])
    if item["type"] == "custom_tool_call":
        return Call(call_id, name, as_text(item["input"]), None, is_custom=True)
    text = text_or_json(item.get("arguments"))
    if item.get("status") == "incomplete":
        return Call(call_id, name, text, None)
    return Call.read(call_id, name, text)


def _citations_in(item: dict[str, Any], offset: int) -> list[dict[str, Any]]:
    """Chat has a place only for those of web pages."""
    notes = [note for part in item.get("content") or () for note in part.get("annotations") or ()]
    return [
        {
            "type": "url_citation",
            "url_citation": {
                "url": note["url"],
                "title": note.get("title") or "",
                "start_index": (note.get("start_index") or 0) + offset,
                "end_index": (note.get("end_index") or 0) + offset,
            },
        }
        for note in notes
        if note.get("type") == "url_citation"
    ]
