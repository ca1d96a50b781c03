"""Putting a result's images and files into the caller's workspace."""

import os
from dataclasses import dataclass, replace
from typing import NamedTuple

from gateway.config import Limits
from gateway.executor.links import Links
from gateway.formatters import MadeFile, plain
from gateway.identity import Policy
from gateway.tools.files import Workspace, WorkspaceError
from gateway.tools.files.media import SIGNATURE_BYTES, image_type, media_type_of, name_by_content, save_new
from gateway.toolspec import Attachment, ToolResult, in_thread

MAX_IMAGE_BYTES = 3_750_000
"""Of an image that the model is shown. In base64 this is 5 MB, the lowest of the providers' limits."""
MAX_IMAGES = 8
"""That the model is shown of one result."""


class Saved(NamedTuple):
    for_model: ToolResult
    """Each of its attachments has a path and a type. Those that came as data keep it, and images are given theirs."""
    files: list[MadeFile]


@dataclass
class Attachments:
    quota_bytes: int = Limits().workspace_bytes
    links: Links | None = None

    async def save(self, policy: Policy, tool_name: str, result: ToolResult) -> Saved:
        return await in_thread(lambda: self._save(policy, tool_name, result))

    def _save(self, policy: Policy, tool_name: str, result: ToolResult) -> Saved:
        workspace = Workspace(policy.workspace, self.quota_bytes)
        kept: list[Attachment] = []
        files = []
        problems = []
        for given in result.attachments:
            room = sum(map(can_be_seen, kept)) < MAX_IMAGES
            try:
                attachment, size = _placed(workspace, tool_name, given, read_image=room)
            except WorkspaceError as error:
                problems.append(f"A file could not be attached: {error}")
                continue
            kept.append(attachment)
            if attachment.made:
                path = str(attachment.path)
                url = self.links.url(policy, path) if self.links else None
                files.append(MadeFile(path, str(attachment.media_type), size, url))

        data = result.data
        if is_bytes(result):
            data = f"{len(result.attachments[0].data or b''):,} bytes"
        if problems:
            data = {"result": data, "problems": problems}
        return Saved(
            ToolResult(result.success, data, result.error, attachments=kept, mcp_content=result.mcp_content), files
        )


def is_bytes(result: ToolResult) -> bool:
    """Whether the data is the first attachment over again, in base64."""
    first = result.attachments[0].data if result.attachments else None
    return bool(first and isinstance(result.data, str) and result.data.startswith(plain(first[:30])))


def can_be_seen(attachment: Attachment) -> bool:
    return bool(attachment.data and len(attachment.data) <= MAX_IMAGE_BYTES and image_type(attachment.data))


def _placed(workspace: Workspace, tool_name: str, given: Attachment, read_image: bool) -> tuple[Attachment, int]:
    """The attachment with its path and type, and its size."""
    if given.data is not None:
        name = given.name or given.path
        media_type = media_type_of(given.data[:SIGNATURE_BYTES], name, given.media_type)
        path = save_new(workspace, name or name_by_content(tool_name, given.data, media_type), given.data)
        return replace(given, path=path, media_type=media_type), len(given.data)
    with workspace.open(str(given.path)) as file:
        size = os.fstat(file.fileno()).st_size
        beginning = file.read(SIGNATURE_BYTES)
        is_shown = read_image and size <= MAX_IMAGE_BYTES and image_type(beginning)
        data = beginning + file.read(MAX_IMAGE_BYTES) if is_shown else None
    return replace(given, data=data, media_type=media_type_of(beginning, given.path, given.media_type)), size
