"""A chat request: reading a client's, and writing the gateway's own."""

from collections.abc import Mapping
from typing import Annotated, Any

import msgspec
from msgspec import Meta, Struct

from gateway.core.ask import Ask, first_user
from gateway.core.decoding import decode
from gateway.core.messages import SYSTEM_ROLES, Message
from gateway.core.options import GatewayOptions, fields_in, read_options
from gateway.core.prompt import Prompt
from gateway.core.state import PROVIDER_STATE, without_state
from gateway.core.transcript import as_reminder, leading_instructions
from gateway.dialects.base import Destination
from gateway.dialects.cures import Body
from gateway.dialects.tool_images import with_images_after_results


class _Object(Struct, gc=False):
    """Any JSON object, skipped over."""


class _Role(Struct, gc=False):
    role: str


class _StreamOptions(Struct):
    include_usage: bool | None = None


class CheckedFields(Struct):
    """The fields that are checked in every mode."""

    messages: Annotated[list[_Role], Meta(min_length=1)]
    model: str | None = None
    stream: bool | None = None
    stream_options: _StreamOptions | None = None
    user: str | None = None
    safety_identifier: str | None = None
    """Names the user, where `user` does not."""
    n: int | None = None
    temperature: float | None = None
    top_p: float | None = None
    max_tokens: int | None = None
    max_completion_tokens: int | None = None
    tools: list[_Object] | None = None
    parallel_tool_calls: bool | None = None
    response_format: dict[str, Any] | None = None
    gateway: GatewayOptions | None = None


_DEVELOPER = _Role("developer")
_CHECKED = msgspec.json.Decoder(CheckedFields)


def read_request(body: bytes, headers: Mapping[str, str]) -> Ask:
    checked = decode(body, _CHECKED)
    options, is_side_task = read_options(checked.gateway, headers)
    return Ask(
        api="chat",
        fields=fields_in(body),
        options=options,
        is_side_task=is_side_task,
        message_count=len(checked.messages),
        model=checked.model,
        user=first_user(checked.user, checked.safety_identifier),
        stream=bool(checked.stream),
        wants_streamed_usage=bool(checked.stream_options and checked.stream_options.include_usage),
        choices=1 if checked.n is None else checked.n,
        max_tokens=checked.max_completion_tokens or checked.max_tokens,
        parallel_tool_calls=checked.parallel_tool_calls,
        has_tools=bool(checked.tools),
        has_developer_message=_DEVELOPER in checked.messages,
    )


def write_messages(messages: list[Message]) -> list[Message]:
    """Later instructions go as the user's. Many servers refuse them otherwise, or move them to the front in silence."""
    opening = leading_instructions(messages)
    written = messages[:opening]
    has_result_in_parts = False
    for message in messages[opening:]:
        role = message["role"]
        if role in SYSTEM_ROLES:
            message = as_reminder(message)
        elif role == "tool" and isinstance(message.get("content"), list):
            has_result_in_parts = True
        if PROVIDER_STATE in message:
            message = without_state(message)
        written.append(message)
    return with_images_after_results(written) if has_result_in_parts else written


def write_request(prompt: Prompt, to: Destination) -> Body:
    body: Body = {"model": to.model, "messages": write_messages(prompt.messages), **prompt.fields}
    if prompt.stream:
        body["stream"] = True
        body["stream_options"] = {"include_usage": True}
    if prompt.tools:
        body["tools"] = prompt.tools
        if prompt.tool_choice:
            body["tool_choice"] = prompt.tool_choice
    return body
