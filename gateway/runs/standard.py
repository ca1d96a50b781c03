"""Standard mode: one model call, whose tool calls are the client's to run."""

from dataclasses import dataclass, field, replace
from typing import Any, NamedTuple

import msgspec

from gateway.core.calls import Call
from gateway.core.messages import Message, gist
from gateway.core.prompt import Prompt
from gateway.core.reply import Delta, Reply
from gateway.core.state import without_state
from gateway.core.tokens import estimate_body, estimate_message
from gateway.dialects import DIALECTS, ReplyWriter
from gateway.dialects.base import Ending
from gateway.dialects.sink import JSON_HEADERS, STREAM_HEADERS, Sink
from gateway.dialects.tap import Tap
from gateway.dialects.tool_images import with_images_after_results
from gateway.errors import UpstreamError
from gateway.events import Output
from gateway.executor import ToolExecutor
from gateway.identity import Bill
from gateway.relay.relayed import Relayed
from gateway.session import Entry
from gateway.turn import Turn, reasoning
from gateway.turn.conversation import Conversation
from gateway.turn.notes import Notes
from gateway.turn.toolset import Catalogue, Offer
from gateway.turn.visible import VisibleReply
from gateway.turn.window import Window
from gateway.upstream import Affinity, ModelCall, Question, Upstreams


class Answer(NamedTuple):
    """A reply, of which the client has yet to get the end."""

    ending: Ending
    last_bytes: bytes
    entry: Entry | None = None
    """For the conversation, if that keeps it."""
    is_complete: bool = True


class CannotRelayError(Exception):
    """The request is still in its client's API, and has come to an upstream that cannot take it so."""


