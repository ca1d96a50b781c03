"""Putting a backup back. All of it is unpacked and checked before anything moves, and nothing is ever deleted."""

import asyncio
import gzip
import os
import shutil
import signal
import sqlite3
import tarfile
import tempfile
import zlib
from collections.abc import AsyncIterator, Iterator, Mapping, Sequence
from contextlib import AsyncExitStack, ExitStack, asynccontextmanager, closing, contextmanager, suppress
from dataclasses import dataclass, field
from datetime import UTC, datetime
from pathlib import Path, PurePosixPath
from typing import IO

import msgspec

from gateway import knowledge, private
from gateway.assembly import open_store
from gateway.backup import layout
from gateway.backup.scratch import scratch_folder
from gateway.config import Config
from gateway.config.folders import close_off
from gateway.errors import BadRequestError, ConfigError, ConflictError, GatewayError
from gateway.identity.keys import Keyring
from gateway.identity.live_keys import LiveKeys
from gateway.runs.background import fail_unfinished
from gateway.store import SqliteStore, Store

_MANIFEST_BYTES = 1 << 16


@dataclass
class Restored:
    created_at: datetime
    """When the backup was made."""
    files: int = 0
    set_aside: list[Path] = field(default_factory=list)
    """The folders that now hold what was there before."""
    kept_documents: set[Path] = field(default_factory=set)
    """The folders of documents that had files, and were therefore left as they are."""
    unplaced: set[str] = field(default_factory=set)
    """The collections whose folders are in the backup, but not in the configuration."""


def restore(config: Config, source: IO[bytes], *, replace: bool = False) -> Restored:
    folders = layout.folders(config)
    _check_unused(config)
    if not replace and (present := _present(folders, "data") + _present(folders, "workspaces")):
        raise ConflictError(f"{present[0]} exists. Add --replace, which moves what is there aside, and keeps it.")
    with ExitStack() as stack:
        staging = _Staging(folders, stack)
        try:
            restored = staging.unpack(source)
        except (tarfile.TarError, gzip.BadGzipFile, zlib.error, EOFError, msgspec.DecodeError) as error:
            problem = f"This is not a whole backup of Toolway, so nothing was restored: {error}"
            raise BadRequestError(problem) from None
        _check_unused(config)  # unpacking may have taken long
        if "data" in staging.unpacked:
            database = staging.unpacked["data"] / "sessions.db"
            if database.exists():
                asyncio.run(_prepare_sessions(database, replaced=folders["data"] / "sessions.db"))
        if config.redis_url:
            fail_unfinished_runs(config)
        close_off(config)
        with _signals_held():
            for name in ("data", "workspaces"):
                if present := _present(folders, name):
                    restored.set_aside.append(_set_aside(present))
            for name, unpacked in staging.unpacked.items():
                for path in list(unpacked.iterdir()):
                    if name != "data" or path.name in layout.DATA:
                        _move(path, folders[name] / path.name)
    return restored


def fail_unfinished_runs(config: Config) -> None:
    """In the configured store, which has been put back to an earlier time."""

    async def work() -> None:
        async with AsyncExitStack() as stack:
            store, _ = await open_store(config, stack)
            await fail_unfinished(store)

    asyncio.run(work())


async def _prepare_sessions(database: Path, replaced: Path) -> None:
    """Before it is in its place, so that no server ever finds the runs free to go on, or a revoked key valid."""
    async with _opened(database) as store:
        await fail_unfinished(store)
        if not await asyncio.to_thread(replaced.exists):
            return
        try:
            async with _opened(replaced) as later_store:
                later = await LiveKeys(later_store, Keyring([])).read()
        except (ConfigError, GatewayError):  # a damaged one is a reason to restore
            return
        await LiveKeys(store, Keyring([])).keep_withdrawals(later)


@asynccontextmanager
async def _opened(database: Path) -> AsyncIterator[Store]:
    store = SqliteStore(database)
    try:
        await store.open()
        yield store
    finally:
        await store.close()


class _Staging:
    """Each part is unpacked inside the folder that it is for, since that may be a volume of its own."""

    def __init__(self, folders: Mapping[str, Path], stack: ExitStack) -> None:
        self.unpacked: dict[str, Path] = {}
        self._folders = folders
        self._stack = stack
        self._kept = {name for name in folders if layout.holds_documents(name) and _present(folders, name)}

    def unpack(self, source: IO[bytes]) -> Restored:
        folder_times = {}
        with gzip.GzipFile(fileobj=source, mode="rb") as zipped, tarfile.open(fileobj=zipped, mode="r|") as tar:
            restored = Restored(_manifest(tar).created_at)
            while entry := tar.next():
                name, *rest = _parts_of(entry)
                if name not in self._folders:
                    restored.unplaced.add(name.removeprefix(layout.COLLECTION_PREFIX))
                elif name in self._kept:
                    restored.kept_documents.add(self._folders[name])
                elif entry.isdir():
                    folder_times[name, *rest] = entry.mtime
                    with self._folder(name, rest):
                        pass
                else:
                    with self._folder(name, rest[:-1]) as folder:
                        _write(tar, entry, rest[-1], folder)
                    restored.files += 1
            while zipped.read(1 << 20):  # the checksum is at the very end
                pass
        for (name, *rest), modified in folder_times.items():  # a workspace's age decides when it is swept away
            with self._folder(name, rest) as folder:
                _set_time(folder, modified)
        return restored

    @contextmanager
    def _folder(self, name: str, parts: Sequence[str]) -> Iterator[int]:
        """Its descriptor. It is made if need be."""
        if name not in self.unpacked:
            private.make_folder(self._folders[name])
            self.unpacked[name] = self._stack.enter_context(scratch_folder(self._folders[name]))
        descriptor = os.open(self.unpacked[name], layout.OPEN_FOLDER)
        try:
            for part in parts:
                parent = descriptor
                with suppress(FileExistsError):
                    os.mkdir(part, 0o700, dir_fd=parent)
                descriptor = os.open(part, layout.OPEN_FOLDER, dir_fd=parent)
                os.close(parent)
            yield descriptor
        finally:
            os.close(descriptor)


