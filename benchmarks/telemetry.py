"""The CPU that the counters and the log line add to a relayed request: python benchmarks/telemetry.py 2>/tmp/log"""

import asyncio
import time
from statistics import median

import msgspec

from gateway import Config, build
from gateway.core.tokens import usage_of
from gateway.records import ModelActivity, Observer, RequestActivity, TurnActivity, logs
from gateway.records.activities import request_id

ROUNDS, REQUESTS = 200, 200  # a round is a tenth of a second's traffic, at 2,000 requests a second


def report(observers: list[Observer]) -> None:
    """What the gateway reports of one request."""
    usage = usage_of(500, 50)
    with RequestActivity(observers, id="req_1", method="POST", headers={}, key="web") as request:
        turn = TurnActivity(
            observers, key="web", model="m", is_agent=False, mode="standard", session_id=None, usage=usage
        )
        with turn as request.turn, ModelActivity(observers, key="web", upstream="main", model="m", usage=usage):
            request.route, request.status = "/v1/chat/completions", 200


async def main() -> None:
    settings = {"sessions": {"store": "memory"}, "tools": {"python_exec": {"enabled": False}}}
    async with await build(msgspec.convert(settings, Config)) as kit:
        kit.secrets.add(["an-upstream-key", "a-key-of-our-own"])
        logs.set_up(kit.secrets)
        request_id.set("req_0123456789abcdef01234567")
        output, (counters, log) = logs.output(), kit.observers
        cases = {"nothing": [], "counters": [counters], "log line": [log], "both": [counters, log]}
        costs: dict[str, list[float]] = {name: [] for name in cases}
        for _ in range(ROUNDS):
            for name, observers in cases.items():
                started = time.thread_time()
                for _ in range(REQUESTS):
                    report(observers)
                output.flush()
                await kit.metrics.flush()
                costs[name].append((time.thread_time() - started) / REQUESTS * 1e6)
        bare = median(costs.pop("nothing"))
        for name, rounds in costs.items():
            print(f"{name}: {median(rounds) - bare:.1f} µs")


if __name__ == "__main__":
    asyncio.run(main())
