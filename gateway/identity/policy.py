"""What one request may do, and as whom."""

import copy
import math
import time
from collections.abc import Mapping
from contextvars import ContextVar
from pathlib import Path
from typing import Any

from msgspec import Struct, field

from gateway.common.patterns import matches, matching
from gateway.config import AgentSettings, KeySettings
from gateway.errors import AuthenticationError, ForbiddenError
from gateway.identity.keys import Keyring
from gateway.identity.meter import Meter
from gateway.identity.places import Place
from gateway.identity.principal import Principal
from gateway.session import Session
from gateway.store.users import ErasedError, User, digest_of

current_policy: ContextVar["Policy | None"] = ContextVar("current_policy", default=None)
"""Of the request that this task works for. A tool that asks a model is handed none, and is charged by this."""

_NO_AGENT = AgentSettings()
_REMOVED_AGENT = AgentSettings(tools=[], collections=[])


class Policy(Struct, eq=False):
    """A tool may run only if the key, the agent, the session and every list in `limits` allow it.

    Admission narrows it, and the whole run then shares it. The key is read again only when the keyring's version has
    changed, or the secret's time is up. The session is as it was last read: see `refresh`.
    """

    principal: Principal = field(default_factory=Principal)
    session: Session | None = None
    user: str | None = None
    context: Any = None
    workspaces: Path = Path(".toolway/workspaces")
    keyring: Keyring | None = None
    meter: Meter | None = None
    limits: list[list[str] | None] = []
    """The agent's tools as they were at admission, and the request's."""
    collection_limits: tuple[list[str], ...] = ()
    """The same, of collections."""
    model: str | None = None
    """The model or the agent that it asks. If the key loses that, it has no permission left."""
    person: User | None = None
    """The `user`, to store their records through. Their erasure ends every permission."""
    reads_afresh: bool = False
    """No cached result answers its calls."""
    _agents: Mapping[str, AgentSettings] | None = None
    """Only where `model` is one of them."""
    _owner: str = ""
    _place: Place | None = None
    _key: KeySettings | None = None
    _version: int | None = None
    _until: float = math.inf

    def narrow(self, tools: list[str] | None, collections: list[str] | None = None) -> None:
        """None is no limit."""
        if tools is not None:
            self.limits = [*self.limits, tools]
        if collections is not None:
            self.collection_limits += (collections,)

    def use_agent(self, name: str, agents: Mapping[str, AgentSettings]) -> None:
        """The agent is also looked up for each call, so that a reload can take permissions from a run."""
        self.model = name
        self._agents = agents
        self.narrow(self._agent.tools, self._agent.collections)

    @property
    def _agent(self) -> AgentSettings:
        if self._agents is None:
            return _NO_AGENT
        return self._agents.get(self.model or "", _REMOVED_AGENT)

    def narrowed(self, tools: list[str] | None) -> "Policy":
        """A copy with one more limit, for a part of the run."""
        narrower = copy.copy(self)
        narrower.narrow(tools)
        return narrower

    def allows(self, tool_name: str) -> bool:
        return bool(self.allowed([tool_name]))

    def allowed(self, tool_names: list[str]) -> list[str]:
        key = self.current_key()
        if key is None:
            return []
        limits = [*self.limits, key.tools]
        of_agent = self._agent.tools
        if of_agent not in limits:  # they are there already, unless a reload has changed them
            limits.append(of_agent)
        for limit in limits:
            if limit is not None:
                tool_names = matching(limit, tool_names)
        return list(filter(self.session.permits, tool_names)) if self.session else tool_names

    def may_search(self, collection: str) -> bool:
        """Whether the key, the session, the agent and the request all allow this collection of the knowledge base."""
        key = self.current_key()
        if key is None or not key.may_search(collection):
            return False
        of_session = self.session.record.collections if self.session else None
        limits = (*self.collection_limits, self._agent.collections, of_session)
        return all(matches(limit, collection) for limit in limits)

    def check_credentials(self) -> KeySettings:
        key = self.current_key()
        if key is None:
            if self.person and self.person.is_erased:
                raise ErasedError
            if self._key and self._lacks_model(self._key):
                raise ForbiddenError(f"The caller is no longer permitted to use {self.model!r}.", param="model")
            raise AuthenticationError("The API key or the session token was revoked during this request.")
        return key

    def current_key(self) -> KeySettings | None:
        """With the limits that it has now.

        None once it has been revoked, given to another user or denied the model, the token replaced or the user erased.
        """
        principal = self.principal
        if principal.session and principal.session.record.token_hash != principal.token_hash:
            return None
        if self.person and self.person.is_erased:
            return None
        if self.keyring is None:
            return principal.key
        if self._version != self.keyring.version or self._until <= time.time():
            credential = self.keyring.current(principal.key, or_successor=principal.outlasts_rotation)
            self._version = self.keyring.version
            self._key = credential.key if credential else None
            self._until = credential.until if credential else 0
        key = self._key
        if key is None or key.user not in (None, principal.user):
            return None
        if key.models is not None and self._lacks_model(key):
            return None
        return key

    def _lacks_model(self, key: KeySettings) -> bool:
        return self.model is not None and not matches(key.models, self.model)

    async def refresh(self) -> None:
        """Read the session again. Another replica may have changed it."""
        if self.session:
            await self.session.refresh()

    @property
    def owner(self) -> str:
        """Names the caller, a key plus a user, for what is private to it.

        A token is a caller of its own, named by its session's uid, so that what is its goes with the session.
        """
        if not self._owner:
            session = self.principal.session
            self._owner = session.record.uid if session else digest_of(self.principal.key.name, self.user)
        return self._owner

    @property
    def needs_place(self) -> bool:
        """It has only the key's place, which all who share the key can reach. A turn must not work there."""
        return not (self.session or self.user) and (self._place is None or self._place.kind == "key")

    @property
    def place(self) -> Place:
        if self._place is None and self.session:
            self._place = Place("session", self.session.workspace, self.session)
        if self._place is None:
            self._place = Place.of_caller(self.workspaces, self.owner, has_user=bool(self.user))
        return self._place

    @place.setter
    def place(self, place: Place) -> None:
        self._place = place

    @property
    def workspace(self) -> Path:
        return self.place.folder

    @workspace.setter
    def workspace(self, folder: Path) -> None:
        self._place = Place("program", folder, self.session)
