"""Adds and removes uploaded files, of which the index holds the only copy."""

from collections import defaultdict

from msgspec.structs import replace

from retrieval.errors import DocumentError
from retrieval.index import Index
from retrieval.loaders import load_sources
from retrieval.records import Entry
from retrieval.types import MAX_ID_CHARS, DocumentInfo
from retrieval.writing import Writer, refuse_watched


def add_files(
    index: Index, collection: str, files: list[tuple[str, bytes]], received: float
) -> tuple[list[DocumentInfo], dict[str, str]]:
    """What was added, and why any file was not. The causes are also kept, for whoever did not wait for them."""
    before: defaultdict[str | None, list[Entry]] = defaultdict(list)
    for entry in index.uploaded_as(collection, {name for name, _ in files}):
        before[entry.info.upload].append(entry)
    added: dict[str, list[DocumentInfo]] = {}
    unreadable = {}
    with Writer(index, received) as writer:
        for name, data in writer.over(files):
            try:
                if name in added:
                    raise DocumentError("an earlier file of this upload has the same name")
                loaded = load_sources(name, data, collection, index.progress.check)
                sources = [replace(source, upload=name) for source in loaded]
                earlier = before[name] or _numbered_lines(index, collection, name)
                added[name] = writer.add_file(sources, earlier)
            except DocumentError as error:
                unreadable[name] = str(error)
    index.note_uploads(collection, {name[:MAX_ID_CHARS]: unreadable.get(name) for name, _ in files})
    return [info for infos in added.values() for info in infos], unreadable


def remove(index: Index, collection: str, name: str) -> bool:
    """Remove the document with this id, or else those of the upload of this name."""
    if entry := index.entry((collection, name)):
        refuse_watched(index, entry, "remove it there")
    entries = [entry] if entry else list(index.uploaded_as(collection, [name]))
    index.remove(entries)
    return bool(entries)


def _numbered_lines(index: Index, collection: str, name: str) -> list[Entry]:
    """Format 1 did not record a document's upload, but named a JSONL line that had no id `FILE#NUMBER`."""
    if not name.lower().endswith(".jsonl"):
        return []
    loose = (entry for entry in index.entries([collection]) if not (entry.info.file or entry.info.upload))
    return [
        entry for entry in loose if entry.info.doc_id.removeprefix(f"{name}#").isdecimal() and "#" in entry.info.doc_id
    ]
