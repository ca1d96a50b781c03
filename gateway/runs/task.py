"""What a background run was asked, and by whom. Its messages are on its tape."""

import time
from pathlib import Path
from time import monotonic

from msgspec import Raw, Struct
from msgspec.structs import replace

from gateway.core.ask import Ask
from gateway.core.options import Mode
from gateway.dialects.base import TurnFacts
from gateway.errors import AuthenticationError, GatewayError
from gateway.executor.links import own_url
from gateway.identity import Keyring, Principal, StoredPrincipal
from gateway.records import Recorder, RequestActivity
from gateway.records.activities import current_request
from gateway.runs.admission import admit
from gateway.runs.engine import Engine
from gateway.runs.records import RunRecord
from gateway.session import Session
from gateway.turn import Turn


class Task(Struct, kw_only=True):
    facts: TurnFacts
    ask: Ask
    model: str
    asked_by: StoredPrincipal
    workspace: str | None = None
    own_url: str = ""
    """Where the request reached the gateway, for the links in its answer."""
    request_id: str | None = None
    """With `request_began`, it names the row of the ledger that shows the run's work."""
    request_began: float | None = None
    request_user: str | None = None
    """Its session or its body may name a user that its credentials do not."""
    session_id: str | None = None
    is_agent: bool = False
    mode: Mode | None = None
    """None for a run of an earlier release."""

    @classmethod
    def of(cls, turn: Turn, is_the_programs: bool) -> "Task":
        fields = turn.ask.fields | {"messages": Raw(b"[]")}
        task = cls(
            facts=turn.facts,
            ask=replace(turn.ask, fields=fields, earlier={}, model=turn.name, stream=True),
            model=turn.model,
            asked_by=StoredPrincipal.of(turn.policy.principal, is_the_programs=is_the_programs),
            workspace=str(turn.policy.workspace) if turn.policy.place.kind == "program" else None,
            own_url=own_url.get()(),
            request_began=time.time(),
            request_user=turn.policy.user,
            session_id=turn.session_id,
            is_agent=turn.agent is not None,
            mode=turn.mode,
        )
        request = current_request.get()
        if request and request.running and request.method == "POST":
            request.is_continued = True
            task.request_id = request.id
            task.request_began = request.began
        return task

    @property
    def key(self) -> str:
        return self.asked_by.key

    def origin(self, recorder: Recorder, run_id: str) -> RequestActivity:
        """The request that made the run, as far as the ledger needs it. A program's is named after the run."""
        request = RequestActivity(recorder, id=self.request_id or run_id, method="", headers={})
        request.began = self.request_began or self.facts.created_at
        request.key = self.key
        request.user = self.request_user or self.asked_by.user
        request.session_id = self.session_id
        request.model = self.ask.model
        return request

    def principal(self, keyring: Keyring, session: Session) -> Principal:
        principal = self.asked_by.restored(keyring, session, outlasts_rotation=True)
        if principal is None:
            raise AuthenticationError("The API key or the session token that started this response has been revoked.")
        return principal

    async def turn(self, engine: Engine, run: RunRecord, session: Session, seconds_used: float) -> Turn:
        """Under the permissions that hold now."""
        turn = await admit(engine, self.principal(engine.access.keyring, session), self.ask)
        self._check_same_kind(turn)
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

    def _check_same_kind(self, turn: Turn) -> None:
        """Else it would go on without its agent's limits, or leave its open calls with no results."""
        if self.is_agent and turn.agent is None:
            problem = f"The agent {turn.name!r} has been removed since this response began."
        elif self.mode not in (None, turn.mode):
            problem = f"This response began in {self.mode} mode, and can no longer run in it."
        else:
            return
        raise GatewayError(problem, code="configuration_changed")
