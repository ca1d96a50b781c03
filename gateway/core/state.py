"""What a provider wants back of its own reply, beyond text and calls: sealed reasoning, and the order of the parts.

It is kept as an extra field of the assistant's message, so it goes only to the upstream that wrote it.
"""

from collections.abc import Iterator
from typing import Any, Literal

import msgspec
from msgspec import Struct

from gateway.core.messages import Message, text_of

PROVIDER_STATE = "provider_state"


class ReplyPart(Struct, omit_defaults=True):
    kind: Literal["reasoning", "text", "call"]
    data: dict[str, Any] = {}
    """For reasoning, the provider's own item. For text, the labels that it gave, such as a phase."""
    start: int = 0
    end: int = 0
    """For text, its place in the message's content."""


class ProviderState(Struct, omit_defaults=True):
    version: Literal[1]
    api: str
    parts: list[ReplyPart]
    tokens: int = 0
    """What the reasoning takes of the window. Sealed, it is far longer than that."""
    fresh: bool = False
    """The provider refused the reasoning of the messages before this one, so it is not sent again."""

    @classmethod
    def of(cls, message: Message) -> "ProviderState | None":
        """None also for one of a later version, or one that a client made up."""
        if PROVIDER_STATE not in message:
            return None
        try:
            return msgspec.convert(message[PROVIDER_STATE], cls)
        except msgspec.ValidationError:
            return None


def without_state(message: Message) -> Message:
    if PROVIDER_STATE not in message:
        return message
    return {name: value for name, value in message.items() if name != PROVIDER_STATE}


def first_with_valid_reasoning(messages: list[Message]) -> int:
    """The index from which reasoning may be sent back."""
    for index in reversed(range(len(messages))):
        if (state := ProviderState.of(messages[index])) and state.fresh:
            return index
    return 0


def laid_out(message: Message, api: str) -> Iterator[tuple[ReplyPart, Any]]:
    """An assistant's message in the order that it was written: each part, with its text or its call.

    The message has the last word. It may have lost calls or gained text since the state was noted.
    """
    state = ProviderState.of(message)
    parts = state.parts if state and state.api == api else []
    text, calls = text_of(message), iter(message.get("tool_calls") or ())
    texts = [part for part in parts if part.kind == "text"]
    if not texts or texts[-1].end != len(text):
        if text:
            reasoning = [part for part in parts if part.kind == "reasoning"]
            parts = [*reasoning, ReplyPart("text", end=len(text))]
        else:
            parts = [part for part in parts if part.kind != "text"]
    for part in parts:
        if part.kind == "reasoning":
            yield part, None
        elif part.kind == "text":
            yield part, text[part.start : part.end]
        elif call := next(calls, None):
            yield part, call
    for call in calls:
        yield ReplyPart("call"), call
