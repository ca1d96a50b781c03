"""Stores that fill or are shared, and what is left behind when a session ends."""

import asyncio
import os
import sys
import time
from concurrent.futures import ThreadPoolExecutor
from contextlib import ExitStack

import pytest

from gateway.session import SessionManager, SessionRecord, layout
from gateway.store import MemoryStore
from tests.support.background import eventually
from tests.support.disks import small_disk
from tests.support.gateways import TOOLWAY, OwnProcess, write_config
from tests.support.model import call, say
from tests.support.work import lines_under

LIMITED = [{"name": "web", "key": "web-secret-for-tests", "requests_per_minute": 1000, "tokens_per_day": 10**9}]

SLOW_PAINTER = """
import asyncio, pathlib
from mcp.server.mcpserver import Image, MCPServer

server = MCPServer("painter")

@server.tool()
async def paint():
    pathlib.Path("started").touch()
    while not pathlib.Path("go").exists():
        await asyncio.sleep(0.01)
    return Image(data=b"picture", format="png")

server.run()
"""


def bytes_in(redis):
    return sum(redis.client.memory_usage(key, samples=0) or 0 for key in redis.client.scan_iter())


def turn(gateway, session, text="Hi"):
    return gateway.post_chat(text, gateway={"session_id": session})


@pytest.mark.slow
def test_a_full_redis_is_freed_by_deleting_and_by_expiry(serve, model, own_redis):
    gateway = serve(redis_url=own_redis.url, keys=LIMITED)
    model.always(say("Hello."))
    for name, spec in {"deleted": {"user": "a"}, "expired": {"user": "a", "ttl": 60}, "kept": {}}.items():
        gateway.create_session(name, **spec)
        turn(gateway, name, "Hi" if name == "kept" else "word " * 400_000).raise_for_status()
    own_redis.client.config_set("maxmemory", 1)
    refused = turn(gateway, "kept")
    assert (refused.status_code, "Redis is full" in refused.text) == (503, True)

    gateway.api("DELETE", "/api/sessions/deleted")
    own_redis.client.config_set("maxmemory", 0)
    idle = gateway.run(gateway.kit.sessions.get_session("expired", key="web"))
    idle.record.last_active -= 61
    gateway.run(gateway.kit.store.commit(layout.put_state(idle.change(), idle.record)))
    own_redis.client.config_set("maxmemory", 1)
    restarted = serve(redis_url=own_redis.url, keys=LIMITED)
    restarted.run(restarted.kit.sessions.cleanup_expired_sessions())

    assert bytes_in(own_redis) < 100_000
    own_redis.client.config_set("maxmemory", 0)
    assert [turn(gateway, name).status_code for name in ("deleted", "expired", "kept")] == [410, 410, 200]


@pytest.mark.slow
def test_a_turn_that_fills_redis_half_way_leaves_nothing(serve, model, own_redis):
    gateway = serve(redis_url=own_redis.url)
    model.always(say("Hello."))
    turn(gateway, "s1", "Before")
    own_redis.client.config_set("maxmemory", own_redis.client.info()["used_memory"] + 8_000_000)

    assert turn(gateway, "s1", "word " * 3_000_000).status_code == 503

    assert bytes_in(own_redis) < 100_000
    own_redis.client.config_set("maxmemory", 0)
    turn(gateway, "s1", "After")
    assert model.last.texts == ["Before", "Hello.", "After"]


@pytest.mark.slow
@pytest.mark.parametrize("restart", [False, True])
def test_a_full_disk_names_itself_and_deleting_gives_the_space_back(model, tmp_path, restart):
    model.always(say("Hello."))
    with small_disk(tmp_path / "disk", 60) as disk, ExitStack() as stack:
        write_config(tmp_path, model, {"data_dir": disk.folder})

        def start():
            started = OwnProcess(tmp_path, program=(*disk.prefix, "env", "-C", tmp_path, *TOOLWAY))
            stack.callback(started.stop)
            return started

        gateway = start()
        turn(gateway, "kept", "Before").raise_for_status()
        gateway.api("PUT", "/api/users/ann/credentials/shop", {"value": "leaked-token"})
        for number in range(5):
            turn(gateway, "large", f"{number} " * 2_000_000).raise_for_status()
        disk.fill()

        refused = [gateway.http.put("/api/sessions/kept/files/a", content=bytes(99_999)), turn(gateway, "kept")]
        inline = {"type": "file", "file": {"filename": "b", "file_data": "AAAA" * 33_333}}
        refused.append(gateway.post_chat([inline], gateway={"mode": "auto", "session_id": "kept"}))
        assert [(each.status_code, "disk is full" in each.text) for each in refused] == [(503, True)] * 3
        if restart:
            gateway.kill()
            gateway = start()
        gateway.api("DELETE", "/api/users/ann/credentials/shop")
        assert gateway.api("GET", "/api/users/ann/credentials") == {"credentials": []}
        disk.fill()
        gateway.api("DELETE", "/api/sessions/large")

        assert disk.free_bytes() > 15_000_000
        gateway.http.put("/api/sessions/kept/files/a", content=bytes(99_999)).raise_for_status()
        turn(gateway, "kept", "After").raise_for_status()
        assert model.last.texts == ["Before", "Hello.", "After"]
        assert "Traceback" not in gateway.log


