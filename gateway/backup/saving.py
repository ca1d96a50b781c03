"""Writing a backup, while a server may be changing everything in it."""

import gzip
import io
import os
import sqlite3
import stat
import tarfile
import tempfile
import time
from collections.abc import Collection
from contextlib import closing
from dataclasses import dataclass, field
from datetime import UTC, datetime
from pathlib import Path
from typing import IO

import msgspec

from gateway.backup import layout
from gateway.backup.scratch import scratch_folder
from gateway.config import Config
from gateway.errors import BadRequestError, UnavailableError

_LOCK_WAIT_SECONDS = 30
_IN_MEMORY_BYTES = 8 << 20
_READINGS = 20
_DEEPEST = 200
"""Folders within folders. Only sandboxed code goes further, and it could go on for ever."""


@dataclass
class SavedBackup:
    files: int = 0
    left_out: list[Path] = field(default_factory=list)
    """Symbolic links, special files, what cannot be read, and folders that lie too deep."""


def save(config: Config, output: IO[bytes], scratch: Path | None = None) -> SavedBackup:
    """Each database is copied as it was at one moment, by way of a file under `scratch`.

    The sessions come first, so that every file and credential that they name can be read from what follows.
    """
    folders = layout.folders(config)
    data = folders["data"]
    if not data.is_dir():
        raise BadRequestError(f"There is nothing to back up: {data} does not exist. Is this the server's --config?")
    with (
        scratch_folder(scratch or Path(tempfile.gettempdir())) as spare,
        gzip.GzipFile("", "wb", compresslevel=1, fileobj=output) as zipped,
        tarfile.open(fileobj=zipped, mode="w|") as tar,
    ):
        archive = _Archive(tar, spare, apart={*folders.values(), (scratch or spare).resolve()})
        archive.add_bytes(layout.MANIFEST, msgspec.json.encode(layout.Manifest(layout.VERSION, datetime.now(UTC))))
        for name in layout.DATABASES:
            archive.add_database(f"data/{name}", data / name)
        if (data / layout.SECRET_KEY).exists():
            archive.add_bytes(f"data/{layout.SECRET_KEY}", (data / layout.SECRET_KEY).read_bytes())
        archive.add_index(f"data/{layout.INDEX}", data / layout.INDEX)
        for name, folder in folders.items():
            if name != "data":
                archive.add_folder(name, folder)
    return archive.saved


class _Archive:
    def __init__(self, tar: tarfile.TarFile, scratch: Path, apart: Collection[Path]) -> None:
        """The folders in `apart` are not entered from another one."""
        self.saved = SavedBackup()
        self._tar = tar
        self._scratch = scratch
        self._apart = apart

    def add_bytes(self, name: str, content: bytes) -> None:
        self._add(name, io.BytesIO(content), time.time())

    def add_database(self, name: str, path: Path) -> None:
        if not path.exists():
            return
        copy = self._scratch / "copy.db"
        try:
            with (
                closing(sqlite3.connect(f"{path.as_uri()}?mode=ro", uri=True, timeout=_LOCK_WAIT_SECONDS)) as source,
                closing(sqlite3.connect(copy)) as target,
            ):
                # Reading first gives up on a lock that stays. `backup` would wait for it for ever.
                source.executescript("BEGIN; SELECT count(*) FROM sqlite_master")
                source.backup(target)
        except sqlite3.Error as error:
            raise UnavailableError(f"{path} cannot be copied: {error}.") from None
        with copy.open("rb") as file:
            self._add(name, file, time.time())
        copy.unlink()

    def add_index(self, name: str, folder: Path) -> None:
        """The embedded Qdrant is a list of collections, and a database for each. They are not copied at the same
        moment. That is safe, since the base embeds again any document whose vectors it misses when it opens."""
        if not (folder / "meta.json").exists():
            return
        self.add_bytes(f"{name}/meta.json", _whole_json(folder / "meta.json"))
        for path in sorted(folder.glob("collection/*/storage.sqlite")):
            self.add_database(f"{name}/{path.relative_to(folder)}", path)

    def add_folder(self, name: str, root: Path) -> None:
        if not root.is_dir():
            return
        own = [path.name for path in root.iterdir() if layout.is_own(path)]
        descriptor = os.open(root, layout.OPEN_FOLDER)
        try:
            self._add_tree(name, root, descriptor, without=own)
        finally:
            os.close(descriptor)

    def _add_tree(self, name: str, folder: Path, descriptor: int, without: Collection[str] = ()) -> None:
        entry = tarfile.TarInfo(name)
        entry.type = tarfile.DIRTYPE
        entry.mode = 0o700
        entry.mtime = os.fstat(descriptor).st_mtime
        self._tar.addfile(entry)
        for child in sorted(os.listdir(descriptor)):
            if child not in without and folder / child not in self._apart:
                self._add_child(f"{name}/{child}", folder / child, descriptor)

    def _add_child(self, name: str, path: Path, parent: int) -> None:
        """Sandboxed code can make links in a workspace, so none is followed."""
        try:
            descriptor = os.open(path.name, os.O_RDONLY | os.O_NOFOLLOW | os.O_NONBLOCK, dir_fd=parent)
        except FileNotFoundError:
            return
        except OSError:
            self.saved.left_out.append(path)
            return
        try:
            status = os.fstat(descriptor)
            if stat.S_ISREG(status.st_mode):
                self._add_file(name, path, descriptor, status)
            elif stat.S_ISDIR(status.st_mode) and name.count("/") <= _DEEPEST:
                self._add_tree(name, path, descriptor)
            else:
                self.saved.left_out.append(path)
        finally:
            os.close(descriptor)

    def _add_file(self, name: str, path: Path, descriptor: int, status: os.stat_result) -> None:
        """A tar entry begins with its size, which must not change while the entry is written. So it is of a copy."""
        with tempfile.SpooledTemporaryFile(_IN_MEMORY_BYTES, dir=str(self._scratch)) as copy:
            while True:
                try:
                    piece = os.read(descriptor, 1 << 20)
                except OSError:
                    self.saved.left_out.append(path)
                    return
                if not piece:
                    break
                copy.write(piece)
            self._add(name, copy, status.st_mtime, stat.S_IMODE(status.st_mode))

    def _add(self, name: str, file: IO[bytes], modified: float, mode: int = 0o600) -> None:
        entry = tarfile.TarInfo(name)
        entry.size = file.seek(0, os.SEEK_END)
        entry.mtime = modified
        entry.mode = mode
        file.seek(0)
        self._tar.addfile(entry, file)
        if name != layout.MANIFEST:
            self.saved.files += 1


def _whole_json(path: Path) -> bytes:
    """Its owner writes it in place, so one reading may find only a part."""
    for _ in range(_READINGS):
        content = path.read_bytes()
        try:
            msgspec.json.decode(content)
            return content
        except msgspec.DecodeError:
            time.sleep(0.05)
    raise UnavailableError(f"{path} cannot be copied: it is not JSON.")
