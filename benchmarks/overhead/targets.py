"""The servers that are measured, each with its best documented settings."""

import json
import os
import shutil
import signal
import socket
import subprocess
import sys
import time
import urllib.request
from contextlib import suppress
from dataclasses import dataclass, field
from pathlib import Path

import psutil

from benchmarks.overhead.load import Load

ROOT = Path(__file__).parents[2]
PEERS = ROOT / ".peers"
KEY = "sk-bench-0123456789"

STOCK = '''
from gateway import tool

@tool(cache=True, cache_ttl=86400)
async def stock(sku: str) -> dict[str, int]:
    """Units in stock."""
    return {sku: 3}
'''
NGINX = """
daemon off; master_process off; pid nginx.pid; error_log stderr; worker_rlimit_nofile 16384;
events { worker_connections 8192; }
http {
    access_log off; keepalive_requests 10000000; client_body_buffer_size 1m;
    client_body_temp_path .; proxy_temp_path .; fastcgi_temp_path .; uwsgi_temp_path .; scgi_temp_path .;
    upstream mock { server 127.0.0.1:%d; keepalive 512; keepalive_requests 10000000; }
    server {
        listen 127.0.0.1:%d backlog=4096;
        proxy_http_version 1.1; proxy_set_header Connection ""; proxy_buffering off;
        location / { proxy_pass http://mock; }
    }
}
"""
TENSORZERO = """
[gateway]
observability.enabled = false
disable_pseudonymous_usage_analytics = true
[models.mock]
routing = ["only"]
[models.mock.providers.only]
type = "openai"
api_base = "%s"
model_name = "mock"
api_key_location = "none"
"""
TENSORZERO_MAIN = """
import pathlib, signal, openai, tensorzero
client = tensorzero.patch_openai_client(openai.OpenAI(api_key="none"), config_file="tensorzero.toml", async_setup=False)
pathlib.Path("tensorzero.port").write_text(str(client.base_url.port))
signal.pause()
"""


def free_port():
    with socket.create_server(("127.0.0.1", 0)) as listener:
        return listener.getsockname()[1]


@dataclass
class Target:
    name: str
    folder: Path
    port: int = field(default_factory=free_port)
    path: str = "/v1/chat/completions"
    model: str = "mock"
    headers: dict = field(default_factory=lambda: {"authorization": f"Bearer {KEY}"})

    def start(self, command, env=None, *, measured=True):
        """What is measured has the last core to itself; the clients and the upstream share the others."""
        self.started = time.perf_counter()
        cores = CORES[-1:] if measured else CORES[:-1] or CORES
        with (self.folder / f"{self.name}.log").open("w") as log:
            self.process = subprocess.Popen(
                list(map(str, command)),
                cwd=self.folder,
                env=os.environ | {"PYTHONPATH": str(ROOT)} | (env or {}),
                stdout=log,
                stderr=log,
                start_new_session=True,
                preexec_fn=lambda: os.sched_setaffinity(0, cores),
            )
        return self

    def wait_until(self, condition):
        while time.perf_counter() < self.started + 180 and self.process.poll() is None:
            with suppress(OSError, ValueError):
                if condition():
                    return self
            time.sleep(0.005)
        self.stop()
        raise SystemExit(f"{self.name} did not start:\n{(self.folder / f'{self.name}.log').read_text()[-2000:]}")

    def listening(self):
        return self.wait_until(lambda: socket.create_connection(("127.0.0.1", self.port)).close() is None)

    def stop(self):
        with suppress(ProcessLookupError):
            os.killpg(self.process.pid, signal.SIGKILL)
        self.process.wait()

    def cpu_seconds(self):
        """User and system time of the process tree, from each process's CPU clock, as clock_getcpuclockid names it."""
        return sum(time.clock_gettime(~process.pid << 3 | 2) for process in self._tree())

    def memory_mb(self):
        return sum(process.memory_info().rss for process in self._tree()) / 1e6

    def _tree(self):
        root = psutil.Process(self.process.pid)
        return [root, *root.children(recursive=True)]

    @property
    def url(self):
        return f"http://127.0.0.1:{self.port}/v1"


CORES = sorted(os.sched_getaffinity(0))


def upstream(folder):
    target = Target("direct", folder)
    return target.start([sys.executable, "-m", "benchmarks.overhead.upstream", target.port], measured=False).listening()


def redis(folder):
    server = Target("Redis", folder)
    durable = ["--appendonly", "yes", "--appendfsync", "always", "--save", ""]
    command = ["redis-server", "--bind", "127.0.0.1", "--port", server.port, *durable]
    return server.start(command, measured=False).listening()


