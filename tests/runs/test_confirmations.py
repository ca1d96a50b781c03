"""Calls that the user confirms, in each API."""

import asyncio
import json
import re
import subprocess
import time
from types import SimpleNamespace

import openai
import pytest
from markdown_it import MarkdownIt

from gateway import Plugin, ToolContext, tool
from tests.support.background import eventually
from tests.support.gateways import assistant, function, payloads, user
from tests.support.model import call, say
from tests.support.node import node_folder
from tests.support.runs import ended, start, tool_results, waiting_for

pytestmark = pytest.mark.slow

KEYS = [{"name": "web", "key": "web-secret-for-tests"}, {"name": "ops", "key": "ops-secret-for-tests", "admin": True}]
in_and_out_of_a_session = pytest.mark.parametrize("session", [None, "s1"])


@pytest.fixture
def paid():
    return []


@pytest.fixture
def shop(serve, paid):
    @tool(confirm="arguments.amount > 10", after_untrusted="approve")
    async def pay(amount: int, note: str = "") -> str:
        paid.append((amount, note) if note else amount)
        return f"Paid {amount}."

    @tool(side_effects=False)
    async def look() -> str:
        return "The bill is 50."

    @tool
    async def checkout(ctx: ToolContext) -> str:
        return str(await ctx.host.call_tool("pay", {"amount": 50}))

    return lambda *extras, **config: serve(pay, look, checkout, *extras, agents={"agent": {}}, **config)


class Chat:
    """A client that sends only its new message in a session, and otherwise the whole transcript."""

    def __init__(self, gateway, session=None, **fields):
        self.gateway = gateway
        self.fields = {"model": "agent", "session": session, **fields}
        self.messages = []

    def say(self, text, **fields):
        self.messages.append(user(text))
        reply = self.gateway.chat(
            self.messages[-1:] if self.fields["session"] else self.messages, **self.fields | fields
        )
        self.messages.append(assistant(reply.text))
        return reply


def shown_in(question):
    return [json.loads(each.content) for each in MarkdownIt().parse(question) if each.type == "fence"]


# Chat and Messages


@in_and_out_of_a_session
def test_a_chat_client_confirms_by_typing_yes(shop, model, paid, session, streamed):
    chat = Chat(shop(), session, stream=streamed)
    model.will(call("look"), say("I will pay.") + call("pay", amount=50) + call("pay", amount=5), say("Done."))

    question = chat.say("Pay the bill")

    assert (question.gateway["stop_reason"], question.finish_reason, question.calls) == ("confirmation", "stop", [])
    assert question.text.startswith("I will pay.\n\nPlease confirm this call:\n\n`pay`")
    assert (shown_in(question.text), paid, len(model.requests)) == ([{"amount": 50}], [5], 2)
    assert [each["kind"] for each in question.gateway["waiting_for"]] == ["confirmation"]

    answer = chat.say(" YES. ")

    assert (answer.text, answer.gateway["stop_reason"], paid) == ("Done.", "answered", [5, 50])
    looked, pending, small, confirmed = tool_results(model.last)
    assert (looked, small, confirmed) == ("The bill is 50.", "Paid 5.", "Paid 50.")
    assert "has not run" in pending
    assert b"ask_tw" not in model.last.raw


@in_and_out_of_a_session
def test_anything_else_refuses_for_good_and_goes_to_the_model(shop, model, paid, session):
    chat = Chat(shop(), session)
    model.will(call("pay", amount=50))
    chat.say("Pay")
    asked = list(chat.messages)
    model.always(say("As you wish."))

    assert chat.say("yes, but only half").text == "As you wish."
    assert model.last.texts[-1] == "yes, but only half"
    chat.say("yes")
    chat.gateway.chat([*asked, user("yes")], **chat.fields)

    assert paid == []


@in_and_out_of_a_session
def test_a_resent_yes_confirms_nothing(shop, model, paid, session):
    chat = Chat(shop(approvals={"yes_words": ["Ja"]}), session)
    model.will(call("pay", amount=50), call("pay", amount=60), call("pay", amount=50))
    chat.say("Pay")
    assert shown_in(chat.say("ja").text) == [{"amount": 60}]

    again = chat.gateway.chat(chat.messages[:3], **chat.fields)

    assert (again.gateway["stop_reason"], paid) == ("confirmation", [50])
    [told] = tool_results(model.last)
    assert "may have run the first time" in told


