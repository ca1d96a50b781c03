"""The options that every subcommand takes."""

import logging
from pathlib import Path
from typing import TYPE_CHECKING, Annotated

import typer

if TYPE_CHECKING:
    from gateway.config import Config

ConfigFile = Annotated[
    Path | None, typer.Option("--config", metavar="FILE", help="The configuration; ./toolway.yaml where it exists.")
]
Verbosity = Annotated[
    int, typer.Option("--verbose", "-v", count=True, show_default=False, help="Log more; up to -vvv.", metavar="")
]
Local = Annotated[bool, typer.Option("--local", help="Use the small demonstration model in place of the upstreams.")]


def load(path: Path | None, verbosity: int = 0, *, local: bool = False) -> "Config":
    """Read the configuration, and set up the logs: warnings alone at a verbosity of 0."""
    from msgspec.structs import replace

    from gateway.config import Config
    from gateway.redaction import Secrets
    from gateway.telemetry import logs

    config = Config.from_env(path)
    logs.set_up(Secrets(config.secrets()), max(logging.WARNING - 10 * verbosity, logging.DEBUG))
    return replace(config, local=True) if local else config
