"""From the issuer's tokens to people. Checking a signature costs much of a relayed request, so it is done once.

A token must have `iss`, `aud` and `exp`, and be signed by one of the issuer's keys with RSA, ECDSA or EdDSA. `nbf` and
`iat` may be a minute early. With `user_claim: email`, an address that the token marks as unverified is refused.
"""

import time
from dataclasses import dataclass
from typing import TYPE_CHECKING

from cachetools import FIFOCache

from gateway.identity.keys import Keyring
from gateway.identity.people import Claims, Person
from gateway.identity.principal import Principal

if TYPE_CHECKING:
    from gateway.identity.issuer import Issuer

_KEPT_CHARS = 16 << 20
_ENTRY_CHARS = 2000
"""About what an entry takes, besides its token."""


@dataclass(slots=True)
class _Verified:
    claims: Claims
    size: int
    signing_keys: object
    """Those that the issuer had then. Once they change, the token is checked again."""
    person: Person | None = None
    version: int = 0
    """Of the keyring, when the person's roles were added up."""


class VerifiedTokens:
    def __init__(self, issuer: "Issuer", keyring: Keyring) -> None:
        self._issuer = issuer
        self._keyring = keyring
        self._known: FIFOCache[str, _Verified] = FIFOCache(_KEPT_CHARS, getsizeof=lambda each: each.size)

    def known(self, token: str) -> Principal | None:
        """None unless it has been verified, and all that was found then still holds."""
        found = self._known.get(token)
        if found is None or found.signing_keys is not self._issuer.keys or found.claims.expires_at <= time.time():
            return None
        return self._holder(found)

    async def verify(self, token: str) -> Principal:
        self._known.pop(token, None)
        claims = await self._issuer.claims_in(token)
        found = _Verified(claims, min(2 * len(token) + _ENTRY_CHARS, _KEPT_CHARS), self._issuer.keys)
        self._known[token] = found
        return self._holder(found)

    def _holder(self, found: _Verified) -> Principal:
        claims = found.claims
        if found.person is None or found.version != self._keyring.version:
            found.person = self._keyring.require_person(claims.user, claims.groups)
            found.version = self._keyring.version
        return Principal(found.person, claims.user, groups=claims.groups, expires_at=claims.expires_at)


def is_jwt(secret: str) -> bool:
    """By its shape alone."""
    return secret.startswith("ey") and secret.count(".") == 2
