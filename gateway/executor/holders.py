"""Who was given a link. The link ends with that key, and with that session."""

from msgspec import Struct

from gateway.config import KeySettings
from gateway.errors import ForbiddenError, GoneError, NotFoundError
from gateway.identity import LOCAL_KEY, Access, Policy, Principal
from gateway.identity.keys import fingerprint_of


class Holder(Struct, array_like=True, frozen=True):
    key_name: str
    key_fingerprint: str | None
    """Tells the key from a later one of its name. None for a program that uses the library, and so needs no key."""
    session_id: str | None
    """Of the session, or of the tape of a chain of responses."""
    session_uid: str | None
    """Tells the session from a later one of its id."""

    @classmethod
    def of(cls, policy: Policy) -> "Holder":
        key = policy.principal.key
        fingerprint: str | None = fingerprint_of(key)
        if key is LOCAL_KEY and policy.keyring and not policy.keyring.open:
            fingerprint = None
        if session := policy.place.session:
            return cls(key.name, fingerprint, session.session_id, session.record.uid)
        return cls(key.name, fingerprint, None, None)

    def key(self, access: Access) -> KeySettings:
        if self.key_fingerprint is None:
            return LOCAL_KEY
        key = access.keyring.holding(self.key_name, self.key_fingerprint)
        if key is None:
            raise ForbiddenError("The API key that was given this link has expired or been revoked.")
        return key

    async def has_lost_session(self, access: Access, key: KeySettings) -> bool:
        if self.session_id is None:
            return False
        try:
            session = await access.session(Principal(key), self.session_id)
        except (NotFoundError, GoneError):
            return True
        return session.record.uid != self.session_uid
