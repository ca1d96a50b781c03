"""Signing a person in through their browser: OpenID Connect's authorization code, with PKCE."""

import hashlib
import hmac
import secrets
from contextlib import suppress
from typing import Any
from urllib.parse import quote_plus

import httpx
import msgspec
from msgspec import Struct

from gateway.errors import AuthenticationError
from gateway.identity.issuer import Endpoints, Issuer, claim_at, invalid_token
from gateway.identity.keys import url_safe
from gateway.identity.people import Claims
from gateway.identity.tokens import is_jwt

_USUAL_SCOPES = ("profile", "email", "groups")


class _Tokens(Struct):
    id_token: str | None = None
    access_token: str | None = None
    error: str | None = None


class CodeFlow:
    """One sign-in. Its state, nonce and verifier all come from a `secret` that only the browser keeps, so nothing is
    stored for a stranger, and any replica can finish it."""

    def __init__(self, issuer: Issuer, redirect_uri: str, secret: str | None = None) -> None:
        self.secret = secret or secrets.token_urlsafe(32)
        self._issuer = issuer
        self._redirect_uri = redirect_uri
        self._client_id = issuer.settings.client_id or ""

    async def begin(self) -> str:
        """Where to send the browser."""
        endpoints = await self._issuer.endpoints()
        scopes = self._issuer.settings.scopes
        if scopes is None:
            scopes = [scope for scope in _USUAL_SCOPES if scope in endpoints.scopes_supported]
        query = {
            "response_type": "code",
            "client_id": self._client_id,
            "redirect_uri": self._redirect_uri,
            "scope": " ".join(dict.fromkeys(["openid", *scopes])),
            "state": self._derived("state"),
            "nonce": self._derived("nonce"),
            "code_challenge": url_safe(hashlib.sha256(self._derived("verifier").encode()).digest()),
            "code_challenge_method": "S256",
        }
        return str(httpx.URL(_required(endpoints.authorization_endpoint)).copy_merge_params(query))

    def is_answered_by(self, state: str) -> bool:
        return hmac.compare_digest(state.encode(), self._derived("state").encode())

    async def finish(self, code: str) -> Claims:
        endpoints = await self._issuer.endpoints()
        tokens = await self._redeem(endpoints, code)
        payload = await self._issuer.verify(tokens.id_token or "", self._client_id)
        if payload.get("nonce") != self._derived("nonce") or payload.get("azp", self._client_id) != self._client_id:
            raise invalid_token("It was made for another sign-in.")
        # Issuers differ in where they put a person's groups.
        access_token = tokens.access_token or ""
        if self._lacks_a_claim(payload) and is_jwt(access_token):
            with suppress(AuthenticationError):
                payload = _completed(payload, await self._issuer.verify(access_token, self._issuer.settings.audience))
        if self._lacks_a_claim(payload) and access_token and endpoints.userinfo_endpoint:
            payload = _completed(payload, await self._user_info(endpoints.userinfo_endpoint, access_token))
        return self._issuer.read(payload)

    async def _redeem(self, endpoints: Endpoints, code: str) -> _Tokens:
        form = {
            "grant_type": "authorization_code",
            "code": code,
            "redirect_uri": self._redirect_uri,
            "code_verifier": self._derived("verifier"),
        }
        secret = self._issuer.settings.client_secret
        methods = endpoints.token_endpoint_auth_methods_supported
        auth = None
        if secret is None:
            form["client_id"] = self._client_id
        elif methods and "client_secret_basic" not in methods:
            form |= {"client_id": self._client_id, "client_secret": secret}
        else:
            auth = (quote_plus(self._client_id), quote_plus(secret))
        status, body = await self._issuer.request("POST", _required(endpoints.token_endpoint), data=form, auth=auth)
        tokens = _Tokens()
        with suppress(ValueError):
            tokens = msgspec.json.decode(body, type=_Tokens)
        if status != 200 or not tokens.id_token:
            raise refused(tokens.error or f"status {status}, with no ID token")
        return tokens

    async def _user_info(self, url: str, access_token: str) -> dict[str, Any]:
        status, body = await self._issuer.request("GET", url, headers={"authorization": f"Bearer {access_token}"})
        if status == 200:
            with suppress(ValueError):
                return msgspec.json.decode(body, type=dict[str, Any])
        return {}

    def _lacks_a_claim(self, payload: dict[str, Any]) -> bool:
        settings = self._issuer.settings
        return claim_at(payload, settings.user_claim) is None or claim_at(payload, settings.groups_claim) is None

    def _derived(self, purpose: str) -> str:
        return url_safe(hmac.digest(self.secret.encode(), purpose.encode(), "sha256"))


def refused(code: str) -> AuthenticationError:
    advice = " Check identity.client_id and client_secret." if code == "invalid_client" else ""
    return AuthenticationError(f"The issuer did not sign you in ({code[:60]}).{advice}")


def _completed(payload: dict[str, Any], more: dict[str, Any]) -> dict[str, Any]:
    return more | payload if more.get("sub") == payload.get("sub") else payload


def _required(endpoint: str | None) -> str:
    if endpoint is None:
        raise AuthenticationError("The issuer offers no sign-in by authorization code.")
    return endpoint
