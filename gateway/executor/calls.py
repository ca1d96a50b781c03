"""A call on its way through the executor: where it comes from, what hooks see of it, and the report of its end."""

import logging
import math
import traceback
from collections.abc import Awaitable, Callable, Mapping, Sequence
from contextlib import AbstractContextManager, nullcontext
from dataclasses import dataclass, field
from typing import Any, Literal, NamedTuple

import msgspec

from gateway.core.calls import Call
from gateway.errors import UnavailableError
from gateway.executor.pages import PageSize
from gateway.executor.registry import Listing
from gateway.formatters import FormattedResult, MadeFile, OutputFormat, ResultMetadata, SignInLink
from gateway.identity import Policy
from gateway.session import Session
from gateway.session.records import CallRecord, Entry, FileRecord, Untrusted
from gateway.toolspec import ToolContext, ToolError, ToolResult

log = logging.getLogger("toolway")

_CHARS_FOR_CODE = 1_000_000  # tools that fit their results to the model's window can give code much more


@dataclass(slots=True)
class ToolCall:
    """What a hook is given."""

    name: str
    arguments: dict[str, Any]
    ctx: ToolContext

    @property
    def context(self) -> Any:
        """The session's or the request's `context`."""
        return self.ctx.context


WaitKind = Literal["approval", "confirmation", "input", "sign_in"]
"""An `approval` is an approver's to decide. The others are the caller's own."""


def wait_id(kind: WaitKind, unique: str) -> str:
    return f"apr_{unique}" if kind == "approval" else f"ask_{unique}"


def asks_the_user(approval_id: str) -> bool:
    return approval_id.startswith("ask_")


class Approval(msgspec.Struct, kw_only=True, omit_defaults=True):
    """A call that is waiting for a person."""

    id: str
    """Decide the call with `POST /api/approvals/{id}`."""
    kind: WaitKind = msgspec.field(default_factory=lambda: "approval")  # a plain default would be left out
    """An `approval` is an approver's to decide. Any other kind asks the user, and only their caller can answer."""
    tool_name: str
    """The tool that would run."""
    arguments: dict[str, Any]
    """What it would run with, after hooks and validation. Secrets are masked. A user sees no text of a hook's."""
    session_id: str | None
    """The call's session, if it has one."""
    user: str | None
    """The user for whom it was called, if there is one."""
    key: str
    """The name of the key that asked for it."""
    call_id: str
    """The call's id."""
    expires_at: float
    """When it is refused if nobody has decided, in seconds since 1970."""
    caused_by: Untrusted | None = None
    """The untrusted result that makes this call need approval, if one does."""
    response_id: str | None = None
    """The background response that goes on once this is decided."""
    message: str | None = None
    """Of an `input` or a `sign_in`: what the user is asked."""
    requested_schema: dict[str, Any] | None = None
    """Of an `input`: the JSON Schema of the answer's `content`."""
    url: str | None = None
    """Where the user is to go, if anywhere."""
    server: str | None = None
    """The MCP server that asks."""
    label: str | None = None
    """That server's own name for the question."""


class Question(NamedTuple):
    """What a person is to be asked about a call. Most of it goes into the `Approval`."""

    kind: WaitKind
    caused_by: Untrusted | None = None
    shown: dict[str, Any] | None = None
    """The arguments, where the person is not to see those that will run."""
    asked: Call | None = None
    """The model's call. With it, the question may end the turn, since the next one can make the call again."""
    message: str | None = None
    requested_schema: dict[str, Any] | None = None
    url: str | None = None
    server: str | None = None
    label: str | None = None


class Wait(msgspec.Struct):
    """A question as it is stored."""

    approval: Approval
    home: str
    asked_at: float
    caller: str = ""
    """The `Policy.owner` of the call."""
    arguments: dict[str, Any] | None = None
    """Those that will run, with secrets masked, where the approval shows others."""
    asked: Call | None = None
    """Set where the question has ended its turn, and the next one brings the answer."""
    request_id: str | None = None
    """Of the request that made the call."""


DISMISSED = "They dismissed the question."
"""The reason of a user who has not said no, but will not answer."""


class Decision(msgspec.Struct, forbid_unknown_fields=True):
    approve: bool
    """True lets the call run. False gives the model an error result."""
    reason: str | None = None
    """Why. It goes into the audit trail, and the model is told the reason for a refusal."""
    content: dict[str, Any] | None = None
    """The answer to an `input`, as its `requested_schema` describes it."""


