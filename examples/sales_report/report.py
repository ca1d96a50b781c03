"""Print a sales report on a table: python report.py sales.csv"""

import asyncio
import shutil
import sys
import tempfile
from pathlib import Path

import gateway

TASK = """Write a one-page sales report on the file {name}, in Markdown: the total, revenue by region and by month, and
what stands out. Look at the columns first, and take every figure from a query. Answer with the report alone."""


async def report_on(table: Path) -> str:
    with tempfile.TemporaryDirectory() as workspace:  # the model sees this one file, and nothing beside it
        shutil.copy(table, workspace)
        async with await gateway.build() as kit:
            task = TASK.format(name=table.name)
            result = await kit.agent.run(task, workspace=workspace, allowed_tools=["data_analysis", "calculator"])
    return result.output


if __name__ == "__main__":
    if len(sys.argv) != 2:
        sys.exit(__doc__)
    try:
        print(asyncio.run(report_on(Path(sys.argv[1]))))
    except (gateway.ConfigError, gateway.GatewayError, OSError) as error:
        sys.exit(str(error))
