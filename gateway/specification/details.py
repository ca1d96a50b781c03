"""What a route's signature cannot say: the headers that it reads, raw bodies, and replies that it writes itself."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field
from typing import Annotated, Any, Literal

from msgspec import Meta

from gateway.api.ledger import UsageTable
from gateway.api.webchat.turns import ChatPage, MoreText
from gateway.core.options import Format, History, Mode
from gateway.formatters import FormattedResult
from gateway.specification import additions
from retrieval import Result

JSON = "application/json"
EVENTS = "text/event-stream"
LINES = "application/x-ndjson"
OCTETS = "application/octet-stream"
BYTES = {"type": "string", "format": "binary"}

HEADERS: dict[str, tuple[Any, str]] = {
    "X-Session-Id": (str, "Gets or creates the session."),
    "X-User-Id": (str, "Who is asking, where many people share a key. The session's `user` wins."),
    "X-Tools": (str, "Allows only these tools: names or globs, with commas between."),
    "X-Output-Format": (Format, "How a tool's result is written. `json` by default."),
    "X-Tool-Mode": (Mode, "Stands in for `gateway.mode`."),
    "X-History": (History, "Stands in for `gateway.history`."),
    "X-Tool-Events": (Literal["true", "false", "1", "0"], "Stands in for `gateway.events`."),
    "Cache-Control": (str, "With `no-cache`, each tool runs, and its result replaces what is cached."),
    "X-Background-Task": (str, "Not empty: no tools and no history, as for a chat UI's title requests."),
    "Mcp-Session-Id": (str, "As the reply to `initialize` gave it, in MCP's revisions before 2026-07-28."),
    "Idempotency-Key": (
        Annotated[str, Meta(max_length=256)],
        "A request that is sent again under this key gets the first one's outcome, and repeats none of its work.",
    ),
}
_CALLER = ("X-Session-Id", "X-User-Id", "X-Tools")

PARAMETERS = {
    "key": "The name of the key that owns the sessions. Only an admin may name another than its own.",
    "after": "Begin after this id, such as the `next` of the page before.",
    "limit": "The size of a page.",
    "path": "A path in the workspace. It may have slashes.",
    "user": "As in `X-User-Id`.",
    "tool_search": "List only `search_tools` and `call_tool`, which find and call the rest.",
    "model": "It may have slashes.",
    "response_id": "The `id` of a stored response.",
    "stream": "Send a background response as events, until it ends.",
    "starting_after": "The `sequence_number` of the last event that the client has had.",
    "conversation_id": "The `id` of a conversation, or of any other session.",
    "item_id": "As the list of items has it.",
    "order": "`asc` puts the oldest first.",
    "session_id": "The session's id.",
    "approval_id": "The `id` of an approval that is waiting.",
    "request_id": "The `x-request-id` of its reply.",
    "tool": "Only this tool's. By default, those of all.",
    "tag": "One of a tool's `cache_tags`, as it was filled in, or a tool's name.",
    "entry_id": "As the list of entries has it.",
    "collection": "The name of a collection of the knowledge base.",
    "doc_id": "The document's id in its collection. It may have slashes.",
    "label": "The passage's label, as a search or a citation has it.",
    "ticket": "As the link has it.",
    "failed": "True for only the failures, and false for only the others.",
    "kind": "Only the events of this kind.",
    "format": "`csv` gives a file for a spreadsheet.",
}
"""What a parameter's name means on every route that does not describe it itself."""


@dataclass(frozen=True, kw_only=True)
class Details:
    """Bodies are given by media type, as `Schemas.of` takes them. For `EVENTS`, that is the JSON of one event."""

    headers: Sequence[str] = ()
    body: Mapping[str, Any] = field(default_factory=dict)
    example: Any = None
    caption: str = ""
    """What the example does, where its fields do not make that plain."""
    reply: Mapping[str, Any] = field(default_factory=dict)
    empty_replies: Mapping[int, str] = field(default_factory=dict)
    error: Any = None
    """What an error may be, besides the envelope."""


_AS_OPENAI = {"type": "object", "description": "As in OpenAI's API."}
_MODELS = {"type": "object", "description": "As in OpenAI's API. An agent is a model that is `owned_by` `toolway`."}
_COUNT = {"type": "object", "description": "As in the vendor's API: `input_tokens` is the size of the prompt."}
_CHUNKS = (additions.ChatCompletionChunk, additions.EventChunk, additions.ErrorEnvelope)
_QUESTION: dict[str, Any] = {"model": "agent", "messages": [{"role": "user", "content": "What is 1234 * 5678?"}]}
_UPLOAD = {
    "file": {"type": "array", "items": BYTES, "description": "The files. Each replaces an earlier one of its name."}
}

