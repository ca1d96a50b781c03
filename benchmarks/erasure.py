"""Erasing one user among few and among many, and what is left of them in `data_dir`: python -m benchmarks.erasure"""

import argparse
import asyncio
import random
import statistics
import tempfile
import time
from pathlib import Path

import gateway
from benchmarks.ledger import request, tool_call
from gateway.config import DEFAULT_KEY, Config
from gateway.config.settings import RagSettings
from gateway.records.ledger.rows import Rows
from gateway.store import User

AT_ONCE = 100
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


async def measure(users, erased):
    """The milliseconds of each erasure, and the number of erased users whose name is still in some file."""
    chance = random.Random(users)
    with tempfile.TemporaryDirectory() as folder:
        config = Config(data_dir=Path(folder), rag=RagSettings(enabled=False))
        async with await gateway.build(config) as kit:
            numbers = chance.sample(range(users), users)
            for start in range(0, users, AT_ONCE):
                await asyncio.gather(*(add_user(kit, number, chance) for number in numbers[start : start + AT_ONCE]))
                await kit.ledger.writer.write_all()
            names = [name_of(number) for number in chance.sample(range(users), erased)]
            times = []
            for name in names:
                began = time.perf_counter()
                await kit.erasures.erase(DEFAULT_KEY, name)
                times.append((time.perf_counter() - began) * 1000)
            left = set()
            for path in filter(Path.is_file, Path(folder).rglob("*")):  # noqa: ASYNC240
                content = path.read_bytes()
                left.update(name for name in names if name.encode() in content)
    return times, len(left)


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--users", type=int, nargs="+", default=[100, 10_000])
    parser.add_argument("--erased", type=int, default=50)
    options = parser.parse_args()
    print("| Users | Median, ms | Slowest, ms | Erased users still in a file |\n|---|---|---|---|")
    for users in options.users:
        times, left = asyncio.run(measure(users, options.erased))
        print(f"| {users:,} | {statistics.median(times):.0f} | {max(times):.0f} | {left} of {len(times)} |")


if __name__ == "__main__":
    main()
