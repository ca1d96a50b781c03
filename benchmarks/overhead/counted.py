"""Runs Toolway's command line, and counts the calls of its own functions from SIGUSR1 until SIGUSR2, into calls.json.

A coroutine or a generator counts each time that it is resumed, as it does in cProfile.
"""

import json
import runpy
import signal
import sys
import threading
from collections import Counter
from pathlib import Path

calls = Counter()


def count(frame, event, _):
    if event == "call":
        module = frame.f_globals.get("__name__") or ""
        if module.partition(".")[0] == "gateway":
            calls[f"{module}:{frame.f_code.co_qualname}"] += 1


def start(*_):
    calls.clear()
    Path("counting").touch()


def stop(*_):
    Path("calls.json").write_text(json.dumps(dict(calls)))


if __name__ == "__main__":
    signal.signal(signal.SIGUSR1, start)
    signal.signal(signal.SIGUSR2, stop)
    threading.setprofile(count)
    sys.setprofile(count)
    runpy.run_module("gateway", run_name="__main__")
