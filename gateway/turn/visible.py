"""The one message that the client sees of a turn's many steps."""

from typing import Any

from gateway.core.messages import Message
from gateway.core.reply import TEXT_FIELDS, Delta, with_separator


class VisibleReply:
    def __init__(self) -> None:
        self._texts: dict[str, list[str]] = {}
        self._between_steps = False
        self.has_early_calls = False
        """The client has been sent the beginning of a call, under an id of the gateway's."""

    @property
    def length(self) -> int:
        """Of its text so far."""
        return sum(map(len, self._texts.get("content", ())))

    @property
    def is_mid_thought(self) -> bool:
        """Its reasoning so far ends inside a line."""
        pieces = self._texts.get("reasoning_content")
        return bool(pieces and not pieces[-1].endswith("\n"))

    def next_step(self) -> None:
        self._between_steps = "content" in self._texts

    def add(self, deltas: list[Delta]) -> None:
        """Take deltas that are about to be sent. A step's first words are set apart from the last one's."""
        for delta in deltas:
            if self._between_steps and (text := delta.get("content")):
                self._between_steps = False
                delta["content"] = with_separator(text, self._texts["content"][-1])
            for name, value in delta.items():
                if name in TEXT_FIELDS:
                    self._texts.setdefault(name, []).append(value)
                elif name == "tool_calls":
                    self.has_early_calls = True

    def message(self, calls: list[dict[str, Any]]) -> Message:
        texts = {name: "".join(pieces) for name, pieces in self._texts.items()}
        message = {"role": "assistant", "content": None if calls or "refusal" in texts else "", **texts}
        return message | {"tool_calls": calls} if calls else message
