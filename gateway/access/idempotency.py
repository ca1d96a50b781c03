"""`Idempotency-Key`: a request that is sent again gets the first one's outcome, and repeats none of its work."""

import hashlib
import secrets
from collections.abc import AsyncIterator
from contextlib import asynccontextmanager
from typing import Any

import msgspec

from gateway.access.grants import Grant
from gateway.errors import BadRequestError, ConflictError
from gateway.store import Store

KEPT_SECONDS = 86400
_LONGEST_KEY = 256
_VERSION = 2


class StoredReply(msgspec.Struct, frozen=True):
    status: int
    content_type: str
    body: bytes


class Progress(msgspec.Struct, kw_only=True):
    """How far the requests under one key have got."""

    fingerprint: str
    version: int = 1
    """Of the way the fingerprint was made. One of another version cannot be compared, so its key alone decides."""
    side_effects: list[str] = []
    report: Any = None
    """The `gateway` object of a turn that failed after a side effect."""
    reply: StoredReply | None = None


class _Handover(msgspec.Struct, frozen=True):
    """What became of a holder's turn: another request took it over, or the holder kept it for good."""

    holder: str
    kept_for: str | None = None
    """The tool whose side effect the holder was about to start."""


class Claim:
    """One request's hold on an Idempotency-Key.

    A lease can run out while its holder still works, so it only orders the requests. Ownership is a chain of notes that
    can each be written once. A request that takes over writes the note after the last holder's. Before its first side
    effect a holder writes the note after its own. Only one of the two can succeed.
    """

    def __init__(self, store: Store, grant: Grant, key: str, request: Any, seconds: float = KEPT_SECONDS) -> None:
        """`request` is plain data that holds everything that makes two requests the same."""
        if len(key) > _LONGEST_KEY:
            raise BadRequestError(f"Idempotency-Key is longer than {_LONGEST_KEY} characters.", param="Idempotency-Key")
        self.digest = hashlib.sha256(f"{grant.owner}\0{key}".encode()).hexdigest()[:32]
        fingerprint = hashlib.sha256(msgspec.json.encode(request, order="sorted")).hexdigest()
        self.progress = Progress(fingerprint=fingerprint, version=_VERSION)
        self._store = store
        self._seconds = seconds
        self._group = grant.note_group
        self._name = f"request:1:{self.digest}"
        self._holder: str | None = None
        """This request's name in the chain, once it has taken the turn."""
        self._is_kept = False

    @asynccontextmanager
    async def held(self, wait: float) -> AsyncIterator[Progress]:
        """Wait for any request in flight under this key, or for its replica to die, and yield what it left."""
        if not await self._save(only_new=True):
            await self.load()  # another body is refused at once, not after the wait
        async with self._store.lease(self._name, wait):
            progress = await self.load()
            if not (progress.reply or progress.side_effects):
                await self._take_over()
            yield progress

    async def record_side_effect(self, tool_name: str) -> None:
        """Before the tool runs, so that the record is there even after a crash. Raises if the turn is another's now."""
        if not await self._keep(tool_name):
            raise ConflictError(
                f"A repeat of this request has taken over its Idempotency-Key, so {tool_name} was not run here. "
                "Send it again for that one's reply.",
                code="taken_over",
            )
        self.progress.side_effects.append(tool_name)
        await self._save()

    async def record_report(self, report: Any) -> None:
        self.progress.report = msgspec.json.decode(msgspec.json.encode(report))
        await self._save()

    async def record_reply(self, reply: StoredReply) -> None:
        if self._is_kept or not await self._store.get_note(self._after(self._holder or "")):
            self.progress.reply = reply
            await self._save()

    async def forget(self) -> None:
        await self._store.delete_note(self._name)

    async def load(self) -> Progress:
        if value := await self._store.get_note(self._name):
            stored = msgspec.json.decode(value, type=Progress)
            if stored.version == _VERSION and stored.fingerprint != self.progress.fingerprint:
                raise BadRequestError(
                    "This Idempotency-Key was used with a different request. Use a new key for each new request.",
                    param="Idempotency-Key",
                    code="idempotency_key_reused",
                    status=422,
                )
            self.progress = stored
        return self.progress

    async def _take_over(self) -> None:
        mine, last = _Handover(secrets.token_hex(8)), _Handover("")
        while last != mine and not last.kept_for:
            last = await self._settle(last.holder, mine)
        if last.kept_for:
            self.progress.side_effects.append(last.kept_for)
        self._holder = mine.holder

    async def _keep(self, tool_name: str) -> bool:
        if self._holder and not self._is_kept:
            next_one = await self._settle(self._holder, _Handover(self._holder, tool_name))
            self._is_kept = next_one.holder == self._holder
        return self._is_kept or not self._holder

    async def _settle(self, holder: str, wanted: _Handover) -> _Handover:
        """Say what follows a holder, unless that has been said. Returns what does."""
        name, value = self._after(holder), msgspec.json.encode(wanted)
        while not await self._store.put_note(name, value, self._seconds, group=self._group, only_new=True):
            if stored := await self._store.get_note(name):
                return msgspec.json.decode(stored, type=_Handover)
        return wanted

    def _after(self, holder: str) -> str:
        return f"handover:1:{self.digest}:{holder}"

    async def _save(self, *, only_new: bool = False) -> bool:
        value = msgspec.json.encode(self.progress)
        return await self._store.put_note(self._name, value, self._seconds, group=self._group, only_new=only_new)
