"""Where a caller's private things are kept, such as its files.

A place is the session's; else the named user's; else the conversation's. Only a direct call that names neither a
session nor a user gets the key's.
"""

import os
from contextlib import suppress
from functools import lru_cache
from pathlib import Path
from typing import Literal

from msgspec import Struct

from gateway.session import Session


class Place(Struct, frozen=True):
    kind: Literal["session", "user", "conversation", "key", "program"]
    """Whose it is. A program that uses the library may give a folder of its own."""
    folder: Path
    """The workspace. No two places have the same."""
    session: Session | None = None
    """What the place is deleted with: its session, or the tape of its chain of responses."""

    @classmethod
    def of_caller(cls, workspaces: Path, owner: str, has_user: bool) -> "Place":
        place = cls("user" if has_user else "key", caller_folder(workspaces, owner))
        place.touch()
        return place

    def touch(self) -> bool:
        """Mark the folder as in use, so that it does not expire. False if there is none, as is usual."""
        with suppress(OSError):
            os.utime(self.folder)
            return True
        return False


@lru_cache(1024)  # joining paths is slow enough to show in a turn's cost
def caller_folder(workspaces: Path, owner: str) -> Path:
    return workspaces / "callers" / owner
