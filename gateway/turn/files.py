"""Files in a conversation: those that the user sends, and those that tools attach to their results."""

import base64
import binascii
import re
import string
from collections.abc import Sequence
from contextlib import suppress

from gateway.core.messages import Message, parts_of, text_of
from gateway.dialects.parts import Part
from gateway.errors import BadRequestError, TooLargeError, UnavailableError
from gateway.executor import CallReport, ToolExecutor, pages
from gateway.executor.attachments import MAX_IMAGE_BYTES, MAX_IMAGES, can_be_seen
from gateway.formatters import MadeFile
from gateway.identity import Policy
from gateway.session import Entry
from gateway.session.draft import Draft
from gateway.tools.files import Workspace, WorkspaceError
from gateway.tools.files.media import media_type_of, name_by_content, plain_name, save_new
from gateway.toolspec import in_thread

MAX_FILES = 200
"""Inside one request. Each write measures the whole workspace, so thousands would take minutes."""

_ERRORS = {413: TooLargeError, 503: UnavailableError}
_DATA_URL = re.compile(r"\s*data:([^,]{0,500});base64,", re.IGNORECASE)
_SHOWN_IMAGE = re.compile(r"^\[Image in the workspace: (.*[^.\n])\]$", re.MULTILINE)
_WHITESPACE = string.whitespace.encode()
_READERS = ["file_read", "data_analysis", "python_exec"]
_MOST_NAMED = 20


def result_content(text: str, report: CallReport | None) -> str | list[Part]:
    """What the model gets of a call: its text, where its files are, and its images."""
    notes: list[str] = []
    images: list[Part] = []
    for each in report.result.attachments if report else ():
        if can_be_seen(each) and len(images) < MAX_IMAGES:
            url = f"data:{each.media_type};base64,{base64.b64encode(each.data or b'').decode()}"
            images.append({"type": "image_url", "image_url": {"url": url}})
            notes.append(f"[Image in the workspace: {each.path}]")
        elif str(each.media_type).startswith("image/"):
            limits = f"{MAX_IMAGES} PNG, JPEG, GIF or WebP images, of up to {MAX_IMAGE_BYTES:,} bytes"
            notes.append(f"[Image in the workspace: {each.path}. It is not shown: a result shows {limits}.]")
        elif each.data is not None:
            notes.append(f"[File in the workspace: {each.path} ({each.media_type}, {len(each.data):,} bytes)]")
    notes = notes[:_MOST_NAMED]
    text = "\n".join([*notes, text] if pages.has_more(text) else [text, *notes])
    return [{"type": "text", "text": text}, *images] if images else text


def pictures_in(result: Message) -> list[str]:
    """The paths of the images that `result_content` has put into a tool's message, in their order."""
    return _SHOWN_IMAGE.findall(text_of(result))


def made_by(reports: Sequence[CallReport]) -> list[MadeFile]:
    """Each file once, as the last call to make it left it."""
    return list({file.path: file for report in reports for file in report.files}.values())


async def receive(draft: Draft, policy: Policy, executor: ToolExecutor, documents: Sequence[tuple[str, str]]) -> None:
    """Save the files in the request's new messages, and tell the model of them and of new uploads.

    The news joins the user's message, and not the system prompt, so that the provider's cache of the rest holds.
    """
    entries = [entry for entry in draft.unsaved if entry.role == "user"]
    sent = [entry for entry in entries if any(map(_inline_data, parts_of(entry.message or {})))]
    if not (sent or documents) and not (entries and policy.session and policy.workspace.exists()):
        return
    if sum(_inline_data(part) is not None for entry in sent for part in parts_of(entry.message or {})) > MAX_FILES:
        problem = f"A request can bring up to {MAX_FILES} files. Upload the others to a session."
        raise TooLargeError(problem, param="messages")
    can_read = any(name in executor.registry for name in policy.allowed(_READERS))
    workspace = Workspace(policy.workspace, executor.limits.workspace_bytes)

    def work() -> None:
        saved = [path for entry in sent for path in _save_files(entry, workspace, can_read)]
        if can_read:
            saved += [path for entry in entries for path in _save_documents(entry, documents, workspace)]
        if policy.session and can_read and (uploads := _uploads(workspace, _last_turn(draft), saved)):
            _add_note(entries[-1], parts_of(entries[-1].message or {}), uploads)

    try:
        await in_thread(work)
    except WorkspaceError as error:
        raise _ERRORS.get(error.status, BadRequestError)(str(error), param="messages") from None


