"""A field that only tunes a reply never fails a request that the gateway wrote."""

import json
import threading

import openai
import pytest

from tests.support.gateways import user
from tests.support.model import DONE, call, chunk, fail, say, stream, whole

pytestmark = pytest.mark.slow

KEY = {"api_key": "upstream-secret"}


def refusal(message, **more):
    return whole({"error": {"message": message, "type": "invalid_request_error", **more}}, 400)


def post(gateway, path, **body):
    reply = gateway.http.post(f"/v1/{path}", json=body)
    assert reply.status_code == 200, reply.text
    return reply.json()


def as_agent(gateway, **fields):
    return post(gateway, "chat/completions", model="agent", messages=[user("Go")], **fields)


def as_claude(gateway, model="agent", **fields):
    return post(gateway, "messages", model=model, max_tokens=20_000, messages=[user("Go")], **fields)


MISTRAL = whole({"message": {"detail": [{"type": "extra_forbidden", "loc": ["body", "top_k"], "msg": "Extra"}]}}, 422)


@pytest.mark.parametrize(
    ("api", "field", "value", "refused"),
    [
        ("messages", "temperature", 0.2, refusal("`temperature` is deprecated for this model.")),
        ("messages", "top_k", 5, refusal("top_k: Extra inputs are not permitted")),
        ("responses", "top_p", 0.5, refusal("Unsupported parameter: 'top_p' is not supported with this model.")),
        ("responses", "temperature", 0, refusal("No.", param="temperature", code="unsupported_parameter")),
        (
            "chat",
            "temperature",
            0.2,
            refusal("Unsupported value: 'temperature' does not support 0.2 with this model. Only the default (1) is."),
        ),
        ("chat", "temperature", 0.2, refusal("invalid temperature: only 1 is allowed for this model")),
        ("chat", "presence_penalty", 1, refusal("Model grok-4 does not support parameter presencePenalty.")),
        ("chat", "seed", 1, refusal('Invalid JSON payload received. Unknown name "seed": Cannot find field.')),
        ("chat", "reasoning_effort", "low", refusal('"llama3" does not support thinking')),
        ("chat", "reasoning_effort", "low", refusal("Unrecognized request argument supplied: reasoning_effort")),
        ("chat", "top_k", 5, MISTRAL),
    ],
)
def test_a_refused_field_is_left_out_for_good_and_named(serve, model, field, value, refused):
    gateway = serve()
    model.checks_other_apis = False
    model.will(refused, say("One."), say("Two."), say("Three."))

    replies = [as_agent(gateway, **{field: value}), as_agent(gateway, **{field: value}), as_agent(gateway)]

    assert [field in each.native for each in model.requests] == [True, False, False, False]
    assert [each["gateway"].get("ignored") for each in replies] == [[field], [field], None]


def test_a_value_that_no_model_takes_is_its_senders_fault_and_teaches_nothing(serve, model):
    gateway = serve()
    model.will(refusal("Invalid 'temperature': Expected a value <= 2, but got 9.", param="temperature"), say("Hi."))

    with pytest.raises(openai.BadRequestError, match="Expected a value"):
        gateway.chat("Go", model="agent", temperature=9)
    as_agent(gateway, temperature=0.5)

    assert model.last["temperature"] == 0.5


def test_a_temperature_is_lowered_to_the_providers_highest(serve, model):
    model.will(refusal("temperature: Input should be less than or equal to 1.5"), say("Hi."))

    assert as_agent(serve(), temperature=1.8)["gateway"]["ignored"] == ["temperature"]
    assert model.last["temperature"] == 1.5


@pytest.mark.parametrize("api", ["messages"])
def test_of_two_fields_that_clash_one_is_left_out_only_beside_the_other(serve, model):
    gateway = serve()
    model.will(refusal("`temperature` and `top_p` cannot both be specified for this model."), say("A."), say("B."))

    as_agent(gateway, temperature=0.5, top_p=0.9)
    as_agent(gateway, top_p=0.9)

    sent = [(each.native.get("temperature"), each.native.get("top_p")) for each in model.requests]
    assert sent == [(0.5, 0.9), (0.5, None), (None, 0.9)]


