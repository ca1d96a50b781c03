"""Erasing a user.

First the store is told that it is under way. From then on no request of theirs can store anything, and any process
finishes the erasure if this one dies. Every step can be repeated, and what leads to a thing is deleted after it.
"""

import asyncio
import logging
import shutil
import time
from contextlib import AsyncExitStack, suppress
from pathlib import Path

import msgspec
from msgspec import Struct

from gateway.common.tasks import Background, uninterrupted
from gateway.config import PEOPLE_KEY
from gateway.errors import GoneError, UnavailableError
from gateway.executor import credentials
from gateway.runs.background import BackgroundRuns
from gateway.runs.engine import Engine
from gateway.runs.records import DAY, own_home, runs_in
from gateway.runs.users import belongings, share
from gateway.runs.users.notices import STOP_SECONDS, Notice, Notices
from gateway.session import Session, SessionRecord, layout
from gateway.store import Change, User, users

log = logging.getLogger("toolway")

POLL_SECONDS = 1

_UNFINISHED = "erasing"
"""The record of the owner `erasure:DIGEST` that has the user's key and name, until the erasure has ended."""
_RESUME_SECONDS = 5
_HEARING_SECONDS = 1.5 * POLL_SECONDS
_OWNERS_AT_ONCE = 50


class Erased(Struct):
    user: str
    """The user's name."""
    pseudonym: str | None
    """What the ledger calls them from now on. Null where there is no ledger."""
    deleted: bool = True
    """Always true."""


