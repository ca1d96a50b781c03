"""Providers as they really behave, seen by a client of the gateway."""

import gzip
import json
import re
import threading

import openai
import pytest

from gateway import tool
from tests.support.gateways import assistant, function, payloads, result, system, user
from tests.support.model import CUT, DONE, USAGE, Raw, call, chunk, event, fail, say, stream, whole
from tests.support.streams import RECORDINGS, recording, tc

ONE, TWO = '{"x":1}', '{"x":2}'
CALLED, STOPPED = chunk({}, "tool_calls"), chunk({}, "stop")
WITH_USAGE = {"stream_options": {"include_usage": True}}


def replayed(request):
    """The first assistant message that the model was sent back."""
    return next(message for message in request["messages"] if message["role"] == "assistant")


# Streamed tool calls

SHAPES = {
    "no index or type": ([tc("echo", ONE[:3], id="a"), tc(None, ONE[3:]), tc("echo", TWO, id="b"), CALLED], [1, 2]),
    "index 0 for every call": ([tc("echo", ONE, index=0, id="a"), tc("echo", TWO, index=0, id="b"), CALLED], [1, 2]),
    "a first index of 1": ([tc("echo", ONE, index=1, id="a"), tc("echo", TWO, index=5, id="b"), CALLED], [1, 2]),
    "id, name and role in every chunk": (
        [
            *(
                chunk(
                    {
                        "role": "assistant",
                        "tool_calls": [{"index": 0, "id": "a", "function": {"name": "echo", "arguments": each}}],
                    }
                )
                for each in ONE
            ),
            CALLED,
        ],
        [1],
    ),
    "continuations with odd ids and names": (
        [
            tc("echo", "{", index=0, id="a"),
            tc(None, '"x"', index=0, id=""),
            tc("", ":1", index=0, id="z"),
            tc("", "}", index=0),
            CALLED,
        ],
        [1],
    ),
    "ids missing or empty": ([tc("echo", ONE, index=0), tc("echo", TWO, index=1, id=""), CALLED], [1, 2]),
    "ids repeated": ([tc("echo", ONE, index=0, id="a"), tc("echo", TWO, index=1, id="a"), CALLED], [1, 2]),
    "finished as stop": ([chunk({}, ""), tc("echo", ONE, index=0, id="a"), STOPPED], [1]),
}


@pytest.mark.parametrize(("chunks", "expected"), SHAPES.values(), ids=SHAPES)
def test_streamed_calls_are_run_or_handed_over_whatever_their_shape(shop, model, chunks, expected):
    gateway = shop.open()
    model.will(stream(*chunks, DONE), say("Done."), stream(*chunks, DONE))

    ours = gateway.chat("Go", mode="auto", stream=True)
    theirs = gateway.chat("Go", mode="auto", stream=True, tools=[function("echo")])

    assert (ours.text, ours.calls, shop.echoed) == ("Done.", [], expected)
    assert all(re.fullmatch("a|b|[A-Za-z0-9]{9}", each["id"]) for each in replayed(model.requests[1])["tool_calls"])
    pieces = [piece for each in theirs.chunks for piece in each["choices"][0]["delta"].get("tool_calls", ())]
    assert [(each["index"], each["type"], each["function"]) for each in pieces] == [
        (index, "function", {"name": "echo", "arguments": f'{{"x":{x}}}'}) for index, x in enumerate(expected)
    ]
    assert (theirs.finish_reason, len({each["id"] for each in pieces})) == ("tool_calls", len(expected))


def test_a_session_records_a_dialect_properly_while_standard_mode_relays_it_untouched(gateway, model):
    data = b"".join([*map(event, (tc("locate", ONE[:3], id="a"), tc(None, ONE[3:]), STOPPED)), DONE])
    model.will(stream(data), say("Done."))

    assert gateway.post_chat(stream=True, gateway={"session_id": "s"}).content == data
    gateway.chat([result("a", "Oslo")], session="s")

    assert replayed(model.last)["tool_calls"] == [
        {"id": "a", "type": "function", "function": {"name": "locate", "arguments": ONE}}
    ]


# Arguments


