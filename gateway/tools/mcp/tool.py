"""One tool of an MCP server: its name here, and its results in the form that a chat model can take."""

import base64
import hashlib
import mimetypes
import re
from collections.abc import Mapping
from typing import Any

import msgspec
from mcp import types

from gateway.tools.files.workspace import Workspace, WorkspaceError
from gateway.tools.mcp.connection import Connection
from gateway.toolspec import Tool, ToolContext, ToolResult, in_thread

ILLEGAL = re.compile(r"[^A-Za-z0-9_-]")
MAX_NAME = 64


def alias(server: str, tool: str) -> str:
    """`SERVER__TOOL`, with a hash of both names where that is illegal, or could also be another server's."""
    name = f"{server}__{tool}"
    if len(name) <= MAX_NAME and not ILLEGAL.search(name) and name.index("__") == len(server):
        return name
    digest = hashlib.sha256(msgspec.json.encode([server, tool])).hexdigest()[:8]
    return f"{ILLEGAL.sub('_', name)[: MAX_NAME - len(digest) - 1]}_{digest}"


class McpTool(Tool):
    cache_scope = "session"  # a result may name files in the session's workspace
    context_parameter = None

    def __init__(self, name: str, listed: types.Tool, connection: Connection, quota_bytes: int) -> None:
        self.name = name
        self.description = listed.description or listed.title or ""
        self.parameters = {"type": "object", "properties": {}} | listed.input_schema  # OpenAI insists on both
        if listed.annotations and listed.annotations.read_only_hint:
            self.side_effects = False
        self._remote_name = listed.name
        self._connection = connection
        self._quota_bytes = quota_bytes

    async def run(self, arguments: Mapping[str, Any], ctx: ToolContext) -> ToolResult:
        result = await self._connection.call(self._remote_name, dict(arguments))
        data = result.structured_content
        texts = [block.text for block in result.content if isinstance(block, types.TextContent)]
        if len(texts) < len(result.content):  # structured content would repeat the files, in base64
            workspace = Workspace(ctx.workspace, self._quota_bytes)
            data, texts = None, await in_thread(lambda: [_as_text(block, workspace) for block in result.content])
        text = "\n\n".join(texts)
        if result.is_error:
            return ToolResult(error=text or (msgspec.json.encode(data).decode() if data else f"{self.name} failed."))
        return ToolResult(data=text if data is None else data)


def _as_text(block: types.ContentBlock, workspace: Workspace) -> str:
    match block:
        case types.TextContent():
            return block.text
        case types.ImageContent() | types.AudioContent():
            return _saved(block.data, block.mime_type, workspace)
        case types.ResourceLink():
            return f"[{block.title or block.name}]({block.uri}) {block.description or ''}".strip()
        case types.EmbeddedResource(resource=resource):
            if isinstance(resource, types.TextResourceContents):
                return f"{resource.uri}:\n{resource.text}"
            return f"{resource.uri}: {_saved(resource.blob, resource.mime_type, workspace)}"


def _saved(encoded: str, media_type: str | None, workspace: Workspace) -> str:
    """A tool message can hold only text, so a file goes to the workspace, where the user and other tools find it."""
    media_type = media_type or "application/octet-stream"
    try:
        content = base64.b64decode(encoded)
        path = f"mcp/{hashlib.sha256(content).hexdigest()[:16]}{mimetypes.guess_extension(media_type) or '.bin'}"
        workspace.write(path, content)
    except (ValueError, WorkspaceError) as error:
        return f"[{media_type}, which could not be saved: {error}]"
    return f"[{media_type}, {len(content):,} bytes, saved in the workspace as {path}]"
