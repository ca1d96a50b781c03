"""An operation as a tool, and the API's reply as its result."""

from collections.abc import Mapping
from email.message import Message
from typing import Any

from gateway.core.decoding import as_data
from gateway.core.encoding import text_or_json
from gateway.tools.files import Workspace
from gateway.tools.files.media import plain_name
from gateway.tools.headers import per_user
from gateway.tools.http_request.client import GuardedClient, HttpReply
from gateway.tools.http_request.settings import READS
from gateway.tools.http_request.text import is_text, readable
from gateway.tools.openapi import request
from gateway.tools.openapi.operation import Operation
from gateway.tools.openapi.settings import OpenApiSettings
from gateway.toolspec import Attachment, Tool, ToolContext, ToolResult, in_thread

_ERROR_CHARS = 4000


class OperationTool(Tool):
    context_parameter = None
    shown_headers: tuple[str, ...] = ("link", "location")
    """Beside a body."""

    def __init__(
        self, name: str, operation: Operation, api: OpenApiSettings, base_url: str, client: GuardedClient
    ) -> None:
        self.name = name
        self.title = operation.title
        self.description = operation.description
        self.parameters = operation.schema
        self.returns = operation.returns
        self.side_effects = operation.method not in READS
        self.per_user = per_user(api.headers)
        if operation.body and (operation.body.kind == "file" or operation.body.file_fields):
            self.cache_scope = "session"  # the same path is another file in another place
        self._operation = operation
        self._api = api
        self._base_url = base_url
        self._client = client

    @property
    def takes_an_etag(self) -> bool:
        return any(each.name.lower() == "if-match" for each in self._operation.parameters.values())

    def http_method(self, arguments: Mapping[str, Any]) -> str:
        return self._operation.method

    async def run(self, arguments: Mapping[str, Any], ctx: ToolContext) -> ToolResult:
        workspace = Workspace(ctx.workspace)
        target, headers, body = await in_thread(lambda: request.write(self._operation, arguments, workspace, self._api))
        reply = await self._client.fetch(self._operation.method, self._base_url + target, headers, body, ctx)
        return await in_thread(lambda: self._result(reply, ctx))

    def _result(self, reply: HttpReply, ctx: ToolContext) -> ToolResult:
        if reply.status >= 400:
            said = text_or_json(self._content(reply))
            wait = f" (Retry-After: {reply.headers['retry-after']})" if "retry-after" in reply.headers else ""
            error = f"HTTP {reply.status}{wait}. {ctx.host.masked(said)[:_ERROR_CHARS]}"
            return ToolResult(error=f"{reply.note} {error}".strip())
        if reply.truncated:
            note = reply.note
            if self.side_effects and not note and reply.status < 300:
                note = f"The {self._operation.method} was accepted, so do not send it again."
            error = f"The API answered {reply.status}, with more than {self._api.max_bytes:,} bytes (max_bytes)."
            return ToolResult(error=f"{note} {error}".strip())
        if not reply.body:
            shown = reply.shown_headers()
            if reply.note:
                shown["note"] = reply.note
            return ToolResult(data={"status": reply.status, **shown})

        content_type = reply.content_type
        disposition = Message()
        disposition["content-disposition"] = ctx.host.masked(reply.headers.get("content-disposition", ""))
        is_download = disposition.get_content_disposition() == "attachment" and not reply.is_json
        if is_download or not is_text(content_type) or (not content_type and b"\0" in reply.body):
            file = Attachment(reply.body, content_type, plain_name(disposition.get_filename("")) or None)
            data = {"status": reply.status, "content_type": content_type, "size": len(reply.body)}
            return ToolResult(data=data, attachments=[file])
        shown = {name: reply.headers[name] for name in self.shown_headers if name in reply.headers}
        return ToolResult(data=self._content(reply), headers=shown or None)

    def _content(self, reply: HttpReply) -> Any:
        text, _ = readable(reply.body, reply.content_type, reply.url, self._api.max_bytes)
        return as_data(text) if reply.is_json else text
