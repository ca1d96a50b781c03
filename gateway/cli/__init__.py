"""The `toolway` command. Each subcommand imports what it needs only when it runs, so that `--help` is quick.

A subcommand's file holds its options. `run` and `chat` share a `Terminal`, which takes a turn, has the `Display` show
it, and has `approval` ask about it. `chat` adds the `conversation` around the turns, and `check` runs the `probes`.
"""

import gc
import io
import sys
from typing import Annotated, NoReturn

import typer

from gateway.cli import backup, chat, check, credentials, kb, keys, mcp, run, serve, sessions, users
from gateway.cli.options import ConfigFile, Verbosity
from gateway.cli.text import safe
from gateway.errors import ConfigError, GatewayError

_ALLOCATIONS_PER_COLLECTION = 10_000  # at Python's 700, imports and open requests are walked again and again

app = typer.Typer(
    name="toolway",
    no_args_is_help=True,
    add_completion=False,
    rich_markup_mode=None,
    pretty_exceptions_enable=False,
    context_settings={"help_option_names": ["-h", "--help"]},
)
for command in (serve.serve, run.run, chat.chat, mcp.mcp, check.check, backup.backup, backup.restore):
    app.command()(command)
app.add_typer(credentials.app, name="credentials")
app.add_typer(kb.app, name="kb")
app.add_typer(keys.app, name="keys")
app.add_typer(sessions.app, name="sessions")
app.add_typer(users.app, name="users")


def _print_version(asked: bool) -> None:
    if asked:
        from importlib.metadata import version

        print(f"toolway {version('toolway')}")
        raise typer.Exit


@app.callback()
def toolway(
    config: ConfigFile = None,
    verbose: Verbosity = 0,
    version: Annotated[
        bool, typer.Option("--version", callback=_print_version, is_eager=True, help="Print the version.")
    ] = False,
) -> None:
    """An OpenAI-compatible gateway that gives any model tools."""


def main() -> None:
    gc.set_threshold(_ALLOCATIONS_PER_COLLECTION)
    if isinstance(sys.stdout, io.TextIOWrapper):
        sys.stdout.reconfigure(errors="backslashreplace")
    try:
        app(prog_name="toolway")
    except ConfigError as error:
        _fail(str(error), 2)
    except GatewayError as error:
        _fail(error.message, 1)
    except OSError as error:
        _fail(f"{error.filename}: {error.strerror}" if error.filename else str(error), 1)


def _fail(message: str, status: int) -> NoReturn:
    print(f"toolway: {safe(message)}", file=sys.stderr)
    sys.exit(status)
