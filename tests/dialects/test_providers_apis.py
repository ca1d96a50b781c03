"""A Chat client whose upstream speaks only Responses or Messages."""

import base64
import itertools
import json

import openai
import pytest

from tests.support import messages_api
from tests.support.apis import in_other_apis
from tests.support.gateways import assistant, function, payloads, result, system, user
from tests.support.model import call, named_event, say, stream, whole

MODES = pytest.mark.parametrize("mode", ["standard", "auto"])
responses_only = pytest.mark.parametrize("api", ["responses"])
messages_only = pytest.mark.parametrize("api", ["messages"])

PNG, PDF = base64.b64encode(b"a picture").decode(), base64.b64encode(b"%PDF-1.7").decode()
PARTS = [
    {"type": "text", "text": "What are these?"},
    {"type": "image_url", "image_url": {"url": f"data:image/png;base64,{PNG}"}},
    {"type": "image_url", "image_url": {"url": "https://example.com/a.jpg", "detail": "low"}},
    {"type": "file", "file": {"filename": "a.pdf", "file_data": f"data:application/pdf;base64,{PDF}"}},
]
SAVED = "[Files in the workspace: a.pdf]"
SCHEMA = {"type": "object", "properties": {"x": {"type": "integer", "minimum": 0}}}
FORMAT = {"type": "json_schema", "json_schema": {"name": "point", "schema": SCHEMA, "strict": True}}


def thinking(thought, **fields):
    return say(None, reasoning_content=thought, **fields)


def thoughts_in(request):
    """The reasoning that a request gave back, in any API."""
    body = request.native
    items = [part["text"] for item in body.get("input", ()) for part in item.get("summary", ())]
    turns = body.get("messages", ())
    blocks = [block for turn in turns if isinstance(turn["content"], list) for block in turn["content"]]
    fields = [turn["reasoning_content"] for turn in turns if "reasoning_content" in turn]
    return items + [block["thinking"] for block in blocks if "thinking" in block] + fields


@responses_only
@MODES
def test_images_files_and_settings_in_responses(gateway, model, mode):
    model.will(say('{"x": 1}'))

    fields = {"response_format": FORMAT, "max_tokens": 99, "reasoning_effort": "low", "seed": 1, "top_k": 3}
    gateway.chat([system("Be brief."), user(PARTS)], mode=mode, allow=[], **fields)

    assert model.last.native == {
        "model": "test-model",
        "input": [
            {"type": "message", "role": "system", "content": "Be brief."},
            {
                "type": "message",
                "role": "user",
                "content": [
                    {"type": "input_text", "text": "What are these?"},
                    {"type": "input_image", "image_url": f"data:image/png;base64,{PNG}", "detail": "auto"},
                    {"type": "input_image", "image_url": "https://example.com/a.jpg", "detail": "low"},
                    {"type": "input_file", **PARTS[3]["file"]},
                    *([{"type": "input_text", "text": SAVED}] if mode == "auto" else []),
                ],
            },
        ],
        "store": False,
        "include": ["reasoning.encrypted_content"],
        "max_output_tokens": 99,
        "reasoning": {"effort": "low", "summary": "auto"},
        "text": {"format": {"type": "json_schema", **FORMAT["json_schema"]}},
        "top_k": 3,
    }


@messages_only
@MODES
def test_images_files_and_settings_in_messages(gateway, model, mode):
    model.will(say('{"x": 1}'))
    cached = {"cache_control": {"type": "ephemeral"}}

    fields = {"response_format": FORMAT, "max_tokens": 99, "reasoning_effort": "low", "stop": "END", "user": "u"}
    gateway.chat([system("Be brief."), user(PARTS)], mode=mode, allow=[], **fields)

    closed = {
        "type": "object",
        "properties": {"x": {"type": "integer", "description": "(minimum: 0)"}},
        "additionalProperties": False,
    }
    document = {"type": "base64", "media_type": "application/pdf", "data": PDF}
    content = [
        {"type": "text", "text": "What are these?"},
        {"type": "image", "source": {"type": "base64", "media_type": "image/png", "data": PNG}},
        {"type": "image", "source": {"type": "url", "url": "https://example.com/a.jpg"}},
        {"type": "document", "source": document, "title": "a.pdf"},
        *([{"type": "text", "text": SAVED}] if mode == "auto" else []),
    ]
    content[-1] |= cached
    assert model.last.native == {
        "model": "test-model",
        "system": [{"type": "text", "text": "Be brief.", **cached}],
        "messages": [{"role": "user", "content": content}],
        "max_tokens": 99,
        "stop_sequences": ["END"],
        "thinking": {"type": "adaptive", "display": "summarized"},
        "output_config": {"effort": "low", "format": {"type": "json_schema", "schema": closed}},
    }
    assert model.last.headers["x-api-key"] == "upstream-secret"


