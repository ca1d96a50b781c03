"""Runs Toolway's command line under a sampler. SIGUSR1 starts it, and SIGUSR2 writes its findings to profile.json."""

import json
import runpy
import signal
import time
from collections import Counter
from pathlib import Path

PARTS = {
    "aiohttp, to the provider": ("aiohttp", "yarl"),
    "uvicorn, to the client": ("uvicorn.protocols", "gateway.server.connections"),
    "Routes and runs": ("litestar", "gateway.api", "gateway.runs"),
    "Reading and writing the APIs": ("gateway.dialects", "gateway.core"),
    "Keys, limits and budgets": ("gateway.identity",),
    "Routing, prices and relaying": ("gateway.upstream", "gateway.relay"),
    "The ledger": ("gateway.records.ledger",),
    "Metrics and logs": ("gateway.records",),
    "The window, and the tools on offer": ("gateway.turn",),
    "Running a tool": ("gateway.executor", "gateway.cache", "gateway.formatters"),
    "The tape and its store": ("gateway.session", "gateway.store"),
}
EVENT_LOOP, THREADS = "The event loop, and reading sockets", "Threads that write to SQLite"


def part_of(frame):
    """That of the innermost function which has one, so the standard library counts for its caller."""
    while frame:
        module = frame.f_globals.get("__name__", "")
        for part, packages in PARTS.items():
            if module.startswith(packages):
                return part
        frame = frame.f_back
    return EVENT_LOOP


class Sampler:
    def start(self, *_):
        self.seconds = Counter()
        self.last = time.thread_time()
        self.in_threads = time.process_time() - self.last
        signal.signal(signal.SIGPROF, self.sample)
        signal.setitimer(signal.ITIMER_PROF, 0.001, 0.001)

    def sample(self, _, frame):
        self.seconds[part_of(frame)] += time.thread_time() - self.last
        self.last = time.thread_time()

    def stop(self, *_):
        signal.setitimer(signal.ITIMER_PROF, 0)
        self.seconds[THREADS] = time.process_time() - time.thread_time() - self.in_threads
        Path("profile.json").write_text(json.dumps(self.seconds))


if __name__ == "__main__":
    sampler = Sampler()
    signal.signal(signal.SIGUSR1, sampler.start)
    signal.signal(signal.SIGUSR2, sampler.stop)
    runpy.run_module("gateway", run_name="__main__")
