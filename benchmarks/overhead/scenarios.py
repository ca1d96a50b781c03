"""What is measured, round after round."""

import asyncio
import shutil
import sys
import time
from collections import defaultdict
from contextlib import ExitStack
from dataclasses import replace

import redis

from benchmarks.overhead import targets
from benchmarks.overhead.load import Load, drive, measure

CLIENTS = {1: Load(1), 64: Load(64), 500: Load(500, delay_ms=200, seconds=3)}
CHUNKS = Load(8, chunks=400, gap_ms=3, requests=1)
TURN = Load(agent=True, calls_tool=True)

FOR_ALL = {
    **{f"request {count}": load for count, load in CLIENTS.items()},
    **{f"stream {count}": replace(load, chunks=5, gap_ms=1, seconds=1) for count, load in CLIENTS.items()},
    "chunk": CHUNKS,
}
VARIANTS = {
    "200 KB": {"size": 200_000},
    "messages": {"api": "messages"},
    "responses": {"api": "responses"},
    "stored response": {"api": "responses", "stored": True},
}
"""Requests that are compared with Toolway's own relayed one."""
RIVALS = ("bare relay", "TensorZero")
"""Those that a target compares Toolway's request with."""

_ENTRIES_PER_TURN = 4


class Results(defaultdict):
    """The figures of each round, by scenario and target."""

    def __init__(self):
        super().__init__(list)

    def of(self, scenario, target, figure):
        """None where any reply was wrong, so that errors cannot look fast."""
        rounds = self.get((scenario, target), [])
        return [each[figure] for each in rounds] if rounds and all(figure in each for each in rounds) else None


