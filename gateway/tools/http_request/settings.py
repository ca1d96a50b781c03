"""The options of `tools.http_request`."""

from contextlib import suppress
from typing import Annotated, Literal, get_args
from urllib.parse import urlsplit

import msgspec

from gateway.tools import headers as configured
from gateway.tools.http_request.rules import HostRules, canonical

Method = Literal["GET", "HEAD", "POST", "PUT", "PATCH", "DELETE"]
Origin = tuple[str, str, int]
"""Scheme, host and port."""

PORTS = {"http": 80, "https": 443}
READS = ("GET", "HEAD")


class HttpRequestSettings(msgspec.Struct, kw_only=True, frozen=True, forbid_unknown_fields=True):
    """Where `http_request` may go, and what it takes along."""

    allow_hosts: tuple[str, ...] = ()
    """Names, `*.example.com`, `*`, addresses or networks, each with an optional port. Empty turns the tool off."""
    credentials: dict[str, dict[str, str]] = {}
    """Headers to add, by host. A bare host means HTTPS; write `http://host:port` to send them in the clear.
    They may hold `{{credential.NAME}}` and `{{user}}`."""
    methods: Annotated[tuple[Method, ...], msgspec.Meta(min_length=1)] = get_args(Method)
    """The methods that the model may use."""
    max_bytes: Annotated[int, msgspec.Meta(ge=1)] = 2 * 1024 * 1024
    """How much of a response is read, counted after decompression."""
    max_redirects: Annotated[int, msgspec.Meta(ge=0)] = 5
    """How many redirects one call follows."""

    def __post_init__(self) -> None:
        rules = HostRules(self.allow_hosts)
        for site, headers in self.credentials.items():
            _, host, port = origin(site)
            if self.allow_hosts and not rules.allows_host(host, port):
                raise ValueError(f"credentials: {site} is not in allow_hosts, so they would never be sent; add it")
            for name, value in headers.items():
                if not configured.is_header(name, value.strip()) or not value.strip():
                    raise ValueError(f"credentials: the header {name!r} of {site} must be one line of ASCII, not empty")
            configured.check(headers)

    def secrets(self) -> list[str]:
        """Each credential, whole and without a scheme such as `Bearer`."""
        values = [
            value.strip() for headers in self.credentials.values() for value in configured.shared(headers).values()
        ]
        return list(dict.fromkeys([*values, *(value.split()[-1] for value in values)]))


def origin(site: str) -> Origin:
    """The origin that a key of `credentials` stands for."""
    with suppress(ValueError):
        url = urlsplit(site if "://" in site else f"https://{site}")
        if url.scheme in PORTS and url.hostname and url.path in ("", "/") and not {"*", "@"} & set(url.netloc):
            return url.scheme, canonical(url.hostname), url.port or PORTS[url.scheme]
    raise ValueError(f"credentials: {site!r} must be one exact host, as api.example.com or http://10.0.0.5:8080")
