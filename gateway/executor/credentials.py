"""Each user's own secrets for other systems. They are records in the store, encrypted with AES-GCM."""

import hashlib
import os
import re
import sys
from contextlib import suppress
from dataclasses import dataclass
from typing import NamedTuple

from gateway.common.redaction import SHORTEST
from gateway.common.secret_key import SecretKey
from gateway.errors import BadRequestError, NotFoundError
from gateway.store import Change, Record, Store, User
from gateway.store.users import digest_of
from gateway.tools.headers import CREDENTIAL_NAME
from gateway.toolspec import ToolError

MAX_CHARS = 16_384
MAX_PER_USER = 100

KIND = "credential"
LISTED = 0.0
"""The due time of every credential's record. It is how they are all found, whoever owns them."""

_PURPOSE = "credentials:1"
_NONCE_BYTES = 12
_SCHEME = re.compile(r"^(bearer|basic|token)\s+", re.IGNORECASE)


class _Opened(NamedTuple):
    value: str
    is_under_earlier_key: bool


@dataclass
class CredentialCensus:
    """How many credentials are stored, and how many of them need the operator."""

    total: int = 0
    under_earlier_key: int = 0
    unreadable: int = 0
    too_short: int = 0

    def count(self, opened: _Opened | None) -> None:
        self.total += 1
        if opened is None:
            self.unreadable += 1
        else:
            self.under_earlier_key += opened.is_under_earlier_key
            self.too_short += _is_too_short(opened.value)


class Credentials:
    """`key` is always the name of an API key. The same user under two keys is two users."""

    def __init__(self, store: Store, secret_key: SecretKey) -> None:
        self._store = store
        self.secret_key = secret_key

    async def put(self, key: str, user: str, name: str, value: str) -> None:
        value = value.strip()
        if not re.fullmatch(CREDENTIAL_NAME, name):
            raise BadRequestError("A credential's name has 1 to 64 letters, digits, _, . or -.", param="name")
        if len(value) > MAX_CHARS:
            raise BadRequestError(f"value must have at most {MAX_CHARS:,} characters.", param="value")
        if _is_too_short(value):
            raise BadRequestError(
                f"value must have at least {SHORTEST} characters, besides a scheme such as Bearer. A credential is "
                "masked wherever it appears in a result, and so short a one would match ordinary text.",
                param="value",
            )
        if len({name, *await self.names(key, user)}) > MAX_PER_USER:
            raise BadRequestError(f"A user can have {MAX_PER_USER} credentials. Delete one first.", param="name")
        await User(self._store, key, user).commit(self._sealed(_owner(key, user), name, value))

    async def get(self, key: str, user: str | None, name: str) -> str:
        """Raises `ToolError`, which says what is missing."""
        if not user:
            raise ToolError(f"The credential {name!r} is missing: it is a user's own, and the request names no user.")
        sealed, value = await self._read(_owner(key, user), name)
        if sealed is None:
            raise ToolError(
                f"The credential {name!r} is missing for the user {user!r}. "
                f"The application stores it with PUT /api/users/{{user}}/credentials/{name}."
            )
        if value is None:
            raise ToolError(f"The credential {name!r} was stored under another TOOLWAY_SECRET_KEY. Store it again.")
        return value

    async def delete(self, key: str, user: str, name: str) -> None:
        if name not in await self.names(key, user):
            raise NotFoundError(f"This user has no credential named {name[:64]!r}.", param="name")
        await self._store.commit(Change(_owner(key, user)).delete(f"{KIND}:{name}"))

    async def names(self, key: str, user: str) -> list[str]:
        return [_name_of(record) for record in await self._all(key, user) if "/" not in record.name]

    def vault(self, key: str, user: str) -> "UserVault":
        return UserVault(self, User(self._store, key, user))

    async def version(self, key: str, user: str) -> str:
        """Changes whenever one of the user's credentials or OAuth tokens does."""
        lasting = [record.value for record in await self._all(key, user) if record.expires is None]
        return hashlib.sha256(b"".join(lasting)).hexdigest()

    async def _read(self, owner: str, name: str) -> tuple[bytes | None, str | None]:
        """The record as it is stored, and its value if a secret key opens it."""
        sealed = await self._store.value(owner, f"{KIND}:{name}")
        opened = self._open(Record(owner, f"{KIND}:{name}", sealed)) if sealed else None
        return sealed, opened.value if opened else None

    async def _all(self, key: str, user: str) -> list[Record]:
        return [record async for record in self._store.records(_owner(key, user), "")]

    async def census(self) -> CredentialCensus:
        census = CredentialCensus()
        for record in await self._store.due(KIND, LISTED, sys.maxsize):
            census.count(self._open(record))
        return census

    async def reencrypt(self) -> CredentialCensus:
        """Put every credential that opens under the first secret key. Returns the counts as they were before."""
        census = CredentialCensus()
        for record in await self._store.due(KIND, LISTED, sys.maxsize):
            opened = self._open(record)
            census.count(opened)
            if opened and opened.is_under_earlier_key:  # one that has been changed meanwhile is left as it is
                change = self._sealed(record.owner, _name_of(record), opened.value, record.expires)
                await self._store.commit(change.expect(record.name, record.value))
        return census

    def _sealed(self, owner: str, name: str, value: str, expires: float | None = None) -> Change:
        """The owner and the name are authenticated too, so a value that is moved to another user does not decrypt."""
        from cryptography.hazmat.primitives.ciphers.aead import AESGCM

        nonce = os.urandom(_NONCE_BYTES)
        cipher = AESGCM(self.secret_key.keys_for(_PURPOSE)[0])
        sealed = cipher.encrypt(nonce, value.encode(), f"{owner}:{name}".encode())
        return Change(owner).put(f"{KIND}:{name}", nonce + sealed, due=LISTED, expires=expires)

    def _open(self, record: Record) -> _Opened | None:
        from cryptography.exceptions import InvalidTag
        from cryptography.hazmat.primitives.ciphers.aead import AESGCM

        address = f"{record.owner}:{_name_of(record)}".encode()
        for index, secret in enumerate(self.secret_key.keys_for(_PURPOSE)):
            with suppress(InvalidTag):
                value = AESGCM(secret).decrypt(record.value[:_NONCE_BYTES], record.value[_NONCE_BYTES:], address)
                return _Opened(value.decode(), is_under_earlier_key=index > 0)
        return None


