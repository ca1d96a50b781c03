"""No read is stale, whatever becomes of Redis or of a replica."""

import asyncio
import random
import time
from concurrent.futures import ThreadPoolExecutor
from contextlib import ExitStack

import httpx
import pytest

from gateway import ToolError, tool
from tests.support.background import eventually
from tests.support.links import Link

pytestmark = pytest.mark.slow

ITEMS = ["item-1001", "item-1002", "item-1003"]


class Data:
    """Each item has a version, which only grows."""

    def __init__(self, seed=0):
        self.versions = dict.fromkeys(ITEMS, 0)
        self.settled = dict.fromkeys(ITEMS, 0)
        """The least that a read which begins now may give: what the writes that have returned have left."""
        delays = random.Random(seed)

        async def pause():
            await asyncio.sleep(delays.choice([0, 0, 0.002, 0.02]))

        @tool(side_effects=False)
        async def listing() -> dict:
            return {"items": ITEMS}

        @tool(cache=True, cache_scope="key", cache_tags=["item:{item}"])
        async def version(item: str) -> int:
            await pause()
            found = self.versions[item]
            await pause()
            return found

        async def change(item: str, fail: bool = False) -> int:
            await pause()
            self.versions[item] += 1
            made = self.versions[item]
            await pause()
            if fail:
                raise ToolError(str(made))
            return made

        self.tools = [listing, version, tool(change), tool(name="change_one", invalidates=["item:{item}"])(change)]

    def write(self, gateway, item, name="change", fail=False):
        result = gateway.call_tool(name, {"item": item, "fail": fail})["result"]
        self.settled[item] = max(self.settled[item], int(result["data"] or result["error"]))

    def read(self, gateway, item):
        least = self.settled[item]
        answer = gateway.call_tool("version", {"item": item})
        assert answer["result"]["data"] >= least, f"a stale read: {answer}"
        return answer["metadata"]["cached"]

    def browse(self, gateway, item, session):
        """As a model would, so that prefetches are made. A session cannot be had while Redis is away."""
        for name, arguments in ("listing", {}), ("version", {"item": item}):
            least = self.settled[item]
            headers = {"x-session-id": session}
            response = gateway.http.post(f"/api/tools/{name}", json={"arguments": arguments}, headers=headers)
            if response.status_code == 503:
                return
        assert response.json()["result"]["data"] >= least, f"a stale read: {response.text}"


@pytest.fixture
def start(own_redis, serve, monkeypatch):
    """`start(data)` gives two replicas, and their links to Redis. They check in often, so that outages can be brief."""
    monkeypatch.setattr("gateway.cache.redis.PROMISE_SECONDS", 0.3)
    monkeypatch.setattr("gateway.assembly.kit.CHECK_IN_SECONDS", 0.05)
    with ExitStack() as stack:

        def replicas(data, **tools):
            links = [stack.enter_context(Link(own_redis.port)) for _ in range(2)]
            started = [serve(*data.tools, tools=tools, redis_url=f"redis://127.0.0.1:{each.port}") for each in links]
            for each in started:
                stack.callback(each.stop)
            return started, links

        yield replicas


def test_a_write_on_a_replica_that_is_cut_off_is_seen_by_the_other(start):
    data = Data()
    (one, other), (link, _) = start(data)
    eventually(lambda: data.read(other, ITEMS[0]))

    link.cut()
    data.write(one, ITEMS[0])
    assert not data.read(other, ITEMS[0])
    data.write(one, ITEMS[0])
    assert not data.read(other, ITEMS[0])

    link.mend()
    eventually(lambda: data.read(other, ITEMS[0]))


def test_nothing_older_is_served_after_a_write_that_redis_was_away_for(start, own_redis):
    data = Data()
    (one, other), _ = start(data)
    for away, back in (own_redis.stop, own_redis.start), (own_redis.pause, own_redis.resume):
        eventually(lambda: data.read(other, ITEMS[0]))
        away()
        data.write(one, ITEMS[0])
        back()

        eventually(lambda: data.read(other, ITEMS[0]))


def test_the_cache_starts_afresh_when_redis_has_lost_a_write(start, own_redis):
    data = Data()
    (one, other), _ = start(data)
    eventually(lambda: data.read(other, ITEMS[0]))
    snapshot = {key: own_redis.client.dump(key) for key in own_redis.client.keys("*{cache}*")}
    data.write(one, ITEMS[0])
    with own_redis.client.pipeline() as restoring:
        for key, value in snapshot.items():
            restoring.restore(key, 0, value, replace=True)
        restoring.execute()

    one.run(one.kit.cache.check_in())

    assert not data.read(other, ITEMS[0])


SHOP = """
import os, signal
from pathlib import Path
from gateway import tool

STATUS = Path(__file__).with_name("status")

@tool(cache=True)
def status() -> str:
    return STATUS.read_text()

@tool
def cancel() -> None:
    STATUS.write_text("cancelled")
    os.kill(os.getpid(), signal.SIGKILL)
"""


def test_a_write_that_is_cut_by_a_crash_has_ended_its_entries(serve, spawn, redis_url, tmp_path):
    (tmp_path / "shop.py").write_text(SHOP)
    (tmp_path / "status").write_text("paid")
    survivor = serve(plugins=["shop.py"], redis_url=redis_url)
    doomed = spawn(plugins=["shop.py"], redis_url=redis_url)
    eventually(lambda: survivor.call_tool("status")["metadata"]["cached"])

    with pytest.raises(httpx.TransportError):
        doomed.call_tool("cancel")

    assert survivor.call_tool("status")["result"]["data"] == "cancelled"


@pytest.mark.parametrize("seed", [1, 2, 3])
def test_random_reads_writes_prefetches_and_outages_find_no_stale_read(start, own_redis, seed):
    data = Data(seed)
    replicas, links = start(data, version={"prefetch": True})

    def work(number):
        draw = random.Random(f"{seed} {number}")
        for step in range(90):
            gateway = draw.choice(replicas)
            item = draw.choice(ITEMS)
            lot = draw.random()
            if lot < 0.12:
                data.write(gateway, item, draw.choice(["change", "change_one", "change_one"]), draw.random() < 0.3)
            elif lot < 0.3:
                data.browse(gateway, item, f"s{number}-{step}")
            else:
                data.read(gateway, item)

    def disturb(draw):
        if draw.random() < 0.5:
            keys = [key for key in sorted(own_redis.client.keys("*{cache}*")) if not key.endswith(b"counts")]
            own_redis.client.delete(draw.choice(keys or ["none"]))
            return
        cut = draw.sample(links, draw.choice([1, 1, 2]))
        for link in cut:
            link.cut()
        time.sleep(draw.choice([0.01, 0.1, 0.5]))
        for link in cut:
            link.mend()

    draw = random.Random(seed)
    with ThreadPoolExecutor() as pool:
        workers = [pool.submit(work, number) for number in range(4)]
        while not all(each.done() for each in workers):
            time.sleep(0.3)
            disturb(draw)
        for each in workers:
            each.result()

    stats = replicas[0].api("GET", "/api/cache")
    assert stats["hits"]
    assert stats["misses_by_reason"]["invalidated"]
    assert stats["prefetches"]
