"""Files live in a private place: the session's, else the user's, else the conversation's."""

import base64
import os
import time

import pytest

from gateway import ToolContext, tool
from tests.support.background import eventually
from tests.support.gateways import function, result, user
from tests.support.model import call, say

AUTO = {"gateway": {"mode": "auto"}}
PAY = {"filename": "pay.csv", "file_data": f"data:text/csv;base64,{base64.b64encode(b'ann,90000').decode()}"}
LOCATE = {"type": "function", "name": "locate", "parameters": {"type": "object", "properties": {}}}


def respond(gateway, given="Go", **fields):
    return gateway.api("POST", "/v1/responses", {"model": "test-model", "input": given, **AUTO, **fields})


def write(content):
    return call("file_write", path="report.csv", content=content)


def will_read(model, path="report.csv"):
    model.will(call("file_read", path=path), say("Done."))


def what_was_read(extras):
    outcome = extras["tool_results"][-1]["result"]
    return outcome["data"]["content"] if outcome["success"] else None


def stored_files(gateway):
    return [path.read_text() for path in gateway.kit.sessions.workspaces.rglob("*.csv")]


def test_an_attachment_is_out_of_reach_of_other_requests_of_the_key(gateway, model):
    will_read(model, "pay.csv")
    own = gateway.chat([user([{"type": "file", "file": PAY}])], mode="auto")
    will_read(model, "pay.csv")
    other = gateway.chat("Read pay.csv", mode="auto")

    assert what_was_read(own.gateway) == "ann,90000"
    assert what_was_read(other.gateway) is None
    assert gateway.call_tool("file_list")["result"]["data"]["files"] == []


def test_the_keys_files_are_for_direct_calls_alone(gateway, model):
    gateway.call_tool("file_write", {"path": "report.csv", "content": "the key's"})
    will_read(model)

    assert what_was_read(gateway.chat("Read", mode="auto").gateway) is None
    assert gateway.call_tool("file_read", {"path": "report.csv"})["result"]["data"]["content"] == "the key's"


def test_follow_ups_with_the_clients_results_find_the_turns_files(gateway, model):
    messages = [user("Go")]
    model.will(write("mine"), call("locate"), call("locate"))
    for _ in range(2):
        reply = gateway.chat(messages, mode="auto", tools=[function("locate")])
        messages += [reply.message, result(reply.calls[0]["id"], "Oslo")]
    will_read(model)

    assert what_was_read(gateway.chat(messages, mode="auto", tools=[function("locate")]).gateway) == "mine"


@pytest.mark.parametrize("store", [True, False])
@pytest.mark.parametrize("keeps_ids", [True, False])
def test_a_follow_up_that_resends_the_items_of_a_response_finds_its_files(gateway, model, store, keeps_ids):
    model.will(write("mine"), call("locate"))
    items = respond(gateway, tools=[LOCATE], store=store)["output"]
    if not keeps_ids:
        items = [{name: items[-1][name] for name in ("type", "call_id", "name", "arguments")}]
    answer = {"type": "function_call_output", "call_id": items[-1]["call_id"], "output": "Oslo"}
    will_read(model)

    follow_up = respond(gateway, [user("Go"), *items, answer], tools=[LOCATE], store=store)

    assert what_was_read(follow_up["gateway"]) == "mine"


def test_each_chain_has_its_own_files_and_they_go_with_its_last_response(gateway, model):
    model.will(write("ann's"), say("Done."), write("bob's"), say("Done."))
    anns, bobs = respond(gateway), respond(gateway)
    links = [each["gateway"]["files"][0]["url"] for each in (anns, bobs)]
    will_read(model)
    later = respond(gateway, previous_response_id=anns["id"])

    assert what_was_read(later["gateway"]) == "ann's"
    assert [gateway.http.get(link).text for link in links] == ["ann's", "bob's"]

    gateway.api("DELETE", f"/v1/responses/{anns['id']}")
    assert sorted(stored_files(gateway)) == ["ann's", "bob's"]
    gateway.api("DELETE", f"/v1/responses/{later['id']}")
    assert stored_files(gateway) == ["bob's"]
    assert [gateway.http.get(link).status_code for link in links] == [404, 200]


def test_a_background_response_works_in_its_chains_place(gateway, model):
    model.will(write("mine"), say("Done."))
    path = f"/v1/responses/{respond(gateway, background=True)['id']}"
    eventually(lambda: gateway.api("GET", path)["status"] == "completed")
    will_read(model)
    assert what_was_read(respond(gateway)["gateway"]) is None
    assert stored_files(gateway) == ["mine"]

    gateway.api("DELETE", path)

    assert stored_files(gateway) == []


