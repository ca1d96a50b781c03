"""Time of `data_analysis` on a million rows. It fails at 5 s, or 0.5 s for a second query.

    python benchmarks/data_analysis.py [--rows N] [--runs N] [--xlsx]

The tool's own `memory_mb` fails a call that takes over 1 GiB.
"""

import argparse
import asyncio
import multiprocessing
import statistics
import sys
import tempfile
import time
from concurrent.futures import ProcessPoolExecutor
from pathlib import Path

from gateway.tools.data_analysis import DataAnalysis, DataAnalysisSettings
from gateway.toolspec import ToolContext

MAX_SECONDS, MAX_SECONDS_AGAIN = 5, 0.5
QUERY = "SELECT region, count(*) AS orders, sum(amount) AS total, max(day) AS latest FROM data GROUP BY 1"
ORDERS = """
    SELECT i AS id, DATE '2020-01-01' + (hash(i, 1) % 1800)::INT AS day, printf('%05d', hash(i, 2) % 99999) AS zip,
        ['North', 'South', 'East', 'West'][1 + (hash(i, 3) % 4)::INT] AS region,
        'Customer ' || hash(i, 4) % 50000 AS customer, (1 + hash(i, 5) % 20)::INT AS units,
        (hash(i, 6) % 1000000) / 100 AS amount, hash(i, 7) % 2 = 0 AS paid
    FROM range({rows}) numbers(i)
"""
EUROPEAN = """
    SELECT * REPLACE (strftime(day, '%d.%m.%Y') AS day, translate(format('{:,.2f}', amount), ',.', '.,') AS amount)
    FROM orders
"""


def write_files(folder: Path, rows: int, xlsx: bool) -> list[str]:
    import duckdb

    database = duckdb.connect()
    database.execute(f"CREATE TABLE orders AS {ORDERS.format(rows=rows)}")
    files = {
        "plain.csv": "COPY orders TO '{}'",
        "european.csv": f"COPY ({EUROPEAN}) TO '{{}}' (DELIMITER ';')",
        "orders.jsonl": "COPY orders TO '{}' (FORMAT json)",
        "orders.parquet": "COPY orders TO '{}'",
    }
    for name, statement in files.items():
        database.execute(statement.replace("{}", str(folder / name))).fetchall()
    if not xlsx:
        return [*files]
    import openpyxl  # type: ignore[import-untyped]

    workbook, orders = openpyxl.Workbook(write_only=True), database.table("orders")
    sheet = workbook.create_sheet()
    for row in [orders.columns, *orders.fetchall()]:
        sheet.append(row)
    workbook.save(folder / "orders.xlsx")
    return [*files, "orders.xlsx"]


async def timed(folder: Path, name: str, sql: str | None, is_second: bool) -> tuple[float, dict]:
    tool = DataAnalysis(DataAnalysisSettings())
    context = ToolContext(workspace=folder)
    if is_second:
        await tool.run({"path": name, "sql": "SELECT 1"}, context)
    started = time.perf_counter()
    result = await tool.run({"path": name, "sql": sql}, context)
    return time.perf_counter() - started, result.data


def call(folder: Path, name: str, sql: str | None, rows: int, is_second: bool) -> float:
    """Seconds on the clock."""
    seconds, data = asyncio.run(timed(folder, name, sql, is_second))
    assert rows == (sum(row["orders"] for row in data["rows"]) if sql else data["row_count"])
    return seconds


def main() -> int:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("--rows", type=int, default=1_000_000)
    parser.add_argument("--runs", type=int, default=3)
    parser.add_argument("--xlsx", action="store_true", help="also a workbook, which takes minutes to write")
    options = parser.parse_args()
    missed = False
    fresh = ProcessPoolExecutor(1, multiprocessing.get_context("spawn"), max_tasks_per_child=1)
    with fresh, tempfile.TemporaryDirectory() as scratch:
        folder = Path(scratch)
        print("| file | MB | call | median s |\n|---|---|---|---|")
        for name in fresh.submit(write_files, folder, options.rows, options.xlsx).result():
            for label, sql in (("profile", None), ("query", QUERY), ("second query", QUERY)):
                is_second = label == "second query"
                runs = [
                    fresh.submit(call, folder, name, sql, options.rows, is_second).result() for _ in range(options.runs)
                ]
                seconds = statistics.median(runs)
                missed |= seconds >= (MAX_SECONDS_AGAIN if is_second else MAX_SECONDS)
                size = (folder / name).stat().st_size / 1e6
                print(f"| {name} | {size:.0f} | {label} | {seconds:.2f} |", flush=True)
    return int(missed)


if __name__ == "__main__":
    sys.exit(main())
