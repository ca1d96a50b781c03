import asyncio
import json
import socket

import duckdb
import psutil
import pytest

from gateway.toolspec import ToolError

pytestmark = [pytest.mark.anyio, pytest.mark.slow]

SALES = "day,region,amount\n2024-01-05,North,10\n2024-02-17,South,\n2024-03-28,North,20\n2024-04-01,North,60\n"


async def test_profile_gives_types_missing_values_statistics_and_a_sample(analyse):
    profile = await analyse(SALES, sql=None)

    day, region, amount = profile["columns"]
    assert profile["row_count"] == 4
    assert day == {"name": "day", "type": "DATE", "missing": 0, "distinct": 4, "min": "2024-01-05", "max": "2024-04-01"}
    assert region["counts"] == {"North": 3, "South": 1}
    assert [amount[fact] for fact in ("type", "missing", "min", "max", "mean", "median")] == [
        "BIGINT",
        1,
        10,
        60,
        30,
        20,
    ]
    assert amount["std"] == pytest.approx(700**0.5)
    assert profile["sample"][1] == {"day": "2024-02-17", "region": "South", "amount": None}


async def test_profile_of_a_wide_table_fits_and_says_what_is_left_out(analyse):
    profile = await analyse(",".join(f"c{n}" for n in range(30)) + "\n" + "1," * 29 + "1\n", sql=None, max_chars=1000)

    assert len(json.dumps(profile)) <= 1000
    assert f"Only {len(profile['columns'])} of 30 columns" in profile["notes"][0]


@pytest.mark.parametrize(
    ("sql", "rows"),
    [
        ("SELECT region, sum(amount) AS n FROM data GROUP BY 1 ORDER BY 1;", [["North", 90], ["South", None]]),
        ("PIVOT (SELECT region, amount FROM data) ON region USING sum(amount);", [[90, None]]),
        ("SELECT 0.1::DOUBLE + 0.2, 1.50, 'inf'::DOUBLE, [max(day)] FROM data", [[0.3, 1.5, "inf", ["2024-04-01"]]]),
        ("SELECT 1 AS a, 2 AS a", [[1, 2]]),
    ],
)
async def test_query_gives_rows_of_json_values(analyse, sql, rows):
    assert [[*row.values()] for row in (await analyse(SALES, sql=sql))["rows"]] == rows


@pytest.mark.parametrize("limit", [{"max_chars": 500}, {"settings": {"max_rows": 3}}])
async def test_long_answer_says_how_to_go_on(analyse, limit):
    answer = await analyse(SALES, sql="FROM range(1000)", **limit)

    assert answer["truncated"]
    assert len(json.dumps(answer)) <= 500
    assert f"OFFSET {len(answer['rows'])}." in answer["notes"][0]


async def test_row_too_large_to_show_is_an_error_not_an_empty_answer(analyse):
    with pytest.raises(ToolError, match="first row is over 500 characters"):
        await analyse(SALES, sql="SELECT repeat('x', 1000) AS text", max_chars=500)


async def test_failed_query_names_the_columns(analyse):
    with pytest.raises(ToolError, match=r'(?s)"revenue" not found.*"region" VARCHAR, "amount" BIGINT'):
        await analyse(SALES, sql="SELECT revenue FROM data")


@pytest.mark.parametrize(
    "sql",
    [
        "COPY data TO '{folder}/out.csv'",
        "COPY (PIVOT data ON region) TO '{folder}/out.csv'",
        "SELECT 1; DELETE FROM data",
        "SET enable_external_access = true",
    ],
)
async def test_only_one_query_may_run(analyse, tmp_path, sql):
    with pytest.raises(ToolError, match="must be one SELECT"):
        await analyse(SALES, sql=sql.format(folder=tmp_path))
    assert [file.name for file in tmp_path.iterdir()] == ["a.csv"]


@pytest.mark.parametrize("path", ["a.csv", "a.parquet"])
@pytest.mark.parametrize("sql", ["FROM '{folder}/other.csv'", "FROM glob('{folder}/*')"])
async def test_query_reaches_no_other_file(analyse, tmp_path, path, sql):
    (tmp_path / "other.csv").write_text("secret\n1\n")
    duckdb.execute(f"COPY (SELECT 1 AS a) TO '{tmp_path / path}'").fetchall()

    with pytest.raises(ToolError, match="only the table `data`"):
        await analyse(None, path, sql=sql.format(folder=tmp_path))


async def test_query_reaches_no_network(analyse):
    with socket.create_server(("127.0.0.1", 0)) as server:
        server.setblocking(False)

        with pytest.raises(ToolError, match="no network"):
            await analyse(SALES, sql=f"FROM read_csv('http://127.0.0.1:{server.getsockname()[1]}/a.csv')")
        with pytest.raises(BlockingIOError):
            server.accept()


async def test_path_cannot_leave_the_workspace(analyse):
    with pytest.raises(ToolError, match=r"has '\.\.' in it"):
        await analyse(None, "../a.csv")


async def test_memory_is_limited(analyse):
    with pytest.raises(ToolError, match=r"128 MiB of memory \(memory_mb\)"):
        await analyse(SALES, sql="SELECT len(list(range)) FROM range(100000000)", settings={"memory_mb": 128})


async def test_cancelling_kills_the_query(analyse):
    before = set(psutil.Process().children())
    running = asyncio.create_task(analyse(SALES, sql="SELECT sum(hash(range)) FROM range(100000000000)"))
    while not (workers := set(psutil.Process().children()) - before):  # noqa: ASYNC110
        await asyncio.sleep(0.01)

    running.cancel()
    await asyncio.wait([running])

    assert not any(worker.is_running() for worker in workers)
