"""Reading a chat completion, as providers really send it.

What a provider may send, and what the gateway then does:

- Calls whose `index`, `id` or `name` is missing, repeated or changes midway: joins the fragments into the calls that
  were meant.
- Empty or duplicate call ids: mints ids of nine letters and digits.
- Arguments that are empty, an object, or encoded twice: reads them, and replays them as a JSON string.
- A bare line break in an argument, or gpt-oss's channel marker after a tool's name: runs the call.
- Arguments that are cut off or are not JSON: never repairs or runs the call. The model gets an error that quotes them.
- A call to `multi_tool_use.parallel`: expands it into its calls, and checks each.
- Calls with the finish reason `stop`: runs the calls.
- Reasoning, signatures and other extra fields: stores them, and replays them only to the upstream that wrote them.
- Usage on any chunk, or on none: takes each step's last value, or estimates it.
- Comments, CRLF, chunks with no choices, `content` as parts, characters split between chunks: reads them, and sends
  well-formed chunks.
- A stream labelled `application/json`, or a whole reply labelled as a stream: reads it once it has all arrived.
- An error under status 200, or in the middle of a stream: reports it in OpenAI's envelope, and runs none of that step's
  calls.
- A stream that ends with neither a finish reason nor `[DONE]`: treats it as an error, in standard mode too. Either
  ending alone is enough.
"""

from typing import Any

from gateway.core.calls import Call
from gateway.core.reply import TEXT_FIELDS, Delta
from gateway.core.tokens import reported_usage
from gateway.dialects.chat.calls import CallCollector, merge
from gateway.dialects.faults import error_in
from gateway.dialects.reading import IncomingReply
from gateway.errors import UpstreamError

_CUT_SHORT = {
    **dict.fromkeys(("length", "max_tokens", "model_length", "model_context_window_exceeded"), "length"),
    **dict.fromkeys(("content_filter", "content_filtered", "guardrail_intervened", "refusal"), "content_filter"),
    **dict.fromkeys(("safety", "sensitive", "recitation", "prohibited_content", "blocklist", "spii"), "content_filter"),
}
_FAILED = ("error", "abort", "insufficient_system_resource", "malformed_function_call")
"""How the finish reasons end that mean a failure."""


