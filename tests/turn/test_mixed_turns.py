"""Turns in which the model calls both the gateway's tools and the client's."""

import json
import re

import pytest

from tests.support.apis import every_api
from tests.support.gateways import function, result, user
from tests.support.model import call, fail, say

api = every_api()

ASKED = {"mode": "auto", "tools": [function("locate", city="string")]}
BOTH = call("locate", city="Oslo") + call("pay", amount=5)


def follow_up(reply, *earlier):
    return [*(earlier or [user("Go")]), reply.message, *(result(each["id"], "59N") for each in reply.calls)]


@pytest.mark.parametrize("client", ["no session", "whole transcript", "new messages only"])
def test_the_client_gets_only_its_calls_and_the_model_gets_every_step_back(shop, model, streamed, client):
    gateway = shop.open()
    asked = ASKED | {"stream": streamed, "session": None if client == "no session" else "s"}
    model.will(say("First.") + call("echo", x=7), say("Second.") + BOTH, say("Done."))

    reply = gateway.chat("Go", **asked)
    final = gateway.chat(follow_up(reply)[-1 if client == "new messages only" else 0 :], **asked)

    [theirs] = reply.calls
    assert (theirs["function"]["name"], json.loads(theirs["function"]["arguments"])) == ("locate", {"city": "Oslo"})
    assert re.fullmatch("call_[A-Za-z0-9]{24,35}", theirs["id"])
    assert (reply.text, reply.finish_reason, reply.gateway["stop_reason"]) == (
        "First.\n\nSecond.",
        "tool_calls",
        "client_tools",
    )
    assert model.last.texts == ["Go", "First.", "7", "Second.", "59N", "paid 5"]
    assert (final.text, final.results, shop.paid, shop.echoed) == ("Done.", [], [5], [7])


@pytest.mark.parametrize("session", [None, "s"])
def test_the_follow_up_may_reach_another_replica(shop, model, redis_url, streamed, session):
    first, second = shop.open(redis_url=redis_url), shop.open(redis_url=redis_url)
    model.will(BOTH, say("Done."))

    reply = first.chat("Go", session=session, stream=streamed, **ASKED)
    second.chat(follow_up(reply), session=session, stream=streamed, **ASKED)

    assert (model.last.texts, shop.paid) == (["Go", None, "59N", "paid 5"], [5])


@pytest.mark.parametrize("session", [None, "s"])
def test_two_rounds_and_a_failed_follow_up_repeat_nothing(shop, model, session):
    gateway, asked = shop.open(), ASKED | {"session": session}
    model.will(BOTH, call("pay", amount=6) + call("locate") + call("locate"), fail(503), say("Done."))

    first = follow_up(gateway.chat("Go", **asked))
    second = follow_up(gateway.chat(first, **asked), *first)
    failed = gateway.post_chat(messages=second, tools=ASKED["tools"], gateway={"mode": "auto", "session_id": session})
    gateway.chat(second, **asked)

    assert (failed.status_code, shop.paid) == (503, [5, 6])
    assert model.last.texts == ["Go", None, "59N", "paid 5", None, "paid 6", "59N", "59N"]


def test_hidden_steps_are_not_restored_for_another_caller(shop, model):
    gateway = shop.open()
    model.will(BOTH, say("Done."))

    final = gateway.chat(follow_up(gateway.chat("Go", user="ann", **ASKED)), user="bob", **ASKED)

    assert (final.text, model.last.texts, shop.paid) == ("Done.", ["Go", None, "59N"], [5])


def test_the_turn_goes_on_where_the_hidden_steps_are_gone(shop, model):
    forgetful = {"sessions": {"store": "memory"}}
    model.will(BOTH, say("Done."))

    shop.open(**forgetful).chat(follow_up(shop.open(**forgetful).chat("Go", **ASKED)), **ASKED)

    assert (model.last.texts, shop.paid) == (["Go", None, "59N"], [5])


def test_a_tool_that_the_client_declares_is_the_clients_under_any_name(shop, model):
    model.will(call("pay", amount=5))

    reply = shop.open().chat("Go", mode="auto", tools=[function("pay")])

    assert ([each["id"] for each in reply.calls], shop.paid) == (["call_1"], [])
    assert model.last.tool_names.count("pay") == 1


def test_broken_arguments_reach_the_client_as_written_but_not_the_model(gateway, model):
    model.will(call("locate", '{"city": "Os'), say("Done."))

    reply = gateway.chat("Go", **ASKED)
    gateway.chat(follow_up(reply), **ASKED)

    assert reply.calls[0]["function"]["arguments"] == '{"city": "Os'
    assert model.last["messages"][1]["tool_calls"][0]["function"]["arguments"] == "{}"


def test_the_parallel_wrapper_is_expanded_and_each_call_is_checked(shop, model, streamed):
    gateway, asked = shop.open(), ASKED | {"allow": ["echo"], "stream": streamed}
    uses = {"functions.echo": {"x": 1}, "tools.pay": {}, "echo": {"x": "no"}, "functions.locate": {"city": "Oslo"}}
    wrapped = [{"recipient_name": name, "parameters": parameters} for name, parameters in uses.items()]
    model.will(call("multi_tool_use.parallel", tool_uses=wrapped), say("Done."))

    reply = gateway.chat("Go", **asked)
    gateway.chat(follow_up(reply), **asked)

    ran, refused, invalid = reply.results
    assert (ran["data"], shop.paid, [each["function"]["name"] for each in reply.calls]) == (1, [], ["locate"])
    assert "not permitted" in refused["error"]
    assert "Invalid arguments" in invalid["error"]
    assert model.last.roles == ["user", "assistant", *["tool"] * 4]


@pytest.mark.parametrize("later", [None, "another"])
def test_a_turn_begun_in_a_session_is_restored_outside_it(shop, model, later):
    gateway = shop.open()
    model.will(call("echo", x=7), BOTH, say("Done."))

    gateway.chat(follow_up(gateway.chat("Go", session="s", **ASKED)), session=later, **ASKED)

    assert (model.last.texts, shop.paid) == (["Go", None, "7", None, "59N", "paid 5"], [5])


def test_a_session_keeps_the_hidden_steps_of_a_reply_that_comes_back_without_its_text(shop, model):
    gateway, asked = shop.open(), ASKED | {"session": "s"}
    model.will(call("echo", x=7), fail(503), say("One moment.") + BOTH, say("Done."), say("Bye."))
    gateway.post_chat("Go", tools=ASKED["tools"], gateway={"mode": "auto", "session_id": "s"})

    sent = follow_up(gateway.chat("Go", **asked))
    sent[1] |= {"content": None}
    gateway.chat([*sent, gateway.chat(sent, **asked).message, user("Thanks")], **asked)

    assert model.last.texts == ["Go", None, "7", "One moment.", "59N", "paid 5", "Done.", "Thanks"]


def test_deleting_a_session_deletes_its_hidden_steps(shop, model):
    gateway = shop.open()
    model.will(BOTH, say("Done."))
    reply = gateway.chat("Go", session="s", **ASKED)

    gateway.api("DELETE", "/api/sessions/s")
    gateway.chat(follow_up(reply), **ASKED)

    assert model.last.texts == ["Go", None, "59N"]