def test_an_effort_that_the_model_lacks_becomes_the_nearest_and_others_stay(serve, model):
    gateway = serve()
    model.will(refusal('invalid reasoning value: "max" (must be "high", "medium", "low", or "none")'))
    model.always(say("Hi."))

    first = as_claude(gateway, output_config={"effort": "max"})
    second = as_claude(gateway, output_config={"effort": "low"})

    assert [each["reasoning_effort"] for each in model.requests] == ["max", "high", "low"]
    assert (first["gateway"]["ignored"], second["gateway"]["ignored"]) == (["output_config.effort"], [])


@pytest.mark.parametrize("api", ["messages"])
@pytest.mark.parametrize(
    ("given", "words", "taken"),
    [
        (
            {"type": "enabled", "budget_tokens": 2000},
            '"thinking.type.enabled" is not supported for this model. Use "thinking.type.adaptive".',
            {"type": "adaptive", "display": "summarized"},
        ),
        (
            {"type": "disabled"},
            '"thinking.type.disabled" is not supported for this model. Use "thinking.type.between_tools".',
            {"type": "between_tools"},
        ),
        ({"type": "disabled"}, '"thinking.type.disabled" is not supported for this model.', None),
        (
            {"type": "adaptive", "display": "updates"},
            "thinking.adaptive.display: Input should be 'summarized' or 'omitted'",
            {"type": "adaptive"},
        ),
    ],
)
def test_thinking_is_asked_for_in_the_words_that_the_model_takes(serve, model, given, words, taken):
    model.checks_other_apis = False
    model.will(refusal(words), say("Hi."))

    reply = as_claude(serve(), thinking=given)

    assert model.last.native.get("thinking") == taken
    assert [name.partition(".")[0] for name in reply["gateway"]["ignored"]] == ["thinking"]


@pytest.mark.parametrize("api", ["messages"])
def test_claude_is_asked_for_the_reasoning_that_a_client_wants(serve, model):
    gateway = serve()
    model.always(say("Hi."))

    as_agent(gateway, reasoning_effort="low")
    post(gateway, "responses", model="agent", input="Go", reasoning={"summary": "detailed"})
    post(gateway, "responses", model="agent", input="Go", reasoning={"effort": "low"})
    as_agent(gateway, reasoning_effort="none")

    shown = {"type": "adaptive", "display": "summarized"}
    assert [each.native["thinking"] for each in model.requests] == [
        shown,
        shown,
        {"type": "adaptive"},
        {"type": "disabled"},
    ]


@pytest.mark.parametrize("api", ["responses"])
def test_a_summary_is_asked_for_and_given_up_in_silence_where_the_client_did_not_name_it(serve, model):
    unverified = refusal("Your organization must be verified.", param="reasoning.summary", code="unsupported_value")
    model.will(unverified, say("Hi."))

    reply = as_claude(serve(), thinking={"type": "adaptive", "display": "summarized"})

    assert [each.native.get("reasoning") for each in model.requests] == [{"summary": "auto"}, None]
    assert reply["gateway"]["ignored"] == []


@pytest.mark.parametrize("api", ["messages"])
def test_an_enforced_schema_has_only_what_anthropic_takes(serve, model):
    cat = {"type": "object", "properties": {"born": {"type": "string", "format": "date"}}, "x-kind": "cat"}
    dog = {"type": "object", "properties": {"photo": {"type": "string", "format": "binary"}}}
    pet = {"oneOf": [cat, dog], "discriminator": {"propertyName": "kind"}}
    wanted = {"name": "pet", "schema": {"type": "object", "properties": {"pet": pet}}}
    model.will(say("{}"))

    as_agent(serve(), response_format={"type": "json_schema", "json_schema": wanted})

    sent = model.last.native["output_config"]["format"]["schema"]["properties"]["pet"]
    assert list(sent) == ["anyOf"]
    assert sent["anyOf"][0]["properties"]["born"] == {"type": "string", "format": "date"}
    assert sent["anyOf"][0]["description"] == '(x-kind: "cat")'
    assert sent["anyOf"][1]["properties"]["photo"] == {"type": "string", "description": '(format: "binary")'}


# Stop sequences


