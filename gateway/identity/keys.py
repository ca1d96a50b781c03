"""API keys and session tokens."""

import base64
import hashlib
import hmac
import math
import secrets
import time
from collections.abc import Collection, Mapping, Sequence
from typing import NamedTuple

import msgspec

from gateway.config import DEFAULT_KEY, Config, KeySettings, RoleSettings
from gateway.errors import ForbiddenError
from gateway.identity.people import Claims, Person, person_with_roles

KEY_PREFIX = "twk_"
TOKEN_PREFIX = "tws_"

LOCAL_KEY = KeySettings(name=DEFAULT_KEY, key="none", admin=True, relay_paths=["*"])
"""Stands for everybody where there are no keys, and for the library and the terminal."""


class Credential(NamedTuple):
    """One secret of a key. A key that is being rotated has several."""

    key: KeySettings
    digest: str
    until: float = math.inf
    succeeds: Collection[str] = ()
    """The fingerprints of the secrets that the same key had before."""


_LOCAL = Credential(LOCAL_KEY, "")


class Keyring:
    """The keys of the configuration, and the live ones. Where both have a name, the configuration's counts.

    With an `issuer`, it also has the roles, from which each person's key is made.
    """

    def __init__(
        self, keys: Sequence[KeySettings], issuer: str | None = None, roles: Mapping[str, RoleSettings] | None = None
    ) -> None:
        self.issuer = issuer
        self.roles = roles or {}
        self.open = issuer is None
        """There are no keys and no issuer. Removing the last key locks the gateway; it never opens it."""
        self.version = 0
        """It grows whenever a key may have changed."""
        self.withdrawn: Mapping[str, str] = {}
        """The names of live keys, by the digest of the digest of each secret that they have lost."""
        self._live: Mapping[str, Sequence[Credential]] = {}
        self.replace(keys)

    @classmethod
    def of(cls, config: Config) -> "Keyring":
        return cls(config.keys, config.identity.issuer if config.identity else None, config.roles)

    def replace_roles(self, roles: Mapping[str, RoleSettings]) -> None:
        self.roles = roles
        self.version += 1

    def replace(self, keys: Sequence[KeySettings]) -> None:
        self.configured = {key.name: key for key in keys}
        self._index()

    def replace_live(self, credentials: Mapping[str, Sequence[Credential]]) -> None:
        """By name, the newest first. A revoked key has none."""
        self._live = credentials
        self._index()

    def find(self, secret: str) -> KeySettings | None:
        """Only digests are compared, so the time taken tells nothing of any key."""
        found = self._by_digest.get(digest_of(secret))
        return found.key if found and found.until > time.time() else None

    def former_owner(self, secret: str) -> str | None:
        """The name of the key whose secret this was, before it expired, was replaced or was revoked."""
        digest = digest_of(secret)
        if expired := self._by_digest.get(digest):
            return expired.key.name
        return self.withdrawn.get(digest_of(digest))

    def person(self, user: str, groups: tuple[str, ...]) -> Person | None:
        """With the roles that these groups give now. None if they give none."""
        return person_with_roles(self.issuer, user, groups, self.roles, self.version) if self.issuer else None

    def require_person(self, user: str, groups: tuple[str, ...]) -> Person:
        if person := self.person(user, groups):
            return person
        raise ForbiddenError(f"{user!r} is signed in, but is in no group that has a role here.", code="no_role")

    def named(self, name: str) -> KeySettings | None:
        """None if it has been revoked, or has expired."""
        return next(iter(self.versions(name)), None)

    def versions(self, name: str) -> list[KeySettings]:
        """The key with each of the secrets that still work, the newest first."""
        if self.open:
            return [LOCAL_KEY] if name == LOCAL_KEY.name else []
        now = time.time()
        return [each.key for each in self._by_name.get(name, ()) if each.until > now]

    def current(self, key: KeySettings, *, or_successor: bool) -> Credential | None:
        """The key as it is now, after any change. None if it has been revoked, or this secret of it has ended."""
        if key is LOCAL_KEY:
            return _LOCAL
        if isinstance(key, Person):
            person = key if key.version == self.version else self.person(key.user, key.groups)
            return Credential(person, "") if person else None
        for each in self._by_name.get(key.name, ()):
            if each.key.key == key.key and each.until > time.time():
                return each
        return self.holding(key.name, fingerprint_of(key), or_successor=True) if or_successor else None

    def holding(self, name: str, fingerprint: str, *, or_successor: bool) -> Credential | None:
        """`current`, for work that is stored, and so knows its key only by its name and its `fingerprint_of`.

        A successor is the secret that rotation has put in its place. A new live key with the same name is none.
        """
        credentials = self._by_name.get(name, ())
        if self.open and name == LOCAL_KEY.name:
            credentials = [_LOCAL]
        working = [each for each in credentials if each.until > time.time()]
        for each in working:
            if fingerprint_of(each.key) == fingerprint:
                return each
        if or_successor and working and self._succeeds(working[0], fingerprint):
            return working[0]
        return None

    def _succeeds(self, credential: Credential, fingerprint: str) -> bool:
        """The configuration keeps no history, so there a key is its name, and another secret is a rotation.

        It takes over nothing from a live key of that name, or from the time when the gateway had no keys.
        """
        name = credential.key.name
        if name not in self.configured:
            return fingerprint in credential.succeeds
        return name not in self._live and fingerprint != fingerprint_of(LOCAL_KEY)

    def has_admin(self, *, besides: str) -> bool:
        """Whether a role, or a key that works and has another name, is an admin's."""
        if self.issuer and any(role.admin for role in self.roles.values()):
            return True
        return any(key.admin and key.name != besides for key in self.all())

    def all(self) -> list[KeySettings]:
        return [key for name in sorted(self._by_name) if (key := self.named(name))]

    def _index(self) -> None:
        self.version += 1
        self.open = self.open and not (self.configured or self._live)
        configured = {name: [Credential(key, digest_of(key.key.strip()))] for name, key in self.configured.items()}
        self._by_name = {**self._live, **configured}
        self._by_digest = {each.digest: each for credentials in self._by_name.values() for each in credentials}


class TokenAddress(msgspec.Struct, array_like=True, omit_defaults=True):
    """What a session's token claims. Its stored hash covers all of this."""

    account: str
    session_id: str
    person: Claims | None = None
    """Of the sign-in that made it, with which it ends."""


def new_token(address: TokenAddress) -> str:
    """A token names its session, so it needs no index; the random part is what proves it."""
    return f"{TOKEN_PREFIX}{url_safe(msgspec.json.encode(address))}.{secrets.token_urlsafe(32)}"


def token_address(token: str) -> TokenAddress | None:
    address = token.removeprefix(TOKEN_PREFIX).partition(".")[0]
    try:
        return msgspec.json.decode(base64.urlsafe_b64decode(address + "=="), type=TokenAddress)
    except (ValueError, RecursionError):
        return None


def token_hash(key: KeySettings, token: str) -> str:
    """Keyed by the key's secret, so that tokens end with it even if a new key takes its name."""
    return hmac.new(key.key.encode(), token.encode(), "sha256").hexdigest()


def fingerprint_of(key: KeySettings) -> str:
    """Tells one secret of a key from its others. It lets nobody in, so it may be stored."""
    return hmac.new(key.key.encode(), b"fingerprint:1", "sha256").hexdigest()[:32]


def digest_of(secret: str) -> str:
    return hashlib.sha256(secret.encode()).hexdigest()


def url_safe(data: bytes) -> str:
    return base64.urlsafe_b64encode(data).decode().rstrip("=")