def has_received(draft: Draft) -> bool:
    """Whether `receive` has told the model of any files."""
    return any(entry.role == "user" and entry.shown for entry in draft.unsaved)


def _inline_data(part: Part) -> str | None:
    file = part.get("file") if part.get("type") == "file" else None
    data = file.get("file_data") if isinstance(file, dict) else None
    if isinstance(data, str) and not data.startswith(("http://", "https://")):
        return data
    return None


def _save_documents(entry: Entry, documents: Sequence[tuple[str, str]], workspace: Workspace) -> list[str]:
    """Those that this message holds. The model has their text either way, so one that finds no room is no fault."""
    said = text_of(entry.message or {})
    paths = []
    for title, text in documents[-MAX_FILES:]:
        if text and text in said:
            name = plain_name(title) or name_by_content("uploads", text.encode(), "text/plain")
            with suppress(WorkspaceError):
                paths.append(save_new(workspace, name, text.encode()))
    if paths:
        _add_note(entry, parts_of(entry.message or {}), paths)
    return paths


def _save_files(entry: Entry, workspace: Workspace, can_read: bool) -> list[str]:
    """Providers read a PDF themselves. They refuse most other files, so those are left to the tools."""
    kept = []
    paths = []
    for part in parts_of(entry.message or {}):
        if (data := _inline_data(part)) is None:
            kept.append(part)
            continue
        name = plain_name(str(part["file"].get("filename") or ""))
        stated_type = None
        if head := _DATA_URL.match(data):
            stated_type = head[1]
            data = data[head.end() :]
        try:
            content = base64.b64decode(data.encode().translate(None, _WHITESPACE), validate=True)
        except (binascii.Error, ValueError):
            raise BadRequestError(f"The file_data of {name or 'a file'} is not base64.", param="messages") from None
        media_type = media_type_of(content, name, stated_type)
        paths.append(save_new(workspace, name or name_by_content("uploads", content, media_type), content))
        if media_type == "application/pdf" or not can_read:
            kept.append(part)
    _add_note(entry, kept, paths)
    return paths


def _last_turn(draft: Draft) -> list[Entry]:
    """The stored messages from the user's last one on."""
    turn: list[Entry] = []
    for entry in reversed(draft.entries):
        if entry is draft.parent or turn:
            turn.append(entry)
            if entry.role == "user":
                break
    return turn[::-1]


def _uploads(workspace: Workspace, last_turn: list[Entry], told: list[str]) -> list[str]:
    """The files that have changed since the last turn began, less those of that turn which its messages name.

    A user may upload the next file while the model is still answering.
    """
    began = last_turn[0].created_at.timestamp() if last_turn else 0
    ended = last_turn[-1].created_at.timestamp() if last_turn else 0
    said = "\n".join(text_of(entry.message or {}) for entry in last_turn)
    names = {each.path for each in workspace.list(recursive=True) if each.type == "file"} - set(told)
    changed = {"/".join(each.parts): each.status.st_mtime for each in workspace.walk() if each.status.st_mtime > began}
    return [path for path, time in changed.items() if path in names and (time > ended or path not in said)]


def _add_note(entry: Entry, parts: list[Part], paths: list[str]) -> None:
    message: Message = entry.message or {}
    more = f", and {len(paths) - _MOST_NAMED} more" if len(paths) > _MOST_NAMED else ""
    note = f"[Files in the workspace: {', '.join(paths[:_MOST_NAMED])}{more}]"
    parts = [*parts, {"type": "text", "text": note}]
    only_text = all(part.keys() == {"type", "text"} for part in parts)
    entry.shown = entry.shown or message
    entry.message = message | {"content": "\n\n".join(part["text"] or "" for part in parts) if only_text else parts}
