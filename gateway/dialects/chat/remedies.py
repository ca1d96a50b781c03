"""What providers of Chat Completions refuse, and what each of them takes instead."""

import re
from collections.abc import Callable

from gateway.core.messages import Message
from gateway.core.transcript import with_legal_ids
from gateway.dialects import tool_images
from gateway.dialects.cures import Body, Cure, Remedy, without
from gateway.dialects.roles import REFUSED_ROLE
from gateway.dialects.tool_schemas import REFUSED_SCHEMA

_NINE_CHARACTERS = re.compile("[A-Za-z0-9]{9}")
_STAND_IN_SIGNATURE = {"google": {"thought_signature": "skip_thought_signature_validator"}}
_NEEDED_IN_MESSAGES = ("role", "content", "tool_calls", "tool_call_id")


def _rename(old: str, new: str) -> Cure:
    def apply(body: Body) -> Body:
        return {new: body[old]} | without(body, old) if old in body else body

    return Cure(f"sending {old} as {new}", apply)


def _without_reasoning(body: Body) -> Body:
    return body | {"reasoning_effort": "none"} if "tools" in body else body


def _on_each_message(name: str, change: Callable[[Message], Message], *, lasting: bool = True) -> Cure:
    def apply(body: Body) -> Body:
        return body | {"messages": list(map(change, body["messages"]))}

    return Cure(name, apply, lasting=lasting, on_history=True)


def _with_reasoning_content(message: Message) -> Message:
    if message["role"] != "assistant" or message.get("reasoning_content"):
        return message
    return message | {"reasoning_content": " "}  # an empty one counts as missing


def _with_signature(message: Message) -> Message:
    """Gemini signs only the first call of a step."""
    calls = message.get("tool_calls")
    if not calls:
        return message
    return message | {"tool_calls": [{"extra_content": _STAND_IN_SIGNATURE} | calls[0], *calls[1:]]}


def _with_new_signature(message: Message) -> Message:
    if calls := message.get("tool_calls"):
        return _with_signature(message | {"tool_calls": [without(call, "extra_content") for call in calls]})
    return without(message, "extra_content")


def _with_short_ids(body: Body) -> Body:
    return body | {"messages": with_legal_ids(body["messages"], _NINE_CHARACTERS)}


def _drop_from_messages(refusal: re.Match[str]) -> Cure:
    name = refusal[1]

    def drop(message: Message) -> Message:
        if calls := message.get("tool_calls"):
            message = message | {"tool_calls": [without(call, name) if name != "id" else call for call in calls]}
        return message if name in _NEEDED_IN_MESSAGES else without(message, name)

    return _on_each_message(f"leaving {name} out of messages", drop)


_TO_NEWER_NAME = _rename("max_tokens", "max_completion_tokens")
_TO_OLDER_NAME = _rename("max_completion_tokens", "max_tokens")
NO_STREAMED_USAGE = Cure("leaving out stream_options", lambda body: without(body, "stream_options"), on_relay=True)

REMEDIES = [
    *tool_images.CHAT_REMEDIES,
    REFUSED_SCHEMA,
    REFUSED_ROLE,
    Remedy(r"stream_options|include_usage", NO_STREAMED_USAGE),
    # OpenAI and Azure
    Remedy(r"use .?max_completion_tokens.? instead|unsupported parameter: .?max_tokens", _TO_NEWER_NAME),
    Remedy(r"(unrecognized|unknown|unsupported) [\w :]{0,40}.?max_completion_tokens", _TO_OLDER_NAME),
    Remedy(
        r"set reasoning_effort to .?none",
        Cure("setting reasoning_effort to none where there are tools", _without_reasoning, is_last_resort=True),
    ),
    # DeepSeek and Kimi
    Remedy(
        r"reasoning_content.{0,60}(must be passed back|is missing)|missing .?reasoning_content",
        _on_each_message("giving every assistant message reasoning_content", _with_reasoning_content),
    ),
    # Gemini
    Remedy(r"missing a .?thought_signature", _on_each_message("giving calls a stand-in signature", _with_signature)),
    Remedy(
        r"(corrupted|invalid) thought.signature|thought.signature is not valid",
        _on_each_message("replacing the calls' signatures", _with_new_signature, lasting=False),
    ),
    # Mistral, which names each refused field by its path
    Remedy(
        r"tool call id.{0,200}length of 9",
        Cure("giving calls ids of nine characters", _with_short_ids, on_history=True),
    ),
    Remedy(r'"body", ?"max_completion_tokens"\]', _TO_OLDER_NAME),
    Remedy(r'"extra_forbidden", ?"loc": ?\["body", ?"messages",[^\]]{0,100}"(\w{1,50})"\]', _drop_from_messages),
    # Groq
    Remedy(r"messages\W\d.{0,200}?property '(\w{1,50})' is unsupported", _drop_from_messages),
]