@dataclass
class StandardMode:
    turn: Turn
    sink: Sink
    writer: ReplyWriter | None
    executor: ToolExecutor
    bill: Bill
    notes: Notes
    conversation: Conversation | None
    """Without one, the messages are left as the client sent them."""
    relayed_to: str | None = field(default=None, init=False)
    _window: Window | None = field(default=None, init=False)
    _translation: "_Translation | None" = field(default=None, init=False)

    @property
    def name(self) -> str:
        """Of the model that is answering."""
        return self._translation.model if self._translation else self.turn.model

    async def run(self, upstreams: Upstreams) -> Answer | None:
        """None: it was to be relayed, and has come to an upstream that cannot take it."""
        turn, conversation = self.turn, self.conversation
        stored_at = turn.relaying.stored_at if turn.relaying else None
        last = conversation.last_upstream if conversation else stored_at
        call = upstreams.call(turn.model, turn.deadline, self.bill, Affinity(turn.conversation_key, last))
        self._window = window = Window(turn, conversation) if conversation else None
        try:
            answered = await call.run(lambda: self._prepare(call), window.shrink if window else None)
        except CannotRelayError:
            return None
        except UpstreamError as error:
            if self._translation:
                error.body = None  # it is in an API that the client does not speak
            raise
        if isinstance(answered, Relayed):
            return _end_relayed(call, answered)
        return await self._end_translated(call, answered)

    async def _prepare(self, call: ModelCall) -> Relayed | Question:
        """A fallback may speak another API than the upstream before it, so each try is decided afresh."""
        self._translation = None
        api, relaying, upstream = self.turn.ask.api, self.turn.relaying, call.upstream
        if not relaying:
            return await (self._relayed(call) if api == "chat" and api in upstream.apis else self._translated(call))
        has_the_rest = relaying.stored_at in (None, upstream.name)
        if not (has_the_rest and api in upstream.apis):
            raise CannotRelayError
        return await self._relayed(call)

    def _offer(self) -> Offer:
        catalogue = Catalogue(self.turn, self.executor)
        ours = catalogue.permitted() if self.turn.ask.options.tools else []
        return catalogue.offer(ours) if ours else Offer(catalogue.theirs, catalogue.their_tokens)

    # The upstream speaks the client's API

    async def _relayed(self, call: ModelCall) -> Relayed:
        turn, ask, upstream, dialect = self.turn, self.turn.ask, call.upstream, DIALECTS[self.turn.ask.api]
        body, prompt_tokens = await self._relayed_body(call)
        lacks_usage = ask.stream and not (turn.relaying or ask.wants_streamed_usage)  # only Chat's streams can
        adds_usage = lacks_usage and upstream.settings.stream_usage and await self._counts_exactly(call)
        if adds_usage:
            body["stream_options"] = (ask.get("stream_options") or {}) | {"include_usage": True}
        encoded = msgspec.json.encode(body)
        if turn.relaying:
            request = upstream.relayed_request(dialect, encoded, turn.relaying.headers, turn.relaying.query)
        else:
            request = upstream.request(dialect, encoded)
        reply = dialect.new_reply(ask.choices) if turn.session else None
        tap = Tap(dialect, upstream.secrets.redact_bytes, reply, hides_usage=adds_usage)
        self.relayed_to = upstream.name
        relayed = Relayed(request, tap, self.sink, lambda: estimate_body(encoded))
        relayed.prompt_tokens, relayed.asked_to_stream = prompt_tokens, ask.stream
        return relayed

    async def _counts_exactly(self, call: ModelCall) -> bool:
        return self.bill.has_budget or await call.upstream.prices.of(call.model) is not None

    async def _relayed_body(self, call: ModelCall) -> tuple[dict[str, Any], int]:
        """The client's fields as they came, but for what the gateway adds. Also the prompt's tokens, if known."""
        ask, body = self.turn.ask, self.turn.fields()
        if call.model != ask.model:
            body["model"] = call.model
        offer = self._offer() if ask.options.tools or self._window else None
        if offer and offer.tools and ask.options.tools:
            body["tools"] = offer.tools
        if offer and self._window:
            fitted = await self._window.fit(call, offer.tokens)
            body["messages"] = list(map(without_state, with_images_after_results(fitted.messages)))
            return call.adapter.mend_history(DIALECTS[ask.api], body), fitted.tokens
        if ask.has_developer_message and call.upstream.settings.developer_role == "system":
            body["messages"] = list(map(_as_system, ask.get("messages")))
        return body, 0

    # It does not

    async def _translated(self, call: ModelCall) -> Question:
        turn, ask, offer = self.turn, self.turn.ask, self._offer()
        if self._window:
            fitted = await self._window.fit(call, offer.tokens)
            messages, tokens = fitted.messages, fitted.tokens
        else:
            messages = ask.messages()
            tokens = offer.tokens + sum(map(estimate_message, messages))
            if call.upstream.settings.developer_role == "system":
                messages = list(map(_as_system, messages))
        if not self._is_recorded:
            for index, entry in (await reasoning.restore(self.notes, messages)).items():
                if entry.message and entry.upstream == call.upstream.name:
                    messages[index] = entry.message
        self.writer = self.writer or DIALECTS[ask.api].new_writer(ask, turn.facts)
        self._translation = translation = _Translation(self.writer, self.sink, call.model)
        choice, own = turn.setting("tool_choice"), turn.own_fields
        prompt = Prompt(messages, turn.fields(), offer.tools, choice, ask.stream, tokens, own_fields=own)
        question = call.question(prompt, translation.show if ask.stream else None)
        translation.reply = question.reply
        self.sink.begin(200, STREAM_HEADERS if ask.stream else JSON_HEADERS)
        return question

    async def _end_translated(self, call: ModelCall, answered: Question) -> Answer:
        translation, reply = self._translation, answered.reply
        assert translation
        await translation.show(answered.held)
        calls = reply.calls(set())
        shown = translation.visible.message([each.for_client(each.id) for each in calls])
        entry = _entry_of(call, reply, calls, shown)
        if not self._is_recorded:
            await reasoning.keep(self.notes, answered.prompt.messages[-1], entry)
        reason = reply.cut_short or ("tool_calls" if calls else "stop")
        ending = Ending(reply.public_extras() | shown, reason, call.usage or {}, call.usage or {})
        return Answer(
            ending, translation.writer.finish(ending, translation.model), entry if self._is_recorded else None
        )

    @property
    def _is_recorded(self) -> bool:
        """The conversation keeps the reply, and gives its reasoning back in later turns."""
        return bool(self.turn.session or self.turn.wants_reasoning_back)


def _end_relayed(call: ModelCall, relayed: Relayed) -> Answer:
    tap = relayed.tap
    entry = None
    if reply := tap.whole_reply:
        calls = reply.calls(set())
        as_sent = [each if each.replaced_id is None else replace(each, id=each.replaced_id) for each in calls]
        entry = _entry_of(call, reply, calls, reply.message(as_sent))
    usage = call.usage or {}
    return Answer(Ending({}, "stop", usage, usage), relayed.ending, entry, tap.finished and not tap.failed)


def _entry_of(call: ModelCall, reply: Reply, calls: list[Call], shown: Message) -> Entry:
    message = reply.message(calls)
    entry = Entry(kind="message", message=message, upstream=call.upstream.name)
    if shown != message and gist(shown) != gist(message):
        entry.shown = shown
    return entry


class _Translation:
    """A reply on its way to the client, in the client's API."""

    def __init__(self, writer: ReplyWriter, sink: Sink, asked_for: str) -> None:
        self.writer = writer
        self.visible = VisibleReply()
        self.reply = Reply()
        self._sink = sink
        self._asked_for = asked_for

    @property
    def model(self) -> str:
        return self.reply.model or self._asked_for

    async def show(self, deltas: list[Delta]) -> None:
        self.visible.add(deltas)
        if deltas and (data := self.writer.render(Output(deltas), self.model)):
            await self._sink.write(data)


def _as_system(message: Message) -> Message:
    return message | {"role": "system"} if message["role"] == "developer" else message
