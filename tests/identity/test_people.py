"""The issuer's tokens in place of keys: who gets in, what roles give, and what is a person's alone."""

import time
from concurrent.futures import ThreadPoolExecutor

import pytest

from gateway import ToolContext, tool
from tests.support.background import eventually
from tests.support.issuer import STAFF
from tests.support.model import call, say

pytestmark = pytest.mark.slow

ADMIN = {"name": "root", "key": "root-key-0123456789", "admin": True}


def key(name, **settings):
    return {"name": name, "key": f"{name}-key-0123456789", **settings}


@tool(side_effects=False)
def whoami(ctx: ToolContext) -> list:
    return [ctx.key, ctx.user]


@tool(side_effects=False)
async def peek(ctx: ToolContext) -> int:
    return len(await ctx.credential("crm"))


@pytest.fixture
def company(shop, issuer):
    def start(*extras, roles=None, keys=(), **config):
        roles = roles or {"staff": STAFF}
        return shop.open(whoami, peek, *extras, identity=issuer.settings, roles=roles, keys=[ADMIN, *keys], **config)

    return start


def data_of(client, name, **options):
    return client.call_tool(name, **options)["result"]["data"]


def test_a_token_works_on_every_api_and_the_ledger_names_the_person(company, issuer, model):
    gateway = company()
    alice = gateway.using(issuer.token("alice"))
    model.will(say("chat"), say("responses"), say("messages"), call("whoami"), say("later"))

    assert alice.chat("Hi", user="bob").text == "chat"
    assert alice.openai.responses.create(model="test-model", input="Hi").output_text == "responses"
    body = {"model": "test-model", "max_tokens": 9, "messages": [{"role": "user", "content": "Hi"}]}
    answer = gateway.using(None).api("POST", "/v1/messages", body, headers={"x-api-key": alice.key})
    assert answer["content"][0]["text"] == "messages"
    run = alice.openai.responses.create(model="agent", input="Hi", background=True)
    eventually(lambda: alice.openai.responses.retrieve(run.id).output_text == "later")

    assert '"alice"' in model.requests[-1]["messages"][-1]["content"]
    assert data_of(alice, "whoami", headers={"x-user-id": "bob"}) == ["identity", "alice"]
    rows = gateway.api("GET", "/api/requests?key=identity")["requests"]
    assert len(rows) >= 4
    assert {row["user"] for row in rows} == {"alice"}


def test_what_a_person_stores_is_theirs_alone(company, issuer, model):
    runs = []

    @tool(side_effects=False, cache=True, cache_scope="key")
    def count() -> int:
        runs.append(1)
        return len(runs)

    gateway = company(count)
    alice, bob = (gateway.using(issuer.token(name)) for name in ("alice", "bob"))
    model.will(say("one"), say("two"), say("for alice"), say("for bob"))
    alice.chat("My secret", session="s1")
    alice.api("PUT", "/api/sessions/s1/files/a.txt", "mine")
    response = alice.openai.responses.create(model="agent", input="My secret")
    conversation = alice.openai.conversations.create()
    alice.api("PUT", "/api/users/alice/credentials/crm", {"value": "12345678"})

    paths = ["/api/sessions/s1", "/api/sessions/s1/files/a.txt", f"/v1/responses/{response.id}"]
    for path in [*paths, f"/v1/conversations/{conversation.id}"]:
        assert alice.http.get(path).status_code == 200
        assert bob.http.get(path).status_code == 404
        assert bob.http.get(path, params={"key": "identity"}).status_code == 404
    assert bob.api("GET", "/api/sessions")["sessions"] == []
    assert bob.http.get("/api/sessions/s1?key=identity&user=alice").status_code == 403
    assert bob.http.get("/api/users/alice/credentials").status_code == 403
    assert bob.http.post("/api/sessions", json={"user": "alice"}).status_code == 403
    assert not bob.call_tool("peek", headers={"x-user-id": "alice"})["result"]["success"]
    assert data_of(alice, "peek") == 8
    assert [data_of(each, "count") for each in (alice, alice, bob)] == [1, 1, 2]
    once = {"idempotency-key": "k1"}
    assert [each.chat("Hi", headers=once).text for each in (alice, bob, alice)] == ["for alice", "for bob", "for alice"]
    assert gateway.api("GET", "/api/sessions/s1/entries?key=identity&user=alice")["entries"]


def test_nobody_approves_their_own_call_or_that_of_another_tool(company, issuer, shop):
    roles = {"staff": STAFF, "finance": {"groups": ["finance"], "approver": ["pa*"]}}
    keys = [key("desk", approver=["echo"]), key("app", approver=True, identity_users=True)]
    gateway = company(roles=roles, keys=keys, tools={"pay": {"approval": True}})
    alice, bob = (gateway.using(issuer.token(name, ["finance"])) for name in ("alice", "bob"))
    desk, app = (gateway.using(each["key"]) for each in keys)

    for caller, barred in ((alice, [alice, desk]), (app, [alice, desk, app])):
        with ThreadPoolExecutor() as pool:
            paying = pool.submit(caller.call_tool, "pay", headers={"x-user-id": "alice"})
            [approval] = eventually(bob.approvals)
            path = f"/api/approvals/{approval['id']}"
            statuses = [each.http.post(path, json={"approve": True}).status_code for each in barred]
            seen = desk.approvals(), desk.http.get(path).status_code
            bob.approve(approval)

        assert set(statuses) == {403}
        assert seen == ([], 403)
        assert paying.result()["result"]["success"]
    assert shop.paid == [1, 1]


def test_a_sessions_token_ends_with_the_sign_in_that_made_it(company, issuer, monkeypatch):
    gateway = company()
    alice = gateway.using(issuer.token("alice", seconds=100))
    browser = gateway.using(alice.create_session("s1")["token"])
    assert data_of(browser, "whoami") == ["identity", "alice"]

    now = time.time
    monkeypatch.setattr(time, "time", lambda: now() + 101)

    assert browser.http.get("/api/tools").status_code == 401
    assert "expired" in alice.http.get("/api/tools").json()["error"]["message"]
