"""`toolway run`."""

import asyncio
import sys
from contextlib import redirect_stdout
from typing import TYPE_CHECKING, Annotated, Any

import typer

from gateway.cli.options import ConfigFile, Local, MaxSteps, Model, SessionId, Tools, Verbosity, Workspace, load
from gateway.cli.text import safe
from gateway.core.encoding import json_text
from gateway.errors import ConfigError, GatewayError

if TYPE_CHECKING:
    from gateway.runs import AgentResult

_CUT_SHORT = 3


def run(
    task: Annotated[list[str], typer.Argument(metavar="TASK", help="What to do, or - to read it from standard input.")],
    as_json: Annotated[
        bool, typer.Option("--json", help="Print the result, or the error, as one JSON object.")
    ] = False,
    session: SessionId = None,
    workspace: Workspace = None,
    model: Model = None,
    tools: Tools = None,
    max_steps: MaxSteps = None,
    local: Local = False,
    config: ConfigFile = None,
    verbose: Verbosity = 0,
) -> None:
    """Do one task. The steps go to standard error, and only the answer to standard output.

    The exit code is 0 for an answer, 1 for a failure, 2 for a fault in the command or the configuration, 3 for an
    answer that a limit cut short, and 130 after Ctrl-C.
    """
    from gateway.cli.terminal import cut_short, open_terminal, turn_options

    text = _read(" ".join(task))

    async def do() -> "AgentResult":
        options = turn_options(session, workspace, model, tools, max_steps)
        async with open_terminal(load(config, verbose, local=local), options, verbose) as terminal:
            await terminal.wait_for_index()
            return await terminal.turn(text)

    try:
        with redirect_stdout(sys.stderr):  # what a plugin prints is no part of the answer
            result = asyncio.run(do())
    except (ConfigError, GatewayError) as error:
        if as_json:
            failure = error if isinstance(error, GatewayError) else GatewayError(str(error), code="configuration")
            _print_json(failure.envelope())
        raise
    if as_json:
        _print_json(result)
    else:
        print(safe(result.output).removesuffix("\n"), flush=True)
    if reason := cut_short(result):
        print(f"toolway: {safe(reason)}", file=sys.stderr)
        raise typer.Exit(_CUT_SHORT)


def _read(task: str) -> str:
    try:
        text = sys.stdin.buffer.read().decode("utf-8-sig") if task == "-" else task
    except UnicodeError:
        raise typer.BadParameter("Standard input is not UTF-8 text.", param_hint="TASK") from None
    if not text.strip():
        raise typer.BadParameter('It is empty. Try: toolway run "What is 6*7?"', param_hint="TASK")
    return text


def _print_json(value: Any) -> None:
    print(safe(json_text(value)), flush=True)
