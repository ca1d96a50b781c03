"""The options that the subcommands share. `--config` and `-v` may also come before the subcommand."""

import logging
from pathlib import Path
from typing import TYPE_CHECKING, Annotated

import typer

if TYPE_CHECKING:
    from gateway.config import Config


def _or_earlier(context: typer.Context, path: Path | None) -> Path | None:
    return path or (context.find_root().params.get("config") if context.parent else None)


def _plus_earlier(context: typer.Context, count: int) -> int:
    return count + (context.find_root().params.get("verbose", 0) if context.parent else 0)


def _folder(path: Path | None) -> Path | None:
    if path and not path.is_dir():
        raise typer.BadParameter(f"{path} is not a folder.")
    return path


ConfigFile = Annotated[
    Path | None,
    typer.Option(
        "--config", metavar="FILE", callback=_or_earlier, help="The configuration; ./toolway.yaml where it exists."
    ),
]
Verbosity = Annotated[
    int,
    typer.Option(
        "--verbose",
        "-v",
        count=True,
        callback=_plus_earlier,
        show_default=False,
        metavar="",
        help="Show more: whole results and notices; with -vv, each call; with -vvv, the libraries' logs.",
    ),
]
Local = Annotated[bool, typer.Option("--local", help="Use the small demonstration model in place of the upstreams.")]

SessionId = Annotated[
    str | None, typer.Option("--session", metavar="ID", help="Continue this session, or start it if it is new.")
]
Workspace = Annotated[
    Path | None,
    typer.Option(
        metavar="DIR", callback=_folder, help="A folder of your own, whose files the tools may read and change."
    ),
]
Model = Annotated[
    str | None, typer.Option(metavar="NAME", help="An agent or a model. By default the session's, or `agent`.")
]
Tools = Annotated[
    str | None,
    typer.Option(metavar="NAMES", help="Allow only these tools: names or globs, separated by commas. '' allows none."),
]
MaxSteps = Annotated[int | None, typer.Option(min=1, metavar="N", help="The most model calls in a turn.")]


def tool_names(tools: str | None) -> list[str] | None:
    """Those of `--tools`."""
    return None if tools is None else tools.replace(",", " ").split()


def load(path: Path | None, verbosity: int = 0, *, local: bool = False) -> "Config":
    """Read the configuration, and set up the logs: warnings alone at a verbosity of 0."""
    from msgspec.structs import replace

    from gateway.common.redaction import Secrets
    from gateway.config import Config
    from gateway.records import logs

    config = Config.from_env(path)
    logs.set_up(Secrets(config.secrets()), logging.WARNING - 10 * verbosity)
    return replace(config, local=True) if local else config
