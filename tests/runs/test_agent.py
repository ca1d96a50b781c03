"""The library: the gateway inside a program."""

import asyncio
import re
import subprocess
import sys
import threading
from contextlib import aclosing, asynccontextmanager
from importlib.resources import files

import httpx
import pytest
import uvicorn
from starlette.applications import Starlette

import gateway
from gateway import AgentResult, Config, GatewayError, MemoryStore, Plugin, ToolContext, tool
from gateway.events import ApprovalRequired, Output, ToolCalled
from tests.support.apis import every_api
from tests.support.background import eventually
from tests.support.gateways import system, user, write_config
from tests.support.model import call, fail, say
from tests.support.stores import written

api = every_api()

pytestmark = pytest.mark.anyio


@tool(cache=True)
async def stock(sku: str) -> dict[str, int]:
    """Units in stock."""
    return {sku: 3}


@tool(approval=True)
async def whoami(ctx: ToolContext) -> list:
    """Who is calling."""
    return [ctx.user, ctx.context]


class Audit(Plugin):
    def __init__(self):
        self.seen = []

    async def before_call(self, call):
        self.seen.append((call.name, call.arguments))


class OwnStore(MemoryStore):
    def __init__(self):
        super().__init__()
        self.log = []

    async def open(self):
        self.log.append("open")

    async def commit(self, *changes):
        if entries := written(changes, "entry"):
            self.log.append(len(entries))
        return await super().commit(*changes)

    async def close(self):
        self.log.append("close")


@pytest.fixture
def config(model, tmp_path):
    return Config.from_env(write_config(tmp_path, model, {}), environ={})


@pytest.fixture
async def kit(config):
    async with await gateway.build(config, tools=[stock, whoami]) as kit:
        yield kit


def endless():
    return say("Once upon a time").but(until=threading.Event())


