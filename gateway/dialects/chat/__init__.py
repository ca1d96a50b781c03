"""OpenAI's Chat Completions, in both directions.

From a client comes a `request`, and a `completion` goes back. From a provider comes a `reply`, with its `calls`, or a
refusal that one of the `remedies` may cure.
"""

from collections.abc import Mapping
from typing import Any

from gateway.core.ask import Ask
from gateway.core.prompt import Prompt
from gateway.core.tokens import Usage, reported_usage
from gateway.dialects import sse
from gateway.dialects.base import Destination, Dialect, TurnFacts
from gateway.dialects.chat.completion import Completion
from gateway.dialects.chat.remedies import REMEDIES
from gateway.dialects.chat.reply import ChatReply
from gateway.dialects.chat.request import read_request, write_request
from gateway.dialects.costs import read_responses_usage
from gateway.dialects.cures import Body
from gateway.errors import GatewayError


class ChatDialect(Dialect):
    name = "chat"
    path = "chat/completions"
    remedies = REMEDIES

    def write_request(self, prompt: Prompt, to: Destination) -> Body:
        return write_request(prompt, to)

    def new_reply(self, choices: int = 1) -> ChatReply:
        return ChatReply(first_of_several=choices > 1)

    def read_usage(self, usage: dict[str, Any]) -> Usage | None:
        if "input_tokens" in usage and "prompt_tokens" not in usage:  # the paths for images and audio count so
            return read_responses_usage(usage)
        return reported_usage(usage)

    def read_request(self, body: bytes, headers: Mapping[str, str]) -> Ask:
        return read_request(body, headers)

    def new_writer(self, ask: Ask, facts: TurnFacts) -> Completion:
        return Completion(ask, facts)

    def error_event(self, error: GatewayError) -> bytes:
        return sse.event(error.envelope())
