"""How a run lies in the store, and how it is found.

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

import time
from dataclasses import dataclass
from typing import Literal

import msgspec
from msgspec import Struct

from gateway.identity import Principal
from gateway.session import Session, SessionManager
from gateway.session.records import Untrusted
from gateway.store import Store
from gateway.turn.turn import Position

RUNS = "run:"
HOME = "home"
"""The record of the owner `run:ID` that names the run's home, if that is another."""
DAY = 86400

PartName = Literal["task", "input", "response", "steps", "log"]


class Use(Struct, frozen=True, kw_only=True):
    """A response's use of a transcript that is stored once for several. See `transcripts`."""

    home: str
    caller: str
    run_id: str
    copy: str
    """The id of the response that began the copy."""
    number: int
    """A later use of the copy has a higher one."""
    size: int
    """The bytes at the copy's beginning that are this response's."""
    digest: str
    """Of those bytes."""
    expires: float | None


class RunRecord(Struct, kw_only=True, omit_defaults=True):
    id: str
    """That of its response: the gateway's, or the provider's where it was relayed."""
    key: str
    """The account: a key's name, or what stands for a person."""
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
    is_resent: bool = False
    """Nor are this one's yet, though it has a chain. See `Turn.is_resent`."""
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
    untrusted: Untrusted | None = None
    """The first untrusted result that it read. That counts wherever a client takes its items."""
    claim: tuple[str, str] | None = None
    """The owner and the name of the record that its Idempotency-Key leads to."""
    input_items: int = 0
    input_digest: str | None = None
    """Set where its input was a whole transcript, which a later one may begin with."""
    transcript: Use | None = None
    """Where its input begins, if other responses may share that. Its own part has the rest."""
    batches: int = 0
    revision: int = 0
    expires_at: float | None = None


@dataclass(slots=True)
class StoredRun:
    record: RunRecord
    encoded: bytes
    home: str
    session: Session | None
    parts: dict[PartName, bytes | None]
    """Those that were asked for."""

    def is_for(self, principal: Principal) -> bool:
        return self.record.key == principal.key.account and principal.may_reach(self.session)


async def find_run(sessions: SessionManager, run_id: str, *parts: PartName) -> StoredRun | None:
    """None too for one that has expired."""
    own = own_home(run_id)
    home, *found = await sessions.store.get(own, HOME, *_names(run_id, parts))
    run = await load_run(sessions, home.decode(), run_id, *parts) if home else _stored(own, None, parts, found)
    expires_at = run.record.expires_at if run else None
    return None if expires_at and expires_at <= time.time() else run


async def load_run(sessions: SessionManager, home: str, run_id: str, *parts: PartName) -> StoredRun | None:
    """From the home of a session."""
    session, found = await sessions.at_home(home, *_names(run_id, parts))
    return _stored(home, session, parts, found) if session else None


async def runs_in(store: Store, home: str) -> list[RunRecord]:
    return [msgspec.json.decode(record.value, type=RunRecord) async for record in store.records(home, RUNS)]


def own_home(run_id: str) -> str:
    return run_name(run_id)


def run_name(run_id: str) -> str:
    return RUNS + run_id[:200]


def part_name(run_id: str, part: PartName) -> str:
    return f"part:{run_id[:200]}:{part}"


def batch_name(run_id: str, number: int) -> str:
    """They are numbered from 0."""
    return f"{part_name(run_id, 'log')}:{number:08}"


def _names(run_id: str, parts: tuple[PartName, ...]) -> list[str]:
    return [run_name(run_id), *(part_name(run_id, part) for part in parts)]


def _stored(
    home: str, session: Session | None, parts: tuple[PartName, ...], found: list[bytes | None]
) -> StoredRun | None:
    encoded, *values = found
    if encoded is None:
        return None
    record = msgspec.json.decode(encoded, type=RunRecord)
    return StoredRun(record, encoded, home, session, dict(zip(parts, values, strict=True)))
