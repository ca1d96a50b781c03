"""A gateway inside the command's own process, and a turn of it as a person watches it."""

import asyncio
import sys
from collections.abc import AsyncIterator
from contextlib import aclosing, asynccontextmanager
from dataclasses import dataclass
from pathlib import Path
from typing import Unpack

from gateway.assembly import Kit, build
from gateway.cli import approval
from gateway.cli.display import Display
from gateway.cli.options import tool_names
from gateway.cli.text import DEMONSTRATION, NO_MODEL, counted
from gateway.common.patterns import is_glob, matches
from gateway.config import Config
from gateway.errors import ConfigError
from gateway.events import ApprovalRequired
from gateway.runs.agent import AgentResult, RunOptions
from gateway.session.records import check_session_id
from gateway.tools.knowledge import KnowledgeBaseTool

_POLL_SECONDS = 0.2


@dataclass
class Terminal:
    kit: Kit
    display: Display
    options: RunOptions

    async def turn(self, task: str, **more: Unpack[RunOptions]) -> AgentResult:
        """Show each step as it happens. The answer is the caller's to print."""
        events = []
        with self.display.turn():
            async with aclosing(self.kit.agent.stream(task, **(self.options | more))) as stream:
                async for event in stream:
                    events.append(event)
                    self.display.show(event)
                    if isinstance(event, ApprovalRequired):
                        await approval.handle(event.approval, self.kit, self.display)
        return AgentResult.of(events)

    async def wait_for_index(self) -> None:
        """A single task gets no second chance at documents that are yet to be indexed."""
        base = self.kit.knowledge
        agent = self.kit.engine.agents.get(self.options["model"] or "")
        limits = [self.options["allowed_tools"], agent.tools if agent else None]
        if base and all(matches(limit, KnowledgeBaseTool.name) for limit in limits):
            self.display.say("Opening the knowledge base. A running server, or --tools without it, saves the wait.")
            while base.status().state in ("starting", "indexing"):  # noqa: ASYNC110 - it works in a thread
                await asyncio.sleep(_POLL_SECONDS)


def turn_options(
    session: str | None, workspace: Path | None, model: str | None, tools: str | None, max_steps: int | None
) -> RunOptions:
    if session is not None:
        check_session_id(session)
    allowed = tool_names(tools)
    return RunOptions(session_id=session, workspace=workspace, model=model, allowed_tools=allowed, max_steps=max_steps)


@asynccontextmanager
async def open_terminal(config: Config, options: RunOptions, verbosity: int) -> AsyncIterator[Terminal]:
    if config.local:
        print(DEMONSTRATION, file=sys.stderr)
    elif not config.upstreams:
        raise ConfigError(NO_MODEL)
    async with await build(config) as kit:
        for name in options.get("allowed_tools") or ():
            if not is_glob(name) and name not in kit.registry:
                known = ", ".join(listing.name for listing in kit.registry)
                raise ConfigError(f"--tools names {name!r}, which is no tool. There are: {known}.")
        if kit.local_start:
            await kit.local_start
        options["model"] = options.get("model") or await kit.agent.default_model(options["session_id"])
        yield Terminal(kit, Display(whole=verbosity > 0), options)


def cut_short(result: AgentResult) -> str | None:
    """Why the answer may be incomplete, if it may."""
    if result.stop_reason == "max_steps":
        return f"The model had to answer after {counted(result.steps, 'step')} (--max-steps, or the agent's max_steps)."
    if result.stop_reason == "repeated":
        return "The model kept repeating its calls, and was stopped."
    if result.stop_reason == "confirmation":
        return "A call needs your confirmation. Answer in the same --session, or use `toolway chat`."
    if result.finish_reason != "stop":
        return f"The provider cut the answer short ({result.finish_reason})."
    return None
