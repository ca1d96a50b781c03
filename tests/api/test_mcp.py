import asyncio
import json
import threading
from functools import partial

import pytest
from mcp import MCPError

from gateway import Plugin, Tool, ToolContext, ToolError, tool
from tests.support.background import eventually
from tests.support.mcp_clients import ACCEPT, connected, names, rpc, text
from tests.support.model import call, say

pytestmark = pytest.mark.anyio

KEYS = [
    {"name": "ops", "key": "ops-secret-for-tests", "admin": True},
    {"name": "web", "key": "web-secret-for-tests", "tools": ["calc*"]},
]


@tool
def whoami(ctx: ToolContext) -> dict:
    """Who is calling."""
    return {"key": ctx.key, "user": ctx.user, "session": ctx.session_id, "context": ctx.context}


@tool(approval=True)
def refund(order: str) -> str:
    return f"Refunded {order}."


@pytest.fixture(params=["auto", pytest.param("legacy", marks=pytest.mark.slow)], ids=["2026", "2025"])
def connect(request):
    return partial(connected, mode=request.param)


async def test_the_tools_are_those_of_the_rest_route(gateway, connect):
    async with connect(gateway) as client:
        tools = (await client.list_tools()).tools

    described = [
        {"name": each.name, "description": each.description, "parameters": each.input_schema} for each in tools
    ]
    assert described == gateway.api("GET", "/api/tools")["tools"]
    read_only = {each.name: each.annotations.read_only_hint for each in tools}
    assert (read_only["calculator"], read_only["file_write"]) == (True, False)


async def test_a_schema_that_names_no_type_does_not_spoil_the_list(serve, connect):
    class Bare(Tool):
        name, parameters = "bare", {}

        def execute(self):
            return "Done."

    async with connect(serve(Bare())) as client:
        assert "bare" in await names(client)
        assert text(await client.call_tool("bare")) == "Done."


async def test_a_result_comes_as_text_and_an_object_as_structured_content_too(serve, connect):
    async with connect(serve(whoami), x_user_id="ann") as client:
        number = await client.call_tool("calculator", {"expression": "6*7"})
        caller = await client.call_tool("whoami")

    assert (text(number), number.structured_content, number.is_error) == ("42", None, False)
    assert caller.structured_content == {"key": "default", "user": "ann", "session": None, "context": None}
    assert json.loads(text(caller)) == caller.structured_content


async def test_the_format_and_tools_headers_apply(serve, connect):
    async with connect(serve(whoami), x_output_format="text", x_tools="whoami") as client:
        assert await names(client) == ["whoami"]
        assert text(await client.call_tool("whoami")).startswith("key: default\n")


async def test_a_long_result_is_cut_with_a_notice(serve, connect):
    gateway = serve(tool(name="long")(lambda: "a" * 5000), limits={"result_chars": 1000})

    async with connect(gateway) as client:
        shown = text(await client.call_tool("long"))

    assert len(shown) <= 1000
    assert "limits.result_chars" in shown


async def test_a_failure_is_an_error_result_and_an_unknown_tool_a_protocol_error(gateway, connect):
    async with connect(gateway) as client:
        failures = {
            "zero": await client.call_tool("calculator", {"expression": "1/0"}),
            "Invalid arguments": await client.call_tool("calculator", {"sum": "1"}),
        }
        with pytest.raises(MCPError, match="Unknown tool: nothing") as unknown:
            await client.call_tool("nothing")

    assert unknown.value.code == -32602
    for words, result in failures.items():
        assert result.is_error
        assert words in text(result)


async def test_a_key_sees_and_runs_only_its_own_tools(serve, connect):
    async with connect(serve(whoami, keys=KEYS).using("web-secret-for-tests")) as client:
        assert await names(client) == ["calculator"]
        refused = await client.call_tool("whoami")

    assert (refused.is_error, text(refused)) == (True, "The tool 'whoami' is not permitted.")


async def test_a_session_binds_its_calls_from_the_next_request_on_and_tapes_them(serve, connect):
    gateway = serve(whoami)
    gateway.create_session("s1", allowed_tools=["whoami", "calculator"], user="ann", context={"plan": "pro"})

    async with connect(gateway, x_session_id="s1") as client:
        caller = (await client.call_tool("whoami")).structured_content
        gateway.disallow("whoami", session="s1")

        assert await names(client) == ["calculator"]
        assert (await client.call_tool("whoami")).is_error

    assert caller == {"key": "default", "user": "ann", "session": "s1", "context": {"plan": "pro"}}
    assert [entry["call"]["tool_name"] for entry in gateway.entries("s1") if entry.get("call")] == ["whoami"]


