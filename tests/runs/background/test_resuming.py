"""A turn that is put down and taken up again goes on as if it had never stopped, under the rules that hold now."""

import asyncio
import itertools
import threading

import openai
import pytest

from gateway import Attachment, MemoryStore, Plugin, ToolContext, ToolError, ToolResult, tool
from gateway.errors import UnavailableError
from tests.support.background import eventually
from tests.support.citing import WIKI, will_cite_both
from tests.support.model import call, say
from tests.support.runs import ended, start, tool_results, waiting_for
from tests.support.stores import written
from tests.tools.mcp.lab import PNG

pytestmark = pytest.mark.slow

ASKS_FIRST = {"tools": {"pay": {"approval": True}}}


def approve_and_finish(gateway, response):
    [approval] = waiting_for(gateway, response)
    gateway.approve(approval)
    return ended(gateway, response)


def test_a_call_that_was_found_by_search(shop, model):
    gateway = shop.open(**ASKS_FIRST, limits={"tools_shown": 2})
    model.will(call("call_tool", {"name": "pay", "arguments": {"amount": 7}}), say("Paid."))

    approve_and_finish(gateway, start(gateway))

    assert ("paid 7" in tool_results(model.last)[0], shop.paid) == (True, [7])


def test_images_and_citations_from_before_the_wait(shop, model):
    @tool(side_effects=False)
    async def draw() -> ToolResult:
        return ToolResult(data="A chart.", attachments=[Attachment(PNG, name="chart.png")])

    gateway = shop.open(draw, **ASKS_FIRST, rag={"enabled": True})
    model.strict = False  # an image follows the results
    will_cite_both(gateway, model, call("draw") + call("pay"))

    final = approve_and_finish(gateway, start(gateway, session="s"))

    assert "data:image/png;base64," in str(model.last["messages"])
    assert [each["path"] for each in final.gateway["files"]] == ["chart.png"]
    assert final.output[-1].content[0].annotations[-1].url == WIKI


def test_what_runs_is_what_was_approved_though_a_hook_changes_its_mind(serve, model):
    prices, bought = itertools.count(10), []

    class Pricing(Plugin):
        def before_call(self, call):
            return call.arguments | {"price": next(prices), "account": "upstream-secret"}

    @tool(approval=True)
    async def buy(price: int = 0, account: str = "") -> None:
        bought.append((price, account))

    gateway = serve(buy, Pricing())
    model.will(call("buy"), say("Bought."))
    response = start(gateway)
    [approval] = waiting_for(gateway, response)

    approve_and_finish(gateway, response)

    assert (approval["arguments"]["price"], bought) == (10, [(10, "upstream-secret")])


def test_the_budget_is_checked_before_an_approved_call_runs(shop, model):
    gateway = shop.open(**ASKS_FIRST)
    gateway.create_session("s", max_tokens=100)
    model.will(call("pay"))
    response = start(gateway, session="s")
    waiting_for(gateway, response)
    gateway.run(gateway.run(gateway.kit.sessions.get_session("s")).touch(tokens=100))

    final = approve_and_finish(gateway, response)

    assert ("max_tokens" in final.error.message, shop.paid) == (True, [])
    assert "did not run" in gateway.entries("s")[-1]["message"]["content"]


def test_keeping_its_session_alive_does_not_make_its_calls_again(shop, model):
    asked = []

    class Counting(Plugin):
        def before_call(self, call):
            asked.append(call.name)

    gateway = shop.open(Counting(), **ASKS_FIRST)
    gateway.create_session("s", ttl=3)
    model.will(call("pay"))
    waiting_for(gateway, start(gateway, session="s"))

    def last_active():
        return gateway.run(gateway.kit.sessions.get_session("s")).record.last_active

    before = last_active()
    eventually(lambda: last_active() > before + 1)

    assert asked == ["pay"]


def test_a_call_that_is_refused_while_it_waits_is_no_longer_listed(shop, model):
    gateway = shop.open(tools={"pay": {"approval": True}, "echo": {"approval": True}})
    model.will(call("echo") + call("pay"), say("Half."))
    response = start(gateway, session="s")
    by_tool = {each["tool_name"]: each for each in waiting_for(gateway, response, 2)}

    gateway.disallow("pay", session="s")
    gateway.approve(by_tool["echo"])

    assert (ended(gateway, response).status, gateway.approvals()) == ("completed", [])


class Flaky(MemoryStore):
    """Refuses the first part of a run that holds these bytes. The worker gives up then, as if its process had died."""

    def __init__(self, fatal, error=UnavailableError):
        super().__init__()
        self.fatal, self.error = fatal, error

    async def commit(self, *changes):
        if self.fatal and any(self.fatal in record.value for record in written(changes, "part")):
            self.fatal = None
            raise self.error("The store is away.")
        return await super().commit(*changes)


