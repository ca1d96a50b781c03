"""Keys that are made while the gateway runs. They live in the session store, so every replica has them."""

import asyncio
import logging
import re
import secrets
import time
from collections.abc import AsyncIterator, Mapping
from contextlib import asynccontextmanager, suppress
from datetime import UTC, datetime
from typing import Any

import msgspec
from msgspec import Struct, field

from gateway.config import KeySettings
from gateway.config.settings import is_for_people
from gateway.core.decoding import convert
from gateway.errors import BadRequestError, ConflictError, GatewayError, NotFoundError, UnavailableError
from gateway.identity.keys import KEY_PREFIX, Credential, Keyring, digest_of, fingerprint_of
from gateway.session import SessionManager
from gateway.store import Change, Store

log = logging.getLogger("toolway")

POLL_SECONDS = 0.25

OWNER = "keys"
KEYS = "all"
STAMP = "stamp"
"""It changes with the keys, and is small."""

_LEASE_WAIT_SECONDS = 10
_MOST_EARLIER = 100
_NAME = re.compile(r"\w([\w.@+ -]{0,126}\w)?")


class Secret(Struct):
    digest: str
    until: float | None = None
    """Set once it has been rotated out."""


class StoredKey(Struct, kw_only=True):
    name: str
    settings: dict[str, Any]
    """Those of a key in toolway.yaml, less its name and its secret."""
    secrets: list[Secret] = []
    """The newest first."""
    earlier: list[str] = []
    """The fingerprints of the secrets that it had before the newest. Background runs that began under them go on."""
    withdrawn: list[str] = []
    """The digests of its ended secrets' digests, the newest first. They only tell whose a refused request was."""
    created_at: datetime = field(default_factory=lambda: datetime.now(UTC))
    expires_at: datetime | None = None
    revoked_at: datetime | None = None

    def with_secret(self, digest: str) -> KeySettings:
        """The digest stands in for the secret: it ties tokens to this key, and lets nobody in."""
        return convert(self.settings | {"name": self.name, "key": digest}, KeySettings)

    def credentials(self) -> list[Credential]:
        expiry = self.expires_at.timestamp() if self.expires_at else float("inf")
        return [
            Credential(self.with_secret(each.digest), each.digest, min(each.until or expiry, expiry), self.earlier)
            for each in self.secrets
        ]

    @property
    def is_working_admin(self) -> bool:
        has_expired = self.expires_at is not None and self.expires_at <= datetime.now(UTC)
        return bool(self.settings.get("admin") and self.secrets and not has_expired)

    def remember_secrets(self) -> None:
        """Before they are withdrawn."""
        marks = [digest_of(each.digest) for each in self.secrets]
        self.withdrawn = list(dict.fromkeys(marks + self.withdrawn))[:_MOST_EARLIER]

    def add_secret(self) -> str:
        secret = KEY_PREFIX + secrets.token_urlsafe(32)
        self.secrets.insert(0, Secret(digest_of(secret)))
        return secret


