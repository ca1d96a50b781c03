"""Erasing one user among few and among many, and what is left of them in `data_dir`: python -m benchmarks.erasure"""

import argparse
import asyncio
import random
import statistics
import tempfile
import time
from contextlib import AsyncExitStack
from dataclasses import dataclass, field
from pathlib import Path

import gateway
from benchmarks.ledger import request, tool_call
from gateway.config import DEFAULT_KEY, Config
from gateway.config.settings import RagSettings
from gateway.records.ledger.rows import Rows
from gateway.store import User

AT_ONCE = 500
TURNS = 3


def name_of(number):
    return f"user-{number:06}-name"


async def add_user(kit, number, chance):
    """A session of three turns with a file, a credential, and a request and a tool call for each turn."""
    name = name_of(number)
    session = await kit.sessions.get_or_create_session(f"session-{number}", by=name)
    session.writer = User(kit.store, DEFAULT_KEY, name)
    session.workspace.mkdir(parents=True)
    (session.workspace / "note.txt").write_text(name)
    await kit.executor.credentials.put(DEFAULT_KEY, name, "shop", f"the-token-of-{name}")
    for turn in range(TURNS):
        await session.add_message("user", f"I am {name}. " * chance.randrange(1, 40))
        row = request(number * TURNS + turn, time.time() - chance.random() * 86400, chance)
        row.key = DEFAULT_KEY
        row.user = name
        event = tool_call(row, chance)
        event.arguments = {"text": name}
        kit.ledger.writer.add_request(row)
        kit.ledger.writer.add(Rows(events=[event]))


@dataclass
class Trial:
    users: int
    kit: gateway.Kit
    names: list[str]
    """Of those to erase."""
    milliseconds: list[float] = field(default_factory=list)
    cpu_milliseconds: list[float] = field(default_factory=list)

    async def erase(self, number):
        began = time.perf_counter()
        cpu_began = time.process_time()
        await self.kit.erasures.erase(DEFAULT_KEY, self.names[number])
        self.milliseconds.append((time.perf_counter() - began) * 1000)
        self.cpu_milliseconds.append((time.process_time() - cpu_began) * 1000)

    async def report(self):
        began = time.perf_counter()
        await self.kit.erasures.finish_scrubbing()
        afterwards = (time.perf_counter() - began) * 1000
        left = set()
        for path in filter(Path.is_file, self.kit.config.data_dir.rglob("*")):
            content = path.read_bytes()
            left.update(name for name in self.names if name.encode() in content)
        times = [statistics.median(self.milliseconds), statistics.median(self.cpu_milliseconds), afterwards]
        shown = " | ".join(f"{each:.0f}" for each in times)
        return f"| {self.users:,} | {shown} | {len(left)} of {len(self.names)} |"


async def prepare(stack, users, erased):
    chance = random.Random(users)
    folder = Path(stack.enter_context(tempfile.TemporaryDirectory()))
    kit = await stack.enter_async_context(await gateway.build(Config(data_dir=folder, rag=RagSettings(enabled=False))))
    numbers = chance.sample(range(users), users)
    for start in range(0, users, AT_ONCE):
        await asyncio.gather(*(add_user(kit, number, chance) for number in numbers[start : start + AT_ONCE]))
        await kit.ledger.writer.write_all()
    return Trial(users, kit, [name_of(number) for number in chance.sample(range(users), erased)])


async def compare(sizes, erased):
    """The gateways take turns, so that a busy disk slows them alike."""
    async with AsyncExitStack() as stack:
        trials = [await prepare(stack, users, erased) for users in sizes]
        for number in range(erased):
            for trial in trials:
                await trial.erase(number)
        print("| Users | Median, ms | Median CPU, ms | Scrubbing afterwards, ms | Erased users still in a file |")
        print("|---|---|---|---|---|")
        for trial in trials:
            print(await trial.report())


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--users", type=int, nargs="+", default=[100, 10_000])
    parser.add_argument("--erased", type=int, default=100)
    options = parser.parse_args()
    asyncio.run(compare(options.users, options.erased))


if __name__ == "__main__":
    main()
