"""SQLite leaves copies of rows behind when it moves them between pages."""

import asyncio
import random
import re
import subprocess
import sys

import pytest

from gateway.store import Change, SqliteStore, database

pytestmark = [pytest.mark.anyio, pytest.mark.slow]

WRITER = """
import asyncio, itertools, sys
from gateway.store import Change, SqliteStore
async def main():
    store = SqliteStore(sys.argv[1])
    for number in itertools.count():
        await store.commit(Change(f"neighbour-{number * 7919 % 1000}").put(f"{number:06}", b"n" * (number % 900)))
        print(number, flush=True)
asyncio.run(main())
"""


def owners_in(path):
    """Another process reads it, since closing the file here would drop this one's locks."""
    content = subprocess.run(["cat", path, f"{path}-wal"], capture_output=True).stdout
    return set(map(int, re.findall(rb"owner-(\d{5})-", content)))


@pytest.mark.parametrize("is_large", [False, True], ids=["small", "large"])
async def test_scrubbing_leaves_no_copy_and_harms_no_record_of_another_process(tmp_path, monkeypatch, is_large):
    if is_large:
        monkeypatch.setattr(database, "_SMALL_BYTES", 0)
    path = tmp_path / "sessions.db"
    chance = random.Random(1)
    store = SqliteStore(path)
    values = {number: b"owner-%05d-" % number * chance.choice([1, 9, 40, 700]) for number in range(2000)}
    numbers = chance.sample(sorted(values), len(values))
    await store.commit(*(Change(f"owner-{each:05}-").put("words", values[each]) for each in numbers))
    chance.shuffle(numbers)
    gone = set(numbers[:1200])
    await store.commit(*(Change(f"owner-{each:05}-").delete("words") for each in numbers[:1200]))
    await store.sweep()
    assert owners_in(path) & gone, "this SQLite left nothing behind, so the test shows nothing"
    neighbour = await asyncio.create_subprocess_exec(sys.executable, "-c", WRITER, path, stdout=subprocess.PIPE)
    await neighbour.stdout.readline()

    for _ in range(20):
        await store.scrub()
        await store.finish_scrubbing()
        await neighbour.stdout.readline()

    neighbour.kill()
    written = 21 + len((await neighbour.communicate())[0].split())
    assert owners_in(path) == set(values) - gone
    assert store._database.read("PRAGMA integrity_check") == [("ok",)]
    for number in set(values) - gone:
        assert await store.value(f"owner-{number:05}-", "words") == values[number]
    for number in range(written):
        assert await store.value(f"neighbour-{number * 7919 % 1000}", f"{number:06}") == b"n" * (number % 900)
    assert not list(tmp_path.glob("*.scrub"))
    await store.close()
