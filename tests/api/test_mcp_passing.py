"""All that a server offers passes through /mcp, whichever revision the client speaks and whichever the server."""

import asyncio
import base64
from contextlib import ExitStack
from functools import partial

import pytest
from mcp import MCPError, types

from gateway import Plugin, ToolError
from gateway.store.users import caller_home, digest_of
from tests.support.background import BackgroundLoop, eventually, until
from tests.support.mcp_clients import User, connected, modern, names, text
from tests.support.model import call, say
from tests.tools.mcp.lab import PNG
from tests.tools.mcp.showcase import APP, DETAILED, PAGE, WATCHED, Showcase

pytestmark = [pytest.mark.anyio, pytest.mark.slow]

TEXT = "test://static-text"
APPS = {"extensions": {"io.modelcontextprotocol/ui": {"mimeTypes": ["text/html;profile=mcp-app"]}}}
KEYS = [
    {"name": "ops", "key": "ops-secret-for-tests", "admin": True},
    {"name": "web", "key": "web-secret-for-tests", "tools": ["s__test_simple_*"]},
]


@pytest.fixture
def new_server():
    with ExitStack() as stack:
        loop = BackgroundLoop()
        stack.callback(loop.close)

        def start(**options):
            server = loop.run(Showcase(**options).__aenter__())
            stack.callback(lambda: loop.run(server.__aexit__()))
            return server

        yield start


@pytest.fixture(params=["auto", "legacy"], ids=["new client", "old client"])
def connect(request):
    return partial(connected, mode=request.param)


@pytest.fixture
def server(new_server):
    return new_server()


@pytest.fixture(params=[False, True], ids=["new server", "old server"])
def any_server(new_server, request):
    return new_server(legacy=request.param)


def of(server):
    return {"s": {"url": server.url}}


def as_json(model):
    return model.model_dump(mode="json", by_alias=True, exclude_none=True)


async def read(client, uri):
    [content] = (await client.read_resource(uri)).contents
    assert content.uri == uri
    return getattr(content, "text", None) or base64.b64decode(content.blob)


async def test_tools_resources_prompts_completion_and_progress_pass(any_server, serve, connect):
    progress = []

    async def on_progress(done, total, message):
        progress.append((done, total))

    async with connect(serve(mcp_servers=of(any_server))) as client:
        [listed] = [each for each in (await client.list_tools()).tools if each.name == "s__detailed"]
        assert as_json(listed) == DETAILED | {"name": "s__detailed", "description": "Shows detailed."}
        result = await client.call_tool("s__detailed")
        assert (text(result), result.structured_content, result.meta["trace"]) == ("It is one.", {"n": 1}, "t1")

        assert [each.uri for each in (await client.list_resources()).resources] == any_server.resources
        [template] = (await client.list_resource_templates()).resource_templates
        assert await read(client, TEXT) == f"{TEXT} of the showcase"
        assert await read(client, "test://static-binary") == PNG
        assert await read(client, template.uri_template.format(id=7)) == "test://template/7/data of the showcase"
        with pytest.raises(MCPError) as missing:
            await client.read_resource("test://nothing")
        assert missing.value.error.data == {"uri": "test://nothing"}

        prompts = (await client.list_prompts()).prompts
        assert [each.name for each in prompts] == [f"s__{name}" for name in any_server.prompts]
        picture, _ = (await client.get_prompt("s__test_prompt_with_image")).messages
        assert base64.b64decode(picture.content.data) == PNG

        for reference, subject in [
            (types.PromptReference(name="s__test_simple_prompt"), "test_simple_prompt"),
            (types.ResourceTemplateReference(uri=template.uri_template), template.uri_template),
        ]:
            completed = await client.complete(reference, {"name": "city", "value": "par"})
            assert completed.completion.values == ["paris", subject]

        await client.call_tool("s__test_tool_with_progress", progress_callback=on_progress)
        assert progress == [(0, 100), (50, 100), (100, 100)]


