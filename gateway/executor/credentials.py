"""Each user's own secrets for other systems. They are records in the store, encrypted with AES-GCM."""

import hashlib
import os
import re
from contextlib import suppress

import msgspec

from gateway.common.secret_key import SecretKey
from gateway.errors import BadRequestError, NotFoundError
from gateway.store import Change, Record, Store
from gateway.tools.headers import CREDENTIAL_NAME
from gateway.toolspec import ToolError

MAX_CHARS = 16_384
MAX_PER_USER = 100

_PURPOSE = "credentials:1"
_NONCE_BYTES = 12


class Credentials:
    """`key` is always the name of an API key. The same user under two keys is two users."""

    def __init__(self, store: Store, secret_key: SecretKey) -> None:
        self._store = store
        self._secret_key = secret_key

    async def put(self, key: str, user: str, name: str, value: str) -> None:
        from cryptography.hazmat.primitives.ciphers.aead import AESGCM

        if not re.fullmatch(CREDENTIAL_NAME, name):
            raise BadRequestError("A credential's name has 1 to 64 letters, digits, _, . or -.", param="name")
        if not 0 < len(value := value.strip()) <= MAX_CHARS:
            raise BadRequestError(f"value must have 1 to {MAX_CHARS:,} characters.", param="value")
        if len({name, *await self.names(key, user)}) > MAX_PER_USER:
            raise BadRequestError(f"A user can have {MAX_PER_USER} credentials. Delete one first.", param="name")
        # The address is authenticated too, so a value that is moved to another user's record does not decrypt.
        address = _address(key, user, name)
        nonce = os.urandom(_NONCE_BYTES)
        sealed = AESGCM(self._secret_key.keys_for(_PURPOSE)[0]).encrypt(nonce, value.encode(), address.encode())
        await self._store.commit(Change(_owner(key, user)).put(name, nonce + sealed))

    async def get(self, key: str, user: str | None, name: str) -> str:
        """Raises `ToolError`, which says what is missing."""
        from cryptography.exceptions import InvalidTag
        from cryptography.hazmat.primitives.ciphers.aead import AESGCM

        if not user:
            raise ToolError(f"The credential {name!r} is missing: it is a user's own, and the request names no user.")
        address = _address(key, user, name)
        sealed = await self._store.value(_owner(key, user), name)
        if sealed is None:
            raise ToolError(
                f"The credential {name!r} is missing for the user {user!r}. "
                f"The application stores it with PUT /api/users/{{user}}/credentials/{name}."
            )
        for secret in self._secret_key.keys_for(_PURPOSE):
            with suppress(InvalidTag):
                return AESGCM(secret).decrypt(sealed[:_NONCE_BYTES], sealed[_NONCE_BYTES:], address.encode()).decode()
        raise ToolError(f"The credential {name!r} was stored under another TOOLWAY_SECRET_KEY. Store it again.")

    async def delete(self, key: str, user: str, name: str) -> None:
        if name not in await self.names(key, user):
            raise NotFoundError(f"This user has no credential named {name[:64]!r}.", param="name")
        await self._store.commit(Change(_owner(key, user)).delete(name))

    async def names(self, key: str, user: str) -> list[str]:
        return [record.name for record in await self._all(key, user)]

    async def version(self, key: str, user: str) -> str:
        """Changes whenever one of the user's credentials does."""
        return hashlib.sha256(b"".join(record.value for record in await self._all(key, user))).hexdigest()

    async def _all(self, key: str, user: str) -> list[Record]:
        return [record async for record in self._store.records(_owner(key, user), "")]


def _owner(key: str, user: str) -> str:
    return f"{_PURPOSE}:{hashlib.sha256(msgspec.json.encode([key, user])).hexdigest()[:32]}"


def _address(key: str, user: str, name: str) -> str:
    return f"{_owner(key, user)}:{name}"
