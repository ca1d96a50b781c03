"""The CPU that a proxied MCP call costs, in Toolway and in FastMCP's proxy: `python -m benchmarks.mcp_proxy`.

Each proxy starts the same server on stdio, and keeps one connection to it. They take turns, so both meet the same
machine. Only the proxy's own process is counted. It fails if Toolway needs more than half of FastMCP's CPU.
"""

import argparse
import asyncio
import itertools
import json
import statistics
import sys
import tempfile
import time
from pathlib import Path

import aiohttp

from benchmarks.overhead.targets import KEY, PEERS, Target

TARGET = 0.5
MODERN = "2026-07-28"
VERSIONS = (MODERN, "2025-11-25")
TOOLS = {"Read-only": "echo", "With side effects": "note"}
IDS = itertools.count(1)

BACKEND = '''
from mcp.server import MCPServer
server = MCPServer("echo", log_level="ERROR")

@server.tool(annotations={"readOnlyHint": True})
async def echo(text: str) -> str:
    """Say it back."""
    return text

@server.tool()
async def note(text: str) -> str:
    """The same, as a tool with side effects."""
    return text

server.run()
'''
# Its quickest documented form: one connected client for all requests, no sessions, JSON replies and no access log.
FASTMCP = """
import asyncio, sys, uvloop
from fastmcp import Client
from fastmcp.client.transports import StdioTransport
from fastmcp.server import create_proxy

async def main():
    async with Client(StdioTransport(sys.argv[2], ["backend.py"])) as client:
        await create_proxy(client).run_http_async(
            host="127.0.0.1", port=int(sys.argv[1]), stateless_http=True, json_response=True, show_banner=False,
            log_level="error", uvicorn_config={"access_log": False},
        )

uvloop.run(main())
"""


def toolway(folder):
    """With a key, and with the default metrics, logs, ledger and SQLite store."""
    target = Target("Toolway", folder)
    server = {"command": sys.executable, "args": ["backend.py"], "prefix": False}
    config = {"keys": [{"name": "bench", "key": KEY}], "mcp_servers": {"backend": server}}
    (folder / "toolway.yaml").write_text(json.dumps(config))
    return target.start([sys.executable, "-m", "gateway", "serve", "--port", target.port]).listening()


def fastmcp(folder, python):
    target = Target("FastMCP", folder)
    return target.start([python, "-c", FASTMCP, target.port, sys.executable]).listening()


async def call(http, target, tool, version):
    number = next(IDS)
    params = {"name": tool, "arguments": {"text": f"call {number}"}}
    headers = target.headers | {"accept": "application/json, text/event-stream", "mcp-protocol-version": version}
    if version == MODERN:
        headers |= {"mcp-method": "tools/call", "mcp-name": tool}
        params["_meta"] = {
            "io.modelcontextprotocol/protocolVersion": version,
            "io.modelcontextprotocol/clientCapabilities": {},
        }
    message = {"jsonrpc": "2.0", "id": number, "method": "tools/call", "params": params}
    async with http.post(f"http://127.0.0.1:{target.port}/mcp", json=message, headers=headers) as response:
        reply = await response.text()
    assert json.loads(reply)["result"]["content"][0]["text"] == f"call {number}", reply


async def microseconds(http, target, tool, version, calls, clients):
    async def client():
        for _ in range(calls // clients):
            await call(http, target, tool, version)

    clock = ~target.process.pid << 3 | 2  # as clock_getcpuclockid names it
    before = time.clock_gettime(clock)
    await asyncio.gather(*(client() for _ in range(clients)))
    return (time.clock_gettime(clock) - before) / (calls // clients * clients) * 1e6


async def compare(targets, options):
    ratios = []
    print("| Tool | Revision | Clients | Toolway, µs | FastMCP, µs | Ratio |\n|---|---|---|---|---|---|")
    async with aiohttp.ClientSession() as http:
        for (kind, tool), version, clients in itertools.product(TOOLS.items(), VERSIONS, (1, 8)):
            rounds = [
                [await microseconds(http, target, tool, version, options.calls, clients) for target in targets]
                for _ in range(1 + options.rounds)
            ]
            ours, theirs = map(statistics.median, zip(*rounds[1:], strict=True))  # the first warms them up
            ratios.append(ours / theirs)
            print(f"| {kind} | {version} | {clients} | {ours:,.0f} | {theirs:,.0f} | {ratios[-1]:.2f} |", flush=True)
    return max(ratios)


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--fastmcp", type=Path, default=PEERS / "fastmcp/bin/python", help="a Python that has FastMCP")
    parser.add_argument("--calls", type=int, default=400, help="in each round")
    parser.add_argument("--rounds", type=int, default=5)
    options = parser.parse_args()
    if not options.fastmcp.exists():
        raise SystemExit("FastMCP is not installed. Run `make bench-peers`.")
    with tempfile.TemporaryDirectory() as name:
        folder = Path(name)
        (folder / "backend.py").write_text(BACKEND)
        targets = []
        try:
            targets.append(toolway(folder))
            targets.append(fastmcp(folder, options.fastmcp))
            worst = asyncio.run(compare(targets, options))
        finally:
            for target in targets:
                target.stop()
    if worst > TARGET:
        raise SystemExit(f"Toolway needed {worst:.2f} of FastMCP's CPU, and the target is {TARGET}.")


if __name__ == "__main__":
    main()
