"""`toolway serve --workers N`."""

import os
import signal
from concurrent.futures import ThreadPoolExecutor

import psutil
import pytest

from tests.support.background import eventually
from tests.support.gateways import toolway, write_config
from tests.support.model import say

OPS = {"name": "ops", "key": "ops-secret-for-tests", "admin": True}
WEB = {"name": "web", "key": "web-secret-for-tests", "requests_per_minute": 5}

PID = """
import os
from gateway import tool

@tool()
def pid() -> int:
    return os.getpid()
"""


@pytest.fixture
def gateway(spawn, tmp_path, redis_url):
    (tmp_path / "pid.py").write_text(PID)
    return spawn("--workers", 2, redis_url=redis_url, keys=[OPS, WEB], plugins=["pid.py"])


def one_client_for_each_worker(gateway):
    """By pid. A client keeps its connection, and so its worker."""
    clients = {}

    def connect(_):
        client = gateway.using("ops-secret-for-tests")
        clients[client.call_tool("pid")["result"]["data"]] = client

    with ThreadPoolExecutor(4) as pool:
        eventually(lambda: list(pool.map(connect, range(4))) and len(clients) == 2)
    return clients


def as_web(client):
    return client.http.get("/api/tools", headers={"authorization": "Bearer web-secret-for-tests"}).status_code


def has_ended(pid):
    try:
        return psutil.Process(pid).status() == psutil.STATUS_ZOMBIE
    except psutil.NoSuchProcess:
        return True


def test_workers_share_sessions_the_cache_and_limits_and_stop_together(gateway, model):
    clients = one_client_for_each_worker(gateway)
    pair = list(clients.values())
    model.always(say("Hello."))

    for number, client in enumerate(pair):
        client.chat(f"q{number}", session="s1")
    assert model.last.texts == ["q0", "Hello.", "q1"]
    assert [each.call_tool("calculator", {"expression": "1"})["metadata"]["cached"] for each in pair] == [False, True]
    assert [each.api("GET", "/api/cache")["hits"] for each in pair] == [1, 1]
    assert [as_web(each) for each in pair * 4] == [200] * 5 + [429] * 3

    gateway.stop()
    assert (gateway.process.returncode, all(map(has_ended, clients))) == (0, True)


@pytest.mark.slow
def test_a_revocation_reaches_every_worker_and_those_that_replace_them(gateway, model, tmp_path):
    clients = one_client_for_each_worker(gateway)
    write_config(tmp_path, model, {"keys": [OPS]})

    gateway.process.send_signal(signal.SIGHUP)
    eventually(lambda: [as_web(each) for each in clients.values()] == [401, 401])
    os.kill(killed := next(iter(clients)), signal.SIGKILL)
    eventually(lambda: has_ended(killed))

    clients = one_client_for_each_worker(gateway)
    assert [as_web(each) for each in clients.values()] == [401, 401]

    gateway.kill()
    assert eventually(lambda: all(map(has_ended, clients)))


@pytest.mark.slow
def test_an_approval_reaches_every_worker_and_a_later_fault_stops_no_new_one(spawn, model, tmp_path, redis_url):
    (tmp_path / "pid.py").write_text(PID)
    settings = {"redis_url": redis_url, "keys": [OPS], "plugins": ["pid.py"], "approvals": {"timeout": 0.01}}
    gateway = spawn("--workers", 2, **settings)
    clients = one_client_for_each_worker(gateway)

    def ran():
        return [each.call_tool("current_time")["result"]["success"] for each in clients.values()]

    assert ran() == [True, True]
    for count, name in ((2, "current_time"), (4, "current_tim")):
        write_config(tmp_path, model, settings | {"tools": {name: {"approval": True}}})
        gateway.process.send_signal(signal.SIGHUP)
        eventually(lambda count=count: gateway.log.count("Reloaded the") == count)
        assert ran() == [False, False]
    os.kill(killed := next(iter(clients)), signal.SIGKILL)
    eventually(lambda: has_ended(killed))

    clients = one_client_for_each_worker(gateway)
    assert ran() == [False, False]


@pytest.mark.slow
def test_a_worker_that_cannot_start_stops_the_server(tmp_path, model, redis_url):
    write_config(tmp_path, model, {"redis_url": redis_url, "plugins": ["nonesuch.py"]})

    ended = toolway("serve", "--port", 0, "--workers", 2, cwd=tmp_path)

    assert (ended.returncode, "nonesuch.py" in ended.stderr, "Traceback" in ended.stderr) == (2, True, False)
