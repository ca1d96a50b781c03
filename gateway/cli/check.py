"""`toolway check`."""

import asyncio
import logging

import typer

from gateway.cli.options import ConfigFile, Local, Verbosity, load
from gateway.cli.text import counted, safe


def check(local: Local = False, config: ConfigFile = None, verbose: Verbosity = 0) -> None:
    """Say what is wrong, and how to mend it.

    It reads the configuration, and tries each upstream, store, plugin and MCP server, and the knowledge base. An
    upstream is asked for its models, and for one token only if it does not list its default model.

    The exit code is 0 if all is well, 1 if something does not work, and 2 if the configuration cannot be read.
    """
    from rich.console import Console
    from rich.text import Text

    from gateway.cli.probes import findings

    settings = load(config, verbose, local=local)
    if not verbose:  # its warnings would say each thing twice
        logging.getLogger("toolway").setLevel(logging.ERROR)
    console = Console(soft_wrap=True, highlight=False)

    async def report() -> int:
        problems = 0
        async for finding in findings(settings, config):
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
