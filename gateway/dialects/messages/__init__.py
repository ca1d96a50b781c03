"""Anthropic's Messages API.

To a provider goes a `request`, with its content `blocks` and its `schemas`. Back comes a `reply`, or a refusal for one
of the `remedies`. A client's `asking` has `content` and `tools`. It is answered by a `writer`, or with one of the
`errors`.
"""

import re
from collections.abc import Mapping
from typing import Any

from gateway.core.ask import Ask
from gateway.core.prompt import Prompt
from gateway.core.tokens import Usage
from gateway.dialects.base import Destination, Dialect, TurnFacts, status_that_is_not_retried
from gateway.dialects.costs import read_messages_usage
from gateway.dialects.cures import Body
from gateway.dialects.messages import asking, errors
from gateway.dialects.messages.remedies import REMEDIES
from gateway.dialects.messages.reply import MessagesReply
from gateway.dialects.messages.request import write_request
from gateway.dialects.messages.writer import MessageWriter
from gateway.errors import GatewayError

_LAST_EVENT = re.compile(rb'^data: ?\{ ?"type": ?"message_stop"', re.MULTILINE)


class MessagesDialect(Dialect):
    name = "messages"
    path = "messages"
    remedies = REMEDIES
    required_fields = ("max_tokens",)
    client_headers = ("anthropic-version", "anthropic-beta")

    def write_request(self, prompt: Prompt, to: Destination) -> Body:
        return write_request(prompt, to)

    def headers(self, api_key: str | None) -> dict[str, str]:
        return {"anthropic-version": "2023-06-01"} | ({"x-api-key": api_key} if api_key else {})

    def new_reply(self, choices: int = 1) -> MessagesReply:
        return MessagesReply()

    def has_last_event(self, lines: bytes) -> bool:
        return b"message_stop" in lines and bool(_LAST_EVENT.search(lines))

    def read_usage(self, usage: dict[str, Any]) -> Usage | None:
        return read_messages_usage(usage)

    def read_request(self, body: bytes, headers: Mapping[str, str]) -> Ask:
        return asking.read_request(body, headers)

    def translate(self, ask: Ask) -> Ask:
        return asking.translate(ask)

    def new_writer(self, ask: Ask, facts: TurnFacts) -> MessageWriter:
        return MessageWriter(ask, facts)

    def error_reply(self, error: GatewayError) -> tuple[int, dict[str, Any]]:
        return status_that_is_not_retried(error), errors.envelope(error)

    def error_event(self, error: GatewayError) -> bytes:
        return errors.error_event(error)
