"""Prefetching through a real gateway. The shop's customers each have orders of their own."""

import asyncio
import json
import sys
import threading
from pathlib import Path

import pytest
import redis

from gateway import Plugin, ToolContext, ToolError, tool
from gateway.errors import ConfigError
from gateway.prefetch.pacing import Pacer
from tests.dashboard.pages import Page
from tests.support.model import DONE, call, chunk, say, stream

pytestmark = pytest.mark.slow


class Orders:
    def __init__(self):
        self.fetched = []
        self.cancelled = set()
        self.count = 2
        self.failure = None
        self.under_way = 0
        self.most_under_way = 0
        self.was_called = threading.Event()

        @tool(side_effects=False)
        async def customer(name: str) -> dict:
            return {"orders": [f"{name}-{number}" for number in range(self.count)]}

        @tool(cache=True, cache_scope="caller")
        async def order(order_id: str, ctx: ToolContext) -> dict:
            self.fetched.append((ctx.user, order_id))
            self.was_called.set()
            self.under_way += 1
            self.most_under_way = max(self.most_under_way, self.under_way)
            await asyncio.sleep(0.01)
            self.under_way -= 1
            if self.failure:
                raise ToolError(self.failure)
            return {"status": "cancelled" if order_id in self.cancelled else "paid"}

        @tool
        async def cancel(order_id: str) -> str:
            self.cancelled.add(order_id)
            return "done"

        self.tools = [customer, order, cancel]

    def of(self, name):
        return [order_id for _, order_id in self.fetched if order_id.startswith(name)]


@pytest.fixture
def orders():
    return Orders()


@pytest.fixture
def start(serve, orders):
    def start(*extras, tools=None, **config):
        return serve(*orders.tools, *extras, tools={"order": {"prefetch": True}} | (tools or {}), **config)

    return start


def settle(gateway):
    gateway.run(gateway.kit.engine.prefetcher.settle())


def look_up(gateway, name, count=0):
    """A customer and then so many of their orders, by direct calls in a session."""
    gateway.call_tool("customer", {"name": name}, session=name)
    settle(gateway)
    read = [gateway.call_tool("order", {"order_id": f"{name}-{n}"}, session=name) for n in range(count)]
    settle(gateway)
    return read


def teach(gateway, count=2):
    for name in ("ann", "bea", "cat"):
        look_up(gateway, name, count)


def test_a_turn_finds_its_reads_ready_and_the_trail_says_whose_they_were(start, orders, model):
    gateway = start()
    for name in ("ann", "bea", "dan"):
        model.will(call("customer", name=name), call("order", order_id=f"{name}-0"))
        model.will(call("order", order_id=f"{name}-1"), say("Both are paid."))
        reply = gateway.chat("My orders?", mode="auto", user=name)

    assert [each["metadata"].get("prefetched", False) for each in reply.gateway["tool_results"]] == [False, True, True]
    assert orders.fetched[-2:] == [("dan", "dan-0"), ("dan", "dan-1")]
    events = gateway.api("GET", "/api/audit", params={"user": "dan"})["events"]
    assert sorted(
        each["arguments"]["order_id"] for each in events if each.get("prefetch") and each["outcome"] == "ok"
    ) == [
        "dan-0",
        "dan-1",
    ]


def test_a_word_of_the_users_is_fetched_while_the_model_thinks_and_is_not_shown_unasked(start, orders, model):
    gateway = start()
    for order_id in ("ORD-101", "ORD-102"):
        model.will(call("order", order_id=order_id), say("Paid."))
        gateway.chat(f"Where is {order_id}?", mode="auto")
    orders.was_called.clear()
    model.will(say("Never mind.").but(until=orders.was_called))

    reply = gateway.chat("Forget ORD-777.", mode="auto", session="s1")

    assert orders.of("ORD-777") == ["ORD-777"]
    assert reply.results == []
    assert "paid" not in str(gateway.entries("s1"))


