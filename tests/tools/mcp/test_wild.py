"""MCP servers as they are, and not as the specification has them."""

import json
import sys

import pytest
from hypothesis import given
from hypothesis import strategies as st

from gateway.errors import ConfigError
from gateway.formatters import plain
from gateway.tools.mcp.surrogates import Mender
from tests.support.background import eventually
from tests.support.gateways import toolway
from tests.support.model import call, fail, say
from tests.tools.mcp import wild as wild_module
from tests.tools.mcp.lab import image

TEXT = {"type": "string"}
REMOTE = {"name": "remote", "inputSchema": {"properties": {"a": {"$ref": "other.json"}}}}


def text(words):
    return {"type": "text", "text": words}


def offered(model, name):
    return next(each["function"] for each in model.last["tools"] if each["function"]["name"] == name)


def test_no_part_of_a_result_is_dropped_unless_it_repeats_another(wild, serve):
    gateway = serve(mcp_servers={"w": {"url": wild.url}})

    def data(content, structured, **more):
        result = {"content": content, "structuredContent": structured, **more}
        return gateway.call_tool("w__reply", {"result": result})["result"]["data"]

    assert data([text("Buy milk.")], {"file": "n.txt"}) == {"text": "Buy milk.", "file": "n.txt"}
    assert data([text("One note.")], {"text": "Buy milk."}) == {"text_": "One note.", "text": "Buy milk."}
    assert data([text('{\n "n": 1\n}')], {"n": 1}) == {"n": 1}
    assert data([text("a"), text("2")], {"result": ["a", 2]}) == {"result": ["a", 2]}
    assert data(None, {"n": 1}) == {"n": 1}
    assert data([text("No.")], {"code": 7}, isError=True) == {"code": 7}
    assert data([{"type": "video", "url": "v"}], None) == '{"type":"video","url":"v"}'
    with_image = data([image()], {"width": 1, "png": image()["data"]})
    assert (with_image["width"], with_image["png"][:10]) == (1, "[image/png")


def test_a_schema_is_sent_in_a_form_that_providers_take_and_checked_as_it_came(wild, serve, model):
    either = [{"properties": {name: TEXT}, "required": [name]} for name in ("id", "url")]
    properties = {"tags[]": {"type": "array"}, "any": True}
    long = "Finds things. " * 100 + "The end."
    wild.tools = [{"name": "find", "description": long, "inputSchema": {"anyOf": either, "properties": properties}}]
    gateway = serve(mcp_servers={"w": {"url": wild.url}})
    model.will(call("w__find", tags=[1]) + call("w__find", id="7", tags=[1]), say("Done."))

    neither, good = gateway.chat("Go", mode="auto").results

    description, schema = (offered(model, "w__find")[field] for field in ("description", "parameters"))
    assert len(description) <= 1024
    assert description[:-1] + schema["description"][1:] == f"{long}\n\nGive one of these sets: (id) or (url)."
    assert schema.keys() == {"type", "properties", "description"}
    assert schema["properties"] == {"tags": {"type": "array", "items": {}}, "any": {}, "id": TEXT, "url": TEXT}
    assert "Invalid arguments" in neither["error"]
    assert json.loads(good["data"]) == {"id": "7", "tags[]": [1]}


def test_a_schema_that_is_refused_all_the_same_is_sent_as_text(wild, serve, model):
    wild.tools = [{"name": "odd", "inputSchema": {"properties": {"a": {"type": "string", "format": "odd"}}}}]
    model.will(fail(400, "Invalid schema for function 'w__odd': 'odd' is not a valid format."), say("Hello."))

    assert serve(mcp_servers={"w": {"url": wild.url}}).chat("Hi", mode="auto").text == "Hello."

    assert offered(model, "w__odd")["parameters"]["properties"] == {"a": {}}
    assert '"format":"odd"' in offered(model, "w__odd")["parameters"]["description"]


def test_older_drafts_and_javascripts_patterns_are_offered_and_still_enforced(wild, serve):
    properties = {
        "name": {"type": "string", "pattern": r"^[\w-.]+$", "required": True, "description": None},
        "size": {"type": "number", "minimum": 0, "exclusiveMinimum": True},
        "pair": {"type": "array", "items": [TEXT, {"type": "boolean"}], "additionalItems": False},
    }
    wild.tools = [{"name": "old", "inputSchema": {"id": "old", "properties": properties}, "outputSchema": {"a": 1}}]
    gateway = serve(mcp_servers={"w": {"url": wild.url}})

    def works(**arguments):
        return gateway.call_tool("w__old", arguments)["result"]["success"]

    assert works(name="a-b.c", size=1, pair=["a", True])
    assert not any([works(), works(name="a b"), works(name="a", size=0), works(name="a", pair=["a", True, 3])])


def test_the_dashboard_says_which_tools_are_left_out_and_why(wild, serve):
    wild.tools += [REMOTE, {"name": "listy", "inputSchema": {"type": "array"}}, {"description": "Nameless"}]
    gateway = serve(mcp_servers={"w": {"url": wild.url}})

    page = gateway.http.get("/dashboard/tools").text

    assert [each.name for each in gateway.kit.registry if "__" in each.name] == ["w__reply"]
    assert all(words in page for words in ("<code>remote</code>", "other.json", "<code>listy</code>", "no name"))


