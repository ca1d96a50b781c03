"""What a background turn was asked, and by whom. Its messages are on its tape."""

from pathlib import Path
from time import monotonic

import msgspec
from msgspec import Raw, Struct
from msgspec.structs import replace

from gateway.access import Caller
from gateway.access.keys import LOCAL_KEY, Keyring, fingerprint_of
from gateway.core.ask import Ask
from gateway.dialects.base import TurnFacts
from gateway.dialects.responses import ids
from gateway.errors import AuthenticationError
from gateway.executor.links import own_url
from gateway.runs.admission import admit
from gateway.runs.background import restores
from gateway.runs.engine import Engine
from gateway.session import Session
from gateway.store import Store
from gateway.session.records import FOR_EVER
from gateway.turn import Turn
from gateway.turn.progress import Progress
from gateway.turn.turn import Place


class Plan(Struct, kw_only=True):
    facts: TurnFacts
    ask: Ask
    model: str
    key: str
    fingerprint: str | None
    """Of the key's secret. None for a program that uses the library."""
    token_hash: str | None
    user: str | None
    session_id: str
    session_uid: str
    has_own_tape: bool
    place: Place
    workspace: str | None = None
    own_url: str = ""
    """Where the request reached the gateway, for the links in its answer."""
    restore: str = ""
    """The mark of the store's latest restore, when the turn was taken in."""

    @classmethod
    def of(cls, turn: Turn, place: Place, is_the_programs: bool) -> "Plan":
        assert turn.session
        caller, record = turn.grant.caller, turn.session.record
        fields = turn.ask.fields | {"messages": Raw(b"[]")}
        return cls(
            facts=turn.facts,
            ask=replace(turn.ask, fields=fields, earlier={}, model=turn.name, stream=True),
            model=turn.model,
            key=caller.key.name,
            fingerprint=None if is_the_programs else fingerprint_of(caller.key),
            token_hash=caller.token_hash,
            user=caller.user,
            session_id=record.session_id,
            session_uid=record.uid,
            has_own_tape=turn.own_tape is not None,
            place=place,
            workspace=str(turn.grant.workspace) if is_the_programs else None,
            own_url=own_url.get()(),
        )

    @classmethod
    async def load(cls, store: Store, response_id: str) -> "Plan | None":
        note = await store.get_note(plan_name(response_id))
        return msgspec.json.decode(note, type=Plan) if note else None

    async def save(self, store: Store) -> None:
        await store.put_note(plan_name(self.response_id), msgspec.json.encode(self), FOR_EVER, group=self.session_uid)

    @property
    def response_id(self) -> str:
        return ids.of_response(self.facts.id)

    async def session(self, engine: Engine) -> Session | None:
        session = await engine.sessions.get_session(self.session_id, key=self.key)
        return session if session and session.record.uid == self.session_uid else None

    async def predates_a_restore(self, store: Store) -> bool:
        return self.restore != await restores.latest(store)

    def caller(self, keyring: Keyring, session: Session) -> Caller:
        key = keyring.holding(self.key, self.fingerprint) if self.fingerprint else LOCAL_KEY
        if key is None or self.token_hash not in (None, session.record.token_hash):
            raise AuthenticationError("The API key or the session token that started this response has been revoked.")
        return Caller(key, self.user, session if self.token_hash else None, self.token_hash)

    async def turn(self, engine: Engine, session: Session, progress: Progress, seconds_used: float) -> Turn:
        """What is left of it, under the permissions that hold now."""
        ask, checkpoint = self.ask, progress.checkpoint
        if ask.max_tool_calls is not None:
            ask = replace(ask, max_tool_calls=max(ask.max_tool_calls - len(progress.results), 0))
        if ask.max_turn_tokens:
            ask = replace(
                ask, max_turn_tokens=max(ask.max_turn_tokens - checkpoint.usage.get("completion_tokens", 0), 1)
            )
        turn = await admit(engine, self.caller(engine.access.keyring, session), ask)
        if self.workspace:
            turn.grant.workspace = Path(self.workspace)
        return replace(
            turn,
            id=self.facts.id,
            created_at=self.facts.created_at,
            own_tape=session if self.has_own_tape else None,
            place=checkpoint.place,
            deadline=monotonic() + engine.config.limits.turn_seconds - seconds_used,
        )


def plan_name(response_id: str) -> str:
    return f"run:1:{response_id[:200]}:plan"


def cancellation_name(response_id: str) -> str:
    return f"run:1:{response_id[:200]}:cancel"