async def test_a_question_names_its_server_and_reaches_only_its_caller(any_server, serve, connect):
    gateway = serve(mcp_servers=of(any_server))
    ann, bob = User(name="Ann"), User("cancel")

    async with (
        connect(gateway, options=ann.options, x_user_id="ann") as anns,
        connect(gateway, options=bob.options, x_user_id="bob") as bobs,
        connect(gateway) as mute,
    ):
        await asyncio.gather(
            anns.call_tool("s__test_input_required_result_multi_round"), bobs.call_tool("s__open_page")
        )
        await mute.call_tool("s__test_streaming_elicitation")

    assert [each.message for each in ann.asked] == [
        "The MCP server s asks: What is your name?",
        "The MCP server s asks: What is your favorite color?",
    ]
    assert [each.url for each in bob.asked] == [PAGE]
    accepted = ("accept", {"name": "Ann"})
    assert sorted(any_server.answers, key=str) == [accepted, accepted, ("cancel", None), ("decline", None)]


async def test_any_replica_takes_the_answer_and_hooks_run_once(new_server, serve, connect, redis_url):
    seen = []

    class Watch(Plugin):
        def before_call(self, call):
            seen.append(call.name)

    server = new_server(legacy=True)
    replicas = [serve(Watch(), mcp_servers=of(server), redis_url=redis_url) for _ in range(2)]

    async with connect(*replicas, options=User(name="Ann").options) as client:
        result = await client.call_tool("s__test_input_required_result_multi_round")

    assert text(result) == "state-ok: ('accept', {'name': 'Ann'})"
    assert seen == ["s__test_input_required_result_multi_round"]


async def test_a_result_that_took_an_answer_is_not_cached(server, serve):
    gateway = serve(mcp_servers=of(server), tools={"s__test_elicitation": {"cache": True}})

    for name in ("Ann", "Bea"):
        async with connected(gateway, options=User(username=name).options) as client:
            assert name in text(await client.call_tool("s__test_elicitation"))


async def test_the_link_in_an_old_servers_refusal_is_for_the_user_alone(new_server, serve, connect):
    user = User()
    async with connect(serve(mcp_servers=of(new_server(legacy=True))), options=user.options) as client:
        result = await client.call_tool("s__needs_page")

    assert [each.url for each in user.asked] == [PAGE]
    assert result.is_error
    assert "Call again" in text(result)
    assert PAGE not in str(result)


async def test_a_new_client_hears_of_changes(any_server, serve):
    async with connected(serve(mcp_servers=of(any_server))) as client:
        wanted = {"tools_list_changed": True, "prompts_list_changed": True, "resource_subscriptions": [WATCHED]}
        async with client.listen(**wanted) as changes, asyncio.timeout(60):
            heard = []
            for name in ("test_trigger_tool_change", "test_trigger_prompt_change", "touch"):
                await client.call_tool(f"s__{name}")
                heard.append(await anext(changes))
        assert f"s__{any_server.names[-1]}" in await names(client)

    assert [type(each).__name__ for each in heard] == ["ToolsListChanged", "PromptsListChanged", "ResourceUpdated"]
    assert heard[-1].uri == WATCHED


@pytest.mark.filterwarnings("ignore:.*subscribe")
async def test_an_old_client_hears_of_changes(any_server, serve):
    heard = []

    async def hear(message):
        heard.append(message.method)

    gateway = serve(mcp_servers=of(any_server))
    async with connected(gateway, mode="legacy", options={"message_handler": hear}) as client:
        await client.subscribe_resource(WATCHED)
        await client.call_tool("s__touch")
        await until(lambda: heard)
        await client.unsubscribe_resource(WATCHED)
        await client.call_tool("s__touch")
        await client.call_tool("s__test_trigger_tool_change")
        await until(lambda: len(heard) > 1)
        await until(lambda: len(gateway.kit.gate) == 0)  # the stream is no turn

    assert heard == ["notifications/resources/updated", "notifications/tools/list_changed"]


