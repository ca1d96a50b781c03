"""One tool of an MCP server, and its results in the form that a chat model can take."""

import base64
from collections.abc import Iterator, Mapping
from typing import TYPE_CHECKING, Any

import msgspec
from mcp import types
from pydantic import BaseModel

from gateway.common.heavy import off_loop_if_heavy
from gateway.core.encoding import canonical, json_text
from gateway.tools.files.media import media_type_of, name_by_content
from gateway.tools.mcp.asking import send_asking
from gateway.tools.mcp.connection import McpRefusal, tool_caller
from gateway.tools.schemas import readable
from gateway.toolspec import Attachment, Tool, ToolContext, ToolResult

if TYPE_CHECKING:
    from gateway.tools.mcp.server import Server

_PROTOCOLS_OWN = "io.modelcontextprotocol/"


class ServerTool(Tool):
    """A tool whose call is a request to an MCP server."""

    cache_scope = "session"  # a result may name files in the session's workspace
    context_parameter = None

    def __init__(self, server: "Server") -> None:
        self.per_user = server.is_per_user
        self._server = server

    async def run(self, arguments: Mapping[str, Any], ctx: ToolContext) -> ToolResult:
        try:
            return await self.request(arguments, ctx)
        except McpRefusal as refusal:
            error = {"code": refusal.error.code, "data": refusal.error.data}
            return ToolResult(error=str(refusal), mcp_content={"error": error})

    async def request(self, arguments: Mapping[str, Any], ctx: ToolContext) -> ToolResult:
        raise NotImplementedError


class McpTool(ServerTool):
    def __init__(self, server: "Server", listed: types.Tool) -> None:
        super().__init__(server)
        self.name = server.name_of(listed.name)
        self.title = listed.title or (listed.annotations.title if listed.annotations else None)
        self.description = listed.description or listed.title or ""
        self.parameters = readable({"type": "object", "properties": {}} | listed.input_schema)
        self.returns = listed.output_schema
        if listed.annotations and listed.annotations.read_only_hint:
            self.side_effects = False
        self.details = as_json(listed, "title", "annotations", "icons", "meta")
        """What `/mcp` passes on of its definition, beside the above."""
        self.is_for_apps = not _is_for_models(listed.meta)
        self._remote_name = listed.name

    async def request(self, arguments: Mapping[str, Any], ctx: ToolContext) -> ToolResult:
        async def on_progress(done: float, total: float | None, message: str | None) -> None:
            count = f"{done:g} of {total:g}" if total else f"{done:g}"
            await ctx.host.progress(message or count, done, total)

        given: types.CallToolResult = await send_asking(
            self._server,
            self.name,
            ctx,
            lambda client, **answers: tool_caller(client).call_tool(
                self._remote_name, dict(arguments), progress_callback=on_progress, **answers
            ),
        )
        blocks = [_block_as_json(block) for block in given.content]
        return await off_loop_if_heavy([blocks, given.structured_content], lambda: self._result(given, blocks))

    def _result(self, given: types.CallToolResult, blocks: list[dict[str, Any]]) -> ToolResult:
        """No part is dropped, unless it repeats another."""
        files = Files()
        texts = [files.as_text(block) for block in given.content]
        only_text = all(block["type"] == "text" for block in blocks)
        structured = given.structured_content
        if structured is not None and not only_text:
            repeats_blocks = set(_scalars(structured)) <= set(_scalars(blocks))
            structured = None if repeats_blocks else files.with_paths(structured)

        result = self._failure(texts, structured) if given.is_error else ToolResult(data=_data_of(texts, structured))
        result.attachments = files.attachments
        original = meta_of(given)
        if len(blocks) > 1 or not only_text or (blocks and (structured is not None or len(blocks[0]) > 2)):
            original["content"] = blocks
        if given.structured_content is not None and (given.is_error or result.data is not given.structured_content):
            original["structuredContent"] = given.structured_content
        result.mcp_content = original or None
        return result

    def _failure(self, texts: list[str], structured: Any) -> ToolResult:
        error = "\n\n".join(texts)
        if not error and structured:
            error = json_text(structured)
        adds_more = texts and structured and not any(_read(text) == structured for text in texts)
        return ToolResult(data=structured if adds_more else None, error=error or f"{self.name} failed.")


