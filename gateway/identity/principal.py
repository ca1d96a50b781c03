"""Who asks, and how that was proved."""

import math
from typing import Literal

from msgspec import Struct

from gateway.config import PEOPLE_KEY, KeySettings
from gateway.errors import ForbiddenError
from gateway.identity.keys import LOCAL_KEY, Keyring, fingerprint_of
from gateway.identity.people import Person
from gateway.session import Session

Proof = Literal["local", "key", "person", "token"]
"""`local` is none: the library, the terminal, or anybody at a gateway that has no keys."""


class Principal(Struct):
    key: KeySettings = LOCAL_KEY
    """As it was when it was shown. A `Policy` has it as it is now."""
    user: str | None = None
    session: Session | None = None
    """The session whose token it holds, in place of the key itself. It can reach no other."""
    token_hash: str | None = None
    groups: tuple[str, ...] = ()
    outlasts_rotation: bool = False
    """It is the gateway's own work for the key, such as a background run, and so needs no one secret of it."""
    is_counted: bool = True
    """Its request has been counted against the key's rate. See `Access.authenticate`."""
    expires_at: float = math.inf
    """When a person's sign-in ends. Work that has begun goes on."""
    operator: str | None = None
    """The account of the admin who is chatting as this key, in the playground."""

    @classmethod
    def of(cls, key: KeySettings, user: str | None = None) -> "Principal":
        """The key's own user, if it has one, counts before the one that is named."""
        if isinstance(key, Person):
            return cls(key, key.user, groups=key.groups)
        return cls(key, key.user or user)

    @property
    def person(self) -> Person | None:
        """Who has signed in with the issuer. It is they too who hold the token of a session of theirs."""
        return self.key if isinstance(self.key, Person) else None

    @property
    def name(self) -> str:
        """Who this is, for people to read and for the audit trail: the person, or else the key's name."""
        return self.key.user if isinstance(self.key, Person) else self.key.name

    @property
    def proof(self) -> Proof:
        if self.session:
            return "token"
        if isinstance(self.key, Person):
            return "person"
        return "local" if self.key is LOCAL_KEY else "key"

    @property
    def admin(self) -> bool:
        return self.key.admin and self.proof != "token"

    @property
    def auditor(self) -> bool:
        return (self.key.admin or self.key.auditor) and self.proof != "token"

    @property
    def approver(self) -> bool:
        """Of some tool at least."""
        return bool(self.key.admin or self.key.approver) and self.proof != "token"

    @property
    def pinned(self) -> str | None:
        """The model that its token's session pins. It may do little but talk to that."""
        return self.session.record.model if self.session else None

    def may_reach(self, session: Session | None) -> bool:
        """Whether what is in this session of its key's, or in none, is open to it."""
        if self.session is None:
            return True
        return session is not None and session.record.uid == self.session.record.uid

    def made_the_call(self, key_name: str, user: str | None, keyring: Keyring) -> bool:
        """Whether a call of that key and user is its own, which is for somebody else to approve.

        A key can name any user, so all of its calls are its own. Only an admin key with no `user` is nobody in
        particular: it could make itself another key.
        """
        key = self.key
        if key.user is None:
            return key_name == key.name and not key.admin
        if key_name == key.name and not self.person:
            return True
        caller = keyring.named(key_name)
        return user == key.user and key.keeper == (caller.keeper if caller else key_name)

    def require_admin(self) -> None:
        if not self.admin:
            raise ForbiddenError("This needs an admin key, or a role with `admin`.")

    def require_approver(self) -> None:
        if not self.approver:
            raise ForbiddenError("This needs an admin or approver key, or such a role.")

    def require_auditor(self) -> None:
        if not self.auditor:
            raise ForbiddenError("This needs an admin key, an auditor key, or such a role.")

    def require_own_user(self, user: str | None) -> None:
        """For a route that is about one user."""
        if self.key.user is not None and user not in (None, self.key.user):
            raise ForbiddenError(f"{self.key.label} can act only as {self.key.user!r}.", param="user")

    def require_key(self) -> None:
        if self.proof == "token":
            raise ForbiddenError("This needs an API key; a session token cannot do it.")

    def require_unpinned(self) -> None:
        if self.pinned:
            raise ForbiddenError(
                "This session's token can only talk to its model, read its messages and use its files."
            )


class StoredPrincipal(Struct, frozen=True, omit_defaults=True):
    """What a background run or a link keeps of its principal. Nothing in it lets anybody in."""

    key: str
    fingerprint: str | None
    """Tells the key's secret from its others, and from a later key's. None for a program that uses the library."""
    user: str | None = None
    token_hash: str | None = None
    groups: tuple[str, ...] = ()
    operator: str | None = None

    @classmethod
    def of(cls, principal: Principal, *, is_the_programs: bool) -> "StoredPrincipal":
        fingerprint = None if is_the_programs else fingerprint_of(principal.key)
        return cls(
            principal.key.name, fingerprint, principal.user, principal.token_hash, principal.groups, principal.operator
        )

    def restored(
        self, keyring: Keyring, session: Session | None = None, *, outlasts_rotation: bool = False
    ) -> Principal | None:
        """None once its key has ended or is another user's, or its last role or its token of this session has ended."""
        key = LOCAL_KEY
        if self.key == PEOPLE_KEY:
            person = keyring.person(self.user or "", self.groups)
            if person is None or fingerprint_of(person) != self.fingerprint:
                return None
            key = person
        elif self.fingerprint:
            credential = keyring.holding(self.key, self.fingerprint, or_successor=outlasts_rotation)
            if credential is None or credential.key.user not in (None, self.user):
                return None
            key = credential.key
        if self.token_hash is None:
            session = None
        elif session is None or session.record.token_hash != self.token_hash:
            return None
        return Principal(key, self.user, session, self.token_hash, self.groups, outlasts_rotation)
