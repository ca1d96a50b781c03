"""One serving process: its start, its signals and its end."""

import asyncio
import gc
import logging
import resource
import signal
import socket
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from pathlib import Path

import uvicorn
import uvloop

from gateway.assembly import Kit, build
from gateway.config import Config
from gateway.records import logs
from gateway.server.connections import limited_protocol
from gateway.server.reloading import Reloader

log = logging.getLogger("toolway")

_IDLE_CONNECTION_SECONDS = 75  # longer than a load balancer's own, so that it is never we who close first


class _Server(uvicorn.Server):
    @contextmanager
    def capture_signals(self) -> Iterator[None]:
        """uvicorn would stop listening at once, and `/ready` could not say that we are draining."""
        yield


def serve(config: Config, reloads: list[Config], path: Path | None, listener: socket.socket, backlog: int) -> None:
    """`reloads` are what SIGHUP has read since `config`, for a worker that starts late."""
    with suppress(ValueError, OSError):  # each open stream takes two descriptors
        hard = resource.getrlimit(resource.RLIMIT_NOFILE)[1]
        resource.setrlimit(resource.RLIMIT_NOFILE, (min(hard, 65536) if hard > 0 else 65536, hard))
    uvloop.run(_serve(config, reloads, path, listener, backlog))


async def _serve(
    config: Config, reloads: list[Config], path: Path | None, listener: socket.socket, backlog: int
) -> None:
    missed: list[int] = []
    signal.signal(signal.SIGHUP, lambda number, _: missed.append(number))  # until there is something to reload
    async with await build(config) as kit:
        logs.set_up(kit.secrets, log.level)  # these secrets grow, as OAuth2 tokens are fetched
        reloader = Reloader(kit, path)
        for earlier in reloads:
            await reloader.apply(earlier)
        while missed:
            missed.clear()
            await reloader.reload()
        server = _Server(
            uvicorn.Config(
                kit.app,
                interface="asgi3",
                http=limited_protocol(config.limits),
                ws="none",
                lifespan="off",
                log_config=None,
                access_log=False,
                proxy_headers=False,
                server_header=False,
                backlog=backlog,
                timeout_keep_alive=_IDLE_CONNECTION_SECONDS,
                timeout_graceful_shutdown=1,
            )
        )
        _handle_signals(kit, server, reloader)
        if missed:
            await reloader.reload()
        kit.background.start(_announce(kit, server, listener))
        gc.freeze()  # what start-up made lives for ever, so no collection need walk it again
        await server.serve([listener])
        if kit.local_start and kit.local_start.done():
            kit.local_start.result()


def _handle_signals(kit: Kit, server: _Server, reloader: Reloader) -> None:
    async def shut_down(grace: float) -> None:
        if kit.gate:
            log.info("Stopping. %d running turns have %g s to finish; a second Ctrl-C ends them.", len(kit.gate), grace)
        await kit.gate.drain(grace)
        server.should_exit = True

    def stop(impatient: bool) -> None:
        kit.background.start(shut_down(0 if impatient and kit.gate.closed else kit.config.limits.shutdown_seconds))

    loop = asyncio.get_running_loop()
    loop.add_signal_handler(signal.SIGTERM, stop, False)
    loop.add_signal_handler(signal.SIGINT, stop, True)
    loop.add_signal_handler(signal.SIGHUP, lambda: kit.background.start(reloader.reload()))


async def _announce(kit: Kit, server: _Server, listener: socket.socket) -> None:
    if kit.local_start:
        await asyncio.wait([kit.local_start])
    if kit.starting:  # it failed
        server.should_exit = True
        return
    host, port = listener.getsockname()[:2]
    url = f"http://[{host}]:{port}" if ":" in host else f"http://{host}:{port}"
    log.info("Toolway is ready. Use %s/openai/v1 as the base_url; the dashboard is at %s/dashboard", url, url)
