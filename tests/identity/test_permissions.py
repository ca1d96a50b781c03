"""A tool runs only if the key, the agent, the session and the request all allow it."""

import random
from fnmatch import fnmatchcase

import pytest

from gateway import ToolContext, tool
from tests.support.model import call, say

NAMES = ["read_a", "read_b", "write_a", "write_b"]
PATTERNS = [*NAMES, "read_*", "*_a"]


def recording(name, ran, **options):
    @tool(name=name, **options)
    async def run() -> str:
        ran.append(name)
        return name

    return run


def covers(patterns, name):
    return patterns is None or any(fnmatchcase(name, each) for each in patterns)


@pytest.mark.parametrize("level", ["key", "agent", "session", "request"])
@pytest.mark.parametrize("allowed", [["read_*"], []], ids=["some", "none"])
def test_each_level_hides_a_tool_and_refuses_it_if_it_is_called_all_the_same(serve, model, level, allowed):
    ran, lists = [], dict.fromkeys(["key", "agent", "session", "request"], NAMES) | {level: allowed}
    gateway = serve(
        *(recording(name, ran) for name in NAMES),
        keys=[{"name": "web", "key": "web-secret-for-tests", "tools": lists["key"]}],
        agents={"a": {"tools": lists["agent"]}},
    )
    gateway.create_session("s1", allowed_tools=lists["session"])
    model.will(call("write_a"), say("I cannot."))

    reply = gateway.chat("Go", model="a", session="s1", allow=lists["request"])

    assert model.requests[0].tool_names == (["read_a", "read_b"] if allowed else [])
    assert "not permitted" in reply.results[0]["error"]
    assert ran == []


def test_a_revocation_on_another_replica_holds_within_a_running_turn_even_for_a_cached_result(serve, model, redis_url):
    first, second = (serve(recording("stock", [], cache=True), redis_url=redis_url) for _ in range(2))

    def revoke_and_call(_):
        second.disallow("stock", session="s1")
        return call("stock")

    model.will(call("stock"), revoke_and_call, say("I cannot."))

    before, after = first.chat("Go", mode="auto", session="s1").results

    assert (before["data"], after["data"]) == ("stock", None)
    assert "not permitted" in after["error"]
    assert "stock" not in model.last.tool_names


def test_deleting_a_session_stops_its_running_turn(serve, model):
    ran = []
    gateway = serve(recording("refund", ran))
    gateway.create_session("s1", allowed_tools=["refund"])
    model.will(lambda _: gateway.api("DELETE", "/api/sessions/s1") and call("refund"))

    stopped = gateway.post_chat(gateway={"mode": "auto", "session_id": "s1"})

    assert (stopped.status_code, ran) == (410, [])


def test_the_user_is_the_sessions_then_the_headers_then_the_bodys(serve, model):
    @tool()
    def me(ctx: ToolContext) -> str | None:
        return ctx.user

    gateway = serve(me)
    gateway.create_session("anns", user="ann")
    model.will(*[call("me"), say("Done.")] * 4)
    header = {"headers": {"X-User-Id": "bob"}}
    asked = [{"session": "anns", "user": "cy", **header}, {"user": "cy", **header}, {"user": "cy"}, {}]

    assert [gateway.chat("Who?", mode="auto", **each).results[0]["data"] for each in asked] == [
        "ann",
        "bob",
        "cy",
        None,
    ]


def test_callers_share_no_cached_result_and_no_file(serve):
    ran = []
    gateway = serve(
        recording("stock", ran, cache=True), keys=[{"name": n, "key": f"{n}-secret-for-tests"} for n in ("a", "b")]
    )
    holders = [gateway.using(gateway.create_session(user="ann")["token"]) for _ in range(2)]
    callers = [(gateway, "ann"), (gateway, "bob"), (gateway, ""), (gateway.using("b-secret-for-tests"), "ann")]

    for client, name in [*callers, *((holder, "ann") for holder in holders)]:
        headers = {"x-user-id": name}
        assert [client.call_tool("stock", headers=headers)["metadata"]["cached"] for _ in range(2)] == [False, True]
        assert not client.call_tool("file_read", {"path": "mine"}, headers=headers)["result"]["success"]
        assert client.call_tool("file_write", {"path": "mine", "content": "x"}, headers=headers)["result"]["success"]


@pytest.mark.parametrize("seed", range(4))
def test_no_sequence_of_changes_lets_a_forbidden_tool_run(serve, model, seed):
    dice, ran = random.Random(seed), []

    def some():
        return None if dice.random() < 0.4 else dice.sample(PATTERNS, dice.randint(0, 4))

    of_key, of_agent = dice.sample(NAMES, 3), [None, ["read_*", "*_a"]][seed % 2]
    gateway = serve(
        *(recording(name, ran, cache=name.startswith("read")) for name in NAMES),
        keys=[{"name": "web", "key": "web-secret-for-tests", "tools": of_key}],
        agents={"a": {"tools": of_agent}},
        sessions={"store": "memory"},
    )
    allowed, denied = some(), set()
    holder = gateway.using(gateway.create_session("s1", allowed_tools=allowed)["token"])

    def change():
        nonlocal allowed, denied
        name, kind = dice.choice(PATTERNS), dice.choice(["allow", "allow", "disallow", "set"])
        if kind == "set":
            allowed = some()
            denied = set() if allowed is None else denied
            gateway.api("PUT", "/api/sessions/s1/tools", {"allowed_tools": allowed})
        elif kind == "allow":
            allowed, denied = None if allowed is None else [*allowed, name], denied - {name}
            gateway.api("PUT", f"/api/sessions/s1/tools/{name}")
        else:
            denied.add(name)
            gateway.disallow(name, session="s1")
        return call(NAMES[0]) + call(NAMES[1]) + call(NAMES[2]) + call(NAMES[3])

    def permitted(*limits):
        return [
            n for n in NAMES if all(covers(each, n) for each in (of_key, allowed, *limits)) and not covers(denied, n)
        ]

    for _ in range(25):
        client, asked = dice.choice([gateway, holder]), some()
        model.will(lambda _: change(), say("Done."))  # the change comes after the tools were offered
        ran.clear()
        results = client.chat("Go", model="a", session="s1", allow=asked).results
        assert [each["data"] for each in results if each["success"]] == permitted(of_agent, asked)
        assert set(ran) <= set(permitted(of_agent, asked))

        name = dice.choice(NAMES)
        direct = client.http.post(f"/api/tools/{name}", headers={"x-session-id": "s1"})
        assert direct.status_code == (200 if name in permitted() else 403)