_MCP_MESSAGE = Details(
    headers=[*_CALLER, "X-Output-Format", "Mcp-Session-Id"],
    body={JSON: additions.McpMessage},
    example={"jsonrpc": "2.0", "id": 1, "method": "tools/list"},
    reply={JSON: additions.McpMessage, EVENTS: additions.McpMessage},
    empty_replies={202: "A notification, or the answer to a question, was accepted."},
    error=additions.McpMessage,
)
_MCP_NOTICES = Details(headers=[*_CALLER, "Mcp-Session-Id"], reply={EVENTS: additions.McpMessage})

DETAILS = {
    "create_chat_completion": Details(
        headers=list(HEADERS),
        body={JSON: additions.ChatCompletionRequest},
        example=_QUESTION,
        reply={JSON: additions.ChatCompletion, EVENTS: _CHUNKS},
    ),
    "create_response": Details(
        headers=list(HEADERS),
        body={JSON: additions.ResponseRequest},
        example={"model": "agent", "input": "What is 1234 * 5678?"},
        reply={JSON: additions.Response, EVENTS: additions.ResponseEvent},
    ),
    "count_input_tokens": Details(
        headers=_CALLER,
        body={JSON: additions.ResponseRequest},
        example={"model": "agent", "input": "What is 1234 * 5678?"},
        reply={JSON: _COUNT},
    ),
    "retrieve_response": Details(reply={JSON: additions.Response, EVENTS: additions.ResponseEvent}),
    "cancel_response": Details(reply={JSON: additions.Response}),
    "delete_response": Details(reply={JSON: _AS_OPENAI}),
    "list_input_items": Details(reply={JSON: _AS_OPENAI}),
    "create_conversation": Details(example={"metadata": {"topic": "returns"}}, reply={JSON: additions.Conversation}),
    "retrieve_conversation": Details(reply={JSON: additions.Conversation}),
    "update_conversation": Details(reply={JSON: additions.Conversation}),
    "delete_conversation": Details(reply={JSON: _AS_OPENAI}),
    "list_conversation_items": Details(reply={JSON: _AS_OPENAI}),
    "add_conversation_items": Details(
        example={"items": [{"role": "user", "content": "My name is Ada."}]}, reply={JSON: _AS_OPENAI}
    ),
    "retrieve_conversation_item": Details(reply={JSON: _AS_OPENAI}),
    "delete_conversation_item": Details(reply={JSON: additions.Conversation}),
    "create_message": Details(
        headers=list(HEADERS),
        body={JSON: additions.MessagesRequest},
        example=_QUESTION | {"max_tokens": 1024},
        reply={JSON: additions.MessagesReply, EVENTS: additions.MessagesEvent},
        error=additions.MessagesError,
    ),
    "count_message_tokens": Details(
        headers=_CALLER,
        body={JSON: additions.MessagesRequest},
        example=_QUESTION,
        reply={JSON: _COUNT},
        error=additions.MessagesError,
    ),
    "list_models": Details(reply={JSON: _MODELS}),
    "retrieve_model": Details(reply={JSON: _MODELS}),
    "list_tools": Details(headers=_CALLER),
    "call_tool": Details(
        headers=[*_CALLER, "X-Output-Format", "Cache-Control"],
        example={"arguments": {"expression": "6*7"}},
        reply={JSON: FormattedResult},
    ),
    "create_session": Details(
        example={"allowed_tools": ["calculator", "file_*"], "model": "agent"},
        caption="This example pins the session to the model `agent`, which suits a token for a browser. "
        "Leave `model` out if the session should use other models, or its token call tools directly.",
    ),
    "read_chat": Details(reply={JSON: ChatPage, EVENTS: ChatPage | MoreText}),
    "export": Details(reply={LINES: BYTES}),
    "export_user": Details(reply={"application/zip": BYTES}),
    "import_export": Details(body={LINES: BYTES, OCTETS: BYTES}),
    "upload_file": Details(body={OCTETS: BYTES}),
    "download_file": Details(reply={OCTETS: BYTES}),
    "follow_link": Details(reply={OCTETS: BYTES, "image/*": BYTES}),
    "store_credential": Details(example={"value": "the user's token"}),
    "add_documents": Details(
        body={"multipart/form-data": {"type": "object", "properties": _UPLOAD}},
        example={"documents": [{"doc_id": "returns", "content": "Goods may be returned within 30 days."}]},
    ),
    "search_knowledge": Details(headers=_CALLER, example={"query": "Can I return it?", "top_k": 3}),
    "read_passage": Details(reply={JSON: Result, "text/plain": str}),
    "follow_passage_link": Details(reply={JSON: Result, "text/plain": str}),
    "create_key": Details(example={"name": "web", "models": ["agent"], "usd_per_day": 5}),
    "change_key": Details(example={"usd_per_month": 100}),
    "read_usage": Details(reply={JSON: UsageTable, "text/csv": str}),
    "read_metrics": Details(reply={"text/plain": str}),
    "serve_mcp": _MCP_MESSAGE,
    "serve_agent_mcp": _MCP_MESSAGE,
    "follow_mcp": _MCP_NOTICES,
    "follow_agent_mcp": _MCP_NOTICES,
}
"""By the name of the route's function."""
