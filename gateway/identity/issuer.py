"""The company's OpenID Connect issuer: where its endpoints and keys are, and whether a token is its own."""

import asyncio
import logging
import time
from collections.abc import Mapping
from contextlib import suppress
from dataclasses import dataclass
from typing import Any, TypeVar

import httpx
import jwt
import msgspec
from msgspec import Struct

from gateway.config import IdentitySettings
from gateway.config.people import check_private_url
from gateway.errors import AuthenticationError, UnavailableError
from gateway.identity.people import Claims

log = logging.getLogger("toolway")

Document = TypeVar("Document")

REFRESH_SECONDS = 300
"""A key that the issuer has withdrawn works for this long at most, unless the issuer is away."""

_ALGORITHMS = {
    "RSA": ("RS256", "RS384", "RS512", "PS256", "PS384", "PS512"),
    "EC": ("ES256", "ES384", "ES512"),
    "OKP": ("EdDSA",),
}
"""By the type of key. None has a shared secret, so nothing that the issuer publishes can sign a token."""
_FETCH_SECONDS = 5
_CLOCK_SKEW_SECONDS = 60
_MOST_BYTES = 1 << 20
_MOST_USER_CHARS = 256


class Endpoints(Struct):
    """The issuer's discovery document."""

    issuer: str
    jwks_uri: str
    authorization_endpoint: str | None = None
    token_endpoint: str | None = None
    userinfo_endpoint: str | None = None
    scopes_supported: list[str] = []
    token_endpoint_auth_methods_supported: list[str] = []


class _KeySet(Struct):
    keys: list[dict[str, Any]]


@dataclass
class _Allowance:
    """Of fetches that a stranger can cause."""

    at_once: int
    seconds_each: float
    paid_at: float = 0
    """When those so far will have been paid for."""

    def take(self) -> bool:
        now = time.monotonic()
        paid_at = max(self.paid_at, now) + self.seconds_each
        if paid_at > now + self.at_once * self.seconds_each:
            return False
        self.paid_at = paid_at
        return True


