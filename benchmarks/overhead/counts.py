"""What one request costs in figures that a busy machine does not change: `python -m benchmarks.overhead.counts`."""

import argparse
import asyncio
import json
import shutil
import signal
import tempfile
import time
from collections import Counter
from contextlib import ExitStack
from dataclasses import replace
from functools import partial
from pathlib import Path

import httpx
import redis
import uvloop

from benchmarks.overhead import report, scenarios, targets
from benchmarks.overhead.load import Load, drive

REQUESTS = 30
SETTLE_SECONDS = 1.2
"""For what follows a reply, such as the ledger's write."""
BACKGROUND_SECONDS = 0.1
"""For one background turn. It is not polled, since that would be counted too."""


async def send(load, target):
    outcome, _ = await drive(target, replace(load, requests=REQUESTS))
    if outcome.errors:
        raise SystemExit(f"Toolway gave a wrong reply: {outcome.errors[0]}")
    return []


async def send_background(target):
    """Returns the ids of the responses, which are checked once the counting is over."""
    ids = []
    async with client_of(target) as client:
        for number in range(REQUESTS):
            body = {"model": "bench", "input": f"order-{time.time_ns()}{number}-0-0-0-1", "background": True}
            reply = await client.post("/responses", json=body)
            ids.append(reply.raise_for_status().json()["id"])
            await asyncio.sleep(BACKGROUND_SECONDS)
    return ids


async def check_finished(target, ids):
    async with client_of(target) as client:
        for each in ids:
            response = (await client.get(f"/responses/{each}")).raise_for_status().json()
            if response["status"] != "completed" or not response["gateway"]["tool_results"]:
                raise SystemExit(f"A background turn did not finish in time, with its call: {response}")


def client_of(target):
    return httpx.AsyncClient(base_url=target.url, headers=target.headers, trust_env=False)


WORK = {
    "relay": partial(send, Load()),
    "turn": partial(send, scenarios.TURN),
    "session-turn": partial(send, replace(scenarios.TURN, session="chat")),
    "stored": partial(send, Load(api="responses", stored=True)),
    "background": send_background,
}


class Calls:
    """Of Toolway's own functions, by name."""

    def __init__(self, target):
        self.target = target

    def start(self):
        self._signal(signal.SIGUSR1, "counting")

    def stop(self):
        return Counter(json.loads(self._signal(signal.SIGUSR2, "calls.json")))

    def _signal(self, number, answer):
        path = self.target.folder / answer
        path.unlink(missing_ok=True)
        self.target.process.send_signal(number)
        while not path.exists():
            time.sleep(0.01)
        time.sleep(0.05)
        return path.read_text()


class RoundTrips:
    """Commands, as MONITOR shows them. What a script does inside Redis is part of its one."""

    def __init__(self, target, server):
        self.target = target
        self._client = redis.Redis("127.0.0.1", server.port)

    def start(self):
        self._client.ping()
        self._stack = ExitStack()
        self._monitor = self._stack.enter_context(self._client.monitor())

    def stop(self):
        commands = Counter()
        with self._stack:
            self._client.echo("end")
            while (seen := self._monitor.next_command())["command"] != "ECHO end":
                if seen["client_type"] != "lua":
                    commands[seen["command"].split()[0]] += 1
        return commands


async def for_each_request(counter, work):
    """What a gateway with no requests does in as long a time is taken off."""
    await work(counter.target)
    await asyncio.sleep(SETTLE_SECONDS)
    counter.start()
    began = time.monotonic()
    unchecked = await work(counter.target)
    await asyncio.sleep(SETTLE_SECONDS)
    seconds = time.monotonic() - began
    busy = counter.stop()
    await check_finished(counter.target, unchecked)
    await asyncio.sleep(SETTLE_SECONDS)
    counter.start()
    await asyncio.sleep(seconds)
    return {name: count / REQUESTS for name, count in (busy - counter.stop()).items()}


def files_of(calls):
    """Those whose code runs for each request, and not for a batch of many."""
    by_file = Counter()
    for name, count in calls.items():
        by_file[name.partition(":")[0]] += count
    return [name for name, count in by_file.items() if count > 0.9]


async def measure(names, calls, round_trips, *, lists):
    rows = []
    for name in names:
        pending = [for_each_request(counter, WORK[name]) for counter in (calls, round_trips) if counter]
        called, *commands = [await each for each in pending]
        trips = f"{sum(commands[0].values()):.1f}" if commands else "no Redis"
        rows.append([name, f"{sum(called.values()):,.0f}", str(len(files_of(called))), trips])
        if lists:
            for counts in (called, *commands):
                print("".join(f"{count:7.2f} {what}\n" for what, count in sorted(counts.items())))
    header = ["Work", "Calls of our own functions", "Files that run", "Redis round trips, with Redis"]
    print(report.table("For one request", header, rows))


def main():
    parser = argparse.ArgumentParser(prog="python -m benchmarks.overhead.counts", description=__doc__)
    parser.add_argument("--work", nargs="+", choices=WORK, default=list(WORK))
    parser.add_argument("--list", action="store_true", help="also print the count of each function and command")
    parser.add_argument("--source", type=Path, default=targets.ROOT, help="another checkout to count")
    options = parser.parse_args()
    source = options.source.resolve()
    with ExitStack() as stack:
        folder = Path(stack.enter_context(tempfile.TemporaryDirectory()))

        def keep(target):
            stack.callback(target.stop)
            return target

        mock = keep(targets.upstream(folder))
        shutil.copy(Path(__file__).with_name("counted.py"), folder)
        calls = Calls(keep(targets.toolway(folder, mock, source=source, module="counted")))
        round_trips = None
        if shutil.which("redis-server"):
            server = keep(targets.redis(folder))
            url = f"redis://127.0.0.1:{server.port}"
            round_trips = RoundTrips(keep(targets.toolway(folder, mock, "On Redis", source, redis_url=url)), server)
        uvloop.run(measure(options.work, calls, round_trips, lists=options.list))


main()
