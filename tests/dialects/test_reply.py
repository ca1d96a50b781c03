"""Putting a reply together from what providers send beside calls."""

import pytest

from gateway.dialects.chat.reply import ChatReply
from gateway.errors import UpstreamError
from tests.support.model import DONE, USAGE, chunk, event
from tests.support.streams import assembled, tc


def choice(**fields):
    return {"choices": [fields]}


@pytest.mark.parametrize(
    "chunks",
    [
        [chunk({"content": ["A", {"type": "text", "text": "B"}]})],
        [chunk({"content": {"type": "text", "text": "AB"}})],
        [choice(index=0, delta={"content": "A"}), choice(index=1, delta={"content": "B"})],
        [choice(delta={"content": "A"}), choice(delta=None), {"choices": None}, choice(delta={"content": "B"})],
        [choice(message={"content": "A"}), choice(message={"content": "B"})],
        [chunk({"content": "A"}), chunk({"content": "B"}), choice(message={"content": "AB"}, finish_reason="stop")],
        [
            choice(delta={"content": "A"}, message={"content": "A"}),
            choice(delta={"content": "B"}, message={"content": "AB"}),
        ],
        [chunk({"content": "AB", "tool_calls": None, "function_call": None}, error=None, base_resp={"status_code": 0})],
    ],
)
def test_text_counts_once_in_whatever_shape_it_comes(chunks):
    assert assembled(*chunks).message([]) == {"role": "assistant", "content": "AB"}


@pytest.mark.parametrize("streamed_too", [False, True])
def test_a_call_in_the_closing_message_counts_once(streamed_too):
    whole = {"content": "Hm.", "tool_calls": [{"id": "a", "function": {"name": "f", "arguments": "{}"}}]}
    deltas = [chunk({"content": "Hm."}), *[tc("f", "{}", index=3, id="a")] * streamed_too]

    assert [call.id for call in assembled(*deltas, choice(message=whole)).calls(set())] == ["a"]


def test_of_several_choices_only_the_first_is_read():
    reply = ChatReply(first_of_several=True)

    reply.feed({"choices": [{"index": 1, "delta": {"content": "B"}}, {"index": 0, "delta": {"content": "A"}}]})

    assert reply.message([])["content"] == "A"


def test_reasoning_under_a_name_of_the_providers_own_is_joined_and_a_repeated_label_is_not():
    reply = assembled(*(chunk({"reasoning_text": text, "name": "bot"}) for text in "AB"))

    assert reply.message([]) == {"role": "assistant", "content": "", "reasoning_text": "AB", "name": "bot"}


@pytest.mark.parametrize(
    "chunks",
    [
        [choice(delta={}, finish_reason="stop", usage=USAGE)],
        [chunk({}, "stop", x_groq={"usage": USAGE})],
        [chunk(usage=USAGE), chunk(usage={}), chunk(usage=None)],
    ],
)
def test_usage_is_found_where_providers_put_it(chunks):
    assert assembled(*chunks).usage == USAGE


@pytest.mark.parametrize(
    ("reasons", "cut_short"),
    [(["MAX_TOKENS"], "length"), (["length", "stop"], "length"), (["SAFETY"], "content_filter"), (["end_turn"], None)],
)
def test_finish_reasons_are_translated(reasons, cut_short):
    assert assembled(*(chunk({}, reason) for reason in reasons)).cut_short == cut_short


@pytest.mark.parametrize("reason", ["", "null", None])
def test_an_empty_finish_reason_finishes_nothing(reason):
    assert assembled(chunk({"content": "A"}, reason)).finish_reason is None


@pytest.mark.parametrize(
    ("payload", "complaint", "status"),
    [
        ({"error": "Plain text"}, "Plain text", 502),
        ({"error": {"message": "Slow down", "code": "429"}}, "Slow down", 429),
        ({"object": "error", "message": "Too long", "code": 400}, "Too long", 400),
        ({"code": 1113, "msg": "No balance"}, "No balance", 502),
        (choice(delta={}, error={"message": "Gone away"}), "Gone away", 502),
        (chunk({}, "error"), "'error'", 502),
        (chunk({}, "function_call_filter: MALFORMED_FUNCTION_CALL"), "malformed_function_call", 502),
        ({"choices": ["A"]}, "not a chat completion", 502),
        (chunk({"tool_calls": 7}), "not a chat completion", 502),
    ],
)
def test_an_error_is_recognised(payload, complaint, status):
    with pytest.raises(UpstreamError, match=complaint) as caught:
        assembled(payload)

    assert caught.value.status == status


def test_a_stream_that_is_read_as_one_body_gives_one_delta_with_every_piece():
    piece = {"content": "a", "reasoning_details": [{"type": "reasoning.text", "index": 0, "text": "b"}]}
    logprobs = {"content": [{"token": "a"}], "refusal": None}

    delta = ChatReply().feed_body(event(choice(delta=piece, logprobs=logprobs)) * 2 + DONE)

    assert delta == {
        "content": "aa",
        "reasoning_details": piece["reasoning_details"] * 2,
        "logprobs": {"content": logprobs["content"] * 2, "refusal": None},
    }


def test_empty_logprobs_are_left_out_of_a_stream_that_is_read_whole():
    body = event(choice(delta={"content": "A"})) + event(choice(delta={"content": "B"}, logprobs={})) + DONE

    assert ChatReply().feed_body(body) == {"content": "AB"}
