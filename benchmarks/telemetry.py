"""The CPU of a relayed request's record, and of what is made of it: python benchmarks/telemetry.py 2>/tmp/log"""

import asyncio
import tempfile
import time
from statistics import median

import msgspec

from gateway import Config, build
from gateway.core.tokens import usage_of
from gateway.records import ModelActivity, Recorder, RequestActivity, TurnActivity, logs
from gateway.records.activities import current_request
from gateway.records.requests import RequestLog

ROUNDS = 20
REQUESTS = 1000  # in a round, which is a second's traffic


def report(recorder: Recorder) -> None:
    """What the gateway reports of one request."""
    usage = usage_of(500, 50)
    request = RequestActivity(recorder, id=f"req_{time.time_ns():x}", method="POST", headers={}, key="web")
    current_request.set(request)
    turn = TurnActivity(recorder, key="web", model="m", is_agent=False, mode="standard", usage=usage)
    with request, turn, ModelActivity(recorder, key="web", upstream="main", model="m", usage=usage):
        request.route = "/v1/chat/completions"
        request.status = 200


async def main(folder: str) -> None:
    settings = {"data_dir": folder, "sessions": {"store": "memory"}, "tools": {"python_exec": {"enabled": False}}}
    async with await build(msgspec.convert(settings, Config, dec_hook=lambda kind, value: kind(value))) as kit:
        kit.secrets.add(["an-upstream-key", "a-key-of-our-own"])
        logs.set_up(kit.secrets)
        counting = Recorder()
        counting.count_in(kit.metrics)
        cases = {
            "the record": Recorder(),
            "with counters": counting,
            "with a log line": Recorder(RequestLog(kit.secrets)),
            "with the ledger": Recorder(ledger=kit.ledger),
        }
        costs: dict[str, list[float]] = {name: [] for name in cases}
        for _ in range(ROUNDS):
            for name, recorder in cases.items():
                started = time.process_time()
                for _ in range(REQUESTS):
                    report(recorder)
                recorder.hand_over()
                await kit.metrics.flush()
                await kit.ledger.writer.save()
                costs[name].append((time.process_time() - started) / REQUESTS * 1e6)
        for name, rounds in costs.items():
            print(f"{name}: {median(rounds):.1f} µs")


if __name__ == "__main__":
    with tempfile.TemporaryDirectory() as scratch:
        asyncio.run(main(scratch))