def test_direct_and_mcp_calls_are_prefetched_for_only_in_a_session(start, orders):
    gateway = start()
    teach(gateway)

    read = look_up(gateway, "dan", 2)
    gateway.call_tool("customer", {"name": "eve"})
    body = {
        "jsonrpc": "2.0",
        "id": 1,
        "method": "tools/call",
        "params": {"name": "customer", "arguments": {"name": "fay"}},
    }
    gateway.http.post("/mcp", json=body, headers={"x-session-id": "m", "accept": "application/json, text/event-stream"})
    settle(gateway)

    assert [each["metadata"]["prefetched"] for each in read] == [True, True]
    assert len(gateway.api("GET", "/api/requests", params={"session_id": "dan"})["requests"]) == 3
    assert (orders.of("dan"), orders.of("eve"), orders.of("fay")) == (["dan-0", "dan-1"], [], ["fay-0", "fay-1"])


def test_a_write_ends_what_was_prefetched(start):
    gateway = start()
    teach(gateway)
    look_up(gateway, "dan")

    gateway.call_tool("cancel", {"order_id": "dan-1"}, session="dan")

    assert gateway.call_tool("order", {"order_id": "dan-1"}, session="dan")["result"]["data"] == {"status": "cancelled"}


def test_permissions_and_hooks_apply(start, orders):
    class Guard(Plugin):
        async def before_call(self, call):
            if call.arguments.get("order_id") == "eve-1":
                raise ToolError("Not that one.")
            return call

    gateway = start(Guard())
    teach(gateway)
    gateway.create_session("dan", allowed_tools=["customer"])

    look_up(gateway, "dan")
    look_up(gateway, "eve")

    assert (orders.of("dan"), orders.of("eve")) == ([], ["eve-0"])


def test_what_was_learnt_outlasts_a_restart_and_holds_no_value(start, orders):
    first = start()
    teach(first)
    first.stop()
    gateway = start()

    look_up(gateway, "dan")

    assert orders.of("dan") == ["dan-0", "dan-1"]
    [record] = gateway.run(gateway.kit.store.scan("prefetch", ""))
    assert [name for name in (b"ann", b"bea", b"cat") if name in record.value] == []


def test_a_value_from_an_untrusted_result_is_never_used(start, orders):
    first = start()
    teach(first)
    first.stop()
    gateway = start(tools={"customer": {"untrusted": True}})

    look_up(gateway, "dan")

    assert orders.of("dan") == []


def test_a_prefetch_never_asks_a_person(start, orders):
    @tool(untrusted=True, side_effects=False)
    async def mail() -> str:
        return "Hello."

    gateway = start(mail, tools={"order": {"prefetch": True, "after_untrusted": "approve"}})
    teach(gateway)
    gateway.call_tool("mail", session="dan")

    look_up(gateway, "dan")

    assert (orders.of("dan"), gateway.approvals()) == ([], [])


def test_a_source_gets_only_so_many_at_once(start, orders):
    orders.count = 6
    gateway = start(limits={"prefetches_per_source": 2})
    teach(gateway, 6)
    orders.most_under_way = 0

    look_up(gateway, "dan")

    assert len(orders.of("dan")) == 6
    assert orders.most_under_way <= 2


@pytest.mark.parametrize(("failure", "goes_on"), [("HTTP 429 (Retry-After: 600).", False), ("It is down.", True)])
def test_a_source_that_fails_or_limits_us_gets_none(start, orders, failure, goes_on):
    gateway = start()
    teach(gateway)
    orders.failure = failure
    for name in ("dan", "eve", "fay"):
        look_up(gateway, name)
    orders.failure = None

    look_up(gateway, "gus", 1)  # this succeeds, which ends a failure but not a limit
    look_up(gateway, "hal")

    assert orders.of("fay") == []
    assert bool(orders.of("hal")) == goes_on


def test_guesses_that_name_nothing_are_no_failure_of_the_source():
    pacer = Pacer(1)

    for _ in range(10):
        pacer.note("order", "HTTP 404. No order 429.")

    assert pacer.admits("order")


def test_a_tool_that_is_only_cached_is_advised_on_and_not_prefetched(start, orders):
    gateway = start(tools={"order": {}})
    teach(gateway)

    look_up(gateway, "dan")

    assert orders.of("dan") == []
    page = gateway.http.get("/dashboard/").text
    assert "order is worth prefetching" in page
    assert "of 6 calls could have been ready. Their arguments came from customer." in page


