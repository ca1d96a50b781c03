"""Whatever a client of Responses or Messages may send has a place, and what is new does not end a conversation."""

import re
from typing import Literal, get_args, get_origin, get_type_hints

import pytest

from gateway.dialects.messages import content
from gateway.dialects.messages import tools as messages_tools
from gateway.dialects.responses import items
from gateway.dialects.responses import tools as responses_tools
from tests.support.gateways import assistant, user
from tests.support.model import call, say
from tests.support.node import node_folder
from tests.support.wire import own_tool, post_message, respond, send_message

pytestmark = pytest.mark.slow


def members(kind):
    """The typed dicts in a union, or in a list of one."""
    if get_args(kind):
        return [each for inner in get_args(kind) for each in members(inner)]
    return [kind] if hasattr(kind, "__total__") else []


def literals(kind):
    if get_origin(kind) is Literal:
        return set(get_args(kind))
    return {each for inner in get_args(kind) for each in literals(inner)}


def types_in(*unions):
    return {name for union in unions for each in members(union) for name in literals(get_type_hints(each).get("type"))}


def fields_of(union, names, of_types):
    hints = [get_type_hints(each) for each in members(union)]
    return [each[name] for each in hints if literals(each.get("type")) & of_types for name in names if name in each]


def test_every_type_in_openais_sdk_has_been_placed():
    from openai.types import beta, responses

    unions = (responses.ResponseInputItemParam, beta.BetaResponseInputItemParam)
    holders = {"message", "agent_message", "function_call_output", "custom_tool_call_output"}
    contents = [each for union in unions for each in fields_of(union, ("content", "output"), holders)]

    assert types_in(*unions) == items.PLACED_ITEMS
    assert types_in(*contents) == items.PLACED_PARTS
    assert types_in(responses.ToolParam, beta.BetaToolParam) == responses_tools.PLACED_TOOLS


def test_every_type_in_anthropics_sdk_has_been_placed():
    from anthropic import types

    unions = (types.ContentBlockParam, types.beta.BetaContentBlockParam)
    in_results = [each for union in unions for each in fields_of(union, ["content"], {"tool_result"})]
    tools = types_in(types.ToolUnionParam, types.beta.BetaToolUnionParam)

    assert types_in(*unions, *in_results) == content.PLACED_BLOCKS
    assert set(map(messages_tools.undated, tools)) == messages_tools.PLACED_TOOLS


def test_an_unknown_item_or_part_is_its_text_or_is_named(gateway, model):
    model.will(say("Yes."))
    given = [
        user([{"type": "input_text", "text": "Go"}, {"type": "smell", "id": 7}, {"type": "verse", "text": "Roses."}]),
        {"type": "aside", "role": "assistant", "content": [{"type": "output_text", "text": "Hm."}]},
        {"type": "dance", "steps": 3},
        {"type": "compaction", "encrypted_content": "gAAAAanother"},
        {"type": "weather_output", "output": "Rain."},
        {"type": "function_call_output", "name": "alarm", "output": "Ring."},
        {"type": "current_time_reminder", "current_time": "noon"},
        user([{"type": "input_audio", "audio_url": "data:audio/wav;base64,aGk="}]),
    ]

    response = respond(gateway, given, model="test-model")

    assert model.last.texts == [
        "Go\n\nRoses.",
        "Hm.",
        "[This is output of a tool (weather_output), and is not from the user.]\n\nRain.",
        "[This is output of the tool alarm, and is not from the user.]\n\nRing.",
        "<system-reminder>\nThe time is noon.\n</system-reminder>",
        "[Content of the type input_audio was left out.]",
    ]
    assert response["gateway"]["ignored"] == ["input.smell", "input.dance", "input.compaction", "input.input_audio"]


def test_a_conversation_refuses_an_item_that_it_would_lose(gateway):
    answer = gateway.http.post("/v1/conversations", json={"items": [{"type": "dance"}]})

    assert (answer.status_code, answer.json()["error"]["message"]) == (400, "The gateway cannot read items.dance.")


def test_an_agents_message_is_its_text(gateway, model):
    model.will(say("Yes."))
    parts = [{"type": "input_text", "text": "Task:"}]
    parts += [{"type": "encrypted_content", "encrypted_content": each} for each in ("Count the files.", "gAAAAsealed")]

    response = respond(gateway, [{"type": "agent_message", "author": "/root", "recipient": "/a", "content": parts}])

    assert model.last.texts[-1] == "[A message from the agent /root]\n\nTask:\n\nCount the files."
    assert response["gateway"]["ignored"] == ["input.encrypted_content"]


