"""A folder that no path can leave.

Sandboxed code may be changing the folder while we use it, so a path is never checked and then opened. It is opened
one name at a time, each relative to its folder's descriptor, and the kernel is never allowed to follow a link.
"""

import errno
import fcntl
import io
import os
import secrets
import stat
from collections.abc import Iterator, Sequence
from contextlib import ExitStack, contextmanager, suppress
from datetime import UTC, datetime
from itertools import islice
from pathlib import Path, PurePosixPath
from typing import BinaryIO, Literal, NamedTuple

import msgspec

from gateway import private
from gateway.toolspec import ToolError

MAX_ENTRIES = 10_000
MAX_DEPTH = 32
_FOLDER = os.O_RDONLY | os.O_DIRECTORY | os.O_NOFOLLOW
_PARTIAL = ".toolway-partial-"


class WorkspaceError(ToolError):
    """`status` is 400 for a bad path, 404 for a missing file, 413 past the quota, and 503 for a full or bad disk."""

    def __init__(self, message: str, status: int = 400) -> None:
        super().__init__(message)
        self.status = status


class FileInfo(msgspec.Struct, frozen=True):
    path: str
    """Its path in the workspace."""
    size: int
    """In bytes."""
    type: Literal["file", "folder", "link", "other"]
    """`link` is a symbolic link."""
    modified: str
    """When it last changed, as an ISO 8601 time in UTC."""


class WalkEntry(NamedTuple):
    """Something met on a walk. `folder` is a descriptor, open until the walk goes on."""

    folder: int
    parts: tuple[str, ...]
    status: os.stat_result
    opaque: bool
    """True for a folder that is too deep, or that we may not read."""


class Usage(NamedTuple):
    size: int
    largest: int
    entries: int
    opaque: bool
    """True where a folder could not be measured, which counts as being full."""


