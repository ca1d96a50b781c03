"""Keeps the index in step with the files of a folder."""

import logging
import os
from collections import defaultdict
from collections.abc import Callable, Collection, Iterator
from hashlib import sha256
from pathlib import Path
from typing import TYPE_CHECKING

from msgspec.structs import replace

from retrieval.errors import DocumentError
from retrieval.loaders import READING, check_size, load_sources, loader_for
from retrieval.types import DEFAULT_COLLECTION

if TYPE_CHECKING:
    from retrieval.index import Index
    from retrieval.records import Entry
    from retrieval.writing import Writer

log = logging.getLogger("toolway.knowledge")


def files_under(folder: Path, on_error: Callable[[OSError], None], skipped: Collection[Path] = ()) -> Iterator[Path]:
    """Every file, less hidden ones and the scratch files of editors. Links to folders are not followed."""
    for parent, folders, names in os.walk(folder, onerror=on_error):
        folders[:] = sorted(name for name in folders if not name.startswith((".", "__MACOSX")))
        if skipped:
            folders[:] = [name for name in folders if Path(parent, name).resolve() not in skipped]
        for name in sorted(names):
            if not name.startswith((".", "~$")) and not name.endswith("~") and name not in ("Thumbs.db", "desktop.ini"):
                yield Path(parent, name)


def name_of(path: Path, root: Path) -> str:
    """The path from `root` on, as text, whatever bytes the file system allows in it."""
    return os.fsencode(path.relative_to(root).as_posix()).decode(errors="backslashreplace")


def read(path: Path) -> bytes:
    loader_for(path.name)  # a film is refused before it is read
    try:
        if path.exists() and not path.is_file():
            raise DocumentError("it is not an ordinary file")
        check_size(path.stat().st_size)
        return path.read_bytes()
    except OSError as error:
        raise DocumentError(f"it cannot be opened ({error.strerror})") from None


class Folder:
    """Polls, because change events do not cross network shares and the mounts of some container hosts."""

    def __init__(self, collection: str, root: Path, others: Collection[Path] = ()) -> None:
        """`others` are the folders of other collections, which may lie within this one. They are left out."""
        self.collection = collection
        self._root = root
        self._others = others
        self.is_missing = False
        self._seen: dict[str, tuple[int, ...]] = {}
        self._synced: dict[str, tuple[int, ...]] | None = None
        self.unreadable: dict[str, str] = {}
        """Replaced, never changed, so that other threads may read it."""

    def sync(self, index: "Index") -> None:
        """A file that cannot be read keeps what was indexed of it, and so does a folder that has gone missing."""
        from retrieval.writing import Writer

        self.is_missing = not self._root.is_dir()
        if self.is_missing:
            self._seen = {}  # its documents can now be removed, and must return with it
            self._synced = None
            return
        closed: dict[str, str] = {}

        def note(error: OSError) -> None:
            closed[name_of(Path(error.filename), self._root)] = f"it cannot be opened ({error.strerror})"

        skipped = {other.resolve() for other in self._others}
        is_given_away = self.collection == DEFAULT_COLLECTION and self._root.resolve() in skipped
        paths = () if is_given_away else files_under(self._root, note, skipped)
        files = {name_of(path, self._root): path for path in paths}
        stamps = {name: _stamp(path) for name, path in files.items()}
        self.unreadable = {name: cause for name, cause in self.unreadable.items() if name in files} | closed
        if stamps == self._synced:
            return
        self._synced = None
        indexed: defaultdict[str, list[Entry]] = defaultdict(list)
        for entry in index.entries([self.collection]):
            if entry.info.file is not None:
                indexed[entry.info.file].append(entry)
        gone = [name for name in indexed.keys() - files.keys() if not any(map(Path(name).is_relative_to, closed))]
        index.remove([entry for name in gone for entry in indexed[name]])
        changed = [name for name in files if self._seen.get(name) != stamps[name]]
        with Writer(index) as writer:
            for name in writer.over(changed):
                try:
                    self._update(index, writer, name, read(files[name]), indexed[name])
                    self.unreadable = {other: cause for other, cause in self.unreadable.items() if other != name}
                except DocumentError as error:
                    log.warning("%s was not indexed: %s", self._root / name, error)
                    self.unreadable = self.unreadable | {name: str(error)}
        self._seen = self._synced = stamps

    def _update(self, index: "Index", writer: "Writer", name: str, data: bytes, before: list["Entry"]) -> None:
        digest = f"{READING}:{sha256(data).hexdigest()}"
        if [entry.file_digest for entry in before] == [digest]:
            return
        sources = load_sources(name, data, self.collection, index.progress.check) if data.strip() else []
        # One document of several cannot vouch for its file: a kill may have come before the others were stored.
        file_digest = digest if len(sources) == 1 else None
        writer.add_file([replace(source, file=name, file_digest=file_digest) for source in sources], before)
        if not sources:  # what it held before has been removed
            raise DocumentError("it is empty")


def _stamp(path: Path) -> tuple[int, ...]:
    try:
        status = path.stat()
    except OSError:  # reading it will name the cause
        return ()
    return status.st_size, status.st_mtime_ns, status.st_ctime_ns, status.st_ino
