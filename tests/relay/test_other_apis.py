"""Standard mode in Responses and Messages, where the provider speaks the client's API."""

import json
import logging
import threading

import pytest

from tests.support import responses_api
from tests.support.background import eventually
from tests.support.gateways import user
from tests.support.model import fail, named_event, say, stream, whole
from tests.support.wire import post_message, post_response, respond, send_message
from tests.telemetry.test_metrics import Scrape

KEYS = [
    {"name": "web", "key": "web-secret-for-tests", "admin": True},
    {"name": "other", "key": "other-secret-for-tests"},
]
POST = {"responses": post_response, "messages": post_message}

both_apis = pytest.mark.parametrize("api", POST)


@pytest.fixture
def api():
    return "responses"


@pytest.fixture
def model(model):
    model.checks_other_apis = False
    return model


@pytest.fixture
def gateway(serve):
    return serve(keys=KEYS)


def stored(name, text="Yes.", **more):
    """A provider's reply, under the ids `resp_NAME` and `msg_NAME`."""

    def reply(request):
        body = responses_api.whole(say(text), [], request, "") | {"id": f"resp_{name}"} | more
        body["output"][0]["id"] = f"msg_{name}"
        return stream(*map(named_event, responses_api.events(body))) if request.get("stream") else whole(body)

    return reply


@pytest.mark.parametrize("api", ["messages"])
def test_messages_go_up_with_their_headers_and_marks_and_come_back_as_they_are(gateway, model):
    data = b'event: message_start\ndata: {"type":"message_start",  "new": 1}\n\n' + named_event(
        {"type": "message_stop"}
    )
    model.will(stream(data))
    headers = {"anthropic-version": "2031-01-01", "anthropic-beta": "a,b", "x-api-key": "web-secret-for-tests"}
    system = [{"type": "text", "text": "Be brief.", "cache_control": {"type": "ephemeral", "ttl": "1h"}}]
    body = {"model": "test-model", "max_tokens": 9, "stream": True, "system": system, "messages": [user("Hi")]}
    body |= {"tools": [{"type": "web_search_20250305", "name": "web_search"}], "unknown": {"a": 1}}

    answer = gateway.using(None).http.post("/v1/messages?beta=true", json=body | {"gateway": {}}, headers=headers)

    assert (model.last, model.last.query, answer.content) == (body, {"beta": "true"}, data)
    assert {name: model.last.headers[name] for name in headers} == headers | {"x-api-key": "upstream-secret"}
    assert "web-secret-for-tests" not in str(model.last.headers)


@both_apis
def test_the_providers_error_and_its_count_of_tokens_are_relayed(gateway, model, api):
    model.will(whole({"error": {"message": "No.", "theirs": 1}}, 400), whole({"input_tokens": 77}), fail(404))
    path = {"responses": "/v1/responses/input_tokens", "messages": "/v1/messages/count_tokens"}[api]
    body = {"model": "test-model", "input" if api == "responses" else "messages": [user("Hi")]}

    refused = POST[api](gateway, model="test-model")
    theirs, estimate = (gateway.api("POST", path, body)["input_tokens"] for _ in range(2))

    assert (refused.status_code, refused.json()["error"]["theirs"]) == (400, 1)
    assert (theirs, model.last.path, 0 < estimate < 20) == (77, path, True)


@pytest.mark.parametrize("api", ["messages"])
def test_thinking_that_the_gateway_signed_never_goes_to_anthropic(gateway, model):
    model.will(say("One.", reasoning_content="Hm."), say("Two."))
    first = send_message(gateway, thinking={"type": "adaptive"})

    send_message(
        gateway, [user("Hi"), {"role": "assistant", "content": first["content"]}, user("And?")], model="test-model"
    )

    assert first["content"][0]["signature"].encode() not in model.last.raw


@both_apis
@pytest.mark.parametrize("name", ["test-model", "agent"])
def test_budgets_metrics_and_logs_count_it(serve, model, api, name, streamed, caplog):
    gateway = serve(keys=[KEYS[0] | {"tokens_per_day": 12}])
    caplog.set_level(logging.INFO, "toolway.requests")
    model.will(say("Yes."))

    first, second = (POST[api](gateway, model=name, stream=streamed) for _ in range(2))

    [line] = eventually(lambda: [each.toolway for each in caplog.records if f"POST /v1/{api} 200" in each.message], 10)
    scrape = Scrape(gateway)
    assert (first.status_code, second.status_code, "tokens_per_day" in second.text) == (200, 429, True)
    assert (scrape.sum("tokens_total", type="input"), scrape.sum("tokens_total", type="output")) == (10, 5)
    assert scrape.sum("requests_total", route=f"/v1/{api}", status="200") == 1
    assert scrape.sum("turns_total", outcome="ok") == 1
    assert (line["input_tokens"], line["output_tokens"], line.get("error")) == (10, 5, None)


@both_apis
def test_a_request_counts_once_against_a_rate_limit(serve, model, api):
    gateway = serve(keys=[KEYS[0] | {"requests_per_minute": 2}])
    model.always(say("Yes."))

    answers = [POST[api](gateway, model="test-model", gateway={"mode": mode}) for mode in ("standard", "auto", "auto")]

    assert [each.status_code for each in answers] == [200, 200, 429]


