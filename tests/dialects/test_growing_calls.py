"""A long or slow call of a client's tool is streamed as the model writes it."""

import json
import threading

import pytest

from tests.support import messages_api, responses_api
from tests.support.apis import in_every_api
from tests.support.gateways import function, payloads, result, user
from tests.support.model import CUT, DONE, Answer, call, chunk, named_event, say, stream
from tests.support.wire import events_of, own_function, own_tool, post_message, respond, send_message

pytestmark = pytest.mark.slow

TEXT = 'a "line" of {text} \\ 貘 😀\n' * 30
ARGUMENTS = json.dumps({"input": TEXT})
BODIES = {
    "chat/completions": {"messages": [user("Go")], "tools": [function("write", input="string")]},
    "responses": {"input": "Go", "tools": [own_function("write", input="string")]},
    "messages": {"messages": [user("Go")], "max_tokens": 99, "tools": [own_tool("write", input="string")]},
}
NAMES = pytest.mark.parametrize("name", ["agent", "test-model"])


def written(name, arguments, index=0, size=7):
    opening = {"index": index, "id": f"call_{index}", "function": {"name": name, "arguments": ""}}
    pieces = [arguments[start : start + size] for start in range(0, len(arguments), size)]
    fragments = [opening, *({"index": index, "function": {"arguments": piece}} for piece in pieces)]
    return [chunk({"tool_calls": [each]}) for each in fragments]


def calls(*chunks, reason="tool_calls"):
    return stream(*chunks, chunk({}, reason), DONE)


def piece_in(event):
    if event.get("choices"):
        return "".join(each["function"]["arguments"] for each in event["choices"][0]["delta"].get("tool_calls", ()))
    delta = event.get("delta", "")
    return delta if isinstance(delta, str) else delta.get("partial_json", "")


def stalling(api, go_on):
    """A short call that stops after its first characters, until `go_on` is set."""
    arguments = '{"input": "Hi"}'
    if api == "chat":
        opening, first, *rest = written("write", arguments, size=3)
        return calls(opening, first, go_on, *rest)
    provider = responses_api if api == "responses" else messages_api
    made = {"id": "call_0", "function": {"name": "write", "arguments": arguments}}
    events = list(provider.events(provider.whole(Answer(), [made], {"model": "test-model", "input": []}, "")))
    if api == "responses":  # as OpenAI opens it
        events[1]["item"] |= {"call_id": "call_0", "name": "write", "arguments": ""}
    first = next(index for index, each in enumerate(events) if piece_in(each)) + 1
    return stream(*map(named_event, events[:first]), go_on, *map(named_event, events[first:]))


@in_every_api
@NAMES
@pytest.mark.parametrize("path", BODIES)
def test_the_client_has_the_first_arguments_before_the_model_has_written_the_last(gateway, model, path, name):
    go_on = threading.Event()
    model.checks_other_apis = False
    model.will(stalling(model.api, go_on))
    pieces = []

    with gateway.http.stream("POST", f"/v1/{path}", json=BODIES[path] | {"model": name, "stream": True}) as answer:
        for piece in filter(None, map(piece_in, payloads(answer.iter_lines()))):
            pieces.append(piece)
            go_on.set()

    assert "".join(pieces) == '{"input": "Hi"}'


@NAMES
@pytest.mark.parametrize(
    "given",
    [
        written("write", ARGUMENTS),
        written("write", ARGUMENTS.replace("\\n", "\n")),
        written("write", json.dumps(ARGUMENTS)),
        [*written("write", ARGUMENTS), written("write", ARGUMENTS, size=9999)[1]],
        [*written("write", "{}"), *written("write", ARGUMENTS)[1:]],
    ],
    ids=["plain", "bare line breaks", "encoded twice", "sent again", "opened with {}"],
)
def test_a_long_call_arrives_whole_however_the_provider_writes_it(gateway, model, name, given):
    model.always(calls(*given))
    asked = {"model": name, "stream": True}

    [use] = send_message(gateway, tools=BODIES["messages"]["tools"], **asked)["content"]
    [item] = respond(gateway, tools=BODIES["responses"]["tools"], **asked)["output"]
    [custom] = respond(gateway, tools=[{"type": "custom", "name": "write"}], **asked)["output"]
    [in_chat] = gateway.chat("Go", tools=[function("write")], model="agent", stream=True).calls

    assert use["input"] == json.loads(item["arguments"]) == json.loads(in_chat["function"]["arguments"])
    assert (use["input"], custom["input"]) == ({"input": TEXT}, TEXT)


def test_a_custom_tools_input_is_streamed_as_plain_text(gateway, model):
    model.will(calls(*written("write", ARGUMENTS)))

    response = respond(gateway, tools=[{"type": "custom", "name": "write"}], stream=True)

    pieces = [each["delta"] for each in response.events if each["type"] == "response.custom_tool_call_input.delta"]
    assert (len(pieces) > 50, "".join(pieces)) == (True, TEXT)


def test_calls_that_are_interleaved_with_each_other_and_with_text_come_out_in_order(gateway, model):
    both = zip(written("write", ARGUMENTS), written("write", ARGUMENTS, 1), strict=True)
    pieces = [each for pair in both for each in pair]
    pieces.insert(150, chunk({"content": "Writing."}))
    model.always(calls(*pieces, *written("write", "", 2)))

    message = send_message(gateway, tools=BODIES["messages"]["tools"], stream=True)
    response = respond(gateway, tools=BODIES["responses"]["tools"], stream=True)

    expected = [{"input": TEXT}, {"input": TEXT}, {}]
    assert [each["input"] for each in message.of_kind("tool_use")] == expected
    assert [json.loads(each["arguments"]) for each in response.of_kind("function_call")] == expected
    assert message.text == response.text == "Writing."


def test_the_gateways_own_call_stays_hidden_and_the_follow_up_has_it(shop, model):
    gateway = shop.open()
    model.will(call("write", input=TEXT) + call("pay"), say("Done."))
    asked = {"model": "agent", "tools": [function("write")], "stream": True}

    first = gateway.chat("Go", **asked)
    [theirs] = first.calls
    gateway.chat([user("Go"), first.message, result(theirs["id"], "Written.")], **asked)

    assert (shop.paid, model.last.roles[-2:], model.last.texts[-2]) == ([1], ["tool", "tool"], "Written.")


@NAMES
def test_a_call_that_is_cut_short_is_not_passed_off_as_whole(gateway, model, name):
    model.always(calls(*written("write", ARGUMENTS[:400]), reason="length"))

    *_, ending, _ = events_of(post_message(gateway, model=name, tools=BODIES["messages"]["tools"], stream=True))
    response = respond(gateway, model=name, tools=BODIES["responses"]["tools"], stream=True)

    assert ending["delta"]["stop_reason"] == "max_tokens"
    assert (response["status"], response["output"][0]["status"]) == ("incomplete", "incomplete")


def test_a_call_that_has_begun_to_arrive_is_not_asked_for_again(serve, model):
    model.will(stream(*written("write", ARGUMENTS[:400]), CUT))

    response = respond(serve(upstream={"retries": 1}), tools=BODIES["responses"]["tools"], stream=True)

    assert (response["status"], response["output"][0]["status"], len(model.requests)) == ("failed", "incomplete", 1)
