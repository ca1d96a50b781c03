"""The auto loop for a Python program, with no server."""

from collections.abc import AsyncGenerator, Sequence
from contextlib import aclosing
from dataclasses import dataclass
from pathlib import Path
from typing import Any, TypedDict, Unpack

import msgspec

from gateway.access import Caller
from gateway.chat.events import Event, Finished, StopReason
from gateway.chat.loop import Loop
from gateway.chat.turn import Engine, Turn
from gateway.config import DEFAULT_AGENT
from gateway.executor import CallReport
from gateway.protocol.messages import Message, text_of
from gateway.protocol.request import ChatRequest, Format


class RunOptions(TypedDict, total=False):
    session_id: str | None
    """Gets or creates the session."""
    max_steps: int | None
    allowed_tools: Sequence[str] | None
    """Names or globs, for this turn alone."""
    history_after: int | None
    context: Any
    """Any JSON, for tools and hooks."""
    model: str | None
    """An agent or a model; `agent` by default."""
    user: str | None
    format: Format | None
    workspace: str | Path | None
    """A folder for the tools to work in, in place of the session's."""
    params: dict[str, Any] | None
    """Other fields of the chat request, such as `temperature` or `response_format`."""


@dataclass(frozen=True, kw_only=True)
class AgentResult:
    output: str
    steps: int
    prompt_tokens: int
    completion_tokens: int
    used_tools: list[str]
    """Each tool that was called, once, in order."""
    stop_reason: StopReason | None
    finish_reason: str
    session_id: str | None
    tool_results: list[CallReport]

    @classmethod
    def of(cls, finished: Finished) -> "AgentResult":
        report = finished.report
        return cls(
            output=text_of(finished.message) or finished.message.get("refusal") or "",
            steps=report.steps,
            prompt_tokens=finished.usage["prompt_tokens"],
            completion_tokens=finished.usage["completion_tokens"],
            used_tools=list(dict.fromkeys(each.metadata.tool_name for each in report.tool_results)),
            stop_reason=report.stop_reason,
            finish_reason=finished.finish_reason,
            session_id=report.session_id,
            tool_results=report.tool_results,
        )


class Agent:
    """A task is a user's text, or a list of OpenAI messages. A turn that fails raises a `GatewayError`."""

    def __init__(self, engine: Engine) -> None:
        self._engine = engine

    async def run(self, task: str | Sequence[Message], **options: Unpack[RunOptions]) -> AgentResult:
        *_, finished = [event async for event in self._events(task, options, stream=False)]
        assert isinstance(finished, Finished)
        return AgentResult.of(finished)

    def stream(self, task: str | Sequence[Message], **options: Unpack[RunOptions]) -> AsyncGenerator[Event]:
        """The loop's events, ending with `Finished`. To stop early, close it, as `contextlib.aclosing` does."""
        return self._events(task, options, stream=True)

    async def _events(self, task: str | Sequence[Message], options: RunOptions, stream: bool) -> AsyncGenerator[Event]:
        turn = await Turn.prepare(self._engine, Caller(user=options.get("user")), _request(task, options, stream))
        if workspace := options.get("workspace"):
            turn.grant.workspace = Path.cwd() / workspace
        try:
            with turn.activity():
                async with aclosing(Loop(turn).events()) as events:
                    async for event in events:
                        yield event
        finally:
            await turn.settle()


def _request(task: str | Sequence[Message], options: RunOptions, stream: bool) -> ChatRequest:
    if unknown := options.keys() - RunOptions.__annotations__.keys():
        raise TypeError(f"There is no option {min(unknown)!r}; there are {', '.join(RunOptions.__annotations__)}")
    same = ("session_id", "max_steps", "history_after", "context", "format")
    body = {
        **(options.get("params") or {}),
        "model": options.get("model") or DEFAULT_AGENT,
        "messages": [{"role": "user", "content": task}] if isinstance(task, str) else task,
        "stream": stream,
        "gateway": {"mode": "auto", "tools": options.get("allowed_tools")} | {n: options.get(n) for n in same},
    }
    return ChatRequest.parse(msgspec.json.encode(body), {})
