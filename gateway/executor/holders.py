"""Who was given a link. The link ends with that key, and with that session."""

from msgspec import Struct
from msgspec.structs import replace

from gateway.config import KeySettings
from gateway.errors import ForbiddenError, GoneError, NotFoundError
from gateway.identity import LOCAL_KEY, Access, Policy, Principal, StoredPrincipal
from gateway.identity.people import groups_with_roles


class Holder(Struct, array_like=True, frozen=True):
    principal: StoredPrincipal
    session_id: str | None
    """Of the session, or of the tape of a chain of responses."""
    session_uid: str | None
    """Tells the session from a later one of its id."""

    @classmethod
    def of(cls, policy: Policy) -> "Holder":
        key = policy.current_key() or policy.principal.key
        is_the_programs = key is LOCAL_KEY and not (policy.keyring is None or policy.keyring.open)
        principal = StoredPrincipal.of(Principal.of(key), is_the_programs=is_the_programs)
        if session := policy.place.session:
            return cls(principal, session.session_id, session.record.uid)
        return cls(principal, None, None)

    def shortened(self, policy: Policy) -> "Holder":
        """For a link that runs no tool, and so needs a person's groups only for their roles."""
        if not (self.principal.groups and policy.keyring):
            return self
        groups = groups_with_roles(self.principal.groups, policy.keyring.roles)
        return replace(self, principal=replace(self.principal, groups=groups))

    def key(self, access: Access) -> KeySettings:
        principal = self.principal.restored(access.keyring)
        if principal is None:
            raise ForbiddenError("The API key that was given this link has expired or been revoked.")
        return principal.key

    async def has_lost_session(self, access: Access, key: KeySettings) -> bool:
        if self.session_id is None:
            return False
        try:
            session = await access.session(Principal.of(key), self.session_id)
        except (NotFoundError, GoneError):
            return True
        return session.record.uid != self.session_uid
