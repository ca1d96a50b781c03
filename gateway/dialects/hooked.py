"""A request's transcript in Chat's shape, for a hook to change, and then in its own API's again.

Unlike a translation it loses nothing, so a relay stays one. What Chat has no word for rides along under `native`.
"""

from collections.abc import Callable
from typing import Any, NamedTuple

import msgspec

from gateway.core.encoding import json_text
from gateway.core.messages import SYSTEM_ROLES, Message, text_of
from gateway.dialects.cures import without

Fields = dict[str, Any]

_NATIVE = "native"
_TEXT_PARTS = ("input_text", "output_text")
_INPUT_OF_CALL = {"function_call": "arguments", "custom_tool_call": "input"}
_RESULTS = ("function_call_output", "custom_tool_call_output")


class Shape(NamedTuple):
    fields: tuple[str, ...]
    """Those of the body that hold the transcript."""
    read: Callable[[Fields], list[Message]]
    write: Callable[[list[Message]], Fields]


def shape_at(path: str) -> Shape | None:
    """None where a request to this path of a provider's has no transcript."""
    path = path.rstrip("/")
    if path.endswith("/chat/completions"):
        return Shape(("messages",), lambda fields: fields["messages"], lambda messages: {"messages": messages})
    if path.endswith(("/messages", "/messages/count_tokens")) and "/threads/" not in path:
        return Shape(("system", "messages"), _read_messages, _write_messages)
    if path.endswith(("/responses", "/responses/compact", "/responses/input_tokens")):
        return Shape(("instructions", "input"), _read_responses, _write_responses)
    return None


def _message(role: str, content: Any, **native: Any) -> Message:
    """A lone text part becomes a string, as most hooks expect."""
    if isinstance(content, list) and len(content) == 1 and content[0].get("type") == "text":
        native["part"] = without(content[0], "text")
        content = content[0]["text"]
    return {"role": role, "content": content, _NATIVE: native}


def _content(message: Message) -> Any:
    content = message.get("content")
    part = _native(message).get("part")
    if part and content and isinstance(content, str):
        return [part | {"text": content}]
    return content


def _parts(message: Message) -> list[Fields]:
    content = _content(message)
    if content and isinstance(content, str):
        return [{"type": "text", "text": content}]
    return list(content or ())


def _call(call_id: str, name: str, arguments: str, **native: Any) -> Fields:
    return {"id": call_id, "type": "function", "function": {"name": name, "arguments": arguments}, _NATIVE: native}


def _native(value: Fields) -> Fields:
    return value.get(_NATIVE) or {}


# Messages


def _read_messages(fields: Fields) -> list[Message]:
    messages = [_message("system", fields["system"])] if fields.get("system") else []
    for given in fields["messages"]:
        rest = without(given, "role", "content")
        if isinstance(given["content"], str):
            messages.append(_message(given["role"], given["content"], rest=rest))
            continue
        blocks = []
        calls = []
        for index, block in enumerate(given["content"]):
            if block["type"] == "tool_result":
                result = _message("tool", block.get("content") or "", rest=without(block, "tool_use_id", "content"))
                messages.append(result | {"tool_call_id": block["tool_use_id"]})
            elif block["type"] == "tool_use":
                arguments = json_text(block["input"])
                others = without(block, "id", "name", "input")
                calls.append(_call(block["id"], block["name"], arguments, rest=others, index=index))
            else:
                blocks.append(block)
        if calls:
            messages.append(_message(given["role"], blocks or "", rest=rest) | {"tool_calls": calls})
        elif blocks:
            messages.append(_message(given["role"], blocks, rest=rest))
    return messages


def _write_messages(messages: list[Message]) -> Fields:
    system: list[Message] = []
    written: list[Fields] = []
    follows_result = False
    for message in messages:
        role = message["role"]
        rest = _native(message).get("rest", {})
        if role in SYSTEM_ROLES and not written:
            system.append(message)
        elif role == "tool":
            if not follows_result:
                written.append({"role": "user", "content": []})
            result = {"type": "tool_result", "tool_use_id": message["tool_call_id"], "content": _content(message)}
            written[-1]["content"].append(rest | result)
        elif role == "user" and follows_result:
            written[-1] |= rest
            written[-1]["content"] += _parts(message)
        else:
            written.append(rest | {"role": role, "content": _blocks(message)})
        follows_result = role == "tool"
    if len(system) == 1 and _native(system[0]):
        return {"system": _content(system[0]), "messages": written}
    if system:
        return {"system": [part for each in system for part in _parts(each)], "messages": written}
    return {"messages": written}


def _blocks(message: Message) -> Any:
    """Each call goes back to its place, since thinking must be sent back in its order."""
    if _native(message) and not message.get("tool_calls"):
        return _content(message)
    blocks = _parts(message)
    for call in message.get("tool_calls") or ():
        function = call["function"]
        use = {"type": "tool_use", "id": call["id"], "name": function["name"]}
        use["input"] = msgspec.json.decode(function["arguments"])
        blocks.insert(_native(call).get("index", len(blocks)), _native(call).get("rest", {}) | use)
    return blocks


# Responses


def _read_responses(fields: Fields) -> list[Message]:
    messages = [_message("system", fields["instructions"], is_instructions=True)] if fields.get("instructions") else []
    items = fields.get("input") or []
    if isinstance(items, str):
        items = [{"role": "user", "content": items}]
    return messages + [_read_item(item) for item in items]


def _read_item(item: Fields) -> Message:
    kind = item.get("type")
    if kind in _INPUT_OF_CALL:
        rest = without(item, "call_id", "name", _INPUT_OF_CALL[kind])
        call = _call(item["call_id"], item["name"], item.get(_INPUT_OF_CALL[kind], ""), rest=rest)
        return _message("assistant", "") | {"tool_calls": [call]}
    if kind in _RESULTS:
        result = _message("tool", _chat_parts(item["output"]), rest=without(item, "call_id", "output"))
        return result | {"tool_call_id": item["call_id"]}
    if kind in (None, "message") and "role" in item:
        return _message(item["role"], _chat_parts(item["content"]), rest=without(item, "role", "content"))
    return _message("assistant", "", item=item)


def _write_responses(messages: list[Message]) -> Fields:
    fields: Fields = {"input": []}
    for message in messages:
        if _native(message).get("is_instructions") and "instructions" not in fields:
            fields["instructions"] = text_of(message)
        else:
            fields["input"] += _items(message)
    return fields


def _items(message: Message) -> list[Fields]:
    native = _native(message)
    role = message["role"]
    given = _content(message) if native or role == "tool" else _parts(message)
    content = _retyped(given, ("text",), "output_text" if role == "assistant" else "input_text")
    if role == "tool":
        result = {"call_id": message["tool_call_id"], "output": content}
        return [{"type": "function_call_output"} | native.get("rest", {}) | result]
    items = [native["item"]] if "item" in native else []
    if content or "rest" in native:
        items.append(native.get("rest", {"type": "message"}) | {"role": role, "content": content})
    for call in message.get("tool_calls") or ():
        item = {"type": "function_call"} | _native(call).get("rest", {})
        item |= {"call_id": call["id"], "name": call["function"]["name"]}
        item[_INPUT_OF_CALL[item["type"]]] = call["function"]["arguments"]
        items.append(item)
    return items


def _chat_parts(content: Any) -> Any:
    return _retyped(content, _TEXT_PARTS, "text")


def _retyped(content: Any, kinds: tuple[str, ...], kind: str) -> Any:
    if not isinstance(content, list):
        return content
    return [part | {"type": kind} if part.get("type") in kinds else part for part in content]
