"""A try whose request the gateway wrote, and whose reply it reads."""

import asyncio
from collections.abc import Awaitable, Callable
from contextlib import suppress

from gateway.core.prompt import Prompt
from gateway.core.reply import Delta
from gateway.dialects import sse
from gateway.dialects.fields import stops_of
from gateway.dialects.growing import LONGEST_HOLD_SECONDS, GrowingCalls
from gateway.dialects.reading import IncomingReply, ended_too_soon
from gateway.dialects.stops import StopCutter
from gateway.dialects.tagged import TaggedCalls
from gateway.errors import UpstreamError
from gateway.records import ModelActivity
from gateway.upstream.attempt import Attempt, Outcome
from gateway.upstream.client import Request
from gateway.upstream.response import UpstreamResponse

Show = Callable[[list[Delta]], Awaitable[None]]

_SHOWN_ONCE = frozenset(("content", "refusal", "tool_calls"))


class ModelQuestion(Attempt):
    growing: GrowingCalls | None = None
    """With this, `show` is also given the calls of the client's tools."""
    watch: Callable[["ModelQuestion"], None] | None = None
    """Told each time that a streamed reply with calls has grown."""
    _release_at: float | None = None
    _has_begun = False
    _has_hung_up = False

    def __init__(
        self,
        prompt: Prompt,
        request: Request,
        reply: IncomingReply,
        show: Show | None,
        tagged: TaggedCalls | None,
        cutter: StopCutter | None,
    ) -> None:
        """`show` is given the output as it arrives. Without it, the output is `held`."""
        self.prompt = prompt
        self.request = request
        self.reply = reply
        self.prompt_tokens = 0 if prompt.is_one_off else prompt.tokens
        self.held: list[Delta] = []
        self._show = show
        self._tagged = tagged
        self._cutter = cutter

    async def read(self, response: UpstreamResponse, activity: ModelActivity) -> None:
        """A provider may stream when it was not asked to, or the other way round."""
        self._has_begun = True
        if response.is_stream(self.prompt.stream):
            await self._read_stream(response, activity)
        elif delta := self.reply.feed_body(await response.read()):
            await self._pass_on([delta])
        named = self.reply.stop_sequence
        if named is not None and self.reply.api == "chat" and named not in stops_of(self.prompt):
            self.reply.stop_sequence = None  # it is one of the chat template's
        if self._cutter or self._tagged:
            await self._end_filters()

    async def _end_filters(self) -> None:
        """Pass on the text that they have held back, and give the reply what they have found."""
        if cutter := self._cutter:
            self._cutter = None
            if rest := cutter.flush():
                await self._pass_on([{"content": rest}])
            if cutter.matched is not None:
                self.reply.cut_at(cutter.matched, cutter.text)
        if tagged := self._tagged:
            self._tagged = None
            if rest := tagged.flush():
                await self._pass_on([{"content": rest}])
            if calls := tagged.calls():
                self.reply.take_calls_from_text(calls, tagged.text)

    def outcome(self) -> Outcome:
        reply = self.reply
        is_finished = bool(reply.finish_reason) and not self._has_hung_up
        return Outcome(reply.id, reply.model, reply.usage, reply.receipt, is_finished, reply.finish_reason)

    def has_output(self) -> bool:
        return self.reply.has_output

    def estimate(self) -> tuple[int, int]:
        return self.prompt.tokens, self.reply.estimate_output() if self._has_begun else 0

    async def _read_stream(self, response: UpstreamResponse, activity: ModelActivity) -> None:
        events = sse.EventReader()
        reply = self.reply
        size = 0
        while not (events.done or reply.ended):
            try:
                if reply.drafts and self.growing:
                    block = await self._next_block_with_calls(response, self.growing)
                else:
                    block = await response.next_lines()
            except UpstreamError:
                if not reply.finish_reason:
                    raise
                block = b""  # the reply is whole; at most its usage is lost
            size += len(block)
            response.check_size(size)
            deltas: list[Delta] = []
            try:
                self._feed(events.feed(block) if block else events.flush(), deltas, activity)
            except UpstreamError:
                await self._pass_on(deltas)  # the text before an error goes out first, however the bytes were split
                raise
            await self._pass_on(deltas)
            if not block:
                break
            if self._cutter and self._cutter.matched is not None and not reply.finish_reason:
                self._has_hung_up = True  # which stops the model
                return
        if not reply.is_complete(had_done_marker=events.done):
            raise ended_too_soon()
        if block:
            await response.drain()

    async def _next_block_with_calls(self, response: UpstreamResponse, growing: GrowingCalls) -> bytes:
        """The calls that are held go out if the model takes long over them."""
        if growing.is_released or not growing.theirs(self.reply.drafts):
            return await response.next_lines()
        self._release_at = self._release_at or asyncio.get_running_loop().time() + LONGEST_HOLD_SECONDS
        with suppress(TimeoutError):
            async with asyncio.timeout_at(self._release_at):
                return await response.next_lines()
        growing.is_released = True
        if news := growing.news_in(self.reply.drafts):
            await self._pass_on([news])
        return await response.next_lines()

    def _feed(self, payloads: list[object], deltas: list[Delta], activity: ModelActivity) -> None:
        """`deltas` gains what the client may see."""
        reply = self.reply
        for payload in payloads:
            if delta := reply.feed(payload):
                deltas.append(delta)
            if reply.drafts and self.growing and (news := self.growing.news_in(reply.drafts)):
                deltas.append(news)
            if activity.first_output is None and (delta or reply.has_output):
                activity.output_began()
        if reply.drafts and self.watch:
            self.watch(self)

    async def _pass_on(self, deltas: list[Delta]) -> None:
        if self._cutter:
            deltas = [kept for delta in deltas if (kept := self._cutter.filter(delta))]
        if self._tagged:
            deltas = [kept for delta in deltas if (kept := self._tagged.filter(delta))]
        if not self._show:
            self.held += deltas
        elif deltas:
            # Reasoning that is shown twice does no harm, so it does not rule out another try.
            if not self.reached_client:
                self.reached_client = not all(map(_SHOWN_ONCE.isdisjoint, deltas))
            await self._show(deltas)