@pytest.mark.parametrize(
    ("given", "ran", "sent_back"),
    [("", [0], "{}"), ({"x": 1}, [1], ONE), (json.dumps(ONE), [1], ONE), ('{"x":1', [], "{}"), ("x=1", [], "{}")],
    ids=["empty", "an object", "encoded twice", "cut off", "not JSON"],
)
def test_arguments_are_read_leniently_but_never_repaired(shop, model, streamed, given, ran, sent_back):
    message = {"tool_calls": [{"id": "a", "function": {"name": "echo", "arguments": given}}]}
    model.will(stream(chunk(message), CALLED) if streamed else whole({"choices": [{"message": message}]}), say("Done."))

    [outcome] = shop.open().chat("Go", mode="auto", stream=streamed).results

    assert shop.echoed == ran
    assert replayed(model.last)["tool_calls"][0]["function"]["arguments"] == sent_back
    assert outcome["success"] if ran else given in outcome["error"]


def test_a_made_up_name_does_not_spoil_the_transcript(gateway, model):
    model.will(call("math.add two"), say("Sorry."))

    reply = gateway.chat("Go", mode="auto")

    assert "'math.add two'" in reply.results[0]["error"]
    assert replayed(model.last)["tool_calls"][0]["function"]["name"] == "math_add_two"


# Reasoning state


def test_reasoning_is_shown_and_replayed_in_this_turn_and_later_ones(shop, model):
    gateway = shop.open()
    thoughts = [chunk({"reasoning_content": text, "content": None}) for text in ("I will ", "echo.")]
    model.will(stream(*thoughts, tc("echo", ONE, index=0, id="a"), CALLED), say("Done."), say("Again."))

    reply = gateway.chat("Go", mode="auto", session="s", stream=True)
    gateway.chat([user("Go"), assistant("Done."), user("More")], mode="auto", session="s")

    assert (reply.message["reasoning_content"], reply.text) == ("I will echo.", "Done.")
    assert [replayed(each)["reasoning_content"] for each in model.requests[1:]] == ["I will echo."] * 2


def test_extra_fields_go_back_only_to_the_upstream_that_wrote_them(shop, model, new_model):
    spare = new_model()
    upstreams = [
        {"name": "main", "base_url": model.url, "retries": 0, "fallback": "spare"},
        {"name": "spare", "base_url": spare.url, "default_model": "other"},
    ]
    first = chunk({"reasoning_content": "Hm.", "refusal": None, "audio": None})
    model.will(stream(first, tc("echo", ONE, index=0, id="a", extra_content={"k": "v"}), CALLED), fail(503))
    spare.will(say("Done."))

    shop.open(upstreams=upstreams).chat("Go", mode="auto", stream=True)

    plain = {"id": "a", "type": "function", "function": {"name": "echo", "arguments": ONE}}
    assert replayed(model.last).keys() == {"role", "content", "reasoning_content", "tool_calls"}
    assert replayed(spare.last) == {"role": "assistant", "content": None, "tool_calls": [plain]}


def test_a_thought_signature_stays_on_its_call_and_a_mixed_step_stays_one_message(shop, model):
    gateway, signature = shop.open(), {"google": {"thought_signature": "S"}}
    chunks = [tc("locate", "{}", id="a"), tc(extra_content=signature), tc("echo", ONE, id="b"), STOPPED]
    model.will(stream(*chunks), say("Done."))
    asked = {"mode": "auto", "tools": [function("locate")], "stream": True}

    reply = gateway.chat("Go", **asked)
    gateway.chat([user("Go"), reply.message, result(reply.calls[0]["id"], "Oslo")], **asked)

    assert model.last.roles == ["user", "assistant", "tool", "tool"]
    assert [each.get("extra_content") for each in replayed(model.last)["tool_calls"]] == [signature, None]


def test_reasoning_details_merge_by_type_and_index(shop, model):
    text = {"type": "reasoning.text", "index": 0, "format": "v1"}
    sealed = {"type": "reasoning.encrypted", "index": 0, "data": "D"}
    fragments = [text | {"text": "A", "signature": None}, sealed, text | {"text": "B"}, text | {"signature": "S"}]
    chunks = [chunk({"reasoning_details": [each]}) for each in fragments]
    model.will(stream(*chunks, tc("echo", ONE, index=0, id="a"), CALLED), say("Done."))

    shop.open().chat("Go", mode="auto", stream=True)

    assert replayed(model.last)["reasoning_details"] == [text | {"text": "AB", "signature": "S"}, sealed]


