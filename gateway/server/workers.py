"""Several processes on one port. One that dies is replaced, and none outlives its parent."""

import logging
import multiprocessing
import os
import signal
import sys
import threading
import time
from collections.abc import Callable
from contextlib import suppress
from multiprocessing.connection import wait
from multiprocessing.process import BaseProcess
from pathlib import Path

from msgspec.structs import replace

from gateway.config import Config
from gateway.errors import ConfigError

log = logging.getLogger("toolway")

_CANNOT_START = 78  # EX_CONFIG

Serve = Callable[[Config, list[Config]], None]


def supervise(count: int, config: Config, path: Path | None, serve: Serve) -> None:
    """A worker that starts late goes through the same reloads as the others did. So it brings back no revoked key, and
    refuses what they refused, where starting with that would stop the server."""
    workers: list[BaseProcess] = []
    reloads: list[Config] = []
    stopping = failed = False

    def pass_on(number: int, _: object = None) -> None:
        nonlocal stopping
        if number == signal.SIGHUP:
            _note_reload(path, reloads)
        else:
            stopping = True
        for worker in workers:
            with suppress(ProcessLookupError):
                os.kill(worker.pid or 0, number)

    for number in (signal.SIGTERM, signal.SIGINT, signal.SIGHUP):
        signal.signal(number, pass_on)
    while workers or not stopping:
        while not stopping and len(workers) < count:
            arguments = (serve, config, reloads, os.getpid())
            worker = multiprocessing.get_context("fork").Process(target=_work, args=arguments)
            worker.start()
            workers.append(worker)
        if stopping:
            pass_on(signal.SIGTERM)  # to a worker that was being started as the signal came
        wait([each.sentinel for each in workers], timeout=1)
        for dead in [each for each in workers if not each.is_alive()]:
            workers.remove(dead)
            if dead.exitcode == _CANNOT_START:
                stopping = failed = True
            elif not stopping:
                log.warning("A worker ended with status %s, and is being replaced", dead.exitcode)
                time.sleep(0.2)
    if failed:
        raise ConfigError("A worker could not start.")


def _note_reload(path: Path | None, reloads: list[Config]) -> None:
    with suppress(ConfigError):  # each worker says why
        fresh = Config.from_env(path)
        if fresh not in reloads[-1:]:
            reloads.append(fresh)


def _work(serve: Serve, config: Config, reloads: list[Config], parent: int) -> None:
    os.setpgid(0, 0)  # Ctrl-C reaches a worker once, from its parent
    for number in (signal.SIGTERM, signal.SIGINT):
        signal.signal(number, signal.SIG_DFL)
    threading.Thread(target=_follow, args=(parent,), daemon=True).start()
    if reloads and reloads[-1].upstreams:  # the ca_file of an earlier one may be gone
        config = replace(config, upstreams=reloads[-1].upstreams)
    try:
        serve(config, reloads)
    except ConfigError as error:
        print(f"toolway: {error}", file=sys.stderr)
        sys.exit(_CANNOT_START)


def _follow(parent: int) -> None:
    while os.getppid() == parent:
        time.sleep(0.5)
    os.kill(os.getpid(), signal.SIGTERM)
