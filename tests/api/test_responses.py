"""One request to the Responses API, translated for a provider that speaks only Chat.

`respond` checks every reply and event against OpenAI's specification, and that the events add up to the reply.
"""

import json
import threading

import jsonschema_rs
import pytest

from tests.support import needs, openai_schemas
from tests.support.background import eventually
from tests.support.gateways import payloads, user
from tests.support.model import CUT, call, chunk, fail, say, stream
from tests.support.wire import output_of, own_function, post_response, respond

LOCATE = own_function("locate", city="string")
PATCH = {"type": "custom", "name": "apply_patch", "format": {"type": "grammar", "syntax": "lark", "definition": "a: b"}}
CRM = {"type": "namespace", "name": "mcp__crm__", "description": "Customers.", "tools": [own_function("find")]}
SCHEMA = {"type": "object", "properties": {"x": {"type": "integer"}}}


@pytest.fixture
def gateway(shop):
    return shop.open(upstream={"apis": ["chat"]})


def test_the_specification_is_there_and_refuses_a_wrong_reply():
    needs.shared(openai_schemas.SPECIFICATION)

    with pytest.raises(jsonschema_rs.ValidationError):
        openai_schemas.validate({"id": "resp_1", "object": "response"}, "Response")


def test_the_steps_of_a_turn_are_one_response(gateway, model, streamed):
    model.will(say("Let me see.", reasoning_content="Hm.") + call("echo", x=7) + call("absent"))
    model.will(say("It is 7.").but(usage={"prompt_tokens": 40, "completion_tokens": 5, "total_tokens": 45}))

    response = respond(gateway, "Go", stream=streamed, metadata={"order": "17"})

    ran, failed = response.of_kind("mcp_call")
    assert response.kinds == ["reasoning", "message", "mcp_call", "mcp_call", "message"]
    assert (response.texts, response["status"]) == (["Let me see.", "It is 7."], "completed")
    assert (ran["server_label"], ran["name"], ran["arguments"], ran["output"]) == ("gateway", "echo", '{"x":7}', "7")
    assert (failed["status"], failed["error"]["type"]) == ("failed", "mcp_tool_execution_error")
    assert (response["usage"]["input_tokens"], response["usage"]["output_tokens"]) == (40, 10)
    assert (response["gateway"]["usage"]["prompt_tokens"], response["metadata"]) == (50, {"order": "17"})


def test_every_kind_of_input_and_setting_reaches_the_model(gateway, model):
    model.will(say('{"x": 1}'))
    parts = [
        {"type": "input_text", "text": "What are these?"},
        {"type": "input_image", "image_url": "https://example.com/a.jpg", "detail": "low"},
        {"type": "input_file", "filename": "a.pdf", "file_data": "data:application/pdf;base64,JVBERg=="},
    ]
    wanted = {"name": "point", "schema": SCHEMA, "strict": True}

    response = respond(
        gateway,
        [{"role": "developer", "content": "Use metres."}, user(parts)],
        model="test-model",
        instructions="Be brief.",
        text={"format": {"type": "json_schema", **wanted}, "verbosity": "low"},
        reasoning={"effort": "low"},
        max_output_tokens=99,
        temperature=0.5,
        top_k=3,
    )

    sent = [
        {"type": "text", "text": "What are these?"},
        {"type": "image_url", "image_url": {"url": "https://example.com/a.jpg", "detail": "low"}},
        {"type": "file", "file": {"filename": "a.pdf", "file_data": parts[2]["file_data"]}},
    ]
    assert model.last == {
        "model": "test-model",
        "messages": [{"role": "system", "content": "Be brief.\n\nUse metres."}, user(sent)],
        "response_format": {"type": "json_schema", "json_schema": wanted},
        "verbosity": "low",
        "reasoning_effort": "low",
        "max_tokens": 99,
        "temperature": 0.5,
        "top_k": 3,
    }
    assert (response["instructions"], response["temperature"], "gateway" in response) == ("Be brief.", 0.5, False)


