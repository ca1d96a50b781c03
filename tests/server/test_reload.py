"""What SIGHUP reloads, and what it says of the rest."""

import json
import re
import signal
from concurrent.futures import ThreadPoolExecutor

import pytest

from tests.support.background import eventually
from tests.support.gateways import write_config
from tests.support.mcp_clients import rpc
from tests.support.model import call, say
from tests.support.runs import ended, start
from tests.support.wire import post_response
from tests.tools.sites import serving

pytestmark = pytest.mark.slow

OPS = {"name": "ops", "key": "ops-secret-for-tests", "admin": True}
WEB = {"name": "web", "key": "web-secret-for-tests"}

REVOKE_WHILE_LOADING = """
import os, pathlib, signal
from gateway import tool

@tool()
def nothing() -> None: ...

pathlib.Path("toolway.yaml").write_text("keys: [{name: ops, key: ops-secret-for-tests}]")
os.kill(os.getpid(), signal.SIGHUP)
"""


def statuses(gateway, *keys):
    return [gateway.using(key).http.get("/api/tools").status_code for key in keys]


def test_keys_are_revoked_with_their_tokens_and_a_bad_file_opens_nothing(spawn, model, tmp_path):
    gateway = spawn(keys=[WEB, OPS])
    token = gateway.create_session("s1")["token"]

    def reload(**config):
        write_config(tmp_path, model, config)
        before = gateway.log.count("eloaded")
        gateway.process.send_signal(signal.SIGHUP)
        return eventually(lambda: gateway.log.count("eloaded") > before)

    reload(keys=[WEB | {"admn": True}])
    assert "keys[0].admn is not a known field" in gateway.log
    assert statuses(gateway, "web-secret-for-tests", token, "ops-secret-for-tests") == [200, 200, 200]

    reload(keys=[WEB | {"key": "abc"}])
    assert "the key named 'web' has fewer than 16 characters" in gateway.log
    assert statuses(gateway, WEB["key"], "abc") == [200, 401]

    reload(keys=[WEB | {"tools": ["file_write"]}, OPS])
    assert [each["name"] for each in gateway.using(token).api("GET", "/api/tools")["tools"]] == ["file_write"]

    model.will(lambda _: reload(keys=[OPS]) and call("file_write", path="late", content="x"))
    assert gateway.using(token).post_chat(model="agent").status_code == 401
    assert not list(tmp_path.rglob("late"))
    assert statuses(gateway, "web-secret-for-tests", token, "ops-secret-for-tests") == [401, 401, 200]

    reload(keys=[WEB | {"key": "new-secret-for-tests"}])
    assert statuses(gateway, "web-secret-for-tests", token, "new-secret-for-tests") == [401, 401, 200]
    assert gateway.using("new-secret-for-tests").entries("s1")

    reload()
    assert statuses(gateway, None, "none", "new-secret-for-tests") == [401, 401, 401]
    assert "-secret" not in gateway.log


def test_a_signal_during_start_up_is_not_lost(spawn, tmp_path):
    (tmp_path / "slow.py").write_text(REVOKE_WHILE_LOADING)

    gateway = spawn(keys=[WEB, OPS], plugins=["slow.py"])

    assert statuses(gateway, "web-secret-for-tests", "ops-secret-for-tests") == [401, 200]


def test_a_providers_new_key_is_used_while_a_running_turn_finishes(spawn, model, tmp_path):
    gateway = spawn()

    def rotate(_):
        write_config(tmp_path, model, {"upstream": {"api_key": "rotated-secret"}})
        gateway.process.send_signal(signal.SIGHUP)
        eventually(lambda: "Reloaded the keys, agents, upstreams" in gateway.log)
        return say("Before.")

    model.will(rotate, say("After."))

    assert [gateway.chat("Hi").text for _ in range(2)] == ["Before.", "After."]
    assert [each.headers["authorization"] for each in model.requests] == [
        "Bearer upstream-secret",
        "Bearer rotated-secret",
    ]