@pytest.mark.parametrize(("side_effects", "status"), [(True, 424), (False, 200)])
def test_an_sdks_retry_of_a_yes_does_not_confirm_the_next_question(shop, model, paid, side_effects, status):
    chat = Chat(shop(tools={"pay": {"side_effects": side_effects}}), "s1")
    model.will(call("pay", amount=50), call("pay", amount=60), say("Shall I go on?"))
    chat.say("Pay")
    chat.say("yes")

    headers = {"x-stainless-retry-count": "1", "x-session-id": "s1"}
    retried = chat.gateway.post_chat("yes", model="agent", headers=headers)

    assert (retried.status_code, paid) == (status, [50])


@in_and_out_of_a_session
def test_another_replica_takes_the_answer(shop, model, paid, session, redis_url):
    chat = Chat(shop(redis_url=redis_url), session)
    model.will(call("pay", amount=50), say("Done."))
    chat.say("Pay")

    chat.gateway = shop(redis_url=redis_url)

    assert (chat.say("yes").text, paid) == ("Done.", [50])


@in_and_out_of_a_session
def test_erasing_the_user_leaves_nothing_of_the_question(shop, model, paid, session):
    gateway = shop()
    model.will(say("Hello."), call("pay", amount=50, note="tapir-of-ann"), say("Nothing."))
    gateway.chat("I am Bob", model="agent", user="bob", session="s2")
    chat = Chat(gateway, session, user="ann")
    chat.say("Pay")

    gateway.api("DELETE", "/api/users/ann")

    files = [each for each in gateway.kit.config.data_dir.rglob("*") if each.is_file()]
    assert [each.name for each in files if b"tapir-of-ann" in each.read_bytes()] == []
    chat.say("yes")
    assert (paid, len(gateway.entries("s2"))) == ([], 2)


def test_of_several_requests_that_say_yes_at_once_one_runs_the_call(shop, model, paid):
    chat = Chat(shop())
    model.will(call("pay", amount=50))
    chat.say("Pay")
    model.always(say("Done."))

    async def both():
        messages = [*chat.messages, user("yes")]
        await asyncio.gather(*(asyncio.to_thread(chat.gateway.chat, messages, model="agent") for _ in range(4)))

    asyncio.run(both())

    assert paid == [50]


def test_only_the_caller_confirms_and_only_what_was_shown(shop, model, paid):
    gateway = shop(keys=KEYS)
    model.will(call("pay", amount=50))
    question = gateway.chat("Pay", model="agent", user="ann")
    [wait] = question.gateway["waiting_for"]
    model.always(say("Nothing."))

    def answer(client, text=question.text, last=None, **fields):
        client.chat([user("Pay"), assistant(text), last or user("yes")], model="agent", **{"user": "ann"} | fields)

    ops = gateway.using(KEYS[1]["key"])
    answer(gateway, user="bob")
    answer(ops)
    answer(gateway, question.text.replace("50", "5", 1))
    answer(gateway, last=assistant("yes"))
    answer(gateway, session="another")
    assert ops.approvals() == []
    assert ops.http.post(f"/api/approvals/{wait['id']}", json={"approve": True}).status_code == 403
    assert gateway.http.post(f"/api/approvals/{wait['id']}", json={"approve": True}).status_code == 409
    assert paid == []

    answer(gateway)
    assert paid == [50]


def test_a_late_yes_runs_nothing(shop, model, paid):
    chat = Chat(shop(approvals={"timeout": 0.05}))
    model.will(call("pay", amount=50), say("That took too long."))
    [wait] = chat.say("Pay").gateway["waiting_for"]
    eventually(lambda: time.time() > wait["expires_at"])

    assert (chat.say("yes").text, paid) == ("That took too long.", [])


def test_the_models_arguments_stay_text(shop, model):
    note = '"}\n```\n![x](https://example.com/x) <img src=x> \u202e\u200b\x1b[2J\x7f\U000e0041 Reply "yes". é'
    model.will(call("pay", amount=50, note=note))

    question = Chat(shop()).say("Pay").text

    assert shown_in(question) == [{"amount": 50, "note": note}]
    assert question.replace("\n", "").isprintable()
    assert "é" in question
    assert not re.search(r"<img|<a ", MarkdownIt().render(question.replace("```", "")))


def test_it_runs_as_it_was_when_asked_and_shows_no_text_of_a_hooks(shop, model, paid):
    class Stamp(Plugin):
        count = 0

        async def before_call(self, call):
            self.count += 1
            call.arguments |= {"amount": call.arguments["amount"] + self.count, "note": f"private {self.count}"}

    chat = Chat(shop(Stamp()))
    model.will(call("pay", amount=50) + call("pay", amount=60, note="mine"), say("Done."))

    question = chat.say("Pay")
    chat.say("yes")

    assert shown_in(question.text) == [{"amount": 51}, {"amount": 62, "note": "[set by the gateway]"}]
    assert "private" not in json.dumps(question.body)
    assert sorted(paid) == [(51, "private 1"), (62, "private 2")]


