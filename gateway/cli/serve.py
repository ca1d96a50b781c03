"""`toolway serve`."""

import sys
from typing import Annotated

import typer

from gateway.cli.options import ConfigFile, Local, Verbosity, load
from gateway.cli.text import DEMONSTRATION, PROVIDER_HELP


def serve(
    config: ConfigFile = None,
    host: Annotated[str, typer.Option(help="The address to listen on. Beyond loopback, it needs keys.")] = "127.0.0.1",
    port: Annotated[int, typer.Option(min=0, max=65535, help="0 takes any free port.")] = 8000,
    workers: Annotated[int, typer.Option(min=1, help="Processes. More than one needs redis_url.")] = 1,
    local: Local = False,
    verbose: Verbosity = 0,
) -> None:
    """Serve the gateway. SIGHUP reloads keys, upstreams, agents and tools, and SIGTERM lets running turns finish."""
    from gateway import server

    settings = load(config, verbose + 1, local=local)
    with server.listen(settings, host, port, workers) as listener:
        if not settings.upstreams:
            print(f"No model is configured.\n{PROVIDER_HELP}", file=sys.stderr)
        if settings.local:
            print(DEMONSTRATION, file=sys.stderr)
        server.run(settings, config, listener, workers)
