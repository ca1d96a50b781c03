"""Each user's own secrets for other systems. They are notes in the store, encrypted with AES-GCM."""

import hashlib
import os
import re
from contextlib import suppress
from dataclasses import dataclass
from typing import NamedTuple

import msgspec

from gateway.common.redaction import SHORTEST
from gateway.common.secret_key import SecretKey
from gateway.errors import BadRequestError, NotFoundError
from gateway.session import Store
from gateway.session.records import FOR_EVER
from gateway.session.stores import even_when_full
from gateway.tools.headers import CREDENTIAL_NAME
from gateway.toolspec import ToolError

MAX_CHARS = 16_384
MAX_PER_USER = 100

_PURPOSE = "credentials:1"
_NONCE_BYTES = 12
_SCHEME = re.compile(r"^(bearer|basic|token)\s+", re.IGNORECASE)


@dataclass
class Census:
    """How many credentials are stored, and how many of them need the operator."""

    total: int = 0
    under_earlier_key: int = 0
    unreadable: int = 0
    too_short: int = 0


class _Opened(NamedTuple):
    value: str
    is_under_earlier_key: bool


class Credentials:
    """`key` is always the name of an API key. The same user under two keys is two users.

    A write holds the credential's lease, so that `reencrypt` never brings back a value that was replaced or deleted.
    """

    def __init__(self, store: Store, secret_key: SecretKey) -> None:
        self._store = store
        self._secret_key = secret_key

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
        address = _address(key, user, name)
        async with self._store.lease(address):
            await self._write(address, value)

    async def get(self, key: str, user: str | None, name: str) -> str:
        """Raises `ToolError`, which says what is missing."""
        if not user:
            raise ToolError(f"The credential {name!r} is missing: it is a user's own, and the request names no user.")
        address = _address(key, user, name)
        if (note := await self._store.get_note(address)) is None:
            raise ToolError(
                f"The credential {name!r} is missing for the user {user!r}. "
                f"The application stores it with PUT /api/users/{{user}}/credentials/{name}."
            )
        opened = self._open(address, note)
        if opened is None:
            raise ToolError(f"The credential {name!r} was stored under another TOOLWAY_SECRET_KEY. Store it again.")
        return opened.value

    async def delete(self, key: str, user: str, name: str) -> None:
        if name not in await self.names(key, user):
            raise NotFoundError(f"This user has no credential named {name[:64]!r}.", param="name")
        address = _address(key, user, name)
        with even_when_full():
            async with self._store.lease(address):
                await self._store.delete_note(address)

    async def names(self, key: str, user: str) -> list[str]:
        return sorted(address.rpartition(":")[2] for address in await self._store.notes(_group(key, user)))

    async def version(self, key: str, user: str) -> str:
        """Changes whenever one of the user's credentials does."""
        notes = await self._store.notes(_group(key, user))
        return hashlib.sha256(b"".join(sorted(notes.values()))).hexdigest()

    async def census(self) -> Census:
        census = Census()
        for address in await self._store.note_names(f"{_PURPOSE}:"):
            await self._count(address, census)
        return census

    async def reencrypt(self) -> Census:
        """Put every credential that opens under the first secret key. Returns the counts as they were before."""
        census = Census()
        for address in await self._store.note_names(f"{_PURPOSE}:"):
            async with self._store.lease(address):
                opened = await self._count(address, census)
                if opened and opened.is_under_earlier_key:
                    await self._write(address, opened.value)
        return census

    async def _count(self, address: str, census: Census) -> _Opened | None:
        note = await self._store.get_note(address)
        if note is None:  # it has just been deleted
            return None
        census.total += 1
        opened = self._open(address, note)
        if opened is None:
            census.unreadable += 1
        else:
            census.under_earlier_key += opened.is_under_earlier_key
            census.too_short += _is_too_short(opened.value)
        return opened

    async def _write(self, address: str, value: str) -> None:
        """The address is authenticated too, so a value that is moved to another user's note does not decrypt."""
        from cryptography.hazmat.primitives.ciphers.aead import AESGCM

        nonce = os.urandom(_NONCE_BYTES)
        sealed = AESGCM(self._secret_key.keys_for(_PURPOSE)[0]).encrypt(nonce, value.encode(), address.encode())
        await self._store.put_note(address, nonce + sealed, FOR_EVER, group=address.rpartition(":")[0])

    def _open(self, address: str, note: bytes) -> _Opened | None:
        from cryptography.exceptions import InvalidTag
        from cryptography.hazmat.primitives.ciphers.aead import AESGCM

        for index, secret in enumerate(self._secret_key.keys_for(_PURPOSE)):
            with suppress(InvalidTag):
                value = AESGCM(secret).decrypt(note[:_NONCE_BYTES], note[_NONCE_BYTES:], address.encode())
                return _Opened(value.decode(), is_under_earlier_key=index > 0)
        return None


def _is_too_short(value: str) -> bool:
    """Another system may echo a token without its scheme."""
    return len(_SCHEME.sub("", value)) < SHORTEST


def _group(key: str, user: str) -> str:
    return f"{_PURPOSE}:{hashlib.sha256(msgspec.json.encode([key, user])).hexdigest()[:32]}"


def _address(key: str, user: str, name: str) -> str:
    return f"{_group(key, user)}:{name}"
