"""Disk space that is kept for urgent writes, and for deleting: SQLite has to write before it can free anything.

The file `sessions.reserve` holds 8 MiB. An urgent write is one that stops something: changing a key, a session's tools
or its token, signing out, refusing an approval, or cancelling a background response. Redis takes those even at
`maxmemory`.
"""

import os
from contextlib import suppress
from pathlib import Path

from gateway import private

RESERVE_BYTES = 8 << 20
"""Room for a whole write-ahead log to reach the database, and for one step of a deletion."""
_STEP_BYTES = 1 << 18


class Reserve:
    def __init__(self, path: Path) -> None:
        self._path = path

    def release(self) -> None:
        with suppress(OSError):
            os.truncate(self._path, 0)

    def refill(self) -> None:
        """With as much as the disk has room for."""
        with suppress(OSError), open(self._path, "ab", buffering=0, opener=private.opener) as file:
            while (size := os.fstat(file.fileno()).st_size) < RESERVE_BYTES:
                if hasattr(os, "posix_fallocate"):
                    os.posix_fallocate(file.fileno(), size, _STEP_BYTES)
                else:
                    file.write(bytes(_STEP_BYTES))
