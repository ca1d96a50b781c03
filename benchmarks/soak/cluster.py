"""Two replicas and their Redis, and the ways in which they are broken."""

import asyncio
import json
import signal
import subprocess
import sys
from contextlib import suppress
from pathlib import Path

import aiohttp
import psutil

from tests.support.redis_servers import free_ports

ADMIN = {"authorization": "Bearer admin-0123456789"}


class Server:
    """It keeps its port across restarts."""

    def __init__(self, name, folder, command):
        [self.port] = free_ports(1)
        self.name, self.url, self.log = name, f"http://127.0.0.1:{self.port}", folder / f"{name}.log"
        self._folder, self._command = folder, [*command, "--port", str(self.port)]
        self.process = None

    async def start(self):
        with self.log.open("a") as log:
            self.process = await asyncio.create_subprocess_exec(
                *self._command, cwd=self._folder, stdin=subprocess.DEVNULL, stdout=log, stderr=log
            )
        while self.process.returncode is None:
            with suppress(OSError):
                (await asyncio.open_connection("127.0.0.1", self.port))[1].close()
                return
            await asyncio.sleep(0.05)
        raise SystemExit(f"{self.name} did not start:\n{self.log.read_text()[-2000:]}")

    async def stop(self, number=signal.SIGKILL):
        if self.process and self.process.returncode is None:
            self.process.send_signal(number)
            await self.process.wait()


class Cluster:
    def __init__(self, folder, model_url, keys):
        self.folder = folder
        durable = ["--appendonly", "yes", "--appendfsync", "always", "--save", ""]
        self.redis = Server("redis", folder, ["redis-server", "--bind", "127.0.0.1", *durable])
        self.replicas = [Server(name, folder, [sys.executable, "-m", "gateway", "serve"]) for name in "AB"]
        limits = {"requests_per_minute": 100_000, "tokens_per_day": 10**12}
        config = {
            "redis_url": f"redis://127.0.0.1:{self.redis.port}",
            "upstreams": [{"base_url": model_url, "default_model": "mock"}],
            "keys": [{"name": "admin", "key": ADMIN["authorization"].split()[1], "admin": True}]
            + [
                {"name": name, "key": secret, "tools": ["pay", "whoami", "forbidden"], **limits}
                for name, secret in keys.items()
            ],
            "plugins": [str(Path(__file__).with_name("tools.py"))],
            "limits": {
                "upstream_header_seconds": 1,
                "stream_silence_seconds": 1,
                "keep_alive_seconds": 1,
                "turn_seconds": 30,
            },
        }
        (folder / "toolway.yaml").write_text(json.dumps(config))

    async def __aenter__(self):
        for server in (self.redis, *self.replicas):
            await server.start()
        return self

    async def __aexit__(self, *_):
        for server in (*self.replicas, self.redis):
            await server.stop()

    async def break_something(self, number, spare_first):
        """Returns what was done. The first replica is spared later on, so that it lives long enough to show a leak."""
        replica = self.replicas[1 if spare_first else number // 3 % 2]
        server, how = [(replica, signal.SIGKILL), (self.redis, signal.SIGKILL), (replica, signal.SIGTERM)][number % 3]
        await server.stop(how)
        await asyncio.sleep(1)
        await server.start()
        return f"{how.name} to {'Redis' if server is self.redis else 'a replica'}"

    async def vitals(self, http: aiohttp.ClientSession):
        replica = self.replicas[0]
        async with http.post(f"{replica.url}/api/tools/vitals", headers=ADMIN) as response:
            inside = (await response.json())["result"]["data"]
        process = psutil.Process(replica.process.pid)
        return {
            "memory_mb": round(process.memory_info().rss / 1e6, 1),
            **inside,
            "descriptors": process.num_fds(),
        }

    def ledger(self):
        path = self.folder / "ledger"
        return path.read_text().splitlines() if path.exists() else []
