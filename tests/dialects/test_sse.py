"""Reading events, however they are framed and however their bytes are split."""

import json
import random
from itertools import pairwise

import pytest

from gateway.dialects import CHAT
from gateway.dialects.chat.reply import ChatReply
from gateway.dialects.faults import error_in
from gateway.dialects.tap import Tap
from tests.support.model import DONE, USAGE, chunk, event
from tests.support.streams import RECORDINGS, assembled, events_in, recording, tc

AWKWARD = b"".join(
    [
        b"\xef\xbb\xbf",
        event(chunk({"role": "assistant", "reasoning_content": "想\x85"})),
        b": wait\n\ndata: : wait\n\nid: 7\nevent: message\nretry: 5\n",
        event(chunk({"content": "é\u2028😀 data: [DONE]"})).replace(b"data: {", b"data:{"),
        b"".join(
            b"data: %b\n" % line
            for line in json.dumps(tc("f", '{"a":', index=0, id="a"), indent=1).encode().splitlines()
        ),
        b"\n",
        event(tc(None, '"北京"}', index=0)),
        event(chunk({}, "tool_calls", usage=USAGE)),
        DONE,
    ]
)


def outcome(reply):
    return reply.message(reply.calls(set())), reply.finish_reason, reply.usage


def splits(data):
    """Seeded ways to cut the bytes, from one cut to one at every byte."""
    chance = random.Random(4)
    for count in (1, 2, 5, 20, 100, 400) * 3:
        cuts = [0, *sorted(chance.sample(range(1, len(data)), count)), len(data)]
        yield [data[start:end] for start, end in pairwise(cuts)]
    yield [data[start : start + 1] for start in range(len(data))]


def test_the_awkward_stream_is_read_in_full():
    message, finish_reason, usage = outcome(assembled(*events_in([AWKWARD])))

    assert (message["content"], message["reasoning_content"]) == ("é\u2028😀 data: [DONE]", "想\x85")
    assert message["tool_calls"][0]["function"] == {"name": "f", "arguments": '{"a":"北京"}'}
    assert (finish_reason, usage) == ("tool_calls", USAGE)


@pytest.mark.parametrize("ending", [b"\n", b"\r\n", b"\r"], ids=["LF", "CRLF", "CR"])
@pytest.mark.parametrize("name", ["awkward", *RECORDINGS])
def test_however_the_bytes_are_split_the_reply_is_the_same(name, ending):
    data = AWKWARD if name == "awkward" else recording(name)
    expected = outcome(assembled(*events_in([data])))

    for pieces in splits(data.replace(b"\n", ending)):
        assert outcome(assembled(*events_in(pieces))) == expected


def test_the_tap_passes_every_line_on_and_hears_the_same_reply():
    tap = Tap(CHAT, lambda data: data, ChatReply())

    assert b"".join(map(tap.feed, AWKWARD.splitlines(keepends=True))) == AWKWARD
    assert outcome(tap.whole_reply) == outcome(assembled(*events_in([AWKWARD])))
    assert (tap.usage, tap.done, tap.failure) == (USAGE, True, None)


def test_events_need_no_blank_line_between_them_or_at_the_end():
    assert events_in([b'data: {"a":1}\ndata: {"a":2}']) == [{"a": 1}, {"a": 2}]


def test_nothing_after_done_is_read():
    assert events_in([DONE + event({"a": 1})]) == []


def test_an_emoji_whose_halves_are_in_two_chunks_is_whole():
    data = b"".join(b"data: %b\n\n" % json.dumps(chunk({"content": text})).encode() for text in ("A\ud83d", "\ude00B"))

    assert assembled(*events_in([data])).message([])["content"] == "A😀B"


@pytest.mark.parametrize(
    ("data", "complaint"),
    [
        (b"event: error\ndata: Overloaded\n\n", "Overloaded"),
        (b'event: error\ndata: {"reason": "Overloaded"}\n\n', "Overloaded"),
        (b'event: error\ndata: {"error": {"message": "Overloaded"}}\n\n', "Overloaded"),
        (b'error: {"code": 500, "message": "Overloaded"}\n\n', "Overloaded"),
        (b'[{\n  "error": {\n    "message": "Overloaded"\n  }\n}\n]\n\n', "Overloaded"),
        (b'data: {"choices": [\n\n', "not JSON"),
    ],
)
def test_an_error_is_reported_after_what_came_before_it(data, complaint):
    first, failure = events_in([event({"a": 1}) + data + DONE])

    assert first == {"a": 1}
    assert complaint in error_in(failure).message
