"""A write ends what it may have changed, in memory and on Redis."""

import asyncio
import threading
from concurrent.futures import ThreadPoolExecutor

import pytest

from gateway import ToolContext, ToolError, tool
from gateway.errors import ConfigError
from tests.support.background import eventually
from tests.support.model import call, say

pytestmark = pytest.mark.slow

TAGGED = {"get_order": {"cache_tags": ["order:{order_id}"]}, "cancel": {"invalidates": ["order:{order_id}", "orders"]}}


class Shop:
    """A call that is named in `gates` does its work, and then waits until the test opens its gate."""

    def __init__(self):
        self.status = {1: "paid", 2: "paid"}
        self.gates = {}
        self.arrived = threading.Event()
        self.reads = 0

        @tool(cache=True)
        def get_order(order_id: int = 1) -> str:
            self.reads += 1
            status = self.status[order_id]
            self._pass("get_order")
            return status

        @tool(cache=True)
        def orders() -> list[str]:
            return list(self.status.values())

        @tool
        def cancel(order_id: int = 1, fail: bool = False) -> str:
            self._pass("before_cancel")
            self.status[order_id] = "cancelled"
            if fail:
                raise ToolError("The mail to the customer was not sent.")
            return "done"

        @tool(side_effects=False)
        async def hear_of_change(tag: str, ctx: ToolContext) -> None:
            await ctx.invalidate(tag)

        self.tools = [get_order, orders, cancel, hear_of_change]

    def hold(self, name):
        gate = self.gates[name] = threading.Event()
        return gate

    def _pass(self, name):
        gate = self.gates.pop(name, None)
        if gate:
            self.arrived.set()
            gate.wait(60)


@pytest.fixture
def shop():
    return Shop()


@pytest.fixture(params=["memory", "redis"])
def replicas(request, serve, shop):
    """`replicas(**tools)` gives one gateway twice, or two that share a Redis."""

    def start(**tools):
        if request.param == "memory":
            return [serve(*shop.tools, tools=tools)] * 2
        url = request.getfixturevalue("redis_url")
        return [serve(*shop.tools, tools=tools, redis_url=url) for _ in range(2)]

    return start


def read(gateway, name="get_order", user="ann", headers=None, **arguments):
    answer = gateway.call_tool(name, arguments, headers={"x-user-id": user} | (headers or {}))
    return answer["result"]["data"], answer["metadata"]["cached"]


@pytest.mark.parametrize("fail", [False, True])
def test_a_write_ends_its_source_for_every_caller_and_no_other_source(replicas, fail):
    one, other = replicas()
    read(one)
    read(one, "calculator", expression="1+1")
    assert read(other) == ("paid", True)

    other.call_tool("cancel", {"fail": fail}, headers={"x-user-id": "bob"})

    assert [read(one), read(other)] == [("cancelled", False), ("cancelled", True)]
    assert read(one, "calculator", expression="1+1")[1]
    assert one.api("GET", "/api/cache")["tools"]["get_order"]["misses_by_reason"]["invalidated"] == 1


def test_tags_narrow_what_a_write_ends_and_one_that_cannot_be_filled_does_not(replicas):
    one, other = replicas(**TAGGED)

    def cached():
        return [read(one, order_id=1)[1], read(one, order_id=2)[1], read(one)[1], read(one, "orders")[1]]

    cached()
    other.call_tool("cancel", {"order_id": 1})
    assert cached() == [False, True, False, False]
    other.call_tool("cancel")
    assert cached() == [False] * 4

    other.api("DELETE", "/api/cache", params={"tag": "order:2"})
    assert cached() == [True, False, True, True]
    other.call_tool("hear_of_change", {"tag": "get_order"})
    assert cached() == [False, False, False, True]
    assert one.http.delete("/api/cache", params={"tag": "a", "tool": "b"}).status_code == 400


def test_a_read_in_flight_during_a_write_is_neither_joined_nor_stored(replicas, shop):
    one, other = replicas()
    gate = shop.hold("get_order")
    with ThreadPoolExecutor() as pool:
        slow = pool.submit(read, one)
        shop.arrived.wait(60)
        other.call_tool("cancel")
        assert read(one) == ("cancelled", False)
        gate.set()
        assert slow.result() == ("paid", False)

    assert read(other) == ("cancelled", True)


