"""Bad input gets a 4xx in OpenAI's envelope, which names the field."""

import json

import pytest

from tests.support.gateways import result, user
from tests.support.model import say


def chat(**fields):
    return json.dumps({"model": "agent", "messages": [user("Hi")]} | fields).encode()


def error_of(response):
    assert response.headers["x-request-id"]
    assert response.json()["error"].keys() == {"message", "type", "param", "code"}
    return response.json()["error"]


BAD_BODIES = [
    (b'{"model": ', "not valid JSON"),
    (b"[]", "expected `object`"),
    (b"", "messages is missing"),
    (b'{"model": "caf\xe9"}', "not UTF-8"),
    (chat(messages=[]), "messages"),
    (chat(messages="Hi"), "messages"),
    (chat(messages=[{"role": "wizard", "content": "Hi"}]), "messages[0].role"),
    (chat(messages=[{"role": "user", "content": 5}]), "messages[0].content"),
    (chat(messages=[user("Hi"), result("c9", "5")]), "c9"),
    (chat(model=5), "model"),
    (chat(stream="yes"), "stream"),
    (chat(gateway={"mode": "turbo"}), "gateway.mode"),
    (chat(gateway={"format": "pdf"}), "gateway.format"),
    (chat(gateway={"max_steps": 0}), "gateway.max_steps"),
    (chat(gateway={"tool": []}), "gateway.tool is not a known field"),
    (chat(gateway={"tools": ["nonesuch"]}), "nonesuch"),
    (chat(tools=[{"type": "function", "function": {}}]), "tools[0].function.name"),
    (b'{"messages": ' + b"[" * 100_000, "limits.json_depth"),
]


def test_a_bad_chat_body_is_named(gateway):
    for body, named in BAD_BODIES:
        response = gateway.http.post("/v1/chat/completions", content=body)

        assert response.status_code == 400, body[:100]
        assert named in error_of(response)["message"]


@pytest.mark.parametrize("header", ["X-Tool-Mode", "X-Output-Format", "X-History", "X-Tool-Events"])
def test_a_bad_header_is_named(gateway, header):
    response = gateway.post_chat(headers={header: "sideways"})

    assert (response.status_code, error_of(response)["param"]) == (400, header)


@pytest.mark.parametrize("chunked", [False, True])
def test_a_body_past_the_limit_is_refused_and_one_at_it_is_served(serve, model, chunked):
    gateway = serve(limits={"body_bytes": 1000})
    model.will(say("Hello."))

    def post(size):
        body = chat().ljust(size)
        return gateway.http.post("/v1/chat/completions", content=iter([body]) if chunked else body)

    refused = post(1001)
    assert refused.status_code == 413
    assert "limits.body_bytes" in error_of(refused)["message"]
    assert post(1000).status_code == 200


@pytest.mark.parametrize(
    ("method", "path", "status"),
    [("GET", "/nowhere", 404), ("PUT", "/health", 405), ("GET", "/api/sessions?limit=many", 400)],
)
def test_every_route_fails_in_the_envelope(gateway, method, path, status):
    response = gateway.http.request(method, path)

    assert (response.status_code, error_of(response)["type"]) == (status, "invalid_request_error")