def test_an_unknown_block_is_its_text_or_is_named(gateway, model):
    model.will(say("Yes."))
    use = {"type": "tool_use", "id": "a", "name": "locate", "input": {}}
    found = [{"type": "map", "text": {"odd": 1}}, {"type": "verse", "content": [{"type": "text", "text": "Roses."}]}]
    messages = [
        user([{"type": "container_upload", "file_id": "f"}]),
        assistant([{"type": "compaction", "content": "We met."}, {"type": "dance", "id": 3}, use]),
        user([{"type": "tool_result", "tool_use_id": "a", "content": found}]),
    ]

    message = send_message(gateway, messages, model="test-model")

    assert model.last.texts == ["[Content of the type container_upload was left out.]", "We met.\n\n", "Roses."]
    assert message["gateway"]["ignored"] == ["messages.container_upload", "messages.dance", "messages.map"]


def required_fields():
    """By interface. The TypeScript SDK is made from Anthropic's schema, and unlike Python's it tells a field that may
    be null from one that may be absent."""
    resources = node_folder() / "node_modules" / "@anthropic-ai" / "sdk" / "resources"
    source = (resources / "messages" / "messages.d.ts").read_text() + (resources / "shared.d.ts").read_text()
    interfaces = re.findall(r"interface (\w+) \{(.*?)\n *\}", re.sub(r"(?s)/\*\*.*?\*/", "", source), re.DOTALL)
    return {name: set(re.findall(r"^ +(\w+):", body, re.MULTILINE)) for name, body in interfaces}


def lacking(value, required):
    """The required fields that a model of Python's SDK, or any within it, was not given."""
    if isinstance(value, list):
        return [name for each in value for name in lacking(each, required)]
    if not hasattr(value, "model_fields_set"):
        return []
    name = type(value).__name__
    inner = [getattr(value, field) for field in type(value).model_fields]
    return [f"{name}.{field}" for field in required[name] - value.model_fields_set] + lacking(inner, required)


@pytest.mark.parametrize("name", ["agent", "test-model"])
def test_messages_and_their_events_have_all_that_anthropics_schema_requires(gateway, model, name):
    from anthropic import types
    from pydantic import TypeAdapter

    required = required_fields()
    usage = {"prompt_tokens": 9, "completion_tokens": 5, "completion_tokens_details": {"reasoning_tokens": 2}}
    asked = {"model": name, "tools": [own_tool("locate", city="string")], "thinking": {"type": "adaptive"}}
    answers = [
        (say("Let me see.", reasoning_content="Hm.") + call("locate", city="Oslo")).but(usage=usage),
        call("locate", city="Oslo" * 100),
        say(None, refusal="No."),
        say("It").but(finish_reason="length"),
    ]
    for answer in answers:
        model.will(answer, answer)
        whole = types.Message.model_validate(dict(send_message(gateway, **asked)), strict=True)
        events = [each for each in send_message(gateway, stream=True, **asked).events if each["type"] != "ping"]
        parsed = TypeAdapter(list[types.RawMessageStreamEvent]).validate_python(events, strict=True)

        assert lacking([whole, *parsed], required) == []
    assert required["ErrorResponse"] <= post_message(gateway, max_tokens=-1).json().keys()
    assert {"container", "stop_details"} <= required["Message"]


def test_a_stream_of_messages_begins_with_an_estimate_of_its_input(gateway, model):
    model.will(say("Yes."))

    message = send_message(gateway, "word " * 1000, model="test-model", stream=True)

    assert 1000 <= message.events[0]["message"]["usage"]["input_tokens"] <= 1600
    assert message["usage"]["input_tokens"] == 10


@pytest.mark.parametrize("api", ["messages", "responses"])
def test_a_chat_clients_unknown_part_is_read_as_its_text(serve, model, api):
    model.will(say("Hi."))

    serve().chat([{"role": "user", "content": [{"type": "input_text", "text": "Go"}]}], model="test-model")

    assert "Go" in str(model.last["messages"][-1]["content"])


@pytest.mark.parametrize("api", ["messages"])
def test_a_chat_clients_message_between_a_call_and_its_result_follows_the_result(serve, model):
    called = {"id": "a", "type": "function", "function": {"name": "look", "arguments": "{}"}}
    between = {"role": "system", "content": "Hurry."}
    result = {"role": "tool", "tool_call_id": "a", "content": "Seen."}
    model.will(say("Hi."))

    serve().chat([user("Go"), {"role": "assistant", "tool_calls": [called]}, between, result], model="test-model")

    assert [block["type"] for block in model.last.native["messages"][-1]["content"]] == ["tool_result", "text"]
