"""`file_read`, `file_write` and `file_list`."""

from collections.abc import Mapping
from typing import Any, NotRequired, TypedDict

import msgspec

from gateway.tools.files.media import SIGNATURE_BYTES, image_type
from gateway.tools.files.pages import most_that_fit
from gateway.tools.files.text import ENCODING, as_text, not_text
from gateway.tools.files.workspace import FileInfo, Workspace
from gateway.toolspec import Attachment, Tool, ToolContext, ToolError, ToolResult, in_thread

_PATH = {"type": "string"}
_OFFSET = {"type": "integer", "minimum": 0}


class _Text(TypedDict):
    path: str
    content: str
    next_offset: NotRequired[int]


class _Written(TypedDict):
    path: str
    size: int


class _Files(TypedDict):
    files: list[FileInfo]
    next_offset: NotRequired[int]


class _FileTool(Tool):
    def __init__(self, quota_bytes: int) -> None:
        self._quota_bytes = quota_bytes

    def _workspace(self, ctx: ToolContext) -> Workspace:
        return Workspace(ctx.workspace, self._quota_bytes)


class FileRead(_FileTool):
    name = "file_read"
    description = "Read a text file or see an image in the workspace."
    parameters = {
        "type": "object",
        "properties": {"path": _PATH, "offset": _OFFSET, "encoding": ENCODING},
        "required": ["path"],
        "additionalProperties": False,
    }
    returns = msgspec.json.schema(_Text)
    cache = True

    async def cache_version(self, arguments: Mapping[str, Any], ctx: ToolContext) -> str:
        return await in_thread(lambda: f"{self._workspace(ctx).version(arguments['path'])}:{ctx.max_chars}")

    def execute(self, ctx: ToolContext, path: str, offset: int = 0, encoding: str = "utf-8") -> ToolResult:
        offset = int(offset)  # JSON Schema takes 5.0 for an integer
        with self._workspace(ctx).open(path) as file:
            if media_type := image_type(file.read(SIGNATURE_BYTES)):
                image = Attachment(path=path, media_type=media_type, made=False)
                return ToolResult(data={"path": path, "media_type": media_type}, attachments=[image])
            file.seek(0)
            text = as_text(file, encoding, newline="")
            try:
                skipped = 0
                while skipped < offset and (chunk := text.read(min(offset - skipped, 1 << 20))):
                    skipped += len(chunk)
                content = text.read(ctx.max_chars + 1)
            except UnicodeError:
                raise not_text(path, encoding) from None
        if "\0" in content:
            raise not_text(path, encoding)
        if skipped < offset:
            raise ToolError(f"{path!r} has {skipped:,} characters, so offset {offset:,} is past its end.")

        def page(n: int) -> dict[str, Any]:
            return {"path": path, "content": content[:n]} | ({"next_offset": offset + n} if n < len(content) else {})

        return ToolResult(data=page(most_that_fit(len(content), page, ctx.max_chars) or 1))


class FileWrite(_FileTool):
    name = "file_write"
    description = "Write a text file in the workspace, for the user to download."
    parameters = {
        "type": "object",
        "properties": {"path": _PATH, "content": {"type": "string"}},
        "required": ["path", "content"],
        "additionalProperties": False,
    }
    returns = msgspec.json.schema(_Written)
    cancellable = False
    after_untrusted = "allow"  # its effects stay in the workspace

    def execute(self, ctx: ToolContext, path: str, content: str) -> ToolResult:
        try:
            data = content.encode()
        except UnicodeEncodeError as error:
            raise ToolError(f"The content has half of a surrogate pair at character {error.start}.") from None
        written = self._workspace(ctx).write(path, data)
        return ToolResult(
            data={"path": written.path, "size": written.size}, attachments=[Attachment(path=written.path)]
        )


class FileList(_FileTool):
    name = "file_list"
    description = "List the workspace's files and uploads."
    parameters = {
        "type": "object",
        "properties": {
            "path": _PATH,
            "recursive": {"type": "boolean"},
            "offset": _OFFSET,
        },
        "additionalProperties": False,
    }
    returns = msgspec.json.schema(_Files)
    side_effects = False

    def execute(self, ctx: ToolContext, path: str = ".", recursive: bool = False, offset: int = 0) -> dict[str, Any]:
        offset = int(offset)
        files = msgspec.to_builtins(self._workspace(ctx).list(path, recursive)[offset:])

        def page(n: int) -> dict[str, Any]:
            return {"files": files[:n]} | ({"next_offset": offset + n} if n < len(files) else {})

        return page(most_that_fit(len(files), page, ctx.max_chars) or 1)
