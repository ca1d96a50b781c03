"""What a request says to the gateway itself, in its `gateway` object or its headers."""

from collections.abc import Mapping
from typing import Annotated, Any, Literal, get_args

import msgspec
from msgspec import Meta, Raw, Struct

from gateway.core.decoding import convert, decode
from gateway.errors import BadRequestError

Mode = Literal["standard", "auto"]
Format = Literal["json", "markdown", "text", "html"]
History = Literal["merge", "replace"]
Patterns = Annotated[list[Annotated[str, Meta(max_length=128)]], Meta(max_length=1024)]

OPTION_HEADERS = (
    *("x-tool-mode", "x-output-format", "x-history", "x-session-id", "x-tool-events", "x-tools"),
    "cache-control",
)
_FIELDS = msgspec.json.Decoder(dict[str, Raw])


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
    collections: Patterns | None = None
    """Names or globs, of the knowledge base's collections that may be searched. Null: all that are permitted."""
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
    no_cache: bool | None = None
    """Run each tool, and replace what is cached. `Cache-Control: no-cache` says the same."""

    def fill_from(self, headers: Mapping[str, str]) -> "GatewayOptions":
        """Take what is absent from the headers, whose names are in lower case."""
        if headers.keys().isdisjoint(OPTION_HEADERS):
            self.events = bool(self.events)
            return self
        self.mode = self.mode or _choice(headers, "x-tool-mode", Mode)
        self.format = self.format or _choice(headers, "x-output-format", Format)
        self.history = self.history or _choice(headers, "x-history", History)
        if self.session_id is None:
            self.session_id = headers.get("x-session-id") or None
        if self.events is None:
            self.events = _choice(headers, "x-tool-events", _Flag) in ("true", "1")
        if self.tools is None and (names := headers.get("x-tools")) is not None:
            self.tools = convert(names.replace(",", " ").split(), Patterns, "X-Tools")
        if self.no_cache is None and "no-cache" in (headers.get("cache-control") or "").lower():
            self.no_cache = True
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


def read_options(given: GatewayOptions | None, headers: Mapping[str, str]) -> tuple[GatewayOptions, bool]:
    """A turn's options, and whether it is a side task."""
    options = (given or GatewayOptions()).fill_from(headers)
    is_side_task = bool(headers.get("x-background-task"))
    if is_side_task:
        options.tools = []
    return options, is_side_task


def fields_in(body: bytes) -> dict[str, Raw]:
    """All of a body's fields but `gateway`, undecoded."""
    fields = decode(body, _FIELDS)
    fields.pop("gateway", None)
    return fields
