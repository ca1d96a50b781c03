"""The same conversations, from a client of each API to a provider of each."""

import base64
import json

import pytest
from hypothesis import HealthCheck, given, settings
from hypothesis import strategies as st

from tests.support.model import Answer, call, say
from tests.support.talks import TALKS, ChainedTalk

APIS = list(TALKS)
PNG = base64.b64encode(b"a picture").decode()
MODES = pytest.mark.parametrize("mode", ["standard", "auto"])

QUICK = [("responses", "chat"), ("messages", "chat")]
PAIRS = [(client, api) for client in APIS for api in APIS] + [("chained", "chat"), ("chained", "messages")]
pytestmark = pytest.mark.parametrize(
    ("client", "api"), [pytest.param(*pair, marks=[] if pair in QUICK else [pytest.mark.slow]) for pair in PAIRS]
)


@pytest.fixture
def talk(shop, client, api):
    gateway = shop.open(upstream={"apis": [api]})
    return lambda **options: (TALKS | {"chained": ChainedTalk})[client](gateway, **options)


def steps_in(request):
    """Each message as its role, its words, and the names of its calls."""
    return [
        (each["role"], each.get("content") or None, *(made["function"]["name"] for made in each.get("tool_calls", ())))
        for each in request["messages"]
    ]


@MODES
def test_instructions_an_image_and_a_follow_up_that_is_cut_short(talk, model, mode, streamed):
    model.will(say("A tapir, 貘."), say("It has a").but(finish_reason="length"))
    talking = talk(mode=mode, stream=streamed, instructions="Be brief.")

    first, second = talking.say("What is this?", image=PNG), talking.say("Tell me more.")

    assert first == (["A", "tapir,", "貘."], [], False, 5)
    assert (second.words, second.is_cut_short) == (["It", "has", "a"], True)
    assert steps_in(model.last)[0] == ("system", "Be brief.")
    assert steps_in(model.last)[-2:] == [("assistant", "A tapir, 貘."), ("user", "Tell me more.")]
    assert json.dumps(model.last.native).count(PNG) == 1


@MODES
def test_parallel_calls_of_the_clients_with_reasoning(talk, model, api, mode, streamed):
    thought = say("Looking.", reasoning_content="Two cities.")
    model.will(thought + call("locate", city="Oslo") + call("locate", city="Rome"), say("Both."))
    talking = talk(mode=mode, stream=streamed, tools=["locate"])

    asked = talking.say("Where?")
    final = talking.answer({each.id: f"{each.arguments['city']} is here" for each in asked.calls})

    assert (asked.words, final.words) == (["Looking."], ["Both."])
    assert steps_in(model.last) == [
        ("user", "Where?"),
        ("assistant", "Looking.", "locate", "locate"),
        ("tool", "Oslo is here"),
        ("tool", "Rome is here"),
    ]
    assert "Two cities." in json.dumps(model.last.native)
    assert model.refusals == []


def test_a_mixed_turn_runs_each_call_once_and_the_model_sees_them_all(talk, shop, model, streamed):
    model.will(say("First.") + call("echo", x=7), say("Next.") + call("pay") + call("locate", city="Oslo"))
    model.will(say("Done."), say("You paid 1."))
    talking = talk(mode="auto", stream=streamed, tools=["locate"])

    asked = talking.say("Go")
    [own] = asked.calls
    talking.answer({own.id: "Norway"})
    last = talking.say("What did I pay?")

    assert (asked.words, asked.output_tokens, own[1:]) == (["First.", "Next."], 10, ("locate", {"city": "Oslo"}))
    assert (last.words, shop.echoed, shop.paid) == (["You", "paid", "1."], [7], [1])
    assert steps_in(model.last) == [
        ("user", "Go"),
        ("assistant", "First.", "echo"),
        ("tool", "7"),
        ("assistant", "Next.", "pay", "locate"),
        ("tool", "paid 1"),
        ("tool", "Norway"),
        ("assistant", "Done."),
        ("user", "What did I pay?"),
    ]


WORD = st.text(st.characters(categories=["L", "N", "P", "S"]), min_size=1, max_size=6)
TEXT = st.lists(WORD, min_size=1, max_size=3).map(" ".join)
ARGUMENTS = st.dictionaries(WORD, st.none() | st.booleans() | st.integers(-9, 2**40) | st.text(max_size=6), max_size=2)
CALLS = st.lists(st.tuples(st.sampled_from(["locate", "book"]), ARGUMENTS, TEXT), min_size=1, max_size=3)
ROUND = st.tuples(st.none() | TEXT, CALLS)
TURNS = st.lists(st.tuples(TEXT, st.lists(ROUND, max_size=2), TEXT), min_size=1, max_size=2)


@pytest.mark.slow
@pytest.mark.filterwarnings("ignore:Do not use the `random` module")  # the gateway's thread does, meanwhile
def test_translation_keeps_text_calls_ids_and_order(talk, model):
    @settings(max_examples=12, suppress_health_check=list(HealthCheck))
    @given(TURNS, st.sampled_from(["standard", "auto"]), st.booleans())
    def run(turns, mode, stream):
        talking, expected = talk(mode=mode, stream=stream, tools=["locate", "book"]), []
        for question, rounds, answer in turns:
            model.will(*(Answer(text, tuple((n, json.dumps(a)) for n, a, _ in calls)) for text, calls in rounds))
            model.will(say(answer))
            heard = talking.say(question)
            expected.append(("user", question, None, []))
            for text, calls in rounds:
                assert heard.words == (text or "").split()
                assert [each[1:] for each in heard.calls] == [each[:2] for each in calls]
                results = {each.id: made[2] for each, made in zip(heard.calls, calls, strict=True)}
                expected.append(("assistant", text, None, heard.calls))
                expected += [("tool", result, call_id, []) for call_id, result in results.items()]
                heard = talking.answer(results)
            assert heard.words == answer.split()
            assert list(map(in_full, model.last["messages"])) == expected
            expected.append(("assistant", answer, None, []))

    run()


def in_full(message):
    calls = [
        (each["id"], each["function"]["name"], json.loads(each["function"]["arguments"]))
        for each in message.get("tool_calls", ())
    ]
    return message["role"], message.get("content") or None, message.get("tool_call_id"), calls
