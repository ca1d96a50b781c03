"""Where a turn may begin to read a long tape. A bookmark is only a note: without it, the whole tape is read.

A bookmark is about one and a half windows from the end, by the largest `context_tokens` of any upstream. The whole tape
is read in these cases:

- There is no bookmark yet, as after an import.
- The request reaches further back, with `history: replace` or an early `history_after`.
- The request's transcript does not match up to the latest reply.
"""

import asyncio

from msgspec import Struct

from gateway.session.records import Summary
from gateway.session.tape import UNREAD, Tape

_ENTRIES_AT_ONCE = 2000


class Bookmark(Struct, frozen=True, kw_only=True):
    """A user's message on the branch, and what a prompt needs from before it."""

    entry_id: int
    depth: int
    """How many messages lead up to it."""
    tokens: int
    """In those messages."""
    task_id: int
    """The first user message."""
    task_depth: int
    system_id: int | None
    summary: Summary | None


async def depth_holding(tape: Tape, tokens: int) -> int | None:
    """The depth of the latest user message from which the branch has so many tokens. None: the part read has fewer."""
    branch = tape.branch
    for depth in range(len(branch) - 1, -1, -1):
        entry = branch[depth]
        if entry is UNREAD:
            break
        tokens -= entry.tokens
        if tokens <= 0 and entry.role == "user" and entry.seen:
            return depth
        if depth % _ENTRIES_AT_ONCE == 0:
            await asyncio.sleep(0)
    return None


def bookmark_at(tape: Tape, depth: int) -> Bookmark:
    task_depth = next(index for index, entry in enumerate(tape.branch) if entry.role == "user")
    return Bookmark(
        entry_id=tape.branch[depth].id,
        depth=depth,
        tokens=tape.tokens_before(tape.branch[depth]),
        task_id=tape.branch[task_depth].id,
        task_depth=task_depth,
        system_id=tape.system.id if tape.system else None,
        summary=tape.summary_of(tape.branch[:depth], 0),
    )
