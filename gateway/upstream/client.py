"""One provider: its connections, its credentials, and what we have learnt of its models."""

import asyncio
import os
import re
import ssl
import urllib.request
from collections.abc import Awaitable, Mapping
from time import monotonic
from typing import NamedTuple
from urllib.parse import parse_qsl

import aiohttp
from cachetools import LRUCache
from msgspec import Struct, structs
from yarl import URL

from gateway.common.alarms import Alarms, TimeLimit
from gateway.common.patterns import matches
from gateway.common.redaction import Secrets
from gateway.config import Limits, UpstreamSettings
from gateway.dialects import CHAT, DIALECTS, Dialect
from gateway.dialects.chat.remedies import NO_STREAMED_USAGE
from gateway.dialects.cures import Cure, without
from gateway.dialects.faults import error_of
from gateway.dialects.roles import DEVELOPER_AS_SYSTEM
from gateway.errors import ConfigError, TurnTimeoutError, UpstreamError
from gateway.records import ModelActivity
from gateway.upstream import listing, providers
from gateway.upstream.health import UpstreamHealth
from gateway.upstream.oauth import TokenSource
from gateway.upstream.prices import Prices
from gateway.upstream.providers import MOST_MODELS
from gateway.upstream.response import UpstreamResponse
from gateway.upstream.windows import Windows

_WANTS_A_BEARER = re.compile(r"bearer|authorization header|no (cookie )?auth|missing auth", re.IGNORECASE)
_HABIT_SECONDS = 86400  # providers change


class Request(Struct, frozen=True):
    url: URL
    headers: Mapping[str, str]
    body: bytes | None
    method: str = "POST"


class Habits(NamedTuple):
    """What a model's refusals have taught us."""

    apis: tuple[str, ...]
    cures: tuple[tuple[str, Cure], ...]
    """Each with the API that it is for."""
    guess: str | None = None
    """One of `apis` that a refusal has named, and that has not answered yet."""
    misses: int = 0
    """How often that one has failed."""