class Workspace:
    """The files of one session or caller. Every method blocks, and no message shows a path of the host."""

    def __init__(self, root: Path, quota_bytes: int = 0) -> None:
        """Only writing needs a quota."""
        self.root = root
        self.quota_bytes = quota_bytes

    def open(self, path: str) -> BinaryIO:
        """Open a regular file for reading."""
        with self._locate(path) as (folder, name):
            # Without O_NONBLOCK, opening a FIFO would wait for a writer.
            descriptor = os.open(name, os.O_RDONLY | os.O_NOFOLLOW | os.O_NONBLOCK, dir_fd=folder)
        mode = os.fstat(descriptor).st_mode
        if not stat.S_ISREG(mode):
            os.close(descriptor)
            raise WorkspaceError(f"{path!r} is {'a folder' if stat.S_ISDIR(mode) else 'not a regular file'}.")
        return os.fdopen(descriptor, "rb")

    def version(self, path: str) -> str:
        """Something that changes whenever the file does. Unlike `mtime`, `ctime` cannot be set back."""
        try:
            status = self._status(path)
        except WorkspaceError:
            return ""
        return f"{status.st_ino}:{status.st_size}:{status.st_mtime_ns}:{status.st_ctime_ns}"

    def write(self, path: str, source: BinaryIO | bytes) -> FileInfo:
        """Create or replace a file, and its parent folders. A write that fails changes nothing."""
        parts = _parts(path)
        if not parts or path.endswith("/"):
            raise WorkspaceError(f"{path!r} names a folder. Give a file's name, such as 'reports/summary.md'.")
        if any(part.startswith(_PARTIAL) for part in parts):
            raise WorkspaceError(f"Names that begin with {_PARTIAL!r} are reserved. Choose another.")
        stream = io.BytesIO(source) if isinstance(source, bytes) else source
        with explained(path), self._locked() as root, _partial(root) as (partial, file):
            room = self._room_for(path)
            while chunk := stream.read(1 << 20):
                if file.tell() + len(chunk) > room:
                    raise self._full(path, f"it has room for {room:,} of its {self.quota_bytes:,} bytes")
                file.write(chunk)
            file.flush()
            os.fsync(file.fileno())
            with self._locate(path, create=True) as (folder, name):
                os.replace(partial, name, src_dir_fd=root, dst_dir_fd=folder)
            return _info(parts, os.fstat(file.fileno()))

    def delete(self, path: str) -> None:
        """Delete a file, an empty folder, or a link (never what it points to)."""
        if not _parts(path):
            raise WorkspaceError("Name the file to delete.")
        with self._locate(path, follow=False) as (folder, name):
            if stat.S_ISDIR(os.lstat(name, dir_fd=folder).st_mode):
                os.rmdir(name, dir_fd=folder)
            else:
                os.unlink(name, dir_fd=folder)

    def list(self, path: str = ".", recursive: bool = False) -> list[FileInfo]:
        """What a folder holds, by name, with paths from the workspace's root. A file lists as itself."""
        parts = _parts(path)
        if not parts and not self.root.exists():
            return []
        with self._locate(path) as (folder, name), ExitStack() as stack:
            status = os.lstat(name, dir_fd=folder)
            if not stat.S_ISDIR(status.st_mode):
                return [_info(parts, status)]
            entries = _walk(_enter(stack, name, folder), parts, recursive)
            return [_info(e.parts, e.status) for e in entries if not e.parts[-1].startswith(_PARTIAL)]

    def walk(self) -> Iterator[WalkEntry]:
        """Everything in the workspace, without following links."""
        with self._locate(".") as (root, _):
            yield from _walk(root, (), recursive=True)

    def walk_files(self) -> Sequence[tuple[str, float]]:
        """The regular files, each with the time of its last change."""
        if not self.root.exists():
            return []
        files = [entry for entry in self.walk() if stat.S_ISREG(entry.status.st_mode)]
        return [("/".join(entry.parts), entry.status.st_ctime) for entry in files]

    def usage(self) -> Usage:
        entries = [*islice(self.walk(), 10 * MAX_ENTRIES)]
        sizes = [_size(entry.status) for entry in entries]
        return Usage(sum(sizes), max(sizes, default=0), len(entries), any(entry.opaque for entry in entries))

    def _status(self, path: str) -> os.stat_result:
        with self._locate(path) as (folder, name):
            return os.lstat(name, dir_fd=folder)

    def _room_for(self, path: str) -> int:
        usage = self.usage()
        try:
            replaced = _size(self._status(path))
        except WorkspaceError as error:
            if error.status != 404:
                raise
            replaced = 0
            if usage.entries > MAX_ENTRIES:  # the count includes our partial file
                raise self._full(path, f"it holds {MAX_ENTRIES:,} files and folders") from None
        if usage.opaque:
            raise self._full(path, f"it holds a folder that is unreadable or more than {MAX_DEPTH} deep")
        return max(self.quota_bytes - usage.size, 0) + replaced

    @staticmethod
    def _full(path: str, cause: str) -> WorkspaceError:
        return WorkspaceError(f"{path!r} would pass the workspace's quota: {cause}. Delete something first.", 413)

    @contextmanager
    def _locked(self) -> Iterator[int]:
        """Writers take turns, across processes, so that two cannot both claim the same free space."""
        private.make_folder(self.root)
        with self._locate(".") as (root, _):
            fcntl.flock(root, fcntl.LOCK_EX)
            for name in os.listdir(root):  # noqa: PTH208
                if name.startswith(_PARTIAL):  # of a writer that was killed; unlisted, it would hold quota for ever
                    with suppress(OSError):
                        os.unlink(name, dir_fd=root)
            yield root

    @contextmanager
    def _locate(self, path: str, *, create: bool = False, follow: bool = True) -> Iterator[tuple[int, str]]:
        """The descriptor of the folder that holds `path`, and its name there. Links are resolved here, by hand."""
        remaining = [*reversed(_parts(path))]
        with explained(path), ExitStack() as stack:
            folders = [_enter(stack, self.root.resolve(), None)]
            name = "."
            steps = 0
            while remaining:
                part = remaining.pop()
                steps += 1
                if steps > 3 * MAX_DEPTH:
                    raise WorkspaceError(f"{path!r} goes through too many symbolic links.")
                if part.startswith("/") or (part == ".." and len(folders) == 1):
                    raise WorkspaceError(f"{path!r} goes through a symbolic link that leads out of the workspace.")
                if part == "..":
                    folders.pop()
                elif (remaining or follow) and (target := _link_target(part, folders[-1])):
                    remaining += reversed(PurePosixPath(target).parts)
                elif remaining:
                    folders.append(_enter(stack, part, folders[-1], create=create))
                else:
                    name = part
            yield folders[-1], name


