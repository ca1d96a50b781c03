"""What is stored. A change to these structs is a change to the format, and to its version."""

import secrets
import time
from datetime import UTC, datetime
from functools import partial
from typing import Annotated, Any, Literal

import msgspec
from msgspec import UNSET, Meta, Struct, UnsetType, field

from gateway.common.lazy import lazy
from gateway.core import messages, tokens
from gateway.core.messages import Message
from gateway.core.options import Mode, Patterns
from gateway.errors import BadRequestError, TooLargeError

EXPORT_VERSION = 2
"""Version 1 had no `failure` and no `removal`, and did not say who had written to a session, or what it had spent."""

PER_DOLLAR = 10**9
"""Money is counted in whole numbers, which add up exactly."""
CONTEXT_BYTES = 256 * 1024
_LONGEST_ID = 200

INTERRUPTED = "The call was interrupted before it returned. It may or may not have taken effect."

Moment = Annotated[datetime, Meta(tz=True)]
Place = tuple[str | int, ...]


def check_session_id(session_id: object) -> None:
    """An id is only ever data, but it has to fit in one segment of a URL."""
    text = session_id if isinstance(session_id, str) else ""
    fits = 0 < len(text) <= _LONGEST_ID and text.isprintable() and text == text.strip()
    if not fits or "/" in text or "\\" in text or text in (".", ".."):
        raise BadRequestError(
            f"session_id must be text of 1 to {_LONGEST_ID} printable characters, with no slash or backslash, "
            "no space at either end, and not `.` or `..`.",
            param="session_id",
            code="invalid_value",
        )


def check_context(context: Any) -> None:
    """It is part of the record, which every request in the session reads."""
    if len(msgspec.json.encode(context)) > CONTEXT_BYTES:
        raise TooLargeError(f"A session's context can have up to {CONTEXT_BYTES} bytes, as JSON.", param="context")


def as_json(value: Any, name: str) -> Any:
    """A copy of a program's value, as any store would give it back."""
    try:
        return msgspec.json.decode(msgspec.json.encode(value))
    except (TypeError, ValueError) as error:
        raise BadRequestError(f"{name} is not JSON: {error}.", param=name, code="invalid_value") from None


now = partial(datetime.now, UTC)


def new_uid() -> str:
    return secrets.token_hex(12)


class SessionSpec(Struct, kw_only=True, forbid_unknown_fields=True):
    """What the creator of a session chooses."""

    session_id: str | None = None
    """1 to 200 printable characters, with no slash or backslash. Random by default."""
    allowed_tools: Patterns | None = None
    """Names or globs of the tools that it may use. Null: all that its key may."""
    denied_tools: Patterns = []
    """Names or globs of the tools that it may not use. A denial wins."""
    collections: Patterns | None = None
    """Names or globs of the knowledge base's collections that it may search. Null: all that its key may."""
    mode: Mode | None = None
    """The mode of requests that do not choose one. Null: the key's."""
    model: Annotated[str, Meta(min_length=1, max_length=256)] | None = None
    """Pins the session to this model or agent. Its token then cannot change the prompt or call tools directly."""
    user: Annotated[str, Meta(max_length=256)] | None = None
    """The user that every request in the session acts as. Null: each request's own."""
    context: Any = None
    """Up to 256 KiB of any JSON, for tools and hooks. The model never sees it."""
    ttl: Annotated[float, Meta(ge=0, le=1e9)] | None = None
    """Idle seconds until the session is deleted; 0 keeps it. `sessions.ttl` by default."""
    max_tokens: Annotated[int, Meta(ge=0, le=2**53)] | None = None
    """The most tokens that it may spend in all, in prompts and answers. After that, a turn gets 429."""
    max_usd: Annotated[float, Meta(ge=0, le=1e6)] | None = None
    """The most US dollars that it may spend in all. With it, a model that has no price is refused."""


class SessionRecord(SessionSpec, kw_only=True):
    session_id: str
    ttl: float = 0
    key: str
    uid: str = field(default_factory=new_uid)
    """Tells this session from an earlier or later one of the same id."""
    stamp: str = field(default_factory=new_uid)
    """Changes with every change of settings, for compare-and-swap."""
    created_at: Moment = field(default_factory=now)
    token_hash: str | None = None
    gone: bool = False
    """Marks the id of a restricted session that has been deleted, so that it cannot come back unrestricted."""
    response_id: str | UnsetType = UNSET
    """The background response that has the session until it ends. An export leaves it out."""
    users: list[str] | UnsetType = UNSET
    """Where it has no `user`: the named users who have written to it."""

    # Every turn advances these three.
    last_entry: int = 0
    last_active: float = field(default_factory=time.time)
    tokens_spent: int = 0

    @property
    def restricted(self) -> bool:
        """A user and a context count, since tools rely on them to know whose data they may touch."""
        limits = (self.allowed_tools, self.collections, self.model, self.max_tokens, self.max_usd, self.context)
        return bool(self.denied_tools or self.user) or any(limit is not None for limit in limits)

    @property
    def everybody(self) -> list[str]:
        """The named users who have a part in it."""
        writers = self.users or []
        if self.user and self.user not in writers:
            return [self.user, *writers]
        return writers

    def marker(self) -> "SessionRecord | None":
        """What is left in its place once it is deleted."""
        return SessionRecord(key=self.key, session_id=self.session_id, gone=True) if self.restricted else None

    @property
    def expires_at(self) -> float | None:
        return self.last_active + self.ttl if self.ttl else None

    def expired(self, now: float) -> bool:
        expires_at = self.expires_at
        return expires_at is not None and expires_at <= now


