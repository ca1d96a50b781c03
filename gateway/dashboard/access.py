"""Who may use the dashboard: the holder of an admin key, or a browser that has signed in with one."""

import hashlib
import hmac
import secrets
import time
from collections.abc import Mapping
from typing import Any, NamedTuple

from gateway.common import tickets
from gateway.config import KeySettings
from gateway.errors import AuthenticationError, ForbiddenError
from gateway.identity import Keyring, Principal
from gateway.store import Change, Store

OWNER = "dashboard"
COOKIE = "toolway_dashboard"
LIFETIME_SECONDS = 12 * 3600
SCRIPT_HEADER = "x-toolway-dashboard"
"""Our scripts send it with every change. No form can, and another site's script cannot send it with our cookie."""


class _SignIn(NamedTuple):
    key: KeySettings
    nonce: bytes


async def new_ticket(key: KeySettings, keyring: Keyring, store: Store) -> str:
    """The cookie's value. The key's secret seals it, so any replica can check it, and it ends with the key.

    A live key has only its digest to seal with, which whoever reads the store knows. So its tickets are noted too.
    """
    nonce = secrets.token_bytes(16)
    if key.name not in keyring.configured:
        await store.commit(_noting("signed-in", nonce))
    return f"{key.name.encode().hex()}.{tickets.seal(_sealing_key(key), nonce)}"


async def holder_of(ticket: str, keyring: Keyring, store: Store) -> KeySettings | None:
    sign_in = _sign_in_of(ticket, keyring)
    if sign_in is None:
        return None
    key, nonce = sign_in
    signed_in, signed_out = await store.get(OWNER, _name("signed-in", nonce), _name("signed-out", nonce))
    if signed_out or not (signed_in or key.name in keyring.configured):
        return None
    return key


async def revoke(ticket: str, keyring: Keyring, store: Store) -> None:
    """End every copy of a ticket, on every replica. Anybody may ask, so only a real ticket is noted."""
    if sign_in := _sign_in_of(ticket, keyring):
        await store.commit(_noting("signed-out", sign_in.nonce, even_when_full=True))


def _noting(kind: str, nonce: bytes, *, even_when_full: bool = False) -> Change:
    change = Change(OWNER, even_when_full=even_when_full)
    return change.put(_name(kind, nonce), b"1", expires=time.time() + LIFETIME_SECONDS)


def _name(kind: str, nonce: bytes) -> str:
    return f"{kind}:2:{hashlib.sha256(nonce).hexdigest()}"


def _sign_in_of(ticket: str, keyring: Keyring) -> _SignIn | None:
    """None for a ticket that is forged or has expired."""
    name_in_hex, _, sealed = ticket.partition(".")
    try:
        name = bytes.fromhex(name_in_hex).decode()
    except ValueError:
        return None
    for key in keyring.versions(name):
        unsealed = tickets.unseal([_sealing_key(key)], sealed)
        if unsealed and unsealed.age < LIFETIME_SECONDS:
            return _SignIn(key, unsealed.contents)
    return None


def _sealing_key(key: KeySettings) -> bytes:
    return hmac.digest(key.key.encode(), b"dashboard:2", "sha256")


async def admit(request: Any, _: object) -> None:
    """The guard of every route but the sign-in form and the static files."""
    access, headers = request.services.access, request.plain_headers
    changes = request.method not in ("GET", "HEAD")
    if changes:
        require_same_origin(headers)
    # A proxy in front may use Basic authentication of its own, which is no key of ours.
    if access.keyring.open or headers.get("authorization", "").lower().startswith("bearer"):
        principal = await access.authenticate(headers)
    elif key := await holder_of(request.cookies.get(COOKIE, ""), access.keyring, request.services.store):
        principal = Principal(key)
        if changes and SCRIPT_HEADER not in headers:
            raise _cross_site()
        if changes:  # an open page polls, and must not use up the key's requests
            await access.meter.count_request(key)
    else:
        raise AuthenticationError(
            "Sign in with an admin key.", code="signed_out", headers={"www-authenticate": "Bearer"}
        )
    request.activity.key = principal.key.name
    principal.require_admin()
    request.scope["auth"] = principal


def require_same_origin(headers: Mapping[str, str]) -> None:
    """SameSite is not enough: another port or subdomain is the same site. Programs send neither header."""
    if site := headers.get("sec-fetch-site"):
        if site != "same-origin":
            raise _cross_site()
    elif "origin" in headers:
        hosts = (headers.get("host", "").lower(), headers.get("x-forwarded-host", headers.get("host", "")).lower())
        if headers["origin"].lower().partition("://")[2] not in hosts:
            raise _cross_site()


def _cross_site() -> ForbiddenError:
    return ForbiddenError("This request did not come from the dashboard's own pages.", code="cross_site")
