"""A request, once it is settled who asks, of which model, in which mode, and under which permissions."""

import secrets
import time
from typing import Any

import msgspec
from msgspec import Raw, Struct, field

from gateway.config import AgentSettings
from gateway.core.ask import Ask
from gateway.core.decoding import decode
from gateway.core.options import Mode
from gateway.core.prompt import with_defaults
from gateway.dialects import DIALECTS
from gateway.dialects.base import TurnFacts
from gateway.identity import Policy
from gateway.session import Session
from gateway.session.draft import Draft


class _Opening(Struct):
    role: Any = None
    content: Any = None


_OPENING = msgspec.json.Decoder(_Opening)
_TRANSCRIPT = msgspec.json.Decoder(str | list[Raw] | None)


class Position(Struct, frozen=True, array_like=True):
    """Where on its tape a turn goes on from, if the request says so itself. The default is the tape's end."""

    entry_id: int | None = None
    system_id: int = 0
    """The system message that held there, if any did."""

    @classmethod
    def of(cls, draft: Draft) -> "Position":
        """Where it ends, once its entries have their ids."""
        return cls(draft.entries[-1].id if draft.entries else None, draft.system.id if draft.system else 0)


class Turn(Struct, frozen=True, kw_only=True):
    id: str = field(default_factory=lambda: secrets.token_hex(12))
    created_at: float = field(default_factory=time.time)
    ask: Ask
    policy: Policy
    mode: Mode
    name: str
    """The model or the agent that the client asked for."""
    model: str
    deadline: float
    agent: AgentSettings | None = None
    instructions: tuple[str, ...] = ()
    """What comes before the client's own system message."""
    wants_reasoning_back: bool = False
    """The model wants more of its replies back than the client is going to send."""
    ignored: tuple[str, ...] = ()
    chain: Session | None = None
    """The tape of stored responses that have no session. It gives the turn no permissions or budget."""
    position: Position | None = None
    quoted: Position | None = None
    """Of the latest response whose items the request holds, where it resends its transcript on a chain."""
    folder: str | None = None
    """The private place of the run that it follows, where that was not its chain's."""
    names_its_session: bool = True
    """False where only the response that it follows leads there. It then takes no reply out of the conversation."""
    is_taped: bool = True
    """False where it reads a tape, and is not to be stored on it."""
    is_resent: bool = False
    """It begins a chain with a long transcript. That is stored as items, and is taped only for a run that follows."""
    is_relayed: bool = False
    """It goes up as its client wrote it. It is a turn only because something of it is kept."""

    @property
    def session(self) -> Session | None:
        """The session whose tape this turn goes on. A side task has none, though the session's limits hold."""
        return self.chain or (None if self.ask.is_side_task else self.policy.session)

    @property
    def session_id(self) -> str | None:
        """As the client knows it."""
        return self.session.session_id if self.session and not self.chain else None

    @property
    def may_be_trimmed(self) -> bool:
        """In standard mode, a client that keeps its own history decides what the model sees."""
        return self.mode == "auto" or bool(self.agent or self.session_id or self.ask.may_be_trimmed)

    @property
    def facts(self) -> TurnFacts:
        return TurnFacts(self.id, self.created_at, self.ignored)

    def fields(self) -> dict[str, Any]:
        """The request's fields, with the agent's values for those that it leaves out."""
        return with_defaults(self.agent.defaults() if self.agent else {}, self.ask.fields)

    @property
    def own_fields(self) -> dict[str, dict[str, Any]]:
        return {self.ask.api: self.ask.own_fields}

    def setting(self, name: str) -> Any:
        """One of those fields, decoded."""
        if name in self.ask.fields or not self.agent:
            return self.ask.get(name)
        return self.agent.defaults().get(name)

    def conversation_key(self) -> str:
        """The same for every turn of a conversation."""
        if self.session:
            return self.session.record.uid
        return opening_of(self.ask, self.policy)


def opening_of(ask: Ask, policy: Policy) -> str:
    """Names a conversation by its caller and its first user message."""
    given = ask.fields.get(DIALECTS[ask.api].transcript_field if ask.is_raw else "messages")
    messages = decode(given or b"[]", _TRANSCRIPT)
    if isinstance(messages, str):
        return f"{policy.owner}:{messages}"
    for raw in messages or ():
        message = decode(raw, _OPENING)
        if message.role == "user":
            return f"{policy.owner}:{_words_of(message.content)}"
    return policy.owner


def _words_of(content: Any) -> str:
    """Clients move cache marks about between turns, so only the text counts."""
    if isinstance(content, list):
        return "".join(str(part.get("text") or "") for part in content if isinstance(part, dict))
    return str(content)