def as_json(model: BaseModel, *fields: str) -> dict[str, Any]:
    """As it is on the wire: these fields, or all."""
    return model.model_dump(mode="json", by_alias=True, exclude_none=True, include=set(fields) or None)


def _block_as_json(block: types.ContentBlock) -> dict[str, Any]:
    if type(block) is types.TextContent and block.annotations is None and block.meta is None:  # as nearly all are
        return {"type": "text", "text": block.text}
    return as_json(block)


def meta_of(result: types.Result) -> dict[str, Any]:
    """A result's `_meta`, as fields to add to ours. The protocol's own entries tell of that hop alone."""
    meta = {name: value for name, value in (result.meta or {}).items() if not name.startswith(_PROTOCOLS_OWN)}
    return {"_meta": meta} if meta else {}


def _is_for_models(meta: dict[str, Any] | None) -> bool:
    app = (meta or {}).get("ui")
    visibility = app.get("visibility") if isinstance(app, dict) else None
    return not isinstance(visibility, list) or "model" in visibility


class Files:
    """Turns blocks into text, and collects the files among them."""

    def __init__(self) -> None:
        self.attachments: list[Attachment] = []
        self._notes: dict[str, str] = {}  # by the file's base64

    def as_text(self, block: types.ContentBlock) -> str:
        match block:
            case types.TextContent():
                return block.text
            case types.ImageContent() | types.AudioContent():
                return self._attach(block.data, block.mime_type)
            case types.ResourceLink():
                return f"[{block.title or block.name}]({block.uri}) {block.description or ''}".strip()
            case types.EmbeddedResource(resource=resource):
                if isinstance(resource, types.TextResourceContents):
                    return f"{resource.uri}:\n{resource.text}"
                return f"{resource.uri}: {self._attach(resource.blob, resource.mime_type)}"

    def with_paths(self, value: Any) -> Any:
        """Structured content, with a note in the place of each file that it repeats."""
        if isinstance(value, dict):
            return {name: self.with_paths(item) for name, item in value.items()}
        if isinstance(value, list):
            return list(map(self.with_paths, value))
        return self._notes.get(value, value)

    def _attach(self, encoded: str, stated_type: str | None) -> str:
        try:
            content = base64.b64decode(encoded)
        except ValueError:
            return f"[{stated_type}, which is not valid base64]"
        media_type = media_type_of(content, None, stated_type)
        path = name_by_content("mcp", content, media_type)
        self.attachments.append(Attachment(content, media_type, path))
        note = self._notes[encoded] = f"[{media_type}, {len(content):,} bytes, saved in the workspace as {path}]"
        return note


def _data_of(texts: list[str], structured: Any) -> Any:
    if structured is None:
        return "\n\n".join(texts)
    if own := _not_in(structured, texts):
        return _with_text(structured, "\n\n".join(own))
    return structured


def _with_text(structured: Any, text: str) -> dict[str, Any]:
    """An object's fields stay where its `outputSchema` says that they are, since code relies on that."""
    if not isinstance(structured, dict):
        return {"text": text, "structured": structured}
    name = "text"
    while name in structured:
        name += "_"
    return {name: text} | structured


def _not_in(structured: Any, texts: list[str]) -> list[str]:
    """Servers repeat structured content as text: whole, or as the one value that it wraps, or item by item."""
    fields = list(structured.values()) if isinstance(structured, dict) else [structured]
    if all(text in fields for text in texts):  # as is usual
        return []
    items = [item for field in fields if isinstance(field, list) for item in field]
    repeated: list[Any] = [
        "",
        {},
        structured,
        *fields,
        *items,
        *(item.get("text") for item in items if isinstance(item, dict)),
    ]
    known = {canonical(value) for value in repeated if value is not None}
    return [text for text in texts if known.isdisjoint([canonical(text), canonical(_read(text))])]


def _read(text: str) -> Any:
    try:
        return msgspec.json.decode(text)
    except (msgspec.DecodeError, RecursionError):
        return text


def _scalars(value: Any) -> Iterator[Any]:
    if isinstance(value, dict | list):
        for item in value.values() if isinstance(value, dict) else value:
            yield from _scalars(item)
    else:
        yield value
