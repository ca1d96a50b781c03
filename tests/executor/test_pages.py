import re

import pytest

from gateway import Plugin, tool
from tests.support.gateways import function
from tests.support.model import call, say

NOTICE = re.compile(r'\n\n\[Cut at character \d+ of \d+ .* result_id "(.+)" and offset (\d+) for the rest\.\]$')
LIMITS = {"result_chars": 1000}
TEXT = " ".join(f'{n}:"é茶😀"' for n in range(400))


@pytest.fixture
def runs():
    return []


@pytest.fixture
def report(runs):
    @tool
    def report() -> str:
        runs.append(1)
        return TEXT

    return report


def read_on(request):
    """What a model does: it follows the notice, for as long as there is one."""
    found = NOTICE.search(request.texts[-1])
    return call("read_result", result_id=found[1], offset=int(found[2])) if found else say("That was all.")


def pages(request):
    return [message["content"] for message in request["messages"] if message["role"] == "tool"]


def test_the_model_pages_through_a_long_result_and_the_tool_runs_once(serve, model, report, runs, streamed):
    model.will(call("report"))
    model.always(read_on)

    reply = serve(report, limits=LIMITS).chat("Go", allow=["report"], stream=streamed)

    assert "".join(NOTICE.sub("", page) for page in pages(model.last)) == TEXT
    assert max(map(len, pages(model.last))) <= 1000
    assert {tuple(request.all_tool_names) for request in model.requests} == {("report", "read_result")}
    assert (reply.results[0]["data"], runs) == (TEXT, [1])


@pytest.mark.parametrize(("length", "cut"), [(1000, False), (1001, True)])
def test_a_result_is_cut_only_past_the_limit(serve, model, length, cut):
    model.will(call("report"), say("Done."))

    serve(tool(name="report")(lambda: "a" * length), limits=LIMITS).chat("Go", allow=["report"], format="text")

    assert (model.last.texts[-1] != "a" * length) is cut


def test_read_result_is_not_offered_where_no_tool_of_the_gateways_is(gateway, model):
    model.will(say("Hello."))

    gateway.chat("Hi", mode="auto", allow=[], tools=[function("mine")])

    assert model.last.all_tool_names == ["mine"]


def test_a_small_window_makes_small_pages(serve, model):
    model.will(call("report"), say("Done."))

    serve(tool(name="report")(lambda: "茶" * 20_000), upstream={"context_tokens": 4000}).chat("Go", allow=["report"])

    assert NOTICE.search(model.last.texts[-1])
    assert 100 < model.last.texts[-1].count("茶") <= 1000


def test_a_later_turn_on_another_replica_reads_on(serve, model, report, redis_url):
    one, other = (serve(report, limits=LIMITS, redis_url=redis_url) for _ in range(2))
    model.will(call("report"), say("Shall I go on?"))
    one.chat("Go", mode="auto", session="s1", format="text")
    result_id, offset = NOTICE.search(model.last.texts[-1]).groups()
    model.will(call("read_result", result_id=result_id, offset=int(offset)), say("More."))

    other.chat("Yes", mode="auto", session="s1")

    assert "read_result" in model.requests[-2].all_tool_names
    assert model.last.texts[-1].startswith(TEXT[int(offset) :][:100])


def test_another_user_cannot_read_it(serve, model, report):
    gateway = serve(report, limits=LIMITS)
    model.will(call("report"), say("Done."))
    gateway.chat("Go", mode="auto", user="ann")
    model.will(call("report"), read_on(model.last), say("Done."))

    assert "There is no result" in gateway.chat("Go", mode="auto", user="bob").results[1]["error"]


def test_an_offset_past_the_end_is_explained(serve, model, report):
    def too_far(request):
        return call("read_result", result_id=NOTICE.search(request.texts[-1])[1], offset=10**6)

    model.will(call("report"), too_far, say("Done."))

    assert "past its end" in serve(report, limits=LIMITS).chat("Go", mode="auto").results[1]["error"]


def test_pages_hold_only_what_the_after_hooks_left(serve, model, report):
    class Censor(Plugin):
        def after_call(self, call, result):
            return result.data.replace("399", "***") if call.name == "report" else None

    model.will(call("report"))
    model.always(read_on)

    serve(report, Censor(), limits=LIMITS).chat("Go", mode="auto", format="text")

    assert pages(model.last)[-1].endswith('***:"é茶😀"')


def test_a_direct_call_gets_all_the_data_and_no_offer_that_it_cannot_take_up(serve, report):
    answer = serve(report, limits=LIMITS).call_tool("report")

    assert answer["result"]["data"] == TEXT
    assert answer["formatted"].endswith("(limits.result_chars). Ask for less at a time.]")
