"""One configured API: fetching its document, and making its tools."""

import asyncio
from collections.abc import Container
from functools import partial
from pathlib import Path
from urllib.parse import urljoin, urlsplit
from urllib.request import url2pathname

from gateway.common.patterns import is_glob, matches
from gateway.tools import headers
from gateway.tools.http_request.client import GuardedClient
from gateway.tools.http_request.rules import Address, HostRules, canonical
from gateway.tools.http_request.settings import HttpRequestSettings, Origin, origin
from gateway.tools.openapi.document import ApiDocument, Node, UnusableApiError, methods_of, server_url
from gateway.tools.openapi.neighbours import put_together
from gateway.tools.openapi.operation import OperationReader, operation_id
from gateway.tools.openapi.settings import BASE_URL, OpenApiSettings
from gateway.tools.openapi.swagger import as_openapi_3
from gateway.tools.openapi.tool import OperationTool
from gateway.tools.source import alias
from gateway.toolspec import ToolContext, ToolError, in_thread

MAX_DOCUMENT_BYTES = 64 * 1024 * 1024
FETCH_SECONDS = 10
"""For each file."""


async def read_document(api: OpenApiSettings) -> ApiDocument:
    """Raises `ToolError` if its URL does not answer now, and `UnusableApiError` for what waiting will not mend."""
    if api.spec_is_url:
        return await _from_its_origin(api)
    path = Path(api.spec)
    try:
        content = await in_thread(path.read_bytes)
    except OSError as error:
        raise UnusableApiError(f"{api.spec} cannot be read: {error.strerror}") from None
    path = await in_thread(path.resolve)
    return await put_together(content, path.as_uri(), partial(_read_in, path.parent), MAX_DOCUMENT_BYTES)


async def _read_in(folder: Path, url: str) -> bytes:
    """A document may be a stranger's, and what it refers to is shown to the model."""
    parts = urlsplit(url)
    try:
        path = await in_thread(Path(url2pathname(parts.path)).resolve)
        if parts.scheme != "file" or parts.netloc or not path.is_relative_to(folder):
            raise UnusableApiError("only the document's own folder is read")
        is_private = path.stem == "toolway" or any(name.startswith(".") for name in path.relative_to(folder).parts)
        if is_private or path.suffix not in (".json", ".yaml", ".yml"):
            raise UnusableApiError("only JSON and YAML are read, and neither hidden files nor the configuration")
        return await in_thread(path.read_bytes)
    except (OSError, ValueError) as error:
        raise UnusableApiError(f"it cannot be read: {getattr(error, 'strerror', 'that is no path')}") from None


async def _from_its_origin(api: OpenApiSettings) -> ApiDocument:
    is_the_apis = api.base_url is None or _origin_of(api.base_url) == _origin_of(api.spec)
    sent = headers.shared(api.headers) if is_the_apis else {}
    client = await in_thread(lambda: _client(api.spec, sent, api, MAX_DOCUMENT_BYTES))

    async def fetch(url: str) -> bytes:
        if not url.startswith(("http://", "https://")) or _origin_of(url) != _origin_of(api.spec):
            raise UnusableApiError("only the document's own origin is read")
        async with asyncio.timeout(FETCH_SECONDS):
            reply = await client.fetch("GET", url, {}, None, ToolContext())
        if 400 <= reply.status < 500 and reply.status not in (408, 429) and url != api.spec:
            raise UnusableApiError(f"its URL answered HTTP {reply.status}")
        if reply.status >= 300:
            raise ToolError(f"Its URL answered HTTP {reply.status}.")
        if reply.truncated:
            raise UnusableApiError(f"it is larger than {MAX_DOCUMENT_BYTES:,} bytes")
        return reply.body

    try:
        return await put_together(await fetch(api.spec), api.spec, fetch, MAX_DOCUMENT_BYTES)
    except TimeoutError:
        raise ToolError(f"It did not answer within {FETCH_SECONDS} s.") from None


