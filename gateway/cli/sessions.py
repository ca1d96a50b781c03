"""`toolway sessions`: export and import, which is also how sessions move between stores."""

import asyncio
import sys
from collections.abc import AsyncIterator
from contextlib import AsyncExitStack, asynccontextmanager
from pathlib import Path
from typing import TYPE_CHECKING, Annotated

import typer

from gateway.cli.options import ConfigFile, Verbosity, load
from gateway.cli.text import counted
from gateway.errors import ConfigError

if TYPE_CHECKING:
    from gateway.session import SessionManager

app = typer.Typer(help="Export and import sessions, as JSONL.", no_args_is_help=True)


@app.command("export")
def export(
    session_ids: Annotated[list[str] | None, typer.Argument(metavar="[ID]...", help="By default, all.")] = None,
    key: Annotated[
        str | None, typer.Option(help="Whose sessions. By default every key's, or `default` with ids.")
    ] = None,
    config: ConfigFile = None,
    verbose: Verbosity = 0,
) -> None:
    """Write sessions and their tapes to standard output. Their files stay in the workspace folder."""
    from gateway.config import DEFAULT_KEY
    from gateway.session.transfer import export_session

    async def run() -> None:
        async with _sessions(config, verbose) as sessions:
            chosen = [await sessions.require_session(each, key=key or DEFAULT_KEY) for each in session_ids or ()]
            for session in chosen or [each async for each in sessions.list_sessions(key=key, deleted=True)]:
                async for lines in export_session(session, sessions.zone):
                    sys.stdout.buffer.write(lines)

    asyncio.run(run())


@app.command("import")
def import_(
    file: Annotated[typer.FileBinaryRead, typer.Argument(help="An export, or - for standard input.")],
    key: Annotated[str | None, typer.Option(help="Give them to this key, in place of their own.")] = None,
    config: ConfigFile = None,
    verbose: Verbosity = 0,
) -> None:
    """Add the sessions of an export. A fault in the file, or an id that is in use, adds nothing."""
    from gateway.session.transfer import import_sessions

    async def run() -> None:
        async with _sessions(config, verbose) as sessions:
            imported = await import_sessions(sessions, file.read(), key=key)
            print(f"Imported {counted(len(imported), 'session')}.")

    asyncio.run(run())


@asynccontextmanager
async def _sessions(path: Path | None, verbose: int) -> AsyncIterator["SessionManager"]:
    from gateway.assembly import open_store
    from gateway.session import SessionManager

    config = load(path, verbose)
    if config.stores_in_memory:
        raise ConfigError(
            "sessions.store is memory, so only the server has its sessions. "
            "Use GET /api/sessions/ID/export and POST /api/session-imports."
        )
    async with AsyncExitStack() as stack:
        store, _ = await open_store(config, stack)
        yield SessionManager(store, config.sessions, config.workspaces)