@in_other_apis
def test_standard_mode_translates_a_round_of_parallel_calls_and_keeps_the_reasoning(gateway, model, streamed):
    model.will(thinking("Two cities.") + say("Looking.") + call("locate", city="Oslo") + call("locate", city="Rome"))
    model.will(say("Both."))
    asked = {"tools": [function("locate", city="string")], "stream": streamed}

    reply = gateway.chat("Where?", **asked)
    resent = assistant(reply.text) | {"tool_calls": reply.calls}
    final = gateway.chat([user("Where?"), resent, *(result(each["id"], "Here") for each in reply.calls)], **asked)

    assert [json.loads(each["function"]["arguments"])["city"] for each in reply.calls] == ["Oslo", "Rome"]
    assert (reply.message["reasoning_content"], reply.finish_reason, reply.gateway) == (
        "Two cities.",
        "tool_calls",
        None,
    )
    assert (final.text, model.last.roles) == ("Both.", ["user", "assistant", "tool", "tool"])
    assert (thoughts_in(model.last), model.refusals) == (["Two cities."], [])


@in_other_apis
def test_sealed_reasoning_goes_back_in_later_steps_and_turns_and_never_to_the_client(shop, model, streamed):
    gateway = shop.open()
    model.will(thinking("First.") + call("echo"), thinking("Second.") + say("Zero."), say("Yes."))

    reply = gateway.chat("Go", mode="auto", session="s", stream=streamed)
    gateway.chat("Sure?", mode="auto", session="s", stream=streamed)

    assert [thoughts_in(each) for each in model.requests] == [[], ["First."], ["First.", "Second."]]
    assert not model.refusals
    assert reply.message.keys() <= {"role", "content", "refusal", "reasoning_content"}


@responses_only
def test_a_phase_goes_back_with_its_text(shop, model, streamed):
    gateway = shop.open()
    model.will(say("Looking.", phase="commentary") + call("echo"), say("Zero.", phase="final_answer"), say("Yes."))

    for text in ("Go", "Sure?"):
        gateway.chat(text, mode="auto", session="s", stream=streamed)

    said = [item for item in model.last.native["input"] if item.get("role") == "assistant"]
    assert [item["phase"] for item in said] == ["commentary", "final_answer"]


@responses_only
def test_with_no_session_an_answers_reasoning_and_phase_go_back_too(gateway, model):
    model.will(thinking("Easy.") + say("Zero.", phase="final_answer"), say("Yes."))

    gateway.chat("Go", mode="auto")
    gateway.chat([user("Go"), assistant("Zero."), user("Sure?")], mode="auto")

    assert (thoughts_in(model.last), model.last.native["input"][2]["phase"]) == (["Easy."], "final_answer")


@messages_only
def test_stale_thinking_is_left_out_once_and_new_thinking_goes_back(shop, model):
    gateway = shop.open()
    model.will(thinking("Old.") + say("One."), thinking("New.") + say("Two."), say("Three."))

    gateway.chat("1", mode="auto", session="s", allow=["echo"])
    replies = [gateway.chat(text, mode="auto", session="s", allow=["pay"]).text for text in "23"]

    assert (replies, len(model.refusals)) == (["Two.", "Three."], 1)
    assert [thoughts_in(each) for each in model.requests] == [[], ["Old."], [], ["New."]]


@messages_only
def test_a_thinking_model_that_is_forced_to_call_names_the_cause(shop):
    with pytest.raises(openai.BadRequestError, match="cannot be forced to call a tool") as caught:
        shop.open().chat("Go", mode="auto", tool_choice="required", reasoning_effort="high")

    assert caught.value.param == "tool_choice"


@messages_only
def test_cache_breakpoints_follow_the_conversation_unless_the_client_sets_its_own(shop, model):
    gateway = shop.open()
    model.will(call("echo", x=1), call("echo", x=2), say("Done."), say("Hello."))

    def marks(request):
        body = request.native
        blocks = [body["tools"][-1], *(turn["content"][-1] for turn in body["messages"])]
        return [index for index, block in enumerate(blocks) if "cache_control" in block]

    gateway.chat("Go", mode="auto")
    gateway.chat([user([{"type": "text", "text": "Hi", "cache_control": {"type": "ephemeral"}}])], mode="auto")

    assert [marks(each) for each in model.requests] == [[0, 1], [0, 1, 3], [0, 3, 5], [1]]


