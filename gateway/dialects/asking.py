"""The part of reading a client's request that is the same in every API other than Chat."""

import hashlib
import re
from collections.abc import Collection, Iterable
from dataclasses import dataclass, field
from typing import Any

import msgspec
from msgspec import Raw

from gateway.core.ask import Ask, HostedTool
from gateway.core.messages import SYSTEM_ROLES, Message, one_system_message, text_of
from gateway.errors import BadRequestError

SEAL = "toolway.1."
"""Begins what we give a client in place of sealed reasoning. The turn's id follows."""

_LEGAL_NAME = re.compile("[A-Za-z0-9_-]{1,64}")
_PROVIDERS_FIELDS = (
    *("seed", "stop", "frequency_penalty", "presence_penalty", "repetition_penalty", "top_k", "min_p"),
    *("provider", "enable_thinking", "chat_template_kwargs"),
)
"""People add these to a request in any API, and they mean the same in Chat."""


@dataclass
class Translation:
    """A request that is being put into Chat's words."""

    fields: dict[str, Any] = field(default_factory=dict)
    tools: list[dict[str, Any]] = field(default_factory=list)
    hosted: list[HostedTool] = field(default_factory=list)
    ignored: list[str] = field(default_factory=list)

    def add(self, **fields: Any) -> None:
        for name, value in fields.items():
            if value is not None:
                self.fields[name] = value

    def add_function(self, name: str, description: str | None, parameters: Any, strict: bool | None = None) -> None:
        function: dict[str, Any] = {"name": name}
        if description:
            function["description"] = description
        if parameters:
            function["parameters"] = parameters
        if strict:
            function["strict"] = strict
        self.tools.append({"type": "function", "function": function})

    def add_unknown(self, ask: Ask, known: Collection[str]) -> None:
        """A field of one API would be refused by another, so those that we do not know are only named."""
        for name in ask.fields:
            if name in known or not (value := ask.get(name)):
                continue
            if name in _PROVIDERS_FIELDS:
                self.fields[name] = value
            else:
                self.ignored.append(name[:100])

    def choose(self, name: str) -> None:
        self.fields["tool_choice"] = named(name)

    def force(self, label: str) -> str:
        """Insist on a hosted tool, and return the name of the tool of ours that serves it."""
        for index, hosted in enumerate(self.hosted):
            if hosted.label == label:
                self.hosted[index] = msgspec.structs.replace(hosted, is_forced=True)
                return hosted.tools[0]
        problem = f"tool_choice forces {label[:100]!r}, which is not among the tools, or is one that cannot be served."
        raise BadRequestError(problem, param="tool_choice", code="invalid_value")

    def as_ask(self, given: Ask, messages: list[Message], **more: Any) -> Ask:
        fields = self.fields | {"messages": messages} | ({"tools": self.tools} if self.tools else {})
        return msgspec.structs.replace(
            given,
            fields={name: Raw(msgspec.json.encode(value)) for name, value in fields.items()},
            is_raw=False,
            has_tools=bool(self.tools),
            max_tokens=fields.get("max_tokens"),
            parallel_tool_calls=fields.get("parallel_tool_calls"),
            hosted=self.hosted,
            ignored=list(dict.fromkeys(self.ignored)),
            **more,
        )


def named(name: str) -> dict[str, Any]:
    return {"type": "function", "function": {"name": name}}


def function_call(call_id: str, name: str, arguments: Any) -> dict[str, Any]:
    text = arguments if isinstance(arguments, str) else msgspec.json.encode(arguments).decode()
    return {"id": call_id, "type": "function", "function": {"name": name, "arguments": text}}


def legal_name(name: str) -> str:
    """A name that every provider takes for a tool. It is the same in every request."""
    if _LEGAL_NAME.fullmatch(name):
        return name
    return f"{re.sub('[^A-Za-z0-9_-]', '_', name[:55])}_{hashlib.sha256(name.encode()).hexdigest()[:8]}"


def as_content(parts: list[dict[str, Any]]) -> str | list[dict[str, Any]]:
    """Text alone becomes a string, which is the one form that every provider takes."""
    if all(part["type"] == "text" for part in parts):
        return "\n\n".join(part["text"] for part in parts)
    return parts


def system_first(messages: Iterable[Message]) -> Message | None:
    """All the instructions among the messages, as one `system` message."""
    return one_system_message(text_of(message) for message in messages if message["role"] in SYSTEM_ROLES)


def invalid(param: str, problem: str) -> BadRequestError:
    return BadRequestError(f"{param} {problem}.", param=param, code="invalid_value")
