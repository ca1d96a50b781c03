"""Auto mode: the client sees one ordinary completion, however many steps it took."""

import asyncio
import json
import threading

import jsonschema_rs
import pytest

from gateway import ToolContext, tool
from tests.support import needs
from tests.support.apis import every_api
from tests.support.gateways import function, payloads, system, user
from tests.support.model import call, say

api = every_api()

WITH_USAGE = {"stream_options": {"include_usage": True}}


def test_the_gateway_runs_the_call_and_the_client_gets_the_answer(gateway, model, streamed):
    model.will(call("calculator", expression="1234 * 5678"), say("It is 7006652."))

    reply = gateway.chat("What is 1234 * 5678?", model="agent", stream=streamed, **WITH_USAGE if streamed else {})

    assert (reply.text, reply.finish_reason, reply.calls) == ("It is 7006652.", "stop", [])
    assert reply.usage == {"prompt_tokens": 20, "completion_tokens": 10, "total_tokens": 30}
    [ran] = reply.gateway.pop("tool_results")
    assert reply.gateway == {"session_id": None, "steps": 2, "stop_reason": "answered", "files": [], "sources": []}
    about = {"tool_name", "cached", "format", "timestamp", "elapsed_ms", "prefetched", "age_seconds"}
    assert ran.pop("metadata").keys() == about
    assert ran == {
        "call_id": "call_1",
        "arguments": {"expression": "1234 * 5678"},
        "result": {"success": True, "data": 7006652, "error": None},
        "formatted": "7006652",
    }
    assert model.last["model"] == "test-model"
    assert model.last["messages"][-1] == {"role": "tool", "tool_call_id": "call_1", "content": "7006652"}


def test_a_stream_has_one_id_one_role_and_usage_only_when_asked(gateway, model):
    model.will(say("Let me see.") + call("calculator", expression="6*7"), say("It is 42."))

    reply = gateway.chat("6*7?", mode="auto", stream=True)

    assert reply.text == "Let me see.\n\nIt is 42."
    assert len({each["id"] for each in reply.chunks}) == 1
    assert sum("role" in each["choices"][0]["delta"] for each in reply.chunks) == 1
    assert (reply.usage, reply.events) == (None, [])


@pytest.mark.parametrize("own_tool", [False, True])
def test_replies_and_chunks_fit_openais_schemas(gateway, model, own_tool):
    schemas = json.loads(needs.shared("data/openai-chat.schema.json").read_text())
    section = "$defs" if "$defs" in schemas else "components/schemas"

    def check(name, value):
        jsonschema_rs.validate(schemas | {"$ref": f"#/{section}/{name}"}, value)

    ending = call("locate", city="Oslo") if own_tool else say("It is 42.")
    model.will(*[say("Hm.") + call("calculator", expression="6*7"), ending] * 2)
    asked = {"model": "agent", "tools": [function("locate", city="string")], "gateway": {"events": True}}

    check("CreateChatCompletionResponse", gateway.post_chat(**asked).json())
    chunks = list(payloads(gateway.post_chat(stream=True, **asked, **WITH_USAGE).text.splitlines()))
    for each in chunks:
        check("CreateChatCompletionStreamResponse", each)
    assert len(chunks) > 5
    with pytest.raises(jsonschema_rs.ValidationError):
        check("CreateChatCompletionStreamResponse", {"choices": []})


def test_text_streams_while_the_step_is_still_being_written(gateway, model):
    go_on = threading.Event()
    model.will(call("calculator", expression="1+1"), say("Two it is.").but(until=go_on))

    with gateway.open_stream(model="agent") as response:
        texts = (each["choices"][0]["delta"].get("content") for each in payloads(response.iter_lines()))
        assert next(filter(None, texts)) == "Two"
        go_on.set()
        assert "".join(filter(None, texts)) == " it is."


def test_events_report_each_call_and_result(gateway, model):
    model.will(call("calculator", expression="6*7"), say("42"))

    called, returned = gateway.chat("6*7?", model="agent", stream=True, headers={"X-Tool-Events": "true"}).events

    assert called == {
        "event": "tool_call",
        "call_id": "call_1",
        "tool_name": "calculator",
        "arguments": {"expression": "6*7"},
    }
    assert (returned["event"], returned["call_id"], returned["formatted"]) == ("tool_result", "call_1", "42")


def test_comments_keep_a_quiet_stream_alive(serve, model):
    go_on = threading.Event()

    @tool()
    def wait() -> bool:
        return go_on.wait(60)

    model.will(call("wait"), say("Done."))

    with serve(wait, limits={"keep_alive_seconds": 0.05}).open_stream(model="agent") as response:
        lines = response.iter_lines()
        assert next(lines) == ": keep-alive"
        go_on.set()
        assert list(filter(None, lines))[-1] == "data: [DONE]"


def test_a_steps_calls_run_at_once_and_their_results_keep_call_order(serve, model):
    second_ran = asyncio.Event()

    @tool()
    async def first() -> str:
        await second_ran.wait()
        return "one"

    @tool()
    async def second() -> str:
        second_ran.set()
        return "two"

    model.will(call("first") + call("second"), say("Done."))

    reply = serve(first, second).chat("Go", mode="auto", format="text")

    assert [each["data"] for each in reply.results] == model.last.texts[-2:] == ["one", "two"]