# Framing and errors


def test_the_last_usage_of_each_step_is_summed_with_its_details(shop, model):
    def used(tokens):
        details = {"prompt_tokens_details": {"cached_tokens": 2}, "completion_tokens_details": None}
        return {"usage": {"prompt_tokens": 10, "completion_tokens": tokens, "total_tokens": 10 + tokens} | details}

    model.will(
        stream(tc("echo", ONE, id="a"), CALLED, chunk(choices=[], **used(1)), DONE),
        stream(tc("echo", TWO, id="b"), CALLED | used(2), DONE),
        stream(chunk({"content": "A"}, **used(1)), chunk({"content": "B"}, **used(3)), STOPPED | used(4), DONE),
    )

    reply = shop.open().chat("Go", mode="auto", stream=True, **WITH_USAGE)

    summed = {"prompt_tokens": 30, "completion_tokens": 7, "total_tokens": 37}
    assert reply.usage == summed | {"prompt_tokens_details": {"cached_tokens": 6}}
    assert [each for each in reply.chunks if "usage" in each] == reply.chunks[-1:]


def test_odd_chunks_and_framing_come_out_well_formed(gateway, model):
    text = event(chunk({"role": "", "content": [{"type": "text", "text": "你\u2028好"}]}, error=None))
    middle = text.index("你".encode()) + 1
    model.will(
        stream(
            {"id": "", "model": "", "choices": []},
            b": wait\n\ndata: : wait\n\nid: 1\n",
            {"choices": [{"index": 0}]},
            text[:middle],
            text[middle:],
            event(chunk({"content": "!"}, "stop")).replace(b"data: ", b"data:").replace(b"\n", b"\r\n"),
        )
    )

    *events, done, end = gateway.post_chat(stream=True, model="agent").text.split("\n\n")

    assert (done, end) == ("data: [DONE]", "")
    chunks = [json.loads(each.removeprefix("data: ")) for each in events]
    deltas = [{"role": "assistant", "content": ""}, {"content": "你\u2028好"}, {"content": "!"}, {}]
    assert [each["choices"][0]["delta"] for each in chunks] == deltas
    assert all(each["id"] and each["model"] == "test-model" and "error" not in each for each in chunks)


ERRORS = {
    "error": {"error": {"message": "Out of credit", "code": "no_credit"}},
    "base_resp": {"choices": None, "base_resp": {"status_code": 1008, "status_msg": "Out of credit"}},
    "array": [{"error": {"message": "Out of credit", "status": "INTERNAL"}}],
}


@pytest.mark.parametrize("body", ERRORS.values(), ids=ERRORS)
def test_an_error_under_status_200_is_an_error_and_no_call_runs(shop, model, body):
    gateway = shop.open()
    model.will(whole(body), whole(body), stream(tc("echo", ONE, id="a"), event(body), DONE))

    for streamed in (False, True, True):
        response = gateway.post_chat(model="agent", stream=streamed)

        assert (response.status_code, response.json()["error"].keys()) == (502, {"message", "type", "param", "code"})
        assert "Out of credit" in response.json()["error"]["message"]
    assert shop.echoed == []


def test_an_error_after_text_is_the_streams_last_chunk(gateway, model):
    model.will(stream(event(chunk({"content": "So"})) + event(ERRORS["error"]) + DONE))

    *_, text, last = payloads(gateway.post_chat(model="agent", stream=True).text.splitlines())

    assert (text["choices"][0]["delta"], last["error"]["code"]) == ({"content": "So"}, "no_credit")


@pytest.mark.parametrize(
    "ending", [(), (CUT,), (b'data: {"choi',), (threading.Event(),)], ids=["closed", "cut", "mid-event", "silent"]
)
def test_a_stream_with_neither_ending_is_an_error(shop, model, ending):
    model.will(stream(tc("echo", ONE, id="a"), *ending))

    with pytest.raises(openai.InternalServerError):
        shop.open(limits={"stream_silence_seconds": 0.2}).chat("Go", mode="auto", stream=True)

    assert shop.echoed == []


