"""`toolway keys`. It changes the store itself, so it needs no key, and running servers follow within a second."""

import asyncio
import getpass
import sys
from collections.abc import Awaitable, Callable
from contextlib import AsyncExitStack, suppress
from pathlib import Path
from typing import TYPE_CHECKING, Annotated, Any

import msgspec
import typer

from gateway.cli.options import ConfigFile, Verbosity, load
from gateway.cli.text import safe
from gateway.errors import BadRequestError, ConfigError

if TYPE_CHECKING:
    from gateway.api.key_admin import KeyAdmin, KeyView

app = typer.Typer(help="Make, change, rotate and revoke API keys.", no_args_is_help=True)

Name = Annotated[str, typer.Argument(help="The key's name.")]
Settings = Annotated[
    list[str] | None,
    typer.Argument(
        metavar="[SETTING=VALUE]...",
        help="A key's settings as in toolway.yaml, or expires_at. Such as: usd_per_day=5 'models=gpt-*,agent'",
    ),
]


@app.command("list")
def list_(
    revoked: Annotated[bool, typer.Option("--revoked", help="Include revoked keys.")] = False,
    config: ConfigFile = None,
    verbose: Verbosity = 0,
) -> None:
    """Show the keys and their settings, one on a line."""
    from gateway.config import KeySettings

    defaults = msgspec.to_builtins(KeySettings(name="-", key="-"))
    views = [msgspec.to_builtins(view) for view in _run(config, verbose, lambda admin: admin.list(revoked=revoked))]
    width = max((len(view["name"]) for view in views), default=0)
    for view in views:
        head = f"{view.pop('name'):{width}}  {view.pop('state'):7}  {view.pop('source'):4}"
        del view["created_at"]
        shown = (f"{name}={_written(value)}" for name, value in view.items() if value != defaults.get(name))
        print(safe(f"{head}  {' '.join(shown)}".rstrip()))
    if not views:
        print("There are no keys. Make one with: toolway keys create NAME --admin", file=sys.stderr)


@app.command()
def create(
    name: Name,
    settings: Settings = None,
    admin: Annotated[bool, typer.Option("--admin", help="The same as admin=true. The first key needs it.")] = False,
    reuse_name: Annotated[
        bool, typer.Option("--reuse-name", help="Take an earlier key's name, with its sessions, files and spend.")
    ] = False,
    config: ConfigFile = None,
    verbose: Verbosity = 0,
) -> None:
    """Make a key, and write its secret to standard output. It cannot be shown again."""
    from gateway.api.key_admin import NewKey

    given = settings or []
    if admin:
        given = ["admin=true", *given]
    new = _read(NewKey, given, name=name, reuse_name=reuse_name)
    _show_secret(_run(config, verbose, lambda keys: keys.create(new), f"create {name}", new))


@app.command()
def change(name: Name, settings: Settings = None, config: ConfigFile = None, verbose: Verbosity = 0) -> None:
    """Change the settings that are given. The value null lifts a limit; for every collection, give 'collections=*'."""
    from gateway.api.key_admin import KeyChange

    if not settings:
        raise BadRequestError("Say what to change, such as usd_per_day=5.")
    changes = _read(KeyChange, settings)
    _run(config, verbose, lambda keys: keys.change(name, changes), f"change {name}", changes)
    print(f"Changed the key {safe(name)}.")


@app.command()
def rotate(
    name: Name,
    overlap_seconds: Annotated[
        float, typer.Option(min=0, max=1e8, help="How long the old secret goes on working.")
    ] = 0,
    config: ConfigFile = None,
    verbose: Verbosity = 0,
) -> None:
    """Give a key a new secret, and write that to standard output."""
    details = {"overlap_seconds": overlap_seconds}
    _show_secret(_run(config, verbose, lambda keys: keys.rotate(name, overlap_seconds), f"rotate {name}", details))


@app.command()
def revoke(name: Name, config: ConfigFile = None, verbose: Verbosity = 0) -> None:
    """End a key and its tokens for good. Its sessions stay."""
    _run(config, verbose, lambda keys: keys.revoke(name), f"revoke {name}")
    print(f"Revoked the key {safe(name)}.")


def _run(
    path: Path | None, verbose: int, work: Callable[["KeyAdmin"], Awaitable[Any]], action: str = "", details: Any = None
) -> Any:
    """With an `action`, the work is a change, and goes into the audit trail."""
    from gateway.api.key_admin import KeyAdmin
    from gateway.assembly import open_store
    from gateway.common.redaction import Secrets
    from gateway.identity import Keyring, Meter
    from gateway.identity.live_keys import LiveKeys
    from gateway.records.ledger import Ledger

    config = load(path, verbose)
    if config.stores_in_memory:
        raise ConfigError("sessions.store is memory, so only the server has its keys. Use /api/keys.")

    async def run() -> Any:
        async with AsyncExitStack() as stack:
            store, redis = await open_store(config, stack)
            keyring = Keyring.of(config)
            ledger = Ledger(config, Secrets(config.secrets()), store)
            stack.push_async_callback(ledger.close)
            meter = Meter(store, redis)
            stack.push_async_callback(meter.flush)
            outcome = await work(KeyAdmin(LiveKeys(store, keyring), keyring, meter, ledger))
            if action:
                arguments = msgspec.to_builtins(details)
                await ledger.keep_event(
                    "admin", "(terminal)", action=f"toolway keys {action}", arguments=arguments, user=_login()
                )
            return outcome

    return asyncio.run(run())


def _read(kind: Any, settings: list[str], **more: Any) -> Any:
    """Each value is read as its setting's type wants it: a list has commas between its items."""
    from gateway.core.decoding import convert

    lists = {each.name for each in msgspec.structs.fields(kind) if "list[" in str(each.type)}
    given: dict[str, Any] = {}
    for setting in settings:
        name, equals, text = (part.strip() for part in setting.partition("="))
        name = name.replace("-", "_")
        if not equals:
            raise BadRequestError(f"{setting!r} is not SETTING=VALUE, such as usd_per_day=5.")
        if name == "user" and text != "null":
            given[name] = text
        elif name == "approver" and text.lower() in ("true", "false"):
            given[name] = text.lower() == "true"
        elif name in lists and text != "null":
            given[name] = [item for each in text.strip("[]").split(",") if (item := each.strip(" \"'"))]
        elif name == "expires_at" and len(text) == len("2000-01-01") and "-" in text:
            given[name] = f"{text}T00:00:00Z"
        else:
            given[name] = text
            with suppress(ValueError):
                given[name] = msgspec.json.decode(text.lower())
    return convert(given | more, kind)


def _written(value: Any) -> str:
    if isinstance(value, list):
        return ",".join(value)
    return "true" if value is True else str(value)


def _show_secret(view: "KeyView") -> None:
    print(f"This is the secret of the key {safe(view.name)}. Keep it now: it cannot be shown again.", file=sys.stderr)
    print(view.key)


def _login() -> str | None:
    try:
        return getpass.getuser()
    except (KeyError, OSError):  # in a container, a user may have no name
        return None
