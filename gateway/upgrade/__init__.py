"""Bringing a store of format 1 or 2 to today's format. The store calls `upgrade` itself, before it serves anybody.

`old` reads the earlier formats. `sessions` moves the tapes, and `notes` copies all else, with `runs` for the notes
that together made a response. Both enter what they can in the indexes of its `users`. Only then is the old data
deleted. Every step can be repeated, so a kill loses nothing.

- The upgrade is killed, or the store fills or goes away: nothing is lost. The next start, or with Redis the running
  gateway, carries on.
- Redis is away at start-up: it is upgraded when it is back. Until that ends, what needs the store gets 503.
- An earlier release starts once the upgrade has begun: it refuses the store. To go back, restore the backup.
- An earlier release is still running: with SQLite, what needs the store gets 503. With Redis it is not stopped, and
  what it writes is never read.
- The store has a newer format: the gateway refuses it, and leaves it untouched.

Entries of format 1 keep their large values inside. Export and import a session to set those apart. A SQLite file of
format 1 is rewritten once, so that it can shrink from then on.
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
