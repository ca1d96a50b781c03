"""Folders and files that only the gateway's own user may read, whatever the umask."""

import os
import stat
from collections.abc import Sequence
from contextlib import suppress
from pathlib import Path

_OTHERS = stat.S_IRWXG | stat.S_IRWXO


def make_folder(folder: Path) -> None:
    """With any missing parents, which `Path.mkdir` would leave open. One that exists stays as it is."""
    try:
        folder.mkdir(mode=0o700, exist_ok=True)
    except FileNotFoundError:
        make_folder(folder.parent)
        folder.mkdir(mode=0o700, exist_ok=True)


def opener(path: str, flags: int) -> int:
    """For `open`, where it may create the file."""
    return os.open(path, flags, 0o600)


def close_off(folder: Path, ours: Sequence[str]) -> None:
    """Make private a folder that something else created. `ours` has globs for what the gateway keeps in it.

    A folder that holds other things too, such as a project's or /tmp, stays open. Only our entries are closed then.
    """
    with suppress(OSError):  # it may not exist yet
        is_shared = bool(folder.stat().st_mode & stat.S_ISVTX)
        for path in folder.iterdir():
            if any(map(path.match, ours)):
                _shut_out_others(path)
            elif path.name != "lost+found":
                is_shared = True
        if not is_shared:
            _shut_out_others(folder.resolve())


def _shut_out_others(path: Path) -> None:
    with suppress(OSError):  # a read-only volume
        status = path.lstat()
        if status.st_mode & _OTHERS and status.st_uid == os.geteuid() and not stat.S_ISLNK(status.st_mode):
            path.chmod(stat.S_IMODE(status.st_mode) & ~_OTHERS)
