"""The folders that a backup or a restore works in, and that must not outlast it."""

import fcntl
import os
import shutil
import tempfile
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from pathlib import Path

from gateway.backup import layout


@contextmanager
def scratch_folder(parent: Path) -> Iterator[Path]:
    """It is locked while in use. So the next command can tell which ones a killed process has left, and delete them."""
    _delete_abandoned(parent)
    folder, lock = _new_folder(parent)
    try:
        yield folder
    finally:
        shutil.rmtree(folder, ignore_errors=True)
        os.close(lock)


def _new_folder(parent: Path) -> tuple[Path, int]:
    while True:  # until it is locked, another command may take it for abandoned
        folder = Path(tempfile.mkdtemp(prefix=layout.SCRATCH_PREFIX, dir=parent))
        with suppress(FileNotFoundError):
            lock = os.open(folder, layout.OPEN_FOLDER)
            with suppress(OSError):  # where folders cannot be locked, none is taken for abandoned
                fcntl.flock(lock, fcntl.LOCK_EX)
            if folder.exists():
                return folder, lock
            os.close(lock)


def _delete_abandoned(parent: Path) -> None:
    for folder in parent.glob(f"{layout.SCRATCH_PREFIX}*"):
        with suppress(OSError):
            lock = os.open(folder, layout.OPEN_FOLDER)
            try:
                fcntl.flock(lock, fcntl.LOCK_EX | fcntl.LOCK_NB)
                shutil.rmtree(folder)
            finally:
                os.close(lock)
