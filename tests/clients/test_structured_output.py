"""The Python SDKs' helpers, which parse what they receive."""

import openai
import pytest
from pydantic import BaseModel

from tests.support.gateways import result, user
from tests.support.model import call, say


class Product(BaseModel):
    value: int


class Locate(BaseModel):
    """Find a place."""

    place: str


@pytest.fixture(params=["standard", "auto"])
def mode(request):
    return request.param


def parsed(gateway, streamed, mode, messages, **fields):
    """Through `.stream()` or `.parse()`."""
    request = {"model": "test-model", "messages": messages, "extra_headers": {"X-Tool-Mode": mode}, **fields}
    if not streamed:
        return gateway.openai.chat.completions.parse(**request).choices[0].message
    with gateway.openai.chat.completions.stream(**request) as stream:
        return stream.get_final_completion().choices[0].message


def will_work_it_out(model, mode):
    if mode == "auto":
        model.will(say("Let me work that out.") + call("calculator", expression="6*7"))
    model.will(say('{"value": 42}'))


def test_openai_parses_the_answer_without_the_prose_of_earlier_steps(gateway, model, mode, streamed):
    will_work_it_out(model, mode)

    assert parsed(gateway, streamed, mode, [user("6*7?")], response_format=Product).parsed == Product(value=42)
    assert model.last["response_format"]["json_schema"]["name"] == "Product"


@pytest.mark.filterwarnings("ignore:Pydantic serializer warnings")  # from LangChain's use of the SDK
def test_langchain_parses_the_answer_without_the_prose_of_earlier_steps(gateway, model, mode, streamed):
    from langchain_openai import ChatOpenAI

    will_work_it_out(model, mode)
    chat = ChatOpenAI(
        model="test-model", base_url=f"{gateway.url}/openai/v1", api_key="none", default_headers={"X-Tool-Mode": mode}
    ).with_structured_output(Product)

    assert (list(chat.stream("6*7?"))[-1] if streamed else chat.invoke("6*7?")) == Product(value=42)


def test_a_parsed_call_of_a_mixed_turn_can_be_sent_back_as_it_is(gateway, model, streamed):
    model.will(call("calculator", expression="6*7") + call("Locate", place="Ritz"), say('{"value": 42}'))
    fields = {"tools": [openai.pydantic_function_tool(Locate)], "response_format": Product}

    asked = parsed(gateway, streamed, "auto", [user("Go")], **fields)
    [own] = asked.tool_calls
    answer = parsed(gateway, streamed, "auto", [user("Go"), asked, result(own.id, "Paris")], **fields)

    assert own.function.parsed_arguments == Locate(place="Ritz")
    assert answer.parsed == Product(value=42)
    assert sorted(model.last.texts[-2:]) == ["42", "Paris"]


def test_a_refusal_is_not_parsed(gateway, model, mode, streamed):
    model.will(say(None, refusal="I would rather not."))

    message = parsed(gateway, streamed, mode, [user("6*7?")], response_format=Product)

    assert (message.refusal, message.parsed) == ("I would rather not.", None)


def test_an_answer_that_was_cut_short_raises_the_sdks_error(gateway, model, mode, streamed):
    model.will(say('{"val').but(finish_reason="length"))

    with pytest.raises(openai.LengthFinishReasonError):
        parsed(gateway, streamed, mode, [user("6*7?")], response_format=Product)


def test_the_stream_helper_takes_tool_events_and_sums_up_the_turn(gateway, model):
    model.will(say("Let me see.") + call("calculator", expression="6*7"), say("It is 42."))

    with gateway.openai.chat.completions.stream(
        model="agent",
        messages=[user("6*7?")],
        stream_options={"include_usage": True},
        extra_body={"gateway": {"events": True}},
    ) as stream:
        events = list(stream)
        final = stream.get_final_completion()

    extras = [event.chunk.gateway for event in events if event.type == "chunk" and hasattr(event.chunk, "gateway")]
    text = "".join(event.delta for event in events if event.type == "content.delta")
    assert [each.get("event") for each in extras] == ["tool_call", "tool_result", None]
    assert " ".join(text.split()) == "Let me see. It is 42."
    assert (final.choices[0].message.role, final.choices[0].message.content) == ("assistant", text)
    assert final.usage.total_tokens == 30
