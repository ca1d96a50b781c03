"""How long a model waits for its reads, through Toolway and in the OpenAI Agents SDK's loop.

    python -m benchmarks.replay ../shared/data/conversations [--at-once N] [--tags] [--no-prefetch]
    python -m benchmarks.replay tracker

The model and the delays are scripted. docs/tools/cache.md has the method. It fails if a target is missed.
"""

import argparse
import sys
from concurrent.futures import ProcessPoolExecutor
from pathlib import Path

from benchmarks.replay import domains, loops

LEAST_CACHED = 0.55
MOST_CALLS = 1.6
MOST_WAITING = 0.5


def main():
    parser = argparse.ArgumentParser(description=__doc__.partition("\n")[0])
    parser.add_argument("data", help="the folder of the recorded conversations, or `tracker` for made-up ones")
    parser.add_argument("--at-once", type=int, default=1, help="conversations under way together")
    parser.add_argument("--tags", action="store_true", help="set cache_tags and invalidates")
    parser.add_argument("--no-prefetch", dest="prefetch", action="store_false", help="only cache")
    parser.add_argument("--model-ms", type=float, default=300)
    parser.add_argument("--tool-ms", type=float, default=200)
    parser.add_argument("--report-only", action="store_true", help="fail only for a stale read")
    options = parser.parse_args()
    domain = domains.tracker() if options.data == "tracker" else domains.airline(Path(options.data))

    with ProcessPoolExecutor(2) as pool:
        runs = [pool.submit(loops.measure, loop, domain, options) for loop in (loops.toolway, loops.agents_sdk)]
        ours, theirs = (run.result() for run in runs)
    assert ours["reads"] == theirs["reads"]

    print(f"{len(domain.conversations)} conversations, {options.at_once} at a time, with {ours['reads']} reads\n")
    print("| Loop | Reads from the cache | Calls for each read | Wait for a read | To the SDK's | Stale reads |")
    print("|---|---|---|---|---|---|")
    for name, counts in (("OpenAI Agents SDK", theirs), ("Toolway", ours)):
        reads = counts["reads"]
        cache = f"{counts['cached'] / reads:.0%} | {counts['calls'] / reads:.2f}"
        waiting = f"{counts['waited'] / reads * 1000:.0f} ms | {counts['waited'] / theirs['waited']:.2f}"
        print(f"| {name} | {cache} | {waiting} | {counts['stale']} |")
    if ours["stale"]:
        sys.exit("A read was stale.")
    is_met = (
        ours["cached"] >= LEAST_CACHED * ours["reads"]
        and ours["calls"] <= MOST_CALLS * ours["reads"]
        and ours["waited"] <= MOST_WAITING * theirs["waited"]
    )
    if not (is_met or options.report_only):
        sys.exit(f"Missed: the targets are {LEAST_CACHED:.0%}, {MOST_CALLS} calls and {MOST_WAITING} of the wait.")


if __name__ == "__main__":
    main()
