"""API keys, session tokens, and the caller that either one proves."""

import base64
import hashlib
import hmac
import secrets
from collections.abc import Sequence
from dataclasses import dataclass

import msgspec

from gateway.config import DEFAULT_KEY, KeySettings
from gateway.errors import ForbiddenError
from gateway.session import Session

TOKEN_PREFIX = "tws_"

LOCAL_KEY = KeySettings(name=DEFAULT_KEY, key="none", admin=True, relay_paths=["*"])
"""Stands for everybody where there are no keys, and for the library and the terminal."""


@dataclass(frozen=True, slots=True)
class Caller:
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


class Keyring:
    def __init__(self, keys: Sequence[KeySettings]) -> None:
        self.open = True
        """No keys are set. Once there have been any, removing them all locks the gateway; it never opens it."""
        self.replace(keys)

    def replace(self, keys: Sequence[KeySettings]) -> None:
        self.open = self.open and not keys
        self._by_name = {key.name: key for key in ([LOCAL_KEY] if self.open else keys)}
        self._by_digest = {_digest(key.key.strip()): key for key in keys}

    def find(self, secret: str) -> KeySettings | None:
        """Only digests are compared, so the time taken tells nothing of any key."""
        digest = _digest(secret)
        key = self._by_digest.get(digest)
        return key if key and hmac.compare_digest(digest, _digest(key.key.strip())) else None

    def named(self, name: str) -> KeySettings | None:
        return self._by_name.get(name)

    def current(self, key: KeySettings) -> KeySettings | None:
        """The key as it is now, after any reload. None if it has been revoked."""
        now = key if key is LOCAL_KEY else self.named(key.name)
        return now if now and now.key == key.key else None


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


def _digest(secret: str) -> bytes:
    return hashlib.sha256(secret.encode()).digest()
