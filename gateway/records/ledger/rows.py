"""What the ledger holds. These are stored as they are, so a field may be added with a default, but never changed."""

from datetime import UTC, datetime, timedelta
from typing import Any, Literal, TypeVar

from msgspec import Struct, field

from gateway.records.activities import ToolOutcome

Kind = Literal["tool_call", "decision", "confirmation", "definition", "admin", "deletion"]
Outcome = Literal[ToolOutcome, "approved", "timed_out"]

MOST_TOOL_CALLS = 200
"""In one request's record. The audit trail has them all."""


def now() -> datetime:
    return datetime.now(UTC)


class ModelCallRecord(Struct, kw_only=True, gc=False):
    """One try at one upstream."""

    upstream: str
    """The name of the upstream that was tried."""
    model: str
    """The model that it was asked for."""
    start_ms: float
    """Milliseconds from the beginning of the request to this try."""
    duration_ms: float
    """Milliseconds that the try took."""
    fallback: bool = False
    """The upstream stood in for one that had failed, in this request or shortly before it."""
    first_token_ms: float | None = None
    """Milliseconds until its first output. Null where that was not seen."""
    status: int | None = None
    """Of the provider's reply. Null where there was none."""
    error: str | None = None
    """The error's code, if the try failed."""
    message: str | None = None
    """The error in the provider's own words."""
    request_id: str | None = None
    """The provider's id for this try."""
    input_tokens: int = 0
    """All of the prompt's, cached or not."""
    cached_tokens: int = 0
    """Those of `input_tokens` that were read from the provider's cache."""
    cache_write_tokens: int = 0
    """Those of `input_tokens` that were written to the provider's cache."""
    output_tokens: int = 0
    """Tokens that the model wrote."""
    estimated: bool = False
    """The provider did not report all of the tokens, so the gateway counted them."""
    usd: float | None = None
    """The cost in US dollars. Null where the model has no known price, or no tokens were used."""
    saved_usd: float | None = None
    """US dollars that the provider's prompt cache took off the price, less what writing to it added."""
    prompt: str | None = None
    """The end of the body that was sent. Only with `ledger.content`."""
    answer: str | None = None
    """Only with `ledger.content`."""

    @property
    def failed(self) -> bool:
        return self.error not in (None, "cancelled")


class ToolCallRecord(Struct, kw_only=True):
    call_id: str
    """The call's id."""
    tool_name: str
    """The tool that was called."""
    arguments: Any
    """With secrets masked, and long values cut."""
    outcome: ToolOutcome
    """How it ended. `denied` is for lack of permission."""
    message: str | None = None
    """Its error, if it has one."""
    start_ms: float
    """Milliseconds from the beginning of the request to this call."""
    duration_ms: float
    """Milliseconds that the call took."""
    waited_ms: float = 0
    """The milliseconds of `duration_ms` that were spent waiting for a person."""
    approver: str | None = None
    """The person who decided it, or else the key that did. Null if it needed no approval."""
    approver_key: str | None = None
    """Where the approver is a person: the key whose user they are, such as `identity`."""
    reason: str | None = None
    """The reason that the approver gave."""
    event_id: str | None = None
    """The id of its event in the audit trail."""


class RequestSummary(Struct, kw_only=True):
    id: str
    """The reply's `x-request-id`."""
    created_at: datetime
    """When the request began."""
    key: str | None
    """Null where the request had no valid key."""
    user: str | None
    """The user for whom it was made, if there is one."""
    session_id: str | None
    """Its session, if it has one."""
    route: str
    """The method and the path's template. `turn` or `call` for work outside any HTTP request."""
    model: str | None
    """The model or agent that was asked for."""
    upstream: str | None
    """That of the last try."""
    status: int
    """Of the reply. 0 where there was none."""
    failed: bool
    """Also true for a stream that failed after its 200. A client that leaves is no failure."""
    error: str | None
    """The error's code, or `cancelled`."""
    message: str | None
    """The error's message, if there was one."""
    duration_ms: float
    """Milliseconds that the request took. For a background response, until its run was last put down or ended."""
    input_tokens: int
    """Tokens in the prompts of all its model calls, cached or not."""
    cached_tokens: int
    """Those of `input_tokens` that were read from the provider's cache."""
    output_tokens: int
    """Tokens that the model wrote, in all its calls."""
    usd: float | None
    """US dollars, summed over the calls that have a price. Null where none has."""
    role: str | None = None
    """The person's roles, in order of name and with commas between."""
    agent: str | None = None
    """The `model`, where that is an agent."""

    @property
    def ended_at(self) -> datetime:
        return self.created_at + timedelta(milliseconds=self.duration_ms)


class RequestRecord(RequestSummary, kw_only=True):
    model_calls: list[ModelCallRecord]
    """Each try at an upstream, failed ones too."""
    tool_calls: list[ToolCallRecord]
    """Each call of one of the gateway's tools."""

    def add_model_call(self, call: ModelCallRecord) -> None:
        self.model_calls.append(call)
        self.model = self.model or call.model or None
        self.upstream = call.upstream
        self.input_tokens += call.input_tokens
        self.cached_tokens += call.cached_tokens
        self.output_tokens += call.output_tokens
        if call.usd is not None:
            self.usd = (self.usd or 0) + call.usd


class AuditEvent(Struct, kw_only=True):
    id: str
    """The event's id."""
    kind: Kind
    """`definition` is a new or changed tool of an MCP server. `admin` is any
    change that an admin made, and `deletion` something that another key deleted."""
    created_at: datetime = field(default_factory=now)
    """When it began."""
    key: str
    """Who made the change. For a call and its decision, who asked for the call."""
    user: str | None = None
    """The user for whom the call was made, or whose things were changed."""
    user_key: str | None = None
    """Set where an admin changed the things of another key's user: that key."""
    session_id: str | None = None
    """Its session, if it has one."""
    request_id: str | None = None
    """The `x-request-id` of the request that it was part of."""
    action: str | None = None
    """Of a change: its method and path, or its command."""
    tool_name: str | None = None
    """Of a call or a decision: the tool."""
    call_id: str | None = None
    """Of a call or a decision: the call's id."""
    arguments: Any = None
    """Of the call or the change, with secrets masked and long values cut."""
    outcome: Outcome
    """`unfinished`: a call with side effects is under way, or its process died before it ended."""
    message: str | None = None
    """The call's error, if it has one."""
    duration_ms: float | None = None
    """Milliseconds that the call took."""
    waited_ms: float | None = None
    """The milliseconds of `duration_ms` that were spent waiting for a person."""
    approver: str | None = None
    """The person who decided the call, or else the key that did."""
    approver_key: str | None = None
    """Where the approver is a person: the key whose user they are, such as `identity`."""
    reason: str | None = None
    """The reason that the approver gave."""
    confirmed: bool | None = None
    """Whether the user confirmed the call. Null if they were not asked."""
    prefetch: bool = False
    """The gateway made the call by itself, in case the model would."""


CallRow = TypeVar("CallRow", AuditEvent, ToolCallRecord)


class Rows(Struct):
    """Any of them may be a part of a row that the ledger has, or that very row again."""

    requests: list[RequestRecord] = []
    events: list[AuditEvent] = []
