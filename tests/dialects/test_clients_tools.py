"""Tools that a client finds by searching, and those whose shape its vendor defines."""

import json

import pytest

from tests.support.gateways import assistant, user
from tests.support.model import call, say
from tests.support.wire import output_of, own_function, own_tool, respond, send_message

pytestmark = pytest.mark.slow

SEARCH = {"type": "tool_search", "execution": "client"}
STOCK = {"type": "namespace", "name": "mcp__stock", "description": "Stock.", "tools": [own_function("count")]}
PLAIN = {"model": "test-model"}


@pytest.mark.parametrize("chained", [False, True], ids=["resent", "chained"])
@pytest.mark.parametrize("name", ["agent", "test-model"])
def test_a_tool_that_the_clients_search_finds_is_offered_from_then_on(gateway, model, name, chained, streamed):
    model.will(call("tool_search", query="stock"), call("mcp__stock__count"), say("42."))
    tools = [SEARCH, own_function("hidden") | {"defer_loading": True}]
    sent = []
    responses = []

    def ask(item):
        sent.append(item)
        previous = {"previous_response_id": responses[-1]["id"]} if chained and responses else {}
        responses.append(
            respond(gateway, [item] if chained else sent, model=name, tools=tools, stream=streamed, **previous)
        )
        sent.extend(responses[-1]["output"])
        return sent[-1]

    search = ask(user("How many?"))
    count = ask({"type": "tool_search_output", "execution": "client", "call_id": search["call_id"], "tools": [STOCK]})
    ask(output_of(count, "42"))

    assert (search["type"], search["execution"], search["arguments"]) == (
        "tool_search_call",
        "client",
        {"query": "stock"},
    )
    assert (count["namespace"], count["name"]) == ("mcp__stock", "count")
    offered = [{"tool_search", "hidden", "mcp__stock__count"} & set(each.tool_names) for each in model.requests]
    assert offered == [{"tool_search"}, *[{"tool_search", "mcp__stock__count"}] * 2]
    assert model.last.texts[-3:] == ["These tools can now be called: mcp__stock__count", None, "42"]


PRINTED = [{"stdout": "a.txt", "stderr": "oops", "outcome": {"type": "exit", "exit_code": 2}}]
CHANGE = {"type": "update_file", "path": "a.txt", "diff": "@@\n-a\n+b\n"}


@pytest.mark.parametrize(
    ("kind", "field", "arguments", "result", "read"),
    [
        ("shell", "action", {"commands": ["ls"]}, {"output": PRINTED}, "a.txt\n[stderr]\noops\n[Exit code: 2]"),
        ("local_shell", "action", {"command": ["ls"], "env": {}}, {"output": "a.txt"}, "a.txt"),
        ("apply_patch", "operation", CHANGE, {"status": "completed"}, "The patch was applied."),
        ("apply_patch", "operation", CHANGE, {"status": "failed", "output": "Gone."}, "The call failed.\n\nGone."),
    ],
)
def test_a_tool_that_openai_defines_comes_back_as_its_own_item(gateway, model, kind, field, arguments, result, read):
    model.will(call(kind, arguments), say("Done."))
    asked = {"tools": [{"type": kind}], "store": False, **PLAIN}
    choice = "required" if kind == "local_shell" else {"type": kind}

    [item] = respond(gateway, "Go", stream=True, tool_choice=choice, **asked)["output"]
    named = {"id" if kind == "local_shell" else "call_id": item["call_id"]}
    respond(gateway, [user("Go"), item, {"type": f"{kind}_call_output", **named, **result}], **asked)

    assert (item["type"], item[field].items() >= arguments.items()) == (f"{kind}_call", True)
    assert model.requests[0]["tool_choice"] in ("required", {"type": "function", "function": {"name": kind}})
    [replayed] = model.last["messages"][1]["tool_calls"]
    assert (json.loads(replayed["function"]["arguments"]), model.last.texts[2]) == (arguments, read)


def test_a_shell_in_the_providers_container_is_not_the_clients_to_run(gateway, model):
    model.will(say("Yes."))

    response = respond(gateway, tools=[{"type": "shell", "environment": {"type": "container_auto"}}], **PLAIN)

    assert (model.last.tool_names, response["gateway"]["ignored"]) == ([], ["shell"])


@pytest.mark.parametrize("key", ["input", "patch"])
def test_a_custom_tools_input_is_its_one_string_under_any_name(gateway, model, key, streamed):
    model.will(call("edit", {key: "*** Begin\n"}))

    response = respond(gateway, tools=[{"type": "custom", "name": "edit"}], stream=streamed, **PLAIN)

    assert response["output"][0]["input"] == "*** Begin\n"


def test_a_configuration_update_changes_the_tools_and_the_effort(gateway, model):
    model.will(say("Yes."))
    change = {"add": [{"definition": own_function("new")}], "remove": [{"type": "function", "name": "old"}]}
    update = {"type": "configuration_update", "reasoning": {"effort": "high"}, "tools": change}
    tools = [own_function("old"), own_function("kept")]

    respond(gateway, [user("Go"), update], tools=tools, reasoning={"effort": "low"}, **PLAIN)

    assert (model.last.tool_names, model.last["reasoning_effort"]) == (["kept", "new"], "high")


def test_a_tool_reference_is_read_as_its_name_and_brings_the_tool(gateway, model):
    model.always(say("Yes."))
    tools = [own_tool("search"), *(own_tool(name) | {"defer_loading": True} for name in ("count", "other"))]
    found = [{"type": "tool_reference", "tool_name": "count"}]
    use = {"type": "tool_use", "id": "a", "name": "search", "input": {}}
    messages = [user("Go"), assistant([use]), user([{"type": "tool_result", "tool_use_id": "a", "content": found}])]
    providers_search = {"type": "tool_search_tool_regex_20251119", "name": "tool_search_tool_regex"}

    send_message(gateway, "Go", tools=tools, **PLAIN)
    send_message(gateway, "Go", tools=[*tools, providers_search], **PLAIN)
    send_message(gateway, messages, tools=tools, **PLAIN)

    assert [each.tool_names for each in model.requests] == [
        ["search"],
        ["search", "count", "other"],
        ["search", "count"],
    ]
    assert model.last.texts[-1] == "The tool count can now be called."


def test_a_system_message_adds_and_removes_tools_and_sets_the_effort(gateway, model):
    model.will(say("Yes."))
    changes = [
        {"type": "tool_addition", "tool": {"type": "tool_definition", "definition": own_tool("new")}},
        {"type": "tool_removal", "tool": {"type": "tool_reference", "name": "old"}},
    ]
    messages = [
        user("Go"),
        {"role": "system", "content": changes},
        {"role": "system", "output_config": {"effort": "low"}},
    ]

    send_message(gateway, messages, tools=[own_tool("old")], **PLAIN)

    assert (model.last.tool_names, model.last["reasoning_effort"], model.last.texts) == (["new"], "low", ["Go"])


def test_the_tools_that_anthropic_defines_are_offered_and_come_back(gateway, model):
    model.will(call("bash", command="ls"))
    kinds = {
        "bash": "bash_20250124",
        "memory": "memory_20250818",
        "str_replace_based_edit_tool": "text_editor_20250728",
    }

    message = send_message(gateway, tools=[{"type": kind, "name": name} for name, kind in kinds.items()], **PLAIN)

    assert model.last.tool_names == list(kinds)
    assert [(each["name"], each["input"]) for each in message["content"]] == [("bash", {"command": "ls"})]