def _parts(path: str) -> tuple[str, ...]:
    parts = PurePosixPath(path).parts
    if path.startswith("/"):
        raise WorkspaceError("The path is absolute. Give it relative to the workspace, such as 'data/sales.csv'.")
    if len(parts) > MAX_DEPTH or any(len(part.encode(errors="replace")) > 255 for part in parts):
        raise WorkspaceError(f"The path is too long: it may have {MAX_DEPTH} names, of 255 bytes each.")
    if ".." in parts:
        raise WorkspaceError(f"{path!r} has '..' in it. Give a path inside the workspace, such as 'data/sales.csv'.")
    if any(character < " " or "\ud800" <= character <= "\udfff" for character in "".join(parts)):
        raise WorkspaceError(f"{path!r} has a character that a file's name may not have.")
    return parts


@contextmanager
def explained(path: str) -> Iterator[None]:
    """Turns the system's errors about this file into ours."""
    try:
        yield
    except FileNotFoundError:
        raise WorkspaceError(f"{path!r} does not exist in the workspace.", 404) from None
    except OSError as error:
        if error.errno in (errno.ENOSPC, errno.EDQUOT):
            raise WorkspaceError(f"Cannot write {path!r}: the gateway's disk is full.", 503) from None
        status = 503 if error.errno in (errno.EIO, errno.EROFS, errno.EFBIG, errno.EMFILE, errno.ENFILE) else 400
        raise WorkspaceError(f"Cannot use {path!r}: {(error.strerror or str(error)).lower()}.", status) from None


@contextmanager
def _partial(root: int) -> Iterator[tuple[str, BinaryIO]]:
    name = _PARTIAL + secrets.token_hex(8)
    flags = os.O_WRONLY | os.O_CREAT | os.O_EXCL
    try:
        with os.fdopen(os.open(name, flags, _mode_under(root) & 0o666, dir_fd=root), "wb") as file:
            yield name, file
    finally:
        with suppress(FileNotFoundError):
            os.unlink(name, dir_fd=root)


def _mode_under(folder: int) -> int:
    """What is new is no more open than its folder, which is private unless it is a user's own."""
    return 0o700 | os.fstat(folder).st_mode & 0o077


def _enter(stack: ExitStack, name: str | Path, folder: int | None, *, create: bool = False) -> int:
    if create and folder is not None:
        with suppress(FileExistsError):
            os.mkdir(name, _mode_under(folder), dir_fd=folder)
    descriptor = os.open(name, _FOLDER, dir_fd=folder)
    stack.callback(os.close, descriptor)
    return descriptor


def _link_target(name: str, folder: int) -> str | None:
    try:
        return os.readlink(name, dir_fd=folder)
    except OSError:
        return None


def _walk(folder: int, above: tuple[str, ...], recursive: bool) -> Iterator[WalkEntry]:
    for name in sorted(os.listdir(folder)):
        parts = (*above, name)
        inner = None
        opaque = False
        with ExitStack() as stack:
            try:
                status = os.lstat(name, dir_fd=folder)
                if recursive and stat.S_ISDIR(status.st_mode):
                    opaque = len(parts) > MAX_DEPTH or not os.access(name, os.R_OK | os.X_OK, dir_fd=folder)
                    inner = None if opaque else _enter(stack, name, folder)
            except OSError as error:
                if error.errno in (errno.ENOENT, errno.ENOTDIR, errno.ELOOP, errno.EACCES):
                    continue  # changed since it was listed
                raise
            yield WalkEntry(folder, parts, status, opaque)
            if inner is not None:
                yield from _walk(inner, parts, recursive)


def _size(status: os.stat_result) -> int:
    return status.st_size if stat.S_ISREG(status.st_mode) else 0


def _info(parts: Sequence[str], status: os.stat_result) -> FileInfo:
    kinds: dict[int, Literal["file", "folder", "link"]] = {
        stat.S_IFREG: "file",
        stat.S_IFDIR: "folder",
        stat.S_IFLNK: "link",
    }
    return FileInfo(
        path=os.fsencode("/".join(parts)).decode(errors="replace"),
        size=_size(status),
        type=kinds.get(stat.S_IFMT(status.st_mode), "other"),
        # Sandboxed code can set any time, also one that `datetime` cannot hold.
        modified=f"{datetime.fromtimestamp(min(max(status.st_mtime, 0), 2**37), UTC):%Y-%m-%dT%H:%M:%SZ}",
    )
