"""`background: true`, through the openai SDK."""

import threading

import openai
import pytest

from gateway import Attachment, ToolContext, ToolResult, tool
from tests.support.background import eventually
from tests.support.gateways import function
from tests.support.issuer import STAFF
from tests.support.model import call, fail, say
from tests.support.runs import ended, events_of, start, tool_results
from tests.support.stores import WatchedStore

KEYS = [{"name": "ops", "key": "ops-secret-for-tests", "admin": True}, {"name": "web", "key": "web-secret-for-tests"}]


def test_it_answers_at_once_and_is_read_later(shop, model):
    gateway = shop.open()
    model.will(say("Paying.") + call("pay", amount=3), call("wait"), say("All done."))

    response = start(gateway)
    assert (response.status, response.background, response.output) == ("queued", True, [])
    assert shop.waiting.wait(60)
    eventually(lambda: len(gateway.openai.responses.retrieve(response.id).output) == 3)
    midway = gateway.openai.responses.retrieve(response.id)
    shop.go_on.set()
    final = ended(gateway, response)

    assert (midway.status, [item.status for item in midway.output]) == (
        "in_progress",
        ["completed", "completed", "in_progress"],
    )
    assert (final.status, final.output_text, shop.paid) == ("completed", "Paying.All done.", [3])
    assert (final.gateway["steps"], final.gateway["usage"]["total_tokens"]) == (3, 45)
    assert [item.content[0].text for item in gateway.openai.responses.input_items.list(response.id)] == ["Go"]


def test_a_stream_is_resumed_after_any_event(shop, model):
    gateway = shop.open()
    model.will(call("wait"), say("One two three."))

    with start(gateway, stream=True) as stream:
        seen = [next(stream) for _ in range(4)]
    shop.go_on.set()
    response = seen[0].response
    rest = events_of(gateway, response, starting_after=seen[-1].sequence_number)
    whole = events_of(gateway, response)

    assert [event.to_dict() for event in seen] + rest == whole
    assert [event["sequence_number"] for event in whole] == list(range(len(whole)))
    assert [event["type"] for event in whole[:3]] == ["response.created", "response.queued", "response.in_progress"]
    assert whole[-1]["response"] == gateway.openai.responses.retrieve(response.id).to_dict()
    assert shop.cancelled == []
    with gateway.openai.responses.stream(response_id=response.id, starting_after=3) as helper:
        assert helper.get_final_response().output_text == "One two three."


def test_a_plain_model_runs_in_the_background_and_its_chain_goes_on(gateway, model):
    model.will(call("locate", city="Oslo"), say("It is north."))
    tools = [{"type": "function", **function("locate", city="string")["function"]}]

    first = ended(gateway, start(gateway, "Where?", model="test-model", tools=tools))
    answer = [{"type": "function_call_output", "call_id": first.output[0].call_id, "output": "60 N"}]
    second = ended(gateway, start(gateway, answer, model="test-model", tools=tools, previous_response_id=first.id))

    assert second.output_text == "It is north."
    assert model.last.roles == ["user", "assistant", "tool"]


def test_a_step_with_calls_of_both_sides(shop, model):
    gateway = shop.open()
    model.will(call("pay") + call("locate", city="Oslo"), say("Done."))
    tools = [{"type": "function", **function("locate", city="string")["function"]}]

    first = ended(gateway, start(gateway, tools=tools))
    answer = [{"type": "function_call_output", "call_id": first.output[-1].call_id, "output": "60 N"}]
    ended(gateway, start(gateway, answer, tools=tools, previous_response_id=first.id))

    assert [item.type for item in first.output] == ["mcp_call", "function_call"]
    assert ("paid 1" in tool_results(model.last)[0], tool_results(model.last)[1], shop.paid) == (True, "60 N", [1])


def test_its_session_is_busy_until_it_is_cancelled(shop, model):
    gateway = shop.open()
    model.will(call("pay") + call("wait"), say("As you wish."))
    response = start(gateway, "First", session="s")
    assert shop.waiting.wait(60)
    eventually(lambda: shop.paid)

    refused = gateway.post_chat(model="agent", gateway={"session_id": "s"})
    assert (refused.status_code, response.id in refused.json()["error"]["message"]) == (409, True)
    assert gateway.api("GET", "/api/sessions/s")["response_id"] == response.id
    assert response.id not in gateway.http.get("/api/sessions/s/export").text
    with pytest.raises(openai.ConflictError, match=response.id):
        start(gateway, session="s")

    assert gateway.openai.responses.cancel(response.id).status == "cancelled"
    assert gateway.openai.responses.cancel(response.id).status == "cancelled"
    assert (gateway.api("GET", "/api/sessions/s")["response_id"], shop.cancelled) == (None, ["wait"])
    gateway.chat("Go on", model="agent", session="s")
    paid, stopped = tool_results(model.last)
    assert ("First" in model.last.texts, "paid 1" in paid, "interrupted" in stopped) == (True, True, True)


def test_a_failure_is_in_the_response_and_names_the_side_effects(shop, model):
    gateway = shop.open()
    model.will(call("pay"), fail(500, "Out of order."))

    final = ended(gateway, start(gateway))

    assert (final.status, "(pay)" in final.error.message, "Out of order" in final.error.message) == (
        "failed",
        True,
        True,
    )
    assert events_of(gateway, final)[-1]["type"] == "response.failed"


def test_bad_input_is_refused_before_it_is_queued(gateway):
    orphan = [{"type": "function_call_output", "call_id": "nobody", "output": "?"}]
    for fields in ({"text": orphan}, {"tool_choice": {"type": "function", "name": "missing"}}, {"store": False}):
        with pytest.raises(openai.BadRequestError):
            start(gateway, **fields)
    assert gateway.api("GET", "/api/sessions")["sessions"] == []


