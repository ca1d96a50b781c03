"""OAuth2 client credentials."""

import base64
import threading
from concurrent.futures import ThreadPoolExecutor
from dataclasses import replace
from urllib.parse import parse_qsl

import pytest

from gateway.upstream import oauth
from tests.support.background import eventually
from tests.support.model import fail, say, whole


def token(number, expires_in=3600):
    return whole({"access_token": f"token-number-{number}", "token_type": "Bearer", "expires_in": expires_in})


def held(reply, until):
    return replace(reply, pieces=(until, *reply.pieces))


def tokens_seen(model):
    return [int(each.headers["authorization"].removeprefix("Bearer token-number-")) for each in model.requests]


@pytest.fixture
def issuer(new_model):
    return new_model()


@pytest.fixture
def start(serve, model, issuer):
    model.always(say("Hello."))
    settings = {"token_url": f"{issuer.url}/token", "client_id": "me", "client_secret": "client-secret", "scope": "a b"}
    return lambda **more: serve(upstream={"api_key": None, "oauth": settings | more})


@pytest.fixture
def pass_time(monkeypatch):
    passed, real = [], oauth.monotonic
    monkeypatch.setattr(oauth, "monotonic", lambda: real() + sum(passed))
    return passed.append


def at_once(gateway, go_on, count=6):
    with ThreadPoolExecutor(count) as pool:
        sent = [pool.submit(gateway.post_chat) for _ in range(count)]
        eventually(lambda: len(gateway.kit.gate) == count)
        go_on.set()
    return {each.result().status_code for each in sent}


def test_one_token_is_fetched_for_all_waiters(start, model, issuer):
    go_on = threading.Event()
    issuer.will(held(token(1), go_on))

    assert at_once(start(), go_on) == {200}

    assert tokens_seen(model) == [1] * 6
    form = {"grant_type": "client_credentials", "scope": "a b", "client_id": "me", "client_secret": "client-secret"}
    assert dict(parse_qsl(issuer.last.raw.decode())) == form


def test_the_secret_may_go_in_a_basic_header(start, issuer):
    issuer.will(token(1, expires_in=None))

    start(auth_method="basic").chat("Hi")

    assert issuer.last.headers["authorization"] == f"Basic {base64.b64encode(b'me:client-secret').decode()}"
    assert b"client-secret" not in issuer.last.raw


def test_a_token_is_replaced_before_it_expires(start, model, issuer, pass_time):
    gateway = start()
    issuer.will(token(1, expires_in="3600"), token(2))
    gateway.chat("Hi")
    pass_time(3000)
    gateway.chat("Hi")

    pass_time(545)

    eventually(lambda: gateway.chat("Hi") and tokens_seen(model)[-1] == 2)
    assert (tokens_seen(model)[:2], len(issuer.requests)) == ([1, 1], 2)


@pytest.mark.parametrize("trouble", [fail(500), held(token(2), threading.Event())], ids=["failing", "hanging"])
def test_a_token_that_is_still_good_is_used_while_the_issuer_is_in_trouble(start, model, issuer, pass_time, trouble):
    gateway = start()
    issuer.will(token(1))
    issuer.always(trouble)
    gateway.chat("Hi")

    pass_time(3545)
    gateway.chat("Hi")

    assert tokens_seen(model) == [1, 1]


def test_a_revoked_token_is_replaced_once_for_all_who_were_refused(start, model, issuer):
    go_on = threading.Event()
    issuer.will(token(1), token(2))
    gateway = start()
    model.always(
        lambda request: held(fail(401), go_on) if request.headers["authorization"].endswith("1") else say("Hello.")
    )

    assert (at_once(gateway, go_on), len(issuer.requests)) == ({200}, 2)


def test_a_second_401_is_passed_on_without_the_token(start, model, issuer):
    issuer.will(token(1), token(2))
    model.will(fail(401), fail(401, "token-number-2 is no good"))

    response = start().post_chat()

    assert (response.status_code, response.json()["error"]["message"]) == (401, "[redacted] is no good")


@pytest.mark.parametrize(
    ("answer", "complaint"),
    [(fail(401, "client-secret is wrong"), "answered 401"), (whole({"access_token": "a\nb"}), "sent no access_token")],
)
def test_an_issuers_failure_is_a_502_and_the_next_request_tries_again(start, issuer, answer, complaint):
    gateway = start()
    issuer.will(answer, token(1))

    response = gateway.post_chat()

    assert response.status_code == 502
    assert response.json()["error"]["message"] == f"The upstream 'main' has no OAuth2 token: its token_url {complaint}"
    assert gateway.chat("Hi").text == "Hello."