@pytest.mark.parametrize(
    ("tools", "problem"),
    [
        ({"cancel": {"prefetch": True, "side_effects": True}}, "side effects"),
        ({"cancel": {"prefetch": True}}, "side effects"),
        ({"file_write": {"prefetch": True}}, "side effects"),
        ({"order": {"prefetch": True, "approval": True}}, "may wait for a person"),
        ({"order": {"prefetch": True, "confirm": True}}, "may wait for a person"),
        ({"order": {"prefetch": True, "cache": False}}, "`cache` is false"),
    ],
)
def test_prefetch_on_an_unfit_tool_stops_start_up(start, tools, problem):
    with pytest.raises(ConfigError, match=f"prefetch cannot be set: .*{problem}"):
        start(tools=tools)


@pytest.mark.parametrize("api", ["chat", "responses", "messages"])
def test_a_call_starts_while_the_model_still_streams(start, orders, model):
    gateway = start(tools={"order": {}})
    streamed = model._reply_to

    def held_before_its_end(received):
        reply = streamed(received)
        last = {"chat": -3, "responses": -1, "messages": -2}[model.api]
        if len(model.requests) > 1:
            return reply
        return stream(*reply.pieces[:last], orders.was_called, *reply.pieces[last:])

    model._reply_to = held_before_its_end
    model.will(call("order", order_id="A1"), say("Paid."))

    reply = gateway.chat("A1?", mode="auto", stream=True)

    assert (reply.results[0]["data"], orders.of("A1")) == ({"status": "paid"}, ["A1"])


def test_a_call_after_a_write_of_the_same_step_does_not_start_early(start, orders, model):
    def written(index, name, order_id):
        function = {"name": name, "arguments": f'{{"order_id": "{order_id}"}}'}
        return chunk({"tool_calls": [{"index": index, "id": f"c{index}", "type": "function", "function": function}]})

    gateway = start()
    calls = b"".join(stream(written(0, "order", "A1"), written(1, "cancel", "A2"), written(2, "order", "A2")).pieces)
    model.will(stream(calls, orders.was_called, chunk({}, "length"), DONE))

    gateway.chat("Cancel A2.", mode="auto", stream=True)  # the reply is cut short, so nothing else runs
    settle(gateway)

    assert (orders.of("A"), orders.cancelled) == (["A1"], set())


def test_prefetch_on_an_apis_write_stops_start_up(serve, tmp_path):
    paths = {"/orders": {"post": {"operationId": "cancel", "responses": {"200": {"description": "Done."}}}}}
    document = tmp_path / "shop.json"
    document.write_text(json.dumps({"openapi": "3.1.0", "info": {"title": "Shop", "version": "1"}, "paths": paths}))
    api = {"spec": document, "base_url": "http://127.0.0.1:1"}  # it is never called

    with pytest.raises(ConfigError, match=r"tools\.shop__cancel\.prefetch cannot be set: it has side effects"):
        serve(openapi={"shop": api}, tools={"shop__*": {"cache": True, "prefetch": True}})


def test_an_id_in_an_mcp_servers_json_text_is_prefetched(serve):
    server = {"command": sys.executable, "args": [str(Path(__file__).with_name("customers_server.py"))]}
    gateway = serve(mcp_servers={"shop": server}, tools={"shop__order": {"prefetch": True}})

    for number in (100, 200, 300):
        gateway.call_tool("shop__customer", {"number": number}, session="s1")
        settle(gateway)
        read = gateway.call_tool("shop__order", {"number": number + 1}, session="s1")
        settle(gateway)

    assert (read["metadata"]["prefetched"], read["formatted"]) == (True, '{"order":301}')


