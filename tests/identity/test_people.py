"""The issuer's tokens in place of keys: who gets in, what roles give, and what is a person's alone."""

import asyncio
import time
from concurrent.futures import ThreadPoolExecutor

import httpx2
import pytest
from mcp import Client
from mcp.client.streamable_http import streamable_http_client

from gateway import Attachment, Config, ToolContext, ToolResult, tool
from gateway.server.reloading import Reloader
from tests.support.background import eventually
from tests.support.gateways import toolway, write_config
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
    assert len(gateway.api("GET", "/api/sessions?key=identity&user=alice")["sessions"]) == 3
    assert gateway.http.get("/api/sessions?key=identity").json()["error"]["param"] == "user"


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


def test_roles_add_up_and_an_unset_list_grants_nothing(company, issuer, model):
    roles = {
        "bare": {"groups": ["*"]},
        "chat": {"groups": ["chat"], "models": ["test-model"], "tools": ["echo"]},
        "shop": {"groups": ["shop"], "tools": ["pay"]},
        "boss": {"groups": ["boss"], "admin": True},
    }
    gateway = company(roles=roles)
    model.always(say("Hi"))

    def granted(*groups):
        person = gateway.using(issuer.token("alice", groups))
        tools = sorted(each["name"] for each in person.api("GET", "/api/tools")["tools"])
        embedding = person.http.post("/v1/embeddings", json={"model": "test-model", "input": "Hi"})
        return tools, person.post_chat().status_code, embedding.status_code

    assert granted() == granted("boss") == ([], 403, 403)
    assert granted("shop") == (["pay"], 403, 403)
    assert granted("chat", "shop") == (["echo", "pay"], 200, 403)


@pytest.mark.parametrize("store", ["sqlite", "redis_url"])
def test_the_largest_limit_counts_for_each_person(company, issuer, model, request, store):
    roles = {
        "staff": STAFF,
        "slow": {"groups": ["slow"], "requests_per_minute": 1},
        "fast": {"groups": ["fast"], "requests_per_minute": 2},
        "poor": {"groups": ["poor"], "tokens_per_day": 1},
    }
    shared = {store: request.getfixturevalue(store)} if store == "redis_url" else {}
    gateway = company(roles=roles, **shared)
    model.always(say("Hi"))

    def answered(name, *groups):
        """Each with a new token, which must not begin the count again."""
        return [gateway.using(issuer.token(name, groups)).post_chat().status_code for _ in range(3)].count(200)

    assert [answered("ann", "slow"), answered("bob", "slow"), answered("cy", "slow", "fast")] == [1, 1, 2]
    assert [answered("dee", "poor"), answered("eve", "poor"), answered("fay")] == [1, 1, 3]
    assert "The person 'dee' has spent" in gateway.using(issuer.token("dee", ["poor"])).post_chat().text


def test_a_role_that_is_removed_ends_a_known_token_and_a_waiting_run(company, issuer, model, shop):
    gateway = company(tools={"pay": {"approval": True}})
    alice = gateway.using(issuer.token("alice"))
    model.will(call("pay"))
    run = alice.openai.responses.create(model="agent", input="Pay", background=True)
    [approval] = eventually(gateway.approvals)

    def reload(roles):
        write_config(gateway.config_file.parent, model, {"identity": issuer.settings, "roles": roles, "keys": [ADMIN]})
        gateway.run(Reloader(gateway.kit, gateway.config_file).apply(Config.from_env(gateway.config_file, environ={})))

    reload({})
    assert alice.http.get("/api/tools").status_code == 403
    gateway.http.post(f"/api/approvals/{approval['id']}", json={"approve": True})
    eventually(lambda: gateway.run(gateway.kit.engine.responses.load(run.id)).record.outcome)
    reload({"staff": STAFF})

    assert alice.openai.responses.retrieve(run.id).status == "failed"
    assert shop.paid == []