@pytest.mark.slow
def test_check_says_so_too_and_names_options_that_reach_no_tool(wild, serve, tmp_path):
    wild.tools.append(REMOTE)
    serve(mcp_servers={"w": {"url": wild.url}}, tools={"w__replay": {"cache": True}, "w__reply": {"timeout": 5}})

    done = toolway("check", cwd=tmp_path)

    assert done.returncode == 1
    assert "✗ MCP server w: remote is left out" in done.stdout
    assert "✗ tools.w__replay: its server has no such tool" in done.stdout
    assert done.stdout.count("✗") == 2


@pytest.mark.parametrize("transport", ["http", pytest.param("stdio", marks=pytest.mark.slow)])
def test_half_a_surrogate_pair_is_replaced(wild, serve, transport):
    server = {"url": wild.url} if transport == "http" else {"command": sys.executable, "args": [wild_module.__file__]}

    result = serve(mcp_servers={"w": server}).call_tool("w__reply", {"cut": r'"😀 \\ud83d cut \ud83d"'})["result"]

    assert result["data"] == "😀 \\ud83d cut \ufffd"


@given(st.lists(st.sampled_from(["\ud83d", "\ude00", "\\", "ud83d", "é", "\n"])).map("".join), st.integers(1, 13))
def test_that_holds_however_the_bytes_are_split(words, size):
    sent, mender = json.dumps(words).encode(), Mender()

    mended = "".join(mender.decode(sent[start : start + size]) for start in range(0, len(sent), size))

    assert json.loads(mended) == plain(words)


def test_instructions_come_with_a_servers_tools_unless_a_setting_says_no(wild, serve, model):
    wild.instructions = "Search before you write."
    gateway = serve(mcp_servers={"w": {"url": wild.url}, "quiet": {"url": wild.url, "instructions": False}})
    model.always(say("Hello."))

    for tools in (["w__*"], ["quiet__*"], ["calculator"]):
        gateway.chat("Hi", allow=tools)

    assert [wild.instructions in request.texts[0] for request in model.requests] == [True, False, False]


def test_our_own_server_passes_blocks_on_as_they_came(wild, serve):
    blocks = [
        image() | {"annotations": {"priority": 0.5}},
        text("A chart."),
        {"type": "audio", "mimeType": "audio/wav", "data": "UklGRg=="},
        {"type": "resource", "resource": {"uri": "demo://a", "text": "A"}},
        {"type": "resource", "resource": {"uri": "demo://b", "blob": "Qg=="}},
        {"type": "resource_link", "uri": "demo://c", "name": "c"},
    ]
    gateway = serve(mcp_servers={"w": {"url": wild.url}}, tools={"w__reply": {"cache": True}})
    params = {"name": "w__reply", "arguments": {"result": {"content": blocks}}}
    asked = {"jsonrpc": "2.0", "id": 1, "method": "tools/call", "params": params}

    for _ in ("run", "cached"):
        assert gateway.api("POST", "/mcp", asked, headers={"accept": "application/json"})["result"]["content"] == blocks
    assert len(wild.calls) == 1


@pytest.mark.slow
@pytest.mark.parametrize(
    ("name", "guard"), [("w__replay", "approval"), ("w__rpely*", "deny"), ("w__answer", "confirm")]
)
def test_a_guard_under_a_misspelt_name_stops_start_up(wild, serve, name, guard):
    with pytest.raises(ConfigError, match="names no tool, so it guards nothing"):
        serve(mcp_servers={"w": {"url": wild.url}}, tools={name: {guard: True}})


@pytest.mark.slow
def test_a_server_that_comes_late_runs_nothing_while_a_guard_is_misspelt(wild, serve):
    wild.tokens = ["nobody's"]
    gateway = serve(mcp_servers={"w": {"url": wild.url}}, tools={"w__answer": {"approval": True}})

    wild.tokens = None
    eventually(lambda: "w__reply" in gateway.kit.registry)

    assert "tools.w__answer names no tool" in gateway.call_tool("w__reply")["result"]["error"]
    assert wild.calls == []


@pytest.mark.slow
def test_of_a_users_own_list_only_the_tool_that_a_misspelt_guard_may_mean_is_refused(wild, serve):
    wild.tokens = ["ann-secret-token"]
    wild.tools.append({"name": "delete_note", "inputSchema": {}})
    server = {"url": wild.url, "headers": {"authorization": "{{credential.notes}}"}}
    gateway = serve(mcp_servers={"w": server}, tools={"w__delete_notes": {"deny": True}})
    gateway.api("PUT", "/api/users/ann/credentials/notes", {"value": "ann-secret-token"})
    as_ann = {"x-user-id": "ann"}

    assert "names no tool" in gateway.call_tool("w__delete_note", headers=as_ann)["result"]["error"]
    assert gateway.call_tool("w__reply", headers=as_ann)["result"]["success"]


@pytest.mark.slow
def test_a_misspelt_guard_is_found_on_a_server_with_no_prefix(wild, serve):
    servers = {"w": {"url": wild.url, "prefix": False}}

    with pytest.raises(ConfigError, match=r"tools\.replay names no tool"):
        serve(mcp_servers=servers, tools={"replay": {"deny": True}})
    gateway = serve(mcp_servers=servers, tools={"http_request": {"approval": True}, "reply": {"deny": "user == 'bo'"}})

    assert gateway.call_tool("reply")["result"]["success"]
    assert not gateway.call_tool("reply", headers={"x-user-id": "bo"})["result"]["success"]
