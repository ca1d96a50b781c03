"""A relayed stream costs its key something, even if the provider never says how much."""

import threading

import pytest

from tests.support.background import eventually
from tests.support.gateways import user
from tests.support.model import DONE, chunk, stream

WORDS = "word " * 200
STREAMS = {
    "chat/completions": ({"messages": [user("Hi")]}, chunk({"content": WORDS}), chunk({}, "stop")),
    "completions": ({"prompt": "Hi"}, {"choices": [{"text": WORDS}]}, {"choices": [{"finish_reason": "stop"}]}),
    "responses": (
        {},
        {"type": "response.output_text.delta", "delta": WORDS},
        {"type": "response.completed", "response": {"status": "completed"}},
    ),
}


@pytest.mark.parametrize("dropped", [False, True], ids=["no usage", "dropped"])
@pytest.mark.parametrize("path", STREAMS)
def test_what_was_streamed_is_charged(serve, model, path, dropped):
    gateway = serve(keys=[{"name": "web", "key": "web-secret-for-tests", "tokens_per_day": 150, "relay_paths": ["*"]}])
    fields, words, end = STREAMS[path]
    body = {"model": "test-model", "stream": True, **fields}
    model.will(stream(words, threading.Event()) if dropped else stream(words, end, DONE))

    with gateway.http.stream("POST", f"/v1/{path}", json=body) as response:
        assert WORDS in (next(response.iter_lines()) if dropped else response.read().decode())
    eventually(lambda: not gateway.kit.gate)

    refused = gateway.http.post(f"/v1/{path}", json=body)
    assert (refused.status_code, "tokens_per_day" in refused.text) == (429, True)