@pytest.mark.slow
@pytest.mark.parametrize("way", ["direct", "turn"])
def test_a_file_that_comes_after_its_session_was_deleted_does_not_stay(serve, model, tmp_path, way):
    (tmp_path / "painter.py").write_text(SLOW_PAINTER)
    gateway = serve(mcp_servers={"art": {"command": sys.executable, "args": ["painter.py"]}})
    model.always(call("art__paint"))
    with ThreadPoolExecutor(1) as pool:
        if way == "direct":
            pool.submit(gateway.http.post, "/api/tools/art__paint", headers={"x-session-id": "s1"})
        else:
            pool.submit(gateway.post_chat, gateway={"mode": "auto", "session_id": "s1"})
        eventually((tmp_path / "started").exists)
        gateway.api("DELETE", "/api/sessions/s1")
        (tmp_path / "go").touch()

    assert list((gateway.kit.sessions.workspaces / "sessions").iterdir()) == []


@pytest.mark.anyio
async def test_a_deletion_that_is_cancelled_half_way_leaves_no_files(tmp_path):
    class Cancelling(MemoryStore):
        async def commit(self, *changes):
            is_met = await super().commit(*changes)
            if any(change.drops_all for change in changes):
                deleting.cancel()
                await asyncio.sleep(0)
            return is_met

    sessions = SessionManager(Cancelling(), workspaces=tmp_path)
    workspace = (await sessions.create_session("s1")).workspace
    workspace.mkdir(parents=True, exist_ok=True)

    await asyncio.wait([deleting := asyncio.create_task(sessions.delete_session("s1"))])

    assert (deleting.cancelled(), await sessions.get_session("s1"), workspace.exists()) == (True, None, False)


@pytest.mark.parametrize(("ttl", "left"), [(0, 2), (60, 1)])
def test_the_workspace_of_an_idle_caller_expires_if_that_is_set(serve, ttl, left):
    gateway = serve(sessions={"caller_workspace_ttl": ttl})
    for name in ("idle", "busy"):
        gateway.call_tool("file_write", {"path": "a", "content": name}, headers={"x-user-id": name})
    callers = gateway.kit.sessions.workspaces / "callers"
    for path in callers.rglob("*"):
        os.utime(path, (0, time.time() - 61))
    gateway.call_tool("file_read", {"path": "a"}, headers={"x-user-id": "busy"})

    gateway.run(gateway.kit.sessions.cleanup_caller_workspaces())

    kept = [path.read_text() for path in callers.glob("*/a")]
    assert ("busy" in kept, len(kept)) == (True, left)


@pytest.mark.slow
def test_two_servers_on_one_folder_share_one_budget(spawn, model):
    pair = [spawn(keys=[{"name": "web", "key": "web-secret-for-tests", "tokens_per_day": 21 * 15}]) for _ in range(2)]
    model.always(say("Hello."))

    with ThreadPoolExecutor(8) as pool:
        assert list(pool.map(lambda n: pair[n % 2].post_chat().status_code, range(20))) == [200] * 20

    assert [each.post_chat().status_code for each in pair * 2] == [200, 429, 429, 429]


def test_the_spend_of_a_turn_that_could_not_be_saved_is_kept(serve, model, own_redis):
    gateway = serve(redis_url=own_redis.url)
    gateway.create_session("s1", max_tokens=15)
    model.will(lambda _: own_redis.stop() or say("Hello."))
    assert turn(gateway, "s1").status_code == 503

    own_redis.start()

    assert turn(gateway, "s1").status_code == 429
    gateway.run(gateway.kit.access.meter.flush())
    assert gateway.api("GET", "/api/sessions/s1")["tokens_spent"] == 15


@pytest.mark.anyio
async def test_listing_does_no_work_for_the_sessions_that_have_expired(sessions):
    await sessions.create_session("z")
    work = []
    for batch in (range(3), range(3, 60)):
        for number in batch:
            await sessions.add(SessionRecord(key="default", session_id=f"a{number}", user="a", ttl=1, last_active=0))
        await sessions.cleanup_expired_sessions()
        with lines_under("gateway/session") as listing:
            assert [each.session_id async for each in sessions.list_sessions()] == ["z"]
        work.append(listing.lines)

    assert work[0] == work[1]


def test_far_from_its_limit_a_budget_costs_no_write_for_each_request(serve, model):
    class Counting(MemoryStore):
        writes = 0

        async def commit(self, *changes):
            self.writes += 1
            return await super().commit(*changes)

    gateway = serve(store=(store := Counting()), keys=LIMITED)
    model.always(say("Hello."))
    gateway.run(gateway.kit.background.close())  # no flush but the last

    for _ in range(3):
        gateway.chat("Hi")
    gateway.stop()

    assert store.writes == 1
