"""The options of one entry under `openapi`."""

import re
from typing import Annotated
from urllib.parse import parse_qsl, urlsplit

import msgspec

from gateway.tools import headers
from gateway.tools.http_request.rules import HostRules

BASE_URL = re.compile(r"https?://[^/\s@?#{}]+(/[^\s?#{}]*)?")


class OpenApiSettings(msgspec.Struct, kw_only=True, frozen=True, forbid_unknown_fields=True):
    """An HTTP API, described by an OpenAPI 3 or Swagger 2.0 document."""

    spec: str
    """The document, in JSON or YAML: a file or a URL."""
    base_url: str | None = None
    """What the document's paths are added to. By default, its first server."""
    headers: dict[str, str] = {}
    """Sent with every call. They may hold `{{credential.NAME}}` and `{{user}}`."""
    include: tuple[str, ...] = ("*",)
    """Globs of the operation ids to offer."""
    exclude: tuple[str, ...] = ()
    """Globs of those to leave out."""
    allow_hosts: tuple[str, ...] = ()
    """Other hosts that the API may redirect to, written as for `http_request`. They get none of `headers`."""
    allow_slashes: bool = False
    """Lets a path argument hold a slash, which is sent as `%2F`. Many servers take that for a real one."""
    max_bytes: Annotated[int, msgspec.Meta(ge=1)] = 16 * 1024 * 1024
    """The largest reply, and the most bytes of files in one request."""

    def __post_init__(self) -> None:
        if self.base_url is not None and not BASE_URL.fullmatch(self.base_url):
            raise ValueError("`base_url` must be an http:// or https:// URL, with no password, query or placeholder")
        headers.check(self.headers)
        HostRules(self.allow_hosts)

    @property
    def spec_is_url(self) -> bool:
        return self.spec.startswith(("http://", "https://"))

    def secrets(self) -> list[str]:
        query = parse_qsl(urlsplit(self.spec).query) if self.spec_is_url else []
        return headers.secrets_among([*headers.shared(self.headers).items(), *query])