class ChatReply(IncomingReply):
    api = "chat"
    _expected = "a chat completion"
    _collector: CallCollector | None = None
    """Made for the first call."""
    _had_delta = False

    def __init__(self, *, first_of_several: bool = False) -> None:
        """Unless several choices were asked for, all are parts of one: some proxies give each block its own index."""
        super().__init__()
        self._details: dict[tuple[Any, Any], dict[str, Any]] = {}
        self._first_of_several = first_of_several

    def calls_as_given(self) -> list[Call]:
        if self._collector:
            return self._collector.finish() + self.whole_calls
        return self.whole_calls

    def cut_at(self, sequence: str, text: str) -> None:
        super().cut_at(sequence, text)
        self._collector = None

    def is_complete(self, *, had_done_marker: bool) -> bool:
        return had_done_marker or bool(self.finish_reason)

    @property
    def has_output(self) -> bool:
        return bool(self._collector) or super().has_output

    def _read(self, payload: Any) -> Delta:
        if error := error_in(payload):
            raise error
        if not self.model:
            self._note_origin(payload)
        visible: Delta = {}
        for choice in payload.get("choices") or ():
            if not (self._first_of_several and choice.get("index")):
                self._choice(choice, visible)
        if usage := payload.get("usage") or ("x_groq" in payload and (payload["x_groq"] or {}).get("usage")):
            self._count(usage)
            self.receipt.service_tier = payload.get("service_tier") or self.receipt.service_tier
        return visible

    def _count(self, given: Any) -> None:
        if usage := reported_usage(given):
            self.usage = self.receipt.usage = usage

    def _choice(self, choice: dict[str, Any], visible: Delta) -> None:
        if "error" in choice and (error := error_in({"error": choice["error"]})):
            raise error
        if choice.get("finish_reason"):
            self._finish(choice)
        fields = choice.get("delta")
        whole = "message" in choice and (self._is_whole or not fields)
        if whole:
            fields = self._news_in(choice["message"] or {})
        elif fields:
            self._had_delta = True
        else:
            fields = {}
        for name, value in fields.items():
            if name in TEXT_FIELDS and isinstance(value, str):
                self._text(name, value, visible)
            elif value and name not in ("role", "index"):
                self._structure(name, value, visible, whole)
        logprobs = choice.get("logprobs")
        if logprobs and visible and isinstance(logprobs, dict):
            visible["logprobs"] = logprobs

    def _finish(self, choice: dict[str, Any]) -> None:
        reason = choice["finish_reason"].lower()
        if reason.endswith(_FAILED):
            raise UpstreamError(f"stopped with the finish reason {reason!r}")
        was_cut_short = self.finish_reason and self.cut_short  # a `stop` on the usage chunk does not undo a `length`
        if reason != "null" and not was_cut_short:
            self.finish_reason = _CUT_SHORT.get(reason, reason)
        if "usage" in choice:  # Kimi's place for it
            self._count(choice["usage"])
        matched = choice.get("stop_reason") or choice.get("matched_stop")  # vLLM's, and SGLang's
        if isinstance(matched, str) and reason == "stop":
            self.stop_sequence = matched

    def _news_in(self, message: dict[str, Any]) -> dict[str, Any]:
        """A stream may end with the whole message, which can hold what no delta did."""
        if self._is_whole and not self.finish_reason:
            self.finish_reason = "stop"
        if not self._had_delta:
            return message
        had = {"tool_calls": self._collector, **self.texts, **self.extras}
        return {name: value for name, value in message.items() if not had.get(name)}

    def _text(self, name: str, text: str, visible: Delta) -> None:
        if text:
            self.texts.setdefault(name, []).append(text)
            visible[name] = visible.get(name, "") + text
        elif name == "reasoning_content":  # DeepSeek wants it back even where it is empty
            self.texts.setdefault(name, [])

    def _structure(self, name: str, value: Any, visible: Delta, whole: bool) -> None:
        if name == "tool_calls":
            self._collector = self._collector or CallCollector(self.drafts)
            for position, fragment in enumerate(value):
                self._collector.feed(fragment | {"index": position} if whole else fragment)
        elif name == "content":
            for part in value if isinstance(value, list) else [value]:
                self._part({"text": part} if isinstance(part, str) else part, visible)
        elif name == "reasoning_details":
            visible[name] = [self._detail(fragment, position, whole) for position, fragment in enumerate(value)]
            self.extras[name] = list(self._details.values())
        elif isinstance(value, str) and name.startswith(("reasoning", "thinking")):
            self.extras[name] = self.extras.get(name, "") + value
        else:
            merge(self.extras, {name: value})

    def _part(self, part: dict[str, Any], visible: Delta) -> None:
        if part.get("type") == "thinking":  # shown as reasoning, but not replayed: Mistral refuses that field
            thought = part["thinking"]
            text = thought if isinstance(thought, str) else "".join(piece.get("text", "") for piece in thought)
            visible["reasoning_content"] = visible.get("reasoning_content", "") + text
        else:
            self._text("content", part.get("text") or "", visible)
            self._text("refusal", part.get("refusal") or "", visible)

    def _detail(self, fragment: dict[str, Any], position: int, whole: bool) -> dict[str, Any]:
        """Fragments of one type and index are one detail, in which only the text grows."""
        index = fragment.get("index") or 0
        detail = self._details.setdefault((fragment.get("type"), position if whole else index), {})
        for name, value in fragment.items():
            if name in ("text", "summary") and isinstance(value, str):
                detail[name] = detail.get(name, "") + value
            elif value is not None and (value != "" or name not in detail):
                detail[name] = value
        return fragment if whole else fragment | {"index": index}