async def compare(everyone, toolway, rounds, scale, results):
    async def run(name, target, load):
        figures = await measure(target, replace(load, seconds=load.seconds * scale))
        results[name, target.name].append(figures)
        print(f"{name}, {target.name}: {figures.get('error') or round(figures['cpu_us'])}", file=sys.stderr)

    for target in everyone:  # connections, caches and JIT compilers warm up
        await drive(target, Load(8, seconds=3 * scale))
        await drive(target, Load(8, chunks=5, seconds=scale))
    await drive(toolway, replace(TURN, session="tape-long", requests=10_000 // _ENTRIES_PER_TURN))
    for number in range(rounds):
        shift = number % len(everyone)
        for name, load in FOR_ALL.items():
            for target in everyone[shift:] + everyone[:shift]:
                await run(name, target, load)
                if target is toolway and load is CHUNKS:
                    await run("auto chunk", target, replace(load, agent=True))
        await requests_in_slices(everyone, toolway, scale, VARIANTS, results)
        chunks = replace(CHUNKS, chunks=round(CHUNKS.chunks * scale))
        cases = [("sliced stream", each, chunks) for each in everyone if each.name in (toolway.name, *RIVALS)]
        await side_by_side([*cases, ("sliced auto stream", toolway, replace(chunks, agent=True))], results, 4)
        await drive(toolway, replace(TURN, session=f"tape-{number}", requests=1000 // _ENTRIES_PER_TURN))
        tapes = {"tape of 1,000": f"tape-{number}", "tape of 10,000": "tape-long"}
        cases = [(name, toolway, replace(TURN, session=session, requests=10)) for name, session in tapes.items()]
        await side_by_side(cases, results)


async def requests_in_slices(everyone, toolway, scale, variants, results):
    for clients, seconds in ((1, 0.15 * scale), (64, 0.25 * scale)):
        request = Load(clients, seconds=seconds)
        cases = [(f"sliced {clients}", each, request) for each in everyone if each.name in (toolway.name, *RIVALS)]
        if clients == 1:
            turn = replace(TURN, seconds=seconds)
            cases += [("auto turn", toolway, turn), ("session turn", toolway, replace(turn, session="chat"))]
            cases += [(name, toolway, replace(request, **VARIANTS[name])) for name in variants]
        await side_by_side(cases, results)


async def cost(everyone, toolway, rounds, scale, results):
    """Only the requests and turns whose CPU is compared with TensorZero's."""
    for target in everyone:
        await drive(target, Load(8, seconds=3 * scale))
    await requests_in_slices(everyone, toolway, scale / 3, ["stored response"], Results())  # to warm up
    for _ in range(rounds):
        await requests_in_slices(everyone, toolway, scale, ["stored response"], results)


async def side_by_side(cases, results, count=10):
    """A shared machine's speed can halve within seconds, so costs that are compared take turns in short slices."""
    slices = [[await drive(target, load) for _, target, load in cases] for _ in range(count)]
    for (name, target, _), runs in zip(cases, zip(*slices, strict=True), strict=True):
        if errors := [error for outcome, _ in runs for error in outcome.errors]:
            figures = {"error": errors[0]}
        else:
            figures = {"cpu_us": sum(cpu for _, cpu in runs) / sum(len(each.latencies) for each, _ in runs) * 1e6}
        results[name, target.name].append(figures)


async def messages_relayed(folder, mock, rounds, scale, with_litellm, results):
    """A Messages client over a Messages upstream, which is what LiteLLM's Rust path serves."""
    upstreams = [{"base_url": mock.url, "api_key": "sk-upstream-0123456789", "apis": ["messages"]}]
    with ExitStack() as stack:
        both = [targets.toolway(folder, mock, upstreams=upstreams)]
        stack.callback(both[0].stop)
        if with_litellm and (rust := targets.litellm_in_rust(folder, mock)):
            stack.callback(rust.stop)
            both.append(rust)
        for target in both:
            await drive(target, Load(8, api="messages", seconds=3 * scale))
        for clients in (1, 64) * rounds:
            load = Load(clients, api="messages", seconds=0.2 * scale)
            await side_by_side([(f"messages relayed {clients}", each, load) for each in both], results)


async def resources(folder, mock, rounds, results):
    """Each round is a new process."""
    for _ in range(rounds):
        target = targets.toolway(folder, mock)
        try:
            ready = time.perf_counter() - target.started
            await asyncio.sleep(1)
            results["start", target.name].append({"seconds": ready, "memory_mb": target.memory_mb()})
            streams = asyncio.create_task(
                measure(target, Load(2000, chunks=8, gap_ms=1000, requests=1, ramp_seconds=3))
            )
            peak = 0
            while not (await asyncio.wait([streams], timeout=0.25))[0]:
                peak = max(peak, target.memory_mb())
            results["2,000 streams", target.name].append(streams.result() | {"memory_mb": peak})
        finally:
            target.stop()


async def with_redis(folder, mock, rounds, scale, results):
    if not shutil.which("redis-server"):
        return
    server = targets.redis(folder)
    target = targets.toolway(folder, mock, "Toolway on Redis", redis_url=f"redis://127.0.0.1:{server.port}")
    try:
        loads = {"request 1": Load(), "auto turn": TURN, "auto turn in a session": replace(TURN, session="chat")}
        for name, load in loads.items():
            await drive(target, replace(load, requests=20))
            commands = await _commands(server, target, replace(load, requests=200))
            for _ in range(rounds):
                before = server.cpu_seconds()
                outcome, cpu = await drive(target, replace(load, seconds=scale))
                spent = {"cpu_us": cpu, "redis_us": server.cpu_seconds() - before}
                figures = {figure: seconds / max(len(outcome.latencies), 1) * 1e6 for figure, seconds in spent.items()}
                results[name, target.name].append(
                    {"error": outcome.errors[0]} if outcome.errors else figures | commands
                )
    finally:
        target.stop()
        server.stop()


async def _commands(server, target, load):
    """Round trips for each request, as MONITOR shows them. What a script does inside Redis is part of its one."""
    with redis.Redis("127.0.0.1", server.port) as client, client.monitor() as monitor:
        await drive(target, load)
        client.echo("end")
        count = 0
        while (seen := monitor.next_command())["command"] != "ECHO end":
            count += seen["client_type"] != "lua"
    return {"commands": count / load.requests}
