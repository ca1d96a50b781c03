"""Crashes, outages, full disks and crowds."""

import itertools
import random
import resource
import sqlite3
import threading
import time
from concurrent.futures import ThreadPoolExecutor
from contextlib import closing, suppress

import httpx
import openai
import pytest

from gateway import tool
from tests.support import needs
from tests.support.background import eventually
from tests.support.model import call, say

pytestmark = pytest.mark.slow

IN_SESSION = {"gateway": {"session_id": "s1"}}


def calculate_then_answer(request):
    question = next(each["content"] for each in reversed(request["messages"]) if each["role"] == "user")
    return say(f"Answer to {question}") if request.roles[-1] == "tool" else call("calculator", expression="6*7")


def is_intact(folder):
    with closing(sqlite3.connect(folder / ".toolway/sessions.db")) as db:
        return db.execute("PRAGMA integrity_check").fetchall() == [("ok",)]


def converse_until_it_dies(gateway, session, numbers, answered):
    with suppress(openai.APIError, httpx.TransportError, ValueError):  # the last: a stream with no finishing chunk
        for number in numbers:
            gateway.chat(f"q{number}", mode="auto", session=session, stream=number % 2 == 1)
            answered.append(f"q{number}")


@pytest.mark.parametrize(
    ("store", "kills"),
    [("sqlite", 1), *(pytest.param(store, 5, marks=pytest.mark.slow) for store in ("sqlite", "redis"))],
)
def test_every_answered_turn_survives_kill_9(spawn, serve, model, request, store, kills):
    config = {"redis_url": request.getfixturevalue("redis_url") if store == "redis" else None}
    model.always(calculate_then_answer)
    dice, numbers, answered = random.Random(1), itertools.count(), {name: [] for name in "abcd"}
    for _ in range(kills):
        gateway, before = spawn(**config), len(answered["a"])
        with ThreadPoolExecutor(4) as pool:
            clients = [pool.submit(converse_until_it_dies, gateway, name, numbers, answered[name]) for name in answered]
            try:
                eventually(lambda: len(answered["a"]) > before + 2)  # noqa: B023
                time.sleep(dice.uniform(0, 0.05))
            finally:
                gateway.kill()
        for client in clients:
            client.result()

    restarted = serve(**config)
    for name, questions in answered.items():
        restarted.chat("Last", mode="auto", session=name)  # the model refuses an illegal transcript
        expected = [text for question in questions for text in (question, f"Answer to {question}")]
        assert [text for text in model.last.texts if text in expected] == expected


@pytest.mark.parametrize("store", ["sqlite", pytest.param("redis", marks=pytest.mark.slow)])
def test_a_crashed_process_does_not_keep_its_session(spawn, serve, model, request, store):
    config = {"redis_url": request.getfixturevalue("redis_url") if store == "redis" else None}
    doomed, survivor = spawn(**config), serve(**config, limits={"turn_seconds": 30})
    impatient = serve(**config, limits={"turn_seconds": 0.2})
    model.will(say("Never finished").but(until=threading.Event()), say("Hello."))
    with doomed.open_stream("Lost", **IN_SESSION):
        assert impatient.post_chat(**IN_SESSION).status_code == 504
        doomed.kill()

    survivor.chat("Hi", session="s1")

    assert model.last.texts == ["Hi"]


def test_a_living_replica_keeps_its_lease_however_long_the_turn(serve, model, redis_url, shared_redis, monkeypatch):
    monkeypatch.setattr("gateway.store.redis.LEASE_SECONDS", 2)
    model.will(say("At last.").but(until=(go := threading.Event())))
    gateway = serve(redis_url=redis_url)
    with gateway.open_stream(**IN_SESSION) as response:
        [lease] = shared_redis.client.keys("toolway:lease:*")
        first_expiry = shared_redis.client.pexpiretime(lease)
        eventually(lambda: shared_redis.client.pexpiretime(lease) > first_expiry)
        go.set()
        response.read()
    eventually(lambda: not gateway.kit.gate)  # the reply ends a moment before its turn does

    assert not shared_redis.client.exists(lease)


def test_a_replica_that_has_lost_its_lease_cannot_write(serve, model, redis_url, shared_redis):
    first, second = (serve(redis_url=redis_url) for _ in range(2))

    def overtaken(_):
        shared_redis.client.delete(*shared_redis.client.keys("toolway:lease:*"))
        return say("Late.").but(until=go)

    model.will(overtaken, say("Prompt."))
    go = threading.Event()
    with first.open_stream("One", **IN_SESSION) as response:
        second.chat("Two", session="s1")
        go.set()
        assert b"Another turn wrote" in response.read()

    assert [each["message"]["content"] for each in first.entries("s1")] == ["Two", "Prompt."]


@pytest.mark.parametrize("second_pays", [True, False])
def test_a_replica_that_has_lost_an_idempotency_key_starts_no_side_effect(
    shop, model, redis_url, shared_redis, second_pays
):
    first, second = (shop.open(redis_url=redis_url) for _ in range(2))
    asked, go = {"model": "agent", "headers": {"idempotency-key": "k"}}, threading.Event()
    model.will(call("pay", amount=1).but(until=go), *[call("pay", amount=2)] * second_pays, say("Done."))

    with ThreadPoolExecutor() as pool:
        late = pool.submit(first.post_chat, **asked)
        eventually(lambda: model.requests)
        shared_redis.client.delete(*shared_redis.client.keys("toolway:lease:*"))
        prompt = second.post_chat(**asked)
        go.set()

    assert (late.result().json()["error"]["code"], shop.paid) == ("taken_over", [2] * second_pays)
    assert first.post_chat(**asked).content == prompt.content


