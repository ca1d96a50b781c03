"""Who asks, and how that was proved."""

from typing import Literal

from msgspec import Struct

from gateway.config import KeySettings
from gateway.errors import ForbiddenError
from gateway.identity.keys import LOCAL_KEY, Keyring, fingerprint_of
from gateway.session import Session

Proof = Literal["local", "key", "token"]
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

    @property
    def proof(self) -> Proof:
        if self.session:
            return "token"
        return "local" if self.key is LOCAL_KEY else "key"

    @property
    def admin(self) -> bool:
        return self.key.admin and self.proof != "token"

    @property
    def pinned(self) -> str | None:
        """The model that its token's session pins. It may do little but talk to that."""
        return self.session.record.model if self.session else None

    def may_reach(self, session: Session | None) -> bool:
        """Whether what is in this session of its key's, or in none, is open to it."""
        if self.session is None:
            return True
        return session is not None and session.record.uid == self.session.record.uid

    def require_admin(self) -> None:
        if not self.admin:
            raise ForbiddenError("This needs an admin key.")

    def require_approver(self) -> None:
        if self.proof == "token" or not (self.key.admin or self.key.approver):
            raise ForbiddenError("This needs an admin or approver key.")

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

    @classmethod
    def of(cls, principal: Principal, *, is_the_programs: bool) -> "StoredPrincipal":
        fingerprint = None if is_the_programs else fingerprint_of(principal.key)
        return cls(principal.key.name, fingerprint, principal.user, principal.token_hash, principal.groups)

    def restored(
        self, keyring: Keyring, session: Session | None = None, *, outlasts_rotation: bool = False
    ) -> Principal | None:
        """None once its key has ended, or the token that it had of this session."""
        key = LOCAL_KEY
        if self.fingerprint:
            credential = keyring.holding(self.key, self.fingerprint, or_successor=outlasts_rotation)
            if credential is None:
                return None
            key = credential.key
        if self.token_hash is None:
            session = None
        elif session is None or session.record.token_hash != self.token_hash:
            return None
        return Principal(key, self.user, session, self.token_hash, self.groups, outlasts_rotation)