def test_a_client_that_leaves_at_the_last_event_has_not_cancelled(gateway, model):
    """Codex does."""
    ending = responses_api.whole(say("Yes."), [], {"model": "m"}, "")
    model.will(stream(*map(named_event, responses_api.events(ending)), threading.Event()))

    with gateway.http.stream("POST", "/v1/responses", json={"model": "m", "input": "Hi", "stream": True}) as answer:
        next(line for line in answer.iter_lines() if line.startswith('data: {"type": "response.completed'))

    eventually(lambda: Scrape(gateway).sum("turns_total"), 10)
    assert (Scrape(gateway).sum("turns_total", outcome="ok"), Scrape(gateway).sum("tokens_total", type="input")) == (
        1,
        10,
    )


def test_metadata_cannot_end_a_stream_before_its_usage(gateway, model):
    model.will(stored("a", metadata={"type": "response.completed"}))

    assert respond(gateway, model="test-model", stream=True).text == "Yes."
    assert Scrape(gateway).sum("tokens_total", type="input") == 10


def test_what_the_provider_stores_is_for_the_key_that_made_it(gateway, model, streamed):
    model.will(
        stored("a"), whole({"id": "resp_a", "usage": {"input_tokens": 10}}), stored("b"), whole({"deleted": True})
    )
    respond(gateway, model="test-model", stream=streamed)
    other = gateway.using("other-secret-for-tests")

    refused = [other.http.request(method, "/v1/responses/resp_a") for method in ("GET", "DELETE")]
    refused += [other.http.get("/v1/responses/resp_a/input_items"), gateway.http.get("/v1/responses/resp_unknown")]
    for fields in (
        {"previous_response_id": "resp_a"},
        {"previous_response_id": "resp_unknown"},
        {"conversation": "conv_unknown"},
        {"input": [{"type": "item_reference", "id": "msg_a"}]},
        {"input": [{"id": "msg_unknown"}]},
    ):
        refused.append(post_response(other, model="test-model", **fields))
    gateway.api("GET", "/v1/responses/resp_a")
    respond(gateway, [{"id": "msg_a"}, user("And?")], model="test-model", previous_response_id="resp_a")
    gateway.api("DELETE", "/v1/responses/resp_a")

    assert [each.status_code for each in refused] == [404] * len(refused)
    assert [each.method for each in model.requests] == ["POST", "GET", "POST", "DELETE"]
    assert (model.requests[2]["previous_response_id"], model.requests[2]["input"][0]) == ("resp_a", {"id": "msg_a"})
    assert Scrape(gateway).sum("tokens_total", type="input") == 20


def test_an_agent_goes_on_from_a_chain_that_was_relayed(gateway, model):
    model.will(stored("a", "One."), stored("b", "Two."), say("Three."))
    respond(gateway, "A", model="test-model")
    respond(gateway, "B", model="test-model", previous_response_id="resp_a")

    respond(gateway, "C", previous_response_id="resp_b")

    assert [each["content"] for each in responses_api.as_chat(model.last)["messages"][1:]] == [
        "A",
        "One.",
        "B",
        "Two.",
        "C",
    ]


def test_the_gateway_keeps_the_chain_for_a_provider_that_stores_nothing(gateway, model):
    model.will(stored("a", "One.", store=False), say("Two."))
    first = respond(gateway, "A", model="test-model")

    respond(gateway, "B", model="test-model", previous_response_id="resp_a")

    assert (gateway.api("GET", "/v1/responses/resp_a"), "previous_response_id" in model.last) == (first, False)
    assert "One." in json.dumps(model.last)


@pytest.mark.parametrize("api", ["chat"])
@pytest.mark.parametrize("spoken", POST)
def test_an_unknown_host_is_asked_only_in_chat(serve, model, spoken):
    model.will(say("Yes."))

    answer = POST[spoken](serve(), model="test-model")

    assert (answer.status_code, "Yes." in answer.text) == (200, True)
    assert [each.path for each in model.requests] == ["/v1/chat/completions"]


@both_apis
def test_a_fallback_that_speaks_only_chat_gets_a_translation(serve, model, new_model, api, streamed):
    spare = new_model()
    main = {"name": "main", "base_url": model.url, "apis": [api], "retries": 0, "fallback": "spare"}
    gateway = serve(keys=KEYS, upstreams=[main, {"name": "spare", "base_url": spare.url}])
    model.always(fail(503))
    spare.will(say("Yes."))

    reply = {"responses": respond, "messages": send_message}[api](gateway, model="test-model", stream=streamed)

    assert (reply.text, spare.last.path) == ("Yes.", "/v1/chat/completions")
    assert len(model.requests) == 1


@pytest.mark.parametrize("api", ["chat", "responses", "messages"])
def test_a_relay_of_which_nothing_is_kept_takes_no_turn(serve, model, monkeypatch, api):
    gateway = serve(keys=KEYS, upstreams=[{"base_url": model.url, "apis": [api]}])
    monkeypatch.setattr("gateway.api.turns.Responder", None)
    monkeypatch.setattr("gateway.runs.admission.Turn", None)
    model.will(say("Yes."))

    if api == "chat":
        reply = gateway.chat("Hi", model="test-model")
    elif api == "responses":
        reply = respond(gateway, model="test-model", store=False)
    else:
        reply = send_message(gateway, model="test-model")

    assert reply.text == "Yes."
