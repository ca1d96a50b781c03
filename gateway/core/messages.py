"""Chat messages. They stay plain dicts, so that fields we do not know survive."""

import hashlib
from collections.abc import Iterable, Mapping
from operator import itemgetter
from typing import Any, Literal

import msgspec

from gateway.core.decoding import convert
from gateway.core.encoding import canonical
from gateway.errors import BadRequestError

Message = dict[str, Any]

SYSTEM_ROLES = ("system", "developer")

role_of = itemgetter("role")


class _Part(msgspec.Struct):
    type: str
    text: str | None = None


class _Function(msgspec.Struct):
    name: str = ""


class _Call(msgspec.Struct):
    id: str
    function: _Function | None = None


class _Message(msgspec.Struct):
    role: Literal["system", "developer", "user", "assistant", "tool", "function"]
    content: str | list[_Part] | None = None
    tool_calls: list[_Call] | None = None
    tool_call_id: str | None = None


_MESSAGES = list[_Message]


def check_messages(messages: list[Message]) -> list[Message]:
    """Check messages that the gateway is going to read or store. Each comes back with `content`, and no other null."""
    for index, message in enumerate(convert(messages, _MESSAGES, "messages")):
        if message.role == "assistant":
            continue
        needed = "tool_call_id" if message.role == "tool" else "content"
        if getattr(message, needed) is None:
            field = f"messages[{index}].{needed}"
            raise BadRequestError(f"{field} is missing.", param=field, code="invalid_value")
        if message.tool_calls:
            field = f"messages[{index}].tool_calls"
            raise BadRequestError(f"{field} belongs only in an assistant message.", param=field, code="invalid_value")
    return list(map(_tidied, messages))


def _tidied(message: Message) -> Message:
    if len(message) == 2 and isinstance(message.get("content"), str):  # most have only a role and text
        return message
    tidy = {name: value for name, value in message.items() if name == "content" or value not in (None, [])}
    if tidy.get("content") is None:
        tidy["content"] = None if "tool_calls" in tidy or "function_call" in tidy or "refusal" in tidy else ""
    return tidy


def text_of(message: Mapping[str, Any]) -> str:
    content = message.get("content")
    if isinstance(content, list):
        return "".join(part.get("text") or "" for part in content if part.get("type") == "text")
    return content or ""


def attachments_of(message: Mapping[str, Any]) -> list[dict[str, Any]]:
    """The parts that are not text: images, audio, files."""
    content = message.get("content")
    return [part for part in content if part.get("type") != "text"] if isinstance(content, list) else []


def call_ids(message: Mapping[str, Any]) -> list[str]:
    calls = message.get("tool_calls")
    return [call["id"] for call in calls] if calls else []


def gist(message: Message) -> str:
    """A digest of what makes two messages the same one, however a client has reshaped it before sending it back.

    Tapes store it for their large messages, so a change here is a change to their format.
    """
    role = message["role"]
    attached = attachments_of(message) if role == "user" else None
    same = (role, text_of(message).strip(), message.get("tool_call_id"), call_ids(message), attached)
    return hashlib.sha256(canonical(same)).hexdigest()[:32]


def one_system_message(parts: Iterable[Message | str | None]) -> Message | None:
    """Join instructions into the single leading message that strict chat templates insist on."""
    given = []
    for part in filter(None, parts):
        given.append({"role": "system", "content": part} if isinstance(part, str) else part)
    if not given:
        return None
    if len(given) == 1:
        return given[0]
    return {"role": given[0]["role"], "content": "\n\n".join(map(text_of, given))}


def without_system_prompt(messages: list[Message]) -> list[Message]:
    return messages[1:] if messages[0]["role"] in SYSTEM_ROLES else messages


def parts_of(message: Mapping[str, Any]) -> list[dict[str, Any]]:
    """The content as a list of parts, however it was given."""
    content = message.get("content")
    if isinstance(content, list):
        return content
    return [{"type": "text", "text": content}] if content else []


def without_extras(message: Message) -> Message:
    """An assistant message less the fields, such as reasoning state, that only its own provider accepts."""
    plain = {"role": message["role"], "content": message.get("content")}
    if calls := message.get("tool_calls"):
        plain["tool_calls"] = [
            {name: value for name, value in call.items() if name in ("id", "type", "function", "custom")}
            for call in calls
        ]
    elif not plain["content"]:
        plain["content"] = message.get("refusal") or ""
    return plain