@pytest.mark.parametrize("name", ["agent", "test-model"])
def test_custom_and_namespace_tools_are_functions_to_the_model(gateway, model, name, streamed):
    model.will(call("apply_patch", input="*** Begin\n") + call("mcp__crm__find", who="Ada"), say("Done."))
    fields = {"model": name, "tools": [PATCH, CRM], "stream": streamed, "store": False}

    asked = respond(gateway, "Go", **fields)
    patch, find = asked["output"]
    respond(gateway, [user("Go"), patch, find, output_of(patch, "patched"), output_of(find, "found")], **fields)

    assert (patch["type"], patch["name"], patch["input"]) == ("custom_tool_call", "apply_patch", "*** Begin\n")
    assert (find["type"], find["namespace"], find["name"]) == ("function_call", "mcp__crm__", "find")
    calls = [each["function"] for each in model.last["messages"][-3]["tool_calls"]]
    assert [(each["name"], json.loads(each["arguments"])) for each in calls] == [
        ("apply_patch", {"input": "*** Begin\n"}),
        ("mcp__crm__find", {"who": "Ada"}),
    ]
    assert model.last.texts[-2:] == ["patched", "found"]


def test_tools_may_come_as_an_item(gateway, model):
    model.will(call("locate"))

    response = respond(gateway, [{"type": "additional_tools", "role": "developer", "tools": [LOCATE]}, user("Go")])

    assert response.kinds == ["function_call"]


def named(name):
    return {"type": "function", "function": {"name": name}}


@pytest.mark.parametrize(
    ("choice", "sent", "offered"),
    [
        ("none", "none", 3),
        ("required", "required", 3),
        ({"type": "function", "name": "locate"}, named("locate"), 3),
        ({"type": "custom", "name": "apply_patch"}, named("apply_patch"), 3),
        ({"type": "function", "name": "find"}, named("mcp__crm__find"), 3),
        (
            {"type": "allowed_tools", "mode": "required", "tools": [{"type": "function", "name": "locate"}]},
            "required",
            1,
        ),
    ],
)
def test_every_form_of_tool_choice(gateway, model, choice, sent, offered):
    model.will(say("Yes."))

    respond(gateway, tools=[LOCATE, PATCH, CRM], tool_choice=choice, gateway={"tools": []})

    assert (model.last["tool_choice"], len(model.last.tool_names)) == (sent, offered)


def test_max_output_tokens_holds_over_all_steps_and_ends_as_incomplete(gateway, model, streamed):
    model.will(call("echo"), say("It is").but(finish_reason="length"))

    response = respond(gateway, max_output_tokens=20, stream=streamed)

    assert [each["max_tokens"] for each in model.requests] == [20, 15]
    assert (response["status"], response["incomplete_details"]) == ("incomplete", {"reason": "max_output_tokens"})
    assert (response.text, response["output"][-1]["status"]) == ("It is", "incomplete")


def test_max_tool_calls_stops_the_gateways_calls(gateway, shop, model, streamed):
    model.will(call("echo", x=1), call("echo", x=2) + call("echo", x=3), say("Enough."))

    response = respond(gateway, max_tool_calls=2, stream=streamed)

    assert (shop.echoed, response.kinds) == ([1, 2], ["mcp_call", "mcp_call", "message"])
    assert (model.last["tool_choice"], "max_tool_calls" in model.last.texts[-1]) == ("none", True)


@pytest.mark.parametrize("name", ["agent", "test-model"])
def test_a_refusal_and_an_empty_answer_are_messages(gateway, model, name, streamed):
    model.will(say(None, refusal="I would rather not."), say(""))

    refused, empty = (respond(gateway, model=name, stream=streamed) for _ in range(2))

    assert refused["output"][0]["content"] == [{"type": "refusal", "refusal": "I would rather not."}]
    assert (empty.kinds, empty.text) == (["message"], "")


def test_what_cannot_be_honoured_is_named(gateway, model):
    model.will(say("Yes."))
    given = [user("Go"), {"type": "web_search_call", "id": "ws_1", "status": "completed"}]

    response = respond(
        gateway,
        given,
        model="test-model",
        tools=[{"type": "image_generation"}, PATCH],
        include=["message.output_text.logprobs", "reasoning.encrypted_content"],
        top_logprobs=3,
        client_metadata={"a": "b"},
    )

    assert set(response["gateway"]["ignored"]) == {
        *("image_generation", "tools[1].format", "include.message.output_text.logprobs"),
        *("top_logprobs", "client_metadata", "input.web_search_call"),
    }
    assert model.last.keys() == {"model", "messages", "tools"}


