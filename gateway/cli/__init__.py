"""The `toolway` command. Each subcommand imports what it needs only when it runs, so that `--help` is quick."""

import sys

import typer

from gateway.cli import kb, serve, sessions
from gateway.errors import ConfigError, GatewayError

app = typer.Typer(
    name="toolway",
    help="An OpenAI-compatible gateway that gives any model tools.",
    no_args_is_help=True,
    add_completion=False,
    pretty_exceptions_enable=False,
)
app.command()(serve.serve)
app.add_typer(kb.app, name="kb")
app.add_typer(sessions.app, name="sessions")


def main() -> None:
    try:
        app(prog_name="toolway")
    except (ConfigError, GatewayError) as error:
        print(f"toolway: {error}", file=sys.stderr)
        sys.exit(2 if isinstance(error, ConfigError) else 1)
