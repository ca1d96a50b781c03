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
from redis.asyncio import Redis

from gateway.store.redis import LEASE_SECONDS
from tests.support.redis_servers import free_ports

ADMIN = {"authorization": "Bearer admin-0123456789"}
PAST_A_LEASE = LEASE_SECONDS + 1.5
BALLAST_BYTES = 16_000_000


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

    async def restart(self, number, seconds=1):
        await self.stop(number)
        await asyncio.sleep(seconds)
        await self.start()

    async def pause(self):
        """It wakes with no idea that its leases have run out, or with commands that their senders gave up on."""
        self.process.send_signal(signal.SIGSTOP)
        await asyncio.sleep(PAST_A_LEASE)
        self.process.send_signal(signal.SIGCONT)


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

    def faults(self, replica, http, problems):
        """Each way to break something and mend it again, by its name."""
        return {
            "SIGKILL to a replica": lambda: replica.restart(signal.SIGKILL),
            "SIGKILL to Redis": lambda: self.redis.restart(signal.SIGKILL),
            "a replica paused past a lease": replica.pause,
            "Redis full and freed": lambda: self._fill_and_free(http, problems),
            "Redis down past a lease": lambda: self.redis.restart(signal.SIGKILL, PAST_A_LEASE),
            "SIGTERM to a replica": lambda: replica.restart(signal.SIGTERM),
            "Redis paused past a lease": self.redis.pause,
        }

    async def _fill_and_free(self, http, problems):
        """A large session leaves Redis full. Deleting it must work, and must be enough."""

        async def expect(status, what, method, path, body=None):
            url = f"{self.replicas[1].url}/api/{path}"  # not the one whose memory is watched
            async with http.request(method, url, json=body, headers=ADMIN) as response:
                if response.status != status:
                    problems.append(f"{what} gave {response.status}: {(await response.text())[:200]}")

        async with Redis(host="127.0.0.1", port=self.redis.port) as redis:
            call = {"arguments": {"size": BALLAST_BYTES}, "gateway": {"session_id": "ballast"}}
            await expect(200, "filling Redis", "POST", "tools/ballast", call)
            # The connections that carried the ballast have megabytes of buffers, which Redis is about to let go.
            memory = await redis.info("memory")
            stored = memory["used_memory"] - memory["mem_clients_normal"]
            await redis.config_set("maxmemory", stored - BALLAST_BYTES // 2)
            await asyncio.sleep(2)
            await expect(503, "a write to a full Redis", "POST", "sessions")
            await expect(200, "deleting from a full Redis", "DELETE", "sessions/ballast")
            await asyncio.sleep(1)
            await expect(200, "a write after the deletion", "POST", "sessions")
            await redis.config_set("maxmemory", 0)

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
