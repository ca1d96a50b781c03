"""What a rule adds to a call: the same cached call through the executor, with no rule and with each of a few.

    python -m benchmarks.rules

It fails if a rule adds 50 µs of CPU or more. The cases take turns, and each figure is the median of its rounds.
"""

import asyncio
import statistics
import sys
import time
from dataclasses import dataclass

from gateway import Policy, ToolExecutor, ToolRegistry, tool
from gateway.identity import Principal

MOST_MICROSECONDS = 50
ROUNDS = 31
CALLS = 200
ARGUMENTS = {"order_id": "A1", "body": {"amount": 35, "reason": "The kettle leaks."}}
RULES = (
    "arguments.body.amount > 100",
    "arguments.body.currency != 'EUR' || !('finance' in groups) || user == 'bo' || has(context.trial)",
    "groups.exists(group, group.startsWith('guest'))",
)


@dataclass
class Refund:
    amount: float
    reason: str
    currency: str = "EUR"


@tool(cache=True)
async def quote(order_id: str, body: Refund) -> float:
    return body.amount


def executor_with(rule: str | bool) -> ToolExecutor:
    registry = ToolRegistry({"quote": {"deny": rule}})
    registry.add(quote)
    return ToolExecutor(registry)


async def microseconds_a_call(executor: ToolExecutor, policy: Policy) -> float:
    began = time.process_time()
    for _ in range(CALLS):
        outcome = await executor.call(policy, "quote", ARGUMENTS)
        assert outcome.result.success, outcome.result.error
    return (time.process_time() - began) / CALLS * 1e6


async def main() -> int:
    policy = Policy(Principal(user="ann", groups=("staff", "finance")), user="ann", context={"tier": "gold"})
    plain = executor_with(False)
    guarded = {rule: executor_with(rule) for rule in RULES}
    without = []
    added: dict[str, list[float]] = {rule: [] for rule in RULES}
    for _ in range(ROUNDS):
        for rule, executor in guarded.items():
            without.append(await microseconds_a_call(plain, policy))
            added[rule].append(await microseconds_a_call(executor, policy) - without[-1])
    medians = {rule: statistics.median(each) for rule, each in added.items()}
    print(f"A cached call with no rule takes {statistics.median(without):.0f} µs of CPU.\n")
    print("| Rule | Adds, in µs |\n|---|---|")
    for rule, median in medians.items():
        cell = rule.replace("|", "\\|")
        print(f"| `{cell}` | {median:.0f} |")
    return int(max(medians.values()) >= MOST_MICROSECONDS)


if __name__ == "__main__":
    sys.exit(asyncio.run(main()))
