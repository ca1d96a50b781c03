"""What a background run was asked, and by whom. Its messages are on its tape."""

from pathlib import Path
from time import monotonic

from msgspec import Raw, Struct
from msgspec.structs import replace

from gateway.core.ask import Ask
from gateway.dialects.base import TurnFacts
from gateway.errors import AuthenticationError
from gateway.executor.links import own_url
from gateway.identity import Principal
from gateway.identity.keys import LOCAL_KEY, Keyring, fingerprint_of
from gateway.records.activities import request_id
from gateway.runs.admission import admit
from gateway.runs.engine import Engine
from gateway.runs.records import RunRecord
from gateway.session import Session
from gateway.turn import Turn


class Task(Struct, kw_only=True):
    facts: TurnFacts
    ask: Ask
    model: str
    key: str
    fingerprint: str | None
    """Of the key's secret. None for a program that uses the library."""
    token_hash: str | None
    user: str | None
    workspace: str | None = None
    own_url: str = ""
    """Where the request reached the gateway, for the links in its answer."""
    request_id: str | None = None

    @classmethod
    def of(cls, turn: Turn, is_the_programs: bool) -> "Task":
        principal = turn.policy.principal
        fields = turn.ask.fields | {"messages": Raw(b"[]")}
        return cls(
            facts=turn.facts,
            ask=replace(turn.ask, fields=fields, earlier={}, model=turn.name, stream=True),
            model=turn.model,
            key=principal.key.name,
            fingerprint=None if is_the_programs else fingerprint_of(principal.key),
            token_hash=principal.token_hash,
            user=principal.user,
            workspace=str(turn.policy.workspace) if turn.policy.place.kind == "program" else None,
            own_url=own_url.get()(),
            request_id=request_id.get(),
        )

    def principal(self, keyring: Keyring, session: Session) -> Principal:
        key = keyring.holding(self.key, self.fingerprint) if self.fingerprint else LOCAL_KEY
        if key is None or self.token_hash not in (None, session.record.token_hash):
            raise AuthenticationError("The API key or the session token that started this response has been revoked.")
        return Principal(key, self.user, session if self.token_hash else None, self.token_hash)

    async def turn(self, engine: Engine, run: RunRecord, session: Session, seconds_used: float) -> Turn:
        """Under the permissions that hold now."""
        turn = await admit(engine, self.principal(engine.access.keyring, session), self.ask)
        if not run.is_on_chain:
            turn.policy.session = session  # the one handle, so that its bill sees what its log has stored
        if self.workspace:
            turn.policy.workspace = Path(self.workspace)
        return replace(
            turn,
            id=self.facts.id,
            created_at=self.facts.created_at,
            chain=session if run.is_on_chain else None,
            position=run.position,
            folder=run.folder,
            deadline=monotonic() + engine.config.limits.turn_seconds - seconds_used,
        )