def test_a_burst_of_users_does_not_put_a_tool_to_rest(start, orders):
    """Their guesses are all unused for a moment, so the last are not made. Those were not ended by any write."""
    orders.count = 1  # with two, the second read would race the guess that the first leads to
    gateway = start()
    teach(gateway, count=1)
    names = [f"user{letter}" for letter in "abcdefghijklmnopqrstuvwxyz"]
    for name in names:
        look_up(gateway, name)
    for name in names:
        gateway.call_tool("order", {"order_id": f"{name}-0"}, session=name)
        settle(gateway)

    look_up(gateway, "dan")

    assert orders.of("dan") == ["dan-0"]


def test_a_tool_rests_while_writes_end_what_was_prefetched(start, orders):
    orders.count = 1
    gateway = start()
    teach(gateway, 1)
    for letter in "abcdefghijkl":
        name = f"user{letter}"
        look_up(gateway, name)
        gateway.call_tool("cancel", {"order_id": "another"})
        gateway.call_tool("order", {"order_id": f"{name}-0"}, session=name)
        settle(gateway)

    look_up(gateway, "dan")

    assert orders.of("usera") == ["usera-0", "usera-0"]
    assert orders.of("dan") == []


def test_what_was_learnt_is_kept_in_redis_for_the_next_replica(start, orders, redis_url):
    first = start(redis_url=redis_url)
    teach(first)
    first.stop()
    gateway = start(redis_url=redis_url)

    look_up(gateway, "dan")

    assert sorted(orders.of("dan")) == ["dan-0", "dan-1"]  # they run at once, and either may hear from Redis first
    with redis.Redis.from_url(redis_url) as client:
        kept = b"".join(value for key in client.keys("*records:{*prefetch}") for value in client.hvals(key))
    assert b"order_id" in kept
    assert [name for name in (b"ann", b"bea", b"cat") if name in kept] == []


def read_as(gateway, user, customer, tool_name="order"):
    """A customer's first order, in a session of this user's."""
    asker = {"session": f"{user}-{customer}", "headers": {"x-user-id": user}}
    gateway.call_tool("customer", {"name": customer}, **asker)
    settle(gateway)
    read = gateway.call_tool(tool_name, {"order_id": f"{customer}-0"}, **asker)
    settle(gateway)
    return read


def test_a_prefetch_has_its_users_credential_and_its_result_is_theirs_alone(start):
    @tool(cache=True, cache_scope="global")
    async def invoice(order_id: str, ctx: ToolContext) -> dict:
        return {"seen_by": (await ctx.credential("shop")).removeprefix("token-of-")}

    gateway = start(invoice, tools={"invoice": {"prefetch": True}})
    for user in ("ann", "bob"):
        gateway.api("PUT", f"/api/users/{user}/credentials/shop", {"value": f"token-of-{user}"})
    for customer in ("bea", "cat", "fay"):
        read_as(gateway, "ann", customer, "invoice")

    ann, bob, eve = [read_as(gateway, user, "dan", "invoice") for user in ("ann", "bob", "eve")]

    assert (ann["result"]["data"], ann["metadata"]["prefetched"]) == ({"seen_by": "ann"}, True)
    assert (bob["result"]["data"], bob["metadata"]["prefetched"]) == ({"seen_by": "bob"}, True)
    assert "is missing for the user 'eve'" in eve["result"]["error"]


def test_a_denied_call_is_neither_prefetched_nor_answered_from_anothers_prefetch(start, orders):
    gateway = start(tools={"order": {"prefetch": True, "cache_scope": "key", "deny": "user == 'eve'"}})
    for customer in ("bea", "cat", "fay"):
        read_as(gateway, "ann", customer)

    alone = read_as(gateway, "eve", "gus")
    ann = read_as(gateway, "ann", "dan")
    after_ann = read_as(gateway, "eve", "dan")

    assert ann["metadata"]["prefetched"]
    assert (orders.of("gus"), orders.of("dan")) == ([], ["dan-0"])
    assert all("a rule denies it" in each["result"]["error"] for each in (alone, after_ann))


def test_the_chart_of_the_hit_rate_counts_no_prefetch_as_a_miss(start):
    gateway = start()
    teach(gateway)
    teach(gateway)

    page = Page(gateway, period="24h")

    in_all = float(page.stats["Hit rate"].rstrip("%"))
    assert max(page.readings(r"Hit rate ([\d.]+)%")) >= in_all > 50
