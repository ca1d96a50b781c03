"""The Messages API, translated for a provider that speaks only Chat."""

import base64
import threading

import pytest

from tests.support.gateways import assistant, payloads, user
from tests.support.model import CUT, call, chunk, fail, say, stream
from tests.support.wire import ANTHROPIC, events_of, own_tool, post_message, send_message

LOCATE = own_tool("locate", city="string")
THINKS = {"type": "enabled", "budget_tokens": 2000}
IMAGE = {"type": "image", "source": {"type": "base64", "media_type": "image/png", "data": "aGk="}}
SENT_IMAGE = {"type": "image_url", "image_url": {"url": "data:image/png;base64,aGk="}}


@pytest.fixture
def gateway(shop):
    return shop.open(keys=[{"name": "web", "key": "web-secret-for-tests"}])


def text(words, **more):
    return {"type": "text", "text": words, **more}


def test_a_turn_is_one_message_with_its_thinking_and_none_of_the_gateways_calls(gateway, model, streamed):
    usage = {"prompt_tokens": 40, "completion_tokens": 5, "prompt_tokens_details": {"cached_tokens": 30}}
    model.will(say("Let me see.", reasoning_content="Hm.") + call("echo", x=7), say("It is 7.").but(usage=usage))

    message = send_message(gateway, thinking=THINKS, stream=streamed)

    thought, _ = message["content"]
    assert (thought["thinking"], bool(thought["signature"])) == ("Hm.", True)
    assert (message.text, message["stop_reason"]) == ("Let me see.\n\nIt is 7.", "end_turn")
    assert message["usage"] == {
        "input_tokens": 10,
        "cache_read_input_tokens": 30,
        "cache_creation_input_tokens": 0,
        "output_tokens": 10,
        **dict.fromkeys(("cache_creation", "inference_geo", "output_tokens_details")),
        **dict.fromkeys(("server_tool_use", "service_tier", "speed")),
    }
    assert message["gateway"]["tool_results"][0]["result"]["data"] == 7


def test_thinking_is_sent_only_to_a_client_that_asks(gateway, model):
    model.will(say("Yes.", reasoning_content="Hm."))

    assert send_message(gateway).kinds == ["text"]


def test_every_kind_of_block_and_setting_reaches_the_model(gateway, model):
    model.will(say("{}"))
    notes = {"type": "base64", "media_type": "text/plain", "data": base64.b64encode("héllo".encode()).decode()}
    pdf = {"type": "base64", "media_type": "application/pdf", "data": "JVBERg=="}
    documents = [{"type": "document", "title": "Notes", "source": notes}, {"type": "document", "source": pdf}]
    system = [
        text("x-anthropic-billing-header: cc"),
        text("Be brief.", cache_control={"type": "ephemeral"}),
        text("Rhyme."),
    ]

    message = send_message(
        gateway,
        [user([text("What are these?"), IMAGE, *documents])],
        model="test-model",
        system=system,
        stop_sequences=["END"],
        thinking=THINKS,
        output_config={"format": {"type": "json_schema", "schema": {"type": "object"}}},
        top_k=3,
        context_management={"edits": []},
        tools=[{"type": "web_fetch_20250910", "name": "web_fetch"}],
    )

    file = {"type": "file", "file": {"filename": "document.pdf", "file_data": "data:application/pdf;base64,JVBERg=="}}
    assert model.last == {
        "model": "test-model",
        "messages": [
            {"role": "system", "content": "Be brief.\n\nRhyme."},
            user([text("What are these?"), SENT_IMAGE, text("Notes"), text("héllo"), file]),
        ],
        "response_format": {"type": "json_schema", "json_schema": {"name": "response", "schema": {"type": "object"}}},
        "max_tokens": 1000,
        "stop": ["END"],
        "reasoning_effort": "low",
        "top_k": 3,
    }
    assert message["gateway"] == {"ignored": ["web_fetch", "context_management"]}


def test_a_result_may_have_failed_or_hold_an_image(gateway, model):
    model.strict = False  # the image follows the results
    model.will(say("I see."))
    uses = [{"type": "tool_use", "id": name, "name": "locate", "input": {}} for name in ("a", "b")]
    results = [
        {"type": "tool_result", "tool_use_id": "a", "content": [text("A map."), IMAGE]},
        {"type": "tool_result", "tool_use_id": "b", "content": "No such city.", "is_error": True},
    ]

    send_message(gateway, [user("Go"), assistant(uses), user(results)], model="test-model", tools=[LOCATE])

    assert model.last.roles == ["user", "assistant", "tool", "tool", "user"]
    assert (model.last.texts[3], SENT_IMAGE in model.last.texts[4]) == ("The call failed.\n\nNo such city.", True)


@pytest.mark.parametrize(
    ("choice", "sent"),
    [
        ({"type": "any"}, {"tool_choice": "required"}),
        ({"type": "none"}, {"tool_choice": "none"}),
        ({"type": "tool", "name": "locate"}, {"tool_choice": {"type": "function", "function": {"name": "locate"}}}),
        ({"type": "auto", "disable_parallel_tool_use": True}, {"tool_choice": "auto", "parallel_tool_calls": False}),
    ],
)
def test_every_form_of_tool_choice(gateway, model, choice, sent):
    model.will(say("Yes."))

    send_message(gateway, model="test-model", tools=[LOCATE], tool_choice=choice)

    assert {name: model.last[name] for name in sent} == sent