@pytest.mark.parametrize("api", ["responses"])
def test_where_the_api_has_no_stop_the_gateway_cuts_the_text(serve, model, streamed):
    gateway = serve()
    model.will(say("One two. Obs is Observation: made up") + call("calculator", expression="1"), say("Only Obs"))

    cut = gateway.chat("Go", model="agent", stop=["END", "is Observation:"], stream=streamed)
    whole_text = gateway.chat("Go", model="agent", stop="Observation:", stream=streamed)

    assert (cut.text, whole_text.text) == ("One two. Obs ", "Only Obs")
    assert len(model.requests) == 2  # the call after the stop never ran


@pytest.mark.parametrize("api", ["responses", "messages"])
def test_a_messages_client_is_told_which_sequence_matched(serve, model, api):
    stopped = {"type": "message", "content": [{"type": "text", "text": "One "}], "stop_reason": "stop_sequence"}
    model.will(say("One END two") if api == "responses" else whole(stopped | {"stop_sequence": "END"}))

    reply = as_claude(serve(), stop_sequences=["END"])

    assert (reply["content"][0]["text"], reply["stop_reason"], reply["stop_sequence"]) == (
        "One ",
        "stop_sequence",
        "END",
    )
    assert reply["gateway"]["ignored"] == []


def test_a_model_that_refuses_stop_is_hung_up_on_at_the_sequence_and_still_billed(serve, model):

    refused = refusal("Unsupported parameter: 'stop' is not supported with this model.")
    model.will(refused, stream(chunk({"content": "One E"}), chunk({"content": "ND two"}), threading.Event(), DONE))
    body = {"model": "agent", "messages": [user("Go")], "stop": ["END"], "stream": True}

    events = serve().http.post("/v1/chat/completions", json=body | {"stream_options": {"include_usage": True}}).text

    chunks = [json.loads(line[6:]) for line in events.splitlines() if line.startswith("data: {")]
    assert "".join(each["choices"][0]["delta"].get("content") or "" for each in chunks[:-1]) == "One "
    assert chunks[-2]["gateway"]["stop_sequence"] == "END"
    assert chunks[-1]["usage"]["completion_tokens"] > 0


# What the gateway can change in a relay too


@pytest.mark.parametrize("name", ["agent", "test-model"])
def test_a_refused_developer_role_is_learnt(serve, model, name):
    gateway = serve()
    model.will(refusal("messages[0].role: unknown variant `developer`, expected one of `system`, `user`"))
    model.always(say("Hi."))
    agentless = {"mode": "auto"} if name == "agent" else {}

    for _ in range(2):
        gateway.chat([{"role": "developer", "content": "Hush."}, user("Go")], model="test-model", **agentless)

    assert [each.roles[0] for each in model.requests] == ["developer", "system", "system"]


@pytest.mark.parametrize("name", ["agent", "test-model"])
def test_refused_stream_options_are_learnt(serve, model, name):
    gateway = serve(upstream={"prices": {"*": {"input": 1}}})
    model.will(refusal("Unknown parameter: 'stream_options'."), say("One."), say("Two."))

    texts = [gateway.chat("Go", model=name, stream=True).text for _ in range(2)]

    assert texts == ["One.", "Two."]
    assert ["stream_options" in each for each in model.requests] == [True, False, False]


# Credentials and credit


@pytest.mark.parametrize("api", ["messages"])
def test_the_key_goes_in_one_header_and_moves_where_a_provider_wants_a_bearer(serve, model):
    gateway = serve(upstream=KEY)
    model.checks_other_apis = False
    model.will(say("One."), fail(401, "No auth credentials found"), say("Two."), say("Three."))

    for _ in range(3):
        as_agent(gateway)

    sent = [(each.headers.get("x-api-key"), each.headers.get("authorization")) for each in model.requests]
    assert sent == [("upstream-secret", None)] * 2 + [(None, "Bearer upstream-secret")] * 2


def test_anthropics_spend_limit_falls_back(serve, model, new_model):
    spare = new_model()
    upstreams = [
        {"name": "main", "base_url": model.url, "default_model": "test-model", "fallback": "spare"},
        {"name": "spare", "base_url": spare.url},
    ]
    model.will(refusal("You have reached your specified workspace API usage limits. You will regain access soon."))
    spare.will(say("Hi."))

    assert serve(upstreams=upstreams).chat("Go", model="agent").text == "Hi."
