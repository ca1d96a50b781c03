"""Standard mode: one model call, whose tool calls are the client's to run.

This is for a request that the gateway adds to, or translates. Any other is a `relay`.
"""

from dataclasses import replace

from msgspec import Struct

from gateway.core.calls import Call
from gateway.core.messages import Message, gist
from gateway.core.prompt import Prompt
from gateway.core.reply import Delta, Reply
from gateway.core.tokens import Usage, estimate_message
from gateway.dialects import CHAT, DIALECTS, ReplyWriter, tuning
from gateway.dialects.base import Ending
from gateway.dialects.chat.request import write_messages
from gateway.dialects.growing import GrowingCalls
from gateway.dialects.sink import JSON_HEADERS, STREAM_HEADERS, Sink
from gateway.errors import UpstreamError
from gateway.events import Output
from gateway.executor import ToolExecutor
from gateway.identity import Bill
from gateway.relay.relay import as_attempt
from gateway.relay.relayed import Relayed
from gateway.session import Entry
from gateway.turn import Turn, reasoning
from gateway.turn.conversation import Conversation
from gateway.turn.notes import Notes
from gateway.turn.toolset import Catalogue, Offer
from gateway.turn.visible import VisibleReply
from gateway.turn.window import Window
from gateway.upstream import Affinity, ModelCall, ModelQuestion, Upstreams
from gateway.upstream.route import Route


class PendingReply(Struct, frozen=True):
    """A reply, of which the client has yet to get the end."""

    ending: Ending
    last_bytes: bytes
    entry: Entry | None = None
    """For the conversation, if that keeps it."""
    is_complete: bool = True

    @classmethod
    def of(cls, relayed: Relayed, usage: Usage, entry: Entry | None = None) -> "PendingReply":
        is_complete = relayed.tap.finished and not relayed.tap.failure
        return cls(Ending({}, "stop", usage, usage), relayed.ending, entry, is_complete)


