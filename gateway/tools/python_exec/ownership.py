"""Under a root gateway the code runs as another user, who owns the workspace for as long as it runs."""

import fcntl
import hashlib
import os
import stat
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from pathlib import Path

from gateway.tools.files import Workspace, WorkspaceError

_UNUSED_IDS = range(0x7000_0000, 0x7FFD_0000)  # above what distributions, directories and containers hand out
_ROOT = (0, 0)


def user_of(workspace: Workspace) -> int:
    digest = hashlib.sha256(bytes(workspace.root.resolve())).digest()
    return _UNUSED_IDS[int.from_bytes(digest) % len(_UNUSED_IDS)]


class Lender:
    """A workspace may be somebody's own folder, so each file goes back to its owner, and new ones to the folder's."""

    def __init__(self) -> None:
        self._owners: dict[Path, dict[int, tuple[int, int]]] = {}  # by inode, for workspaces that are not all root's

    @contextmanager
    def lend(self, workspace: Workspace) -> Iterator[None]:
        """Calls may overlap, also across processes, so each holds a shared lock, and only the last one gives back.

        The lock is on the folder above, since the workspace's own is for writers. So a call in a neighbouring
        workspace also puts off the return, until a later call.
        """
        above = os.open(workspace.root.resolve().parent, os.O_RDONLY)
        try:
            fcntl.flock(above, fcntl.LOCK_SH)
            self._hand_over(workspace)
            yield
        finally:
            with suppress(OSError, WorkspaceError):  # another call is running, or the workspace has been deleted
                fcntl.flock(above, fcntl.LOCK_UN)
                fcntl.flock(above, fcntl.LOCK_EX | fcntl.LOCK_NB)
                self._give_back(workspace)
            os.close(above)

    def _hand_over(self, workspace: Workspace) -> None:
        user = user_of(workspace)
        top = workspace.root.stat()
        for folder, name, status in _everything(workspace):
            shared = stat.S_ISREG(status.st_mode) and status.st_nlink > 1  # its other name may be outside
            if status.st_uid != user and not shared:
                owner = status.st_uid, status.st_gid
                if owner != _ROOT or top.st_uid not in (0, user):
                    self._owners.setdefault(workspace.root, {})[status.st_ino] = owner
                _chown(folder, name, (user, user))

    def _give_back(self, workspace: Workspace) -> None:
        user = user_of(workspace)
        owners = self._owners.pop(workspace.root, {})
        usual = owners.get(workspace.root.stat().st_ino, _ROOT)
        for folder, name, status in _everything(workspace):
            if status.st_uid == user:
                _chown(folder, name, owners.get(status.st_ino, usual))  # the kernel clears any setuid bit


def _everything(workspace: Workspace) -> Iterator[tuple[int | None, str, os.stat_result]]:
    yield None, str(workspace.root.resolve()), workspace.root.stat()
    for folder, parts, status, _ in workspace.walk():
        yield folder, parts[-1], status


def _chown(folder: int | None, name: str, owner: tuple[int, int]) -> None:
    with suppress(FileNotFoundError):
        os.chown(name, *owner, dir_fd=folder, follow_symlinks=False)
