"""What kind a file is, and saving one without replacing another."""

import hashlib
import io
import mimetypes
import re
from itertools import count
from pathlib import PurePosixPath
from typing import Any, BinaryIO

from gateway.tools.files.workspace import Workspace, WorkspaceError

SIGNATURE_BYTES = 16
UNKNOWN = "application/octet-stream"

_IMAGES = {
    "image/png": re.compile(rb"\x89PNG\r\n\x1a\n"),
    "image/jpeg": re.compile(rb"\xff\xd8\xff"),
    "image/gif": re.compile(rb"GIF8[79]a"),
    "image/webp": re.compile(rb"RIFF....WEBP", re.DOTALL),
}
_MEDIA_TYPE = re.compile(r"[a-z0-9.+-]+/[a-z0-9.+-]+")
_TYPES = mimetypes.MimeTypes()  # Python's own table, which is the same on every machine
_TYPES.add_type("application/vnd.openxmlformats-officedocument.spreadsheetml.sheet", ".xlsx")
_TYPES.add_type("application/vnd.openxmlformats-officedocument.wordprocessingml.document", ".docx")
_TYPES.add_type("image/webp", ".webp")
_TYPES.add_type("audio/wav", ".wav")
_TYPES.add_type("text/markdown", ".md")


def image_type(beginning: bytes) -> str | None:
    """The type of an image that models can see. Providers refuse one whose stated type is not its real one."""
    return next((kind for kind, signature in _IMAGES.items() if signature.match(beginning)), None)


def bare_type(content_type: str) -> str:
    """In lower case, and without parameters such as the charset."""
    return content_type.partition(";")[0].strip().lower()


def media_type_of(beginning: bytes, name: str | None, stated: str | None = None) -> str:
    if image := image_type(beginning):
        return image
    stated = bare_type(stated or "")
    if _MEDIA_TYPE.fullmatch(stated) and stated != UNKNOWN:
        return stated
    if by_name := _TYPES.types_map[True].get(PurePosixPath(name or "").suffix.lower()):
        return by_name
    return "application/pdf" if beginning.startswith(b"%PDF-") else UNKNOWN


def name_by_content(folder: str, content: bytes, media_type: str) -> str:
    return f"{folder}/{hashlib.sha256(content).hexdigest()[:16]}{_TYPES.guess_extension(media_type) or '.bin'}"


def plain_name(given: str) -> str:
    """A file's name as somebody else's system gave it, less its folders and what a name here may not have."""
    name = "".join(filter(str.isprintable, re.split(r"[/\\]", given[-1000:])[-1])).strip(". ")
    return name.encode()[-200:].decode(errors="ignore")


def save_new(workspace: Workspace, name: str, source: BinaryIO | bytes) -> str:
    """Save under `name`, or with a suffix where a different file has that name. Returns the path."""
    file = io.BytesIO(source) if isinstance(source, bytes) else source
    digest = _digest(file)
    for attempt in count():
        path = _candidate(PurePosixPath(name), digest, attempt)
        try:
            with workspace.open(path) as held:
                if _digest(held) == digest:
                    return path
        except WorkspaceError as error:
            if error.status == 404 or attempt:  # a folder may have the name itself. Any other fault, `write` reports.
                break
    file.seek(0)
    return workspace.write(path, file).path


def _candidate(wanted: PurePosixPath, digest: str, attempt: int) -> str:
    """`a.csv`, then `a-DIGEST.csv`. That copy may have been edited since, so then come `a-DIGEST-2.csv` and so on."""
    if attempt == 0:
        return str(wanted)
    number = f"-{attempt}" if attempt > 1 else ""
    return str(wanted.parent / f"{wanted.stem}-{digest[:8]}{number}{wanted.suffix}")


def _digest(file: Any) -> str:
    return hashlib.file_digest(file, "sha256").hexdigest()
