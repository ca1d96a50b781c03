"""What is particular to the SQLite store."""

import asyncio
import sqlite3
import subprocess
import sys
import time
from contextlib import closing

import pytest

from gateway import Change, SqliteStore
from gateway.errors import UnavailableError

OPENER = """
import asyncio, sys
from gateway import SqliteStore

async def main():
    print("ready", flush=True)
    for path in sys.stdin:
        store = SqliteStore(path.strip())
        await store.open()
        await store.close()
        print("opened", flush=True)

asyncio.run(main())
"""


@pytest.mark.slow
def test_processes_that_start_together_can_all_open_a_new_database(tmp_path):
    pipes = {"stdin": subprocess.PIPE, "stdout": subprocess.PIPE, "text": True, "bufsize": 1}
    command = [sys.executable, "-c", OPENER]
    with subprocess.Popen(command, **pipes) as first, subprocess.Popen(command, **pipes) as second:
        assert [each.stdout.readline() for each in (first, second)] == ["ready\n"] * 2
        for number in range(200):
            for each in (first, second):
                print(tmp_path / f"{number}.db", file=each.stdin)

            assert [each.stdout.readline() for each in (first, second)] == ["opened\n"] * 2


@pytest.fixture
async def store(tmp_path):
    store = SqliteStore(tmp_path / "sessions.db")
    await store.open()
    yield store
    await store.close()


def files_of(store):
    return b"".join(path.read_bytes() for path in store.path.parent.glob("sessions.db*"))


@pytest.mark.anyio
async def test_a_write_that_fails_does_not_fail_those_that_share_its_commit(store):
    with closing(sqlite3.connect(store.path)) as other:
        other.execute("BEGIN IMMEDIATE")  # so that the writes queue up
        writes = [
            store.commit(Change("o").put(name, b"", due=due))
            for name, due in zip("abcd", (1, 2, 2**64, 4), strict=True)
        ]
        together = asyncio.gather(*writes, return_exceptions=True)
        await asyncio.sleep(0)

    assert [type(each) for each in await together] == [bool, bool, UnavailableError, bool]
    assert [record.name for record in await store.scan("o", "")] == ["a", "b", "d"]


@pytest.mark.anyio
async def test_a_huge_value_is_kept_out_of_the_table_that_every_turn_searches(store):
    await store.commit(Change("o").put("a", b"first").put("b", bytes(500_000)))

    with closing(sqlite3.connect(store.path)) as db:
        assert db.execute("SELECT max(length(value)) FROM records").fetchone() == (5,)


@pytest.mark.anyio
@pytest.mark.parametrize("times", [1, 2000, 400_000])
@pytest.mark.parametrize("way", ["dropped", "deleted", "replaced", "expired"])
async def test_what_is_gone_leaves_no_text_in_the_files_and_they_shrink(store, way, times):
    change = Change("o")
    for name in "abc":
        change.put(name, b"private " * times, expires=time.time() - 1 if way == "expired" else None)
    await store.commit(change, Change("other").put("a", b"kept"))
    assert b"private" in files_of(store)

    if way == "dropped":
        await store.commit(Change("o").drop_all().put("a", b"again"))
    else:
        if way == "deleted":
            await store.commit(Change("o").delete(*"abc"))
        elif way == "replaced":
            await store.commit(Change("o").put("a", b"").put("b", b"").put("c", b""))
        await store.sweep()

    assert b"private" not in files_of(store)
    assert len(files_of(store)) < 100_000
    assert await store.value("other", "a") == b"kept"


@pytest.mark.anyio
async def test_deleting_a_small_record_costs_no_checkpoint(store):
    await store.commit(Change("o").put("job:1", b"", due=1))

    await store.commit(Change("o").delete("job:1"))

    assert store.path.with_suffix(".db-wal").stat().st_size > 0


@pytest.mark.anyio
async def test_reading_costs_nothing_for_the_records_that_it_does_not_give(store):
    steps = []
    for count in (10, 3000):
        change = Change("o").put("job:due", b"", due=1).put("zebra", b"")
        for number in range(count):
            change.put(f"job:{number}", b"", due=2e9).put(f"session:{number}", b"", due=1)
        await store.commit(change)
        taken = []
        store._database._reader.set_progress_handler(lambda taken=taken: taken.append(1), 1)
        await store.due("job", 2)
        await store.get("o", "job:due", "zebra")
        await store.scan("o", "job:d")
        steps.append(len(taken))

    assert steps[1] <= steps[0]