@pytest.mark.parametrize(
    "ending", [(DONE,), (STOPPED,), (STOPPED, CUT), (STOPPED, b'data: {"usa'), (DONE, threading.Event())]
)
def test_either_ending_alone_completes_a_reply(gateway, model, ending):
    model.will(stream(chunk({"content": "Hi."}), *ending))

    reply = gateway.chat("Go", mode="auto", stream=True)

    assert (reply.text, reply.finish_reason) == ("Hi.", "stop")


def test_standard_mode_adds_no_error_to_a_finished_reply_whose_connection_is_then_lost(gateway, model):
    pieces = [event(chunk({"content": "Hi."})), event(STOPPED), event(chunk(choices=[], usage=USAGE))]
    model.will(stream(*pieces, CUT))

    assert gateway.post_chat(stream=True).content == b"".join(pieces)


def test_a_provider_may_stream_unasked_or_ignore_the_request_to(gateway, model):
    model.will(stream(chunk({"content": "One."}), DONE), whole({"choices": [{"message": {"content": "Two."}}]}))

    assert [gateway.chat("Go", mode="auto", stream=each).text for each in (False, True)] == ["One.", "Two."]


def test_a_compressed_reply_is_passed_on_decoded_with_only_the_listed_headers(gateway, model):
    headers = {"content-encoding": "gzip", "retry-after": "3", "x-ratelimit-limit-requests": "9", "server": "theirs"}
    model.will(whole(gzip.compress(b'{"choices": []}'), headers=headers))

    response = gateway.post_chat()

    assert response.content == b'{"choices": []}'
    assert {name for name, value in headers.items() if response.headers.get(name) == value} == {
        "retry-after",
        "x-ratelimit-limit-requests",
    }


def test_a_web_page_in_place_of_a_reply_points_at_base_url(gateway, model):
    model.will(Raw((b"<html>Welcome</html>",), headers={"content-type": "text/html"}))

    assert "base_url" in gateway.post_chat(model="agent").json()["error"]["message"]


# Requests


def test_a_call_without_a_result_gets_one_and_the_order_stays_legal(gateway, model):
    model.will(say("Yes."))
    asked = {
        "role": "assistant",
        "tool_calls": [{"id": "a", "type": "function", "function": {"name": "f", "arguments": "{}"}}],
    }

    gateway.chat([system("One."), user("Go"), asked, system("Two."), user("Well?")], mode="auto")

    assert model.last.roles == ["system", "user", "assistant", "tool", "assistant", "user", "user"]
    assert (model.last.texts[0], "Two." in model.last.texts[5]) == ("One.", True)
    assert "interrupted" in model.last.texts[3]


def test_a_result_without_its_call_is_refused_and_a_missing_user_message_is_supplied(gateway, model):
    model.will(say("Hello."))

    with pytest.raises(openai.BadRequestError, match="no call of that id"):
        gateway.chat([user("Go"), result("a", "1")], mode="auto")
    gateway.chat([system("Greet the user.")], mode="auto")

    assert model.last.roles == ["system", "user"]


def test_a_prompt_is_fitted_to_the_window_without_waiting_for_an_error(serve, model):
    model.will(say("Yes."))
    earlier = [each for n in range(40) for each in (user(f"{n} " * 100), assistant("Noted."))]
    gateway = serve(
        upstream={"context_tokens": 1000}, agents={"a": {"tools": [], "context": {"policy": "token_limit"}}}
    )

    gateway.chat([*earlier, user("Well?")], model="a")

    assert model.last.texts[-1] == "Well?"
    assert len("".join(model.last.texts)) < 3500


def test_empty_tool_fields_are_left_out(gateway, model):
    model.will(say("Yes."))

    gateway.chat("Go", mode="auto", allow=[], tools=[], tool_choice=None, parallel_tool_calls=True)

    assert model.last.keys() == {"model", "messages"}


@pytest.mark.parametrize("mode", ["standard", "auto"])
@pytest.mark.parametrize("role", ["developer", "system"])
def test_the_developer_role_is_sent_as_the_upstream_wants_it(serve, model, mode, role):
    model.will(say("Yes."))

    serve(upstream={"developer_role": role}).chat([{"role": "developer", "content": "Hush."}, user("Go")], mode=mode)

    assert model.last.roles == [role, "user"]


