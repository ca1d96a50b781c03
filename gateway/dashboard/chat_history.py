"""The end of a session's conversation, in the parts that the playground draws."""

import asyncio
from collections.abc import Iterator
from typing import Any

import msgspec
from msgspec import Struct

from gateway.core.messages import Message, attachments_of, text_of
from gateway.dashboard.answers import answer_html
from gateway.dialects.responses import ids
from gateway.runs.engine import Engine
from gateway.session import Entry, Session

_MOST_ENTRIES = 200
_LONGEST_RESULT = 20_000


class ShownQuestion(Struct, tag="question"):
    text: str
    files: list[str]


class ShownAnswer(Struct, tag="answer"):
    html: str


class ShownCall(Struct, tag="step"):
    call_id: str
    tool_name: str
    arguments: str
    formatted: str = ""
    success: bool | None = None
    """None for a call that the gateway did not run to its end."""
    cached: bool = False
    elapsed_ms: float = 0


class ShownNote(Struct, tag="note"):
    text: str


class _Report(Struct):
    stop_reason: str | None = None
    usage: Any = None
    files: list[Any] = []
    sources: list[Any] = []


class ResponseEnd(Struct, tag="ending"):
    """A response, less its output and its tools' results, which are on the tape."""

    status: str = "completed"
    error: Any = None
    incomplete_details: Any = None
    usage: Any = None
    gateway: _Report | None = None


Part = ShownQuestion | ShownAnswer | ShownCall | ShownNote | ResponseEnd


class ChatHistory(Struct):
    parts: list[Part] = []
    response_id: str | None = None
    """The response that is running. Its steps are left out of `parts`, since its stream has them all."""


async def history_of(session: Session, engine: Engine) -> ChatHistory:
    running = await engine.responses.load(session.record.response_id) if session.record.response_id else None
    tape = await session.tape()
    branch = tape.path_to(tape.message(running.record.question or 0)) if running else tape.branch
    entries = (await session.reader.page_of(branch[-_MOST_ENTRIES:][::-1]))[::-1]
    endings = {entry.id: await _ending(entry.turn, engine) for entry in entries if entry.turn}
    parts = await asyncio.to_thread(lambda: list(_parts(entries, endings)))
    if parts and not running and not isinstance(parts[-1], ResponseEnd):
        parts.append(ShownNote("This turn has no answer. It may have been stopped, or have failed."))
    if len(entries) < len(branch):
        parts.insert(0, ShownNote("Earlier messages are on the timeline."))
    return ChatHistory(parts, running.record.id if running else None)


async def _ending(turn_id: str, engine: Engine) -> ResponseEnd | None:
    """Only a turn that came by the Responses API has one."""
    stored = await engine.responses.load(ids.of_response(turn_id), "response")
    body = stored.parts["response"] if stored else None
    return msgspec.json.decode(body, type=ResponseEnd) if body else None


def _parts(entries: list[Entry], endings: dict[int, ResponseEnd | None]) -> Iterator[Part]:
    steps: dict[str, ShownCall] = {}
    for entry in entries:
        message = entry.message or {}
        if entry.role == "user" and entry.seen:
            yield ShownQuestion(text_of(entry.seen), [_name_of(each) for each in attachments_of(entry.seen)])
        elif entry.role == "assistant":
            if text := text_of(message) or message.get("refusal"):
                yield ShownAnswer(answer_html(text))
            steps = {step.call_id: step for step in _steps_of(message)}
            yield from steps.values()
            if not steps:
                yield endings.get(entry.id) or ResponseEnd()
        elif entry.role == "tool" and (step := steps.get(message["tool_call_id"])):
            step.formatted = text_of(message)[:_LONGEST_RESULT]
            if entry.call:
                step.success, step.cached, step.elapsed_ms = (
                    entry.call.success,
                    entry.call.cached,
                    entry.call.elapsed_ms,
                )


def _steps_of(message: Message) -> Iterator[ShownCall]:
    for call in message.get("tool_calls") or ():
        function = call.get("function") or {}
        yield ShownCall(call["id"], function.get("name", ""), function.get("arguments", "{}"))


def _name_of(attachment: dict[str, Any]) -> str:
    file = attachment.get("file")
    name = file.get("filename") if isinstance(file, dict) else None
    return str(name or attachment.get("type", "file").removesuffix("_url"))