def test_parallel_tool_calls_false_runs_them_in_turn(serve, model):
    log = []

    @tool()
    async def work(name: str) -> None:
        log.append(f"start {name}")
        await asyncio.sleep(0.01)
        log.append(f"end {name}")

    model.will(call("work", name="a") + call("work", name="b"), say("Done."))

    serve(work).chat("Go", mode="auto", parallel_tool_calls=False)

    assert log == ["start a", "end a", "start b", "end b"]
    assert model.last["parallel_tool_calls"] is False


def test_the_last_step_may_not_call_tools(gateway, model, streamed):
    model.always(lambda request: call("calculator", expression=str(len(request["messages"]))))

    reply = gateway.chat("Count", mode="auto", max_steps=3, stream=streamed)

    assert [request.get("tool_choice") for request in model.requests] == [None, None, "none", None]
    assert model.last.tool_names == []
    assert (reply.gateway["steps"], reply.gateway["stop_reason"], len(reply.results)) == (3, "max_steps", 2)
    assert (reply.finish_reason, reply.calls) == ("stop", [])


def test_a_request_cannot_pass_its_agents_max_steps(serve, model):
    model.always(lambda request: call("calculator", expression=str(len(request["messages"]))))

    assert serve(agents={"brief": {"max_steps": 2}}).chat("Go", model="brief", max_steps=9).gateway["steps"] == 2


@pytest.mark.parametrize(
    ("asked", "complaint"),
    [
        (call("broken"), "RuntimeError: out of order"),
        (call("exits"), "SystemExit"),
        (call("hangs"), "timed out after 0.05 s"),
        (call("nonesuch"), "Unknown tool"),
        (call("current_time"), "not permitted"),
        (call("calculator", expr="1"), "expression"),
        (call("calculator", '{"expression": "1'), '{"expression": "1'),
    ],
)
def test_a_call_that_goes_wrong_gives_the_model_an_error_and_the_turn_goes_on(serve, model, asked, complaint):
    @tool()
    def broken() -> None:
        raise RuntimeError("out of order")

    @tool()
    async def exits() -> None:
        raise SystemExit(1)

    @tool(timeout=0.05)
    async def hangs() -> None:
        await asyncio.Event().wait()

    model.will(asked, say("Sorry."))

    reply = serve(broken, exits, hangs).chat("Go", allow=["broken", "exits", "hangs", "calc*"], format="text")

    assert reply.text == "Sorry."
    assert not reply.results[0]["success"]
    assert complaint in reply.results[0]["error"]
    assert complaint in model.last.texts[-1]


def test_calls_past_the_limit_get_an_error_result(serve, model):
    model.will(call("calculator", expression="1") + call("calculator", expression="2"), say("Done."))

    first, second = serve(limits={"calls_per_step": 1}).chat("Go", mode="auto").results

    assert first["data"] == 1
    assert "limits.calls_per_step" in second["error"]


def test_an_agent_brings_its_model_prompt_tools_and_sampling(serve, model):
    analyst = {
        "model": "big",
        "tools": ["file_*"],
        "system_prompt_extra": "Be brief.",
        "temperature": 0.1,
        "top_p": 0.5,
    }
    gateway = serve(agents={"analyst": analyst, "poet": {"system_prompt": "Rhyme."}})
    model.always(say("Yes."))

    gateway.chat([system("Use French."), user("Hi")], model="analyst", temperature=0.9)
    gateway.chat("Hi", model="poet")

    asked, poet = model.requests
    assert (asked["model"], asked["temperature"], asked["top_p"]) == ("big", 0.9, 0.5)
    assert asked.tool_names == ["file_read", "file_write", "file_list"]
    assert asked.texts[0].startswith("You are a helpful assistant.")
    assert asked.texts[0].endswith("\n\nBe brief.\n\nUse French.")
    assert poet.texts == ["Rhyme.", "Hi"]


def test_a_tool_sees_the_context_and_the_model_does_not(serve, model):
    @tool()
    def whoami(ctx: ToolContext) -> list:
        return [
            ctx.key,
            ctx.user,
            ctx.session_id,
            ctx.context["tenant"] == "t-771",
            ctx.call_id,
            ctx.workspace.is_dir(),
        ]

    model.will(call("whoami"), say("Done."))

    reply = serve(whoami).chat("Go", allow=["whoami"], session="s1", user="ann", context={"tenant": "t-771"})

    assert reply.results[0]["data"] == ["default", "ann", "s1", True, "call_1", True]
    assert model.last["tools"][0]["function"]["parameters"]["properties"] == {}
    assert b"t-771" not in model.last.raw


@pytest.mark.parametrize(
    ("config", "asked", "auto"),
    [
        ({}, {}, False),
        ({}, {"tools": [function("locate")]}, False),
        ({}, {"allow": []}, False),
        ({}, {"allow": ["calculator"]}, True),
        ({}, {"headers": {"X-Tool-Mode": "auto"}}, True),
        ({}, {"headers": {"X-Tools": "calculator, file_*"}}, True),
        ({}, {"model": "agent", "mode": "standard"}, False),
        ({"default_mode": "auto"}, {}, True),
        ({"default_mode": "auto", "keys": [{"name": "k", "key": "k-secret-for-tests", "mode": "standard"}]}, {}, False),
    ],
)
def test_how_the_mode_is_chosen(serve, model, config, asked, auto):
    model.will(say("Hello."))

    assert (serve(**config).chat("Hi", **asked).gateway is not None) == auto
