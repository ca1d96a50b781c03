"""What the auto loop tells of a turn while it runs."""

from collections.abc import Awaitable, Callable, Sequence
from typing import Any, ClassVar, Literal

from msgspec import UNSET, Struct, UnsetType

from gateway.core.messages import Message
from gateway.core.reply import Delta
from gateway.core.tokens import Usage
from gateway.executor import Approval, CallReport
from gateway.formatters import MadeFile, SignInLink

StopReason = Literal["answered", "client_tools", "max_steps", "repeated", "confirmation"]


class CitedSource(Struct, frozen=True, kw_only=True):
    """A passage of the knowledge base that an answer cites."""

    doc_id: str
    """The document's id in its collection."""
    collection: str
    """The collection that holds the document."""
    title: str
    """The document's title."""
    url: str
    """The document's own URL, or else a link to the passage that needs no key, and expires."""
    page: int | None
    """The passage's page, from 1, if the document has pages."""
    heading: str | None
    """The heading above the passage, if there is one."""
    label: str
    """As it stands in the answer, between square brackets."""
    passage_url: str
    """The path of the gateway's route that gives the passage, for a key or a token. It does not expire."""


class Report(Struct):
    """The reply's `gateway` object."""

    session_id: str | None
    """The turn's session, if it has one."""
    steps: int
    """How many times the model was asked in this turn."""
    stop_reason: StopReason | None
    """Null only in the error of a turn that failed."""
    tool_results: list[CallReport]
    """Each call that the gateway ran, with its result."""
    files: list[MadeFile] = []
    """What the turn's tools made."""
    sources: list[CitedSource] = []
    """The passages that the answer cites, in the order of their first mention."""
    waiting_for: list[Approval] | UnsetType = UNSET
    """Where `stop_reason` is `confirmation`: the calls that the next request confirms or refuses."""
    sign_in: list[SignInLink] | UnsetType = UNSET
    """The MCP servers that the user must sign in to, if any, each with a link. The model never sees it."""

    def __post_init__(self) -> None:
        for result in self.tool_results:
            for link in result.sign_in:
                others = [each for each in self.sign_in or () if each.server != link.server]
                self.sign_in = [*others, link]


class Output(Struct, omit_defaults=True):
    """Pieces of the model's text, refusal or reasoning that arrived together."""

    kind: ClassVar = "output"
    deltas: list[Delta]
    is_step_line: bool = False
    """The gateway has written it, for an agent with `show_steps`."""

    @property
    def text(self) -> str:
        return "".join(delta.get("content", "") for delta in self.deltas)

    @property
    def reasoning(self) -> str:
        return "".join(delta.get("reasoning_content") or delta.get("reasoning", "") for delta in self.deltas)


class ToolCalled(Struct):
    kind: ClassVar = "tool_call"
    call_id: str
    """The call's id. Its result has the same one."""
    tool_name: str
    """The tool that the model called."""
    arguments: Any
    """As the model gave them."""
    confirmation_id: str | UnsetType = UNSET
    """Where the user confirmed the call in answer to the last turn."""


class ToolReturned(Struct):
    kind: ClassVar = "tool_result"
    report: CallReport


class ApprovalRequired(Struct):
    kind: ClassVar = "approval_required"
    approval: Approval
    """The call that waits, and the id to decide it by."""


class ApprovalDecided(Struct):
    """Only in a background turn."""

    kind: ClassVar = "approval_decided"
    call_id: str
    """The id of the call that waited."""
    approve: bool
    """Whether it may run."""
    reason: str | None
    """Why, if a reason was given."""


class ToolProgress(Struct):
    kind: ClassVar = "tool_progress"
    call_id: str
    """The id of the running call."""
    tool_name: str
    """The tool that is running."""
    text: str
    """What it says of its progress, for a person to read."""


class Abandoned(Struct):
    """A crash cut the model's reply short, and it is asked again. The output since the last tool event is void."""

    kind: ClassVar = "abandoned"


class Compacted(Struct):
    """Older messages were summarised, or left out of the prompt. The tape still has them."""

    kind: ClassVar = "compaction"
    method: Literal["summary", "trim"]
    """Whether the messages were summarised or only left out."""
    messages: int
    """How many messages."""


class Finished(Struct):
    """The last event. By now the turn is stored."""

    kind: ClassVar = "finished"
    message: Message
    """As the client sees it: the text of every step, and only the client's own calls."""
    finish_reason: str
    usage: Usage
    report: Report
    last_usage: Usage
    """Of the last step alone."""
    ignored: Sequence[str] = ()
    """The request's fields that the model would not take as they were given."""
    stop_sequence: str | None = None
    """The one that ended the text, where that is known."""


Event = (
    Output
    | ToolCalled
    | ToolProgress
    | ToolReturned
    | ApprovalRequired
    | ApprovalDecided
    | Abandoned
    | Compacted
    | Finished
)

Emit = Callable[[Event], Awaitable[None]]
"""Hands an event to whoever watches the turn, and waits while they are slow."""