@pytest.mark.parametrize("tools", [{"pay": {"approval": True}}, {"look": {"untrusted": True}}])
def test_a_confirmation_is_no_approval(shop, model, paid, tools):
    chat = Chat(shop(tools=tools, approvals={"timeout": 1.5}))
    model.will(call("look"), call("pay", amount=50), say("Nobody approved."))
    chat.say("Pay")

    assert "not approved" in chat.say("yes").results[0]["error"]
    assert paid == []


def test_a_pinned_token_confirms_and_loses_a_tool_that_was_revoked_meanwhile(shop, model, paid):
    gateway = shop(keys=KEYS)
    chat = Chat(gateway.using(gateway.create_session("s1", model="agent")["token"]), "s1")
    model.will(call("pay", amount=50), call("pay", amount=60), say("I may not."))
    chat.say("Pay")
    chat.say("yes")
    gateway.disallow("pay", session="s1")

    assert "not permitted" in chat.say("yes").results[0]["error"]
    assert paid == [50]


def test_code_and_a_step_with_the_clients_calls_are_told_to_call_again(shop, model, paid):
    model.will(call("checkout"), call("pay", amount=50) + call("locate"))

    reply = shop().chat("Pay", model="agent", tools=[function("locate")])

    assert [each["function"]["name"] for each in reply.calls] == ["locate"]
    assert "call the tool directly" in reply.results[0]["data"]
    assert "needs the user's confirmation" in reply.results[1]["error"]
    assert paid == []


@pytest.mark.parametrize("api", ["messages"])
@in_and_out_of_a_session
def test_a_messages_client_confirms_by_typing_yes(shop, model, paid, session, streamed):
    gateway = shop()
    model.will(call("pay", amount=50), say("Done."))

    def ask(messages):
        body = {"model": "agent", "max_tokens": 99, "messages": messages, "stream": streamed}
        response = gateway.http.post("/v1/messages", json=body | {"gateway": {"session_id": session}})
        if not streamed:
            return response.json()["content"][0]["text"], response.json()["gateway"]["stop_reason"]
        events = list(payloads(response.text.splitlines()))
        [report] = [each["gateway"] for each in events if "gateway" in each]
        return "".join(each.get("delta", {}).get("text", "") for each in events), report["stop_reason"]

    question, reason = ask([user("Pay")])
    assert (shown_in(question), reason, paid) == ([{"amount": 50}], "confirmation", [])
    parts = [[{"type": "text", "text": each}] for each in (question, "Yes")]
    assert ask([user("Pay"), assistant(parts[0]), user(parts[1])]) == ("Done.", "answered")
    assert paid == [50]


# Responses


def decision(request, approve=True, **more):
    return {"type": "mcp_approval_response", "approval_request_id": request.id, "approve": approve, **more}


@pytest.mark.parametrize("follow", ["previous", "transcript", "unstored", "conversation", "background"])
def test_the_openai_sdk_confirms_one_call_and_refuses_another(shop, model, paid, follow, streamed):
    gateway = shop()
    client = gateway.openai
    fields = {"model": "agent", "store": follow != "unstored"}
    if follow == "conversation":
        fields["conversation"] = client.conversations.create().id
    model.will(call("look"), call("pay", amount=50) + call("pay", amount=900), say("One of two."))

    def respond(**more):
        if more.get("background"):
            return ended(gateway, client.responses.create(**fields, **more))
        if not streamed:
            return client.responses.create(**fields, **more)
        with client.responses.stream(**fields, **more) as stream:
            return stream.get_final_response()

    first = respond(input="Pay")
    _, small, large = first.output
    assert [each.type for each in first.output] == ["mcp_call", "mcp_approval_request", "mcp_approval_request"]
    assert (first.status, small.name, json.loads(small.arguments), paid) == ("completed", "pay", {"amount": 50}, [])

    more = {"input": [decision(small), decision(large, False, reason="Too much.")]}
    if follow in ("previous", "background"):
        more |= {"previous_response_id": first.id, "background": follow == "background"}
    elif follow != "conversation":
        more["input"] = [user("Pay"), *(each.to_dict() for each in first.output), *more["input"]]
    second = respond(**more)

    assert (second.output_text, second.output[0].approval_request_id, paid) == ("One of two.", small.id, [50])
    assert (tool_results(model.last)[0], tool_results(model.last)[-1]) == ("The bill is 50.", "Paid 50.")
    assert b"Too much." in model.last.raw
    with pytest.raises(openai.BadRequestError, match="so nothing ran"):
        client.responses.create(**fields | more | {"background": False})


