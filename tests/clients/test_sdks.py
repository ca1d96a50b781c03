"""What every SDK must get from the gateway: whole and streamed, in both modes."""

from contextlib import closing

import openai
import pytest

from gateway import tool
from tests.clients.sdks import NODE_SDKS, PYTHON_SDKS, Node, Outcome, Question
from tests.support.model import CUT, call, chunk, fail, say, stream

KEY = "the-client's-key"

both_modes = pytest.mark.parametrize("mode", ["standard", "auto"])


@pytest.fixture(scope="module")
def node():
    with closing(Node()) as process:
        yield process


@pytest.fixture(params=[*PYTHON_SDKS, *NODE_SDKS[:-1], pytest.param(NODE_SDKS[-1], marks=pytest.mark.slow)])
def sdk(request):
    return request.param


@pytest.fixture
def bookings():
    return []


@pytest.fixture
def ask(request, sdk, serve, bookings):
    @tool()
    async def book(hotel: str) -> str:
        """Book a room."""
        bookings.append(hotel)
        return f"booked at {hotel}"

    gateway = serve(book, keys=[{"name": "client", "key": KEY}])

    def ask(text, mode, stream, own_tools=(), key=KEY):
        question = Question(url=gateway.url, key=key, mode=mode, stream=stream, text=text, own_tools=own_tools)
        if sdk in NODE_SDKS:
            return request.getfixturevalue("node").ask(sdk, question)
        try:
            return PYTHON_SDKS[sdk](question, gateway)
        except openai.APIError as error:
            return Outcome.of(error)

    return ask


def tool_results(request):
    return [message["content"].strip('"') for message in request["messages"] if message["role"] == "tool"]


def test_standard_mode_brings_the_models_answer(ask, model, streamed):
    model.will(say("Bonjour, 世界."))

    assert ask("Hello", "standard", streamed) == Outcome("Bonjour, 世界.")
    assert (model.last.texts, model.last.tool_names) == (["Hello"], [])
    assert bool(model.last.get("stream")) == streamed


def test_auto_mode_brings_one_answer_and_none_of_the_gateways_calls(ask, model, streamed, bookings):
    model.will(call("book", hotel="Ritz"), say("You have a room."))

    assert ask("Book the Ritz", "auto", streamed) == Outcome("You have a room.")
    assert bookings == ["Ritz"]
    assert tool_results(model.last) == ["booked at Ritz"]


@both_modes
def test_a_mixed_turn_runs_each_sides_tool_once(ask, model, mode, streamed, bookings):
    model.will(say("One moment.") + call("book", hotel="Ritz") + call("locate", place="Ritz"), say("Off to France."))
    own_tools = ["locate"] if mode == "auto" else ["locate", "book"]

    assert ask("Book the Ritz. Where is it?", mode, streamed, own_tools) == Outcome("Off to France.")
    assert bookings == ["Ritz"]
    assert model.last.roles == ["user", "assistant", "tool", "tool"]
    assert sorted(tool_results(model.last)) == ["Ritz is in France", "booked at Ritz"]


@both_modes
def test_errors_arrive_as_the_sdks_own_exceptions(ask, sdk, model, mode, streamed):
    model.will(fail(400, "The temperature is too high."))

    ours, providers = ask("Hello", mode, streamed, key="wrong"), ask("Hello", mode, streamed)

    classes = ["APICallError"] * 2 if "vercel" in sdk else ["AuthenticationError", "BadRequestError"]
    assert [(ours.error, ours.status), (providers.error, providers.status)] == [(classes[0], 401), (classes[1], 400)]
    assert "The API key is not valid" in ours.message
    assert "The temperature is too high" in providers.message


@pytest.mark.slow
def test_no_sdk_retries_a_turn_that_failed_after_a_side_effect(ask, model, streamed, bookings):
    model.will(call("book", hotel="Ritz"), fail(500))

    outcome = ask("Book the Ritz", "auto", streamed)

    assert outcome.status == 424
    assert "(book)" in outcome.message
    assert (bookings, len(model.requests)) == (["Ritz"], 2)


@pytest.mark.slow
@both_modes
def test_a_stream_that_breaks_is_not_taken_for_an_answer(ask, sdk, model, mode):
    model.will(stream(chunk({"role": "assistant", "content": "The answer is"}), CUT))

    outcome = ask("Hello", mode, stream=True)

    assert outcome.error == ("error part" if "vercel" in sdk else "APIError")
    assert "upstream" in outcome.message
