"""A session's entries, read into a tree whose newest branch is the conversation, unless it is marked `aside`."""

import asyncio
import sys
from bisect import bisect_right
from collections.abc import Iterable
from typing import Self

from msgspec import Struct

from gateway.session.records import INTERRUPTED, Entry, Summary

_ENTRY_OVERHEAD = 1000  # bytes of Python objects around an entry's text

UNREAD = Entry(kind="message", hidden=True)
"""Stands for each message before the bookmark, so that the others keep their places. It fits no window."""
vars(UNREAD)["tokens"] = sys.maxsize


class _Node(Struct):
    """A message's place in the tree."""

    entry: Entry
    depth: int = 0
    tokens_before: int = 0
    """In the messages that lead up to it."""
    last_seen: int | None = None
    """The id of the latest entry, up to this one, at which the client saw a message."""

    def is_on(self, path: list[Entry]) -> bool:
        return self.depth < len(path) and path[self.depth] is self.entry


class Tape:
    """Stored tapes only grow, so this copy is brought up to date by adding the entries after `last_id`.

    Its entries have stand-ins for their large values, and it may begin at a bookmark.
    """

    def __init__(self) -> None:
        self.lock = asyncio.Lock()
        """Held while catching up or appending."""
        self.last_id = 0
        self.size = 0
        self.unread = 0
        """How many messages of the branch are before the bookmark."""
        self.is_retired = False
        """The next turn is to start from the bookmark, and not from this copy."""
        self.reviewed: tuple[int, int] | None = None
        """Its size in megabytes, and the window, when the bookmark was last looked at. None after a new branch."""
        self.branch: list[Entry] = []
        self.seen: list[Entry] = []
        """The entries of the branch at which the client saw a message."""
        self.answered = 0
        """How many of those lead up to the latest reply. The rest belong to turns that ended without one."""
        self.system: Entry | None = None
        self._nodes: dict[int | None, _Node] = {}
        self._lent: list[Entry] = []
        self._summaries: list[Entry] = []
        self._followers: dict[tuple[int | None, str | None], Entry] = {}
        self._earlier_summary: Summary | None = None
        self._removed: dict[int | None, int | None] = {}  # for each removed message, the one before it
        self._has_left_the_branch = False
        self._has_missed_a_removal = False

    @classmethod
    def starting_at(
        cls, first: Entry, depth: int, tokens: int, task: Entry, task_depth: int, summary: Summary | None
    ) -> Self:
        """`first` has `depth` messages of so many `tokens` before it, of which only the task is known."""
        tape = cls()
        tape.last_id = first.id
        tape.unread = depth
        tape._earlier_summary = summary
        tape.branch = [UNREAD] * depth + [first]
        if task_depth < depth:
            tape.branch[task_depth] = task
        tape.seen.append(first)
        tape._nodes[first.id] = _Node(first, depth, tokens, first.id)
        return tape

    @property
    def is_whole(self) -> bool:
        return not self.unread

    @property
    def has_strayed(self) -> bool:
        """The conversation has changed before the bookmark, so this copy is of no more use."""
        return self._has_left_the_branch or self._has_missed_a_removal

    @property
    def head(self) -> Entry | None:
        return self.branch[-1] if self.branch else None

    def add(self, entries: Iterable[Entry], size: int) -> None:
        self.size += size
        head = self.head
        removed: set[int] = set()
        for entry in entries:
            self.last_id = entry.id
            self.size += _ENTRY_OVERHEAD
            if entry.kind == "message":
                is_known = self._index(entry)
                if entry.aside:
                    continue
                self._has_left_the_branch = not is_known
                if is_known:
                    head = entry
                    if self.branch and self.branch[-1].id == entry.parent_id:
                        self._extend_branch(entry)
            elif entry.kind == "system" and not entry.aside:
                self.system = entry
            elif entry.kind == "summary":
                self._summaries.append(entry)
            elif entry.kind == "removal":
                removed.update(entry.removed or ())
                self._summaries.clear()  # they may tell of what was removed
        if removed and self.is_whole:
            self._remove(removed)
            head = self.message(head.id) if head else None
        elif removed:
            self._has_missed_a_removal = True
        if head is not self.head:
            self._move_head(head)

    def message(self, entry_id: int) -> Entry | None:
        """On any branch. For one that was removed, the one before it. None for one that is before the bookmark."""
        node = self._nodes.get(self._survivor(entry_id))
        return node.entry if node else None

    def path_to(self, entry: Entry | None) -> list[Entry]:
        """The messages from the first up to this one, on whichever branch it is."""
        shared, own = self._fork(entry)
        return self.branch[:shared] + own

    def has_replies_past(self, entry: Entry | None) -> bool:
        """Whether a branch from this entry would lack a reply that the conversation has."""
        if not self.answered:
            return False
        shared, _ = self._fork(entry)
        return not shared or self.branch[shared - 1].id < self.seen[self.answered - 1].id

    def lend_path_to(self, entry: Entry | None) -> list[Entry]:
        """The same, for the holder of the session's lease to add to. Copying a long branch would be much of a turn's
        cost, so each holder gets the last one's list, mended from where it parts from the branch."""
        if entry is not self.head:
            return self.path_to(entry)
        same = min(len(self._lent), len(self.branch))
        while same and self._lent[same - 1] is not self.branch[same - 1]:
            same -= 1
        self._lent[same:] = self.branch[same:]
        return self._lent

    def tokens_before(self, entry: Entry) -> int:
        node = self._nodes.get(entry.id)
        return node.tokens_before if node else 0

    def follower(self, entry: Entry | None, gist: str | None) -> Entry | None:
        """The message like this that the client once saw straight after `entry`, on any branch."""
        return self._followers.get((entry.id if entry else None, gist))

    def summary_of(self, path: list[Entry], start: int) -> Summary | None:
        """The latest summary that holds for this path, read from `start`."""
        for entry in reversed(self._summaries):
            last = self._nodes.get(entry.parent_id)
            if entry.summary and entry.summary.start == start and last and last.is_on(path):
                return entry.summary
        return self._earlier_summary if start == 0 else None

    def _index(self, entry: Entry) -> bool:
        """False for a message that follows one which has not been read."""
        parent_id = self._survivor(entry.parent_id)
        parent = self._nodes.get(parent_id)
        if parent:
            node = _Node(entry, parent.depth + 1, parent.tokens_before + parent.entry.tokens, parent.last_seen)
        elif parent_id is None and self.is_whole:
            node = _Node(entry)
        else:
            return False
        if entry.seen:
            self._followers[node.last_seen, entry.gist] = entry
            node.last_seen = entry.id
        self._nodes[entry.id] = node
        return True

    def _remove(self, ids: set[int]) -> None:
        """Index the tree again without these messages. A call and its result stay or go together."""
        entries = [node.entry for node in self._nodes.values()]
        self._nodes = {}
        self._followers = {}
        self._lent = []
        self.branch = []
        self.seen = []
        self.answered = 0
        self.reviewed = None
        for entry in entries:
            goes = entry.id in ids
            if entry.role == "tool":  # it follows its call, or another result of the same step
                if goes:
                    entry = _emptied(entry)
                goes = entry.parent_id in self._removed
            if goes:
                self._removed[entry.id] = self._survivor(entry.parent_id)
            else:
                self._index(entry)

    def _survivor(self, entry_id: int | None) -> int | None:
        """This message, or else the latest before it that has not been removed."""
        while entry_id in self._removed:
            entry_id = self._removed[entry_id]
        return entry_id

    def _move_head(self, head: Entry | None) -> None:
        shared, own = self._fork(head)
        if shared < len(self.branch):
            self.branch = self.branch[:shared]
            self.seen = self.seen[: bisect_right(self.seen, self.head.id if self.head else 0, key=lambda each: each.id)]
            self.answered = min(self.answered, len(self.seen))
            while self.answered and (self.seen[self.answered - 1].seen or {})["role"] != "assistant":
                self.answered -= 1
            self.reviewed = None
        for entry in own:
            self._extend_branch(entry)

    def _extend_branch(self, entry: Entry) -> None:
        self.branch.append(entry)
        message = entry.seen
        if message:
            self.seen.append(entry)
            if message["role"] == "assistant":
                self.answered = len(self.seen)

    def _fork(self, entry: Entry | None) -> tuple[int, list[Entry]]:
        """How many messages the path to this entry shares with the branch, and the rest of that path."""
        own: list[Entry] = []
        while entry:
            node = self._nodes.get(entry.id)
            if node and node.is_on(self.branch):
                return node.depth + 1, own[::-1]
            own.append(entry)
            entry = self.message(entry.parent_id) if entry.parent_id else None
        return 0, own[::-1]


def _emptied(result: Entry) -> Entry:
    message = {"role": "tool", "tool_call_id": (result.message or {})["tool_call_id"], "content": INTERRUPTED}
    return Entry(id=result.id, parent_id=result.parent_id, kind="message", message=message, hidden=True)
