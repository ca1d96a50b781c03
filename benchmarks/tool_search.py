"""How often `search_tools` finds the right tool, and how fast: `python -m benchmarks.tool_search FOLDER`.

The folder has `tools.jsonl`, and `queries.jsonl` with a question and its tool on each line.
"""

import asyncio
import json
import statistics
import sys
import time
from pathlib import Path

from gateway import Tool
from gateway.executor import ToolExecutor
from gateway.executor.search import FOUND, SearchTools
from gateway.identity import Policy

MANY = 5000


class Described(Tool):
    def __init__(self, name, description, parameters):
        self.name, self.description, self.parameters = name, description, parameters

    async def execute(self, **_):
        return "Done."


def read(path):
    return [json.loads(line) for line in path.read_text().splitlines()]


def search_among(tools):
    executor, policy = ToolExecutor(), Policy()
    for each in tools:
        executor.registry.add(Described(**each))
    return SearchTools(
        executor.search(policy), executor.permitted(policy), policy.allows, executor.registry.__contains__
    )


async def hit_rates(tools, questions):
    """The share of questions whose tool is among the first one, three and eight."""
    search, hits = search_among(tools), dict.fromkeys((1, 3, FOUND), 0)
    for question in questions:
        lines = (await search.execute(question["query"])).splitlines()[1:]
        for count in hits:
            hits[count] += any(line.startswith(f"- {question['tool']}:") for line in lines[:count])
    return {count: found / len(questions) for count, found in hits.items()}


async def milliseconds(tools, questions):
    """Of CPU for each search, among copies of the tools. The first one builds the index."""
    copies = (tools[number % len(tools)] for number in range(MANY))
    search = search_among(each | {"name": f"{each['name'][:58]}_{number}"} for number, each in enumerate(copies))
    times = []
    for question in questions:
        started = time.process_time()
        await search.execute(question["query"])
        times.append((time.process_time() - started) * 1000)
    return times


async def main(folder):
    tools, questions = read(folder / "tools.jsonl"), read(folder / "queries.jsonl")
    for count, rate in (await hit_rates(tools, questions)).items():
        print(f"Among the first {count} of {len(tools)} tools: {rate:.1%} of {len(questions)} questions")
    first, *rest = await milliseconds(tools, questions)
    median, p99 = statistics.median(rest), statistics.quantiles(rest, n=100)[-1]
    print(f"At {MANY} tools: median {median:.1f} ms, p99 {p99:.1f} ms, and {first:.0f} ms for the first search")


if __name__ == "__main__":
    asyncio.run(main(Path(sys.argv[1])))
