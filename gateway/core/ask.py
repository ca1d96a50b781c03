"""A client's request, whatever API it came by."""

from collections.abc import Container
from typing import Any, NamedTuple

import msgspec
from msgspec import Raw, Struct

from gateway.core.decoding import decode
from gateway.core.messages import Message, check_messages
from gateway.core.options import GatewayOptions

_ANY = msgspec.json.Decoder()


def first_user(*names: str | None) -> str | None:
    """The first that names somebody. A blank one does not, or all who send it would share their files."""
    for name in names:
        if name and not name.isspace():
            return name
    return None


class HostedTool(Struct, frozen=True):
    """A tool that the client expects its provider to run."""

    label: str
    tools: list[str]
    """Names or globs, of the gateway's tools that can serve it."""
    is_forced: bool = False
    unconfirmed: list[str] | None = None
    """Set where the client wants to confirm each call, except of these."""


class Confirmed(NamedTuple):
    """A client's answer to a request for confirmation."""

    approve: bool
    reason: str | None


class EarlierSteps(Struct, frozen=True):
    """What lies behind a reply that the client has sent back."""

    turn_id: str | None
    replayed: list[Message]
    """The steps as the client knows them, for where the gateway no longer has them."""


class Storage(Struct, frozen=True, kw_only=True):
    """What a request says about stored responses."""

    keep: bool = True
    background: bool = False
    previous: str | None = None
    conversation: str | None = None
    references: list[str] = []
    """The ids of items that stand for stored ones."""
    quoted: str | None = None
    """The latest response of the gateway's whose items the request holds."""


class Ask(Struct, frozen=True, kw_only=True):
    api: str
    fields: dict[str, Raw]
    """Everything that is meant for the model, those fields that we do not know included. They stay undecoded."""
    options: GatewayOptions
    is_side_task: bool = False
    """A chat app's own request, as for a title. It gets no tools, and stays off the session's tape."""
    is_raw: bool = False
    """The fields are not in Chat's words. They can be relayed, and for all else the dialect has to translate them."""
    needs_translation: bool = False
    """It holds something of the gateway's that no provider would take."""

    # The fields that the gateway itself acts on, decoded.
    message_count: int = 0
    model: str | None = None
    user: str | None = None
    stream: bool = False
    wants_streamed_usage: bool = False
    choices: int = 1
    max_tokens: int | None = None
    parallel_tool_calls: bool | None = None
    has_tools: bool = False
    has_developer_message: bool = False

    # What other APIs can say, and Chat cannot.
    instructions: str | None = None
    """They hold for this turn alone."""
    storage: Storage | None = None
    earlier: dict[int, EarlierSteps] = {}
    """By the index of the reply among the messages."""
    hosted: list[HostedTool] = []
    decisions: dict[str, Confirmed] = {}
    """Those that follow the last reply, by the id of their wait."""
    max_tool_calls: int | None = None
    max_turn_tokens: int | None = None
    """The most that the model may write, over all steps."""
    may_be_trimmed: bool = False
    documents: list[tuple[str, str]] = []
    """The title and the text of each document that the messages hold as text. Tools get them as files too."""
    own_fields: dict[str, Any] = {}
    """Sent as they are to an upstream that speaks this request's API. None takes a field out."""
    ignored: list[str] = []
    """The names of what the translation had to leave out."""
    for_writer: dict[str, Any] = {}
    """What the dialect needs again when it writes the reply."""

    def get(self, name: str) -> Any:
        """A field, decoded; None where it is absent."""
        return decode(self.fields[name], _ANY, name) if name in self.fields else None

    def decoded(self, names: Container[str]) -> dict[str, Any]:
        """Those of these fields that it has."""
        return {name: decode(raw, _ANY, name) for name, raw in self.fields.items() if name in names}

    def messages(self) -> list[Message]:
        return check_messages(self.get("messages"))
