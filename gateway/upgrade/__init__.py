"""Bringing a store of format 1 or 2 to today's format. The store calls `upgrade` itself, before it serves anybody.

`old` reads the earlier formats. `sessions` moves the tapes, and `notes` copies all else, with `runs` for the notes
that together made a response. Both enter what they can in the indexes of its `users`. Only then is the old data
deleted. Every step can be repeated, so a kill loses nothing.
"""

import logging

from gateway.errors import UnavailableError
from gateway.store import Store
from gateway.upgrade.notes import copy_notes
from gateway.upgrade.old import OldData, OldKeys, OldTables
from gateway.upgrade.sessions import move_sessions
from gateway.upgrade.writer import Writer

__all__ = ["OldKeys", "OldTables", "upgrade"]

log = logging.getLogger("toolway")


async def upgrade(old: OldData, store: Store) -> None:
    """If another process is at it, this waits until that has finished, or has died."""
    try:
        async with store.lease("upgrade", even_when_full=True):
            if not await old.exists():
                return
            log.warning("The store has an earlier format, and is being upgraded.")
            writer = Writer(store)
            if await writer.begin():
                homes = await move_sessions(old, writer)
                await copy_notes(old, writer, homes)
                await writer.finish()
            await old.delete()
            log.warning("The store has been upgraded.")
    except UnavailableError as error:
        raise UnavailableError(f"The upgrade of the store has stopped, with nothing lost. {error.message}") from None
