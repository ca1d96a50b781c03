"""A large file is parsed once."""

import asyncio
import os
import shutil
from contextlib import suppress
from pathlib import Path

import pytest

from gateway.tools.data_analysis import DataAnalysis, DataAnalysisSettings, kept
from gateway.toolspec import ToolContext, ToolError

pytestmark = [pytest.mark.anyio, pytest.mark.slow]

WHERE_FROM = "SELECT database_name FROM duckdb_tables() WHERE table_name = 'data' AND database_name = 'kept'"


def write(folder, price):
    folder.mkdir(exist_ok=True)
    rows = "".join(f"{number},{price} kg,0{number % 7}\n" for number in range(30_000))
    (folder / "a.csv").write_text(f"A title\n\nid,price,code\n{rows}")


def asker(folder, **settings):
    tool = DataAnalysis(DataAnalysisSettings(**settings))

    async def ask(sql, at=folder, **more):
        return (await tool.run({"path": "a.csv", "sql": sql, **more}, ToolContext(workspace=at))).data

    return ask


def held_tables():
    count = 0
    for descriptor in Path("/proc/self/fd").iterdir():
        with suppress(OSError):
            count += "kept.out" in os.fspath(descriptor.readlink())
    return count


async def test_later_calls_give_what_the_first_did_until_the_file_changes(tmp_path):
    write(tmp_path, 2)
    ask = asker(tmp_path)
    query = "PIVOT (SELECT code, price, rowid % 2 AS odd FROM data) ON odd USING sum(price) ORDER BY 1"

    first = await ask(query)
    assert await asyncio.gather(ask(query), ask(query)) == [first, first]
    assert (await ask(WHERE_FROM, save_as="b.csv"))["saved_rows"] == 1
    assert (await ask(WHERE_FROM, header_row=3))["rows"] == []
    with pytest.raises(ToolError, match="only the table"):
        await ask("FROM '/etc/passwd.csv'")

    write(tmp_path, 3)
    assert (await ask("SELECT max(price) AS most FROM data"))["rows"] == [{"most": 3}]


async def test_a_table_goes_with_its_workspace_and_the_store_is_bounded(tmp_path, monkeypatch):
    monkeypatch.setattr(kept, "_CHECK_SECONDS", 0.05)
    before = held_tables()
    ask = asker(tmp_path, kept_mb=2)
    for number in range(4):
        write(tmp_path / str(number), number)
        await ask("SELECT 1", tmp_path / str(number))
    assert 0 < held_tables() - before < 4

    shutil.rmtree(tmp_path)

    async with asyncio.timeout(10):
        while held_tables() > before:  # noqa: ASYNC110
            await asyncio.sleep(0.05)
