"""How every process hears of an erasure, stops the user's work, and drops what it alone has of theirs.

The owner `erasures` has a `count`, and a `notice:NUMBER` for each. A notice names nobody, and stays for a month, for a
replica that was away and has a disk of its own.
"""

import asyncio
import math
import shutil
import time
from collections.abc import Awaitable, Callable
from contextlib import suppress
from itertools import takewhile
from pathlib import Path

import msgspec
from msgspec import Struct

from gateway.common.tasks import Background
from gateway.errors import UnavailableError
from gateway.runs.engine import Engine
from gateway.runs.gate import Gate, Stop
from gateway.runs.records import DAY
from gateway.store import Change, users

OWNER = "erasures"
STOP_SECONDS = 5
"""How long an erasure waits for a tool that cannot be stopped. What that leaves is removed once it has ended."""

_COUNT = "count"
_NOTICES = "notice:"
_KEPT_SECONDS = 30 * DAY
_WATCH_SECONDS = 0.02

Forget = Callable[[str], Awaitable[object] | None]
"""Given a user's digest, it drops what a part of this process holds of theirs."""


class Notice(Struct, kw_only=True):
    digest: str
    in_ledger: str | None
    """What the ledger knows them by."""
    at: float
    folders: list[str]
    """Under the workspaces."""
    uids: list[str]
    """Of the sessions that they had a part in."""


class Notices:
    def __init__(self, engine: Engine, gate: Gate, background: Background, *, may_have_own_disk: bool) -> None:
        self.forgetters: list[Forget] = []
        self.on_hearing: Callable[[], Awaitable[None]] | None = None
        """Of another process's erasure: for what cannot be dropped by a digest."""
        self._engine = engine
        self._store = engine.store
        self._gate = gate
        self._background = background
        self._may_have_own_disk = may_have_own_disk
        self._last: str | None = "" if may_have_own_disk else None
        """The name of the last notice that was heard. None until it is known where to begin."""
        self._own: set[str] = set()
        self._for_ledger: dict[str, float] = {}
        """What this process has yet to erase from a ledger that other machines do not reach."""

    async def publish(self, notice: Notice) -> None:
        """To the other processes."""
        while True:
            count = await self._store.value(OWNER, _COUNT)
            number = int(count or 0) + 1
            change = Change(OWNER, even_when_full=True).expect(_COUNT, count).put(_COUNT, b"%d" % number)
            change.put(_name(number), msgspec.json.encode(notice), expires=time.time() + _KEPT_SECONDS)
            if await self._store.commit(change):
                self._own.add(_name(number))
                return

    async def poll(self) -> None:
        if self._last is None:
            self._last = _name(int(await self._store.value(OWNER, _COUNT) or 0))
        while page := await self._store.scan(OWNER, _NOTICES, self._last):
            for record in page:
                if record.name not in self._own:
                    await self._hear(msgspec.json.decode(record.value, type=Notice))
                self._own.discard(record.name)
                self._last = record.name
        await self._erase_from_own_ledger()

    async def _hear(self, notice: Notice) -> None:
        ended = await self._store.value(users.erasure_of(notice.digest), users.ERASED)
        until = min(float(ended or notice.at), time.time())
        stopped = self.stop_work(notice.digest, until)
        await self.forget(notice, until)
        if self.on_hearing:
            await self.on_hearing()
        if stopped:
            self.forget_after(stopped, notice)
        ledger = self._engine.recorder.ledger
        if ledger and notice.in_ledger and self._may_have_own_disk and not ledger.database.is_shared:
            self._for_ledger[notice.in_ledger] = until

    async def _erase_from_own_ledger(self) -> None:
        ledger = self._engine.recorder.ledger
        with suppress(UnavailableError):  # the ledger has said so
            while ledger and self._for_ledger:
                digest, until = next(iter(self._for_ledger.items()))
                if not await ledger.has_erased(digest, until):
                    await ledger.erase(digest, until)
                del self._for_ledger[digest]

    def stop_work(self, digest: str, until: float) -> list[Stop]:
        """Of their requests that began up to that time. Returns those that have yet to end."""
        erased_at = self._store.erased_at
        for old in list(takewhile(lambda each: erased_at[each] < time.time() - DAY, erased_at)):
            del erased_at[old]
        erased_at[digest] = max(until, erased_at.pop(digest, 0))
        stopped = []
        for stop, request in self._gate.requests():
            if request.user and request.began <= until and users.digest_of(request.key or "", request.user) == digest:
                stopped.append(stop)
                if request.method != "RUN":  # a background run is cancelled through the store
                    stop(users.ErasedError())
        return stopped

    async def wait_for(self, stopped: list[Stop], seconds: float = math.inf) -> bool:
        """Whether they have all ended."""
        deadline = time.monotonic() + seconds
        while any(stop in self._gate for stop in stopped):
            if time.monotonic() >= deadline:
                return False
            await asyncio.sleep(_WATCH_SECONDS)
        return True

    def forget_after(self, stopped: list[Stop], notice: Notice) -> None:
        async def later() -> None:
            await self.wait_for(stopped)
            await self.forget(notice, time.time())

        self._background.start(later())

    async def forget(self, notice: Notice, until: float) -> None:
        """What this process has in memory, and the files that were last changed up to that time."""
        sessions = self._engine.sessions
        for uid in notice.uids:
            sessions.put_away(uid)
        for forget in self.forgetters:
            if (forgetting := forget(notice.digest)) is not None:
                await forgetting
        for folder in notice.folders:
            await asyncio.to_thread(_remove_files, sessions.workspaces / folder, until)


def _name(number: int) -> str:
    return f"{_NOTICES}{number:012}"


def _remove_files(folder: Path, until: float) -> None:
    """A user who has come back may have newer ones."""
    with suppress(OSError):
        inside = list(folder.rglob("*"))
        older = [path for path in inside if path.lstat().st_ctime <= until]
        if len(older) == len(inside):
            shutil.rmtree(folder, ignore_errors=True)
            return
        for path in older:
            with suppress(OSError):  # a folder stays
                path.unlink()
