"""The auto loop for a Python program, with no server."""

import asyncio
from collections.abc import AsyncGenerator, Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Any, Literal, TypedDict, Unpack

import msgspec
from msgspec.structs import replace

from gateway.common.tasks import uninterrupted
from gateway.config import DEFAULT_AGENT, DEFAULT_KEY
from gateway.core.ask import Ask, Storage
from gateway.core.messages import Message, text_of
from gateway.core.options import Format
from gateway.dialects import CHAT
from gateway.errors import BadRequestError, ErrorScope, GatewayError
from gateway.events import Abandoned, CitedSource, Emit, Event, Finished, Output, StopReason, ToolReturned
from gateway.executor import CallReport
from gateway.identity import Principal
from gateway.records import RequestActivity
from gateway.runs.admission import admit, on_a_tape
from gateway.runs.background import BackgroundRuns
from gateway.runs.engine import Engine
from gateway.runs.events import Began, Ended
from gateway.runs.following import Feed
from gateway.runs.gate import Gate, Stop
from gateway.runs.responses import not_found
from gateway.runs.run import Run, answered
from gateway.session import layout
from gateway.turn import Turn


class RunOptions(TypedDict, total=False):
    session_id: str | None
    """Gets or creates the session."""
    max_steps: int | None
    allowed_tools: Sequence[str] | None
    """Names or globs, for this turn alone."""
    collections: Sequence[str] | None
    """Names or globs, of the knowledge base's collections that this turn may search."""
    history: Literal["merge", "replace"] | None
    history_after: int | None
    context: Any
    """Any JSON, for tools and hooks."""
    model: str | None
    """An agent or a model. By default the one that the session pins, or `agent`."""
    user: str | None
    format: Format | None
    workspace: str | Path | None
    """A folder for the tools to work in, in place of the session's."""
    params: dict[str, Any] | None
    """Other fields of the chat request, such as `temperature` or `response_format`."""


@dataclass(frozen=True, kw_only=True)
class AgentResult:
    output: str
    """The answer: the last step's text, without what the model said between its calls."""
    message: Message
    """The reply as an HTTP client gets it, with the text of every step."""
    steps: int
    prompt_tokens: int
    completion_tokens: int
    used_tools: list[str]
    """Each tool that was called, once, in order."""
    stop_reason: StopReason | None
    finish_reason: str
    session_id: str | None
    tool_results: list[CallReport]
    sources: list[CitedSource]
    """The passages of the knowledge base that the answer cites."""

    @classmethod
    def of(cls, events: Sequence[Event]) -> "AgentResult":
        """From all the events of a turn."""
        finished = events[-1]
        assert isinstance(finished, Finished)
        report = finished.report
        message = finished.message
        last_step = max(
            (index for index, event in enumerate(events) if isinstance(event, ToolReturned | Abandoned)), default=0
        )
        answer = "".join(event.text for event in events[last_step:] if isinstance(event, Output))
        return cls(
            output=answer.lstrip("\n") or message.get("refusal") or text_of(message),
            message=message,
            steps=report.steps,
            prompt_tokens=finished.usage["prompt_tokens"],
            completion_tokens=finished.usage["completion_tokens"],
            used_tools=list(dict.fromkeys(each.metadata.tool_name for each in report.tool_results)),
            stop_reason=report.stop_reason,
            finish_reason=finished.finish_reason,
            session_id=report.session_id,
            tool_results=report.tool_results,
            sources=report.sources,
        )