@pytest.mark.parametrize("mode", ["standard", "auto"])
def test_the_merged_tools_may_not_pass_128(gateway, mode):
    with pytest.raises(openai.BadRequestError, match="129 tools"):
        gateway.chat("Go", mode=mode, allow=["calculator"], tools=[function(f"f{n}") for n in range(128)])


# Recordings


@pytest.mark.parametrize("name", RECORDINGS)
def test_standard_mode_relays_a_recording_byte_for_byte(gateway, model, name):
    model.will(stream(data := recording(name)))

    assert gateway.post_chat(stream=True, gateway={"session_id": "s"}).content == data
    assert gateway.entries("s")[-1]["message"]["role"] == "assistant"


@pytest.mark.parametrize(
    ("name", "tokens"), [("alibaba-tool-call", 317), ("deepseek-tool-call", 422), ("mistral-tool-call", 146)]
)
def test_a_recorded_call_runs(serve, model, name, tokens):
    @tool()
    def weather(location: str) -> str:
        return f"Fog in {location}"

    model.will(stream(recording(name)), say("Foggy."))

    reply = serve(weather).chat("Weather?", mode="auto", stream=True, **WITH_USAGE)

    assert ([each["data"] for each in reply.results], reply.text) == (["Fog in San Francisco"], "Foggy.")
    assert reply.usage["total_tokens"] == tokens + USAGE["total_tokens"]
    assert replayed(model.last).get("reasoning_content") == reply.message.get("reasoning_content")
    assert ("reasoning_content" in reply.message) == (name == "deepseek-tool-call")


@pytest.mark.parametrize(
    ("name", "ending", "tokens"),
    [
        ("azure-model-router", "Capital of Denmark.", 93),
        ("mistral-reasoning", "2 + 2 = 4", 56),
        ("openai-text", "mutual respect.", 316),
    ],
)
def test_a_recorded_answer_passes_the_sdks_stream_helper(gateway, model, name, ending, tokens):
    model.will(stream(recording(name)))

    with gateway.openai.chat.completions.stream(model="agent", messages=[user("Go")], **WITH_USAGE) as helper:
        final = helper.get_final_completion()

    assert final.choices[0].message.content.endswith(ending)
    assert (final.choices[0].message.role, final.usage.total_tokens) == ("assistant", tokens)


@pytest.mark.parametrize("label", ["application/json", "text/plain"])
def test_a_stream_under_another_content_type_is_read_all_the_same(shop, model, streamed, label):
    headers = {"content-type": label}
    model.will(
        stream(b": wait\n\n", tc("echo", '{"x":', id="a"), tc(arguments="7}"), DONE, headers=headers),
        stream(chunk({"content": "ha"}), chunk({"content": "ha"}, "stop"), headers=headers),
    )

    reply = shop.open().chat("Go", mode="auto", stream=streamed)

    assert (reply.text, shop.echoed) == ("haha", [7])


def test_a_mislabelled_stream_that_is_cut_off_runs_nothing(shop, model):
    model.will(stream(tc("pay", "{}", id="a"), headers={"content-type": "application/json"}))

    response = shop.open().post_chat(model="agent")

    assert (response.status_code, response.json()["error"]["code"], shop.paid) == (502, "upstream_disconnected", [])


@pytest.mark.parametrize("thin", [True, False])
@pytest.mark.parametrize("given", ["", "same"])
def test_a_session_takes_results_for_relayed_calls_whose_ids_are_empty_or_repeated(gateway, model, given, thin):
    calls = [{"id": given, "type": "function", "function": {"name": "f", "arguments": text}} for text in (ONE, TWO)]
    asked = {"role": "assistant", "content": None, "tool_calls": calls}
    model.will(whole({"choices": [{"message": asked, "finish_reason": "tool_calls"}]}), say("Done."))
    gateway.chat("Go", session="s")

    gateway.chat([*([] if thin else [user("Go"), asked]), result(given, "1"), result(given, "2")], session="s")

    assert model.last.texts == ["Go", None, "1", "2"]
    assert len({each["tool_call_id"] for each in model.last["messages"][2:]} - {""}) == 2
