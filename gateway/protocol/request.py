"""A chat request: the few fields that the gateway reads, and all the others kept as the bytes that came."""

from collections.abc import Mapping
from dataclasses import dataclass
from typing import Annotated, Any, Literal, get_args

import msgspec
from msgspec import Meta, Raw, Struct

from gateway.errors import BadRequestError
from gateway.protocol.decoding import convert, decode
from gateway.protocol.messages import Message, check_messages

Mode = Literal["standard", "auto"]
Format = Literal["json", "markdown", "text", "html"]
History = Literal["merge", "replace"]
Patterns = Annotated[list[Annotated[str, Meta(max_length=128)]], Meta(max_length=1024)]


class GatewayOptions(Struct, kw_only=True, forbid_unknown_fields=True):
    """The body's `gateway` object. A header stands in for a field that is absent."""

    mode: Mode | None = None
    """Where absent: auto if `model` is an agent or `tools` names any, else the session's, the key's, the default."""
    session_id: str | None = None
    """Gets or creates the session."""
    format: Format | None = None
    """How a tool's result is written for the model. `json` by default."""
    tools: Patterns | None = None
    """Names or globs. Null: all that are permitted in auto mode, and none in standard mode."""
    max_steps: Annotated[int, Meta(ge=1)] | None = None
    """Model calls in this turn: 20 by default, and never more than the agent's."""
    history: History | None = None
    """`replace` takes the messages as the whole transcript. `merge` by default."""
    history_after: Annotated[int, Meta(ge=0)] | None = None
    """Use only the session's entries after this id."""
    context: Any = None
    """Handed to tools and hooks, never to the model."""
    events: bool | None = None
    """Report each step in the stream, in chunks with an empty delta."""

    def fill_from(self, headers: Mapping[str, str]) -> "GatewayOptions":
        """Take what is absent from the headers, whose names are in lower case."""
        self.mode = self.mode or _choice(headers, "x-tool-mode", Mode)
        self.format = self.format or _choice(headers, "x-output-format", Format)
        self.history = self.history or _choice(headers, "x-history", History)
        if self.session_id is None:
            self.session_id = headers.get("x-session-id") or None
        if self.events is None:
            self.events = _choice(headers, "x-tool-events", _Flag) in ("true", "1")
        if self.tools is None and (names := headers.get("x-tools")) is not None:
            self.tools = convert(names.replace(",", " ").split(), Patterns, "X-Tools")
        return self


_Flag = Literal["true", "false", "1", "0"]


def _choice(headers: Mapping[str, str], name: str, choices: Any) -> Any:
    if not (value := headers.get(name)):
        return None
    if value.lower() not in get_args(choices):
        header = name.title()
        allowed = ", ".join(get_args(choices))
        raise BadRequestError(f"{header} must be one of {allowed}, not {value[:50]!r}.", param=header)
    return value.lower()


class _Object(Struct, gc=False):
    """Any JSON object, skipped over."""


class _Role(Struct, gc=False):
    role: str


class _StreamOptions(Struct):
    include_usage: bool | None = None


class Head(Struct):
    """The fields that are checked in every mode."""

    messages: Annotated[list[_Role], Meta(min_length=1)]
    model: str | None = None
    stream: bool | None = None
    stream_options: _StreamOptions | None = None
    user: str | None = None
    n: int | None = None
    temperature: float | None = None
    top_p: float | None = None
    max_tokens: int | None = None
    max_completion_tokens: int | None = None
    tools: list[_Object] | None = None
    parallel_tool_calls: bool | None = None
    response_format: dict[str, Any] | None = None
    gateway: GatewayOptions | None = None


_HEAD = msgspec.json.Decoder(Head)
_FIELDS = msgspec.json.Decoder(dict[str, Raw])
_ANY = msgspec.json.Decoder()


@dataclass(slots=True)
class ChatRequest:
    head: Head
    fields: dict[str, Raw]
    """Everything for the upstream: the body, less `gateway`."""
    options: GatewayOptions
    background: bool

    @classmethod
    def parse(cls, body: bytes, headers: Mapping[str, str]) -> "ChatRequest":
        head, fields = decode(body, _HEAD), decode(body, _FIELDS)
        fields.pop("gateway", None)
        options = (head.gateway or GatewayOptions()).fill_from(headers)
        return cls(head, fields, options, background=bool(headers.get("x-background-task")))

    @property
    def wants_usage_chunk(self) -> bool:
        return bool(self.head.stream_options and self.head.stream_options.include_usage)

    def get(self, name: str) -> Any:
        """A field, decoded; None where it is absent."""
        return decode(self.fields[name], _ANY, name) if name in self.fields else None

    def messages(self) -> list[Message]:
        return check_messages(self.get("messages"))
