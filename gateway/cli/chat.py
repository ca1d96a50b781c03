"""`toolway chat`."""

import asyncio
import secrets

import typer

from gateway.cli.options import ConfigFile, Local, MaxSteps, Model, SessionId, Tools, Verbosity, Workspace, load


def chat(
    session: SessionId = None,
    workspace: Workspace = None,
    model: Model = None,
    tools: Tools = None,
    max_steps: MaxSteps = None,
    local: Local = False,
    config: ConfigFile = None,
    verbose: Verbosity = 0,
) -> None:
    """Hold a conversation. Ctrl-C stops the turn, and Ctrl-D leaves.

    `/tools` lists the tools, `/reset` starts afresh, and `/help` shows the rest. Where standard input is not a
    terminal, each of its lines is a message, and the exit code is 1 if a turn failed.
    """
    from gateway.cli.conversation import TerminalChat
    from gateway.cli.terminal import open_terminal, turn_options

    options = turn_options(session or f"chat-{secrets.token_hex(4)}", workspace, model, tools, max_steps)

    async def converse() -> bool:
        async with open_terminal(load(config, verbose, local=local), options, verbose) as terminal:
            return await TerminalChat(terminal).hold()

    if not asyncio.run(converse()):
        raise typer.Exit(1)