def test_nothing_is_stored_while_a_write_that_timed_out_may_still_take_effect(replicas, shop):
    one, other = replicas(cancel={"timeout": 0.05})
    read(one)
    gate = shop.hold("before_cancel")

    assert "timed out" in other.call_tool("cancel")["result"]["error"]
    assert read(one) == ("paid", False)
    gate.set()
    eventually(lambda: shop.status[1] == "cancelled")

    assert read(one) == ("cancelled", False)


def test_a_request_can_read_afresh_and_a_result_says_its_age(replicas, shop, model):
    one, other = replicas()
    assert one.call_tool("get_order")["metadata"]["age_seconds"] == 0
    eventually(lambda: other.call_tool("get_order")["metadata"]["age_seconds"] > 0)
    read(one)
    shop.status[1] = "sent"

    assert read(one, headers={"cache-control": "no-cache"}) == ("sent", False)
    assert read(other) == ("sent", True)

    shop.status[1] = "lost"
    model.will(call("get_order"), say("Sorry."))
    reply = one.chat("Where is it?", mode="auto", headers={"cache-control": "no-cache", "x-user-id": "ann"})
    assert reply.gateway["tool_results"][0]["result"]["data"] == "lost"


def test_erasing_a_user_drops_what_their_calls_stored_in_any_scope(replicas, shop):
    one, other = replicas(orders={"cache_scope": "global"})
    for name, user in ("get_order", "ann"), ("orders", "ann"), ("get_order", "bob"):
        read(one, name, user)
    gate = shop.hold("get_order")
    with ThreadPoolExecutor() as pool:
        slow = pool.submit(read, one, order_id=2)
        shop.arrived.wait(60)
        other.run(other.kit.cache.erase("default", "ann"))
        gate.set()
        slow.result()

    assert one.api("GET", "/api/cache")["size"] == 1
    assert read(one, user="bob")[1]


def test_an_operator_looks_at_entries_and_ends_one(replicas):
    one, other = replicas()
    for order_id in 1, 2, 2:
        read(one, order_id=order_id)

    entries = other.api("GET", "/api/cache/entries", params={"tool": "get_order"})["entries"]
    by_hits = {each["hits"]: each for each in entries}
    assert [by_hits[1][name] for name in ("user", "arguments", "result")] == ["ann", '{"order_id": 2}', '"paid"']
    path = f"/api/cache/entries/{by_hits[1]['id']}"
    assert [other.http.delete(path).status_code for _ in range(2)] == [200, 404]
    assert [read(one, order_id=1)[1], read(one, order_id=2)[1]] == [True, False]


def test_a_steps_reads_see_the_write_before_them(serve, model):
    status = ["paid"]

    @tool
    async def cancel() -> None:
        await asyncio.sleep(0.05)
        status[0] = "cancelled"

    @tool(side_effects=False)
    def get_order() -> str:
        return status[0]

    model.will(call("get_order") + call("cancel") + call("get_order"), say("Done."))
    reply = serve(cancel, get_order).chat("Cancel it.", mode="auto")

    assert reply.gateway["tool_results"][2]["result"]["data"] == "cancelled"


def test_reading_again_after_a_write_is_no_repeat_but_going_round_in_circles_is(serve, model, shop):
    model.will(*[call("get_order", order_id=2), call("cancel")] * 2, call("get_order", order_id=2), say("Done."))
    reply = serve(*shop.tools).chat("Cancel it.", mode="auto")

    told = ["Do not repeat" in each["content"] for each in model.last["messages"] if each["role"] == "tool"]
    assert told == [False, False, False, True, True]
    assert reply.gateway["stop_reason"] == "repeated"


@pytest.mark.parametrize(
    "options",
    [
        {"cache_tags": ["order:{id"]},
        {"invalidates": [""]},
        {"invalidates": "orders"},
        {"invalidates": ["get_orders"]},
        {"invalidates": ["get_*"]},
    ],
)
def test_a_malformed_tag_stops_start_up(serve, shop, options):
    with pytest.raises(ConfigError, match=next(iter(options))):
        serve(*shop.tools, tools={"cancel": options})
