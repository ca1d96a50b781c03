"""What the model sees of `http_request`: its arguments and its result."""

from collections.abc import Mapping
from contextlib import suppress
from typing import TYPE_CHECKING, Any, NotRequired, TypedDict
from urllib.parse import quote

import msgspec

from gateway.common.lazy import lazy
from gateway.common.redaction import Secrets
from gateway.core.decoding import as_data
from gateway.core.encoding import json_text, text_or_json
from gateway.tools.headers import is_header, per_user
from gateway.tools.http_request.settings import READS, HttpRequestSettings
from gateway.toolspec import Tool, ToolContext, ToolError, ToolResult, in_thread

if TYPE_CHECKING:
    from gateway.tools.http_request.client import GuardedClient, HttpReply

# These would change where a request goes, what it means, or how its bytes are counted.
RESERVED_HEADERS = {
    *("host", "connection", "upgrade", "expect", "te", "content-length", "transfer-encoding", "accept-encoding"),
    *("x-forwarded-host", "x-http-method", "x-http-method-override", "x-method-override"),
}
ERROR_CHARS = 2000


class _Response(TypedDict):
    status: int
    url: str
    content_type: str
    content: Any
    link: NotRequired[str]
    truncated: NotRequired[str]
    note: NotRequired[str]


class HttpRequest(Tool):
    name = "http_request"
    returns = msgspec.json.schema(_Response)
    untrusted = True
    after_untrusted = "allow"  # or no second page could be read; `allow_hosts` bounds it
    cache_scope = "caller"

    def __init__(self, settings: HttpRequestSettings) -> None:
        self.settings = settings
        self.per_user = any(map(per_user, settings.credentials.values()))
        hosts = ", ".join("any public host" if host == "*" else host for host in settings.allow_hosts)
        self.description = f"Fetch a web page as readable text, or call an HTTP API. It can reach: {hosts}."
        if settings.credentials:
            self.description += f" Credentials are added for you on: {', '.join(settings.credentials)}."
        self.parameters = {
            "type": "object",
            "properties": {
                "url": {"type": "string", "description": "A full http:// or https:// URL, with any query."},
                "method": {"type": "string", "enum": list(settings.methods), "default": settings.methods[0]},
                "headers": {"type": "object", "additionalProperties": {"type": "string"}},
                "body": {
                    "anyOf": [{"type": "string"}, {"type": "object"}, {"type": "array", "items": {}}],
                    "description": "Text is sent as it is; an object or an array is sent as JSON.",
                },
            },
            "required": ["url"],
            "additionalProperties": False,
        }
        if set(settings.methods).issubset(READS):
            self.side_effects = False
        self._redact = Secrets(form for secret in settings.secrets() for form in (secret, quote(secret, ""))).redact

    def http_method(self, arguments: Mapping[str, Any]) -> str:
        return str(arguments.get("method") or self.settings.methods[0])

    async def execute(
        self,
        ctx: ToolContext,
        url: str,
        method: str | None = None,
        headers: Mapping[str, str] | None = None,
        body: Any = None,
    ) -> ToolResult:
        method = method or self.settings.methods[0]
        if method not in self.settings.methods:
            raise ToolError(f"The method {method} is not allowed. Use {', '.join(self.settings.methods)}.")
        sent = _checked(headers or {})
        if body is not None:
            body = text_or_json(body)
            sent.setdefault("content-type", "application/json" if _is_json(body) else "text/plain; charset=utf-8")
        client = await in_thread(lambda: self._client)
        try:
            reply = await client.fetch(method, url, sent, body, ctx)
        except ToolError as error:
            raise ToolError(self._redact(str(error))) from None
        return await in_thread(lambda: self._result(reply, ctx))

    @lazy
    def _client(self) -> "GuardedClient":
        from gateway.tools.http_request.client import GuardedClient

        return GuardedClient(self.settings)

    def _result(self, reply: "HttpReply", ctx: ToolContext) -> ToolResult:
        from gateway.tools.http_request.text import readable

        text, whole = readable(reply.body, reply.content_type, reply.url, self.settings.max_bytes)
        content: Any = self._redact(text)
        may_be_json = reply.is_json or text.lstrip().startswith(("{", "["))  # files are often served as text
        if may_be_json and (parsed := as_data(text)) is not text:
            with suppress(msgspec.DecodeError, RecursionError):  # written afresh, so that no escape hides a secret
                content = msgspec.json.decode(self._redact(json_text(parsed)))
        shown = {"url": reply.url, "content_type": reply.content_type, **reply.shown_headers()}
        data: dict[str, Any] = {"status": reply.status, **{name: self._redact(value) for name, value in shown.items()}}
        if reply.truncated or not whole:
            data["truncated"] = f"This is only the beginning: max_bytes is {self.settings.max_bytes:,}."
        if reply.note:
            data["note"] = self._redact(reply.note)
        data["content"] = content
        if reply.status < 400:
            return ToolResult(data=data)
        wait = f" (Retry-After: {data['retry_after']})" if "retry_after" in data else ""
        excerpt = ctx.host.masked(text_or_json(content))[:ERROR_CHARS]
        error = f"{data.get('note', '')} HTTP {reply.status} from {data['url']}{wait}. {excerpt}"
        return ToolResult(data=data, error=error.strip())


def _checked(headers: Mapping[str, str]) -> dict[str, str]:
    for name, value in headers.items():
        if not is_header(name, value):
            raise ToolError(f"The header {name!r} must be a name and one line of ASCII.")
        if name.lower() in RESERVED_HEADERS:
            raise ToolError(f"The header {name} cannot be set. Leave it out.")
    return {name.lower(): value.strip() for name, value in headers.items()}


def _is_json(text: str) -> bool:
    try:
        return isinstance(msgspec.json.decode(text), dict | list)
    except (msgspec.DecodeError, RecursionError):
        return False
