"""Links that a browser can open, since a signature stands in for a key: to a workspace's file, or with a ticket."""

import base64
import hmac
import time
from collections.abc import Callable
from contextvars import ContextVar
from pathlib import Path
from typing import TYPE_CHECKING
from urllib.parse import quote, urlencode

import msgspec

from gateway.common.secret_key import SecretKey
from gateway.errors import ForbiddenError, NotFoundError
from gateway.executor.holders import Holder
from gateway.identity import Access, Policy

if TYPE_CHECKING:
    from cryptography.fernet import MultiFernet

_FILES = "/files"
_NOT_VALID = "This link is not valid. It may have been cut short or changed."

own_url: ContextVar[Callable[[], str]] = ContextVar("own_url", default=str)
"""Gives the gateway's address as the present request has it. Outside a request it is empty."""


class Links:
    def __init__(self, key: SecretKey, workspaces: Path, seconds: float, public_url: str | None) -> None:
        self._key = key
        self._workspaces = workspaces
        self._seconds = seconds
        self._public_url = public_url

    def url(self, policy: Policy, path: str) -> str | None:
        """None for a workspace that is a folder of the user's own, as on the command line."""
        workspace = policy.workspace
        if workspace.parent.parent != self._workspaces:
            return None
        address = f"{workspace.parent.name}/{workspace.name}/{path}"
        expires = str(round(time.time() + self._seconds))
        holder = self._cipher(_FILES).encrypt(msgspec.json.encode(Holder.of(policy))).decode()
        signature = self._signatures(address, holder, expires)[0]
        query = urlencode({"holder": holder, "expires": expires, "signature": signature})
        return f"{self._base()}{_FILES}/{quote(address)}?{query}"

    async def follow(self, access: Access, address: str, holder: str, expires: str, signature: str) -> tuple[Path, str]:
        """The workspace and the path that a link leads to."""
        valid = self._signatures(address, holder, expires)
        if not any(hmac.compare_digest(signature.encode(), each.encode()) for each in valid):
            raise ForbiddenError(_NOT_VALID)
        _check_expiry(int(expires))
        given_to = msgspec.json.decode(self._cipher(_FILES).decrypt(holder), type=Holder)
        if await given_to.has_lost_session(access, given_to.key(access)):
            raise NotFoundError("The file of this link has been deleted, with its session or its response.")
        kind, folder, path = address.split("/", 2)
        return self._workspaces / kind / folder, path

    def sealed_url(self, route: str, ticket: bytes) -> str:
        """A link to the route, with a ticket that its holder can neither read nor change."""
        return f"{self._base()}{route}?ticket={quote(self._cipher(route).encrypt(ticket))}"

    def unseal(self, route: str, sealed: str) -> bytes:
        from cryptography.fernet import InvalidToken

        cipher = self._cipher(route)
        try:
            _check_expiry(cipher.extract_timestamp(sealed) + self._seconds)
            return cipher.decrypt(sealed)
        except (InvalidToken, ValueError):
            raise ForbiddenError(_NOT_VALID) from None

    def _cipher(self, route: str) -> "MultiFernet":
        from cryptography.fernet import Fernet, MultiFernet

        return MultiFernet(Fernet(base64.urlsafe_b64encode(key)) for key in self._key.keys_for(f"tickets:2:{route}"))

    def _base(self) -> str:
        return (self._public_url or own_url.get()()).rstrip("/")

    def _signatures(self, address: str, holder: str, expires: str) -> list[str]:
        signed = f"{quote(expires)}:{quote(holder)}:{address}".encode()
        return [hmac.digest(key, signed, "sha256").hex()[:32] for key in self._key.keys_for("links:2")]


def _check_expiry(expires: float) -> None:
    if expires < time.time():
        raise ForbiddenError("This link has expired (limits.link_seconds).", code="link_expired")
