"""One step of the auto loop: the conversation so far goes to the model, and a reply comes back."""

from collections.abc import Callable
from typing import Any

from msgspec import Struct

from gateway.core.messages import Message
from gateway.core.prompt import Prompt
from gateway.core.reply import Delta, Reply
from gateway.core.tokens import Usage
from gateway.dialects.faults import is_unwanted_call
from gateway.dialects.growing import GrowingCalls
from gateway.errors import UpstreamError
from gateway.events import Emit, Output
from gateway.identity import Bill
from gateway.turn.conversation import Conversation
from gateway.turn.toolset import Offer
from gateway.turn.turn import Turn
from gateway.turn.window import Window
from gateway.upstream import Affinity, ModelQuestion, Upstreams


class Answered(Struct):
    reply: Reply
    upstream: str
    messages: list[Message]
    """What the model was sent."""
    held: list[Delta]
    """Output that has not been emitted."""
    usage: Usage


class UpstreamModel:
    def __init__(
        self, turn: Turn, conversation: Conversation, upstreams: Upstreams, bill: Bill, written_before: int
    ) -> None:
        """`written_before` is the tokens that the model wrote in this turn before the bill was opened."""
        self._turn = turn
        self._conversation = conversation
        self._upstreams = upstreams
        self._bill = bill
        self._written_before = written_before
        self._window = Window(turn, conversation)
        self._reply = Reply()
        self._asked_for = turn.model
        self._given_fields = turn.fields()

    @property
    def name(self) -> str:
        """Of the model that is answering, as its provider names it."""
        return self._reply.model or self._asked_for

    async def take_step(
        self,
        offer: Offer,
        choice: Any,
        emit: Emit,
        *,
        live: bool,
        growing: Callable[[], GrowingCalls] | None = None,
        watch: Callable[[ModelQuestion], None] | None = None,
    ) -> Answered | None:
        """`live` emits the output as it arrives. None: the provider refused a call that was made against `none`.

        `growing` makes what passes the client's calls on, for each try.
        """
        turn = self._turn
        affinity = Affinity(turn.conversation_key, self._conversation.last_upstream)
        call = self._upstreams.call(turn.model, turn.deadline, self._bill, affinity)

        async def show(deltas: list[Delta]) -> None:
            await emit(Output(deltas))

        async def prepare() -> ModelQuestion:
            fitted = await self._window.fit(call, offer.tokens)
            if fitted.compacted:
                await emit(fitted.compacted)
            fields = self._fields()
            prompt = Prompt(
                fitted.messages, fields, offer.tools, choice, turn.ask.stream, fitted.tokens, own_fields=turn.own_fields
            )
            question = call.question(prompt, show if live else None)
            if growing:
                question.growing = growing()
            question.watch = watch
            self._reply = question.reply
            self._asked_for = call.model
            return question

        try:
            answered = await call.run(prepare, self._window.shrink)
        except UpstreamError as error:
            if offer.tools and choice == "none" and is_unwanted_call(error):
                return None
            raise
        return Answered(answered.reply, call.upstream.name, answered.prompt.messages, answered.held, call.usage or {})

    def _fields(self) -> dict[str, Any]:
        """Under a limit for the whole turn, a step may write what the earlier ones have left."""
        limit = self._turn.ask.max_turn_tokens
        if not limit:
            return self._given_fields
        left = limit - self._written_before - self._bill.usage.get("completion_tokens", 0)
        return self._given_fields | {"max_tokens": max(left, 1)}