def test_only_a_background_response_is_cancelled_or_streamed_again(gateway, model):
    model.will(say("Hi."))
    response = gateway.openai.responses.create(model="agent", input="Hi")
    with pytest.raises(openai.BadRequestError, match="cancelled"):
        gateway.openai.responses.cancel(response.id)
    with pytest.raises(openai.BadRequestError, match="streamed"):
        events_of(gateway, response)


def test_it_is_private_to_its_key_and_to_a_tokens_session(serve, model):
    gateway = serve(keys=KEYS)
    web = gateway.using("web-secret-for-tests")
    mine, other = (web.using(web.create_session(name, model="agent")["token"]) for name in ("mine", "other"))
    model.will(say("Hello."))

    response = start(mine)

    assert ended(mine, response).output_text == ended(web, response).output_text == "Hello."
    for stranger in (gateway, other):
        for ask in (events_of, lambda client, each: client.openai.responses.cancel(each.id)):
            with pytest.raises(openai.NotFoundError):
                ask(stranger, response)


def test_a_repeat_with_its_idempotency_key_gets_the_same_response(shop, model, streamed):
    gateway = shop.open()
    model.will(call("wait"), say("Once."))

    def send():
        answer = start(gateway, session="s", stream=streamed, extra_headers={"idempotency-key": "k"})
        if not streamed:
            return answer
        with answer:
            return next(answer).response

    first, second = send(), send()
    shop.go_on.set()

    assert (first.id, ended(gateway, second).output_text) == (second.id, "Once.")


def test_a_keys_queue_is_bounded_and_starves_no_other_key(shop, model):
    gateway = shop.open(keys=KEYS, limits={"queued_runs": 3, "background_runs": 1})
    model.always(lambda request: call("wait") if request.texts[-1] == "Wait" else say("Done."))

    held = [start(gateway, "Wait") for _ in range(3)]
    with pytest.raises(openai.RateLimitError, match="queued_runs"):
        start(gateway, "Wait")
    web = gateway.using("web-secret-for-tests")
    assert ended(web, start(web)).status == "completed"

    assert [gateway.openai.responses.retrieve(each.id).status for each in held[1:]] == ["queued", "queued"]
    assert gateway.openai.responses.cancel(held[2].id).status == "cancelled"
    shop.go_on.set()
    assert [ended(gateway, each).status for each in held] == ["completed", "completed", "cancelled"]


@pytest.mark.slow
def test_each_persons_queue_is_bounded_and_starves_no_other_person(shop, model, issuer):
    limits = {"queued_runs": 2, "background_runs": 1}
    gateway = shop.open(keys=KEYS, identity=issuer.settings, roles={"staff": STAFF}, limits=limits)
    alice = gateway.using(issuer.token("alice"))
    bob = gateway.using(issuer.token("bob"))
    model.always(lambda request: call("wait") if request.texts[-1] == "Wait" else say("Done."))

    held = [start(alice, "Wait") for _ in range(2)]
    with pytest.raises(openai.RateLimitError, match="queued_runs"):
        start(alice, "Wait")
    assert ended(bob, start(bob)).status == "completed"

    shop.go_on.set()
    assert [ended(alice, each).status for each in held] == ["completed", "completed"]


def test_a_tools_progress_is_an_event_without_secrets(serve, model):
    @tool
    async def crunch(ctx: ToolContext) -> str:
        await ctx.progress("Half way, with upstream-secret")
        return "Crunched."

    gateway = serve(crunch)
    model.will(call("crunch"), say("Done."), call("crunch"), say("Done."))

    later = [each["gateway"] for each in events_of(gateway, start(gateway, events=True)) if "gateway" in each]
    at_once = gateway.chat("Go", model="agent", stream=True, events=True).events

    for events in (later, at_once):
        assert [each["event"] for each in events] == ["tool_call", "tool_progress", "tool_result"]
        assert events[1]["text"].startswith("Half way")
        assert "upstream-secret" not in events[1]["text"]


@pytest.mark.parametrize("what", ["response", "session"])
def test_deleting_it_stops_it_and_leaves_nothing(shop, model, what):
    store, never = WatchedStore(), threading.Event()
    gateway = shop.open(store=store)
    model.will(say("A secret word").but(until=never))
    response = start(gateway, "A private question", session="s" if what == "session" else None)
    eventually(lambda: gateway.openai.responses.retrieve(response.id).output)

    if what == "response":
        gateway.openai.responses.delete(response.id)
    else:
        gateway.api("DELETE", "/api/sessions/s")

    eventually(lambda: model.last.abandoned)
    with pytest.raises(openai.NotFoundError):
        gateway.openai.responses.retrieve(response.id)
    eventually(
        lambda: not any(word in gateway.run(store.everything()) for word in (b"secret word", b"private", b"job:"))
    )


def test_it_ends_after_turn_seconds(shop, model):
    gateway = shop.open(limits={"turn_seconds": 0.5})
    model.will(call("wait"))

    last = events_of(gateway, start(gateway))[-1]

    assert (last["type"], "turn_seconds" in last["response"]["error"]["message"]) == ("response.failed", True)


def test_a_file_that_it_made_has_a_whole_link(serve, model):
    @tool
    async def write_up() -> ToolResult:
        return ToolResult(data="Written.", attachments=[Attachment(b"All is well.", name="report.txt")])

    gateway = serve(write_up)
    model.will(call("write_up"), say("Here."))

    [made] = ended(gateway, start(gateway)).gateway["files"]

    assert (made["url"].startswith(gateway.url), gateway.http.get(made["url"]).text) == (True, "All is well.")
