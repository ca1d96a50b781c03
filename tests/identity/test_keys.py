"""API keys, and their limits."""

import base64
from concurrent.futures import ThreadPoolExecutor

import openai
import pytest

from tests.support.model import call, say

OPS = {"name": "ops", "key": "ops-secret-for-tests", "admin": True}
WEB = {"name": "web", "key": "web-secret-for-tests"}


@pytest.fixture(params=["local", "redis", "cluster"])
def replicas(request, serve):
    """Starts two replicas, or with no Redis gives one gateway twice."""

    def start(**config):
        if request.param == "local":
            return [serve(**config)] * 2
        url = request.getfixturevalue(f"{request.param}_url")
        return [serve(redis_url=url, **config) for _ in range(2)]

    return start


def test_only_a_configured_key_gets_in(serve):
    stranger = serve(keys=[WEB]).using(None)
    forged = [
        base64.urlsafe_b64encode(each).decode() for each in (b'["web","../x"]', b'["web"', b"[1]", b'["\xff",""]')
    ]
    wrong = [
        WEB["key"][:-1],
        WEB["key"] + "s",
        WEB["key"].upper(),
        "none",
        "tws_",
        "tws_é",
        *(f"tws_{each}.x" for each in forged),
    ]

    for value in [
        b"",
        b"Bearer",
        b"Basic web-secret-for-tests",
        b"Bearer \xff",
        *(f"Bearer {each}".encode() for each in wrong),
    ]:
        refused = stranger.http.get("/api/tools", headers={"authorization": value})
        assert (refused.status_code, refused.json()["error"]["code"]) == (401, "invalid_api_key"), value
    for headers in ({"authorization": "bearer  web-secret-for-tests"}, {"api-key": "web-secret-for-tests"}):
        assert stranger.http.get("/api/tools", headers=headers).status_code == 200
    assert stranger.http.get("/health").status_code == 200


def test_an_ordinary_key_is_no_admin(serve):
    gateway = serve(keys=[OPS, WEB])

    for path in ("/api/cache", "/api/approvals", "/api/sessions?key=ops"):
        assert [
            gateway.using(key).http.get(path).status_code for key in ("ops-secret-for-tests", "web-secret-for-tests")
        ] == [200, 403]


def test_a_key_uses_and_sees_only_its_models(serve, model):
    gateway = serve(keys=[WEB | {"models": ["analyst"]}], agents={"analyst": {}})
    model.will(say("Hello."))

    assert gateway.chat("Hi", model="analyst").text == "Hello."
    assert [each.id for each in gateway.openai.models.list()] == ["analyst"]
    for fields in ({}, {"model": "agent"}, {"model": None}, {"model": "analyst", "Model": "test-model"}):
        assert gateway.post_chat(**fields).status_code == 403


def test_the_mode_is_the_requests_then_the_sessions_then_the_keys(serve, model):
    gateway = serve(keys=[WEB | {"mode": "auto"}])
    gateway.create_session("s1", mode="standard")
    model.always(say("Hello."))

    replies = [gateway.chat("Hi", **each) for each in ({}, {"session": "s1"}, {"session": "s1", "mode": "auto"})]

    assert [bool(each.gateway) for each in replies] == [True, False, True]


def test_requests_per_minute_is_exact_under_load_and_counts_tokens_too(replicas):
    pair = replicas(keys=[WEB | {"requests_per_minute": 11}, OPS])
    token = pair[0].create_session()["token"]
    clients = [pair[0].http, pair[1].using(token).http] * 10

    with ThreadPoolExecutor(8) as pool:
        responses = list(pool.map(lambda client: client.get("/api/tools"), clients))

    refused = [each for each in responses if each.status_code != 200]
    assert [each.status_code for each in refused] == [429] * 10
    assert all(1 <= int(each.headers["retry-after"]) <= 60 for each in refused)
    assert pair[0].using("ops-secret-for-tests").http.get("/api/tools").status_code == 200


def test_every_step_counts_against_tokens_per_day(replicas, model):
    first, second = replicas(keys=[WEB | {"tokens_per_day": 40}])
    model.will(say("Hello."), call("calculator", expression="1"), call("calculator", expression="2"))
    first.chat("Hi", stream=True)

    with pytest.raises(openai.RateLimitError, match="tokens_per_day") as raised:
        second.chat("Count", mode="auto")

    assert 1 <= int(raised.value.response.headers["retry-after"]) <= 86400
    assert (first.post_chat().status_code, len(model.requests)) == (429, 3)


@pytest.mark.parametrize("mode", ["standard", "auto"])
def test_a_reply_with_no_usage_is_charged_by_an_estimate(gateway, model, mode, streamed):
    model.will(say("word " * 1000).but(usage=None))

    gateway.chat("Hi", mode=mode, allow=[], session="s1", stream=streamed)

    assert 1000 <= gateway.api("GET", "/api/sessions/s1")["tokens_spent"] <= 2100


def test_a_restart_does_not_renew_a_budget(serve, model):
    keys = [WEB | {"tokens_per_day": 15}]
    model.will(say("Hello."))
    first = serve(keys=keys)
    first.chat("Hi")
    first.stop()

    assert serve(keys=keys).post_chat().status_code == 429
