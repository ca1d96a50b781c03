"""Keeps the index in step with the files of a folder."""

import logging
import os
from collections import defaultdict
from collections.abc import Callable, Iterator
from hashlib import sha256
from pathlib import Path
from typing import TYPE_CHECKING

import msgspec

from retrieval.errors import DocumentError
from retrieval.loaders import load, loader_for
from retrieval.types import Document, Source

if TYPE_CHECKING:
    from retrieval.index import Index

log = logging.getLogger("toolway.knowledge")


def files_under(folder: Path, on_error: Callable[[OSError], None]) -> Iterator[Path]:
    """Every file, less hidden ones and the scratch files of editors. Links to folders are not followed."""
    for parent, folders, names in os.walk(folder, onerror=on_error):
        folders[:] = sorted(name for name in folders if not name.startswith((".", "__MACOSX")))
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
        return path.read_bytes()
    except OSError as error:
        raise DocumentError(f"it cannot be opened ({error.strerror})") from None


class Folder:
    """Polls, because change events do not cross network shares and the mounts of some container hosts."""

    def __init__(self, root: Path) -> None:
        self._root = root
        self._seen: dict[str, tuple[int, ...]] = {}
        self._synced: dict[str, tuple[int, ...]] | None = None
        self.unreadable: dict[str, str] = {}
        """Replaced, never changed, so that other threads may read it."""

    def sync(self, index: "Index") -> None:
        """A file that cannot be read keeps what was indexed of it, and so does a folder that has gone missing."""
        if not self._root.is_dir():
            self._seen, self._synced = {}, None  # its documents can now be removed, and must return with it
            return
        closed: dict[str, str] = {}

        def note(error: OSError) -> None:
            closed[name_of(Path(error.filename), self._root)] = f"it cannot be opened ({error.strerror})"

        files = {name_of(path, self._root): path for path in files_under(self._root, note)}
        stamps = {name: _stamp(path) for name, path in files.items()}
        self.unreadable = {name: cause for name, cause in self.unreadable.items() if name in files} | closed
        if stamps == self._synced:
            return
        self._synced = None
        indexed: defaultdict[str, list[Source]] = defaultdict(list)
        for source in index.sources():
            if source.file is not None:
                indexed[source.file].append(source)
        for name in indexed.keys() - files.keys():
            if not any(Path(name).is_relative_to(folder) for folder in closed):
                index.remove(source.document.doc_id for source in indexed[name])
        self._seen = {name: stamp for name, stamp in self._seen.items() if stamps.get(name) == stamp}
        for name in index.progress.over([name for name in files if name not in self._seen]):
            try:
                self._update(index, name, read(files[name]), indexed[name])
                self.unreadable = {other: cause for other, cause in self.unreadable.items() if other != name}
            except DocumentError as error:
                log.warning("%s was not indexed: %s", self._root / name, error)
                self.unreadable = self.unreadable | {name: str(error)}
            self._seen[name] = stamps[name]
        self._synced = stamps

    def _update(self, index: "Index", name: str, data: bytes, before: list[Source]) -> None:
        digest = sha256(data).hexdigest()
        if [source.file_digest for source in before] == [digest]:
            return
        documents = [_with_free_id(document, name, index) for document in load(name, data)] if data.strip() else []
        # One document of several cannot vouch for its file: a kill may have come before the others were stored.
        index.write([Source(document, name, digest if len(documents) == 1 else None) for document in documents])
        index.remove({source.document.doc_id for source in before} - {document.doc_id for document in documents})


def _with_free_id(document: Document, file: str, index: "Index") -> Document:
    """Two JSONL files may both count from 1, so an id that is taken gets its file's name in front."""
    qualified = f"{file}#{document.doc_id}"
    holder = index.get(qualified) or index.get(document.doc_id)
    if document.doc_id == file or holder is None or (holder.source.file == file and holder.doc_id != qualified):
        return document
    return msgspec.structs.replace(document, doc_id=qualified)


def _stamp(path: Path) -> tuple[int, ...]:
    try:
        status = path.stat()
    except OSError:  # reading it will name the cause
        return ()
    return status.st_size, status.st_mtime_ns, status.st_ctime_ns, status.st_ino
