"""What one request may do, and as whom."""

import copy
import hashlib
from dataclasses import dataclass, field
from functools import cached_property
from pathlib import Path
from typing import Any

import msgspec

from gateway.common.patterns import matches, matching
from gateway.config import KeySettings
from gateway.errors import AuthenticationError
from gateway.identity.keys import Keyring, Principal
from gateway.identity.places import Place
from gateway.session import Session


@dataclass
class Policy:
    """A tool may run only if the key, the session and every list in `limits` allow it."""

    principal: Principal = field(default_factory=Principal)
    session: Session | None = None
    user: str | None = None
    context: Any = None
    limits: list[list[str] | None] = field(default_factory=list)
    """The agent's tools and the request's."""
    workspaces: Path = Path(".toolway/workspaces")
    keyring: Keyring | None = None
    collection_limits: tuple[list[str], ...] = ()
    """The agent's collections and the request's."""
    _place: Place | None = None

    def allows(self, tool_name: str) -> bool:
        """By the session as last read. Call `refresh` first, if time may have passed."""
        return bool(self.allowed([tool_name]))

    def allowed(self, tool_names: list[str]) -> list[str]:
        if (key := self._current_key()) is None:
            return []
        for limit in (*self.limits, key.tools):
            if limit is not None:
                tool_names = matching(limit, tool_names)
        return list(filter(self.session.permits, tool_names)) if self.session else tool_names

    def narrowed(self, tools: list[str] | None) -> "Policy":
        """The same, with one more limit."""
        narrower = copy.copy(self)
        narrower.limits = [*self.limits, tools]
        return narrower

    def may_search(self, collection: str) -> bool:
        """Whether the key, the session, the agent and the request all allow this collection of the knowledge base."""
        key = self._current_key()
        if key is None or not key.may_search(collection):
            return False
        of_session = self.session.record.collections if self.session else None
        return all(matches(limit, collection) for limit in (*self.collection_limits, of_session))

    def within(self, collections: list[str] | None) -> "Policy":
        """The same, with one more limit on collections."""
        if collections is None:
            return self
        narrower = copy.copy(self)
        narrower.collection_limits = (*self.collection_limits, collections)
        return narrower

    def check_credentials(self) -> None:
        if self._current_key() is None:
            raise AuthenticationError("The API key or the session token was revoked during this request.")

    @property
    def key(self) -> KeySettings:
        """With the limits that it has now, which may have changed since the request began."""
        return self._current_key() or self.principal.key

    def _current_key(self) -> KeySettings | None:
        """None once the key has been revoked, or the token replaced."""
        principal = self.principal
        if principal.token_of and principal.token_of.record.token_hash != principal.token_hash:
            return None
        return self.keyring.current(principal.key) if self.keyring else principal.key

    async def refresh(self) -> None:
        if self.session:
            await self.session.refresh()

    @cached_property
    def owner(self) -> str:
        """Names the caller, a key plus a user, for what is private to it.

        A token is a caller of its own, named by its session's uid, so that what is its goes with the session.
        """
        if session := self.principal.token_of:
            return session.record.uid
        return hashlib.sha256(msgspec.json.encode([self.principal.key.name, self.user])).hexdigest()[:32]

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