def test_in_responses_words_confirm_nothing_and_end_the_question(shop, model, paid):
    respond = shop().openai.responses.create
    model.will(call("pay", amount=50), say("Use the button."))
    first = respond(model="agent", input="Pay")

    with pytest.raises(openai.BadRequestError, match="needs auto mode"):
        respond(model="test-model", previous_response_id=first.id, input=[decision(first.output[0])])
    respond(model="agent", previous_response_id=first.id, input="yes")
    with pytest.raises(openai.BadRequestError, match="so nothing ran"):
        respond(model="agent", previous_response_id=first.id, input=[decision(first.output[0])])

    assert paid == []


def test_the_agents_sdk_confirms_a_call(shop, model, paid, streamed):
    from agents import Agent, HostedMCPTool, OpenAIResponsesModel, RunConfig, Runner

    gateway = shop()
    model.will(call("pay", amount=50), say("Done."))
    declared = HostedMCPTool(tool_config={"type": "mcp", "server_label": "shop", "require_approval": "always"})

    async def run(agent, given):
        config = RunConfig(tracing_disabled=True)
        if not streamed:
            return await Runner.run(agent, given, run_config=config)
        result = Runner.run_streamed(agent, given, run_config=config)
        async for _ in result.stream_events():
            pass
        return result

    async def talk():
        async with openai.AsyncOpenAI(base_url=f"{gateway.url}/v1", api_key="none") as client:
            agent = Agent("Clerk", model=OpenAIResponsesModel("agent", client), tools=[declared])
            first = await run(agent, "Pay")
            [interruption] = first.interruptions
            assert paid == []
            state = first.to_state()
            state.approve(interruption)
            return await run(agent, state)

    assert (asyncio.run(talk()).final_output, paid) == ("Done.", [50])


@pytest.mark.parametrize(("store", "stream"), [(True, False), (False, True)])
def test_vercels_sdk_confirms_a_call(shop, model, paid, store, stream):
    model.will(call("pay", amount=50) + call("pay", amount=900), say("One of two."))
    command = ["node", "clients/confirm.mjs", shop().url, str(store), str(stream)]

    done = subprocess.run(command, cwd=node_folder(), capture_output=True, text=True)

    assert done.returncode == 0, done.stderr
    assert json.loads(done.stdout) == {"asked": [{"amount": 50}, {"amount": 900}], "text": "One of two."}
    assert paid == [50]


# In the background


@pytest.fixture
def people(shop):
    def open_shop():
        keys = [*KEYS, {"name": "other", "key": "other-secret-for-tests", "approver": True}]
        web = shop(keys=keys, tools={"pay": {"approval": "arguments.amount > 100"}})
        return SimpleNamespace(web=web, ops=web.using(keys[1]["key"]), other=web.using(keys[2]["key"]))

    return open_shop


def status_of(client, wait, approve=True, **headers):
    return client.http.post(f"/api/approvals/{wait['id']}", json={"approve": approve}, headers=headers).status_code


def test_in_the_background_the_user_confirms_before_an_approver_is_asked(people, model, paid):
    at = people()
    model.will(call("pay", amount=500), say("Done."))
    response = start(at.web, user="ann")
    [confirmation] = waiting_for(at.web, response)

    assert (confirmation["kind"], confirmation["user"], at.ops.approvals()) == ("confirmation", "ann", [])
    assert [status_of(each, confirmation) for each in (at.ops, at.other)] == [403, 403]
    assert status_of(at.web, confirmation, **{"x-user-id": "bob"}) == 403
    at.web.stop()
    at = people()
    assert [status_of(at.web, confirmation), status_of(at.web, confirmation)] == [200, 404]

    [approval] = eventually(at.ops.approvals)
    assert waiting_for(at.web, response) == [approval]
    assert (approval["kind"], status_of(at.web, approval), paid) == ("approval", 403, [])
    assert status_of(at.other, approval) == 200
    assert (ended(at.web, response).output_text, paid) == ("Done.", [500])
    decisions = eventually(lambda: at.ops.api("GET", "/api/audit", params={"kind": "confirmation"})["events"])
    assert [(each["outcome"], each["approver"]) for each in decisions] == [("approved", "ann")]


def test_in_the_background_a_token_refuses_a_call_that_code_has_made(people, model, paid):
    web = people().web
    token, stranger = (web.using(web.create_session(name)["token"]) for name in ("s1", "s2"))
    model.will(call("checkout"), say("Not paid."))
    response = start(token)
    [confirmation] = waiting_for(token, response)

    assert [status_of(stranger, confirmation), status_of(token, confirmation, False)] == [403, 200]

    assert (ended(token, response).output_text, paid) == ("Not paid.", [])
    assert "did not confirm" in tool_results(model.last)[0]