class Erasures:
    def __init__(self, engine: Engine, runs: BackgroundRuns, background: Background, *, has_replicas: bool) -> None:
        self.notices = Notices(engine, runs.gate, background, may_have_own_disk=has_replicas)
        self._engine = engine
        self._store = engine.store
        self._runs = runs
        self._background = background
        self._has_replicas = has_replicas
        self.notices.forgetters.append(lambda _: runs.forget_polled())
        if ledger := engine.recorder.ledger:
            self.notices.forgetters.append(lambda _: ledger.rows.forget_words())
        if not has_replicas:
            self.notices.on_hearing = engine.executor.cache.clear

    def serve(self) -> None:
        """From now on, this process finishes the erasures that others have left."""
        self._background.start(self._resume())
        self._background.every(_RESUME_SECONDS, self._resume)
        self._background.every(_RESUME_SECONDS, self.finish_scrubbing)

    async def finish_scrubbing(self) -> None:
        """Of large SQLite files, which an erasure does not wait for."""
        await self._store.finish_scrubbing()
        if ledger := self._engine.recorder.ledger:
            await ledger.database.finish_scrubbing()

    async def poll(self) -> None:
        with suppress(UnavailableError):  # requests report that the store is away
            await self.notices.poll()

    async def erase(self, key: str, name: str, *, in_every_key: bool = True) -> Erased:
        """Where this raises `UnavailableError` after it has begun, a server tries again until it is done.

        `in_every_key`: one of the issuer's people is also erased as a user of each key that has `identity_users`.
        """
        if key == PEOPLE_KEY and in_every_key:
            for other in self._engine.access.keyring.all():
                if other.identity_users:
                    await self.erase(other.name, name)
        return await uninterrupted(self._begin(User(self._store, key, name)))

    async def _begin(self, user: User) -> Erased:
        owner = users.erasure_of(user.digest)
        async with self._store.lease(owner, even_when_full=True):
            change = Change(owner, even_when_full=True).put(users.ERASED, users.UNDER_WAY)
            await self._store.commit(change.put(_UNFINISHED, msgspec.json.encode([user.key, user.name]), due=0))
            try:
                return await self._carry_out(user, is_retry=False)
            except UnavailableError as error:
                problem = f"The erasure has begun, and will be finished as soon as it can be. {error.message}"
                raise UnavailableError(problem) from None

    async def _resume(self) -> None:
        with suppress(UnavailableError):
            for record in await self._store.due(_UNFINISHED, time.time()):
                with suppress(TimeoutError):  # another process is at it
                    async with self._store.lease(record.owner, wait=0, even_when_full=True):
                        if await self._store.value(record.owner, _UNFINISHED):
                            key, name = msgspec.json.decode(record.value)
                            await self._carry_out(User(self._store, key, name), is_retry=True)
                            log.info("An erasure that had been cut short is finished.")

    async def _carry_out(self, user: User, *, is_retry: bool) -> Erased:
        ledger = self._engine.recorder.ledger
        try:
            await belongings.attribute_earlier_sessions(self._engine, user)
        except UnavailableError:
            if not is_retry:  # a ledger that is down must not keep all the rest
                await self._erase_from_store(user)
            raise
        await self._erase_from_store(user)
        until = time.time()
        self.notices.stop_work(user.digest, until)
        pseudonym = await ledger.erase(ledger.digest_of(user.key, user.name), until) if ledger else None
        # Dropping an owner also clears the store's files of all that was deleted before.
        ended = Change(users.erasure_of(user.digest), even_when_full=True).drop_all()
        ended.put(users.ERASED, repr(until).encode(), expires=until + DAY)
        await self._store.commit(Change(users.USERS).delete(users.line_of(user.key, user.name)), ended)
        await self._store.scrub()
        return Erased(user.name, pseudonym)

    async def _erase_from_store(self, user: User) -> None:
        engine = self._engine
        sessions = [each async for each in belongings.sessions_of(engine, user)]
        living = [engine.sessions.handle(record) for _, record in sessions if not record.gone]
        notice = self._notice(user, living)
        await self.notices.publish(notice)
        stopped = self.notices.stop_work(user.digest, time.time())
        have_ended, *_ = await asyncio.gather(
            self.notices.wait_for(stopped, STOP_SECONDS),
            self._cancel_runs(user, living),
            asyncio.sleep(_HEARING_SECONDS if self._has_replicas else 0),
        )
        for session_id, record in sessions:
            await self._erase_session(user, session_id, record.key, record.uid)
        await self._drop_owners(user)
        await self._drop_shared_credentials(user)
        await engine.executor.cache.erase(user.key, user.name)
        await self.notices.forget(notice, time.time())
        await asyncio.to_thread(_remove, belongings.folder_of(engine, user))
        if not have_ended:
            self.notices.forget_after(stopped, notice)

    def _notice(self, user: User, sessions: list[Session]) -> Notice:
        engine = self._engine
        ledger = engine.recorder.ledger
        folders = [each.workspace for each in sessions if not belongings.is_shared(each.record, user)]
        folders.append(belongings.folder_of(engine, user))
        return Notice(
            digest=user.digest,
            in_ledger=ledger.digest_of(user.key, user.name) if ledger else None,
            at=time.time(),
            folders=[str(folder.relative_to(engine.sessions.workspaces)) for folder in folders],
            uids=[each.record.uid for each in sessions],
        )

    async def _cancel_runs(self, user: User, sessions: list[Session]) -> None:
        """So that the ledger learns how they ended. One that takes too long ends when it finds its records gone."""
        unfinished = []
        for session in sessions:
            is_shared = belongings.is_shared(session.record, user)
            for run in await runs_in(self._store, session.home):
                if run.is_background and not run.outcome and (run.caller == user.digest or not is_shared):
                    unfinished.append(run.id)
        with suppress(TimeoutError):
            async with asyncio.timeout(STOP_SECONDS):
                await asyncio.gather(*map(self._runs.cancel, unfinished))

    async def _erase_session(self, user: User, session_id: str, account: str, uid: str) -> None:
        sessions = self._engine.sessions
        home = layout.home_of(account, session_id)
        while (record := await layout.load(self._store, home)) and record.uid == uid and not record.gone:
            if belongings.is_shared(record, user):
                await self._take_share(user, sessions.handle(record))
                return
            runs = await runs_in(self._store, home)
            await asyncio.to_thread(_remove, sessions.handle(record).workspace)
            await self._store.commit(*(Change(own_home(run.id)).drop_all() for run in runs))
            await sessions.remove(record)
        if record and record.gone and record.session_id:
            await self._take_id_from_marker(home, record)

    async def _take_share(self, user: User, session: Session) -> None:
        if ledger := self._engine.recorder.ledger:
            await ledger.drop_prompts(user.key, session.session_id)
        async with AsyncExitStack() as stack:
            with suppress(TimeoutError):  # another user's turn then fails, and can be sent again
                await stack.enter_async_context(self._store.lease(session.home, STOP_SECONDS, even_when_full=True))
            with suppress(GoneError):
                await share.take_out(self._store, session, user)
        await self._engine.executor.cache.forget(session.record.uid)
        session.put_away()

    async def _take_id_from_marker(self, home: str, marker: SessionRecord) -> None:
        """An id may tell of its user. The marker's place still keeps the session from coming back unrestricted."""
        change = Change(home, even_when_full=True).expect(layout.STATE, layout.state_of(marker))
        layout.put_whole(change, msgspec.structs.replace(marker, session_id=""))
        await self._store.commit(layout.unlisting(marker), change)

    async def _drop_owners(self, user: User) -> None:
        index = users.index_of(user.digest)
        owners = {users.owner_in(record.name) async for record in self._store.records(index, users.OWNERS)}
        owners |= {user.home, credentials.home_of(user.digest)}
        changes = []
        for owner in owners:
            if owner.startswith(layout.HOMES):
                await share.take_notes(self._store, owner, user)
            else:
                changes.append(Change(owner).drop_all())
        for start in range(0, len(changes), _OWNERS_AT_ONCE):
            await self._store.commit(*changes[start : start + _OWNERS_AT_ONCE])
        await self._store.commit(Change(index).drop_all())

    async def _drop_shared_credentials(self, user: User) -> None:
        """A key with `identity_users` keeps them as the person's, who may have nothing else."""
        key = self._engine.access.keyring.named(user.key)
        if key is None or key.keeper == user.key:
            return
        digest = users.digest_of(key.keeper, user.name)
        home = credentials.home_of(digest)
        index = users.index_of(digest)
        names = [record.name async for record in self._store.records(index, "")]
        pointers = [name for name in names if users.owner_in(name) == home]
        changes = [Change(home).drop_all(), Change(index).delete(*pointers)]
        if pointers == names:
            changes.append(Change(users.USERS).delete(users.line_of(key.keeper, user.name)))
        await self._store.commit(*changes)


def _remove(folder: Path) -> None:
    """A file that stays must not go unnoticed. Code in a sandbox can make a folder that has to be opened up first."""
    shutil.rmtree(folder, ignore_errors=True)
    if not folder.exists():
        return
    try:
        _open_up(folder)
        shutil.rmtree(folder)
    except OSError as error:
        raise UnavailableError(f"A workspace could not be deleted: {error.strerror}.") from None


def _open_up(folder: Path) -> None:
    folder.chmod(0o700)
    for path in folder.iterdir():
        if path.is_dir() and not path.is_symlink():
            _open_up(path)
