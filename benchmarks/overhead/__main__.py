import argparse
import os
import resource
import shutil
import socket
import subprocess
import sys
import tempfile
from contextlib import ExitStack
from pathlib import Path

import uvloop

from benchmarks.overhead import report, scenarios, targets


def is_isolated():
    return [name for _, name in socket.if_nameindex()] == ["lo"]


def isolate():
    """Start again in a network namespace that has only loopback, where bubblewrap can make one."""
    sandbox = ["bwrap", "--dev-bind", "/", "/", "--unshare-net", "--die-with-parent"]
    if not is_isolated() and shutil.which("bwrap") and subprocess.run([*sandbox, "true"]).returncode == 0:
        os.execvp("bwrap", [*sandbox, sys.executable, "-m", __package__, *sys.argv[1:]])


def main():
    peers = targets.RELAYS | targets.GATEWAYS
    parser = argparse.ArgumentParser(prog="make bench ARGS=", description=sys.modules[__package__].__doc__)
    parser.add_argument("--rounds", type=int, default=5)
    parser.add_argument("--scale", type=float, default=1, help="multiplies the length of each timed run")
    parser.add_argument(
        "--peers", nargs="*", choices=peers, default=list(peers), help="by default, all that are installed"
    )
    parser.add_argument("--chart", type=Path, help="write an SVG chart here")
    parser.add_argument("--cost", action="store_true", help="only requests and turns, as ratios to TensorZero's")
    options = parser.parse_args()
    isolate()
    if not is_isolated():
        print("With no network namespace from bubblewrap, the other gateways are left out.", file=sys.stderr)
    resource.setrlimit(resource.RLIMIT_NOFILE, (resource.getrlimit(resource.RLIMIT_NOFILE)[1],) * 2)
    os.sched_setaffinity(0, targets.CORES[:-1] or targets.CORES)

    results, everyone = scenarios.Results(), []
    with ExitStack() as stack:
        folder = Path(stack.enter_context(tempfile.TemporaryDirectory()))

        def keep(target):
            if target:
                stack.callback(target.stop)
                everyone.append(target)
            return target

        mock = keep(targets.upstream(folder))
        if options.cost:
            toolway = keep(targets.toolway(folder, mock))
            if not (is_isolated() and keep(targets.tensorzero(folder, mock))):
                sys.exit("This needs bubblewrap, and TensorZero from `make bench-peers`.")
            uvloop.run(scenarios.cost(everyone[1:], toolway, options.rounds, options.scale, results))
            print(report.costs(results))
            return check_replies(results)
        uvloop.run(scenarios.resources(folder, mock, options.rounds, results))
        toolway = keep(targets.toolway(folder, mock))
        for name in options.peers:
            if name in targets.RELAYS or is_isolated():
                keep(peers[name](folder, mock))
        uvloop.run(scenarios.compare(everyone, toolway, options.rounds, options.scale, results))
        with_litellm = any(target.name == "LiteLLM" for target in everyone)
        uvloop.run(scenarios.messages_relayed(folder, mock, options.rounds, options.scale, with_litellm, results))
        uvloop.run(scenarios.with_redis(folder, mock, options.rounds, options.scale, results))

    names = [target.name for target in everyone[1:]]
    print(report.markdown(results, names))
    if options.chart:
        options.chart.write_text(report.chart(results, names))
    return check_replies(results)


def check_replies(results):
    if wrong := [
        each["error"]
        for (_, name), rounds in results.items()
        for each in rounds
        if "error" in each and "Toolway" in name
    ]:
        sys.exit(f"Toolway gave a wrong reply: {wrong[0]}")


main()
