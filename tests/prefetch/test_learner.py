"""The learner, which does no I/O. Each conversation here has values of its own."""

import json

import msgspec
import pytest

from gateway.prefetch.learner import MOST_PATTERNS, ToolLearner
from gateway.prefetch.places import USER, Sighting

NAMES = ["alice", "bob", "carol", "dave", "erin", "frank"]
SCHEMA = {
    "properties": {
        "id": {},
        "ids": {},
        "day": {},
        "query": {"properties": {"owner": {}, "number": {}}},
        "view": {"enum": ["short", "full"]},
    }
}


def result(data, **arguments):
    return Sighting("find", data, arguments)


def converse(learner, sightings, asked, was_ready=True):
    """Returns the calls that were foreseen before the first was made."""
    learner.use_schema(SCHEMA)
    seen = []
    foreseen = []
    for sighting in sightings:
        seen.append(sighting)
        foreseen += [each.arguments for each in learner.foresee(seen)]
    for arguments in asked:
        learner.learn(arguments, seen, was_ready=was_ready)
        seen.append(Sighting("get", {}, arguments))
        learner.foresee(seen)
    return foreseen


CASES = {
    "a field": lambda n: ([result({"id": f"X{n}", "other": f"Y{n}"})], [{"id": f"X{n}"}]),
    "a list": lambda n: ([result({"ids": [f"X{n}", f"Y{n}"]})], [{"id": f"X{n}"}, {"id": f"Y{n}"}]),
    "only the first of a list": lambda n: ([result([{"id": n + each} for each in range(9)])], [{"id": n}]),
    "a whole list": lambda n: ([result({"ids": [n, n + 1, n + 2]})], [{"ids": [n, n + 1, n + 2]}]),
    "JSON text": lambda n: ([result(json.dumps({"order": {"id": n}}))], [{"id": n}]),
    "a number as a string": lambda n: ([result({"id": n})], [{"id": str(n)}]),
    "a word of prose": lambda n: ([result(f"Your order is ORD-{n}.")], [{"id": f"ORD-{n}"}]),
    "a word of a link": lambda n: ([result({"url": f"https://example.com/orders/{n}"})], [{"id": n}]),
    "the keys of a map": lambda n: ([result({"orders": {f"X{n}": {"paid": True}}})], [{"id": f"X{n}"}]),
    "a map by ids": lambda n: ([result({f"card_{n}": {"id": f"X{n}"}})], [{"id": f"X{n}"}]),
    "a map by names": lambda n: ([result({NAMES[n // 1000 % 6]: {"id": f"X{n}"}})], [{"id": f"X{n}"}]),
    "fields of one item": lambda n: (
        [result([{"id": n, "day": f"d{n}"}, {"id": n + 1, "day": f"e{n}"}])],
        [{"id": n, "day": f"d{n}"}, {"id": n + 1, "day": f"e{n}"}],
    ),
    "nested, with an earlier argument and a constant": lambda n: (
        [result([{"number": n}], owner=f"team{n}")],
        [{"query": {"owner": f"team{n}", "number": n}, "view": "full"}],
    ),
    "the user's word": lambda n: ([Sighting(USER, f"订单ORD-{n}呢? Not SKU-{n}.")], [{"id": f"ORD-{n}"}]),
    "the user's number": lambda n: ([Sighting(USER, f"See #{n}, 2 times")], [{"id": n}]),
    "two sources": lambda n: (
        [Sighting(USER, f"On 2026-01-{n // 1000 + 10}"), result({"id": n})],
        [{"id": n, "day": f"2026-01-{n // 1000 + 10}"}],
    ),
}


@pytest.mark.parametrize("case", CASES.values(), ids=CASES)
def test_it_learns_where_arguments_come_from_and_keeps_no_value(case):
    learner = ToolLearner("get")
    numbers = range(1357, 7000, 1000)
    for number in numbers[:-1]:
        converse(learner, *case(number))

    sightings, asked = case(numbers[-1])

    assert converse(learner, sightings, asked) == asked
    kept = msgspec.json.encode(list(learner.records)).decode()
    assert [word for word in (*map(str, numbers), *NAMES, "ORD", "team", "full") if word in kept] == []


def test_a_pattern_whose_calls_go_unused_is_dropped_and_can_come_back():
    learner = ToolLearner("get")

    def guessed(numbers, is_used):
        return [bool(converse(learner, [result({"id": n})], [{"id": n}] * is_used)) for n in numbers]

    assert guessed(range(100), True)[1:] == [True] * 99
    assert guessed(range(100, 140), False)[25:] == [False] * 15
    assert guessed(range(140, 160), True)[-5:] == [True] * 5


def test_right_guesses_whose_results_never_last_until_they_are_read_are_mostly_given_up():
    learner = ToolLearner("get")

    def guessed(numbers, was_ready):
        return [bool(converse(learner, [result({"id": n})], [{"id": n}], was_ready)) for n in numbers]

    assert sum(guessed(range(100), False)) < 25
    assert guessed(range(100, 200), True)[-50:] == [True] * 50


def test_the_rest_of_a_list_is_guessed_once_the_model_has_begun_on_it():
    learner = ToolLearner("get")
    for n in range(100, 2000, 100):
        asked = [{"id": n + each} for each in range(3)]
        converse(learner, [result([n, n + 1, n + 2])], asked if n % 200 else [])
    listed = result([7, 8, 9])

    assert [each.arguments for each in learner.foresee([listed])] == [{"id": 7}]
    assert [each.arguments["id"] for each in learner.foresee([listed, Sighting("get", {}, {"id": 7})])] == [8, 9]


def test_names_that_the_schema_lacks_are_not_learnt():
    learner = ToolLearner("get")

    converse(learner, [result({"id": 5})], [{"query": {"alice": 5}}])

    assert learner.records == {}


def test_the_patterns_are_bounded():
    learner = ToolLearner("get")

    for n in range(60):
        converse(learner, [Sighting(f"tool_{n}", {"id": n}, {})], [{"id": n}])

    assert len(learner.records) == MOST_PATTERNS
