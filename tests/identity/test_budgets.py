import itertools
import signal
import threading
import time
from concurrent.futures import ThreadPoolExecutor

import pytest

from gateway.identity import meter
from tests.support.background import eventually
from tests.support.gateways import user, write_config
from tests.support.model import call, fail, say

PRICED = {"prices": {"test-model": {"input": 1000, "output": 2000}}}
"""The scripted model's usual reply has 15 tokens, and costs $0.02."""


def keys(**limits):
    return [
        {"name": "web", "key": "web-secret-for-tests", **limits},
        {"name": "ops", "key": "admin-secret-for-tests", "admin": True},
    ]


@pytest.mark.parametrize("setting", ["usd_per_day", "usd_per_month"])
def test_money_runs_out_and_a_restart_does_not_renew_it(serve, model, setting, streamed):
    gateway = serve(keys=keys(**{setting: 0.04}), upstream=PRICED)
    model.will(fail(500), call("current_time"), say("Noon."))

    assert gateway.post_chat().status_code == 500
    gateway.chat("When?", model="agent", stream=streamed)
    gateway.stop()
    refusal = serve(keys=keys(**{setting: 0.04}), upstream=PRICED).post_chat()

    assert (refusal.status_code, refusal.json()["error"]["code"]) == (429, "insufficient_quota")
    assert "$0.04" in refusal.text
    assert setting in refusal.text


@pytest.mark.parametrize("limit", [{"tokens_per_day": 40}, {"usd_per_day": 0.05}], ids=["tokens", "money"])
@pytest.mark.parametrize("replicas", [1, 2])
def test_a_burst_spends_no_more_than_one_request_after_another_would(serve, model, request, limit, replicas):
    redis_url = request.getfixturevalue("redis_url") if replicas > 1 else None
    gateways = [serve(keys=keys(**limit), upstream=PRICED, redis_url=redis_url) for _ in range(replicas)]
    all_sent = threading.Event()
    model.always(say("Hi").but(until=all_sent))

    with ThreadPoolExecutor(20) as pool:
        asked = [pool.submit(gateways[number % replicas].post_chat) for number in range(20)]
        eventually(lambda: sum(len(each.kit.gate) for each in gateways) == 20)
        all_sent.set()

    assert sorted(each.result().status_code for each in asked) == [200] * 3 + [429] * 17


def test_a_call_that_finds_the_rest_held_is_told_to_try_again(serve, model, monkeypatch):
    monkeypatch.setattr(meter, "_ROOM_WAIT_SECONDS", 0.05)
    gateway, done = serve(keys=keys(tokens_per_day=1000)), threading.Event()
    model.will(say("Slow").but(until=done), say("Quick"), say("Slow").but(until=done), say("Later"))

    with ThreadPoolExecutor() as pool:
        pool.submit(gateway.post_chat, max_tokens=100)
        eventually(lambda: model.requests)
        assert gateway.post_chat().status_code == 200
        pool.submit(gateway.post_chat)
        eventually(lambda: len(model.requests) == 3)
        refusal = gateway.post_chat()
        done.set()

    assert (refusal.json()["error"]["code"], refusal.headers["retry-after"]) == ("budget_in_flight", "5")
    assert gateway.chat("Hi").text == "Later"


def test_a_money_budget_keeps_a_key_from_models_with_no_price(serve, model):
    gateway = serve(keys=keys(usd_per_day=5))
    model.will(say("Hi"))

    refusals = [gateway.post_chat(), gateway.post_chat(model="agent"), gateway.http.post("/v1/embeddings", json={})]

    assert [(each.status_code, each.json()["error"]["code"]) for each in refusals] == [(403, "model_not_priced")] * 3
    assert gateway.post_chat(model="gpt-4o").status_code == 200


def test_a_session_has_a_budget_of_its_own(serve, model):
    gateway = serve(upstream=PRICED)
    model.always(say("Hi"))
    token = gateway.using(gateway.create_session("s1", max_usd=0.03)["token"])

    assert [token.post_chat(f"Hi {number}").status_code for number in range(3)] == [200, 200, 429]
    assert gateway.post_chat().status_code == 200


def test_a_budget_that_is_set_later_counts_what_was_spent_before(serve, model):
    gateway = serve(keys=keys(), upstream=PRICED).using("admin-secret-for-tests")
    model.will(say("Hi"))
    app = gateway.using(gateway.api("POST", "/api/keys", {"name": "app"})["key"])
    app.chat("Hi")

    for limit in (0.01, 0.015):
        gateway.api("PATCH", "/api/keys/app", {"usd_per_month": limit})

    assert app.post_chat().status_code == 429
    assert "133.3%" in gateway.http.get("/dashboard/spend").text


@pytest.mark.parametrize("limit", [{"tokens_per_day": 20}, {"usd_per_day": 0.03}, {"usd_per_month": 0.03}], ids=str)
@pytest.mark.parametrize("store", ["sqlite", "redis"])
def test_a_budget_that_is_added_to_the_file_counts_earlier_spend_once(serve, model, request, limit, store):
    settings = {"upstream": PRICED, "redis_url": request.getfixturevalue("redis_url") if store == "redis" else None}
    model.always(say("Hi"))
    before = serve(keys=keys(), **settings)
    before.chat("Hi")
    before.stop()

    replicas = [serve(keys=keys(**limit), **settings) for _ in range(2)]
    with ThreadPoolExecutor() as pool:
        list(pool.map(lambda each: each.call_tool("calculator", {"expression": "1+1"}), replicas))

    assert [each.post_chat().status_code for each in replicas] == [200, 429]