def hang_up(gateway, model, **config):
    """Write the configuration, send SIGHUP, and return what the log says of it."""
    write_config(gateway.folder, model, config)
    before = len(gateway.log)
    gateway.process.send_signal(signal.SIGHUP)
    eventually(lambda: "Reloaded the" in gateway.log[before:])
    return gateway.log[before:]


def test_an_approval_that_is_added_holds_for_the_next_call_of_a_running_turn(spawn, model, tmp_path):
    gateway = spawn(approvals={"timeout": 0.01})

    def guard_and_call(_):
        hang_up(gateway, model, approvals={"timeout": 0.01}, tools={"file_*": {"approval": True}})
        return call("file_write", path="unapproved", content="x")

    model.will(guard_and_call, say("I may not."))

    assert "was not approved" in gateway.chat("Write", model="agent").results[0]["error"]
    assert not list(tmp_path.rglob("unapproved"))
    assert "restart" not in gateway.log


@pytest.mark.parametrize(
    ("options", "error"),
    [
        ({"deny": "arguments.path == 'late'"}, "a rule denies it"),
        ({"enabled": False}, "is no longer offered"),
        ({"confirm": True}, "now needs the user's confirmation"),
    ],
)
def test_a_call_that_is_approved_after_a_reload_obeys_it(spawn, model, tmp_path, options, error):
    gateway = spawn(tools={"file_write": {"approval": True}})
    model.will(call("file_write", path="late", content="x"), say("I may not."))

    with ThreadPoolExecutor() as pool:
        reply = pool.submit(gateway.chat, "Write", model="agent")
        [approval] = eventually(gateway.approvals)
        hang_up(gateway, model, tools={"file_write": {"approval": True, **options}})
        gateway.approve(approval)

    assert not list(tmp_path.rglob("late"))
    assert error in reply.result().results[0]["error"]


GUARDED = {"tools": {"file_write": {"approval": True}}, "agents": {"clerk": {}}, "keys": [WEB, OPS]}


@pytest.mark.parametrize("background", [False, True])
@pytest.mark.parametrize(
    ("change", "said"),
    [
        ({"agents": {"clerk": {"tools": ["calculator"]}}}, "is not permitted"),
        ({"agents": {}}, "is not permitted|The agent 'clerk' has been removed"),
        ({"agents": {}, "keys": [WEB | {"mode": "auto"}, OPS]}, "is not permitted|The agent 'clerk' has been removed"),
        ({"keys": [WEB | {"models": ["agent"]}, OPS]}, "(not|no longer) permitted to use"),
        ({"keys": [WEB | {"user": "bob"}, OPS]}, "revoked"),
    ],
)
def test_a_call_that_has_waited_obeys_its_agent_and_its_key_as_they_are_now(
    spawn, model, tmp_path, change, said, background
):
    gateway = spawn(**GUARDED)
    desk = gateway.using(OPS["key"])
    model.will(call("file_write", path="late", content="x"))
    model.always(say("I may not."))

    with ThreadPoolExecutor() as pool:
        outcome = pool.submit(whole_response, gateway, model="clerk", background=background)
        [approval] = eventually(desk.approvals)
        hang_up(gateway, model, **GUARDED | change)
        desk.http.post(f"/api/approvals/{approval['id']}", json={"approve": True})  # its turn may have ended

    assert not list(tmp_path.rglob("late"))
    assert re.search(said, outcome.result())


def test_a_background_response_fails_once_its_key_no_longer_runs_tools(spawn, model):
    gateway = spawn(**GUARDED | {"keys": [WEB | {"mode": "auto"}, OPS]})
    desk = gateway.using(OPS["key"])
    model.will(call("file_write", path="late", content="x"))

    with ThreadPoolExecutor() as pool:
        outcome = pool.submit(whole_response, gateway, model="test-model", background=True)
        [approval] = eventually(desk.approvals)
        hang_up(gateway, model, **GUARDED)
        desk.approve(approval)

    assert "began in auto mode" in outcome.result()
    assert len(model.requests) == 1


