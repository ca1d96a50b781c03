"""OAuth2 client credentials."""

import asyncio
import base64
from time import monotonic
from typing import Annotated

import aiohttp
import msgspec

from gateway.common.redaction import Secrets
from gateway.config import OAuthSettings
from gateway.errors import UpstreamError

_FETCH_TIMEOUT = aiohttp.ClientTimeout(total=15)
_EARLY_WAIT_SECONDS = 1  # for a new token, while the old one is still good


class _Grant(msgspec.Struct):
    access_token: Annotated[str, msgspec.Meta(pattern=r"\A[ -~]+\Z")]
    expires_in: float | None = None


class TokenSource:
    """Keeps one token, and fetches the next before it expires, once for however many are waiting."""

    def __init__(
        self, settings: OAuthSettings, http: aiohttp.ClientSession, proxy: str | None, secrets: Secrets
    ) -> None:
        self._settings = settings
        self._http = http
        self._proxy = proxy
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
            fetching = self._fetching  # `wait` leaves it running for the others, if this waiter is cancelled
            if monotonic() < self._expires_at:
                await asyncio.wait([fetching], timeout=_EARLY_WAIT_SECONDS)
            if monotonic() >= self._expires_at:
                await asyncio.wait([fetching])
                if error := fetching.exception():
                    raise UpstreamError(f"has no OAuth2 token: its token_url {error}", code="oauth_failed")
            elif not fetching.done() or fetching.exception():
                self._refresh_at = max(self._refresh_at, min(monotonic() + 5, self._expires_at))
        return self._token

    def close(self) -> None:
        if self._fetching:
            self._fetching.cancel()

    async def _fetch(self) -> None:
        settings = self._settings
        form = {"grant_type": "client_credentials"} | ({"scope": settings.scope} if settings.scope else {})
        headers = {"accept": "application/json"}
        if settings.auth_method == "basic":
            pair = f"{settings.client_id}:{settings.client_secret}"
            headers["authorization"] = f"Basic {base64.b64encode(pair.encode()).decode()}"
        else:
            form |= {"client_id": settings.client_id, "client_secret": settings.client_secret}
        try:
            async with self._http.post(
                settings.token_url,
                data=form,
                headers=headers,
                proxy=self._proxy,
                timeout=_FETCH_TIMEOUT,
                allow_redirects=False,
            ) as response:
                if response.status >= 300:
                    raise UpstreamError(f"answered {response.status}")
                grant = msgspec.json.decode(await response.read(), type=_Grant, strict=False)
        except (aiohttp.ClientError, OSError) as error:
            raise UpstreamError(f"could not be reached ({type(error).__name__})") from None
        except ValueError:
            raise UpstreamError("sent no access_token") from None
        self._secrets.discard(self._previous)  # the last one may still be echoed by a request in flight
        self._secrets.add([self._token, grant.access_token])
        self._previous = self._token
        self._token = grant.access_token
        lifetime = grant.expires_in or 3600
        self._expires_at = monotonic() + lifetime
        self._refresh_at = self._expires_at - min(60, lifetime / 4)
