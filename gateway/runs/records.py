"""How a run lies in the store, and how it is written and found.

Its *home* is its session's, or its chain's, so that it is written together with its messages and goes with them. A run
that has neither is its own home. Either way the owner `run:ID` leads to it.

| record in the home | holds |
|---|---|
| `run:ID` | The `RunRecord`. Each write expects the last one, so only one process can carry a run on. |
| `part:ID:task` | What a background run was asked |
| `part:ID:log:NUMBER` | A batch of a background run's events |
| `part:ID:input`, `part:ID:response` | A stored response, as its client sent it and got it |
| `part:ID:steps` | The steps that its client did not see, where a follow-up may not find them on a tape |
"""

import logging
import time
from dataclasses import dataclass
from functools import partial
from typing import Literal, Protocol

import msgspec
from msgspec import UNSET, Struct

from gateway.errors import ConflictError, GatewayError
from gateway.identity import Principal
from gateway.session import Session, SessionManager, SessionRecord
from gateway.session.draft import Draft
from gateway.session.layout import HOLDS
from gateway.store import Change, Record, Store
from gateway.turn.turn import Position

log = logging.getLogger("toolway")

RUNS = "run:"
HOME = "home"
"""The record of the owner `run:ID` that names the run's home, if that is another."""
DAY = 86400

Part = Literal["task", "input", "response", "steps", "log"]


class RunRecord(Struct, kw_only=True, omit_defaults=True):
    id: str
    """That of its response: the gateway's, or the provider's where it was relayed."""
    key: str
    caller: str
    """As `Policy.owner` names it."""
    parent: str | None = None
    """The response that it follows."""
    is_response: bool = False
    """Its client can read it, follow it and delete it by its id."""
    is_background: bool = False
    is_on_chain: bool = False
    """Its home is a session that was made for its chain, and that gives it no permissions."""
    is_relayed: bool = False
    """Its messages are on no tape."""
    upstream: str | None = None
    """The provider that stores it too."""
    outcome: Literal["answered", "failed", "cancelled"] | None = None
    position: Position | None = None
    """Its latest message on the tape."""
    question: int | None = None
    """The id of the entry that a background run began after."""
    folder: str | None = None
    """Its private place under the workspaces, where that is a conversation's and has files."""
    side_effects: list[str] = []
    """The tools with side effects that it has started, each once."""
    input_items: int = 0
    input_digest: str | None = None
    """Set where its input was a whole transcript, which a later one may begin with."""
    batches: int = 0
    revision: int = 0
    expires_at: float | None = None


@dataclass(slots=True)
class StoredRun:
    record: RunRecord
    encoded: bytes
    home: str
    session: Session | None
    parts: dict[Part, bytes | None]
    """Those that were asked for."""

    def is_for(self, principal: Principal) -> bool:
        if principal.token_of and not (self.session and self.session.record.uid == principal.token_of.record.uid):
            return False
        return self.record.key == principal.key.name


class Claim(Protocol):
    """Where a repeat of the run's request looks for it."""

    home: str

    @property
    def has_outcome(self) -> bool: ...

    def add_to(self, change: Change, run: RunRecord) -> Change: ...

    async def write(self, run: RunRecord) -> None: ...


