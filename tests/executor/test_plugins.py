import asyncio
import json

import pytest

from gateway import ConfigError, Plugin, ToolError, ToolResult, tool
from tests.support.model import call, say


@pytest.fixture
def runs():
    return []


@pytest.fixture
def echo(runs):
    @tool
    def echo(text: str) -> dict:
        runs.append(text)
        return {"text": text}

    return echo


def plugin(**members):
    return type(
        "Sample", (Plugin,), {name: staticmethod(each) if callable(each) else each for name, each in members.items()}
    )()


def throw(error):
    raise error


class Noted(Plugin):
    def __init__(self, name, notes, fails=None):
        self.name, self.notes, self.fails = name, notes, fails

    async def start(self):
        self.note("start")

    def close(self):
        self.note("close")

    def note(self, what):
        self.notes.append(f"{what} {self.name}")
        if what == self.fails:
            raise OSError("no database")


def test_plugins_start_in_order_and_close_in_reverse_even_if_one_fails_to_close(serve):
    notes = []

    serve(Noted("a", notes), Noted("b", notes, fails="close"), Noted("c", notes)).stop()

    assert notes == ["start a", "start b", "start c", "close c", "close b", "close a"]


def test_when_one_fails_to_start_those_before_it_are_closed_in_reverse(serve):
    notes = []

    with pytest.raises(ConfigError, match=r"plugin c failed to start.*no database"):
        serve(Noted("a", notes), Noted("b", notes), Noted("c", notes, fails="start"), Noted("d", notes))

    assert notes == ["start a", "start b", "start c", "close b", "close a"]


def test_a_plugin_that_cannot_give_its_tools_is_named_and_closed(serve):
    notes = []
    broken = Noted("a", notes)
    broken.tools = lambda: throw(KeyError("table"))

    with pytest.raises(ConfigError, match=r"plugin a failed to start.*table"):
        serve(broken)

    assert notes == ["start a", "close a"]


def test_fragments_join_the_system_prompt_in_auto_mode_only(serve, model):
    gateway = serve(plugin(prompt="Prices are in euros."), plugin(prompt="Be brief."))
    model.always(say("Hello."))

    gateway.chat("Hi", mode="auto")
    gateway.chat("Hi")

    auto, standard = model.requests
    assert (auto.roles, auto.texts[0]) == (["system", "user"], "Prices are in euros.\n\nBe brief.")
    assert standard.roles == ["user"]


def test_before_hooks_change_the_arguments_in_order_and_the_report_keeps_the_models_own(serve, model, echo, runs):
    async def exclaim(call):
        call.arguments["text"] += "!"

    gateway = serve(
        echo, plugin(before_call=lambda call: {"text": call.arguments["text"] * 2}), plugin(before_call=exclaim)
    )
    model.will(call("echo", text="ho"), say("Done."))

    reply = gateway.chat("Go", mode="auto")

    assert runs == ["hoho!"]
    assert reply.gateway["tool_results"][0]["arguments"] == {"text": "ho"}


def test_what_a_hook_returns_is_validated(serve, echo, runs):
    gateway = serve(echo, plugin(before_call=lambda call: {"other": 1}))

    assert "Invalid arguments" in gateway.call_tool("echo", {"text": "a"})["result"]["error"]
    assert runs == []


async def hang(_call):
    await asyncio.Event().wait()


async def leave(_call):
    raise SystemExit(1)


@pytest.mark.parametrize(
    ("hook", "error"),
    [
        (lambda call: throw(ToolError("Ask a manager.")), "Ask a manager."),
        (lambda call: call.context["role"], "The plugin Sample refused the call: 'NoneType' object is not"),
        (lambda call: False, "The plugin Sample refused the call."),
        (hang, "The plugin Sample refused the call: it took more than 0.5 s (limits.tool_seconds)"),
        (leave, "The plugin Sample refused the call"),
    ],
    ids=["refuses", "has a bug", "returns False", "hangs", "exits"],
)
def test_a_before_hook_that_does_not_pass_the_call_refuses_it(serve, model, echo, runs, hook, error):
    gateway = serve(echo, plugin(before_call=hook), limits={"tool_seconds": 0.5} if hook is hang else {})
    model.will(call("echo", text="a"), say("I may not."))

    assert gateway.chat("Go", mode="auto").text == "I may not."
    assert json.loads(model.last.texts[-1])["error"].startswith(error)
    assert runs == []


def test_an_async_hook_behind_a_plain_decorator_is_awaited(serve, echo, runs):
    async def refuse(_call):
        raise ToolError("No.")

    gateway = serve(echo, plugin(before_call=lambda call: refuse(call)))

    assert (gateway.call_tool("echo", {"text": "a"})["result"]["error"], runs) == ("No.", [])


def test_hooks_see_the_context_and_the_model_does_not(serve, model, echo):
    seen = []
    watcher = plugin(
        before_call=lambda call: seen.append((call.name, call.context, call.ctx.user)),
        after_call=lambda call, result: seen.append((call.context, result.data)),
    )
    model.will(call("echo", text="a"), say("Done."))

    serve(echo, watcher).chat("Go", mode="auto", context={"tenant": "t-42"}, user="ann")

    assert seen == [("echo", {"tenant": "t-42"}, "ann"), ({"tenant": "t-42"}, {"text": "a"})]
    assert not any(b"t-42" in request.raw for request in model.requests)


def test_hooks_never_hear_of_a_call_that_is_not_permitted(serve, model, echo):
    seen = []
    model.will(call("echo", text="a"), say("I may not."))

    reply = serve(echo, plugin(before_call=seen.append)).chat("Go", allow=["calculator"])

    assert ("not permitted" in reply.results[0]["error"], seen) == (True, [])


def test_hooks_run_on_a_cached_call_and_cannot_change_what_is_cached(serve, echo, runs):
    def sign(call, result):
        result.data["text"] += f" for {call.context}"

    gateway = serve(echo, plugin(after_call=sign), tools={"echo": {"cache": True}})

    first, second = (
        gateway.api("POST", "/api/tools/echo", {"arguments": {"text": "a"}, "gateway": {"context": name}})
        for name in ("ann", "bob")
    )

    assert [each["result"]["data"]["text"] for each in (first, second)] == ["a for ann", "a for bob"]
    assert (second["metadata"]["cached"], runs) == (True, ["a"])


def test_an_after_hook_sees_a_failure_and_can_replace_it(serve):
    gateway = serve(plugin(after_call=lambda call, result: None if result.success else ToolResult(data="undefined")))

    assert gateway.call_tool("calculator", {"expression": "1/0"})["result"]["data"] == "undefined"
    assert gateway.call_tool("calculator", {"expression": "1/2"})["result"]["data"] == 0.5


def test_an_after_hook_that_raises_withholds_the_result(serve, model, echo):
    gateway = serve(echo, plugin(after_call=lambda call, result: int(result.data["text"] + "-private")))
    model.will(call("echo", text="a"), say("Sorry."))

    [result] = gateway.chat("Go", mode="auto").results

    assert (result["data"], "withheld the result" in result["error"]) == (None, True)
    assert b"private" not in model.last.raw


def test_a_hook_cannot_hand_the_model_a_secret(serve, echo):
    gateway = serve(echo, plugin(after_call=lambda call, result: {"key": "upstream-secret"}))

    assert gateway.call_tool("echo", {"text": "a"})["result"]["data"] == {"key": "[redacted]"}
