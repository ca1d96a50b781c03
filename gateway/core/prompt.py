"""What the gateway asks of a model, before it is put into a provider's API."""

from collections.abc import Mapping
from typing import Any

from msgspec import Raw, Struct, field

from gateway.core.messages import Message

_LIMITS_ON_LENGTH = ("max_tokens", "max_completion_tokens")


class Prompt(Struct, frozen=True):
    messages: list[Message]
    fields: Mapping[str, Any] = field(default_factory=dict)
    """The other fields, such as `temperature`. A client's are still `Raw`."""
    tools: list[Raw] = field(default_factory=list)
    tool_choice: Any = None
    stream: bool = False
    tokens: int = 0
    """Our estimate of the messages and tools."""
    is_one_off: bool = False
    """No later request will begin with these messages, so they are not worth a place in the provider's cache."""
    own_fields: Mapping[str, Mapping[str, Any]] = field(default_factory=dict)
    """By API: fields that the client gave in that API's own words. They have the last word, and None takes one out."""

    @property
    def concerns_tools(self) -> bool:
        return bool(self.tools) or any(message["role"] == "tool" for message in self.messages)


def with_defaults(defaults: Mapping[str, Any], fields: Mapping[str, Any]) -> dict[str, Any]:
    """The fields, and the defaults for those that are absent. A limit on length counts under either of its names."""
    if defaults and not fields.keys().isdisjoint(_LIMITS_ON_LENGTH):
        defaults = {name: value for name, value in defaults.items() if name not in _LIMITS_ON_LENGTH}
    return {**defaults, **fields}