def whole_response(gateway, model, background):
    """As text, once it has ended."""
    headers = {"x-user-id": "ann"}
    if background:
        return ended(gateway, start(gateway, "Write", model=model, extra_headers=headers)).to_json()
    return post_response(gateway, "Write", model=model, headers=headers).text


def test_an_mcp_call_that_has_waited_obeys_its_agent_as_it_is_now(spawn, model, tmp_path):
    gateway = spawn(**GUARDED)
    desk = gateway.using(OPS["key"])
    message = rpc("tools/call", name="file_write", arguments={"path": "late", "content": "x"})

    with ThreadPoolExecutor() as pool:
        reply = pool.submit(gateway.http.post, "/mcp/clerk", json=message)
        [approval] = eventually(desk.approvals)
        hang_up(gateway, model, **GUARDED | {"agents": {"clerk": {"tools": []}}})
        desk.approve(approval)

    assert not list(tmp_path.rglob("late"))
    assert "is not permitted" in reply.result().text


def test_a_call_that_has_waited_obeys_a_new_rule_for_untrusted_text(spawn, model, tmp_path):
    tools = {"calculator": {"untrusted": True}}
    gateway = spawn(tools=tools | {"file_write": {"after_untrusted": "approve"}})
    model.will(call("calculator", expression="1"), call("file_write", path="late", content="x"), say("I may not."))

    with ThreadPoolExecutor() as pool:
        reply = pool.submit(gateway.chat, "Write", model="agent")
        [approval] = eventually(gateway.approvals)
        hang_up(gateway, model, tools=tools | {"file_write": {"after_untrusted": "deny"}})
        gateway.approve(approval)

    assert not list(tmp_path.rglob("late"))
    assert "holds untrusted text" in reply.result().results[1]["error"]


def test_a_reload_gives_a_running_turn_no_tool_that_its_agent_began_without(spawn, model):
    gateway = spawn(agents={"clerk": {"tools": ["current_time"]}})

    def widen_and_call(_):
        hang_up(gateway, model, agents={"clerk": {}})
        return call("calculator", expression="1")

    model.will(widen_and_call, say("I may not."))

    assert "is not permitted" in gateway.chat("Add", model="clerk").results[0]["error"]


def test_agents_are_added_changed_and_removed(spawn, model):
    gateway = spawn(agents={"clerk": {"system_prompt": "Old."}, "gone": {}})
    model.always(say("Hello."))

    hang_up(gateway, model, agents={"clerk": {"system_prompt": "New.", "tools": ["calculator"]}, "poet": {}})
    gateway.chat("Hi", model="clerk")

    assert (model.last.texts[0].startswith("New."), model.last.tool_names) == (True, ["calculator"])
    assert {each.id for each in gateway.openai.models.list()} & {"agent", "poet", "gone"} == {"agent", "poet"}


COUNT_STARTS = """
from gateway import Tool

class Starts(Tool):
    name, description, parameters, count = "starts", "Counts.", {"type": "object", "properties": {}}, 0

    async def start(self):
        self.count += 1

    async def execute(self):
        return self.count
"""


