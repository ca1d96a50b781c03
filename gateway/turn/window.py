"""Fitting a conversation to the model's window. The work is in proportion to the window, however long the tape is."""

import logging
import sys
from dataclasses import dataclass

from gateway.config import ContextSettings
from gateway.core import transcript
from gateway.core.messages import Message, without_extras
from gateway.core.tokens import estimate, estimate_message
from gateway.dialects.faults import is_overflow
from gateway.errors import BadRequestError, UpstreamError
from gateway.events import Compacted
from gateway.session import Entry
from gateway.session.records import Summary
from gateway.turn.conversation import Conversation
from gateway.turn.summary import keep_summary, kept_summary, summarise
from gateway.turn.turn import Turn
from gateway.upstream import ModelCall
from gateway.upstream.windows import ContextWindow

log = logging.getLogger("toolway")

_AFTER_OVERFLOW = 0.6
_LONGEST_STRIDE, _LEAST_KEPT = 2 / 3, 1 / 4
"""Shares of the room: the most that one trim drops, and the least that it leaves."""


@dataclass(slots=True)
class Fitted:
    messages: list[Message]
    tokens: int
    """An estimate, with the tools, before the model's own scale."""
    compacted: Compacted | None


class Window:
    """The system message, the original task and the latest user message always stay. A call stays with its results."""

    _window: ContextWindow
    """Of the model that is being fitted for."""

    def __init__(self, turn: Turn, conversation: Conversation) -> None:
        self._turn = turn
        self._conversation = conversation
        self._entries = entries = conversation.draft.entries
        self._settings = turn.agent.context if turn.agent else ContextSettings()
        self._summarises = turn.mode == "auto" and self._settings.policy == "summarize"
        start = conversation.start
        self._summary = conversation.draft.tape.summary_of(entries, start) if self._summarises else None
        self._pins = _first_and_last_of_the_user(entries, start)
        self._pinned_tokens = sum([entries[index].tokens for index in self._pins])
        self._system_tokens = estimate_message(conversation.system) if conversation.system else 0
        self._ceiling = sys.maxsize
        self._last_tokens = 0
        self._reported_cut = 0

    def shrink(self, error: UpstreamError) -> bool:
        """If the provider found the prompt too long, make the next one smaller. That is tried once."""
        if self._ceiling < sys.maxsize or not (self._turn.may_be_trimmed and is_overflow(error)):
            return False
        self._ceiling = int(self._last_tokens * _AFTER_OVERFLOW)
        return True

    async def fit(self, call: ModelCall, tool_tokens: int) -> Fitted:
        """The messages for the upstream that the call goes to next."""
        fixed = self._system_tokens + tool_tokens
        self._window = await call.upstream.windows.of(call.model)
        room = self._budget(call) - fixed
        self._check_fits(call, fixed + self._pinned_tokens)  # before a summary is paid for
        upstream = call.upstream
        cut, compacted = await self._compact(call, room)
        if call.upstream is not upstream:  # the summary fell back, perhaps to a smaller window
            self._window = await call.upstream.windows.of(call.model)
            room = self._budget(call) - fixed
            cut = await self._steady(self._cut(room), room)

        pinned = [self._entries[index] for index in self._pins if index < cut]
        kept = pinned + self._entries[cut:]
        tokens = self._summary_tokens + sum(entry.tokens for entry in kept)
        if session := self._turn.session:
            kept = await session.reader.for_prompt(kept)
        messages = [_message(entry, call) for entry in kept]
        if tokens > room:
            messages, tokens = transcript.clip_results(messages, tokens, room)
        self._last_tokens = tokens + fixed
        self._check_fits(call, self._last_tokens)
        if self._summary:
            after_task = 1 if pinned else 0
            messages[after_task:after_task] = transcript.recap(self._summary.text, messages[after_task:])
        if self._left_out(cut):
            seam = len(messages) - (len(self._entries) - cut) + 1  # up to the first message after what was left out
            messages[:seam] = transcript.join_user_messages(messages[:seam])
        system = self._conversation.system
        return Fitted(transcript.in_legal_order(system, messages), self._last_tokens, compacted)

    async def _compact(self, call: ModelCall, room: int) -> tuple[int, Compacted | None]:
        """Summarise if that is needed. Returns where the entries to send begin, and any news for the client."""
        if not self._turn.may_be_trimmed:
            return self._floor, None
        compacted = None
        cut = self._cut(room)
        if not self._left_out(cut):
            return cut, None
        if self._summarises and not (self._summary or self._turn.session):
            self._summary = await kept_summary(self._conversation.notes, self._entries)
            cut = self._cut(room)
        if self._left_out(cut) and self._summarises and await self._summarise(call, room):
            compacted = Compacted("summary", self._left_out(self._floor, self._conversation.start))
            cut = self._cut(room)
        cut = await self._steady(cut, room)
        if self._left_out(cut) and cut > self._reported_cut:
            compacted = compacted or Compacted("trim", self._left_out(cut))
            self._reported_cut = cut
        return cut, compacted

    def _budget(self, call: ModelCall) -> int:
        """The most tokens in a prompt, by our estimate."""
        upstream, agent = call.upstream, self._turn.agent
        if not self._turn.may_be_trimmed:
            return sys.maxsize
        asked = self._turn.ask.max_tokens or (agent and agent.max_tokens)
        window = self._window.tokens
        for_reply = min(max(asked, 0), window // 2) if asked else min(window // 8, 8192)
        allowed = min(window - for_reply, self._settings.max_tokens or sys.maxsize)
        return min(int(allowed / upstream.token_scale(call.model)), self._ceiling)

    @property
    def _floor(self) -> int:
        return self._summary.end if self._summary else self._conversation.start

    @property
    def _summary_tokens(self) -> int:
        return estimate(self._summary.text) + transcript.RECAP_TOKENS if self._summary else 0

    def _cut(self, room: int) -> int:
        """The index from which all the rest fits. The last step is kept in any case."""
        entries, pins = self._entries, self._pins
        room -= self._summary_tokens + self._pinned_tokens
        count = self._settings.max_messages if self._settings.policy == "last_messages" else sys.maxsize
        cut = end = len(entries)
        for index in range(end - 1, self._floor - 1, -1):
            entry = entries[index]
            if index not in pins:
                room -= entry.tokens
            if cut < end and (room < 0 or end - index > count):
                break
            if entry.role != "tool":
                cut = index
        return cut

    async def _steady(self, cut: int, room: int) -> int:
        """Move a cut to where it stays put for many turns, so that the provider's prompt cache holds.

        Picture a mark at every `stride` tokens from the start of the conversation. The cut is at the first mark from
        which the rest fits. That depends on nothing but the messages, so every replica finds the same one.
        """
        entries = self._entries
        if not self._left_out(cut) or self._is_cut_by_count(cut):
            return cut
        room -= self._summary_tokens
        stride = self._stride(room)
        to_mark = -await self._conversation.draft.tokens_before(cut) % stride
        if sum(entry.tokens for entry in entries[cut:]) - to_mark < room * _LEAST_KEPT:
            return cut  # a long message has just been left out, which made room enough
        for index in range(cut + 1, len(entries)):
            to_mark -= entries[index - 1].tokens
            if to_mark < 0:
                break
            if entries[index].role != "tool":
                cut = index
        return cut

    def _stride(self, room: int) -> int:
        """Taken from the settings, since the room itself moves a little with each reply's reported usage."""
        stride = min(self._window.tokens, self._settings.max_tokens or sys.maxsize) // 2
        while stride > max(room * _LONGEST_STRIDE, 1):
            stride = stride * 3 // 4
        return max(stride, 1)

    def _is_cut_by_count(self, cut: int) -> bool:
        """`last_messages` keeps its exact count wherever that fits."""
        if self._settings.policy != "last_messages":
            return False
        earlier = cut - 1  # the next place for a cut, since a call stays with its results
        while earlier > self._floor and self._entries[earlier].role == "tool":
            earlier -= 1
        return len(self._entries) - earlier > self._settings.max_messages

    def _left_out(self, cut: int, since: int | None = None) -> int:
        since = self._floor if since is None else since
        if cut == since:
            return 0
        return cut - since - sum(since <= index < cut for index in self._pins)

    async def _summarise(self, call: ModelCall, room: int) -> bool:
        """Free half of the room, so that the summary serves for many turns before the next is needed."""
        end = self._cut(room // 2)
        end = next((i for i in range(end, len(self._entries)) if self._entries[i].role == "user"), end)
        earlier = self._summary.text if self._summary else None
        try:
            text = await summarise(self._turn, call, earlier, self._entries[self._floor : end], max(room, 200))
        except UpstreamError as error:
            log.warning("Summarising failed (%s), so the history is trimmed", error.code)
            text = ""
        if not text:
            self._summarises = False
            return False
        self._summary = Summary(text=text, start=self._conversation.start, end=end)
        if self._turn.session:
            self._conversation.draft.add_summary(self._summary)
        else:
            await keep_summary(self._conversation.notes, self._entries, self._summary)
        return True

    def _check_fits(self, call: ModelCall, estimated: int) -> None:
        """Some providers cut an over-long prompt in silence."""
        upstream = call.upstream
        if not self._window.set_by:
            return
        tokens = int(estimated * upstream.token_scale(call.model))
        if tokens > self._window.tokens:
            raise BadRequestError(
                f"The messages that cannot be left out, with the tools, come to about {tokens} tokens, and the "
                f"context window of the upstream {upstream.name!r} is {self._window.tokens} ({self._window.set_by}).",
                param="messages",
                code="context_length_exceeded",
            )


def _first_and_last_of_the_user(entries: list[Entry], start: int) -> list[int]:
    """The indexes of the task and of the latest user message, which may be one and the same."""
    first, last = start, len(entries) - 1
    while first <= last and entries[first].role != "user":
        first += 1
    while last > first and entries[last].role != "user":
        last -= 1
    return sorted({first, last}) if first <= last else []


def _message(entry: Entry, call: ModelCall) -> Message:
    """Extra fields go only to the upstream that wrote them. The client's own go to the one that it asked for."""
    message = entry.message or {}
    if message["role"] == "developer":
        return message | {"role": call.upstream.settings.developer_role}
    foreign = entry.upstream != call.upstream.name if entry.upstream else call.route.fell_back
    return without_extras(message) if foreign and message["role"] == "assistant" else message
