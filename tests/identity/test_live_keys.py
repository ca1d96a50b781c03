import threading
import time
from concurrent.futures import ThreadPoolExecutor

import pytest

from gateway import tool
from gateway.dashboard.access import COOKIE, new_ticket
from gateway.store import MemoryStore
from tests.support.background import eventually
from tests.support.gateways import toolway
from tests.support.model import call, say

KEYS = [{"name": "ops", "key": "admin-secret-for-tests", "admin": True}]


def make(gateway, name, **settings):
    return gateway.using(gateway.api("POST", "/api/keys", {"name": name, **settings})["key"])


def works(client):
    return client.http.get("/api/tools").status_code != 401


def test_the_first_key_is_an_admins_and_closes_the_gateway_for_good(serve, tmp_path):
    gateway = serve()
    assert "must be an admin's" in gateway.http.post("/api/keys", json={"name": "web"}).text

    admin = make(gateway, "ops", admin=True)

    assert [works(gateway), works(admin)] == [False, True]
    assert "key" not in admin.api("GET", "/api/keys")["keys"][0]
    admin.api("DELETE", "/api/keys/ops")
    gateway.stop()
    assert [works(serve().using(key)) for key in (None, admin.key)] == [False, False]
    stored = b"".join(file.read_bytes() for file in (tmp_path / ".toolway").glob("*.db*"))
    assert admin.key[4:].encode() not in stored


def test_a_change_holds_at_once_and_a_bad_one_changes_nothing(serve):
    gateway = serve(keys=KEYS)
    web = make(gateway, "web", tools=["calculator"], requests_per_minute=100)

    changed = gateway.api("PATCH", "/api/keys/web", {"tools": ["current_time"], "requests_per_minute": None})
    bad = [{"usd_per_day": -1}, {"colour": "red"}, {"key": "mine"}, {"name": "other"}, {"expires_at": 1e30}]

    assert [gateway.http.patch("/api/keys/web", json=body).status_code for body in bad] == [400] * 5
    assert changed["requests_per_minute"] is None
    assert [each["name"] for each in web.api("GET", "/api/tools")["tools"]] == ["current_time"]
    assert [gateway.http.request(method, "/api/keys/ops").status_code for method in ("PATCH", "DELETE")] == [409, 409]
    assert web.http.get("/api/keys").status_code == 403
    gateway.api("PATCH", "/api/keys/web", {"expires_at": time.time() - 1})
    assert not works(web)
    assert [each["state"] for each in gateway.api("GET", "/api/keys")["keys"]] == ["active", "expired"]


def test_rotation_ends_the_old_secret_and_its_tokens_after_the_overlap(serve):
    gateway = serve(keys=KEYS)
    first = make(gateway, "web")
    token = gateway.using(first.create_session("s1")["token"])

    second = gateway.using(gateway.api("POST", "/api/keys/web/rotate", {"overlap_seconds": 60})["key"])
    assert [works(first), works(token), works(second)] == [True, True, True]
    third = gateway.using(gateway.api("POST", "/api/keys/web/rotate")["key"])

    assert [works(first), works(token), works(second), works(third)] == [False, False, False, True]
    assert third.api("GET", "/api/sessions/s1")["key"] == "web"


def test_a_name_is_given_out_again_only_on_purpose_and_revives_no_token(serve):
    gateway = serve(keys=KEYS)
    token = gateway.using(make(gateway, "web").create_session("s1")["token"])
    gateway.api("DELETE", "/api/keys/web")
    gateway.run(gateway.kit.sessions.create_session("s1", key="once-in-the-file"))

    for name in ("web", "ops", "once-in-the-file"):
        assert gateway.http.post("/api/keys", json={"name": name}).status_code == 409
    assert gateway.http.post("/api/keys", json={"name": "a/b"}).status_code == 400
    assert [works(make(gateway, "web", reuse_name=True)), works(token)] == [True, False]


def test_a_revocation_stops_a_turn_that_is_running_on_another_replica(serve, model, redis_url):
    ran = []

    @tool(side_effects=True)
    async def pay() -> str:
        """Pay."""
        ran.append(1)
        return "Paid"

    first, second = (serve(pay, keys=KEYS, redis_url=redis_url) for _ in range(2))
    web, revoked = second.using(make(first, "web").key), threading.Event()
    model.will(call("pay").but(until=revoked))

    with ThreadPoolExecutor() as pool:
        turn = pool.submit(web.post_chat, model="agent")
        eventually(lambda: model.requests)
        first.api("DELETE", "/api/keys/web")
        eventually(lambda: not works(web))
        revoked.set()

    assert (turn.result().status_code, ran) == (401, [])


def test_what_the_store_holds_lets_nobody_in(serve):
    gateway = serve(keys=KEYS)
    admin, keyring = make(gateway, "boss", admin=True), gateway.kit.access.keyring
    stored = keyring.named("boss")
    forged = gateway.run(new_ticket(stored, keyring, MemoryStore()))
    browser = gateway.using(None).http

    assert not works(gateway.using(stored.key))
    assert browser.get("/dashboard", headers={"cookie": f"{COOKIE}={forged}"}).status_code == 401
    assert browser.post("/dashboard/sign-in", data={"key": admin.key}, follow_redirects=True).status_code == 200


def test_a_gateway_that_cannot_read_its_keys_does_not_take_itself_for_open(serve, own_redis):
    make(serve(redis_url=own_redis.url), "ops", admin=True)
    own_redis.stop()

    assert serve(redis_url=own_redis.url).post_chat().status_code == 503


@pytest.mark.slow
def test_the_command_manages_keys_beside_a_running_server(gateway, model, tmp_path):
    model.always(say("Hi"))

    def keys(*arguments):
        return toolway("keys", *arguments, cwd=tmp_path)

    admin = gateway.using(keys("create", "ops", "--admin").stdout.strip())
    web = gateway.using(
        keys("create", "web", "models=test-*, agent", "tokens-per-day=500", "expires_at=2099-01-01").stdout.strip()
    )

    assert web.chat("Hi").text == "Hi"
    assert "usd_per_day is not valid" in keys("change", "web", "usd_per_day=$5").stderr
    keys("change", "web", "tokens_per_day=null", "approver=True")
    assert keys("list").stdout.splitlines()[1] == (
        "web  active   api   expires_at=2099-01-01T00:00:00Z approver=true models=test-*,agent"
    )
    keys("revoke", "web")
    eventually(lambda: not works(web))
    assert admin.api("GET", "/api/audit")["events"][0]["action"] == "toolway keys revoke web"
