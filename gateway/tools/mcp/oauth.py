"""Each user's own sign-in at one MCP server. The SDK speaks the protocol, and keeps its state in the user's `Vault`."""

import hashlib
import time
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from typing import NamedTuple
from urllib.parse import quote

import httpx2
import msgspec
from mcp.client import oauth as sdk

from gateway.errors import BadRequestError, UpstreamError
from gateway.tools.mcp.guard import GuardedTransport
from gateway.tools.mcp.records import ServerRecords
from gateway.tools.mcp.settings import SignInSettings
from gateway.toolspec import Vault

OnToken = Callable[[str], None]

_CLIENT_NAME = "Toolway"
_USER = "user"
"""The SDK's name for the user, who is the only one in their vault."""


class Grant(NamedTuple):
    """What a user has allowed, by one sign-in."""

    id: str
    """It outlasts refreshes."""
    scopes: tuple[str, ...]
    is_expired: bool
    """It can no longer be refreshed."""
    secrets: list[str]


class Authorization(NamedTuple):
    """A sign-in that has begun."""

    url: str
    state: str


class OAuthClient:
    def __init__(self, name: str, url: str, settings: SignInSettings, records: ServerRecords) -> None:
        self.host = httpx2.URL(url).netloc.decode()
        self._name = name
        self._url = url
        self._settings = settings
        self._records = records
        self._issuer = settings.issuer
        self._client = hashlib.sha256(msgspec.json.encode([url, settings.client_id])).hexdigest()

    async def grant(self, vault: Vault) -> Grant | None:
        """No server is asked, so it may have been revoked."""
        context = sdk.AuthContext(server_url=self._url, user_id=_USER, account=self._name)
        value = await _Store(vault).get(sdk.StoreKey(kind="tokens", context=context))
        if value is None:
            return None
        stored = sdk.StoredTokens.model_validate_json(value)
        tokens = stored.tokens
        if tokens is None:
            return None
        grant_id = str((stored.model_extra or {}).get("authorization_id"))
        secrets = [each for each in (tokens.access_token, tokens.refresh_token) if each]
        return Grant(grant_id, tokens.scopes, stored.status.state == "expired", secrets)

    def auth(self, vault: Vault, on_token: OnToken | None = None) -> sdk.UserAuth:
        """Puts the user's token on each request, and refreshes it under a lock in the store. `on_token` sees each."""
        return self._app(vault, on_token).auth(self._url, user_id=_USER, account=self._name)

    def redirect_uri(self, gateway_url: str) -> str:
        """Each authorization server has its own, so that none can pass another's code off as its own.

        A configured client has only one such server, so its URI can be known beforehand.
        """
        which = self._name if self._settings.client_id else "{issuer_hash}"
        return self.callback(gateway_url, which)

    def callback(self, gateway_url: str, which: str) -> str:
        return f"{gateway_url}/dashboard/connect/{quote(which, safe='{}')}/callback"

    async def start(self, vault: Vault, gateway_url: str, browser: str, challenge: str | None) -> Authorization:
        """Only the `browser` that began it can finish it. `challenge` is that of the refusal that led here."""
        asked = sdk.Challenge.model_validate_json(challenge) if challenge else None
        if asked and asked.server_url != self._url:
            asked = None
        auth = self.auth(vault)
        with self._explained():
            if self._settings.client_id and not await self._known_issuer():
                found = (await auth.discover()).authorization_server.issuer
                self._issuer = await self._records.issuer(self._client, found)
            request = await auth.start_authorization(
                asked, session_id=browser, redirect_uri=self.redirect_uri(gateway_url)
            )
        return Authorization(request.url, request.state)

    async def finish(self, vault: Vault, callback_url: str, browser: str) -> None:
        with self._explained():
            await self._app(vault).finish_authorization(callback_url, user_id=_USER, session_id=browser)

    async def disconnect(self, vault: Vault) -> bool:
        """Delete the tokens. True if the authorization server has revoked them too."""
        with self._explained():
            return await self.auth(vault).delete_tokens()

    def _app(self, vault: Vault, on_token: OnToken | None = None) -> sdk.OAuthApp:
        return sdk.OAuthApp(
            _CLIENT_NAME,
            store=_Store(vault, on_token),
            server_settings=self._server_settings,
            http_client_factory=self._http,
        )

    async def _server_settings(self, context: sdk.AuthContext) -> sdk.ServerSettings:
        settings = self._settings
        client = None
        if settings.client_id and await self._known_issuer():
            assert self._issuer
            client = sdk.RegisteredClient(
                issuer=self._issuer, client_id=settings.client_id, client_secret=settings.client_secret
            )
        return sdk.ServerSettings(
            client=client, issuer=settings.issuer, scopes=settings.scopes, allow_fixed_redirect_uri=client is not None
        )

    async def _known_issuer(self) -> str | None:
        """A server must not be able to lead the client's secret to another."""
        self._issuer = self._issuer or await self._records.issuer(self._client)
        return self._issuer

    def _http(self) -> httpx2.AsyncClient:
        configured = [url for url in (self._url, self._settings.issuer) if url]
        transport = GuardedTransport(configured, self._settings.allow_hosts)
        return httpx2.AsyncClient(transport=transport, trust_env=False)

    @contextmanager
    def _explained(self) -> Iterator[None]:
        try:
            yield
        except sdk.PreRegistrationRequiredError as error:
            raise UpstreamError(
                f"{error.issuer} lets no client register itself. The operator must register one there, with the "
                f"redirect URI {self.callback('PUBLIC_URL', self._name)}, and give its client_id "
                f"under mcp_servers.{self._name}.oauth."
            ) from None
        except sdk.AuthorizationFailedError as error:
            if error.reason == "access_denied":
                raise BadRequestError(f"Access was refused, so {self._name} is not connected.") from None
            raise BadRequestError(f"The sign-in to {self._name} failed: {error}. Start it again.") from None
        except sdk.OAuthError as error:
            raise UpstreamError(f"The sign-in to {self._name} cannot be made: {error}.") from None


class _Store:
    """The SDK's `OAuthStore`."""

    def __init__(self, vault: Vault, on_token: OnToken | None = None) -> None:
        self._vault = vault
        self._on_token = on_token
        self._noted: str | None = None

    async def get(self, key: sdk.StoreKey, /) -> str | None:
        value = await self._vault.get(f"oauth/{key}")
        self._note(key, value)
        return value

    async def compare_and_set(
        self, key: sdk.StoreKey, expected: str | None, value: str | None, ttl: int | None, /
    ) -> bool:
        self._note(key, value)
        return await self._vault.swap(f"oauth/{key}", expected, value, time.time() + ttl if ttl else None)

    def _note(self, key: sdk.StoreKey, value: str | None) -> None:
        if self._on_token and key.kind == "tokens" and value and value != self._noted:
            self._noted = value
            tokens = sdk.StoredTokens.model_validate_json(value).tokens
            if tokens:
                self._on_token(tokens.access_token)