class Answer(msgspec.Struct):
    approve: bool
    reason: str | None = None
    decided_by: str | None = None
    """The name of the person, or else of the key. None where time ran out."""
    waited: float = 0
    """Seconds since the question."""
    arguments: dict[str, Any] | None = None
    """As they were at the question. Only for a call that is made again, whose hooks may then give others."""
    content: dict[str, Any] | None = None
    caused_by: Untrusted | None = None
    """As in the question. The turn that makes the call again may no longer hold that result."""
    decided_with: str | None = None
    """The name of the person's key, where `decided_by` is a person."""


class Resumable(NamedTuple):
    """A call of a background run. It does not wait in place: the run is put down, and the call is made again later."""

    response_id: str
    home: str
    approval_id: str
    """Each try at the call asks under the same id, to find the answer."""
    announced: Approval | None
    """Set where an earlier try has asked already."""


class CallReport(msgspec.Struct, omit_defaults=True):
    """A `FormattedResult`, and the call that it answers."""

    call_id: str
    """The call's id."""
    arguments: Any
    """As the model gave them, before any hook; its text, where that was not a JSON object."""
    result: ToolResult
    """The outcome, as data."""
    formatted: str
    """The outcome, as the text that the model reads."""
    metadata: ResultMetadata
    """Which tool ran, when, and for how long."""
    files: list[MadeFile] = []
    """What the call made."""
    untrusted: Untrusted | None = None
    """Set where the result is untrusted: to this call, or to one that its code made."""
    sign_in: list[SignInLink] = []
    """Where the user must sign in before the call can succeed."""

    def formatted_result(self) -> FormattedResult:
        return FormattedResult(self.result, self.formatted, self.metadata, self.files, self.sign_in)

    def record(self) -> CallRecord:
        return CallRecord(
            call_id=self.call_id,
            tool_name=self.metadata.tool_name,
            arguments=self.arguments,
            success=self.result.success,
            result=self.result.data,
            error=self.result.error,
            cached=self.metadata.cached,
            elapsed_ms=self.metadata.elapsed_ms,
            untrusted=self.untrusted,
            files=[FileRecord(file.path, file.media_type, file.size) for file in self.files],
        )


@dataclass
class CallSite:
    """Where calls come from. This one stands for a direct call; a turn overrides the methods."""

    policy: Policy
    format: OutputFormat
    page_size: PageSize
    messages: Sequence[Mapping[str, Any]] = ()
    history: Sequence[Entry] = ()
    """The whole conversation, with what has been summarised or left out of `messages`.

    Of a long tape, the messages before the bookmark are `UNREAD`.
    """
    untrusted: dict[str, Untrusted] = field(default_factory=dict)
    """The untrusted calls that have begun here, by id."""
    open_step: Entry | None = None
    """The model's message with the calls that are running, once it is in `history` and on the tape."""
    chain: Session | None = None
    """The tape of a chain of responses that has no session."""
    is_ahead: bool = False
    """Its calls are prefetches. Nobody waits for their results, and nobody may be asked anything for their sake."""
    shows_apps: bool = False
    """Its calls may be an MCP app's, and so may reach the tools that are only for one."""
    ask_user: Callable[[Approval], Awaitable[Decision]] | None = None
    """A direct line to the user, where there is one. A question that takes it is not stored."""

    def own_tool(self, name: str) -> Listing | None:
        """A tool that belongs to this site alone. It needs no permission, and its text is not formatted."""
        return None

    async def keep_whole(self, text: str) -> str | None:
        """Keep a result that is being cut, and return an id to read it by. None: the rest cannot be read."""
        return None

    async def before_asking(self) -> None:
        """Put a `resumable` call on record, so that a crash leaves no question that nothing waits for."""

    def awaiting_approval(self, approval: Approval) -> None:
        """A call has begun to wait for a person."""

    def decided(self, call_id: str, kind: WaitKind, answer: Answer) -> None:
        """That wait is over."""

    def cleared(self, call_id: str) -> None:
        """A call that had guards has passed them."""

    def has_questions(self, asked: Call) -> bool:
        """Whether a person has been asked about this call, or is to be, though its tool may have no rule."""
        return self.wants_confirmation(asked.name)

    def wants_confirmation(self, tool_name: str) -> bool:
        """The request itself asks for it."""
        return False

    def confirmation_of(self, call_id: str) -> Answer | None:
        """Where the user has confirmed the call before it was made."""
        return None

    def shows_waits(self) -> bool:
        """Whether the user sees a stored question while the call waits, and so can answer it."""
        return False

    def defer(self, wait: Wait) -> None:
        """End the turn with this question. Raises `ToolError`, which says what to do, where there is no next turn."""
        raise ToolError(f"{_needs_confirmation(wait)} Show it to them, and send it again with `confirmed: true`.")

    def waiting_for_a_person(self) -> AbstractContextManager[None]:
        """Around that wait."""
        return nullcontext()

    def seconds_left(self) -> float:
        """The longest that a call can wait here."""
        return math.inf

    def resumable(self, call_id: str, kind: WaitKind = "approval") -> Resumable | None:
        """None where a call waits in place. A call can ask one question of each kind in this way."""
        return None

    def was_cut_short(self, call_id: str) -> bool:
        """An earlier try at this call began its side effect, and never reported."""
        return False

    def progress(self, call_id: str, text: str) -> None:
        """A running tool has something to tell. Its secrets are masked."""

    def measured_progress(self, call_id: str, text: str, done: float | None, total: float | None) -> None:
        """The same, with any numbers that it has given."""
        self.progress(call_id, text)

    async def starting(self, call_id: str, *, is_repeatable: bool) -> None:
        """Put on record that this call has begun, since a crash from here on leaves its outcome unknown."""

    async def before_side_effect(self, tool_name: str) -> None:
        """The tool runs only if this returns."""

    async def finished(self, report: CallReport) -> None:
        """Called with each report, even one that comes after the caller has been cancelled."""