class StandardMode(Struct):
    turn: Turn
    sink: Sink
    writer: ReplyWriter | None
    executor: ToolExecutor
    bill: Bill
    notes: Notes
    conversation: Conversation | None
    """Without one, the messages are left as the client sent them."""
    _window: Window | None = None
    _translation: "_Translation | None" = None

    @property
    def name(self) -> str:
        """Of the model that is answering."""
        return self._translation.model if self._translation else self.turn.model

    async def run(self, upstreams: Upstreams, route: Route | None) -> PendingReply:
        """`route` is that of a relay which has come to an upstream that needs the request translated."""
        turn = self.turn
        conversation = self.conversation
        if route:
            call = upstreams.call_along(route, self.bill)
        else:
            last = conversation.last_upstream if conversation else None
            call = upstreams.call(turn.model, turn.deadline, self.bill, Affinity(turn.conversation_key, last))
        self._window = window = Window(turn, conversation) if conversation else None
        try:
            answered = await call.run(lambda: self._prepare(call), window.shrink if window else None)
        except UpstreamError as error:
            if self._translation:
                error.body = None  # it is in an API that the client does not speak
            raise
        if isinstance(answered, Relayed):
            return _end_relayed(call, answered)
        return await self._end_translated(call, answered)

    async def _prepare(self, call: ModelCall) -> Relayed | ModelQuestion:
        """A fallback may speak another API than the upstream before it, so each try is decided afresh."""
        self._translation = None
        if self.turn.ask.api == "chat" and "chat" in call.upstream.apis:
            return await self._relayed(call)
        return await self._translated(call)

    def _offer(self) -> Offer:
        catalogue = Catalogue(self.turn, self.executor)
        ours = catalogue.permitted() if self.turn.ask.options.tools else []
        return catalogue.offer(ours) if ours else Offer(catalogue.theirs, catalogue.their_tokens)

    # Both the client and the upstream speak Chat

    async def _relayed(self, call: ModelCall) -> Relayed:
        """The client's fields go up as they came, but for what the gateway adds."""
        ask = self.turn.ask
        body = self.turn.fields()
        prompt_tokens = 0
        offer = self._offer() if ask.options.tools or self._window else None
        if offer and offer.tools and ask.options.tools:
            body["tools"] = offer.tools
        if offer and self._window:
            fitted = await self._window.fit(call, offer.tokens)
            body["messages"] = write_messages(fitted.messages)
            prompt_tokens = fitted.tokens
        reply = CHAT.new_reply(ask.choices) if self.turn.session else None
        relayed = await as_attempt(ask, dict(body), call, self.bill, self.sink, reply=reply)
        relayed.prompt_tokens = prompt_tokens
        return relayed

    # One of them does not

    async def _translated(self, call: ModelCall) -> ModelQuestion:
        turn = self.turn
        ask = turn.ask
        offer = self._offer()
        if self._window:
            fitted = await self._window.fit(call, offer.tokens)
            messages = fitted.messages
            tokens = fitted.tokens
        else:
            messages = ask.messages()
            tokens = offer.tokens + sum(map(estimate_message, messages))
        if not self._is_recorded:
            for index, entry in (await reasoning.restore(self.notes, messages)).items():
                if entry.message and entry.upstream == call.upstream.name:
                    messages[index] = entry.message
        self.writer = self.writer or DIALECTS[ask.api].new_writer(ask, turn.facts)
        self._translation = translation = _Translation(self.writer, self.sink, call.model, VisibleReply())
        choice = turn.setting("tool_choice")
        own = turn.own_fields
        prompt = Prompt(messages, turn.fields(), offer.tools, choice, ask.stream, tokens, own_fields=own)
        question = call.question(prompt, translation.show if ask.stream else None)
        if ask.stream and offer.tools:
            question.growing = GrowingCalls()
        translation.reply = question.reply
        self.sink.begin(200, STREAM_HEADERS if ask.stream else JSON_HEADERS)
        return question

    async def _end_translated(self, call: ModelCall, answered: ModelQuestion) -> PendingReply:
        translation = self._translation
        reply = answered.reply
        assert translation
        await translation.show(answered.held)
        calls = reply.calls(set())
        shown = translation.visible.message([each.for_client(each.id) for each in calls])
        entry = _entry_of(call, reply, calls, shown)
        is_recorded = self._is_recorded
        if not is_recorded:
            await reasoning.keep(self.notes, answered.prompt.messages[-1], entry)
        reason = reply.cut_short or ("tool_calls" if calls else "stop")
        usage = call.usage or {}
        ignored = tuning.as_named_in(self.turn.ask, reply.ignored)
        ending = Ending(reply.public_extras() | shown, reason, usage, usage, None, ignored, reply.stop_sequence)
        last_bytes = translation.writer.finish(ending, translation.model)
        return PendingReply(ending, last_bytes, entry if is_recorded else None)

    @property
    def _is_recorded(self) -> bool:
        """The conversation keeps the reply, and gives its reasoning back in later turns."""
        return bool(self.turn.session or self.turn.wants_reasoning_back)


def _end_relayed(call: ModelCall, relayed: Relayed) -> PendingReply:
    tap = relayed.tap
    entry = None
    if reply := tap.whole_reply:
        calls = reply.calls(set())
        as_sent = [each if each.replaced_id is None else replace(each, id=each.replaced_id) for each in calls]
        entry = _entry_of(call, reply, calls, reply.message(as_sent))
    return PendingReply.of(relayed, call.usage or {}, entry)


def _entry_of(call: ModelCall, reply: Reply, calls: list[Call], shown: Message) -> Entry:
    message = reply.message(calls)
    entry = Entry(kind="message", message=message, upstream=call.upstream.name)
    if shown != message and gist(shown) != gist(message):
        entry.shown = shown
    return entry


class _Translation(Struct):
    """A reply on its way to the client, in the client's API."""

    writer: ReplyWriter
    sink: Sink
    asked_for: str
    visible: VisibleReply
    reply: Reply | None = None

    @property
    def model(self) -> str:
        return (self.reply and self.reply.model) or self.asked_for

    async def show(self, deltas: list[Delta]) -> None:
        self.visible.add(deltas)
        if deltas and (data := self.writer.render(Output(deltas), self.model)):
            await self.sink.write(data)
