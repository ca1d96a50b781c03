"""Fitting a conversation to the model's window. The work is in proportion to the window, however long the tape is."""

import logging
import sys
from operator import attrgetter

from msgspec import Struct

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
_LONGEST_STRIDE = 2 / 3  # of the room: the most that one trim drops
_LEAST_KEPT = 1 / 4  # and the least that it leaves
_DEFAULT_SETTINGS = ContextSettings()

_tokens_of = attrgetter("tokens")


class Fitted(Struct):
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
        self._settings = settings = turn.agent.context if turn.agent else _DEFAULT_SETTINGS
        self._may_be_trimmed = turn.may_be_trimmed
        self._most_messages = settings.max_messages if settings.policy == "last_messages" else sys.maxsize
        self._summarises = turn.mode == "auto" and settings.policy == "summarize"
        self._summary: Summary | None = None
        self._summary_tokens = 0
        self._floor = conversation.start
        """The index of the first entry that the model may see, and that no summary stands for."""
        if self._summarises:
            self._use_summary(conversation.draft.tape.summary_of(entries, conversation.start))
        self._pins = _first_and_last_of_the_user(entries, conversation.start)
        self._pinned_tokens = sum([entries[index].tokens for index in self._pins])
        self._system_tokens = estimate_message(conversation.system) if conversation.system else 0
        self._ceiling = sys.maxsize
        self._last_tokens = 0
        self._reported_cut = 0

    def shrink(self, error: UpstreamError) -> bool:
        """If the provider found the prompt too long, make the next one smaller. That is tried once."""
        if self._ceiling < sys.maxsize or not (self._may_be_trimmed and is_overflow(error)):
            return False
        self._ceiling = int(self._last_tokens * _AFTER_OVERFLOW)
        return True

    async def fit(self, call: ModelCall, tool_tokens: int) -> Fitted:
        """The messages for the upstream that the call goes to next."""
        fixed = self._system_tokens + tool_tokens
        upstream = call.upstream
        self._window = await upstream.windows.of(call.model)
        self._check_fits(call, fixed + self._pinned_tokens)  # before a summary is paid for
        room = sys.maxsize
        cut = self._floor
        compacted = None
        if self._may_be_trimmed:
            room = self._budget(call) - fixed
            cut = self._cut(room)
        if cut > self._floor and self._left_out(cut):
            cut, compacted = await self._compact(call, room, cut)
        if call.upstream is not upstream:  # the summary fell back, perhaps to a smaller window
            self._window = await call.upstream.windows.of(call.model)
            room = self._budget(call) - fixed
            cut = await self._steady(self._cut(room), room)

        pinned = [self._entries[index] for index in self._pins if index < cut] if cut else []
        kept = pinned + self._entries[cut:]
        tokens = self._summary_tokens + sum(map(_tokens_of, kept))
        session = self._turn.session
        if session:
            kept = await session.reader.for_prompt(kept)
        messages = _messages_of(kept, call)
        if tokens > room:
            messages, tokens = transcript.clip_results(messages, tokens, room)
        self._last_tokens = tokens + fixed
        self._check_fits(call, self._last_tokens)
        if self._summary:
            after_task = 1 if pinned else 0
            messages[after_task:after_task] = transcript.recap(self._summary.text, messages[after_task:])
        if cut > self._floor and self._left_out(cut):
            seam = len(messages) - (len(self._entries) - cut) + 1  # up to the first message after what was left out
            messages[:seam] = transcript.join_user_messages(messages[:seam])
        system = self._conversation.system
        return Fitted(transcript.in_legal_order(system, messages), self._last_tokens, compacted)

    async def _compact(self, call: ModelCall, room: int, cut: int) -> tuple[int, Compacted | None]:
        """For a cut that leaves something out. Returns where the entries to send begin, and any news for the client."""
        compacted = None
        if self._summarises and not (self._summary or self._turn.session):
            self._use_summary(await kept_summary(self._conversation.notes, self._entries))
            cut = self._cut(room)
        if self._summarises and self._left_out(cut) and await self._summarise(call, room):
            compacted = Compacted("summary", self._left_out(self._floor, self._conversation.start))
            cut = self._cut(room)
        cut = await self._steady(cut, room)
        if cut > self._reported_cut and (left_out := self._left_out(cut)):
            compacted = compacted or Compacted("trim", left_out)
            self._reported_cut = cut
        return cut, compacted

    def _budget(self, call: ModelCall) -> int:
        """The most tokens in a prompt, by our estimate."""
        agent = self._turn.agent
        asked = self._turn.ask.max_tokens or (agent and agent.max_tokens)
        window = self._window.tokens
        for_reply = min(max(asked, 0), window // 2) if asked else min(window // 8, 8192)
        allowed = min(window - for_reply, self._settings.max_tokens or sys.maxsize)
        return min(int(allowed / call.upstream.token_scale(call.model)), self._ceiling)

    def _use_summary(self, summary: Summary | None) -> None:
        if summary:
            self._summary = summary
            self._summary_tokens = estimate(summary.text) + transcript.RECAP_TOKENS
            self._floor = summary.end

    def _cut(self, room: int) -> int:
        """The index from which all the rest fits. The last step is kept in any case."""
        entries = self._entries
        pins = self._pins
        end = len(entries)
        room -= self._summary_tokens + self._pinned_tokens
        first = max(self._floor, end - self._most_messages)
        for index in reversed(range(first, end)):
            if index not in pins:
                room -= entries[index].tokens
            if room < 0:
                first = index + 1
                break
        for index in range(first, end):
            if entries[index].role != "tool":
                return index
        for index in reversed(range(self._floor, first)):
            if entries[index].role != "tool":
                return index
        return end

    async def _steady(self, cut: int, room: int) -> int:
        """Move a cut to where it stays put for many turns, so that the provider's prompt cache holds.

        Picture a mark at every `stride` tokens from the start of the conversation. The cut is at the first mark from
        which the rest fits. That depends on nothing but the messages, so every replica finds the same one.
        """
        entries = self._entries
        if self._is_cut_by_count(cut) or not self._left_out(cut):
            return cut
        room -= self._summary_tokens
        stride = self._stride(room)
        to_mark = -await self._conversation.draft.tokens_before(cut) % stride
        if sum(map(_tokens_of, entries[cut:])) - to_mark < room * _LEAST_KEPT:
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
        count = cut - since
        for index in self._pins:
            if since <= index < cut:
                count -= 1
        return count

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
        summary = Summary(text=text, start=self._conversation.start, end=end)
        self._use_summary(summary)
        if self._turn.session:
            self._conversation.draft.add_summary(summary)
        else:
            await keep_summary(self._conversation.notes, self._entries, summary)
        return True

    def _check_fits(self, call: ModelCall, estimated: int) -> None:
        """Some providers cut an over-long prompt in silence."""
        if not self._window.set_by:
            return
        upstream = call.upstream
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
    first = start
    last = len(entries) - 1
    while first <= last and entries[first].role != "user":
        first += 1
    while last > first and entries[last].role != "user":
        last -= 1
    return sorted({first, last}) if first <= last else []


def _messages_of(entries: list[Entry], call: ModelCall) -> list[Message]:
    """Extra fields go only to the upstream that wrote them. The client's own go to the one that it asked for."""
    name = call.upstream.name
    messages = []
    for entry in entries:
        message = entry.message or {}
        if entry.role == "assistant":
            is_foreign = entry.upstream != name if entry.upstream else call.route.fell_back
            if is_foreign:
                message = without_extras(message)
        elif entry.role == "developer":
            message = message | {"role": call.upstream.settings.developer_role}
        messages.append(message)
    return messages