def test_erasing_a_person_ends_their_run_and_sign_in_and_gives_no_budget_back(company, issuer, model, shop):
    gateway = company(roles={"staff": STAFF | {"tokens_per_day": 1}}, tools={"pay": {"approval": True}})
    alice = gateway.using(issuer.token("alice"))
    browser = gateway.using(None).http
    assert browser.get("/dashboard/authorize", follow_redirects=True).status_code == 200
    model.will(call("pay"))
    run = alice.openai.responses.create(model="agent", input="Pay", background=True)
    eventually(gateway.approvals)

    gateway.api("DELETE", "/api/users/alice?key=identity")

    assert (gateway.approvals(), shop.paid) == ([], [])
    assert alice.http.get(f"/v1/responses/{run.id}").status_code == 404
    assert browser.get("/dashboard/playground").status_code == 401
    assert alice.post_chat().status_code == 429


def test_a_key_may_be_one_user_or_share_the_credentials_of_people(company, issuer):
    keys = [key("bot", user="robot"), key("portal", identity_users=True), key("other")]
    gateway = company(keys=keys)
    bot, portal, other = (gateway.using(each["key"]) for each in keys)
    gateway.using(issuer.token("alice")).api("PUT", "/api/users/alice/credentials/crm", {"value": "12345678"})
    as_alice = {"x-user-id": "alice"}

    assert data_of(bot, "whoami", headers=as_alice) == ["bot", "robot"]
    assert data_of(gateway.using(bot.create_session()["token"]), "whoami") == ["bot", "robot"]
    assert bot.http.get("/api/users/alice/credentials").status_code == 403
    assert data_of(portal, "peek", headers=as_alice) == 8
    assert portal.api("GET", "/api/users/alice/credentials") == {"credentials": ["crm"]}
    assert not other.call_tool("peek", headers=as_alice)["result"]["success"]
    assert gateway.http.post("/api/keys", json={"name": "identity", "reuse_name": True}).status_code == 400


def test_the_new_settings_of_a_key_are_set_by_the_command(company):
    gateway = company()
    settings = ["approver=pay,echo", "auditor=true", "user=0042", "identity_users=true"]

    done = toolway("keys", "create", "desk", *settings, cwd=gateway.config_file.parent)

    assert done.returncode == 0, done.stderr
    [desk] = [each for each in gateway.api("GET", "/api/keys")["keys"] if each["name"] == "desk"]
    assert [desk[name] for name in ("approver", "auditor", "user", "identity_users")] == [
        ["pay", "echo"],
        True,
        "0042",
        True,
    ]


def test_a_person_in_many_groups_gets_a_short_link_that_ends_with_their_role(company, issuer, model):
    @tool(side_effects=False)
    def report() -> ToolResult:
        return ToolResult(data="made", attachments=[Attachment(b"mine", name="a.txt")])

    gateway = company(report, roles={"staff": STAFF | {"groups": ["group-7"]}})
    alice = gateway.using(issuer.token("alice", [f"group-{number}" for number in range(300)]))
    model.will(call("report"), say("Here"))

    [file] = alice.chat("Report", mode="auto", session="s1").gateway["files"]

    assert len(file["url"]) < 600
    assert gateway.using(None).http.get(file["url"]).text == "mine"
    gateway.kit.access.keyring.replace_roles({})
    assert gateway.using(None).http.get(file["url"]).status_code == 403


def test_a_token_works_at_mcp(company, issuer):
    gateway = company(roles={"staff": STAFF | {"tools": ["whoami"]}})

    async def ask(name):
        http = httpx2.AsyncClient(headers={"authorization": f"Bearer {issuer.token(name)}"})
        async with http, Client(streamable_http_client(f"{gateway.url}/mcp", http_client=http)) as client:
            names = [each.name for each in (await client.list_tools()).tools]
            return names, name in (await client.call_tool("whoami", {})).content[0].text

    assert [asyncio.run(ask(name)) for name in ("alice", "bob")] == [(["whoami"], True)] * 2
