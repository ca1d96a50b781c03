"""A prompt as a request to the Responses API."""

import re
from collections.abc import Iterator
from typing import Any

import msgspec

from gateway.core.messages import Message, attachments_of, parts_of, text_of
from gateway.core.prompt import Prompt
from gateway.core.state import first_with_valid_reasoning, laid_out
from gateway.core.transcript import with_legal_ids
from gateway.dialects import fields as given
from gateway.dialects.base import Destination
from gateway.dialects.cures import Body, without
from gateway.dialects.parts import is_pdf, picture

Item = dict[str, Any]

ENCRYPTED_REASONING = "reasoning.encrypted_content"

_LEGAL_ID = re.compile(".{1,64}")
_FEWEST_OUTPUT_TOKENS = 16
_NO_PLACE_FOR = ("stop", "frequency_penalty", "presence_penalty")
_REACH_STORED_STATE = ("input", "instructions", "prompt", "previous_response_id", "conversation", "background")
"""With these, a caller could read what others have stored under the operator's key, or get around the prompt."""


def write_request(prompt: Prompt, to: Destination) -> Body:
    fields = given.fields_of(prompt, refused=(*_NO_PLACE_FOR, *_REACH_STORED_STATE))
    body: Body = {"model": to.model, "input": _input(prompt.messages), "store": False}
    body["include"] = list(dict.fromkeys([*(given.take(fields, "include", list[str]) or ()), ENCRYPTED_REASONING]))
    if limit := given.take_max_tokens(fields):
        body["max_output_tokens"] = max(limit, _FEWEST_OUTPUT_TOKENS)
    if effort := given.take(fields, "reasoning_effort", str):
        body["reasoning"] = (given.take(fields, "reasoning", dict) or {}) | {"effort": effort}
    if given.wants_reasoning(prompt):
        body["reasoning"] = {"summary": "auto"} | (body.get("reasoning") or given.take(fields, "reasoning", dict) or {})
    if text := _text_settings(fields):
        body["text"] = text
    if prompt.tools:
        body["tools"] = list(map(_tool, given.tools_of(prompt)))
        if prompt.tool_choice:
            body["tool_choice"] = _tool_choice(prompt.tool_choice)
    if prompt.stream:
        body["stream"] = True
    return fields | body


def _text_settings(fields: dict[str, Any]) -> dict[str, Any]:
    text: dict[str, Any] = given.take(fields, "text", dict) or {}
    if verbosity := given.take(fields, "verbosity", str):
        text["verbosity"] = verbosity
    if wanted := given.take(fields, "response_format", given.ResponseFormat):
        text["format"] = {"type": wanted.type}
        if wanted.type == "json_schema":
            text["format"] |= {"name": "response"} | msgspec.to_builtins(wanted.json_schema)
    return text


def _tool(tool: given.ToolEntry) -> Item:
    described: Item = {"type": tool.type} | msgspec.to_builtins(tool.spec)
    if tool.type == "function":
        # Unlike Chat, this API is strict unless it is told not to be.
        return {"parameters": {"type": "object", "properties": {}}, "strict": False} | described
    if tool.spec.format and isinstance(grammar := tool.spec.format.get("grammar"), dict):
        described["format"] = {"type": "grammar"} | grammar
    return described


def _tool_choice(choice: Any) -> Any:
    chosen = given.read_tool_choice(choice)
    if isinstance(chosen, given.AllowedToolsChoice):
        named = [{"type": tool.type, "name": tool.spec.name} for tool in chosen.tools]
        return {"type": "allowed_tools", "mode": chosen.mode, "tools": named}
    return chosen if isinstance(chosen, str) else {"type": chosen.type, "name": chosen.spec.name}


def _input(messages: list[Message]) -> list[Item]:
    items: list[Item] = []
    custom_calls: set[str] = set()
    valid_from = first_with_valid_reasoning(messages)
    for index, message in enumerate(with_legal_ids(messages, _LEGAL_ID)):
        role = message["role"]
        if role == "assistant":
            written = list(_assistant_items(message))
            items += written if index >= valid_from else without_reasoning(written)
            custom_calls.update(item["call_id"] for item in written if item["type"] == "custom_tool_call")
        elif role == "tool":
            kind = "custom_tool_call_output" if message["tool_call_id"] in custom_calls else "function_call_output"
            items.append({"type": kind, "call_id": message["tool_call_id"], "output": _content(message)})
        elif role == "function":
            raise given.CannotCarryError("messages", "a message with the role 'function'")
        else:
            items.append({"type": "message", "role": role, "content": _content(message)})
    return items


def _assistant_items(message: Message) -> Iterator[Item]:
    """Calls go without their items' ids. With one, the API demands the reasoning that came before it."""
    has_reasoning = False
    for part, value in laid_out(message, "responses"):
        if part.kind == "reasoning":
            has_reasoning = True
            kept = {name: part.data[name] for name in ("id", "content", "encrypted_content") if part.data.get(name)}
            yield {"type": "reasoning", "summary": part.data.get("summary") or [], **kept}
        elif part.kind == "text":
            labels = ("phase", "id") if has_reasoning else ("phase",)
            content = [{"type": "output_text", "text": value, "annotations": []}]
            said = {"type": "message", "role": "assistant", "status": "completed", "content": content}
            yield said | {name: part.data[name] for name in labels if name in part.data}
        elif custom := value.get("custom"):
            yield {"type": "custom_tool_call", "call_id": value["id"], **_picked(custom, "name", "input")}
        else:
            function = {"arguments": "{}"} | _picked(value.get("function") or {}, "name", "arguments")
            yield {"type": "function_call", "call_id": value["id"], **function}


def without_reasoning(items: list[Item]) -> list[Item]:
    """A message's id ties it to its reasoning, so that goes too."""
    return [without(item, "id") for item in items if item["type"] != "reasoning"]


def _picked(fields: Any, *names: str) -> dict[str, Any]:
    return {name: fields[name] for name in names if isinstance(fields, dict) and fields.get(name) is not None}


def _content(message: Message) -> str | list[Item]:
    if not attachments_of(message) and len(parts_of(message)) < 2:
        return text_of(message)
    return list(map(input_part, parts_of(message)))


def input_part(part: dict[str, Any]) -> Item:
    if part["type"] == "text":
        return {"type": "input_text", "text": part.get("text") or ""}
    if part["type"] == "image_url":
        image = given.image_in(part)
        if is_pdf(image.url):
            return input_part(picture({"url": image.url}))
        return {"type": "input_image", "image_url": image.url, "detail": image.detail or "auto"}
    if part["type"] == "file":
        file = given.file_in(part)
        if file.url:
            return {"type": "input_file", "file_url": file.url}
        if file.file_data and not file.filename:
            file.filename = "document.pdf"  # the API demands one
        described: Item = msgspec.to_builtins(file)
        return {"type": "input_file"} | described
    return {"type": "input_text", "text": given.text_of_unknown(part)}