class RunWriter:
    """Gathers what is to be stored of a run, and writes it as one change."""

    def __init__(self, store: Store, run: RunRecord, session: Session | None) -> None:
        """`session` is the run's home, if it has one."""
        self.run = run
        self.session = session
        self.claim: Claim | None = None
        self.is_recorded = run.is_background
        """Whether the run is to be found by its id."""
        self.held: Session | None = None
        """The session that it keeps from going. A turn with a session's lease needs no hold."""
        self.held_until: float | None = None
        """When that hold lapses, should the process die. A background run's never does."""
        self._store = store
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

    def keep(self, part: Part, value: bytes, *, expires: bool = True) -> None:
        """It expires with the run, or else stays as long as the home."""
        self.is_recorded = True
        self.put(
            Record(self.home, part_name(self.run.id, part), value, expires=self.run.expires_at if expires else None)
        )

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

        await session.touch(fill=fill)
        self.held = session

    async def start_side_effect(self, tool_name: str) -> None:
        """The tool may run only if this returns. From here on, a repeat of the request runs nothing."""
        if tool_name not in self.run.side_effects:
            side_effects = [*self.run.side_effects, tool_name]
            if self.claim:
                await self.claim.write(msgspec.structs.replace(self.run, side_effects=side_effects))
            self.run.side_effects = list(dict.fromkeys([*self.run.side_effects, tool_name]))

    async def write(self, draft: Draft | None = None, tokens: int = 0) -> None:
        """With the draft's new messages, and the tokens that they cost. Raises if the run is no longer ours."""
        if draft or self._records or self._claim_at_home:
            await self._write_at_home(draft, tokens)
        if self.claim and self.claim.has_outcome and not self._claim_at_home:
            try:
                await self.claim.write(self.run)
            except GatewayError as error:
                log.warning("A reply was not stored for its Idempotency-Key: %s", error.message)

    async def _write_at_home(self, draft: Draft | None, tokens: int) -> None:
        self.run.revision += 1
        fill = partial(self._fill, draft)
        if self.session is None:
            change = Change(self.home)
            fill(change, None)
            is_ours = await self._store.commit(change)
        elif draft:
            is_ours = await self.session.save(draft, tokens, fill, self._pointers())
        else:
            is_ours = await self.session.touch(tokens, fill, self._pointers())
        if not is_ours:
            raise taken_over()
        if self.is_recorded:
            self._stored = msgspec.json.encode(self.run)
        self._records = []
        self._deleted = []
        if self._needs_hold:
            self.held = self.session
        elif self._ends_hold:
            self.held = None

    def _fill(self, draft: Draft | None, change: Change, session: SessionRecord | None) -> None:
        run = self.run
        change.even_when_full = self._is_cancellation
        change.records += self._records
        change.deleted += self._deleted
        if draft:
            run.position = Position.of(draft)
        if draft and run.is_background and self._stored is None:
            run.question = Position.of(draft).entry_id
        if self.is_recorded:
            # A background run has more than its record to delete, which a job does.
            expires = None if run.is_background else run.expires_at
            change.expect(run_name(run.id), self._stored)
            change.put(run_name(run.id), msgspec.json.encode(run), expires=expires)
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


def taken_over() -> GatewayError:
    problem = "A repeat of this request, or another replica, has taken it over. Send it again for that one's reply."
    return ConflictError(problem, code="taken_over")


async def find_run(sessions: SessionManager, run_id: str, *parts: Part) -> StoredRun | None:
    """None too for one that has expired."""
    own = own_home(run_id)
    home, *found = await sessions.store.get(own, HOME, *_names(run_id, parts))
    run = await load_run(sessions, home.decode(), run_id, *parts) if home else _stored(own, None, parts, found)
    expires_at = run.record.expires_at if run else None
    return None if expires_at and expires_at <= time.time() else run


async def load_run(sessions: SessionManager, home: str, run_id: str, *parts: Part) -> StoredRun | None:
    """From the home of a session."""
    session, found = await sessions.at_home(home, *_names(run_id, parts))
    return _stored(home, session, parts, found) if session else None


def own_home(run_id: str) -> str:
    return run_name(run_id)


def run_name(run_id: str) -> str:
    return RUNS + run_id[:200]


def part_name(run_id: str, part: Part) -> str:
    return f"part:{run_id[:200]}:{part}"


def batch_name(run_id: str, number: int) -> str:
    """They are numbered from 0."""
    return f"{part_name(run_id, 'log')}:{number:08}"


def _names(run_id: str, parts: tuple[Part, ...]) -> list[str]:
    return [run_name(run_id), *(part_name(run_id, part) for part in parts)]


def _stored(home: str, session: Session | None, parts: tuple[Part, ...], found: list[bytes | None]) -> StoredRun | None:
    encoded, *values = found
    if encoded is None:
        return None
    record = msgspec.json.decode(encoded, type=RunRecord)
    return StoredRun(record, encoded, home, session, dict(zip(parts, values, strict=True)))
