"""Tools that leave their trace in files, and a store that takes its process down.

DIE_AT=n kills it just before its nth write. Giving up a lease counts as one. With n of 0, that is the first write
after a payment.
"""

import asyncio
import functools
import itertools
import os
import signal
from pathlib import Path

from gateway import ToolContext, tool
from gateway.store import RedisStore, SqliteStore

FOLDER = Path(__file__).parent
_points = itertools.count(1)


def die():
    os.kill(os.getpid(), signal.SIGKILL)


def trace(name, text):
    with (FOLDER / name).open("a") as file:
        file.write(f"{text}\n")


def _mortal(write):
    @functools.wraps(write)
    async def counted(*arguments, **options):
        point = int(os.environ["DIE_AT"])
        if next(_points) == point or (point == 0 and (FOLDER / "paid").exists()):
            die()
        return await write(*arguments, **options)

    return counted


if "DIE_AT" in os.environ:
    for store in (SqliteStore, RedisStore):
        store.commit = _mortal(store.commit)
        store._release = _mortal(store._release)


@tool(side_effects=False)
async def look() -> str:
    return "The bill is 5."


@tool
async def pay(ctx: ToolContext) -> str:
    trace("paid", ctx.call_id)
    if "DIE_IN_PAY" in os.environ:
        die()
    while (FOLDER / "hold").exists():  # noqa: ASYNC110
        await asyncio.sleep(0.01)
    return "Paid."
