"""A conversation that is being added to."""

from collections import defaultdict, deque
from collections.abc import Iterable

from gateway.common.heavy import in_batches
from gateway.core.messages import Message, call_ids
from gateway.errors import BadRequestError
from gateway.session.records import INTERRUPTED, Entry, Failure, Summary
from gateway.session.tape import Tape


class Draft:
    """The messages up to some entry of a tape, and new ones after them. Each call stays paired with one result."""

    def __init__(self, tape: Tape, parent: Entry | None, *, is_alone: bool = True) -> None:
        """`is_alone`: its maker holds the session's lease. Without that, others may be adding branches of their own."""
        self.tape = tape
        self.is_alone = is_alone
        self.is_aside = False
        """Its entries are stored, and the conversation stays as it is."""
        self.is_complete = False
        """Nothing more will be added to it."""
        self.entries = tape.lend_path_to(parent) if is_alone else tape.path_to(parent)
        self.system = tape.system
        self.unsaved: list[Entry] = []
        self.amended: Entry | None = None
        """A stored entry that is to be written again."""
        self.parent = parent
        """The stored message that the unsaved entries follow."""
        self.head = tape.head
        """The tape's head as we know it. Any other means that somebody wrote without the session's lease."""
        self._waiting: dict[str, int] = {}
        """By id: how many of the latest calls still lack their result."""
        self._aliases: defaultdict[str, deque[str]] = defaultdict(deque)
        """The stored ids by the id that the client was given, which may stand for several."""
        step = len(self.entries) - 1
        while step > 0 and self.entries[step].role == "tool":
            step -= 1
        for entry in self.entries[max(step, 0) :]:
            self._track(entry)

    def accept(self, message: Message) -> None:
        """Add a message of the client's."""
        if message["role"] != "tool":
            self.add(Entry(kind="message", message=message))
            return
        given = message["tool_call_id"]
        stored_ids = self._aliases[given]
        while stored_ids and stored_ids[0] not in self._waiting:
            stored_ids.popleft()
        call_id = stored_ids[0] if stored_ids else given
        if call_id not in self._waiting:
            raise BadRequestError(
                f"messages has a tool result for {given[:100]!r}, but no call of that id is waiting for one.",
                param="messages",
                code="invalid_value",
            )
        shown = None if call_id == given else message
        self.add(Entry(kind="message", message=message | {"tool_call_id": call_id}, shown=shown))

    def add(self, entry: Entry) -> None:
        if self._waiting and entry.role != "tool":
            self.close_calls()
        self._track(entry)
        self.entries.append(entry)
        self.unsaved.append(entry)

    def close_calls(self) -> None:
        """Give a result to each call that has none, because providers refuse a transcript without."""
        for call_id, count in list(self._waiting.items()):
            for _ in range(count):
                message = {"role": "tool", "tool_call_id": call_id, "content": INTERRUPTED}
                self.add(Entry(kind="message", message=message, hidden=True))

    def set_system(self, message: Message | None) -> None:
        if message != (self.system and self.system.message):
            self.system = Entry(kind="system", message=message)
            self.unsaved.append(self.system)

    def mark_failed(self, failure: Failure) -> None:
        """Note on the last message why nothing follows it."""
        last = self.entries[-1] if self.entries else None
        if last and (last.seen or {}).get("role") != "assistant":
            last.failure = failure
            self.amended = last if last is self.parent else None

    def add_summary(self, summary: Summary) -> None:
        self.unsaved.append(Entry(kind="summary", summary=summary))

    async def tokens_before(self, index: int) -> int:
        """In the messages that lead up to this one, whether they have been read or not."""
        stored = len(self.entries) - sum(entry.kind == "message" for entry in self.unsaved)
        known = max(min(index, stored - 1), 0)
        tokens = self.tape.tokens_before(self.entries[known]) if stored else 0
        async for batch in in_batches(self.entries[known:index]):
            tokens += sum(entry.tokens for entry in batch)
        return tokens

    def _track(self, entry: Entry) -> None:
        message = entry.message or {}
        waiting = self._waiting
        if entry.role != "tool":
            waiting.clear()
            self._aliases.clear()
            for call in message.get("tool_calls") or ():
                waiting[call["id"]] = waiting.get(call["id"], 0) + 1
        elif waiting.get(message["tool_call_id"], 0) > 1:
            waiting[message["tool_call_id"]] -= 1
        else:
            waiting.pop(message["tool_call_id"], None)
        if entry.aliases:
            self._add_aliases(entry.aliases.items())
        elif entry.shown:
            self._add_aliases(zip(call_ids(entry.shown), call_ids(message), strict=False))

    def _add_aliases(self, pairs: Iterable[tuple[str, str]]) -> None:
        for given, stored in pairs:
            self._aliases[given].append(stored)
