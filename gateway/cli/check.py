"""`toolway check`."""

import asyncio
import getpass
import logging
import sys
from typing import Annotated

import typer

from gateway.cli.options import ConfigFile, Local, Verbosity, load
from gateway.cli.text import counted, safe

Token = Annotated[
    bool,
    typer.Option(
        "--token",
        help="Explain a token of the issuer's: whose it is, their roles, and what they may use. It is read from "
        "standard input, so that it stays out of the shell's history and the list of processes.",
    ),
]


def check(local: Local = False, token: Token = False, config: ConfigFile = None, verbose: Verbosity = 0) -> None:
    """Say what is wrong, and how to mend it.

    It reads the configuration, and tries each upstream, store, plugin and MCP server, the issuer and the knowledge
    base. An upstream is asked for its models, and for one token only if it does not list its default model.

    The exit code is 0 if all is well, 1 if something does not work, and 2 if the configuration cannot be read.
    """
    from rich.console import Console
    from rich.text import Text

    from gateway.cli.probes import findings

    settings = load(config, verbose, local=local)
    given = _read_token() if token else None
    if not verbose:  # its warnings would say each thing twice
        logging.getLogger("toolway").setLevel(logging.ERROR)
    console = Console(soft_wrap=True, highlight=False)

    async def report() -> int:
        problems = 0
        async for finding in findings(settings, config, given):
            mark = ("✓ ", "green") if finding.ok else ("✗ ", "red")
            console.print(Text.assemble(mark, (f"{safe(finding.subject)}: ", "bold"), safe(finding.detail)))
            for line in finding.advice.splitlines():
                console.print(Text(f"  {safe(line)}", "yellow"))
            problems += not finding.ok
        return problems

    if problems := asyncio.run(report()):
        console.print(f"\n{counted(problems, 'problem')}.")
        raise typer.Exit(1)
    console.print("\nAll is well.")


def _read_token() -> str:
    text = getpass.getpass("Token: ") if sys.stdin.isatty() else sys.stdin.read()
    return text.strip().removeprefix("Bearer ")