@pytest.mark.parametrize("store", ["redis", "cluster"])
def test_fifty_requests_at_once_over_two_replicas_are_each_there_once_in_one_order(serve, model, request, store):
    replicas = [serve(redis_url=request.getfixturevalue(f"{store}_url")) for _ in range(2)]
    model.always(calculate_then_answer)

    def ask(n):
        return replicas[n % 2].post_chat(f"q{n}", gateway={"mode": "auto", "session_id": "s1"}).status_code

    with ThreadPoolExecutor(50) as pool:
        assert list(pool.map(ask, range(50))) == [200] * 50

    entries = replicas[0].entries("s1")
    texts = [each["message"]["content"] for each in entries]
    assert entries == replicas[1].entries("s1")
    assert [each.get("parent_id", 0) for each in entries] == list(range(200))
    assert sorted(texts[::4]) == sorted(f"q{n}" for n in range(50))
    assert texts[3::4] == [f"Answer to {question}" for question in texts[::4]]
    assert model.last.texts == texts[:-1]


@pytest.mark.parametrize("outage", ["stop", pytest.param("pause", marks=pytest.mark.slow)])
def test_without_redis_what_needs_it_gets_503_and_the_rest_goes_on(serve, model, own_redis, outage):
    @tool(cache=True)
    def stock() -> int:
        return 3

    keys = [
        {"name": "free", "key": "free-secret-for-tests"},
        {"name": "limited", "key": "limited-secret-for-tests", "tokens_per_day": 99},
    ]
    gateway = serve(stock, redis_url=own_redis.url, keys=keys)
    holder = gateway.using(gateway.create_session("s1", allowed_tools=[])["token"])
    limited = gateway.using("limited-secret-for-tests")
    model.always(say("Hello."))
    holder.chat("Before")
    gateway.call_tool("stock")

    def needing_redis():
        direct = gateway.http.post("/api/tools/stock", headers={"x-session-id": "s1"})
        return [gateway.post_chat(**IN_SESSION), holder.post_chat(), limited.post_chat(), direct]

    getattr(own_redis, outage)()

    assert [(each.status_code, "Redis is unavailable" in each.text) for each in needing_redis()] == [(503, True)] * 4
    assert gateway.chat("Hi").text == "Hello."
    called = gateway.call_tool("stock")
    assert (called["result"]["data"], called["metadata"]["cached"]) == (3, False)

    own_redis.start().resume()

    assert [each.status_code for each in needing_redis()] == [200, 200, 200, 403]
    assert holder.entries("s1")[0]["message"]["content"] == "Before"


def test_no_tool_runs_if_redis_fails_in_the_middle_of_a_turn(serve, model, own_redis):
    ran = []

    @tool()
    def refund() -> None:
        ran.append(True)

    model.will(lambda _: own_redis.stop() or call("refund"))

    failed = serve(refund, redis_url=own_redis.url).post_chat(gateway={"mode": "auto", "session_id": "s1"})

    assert (failed.status_code, ran) == (503, [])


def test_a_full_redis_gives_503_and_harms_nothing(serve, model, own_redis):
    gateway = serve(redis_url=own_redis.url)
    model.always(say("Hello."))
    gateway.chat("Before", session="s1")

    own_redis.client.config_set("maxmemory", 1)
    assert gateway.post_chat("During", **IN_SESSION).status_code == 503
    own_redis.client.config_set("maxmemory", 0)

    gateway.chat("After", session="s1")
    assert model.last.texts == ["Before", "Hello.", "After"]


def test_a_locked_database_gives_503_and_harms_nothing(gateway, model, tmp_path):
    model.always(say("Hello."))
    gateway.chat("Before", session="s1")

    with closing(sqlite3.connect(tmp_path / ".toolway/sessions.db")) as other:
        other.execute("BEGIN EXCLUSIVE")
        refused = gateway.post_chat("During", **IN_SESSION)
        assert (refused.status_code, "database is locked" in refused.text) == (503, True)
        assert gateway.chat("No session").text == "Hello."

    gateway.chat("After", session="s1")
    assert model.last.texts == ["Before", "Hello.", "After"]


def test_a_full_disk_gives_503_and_harms_nothing(spawn, model, tmp_path):
    if not hasattr(resource, "prlimit"):
        needs.missing("this system cannot limit the file size of another process")
    gateway = spawn()
    model.always(say("Hello."))
    gateway.chat("Before", session="s1")
    room = resource.prlimit(gateway.process.pid, resource.RLIMIT_FSIZE)
    resource.prlimit(gateway.process.pid, resource.RLIMIT_FSIZE, (200_000, room[1]))  # the write fails half way

    refused = gateway.post_chat("word " * 60_000, **IN_SESSION)
    assert (refused.status_code, "disk may be full" in refused.text) == (503, True)
    with pytest.raises(openai.APIError, match="disk may be full"):
        gateway.chat("word " * 60_000, session="s1", stream=True)
    resource.prlimit(gateway.process.pid, resource.RLIMIT_FSIZE, room)

    gateway.chat("After", session="s1")
    assert model.last.texts == ["Before", "Hello.", "After"]
    assert is_intact(tmp_path)