async def test_a_token_acts_as_its_session(serve, connect):
    gateway = serve(whoami, keys=KEYS)
    token = gateway.create_session("s1", allowed_tools=["whoami"], user="ann")["token"]

    async with connect(gateway.using(token), x_user_id="bob") as client:
        assert await names(client) == ["whoami"]
        caller = (await client.call_tool("whoami")).structured_content

    assert (caller["user"], caller["session"]) == ("ann", "s1")


def test_a_caller_who_may_not_is_turned_away_before_any_message_is_read(serve):
    gateway = serve(keys=KEYS)
    token, pinned = gateway.create_session("s1")["token"], gateway.create_session("s2", model="agent")["token"]

    def status(key, **headers):
        return gateway.using(key).http.post("/mcp", json=rpc("tools/list"), headers=ACCEPT | headers).status_code

    assert [status(None), status("wrong"), status(token), status(pinned)] == [401, 401, 200, 403]
    assert status(token, **{"x-session-id": "s2"}) == 403


def test_with_no_keys_a_web_page_is_turned_away(gateway):
    def status(**headers):
        return gateway.http.post("/mcp", json=rpc("tools/list"), headers=ACCEPT | headers).status_code

    assert [status(), status(origin="https://page.test"), status(host="page.test")] == [200, 403, 403]


async def test_calls_pass_the_hooks_and_share_the_cache(serve, connect):
    runs = []

    @tool(cache=True)
    def stock(sku: str) -> int:
        runs.append(sku)
        return 3

    class Guard(Plugin):
        def before_call(self, call):
            if call.arguments["sku"] == "secret":
                raise ToolError("Not that one.")

    gateway = serve(stock, Guard())
    gateway.call_tool("stock", {"sku": "A1"})

    async with connect(gateway) as client:
        assert text(await client.call_tool("stock", {"sku": "A1"})) == "3"
        assert text(await client.call_tool("stock", {"sku": "secret"})) == "Not that one."

    assert runs == ["A1"]


async def test_any_replica_can_answer_any_request(serve, connect, redis_url):
    async with connect(serve(redis_url=redis_url), serve(redis_url=redis_url), x_session_id="s1") as client:
        await client.call_tool("file_write", {"path": "a.txt", "content": "hello"})
        reads = [await client.call_tool("file_read", {"path": "a.txt"}) for _ in range(2)]

    assert [each.structured_content["content"] for each in reads] == ["hello", "hello"]


async def test_a_call_waits_for_its_approval(serve, connect):
    gateway = serve(refund, limits={"keep_alive_seconds": 0.02})

    async with connect(gateway) as client:
        waiting = asyncio.create_task(client.call_tool("refund", {"order": "A1"}))
        [approval] = await asyncio.to_thread(eventually, gateway.approvals)
        gateway.approve(approval)

        assert text(await waiting) == "Refunded A1."


def test_a_long_wait_becomes_a_stream_that_is_kept_alive(serve):
    gateway = serve(refund, limits={"keep_alive_seconds": 0.05})
    message = rpc("tools/call", name="refund", arguments={"order": "A1"})

    with gateway.http.stream("POST", "/mcp", json=message, headers=ACCEPT) as response:
        lines = filter(None, response.iter_lines())
        assert next(lines).startswith(":")
        [approval] = eventually(gateway.approvals)
        gateway.approve(approval)
        *_, last = lines

    assert response.headers["content-type"].startswith("text/event-stream")
    assert json.loads(last.removeprefix("data: "))["result"]["content"][0]["text"] == "Refunded A1."


@pytest.mark.parametrize(("cancellable", "outcome"), [(True, "cancelled"), (False, "finished")])
def test_a_client_that_leaves_cancels_its_call_unless_the_tool_must_finish(serve, cancellable, outcome):
    seen, release = [], threading.Event()

    @tool(cancellable=cancellable)
    async def slow() -> None:
        seen.append("started")
        try:
            await asyncio.to_thread(release.wait, 60)
            seen.append("finished")
        except asyncio.CancelledError:
            seen.append("cancelled")
            raise

    gateway = serve(slow, limits={"keep_alive_seconds": 0.05})
    with gateway.http.stream("POST", "/mcp", json=rpc("tools/call", name="slow"), headers=ACCEPT):
        eventually(lambda: seen)
    if cancellable:
        eventually(lambda: len(seen) == 2)
    gateway.call_tool("current_time")
    release.set()

    eventually(lambda: len(gateway.kit.gate) == 0)
    assert seen == ["started", outcome]


