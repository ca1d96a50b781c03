"""`toolway serve`."""

import sys
from typing import Annotated

import typer

from gateway.cli.options import ConfigFile, Local, Verbosity, load

PROVIDER_HELP = """\
To use a provider:  export LLM_BASE_URL=https://api.deepseek.com/v1 LLM_API_KEY=sk-... LLM_MODEL=deepseek-chat
To use Ollama:      export LLM_BASE_URL=http://localhost:11434/v1 LLM_MODEL=qwen3 LLM_CONTEXT_TOKENS=4096"""

_DEMONSTRATION = """\
Starting SmolLM2-360M on this machine. It is a demonstration: it can use the calculator, and gets much else wrong.
The first start downloads it."""


def serve(
    config: ConfigFile = None,
    host: Annotated[str, typer.Option(help="The address to listen on. Beyond loopback, it needs keys.")] = "127.0.0.1",
    port: Annotated[int, typer.Option(min=0, max=65535, help="0 takes any free port.")] = 8000,
    workers: Annotated[int, typer.Option(min=1, help="Processes. More than one needs redis_url.")] = 1,
    local: Local = False,
    verbose: Verbosity = 0,
) -> None:
    """Serve the gateway. SIGHUP reloads the keys, and SIGTERM lets running turns finish."""
    from gateway import server

    settings = load(config, verbose + 1, local=local)
    with server.listen(settings, host, port, workers) as listener:
        if not settings.upstreams:
            print(f"No model is configured.\n{PROVIDER_HELP}", file=sys.stderr)
        if settings.local:
            print(_DEMONSTRATION, file=sys.stderr)
        server.run(settings, config, listener, workers)
