"""Chat messages as the Messages API's turns, each a list of content blocks."""

import base64
import re
from collections.abc import Iterator
from typing import Any

from gateway.core.calls import read_arguments
from gateway.core.messages import Message, parts_of, text_of
from gateway.core.state import first_with_valid_reasoning, laid_out
from gateway.core.transcript import as_reminder, leading_instructions, with_legal_ids
from gateway.dialects import fields as given
from gateway.dialects.parts import FAILED, is_pdf

Block = dict[str, Any]

THINKING_BLOCKS = ("thinking", "redacted_thinking")

_LEGAL_ID = re.compile("[A-Za-z0-9_-]+")
_DATA_URL = re.compile("data:([^;,]{1,100})(?:;[^;,]{1,100}){0,5}?;base64,")
_NOTHING = "(Nothing.)"  # the API refuses a turn with no text


def system_blocks(messages: list[Message]) -> list[Block]:
    """The opening instructions. Only some models take later ones under that role, so those are the user's."""
    return [block for message in messages[: leading_instructions(messages)] for block in _blocks(message)]


def turns(messages: list[Message]) -> list[dict[str, Any]]:
    """Results are part of the user's turn. Messages of one side in a row make one turn."""
    made: list[dict[str, Any]] = []
    messages = messages[leading_instructions(messages) :]
    valid_from = first_with_valid_reasoning(messages)
    for index, message in enumerate(with_legal_ids(messages, _LEGAL_ID)):
        role = message["role"]
        if role == "assistant":
            blocks = list(_assistant_blocks(message, with_thinking=index >= valid_from))
        elif role == "tool":
            role = "user"
            blocks = [_result(message)]
        elif role == "user":
            blocks = _blocks(message)
        elif role == "function":
            raise given.CannotCarryError("messages", "a message with the role 'function'")
        else:
            role = "user"
            blocks = _blocks(message | as_reminder(message))
        if made and made[-1]["role"] == role:
            made[-1]["content"] += blocks
        else:
            made.append({"role": role, "content": blocks})
    for turn in made:
        turn["content"].sort(key=lambda block: block["type"] != "tool_result")  # the API wants results first
        if all(block["type"] in THINKING_BLOCKS for block in turn["content"]):
            turn["content"].append({"type": "text", "text": _NOTHING})
    return made


def _assistant_blocks(message: Message, *, with_thinking: bool) -> Iterator[Block]:
    for part, value in laid_out(message, "messages"):
        if part.kind == "reasoning":
            if with_thinking and part.data.get("type") in THINKING_BLOCKS:
                yield part.data
        elif part.kind == "text":
            if value.strip():
                yield {"type": "text", "text": value}
        else:
            yield _tool_use(value)


def _tool_use(call: dict[str, Any]) -> Block:
    if isinstance(custom := call.get("custom"), dict):
        return {
            "type": "tool_use",
            "id": call["id"],
            "name": custom.get("name"),
            "input": {"input": custom.get("input")},
        }
    function = call.get("function") or {}
    arguments = function.get("arguments")
    if isinstance(arguments, str):
        arguments = read_arguments(arguments)
    return {"type": "tool_use", "id": call["id"], "name": function.get("name"), "input": arguments or {}}


def _result(message: Message) -> Block:
    result: Block = {"type": "tool_result", "tool_use_id": message["tool_call_id"]}
    blocks = _blocks(message)
    for block in blocks:
        if "cache_control" in block:  # it belongs on the result, not inside it
            result["cache_control"] = block.pop("cache_control")
    if text_of(message).startswith(FAILED):
        result["is_error"] = True
    if blocks:
        result["content"] = message["content"] if isinstance(message["content"], str) else blocks
    return result


def _blocks(message: Message) -> list[Block]:
    blocks = []
    for part in parts_of(message):
        if part["type"] != "text" or (part.get("text") or "").strip():
            marked = {"cache_control": part["cache_control"]} if part.get("cache_control") else {}
            blocks.append(_block(part) | marked)
    if blocks and message.get("cache_control"):
        blocks[-1]["cache_control"] = message["cache_control"]
    return blocks


def _block(part: dict[str, Any]) -> Block:
    if part["type"] == "text":
        return {"type": "text", "text": part["text"]}
    if part["type"] == "image_url":
        url = given.image_in(part).url
        if is_pdf(url):
            return _document(given.File(file_data=url))
        return {"type": "image", "source": _inline(url) or {"type": "url", "url": url}}
    if part["type"] == "file":
        return _document(given.file_in(part))
    return {"type": "text", "text": given.text_of_unknown(part)}


def _document(file: given.File) -> Block:
    if not file.file_data:
        raise given.CannotCarryError("messages", "a file that is given by its file_id")
    if file.url:
        return {"type": "document", "source": {"type": "url", "url": file.url}}
    source = _inline(file.file_data) or {"type": "base64", "media_type": "application/pdf", "data": file.file_data}
    if source["media_type"].startswith("image/"):
        return {"type": "image", "source": source}
    if source["media_type"].startswith("text/"):
        try:
            source = {"type": "text", "media_type": "text/plain", "data": base64.b64decode(source["data"]).decode()}
        except ValueError:
            raise given.CannotCarryError("messages", "a text file that is not UTF-8 in base64") from None
    document: Block = {"type": "document", "source": source}
    if file.filename:
        document["title"] = file.filename
    return document


def _inline(url: str) -> dict[str, str] | None:
    found = _DATA_URL.match(url)
    if not found:
        return None
    media_type = found[1].lower().replace("image/jpg", "image/jpeg")
    return {"type": "base64", "media_type": media_type, "data": url[found.end() :]}
