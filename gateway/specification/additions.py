"""What the gateway adds to the APIs of OpenAI and Anthropic. These types only describe: nothing is decoded into them.

Each has our own fields, and those of the vendor's that mean something more here. All are open to any other.
"""

from typing import Annotated, Any, Literal

from msgspec import UNSET, Meta, Struct, UnsetType

from gateway import events
from gateway.core.options import GatewayOptions
from gateway.executor import Approval, CallReport
from gateway.formatters import MadeFile, SignInLink

Object = dict[str, Any]


class _Request(Struct, kw_only=True):
    model: str | None = None
    """A provider's model, or an agent. `agent` always exists: the default model, with every permitted tool."""
    tools: list[Object] | None = None
    """The client's own, whose calls are returned to it. In Responses and Messages, also hosted ones, which a tool of
    the gateway's serves where that is permitted."""
    tool_choice: str | Object | None = None
    """In auto mode, forcing a tool binds only the first step."""
    gateway: GatewayOptions | None = None
    """The mode, the session, the gateway's tools, and its other options."""


class ChatCompletionRequest(_Request):
    """As in OpenAI's Chat Completions. Any field that is not listed here goes to the provider as it is."""

    messages: Annotated[list[Object], Meta(min_length=1)]
    """With a session, either the new messages or the whole transcript."""
    user: str | None = None
    """Who is asking, where neither the session nor `X-User-Id` says. Failing this, `safety_identifier`."""
    n: int | None = None
    """Above 1 only in standard mode."""
    parallel_tool_calls: bool | None = None
    """False also makes the gateway run a step's calls in turn."""
    response_format: Object | None = None
    """With a JSON format, auto mode sends only the text of the step that calls no tool."""


class ResponseRequest(_Request):
    """As in OpenAI's Responses. Unless it is relayed, what cannot be honoured is named in `gateway.ignored`."""

    background: bool | None = None
    """Answer at once, and run the turn apart from the connection. Follow it with `GET /responses/{id}`."""
    conversation: str | Object | None = None
    """Go on from the end of that conversation, or of any other session."""
    parallel_tool_calls: bool | None = None
    """False also makes the gateway run a step's calls in turn."""
    max_tool_calls: Annotated[int, Meta(ge=0)] | None = None
    """The most calls that the gateway may run."""
    max_output_tokens: Annotated[int, Meta(ge=1)] | None = None
    """Over all steps. A response that reaches it is `incomplete`."""


class MessagesRequest(_Request):
    """As in Anthropic's Messages. Unless it is relayed, what cannot be honoured is named in `gateway.ignored`."""

    messages: Annotated[list[Object], Meta(min_length=1)]
    """With a session, either the new messages or the whole transcript."""
    system: str | list[Object] | None = None
    """An agent's own system prompt comes before it."""
    max_tokens: Annotated[int, Meta(ge=1)] | UnsetType = UNSET
    """For each step. Only a count of tokens may leave it out."""


class ChatCompletion(Struct):
    """OpenAI's `chat.completion`. In standard mode it is the provider's, unchanged.

    In auto mode the message has the text of every step, only the calls that are the client's to run, and a
    `url_citation` for each mention of a source. `usage` is summed over the steps.
    """

    gateway: events.Report | UnsetType = UNSET
    """Only in auto mode."""


class ToolCallEvent(events.ToolCalled, tag_field="event", tag=events.ToolCalled.kind):
    """The gateway is about to run a tool."""


class ToolResultEvent(CallReport, tag_field="event", tag=events.ToolReturned.kind):
    """A tool has finished."""


class ApprovalRequiredEvent(events.ApprovalRequired, tag_field="event", tag=events.ApprovalRequired.kind):
    """A call waits for a person, who decides it at `/api/approvals`."""


class ApprovalDecidedEvent(events.ApprovalDecided, tag_field="event", tag=events.ApprovalDecided.kind):
    """In a background response: a call's wait for a person is over."""


class AbandonedEvent(events.Abandoned, tag_field="event", tag=events.Abandoned.kind):
    """In a background response: a crash cut the model's reply short, and it is asked again."""

    item_ids: list[str]
    """The items that no longer count."""


class ToolProgressEvent(events.ToolProgress, tag_field="event", tag=events.ToolProgress.kind):
    """A running tool says how it is getting on."""


