"""Gathering what is to be stored of a run, and writing it as one change."""

import asyncio
import logging
from functools import partial

import msgspec
from msgspec import UNSET

from gateway.common.tasks import uninterrupted
from gateway.errors import GatewayError, GoneError
from gateway.runs import transcripts
from gateway.runs.records import HOME, PartName, RunRecord, StoredRun, own_home, part_name, run_name
from gateway.runs.repeats import Claim, taken_over
from gateway.session import Session, SessionRecord
from gateway.session.draft import Draft
from gateway.session.layout import HOLDS
from gateway.store import Change, Record, Store, User
from gateway.store.users import commit_for
from gateway.turn.turn import Position

log = logging.getLogger("toolway")


class _Written(msgspec.Struct):
    """What went into a write. The run goes on meanwhile, and what it adds is left for the next."""

    run: bytes | None = None
    records: int = 0
    deleted: int = 0


class RunWriter:
    def __init__(self, store: Store, run: RunRecord, session: Session | None) -> None:
        """`session` is the run's home, if it has one."""
        self.run = run
        self.session = session
        self.person: User | None = None
        """The named user whose run it is."""
        self.claim: Claim | None = None
        self.repeated: transcripts.Repeated | None = None
        """What its input repeats of a transcript, until that is stored."""
        self.is_recorded = run.is_background
        """Whether the run is to be found by its id."""
        self.held: Session | None = None
        """The session that it keeps from going. A turn with a session's lease needs no hold."""
        self.held_until: float | None = None
        """When that hold lapses, should the process die. A background run's never does."""
        self._store = store
        self._lock = asyncio.Lock()
        """Each write expects the last, and the calls of a step run at once."""
        self._stored: bytes | None = None
        """The run's record as it was last read or written."""
        self._records: list[Record] = []
        self._deleted: list[str] = []

    @classmethod
    def resume(cls, store: Store, stored: StoredRun) -> "RunWriter":
        writer = cls(store, stored.record, stored.session)
        writer.held = stored.session
        writer._stored = stored.encoded
        return writer

    @property
    def home(self) -> str:
        return self.session.home if self.session else own_home(self.run.id)

    @property
    def has_news(self) -> bool:
        return bool(self._records or (self.claim and self.claim.has_outcome))

    def keep(self, part: PartName, value: bytes, *, expires: bool = True) -> None:
        """It expires with the run, or else stays as long as the home."""
        self.is_recorded = True
        expires_at = self.run.expires_at if expires else None
        self.put(Record(self.home, part_name(self.run.id, part), value, expires=expires_at))

    def put(self, *records: Record) -> None:
        """Any other records of the run's home, such as jobs."""
        self._records += records

    def delete(self, *names: str) -> None:
        self._deleted += names

    async def hold(self, session: Session) -> None:
        """Keep a chain from going, although every response on it may be deleted meanwhile."""

        def fill(change: Change, _: SessionRecord) -> None:
            change.even_when_full = False
            change.put(HOLDS + self.run.id, b"", expires=self.held_until)

        session.writer = self.person
        await session.touch(fill=fill)
        self.held = session

    async def start_side_effect(self, tool_name: str) -> None:
        """The tool may run only if this returns. From here on, a repeat of the request runs nothing."""
        if tool_name not in self.run.side_effects:
            await uninterrupted(self._claim_side_effect(tool_name))

    async def write(self, draft: Draft | None = None, tokens: int = 0) -> None:
        """With the draft's new messages, and the tokens that they cost. Raises if the run is no longer ours."""
        async with self._lock:
            if draft or self._records or self._claim_at_home:
                try:
                    await self._write_at_home(draft, tokens)
                except GoneError:
                    if self.run.transcript:  # no response is left by which to delete it
                        await transcripts.release(self._store, self.run.transcript)
                    raise
            if self.claim and self.claim.has_outcome and not self._claim_at_home:
                try:
                    await self.claim.write(self.run)
                except GatewayError as error:
                    log.warning("A reply was not stored for its Idempotency-Key: %s", error.message)

    async def _claim_side_effect(self, tool_name: str) -> None:
        async with self._lock:
            if tool_name in self.run.side_effects:
                return
            side_effects = [*self.run.side_effects, tool_name]
            if self.claim:
                await self.claim.write_side_effects(msgspec.structs.replace(self.run, side_effects=side_effects))
            self.run.side_effects = side_effects

    async def _write_at_home(self, draft: Draft | None, tokens: int) -> None:
        if self.repeated:
            self.run.transcript = await self.repeated.store(self._store, self.run, self.person)
            self.repeated = None
        self.run.revision += 1
        written = _Written()
        fill = partial(self._fill, draft, written)
        if self.session:
            self.session.writer = self.person
        if self.session is None:
            change = Change(self.home)
            fill(change, None)
            is_ours = await commit_for(self.person, self._store, change)
        elif draft:
            draft.is_complete = self.run.outcome is not None
            is_ours = await self.session.save(draft, tokens, fill, self._pointers())
        else:
            is_ours = await self.session.touch(tokens, fill, self._pointers())
        if not is_ours:
            raise taken_over()
        self._stored = written.run
        del self._records[: written.records]
        del self._deleted[: written.deleted]
        if self._needs_hold:
            self.held = self.session
        elif self._ends_hold:
            self.held = None

    def _fill(self, draft: Draft | None, written: _Written, change: Change, session: SessionRecord | None) -> None:
        run = self.run
        change.even_when_full = self._is_cancellation
        change.records += self._records
        change.deleted += self._deleted
        written.records = len(self._records)
        written.deleted = len(self._deleted)
        if draft:
            run.position = Position.of(draft)
            if run.is_background and self._stored is None:
                run.question = run.position.entry_id
        if self.is_recorded:
            # A background run has more than its record to delete, which a job does.
            expires = None if run.is_background else run.expires_at
            change.expect(run_name(run.id), self._stored)
            written.run = msgspec.json.encode(run)
            change.put(run_name(run.id), written.run, expires=expires)
        if self._needs_hold:
            change.put(HOLDS + run.id, b"", expires=self.held_until)
        elif self._ends_hold:
            change.delete(HOLDS + run.id)
        if session and run.is_background and not run.is_on_chain:
            session.response_id = UNSET if run.outcome else run.id
        if self._claim_at_home:
            self._claim_at_home.add_to(change, run)

    @property
    def _claim_at_home(self) -> Claim | None:
        """One whose outcome can be written in the same change as the run."""
        claim = self.claim
        return claim if claim and claim.has_outcome and claim.home == self.home else None

    @property
    def _needs_hold(self) -> bool:
        run = self.run
        return not run.outcome and (run.is_background or (run.is_on_chain and not run.is_relayed))

    @property
    def _ends_hold(self) -> bool:
        """The run's record keeps its chain from now on."""
        return self.held is not None and self.held is self.session and self.is_recorded

    @property
    def _is_cancellation(self) -> bool:
        """A background run can be stopped in a full store too."""
        return self.run.is_background and self.run.outcome == "cancelled"

    def _pointers(self) -> list[Change]:
        """At the first write, and at the last, which may have given the run a time to expire."""
        if self.is_recorded and (self._stored is None or self.run.outcome):
            change = Change(own_home(self.run.id), even_when_full=self._is_cancellation)
            return [change.put(HOME, self.home.encode(), expires=self.run.expires_at)]
        return []
