"""The messages of a turn, as the model is to be shown them."""

from itertools import islice

from gateway.core.messages import one_system_message
from gateway.session.draft import Draft
from gateway.turn.notes import Notes
from gateway.turn.turn import Turn

_SEARCHED_FOR_UPSTREAM = 200  # entries


class Conversation:
    def __init__(self, turn: Turn, draft: Draft, notes: Notes) -> None:
        self.draft = draft
        self.notes = notes
        self.system = one_system_message([*turn.instructions, draft.system.message if draft.system else None])
        self.start = _start(draft, turn.ask.options.history_after or 0)
        """The index of the first entry that the model may see."""
        self.resumed = bool(draft.entries) and draft.entries[-1].hidden
        """The request repeats one whose turn took some steps, and then ended without a reply."""

    @property
    def last_upstream(self) -> str | None:
        for entry in islice(reversed(self.draft.entries), _SEARCHED_FOR_UPSTREAM):
            if entry.upstream:
                return entry.upstream
        return None


def _start(draft: Draft, after: int) -> int:
    entries = draft.entries
    if not after:
        return 0
    start = len(entries)
    while start and not 0 < entries[start - 1].id <= after:  # a new entry has no id yet
        start -= 1
    step = start
    while step < len(entries) and entries[step].role == "tool":
        step += 1
    if step < len(entries):
        return step  # past any results whose call is out of sight
    while start and (start == len(entries) or entries[start].role == "tool"):  # they are all that there is to answer
        start -= 1
    return start