class UserVault:
    """A `Vault`. The slash in its records' names keeps them apart from the credentials that the API reaches."""

    def __init__(self, credentials: Credentials, user: User) -> None:
        self._credentials = credentials
        self._user = user
        self._owner = home_of(user.digest)

    async def get(self, name: str) -> str | None:
        """One that is under a lost secret key is as good as none: its user signs in again."""
        _, value = await self._credentials._read(self._owner, name)
        return value

    async def swap(self, name: str, expected: str | None, value: str | None, expires: float | None = None) -> bool:
        while True:  # since it may only have been encrypted anew
            sealed, found = await self._credentials._read(self._owner, name)
            if found != expected:
                return False
            if value is None:
                change = Change(self._owner).delete(f"{KIND}:{name}")
            else:
                change = self._credentials._sealed(self._owner, name, value, expires)
            change.expect(f"{KIND}:{name}", sealed)
            # A refresh token may work only once, so its successor must be kept.
            change.even_when_full = sealed is not None
            writer = self._credentials._store if sealed else self._user
            if await writer.commit(change):
                return True


def _name_of(record: Record) -> str:
    return record.name.removeprefix(f"{KIND}:")


def _is_too_short(value: str) -> bool:
    """Another system may echo a token without its scheme."""
    return len(_SCHEME.sub("", value)) < SHORTEST


def _owner(key: str, user: str) -> str:
    return home_of(digest_of(key, user))


def home_of(digest: str) -> str:
    return f"{_PURPOSE}:{digest}"