class CompactionEvent(events.Compacted, tag_field="event", tag=events.Compacted.kind):
    """Older messages were summarised, or left out of the prompt."""


TurnEvent = (
    ToolCallEvent
    | ToolProgressEvent
    | ToolResultEvent
    | ApprovalRequiredEvent
    | ApprovalDecidedEvent
    | AbandonedEvent
    | CompactionEvent
)


class ChatCompletionChunk(Struct):
    """OpenAI's `chat.completion.chunk`."""

    gateway: events.Report | UnsetType = UNSET
    """In auto mode, on the chunk that has the finish reason."""


class EventChunk(Struct):
    """A `chat.completion.chunk` with an empty delta. It is sent only where the request asks for `gateway.events`."""

    gateway: TurnEvent
    """What happened. Its `event` says which kind it is."""


class TurnReport(Struct):
    """The `gateway` object of Responses and Messages. In standard mode it has only `ignored`."""

    ignored: list[str] = []
    """What the request asked for that could not be honoured."""
    stop_sequence: str | UnsetType = UNSET
    """The one that ended the text, where that is known."""
    session_id: str | None = None
    """The turn's session, if it has one."""
    steps: int | UnsetType = UNSET
    """How many times the model was asked in this turn."""
    stop_reason: str | UnsetType = UNSET
    """Why the turn ended, as in a `Report`."""
    tool_results: list[CallReport] = []
    """Each call that the gateway ran, with its result."""
    files: list[MadeFile] = []
    """What the turn's tools made."""
    sources: list[events.CitedSource] = []
    """The passages that the answer cites, in the order of their first mention."""
    sign_in: list[SignInLink] = []
    """The MCP servers that the user must sign in to, each with a link. The model never sees it."""
    usage: Object | UnsetType = UNSET
    """As in Chat Completions, summed over the steps."""
    waiting_for: list[Approval] = []
    """Of a background response: the calls that wait for a person. It stays `in_progress` meanwhile. Of any other:
    those that its `mcp_approval_request` items ask about."""


class Response(Struct):
    """OpenAI's `response`. Where the request is relayed, it is the provider's, unchanged.

    A call that the gateway ran is an `mcp_call` in `output`. `usage` has the input of the last step, which is the size
    of the context, and the output of all steps.
    """

    gateway: TurnReport | UnsetType = UNSET
    """What the gateway did in this turn."""


class ResponseEvent(Struct):
    """An event of OpenAI's Responses. Its `sequence_number` is counted once, over all steps."""

    response: Response | UnsetType = UNSET
    """In an event about the whole response: its state at that point."""
    gateway: TurnEvent | UnsetType = UNSET
    """In a `response.in_progress`, where the request asks for `gateway.events`: what happened."""


class Conversation(Struct):
    """OpenAI's `conversation`."""

    id: str
    """Also that of its session."""
    gateway: dict[str, str] | None = None
    """Only while a background response runs in it: `{response_id}`."""


class MessagesReply(Struct):
    """Anthropic's `message`. Where the request is relayed, it is the provider's, unchanged.

    A `tool_use` is the client's to run. `usage` has the input of the last step, and the output of all steps.
    """

    gateway: TurnReport | UnsetType = UNSET
    """What the gateway did in this turn."""


class MessagesEvent(Struct):
    """An event of Anthropic's Messages."""

    gateway: Object | UnsetType = UNSET
    """A `message_delta` has the `TurnReport`. With `gateway.events`, a `ping` has what an `EventChunk` would."""


class ErrorDetail(Struct):
    message: str
    """What is wrong, for a person to read."""
    type: str
    """The broad kind of error, such as `invalid_request_error`."""
    param: str | None
    """The field or the header at fault."""
    code: str | None
    """The exact cause, for a program to test, such as `model_not_found`."""


class ErrorEnvelope(Struct):
    """Every route's errors, and the last chunk of a stream that fails."""

    error: ErrorDetail
    """What went wrong."""
    gateway: events.Report | UnsetType = UNSET
    """With 424: what had run before the turn failed."""


class MessagesError(Struct):
    """Anthropic's envelope, whose error also has `param` and `code`."""

    type: Literal["error"]
    """The kind of object."""
    error: ErrorDetail
    """What went wrong."""


class McpMessage(Struct):
    """A JSON-RPC message, as MCP defines it."""

    jsonrpc: Literal["2.0"]
    """The version of JSON-RPC."""
