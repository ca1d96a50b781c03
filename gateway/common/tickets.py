"""A ticket: bytes that a browser carries for us, in a link or a cookie, and can neither read nor change."""

import base64
import time
from collections.abc import Sequence
from typing import NamedTuple


class Unsealed(NamedTuple):
    contents: bytes
    age: float
    """Seconds since it was sealed."""


def seal(key: bytes, contents: bytes) -> str:
    """The key has 32 bytes, and serves no other kind of ticket."""
    from cryptography.fernet import Fernet

    return Fernet(base64.urlsafe_b64encode(key)).encrypt(contents).decode()


def unseal(keys: Sequence[bytes], ticket: str) -> Unsealed | None:
    """None unless one of the keys sealed it. Base64 can spell a ticket in many ways, so know it by its contents."""
    from cryptography.fernet import Fernet, InvalidToken, MultiFernet

    cipher = MultiFernet(Fernet(base64.urlsafe_b64encode(key)) for key in keys)
    try:
        return Unsealed(cipher.decrypt(ticket), time.time() - cipher.extract_timestamp(ticket))
    except (InvalidToken, ValueError):
        return None