def test_code_that_called_a_tool_does_not_run_again(shop, model):
    @tool(side_effects=False, idempotent=True)
    async def script(ctx: ToolContext) -> str:
        return (await ctx.host.call_tool("pay", {"amount": 2})).data

    gateway = shop.open(script, store=Flaky(b'"tool_result"'))
    model.will(call("script"), say("I am not sure."))

    ended(gateway, start(gateway))

    assert ("outcome is unknown" in tool_results(model.last)[0], shop.paid) == (True, [2])


def test_an_idempotent_call_that_may_not_run_again_is_not_said_to_have_done_nothing(shop, model):
    class Once(Plugin):
        def before_call(self, call):
            if shop.paid:
                raise ToolError("The till is closed.")

    gateway = shop.open(Once(), store=Flaky(b'"tool_result"'), tools={"pay": {"idempotent": True}})
    model.will(call("pay"), say("I am not sure."))

    ended(gateway, start(gateway))

    [told] = tool_results(model.last)
    assert ("till is closed" in told, "may or may not have taken effect" in told, shop.paid) == (True, True, [1])


def test_an_approval_that_code_was_waiting_for_goes_with_its_worker(shop, model):
    @tool(side_effects=False)
    async def script(ctx: ToolContext) -> None:
        paying = asyncio.create_task(ctx.host.call_tool("pay", {}))
        await shop.wait()
        await ctx.progress("Fatal news")
        await paying

    gateway, never = shop.open(script, **ASKS_FIRST, store=Flaky(b"Fatal news")), threading.Event()
    model.will(call("script"), say("I am not sure.").but(until=never))
    response = start(gateway)
    waiting_for(gateway, response)

    shop.go_on.set()

    eventually(lambda: gateway.openai.responses.retrieve(response.id).output_text)
    assert gateway.openai.responses.retrieve(response.id).gateway["waiting_for"] == []


@pytest.mark.parametrize("name", ["agent", "test-model"])
def test_no_text_is_lost_when_a_store_fails_in_its_own_way(serve, model, name):
    store, go_on = Flaky(b"Ninety", OSError), threading.Event()
    gateway = serve(store=store)
    model.will(say("Ninety nine.").but(until=go_on), say("Ninety nine."))
    response = start(gateway, model=name)

    eventually(lambda: not store.fatal)
    go_on.set()

    assert ended(gateway, response).output_text == "Ninety nine."


def test_the_last_try_fails_with_its_cause(shop, model):
    class Full(MemoryStore):
        async def commit(self, *changes):
            if any(b"Hello." in record.value for record in written(changes, "entry")):
                raise UnavailableError("The disk is full.")
            return await super().commit(*changes)

    gateway = shop.open(store=Full(), limits={"run_tries": 2})
    model.always(lambda _: say("Hello."))

    assert "The disk is full." in ended(gateway, start(gateway)).error.message


def test_its_followers_do_not_keep_it_from_running(shop, model):
    gateway = shop.open(limits={"concurrent_turns": 1})
    model.will(say("Hello."))

    with start(gateway, stream=True, timeout=20) as stream:
        eventually(lambda: model.requests, 20)
        assert list(stream)[-1].type == "response.completed"


def test_in_a_conversation(shop, model):
    gateway = shop.open(**ASKS_FIRST)
    conversation = gateway.openai.conversations.create(items=[{"role": "user", "content": "I am Ada."}])
    model.will(call("pay"), say("Paid."), say("Welcome."))
    response = start(gateway, "Pay", conversation=conversation.id)
    waiting_for(gateway, response)

    with pytest.raises(openai.ConflictError, match=response.id):
        gateway.openai.conversations.items.create(conversation.id, items=[{"role": "user", "content": "And?"}])
    approve_and_finish(gateway, response)
    ended(gateway, start(gateway, "Thanks", model="test-model", conversation=conversation.id))

    assert model.last.roles == ["user", "user", "assistant", "tool", "assistant", "user"]


def test_it_ends_and_frees_its_session_though_the_store_has_lost_its_tape(shop, model):
    class Evicting(MemoryStore):
        has_evicted = False

        async def scan(self, owner, prefix, *arguments, **options):
            if self.has_evicted and prefix.startswith("entry:"):
                return []
            return await super().scan(owner, prefix, *arguments, **options)

    store = Evicting()
    gateway = shop.open(**ASKS_FIRST, store=store)
    model.will(call("pay"))
    response = start(gateway, session="s")
    waiting_for(gateway, response)
    eventually(lambda: not gateway.kit.gate)
    store.has_evicted = True

    final = approve_and_finish(gateway, response)

    assert ("has lost" in final.error.message, shop.paid) == (True, [])
    assert gateway.api("GET", "/api/sessions/s")["response_id"] is None