async def test_a_resource_that_has_changed_is_not_read_from_the_cache(server, serve):
    options = {"s__read_resource": {"cache": True}, "s__touch": {"side_effects": False}}
    async with (
        connected(serve(mcp_servers=of(server), tools=options)) as client,
        client.listen(resource_subscriptions=[WATCHED]) as changes,
    ):
        await read(client, WATCHED)
        server.label = "today"
        await client.call_tool("s__touch")
        await anext(changes)

        assert await read(client, WATCHED) == f"{WATCHED} of today"


async def test_a_cancelled_call_leaves_no_question_open(any_server, serve):
    gateway = serve(mcp_servers=of(any_server))
    is_asked = asyncio.Event()

    async def never_answer(context, params):
        is_asked.set()
        await asyncio.Future()

    def open_questions():
        return gateway.run(gateway.kit.store.scan(caller_home(digest_of("default", None)), "mcp-question:"))

    async with connected(gateway, mode="legacy", options={"elicitation_callback": never_answer}) as client:
        calling = asyncio.create_task(client.call_tool("s__test_elicitation"))
        await is_asked.wait()
        assert open_questions()
        calling.cancel()
        await until(lambda: not open_questions(), 30)


async def test_only_uris_that_clash_are_changed_and_links_follow_them(new_server, serve):
    first, second = new_server(label="the first"), new_server(label="the second")
    first.resources.append("first://own")

    async with connected(serve(mcp_servers={"a": {"url": first.url}, "b": {"url": second.url}})) as client:
        uris = [each.uri for each in (await client.list_resources()).resources]
        assert len(set(uris)) == len(first.resources) + len(second.resources)
        assert await read(client, "first://own") == "first://own of the first"
        assert await read(client, f"toolway://a/{TEXT}") == f"{TEXT} of the first"
        [link] = (await client.call_tool("b__link")).content
        assert link.uri in uris
        assert await read(client, link.uri) == f"{TEXT} of the second"
        _, template = (await client.list_resource_templates()).resource_templates
        assert await read(client, template.uri_template.format(id=1)) == "test://template/1/data of the second"
        [tool] = [each for each in (await client.list_tools()).tools if each.name == "b__detailed"]
        assert await read(client, tool.meta["ui"]["resourceUri"]) == f"{APP} of the second"
        with pytest.raises(MCPError, match="not found"):
            await client.read_resource(TEXT)


async def test_resources_and_prompts_need_their_permission(server, serve):
    async with connected(serve(mcp_servers=of(server), keys=KEYS).using("web-secret-for-tests")) as client:
        assert (await client.list_resources()).resources == []
        assert (await client.list_resource_templates()).resource_templates == []
        assert [each.name for each in (await client.list_prompts()).prompts] == ["s__test_simple_prompt"]
        for refused in (
            client.read_resource(TEXT),
            client.read_resource(f"toolway://s/{TEXT}"),
            client.get_prompt("s__test_prompt_with_image"),
            client.complete(types.PromptReference(name="s__test_prompt_with_image"), {"name": "a", "value": ""}),
        ):
            with pytest.raises(MCPError, match=r"not found|Unknown prompt"):
                await refused
        async with client.listen(resource_subscriptions=[WATCHED]) as changes:
            assert not changes.honored.resource_subscriptions

    assert server.calls == []


async def test_a_read_passes_the_hooks_the_cache_and_the_audit_trail(server, serve):
    class Censor(Plugin):
        def before_call(self, call):
            if call.arguments["uri"] == APP:
                raise ToolError("Not that one.")

        def after_call(self, call, result):
            if call.arguments["uri"] == WATCHED:
                result.data = "Censored."
            return result

    gateway = serve(Censor(), mcp_servers=of(server), tools={"s__read_resource": {"cache": True}})

    async with connected(gateway) as client:
        assert [await read(client, TEXT) for _ in range(2)] == [f"{TEXT} of the showcase"] * 2
        assert await read(client, WATCHED) == "Censored."
        with pytest.raises(MCPError, match="Not that one"):
            await client.read_resource(APP)

    def reads():
        events = gateway.api("GET", "/api/audit")["events"]
        return sorted(each["arguments"]["uri"] for each in events if each.get("tool_name") == "s__read_resource")

    assert server.calls == [TEXT, WATCHED]
    eventually(lambda: reads() == [TEXT, TEXT, WATCHED, APP])


