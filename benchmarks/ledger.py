"""The ledger's pages and filters over many requests, and its share of a relayed request: python -m benchmarks.ledger"""

import argparse
import asyncio
import random
import statistics
import tempfile
import time
from contextlib import ExitStack
from datetime import UTC, datetime
from pathlib import Path

import httpx
import uvloop

from benchmarks.overhead import targets
from benchmarks.overhead.load import Load, drive
from gateway.common.redaction import Secrets
from gateway.config import Config
from gateway.config.settings import LedgerSettings
from gateway.records.ledger import Ledger
from gateway.records.ledger.rows import AuditEvent, ModelCallRecord, RequestRecord

DAY = 86400
KEYS, USERS, MODELS, TOOLS = 40, 1000, 8, 20
TRIES = 3


def request(number, moment, chance):
    """Each user has one key and two models. A fifth of the requests have a session, and one in fifty fails."""
    user, failed = int(USERS * chance.random() ** 2), chance.random() < 0.02
    model = f"model-{(user + chance.randrange(2)) % MODELS}"
    shared = {"model": model, "upstream": f"upstream-{user % 2}", "duration_ms": chance.lognormvariate(7, 1)}
    shared |= {"input_tokens": 2000, "cached_tokens": 1500, "output_tokens": 200, "usd": 0.004}
    shared |= {"status": 200, "error": None, "message": None}
    if failed:
        shared |= {"status": 500, "error": "server_error", "message": "The server had an error."}
    return RequestRecord(
        id=f"req_{number:024x}",
        created_at=datetime.fromtimestamp(moment, UTC),
        key=f"key-{user % KEYS}",
        user=f"user-{user}",
        session_id=f"session-{user}-{int(moment // DAY)}" if number % 5 == 0 else None,
        route="POST /v1/chat/completions",
        failed=failed,
        model_calls=[ModelCallRecord(start_ms=1, first_token_ms=300, **shared)],
        tool_calls=[],
        **shared,
    )


def tool_call(asked, chance):
    return AuditEvent(
        id=f"evt_{asked.id}",
        kind="tool_call",
        created_at=asked.created_at,
        key=asked.key,
        user=asked.user,
        session_id=asked.session_id,
        request_id=asked.id,
        tool_name=f"tool-{chance.randrange(TOOLS)}",
        arguments={"sku": "A1"},
        outcome="failed" if chance.random() < 0.02 else "ok",
        duration_ms=40,
    )


async def fill(config, count):
    """Through the ledger's own writer, evenly over the last 29 days. Every fourth request calls a tool."""
    ledger, chance, now = Ledger(config, Secrets([])), random.Random(0), time.time()
    for number in range(count):
        ledger.writer.add_request(asked := request(number, now - 29 * DAY * (1 - number / count), chance))
        if number % 4 == 0:
            ledger.writer.add_event(tool_call(asked, chance))
        if number % 10_000 == 9999 or number == count - 1:
            await ledger.writer.start().wait()
            await ledger.prune()
    await ledger.close()


def paths(count):
    """Among the filters are pairs that each match many records, and together none."""
    now = time.time()
    span = f"since={now - 20.3 * DAY}&until={now - 1.7 * DAY}"
    requests = ["", "key=key-7", "user=user-900", "model=model-3", "failed=true", "failed=false", span]
    requests += ["session_id=session-1-1", "failed_upstream=upstream-1&key=key-0", "key=key-0&model=model-5"]
    requests += ["user=user-0&model=model-5", "user=user-0&key=key-1&failed=true", f"model=model-1&failed=true&{span}"]
    audit = ["", "tool=tool-3", "key=key-7", "user=user-900", "user=user-0&key=key-1", "kind=admin", span]
    usage = [f"group_by={groups}" for groups in ("key", "user", "model", "day", "key,model,day&format=csv")]
    usage += [f"group_by=user&{span}"]
    return {
        "Requests, by API": [*(f"/api/requests?{each}" for each in requests), f"/api/requests/req_{count // 2:024x}"],
        "Audit, by API": [f"/api/audit?{each}" for each in audit],
        "Usage, by API": [f"/api/usage?{each}" for each in usage],
        "Requests and Audit pages": [
            *(f"/dashboard/requests?{each}" for each in ("", "failed=true", "key=key-0&model=model-5")),
            *(f"/dashboard/audit?{each}" for each in ("", "tool=tool-3&failed=true")),
            f"/dashboard/request?id=req_{count // 2:024x}",
        ],
        "Spend and Keys pages": [
            *(f"/dashboard/spend?period=90d&by={by}" for by in ("key", "user", "model")),
            "/dashboard/spend?by=user&key=key-0",
            "/dashboard/keys",
        ],
        "Cache, Traffic and Tools pages": [
            f"/dashboard/{page}period={period}"
            for page in ("?", "traffic?", "traffic?key=key-0&", "tools?")
            for period in ("15m", "1h", "24h")
        ],
    }