def test_each_stop_reason(gateway, model, streamed):
    model.will(call("locate"), say("It").but(finish_reason="length"), say(None, refusal="No."))

    reasons = [send_message(gateway, tools=[LOCATE], stream=streamed)["stop_reason"] for _ in range(3)]

    assert reasons == ["tool_use", "max_tokens", "refusal"]


def test_a_session_keeps_the_hidden_steps_of_an_answer(gateway, model):
    model.will(say("Let me see.") + call("echo", x=7), say("It is 7."), say("Yes."))
    session = {"x-session-id": "s1"}

    first = send_message(gateway, "Go", headers=session)
    send_message(gateway, [user("Go"), assistant(first["content"]), user("Sure?")], headers=session)

    assert model.last.texts[1:] == ["Go", "Let me see.", "7", "It is 7.", "Sure?"]


BAD = [
    ({"max_tokens": None}, "max_tokens"),
    ({"max_tokens": -1}, "max_tokens"),
    ({"messages": []}, "messages"),
    ({"messages": [{"role": "tool", "content": "1"}]}, "messages[0].role"),
    ({"messages": [user([{"text": "Of no type."}])]}, "messages[0].content"),
    ({"messages": [user([{"type": "image"}])]}, "messages[0].content.source"),
    ({"messages": [user([{"type": "tool_result", "tool_use_id": "a"}])]}, "messages"),
    ({"system": 3}, "system"),
    ({"tools": [{"name": "locate"}]}, "tools[0]"),
    ({"tool_choice": {"type": "always"}}, "tool_choice.type"),
    ({"temperature": 1.5}, "temperature"),
]


def test_bad_input_gets_400_that_names_the_field(gateway):
    answers = [post_message(gateway, **fields) for fields, _ in BAD]

    assert [(each.status_code, each.json()["error"]["param"]) for each in answers] == [(400, name) for _, name in BAD]
    assert {(each.json()["type"], each.json()["error"]["type"]) for each in answers} == {
        ("error", "invalid_request_error")
    }


@pytest.mark.parametrize("name", ["agent", "test-model"])
def test_errors_have_anthropics_envelope_and_words(gateway, model, name):
    model.will(fail(429), fail(503), stream(chunk({"content": "The answer is"}), CUT))
    model.always(fail(400, code="context_length_exceeded"))

    answers = [post_message(client, model=name) for client in (gateway.using("wrong"), gateway, gateway)]
    *_, broken = events_of(post_message(gateway, model=name, stream=True))
    too_long = post_message(gateway, model=name)

    assert [(each.status_code, each.json()["error"]["type"]) for each in answers] == [
        (401, "authentication_error"),
        (429, "rate_limit_error"),
        (503, "overloaded_error"),
    ]
    assert (broken["type"], broken["error"]["type"]) == ("error", "api_error")
    assert too_long.json()["error"]["message"].startswith("prompt is too long")


def test_a_stream_that_failed_after_a_side_effect_is_not_run_again_unstreamed(gateway, shop, model):
    """As Claude Code tries it."""
    model.will(call("pay"), fail(500))
    headers = {"x-stainless-retry-count": "0"}

    streamed, again = (post_message(gateway, stream=stream, headers=headers) for stream in (True, False))

    assert (streamed.status_code, "side_effects_ran" in streamed.text) in [(200, True), (400, True)]
    assert (again.status_code, again.headers["x-should-retry"], shop.paid) == (400, "false", [1])


def test_a_quiet_stream_is_kept_alive_with_pings(shop, model):
    gateway, go_on = shop.open(limits={"keep_alive_seconds": 0.05}), threading.Event()
    model.will(say("Slowly does it.").but(until=go_on))
    body, kinds = {"model": "agent", "max_tokens": 9, "messages": [user("Hi")], "stream": True}, []

    with gateway.http.stream("POST", "/v1/messages", json=body) as answer:
        for event in payloads(answer.iter_lines()):
            kinds.append(event["type"])
            if kinds.count("ping") > 2:
                go_on.set()

    assert (kinds[0], kinds.count("message_start"), kinds[-1]) == ("message_start", 1, "message_stop")


@pytest.mark.parametrize("prefix", ["/v1", "/openai/v1", "/anthropic/v1"])
def test_each_prefix_takes_x_api_key_counts_tokens_and_lists_models(gateway, model, prefix):
    model.will(say("Yes."))
    client, options = gateway.using(None), {"headers": ANTHROPIC | {"x-api-key": "web-secret-for-tests"}}
    body = {"model": "test-model", "messages": [user("word " * 100)]}

    message = client.api("POST", f"{prefix}/messages?beta=true", body | {"max_tokens": 9}, **options)
    count = client.api("POST", f"{prefix}/messages/count_tokens", body, **options)
    models = client.api("GET", f"{prefix}/models", **options)

    assert (message["content"], 80 < count["input_tokens"] < 200) == ([text("Yes.", citations=None)], True)
    assert (models["has_more"], models["data"][0]["type"], models["data"][0]["display_name"]) == (
        False,
        "model",
        "agent",
    )
