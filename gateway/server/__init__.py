"""Serving a gateway on a port, in one `process` or in several `workers`."""

import asyncio
import errno
import os
import socket
from contextlib import AsyncExitStack
from functools import partial
from pathlib import Path

from gateway import knowledge
from gateway.assembly import open_store
from gateway.common.hosts import is_loopback
from gateway.config import Config
from gateway.errors import ConfigError, UnavailableError
from gateway.identity import Keyring
from gateway.identity.live_keys import LiveKeys
from gateway.server import process
from gateway.server.workers import supervise

BACKLOG = 4096


def listen(config: Config, host: str, port: int, workers: int = 1) -> socket.socket:
    """Take the port before anything slow starts, having refused what would be unsafe or wrong."""
    if not (config.keys or config.identity or is_loopback(host) or asyncio.run(_may_have_live_keys(config))):
        raise ConfigError(
            f"With no keys, only loopback is served, not {host}. "
            "Set TOOLWAY_API_KEY or `keys`, or run `toolway keys create NAME --admin`."
        )
    if workers > 1 and not config.redis_url:
        raise ConfigError("Several workers need redis_url, or each would have its own cache and its own limits.")
    if workers > 1 and config.local:
        raise ConfigError("The local model needs a single worker, or each would load its own copy.")
    knowledge.check_workers(config, workers)
    try:
        family = socket.AF_INET6 if ":" in host else socket.AF_INET
        return socket.create_server((host, port), family=family, backlog=BACKLOG)
    except OSError as error:
        cause = os.strerror(error.errno) if error.errno and error.errno > 0 else "No such host"
        hint = " Stop what is using it, or pass another --port." if error.errno == errno.EADDRINUSE else ""
        raise ConfigError(f"Cannot listen on {host}:{port}: {cause.lower()}.{hint}") from None


async def _may_have_live_keys(config: Config) -> bool:
    """While the store is away nobody knows, and the gateway lets nobody in until it does."""
    async with AsyncExitStack() as stack:
        try:
            store, _ = await open_store(config, stack)
            return bool(await LiveKeys(store, Keyring([])).read())
        except UnavailableError:
            return True


def run(config: Config, path: Path | None, listener: socket.socket, workers: int = 1) -> None:
    """Return once a signal has stopped the gateway. `path` is where SIGHUP reads the configuration from."""
    with knowledge.serving(config, listener):
        if workers == 1:
            process.serve(config, [], path, listener, BACKLOG)
        else:
            supervise(workers, config, path, partial(process.serve, path=path, listener=listener, backlog=BACKLOG))