def _parts_of(entry: tarfile.TarInfo) -> tuple[str, ...]:
    parts = PurePosixPath(entry.name).parts or ("",)
    if parts[0] == "data":
        is_known = len(parts) > 1 and parts[1] in layout.DATA
    else:
        is_known = parts[0] == "workspaces" or layout.holds_documents(parts[0])
    is_plain = entry.isdir() or (entry.isfile() and len(parts) > 1)
    if not (is_known and is_plain) or ".." in parts:
        raise tarfile.ReadError(f"it holds {entry.name!r}")
    return parts


def _manifest(tar: tarfile.TarFile) -> layout.Manifest:
    entry = tar.next()
    file = tar.extractfile(entry) if entry and entry.name == layout.MANIFEST and entry.isfile() else None
    if file is None:
        raise tarfile.ReadError(f"it does not begin with {layout.MANIFEST}")
    manifest = msgspec.json.decode(file.read(_MANIFEST_BYTES), type=layout.Manifest)
    if manifest.version > layout.VERSION:
        raise BadRequestError(
            f"The backup has format version {manifest.version}, and this Toolway reads up to {layout.VERSION}. "
            "Upgrade Toolway."
        )
    return manifest


def _write(tar: tarfile.TarFile, entry: tarfile.TarInfo, name: str, folder: int) -> None:
    content = tar.extractfile(entry)
    assert content
    descriptor = os.open(name, os.O_WRONLY | os.O_CREAT | os.O_EXCL, 0o600, dir_fd=folder)
    with os.fdopen(descriptor, "wb") as file:
        shutil.copyfileobj(content, file)
        file.flush()
        os.fchmod(descriptor, entry.mode & 0o700 | 0o600)
        _set_time(descriptor, entry.mtime)
        os.fsync(descriptor)


def _set_time(descriptor: int, modified: float) -> None:
    with suppress(OverflowError):  # sandboxed code can give a file any time
        os.utime(descriptor, (modified, modified))


@contextmanager
def _signals_held() -> Iterator[None]:
    """A command that is told to stop finishes the block first."""
    before = signal.pthread_sigmask(signal.SIG_BLOCK, [signal.SIGINT, signal.SIGTERM, signal.SIGHUP])
    try:
        yield
    finally:
        signal.pthread_sigmask(signal.SIG_SETMASK, before)


def _move(source: Path, target: Path) -> None:
    """A folder is there already if it leads to that of a collection."""
    if source.is_dir() and target.is_dir():
        for path in list(source.iterdir()):
            _move(path, target / path.name)
    else:
        source.rename(target)


def _present(folders: Mapping[str, Path], name: str) -> list[Path]:
    """What one of the folders holds now of the things that a backup holds."""
    folder = folders[name]
    if name == "data":
        logs = [f"{database}-{suffix}" for database in layout.DATABASES for suffix in ("wal", "shm")]
        return [folder / each for each in (*layout.DATA, *logs) if (folder / each).exists()]
    paths = sorted(folder.iterdir()) if folder.is_dir() else []
    return [path for path in paths if not layout.is_own(path) and path not in folders.values()]


def _set_aside(paths: list[Path]) -> Path:
    prefix = f"{layout.REPLACED_PREFIX}{datetime.now(UTC):%Y%m%d}-"
    aside = Path(tempfile.mkdtemp(prefix=prefix, dir=paths[0].parent))
    for path in paths:
        path.rename(aside / path.name)
    return aside


def _check_unused(config: Config) -> None:
    if knowledge.address.find(config) or any(_is_open(config.data_dir / name) for name in layout.DATABASES):
        raise ConflictError(f"A running Toolway is using {config.data_dir}. Stop it, or restore into another data_dir.")


def _is_open(database: Path) -> bool:
    """Every connection to a database with a write-ahead log holds a shared lock on it, even when idle."""
    if not database.exists():
        return False
    try:
        with closing(sqlite3.connect(database, timeout=0)) as connection:
            connection.executescript("PRAGMA locking_mode=EXCLUSIVE; BEGIN EXCLUSIVE; ROLLBACK")
    except sqlite3.Error as error:  # a damaged one is a reason to restore
        return error.sqlite_errorcode == sqlite3.SQLITE_BUSY
    return False
