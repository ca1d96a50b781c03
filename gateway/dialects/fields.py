"""The part of writing a request that is the same in every API other than Chat: reading the prompt's fields."""

from collections.abc import Collection
from typing import Any, Literal

import msgspec
from msgspec import Raw, Struct

from gateway.core.decoding import convert, decode
from gateway.core.prompt import Prompt
from gateway.dialects.parts import text_in
from gateway.errors import BadRequestError

_ANY = msgspec.json.Decoder()
_CHAT_ONLY = (
    *("n", "logit_bias", "logprobs", "top_logprobs", "audio", "modalities"),
    *("functions", "function_call", "web_search_options"),
)
_HINTS = ("seed", "prediction", "store")
_DEFAULTS: dict[str, Any] = {
    **dict.fromkeys(("frequency_penalty", "presence_penalty", "top_logprobs", "logprobs"), 0),
    "n": 1,
    "logit_bias": {},
    "stop": [],
    "modalities": ["text"],
    "functions": [],
}
"""Many clients send these with every request. They ask for nothing."""


class CannotCarryError(BadRequestError):
    code = "unsupported_parameter"

    def __init__(self, param: str, what: str | None = None) -> None:
        self.what = what or param
        super().__init__(f"The API cannot carry {self.what}.", param=param)


class ToolSpec(Struct, omit_defaults=True):
    name: str
    description: str | None = None
    parameters: dict[str, Any] | None = None
    strict: bool | None = None
    format: dict[str, Any] | None = None
    """Of a `custom` tool's input."""


class ToolEntry(Struct):
    """An entry of `tools`, or a `tool_choice` that names one."""

    type: str = "function"
    function: ToolSpec | None = None
    custom: ToolSpec | None = None
    cache_control: Any = None

    @property
    def spec(self) -> ToolSpec:
        if spec := {"function": self.function, "custom": self.custom}.get(self.type):
            return spec
        raise CannotCarryError("tools", f"a tool of the type {self.type[:50]!r}")


class AllowedToolsChoice(Struct):
    tools: list[ToolEntry]
    mode: Literal["auto", "required"] = "auto"


class JsonSchema(Struct, omit_defaults=True):
    name: str = ""
    description: str | None = None
    schema: dict[str, Any] | None = None
    strict: bool | None = None


class ResponseFormat(Struct):
    type: Literal["text", "json_object", "json_schema"] = "text"
    json_schema: JsonSchema = msgspec.field(default_factory=JsonSchema)


class ImageUrl(Struct):
    url: str
    detail: str | None = None


class File(Struct, omit_defaults=True):
    file_id: str | None = None
    file_data: str | None = None
    filename: str | None = None

    @property
    def url(self) -> str | None:
        """Chat has no field for one. Those providers that can fetch a file take it in `file_data`."""
        return self.file_data if self.file_data and self.file_data.startswith(("http://", "https://")) else None


_TOOL = msgspec.json.Decoder(ToolEntry)


def fields_of(prompt: Prompt, *, refused: Collection[str], hints: Collection[str] = ()) -> dict[str, Any]:
    """The prompt's fields, decoded, less the hints that the API has no place for. Unknown ones stay."""
    fields = {}
    for name in prompt.fields:
        value = _value_of(prompt, name)
        if value is None or value == _DEFAULTS.get(name) or name in hints or name in _HINTS:
            continue
        if name in refused or name in _CHAT_ONLY:
            raise CannotCarryError(name)
        fields[name] = value
    return fields


def take(fields: dict[str, Any], name: str, kind: Any) -> Any:
    """Remove a field that is going to be translated, and check its type. None where it is absent."""
    return convert(fields.pop(name), kind, name) if name in fields else None


def take_max_tokens(fields: dict[str, Any]) -> int | None:
    older: int | None = take(fields, "max_tokens", int)
    newer: int | None = take(fields, "max_completion_tokens", int)
    return newer or older


def stops_of(prompt: Prompt) -> list[str]:
    stop = take({"stop": _value_of(prompt, "stop")}, "stop", str | list[str] | None)
    return list(filter(None, [stop] if isinstance(stop, str) else stop or ()))


def wants_reasoning(prompt: Prompt) -> bool:
    """Whether the client has asked to read it. A Chat client can only say so by setting an effort."""
    if "responses" in prompt.own_fields:
        return bool((prompt.own_fields["responses"].get("reasoning") or {}).get("summary"))
    if "messages" in prompt.own_fields:
        thinking = prompt.own_fields["messages"].get("thinking") or {}
        if "display" in thinking:
            return bool(thinking["display"] == "summarized")
        return thinking.get("type") == "enabled"
    return _value_of(prompt, "reasoning_effort") not in (None, "none")


def _value_of(prompt: Prompt, name: str) -> Any:
    given = prompt.fields.get(name)
    return decode(given, _ANY, name) if isinstance(given, Raw) else given


def tools_of(prompt: Prompt) -> list[ToolEntry]:
    return [decode(raw, _TOOL, f"tools[{index}]") for index, raw in enumerate(prompt.tools)]


def read_tool_choice(choice: Any) -> str | ToolEntry | AllowedToolsChoice:
    if choice is None or choice in ("auto", "none", "required"):
        return choice or "auto"
    if isinstance(choice, dict) and choice.get("type") == "allowed_tools":
        return convert(choice.get("allowed_tools"), AllowedToolsChoice, "tool_choice.allowed_tools")
    return convert(choice, ToolEntry, "tool_choice")


def image_in(part: dict[str, Any]) -> ImageUrl:
    given = part.get("image_url")
    return ImageUrl(given) if isinstance(given, str) else convert(given, ImageUrl, "messages.image_url")


def file_in(part: dict[str, Any]) -> File:
    return convert(part.get("file"), File, "messages.file")


def text_of_unknown(part: dict[str, Any]) -> str:
    """Sound or video has none, and an answer that passed over it would mislead."""
    if text := text_in(part):
        return text
    raise CannotCarryError("messages", f"a message part of the type {part['type'][:50]!r}")
