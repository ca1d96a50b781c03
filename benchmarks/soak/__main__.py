import argparse
import asyncio
import itertools
import random
import socket
import sys
import tempfile
import time
from collections import Counter
from pathlib import Path

import aiohttp
import uvloop
from aiohttp import web

from benchmarks.soak import audit
from benchmarks.soak.clients import Caller, Traffic
from benchmarks.soak.cluster import Cluster
from benchmarks.soak.model import Model

KEYS = {"shop": "shop-0123456789ab", "desk": "desk-0123456789ab"}
USERS = 12
SECONDS_BETWEEN_FAULTS = 4


class Soak:
    def __init__(self, cluster, http, chance, problems):
        self.cluster, self.http, self.chance, self.problems = cluster, http, chance, problems
        self.traffic = Traffic(http, [replica.url for replica in cluster.replicas])
        self.callers = [
            Caller(self.traffic, random.Random(chance.random()), name, key, f"user{number}")
            for (name, key), number in itertools.product(KEYS.items(), range(USERS))
        ]
        self.faults = Counter()

    async def phase(self, seconds, *, spare_first, is_last=False):
        """Traffic and faults, then the first replica's vitals at rest. The last goes on until every fault has come.

        The first replica is spared later on, so that it lives long enough to show a leak.
        """
        self.traffic.running, deadline = True, time.monotonic() + seconds
        running = asyncio.gather(*(caller.run() for caller in self.callers))
        while True:
            await asyncio.sleep(self.chance.uniform(0.5, 1.5) * SECONDS_BETWEEN_FAULTS)
            replica = self.cluster.replicas[1 if spare_first else self.faults.total() % 2]
            faults = self.cluster.faults(replica, self.http, self.problems)
            if time.monotonic() > deadline and not (is_last and len(self.faults) < len(faults)):
                break
            name = list(faults)[self.faults.total() % len(faults)]
            await faults[name]()
            self.faults[name] += 1
        self.traffic.running = False
        await running
        await asyncio.sleep(2)
        return await self.cluster.vitals(self.http)


async def main(folder, seconds, seed):
    chance, problems = random.Random(seed), []
    listener = socket.create_server(("127.0.0.1", 0))
    model = web.AppRunner(Model(random.Random(seed), problems).app, handler_cancellation=True, shutdown_timeout=0.1)
    await model.setup()
    await web.SockSite(model, listener).start()
    cluster = Cluster(folder, f"http://127.0.0.1:{listener.getsockname()[1]}/v1", KEYS)
    async with cluster, aiohttp.ClientSession(connector=aiohttp.TCPConnector(force_close=True)) as http:
        soak = Soak(cluster, http, chance, problems)
        await soak.phase(seconds * 0.2, spare_first=False)
        before = await soak.phase(seconds * 0.3, spare_first=True)
        after = await soak.phase(seconds * 0.5, spare_first=True, is_last=True)
        turns, outcomes, ledger = soak.traffic.turns, soak.traffic.outcomes, cluster.ledger()
        problems += [problem async for problem in audit.tapes(turns, http, cluster.replicas[1].url)]
    await model.cleanup()
    problems += [*audit.effects(turns, ledger), *audit.replies(turns, outcomes), *audit.logs(cluster)]
    problems += [*audit.results(turns), *audit.flatness(before, after)]

    in_background = sum(bool(turn.response_id) for turn in turns)
    print(f"{len(turns):,} turns, {in_background:,} of them in the background, {len(ledger):,} side effects")
    for title, counts in (("Faults", soak.faults), ("Requests", outcomes), ("Half way", before), ("At the end", after)):
        print(f"{title}: {', '.join(f'{name}: {count:,}' for name, count in counts.items())}")
    print(f"{len(problems)} problems", *problems[:20], sep="\n")
    return bool(problems)


parser = argparse.ArgumentParser(prog="make soak ARGS=", description=sys.modules[__package__].__doc__)
parser.add_argument("--seconds", type=float, default=600)
parser.add_argument("--seed", type=int, default=1)
options = parser.parse_args()
with tempfile.TemporaryDirectory() as temporary:
    sys.exit(uvloop.run(main(Path(temporary), options.seconds, options.seed)))
