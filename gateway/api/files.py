"""The files of a session's workspace. The session's token may use them, also where it pins a model.

A signed link leads to one file of any workspace, and needs no key.
"""

import os
import re
import tempfile
from asyncio import to_thread
from collections.abc import AsyncIterator, Callable, Iterator
from contextlib import contextmanager
from pathlib import Path, PurePosixPath
from typing import BinaryIO, TypeVar
from urllib.parse import quote, unquote

from litestar import Router, delete, get, put
from litestar.params import FromPath, FromQuery
from litestar.response import Stream
from msgspec import Struct

from gateway import private
from gateway.api.request import ApiRequest
from gateway.api.sessions import WHOSE, Account, Id, find_session
from gateway.common.tasks import uninterrupted
from gateway.errors import BadRequestError, NotFoundError, TooLargeError, UnavailableError
from gateway.session import Session
from gateway.tools.files import FileInfo, Workspace, WorkspaceError
from gateway.tools.files.media import SIGNATURE_BYTES, image_type
from gateway.tools.files.workspace import explained
from gateway.toolspec import in_thread

T = TypeVar("T")

_CHUNK_BYTES = 1 << 18
_ERRORS = {404: NotFoundError, 413: TooLargeError, 503: UnavailableError}
_RAW_PATH = re.compile(rb"/api/sessions/[^/]+/files/([^?]*)")
_RAW_LINK = re.compile(rb"/files/((?:sessions|callers|conversations)/[^?]*)")


class FileList(Struct):
    files: list[FileInfo]
    """Everything in the workspace, at any depth."""


class DeletedFile(Struct):
    path: str
    """The file's path in the workspace."""
    deleted: bool = True
    """Always true."""


@get("/")
async def list_files(request: ApiRequest, session_id: Id, account: Account) -> FileList:
    """Every file and folder, by name."""
    session = await find_session(request, session_id, account)
    return FileList(await _in_workspace(request, session, lambda workspace: workspace.list(recursive=True)))


@put("/{path:path}")
async def upload_file(request: ApiRequest, session_id: Id, path: FromPath[str], account: Account) -> FileInfo:
    """Store the body's raw bytes. Like a chat request, this creates the session if there is none."""
    services = request.services
    name = _as_sent(request, path)
    if request.plain_headers.get("content-type", "").lower().startswith("multipart/form-data"):
        raise BadRequestError("Send the file's own bytes, not a form. With curl, use -T FILE.", param="Content-Type")
    if account == request.principal.key.account and request.principal.proof != "token":
        session = await services.sessions.get_or_create_session(session_id, key=account, by=request.principal.user)
    else:
        session = await find_session(request, session_id, account)
    services.access.sign(session, request.principal)
    with _as_http_errors(), explained(name):
        # Gathered first, so that a slow client does not hold the workspace's lock.
        body = await to_thread(spare_file, session.workspace.parent)
        with body:
            async for chunk in request.chunks(upload=True):
                await to_thread(body.write, chunk)
            body.seek(0)
            return await uninterrupted(_store(request, session, name, body))


async def _store(request: ApiRequest, session: Session, name: str, body: BinaryIO) -> FileInfo:
    await session.touch()
    try:
        written = await _in_workspace(request, session, lambda workspace: workspace.write(name, body))
        if session.writer:  # it tells whose file this is
            await session.touch()
        return written
    finally:
        await session.refresh()  # if it was deleted meanwhile, this takes the folder away again


@get("/{path:path}", media_type="application/octet-stream")
async def download_file(request: ApiRequest, session_id: Id, path: FromPath[str], account: Account) -> Stream:
    """A file's bytes. A model may have written them, so they are an attachment, never a page."""
    session = await find_session(request, session_id, account)
    name = _as_sent(request, path)
    file = await _in_workspace(request, session, lambda workspace: workspace.open(name))
    return _download(file, name)


@get("/files/{path:path}", tags=["files"])
async def follow_link(request: ApiRequest, path: FromPath[str], ticket: FromQuery[str] = "") -> Stream:
    """A `url` of `gateway.files`. A PNG, JPEG, GIF or WebP image is shown, and any other file is a download."""
    address = _as_sent(request, path, _RAW_LINK)
    folder, name = await request.services.links.follow(request.services.access, address, ticket)
    try:
        file = await in_thread(lambda: Workspace(folder, 0).open(name))
    except WorkspaceError:
        raise NotFoundError("The file of this link has been deleted.") from None
    signature = await to_thread(os.pread, file.fileno(), SIGNATURE_BYTES, 0)
    return _download(file, name, image_type(signature))


def _download(file: BinaryIO, name: str, shown_as: str | None = None) -> Stream:
    size = os.fstat(file.fileno()).st_size
    headers = {
        "content-length": str(size),
        "content-disposition": _disposition("inline" if shown_as else "attachment", PurePosixPath(name).name),
        "content-security-policy": "sandbox; default-src 'none'",
        "cache-control": "no-store",
    }
    return Stream(chunks_of(file, size), media_type=shown_as or "application/octet-stream", headers=headers)


@delete("/{path:path}", status_code=200)
async def delete_file(request: ApiRequest, session_id: Id, path: FromPath[str], account: Account) -> DeletedFile:
    """Delete a file, or an empty folder."""
    session = await find_session(request, session_id, account)
    name = _as_sent(request, path)
    await _in_workspace(request, session, lambda workspace: workspace.delete(name))
    return DeletedFile(name)


def _as_sent(request: ApiRequest, path: str, route: re.Pattern[bytes] = _RAW_PATH) -> str:
    """Litestar decodes a path twice, and drops slashes, so its reading could be the name of another file."""
    raw = route.search(request.scope["raw_path"])
    try:
        return unquote(raw[1], errors="strict") if raw else path.removeprefix("/")
    except UnicodeError:
        raise BadRequestError("The file's name must be percent-encoded UTF-8.", param="path") from None


async def _in_workspace(request: ApiRequest, session: Session, work: Callable[[Workspace], T]) -> T:
    workspace = Workspace(session.workspace, request.services.config.limits.workspace_bytes)
    with _as_http_errors():
        return await in_thread(lambda: work(workspace))  # not a pool's thread, since it may wait for the lock


@contextmanager
def _as_http_errors() -> Iterator[None]:
    try:
        yield
    except WorkspaceError as error:
        raise _ERRORS.get(error.status, BadRequestError)(str(error), param="path") from None


def spare_file(folder: Path) -> BinaryIO:
    """A temporary file. It is not in /tmp, which may be memory."""
    private.make_folder(folder)
    return tempfile.TemporaryFile(dir=folder)


async def chunks_of(file: BinaryIO, size: int) -> AsyncIterator[bytes]:
    """No more than `size`, though code may be adding to the file."""
    with file:
        while chunk := await to_thread(file.read, min(size - file.tell(), _CHUNK_BYTES)):
            yield chunk


def _disposition(kind: str, name: str) -> str:
    plain = re.sub(r"[^\w .()-]", "_", name, flags=re.ASCII)
    return f"{kind}; filename=\"{plain}\"; filename*=UTF-8''{quote(name, safe='')}"


router = Router(
    "/api/sessions/{session_id:str}/files",
    dependencies=WHOSE,
    route_handlers=[list_files, upload_file, download_file, delete_file],
    tags=["files"],
)