def test_tools_are_switched_on_and_off_and_get_their_own_new_settings(spawn, model, tmp_path):
    (tmp_path / "starts.py").write_text(COUNT_STARTS)
    gateway = spawn(plugins=["starts.py"], tools={"starts": {"enabled": False}})

    def reload(**tools):
        hang_up(gateway, model, plugins=["starts.py"], tools=tools)
        return {each["name"] for each in gateway.api("GET", "/api/tools")["tools"]}

    with serving() as site:
        page = {"url": site.page("/", "Hello.")}
        names = reload(calculator={"enabled": False}, http_request={"allow_hosts": [site.host], "cache": True})
        assert names & {"calculator", "starts", "http_request"} == {"starts", "http_request"}
        assert gateway.call_tool("http_request", page)["result"]["success"]

        reload(starts={"enabled": False}, http_request={"allow_hosts": ["other.test"], "cache": True})
        assert not gateway.call_tool("http_request", page)["result"]["success"]

    assert reload() & {"calculator", "starts", "http_request"} == {"calculator", "starts"}
    assert gateway.call_tool("starts")["result"]["data"] == 1


@pytest.mark.parametrize("name", ["starts", "st*"])
def test_a_plugin_that_is_taken_out_keeps_its_rules_for_as_long_as_it_runs(spawn, model, tmp_path, name):
    (tmp_path / "starts.py").write_text(COUNT_STARTS)
    for_all = {"*": {"deny": False}}
    gateway = spawn(plugins=["starts.py"], tools=for_all | {name: {"deny": True}})

    for _ in range(2):
        assert f"stay as they were: tools.{name} is taken out" in hang_up(gateway, model, tools=for_all)
        assert "a rule denies it" in gateway.call_tool("starts")["result"]["error"]

    assert "restart" not in hang_up(gateway, model, plugins=["starts.py"])
    assert gateway.call_tool("starts")["result"]["success"]


def test_a_source_that_waits_for_a_restart_holds_up_no_other_tools_change(spawn, model, tmp_path):
    (tmp_path / "starts.py").write_text(COUNT_STARTS)
    gateway = spawn(plugins=["starts.py"], tools={"web_search": {"enabled": True}, "starts": {"deny": True}})

    hang_up(gateway, model, tools={"starts": {"deny": True}})
    assert "web_search" not in gateway.http.get("/api/tools").text

    hang_up(gateway, model, plugins=["starts.py"], mcp_servers={"git": {"command": "x"}})
    assert gateway.call_tool("starts")["result"]["success"]


@pytest.mark.parametrize(
    ("fault", "complaint"),
    [
        ({"calculater": {"approval": True}}, "tools.calculater names no tool"),
        ({"shop__refnd": {"approval": True}}, "Did you mean shop__refund?"),
    ],
)
def test_a_fault_in_the_tools_leaves_them_as_they_were_and_revokes_all_the_same(
    spawn, model, tmp_path, fault, complaint
):
    document = {"openapi": "3.1.0", "paths": {"/refund": {"post": {"operationId": "refund"}}}}
    (tmp_path / "shop.json").write_text(json.dumps(document))
    shop = {"shop": {"spec": "shop.json", "base_url": model.url}}
    gateway = spawn(keys=[OPS, WEB], openapi=shop, tools={"calculator": {"enabled": False}})

    said = hang_up(gateway, model, keys=[OPS], openapi=shop, tools=fault)

    assert complaint in said
    assert complaint in gateway.http.get("/dashboard").text
    assert gateway.http.post("/api/tools/calculator").status_code == 404
    assert statuses(gateway, WEB["key"]) == [401]


def test_any_other_change_is_named_as_needing_a_restart_until_it_is_undone(spawn, model):
    gateway = spawn(keys=[OPS])
    others = {"secret_key": "a-new-secret-key", "limits": {"tool_seconds": 5}, "mcp_servers": {"git": {"command": "x"}}}
    named = "These changes need a restart: secret_key, mcp_servers.git, limits.tool_seconds"

    assert named in hang_up(gateway, model, keys=[OPS], **others)
    assert named in gateway.http.get("/dashboard/keys").text
    assert "restart" not in gateway.using(None).http.get("/dashboard").text
    assert "a-new-secret-key" not in gateway.log

    assert "restart" not in hang_up(gateway, model, keys=[OPS])
    assert "need a restart" not in gateway.http.get("/dashboard/keys").text
