"""The rest of the protocol in auto mode, and models that go round in circles."""

import json

import openai
import pytest

from gateway import tool
from tests.support.apis import every_api, in_chat
from tests.support.gateways import function, system, user
from tests.support.model import DONE, call, chunk, say, stream

api = every_api()

JSON_FORMAT = {"response_format": {"type": "json_object"}}


def named(name):
    return {"type": "function", "function": {"name": name}}


@pytest.mark.parametrize("choice", ["required", named("echo")])
def test_a_forced_choice_binds_the_first_step_only(shop, model, choice):
    gateway = shop.open(agents={"eager": {"params": {"tool_choice": choice}}})
    model.will(*[call("echo"), say("Done.")] * 2)

    gateway.chat("Go", mode="auto", tool_choice=choice)
    gateway.chat("Go", model="eager")

    assert [each.get("tool_choice") for each in model.requests] == [choice, None] * 2


def test_choice_none_runs_nothing_even_if_the_model_calls(shop, model, streamed):
    model.will(say("Fine.") + call("pay"))

    reply = shop.open().chat("Go", mode="auto", tool_choice="none", stream=streamed)

    assert (model.last["tool_choice"], shop.paid) == ("none", [])
    assert (reply.text, reply.calls, reply.finish_reason, reply.gateway["stop_reason"]) == (
        "Fine.",
        [],
        "stop",
        "answered",
    )


def test_allowed_tools_narrows_what_is_offered_and_what_may_run(shop, model):
    choice = {"type": "allowed_tools", "allowed_tools": {"mode": "required", "tools": [named("echo"), named("locate")]}}
    model.will(call("pay"), say("Done."))

    shop.open().chat("Go", mode="auto", tool_choice=choice, tools=[function("locate"), function("other")])

    assert (model.requests[0].tool_names, model.requests[0]["tool_choice"]) == (["locate", "echo"], "required")
    assert shop.paid == []


@pytest.mark.parametrize(
    ("fields", "param"),
    [
        ({"n": 2}, "n"),
        ({"functions": [{"name": "f"}]}, "functions"),
        ({"audio": {"voice": "alloy"}}, "audio"),
        ({"tool_choice": named("nonesuch")}, "tool_choice"),
        ({"tool_choice": "sometimes"}, "tool_choice"),
        ({"tool_choice": "required", "allow": []}, "tool_choice"),
    ],
)
def test_what_cannot_work_is_a_400_that_says_so(gateway, fields, param):
    with pytest.raises(openai.BadRequestError, match=param) as caught:
        gateway.chat("Go", mode="auto", stream=True, **fields)

    assert caught.value.param == param


@pytest.mark.parametrize("asked", [{"mode": "auto", **JSON_FORMAT}, {"model": "clerk"}], ids=["request", "agent"])
def test_with_a_json_format_prose_before_a_call_is_withheld(shop, model, streamed, asked):
    model.will(say("Let me see.") + call("echo"), say('{"x": 0}'))

    reply = shop.open(agents={"clerk": {"params": JSON_FORMAT}}).chat("Go", stream=streamed, **asked)

    assert json.loads(reply.text) == {"x": 0}
    for each in model.requests:  # Messages has no such field, and is told in words
        assert (
            each.get("response_format") == {"type": "json_object"} or "JSON object" in each.native["system"][-1]["text"]
        )


@in_chat
def test_content_parts_and_unknown_fields_reach_every_step(shop, model):
    parts = [
        {"type": "text", "text": "What is this?", "cache_control": {"type": "ephemeral"}},
        {"type": "image_url", "image_url": {"url": "data:image/png;base64," + "A" * 1_000_000}},
        {"type": "input_audio", "input_audio": {"data": "AAAA", "format": "wav"}},
        {"type": "file", "file": {"file_id": "f1"}},
    ]
    model.will(call("echo"), say("A cat."))

    shop.open().chat([user(parts)], mode="auto", session="s", reasoning_effort="low", top_k=3)

    assert [(each.texts[0], each["reasoning_effort"], each["top_k"]) for each in model.requests] == [
        (parts, "low", 3)
    ] * 2