def toolway(folder, mock, name="Toolway", source=ROOT, module="gateway", **more):
    """With a key that has both limits, and with the default metrics, logs and SQLite store."""
    target = Target(name, folder)
    (folder / "shop.py").write_text(STOCK)
    config = {
        "data_dir": f"data-{target.port}",
        "upstreams": [{"base_url": mock.url, "api_key": "sk-upstream-0123456789", "default_model": "mock"}],
        "keys": [{"name": "bench", "key": KEY, "requests_per_minute": 10**7, "tokens_per_day": 10**12}],
        "agents": {"bench": {"tools": ["stock"], "context": {"policy": "last_messages", "max_messages": 20}}},
        "plugins": ["shop.py"],
    }
    (folder / f"{target.port}.yaml").write_text(json.dumps(config | more))
    command = [sys.executable, "-m", module, "serve", "--config", f"{target.port}.yaml", "--port", target.port]
    target.start(command, {"PYTHONPATH": str(source)})
    opener = urllib.request.build_opener(urllib.request.ProxyHandler({}))
    return target.wait_until(lambda: opener.open(f"http://127.0.0.1:{target.port}/ready").status == 200)


def bare(folder, mock):
    target = Target("bare relay", folder)
    return target.start([sys.executable, "-m", "benchmarks.overhead.bare", target.port, mock.url]).listening()


def nginx(folder, mock):
    if program := shutil.which("nginx") or shutil.which("/usr/sbin/nginx"):
        target = Target("nginx", folder)
        (folder / "nginx.conf").write_text(NGINX % (mock.port, target.port))
        return target.start([program, "-e", "stderr", "-p", folder, "-c", "nginx.conf"]).listening()
    return None


def tensorzero(folder, mock):
    if not (python := PEERS / "tensorzero/bin/python").exists():
        return None
    (folder / "tensorzero.toml").write_text(TENSORZERO % mock.url)
    target = Target("TensorZero", folder, path="/openai/v1/chat/completions", model="tensorzero::model_name::mock")
    env = {"TENSORZERO_DISABLE_PSEUDONYMOUS_USAGE_ANALYTICS": "1", "TOKIO_WORKER_THREADS": "1"}
    target.start([python, "-c", TENSORZERO_MAIN], env).wait_until((folder / "tensorzero.port").read_text)
    target.port = int((folder / "tensorzero.port").read_text())
    return target


def portkey(folder, mock):
    if not (script := PEERS / "portkey/node_modules/@portkey-ai/gateway/build/start-server.js").exists():
        return None
    target = Target("Portkey", folder)
    target.headers |= {"x-portkey-provider": "openai", "x-portkey-custom-host": mock.url}
    return target.start(["node", script, f"--port={target.port}", "--headless"], {"NODE_ENV": "production"}).listening()


def litellm(folder, mock):
    """Its Python path, which is the only one for Chat Completions."""
    model = {"model": "openai/mock", "api_base": mock.url}
    return _litellm(Target("LiteLLM", folder), model, {"disable_spend_logs": True}, {})


def litellm_in_rust(folder, mock):
    """Its Rust path serves only Messages, and leaves that to Python too if `disable_spend_logs` is set."""
    model = {"model": "anthropic/mock", "api_base": mock.url.removesuffix("/v1")}
    env = {"LITELLM_RUST_FIRST": "true", "RUST_LOG": "error", "TOKIO_WORKER_THREADS": "1"}
    target = _litellm(Target("LiteLLM in Rust", folder), model, {}, env)

    def is_rust():
        with socket.create_connection(("127.0.0.1", target.port)) as connection:
            connection.sendall(Load(api="messages").request(target, 0))
            return b"x-litellm-gateway: rust" in connection.recv(65536)

    return target and target.wait_until(is_rust)


def _litellm(target, model, settings, env):
    if not (program := PEERS / "litellm/bin/litellm").exists():
        return None
    models = [{"model_name": "mock", "litellm_params": model | {"api_key": "none"}}]
    config = {"model_list": models, "general_settings": {"master_key": KEY, **settings}}
    (target.folder / f"{target.port}.yaml").write_text(json.dumps(config))
    local = ("MODEL_COST_MAP", "ANTHROPIC_BETA_HEADERS", "AUTOROUTER_PRESETS", "BLOG_POSTS", "POLICY_TEMPLATES")
    env |= {f"LITELLM_LOCAL_{name}": "True" for name in local}
    env |= {"LITELLM_TELEMETRY_DISABLED": "True", "LITELLM_LOG": "ERROR", "LITELLM_MODE": "PRODUCTION"}
    options = ["--config", f"{target.port}.yaml", "--host", "127.0.0.1", "--port", target.port, "--num_workers", 1]
    return target.start([program, *options], env).listening()


RELAYS = {"nginx": nginx, "bare": bare}
GATEWAYS = {"tensorzero": tensorzero, "portkey": portkey, "litellm": litellm}
"""These call out or listen on every interface, so they run only in a network namespace that has only loopback."""
