"""A client's request to the Messages API."""

from collections.abc import Mapping
from typing import Annotated, Any, Literal

import msgspec
from msgspec import Meta, Struct

from gateway.core.ask import Ask
from gateway.core.decoding import convert, decode
from gateway.core.options import GatewayOptions, fields_in, read_options
from gateway.dialects.asking import SEAL, Translation
from gateway.dialects.cures import without
from gateway.dialects.messages.content import ContentReader, SentMessage
from gateway.dialects.messages.tools import Choice, read_tools

_PLAIN_DISPLAYS = (None, "summarized", "omitted")
_IN_BETA = {"thinking": "block_binding", "output_config": "task_budget"}
_EFFORT_BY_BUDGET = ((4096, "low"), (16_384, "medium"))


class _Skimmed(Struct, gc=False):
    role: Literal["user", "assistant", "system"]


class _Metadata(Struct):
    user_id: str | None = None


class _Checked(Struct):
    """The fields that are checked in every mode."""

    messages: Annotated[list[_Skimmed], Meta(min_length=1)]
    model: str | None = None
    stream: bool | None = None
    metadata: _Metadata | None = None
    gateway: GatewayOptions | None = None


class _Thinking(Struct):
    type: str
    budget_tokens: int = 0


class _Format(Struct):
    schema: dict[str, Any]


class _Output(Struct):
    effort: str | None = None
    format: _Format | None = None


class _Translated(Struct):
    """The other fields that the gateway can honour."""

    messages: list[SentMessage]
    system: str | list[dict[str, Any]] | None = None
    max_tokens: Annotated[int, Meta(ge=0)] | None = None
    stop_sequences: list[str] | None = None
    temperature: Annotated[float, Meta(ge=0, le=1)] | None = None
    top_p: Annotated[float, Meta(ge=0, le=1)] | None = None
    tools: list[dict[str, Any]] | None = None
    tool_choice: Choice | None = None
    thinking: _Thinking | None = None
    output_config: _Output | None = None
    output_format: _Format | None = None
    cache_control: Any = None
    """The gateway sets its own breakpoints."""


_CHECKED = msgspec.json.Decoder(_Checked)
_TRANSLATED = frozenset(_Translated.__struct_fields__)
_KNOWN = _TRANSLATED.union(_Checked.__struct_fields__)
_OUR_SIGNATURE = f'"{SEAL}'.encode()


def read_request(body: bytes, headers: Mapping[str, str]) -> Ask:
    checked = decode(body, _CHECKED)
    options, is_side_task = read_options(checked.gateway, headers)
    return Ask(
        api="messages",
        fields=fields_in(body),
        is_raw=True,
        needs_translation=_OUR_SIGNATURE in body,  # Anthropic would refuse our signature
        options=options,
        is_side_task=is_side_task,
        message_count=len(checked.messages),
        model=checked.model,
        user=checked.metadata.user_id if checked.metadata else None,
        stream=bool(checked.stream),
    )


def translate(ask: Ask) -> Ask:
    given = ask.decoded(_TRANSLATED)
    asked = convert(given, _Translated)
    translation = Translation()
    reader = ContentReader(translation.ignored)
    messages = reader.read(asked.system, asked.messages)
    names = read_tools(translation, asked.tools or [], asked.tool_choice, reader.tool_changes)
    if reader.effort:
        given["output_config"] = (given.get("output_config") or {}) | {"effort": reader.effort}
        asked.output_config = convert(given["output_config"], _Output)
    only_warms_the_cache = asked.max_tokens == 0  # other APIs insist on a token
    translation.add(
        max_tokens=1 if only_warms_the_cache else asked.max_tokens,
        temperature=asked.temperature,
        top_p=asked.top_p,
        stop=asked.stop_sequences or None,
        reasoning_effort=_effort(asked),
    )
    if wanted := (asked.output_config and asked.output_config.format) or asked.output_format:
        described = {"name": "response", "schema": wanted.schema}
        translation.add(response_format={"type": "json_schema", "json_schema": described})
    translation.add_unknown(ask, _KNOWN)
    thinks = bool(asked.thinking and asked.thinking.type != "disabled")
    own_fields = {} if asked.output_format else _own_fields(given, translation.ignored)
    return translation.as_ask(
        ask,
        messages,
        documents=reader.documents,
        own_fields=own_fields,
        for_writer={"thinks": thinks, "names": names, "is_silent": only_warms_the_cache},
    )


def _own_fields(given: dict[str, Any], ignored: list[str]) -> dict[str, Any]:
    """Less what Anthropic takes only with an `anthropic-beta` header, which a translated request does not have."""
    own: dict[str, Any] = dict.fromkeys(_IN_BETA)
    for name, in_beta in _IN_BETA.items():
        if setting := given.get(name):
            own[name] = without(setting, in_beta) or None
            if setting.get(in_beta):
                ignored.append(f"{name}.{in_beta}")
    if own["thinking"] and own["thinking"].get("display") not in _PLAIN_DISPLAYS:
        own["thinking"]["display"] = "summarized"
        ignored.append("thinking.display")
    return own


def _effort(asked: _Translated) -> str | None:
    """Clients send `adaptive` to any model, even one that cannot think, so that alone asks for nothing."""
    if asked.thinking and asked.thinking.type == "enabled":
        return next((name for most, name in _EFFORT_BY_BUDGET if asked.thinking.budget_tokens <= most), "high")
    return asked.output_config.effort if asked.output_config else None
