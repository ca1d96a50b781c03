"""OpenAI's Responses API.

To a provider, which stores nothing, goes a `request`. Back comes a `reply`, or a refusal for one of the `remedies`.
A client's `asking` has `items` and `tools`, some of them `defined_tools`. A `writer` answers it, with its `output`
under the gateway's own `ids`, or with a `compaction`.
`objects` are the API's other things: lists, conversations, and responses as they are stored.
"""

import re
from collections.abc import Mapping
from typing import Any

from gateway.core.ask import Ask
from gateway.core.prompt import Prompt
from gateway.core.tokens import Usage
from gateway.dialects.base import Destination, Dialect, TurnFacts, status_that_is_not_retried
from gateway.dialects.costs import read_responses_usage
from gateway.dialects.cures import Body
from gateway.dialects.responses import asking
from gateway.dialects.responses.remedies import REMEDIES
from gateway.dialects.responses.reply import ResponsesReply
from gateway.dialects.responses.request import write_request
from gateway.dialects.responses.writer import CompactedWriter, ResponseWriter, error_event
from gateway.errors import GatewayError

_AFTER_ANY_RELAYED_EVENT = 2**31 - 1
_NAMES_FOR_CHATS = {
    "messages": "input",
    "max_tokens": "max_output_tokens",
    "reasoning_effort": "reasoning.effort",
    "response_format": "text.format",
}
"""A fault that is found after the translation names a field of Chat's, which the client never sent."""

# The last event is known by its name, or by a `type` at the top of its data. One that lies deeper is not enough: events
# repeat the client's metadata, and the usage of a stream that seemed to be over would go uncounted.
_LAST_EVENT = re.compile(
    rb"""^event:\ ?response\.(?:completed|incomplete|failed)\r?\ndata:
    | ^data:\ ?\{[^{}\n]*"type":\ ?"response\.(?:completed|incomplete|failed)"
    | "type":\ ?"response\.(?:completed|incomplete|failed)"[^{}\n]*\}\r?$""",
    re.MULTILINE | re.VERBOSE,
)
_NAME_OF_LAST_EVENT = re.compile(rb"response\.(?:completed|incomplete|failed)")
"""It begins with plain text, so it is searched for many times faster."""


class ResponsesDialect(Dialect):
    name = "responses"
    path = "responses"
    remedies = REMEDIES
    client_headers = ("openai-beta",)
    transcript_field = "input"

    def write_request(self, prompt: Prompt, to: Destination) -> Body:
        return write_request(prompt, to)

    def new_reply(self, choices: int = 1) -> ResponsesReply:
        return ResponsesReply()

    def has_last_event(self, lines: bytes) -> bool:
        return bool(_NAME_OF_LAST_EVENT.search(lines) and _LAST_EVENT.search(lines))

    def read_usage(self, usage: dict[str, Any]) -> Usage | None:
        return read_responses_usage(usage)

    def read_request(self, body: bytes, headers: Mapping[str, str]) -> Ask:
        return asking.read_request(body, headers)

    def translate(self, ask: Ask) -> Ask:
        return asking.translate(ask, asking.input_of(ask, {}))

    def new_writer(self, ask: Ask, facts: TurnFacts) -> ResponseWriter:
        return ResponseWriter(ask, facts)

    def error_reply(self, error: GatewayError) -> tuple[int, dict[str, Any]]:
        envelope = error.envelope()
        if theirs := _NAMES_FOR_CHATS.get(re.split(r"[.\[]", error.param or "")[0]):
            envelope["error"]["param"] = theirs
        return status_that_is_not_retried(error), envelope

    def error_event(self, error: GatewayError) -> bytes:
        return error_event(error, sequence_number=_AFTER_ANY_RELAYED_EVENT)


class CompactingDialect(ResponsesDialect):
    """For `/responses/compact`, where the gateway does the work."""

    def read_request(self, body: bytes, headers: Mapping[str, str]) -> Ask:
        return asking.as_compaction(asking.read_request(body, headers))

    def new_writer(self, ask: Ask, facts: TurnFacts) -> ResponseWriter:
        return CompactedWriter(ask, facts)