def test_a_refusal_comes_through(gateway, model, streamed):
    model.will(say(None, refusal="I will not."))
    reason = "content_filter" if model.api == "messages" else "stop"

    reply = gateway.chat("Go", mode="auto", stream=streamed, **JSON_FORMAT)

    assert (reply.message["refusal"], reply.text, reply.finish_reason) == ("I will not.", None, reason)


@pytest.mark.parametrize("reason", ["length", "content_filter"])
def test_a_step_that_was_cut_short_ends_the_turn_and_its_calls_do_not_run(shop, model, streamed, reason):
    gateway = shop.open()
    model.will((say("I will") + call("pay")).but(finish_reason=reason), say("Yes."))

    reply = gateway.chat("Go", mode="auto", stream=streamed, session="s")
    gateway.chat("Go on", mode="auto", session="s")

    assert (reply.text, reply.finish_reason, reply.calls, shop.paid) == ("I will", reason, [], [])
    assert model.last.texts == ["Go", "I will", "Go on"]


@in_chat
def test_reasoning_logprobs_and_annotations_reach_the_client(gateway, model, streamed):
    token, note = {"token": "Hi", "logprob": -0.1, "bytes": None, "top_logprobs": []}, {"type": "url_citation"}
    said = {"choices": [{"index": 0, "delta": {"content": "Hi"}, "logprobs": {"content": [token]}}]}
    model.will(stream(chunk({"reasoning": "Hm."}), said, chunk({"annotations": [note]}, "stop"), DONE))

    reply = gateway.chat("Go", mode="auto", stream=streamed, logprobs=True)

    choices = [each["choices"][0] for each in reply.chunks or [reply.body]]
    assert reply.message["reasoning"] == "Hm."
    assert [each["logprobs"]["content"] for each in choices if each.get("logprobs")] == [[token]]
    assert choices[-1]["delta" if streamed else "message"]["annotations"] == [note]


@in_chat
def test_a_providers_citation_keeps_its_place_after_the_words_of_an_earlier_step(gateway, model):
    note = {"type": "url_citation", "url_citation": {"url": "https://example.com", "start_index": 6, "end_index": 8}}
    answer = stream(chunk({"content": "It is 42."}), chunk({"annotations": [note]}, "stop"), DONE)
    model.will(say("One moment.") + call("calculator", expression="6*7"), answer)

    message = gateway.chat("6*7?", mode="auto").message

    place = message["annotations"][0]["url_citation"]
    assert message["content"][place["start_index"] : place["end_index"]] == "42"


@pytest.mark.parametrize("mode", ["standard", "auto"])
def test_a_background_task_has_no_tools_and_no_tape(gateway, model, mode):
    model.will(say("Hello."), say("A greeting"))
    gateway.chat("Hi", model="agent", session="s")
    taped = gateway.entries("s")

    task = [system("Write a title."), user("Hi / Hello.")]
    reply = gateway.chat(
        task, model="agent", mode=mode, allow=["*"], session="s", headers={"X-Background-Task": "title"}
    )

    assert model.last == {"model": "test-model", "messages": task}
    assert (reply.text, gateway.entries("s")) == ("A greeting", taped)


def test_a_model_that_repeats_itself_is_told_and_then_stopped(shop, model, streamed):
    model.always(lambda request: say("I give up.") if request.get("tool_choice") == "none" else call("echo", x=1))

    reply = shop.open().chat("Go", mode="auto", stream=streamed)

    assert ["Do not repeat" in each.texts[-1] for each in model.requests] == [False, False, True, True]
    assert (reply.text, reply.finish_reason, reply.gateway["stop_reason"]) == ("I give up.", "stop", "repeated")


def test_a_circle_of_two_calls_is_stopped_however_the_arguments_are_spelt(shop, model):
    model.will(call("echo", x=1), call("echo", x=2), call("echo", '{ "x":1 }'), call("echo", x=2), *[call("pay")] * 2)

    reply = shop.open().chat("Go", mode="auto")

    assert (reply.gateway["stop_reason"], reply.calls, shop.paid) == ("repeated", [], [])


def test_the_same_call_with_a_new_result_is_no_repeat(serve, model):
    counts = iter(range(9))
    model.will(*[call("poll")] * 5, say("Done."))

    reply = serve(tool(lambda: next(counts), name="poll")).chat("Go", mode="auto")

    assert (reply.gateway["stop_reason"], model.last.texts[2::2]) == ("answered", ["0", "1", "2", "3", "4"])
