"""Clearing the unused middle of SQLite's pages.

`secure_delete` overwrites a row where it is. But when SQLite moves rows between pages, it can leave old copies in the
gap between a page's pointers and its cells. `VACUUM` would clear those, and stop all writes for as long as it took.

SQLite never reads a gap, so writing zeros there changes nothing that it can see, even if the write is torn. The page
must not change between our read and our write. None can while we have the write lock and the log is empty.
The layout is in sqlite.org/fileformat2.html.
"""

import os
import sqlite3
import struct
from collections.abc import Iterator
from pathlib import Path

_HEADER_BYTES = {2: 12, 5: 12, 10: 8, 13: 8}
"""By the first byte of a b-tree's page."""
_MOST_PAGES = 1 << 25
"""Overflow pages and free ones begin with a page's number. Below this, its first byte is none of those."""
_FILE_HEADER_BYTES = 100
_LOCK_OFFSET = 1 << 30
_CELLS = struct.Struct(">HH")

_descriptors: dict[tuple[int, int], int] = {}
"""They stay open, since closing any descriptor of a database would drop this process's locks on it."""


def clear(db: sqlite3.Connection, path: Path, start: int, end: int) -> bool:
    """Of the pages between those offsets. False, with nothing done, if another process kept the log from emptying."""
    file = _descriptor(path)
    if next(_used_gaps(file, start, end), None) is None:
        return True
    db.execute("PRAGMA wal_checkpoint(TRUNCATE)")
    with db:
        db.execute("BEGIN IMMEDIATE")
        if path.with_name(f"{path.name}-wal").stat().st_size:
            return False
        for offset, length in _used_gaps(file, start, end):
            os.pwrite(file, bytes(length), offset)
    db.execute("PRAGMA shrink_memory")  # or it would write its own copies of those pages back
    os.fsync(file)
    return True


def _used_gaps(file: int, start: int, end: int) -> Iterator[tuple[int, int]]:
    """The offset and the length of each that is not all zeros. The first page has only the schema."""
    header = os.pread(file, _FILE_HEADER_BYTES, 0)
    page_bytes = int.from_bytes(header[16:18])
    if page_bytes < 512 or os.fstat(file).st_size >= _MOST_PAGES * page_bytes:
        return
    usable = page_bytes - header[20]
    has_pointer_maps = any(header[52:56])
    content = os.pread(file, end - start, start)
    for at in range(0, len(content) - page_bytes + 1, page_bytes):
        number = (start + at) // page_bytes + 1
        if number == 1 or content[at] not in _HEADER_BYTES:
            continue
        if has_pointer_maps and _is_pointer_map(number, page_bytes, usable):
            continue
        cells, first_cell = _CELLS.unpack_from(content, at + 3)
        gap = _HEADER_BYTES[content[at]] + 2 * cells
        if gap < first_cell <= usable and content.count(0, at + gap, at + first_cell) < first_cell - gap:
            yield start + at + gap, first_cell - gap


def _is_pointer_map(number: int, page_bytes: int, usable: int) -> bool:
    """One that would fall on the page of the locks is the page after."""
    spacing = usable // 5 + 1
    of_its_map = (number - 2) // spacing * spacing + 2
    if of_its_map == _LOCK_OFFSET // page_bytes + 1:
        of_its_map += 1
    return number == of_its_map


def _descriptor(path: Path) -> int:
    status = path.stat()
    identity = status.st_dev, status.st_ino
    if identity not in _descriptors:
        _descriptors[identity] = os.open(path, os.O_RDWR)
    return _descriptors[identity]