def time_pages(gateway, count):
    with httpx.Client(base_url=f"http://127.0.0.1:{gateway.port}", headers=gateway.headers, timeout=60) as http:
        [total] = http.get("/api/usage").json()["rows"]
        assert total["requests"] == count, total
        print(f"| With {count:,} requests | Queries | Slowest, ms | Gateway's CPU, ms | Which |\n|---|---|---|---|---|")
        for name, group in paths(count).items():
            slowest = max((*time_page(http, gateway, path), path) for path in group)
            print("| {} | {} | {:.0f} | {:.0f} | `{}` |".format(name, len(group), *slowest))


def time_page(http, gateway, path):
    """The medians of the time to the whole reply, and of the gateway's CPU."""
    wall, cpu = [], []
    for _ in range(TRIES):
        before = gateway.cpu_seconds()
        wall.append(http.get(path).raise_for_status().elapsed.total_seconds())
        cpu.append(gateway.cpu_seconds() - before)
    return statistics.median(wall) * 1000, statistics.median(cpu) * 1000


async def compare_cpu(with_ledger, without, rounds):
    """The two take turns. Each round lasts until its records have been written."""
    both = with_ledger, without
    for clients in (1, 64):
        ratios, costs = [], {each.name: [] for each in both}
        for gateway in both:
            await drive(gateway, Load(clients, seconds=1))
        for _ in range(rounds):
            started, answered = [each.cpu_seconds() for each in both], [0, 0]
            for turn in range(40):
                outcome, _ = await drive(both[turn % 2], Load(clients, seconds=0.1))
                assert not outcome.errors, outcome.errors[0]
                answered[turn % 2] += len(outcome.latencies)
            await asyncio.sleep(1.1)
            for gateway, before, number in zip(both, started, answered, strict=True):
                costs[gateway.name].append((gateway.cpu_seconds() - before) / number * 1e6)
            ratios.append(costs[with_ledger.name][-1] / costs[without.name][-1] - 1)
        ours, bare = (statistics.median(costs[each.name]) for each in both)
        print(
            f"{clients} clients: {ours:.0f} µs with the ledger and {bare:.0f} µs without. "
            f"It adds {statistics.median(ratios):.1%} ({min(ratios):.1%} to {max(ratios):.1%})."
        )


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--requests", type=int, default=1_000_000)
    parser.add_argument("--rounds", type=int, default=5, help="of the comparison of CPU")
    parser.add_argument("--url", help="an empty PostgreSQL database, in place of SQLite")
    options = parser.parse_args()
    with ExitStack() as stack:
        folder = Path(stack.enter_context(tempfile.TemporaryDirectory()))
        uvloop.run(fill(Config(data_dir=folder / "full", ledger=LedgerSettings(url=options.url)), options.requests))
        stack.callback((mock := targets.upstream(folder)).stop)
        keys = [{"name": "bench", "key": targets.KEY, "admin": True, "requests_per_minute": 10**7}]
        keys[0]["tokens_per_day"] = 10**12
        full = targets.toolway(folder, mock, "full", data_dir="full", keys=keys, ledger={"url": options.url})
        stack.callback(full.stop)
        time_pages(full, options.requests)
        stack.callback((off := targets.toolway(folder, mock, "off", keys=keys, ledger={"enabled": False})).stop)
        uvloop.run(compare_cpu(full, off, options.rounds))


if __name__ == "__main__":
    main()