def test_a_model_lists_and_reads_resources(server, serve, model):
    model.will(call("s__read_resource"), call("s__read_resource", uri=TEXT), say("Read."))

    listed, content = serve(mcp_servers=of(server)).chat("Read it.", allow=["s__read_resource"]).results

    assert [each.get("uri") or each["uriTemplate"] for each in listed["data"]][-2:] == [
        APP,
        "test://template/{id}/data",
    ]
    assert content["data"] == f"{TEXT} of the showcase"


def test_a_tool_that_is_only_for_an_app_is_hidden_from_models(server, serve, model):
    gateway = serve(mcp_servers=of(server))
    model.will(call("s__redraw"), say("I cannot."))

    def listed(capabilities):
        tools = gateway.http.post("/mcp", **modern("tools/list", capabilities)).json()["result"]["tools"]
        return [each["name"] for each in tools]

    [refused] = gateway.chat("Redraw.", allow=["s__re*"]).results
    assert model.last.tool_names == ["s__read_resource"]
    assert "Unknown tool" in refused["error"]
    assert set(listed(APPS)) - set(listed({})) == {"s__redraw"}
    plain = gateway.http.post("/mcp", **modern("tools/call", {}, name="s__redraw"))
    wrapped = modern("tools/call", APPS, name="call_tool", arguments={"name": "s__redraw", "arguments": {}})
    by_search = gateway.http.post("/mcp?tool_search=true", **wrapped)
    assert [each.json()["error"]["message"] for each in (plain, by_search)] == ["Unknown tool: s__redraw"] * 2
    assert server.calls == []

    gateway.http.post("/mcp", **modern("tools/call", APPS, name="s__redraw"))
    assert server.calls == ["redraw"]


def test_in_a_turn_a_question_that_the_client_cannot_answer_is_declined(any_server, serve, model):
    model.will(call("s__test_elicitation"), say("No."))

    [result] = serve(mcp_servers=of(any_server)).chat("Go.", allow=["s__test_elicitation"]).results

    of_the_server, why = result["data"].split("\n\n")
    assert of_the_server == "state-ok: ('decline', None)"
    assert "The gateway declined it, and the user never saw it" in why
    assert why in model.last["messages"][-1]["content"]


def test_a_background_response_waits_for_the_answer(any_server, serve, model):
    gateway = serve(mcp_servers=of(any_server))
    model.will(call("s__test_input_required_result_multi_round"), say("Done."))
    body = {"model": "test-model", "input": "Go.", "background": True, "gateway": {"tools": ["s__test_input_*"]}}
    path = f"/v1/responses/{gateway.api('POST', '/v1/responses', body)['id']}"

    def waiting_for(words):
        waits = gateway.api("GET", path).get("gateway", {}).get("waiting_for") or []
        return [each for each in waits if words in each["message"]]

    [first] = eventually(lambda: waiting_for("name"))
    gateway.api("POST", f"/api/approvals/{first['id']}", {"approve": True, "content": {"name": "Ann"}})
    [second] = eventually(lambda: waiting_for("color"))
    gateway.api("POST", f"/api/approvals/{second['id']}", {"approve": False})
    eventually(lambda: gateway.api("GET", path)["status"] == "completed")

    assert (first["kind"], first["server"], list(first["requested_schema"]["properties"])) == ("input", "s", ["name"])
    assert any_server.answers == [("accept", {"name": "Ann"}), ("decline", None)]
    assert "never saw it" not in model.last["messages"][-1]["content"]