class LiveKeys:
    def __init__(self, store: Store, keyring: Keyring) -> None:
        self.has_loaded = False
        self._store = store
        self._keyring = keyring
        self._stamp: bytes | None = None
        self._loading = asyncio.Lock()

    async def refresh(self) -> None:
        """Bring the keyring up to date. It costs one small read where nothing has changed."""
        stamp = await self._store.value(OWNER, STAMP)
        if self.has_loaded and stamp == self._stamp:
            return
        async with self._loading:
            self._apply(await self.read())
            self._stamp = stamp

    async def poll(self) -> None:
        """While the store is away, the keys stay as they were."""
        with suppress(UnavailableError):
            await self.refresh()

    async def read(self) -> dict[str, StoredKey]:
        """Revoked keys too: they keep their names, and keep the gateway closed."""
        return msgspec.json.decode(await self._store.value(OWNER, KEYS) or b"{}", type=dict[str, StoredKey])

    async def create(
        self,
        name: str,
        settings: Mapping[str, Any],
        expires_at: datetime | float | None = None,
        *,
        reuse_name: bool = False,
    ) -> tuple[StoredKey, str]:
        """Returns the key and its secret, which is never to be had again."""
        if not _NAME.fullmatch(name):
            problem = (
                "name must be 1 to 128 letters and digits, which may have spaces and any of . _ @ + - between them."
            )
            raise BadRequestError(problem, param="name", code="invalid_value")
        if is_for_people(name):
            problem = f"The name {name!r} is kept for the issuer's people. Choose another."
            raise BadRequestError(problem, param="name", code="invalid_value")
        key = StoredKey(name=name, settings=dict(settings), expires_at=_in_the_future(expires_at))
        is_admin = key.with_secret("-").admin
        async with self._changing() as keys:
            if not (keys or self._keyring.configured or self._keyring.issuer or is_admin):
                problem = "The first key closes the gateway to everybody else, so it must be an admin's."
                raise BadRequestError(problem, param="admin", code="invalid_value")
            await self._check_name_is_free(name, keys.get(name), reuse_name)
            keys[name] = key
            return key, key.add_secret()

    async def change(self, name: str, changes: Mapping[str, Any]) -> StoredKey:
        """`changes` are settings, and `expires_at`."""
        async with self._changing() as keys:
            await self.refresh()  # another process may have just changed another admin's key
            key = self._changeable(keys, name)
            was_admin = key.is_working_admin
            settings = dict(changes)
            if "expires_at" in settings:
                key.expires_at = _in_utc(settings.pop("expires_at"))
            key.settings |= settings
            key.with_secret("-")
            if was_admin and not key.is_working_admin:
                self._require_another_admin(name)
            return key

    def _require_another_admin(self, name: str) -> None:
        if not self._keyring.has_admin(besides=name):
            problem = f"The key {name!r} is the only admin's, so this would lock everybody out. Make another first."
            raise ConflictError(problem, code="last_admin")

    async def rotate(self, name: str, overlap_seconds: float = 0) -> tuple[StoredKey, str]:
        """Earlier secrets, and their tokens, work for the overlap at most."""
        async with self._changing() as keys:
            key = self._changeable(keys, name)
            key.remember_secrets()
            now = time.time()
            fingerprints = [fingerprint_of(each.key) for each in key.credentials()]
            key.earlier = list(dict.fromkeys(fingerprints + key.earlier))[:_MOST_EARLIER]
            ends = [(each.digest, min(each.until or float("inf"), now + overlap_seconds)) for each in key.secrets]
            key.secrets = [Secret(digest, until) for digest, until in ends if until > now]
            return key, key.add_secret()

    async def revoke(self, name: str) -> StoredKey:
        async with self._changing() as keys:
            key = self._changeable(keys, name)
            key.remember_secrets()
            key.secrets = []
            key.earlier = []
            key.revoked_at = datetime.now(UTC)
            return key

    async def keep_withdrawals(self, later: Mapping[str, StoredKey]) -> None:
        """The store has been put back to an earlier time. A secret that was withdrawn since must not work again."""
        made_at = {key.created_at for key in later.values()}
        if not any(key.created_at in made_at for key in (await self.read()).values()):
            return  # they are another gateway's keys
        async with self._changing() as keys:
            for name in keys.keys() & later.keys():
                key = keys[name]
                since = later[name]
                if since.created_at == key.created_at:
                    key.secrets = since.secrets
                    key.revoked_at = since.revoked_at
                else:  # only a revoked key's name is given out again
                    key.secrets = []
                    key.revoked_at = since.created_at

    @asynccontextmanager
    async def _changing(self) -> AsyncIterator[dict[str, StoredKey]]:
        try:
            async with self._store.lease(OWNER, _LEASE_WAIT_SECONDS, even_when_full=True):
                keys = await self.read()
                yield keys
                change = Change(OWNER, even_when_full=True)  # a full store must not keep a key from being revoked
                change.put(KEYS, msgspec.json.encode(keys))
                change.put(STAMP, secrets.token_hex(8).encode())
                async with self._loading:
                    await self._store.commit(change)
                    self._apply(keys)
        except TimeoutError:
            raise UnavailableError("Another process is changing the keys. Try again.") from None

    def _apply(self, keys: Mapping[str, StoredKey]) -> None:
        credentials = {}
        for name, key in keys.items():
            try:
                credentials[name] = key.credentials()
            except GatewayError as error:  # a newer Toolway gave it a limit that this one could not hold it to
                log.warning("The key %r is refused, since its settings cannot be read: %s", name, error.message)
                credentials[name] = []
            if is_for_people(name) and credentials[name]:
                log.warning("The key %r is refused, since that name is kept for the issuer's people.", name)
                credentials[name] = []
        self._keyring.replace_live(credentials)
        self._keyring.withdrawn = {mark: name for name, key in keys.items() for mark in key.withdrawn}
        self.has_loaded = True

    def _changeable(self, keys: Mapping[str, StoredKey], name: str) -> StoredKey:
        key = keys.get(name)
        if key and not key.revoked_at:
            return key
        if name in self._keyring.configured:
            raise ConflictError(f"The key {name!r} is in the configuration. Change it there, and send SIGHUP.")
        raise NotFoundError(f"The key {name!r} has been revoked." if key else f"There is no key named {name[:128]!r}.")

    async def _check_name_is_free(self, name: str, earlier: StoredKey | None, reuse_name: bool) -> None:
        if name in self._keyring.configured or (earlier and not earlier.revoked_at):
            raise ConflictError(f"There is a key named {name!r} already.", param="name")
        if not reuse_name and (earlier or await SessionManager(self._store).has_any(name)):
            raise ConflictError(
                f"An earlier key was named {name!r}, and a new one would get its sessions, files and spend. "
                "Choose another name, or set reuse_name.",
                param="name",
            )


def _in_utc(moment: datetime | float | None) -> datetime | None:
    """A time with no zone is in UTC."""
    try:
        if isinstance(moment, datetime):
            return moment.replace(tzinfo=moment.tzinfo or UTC).astimezone(UTC)
        return None if moment is None else datetime.fromtimestamp(moment, UTC)
    except (ValueError, OverflowError, OSError):
        raise BadRequestError("expires_at is out of range.", param="expires_at", code="invalid_value") from None


def _in_the_future(moment: datetime | float | None) -> datetime | None:
    expiry = _in_utc(moment)
    if expiry and expiry <= datetime.now(UTC):
        raise BadRequestError("expires_at has passed already.", param="expires_at", code="invalid_value")
    return expiry
