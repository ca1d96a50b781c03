"""Whatever stops something works while the disk or Redis is full."""

import subprocess
from concurrent.futures import ThreadPoolExecutor
from contextlib import ExitStack

import pytest

from tests.support.background import eventually
from tests.support.disks import small_disk
from tests.support.gateways import TOOLWAY, OwnProcess, clean_environment, write_config
from tests.support.model import call
from tests.support.runs import start, waiting_for

pytestmark = pytest.mark.slow

TOOLS = '''
import asyncio, pathlib
from gateway import tool

@tool
async def pay() -> str:
    """Pay."""
    return "Paid"

@tool(side_effects=False)
async def wait() -> str:
    """Wait."""
    pathlib.Path("waiting").touch()
    try:
        await asyncio.Event().wait()
    finally:
        pathlib.Path("stopped").touch()
'''
SETTINGS = {
    "keys": [{"name": "ops", "key": "the-secret-of-the-admin", "admin": True}],
    "plugins": ["own_tools.py"],
    "tools": {"pay": {"approval": True}, "wait": {"timeout": 600}},
}


class Machine:
    def __init__(self, folder, stack, prefix, fill):
        self.fill = fill
        self.program = (*prefix, "env", "-C", folder, *TOOLWAY)
        self._folder = folder
        self._stack = stack

    def start(self):
        started = OwnProcess(self._folder, key=SETTINGS["keys"][0]["key"], program=self.program)
        self._stack.callback(started.stop)
        return started


@pytest.fixture(params=["disk", "redis"])
def machine(request, model, tmp_path):
    (tmp_path / "own_tools.py").write_text(TOOLS)
    with ExitStack() as stack:
        if request.param == "disk":
            disk = stack.enter_context(small_disk(tmp_path / "disk", 30))
            write_config(tmp_path, model, SETTINGS | {"data_dir": disk.folder})
            yield Machine(tmp_path, stack, disk.prefix, disk.fill)
        else:
            redis = request.getfixturevalue("own_redis")
            write_config(tmp_path, model, SETTINGS | {"redis_url": redis.url})
            yield Machine(tmp_path, stack, (), lambda: redis.client.config_set("maxmemory", 1))


def test_keys_tokens_and_tools_are_taken_away(machine):
    gateway = machine.start()
    names = ("revoked", "rotated", "by-command")
    holders = [gateway.using(gateway.api("POST", "/api/keys", {"name": name})["key"]) for name in names]
    holders.append(gateway.using(gateway.create_session("s1")["token"]))

    for change in ("DELETE keys/revoked", "POST keys/rotated/rotate", "POST sessions/s1/token"):
        machine.fill()
        method, path = change.split()
        gateway.api(method, f"/api/{path}", {})
    machine.fill()
    gateway.disallow("calculator", session="s1")
    machine.fill()
    subprocess.run([*machine.program, "keys", "revoke", "by-command"], env=clean_environment(), check=True)

    machine.fill()
    assert gateway.http.post("/api/sessions", json={"context": "x" * 200_000}).status_code == 503
    gateway.kill()
    restarted = machine.start()
    assert [restarted.using(each.key).http.get("/api/tools").status_code for each in holders] == [401] * 4
    assert restarted.api("GET", "/api/sessions/s1")["denied_tools"] == ["calculator"]


def test_approvals_are_refused(machine, model):
    gateway = machine.start()
    replica = machine.start()
    model.always(call("pay"))
    waiting_for(gateway, start(gateway, session="s1"))
    with ThreadPoolExecutor(1) as pool:
        direct = pool.submit(gateway.http.post, "/api/tools/pay", json={})
        eventually(lambda: len(gateway.approvals()) == 2)

        for approval in gateway.approvals():
            machine.fill()
            replica.api("POST", f"/api/approvals/{approval['id']}", {"approve": False, "reason": "Not today."})
            assert approval not in gateway.approvals()

        assert "Not today." in direct.result().text
    assert "Traceback" not in gateway.log + replica.log


def test_a_waiting_run_and_a_working_one_are_cancelled(machine, model, tmp_path):
    gateway = machine.start()
    model.will(call("pay"), call("wait"))
    waiting = start(gateway, session="s1")
    waiting_for(gateway, waiting)
    working = start(gateway, session="s2")
    eventually((tmp_path / "waiting").exists)

    for response in (waiting, working):
        machine.fill()
        assert gateway.openai.responses.cancel(response.id).status == "cancelled"

    assert (gateway.approvals(), (tmp_path / "stopped").exists()) == ([], True)
    assert [gateway.api("GET", f"/api/sessions/{name}").get("response_id") for name in ("s1", "s2")] == [None, None]
    machine.fill()
    assert gateway.http.post("/api/sessions", json={"context": "x" * 200_000}).status_code == 503
    assert "Traceback" not in gateway.log