@pytest.mark.parametrize(
    ("body", "status", "words"),
    [
        (b"{", 400, "error"),
        (b"[]", 400, "error"),
        (json.dumps(rpc("tools/call", name="calculator", arguments=[1])), 200, "-32602"),
        (json.dumps(rpc("resources/list")), 200, "-32601"),
        (json.dumps(rpc("tools/call", name="a" * 2000)), 413, "limits.body_bytes"),
    ],
    ids=["not JSON", "no message", "bad parameters", "unknown method", "too large"],
)
def test_a_bad_message_gets_an_error(serve, body, status, words):
    gateway = serve(limits={"body_bytes": 1000})

    response = gateway.http.post("/mcp", content=body, headers=ACCEPT | {"content-type": "application/json"})

    assert response.status_code == status
    assert words in response.text


def test_a_message_that_is_not_labelled_as_json_gets_the_usual_error(gateway):
    response = gateway.http.post("/mcp", content=b"{}", headers=ACCEPT)

    assert (response.status_code, response.json()["error"]["param"]) == (415, "Content-Type")


def test_a_client_with_no_session_has_no_stream_to_open_and_nothing_to_end(gateway):
    for method in ("GET", "DELETE"):
        assert gateway.http.request(method, "/mcp", headers=ACCEPT).status_code == 405


def test_one_gateway_can_use_the_tools_of_another(serve, model):
    inner = serve(keys=KEYS)
    outer = serve(
        mcp_servers={"hub": {"url": f"{inner.url}/mcp", "headers": {"Authorization": "Bearer web-secret-for-tests"}}}
    )
    model.will(call("hub__calculator", expression="6*7"), say("42"))

    reply = outer.chat("6 times 7?", allow=["hub__*"])

    assert model.last.tool_names == ["hub__calculator"]
    assert reply.results[0]["data"] == "42"


@pytest.mark.slow
def test_the_sdk_is_loaded_by_the_first_request_and_not_before(spawn, tmp_path):
    plugin = "import sys, gateway\n@gateway.tool\ndef loaded(): return 'mcp' in sys.modules"
    (tmp_path / "probe.py").write_text(plugin)
    gateway = spawn(plugins=["probe.py"])

    assert gateway.call_tool("loaded")["result"]["data"] is False
    answer = gateway.api("POST", "/mcp", rpc("tools/call", name="loaded"), headers=ACCEPT)
    assert answer["result"]["content"][0]["text"] == "true"


async def test_a_client_that_asks_for_search_finds_and_calls_only_permitted_tools(serve, connect):
    async with connect(serve(whoami, keys=KEYS).using("web-secret-for-tests"), query="?tool_search=true") as client:
        listed = (await client.list_tools()).tools
        hits = await client.call_tool("search_tools", {"query": "whoami, and arithmetic with a calculator"})
        answer = await client.call_tool("call_tool", {"name": "calculator", "arguments": {"expression": "6*7"}})
        forbidden = await client.call_tool("call_tool", {"name": "whoami", "arguments": {}})

    assert {each.name: each.annotations.read_only_hint for each in listed} == {"search_tools": True, "call_tool": False}
    [_, hit] = text(hits).splitlines()
    assert hit.startswith("- calculator: ")
    assert '"expression"' in hit
    assert text(answer) == "42"
    assert (forbidden.is_error, "not permitted" in text(forbidden)) == (True, True)


@pytest.mark.parametrize(
    ("name", "arguments", "problem"),
    [
        ("search_tools", {}, "query"),
        ("call_tool", {"arguments": {}}, "name"),
        ("call_tool", {"name": "calculator", "arguments": [1]}, "not a JSON object"),
    ],
)
async def test_a_bad_search_or_call_is_explained(gateway, connect, name, arguments, problem):
    async with connect(gateway, query="?tool_search=true") as client:
        result = await client.call_tool(name, arguments)

    assert result.is_error
    assert problem in text(result)


def test_an_agents_path_offers_its_tools_to_those_who_may_use_it(serve):
    keys = [*KEYS, {"name": "other", "key": "other-secret-for-tests", "models": ["test-model"]}]
    gateway = serve(whoami, keys=keys, agents={"support": {"tools": ["whoami"]}})

    def post(path, message, key=gateway.key):
        return gateway.using(key).http.post(path, json=message, headers=ACCEPT)

    assert [each["name"] for each in post("/mcp/support", rpc("tools/list")).json()["result"]["tools"]] == ["whoami"]
    assert "not permitted" in post("/mcp/support", rpc("tools/call", name="calculator")).text
    assert post("/mcp/support", rpc("tools/list"), "web-secret-for-tests").json()["result"]["tools"] == []
    assert post("/mcp/support", rpc("tools/list"), "other-secret-for-tests").status_code == 403
    assert post("/mcp/nobody", rpc("tools/list")).status_code == 404
    assert gateway.http.get("/.well-known/oauth-protected-resource/mcp").status_code == 404