class Issuer:
    def __init__(self, settings: IdentitySettings) -> None:
        self.settings = settings
        self.keys: list[jwt.PyJWK] = []
        """One for each algorithm that a published key may be used with. The list is replaced when they change."""
        self._published: list[dict[str, Any]] = []
        self._endpoints: Endpoints | None = None
        self._problem: str | None = None
        """Why the latest fetch failed."""
        self._fetching: asyncio.Task[None] | None = None
        self._for_unknown_keys = _Allowance(at_once=3, seconds_each=5)
        self._for_sign_ins = _Allowance(at_once=10, seconds_each=1)
        self._http = httpx.AsyncClient(timeout=_FETCH_SECONDS)

    async def close(self) -> None:
        if self._fetching:
            self._fetching.cancel()
            await asyncio.wait([self._fetching])
        await self._http.aclose()

    # Tokens

    async def claims_in(self, token: str) -> Claims:
        """Of a token that a client sends in place of a key."""
        return self.read(await self.verify(token, self.settings.audience))

    async def verify(self, token: str, audience: str) -> dict[str, Any]:
        try:
            header = jwt.get_unverified_header(token)
            if not any(header.get("alg") in each for each in _ALGORITHMS.values()):
                raise invalid_token("It is not signed with a public-key algorithm.")
            payload = self._decode(token, header, audience)
            if payload is None:
                await self._refresh_within(self._for_unknown_keys)
                payload = self._decode(token, header, audience)
        except jwt.PyJWTError as error:
            raise invalid_token(self._reason(error, audience)) from None
        if payload is None:
            is_of_known_key = any(key.key_id == header.get("kid") for key in self.keys)
            if self._problem and not is_of_known_key:
                raise self._away(self._problem)
            raise invalid_token("None of the issuer's keys signed it.")
        if float(payload["exp"]) <= time.time():  # the allowance for clocks is only for a token that is too new
            raise invalid_token("It has expired.")
        return payload

    def read(self, payload: Mapping[str, Any]) -> Claims:
        claim = self.settings.user_claim
        user = claim_at(payload, claim)
        if type(user) is int:
            user = str(user)
        if not (isinstance(user, str) and user.strip() and user.isprintable() and len(user) <= _MOST_USER_CHARS):
            raise invalid_token(f"It names nobody in the claim {claim!r} (identity.user_claim).")
        if claim == "email" and payload.get("email_verified") in (False, "false"):
            raise invalid_token("The issuer has not verified its e-mail address.")
        groups = claim_at(payload, self.settings.groups_claim)
        if not isinstance(groups, list):
            groups = [groups]
        names = tuple(group for group in groups if isinstance(group, str) and group.isprintable())
        return Claims(user, names, float(payload["exp"]))

    def _decode(self, token: str, header: Mapping[str, Any], audience: str) -> dict[str, Any] | None:
        """None if no key that is known signed it."""
        for key in self.keys:
            if key.algorithm_name == header["alg"] and header.get("kid") in (None, key.key_id):
                with suppress(jwt.InvalidSignatureError):
                    return jwt.decode(
                        token,
                        key,
                        algorithms=[key.algorithm_name],
                        audience=audience,
                        issuer=[self.settings.issuer],
                        leeway=_CLOCK_SKEW_SECONDS,
                        options={"require": ["exp", "iss", "aud"], "verify_sub": False},
                    )
        return None

    def _reason(self, error: jwt.PyJWTError, audience: str) -> str:
        """In our own words, since the library's may quote the token."""
        if isinstance(error, jwt.MissingRequiredClaimError):
            return f"It has no claim {error.claim!r}."
        reasons: dict[type, str] = {
            jwt.ExpiredSignatureError: "It has expired.",
            jwt.ImmatureSignatureError: "Its time has not begun.",
            jwt.InvalidAudienceError: f"Its audience is not {audience!r}.",
            jwt.InvalidIssuerError: f"Its issuer is not {self.settings.issuer}.",
        }
        return reasons.get(type(error), "It is not a well-formed JWT.")

    # The issuer's own documents

    async def endpoints(self) -> Endpoints:
        """For a sign-in. It asks the issuer, so that nobody's browser is sent to one that is away."""
        await self._refresh_within(self._for_sign_ins)
        if self._problem or self._endpoints is None:
            raise self._away(self._problem or "It has not answered yet.")
        return self._endpoints

    async def refresh(self) -> None:
        """Read the keys again. Callers at the same time share one fetch, and a failure leaves the keys as they were."""
        if self._fetching is None or self._fetching.done():
            self._fetching = asyncio.create_task(self._fetch())
        await asyncio.shield(self._fetching)

    async def request(self, method: str, url: str, **options: Any) -> tuple[int, bytes]:
        """The status and the body of the issuer's answer."""
        try:
            return await self._request(method, url, **options)
        except _FetchError as error:
            raise self._away(str(error)) from None

    async def _refresh_within(self, allowance: _Allowance) -> None:
        is_under_way = self._fetching is not None and not self._fetching.done()
        if is_under_way or allowance.take():
            await self.refresh()

    async def _fetch(self) -> None:
        try:
            endpoints = await self._discover()
            published = (await self._document(endpoints.jwks_uri, _KeySet)).keys
            if published != self._published:
                self.keys = await asyncio.to_thread(_signing_keys, published)
                self._published = published
        except _FetchError as error:
            if self._problem != str(error):
                log.warning("%s", self._away(str(error)).message)
            self._problem = str(error)
        else:
            self._endpoints = endpoints
            self._problem = None

    async def _discover(self) -> Endpoints:
        issuer = self.settings.issuer
        found = await self._document(f"{issuer.rstrip('/')}/.well-known/openid-configuration", Endpoints)
        if found.issuer != issuer:
            raise _FetchError(f"It calls itself {found.issuer[:200]!r}, and identity.issuer must be the same.")
        for name in ("jwks_uri", "authorization_endpoint", "token_endpoint", "userinfo_endpoint"):
            url = getattr(found, name)
            try:
                if url is not None:
                    check_private_url(name, url)
            except ValueError as error:
                raise _FetchError(f"Its {error}.") from None
        return found

    async def _document(self, url: str, kind: type[Document]) -> Document:
        status, body = await self._request("GET", url)
        if status != 200:
            raise _FetchError(f"{url} answered {status}.")
        try:
            return msgspec.json.decode(body, type=kind)
        except (ValueError, RecursionError) as error:
            raise _FetchError(f"{url} is not what OpenID Connect describes: {error}.") from None

    async def _request(self, method: str, url: str, **options: Any) -> tuple[int, bytes]:
        body = b""
        try:
            async with asyncio.timeout(_FETCH_SECONDS), self._http.stream(method, url, **options) as response:
                async for chunk in response.aiter_bytes():
                    body += chunk
                    if len(body) > _MOST_BYTES:
                        raise _FetchError(f"{url} sent more than {_MOST_BYTES} bytes.")
        except (TimeoutError, httpx.TimeoutException):
            raise _FetchError(f"{url} did not answer within {_FETCH_SECONDS} s.") from None
        except (httpx.HTTPError, httpx.InvalidURL) as error:
            raise _FetchError(f"{url} could not be reached: {str(error) or type(error).__name__}.") from None
        if response.status_code >= 500:
            raise _FetchError(f"{url} answered {response.status_code}.")
        return response.status_code, body

    def _away(self, problem: str) -> UnavailableError:
        message = f"The issuer {self.settings.issuer} is not available. {problem}"
        return UnavailableError(message, code="issuer_unavailable", headers={"retry-after": "5"})


class _FetchError(Exception):
    pass


def invalid_token(reason: str) -> AuthenticationError:
    headers = {"www-authenticate": 'Bearer error="invalid_token"'}
    return AuthenticationError(f"The token is not valid. {reason}", headers=headers)


def claim_at(payload: Mapping[str, Any], path: str) -> Any:
    """A name may have dots of its own, as Auth0's URLs do."""
    if path in payload:
        return payload[path]
    for name, value in payload.items():
        if isinstance(value, dict) and path.startswith(f"{name}."):
            return claim_at(value, path.removeprefix(f"{name}."))
    return None


def _signing_keys(published: list[dict[str, Any]]) -> list[jwt.PyJWK]:
    """A key that cannot be read, is too short or is not for signing is left out."""
    keys = []
    for each in published:
        if each.get("use", "sig") != "sig":
            continue
        for algorithm in _ALGORITHMS.get(str(each.get("kty")), ()):
            if each.get("alg", algorithm) == algorithm:
                with suppress(jwt.PyJWTError, ValueError, TypeError, KeyError):
                    key = jwt.PyJWK(each, algorithm)
                    if key.Algorithm.check_key_length(key.Algorithm.prepare_key(key.key)) is None:
                        keys.append(key)
    return keys
