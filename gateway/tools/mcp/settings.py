"""The options of one entry under `mcp_servers`."""

import re
from itertools import pairwise
from pathlib import Path
from typing import Annotated
from urllib.parse import parse_qsl, unquote, urlsplit

import msgspec

from gateway.common.hosts import is_loopback
from gateway.tools import headers
from gateway.tools.http_request.rules import HostRules

URL_PASSWORD = re.compile(r"://[^/:@\s]*:([^/\s]+)@")


class SignInSettings(msgspec.Struct, kw_only=True, frozen=True, forbid_unknown_fields=True):
    """How users sign in to a server. Whatever is left out is discovered."""

    client_id: str | None = None
    """Of a client with the redirect URI `PUBLIC_URL/dashboard/connect/SERVER/callback`. Else the gateway registers."""
    client_secret: str | None = None
    """That client's secret, if it has one."""
    scopes: list[str] | None = None
    """What to ask for, in place of what the server suggests."""
    issuer: str | None = None
    """The authorization server. By default the one that the server names; for a `client_id`, that it named first."""
    allow_hosts: list[str] = []
    """Private addresses or networks that discovery may lead to, written as for `http_request`."""

    def __post_init__(self) -> None:
        if self.client_secret and not self.client_id:
            raise ValueError("`client_secret` needs its `client_id`")
        if any(len(scope.split()) != 1 for scope in self.scopes or ()):
            raise ValueError("each of `scopes` is one word; write them as a list")
        if self.issuer and not _is_safe_for_tokens(self.issuer):
            raise ValueError("`issuer` must be an https:// URL, or an http:// one on loopback")
        HostRules(self.allow_hosts)


class McpServerSettings(msgspec.Struct, kw_only=True, frozen=True, forbid_unknown_fields=True):
    """An MCP server: a `command` that speaks on stdio, or a `url` that speaks streamable HTTP or HTTP+SSE."""

    command: str | None = None
    """The program to start, found on `PATH` or beside Toolway's own. No shell reads it."""
    args: tuple[str | int, ...] = ()
    """The program's arguments."""
    env: dict[str, str | int | bool] = {}
    """The program's environment, besides HOME, LOGNAME, PATH, SHELL, TERM and USER."""
    cwd: Path | None = None
    """The folder that the program starts in. By default, that of the configuration file."""
    url: str | None = None
    """The server's endpoint, which often ends in `/mcp`."""
    headers: dict[str, str] = {}
    """Sent with every request to `url`. With `{{credential.NAME}}` or `{{user}}`, each user has a connection."""
    oauth: bool | SignInSettings = False
    """Each user signs in to `url` with their own account: true, or a client's settings."""
    pin: bool = False
    """True withholds a tool whose definition is new or has changed, until an admin accepts it."""
    instructions: bool = True
    """Whether the server's own instructions join the system prompt, where any of its tools is permitted."""
    prefix: bool = True
    """False keeps the names of its tools and prompts as they are, without `SERVER__`."""
    shared: bool = False
    """True gives all callers one connection, and so whatever state the server keeps in it."""
    idle_timeout: Annotated[float, msgspec.Meta(gt=0)] = 300
    """Seconds without a call until a caller's own connection is closed."""
    max_connections: Annotated[int, msgspec.Meta(gt=0)] | None = None
    """The most connections of callers' own, in each worker. By default 32 to a `command`, and 500 to a `url`."""
    connect_timeout: Annotated[float, msgspec.Meta(gt=0)] = 60
    """Seconds that the server gets to start and list its tools, before it is tried afresh."""

    def __post_init__(self) -> None:
        if bool(self.command) == bool(self.url):
            raise ValueError("an MCP server needs either `command` or `url`, and not both")
        if self.command and self.headers:
            raise ValueError("`headers` goes with `url`; give a command its credentials in `env`")
        if self.url and (self.args or self.env or self.cwd):
            raise ValueError("`args`, `env` and `cwd` go with `command`; give a URL its credentials in `headers`")
        if self.url and not re.match(r"https?://[^/\s]", self.url):
            raise ValueError("`url` must begin with http:// or https:// and a host")
        if self.oauth and not _is_safe_for_tokens(self.url or ""):
            raise ValueError("`oauth` needs a `url` that is https://, or http:// on loopback")
        if self.oauth and "authorization" in map(str.lower, self.headers):
            raise ValueError("`oauth` sets the header Authorization; take it out of `headers`")
        headers.check(self.headers)
        if any(map(headers.has_placeholder, [self.url or "", *self.arguments, *self.environment.values()])):
            raise ValueError("{{credential.NAME}} and {{user}} work only in `headers`")

    @property
    def is_per_user(self) -> bool:
        """Whether the server is told who the user is."""
        return bool(self.oauth) or headers.per_user(self.headers)

    @property
    def oauth_settings(self) -> SignInSettings | None:
        if isinstance(self.oauth, SignInSettings):
            return self.oauth
        return SignInSettings() if self.oauth else None

    @property
    def most_connections(self) -> int:
        return self.max_connections or (500 if self.url else 32)

    @property
    def arguments(self) -> list[str]:
        return [str(argument) for argument in self.args]

    @property
    def environment(self) -> dict[str, str]:
        """`env` as text, with booleans spelled as in the YAML."""
        return {name: str(value).lower() if isinstance(value, bool) else str(value) for name, value in self.env.items()}

    def secrets(self) -> list[str]:
        """Passwords in URLs, and whatever is given under a name such as `API_KEY`, `--token` or `Authorization`."""
        named = [
            ("client_secret", (self.oauth_settings or SignInSettings()).client_secret or ""),
            *self.environment.items(),
            *headers.shared(self.headers).items(),
            *parse_qsl(urlsplit(self.url or "").query),
            *((flag, value) for flag, value in pairwise(self.arguments) if re.match("--(?!no-)", flag)),
            *(argument.partition("=")[::2] for argument in self.arguments),
        ]
        passwords = URL_PASSWORD.findall(" ".join([self.url or "", *self.arguments, *self.environment.values()]))
        return list(dict.fromkeys(filter(None, [*headers.secrets_among(named), *passwords, *map(unquote, passwords)])))


def _is_safe_for_tokens(url: str) -> bool:
    parts = urlsplit(url)
    if not parts.hostname:
        return False
    return parts.scheme == "https" or (parts.scheme == "http" and is_loopback(parts.hostname))