class Agent:
    """A task is a user's text, or a list of OpenAI messages. A turn that fails raises a `GatewayError`."""

    def __init__(self, engine: Engine, gate: Gate, background: BackgroundRuns) -> None:
        self._background = background
        self._engine = engine
        self._gate = gate

    async def run(self, task: str | Sequence[Message], **options: Unpack[RunOptions]) -> AgentResult:
        events = self._events(_ask(task, options, stream=False), options)
        return AgentResult.of([event async for event in events])

    def stream(self, task: str | Sequence[Message], **options: Unpack[RunOptions]) -> AsyncGenerator[Event]:
        """The loop's events, ending with `Finished`. Closing it, as `contextlib.aclosing` does, stops the turn."""
        return self._events(_ask(task, options, stream=True), options)

    async def start(self, task: str | Sequence[Message], **options: Unpack[RunOptions]) -> str:
        """Store a turn, and return its id. It runs in any process on the same store, and outlives this one."""
        self._background.serve()
        echo = {"echo": {"background": True, "store": True}}
        ask = replace(_ask(task, options, stream=True), storage=Storage(background=True), for_writer=echo)
        turn = on_a_tape(self._engine, await self._admit(ask, options))
        feed = await self._background.submit(Run(self._engine, turn), is_the_programs=True)
        return feed.run_id

    async def follow(self, run_id: str) -> AsyncGenerator[Event]:
        """A started turn's events from its first, ending with `Finished`. Closing this leaves the turn running."""
        self._background.serve()
        async for news, _ in (await self._feed(run_id)).to_the_end(self._gate):
            if isinstance(news, Ended):
                yield news.finished()
            elif not isinstance(news, Began):
                yield news

    async def cancel(self, run_id: str) -> None:
        """Stop a started turn, and wait for its end. One that has ended is left as it is."""
        self._background.serve()
        await self._feed(run_id)
        await self._background.cancel(run_id)

    async def default_model(self, session_id: str | None) -> str:
        """The model that the session pins, or else the default agent."""
        record = await layout.load(self._engine.store, layout.home_of(DEFAULT_KEY, session_id)) if session_id else None
        return (record and record.model) or DEFAULT_AGENT

    async def _events(self, ask: Ask, options: RunOptions) -> AsyncGenerator[Event]:
        """The turn has a task of its own, so that a reader who walks away cannot leave its session locked."""
        news: asyncio.Queue[Event | None] = asyncio.Queue()
        stopped: list[GatewayError] = []

        def stop(reason: GatewayError) -> None:
            stopped.append(reason)
            work.cancel()

        def ended(_: object) -> None:
            self._gate.leave(stop)
            news.put_nowait(None)

        self._gate.enter(stop)
        work = asyncio.create_task(self._take_turn(ask, options, news.put, stop))
        work.add_done_callback(ended)
        try:
            while (event := await news.get()) is not None:
                yield event
            if stopped and work.cancelled():
                raise stopped[0]
            work.result()
        finally:
            if work.cancel():
                await uninterrupted(asyncio.wait([work]))

    async def _feed(self, run_id: str) -> Feed:
        if feed := await self._background.find(run_id):
            return feed
        raise not_found(run_id)

    async def _admit(self, ask: Ask, options: RunOptions) -> Turn:
        model = options.get("model") or await self.default_model(ask.options.session_id)
        turn = await admit(self._engine, Principal(user=options.get("user")), replace(ask, model=model))
        if workspace := options.get("workspace"):
            turn.policy.workspace = Path.cwd() / workspace
        return turn

    async def _take_turn(self, ask: Ask, options: RunOptions, emit: Emit, stop: Stop) -> None:
        run = Run(self._engine, await self._admit(ask, options))
        if person := run.turn.policy.person:
            asker = RequestActivity(self._engine.recorder, id="", method="", headers={}, began=person.began)
            asker.key = person.key
            asker.user = person.name
            self._gate.name(stop, asker)
        with ErrorScope():
            try:
                finished = await _finish(run, emit)
            except GatewayError as error:
                raise run.explain(error) from None
            await emit(finished)


async def _finish(run: Run, emit: Emit) -> Finished:
    async with run.accounted(), run.placed():
        try:
            finished = await run.auto(emit)
            assert finished, "only a background run is put down"
            await run.end(answered(finished))
        except BaseException as error:
            await run.fail(error)
            raise
    return finished


def _ask(task: str | Sequence[Message], options: RunOptions, stream: bool) -> Ask:
    if unknown := options.keys() - RunOptions.__annotations__.keys():
        raise TypeError(f"There is no option {min(unknown)!r}; there are {', '.join(RunOptions.__annotations__)}")
    same = ("session_id", "max_steps", "history", "history_after", "context", "format", "collections")
    body = {
        **(options.get("params") or {}),
        "messages": [{"role": "user", "content": task}] if isinstance(task, str) else task,
        "stream": stream,
        "gateway": {"mode": "auto", "tools": options.get("allowed_tools")} | {n: options.get(n) for n in same},
    }
    try:
        return CHAT.read_request(msgspec.json.encode(body), {})
    except UnicodeEncodeError:
        raise BadRequestError("The task holds bytes that are not UTF-8 text.", param="messages") from None
