"""OAuth2 client credentials."""

import asyncio
import ssl
from time import monotonic

import msgspec

from gateway.config import OAuthSettings
from gateway.errors import UpstreamError
from gateway.redaction import Secrets


class _Grant(msgspec.Struct):
    access_token: str
    expires_in: float = 3600


class TokenSource:
    """Keeps one token, and fetches the next before it expires, once for however many are waiting."""

    def __init__(self, settings: OAuthSettings, tls: ssl.SSLContext | bool, secrets: Secrets) -> None:
        self._settings = settings
        self._tls = tls
        self._secrets = secrets
        self._token = self._previous = ""
        self._refresh_at = self._expires_at = 0.0
        self._fetching: asyncio.Task[None] | None = None

    async def token(self, refused: str | None = None) -> str:
        """A valid token, other than the one that the provider has just refused."""
        if refused == self._token:
            self._refresh_at = self._expires_at = 0
        if monotonic() >= self._refresh_at:
            if self._fetching is None or self._fetching.done():
                self._fetching = asyncio.create_task(self._fetch())
                self._fetching.add_done_callback(lambda task: task.cancelled() or task.exception())
            try:
                await asyncio.shield(self._fetching)  # one waiter leaving must not cancel it for the others
            except UpstreamError as error:
                if monotonic() >= self._expires_at:
                    raise UpstreamError(error.message, code=error.code) from None  # each waiter gets its own
                self._refresh_at = min(monotonic() + 5, self._expires_at)
        return self._token

    def close(self) -> None:
        if self._fetching:
            self._fetching.cancel()

    async def _fetch(self) -> None:
        import httpx

        settings = self._settings
        form = {"grant_type": "client_credentials"} | ({"scope": settings.scope} if settings.scope else {})
        basic = (settings.client_id, settings.client_secret) if settings.auth_method == "basic" else None
        if not basic:
            form |= {"client_id": settings.client_id, "client_secret": settings.client_secret}
        try:
            async with httpx.AsyncClient(verify=self._tls, timeout=15, auth=basic) as client:
                response = await client.post(settings.token_url, data=form)
            if not response.is_success:
                raise _no_token(f"answered {response.status_code}")
            grant = msgspec.json.decode(response.content, type=_Grant, strict=False)
        except httpx.HTTPError as error:
            raise _no_token(f"could not be reached ({type(error).__name__})") from None
        except msgspec.DecodeError:
            raise _no_token("sent no access_token") from None
        self._secrets.discard(self._previous)  # the last one may still be echoed by a request in flight
        self._secrets.add([self._token, grant.access_token])
        self._previous, self._token = self._token, grant.access_token
        self._expires_at = monotonic() + grant.expires_in
        self._refresh_at = self._expires_at - min(60, grant.expires_in / 4)


def _no_token(problem: str) -> UpstreamError:
    return UpstreamError(f"has no OAuth2 token: its token_url {problem}", code="oauth_failed")