class Upstream:
    def __init__(self, settings: UpstreamSettings, limits: Limits, secrets: Secrets) -> None:
        self.name = settings.name
        self.settings = settings
        self.secrets = secrets
        self.base = providers.api_root(URL(settings.base_url))
        self.provider = providers.name_of(self.base) or settings.name
        self.apis = tuple(dict.fromkeys(settings.apis or providers.usual_apis(self.base)))
        self.health = UpstreamHealth(settings.rest_seconds)
        self.prices = Prices(settings.prices, str(self.base))
        self.windows = Windows(self)
        self.first_habits = Habits(self.apis, _configured_cures(settings))
        """Of a model that has taught us nothing yet."""
        self.ready = asyncio.Event()
        """Requests wait for this. It is cleared only while the local model is starting."""
        self.ready.set()
        self._limits = limits
        self._alarms = Alarms()
        self._proxy = _proxy_for(self.base)
        self._habits: LRUCache[str, tuple[Habits, float]] = LRUCache(MOST_MODELS)
        """Each with the time at which it is forgotten."""
        self._token_scales: dict[str, float] = {}
        self._own_headers = {"user-agent": "toolway"} | {name.lower(): each for name, each in settings.headers.items()}
        if settings.api_key and settings.api_key_header:
            self._own_headers.setdefault(settings.api_key_header.lower(), settings.api_key)
        self._key = None if settings.api_key_header else settings.api_key
        """Where it goes in each API's usual header."""
        self._endpoints = self._new_endpoints()
        self._http = aiohttp.ClientSession(
            connector=aiohttp.TCPConnector(limit=0, ssl=_trusting(settings)),
            cookie_jar=aiohttp.DummyCookieJar(),  # a cookie would be shared between callers
            timeout=aiohttp.ClientTimeout(total=None, sock_connect=10),
        )
        oauth = settings.oauth
        self._oauth = TokenSource(oauth, self._http, _proxy_for(URL(oauth.token_url)), secrets) if oauth else None

    async def close(self) -> None:
        if self._oauth:
            self._oauth.close()
        await self._http.close()

    def serves(self, model: str) -> bool:
        return matches(self.settings.models, model) or model == self.settings.default_model

    async def models(self) -> list[listing.Model]:
        return await listing.models_of(self)

    def request(
        self, dialect: Dialect, body: bytes, headers: Mapping[str, str] | None = None, query: str = ""
    ) -> Request:
        """To a model. `headers` and `query` are those of a client whose request is relayed."""
        url, all_headers = self._endpoints[dialect.name]
        if query:
            url = self._url(dialect.path, query)
        if headers:
            all_headers = self._headers(dialect, {"content-type": "application/json", **headers})
        return Request(url, all_headers, body)

    def request_for_path(self, method: str, path: str, query: str, headers: Mapping[str, str], body: bytes) -> Request:
        return Request(self._url(path, query), self._headers(DIALECTS[self.apis[0]], headers), body or None, method)

    async def send(self, request: Request, deadline: float, activity: ModelActivity | None = None) -> UpstreamResponse:
        """Make one try, and return the reply if its status is a success."""
        patience = self._limits.upstream_header_seconds
        try:
            with TimeLimit(self._alarms, min(monotonic() + patience, deadline)):
                if not self.ready.is_set():
                    await self.ready.wait()
                if self._oauth:
                    raw = await self._with_token(request, self._oauth)
                else:
                    raw = await self._open(request, request.headers)
        except (aiohttp.ClientError, ssl.SSLError, ConnectionError) as error:
            raise UpstreamError(f"could not be reached: {_cause(error)}", code="upstream_unreachable") from None
        except TimeoutError:
            if monotonic() + 0.01 >= deadline:
                raise TurnTimeoutError.after(self._limits.turn_seconds) from None
            problem = f"did not answer within {patience:g} s (limits.upstream_header_seconds)"
            raise UpstreamError(problem, status=504, code="upstream_timeout") from None
        response = UpstreamResponse(raw, self._limits, deadline, self._alarms)
        if activity:
            activity.status = response.status
            activity.provider_request_id = response.request_id
        if response.status < 300:
            return response
        with response:
            refusal = error_of(response.status, self.secrets.redact_bytes(await response.read()), response.headers)
        if refusal.status == 401 and self._may_move_key(request) and _WANTS_A_BEARER.search(refusal.message):
            return await self._send_with_bearer(request, deadline, activity)
        try:
            raise refusal
        finally:
            del refusal  # or it and its traceback would hold each other, and the request

    def complete_error(self, error: UpstreamError) -> UpstreamError:
        """Finish an error for the client: say whose it is, and take our credentials out of it."""
        redact = self.secrets.redact
        error.message = redact(f"The upstream {self.name!r} {error.message}")[:2000]
        error.type = redact(error.type)
        error.code = error.code and redact(error.code)
        error.param = error.param and redact(error.param)
        error.args = (error.message,)
        return error

    def habits_of(self, model: str) -> Habits:
        if model in self._habits:
            habits, until = self._habits[model]
            if monotonic() < until:
                return habits
        return self.first_habits

    def learn(self, model: str, habits: Habits) -> None:
        self._habits[model] = habits, monotonic() + _HABIT_SECONDS

    def token_scale(self, model: str) -> float:
        """What to multiply an estimate by, to get this model's own count."""
        return self._token_scales.get(model, 1.0)

    def learn_token_scale(self, model: str, estimated: int, reported: int) -> None:
        """Counting too few overflows the window, so the scale rises at once and falls slowly."""
        if estimated >= 100:  # a short prompt is mostly the provider's template
            seen = min(max(reported / estimated, 0.85), 5.0)
            held = self._token_scales.get(model, 1.0)
            if len(self._token_scales) > MOST_MODELS:
                self._token_scales.clear()
            self._token_scales[model] = max(seen, held + (seen - held) / 4)

    def _may_move_key(self, request: Request) -> bool:
        """Only where we chose its header, and the operator did not."""
        return bool(self.settings.api_key) and not self.settings.api_key_header and "x-api-key" in request.headers

    async def _send_with_bearer(
        self, request: Request, deadline: float, activity: ModelActivity | None
    ) -> UpstreamResponse:
        """Some providers of Messages take the key only as Chat has it. Others refuse a request that has it twice."""
        bearer = CHAT.headers(self.settings.api_key)
        headers = without(dict(request.headers), "x-api-key") | bearer
        response = await self.send(structs.replace(request, headers=headers), deadline, activity)
        self._key = None
        self._own_headers = bearer | self._own_headers
        self._endpoints = self._new_endpoints()
        return response

    def _new_endpoints(self) -> dict[str, tuple[URL, dict[str, str]]]:
        return {
            name: (self._url(dialect.path, ""), self._headers(dialect, {"content-type": "application/json"}))
            for name, dialect in DIALECTS.items()
        }

    def _open(self, request: Request, headers: Mapping[str, str]) -> Awaitable[aiohttp.ClientResponse]:
        return self._http.request(
            request.method, request.url, data=request.body, headers=headers, proxy=self._proxy, allow_redirects=False
        )

    async def _with_token(self, request: Request, oauth: TokenSource) -> aiohttp.ClientResponse:
        """A token that is refused is replaced, once."""
        token = await oauth.token(None)
        raw = await self._open(request, {**request.headers, "authorization": f"Bearer {token}"})
        if raw.status != 401:
            return raw
        raw.release()
        token = await oauth.token(token)
        return await self._open(request, {**request.headers, "authorization": f"Bearer {token}"})

    def _headers(self, dialect: Dialect, given: Mapping[str, str]) -> dict[str, str]:
        return {**dialect.headers(self._key), **given, **self._own_headers}

    def _url(self, path: str, query: str) -> URL:
        theirs = parse_qsl(query, keep_blank_values=True)
        return (self.base / path).with_query(theirs).update_query({**self.base.query, **self.settings.query})