class DirectSite(CallSite):
    guard: Callable[[str], Awaitable[None]] | None = None
    is_confirmed = False
    _has_side_effect = False

    def confirmation_of(self, call_id: str) -> Answer | None:
        return Answer(True) if self.is_confirmed else None

    async def before_side_effect(self, tool_name: str) -> None:
        if self.guard:
            await self.guard(tool_name)
        self._has_side_effect = True

    async def finished(self, report: CallReport) -> None:
        try:
            if self.policy.session:
                await self.policy.session.add_beside(Entry(kind="call", call=report.record()))
        except UnavailableError as error:
            if not self._has_side_effect:
                raise
            # An error would make the caller try again, so it gets the result.
            log.warning("A call of %s is missing from its session's tape: %s", report.metadata.tool_name, error.message)


class CodeSite(DirectSite):
    """A running call that makes calls of its own. Their results go to it and to the tape, and not to the model."""

    def __init__(self, outer: CallSite, waiting: Callable[[], AbstractContextManager[None]]) -> None:
        whole = PageSize(max(outer.page_size.chars, _CHARS_FOR_CODE))
        super().__init__(outer.policy, OutputFormat.JSON, whole, outer.messages, outer.history, outer.untrusted)
        self.open_step = outer.open_step
        self.chain = outer.chain
        self.guard = outer.before_side_effect
        self.is_ahead = outer.is_ahead
        self.ask_user = outer.ask_user
        self._outer = outer
        self._waiting = waiting

    def awaiting_approval(self, approval: Approval) -> None:
        self._outer.awaiting_approval(approval)

    def decided(self, call_id: str, kind: WaitKind, answer: Answer) -> None:
        self._outer.decided(call_id, kind, answer)

    def wants_confirmation(self, tool_name: str) -> bool:
        return self._outer.wants_confirmation(tool_name)

    def shows_waits(self) -> bool:
        return self._outer.shows_waits()

    def defer(self, wait: Wait) -> None:
        raise ToolError(f"{_needs_confirmation(wait)} Code cannot ask for that here, so call the tool directly.")

    def seconds_left(self) -> float:
        return self._outer.seconds_left()

    def waiting_for_a_person(self) -> AbstractContextManager[None]:
        return self._waiting()


def _needs_confirmation(wait: Wait) -> str:
    return f"This call of {wait.approval.tool_name!r} needs the user's confirmation, and did not run."


def trace_of(error: BaseException) -> str:
    """For the log: its type and where it was raised, but not its message, which may quote the user."""
    return "".join([f"{type(error).__name__}\n", *traceback.format_tb(error.__traceback__)[-4:]]).rstrip()