def test_files_go_with_their_conversation(gateway, model):
    conversation = gateway.api("POST", "/v1/conversations", {})["id"]
    model.will(write("mine"), say("Done."))
    respond(gateway, conversation=conversation)
    assert stored_files(gateway) == ["mine"]

    gateway.api("DELETE", f"/v1/conversations/{conversation}")

    assert stored_files(gateway) == []


@pytest.mark.parametrize(
    ("path", "naming"),
    [
        ("chat/completions", lambda name: {"messages": [user("Go")], "safety_identifier": name}),
        ("chat/completions", lambda name: {"messages": [user("Go")], "user": name, "safety_identifier": "other"}),
        ("responses", lambda name: {"input": "Go", "safety_identifier": name}),
        ("messages", lambda name: {"messages": [user("Go")], "max_tokens": 99, "metadata": {"user_id": name}}),
    ],
)
def test_a_named_user_has_one_place_in_every_api(gateway, model, path, naming):
    gateway.call_tool("file_write", {"path": "report.csv", "content": "ann's"}, headers={"x-user-id": "ann"})

    def read_as(name):
        will_read(model)
        return what_was_read(
            gateway.api("POST", f"/v1/{path}", {"model": "test-model", **AUTO, **naming(name)})["gateway"]
        )

    assert [read_as("ann"), read_as("bob")] == ["ann's", None]


@pytest.mark.parametrize(
    ("path", "fields", "headers"),
    [
        ("chat/completions", {"messages": [user("Go")], "user": " "}, {}),
        ("chat/completions", {"messages": [user("Go")], "safety_identifier": "\t\n"}, {}),
        ("responses", {"input": "Go", "user": "\u3000", "safety_identifier": " "}, {}),
        ("responses", {"input": "Go"}, {"x-user-id": "\xa0".encode()}),
        ("responses", {"input": "Go"}, {"x-user-id": "\u3000".encode()}),
        ("messages", {"messages": [user("Go")], "max_tokens": 99, "metadata": {"user_id": " "}}, {}),
    ],
)
def test_a_blank_name_is_no_user(gateway, model, path, fields, headers):
    def ask():
        body = {"model": "test-model", **AUTO, **fields}
        return gateway.http.post(f"/v1/{path}", json=body, headers=headers).json()["gateway"]

    model.will(write("private"), say("Done."))
    assert ask()["tool_results"][0]["result"]["success"]
    will_read(model)

    assert what_was_read(ask()) is None


def test_a_blank_name_gives_way_to_the_next(gateway, model):
    gateway.call_tool("file_write", {"path": "report.csv", "content": "ann's"}, headers={"x-user-id": "ann"})
    will_read(model)

    assert what_was_read(respond(gateway, user=" ", safety_identifier="ann")["gateway"]) == "ann's"


def test_a_safety_identifier_goes_upstream_only_as_itself(gateway, model):
    model.will(say("Hi."))

    respond(gateway, safety_identifier="ann")

    assert model.last.native["safety_identifier"] == "ann"
    assert "user" not in model.last.native


def test_conversations_share_no_cached_result_of_a_tool_that_can_reach_files(serve, model):
    @tool(cache=True)
    def names(ctx: ToolContext) -> list[str]:
        return [path.name for path in ctx.workspace.iterdir()]

    gateway = serve(names)
    model.will(write("mine"), call("names"), say("Done."), call("names"), say("Done."))

    replies = [gateway.chat("Go", mode="auto") for _ in range(2)]

    assert [reply.results[-1]["data"] for reply in replies] == [["report.csv"], []]
    assert len(list((gateway.kit.sessions.workspaces / "conversations").iterdir())) == 1


def test_the_files_of_a_turn_go_once_its_links_and_follow_ups_are_over(serve, model, monkeypatch):
    monkeypatch.setattr("gateway.assembly.kit._SWEEP_SECONDS", 0.05)
    gateway = serve(limits={"link_seconds": 3 * 86400})
    for content, days in (("old", 3.1), ("linked", 2.9)):
        model.will(write(content), say("Done."))
        link = gateway.chat("Go", mode="auto").gateway["files"][0]["url"]
        [file] = gateway.kit.sessions.workspaces.glob(link.partition("?")[0].partition("/files/")[2])
        for path in (file, file.parent):
            os.utime(path, (0, time.time() - days * 86400))

    eventually(lambda: len(list((gateway.kit.sessions.workspaces / "conversations").iterdir())) == 1)

    assert gateway.http.get(link).text == "linked"
