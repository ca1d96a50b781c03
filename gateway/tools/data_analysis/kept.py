"""Tables that have been read, so that the next query need not parse their files again.

Each is a file with no name, which this process holds open. So it is in no workspace, backup or export, and a crash
leaves nothing. It is let go once its source has changed, or has gone with its workspace.
"""

import asyncio
import os
from collections import OrderedDict
from pathlib import Path
from typing import BinaryIO, NamedTuple

from gateway.tools.data_analysis.request import Arguments
from gateway.tools.files import Workspace

_MOST_TABLES = 100
_CHECK_SECONDS = 5


class TableKey(NamedTuple):
    """One state of a file, read in one way."""

    folder: Path
    version: str
    how: Arguments

    @classmethod
    def of(cls, workspace: Workspace, given: Arguments) -> "TableKey":
        return cls(workspace.root, workspace.version(given.path), given.only_for_reading())

    def is_current(self) -> bool:
        return Workspace(self.folder).version(self.how.path) == self.version


class KeptTables:
    def __init__(self, most_bytes: int) -> None:
        self._most_bytes = most_bytes
        self._files: OrderedDict[TableKey, BinaryIO] = OrderedDict()
        """The least recently used is first."""
        self._checking: asyncio.Task[None] | None = None

    def open(self, key: TableKey) -> BinaryIO | None:
        """It shares its position with other readers, so map it into memory."""
        if key not in self._files:
            return None
        self._files.move_to_end(key)
        return os.fdopen(os.dup(self._files[key].fileno()), "rb")

    def add(self, key: TableKey, file: BinaryIO) -> None:
        """The file is ours to close from now on."""
        if key in self._files or _size_of(file) > self._most_bytes:
            file.close()
            return
        self._files[key] = file
        while len(self._files) > _MOST_TABLES or sum(map(_size_of, self._files.values())) > self._most_bytes:
            self._files.popitem(last=False)[1].close()
        if self._checking is None or self._checking.done():
            self._checking = asyncio.create_task(self._let_go_of_outdated())

    async def _let_go_of_outdated(self) -> None:
        try:
            while self._files:
                await asyncio.sleep(_CHECK_SECONDS)
                for key in await asyncio.to_thread(_outdated, list(self._files)):
                    if file := self._files.pop(key, None):
                        file.close()
        finally:  # the loop may be ending
            while self._files:
                self._files.popitem()[1].close()


def _outdated(keys: list[TableKey]) -> list[TableKey]:
    return [each for each in keys if not each.is_current()]


def _size_of(file: BinaryIO) -> int:
    return os.fstat(file.fileno()).st_size
