"""`toolway credentials`. It changes the store itself, and is safe beside running servers."""

import asyncio
from contextlib import AsyncExitStack

import typer

from gateway.cli.options import ConfigFile, Verbosity, load
from gateway.cli.text import counted
from gateway.errors import ConfigError, GatewayError

app = typer.Typer(help="Look after the credentials that are stored for users.", no_args_is_help=True)

HOW_TO_OPEN = "Add the key that they were stored under to TOOLWAY_SECRET_KEY, after a comma, or store them again."


@app.command()
def reencrypt(config: ConfigFile = None, verbose: Verbosity = 0) -> None:
    """Encrypt every credential with the first key of TOOLWAY_SECRET_KEY, so that the others can be dropped.

    Run it once every server has the new key. The exit code is 1 if a credential opens with none of the keys.
    """
    from gateway.assembly import open_store, secret_key_of
    from gateway.executor.credentials import CredentialCensus, Credentials

    settings = load(config, verbose)
    if settings.stores_in_memory:
        raise ConfigError("sessions.store is memory, so no credential outlasts a restart.")

    async def run() -> CredentialCensus:
        async with AsyncExitStack() as stack:
            store, _ = await open_store(settings, stack)
            return await Credentials(store, secret_key_of(settings)).reencrypt()

    before = asyncio.run(run())
    print(f"Encrypted {counted(before.under_earlier_key, 'credential')} again, of {before.total}.")
    if before.unreadable:
        raise GatewayError(f"No key opens {counted(before.unreadable, 'credential')}. {HOW_TO_OPEN}")
