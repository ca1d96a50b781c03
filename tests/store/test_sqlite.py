"""What is particular to the SQLite store."""

import asyncio
import sqlite3
import subprocess
import sys
from contextlib import closing

import pytest

from gateway import SessionManager, SqliteStore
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


@pytest.mark.anyio
async def test_a_write_that_fails_does_not_fail_those_that_share_its_commit(tmp_path):
    store = SqliteStore(tmp_path / "sessions.db")
    record = (await SessionManager(store).create_session("s1")).record
    with closing(sqlite3.connect(store.path)) as other:
        other.execute("BEGIN IMMEDIATE")  # so that the writes queue up
        writes = [store.append(record, 0, [], tokens) for tokens in (1, 2, 2**64, 4)]
        together = asyncio.gather(*writes, return_exceptions=True)
        await asyncio.sleep(0)

    outcomes = await together

    spent = (await store.load("default", "s1")).tokens_spent
    await store.close()
    assert ([type(each) for each in outcomes], spent) == ([bool, bool, UnavailableError, bool], 7)


@pytest.mark.anyio
async def test_a_huge_row_is_kept_out_of_the_table_that_every_turn_searches(tmp_path):
    sessions = SessionManager(store := SqliteStore(tmp_path / "sessions.db"), workspaces=tmp_path)
    tapes = {name: [b"first", name.encode() * 500_000, b"last"] for name in ("s1", "s2")}
    records = {name: (await sessions.create_session(name)).record for name in tapes}
    for name, rows in tapes.items():
        await store.append(records[name], 0, rows, 0)

    assert {name: await store.entries(records[name], 0, 10) for name in tapes} == tapes
    with closing(sqlite3.connect(store.path)) as db:
        assert db.execute("SELECT max(length(entry)) FROM entries").fetchone() == (5,)
        await sessions.delete_session("s1")
        assert db.execute("SELECT uid FROM pieces").fetchall() == [(records["s2"].uid,)]
    await store.close()