@messages_only
@MODES
def test_usage_counts_what_anthropics_cache_read_and_wrote(gateway, model, mode, streamed):
    counts = {"input_tokens": 5, "cache_read_input_tokens": 100, "cache_creation_input_tokens": 20, "output_tokens": 7}
    message = messages_api.whole(say("Hi."), [], {"model": "m"}, "") | {"usage": counts}
    model.will(stream(*map(named_event, messages_api.events(message))) if streamed else whole(message))

    options = {"stream_options": {"include_usage": True}} if streamed else {}
    usage = gateway.chat("Hi", mode=mode, stream=streamed, **options).usage

    assert (usage["prompt_tokens"], usage["completion_tokens"], usage["total_tokens"]) == (125, 7, 132)
    assert usage["prompt_tokens_details"] == {"cached_tokens": 100, "cache_write_tokens": 20}


@messages_only
@MODES
def test_an_error_in_a_stream_reaches_the_client_in_its_own_envelope(gateway, model, mode):
    opening = itertools.islice(messages_api.events(messages_api.whole(say("Half way"), [], {"model": "m"}, "")), 4)
    overloaded = messages_api.error("Overloaded", "overloaded_error")
    model.will(stream(*map(named_event, [*opening, overloaded])), whole(overloaded, 529))

    *_, text, last = payloads(gateway.post_chat(stream=True, gateway={"mode": mode}).text.splitlines())
    refused = gateway.post_chat(gateway={"mode": mode})

    assert text["choices"][0]["delta"] == {"content": "Half"}
    assert "Overloaded" in last["error"]["message"]
    assert (refused.status_code, refused.json().keys()) == (503, {"error"})


@in_other_apis
@MODES
@pytest.mark.parametrize("field", [{"logit_bias": {"1": 5}}, {"logprobs": True}], ids=str)
def test_a_field_that_no_api_can_carry_is_refused_by_name(gateway, model, mode, field):
    with pytest.raises(openai.BadRequestError, match="no place for it") as caught:
        gateway.chat("Hi", mode=mode, **field)

    assert ([caught.value.param], model.requests) == (list(field), [])


def test_the_first_api_that_can_carry_a_request_is_used_and_standard_mode_relays_its_own(serve, model):
    gateway = serve(upstream={"apis": ["responses", "chat"]})
    model.always(say("Hi."))

    gateway.chat("Hi", mode="auto")
    gateway.chat("Hi", mode="auto", stop="END")
    gateway.chat("Hi")

    assert [each.path for each in model.requests] == ["/v1/responses", *["/v1/chat/completions"] * 2]


@in_other_apis
def test_a_plain_completion_such_as_a_rewrite_uses_the_upstreams_api_and_params(serve, model):
    gateway = serve(upstream={"params": {"top_k": 3}})
    model.will(say("Rewritten."))

    text, usage = gateway.run(gateway.kit.models.complete([user("Rewrite")], max_tokens=50))

    assert (text, usage["total_tokens"], model.last["top_k"]) == ("Rewritten.", 15, 3)
    assert "cache_control" not in json.dumps(model.last.native)


@pytest.mark.parametrize(("first", "second"), list(itertools.product(["chat", "responses", "messages"], repeat=2)))
def test_a_conversation_changes_provider_and_back_and_each_gets_only_its_own_reasoning(shop, new_model, first, second):
    a, b = new_model(api=first), new_model(api=second)
    upstreams = [
        {"name": name, "base_url": each.url, "apis": [each.api], "models": [name]}
        for name, each in (("a", a), ("b", b))
    ]
    gateway = shop.open(upstreams=upstreams)
    a.will(thinking("A.") + call("echo", x=1), say("One."), say("Three."))
    b.will(thinking("B.") + call("echo", x=2), say("Two."))

    replies = [gateway.chat("Go", model=name, mode="auto", session="s").text for name in "aba"]

    assert (replies, a.refusals + b.refusals) == (["One.", "Two.", "Three."], [])
    assert (thoughts_in(a.last), thoughts_in(b.last)) == (["A."], ["B."])
    assert [text for text in a.last.texts if text] == ["Go", "1", "One.", "Go", "2", "Two.", "Go"]
