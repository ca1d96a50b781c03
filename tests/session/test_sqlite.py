"""What is particular to the SQLite store."""

import subprocess
import sys

import pytest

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
