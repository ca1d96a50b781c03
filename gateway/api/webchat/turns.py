"""A conversation in the parts that a chat draws. What is marked "not for a token" is left out for a session's token."""

from typing import Any, Literal

from msgspec import Struct

from gateway.executor.calls import WaitKind
from gateway.formatters import SignInLink


class ChatFile(Struct, omit_defaults=True):
    name: str
    """Its path in the workspace, or the name that it was sent under."""
    link: str | None = None
    """A path under the gateway's address, which needs no key and expires."""
    is_picture: bool = False
    """A browser can show it."""
    size: int | None = None
    """In bytes."""
    data: str | None = None
    """A file of the user's, as it was sent. See `with_files`."""


class ChatSource(Struct, omit_defaults=True):
    label: str
    """As it stands in the answer, between square brackets."""
    title: str
    """The document's title."""
    link: str | None
    """The document's own URL, or else a path under the gateway's address."""
    page: int | None = None
    """The passage's page, from 1."""
    heading: str | None = None
    """The heading above the passage."""


class ChatText(Struct, tag="text"):
    text: str
    """The model's words, which may be Markdown."""


class ChatThought(Struct, tag="thought"):
    text: str
    """The model's reasoning, while the turn runs. Not for a token."""


class ChatCall(Struct, omit_defaults=True):
    tool_name: str
    """The tool's own name."""
    arguments: str
    """As the model gave them, laid out as JSON."""
    result: str = ""
    """The beginning of what the model read."""
    cached: bool = False
    """The cache answered."""
    elapsed_ms: float | None = None
    """Milliseconds that the call took."""


class ChatStep(Struct, tag="step", omit_defaults=True):
    title: str
    """The tool's title."""
    state: Literal["running", "waiting", "done", "failed", "refused", "not_run", "unknown"]
    """`unknown`: it was interrupted, and may have taken effect."""
    progress: str = ""
    """What a running tool last said."""
    call: ChatCall | None = None
    """Not for a token."""


class ChatWait(Struct, kw_only=True, omit_defaults=True):
    id: str
    """Answer with `POST /api/approvals/{id}`."""
    kind: WaitKind
    """As in an approval."""
    title: str
    """The tool's title."""
    fields: list[tuple[str, str]] = []
    """The call's arguments, each as a label and a text, where the caller is to judge them."""
    may_agree: bool = False
    """The caller may approve, confirm or answer."""
    may_refuse: bool = False
    """The caller may refuse."""
    untrusted: str | None = None
    """The tool whose untrusted result is the cause."""
    message: str | None = None
    """What an MCP server asks."""
    requested_schema: dict[str, Any] | None = None
    """The JSON Schema of the answer to that."""
    url: str | None = None
    """Where the user is to go."""
    server: str | None = None
    """The MCP server that asks."""


class ChatTurn(Struct, kw_only=True):
    id: int
    """That of its first entry on the tape."""
    question: str | None = None
    """The user's message. Null where the conversation begins with a reply."""
    attached: list[ChatFile] = []
    """What came with the message."""
    parts: list[ChatText | ChatThought | ChatStep] = []
    """The reply so far, in order."""
    state: Literal["open", "running", "answered", "cut_short", "stopped", "failed"] = "open"
    """`open`: it has no end, and is no background response either."""
    code: str | None = None
    """Why it failed or was cut short, or its `stop_reason`."""
    problem: str | None = None
    """Why it failed, in the gateway's words. Not for a token."""
    response_id: str | None = None
    """While it runs."""
    waits: list[ChatWait] = []
    """What it is waiting for."""
    files: list[ChatFile] = []
    """What its tools made."""
    sources: list[ChatSource] = []
    """The passages that it cites."""
    sign_in: list[SignInLink] = []
    """Where the user must sign in before they ask again."""
    tokens: tuple[int, int] | None = None
    """Of input, and of output. Not for a token."""


class ChatPage(Struct, tag="page"):
    chat: str | None = None
    """Tells the session from an earlier one of its id. Null where there is none yet."""
    turns: list[ChatTurn] = []
    """Oldest first."""
    has_earlier: bool = False
    """For those, pass the first turn's id as `before`."""
    most_file_bytes: int | None = None
    """That one message can carry. Only a first page has it."""


class MoreText(Struct, tag="more"):
    """In a stream: it goes on the end of the last turn's last part."""

    text: str
    """What the model has written since."""
