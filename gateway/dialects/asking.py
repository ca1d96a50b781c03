"""The part of reading a client's request that is the same in every API other than Chat."""

import hashlib
import re
from collections.abc import Collection, Set
from typing import Any

import msgspec
from msgspec import Raw, Struct

from gateway.core.ask import Ask, HostedTool
from gateway.core.encoding import text_or_json
from gateway.core.messages import SYSTEM_ROLES, Message, call_ids, one_system_message, parts_of, role_of, text_of
from gateway.core.transcript import leading_instructions, order_with_results_first
from gateway.dialects.parts import Part, as_content, text_part
from gateway.errors import BadRequestError

SEAL = "toolway.1."
"""Begins what we give a client in place of sealed reasoning. The turn's id follows."""

_encode = msgspec.json.Encoder().encode
_LEGAL_NAME = re.compile("[A-Za-z0-9_-]{1,64}")
_PROVIDERS_FIELDS = (
    *("seed", "stop", "frequency_penalty", "presence_penalty", "repetition_penalty", "top_k", "min_p"),
    *("provider", "enable_thinking", "chat_template_kwargs"),
)
"""People add these to a request in any API, and they mean the same in Chat."""


class Translation(Struct):
    """A request that is being put into Chat's words."""

    fields: dict[str, Any] = {}
    tools: dict[str, dict[str, Any]] = {}
    """By name."""
    hosted: list[HostedTool] = []
    ignored: list[str] = []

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
        self.tools[name] = {"type": "function", "function": function}

    def hide(self, names: Collection[str]) -> None:
        """Take tools out of the offer: the client's by their names, and hosted ones by their labels."""
        if not names:
            return
        self.tools = {name: tool for name, tool in self.tools.items() if name not in names}
        self.hosted = [each for each in self.hosted if each.label not in names]

    def add_unknown(self, ask: Ask, known: Set[str]) -> None:
        """A field of one API would be refused by another, so those that we do not know are only named."""
        if ask.fields.keys() <= known:
            return
        for name in ask.fields:
            if name in known or not (value := ask.get(name)):
                continue
            if name in _PROVIDERS_FIELDS:
                self.fields[name] = value
            else:
                self.ignored.append(name[:100])

    def choose(self, name: str) -> None:
        self.fields["tool_choice"] = _named(name)

    def allow(self, names: list[str], mode: str) -> None:
        allowed = {"mode": mode, "tools": list(map(_named, names))}
        self.fields["tool_choice"] = {"type": "allowed_tools", "allowed_tools": allowed}

    def force(self, label: str) -> str:
        """Insist on a hosted tool, and return the name of the tool of ours that serves it."""
        for index, hosted in enumerate(self.hosted):
            if hosted.label == label:
                self.hosted[index] = msgspec.structs.replace(hosted, is_forced=True)
                return hosted.tools[0]
        problem = f"tool_choice forces {label[:100]!r}, which is not among the tools, or is one that cannot be served."
        raise BadRequestError(problem, param="tool_choice", code="invalid_value")

    def as_ask(self, given: Ask, messages: list[Message], **more: Any) -> Ask:
        fields = self.fields | {"messages": messages}
        if self.tools:
            fields["tools"] = list(self.tools.values())
        return msgspec.structs.replace(
            given,
            fields={name: Raw(_encode(value)) for name, value in fields.items()},
            is_raw=False,
            has_tools=bool(self.tools),
            max_tokens=fields.get("max_tokens"),
            parallel_tool_calls=fields.get("parallel_tool_calls"),
            hosted=self.hosted,
            ignored=list(dict.fromkeys(self.ignored)),
            **more,
        )


def _named(name: str) -> dict[str, Any]:
    return {"type": "function", "function": {"name": name}}


def function_call(call_id: str, name: str, arguments: Any) -> dict[str, Any]:
    return {"id": call_id, "type": "function", "function": {"name": name, "arguments": text_or_json(arguments)}}


def assistant_message(text: str, calls: list[dict[str, Any]]) -> Message:
    if calls:
        return {"role": "assistant", "content": text or None, "tool_calls": calls}
    return {"role": "assistant", "content": text}


def legal_name(name: str) -> str:
    """A name that every provider takes for a tool. It is the same in every request."""
    if _LEGAL_NAME.fullmatch(name):
        return name
    return f"{re.sub('[^A-Za-z0-9_-]', '_', name[:55])}_{hashlib.sha256(name.encode()).hexdigest()[:8]}"


def in_order(messages: list[Message]) -> dict[int, Message]:
    """The messages as a model takes them, each under its given index.

    The opening instructions are one message. A call has one result, which follows it at once.
    """
    count = leading_instructions(messages)
    ordered = {}
    if count and (system := one_system_message(map(text_of, messages[:count]))):
        ordered[0] = system
    rest = {
        index: message
        for index, message in enumerate(messages[count:], count)
        if message["role"] not in SYSTEM_ROLES or text_of(message).strip()
    }
    if "tool" not in map(role_of, messages):
        return ordered | rest
    rest = _with_one_result_each(rest)
    indexes = list(rest)
    for place in order_with_results_first(list(rest.values())):
        ordered[indexes[place]] = rest[indexes[place]]
    return ordered


def _with_one_result_each(messages: dict[int, Message]) -> dict[int, Message]:
    """A call that runs on can report several times. What the model has not yet seen joins the first result, and
    what comes later stays in its place, for the sake of the provider's cache."""
    kept: dict[int, Message] = {}
    answered: dict[str, int] = {}
    last_reply = -1
    for index, message in messages.items():
        if message["role"] == "assistant":
            last_reply = index
            for call_id in call_ids(message):
                answered.pop(call_id, None)
        elif message["role"] == "tool":
            call_id = message["tool_call_id"]
            first = answered.setdefault(call_id, index)
            if first < last_reply:
                message = tool_output(f"the call {call_id}", parts_of(message))
            elif first < index:
                kept[first] = kept[first] | {"content": as_content(parts_of(kept[first]) + parts_of(message))}
                continue
        kept[index] = message
    return kept


def tool_output(source: str, parts: list[Part]) -> Message:
    """Output that no call is waiting for."""
    label = text_part(f"[This is output of {source[:100]}, and is not from the user.]")
    return {"role": "user", "content": as_content([label, *parts])}


def invalid(param: str, problem: str) -> BadRequestError:
    return BadRequestError(f"{param} {problem}.", param=param, code="invalid_value")
