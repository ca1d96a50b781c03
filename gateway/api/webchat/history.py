"""Turns, as the tape has them. So one that failed still has its steps and its files."""

from bisect import bisect_left
from typing import Any

import msgspec
from msgspec import Struct

from gateway.api.webchat import pictures
from gateway.api.webchat.turns import ChatFile, ChatPage, ChatStep, ChatText, ChatTurn
from gateway.api.webchat.viewer import ChatViewer
from gateway.core.messages import attachments_of, text_of
from gateway.dialects.responses import ids
from gateway.events import CitedSource
from gateway.formatters import SignInLink
from gateway.runs.records import part_name
from gateway.session import Entry
from gateway.session.records import INTERRUPTED, FileRecord
from gateway.turn.files import pictures_in

_TURNS_IN_A_PAGE = 20


class _Usage(Struct):
    prompt_tokens: int = 0
    completion_tokens: int = 0


class _Report(Struct):
    stop_reason: str | None = None
    usage: _Usage | None = None
    files: list[FileRecord] = []
    sources: list[CitedSource] = []
    sign_in: list[SignInLink] = []


class _Incomplete(Struct):
    reason: str | None = None


class _Response(Struct):
    """What a stored response adds to the tape."""

    incomplete_details: _Incomplete | None = None
    gateway: _Report = msgspec.field(default_factory=_Report)


async def page_of(viewer: ChatViewer, branch: list[Entry], *, since: int = 0, before: int | None = None) -> ChatPage:
    """The latest turns of the branch: none that begins ahead of the entry `since`, or at `before` or after it."""
    end = len(branch) if before is None else bisect_left(branch, before, key=lambda entry: entry.id)
    turns: list[ChatTurn] = []
    while end and len(turns) < _TURNS_IN_A_PAGE and not (turns and turns[-1].id <= since):
        start = end - 1
        while start and not _is_a_question(branch[start]):
            start -= 1
        turns.append(await _TurnReader(viewer).read(branch[start:end]))
        end = start
    return ChatPage(viewer.session.record.uid, turns[::-1], has_earlier=end > 0)


async def add_files(viewer: ChatViewer, turn: ChatTurn) -> None:
    """A message is a retry only if it has the same files, and a page that has been reloaded no longer holds them."""
    if not turn.attached:
        return
    reader = viewer.session.reader
    question = await reader.whole(await reader.entry(turn.id))
    for file, part in zip(turn.attached, attachments_of(question.seen or {}), strict=False):
        if file.is_picture:
            file.data = part["image_url"]["url"]
        elif isinstance(part.get("file"), dict):
            file.data = part["file"].get("file_data")


def _is_a_question(entry: Entry) -> bool:
    return entry.role == "user" and entry.seen is not None


class _TurnReader:
    def __init__(self, viewer: ChatViewer) -> None:
        self._viewer = viewer
        self._reader = viewer.session.reader
        self._turn = ChatTurn(id=0)
        self._steps: dict[str, ChatStep] = {}
        self._files: dict[str, ChatFile] = {}

    async def read(self, entries: list[Entry]) -> ChatTurn:
        self._turn.id = entries[0].id
        for entry in entries:
            if _is_a_question(entry):
                self._add_question(await self._reader.whole(entry))
            elif entry.role == "assistant":
                self._add_reply(await self._reader.whole(entry))
            elif entry.role == "tool":
                self._add_result(await self._reader.with_text(entry))
        await self._end(entries[-1])
        self._turn.files = list(self._files.values())
        return self._turn

    def _add_question(self, entry: Entry) -> None:
        message = entry.seen or {}
        self._turn.question = text_of(message)
        for index, part in enumerate(attachments_of(message)):
            file = ChatFile(_name_of(part))
            if pictures.data_of(part):
                file.link = self._viewer.picture(entry.id, index)
                file.is_picture = True
            self._turn.attached.append(file)

    def _add_reply(self, entry: Entry) -> None:
        message = entry.message or {}
        parts = self._turn.parts
        if entry.asks:  # the question that the client got has the text of every step
            parts[:] = [part for part in parts if not isinstance(part, ChatText)]
            message = entry.seen or {}
        text = text_of(message) or message.get("refusal")
        if text:
            parts.append(ChatText(text))
        for call in message.get("tool_calls") or ():
            function = call.get("function") or {}
            step = self._viewer.step(str(function.get("name") or "tool"), function.get("arguments", {}))
            self._steps[call["id"]] = step
            parts.append(step)

    def _add_result(self, entry: Entry) -> None:
        message = entry.message or {}
        step = self._steps.get(message["tool_call_id"])
        if step is None:
            return
        text = text_of(message)
        if entry.call is None:
            step.state = "done"  # the client ran it
            if entry.hidden:
                step.state = "unknown" if text == INTERRUPTED else "not_run"
            return
        self._viewer.end_step(step, entry.call, text)
        taped = pictures_in(message)
        for made in entry.call.files:
            file = self._viewer.file(made)
            if made.path in taped:
                file.link = self._viewer.picture(entry.id, taped.index(made.path))
            self._files[made.path] = file

    async def _end(self, last: Entry) -> None:
        turn = self._turn
        if last.role == "assistant" and not (last.message or {}).get("tool_calls"):
            turn.state = "answered"
            await self._add_response(last)
            return
        # It is noted on an entry that is stored already, so another process's copy of the tape lacks it.
        failure = (await self._reader.entry(last.id)).failure
        if failure and failure.code == "cancelled":
            turn.state = "stopped"
        elif failure:
            turn.state = "failed"
            turn.code = failure.code
            turn.problem = failure.message if self._viewer.sees_details else None

    async def _add_response(self, reply: Entry) -> None:
        """Only a turn that came by the Responses API has one."""
        if reply.turn is None:
            return
        turn = self._turn
        stored = await self._reader.store.value(self._reader.home, part_name(ids.of_response(reply.turn), "response"))
        response = msgspec.json.decode(stored or b"{}", type=_Response)
        report = response.gateway
        turn.code = report.stop_reason
        if response.incomplete_details:
            turn.state = "cut_short"
            turn.code = response.incomplete_details.reason
        turn.sources = [self._viewer.source(each) for each in report.sources]
        turn.sign_in = report.sign_in
        for made in report.files:  # an earlier release's tape does not list them
            if made.path not in self._files:
                self._files[made.path] = self._viewer.file(made)
        if report.usage and self._viewer.sees_details:
            turn.tokens = report.usage.prompt_tokens, report.usage.completion_tokens


def _name_of(attachment: dict[str, Any]) -> str:
    file = attachment.get("file")
    name = file.get("filename") if isinstance(file, dict) else None
    return str(name or attachment.get("type", "file").removesuffix("_url"))
