"""Standard mode: what goes up and what comes back is what was sent."""

import json
import threading

import openai
import pytest

from tests.support.gateways import function, payloads, result, user
from tests.support.model import DONE, call, chunk, event, say, stream, whole


def test_unknown_fields_survive_in_both_directions(gateway, model):
    answer = b'{"id": "x",  "choices": [], "novel": {"a": 1.50}}'
    model.will(whole(answer, headers={"x-ratelimit-remaining-tokens": "9", "set-cookie": "a=b"}))
    body = {"model": "m", "messages": [user("Hi") | {"cache": True}], "top_k": 2**70, "seed": None}

    response = gateway.http.post("/openai/v1/chat/completions", json=body | {"gateway": {"mode": "standard"}})

    assert model.last == body
    assert response.content == answer
    assert response.headers["x-ratelimit-remaining-tokens"] == "9"
    assert "set-cookie" not in response.headers


def test_the_operators_project_is_not_passed_on(gateway, model):
    ours = {"openai-project": "proj_1", "openai-organization": "org-1"}
    model.will(whole({"choices": []}, headers=ours | {"openai-processing-ms": "7"}))

    headers = gateway.post_chat().headers

    assert [name for name in headers if name.startswith("openai-")] == ["openai-processing-ms"]


def test_the_upstream_gets_our_key_and_none_of_the_clients_headers(serve, model):
    model.will(say("Hello."))

    serve(keys=[{"name": "web", "key": "client-secret-for-tests"}]).chat(
        "Hi", headers={"cookie": "a=b", "x-user-id": "ann"}
    )

    assert model.last.headers["authorization"] == "Bearer upstream-secret"
    assert not {"cookie", "x-user-id"} & {name.lower() for name in model.last.headers}


def test_a_stream_comes_back_byte_for_byte(gateway, model):
    pieces = [b": wait\r\n\r\n", event(chunk({"content": "你好\u2028[DONE]"}, novel=1)), event(chunk({}, "stop")), DONE]
    data = b"".join(pieces)
    model.will(stream(*(data[start : start + 7] for start in range(0, len(data), 7))))

    response = gateway.post_chat(stream=True)

    assert response.content == data
    assert response.headers["content-type"].startswith("text/event-stream")


def test_chunks_go_out_as_they_arrive(gateway, model):
    go_on = threading.Event()
    model.will(stream(chunk({"content": "One"}), go_on, chunk({"content": "Two"}, "stop"), DONE))

    with gateway.open_stream() as response:
        texts = (each["choices"][0]["delta"]["content"] for each in payloads(response.iter_lines()))
        assert next(texts) == "One"
        go_on.set()
        assert list(texts) == ["Two"]


def test_an_error_keeps_its_status_and_body_but_not_our_key(gateway, model, streamed):
    model.will(whole({"detail": "upstream-secret is wrong"}, 401))

    response = gateway.post_chat(stream=streamed)

    assert (response.status_code, response.json()) == (401, {"detail": "[redacted] is wrong"})


def test_the_client_is_handed_our_tools_calls_and_can_run_them(gateway, model, streamed):
    model.will(call("calculator", expression="6*7"), say("42."))
    asked = {"mode": "standard", "allow": ["calculator"], "tools": [function("locate")], "stream": streamed}

    reply = gateway.chat("6*7?", **asked)
    [wanted] = reply.calls
    ran = gateway.call_tool("calculator", json.loads(wanted["function"]["arguments"]))
    final = gateway.chat([user("6*7?"), reply.message, result(wanted["id"], ran["formatted"])], **asked)

    assert model.last.tool_names == ["locate", "calculator"]
    assert (reply.gateway, model.last.texts[-1], final.text) == (None, "42", "42.")


@pytest.mark.parametrize("mode", ["standard", "auto"])
def test_an_unreachable_upstream_is_a_502_that_names_it(serve, model, mode):
    gateway = serve(upstream={"name": "primary"})
    model.close()

    with pytest.raises(openai.InternalServerError) as caught:
        gateway.chat("Hi", mode=mode)

    assert caught.value.status_code == 502
    assert "'primary' could not be reached" in caught.value.body["message"]
    assert "upstream-secret" not in caught.value.response.text


def test_models_lists_the_agents_and_the_upstreams_models(serve, model):
    model.models = ["test-model", "org/big"]
    gateway = serve(agents={"analyst": {}})

    assert [each.id for each in gateway.openai.models.list()] == ["agent", "analyst", "test-model", "org/big"]
    assert gateway.openai.models.retrieve("org/big").owned_by == "test"
    with pytest.raises(openai.NotFoundError):
        gateway.openai.models.retrieve("nonesuch")
