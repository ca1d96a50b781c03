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
        ("chat", "temperature", 0.2, refusal("This model doesn't support the temperature field.")),
        ("chat", "frequency_penalty", 1, refusal("Penalty is not enabled for models/gemini-2.5-flash")),
        ("chat", "reasoning_effort", "high", refusal("`reasoning_effort` must be one of `none` or `default`")),
        ("chat", "reasoning_effort", "none", refusal("Reasoning is mandatory for this endpoint.")),
        ("chat", "service_tier", "flex", refusal("Flex is not available for this model.")),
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


def ask_as(gateway, model_name, person="ada", **fields):
    """Habits are a model's, so cases that name a model each can share a gateway."""
    options = {"mode": "auto", "tools": []}
    body = {"model": model_name, "messages": [user("Go")], "gateway": options, **fields}
    return gateway.http.post("/v1/chat/completions", json=body, headers={"x-user-id": person})


TOO_MANY_TOKENS = [
    "max_tokens: 32000 > 8192, which is the maximum allowed number of output tokens for claude-3-5-haiku-20241022",
    "max_tokens is too large: 32000. This model supports at most 8192 completion tokens, whereas you provided 32000.",
    "Invalid max_tokens value, the valid range of max_tokens is [1, 8192]",
    "`max_tokens` must be less than or equal to `8192`",
    "<400> InternalError.Algo.InvalidParameter: Range of max_tokens should be [1, 8192]",
    "It has a maxOutputTokens value of 32000 but the supported range is from 1 (inclusive) to 8193 (exclusive).",
    "The maximum tokens you requested exceeds the model limit of 8192.",
    "The parameter `max_tokens` is not valid: expected a value <= 8192, but got 32000 instead. Request id: 0217",
    "max_tokens参数非法：限制数值范围[1,8192]",
]


def test_a_value_out_of_the_providers_range_becomes_the_nearest_for_good(serve, model):
    gateway = serve()
    cases = [
        ("temperature", 1.8, "temperature: Input should be less than or equal to 1.5", 1.5),
        ("temperature", 0, "invalid params, temperature must be in (0.0, 1.0]", 0.01),
        ("temperature", 2, "Temperature should be in [0.0, 2.0)", 1.99),
        ("reasoning_effort", "max", 'level "max" not supported, valid levels: low, medium, high, xhigh', "xhigh"),
        *(("max_tokens", 32_000, words, 8192) for words in TOO_MANY_TOKENS),
    ]
    for number, (field, given, words, taken) in enumerate(cases):
        model.will(refusal(words), say("One."), say("Two."))
        for _ in range(2):
            reply = ask_as(gateway, f"model-{number}", **{field: given})
            assert (reply.json()["gateway"]["ignored"], model.last[field]) == ([field], taken), words


def test_what_one_users_request_is_refused_does_not_change_anothers(serve, model):
    gateway = serve()
    quoted = "max_tokens must be less than or equal to 20"
    cases = [
        (
            {"temperature": 0.3, "reasoning_effort": "high"},
            ["Unsupported parameter: 'temperature' is not supported with this model."],
            {"temperature": 0, "reasoning_effort": "none"},
        ),
        (
            {"temperature": 0, "top_p": 0.5},
            ["top_p must be 1 when using greedy sampling."],
            {"temperature": 0.7, "top_p": 0.5},
        ),
        (
            {"reasoning_effort": "utmost"},
            ["Unsupported value: 'reasoning_effort' does not support 'utmost' with this model."],
            {"reasoning_effort": "high"},
        ),
        (
            {"service_tier": "scale"},
            ["Unsupported value: 'service_tier' does not support 'scale' with this model."],
            {"service_tier": "flex"},
        ),
        ({"top_k": -5}, ["Unsupported value: 'top_k' does not support -5."], {"top_k": 5}),
        ({"stop": list("vwxyz")}, ["Invalid 'stop': array too long."], {"stop": ["z"]}),
        (
            {"max_tokens": 8000},
            ["max_tokens must be less than or equal to 2000, which is what the prompt leaves."],
            {"max_tokens": 4000},
        ),
        (
            {"max_tokens": 500, "service_tier": quoted},
            [f"Unsupported value: 'service_tier' does not support '{quoted}'."] * 2,
            {"max_tokens": 4000},
        ),
        (
            {"service_tier": "unsupported parameter: max_tokens", "max_tokens": 500},
            ["Unsupported value: 'service_tier' does not support 'unsupported parameter: max_tokens'."],
            {"max_tokens": 4000},
        ),
    ]
    for number, (adas, refusals, bobs) in enumerate(cases):
        model.will(*map(refusal, refusals), say("One."), say("Two."))

        assert ask_as(gateway, f"model-{number}", **adas).status_code == 200, refusals
        reply = ask_as(gateway, f"model-{number}", "bob", **bobs)

        assert {name: model.last.get(name) for name in bobs} == bobs, refusals
        assert not reply.json()["gateway"].get("ignored")


def test_a_limit_that_overruns_the_window_is_cut_to_the_room_for_that_request_alone(serve, model):
    gateway = serve()
    words = "This model's maximum context length is 16000 tokens and your request has 1000 input tokens."
    model.will(refusal(f"'max_tokens' is too large: 20000. {words}"), say("One."), say("Two."))

    replies = [as_claude(gateway, "test-model") for _ in range(2)]

    assert [each["max_tokens"] for each in model.requests] == [20_000, 15_000, 20_000]
    assert replies[0]["gateway"]["ignored"] == ["max_tokens"]


def test_a_model_that_reasons_with_tools_only_in_responses_keeps_its_effort(serve, model):
    model.will(
        refusal(
            "Function tools with reasoning_effort are not supported for gpt-5.4 in /v1/chat/completions. "
            "Please use /v1/responses instead."
        ),
        say("Hi."),
    )

    as_agent(serve(), reasoning_effort="high")

    assert model.last.native["reasoning"]["effort"] == "high"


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


def test_a_chat_server_that_names_the_sequence_is_believed_if_the_client_gave_it(serve, model):
    gateway = serve()
    for named, matched in [
        ({"stop_reason": "END"}, "END"),
        ({"matched_stop": "END"}, "END"),
        ({"matched_stop": "<|im_end|>"}, None),
        ({"stop_reason": 151645}, None),
    ]:
        model.will(whole({"choices": [{"message": {"content": "One "}, "finish_reason": "stop", **named}]}))

        assert as_claude(gateway, stop_sequences=["END"])["stop_sequence"] == matched


def test_a_refused_stop_is_made_up_for_in_any_words_and_the_first_to_end_wins(serve, model):
    gateway = serve()
    stops = ["a big dog", "big", *(f"never {number}" for number in range(3000))]
    refusals = [
        "Argument not supported on this model: stop",
        "This model doesn't support the stopSequences field.",
        "Invalid 'stop': array too long. Expected an array with maximum length 4.",
    ]
    for number, words in enumerate(refusals):
        model.will(refusal(words), say("It is a big dog."), say("It is never 12 or more."))

        replies = [ask_as(gateway, f"model-{number}", stop=stops).json() for _ in range(2)]

        assert [each["choices"][0]["message"]["content"] for each in replies] == ["It is a ", "It is "]
        assert [each["gateway"]["stop_sequence"] for each in replies] == ["big", "never 1"]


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
