"""A relayed stream costs its key something, even if the provider never says how much."""

import threading

import pytest

from tests.support.background import eventually
from tests.support.gateways import user
from tests.support.model import DONE, chunk, say, stream, whole
from tests.support.wire import respond

WORDS = "word " * 200
STREAMS = {
    "chat/completions": ({"messages": [user("Hi")]}, chunk({"content": WORDS}), chunk({}, "stop")),
    "completions": ({"prompt": "Hi"}, {"choices": [{"text": WORDS}]}, {"choices": [{"finish_reason": "stop"}]}),
    "responses": (
        {"input": "Hi", "store": False},
        {"type": "response.output_text.delta", "delta": WORDS},
        {"type": "response.completed", "response": {"status": "completed"}},
    ),
}


@pytest.mark.parametrize("dropped", [False, True], ids=["no usage", "dropped"])
@pytest.mark.parametrize(("path", "api"), [(path, "responses" if path == "responses" else "chat") for path in STREAMS])
def test_what_was_streamed_is_charged(serve, model, path, api, dropped):
    gateway = serve(keys=[{"name": "web", "key": "web-secret-for-tests", "tokens_per_day": 150, "relay_paths": ["*"]}])
    model.checks_other_apis = False
    fields, words, end = STREAMS[path]
    body = {"model": "test-model", "stream": True, **fields}
    model.will(stream(words, threading.Event()) if dropped else stream(words, end, DONE))

    with gateway.http.stream("POST", f"/v1/{path}", json=body) as response:
        assert WORDS in (next(response.iter_lines()) if dropped else response.read().decode())
    eventually(lambda: not gateway.kit.gate)

    refused = gateway.http.post(f"/v1/{path}", json=body)
    assert (refused.status_code, "tokens_per_day" in refused.text) == (429, True)


@pytest.mark.parametrize("api", ["responses"])
def test_what_was_paid_for_is_free_to_read_list_cancel_and_delete(serve, model, api):
    model.checks_other_apis = False
    gateway = serve(keys=[{"name": "web", "key": "web-secret-for-tests", "tokens_per_day": 10, "admin": True}])
    model.will(say("Hello."))
    response = respond(gateway, model="test-model")
    model.always(whole(dict(response)))
    path = f"/v1/responses/{response['id']}"
    assert gateway.post_chat().status_code == 429

    asked = [("GET", path), ("GET", f"{path}/input_items"), ("POST", f"{path}/cancel"), ("DELETE", path)]
    assert [gateway.http.request(*each).status_code for each in asked] == [200] * 4

    assert len(model.requests) == 5
    [row] = gateway.api("GET", "/api/usage")["rows"]
    assert row["input_tokens"] + row["output_tokens"] == 15
