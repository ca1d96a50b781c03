"""Who may use the dashboard: the holder of a key or of the issuer's token, or a browser that has signed in."""

import hashlib
import hmac
import secrets
import time
from collections.abc import Awaitable, Callable, Mapping
from typing import Any, NamedTuple

import msgspec

from gateway.api.request import ApiRequest
from gateway.common import tickets
from gateway.config import PEOPLE_KEY, KeySettings
from gateway.dashboard.menu import Right, not_theirs
from gateway.errors import AuthenticationError, ForbiddenError
from gateway.identity import Keyring, Person, Principal
from gateway.store import Change, Store, User
from gateway.store.users import caller_home

OWNER = "dashboard"
COOKIE = "toolway_dashboard"
LIFETIME_SECONDS = 12 * 3600
SCRIPT_HEADER = "x-toolway-dashboard"
"""Our scripts send it with every change. No form can, and another site's script cannot send it with our cookie."""

_OF_A_PERSON = "person."


class _PersonsSignIn(msgspec.Struct):
    issuer: str
    user: str
    groups: tuple[str, ...]
    until: float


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


async def _key_with(ticket: str, keyring: Keyring, store: Store) -> Principal | None:
    sign_in = _sign_in_of(ticket, keyring)
    if sign_in is None:
        return None
    key, nonce = sign_in
    is_noted, signed_out = await store.get(OWNER, _name("signed-in", nonce), _name("signed-out", nonce))
    if signed_out or not (is_noted or key.name in keyring.configured):
        return None
    return Principal.of(key)


async def new_persons_ticket(person: Person, seconds: float, store: Store) -> str:
    """It leads to a record of the person's own, so it ends when they are erased. Only its hash is stored."""
    user = User(store, PEOPLE_KEY, person.user)
    ticket = f"{_OF_A_PERSON}{user.digest}.{secrets.token_urlsafe(32)}"
    sign_in = _PersonsSignIn(person.key, person.user, person.groups, time.time() + seconds)
    home, name = _record_of(ticket)
    await user.commit(Change(home).put(name, msgspec.json.encode(sign_in), expires=sign_in.until))
    return ticket


async def _person_with(ticket: str, keyring: Keyring, store: Store) -> Principal | None:
    stored = await store.value(*_record_of(ticket))
    if stored is None:
        return None
    sign_in = msgspec.json.decode(stored, type=_PersonsSignIn)
    if sign_in.issuer != keyring.issuer or sign_in.until <= time.time():
        return None
    principal = Principal.of(keyring.require_person(sign_in.user, sign_in.groups))
    principal.expires_at = sign_in.until
    return principal


def _record_of(ticket: str) -> tuple[str, str]:
    """An owner and a name."""
    digest = "".join(filter(str.isalnum, ticket.split(".")[1]))[:32]
    return caller_home(digest), f"dashboard:1:{hashlib.sha256(ticket.encode()).hexdigest()}"


async def revoke(ticket: str, keyring: Keyring, store: Store) -> None:
    """End every copy of a ticket, on every replica. Anybody may ask, so only a real ticket is noted."""
    if ticket.startswith(_OF_A_PERSON):
        home, name = _record_of(ticket)
        if await store.value(home, name):
            await store.commit(Change(home, even_when_full=True).delete(name))
    elif sign_in := _sign_in_of(ticket, keyring):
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


async def signed_in(request: ApiRequest) -> Principal:
    """Who this browser has signed in as. It sends the cookie only to paths under /dashboard."""
    ticket = request.cookies.get(COOKIE, "")
    keyring = request.services.access.keyring
    find = _person_with if ticket.startswith(_OF_A_PERSON) else _key_with
    principal = await find(ticket, keyring, request.services.store)
    if principal is None:
        raise AuthenticationError("Sign in first.", code="signed_out", headers={"www-authenticate": "Bearer"})
    return principal


def admitting(right: Right) -> Callable[[Any, object], Awaitable[None]]:
    """The guard of every route but signing in and the static files."""

    async def guard(request: Any, _: object) -> None:
        principal = await _visitor(request)
        request.activity.key = principal.key.name
        request.activity.user = principal.user
        request.scope["auth"] = principal
        if not right(principal):
            raise not_theirs(principal, "this part of the dashboard")

    return guard


async def _visitor(request: ApiRequest) -> Principal:
    access = request.services.access
    headers = request.plain_headers
    changes = request.method not in ("GET", "HEAD")
    if changes:
        require_same_origin(headers)
    # A proxy in front may use Basic authentication of its own, which is no key of ours.
    if access.keyring.open or headers.get("authorization", "").lower().startswith("bearer"):
        return await access.authenticate(headers)
    principal = await signed_in(request)
    if changes:
        if SCRIPT_HEADER not in headers:
            raise _cross_site()
        # Only these count, since an open page polls, and must not use up the key's requests.
        await access.meter.count_request(principal.key)
    return principal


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
