"""What `toolway chat` does between turns: reading messages, slash commands, and Ctrl-C."""

import asyncio
import re
import shlex
import signal
import sys

from prompt_toolkit import PromptSession
from prompt_toolkit.completion import WordCompleter
from prompt_toolkit.output import create_output
from rich.console import Console
from rich.table import Table
from rich.text import Text

from gateway.cli.display import Prose
from gateway.cli.terminal import Terminal, cut_short
from gateway.cli.text import safe
from gateway.core.options import GatewayOptions
from gateway.errors import GatewayError
from gateway.identity import Principal
from gateway.runs import AgentResult
from gateway.store import MemoryStore
from gateway.toolspec import in_thread

_COMMANDS = {
    "/tools": "List the tools that the model may use",
    "/reset": "Begin a new conversation; the session's files and permissions stay",
    "/help": "Show this",
    "/exit": "Leave, as Ctrl-D does",
}
_KEYS = {"Ctrl-C": "Stop the turn, or clear the line", "Up, Ctrl-R": "Recall an earlier message"}
_COMMAND = re.compile(r"/\w*")  # a message may well begin with a path


class TerminalChat:
    def __init__(self, terminal: Terminal) -> None:
        self._terminal = terminal
        self._say = terminal.display.say
        self._out = Console(markup=False, emoji=False, highlight=False)
        self._editor = _editor() if sys.stdin.isatty() else None
        # Not sys.stdin, whose lock Python needs at exit, when a thread may still be waiting for a line.
        self._pipe = open(0, encoding="utf-8-sig", errors="surrogateescape", closefd=False)  # noqa: SIM115
        self._afresh = False
        self._failed = False

    async def hold(self) -> bool:
        """Until the input ends. False if a turn failed with nobody there to see it."""
        if self._editor:
            self._say(f"Talking to {self._terminal.options['model']}. /help lists the commands, and Ctrl-D leaves.")
        while (line := await self._read()) not in (None, "/exit", "/quit"):
            try:
                if line and _COMMAND.fullmatch(line):
                    await self._command(line)
                elif line:
                    await self._answer(line)
            except GatewayError as error:
                self._failed = True
                self._say(error.message, "red")
        await self._say_goodbye()
        return bool(self._editor) or not self._failed

    async def _read(self) -> str | None:
        if not self._editor:
            line = await in_thread(self._pipe.readline)
            return line.strip() if line else None
        try:
            return (await self._editor.prompt_async([("bold", "> ")])).strip()
        except KeyboardInterrupt:
            self._say("Ctrl-D leaves.")
            return ""
        except EOFError:
            return None

    async def _answer(self, message: str) -> None:
        result = await self._turn(message)
        if result is None:
            self._say("Stopped.", "yellow")
            return
        self._afresh = False
        if self._out.is_terminal:
            self._out.print(Prose(result.output), "")
        else:
            print(safe(result.output), flush=True)
        reason = cut_short(result)
        if reason and result.stop_reason != "confirmation":
            self._say(reason, "yellow")

    async def _turn(self, message: str) -> AgentResult | None:
        """None if Ctrl-C stopped it."""
        turn = asyncio.create_task(self._terminal.turn(message, history="replace" if self._afresh else None))
        if self._editor:  # set anew for each turn, since a prompt removes it
            asyncio.get_running_loop().add_signal_handler(signal.SIGINT, turn.cancel)
        try:
            await asyncio.wait([turn])
        finally:
            if turn.cancel():
                await asyncio.wait([turn])
        return None if turn.cancelled() else turn.result()

    async def _command(self, name: str) -> None:
        if name == "/tools":
            self._list(await self._tools() or {"": "The model has no tools."})
        elif name == "/reset":
            self._afresh = True
            self._say("Your next message begins a new conversation.")
        elif name == "/help":
            self._list(_COMMANDS | _KEYS)
        else:
            self._say(f"There is no command {name}. There are {', '.join(_COMMANDS)}.", "yellow")

    async def _tools(self) -> dict[str, str]:
        kit = self._terminal.kit
        options = self._terminal.options
        name = options["model"] or ""
        allowed = options["allowed_tools"]
        agent = kit.engine.agents.get(name)
        policy = await kit.access.policy(Principal(), GatewayOptions(session_id=options["session_id"]))
        if agent:
            policy.use_agent(name, kit.engine.agents)
        if allowed is not None:
            policy.narrow(list(allowed))
        if all(limit is None for limit in policy.limits):
            model = (agent.model or kit.models.default_model()) if agent else name
            policy.narrow(kit.models.serving(model).settings.default_tools)
        return {
            each.name: ("(needs approval) " if each.approval else "") + " ".join(each.tool.description.split())
            for each in kit.executor.permitted(policy)
        }

    def _list(self, rows: dict[str, str]) -> None:
        table = Table.grid(padding=(0, 2), expand=True)
        table.add_column(style="cyan", no_wrap=True)
        table.add_column(no_wrap=True, overflow="ellipsis", ratio=1)
        for name, meaning in rows.items():
            table.add_row(Text(name), Text(safe(meaning)))
        self._out.print(table)

    async def _say_goodbye(self) -> None:
        kit = self._terminal.kit
        session_id = self._terminal.options["session_id"] or ""
        if self._editor and not isinstance(kit.store, MemoryStore):
            session = await kit.sessions.get_session(session_id)
            if session and session.record.last_entry:
                self._say(f"To continue it, pass --session {shlex.quote(session_id)}")


def _editor() -> PromptSession[str]:
    completer = WordCompleter(list(_COMMANDS), meta_dict=_COMMANDS, sentence=True)
    return PromptSession(completer=completer, complete_while_typing=False, output=create_output(always_prefer_tty=True))
