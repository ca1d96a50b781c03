"""A model's call of a tool, and how its name and arguments are read."""

import hashlib
import secrets
import string
from dataclasses import dataclass, field
from typing import Any

import msgspec

from gateway.core.decoding import nests_deeper, repaired
from gateway.core.encoding import json_text

_MAX_ARGUMENT_DEPTH = 128
_ID_CHARACTERS = ((string.ascii_letters + string.digits) * 5)[:256].encode()  # one for each value of a byte


def mint_id(length: int = 9) -> str:
    """Nine letters and digits are the one shape of call id that both Mistral and OpenAI accept."""
    return secrets.token_bytes(length).translate(_ID_CHARACTERS).decode()


def short_id(text: str) -> str:
    """A call id of that shape, which is always the same for this text."""
    return hashlib.sha256(text.encode()).hexdigest()[:9]


@dataclass(slots=True)
class Call:
    id: str
    name: str
    text: str
    """The arguments as the model wrote them."""
    arguments: dict[str, Any] | None
    """None where the text is not a JSON object. Such a call is never repaired, and never runs."""
    extras: dict[str, Any] = field(default_factory=dict)
    """Keys that only the provider understands, such as a thought signature."""
    replaced_id: str | None = None
    """The provider's id, where that was empty or taken."""
    is_custom: bool = False
    """It calls a client's `custom` tool, whose input is free text."""

    @classmethod
    def read(cls, call_id: str, name: str, text: str, extras: dict[str, Any] | None = None) -> "Call":
        name = name.partition("<|")[0].strip()  # gpt-oss can leak its channel marker: `search<|channel|>commentary`
        arguments = read_arguments(text)
        if arguments is None:
            text = _as_meant(text)
            arguments = read_arguments(text)
        return cls(call_id, name or "unnamed", text, arguments, extras or {})

    def unwrapped(self) -> list["Call"]:
        """OpenAI's models sometimes leak the wrapper that they use for parallel calls."""
        if self.name != "multi_tool_use.parallel" or not self.arguments:
            return [self]
        uses = self.arguments.get("tool_uses")
        if not uses or not isinstance(uses, list) or not all(isinstance(use, dict) for use in uses):
            return [self]
        calls = []
        for use in uses:
            name = str(use.get("recipient_name") or "").removeprefix("functions.").removeprefix("tools.")
            calls.append(Call.read("", name, json_text(use.get("parameters"))))
        calls[0].id = self.id
        calls[0].extras = self.extras
        return calls

    def for_client(self, call_id: str) -> dict[str, Any]:
        if self.is_custom:
            return {"id": call_id, "type": "custom", "custom": {"name": self.name, "input": self.text}}
        return {"id": call_id, "type": "function", "function": {"name": self.name, "arguments": self.text}}

    def for_model(self) -> dict[str, Any]:
        """The call as it goes back to the model. Some servers fail on any transcript that holds broken arguments."""
        if self.is_custom:
            return self.for_client(self.id)
        text = self.text if self.arguments is not None else "{}"
        function = {"name": self.name, "arguments": text, **self.extras.get("function", {})}
        return {"id": self.id, "type": "function", **self.extras, "function": function}


def read_arguments(text: str) -> dict[str, Any] | None:
    value = _decode(text)
    return value if isinstance(value, dict) else None


def _as_meant(text: str) -> str:
    """For arguments that are not a strict JSON object. Where their meaning is in doubt, they stay as they are."""
    if text.lstrip().startswith('"') and isinstance(inner := _decode(text), str):  # encoded twice
        text = inner
    if text.strip() in ("", "null"):
        return "{}"
    if read_arguments(text) is not None:
        return text
    strict = repaired(text)
    return text if read_arguments(strict) is None else strict


def _decode(text: str) -> Any:
    try:
        return None if nests_deeper(text.encode(), _MAX_ARGUMENT_DEPTH) else msgspec.json.decode(text)
    except ValueError:
        return None
