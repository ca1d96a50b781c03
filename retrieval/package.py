"""An Office file as the archive of XML parts that it is, for what its libraries do not read."""

import io
import posixpath
import zipfile
from typing import Any

from lxml import etree  # type: ignore[import-untyped]

from retrieval.errors import DocumentError
from retrieval.reading import Reading

MAX_UNPACKED_BYTES = 500_000_000
DRAWING = "{http://schemas.openxmlformats.org/drawingml/2006/main}"
RELATION = "{http://schemas.openxmlformats.org/officeDocument/2006/relationships}"
_UNREAD = {
    "oleObject": "an embedded object",
    "package": "an embedded file",
    "aFChunk": "an embedded document",
    "video": "a video",
    "audio": "a recording",
}
"""By the kind of relation that leads to it."""


class Package:
    def __init__(self, data: bytes, suffix: str) -> None:
        if data.startswith(b"\xd0\xcf\x11\xe0"):  # Office's container for encrypted files, and for the old formats
            raise DocumentError(
                f"it has a password, or is in the old {suffix[:-1]} format; save it as {suffix} with no password"
            )
        self.archive = zipfile.ZipFile(io.BytesIO(data))
        self.names = set(self.archive.namelist())
        if sum(part.file_size for part in self.archive.infolist()) > MAX_UNPACKED_BYTES:
            raise DocumentError(f"it unpacks to more than {MAX_UNPACKED_BYTES // 10**6} MB; split it")

    def xml(self, part: str) -> Any:
        return etree.fromstring(self.archive.read(part), etree.XMLParser(resolve_entities=False))

    def related(self, part: str, kind: str) -> dict[str, str]:
        """The parts of one kind that this part refers to, by the ids that it uses for them."""
        folder, name = posixpath.split(part)
        relations = posixpath.join(folder, "_rels", f"{name}.rels")
        if relations not in self.names:
            return {}
        targets = {
            relation.get("Id"): posixpath.normpath(posixpath.join("/", folder, relation.get("Target")))[1:]
            for relation in self.xml(relations)
            if relation.get("Type", "").endswith(f"/{kind}")
        }
        return {key: target for key, target in targets.items() if target in self.names}

    def note_unread(self, part: str, reading: Reading, place: tuple[str, int] | None = None) -> None:
        for kind, what in _UNREAD.items():
            if self.related(part, kind):
                reading.note(f"{what} was left out", place)
        if any(name.lower().endswith((".emf", ".wmf")) for name in self.related(part, "image").values()):
            reading.note("a picture in the EMF or WMF format was left out", place)

    def paragraphs(self, part: str) -> list[str]:
        """The text of a drawing's boxes and shapes, of SmartArt, or of a chart's titles."""
        texts = (
            "".join(piece.text or " " for piece in paragraph.iter(f"{DRAWING}t", f"{DRAWING}br")).strip()
            for paragraph in self.xml(part).iter(f"{DRAWING}p")
        )
        return [text for text in texts if text]

    def with_parts(self, changed: dict[str, Any]) -> io.BytesIO:
        """The file with other XML in these parts."""
        copy = io.BytesIO()
        with zipfile.ZipFile(copy, "w") as archive:
            for name in dict.fromkeys(self.archive.namelist()):
                archive.writestr(name, etree.tostring(changed[name]) if name in changed else self.archive.read(name))
        return io.BytesIO(copy.getvalue())
