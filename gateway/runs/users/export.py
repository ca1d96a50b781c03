"""A copy of what is a user's, as a zip.

| file | holds |
|---|---|
| `user.json` | The format's version, who this is, and the names of their credentials |
| `sessions/ID/session.jsonl` | A session's export, less its `context` and its token |
| `sessions/ID/entries.jsonl` | In place of that, where others have written to the session too: this user's entries |
| `sessions/ID/responses.jsonl` | Its stored responses, each with its input |
| `sessions/ID/metadata.json` | A conversation's metadata. Of a shared one, only if this user set it. |
| `sessions/ID/files/`, `files/` | The workspace of that session, and their own |
| `ledger/requests.jsonl`, `ledger/audit.jsonl` | Their rows |
"""

import asyncio
import shutil
import time
import zipfile
from collections.abc import AsyncIterator
from contextlib import suppress
from pathlib import Path
from typing import BinaryIO
from urllib.parse import quote

import msgspec
from msgspec import Raw
from msgspec.structs import replace

from gateway.common.redaction import Secrets
from gateway.errors import NotFoundError
from gateway.runs.conversations import METADATA, METADATA_AUTHOR
from gateway.runs.engine import Engine
from gateway.runs.records import load_run, runs_in
from gateway.runs.users import belongings
from gateway.runs.users.share import UserShare
from gateway.session import Session
from gateway.session.reader import PAGE
from gateway.session.records import now
from gateway.session.transfer import export_session
from gateway.session.views import in_zone
from gateway.store import User
from gateway.tools.files import Workspace, WorkspaceError
from gateway.toolspec import ToolError

VERSION = 1


async def export_user(engine: Engine, key: str, name: str, output: BinaryIO) -> None:
    user = User(engine.store, key, name)
    await belongings.attribute_earlier_sessions(engine, user)
    credentials = await _credentials_of(engine, user)
    own = Secrets()
    own.add(filter(None, credentials.values()))
    with zipfile.ZipFile(output, "w", zipfile.ZIP_DEFLATED) as archive:
        export = _Export(engine, user, archive, engine.executor.secrets.joined(own))
        about = {"format": "toolway-user", "version": VERSION, "user": name, "key": key, "exported_at": now()}
        archive.writestr(_entry("user.json"), msgspec.json.encode(about | {"credentials": list(credentials)}))
        async for _, record in belongings.sessions_of(engine, user):
            if not record.gone:
                await export.add_session(engine.sessions.handle(record))
        await export.add_files("files", belongings.folder_of(engine, user))
        if ledger := engine.recorder.ledger:
            await export.add_lines("ledger/requests.jsonl", _as_lines(ledger.rows_of("requests", key, name)))
            await export.add_lines("ledger/audit.jsonl", _as_lines(ledger.rows_of("events", key, name)))


class _Export:
    def __init__(self, engine: Engine, user: User, archive: zipfile.ZipFile, secrets: Secrets) -> None:
        self._engine = engine
        self._user = user
        self._archive = archive
        self._secrets = secrets

    async def add_session(self, session: Session) -> None:
        folder = f"sessions/{quote(session.session_id, safe='')}"
        await self.add_lines(f"{folder}/metadata.json", self._metadata_of(session))
        if belongings.is_shared(session.record, self._user):
            share = await UserShare.of(session, self._user)
            await self.add_lines(f"{folder}/entries.jsonl", self._entries_in(share))
            await self.add_lines(f"{folder}/responses.jsonl", self._responses_in(session, self._user.digest))
            await self.add_files(f"{folder}/files", session.workspace, await share.files())
            return
        session.record = replace(session.record, context=None, token_hash=None)
        await self.add_lines(f"{folder}/session.jsonl", export_session(session, self._engine.sessions.zone))
        await self.add_lines(f"{folder}/responses.jsonl", self._responses_in(session))
        await self.add_files(f"{folder}/files", session.workspace)

    async def add_lines(self, name: str, pages: AsyncIterator[bytes]) -> None:
        """There is no file for nothing."""
        first = await anext(pages, None)
        if first is None:
            return
        with self._archive.open(_entry(name), "w", force_zip64=True) as file:

            def write(page: bytes) -> None:
                file.write(self._secrets.redact_bytes(page))

            await asyncio.to_thread(write, first)
            async for page in pages:
                await asyncio.to_thread(write, page)

    async def add_files(self, folder: str, root: Path, only: list[str] | None = None) -> None:
        await asyncio.to_thread(self._copy_files, folder, Workspace(root, 0), only)

    def _copy_files(self, folder: str, workspace: Workspace, only: list[str] | None) -> None:
        for path, _ in workspace.walk_files():
            if only is not None and path not in only:
                continue
            name = f"{folder}/{path}".encode(errors="replace").decode().replace("\\", "_")
            with (
                suppress(WorkspaceError),  # it has just been deleted
                workspace.open(path) as source,
                self._archive.open(_entry(name), "w", force_zip64=True) as copy,
            ):
                shutil.copyfileobj(source, copy)

    async def _metadata_of(self, session: Session) -> AsyncIterator[bytes]:
        metadata, author = await self._engine.store.get(session.home, METADATA, METADATA_AUTHOR)
        is_theirs = author == self._user.digest.encode() or not belongings.is_shared(session.record, self._user)
        if metadata and is_theirs:
            yield metadata

    async def _entries_in(self, share: UserShare) -> AsyncIterator[bytes]:
        own = share.entry_ids
        after = 0
        while page := await share.session.reader.page(after, PAGE):
            shown = [in_zone(entry, self._engine.sessions.zone) for entry in page if entry.id in own]
            yield msgspec.json.Encoder().encode_lines(entry for entry in shown if entry.kind != "summary")
            after = page[-1].id

    async def _responses_in(self, session: Session, caller: str | None = None) -> AsyncIterator[bytes]:
        engine = self._engine
        for record in await runs_in(engine.store, session.home):
            if not record.is_response or caller not in (None, record.caller):
                continue
            run = await load_run(engine.sessions, session.home, record.id, "response")
            if run is None:
                continue
            try:
                items = await engine.responses.input_items(run)
            except NotFoundError:  # its deletion has begun
                continue
            response = msgspec.json.format(run.parts["response"] or b"null", indent=-1)
            yield msgspec.json.encode({"id": record.id, "input": items, "response": Raw(response)}) + b"\n"


async def _credentials_of(engine: Engine, user: User) -> dict[str, str | None]:
    """Their values are wanted only to be masked. None for one that no secret key opens."""
    credentials = engine.executor.credentials
    if credentials is None:
        return {}
    key = engine.access.keyring.named(user.key)
    keeper = key.keeper if key else user.key
    found: dict[str, str | None] = dict.fromkeys(await credentials.names(keeper, user.name))
    for name in found:
        with suppress(ToolError):
            found[name] = await credentials.get(keeper, user.name, name)
    return found


async def _as_lines(pages: AsyncIterator[list[str]]) -> AsyncIterator[bytes]:
    async for page in pages:
        yield "".join(f"{row}\n" for row in page).encode()


def _entry(name: str) -> zipfile.ZipInfo:
    entry = zipfile.ZipInfo(name, time.gmtime()[:6])
    entry.compress_type = zipfile.ZIP_DEFLATED
    entry.external_attr = 0o600 << 16
    return entry
