"""What `toolway check` says of the issuer, and of one of its tokens."""

from collections.abc import AsyncIterator, Iterator
from contextlib import AsyncExitStack
from datetime import UTC, datetime

from gateway.cli.probes import Finding, problem
from gateway.cli.text import counted
from gateway.config import Config
from gateway.errors import GatewayError
from gateway.identity import Keyring, Person
from gateway.identity.issuer import Endpoints, Issuer
from gateway.identity.people import LIMITS, LISTS, Claims


async def findings(config: Config, token: str | None) -> AsyncIterator[Finding]:
    if config.identity is None:
        yield problem("Token", "there is no issuer to check it with", "Set identity in toolway.yaml.")
        return
    async with AsyncExitStack() as stack:
        issuer = Issuer(config.identity)
        stack.push_async_callback(issuer.close)
        try:
            endpoints = await issuer.endpoints()
        except GatewayError as error:
            yield problem("Issuer", error.message, "Check identity.issuer. It must be the same as `iss` in a token.")
            return
        for finding in _issuer(config, issuer, endpoints):
            yield finding
        if token is None:
            return
        try:
            claims = await issuer.claims_in(token)
        except GatewayError as error:
            yield problem("Token", error.message, _claimed(token))
            return
    for finding in _person(config, claims):
        yield finding


def _issuer(config: Config, issuer: Issuer, endpoints: Endpoints) -> Iterator[Finding]:
    if issuer.keys:
        count = len({key.key_id for key in issuer.keys})
        yield Finding("Issuer", f"{endpoints.issuer} has {counted(count, 'signing key')}")
    else:
        yield problem("Issuer", f"{endpoints.jwks_uri} has no usable key", "It must sign with RSA, ECDSA or EdDSA.")
    if config.roles:
        yield Finding("Roles", ", ".join(config.roles))
    else:
        yield problem("Roles", "none, so every person gets 403", "Add one under roles.")
    if issuer.settings.client_id is None:
        return
    if endpoints.authorization_endpoint and endpoints.token_endpoint:
        base = (config.public_url or "THE_GATEWAY").rstrip("/")
        yield Finding("Dashboard sign-in", f"the issuer must allow the redirect URI {base}/dashboard/callback")
    else:
        yield problem("Dashboard sign-in", "the issuer offers none by authorization code", "Remove identity.client_id.")


def _person(config: Config, claims: Claims) -> Iterator[Finding]:
    assert config.identity
    until = datetime.fromtimestamp(min(claims.expires_at, 2**37), UTC)
    yield Finding("Token", f"is {claims.user}'s, until {until:%Y-%m-%d %H:%M:%S} UTC")
    yield Finding("Their groups", ", ".join(claims.groups) or f"none in the claim {config.identity.groups_claim}")
    person = Keyring.of(config).person(claims.user, claims.groups)
    if person is None:
        advice = "Add one of their groups to a role, or check identity.groups_claim."
        yield problem("Their roles", "none, so they get 403", advice)
        return
    yield Finding("Their roles", ", ".join(person.roles))
    for name in LISTS:
        yield Finding(f"Their {name}", ", ".join(getattr(person, name)) or "none")
    limits = [f"{name}={getattr(person, name):.15g}" for name in LIMITS if getattr(person, name)]
    yield Finding("Their limits", " ".join(limits) or "none")
    yield Finding("Their rights", ", ".join(_rights(person)) or "none")


def _rights(person: Person) -> list[str]:
    rights = [name for name in ("admin", "auditor", "approver") if getattr(person, name) is True]
    if isinstance(person.approver, list):
        rights.append(f"approver of {', '.join(person.approver)}")
    return rights


def _claimed(token: str) -> str:
    """What a refused token says of itself, which mostly shows the setting that is wrong."""
    import jwt

    try:
        payload = jwt.decode(token, options={"verify_signature": False})
    except jwt.PyJWTError:
        return "An opaque token cannot be checked. Have the issuer give JWTs for identity.audience."
    return f"It says iss={payload.get('iss')!r} and aud={payload.get('aud')!r}, and has {', '.join(payload)}."
