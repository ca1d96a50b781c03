"""`Idempotency-Key`: a request that is sent again gets the first one's outcome, and repeats none of its work."""

import hashlib
from collections.abc import AsyncIterator
from contextlib import asynccontextmanager
from typing import Any

import msgspec

from gateway.access.grants import Grant
from gateway.errors import BadRequestError
from gateway.session import Store

KEPT_SECONDS = 86400
_LONGEST_KEY = 256


class StoredReply(msgspec.Struct, frozen=True):
    status: int
    content_type: str
    body: bytes


class Progress(msgspec.Struct, kw_only=True):
    """How far the requests under one key have got."""

    fingerprint: str
    side_effects: list[str] = []
    report: Any = None
    """The `gateway` object of a turn that failed after a side effect."""
    reply: StoredReply | None = None


class Claim:
    """One request's hold on an Idempotency-Key."""

    def __init__(self, store: Store, grant: Grant, key: str, request: Any, seconds: float = KEPT_SECONDS) -> None:
        """`request` is plain data that holds everything that makes two requests the same."""
        if len(key) > _LONGEST_KEY:
            raise BadRequestError(f"Idempotency-Key is longer than {_LONGEST_KEY} characters.", param="Idempotency-Key")
        self.digest = hashlib.sha256(f"{grant.owner}\0{key}".encode()).hexdigest()[:32]
        self.progress = Progress(fingerprint=hashlib.sha256(msgspec.json.encode(request, order="sorted")).hexdigest())
        self._store = store
        self._seconds = seconds
        self._group = grant.note_group
        self._name = f"request:1:{self.digest}"

    @asynccontextmanager
    async def held(self, wait: float) -> AsyncIterator[Progress]:
        """Wait for any request in flight under this key, or for its replica to die, and yield what it left."""
        if not await self._save(only_new=True):
            await self.load()  # another body is refused at once, not after the wait
        async with self._store.lease(self._name, wait):
            yield await self.load()

    async def record_side_effect(self, tool_name: str) -> None:
        """Before the tool runs, so that the record is there even after a crash."""
        self.progress.side_effects.append(tool_name)
        await self._save()

    async def record_report(self, report: Any) -> None:
        self.progress.report = msgspec.json.decode(msgspec.json.encode(report))
        await self._save()

    async def record_reply(self, reply: StoredReply) -> None:
        self.progress.reply = reply
        await self._save()

    async def forget(self) -> None:
        await self._store.delete_note(self._name)

    async def load(self) -> Progress:
        if value := await self._store.get_note(self._name):
            stored = msgspec.json.decode(value, type=Progress)
            if stored.fingerprint != self.progress.fingerprint:
                raise BadRequestError(
                    "This Idempotency-Key was used with a different request. Use a new key for each new request.",
                    param="Idempotency-Key",
                    code="idempotency_key_reused",
                    status=422,
                )
            self.progress = stored
        return self.progress

    async def _save(self, *, only_new: bool = False) -> bool:
        value = msgspec.json.encode(self.progress)
        return await self._store.put_note(self._name, value, self._seconds, group=self._group, only_new=only_new)
