"""A session's entries, read into a tree whose newest branch is the conversation."""

import asyncio
from collections.abc import Hashable, Iterable

from gateway.session.records import Entry, Summary

_ENTRY_OVERHEAD = 1000  # bytes of Python objects around an entry's text


class Tape:
    """Stored tapes only grow, so this copy is brought up to date by adding the entries after `last_id`."""

    def __init__(self) -> None:
        self.lock = asyncio.Lock()
        """Held while catching up or appending."""
        self.last_id = 0
        self.size = 0
        self.branch: list[Entry] = []
        self.seen: list[Entry] = []
        """The entries of the branch at which the client saw a message."""
        self.system: Entry | None = None
        self.replies: dict[str, Entry] = {}
        """By the digest of the Idempotency-Key that each answered."""
        self._messages: dict[int, tuple[Entry, int]] = {}  # each with its depth in the tree
        self._lent: list[Entry] = []
        self._summaries: list[Entry] = []
        self._followers: dict[tuple[int | None, Hashable], Entry] = {}

    @property
    def head(self) -> Entry | None:
        return self.branch[-1] if self.branch else None

    def add(self, entries: Iterable[Entry], size: int) -> None:
        self.size += size
        for entry in entries:
            self.last_id = entry.id
            self.size += _ENTRY_OVERHEAD
            if entry.kind == "message":
                self._add_message(entry)
            elif entry.kind == "system":
                self.system = entry
            elif entry.kind == "summary":
                self._summaries.append(entry)

    def path_to(self, entry: Entry | None) -> list[Entry]:
        """The messages from the first up to this one, on whichever branch it is."""
        off_branch = []
        while entry and not self._is_on(self.branch, entry.id):
            off_branch.append(entry)
            entry = self._parent(entry)
        path = self.branch[: self._messages[entry.id][1] + 1] if entry else []
        path += reversed(off_branch)
        return path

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

    def follower(self, entry: Entry | None, gist: Hashable) -> Entry | None:
        """The message like this that the client once saw straight after `entry`, on any branch."""
        return self._followers.get((entry.id if entry else None, gist))

    def summary_of(self, path: list[Entry], start: int) -> Summary | None:
        """The latest summary that holds for this path, read from `start`."""
        for entry in reversed(self._summaries):
            if entry.summary and entry.summary.start == start and self._is_on(path, entry.parent_id):
                return entry.summary
        return None

    def _add_message(self, entry: Entry) -> None:
        if (parent := self._parent(entry)) is not self.head:
            self.branch = self.path_to(parent)
            self.seen = [each for each in self.branch if each.seen]
        self._messages[entry.id] = entry, len(self.branch)
        self.branch.append(entry)
        if entry.seen:
            self._followers[self.seen[-1].id if self.seen else None, entry.gist] = entry
            self.seen.append(entry)
        if entry.request:
            self.replies[entry.request] = entry

    def _parent(self, entry: Entry) -> Entry | None:
        return self._messages[entry.parent_id][0] if entry.parent_id else None

    def _is_on(self, path: list[Entry], entry_id: int | None) -> bool:
        if entry_id is None:
            return False
        entry, depth = self._messages[entry_id]
        return depth < len(path) and path[depth] is entry