def make_tools(name: str, api: OpenApiSettings, document: ApiDocument) -> dict[str, OperationTool | str | None]:
    """By operation id: its tool, or why it can have none. None is for one that the settings do not ask for."""
    base_url = _base_url(api, document)
    client = _client(base_url, api.headers, api, api.max_bytes)
    reader = OperationReader(document, api.headers)
    made: dict[str, OperationTool | str | None] = {}
    for path, written in document.paths():
        try:
            item = document.resolved(written)
        except UnusableApiError as error:
            made[path] = str(error)
            continue
        for method in methods_of(item):
            try:
                node = document.resolved(item[method])
            except UnusableApiError as error:
                # Its own id may be behind the reference, so `include` cannot tell that it is not wanted.
                called = operation_id(method, path, item[method])
                is_excluded = matches(api.exclude, called)
                made[_unused(called, method, path, made)] = None if is_excluded else str(error)
                continue
            given = operation_id(method, path, node)
            called = _unused(given, method, path, made)
            is_excluded = matches(api.exclude, given) or matches(api.exclude, called)
            if is_excluded or not matches(api.include, given):
                made[called] = None
                continue
            try:
                _check_server(node.get("servers") or item.get("servers"), api, base_url)
                shared = document.parameters(item)
                if document.is_swagger:
                    node = as_openapi_3(document, node, shared)
                    shared = []
                operation = reader.read(method.upper(), path, node, shared)
                made[called] = OperationTool(alias(name, called), operation, api, base_url, client)
            except UnusableApiError as error:
                made[called] = str(error)
            except (LookupError, TypeError, AttributeError, ValueError, RecursionError) as error:
                made[called] = f"it does not follow the OpenAPI specification ({type(error).__name__}: {error})"
    _check_excluded(api, document, made)
    tools = [each for each in made.values() if isinstance(each, OperationTool)]
    if any(tool.takes_an_etag for tool in tools):
        for tool in tools:
            tool.shown_headers += ("etag",)
    return made


def _check_excluded(api: OpenApiSettings, document: ApiDocument, made: Container[str]) -> None:
    """A misspelt id would leave its operation on offer."""
    for name in api.exclude:
        if not (is_glob(name) or name in made or document.unread):
            raise UnusableApiError(f"it has no operation {name!r}, which `exclude` names")


def _unused(called: str, method: str, path: str, taken: Container[str]) -> str:
    """An id that an earlier operation has is followed by this one's method and path."""
    while called in taken:
        called = f"{called}_{operation_id(method, path, None)}"
    return called


def _check_server(servers: list[Node] | None, api: OpenApiSettings, base_url: str) -> None:
    """An operation with servers of its own must not be sent to the document's, unless `base_url` says so."""
    if not servers or api.base_url:
        return
    urls = [urljoin(api.spec if api.spec_is_url else base_url, server_url(each)).rstrip("/") for each in servers]
    if base_url not in urls:
        raise UnusableApiError(f"it has a server of its own, {urls[0]}. Give it an entry with that as its base_url")


def _base_url(api: OpenApiSettings, document: ApiDocument) -> str:
    if api.base_url:
        return api.base_url.rstrip("/")
    url = urljoin(api.spec, document.server) if api.spec_is_url else document.server
    if not BASE_URL.fullmatch(url):
        raise UnusableApiError("it names no server with a full URL. Set base_url")
    if api.spec_is_url and _origin_of(url) != _origin_of(api.spec):  # whoever serves it could redirect our credentials
        raise UnusableApiError(
            f"it names another host than its own as its server. If {url} is right, set base_url to it"
        )
    return url.rstrip("/")


def _site_of(url: str) -> str:
    parts = urlsplit(url)
    return f"{parts.scheme}://{parts.netloc}"


def _origin_of(url: str) -> Origin:
    try:
        return origin(_site_of(url))
    except ValueError:
        raise UnusableApiError("a URL of it has a bad host or port, or a password") from None


def _client(url: str, sent: dict[str, str], api: OpenApiSettings, max_bytes: int) -> GuardedClient:
    _, host, port = _origin_of(url)
    allowed = (f"[{host}]:{port}" if ":" in host else f"{host}:{port}", *api.allow_hosts)
    credentials = {_site_of(url): {name: value for name, value in sent.items() if value.strip()}}
    settings = HttpRequestSettings(allow_hosts=allowed, credentials=credentials, max_bytes=max_bytes)
    return GuardedClient(settings, _OwnHostRules(allowed, host, port))


class _OwnHostRules(HostRules):
    """The operator chose the API's host, so it may be on a private network. No API is where cloud metadata is."""

    def __init__(self, allow_hosts: tuple[str, ...], host: str, port: int) -> None:
        super().__init__(allow_hosts)
        self._own = host, port

    def allows_address(self, host: str, port: int, address: Address) -> bool:
        if (canonical(host), port) == self._own:
            return not address.is_link_local
        return super().allows_address(host, port, address)
