"""A Redis that may drop keys would forget restrictions, spend and side effects, so it is not used."""

import pytest

from gateway import ConfigError
from gateway.store import redis as redis_store
from tests.support.background import eventually
from tests.support.gateways import toolway, write_config
from tests.support.model import say

ADVICE = "Set maxmemory-policy to noeviction"


@pytest.mark.parametrize("policy", ["allkeys-lru", "allkeys-random", "volatile-lru", "volatile-ttl"])
def test_a_policy_that_evicts_stops_start_up_even_where_config_is_forbidden(serve, own_redis, policy):
    own_redis.client.config_set("maxmemory-policy", policy)
    own_redis.client.execute_command("ACL SETUSER default -config")

    with pytest.raises(ConfigError, match=f"{policy}.*{ADVICE}"):
        serve(redis_url=own_redis.url)

    assert own_redis.client.keys() == []


@pytest.mark.slow
def test_one_such_node_of_a_cluster_stops_start_up(serve, cluster_url, shared_cluster, request):
    node = shared_cluster.nodes[-1].client
    node.config_set("maxmemory-policy", "allkeys-lfu")
    request.addfinalizer(lambda: node.config_set("maxmemory-policy", "noeviction"))

    with pytest.raises(ConfigError, match=ADVICE):
        serve(redis_url=cluster_url)


@pytest.mark.slow
@pytest.mark.parametrize(
    ("setting", "value", "advice"),
    [
        ("maxmemory-policy", "allkeys-lru", ADVICE),
        ("maxmemory-policy", "volatile-lru", ADVICE),
        ("maxmemory", 1, "give it more memory"),
    ],
)
def test_check_fails_and_says_what_to_set(model, own_redis, tmp_path, setting, value, advice):
    own_redis.client.config_set(setting, value)
    write_config(tmp_path, model, {"redis_url": own_redis.url})
    model.always(say("Hello."))

    checked = toolway("check", cwd=tmp_path)

    assert checked.returncode == 1
    assert advice in " ".join(checked.stdout.split())
    assert "redis_url" not in checked.stdout


def test_a_redis_that_was_away_at_the_start_is_refused_until_its_policy_is_mended(serve, own_redis):
    own_redis.stop()
    gateway = serve(redis_url=own_redis.url)
    own_redis.settings["maxmemory-policy"] = "allkeys-lru"
    own_redis.start()

    refused = gateway.http.post("/api/sessions")

    assert (refused.status_code, ADVICE in refused.text, own_redis.client.keys()) == (503, True, [])
    own_redis.client.config_set("maxmemory-policy", "noeviction")
    assert gateway.create_session("s1")["session_id"] == "s1"


def test_a_policy_that_is_changed_later_is_noticed(serve, own_redis, monkeypatch):
    monkeypatch.setattr(redis_store, "CHECK_SECONDS", 0.05)
    gateway = serve(redis_url=own_redis.url)
    gateway.create_session("s1")

    own_redis.client.config_set("maxmemory-policy", "allkeys-lru")

    eventually(lambda: ADVICE in gateway.http.get("/api/sessions/s1").text)
    assert gateway.http.get("/api/sessions/s1").status_code == 503


def test_a_redis_that_keeps_its_policy_to_itself_is_used_with_a_warning(serve, own_redis, caplog):
    own_redis.client.execute_command("ACL SETUSER default -config -info")

    gateway = serve(redis_url=own_redis.url)

    assert gateway.create_session("s1")["session_id"] == "s1"
    eventually(lambda: "Redis does not tell its maxmemory-policy" in caplog.text)