BAD = [
    ({"input": 3}, "input"),
    ({"input": []}, "input"),
    ({"input": [{"role": "robot", "content": "Hi"}]}, "input[0].role"),
    ({"input": [{"role": "user"}]}, "input[0].content"),
    ({"input": [{"type": 3}]}, "input[0].type"),
    ({"input": [user([{"type": "input_image", "file_id": "f"}])]}, "input[0]"),
    ({"input": [user("Hi"), {"type": "function_call_output", "call_id": "c1", "output": "1"}]}, "input"),
    ({"tools": [{"type": "function"}]}, "tools[0].name"),
    ({"tools": [LOCATE, LOCATE]}, "tools[1].name"),
    ({"tool_choice": "always"}, "tool_choice"),
    ({"tool_choice": {"type": "function", "name": "absent"}}, "tool_choice"),
    ({"text": {"format": {"type": "json_schema"}}}, "text.format.schema"),
    ({"temperature": 9}, "temperature"),
    ({"max_output_tokens": 0}, "max_output_tokens"),
    ({"metadata": {"a": 1}}, "metadata"),
    ({"prompt": {"id": "pmpt_1"}}, "prompt"),
    ({"conversation": "c", "previous_response_id": "r"}, "conversation"),
    ({"gateway": {"mode": "fast"}}, "gateway.mode"),
]


def test_bad_input_gets_400_that_names_the_field_and_leaves_nothing(gateway):
    answers = [post_response(gateway, **fields) for fields, _ in BAD]

    found = [(each.status_code, each.json()["error"]["param"].removesuffix("[...]")) for each in answers]
    assert found == [(400, param) for _, param in BAD]
    assert gateway.api("GET", "/api/sessions")["sessions"] == []


def test_a_failure_after_a_side_effect_is_one_that_no_client_retries(gateway, shop, model):
    model.will(call("pay"), fail(500), call("pay"), fail(500))

    whole, streamed = post_response(gateway), respond(gateway, stream=True)

    assert (whole.status_code, whole.headers["x-should-retry"]) == (400, "false")
    assert whole.json()["error"]["code"] == "side_effects_ran"
    assert (streamed["status"], streamed["error"]["code"], shop.paid) == ("failed", "invalid_prompt", [1, 1])


@pytest.mark.parametrize("name", ["agent", "test-model"])
def test_a_stream_that_breaks_ends_as_failed_with_its_items_closed(gateway, model, name):
    model.will(stream(chunk({"role": "assistant", "content": "The answer is"}), CUT))

    response = respond(gateway, model=name, stream=True)

    assert (response["status"], response["error"]["code"]) == ("failed", "server_error")
    assert (response.text, response["output"][0]["status"]) == ("The answer is", "incomplete")


def test_a_quiet_stream_is_kept_alive_with_events(shop, model):
    gateway, go_on = shop.open(limits={"keep_alive_seconds": 0.05}), threading.Event()
    model.will(say("Slowly does it.").but(until=go_on))
    kinds = []

    with gateway.http.stream("POST", "/v1/responses", json={"model": "agent", "input": "Hi", "stream": True}) as answer:
        for event in payloads(answer.iter_lines()):
            kinds.append(event["type"])
            if kinds.count("response.in_progress") > 2:
                go_on.set()

    assert (kinds[0], kinds.count("response.created"), kinds[-1]) == ("response.created", 1, "response.completed")


def test_the_loops_events_ride_on_the_stream_when_asked_for(gateway, model):
    model.will(call("echo"), say("Done."))

    response = respond(gateway, stream=True, gateway={"events": True})

    assert [each["gateway"]["event"] for each in response.events if "gateway" in each] == ["tool_call", "tool_result"]


def test_a_repeat_under_an_idempotency_key_gets_the_same_response(gateway, shop, model, streamed):
    model.will(call("pay"), say("Paid."))

    first, second = (respond(gateway, stream=streamed, headers={"idempotency-key": "k"}) for _ in range(2))

    assert (first, shop.paid) == (second, [1])
    eventually(lambda: not gateway.kit.gate)
    assert [each["session_id"] for each in gateway.api("GET", "/api/sessions")["sessions"]] == [first["id"]]


def test_tokens_are_estimated_with_the_history_and_the_tools(gateway, model):
    model.will(say("word " * 500))
    previous = respond(gateway, model="test-model")["id"]

    def count(**fields):
        return gateway.openai.responses.input_tokens.count(input="Hi", **fields).input_tokens

    assert 0 < count(model="test-model") < 20 < count(model="agent")
    assert count(model="test-model", previous_response_id=previous) > 400
    conversation = gateway.openai.conversations.create(items=[{"role": "system", "content": "word " * 500}])
    assert count(model="test-model", conversation=conversation.id) > 400
