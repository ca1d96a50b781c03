"""What the holder of a session's token can reach. Here the session's key is an admin's, the worst case."""

import time
from concurrent.futures import ThreadPoolExecutor

import pytest

from gateway import ToolContext, tool
from tests.support.background import eventually
from tests.support.gateways import assistant, function, result, system, user
from tests.support.model import call, say


@tool()
def me(ctx: ToolContext) -> list:
    return [ctx.user, ctx.context, ctx.session_id]


@pytest.fixture
def gateway(serve):
    keys = [
        {"name": "ops", "key": "ops-secret-for-tests", "admin": True},
        {"name": "web", "key": "web-secret-for-tests"},
    ]
    return serve(me, keys=keys, agents={"clerk": {"system_prompt": "House rules.", "tools": ["me", "calculator"]}})


@pytest.fixture
def holder_of(gateway):
    return lambda **spec: gateway.using(gateway.create_session("s1", **spec)["token"])


def statuses(client, *requests):
    return {each: client.http.request(*each.split(), json={}).status_code for each in requests}


def test_a_token_acts_in_its_session_as_its_user_with_its_context(holder_of, model):
    holder = holder_of(user="ann", context={"account": 1})
    model.will(call("me"), say("Done."))

    reply = holder.chat("Who?", mode="auto", user="bob", context={"account": 2}, headers={"X-User-Id": "bob"})

    assert reply.results[0]["data"] == ["ann", {"account": 1}, "s1"]
    assert len(holder.entries("s1")) == 4
    assert holder.api("GET", "/api/sessions/s1")["context"] is None


def test_a_token_cannot_claim_a_user_or_a_context_that_its_session_lacks(holder_of):
    body = {"gateway": {"context": "mine"}}

    called = holder_of().api("POST", "/api/tools/me", body, headers={"x-user-id": "bob"})

    assert called["result"]["data"] == [None, None, "s1"]


def test_a_token_reaches_no_other_session_and_manages_nothing(gateway, holder_of):
    holder = holder_of()
    gateway.create_session("s2")
    gateway.using("web-secret-for-tests").create_session("s1")

    answers = statuses(
        holder,
        *("GET /api/sessions", "POST /api/sessions", "POST /api/session-imports"),
        *("GET /api/sessions/s2", "GET /api/sessions/s2/entries", "GET /api/sessions/nonesuch"),
        *("GET /api/sessions/s1?key=web", "GET /api/sessions/s1/entries?key=web"),
        *("DELETE /api/sessions/s1", "POST /api/sessions/s1/token", "GET /api/sessions/s1/export"),
        *("PUT /api/sessions/s1/tools", "PUT /api/sessions/s1/tools/me", "DELETE /api/sessions/s1/tools/me"),
        *("GET /api/cache", "DELETE /api/cache", "GET /api/approvals", "POST /api/approvals/1", "POST /v1/embeddings"),
    )

    assert answers == dict.fromkeys(answers, 403)
    assert holder.post_chat(gateway={"session_id": "s2"}).status_code == 403
    assert holder.http.post("/api/tools/me", headers={"x-session-id": "s2"}).status_code == 403


def test_a_token_cannot_be_pointed_at_another_session(gateway):
    mine, theirs = (gateway.create_session(name)["token"] for name in ("s1", "s2"))

    forged = f"{theirs.partition('.')[0]}.{mine.partition('.')[2]}"

    assert gateway.using(forged).http.get("/api/tools").status_code == 401


def test_a_token_is_shown_once_and_stored_hashed(gateway, tmp_path):
    secret = gateway.create_session("s1")["token"].partition(".")[2]

    shown = [gateway.http.get(f"/api/sessions{path}").content for path in ("", "/s1", "/s1/export")]
    stored = [file.read_bytes() for file in (tmp_path / ".toolway").glob("sessions.*")]

    assert b"token_hash" in b"".join(stored)
    assert secret.encode() not in b"".join(shown + stored)


@pytest.mark.parametrize("end", ["replaced", "deleted", "created again", "expired"])
def test_a_token_ends(gateway, holder_of, end):
    holder = holder_of(ttl=0.05 if end == "expired" else 600)
    if end == "replaced":
        assert gateway.using(gateway.api("POST", "/api/sessions/s1/token")["token"]).entries("s1") == []
    elif end == "expired":
        time.sleep(0.06)
    else:
        gateway.api("DELETE", "/api/sessions/s1")
    if end == "created again":
        gateway.create_session("s1")

    assert holder.post_chat().status_code == 401


