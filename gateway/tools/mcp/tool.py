"""One tool of an MCP server, and its results in the form that a chat model can take."""

import base64
from collections.abc import Awaitable, Callable, Iterator, Mapping
from typing import Any

import msgspec
from mcp import types

from gateway.common.heavy import off_loop_if_heavy
from gateway.tools.files.media import media_type_of, name_by_content
from gateway.tools.schemas import readable
from gateway.toolspec import Attachment, Tool, ToolContext, ToolResult

Send = Callable[[str, dict[str, Any], ToolContext], Awaitable[types.CallToolResult]]


class McpTool(Tool):
    cache_scope = "session"  # a result may name files in the session's workspace
    context_parameter = None

    def __init__(self, name: str, listed: types.Tool, send: Send, per_user: bool) -> None:
        self.name = name
        self.description = listed.description or listed.title or ""
        self.parameters = readable({"type": "object", "properties": {}} | listed.input_schema)
        self.returns = listed.output_schema
        self.per_user = per_user
        if listed.annotations and listed.annotations.read_only_hint:
            self.side_effects = False
        self._remote_name = listed.name
        self._send = send

    async def run(self, arguments: Mapping[str, Any], ctx: ToolContext) -> ToolResult:
        given = await self._send(self._remote_name, dict(arguments), ctx)
        blocks = [block.model_dump(mode="json", by_alias=True, exclude_none=True) for block in given.content]
        return await off_loop_if_heavy([blocks, given.structured_content], lambda: self._result(given, blocks))

    def _result(self, given: types.CallToolResult, blocks: list[dict[str, Any]]) -> ToolResult:
        """No part is dropped, unless it repeats another."""
        files = _Files()
        texts = [files.as_text(block) for block in given.content]
        only_text = all(block["type"] == "text" for block in blocks)
        structured = given.structured_content
        if structured is not None and not only_text:
            repeats_blocks = set(_scalars(structured)) <= set(_scalars(blocks))
            structured = None if repeats_blocks else files.with_paths(structured)

        if given.is_error:
            error = "\n\n".join(texts) or (msgspec.json.encode(structured).decode() if structured else None)
            adds_more = texts and structured and not any(_read(text) == structured for text in texts)
            result = ToolResult(data=structured if adds_more else None, error=error or f"{self.name} failed.")
        elif structured is None:
            result = ToolResult(data="\n\n".join(texts))
        elif own := _not_in(structured, texts):
            result = ToolResult(data=_with_text(structured, "\n\n".join(own)))
        else:
            result = ToolResult(data=structured)
        result.attachments = files.attachments
        result.mcp_content = None if only_text else blocks
        return result


class _Files:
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
    items = [item for field in fields if isinstance(field, list) for item in field]
    repeated: list[Any] = [
        "",
        {},
        structured,
        *fields,
        *items,
        *(item.get("text") for item in items if isinstance(item, dict)),
    ]
    known = {_canonical(value) for value in repeated if value is not None}
    return [text for text in texts if known.isdisjoint([_canonical(text), _canonical(_read(text))])]


def _canonical(value: Any) -> bytes:
    return msgspec.json.encode(value, order="sorted")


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