@pytest.mark.slow
def test_a_budget_that_is_added_by_sighup_counts_earlier_spend(spawn, model, tmp_path):
    gateway = spawn(keys=keys(), upstream=PRICED)
    model.always(say("Hi"))
    gateway.chat("Hi")

    write_config(tmp_path, model, {"keys": keys(usd_per_day=0.03), "upstream": PRICED})
    gateway.process.send_signal(signal.SIGHUP)
    eventually(lambda: "Reloaded" in gateway.log)

    assert [gateway.post_chat().status_code for _ in range(2)] == [200, 429]


def test_a_server_far_from_the_limit_soon_learns_that_another_has_spent_it_all(serve, model):
    one, other = (serve(keys=keys(tokens_per_day=10**7)) for _ in range(2))
    model.always(say("Hi"))
    one.chat("Hi")

    model.will(say("Hi").but(usage={"prompt_tokens": 10**7, "completion_tokens": 1}))
    other.chat("Hi")

    eventually(lambda: one.post_chat().status_code == 429)


ALL_LIMITS = {"requests_per_minute": 100, "tokens_per_day": 10**6, "usd_per_day": 100, "usd_per_month": 100}


def test_all_of_a_keys_limits_hold_on_a_cluster(serve, model, cluster_url):
    [key, admin] = keys(**ALL_LIMITS | {"usd_per_month": 0.04})
    gateway = serve(keys=[key | {"name": "a {team} of ours"}, admin], upstream=PRICED, redis_url=cluster_url)
    model.always(say("Hi"))

    assert [gateway.post_chat().status_code for _ in range(3)] == [200, 200, 429]


def test_spend_under_the_names_of_the_first_format_counts_once(serve, model, own_redis):
    own_redis.client.set(f"toolway:tokens:{int(time.time() // 86400)}:web", 975)
    replicas = [serve(keys=keys(tokens_per_day=1000), redis_url=own_redis.url) for _ in range(2)]
    model.always(say("Hi"))

    assert [each.post_chat().status_code for each in replicas * 2] == [200, 200, 429, 429]


@pytest.mark.parametrize("store", ["sqlite", "redis"])
def test_a_call_that_its_key_refuses_holds_nothing_of_its_session(serve, model, request, store):
    redis_url = request.getfixturevalue("redis_url") if store == "redis" else None
    admin = serve(keys=keys(), upstream=PRICED, redis_url=redis_url).using("admin-secret-for-tests")
    app = admin.using(admin.api("POST", "/api/keys", {"name": "app", "tokens_per_day": 10})["key"])
    token = app.using(app.create_session("s1", max_usd=1)["token"])
    model.always(say("Hi"))

    assert [token.post_chat(f"Hi {number}").status_code for number in range(2)] == [200, 429]
    admin.api("PATCH", "/api/keys/app", {"tokens_per_day": 1000})

    assert token.post_chat("Again").status_code == 200


def test_a_relay_asks_redis_twice_for_all_its_limits(serve, model, own_redis):
    gateway = serve(keys=keys(**ALL_LIMITS), upstream=PRICED, redis_url=own_redis.url)
    model.always(say("Hi"))
    gateway.chat("Hi")

    with own_redis.client.monitor() as monitor:
        gateway.chat("Hi")
        own_redis.client.echo("the end")
        heard = itertools.takewhile(lambda each: "the end" not in each["command"], monitor.listen())
        sent = [each["command"] for each in heard if each["client_type"] != "lua"]

    assert len([command for command in sent if "web" in command]) == 2


@pytest.mark.parametrize(
    ("body", "status"),
    [
        ({"messages": [user("Hi")]}, 200),
        ({"messages": [user("Hi")], "model": "agent"}, 200),
        ({"messages": [user("Hi")], "model": "unpriced"}, 403),
        ({"messages": "Hi"}, 400),
        ("No object", 400),
    ],
    ids=["relayed", "a turn", "refused", "invalid", "unreadable"],
)
def test_each_request_counts_once_against_the_rate_however_it_ends(serve, model, own_redis, body, status):
    limits = ALL_LIMITS | {"requests_per_minute": 2}
    gateway = serve(keys=keys(**limits), upstream=PRICED, redis_url=own_redis.url)
    model.always(say("Hi"))

    assert [gateway.http.post("/v1/chat/completions", json=body).status_code for _ in range(2)] == [status] * 2
    eventually(lambda: own_redis.client.llen("toolway:meter:2:{web}:requests") == 2)
    asked = len(model.requests)

    refusals = [gateway.post_chat(), gateway.post_chat(model="agent"), gateway.http.get("/api/tools")]
    refusals.append(gateway.http.post("/v1/chat/completions", json=body))
    assert {(each.status_code, "requests_per_minute" in each.text) for each in refusals} == {(429, True)}
    assert len(model.requests) == asked


def test_a_turn_past_the_rate_makes_no_session(serve, model, redis_url):
    gateway = serve(keys=keys(**ALL_LIMITS | {"requests_per_minute": 1}), upstream=PRICED, redis_url=redis_url)
    gateway.http.get("/api/tools")

    assert gateway.post_chat(gateway={"session_id": "s1"}).status_code == 429
    assert gateway.using("admin-secret-for-tests").http.get("/api/sessions/s1?key=web").status_code == 404
