"""The private place of a conversation that has neither a session nor a user.

A chain of responses has the folder of its tape. Any other turn gets a new one, and leaves a note of it under its id.
A follow-up quotes that id, in the ids of the turn's calls or items, and so comes to the same place.
"""

import errno
import logging

from gateway.access.places import Place
from gateway.errors import UnavailableError
from gateway.session import Entry
from gateway.turn import handoff
from gateway.turn.notes import Notes
from gateway.turn.turn import Turn

log = logging.getLogger("toolway")

_NOTE = "place:1"
_SEARCHED_ENTRIES = 200


async def enter(turn: Turn, entries: list[Entry], notes: Notes) -> None:
    """Give the turn's grant its conversation's place, unless it has a better one."""
    grant = turn.grant
    if not grant.needs_place:
        return
    for turn_id in _followed_turns(turn, entries):
        if note := await notes.get(_NOTE, turn_id):
            earlier = Place("conversation", grant.workspaces / note.decode(), turn.own_tape)
            if earlier.touch():
                grant.place = earlier
                return
    if turn.own_tape:
        grant.place = Place("conversation", turn.own_tape.workspace, turn.own_tape)
    else:
        grant.place = Place("conversation", grant.workspaces.joinpath("conversations", turn.id))


async def leave(turn: Turn, notes: Notes) -> None:
    """Keep the place for a follow-up, if it has files. Tools make the folder whether or not they use it."""
    place = turn.grant.place
    if place.kind != "conversation":
        return
    try:
        place.folder.rmdir()
    except OSError as error:
        if error.errno == errno.ENOTEMPTY:
            await _remember(turn, notes)


async def _remember(turn: Turn, notes: Notes) -> None:
    name = turn.grant.workspace.relative_to(turn.grant.workspaces)
    try:
        await notes.put(_NOTE, turn.id, str(name).encode())
    except UnavailableError as error:
        log.warning("A follow-up to a turn will not find its files: %s", error.message)


def _followed_turns(turn: Turn, entries: list[Entry]) -> list[str]:
    """The latest turn whose items the request holds, and the latest that handed calls to the client."""
    quoted = [steps.turn_id for steps in turn.ask.earlier.values() if steps.turn_id]
    aliases = [alias for entry in entries[-_SEARCHED_ENTRIES:] for alias in entry.aliases or ()]
    handed_over = [turn_id for turn_id in map(handoff.turn_in, aliases) if turn_id]
    return list(dict.fromkeys(quoted[-1:] + handed_over[-1:]))
