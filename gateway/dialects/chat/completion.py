"""A turn's events as one ordinary chat completion, whole or streamed."""

from typing import Any

import msgspec

from gateway.core.ask import Ask
from gateway.core.reply import Delta
from gateway.dialects import sse
from gateway.dialects.base import Ending, ReplyWriter, TurnFacts, details_of
from gateway.dialects.growing import rest_of
from gateway.errors import GatewayError
from gateway.events import Event, Output

_encode = msgspec.json.Encoder().encode


class Completion(ReplyWriter):
    def __init__(self, ask: Ask, facts: TurnFacts) -> None:
        self._ask = ask
        self._id = f"chatcmpl-{facts.id}"
        self._created = int(facts.created_at)
        self._logprobs: list[Any] = []
        self._sent_calls: dict[int, list[str]] = {}
        """The pieces of the arguments that went out early."""
        self._frame = b""
        """How every chunk begins. It is set with the first, which also carries the role."""

    def render(self, event: Event, model: str) -> bytes:
        if not isinstance(event, Output):
            if self._ask.stream and self._ask.options.events:
                return self._opening(model) + self._chunk({}, gateway=details_of(event))
            return b""
        if self._ask.stream:
            return self._opening(model) + b"".join(map(self._delta, event.deltas))
        for delta in event.deltas:
            if "logprobs" in delta:
                self._logprobs += delta["logprobs"].get("content") or ()
        return b""

    def fail(self, error: GatewayError, model: str) -> bytes:
        return sse.event(error.envelope())

    def keep_alive(self, model: str) -> bytes:
        return sse.KEEP_ALIVE

    def finish(self, ending: Ending, model: str) -> bytes:
        if self._ask.stream:
            return self._opening(model) + self._closing(ending)
        choice = {
            "index": 0,
            "message": {"refusal": None} | ending.message,
            "logprobs": {"content": self._logprobs, "refusal": None} if self._logprobs else None,
            "finish_reason": ending.reason,
        }
        head = {"id": self._id, "object": "chat.completion", "created": self._created, "model": model}
        return _encode(head | {"choices": [choice], "usage": ending.usage} | ending.ours_in_chat())

    def _opening(self, model: str) -> bytes:
        if self._frame:
            return b""
        head = {"id": self._id, "object": "chat.completion.chunk", "created": self._created, "model": model}
        self._frame = b"data: " + _encode(head)[:-1] + b","
        return self._chunk({"role": "assistant", "content": ""})

    def _delta(self, delta: Delta) -> bytes:
        if "tool_calls" in delta:
            for fragment in delta["tool_calls"]:
                self._sent_calls.setdefault(fragment["index"], []).append(fragment["function"]["arguments"])
            return b"".join(self._chunk({"tool_calls": [fragment]}) for fragment in delta["tool_calls"])
        if "logprobs" in delta:
            logprobs = {"content": None, "refusal": None} | delta["logprobs"]
            return self._chunk({name: value for name, value in delta.items() if name != "logprobs"}, logprobs=logprobs)
        return b'%b"choices":[{"index":0,"delta":%b,"finish_reason":null}]}\n\n' % (self._frame, _encode(delta))

    def _closing(self, ending: Ending) -> bytes:
        message = ending.message
        calls = enumerate(message.get("tool_calls") or ())
        chunks = [self._chunk({"tool_calls": [self._unsent(index, call)]}) for index, call in calls]
        last: Delta = {name: message[name] for name in ("annotations", "images") if name in message}
        chunks.append(self._chunk(last, ending.reason, **ending.ours_in_chat()))
        if self._ask.wants_streamed_usage:
            chunks.append(self._framed({"choices": [], "usage": ending.usage}))
        return b"".join([*chunks, sse.DONE])

    def _unsent(self, index: int, call: dict[str, Any]) -> dict[str, Any]:
        if index not in self._sent_calls:
            return {"index": index, **call}
        rest = rest_of(call["function"]["arguments"], "".join(self._sent_calls[index]))
        return {"index": index, "function": {"arguments": rest}}

    def _chunk(self, delta: Delta, finish_reason: str | None = None, logprobs: Any = None, **more: Any) -> bytes:
        choice = {"index": 0, "delta": delta, "finish_reason": finish_reason}
        if logprobs:
            choice["logprobs"] = logprobs
        return self._framed({"choices": [choice], **more})

    def _framed(self, fields: dict[str, Any]) -> bytes:
        return b"%b%b\n\n" % (self._frame, _encode(fields)[1:])