class Untrusted(Struct, kw_only=True, frozen=True):
    """A call whose result may carry a stranger's instructions."""

    tool_name: str
    """The tool that gave the result."""
    call_id: str
    """The call's id."""


class FileRecord(Struct, frozen=True):
    """A file that a call made, as it was then."""

    path: str
    """Its path in the workspace."""
    media_type: str
    """Such as `image/png`."""
    size: int
    """In bytes."""


class CallRecord(Struct, kw_only=True, omit_defaults=True):
    call_id: str
    """The call's id."""
    tool_name: str
    """The tool that was called."""
    arguments: Any
    """As the model or the client gave them, before any hook."""
    success: bool
    """Whether the call succeeded."""
    result: Any
    """The data that it returned."""
    error: str | None
    """Why it failed, if it did."""
    cached: bool
    """The cache answered, so the tool did not run."""
    elapsed_ms: float
    """Milliseconds that the call took."""
    untrusted: Untrusted | None = None
    """This call, or one that its code made."""
    files: list[FileRecord] = []
    """What it made."""


class Summary(Struct, kw_only=True):
    """Stands for the messages from `start` up to `end`, counted along the branch that it was made on."""

    text: str
    """What the model is shown in place of those messages."""
    start: int
    """The position of the first message that it stands for, from 0."""
    end: int
    """The position after the last one."""


class Failure(Struct, kw_only=True, frozen=True):
    """Why a turn ended with no reply."""

    code: str
    """The error's code, or `cancelled`."""
    message: str
    """The error in words."""


class Value(Struct, frozen=True, array_like=True):
    """A large value of an entry's."""

    place: Place
    """As in `("message", "content", 1)`."""
    digest: str
    size: int
    is_attachment: bool


class Apart(Struct, frozen=True):
    """An entry's large values, and what a turn needs to know of the whole entry without reading them."""

    values: list[Value]
    gist: str | None
    tokens: int


class Entry(Struct, kw_only=True, omit_defaults=True, dict=True):
    """One item on a tape. Entries of kind `message` form the conversation; the others hang beside it."""

    id: int = 0
    """Its number on the tape, from 1."""
    parent_id: int | None = None
    """The message before this one."""
    kind: Literal["message", "system", "summary", "call", "removal"]
    """A `call` is one that a client or code made directly. The model is never shown it."""
    created_at: Moment = field(default_factory=now)
    """When it was added, in `sessions.timezone`."""
    message: Message | None = None
    """As the model sees it."""
    hidden: bool = False
    """The client did not see this message: it is a step of the gateway's."""
    aside: bool = False
    """It is on a side branch, which left the conversation as it was."""
    shown: Message | None = None
    """What the client saw at this point, where that differs: a reply has the text of all its steps."""
    aliases: dict[str, str] | None = None
    """The call ids that the client was given, and the model's own."""
    upstream: str | None = None
    """Who wrote the message, and so who may be sent its extra fields."""
    call: CallRecord | None = None
    """Of a tool's result, or a direct call: what was called, and how it went."""
    summary: Summary | None = None
    """Of a `summary`: its text, and the messages that it stands for."""
    failure: Failure | None = None
    """Of the last message of a turn that failed or was stopped: why."""
    untrusted: Untrusted | None = None
    """Of a client's copy of a reply: the untrusted result that its turn had read."""
    removed: list[int] | None = None
    """Of a `removal`: the ids of the messages that are no longer part of the conversation."""
    asks: list[str] | None = None
    """Of a reply that asks the user to confirm calls: the ids of those confirmations."""
    model: str | None = None
    """Of a request's last message: the model or the agent that was asked."""
    turn: str | None = None
    """The id of the turn that wrote this reply, where that is a response of the Responses API."""

    def __post_init__(self) -> None:
        self.role: str = self.message.get("role", "") if self.message else ""
        self.apart: Apart | None = None
        """Set on an entry of a `Tape` that has stand-ins for its large values. `Session.reader` restores those."""

    @property
    def seen(self) -> Message | None:
        return self.shown or (None if self.hidden else self.message)

    @lazy
    def gist(self) -> str | None:
        seen = self.seen
        return messages.gist(seen) if seen else None

    @lazy
    def tokens(self) -> int:
        return tokens.estimate_message(self.message) if self.message else 0
