"""`toolway users`. It works on the store itself, and is safe beside running servers."""

import asyncio
import sys
from collections.abc import AsyncIterator
from contextlib import asynccontextmanager
from pathlib import Path
from typing import TYPE_CHECKING, Annotated

import typer

from gateway import private
from gateway.cli.options import ConfigFile, Verbosity, load
from gateway.cli.text import safe
from gateway.errors import ConfigError, GatewayError

if TYPE_CHECKING:
    from gateway.assembly import Kit

app = typer.Typer(help="List named users, export what is theirs, and erase them.", no_args_is_help=True)

Name = Annotated[str, typer.Argument(metavar="USER", help="As their requests named them.")]
Key = Annotated[
    str | None,
    typer.Option(help="The key whose user this is, or `identity` for a person. Needed if several keys have the name."),
]

_PAGE = 1000


@app.command("list")
def list_(
    key: Annotated[str | None, typer.Option(help="Only this key's. `identity` is the issuer's people.")] = None,
    config: ConfigFile = None,
    verbose: Verbosity = 0,
) -> None:
    """Print a line for each user: their key, a tab, and their name."""
    from gateway.runs import users

    async def run() -> None:
        async with _gateway(config, verbose) as kit:
            for each in [key] if key else await users.keys_with_users(kit.engine):
                after = ""
                while names := await users.list_users(kit.engine, each, after, _PAGE):
                    for name in names:
                        print(f"{each}\t{_in_one_line(name)}")
                    after = names[-1]

    asyncio.run(run())


@app.command()
def export(
    user: Name,
    file: Annotated[Path | None, typer.Argument(help="The zip to make. By default, standard output.")] = None,
    key: Key = None,
    config: ConfigFile = None,
    verbose: Verbosity = 0,
) -> None:
    """Write a zip of the user's conversations, files and ledger rows, with no secrets."""
    from gateway.runs import users

    if file is None and sys.stdout.isatty():
        raise typer.BadParameter("A zip cannot be shown. Name a file to write it to.", param_hint="FILE")

    async def run() -> None:
        async with _gateway(config, verbose) as kit:
            owner = key or await _key_of(kit, user)
            if owner is None:
                raise GatewayError(f"No key has a user named {user!r}. See `toolway users list`.")
            if file is None:
                await users.export_user(kit.engine, owner, user, sys.stdout.buffer)
                return
            with open(file, "xb", opener=private.opener) as output:  # noqa: ASYNC230
                try:
                    await users.export_user(kit.engine, owner, user, output)
                except BaseException:
                    file.unlink()
                    raise

    asyncio.run(run())


@app.command()
def erase(user: Name, key: Key = None, config: ConfigFile = None, verbose: Verbosity = 0) -> None:
    """Stop the user's runs, and erase all that is theirs. It cannot be undone, and can be repeated."""

    async def run() -> None:
        async with _gateway(config, verbose) as kit:
            owner = key or await _key_of(kit, user)
            if owner is None:
                print(f"No key has a user named {_in_one_line(user)}, so nothing was erased.")
                return
            kit.runs.serve_cancellations()  # no server may be running
            erased = await kit.erasures.erase(owner, user)
            await kit.erasures.finish_scrubbing()
            ledger = f" The ledger now calls them {erased.pseudonym}." if erased.pseudonym else ""
            print(f"Erased {_in_one_line(user)}, a user of the key {owner}.{ledger}")

    asyncio.run(run())


async def _key_of(kit: "Kit", user: str) -> str | None:
    from gateway.runs import users

    keys = [key for key in await users.keys_with_users(kit.engine) if await users.is_known(kit.engine, key, user)]
    if len(keys) > 1:
        raise ConfigError(f"The keys {', '.join(keys)} each have a user named {user!r}. Choose one with --key.")
    return keys[0] if keys else None


def _in_one_line(name: str) -> str:
    return safe(name).replace("\n", "\\n").replace("\t", "\\t")


@asynccontextmanager
async def _gateway(path: Path | None, verbose: int) -> AsyncIterator["Kit"]:
    """With none of the tools, which could take long to start, or fail to."""
    from msgspec.structs import replace

    from gateway.assembly import build

    config = load(path, verbose)
    if config.stores_in_memory:
        raise ConfigError("sessions.store is memory, so only the server knows its users. Use /api/users.")
    bare = replace(config, plugins=[], tools={}, mcp_servers={}, openapi={}, agents={}, local=False)
    async with await build(replace(bare, rag=replace(config.rag, enabled=False))) as kit:
        kit.secrets.add(config.secrets())
        yield kit
