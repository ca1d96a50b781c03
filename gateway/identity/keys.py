"""API keys, session tokens, and the caller that either one proves."""

import base64
import hashlib
import hmac
import math
import secrets
import time
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from typing import NamedTuple

import msgspec

from gateway.config import DEFAULT_KEY, KeySettings
from gateway.errors import ForbiddenError
from gateway.session import Session

KEY_PREFIX = "twk_"
TOKEN_PREFIX = "tws_"

LOCAL_KEY = KeySettings(name=DEFAULT_KEY, key="none", admin=True, relay_paths=["*"])
"""Stands for everybody where there are no keys, and for the library and the terminal."""


@dataclass(frozen=True, slots=True)
class Principal:
    key: KeySettings = LOCAL_KEY
    user: str | None = None
    token_of: Session | None = None
    """Set where the caller holds a session's token, not the key itself."""
    token_hash: str | None = None

    @property
    def admin(self) -> bool:
        return self.key.admin and not self.token_of

    @property
    def pinned(self) -> bool:
        """A token whose session pins a model may do little but talk to that model."""
        return bool(self.token_of and self.token_of.record.model)

    def require_admin(self) -> None:
        if not self.admin:
            raise ForbiddenError("This needs an admin key.")

    def require_approver(self) -> None:
        if self.token_of or not (self.key.admin or self.key.approver):
            raise ForbiddenError("This needs an admin or approver key.")

    def require_key(self) -> None:
        if self.token_of:
            raise ForbiddenError("This needs an API key; a session token cannot do it.")

    def require_unpinned(self) -> None:
        if self.pinned:
            raise ForbiddenError(
                "This session's token can only talk to its model, read its messages and use its files."
            )


class Credential(NamedTuple):
    """One secret of a key. A key that is being rotated has several."""

    key: KeySettings
    digest: str
    until: float = math.inf


class Keyring:
    """The keys of the configuration, and the live ones. Where both have a name, the configuration's counts."""

    def __init__(self, keys: Sequence[KeySettings]) -> None:
        self.open = True
        """No keys are set. Once there have been any, removing them all locks the gateway; it never opens it."""
        self._live: Mapping[str, Sequence[Credential]] = {}
        self.replace(keys)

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

    def named(self, name: str) -> KeySettings | None:
        """None if it has been revoked, or has expired."""
        return next(iter(self.versions(name)), None)

    def versions(self, name: str) -> list[KeySettings]:
        """The key with each of the secrets that still work, the newest first."""
        if self.open:
            return [LOCAL_KEY] if name == LOCAL_KEY.name else []
        now = time.time()
        return [each.key for each in self._by_name.get(name, ()) if each.until > now]

    def holding(self, name: str, fingerprint: str) -> KeySettings | None:
        """`current`, for work that is stored, and so knows its key only by its name and its `fingerprint_of`."""
        return next((key for key in self.versions(name) if fingerprint_of(key) == fingerprint), None)

    def current(self, key: KeySettings) -> KeySettings | None:
        """The key as it is now, after any change. None if it has been revoked, or its secret has been replaced."""
        if key is LOCAL_KEY:
            return key
        for each in self._by_name.get(key.name, ()):
            if each.key.key == key.key and each.until > time.time():
                return each.key
        return None

    def all(self) -> list[KeySettings]:
        return [key for name in sorted(self._by_name) if (key := self.named(name))]

    def _index(self) -> None:
        self.open = self.open and not (self.configured or self._live)
        configured = {name: [Credential(key, digest_of(key.key.strip()))] for name, key in self.configured.items()}
        self._by_name = {**self._live, **configured}
        self._by_digest = {each.digest: each for credentials in self._by_name.values() for each in credentials}


def new_token(key_name: str, session_id: str) -> str:
    """A token names its session, so it needs no index; the random part is what proves it."""
    address = base64.urlsafe_b64encode(msgspec.json.encode([key_name, session_id])).decode().rstrip("=")
    return f"{TOKEN_PREFIX}{address}.{secrets.token_urlsafe(32)}"


def token_address(token: str) -> tuple[str, str] | None:
    """The key name and the session id that a token claims."""
    address = token.removeprefix(TOKEN_PREFIX).partition(".")[0]
    try:
        return msgspec.json.decode(base64.urlsafe_b64decode(address + "=="), type=tuple[str, str])
    except ValueError:
        return None


def token_hash(key: KeySettings, token: str) -> str:
    """Keyed by the key's secret, so that tokens end with it even if a new key takes its name."""
    return hmac.new(key.key.encode(), token.encode(), "sha256").hexdigest()


def fingerprint_of(key: KeySettings) -> str:
    """Tells one secret of a key from its others. It lets nobody in, so it may be stored."""
    return hmac.new(key.key.encode(), b"fingerprint:1", "sha256").hexdigest()[:32]


def digest_of(secret: str) -> str:
    return hashlib.sha256(secret.encode()).hexdigest()
