"""A background run outlasts what is no fault of its own: a budget that others hold, and its key's rotation."""

import threading

import pytest

from tests.support.background import eventually
from tests.support.model import call, say
from tests.support.runs import ended, start, waiting_for

OPS = {"name": "ops", "key": "ops-secret-for-tests", "admin": True}
WEB = {"name": "web", "key": "web-secret-for-tests"}
ASKS_FIRST = {"tools": {"pay": {"approval": True}}, "approvals": {"timeout": 86400}}


def new_key(admin, **settings):
    return admin.using(admin.api("POST", "/api/keys", {"name": "web", **settings})["key"])


def rotated(admin):
    return admin.using(admin.api("POST", "/api/keys/web/rotate", {})["key"])


def refusals(gateway):
    return gateway.http.get("/metrics").text.count('status="429"')


@pytest.mark.slow
@pytest.mark.parametrize(("name", "store"), [("agent", "sqlite"), ("test-model", "sqlite"), ("agent", "redis")])
def test_runs_queue_for_a_budget_that_is_held_and_far_from_spent(serve, model, request, name, store):
    config = {"redis_url": request.getfixturevalue("redis_url")} if store == "redis" else {}
    admin = serve(keys=[OPS], limits={"run_tries": 1}, **config)
    web = new_key(admin, tokens_per_day=1000)
    go_on = threading.Event()
    model.always(say("Done.").but(until=go_on))

    responses = [start(web, f"Task {number}", model=name) for number in range(5)]
    eventually(lambda: model.requests and refusals(admin) and len(admin.kit.gate) == 1)
    go_on.set()

    assert [ended(web, each).output_text for each in responses] == ["Done."] * 5
    assert len(model.requests) == 5


def test_a_run_that_queues_can_be_cancelled_and_fails_once_the_budget_is_spent(serve, model):
    admin = serve(keys=[OPS])
    web = new_key(admin, tokens_per_day=10)
    go_on = threading.Event()
    model.will(say("Done.").but(until=go_on))
    first = start(web)
    eventually(lambda: model.requests)
    unwanted = start(web, "Unwanted")
    late = start(web, "Late")
    eventually(lambda: refusals(admin) and len(admin.kit.gate) == 1)

    assert web.openai.responses.cancel(unwanted.id).status == "cancelled"
    go_on.set()

    assert ended(web, first).status == "completed"
    assert "has spent its 10 tokens" in ended(web, late).error.message


@pytest.mark.parametrize("proof", ["key", "token"])
def test_a_waiting_run_finishes_after_its_key_is_rotated(shop, model, proof):
    admin = shop.open(**ASKS_FIRST, keys=[OPS])
    old = new_key(admin)
    asker = old.using(old.create_session("s")["token"]) if proof == "token" else old
    model.will(call("pay"), say("Paid."))
    response = start(asker)
    [approval] = waiting_for(asker, response)

    rotated(admin)
    new = rotated(admin)
    admin.approve(approval)

    assert (ended(new, response).output_text, shop.paid) == ("Paid.", [1])
    assert asker.http.get(f"/v1/responses/{response.id}").status_code == 401


def test_a_waiting_run_finishes_after_its_key_gets_another_secret_in_the_file(shop, model):
    before = shop.open(**ASKS_FIRST, keys=[OPS, WEB | {"key": "old-secret-for-tests"}])
    old = before.using("old-secret-for-tests")
    model.will(call("pay"), say("Paid."))
    response = start(old)
    [approval] = waiting_for(old, response)
    before.stop()

    admin = shop.open(**ASKS_FIRST, keys=[OPS, WEB])
    admin.approve(approval)

    assert (ended(admin.using(WEB["key"]), response).output_text, shop.paid) == ("Paid.", [1])
    assert admin.using("old-secret-for-tests").http.get(f"/v1/responses/{response.id}").status_code == 401


@pytest.mark.parametrize("name", ["web", "default"], ids=["a revoked live key", "a gateway with no keys"])
def test_a_key_in_the_file_does_not_carry_on_the_run_of(shop, model, name):
    before = shop.open(**ASKS_FIRST, keys=[OPS] if name == "web" else [])
    asker = new_key(before) if name == "web" else before
    model.will(call("pay"))
    response = start(asker)
    [approval] = waiting_for(asker, response)
    if name == "web":
        before.api("DELETE", "/api/keys/web")
    before.stop()

    admin = shop.open(**ASKS_FIRST, keys=[OPS, WEB | {"name": name}])
    admin.http.post(f"/api/approvals/{approval['id']}", json={"approve": True})

    assert ("revoked" in ended(admin.using(WEB["key"]), response).error.message, shop.paid) == (True, [])


def test_a_run_at_work_goes_on_after_a_rotation_under_the_keys_present_limits(shop, model):
    admin = shop.open(keys=[OPS])
    model.will(call("wait"), call("pay") + call("echo", x=1), say("Done."))
    response = start(new_key(admin))
    assert shop.waiting.wait(10)

    new = rotated(admin)
    admin.api("PATCH", "/api/keys/web", {"tools": ["wait", "pay"]})
    shop.go_on.set()

    assert (ended(new, response).output_text, shop.paid, shop.echoed) == ("Done.", [1], [])


def test_a_turn_with_a_client_ends_with_the_secret_that_began_it(shop, model):
    admin = shop.open(keys=[OPS])
    old = new_key(admin)
    model.will(lambda _: rotated(admin) and call("pay"))

    assert (old.post_chat(model="agent").status_code, shop.paid) == (401, [])


@pytest.mark.parametrize("moment", ["waiting", "at work"])
def test_a_new_key_with_a_revoked_keys_name_does_not_carry_its_run_on(shop, model, moment):
    admin = shop.open(**ASKS_FIRST if moment == "waiting" else {}, keys=[OPS])
    old = new_key(admin)
    model.will(*([] if moment == "waiting" else [call("wait")]), call("pay"), say("Paid."))
    response = start(old)
    approvals = waiting_for(old, response) if moment == "waiting" else []
    assert approvals or shop.waiting.wait(10)

    rotated(admin)
    admin.api("DELETE", "/api/keys/web")
    new_key(admin, reuse_name=True)
    heir = rotated(admin)
    shop.go_on.set()
    for approval in approvals:
        assert admin.http.post(f"/api/approvals/{approval['id']}", json={"approve": True}).status_code == 404

    assert ("revoked" in ended(heir, response).error.message, shop.paid) == (True, [])