def _configured_cures(settings: UpstreamSettings) -> tuple[tuple[str, Cure], ...]:
    cures = []
    if settings.developer_role == "system":
        cures += [("chat", DEVELOPER_AS_SYSTEM), ("responses", DEVELOPER_AS_SYSTEM)]
    if not settings.stream_usage:
        cures.append(("chat", NO_STREAMED_USAGE))
    return tuple(cures)


def _trusting(settings: UpstreamSettings) -> ssl.SSLContext | bool:
    if not settings.ca_file:
        return True
    context = ssl.create_default_context()
    try:
        context.load_verify_locations(settings.ca_file)
    except OSError:
        raise ConfigError(f"ca_file of the upstream {settings.name!r} is not a readable PEM certificate") from None
    return context


def _proxy_for(url: URL) -> str | None:
    """Read once: aiohttp's own `trust_env` reads the environment and ~/.netrc in a thread, for every request."""
    proxy = urllib.request.getproxies().get(url.scheme)
    if not proxy or urllib.request.proxy_bypass(f"{url.host}:{url.port}"):
        return None
    if url.scheme == "http" and url.host in ("127.0.0.1", "localhost", "::1"):
        return None
    return proxy if "://" in proxy else f"http://{proxy}"


def _cause(error: Exception) -> str:
    """aiohttp's own messages can quote the URL, whose query may hold a key."""
    if isinstance(error, aiohttp.ClientConnectorCertificateError):
        return "its certificate is not trusted; for a private CA, set ca_file"
    if isinstance(error, aiohttp.ClientHttpProxyError):
        return f"the proxy answered {error.status}"
    if isinstance(error, aiohttp.ClientConnectorDNSError):
        return f"the host {error.host} is unknown"
    if (
        isinstance(error, aiohttp.ClientConnectorError)
        and error.errno
        and not isinstance(error, aiohttp.ClientSSLError)
    ):
        return f"{os.strerror(error.errno).lower()} at {error.host}:{error.port}"
    return type(error).__name__