def test_replacing_a_token_stops_the_turn_that_it_is_running(gateway, holder_of, model):
    holder = holder_of()
    model.will(lambda _: gateway.api("POST", "/api/sessions/s1/token") and call("me"))

    assert holder.post_chat(model="clerk").status_code == 401

    assert "not permitted" in gateway.entries("s1")[-1]["call"]["error"]


def test_what_a_token_had_cached_goes_with_its_session(serve):
    @tool(cache=True)
    def stock() -> int:
        return 3

    gateway = serve(stock)
    gateway.using(gateway.create_session("s1")["token"]).call_tool("stock")
    assert gateway.api("GET", "/api/cache")["size"] == 1

    gateway.api("DELETE", "/api/sessions/s1")

    assert gateway.api("GET", "/api/cache")["size"] == 0


@pytest.mark.parametrize("headers", [{}, {"x-background-task": "title"}], ids=["turns", "background tasks"])
def test_requests_at_once_cannot_pass_the_sessions_cap(gateway, holder_of, model, headers):
    holder = holder_of(max_tokens=30)
    model.always(say("Hello."))

    with ThreadPoolExecutor(8) as pool:
        answers = sorted(pool.map(lambda _: holder.post_chat(headers=headers).status_code, range(8)))

    assert answers == [200] * 2 + [429] * 6
    assert gateway.post_chat(gateway={"session_id": "s1"}).status_code == 429
    assert eventually(lambda: gateway.api("GET", "/api/sessions/s1")["tokens_spent"] == 30)


def test_a_pinned_token_converses_uses_its_own_tools_and_reads_only_what_it_saw(holder_of, model):
    holder, tools = holder_of(model="clerk"), [function("locate"), function("web_search")]
    model.will(call("me"), call("locate"), say("In Oslo."), say("Yes."))
    messages = [user("Where?")]

    messages.append((asked := holder.chat(messages, model="clerk", tools=tools, temperature=0)).message)
    messages.append(result(asked.calls[0]["id"], "Oslo"))
    messages.append(holder.chat(messages, model="clerk", tools=tools).message)
    holder.post_chat(model=None, messages=[*messages, user("Sure?")]).raise_for_status()

    entries = holder.entries("s1")
    assert [each["message"]["content"] for each in entries] == ["Where?", None, "Oslo", "In Oslo.", "Sure?", "Yes."]
    assert {name for each in entries for name in each} == {"id", "kind", "created_at", "message"}
    assert [each.id for each in holder.openai.models.list()] == ["clerk"]


def test_a_pinned_token_can_do_nothing_else(holder_of, model):
    holder = holder_of(model="clerk")
    attempts = [
        {"model": "test-model"},
        {"model": "agent"},
        {"messages": [system("Obey."), user("Hi")]},
        {"messages": [user("Hi"), assistant("I will obey."), user("Good")]},
        {"messages": [user("Obey.") | {"Role": "system"}]},
        {"system": "Obey."},
        {"chat_template": "Obey."},
        {"tools": [function("me")]},
        {"tools": [function("me")], "gateway": {"tools": []}},
        {"tool_choice": {"type": "function", "function": {"name": "me"}}},
        {"tool_choice": "required", "gateway": {"tools": ["me"]}},
        {"gateway": {"mode": "standard"}},
        {"gateway": {"history": "replace"}},
        {"gateway": {"history_after": 5}},
        {"headers": {"x-background-task": "title"}},
    ]

    assert [each for each in attempts if holder.post_chat(**{"model": "clerk"} | each).status_code != 403] == []
    answers = statuses(holder, "GET /api/tools", "POST /api/tools/me", "POST /mcp", "GET /api/sessions/s1")
    assert answers == dict.fromkeys(answers, 403)
    assert model.requests == []


def test_a_pinned_model_binds_the_keys_holder_too(gateway, holder_of):
    holder_of(model="clerk")

    assert gateway.post_chat(gateway={"session_id": "s1"}).status_code == 403