async def test_a_task_runs_with_the_programs_own_tools_plugins_and_store(model, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    monkeypatch.setenv("LLM_BASE_URL", model.url)
    monkeypatch.setenv("LLM_MODEL", "test-model")
    model.will(say("Let me look.") + call("stock", sku="A1"), say("Yes, 3."))
    audit, my_store = Audit(), OwnStore()

    async with await gateway.build(Config.from_env(), tools=[stock], plugins=[audit], store=my_store) as kit:
        result = await kit.agent.run("Is A1 in stock?", session_id="default", max_steps=5, allowed_tools=["stock"])
        assert (kit.store, list(kit.plugins), "stock" in kit.registry) == (my_store, [audit], True)

    summary = result.output, result.steps, result.prompt_tokens, result.completion_tokens, result.used_tools
    assert summary == ("Yes, 3.", 2, 20, 10, ["stock"])
    assert result.message["content"] == "Let me look.\n\nYes, 3."
    assert model.last.tool_names == ["stock"]
    assert audit.seen == [("stock", {"sku": "A1"})]
    assert my_store.log == ["open", 3, 1, "close"]
    assert not list(tmp_path.rglob("*.db"))


async def test_a_session_that_pins_a_model_need_not_be_told_it_again(kit, model):
    model.will(say("Hello"))
    await kit.sessions.create_session("s", model="other-model")

    await kit.agent.run("Hi", session_id="s")

    assert model.last["model"] == "other-model"


async def test_a_session_remembers_and_history_after_forgets(kit, model):
    model.always(say("Noted."))
    await kit.agent.run("One", session_id="s")
    mark = (await (await kit.sessions.get_session("s")).entries())[-1].id
    await kit.agent.run("Two", session_id="s")
    await kit.agent.run("Three", session_id="s", history_after=mark)

    assert model.requests[1].texts[1:] == ["One", "Noted.", "Two"]
    assert model.last.texts[1:] == ["Two", "Noted.", "Three"]


async def test_messages_and_parameters_reach_the_model(kit, model):
    model.will(say("Oui."))

    await kit.agent.run([system("In French."), user("Yes?")], model="other", allowed_tools=[], params={"top_p": 0.5})

    assert (model.last["model"], model.last["top_p"], model.last.tool_names) == ("other", 0.5, [])
    assert model.last.texts == ["In French.", "Yes?"]


async def test_a_stream_yields_each_step_and_its_reader_can_approve(kit, model):
    model.will(say("Checking.") + call("whoami"), say("You are Ann."))
    events = []

    async for event in kit.agent.stream("Who am I?", user="ann", context={"plan": "gold"}):
        events.append(event)
        if isinstance(event, ApprovalRequired):
            await kit.approvals.decide(event.approval.id, True)

    kinds = [event.kind for event in events if not isinstance(event, Output)]
    assert kinds == ["tool_call", "approval_required", "tool_result", "finished"]
    result = AgentResult.of(events)
    assert (result.output, result.tool_results[0].result.data) == ("You are Ann.", ["ann", {"plan": "gold"}])
    assert b"gold" not in model.requests[0].raw


async def leave_by_closing(kit):
    async with aclosing(kit.agent.stream("Tell", session_id="s")) as events:
        await anext(events)


async def leave_by_break(kit):
    async for _ in kit.agent.stream("Tell", session_id="s"):
        break


async def leave_by_cancelling(kit):
    with pytest.raises(TimeoutError):  # noqa: PT012
        async with asyncio.timeout(None) as limit, aclosing(kit.agent.stream("Tell", session_id="s")) as events:
            async for _ in events:
                limit.reschedule(0)


@pytest.mark.parametrize("leave", [leave_by_closing, leave_by_break, leave_by_cancelling])
async def test_leaving_a_stream_stops_the_model_and_frees_the_session(kit, model, leave):
    model.will(endless(), say("Here."))

    await leave(kit)

    assert (await kit.agent.run("Still there?", session_id="s")).output == "Here."
    assert await asyncio.to_thread(eventually, lambda: model.requests[0].abandoned)


async def test_a_stream_that_is_kept_but_not_read_does_not_lock_its_session(kit, model):
    model.will(say("A long story."), say("Here."))
    kept = kit.agent.stream("Tell", session_id="s")
    await anext(kept)

    assert (await kit.agent.run("Still there?", session_id="s")).output == "Here."
    await kept.aclose()


async def test_closing_a_stream_withdraws_its_approval(kit, model):
    model.will(call("whoami"))

    async with aclosing(kit.agent.stream("Who am I?")) as events:
        assert [type(await anext(events)) for _ in range(2)] == [ToolCalled, ApprovalRequired]

    assert await kit.approvals.pending() == []


async def test_closing_the_kit_ends_its_turns_and_refuses_more(config, model):
    model.will(endless())
    async with await gateway.build(config) as kit:
        events = kit.agent.stream("Tell", session_id="s")
        await anext(events)

    with pytest.raises(GatewayError, match="shutting down"):
        _ = [event async for event in events]
    with pytest.raises(GatewayError, match="shutting down"):
        await kit.agent.run("Hi")


async def test_a_failed_turn_raises_what_the_api_would_send(kit, model):
    model.will(fail(401, "Bad key."))

    with pytest.raises(GatewayError, match="answered 401: Bad key"):
        await kit.agent.run("Hi")
    with pytest.raises(GatewayError, match="no such tool"):
        await kit.agent.run("Hi", allowed_tools=["stok"])
    with pytest.raises(GatewayError, match="max_steps"):
        await kit.agent.run("Hi", max_steps=0)
    with pytest.raises(TypeError, match="no option 'session'"):
        kit.agent.stream("Hi", session="s")


async def test_the_app_works_under_a_prefix_in_another_app(config, model):
    @asynccontextmanager
    async def lifespan(app):
        async with await gateway.build(config, tools=[stock]) as kit:
            app.mount("/ai", kit.app)
            yield

    model.will(call("stock", sku="A1"), say("Yes, 3."))
    server = uvicorn.Server(uvicorn.Config(Starlette(lifespan=lifespan), port=0, log_config=None, ws="none"))
    serving = asyncio.create_task(server.serve())
    await asyncio.to_thread(eventually, lambda: server.started)
    url = f"http://127.0.0.1:{server.servers[0].sockets[0].getsockname()[1]}/ai"
    try:
        async with httpx.AsyncClient(base_url=url, trust_env=False, timeout=120) as client:
            body = {"model": "agent", "messages": [user("Is A1 in stock?")], "stream": True}
            reply = await client.post("/v1/chat/completions", json=body)
            await client.put("/api/sessions/s/files/a b.txt", content=b"tapir")
            file = await client.get("/api/sessions/s/files/a b.txt")
            pages = [await client.get(path, follow_redirects=True) for path in ("/health", "/docs", "/dashboard")]
    finally:
        server.should_exit = True
        await serving

    assert '"tool_name":"stock"' in reply.text
    assert reply.text.endswith("data: [DONE]\n\n")
    assert file.content == b"tapir"
    for page in pages:
        assert page.status_code == 200, page.url
        assert [link for link in re.findall(r'(?:href|src|action)="(/[^"]*)', page.text) if link[:4] != "/ai/"] == []


def test_every_public_name_exists_and_is_typed():
    assert all(getattr(gateway, name) for name in gateway.__all__)
    assert all((files(package) / "py.typed").is_file() for package in ("gateway", "retrieval"))


def test_importing_the_package_leaves_the_server_unloaded():
    program = "import sys; from gateway import tool; print({'aiohttp', 'litestar', 'rich'} & set(sys.modules))"

    assert subprocess.check_output([sys.executable, "-c", program], text=True) == "set()\n"


async def test_build_takes_the_path_of_a_configuration(model, tmp_path):
    model.will(say("Hello."))

    async with await gateway.build(write_config(tmp_path, model, {})) as kit:
        assert (await kit.agent.run("Hi")).output == "Hello."
