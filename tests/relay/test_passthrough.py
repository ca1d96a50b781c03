"""OpenAI's other paths."""

import pytest

from tests.support.model import Raw, event, fail, stream, whole

VECTORS = {"object": "list", "data": [{"index": 0, "embedding": [0.5]}], "usage": {"total_tokens": 7}}


def keyed(**settings):
    return {"keys": [{"name": "web", "key": "client-secret-for-tests", **settings}]}


def test_by_default_a_key_may_use_embeddings_and_nothing_else(serve, model):
    gateway = serve(**keyed())
    model.will(whole(VECTORS))

    answer = gateway.openai.embeddings.create(model="small", input="Hi", extra_body={"gateway": {}})
    refused = gateway.http.get("/v1/files")

    assert answer.data[0].embedding == [0.5]
    assert (model.last.path, model.last.headers["authorization"]) == ("/v1/embeddings", "Bearer upstream-secret")
    assert "gateway" not in model.last
    assert (refused.status_code, "relay_paths" in refused.text) == (403, True)


def test_with_no_keys_any_path_goes_up_with_its_method_query_and_bytes(gateway, model):
    model.will(whole({"id": "f"}), Raw((b"\x00\xff", b"\r\n"), headers={"content-type": "audio/mpeg"}), whole({}))

    gateway.openai.files.create(file=("a.bin", b"\x00\xffdata"), purpose="batch")
    content = gateway.http.get("/v1/files/f/content", params={"after": "a b&c=北"})
    gateway.http.delete("/openai/v1/files/f")

    upload, read, deleted = model.requests
    assert b"\x00\xffdata" in upload.raw
    assert (read.path, read.query) == ("/v1/files/f/content", {"after": "a b&c=北"})
    assert (content.content, content.headers["content-type"], deleted.method) == (
        b"\x00\xff\r\n",
        "audio/mpeg",
        "DELETE",
    )


@pytest.mark.parametrize("api", ["responses"])
def test_a_stream_is_relayed_and_its_tokens_are_charged(serve, model):
    gateway = serve(**keyed(relay_paths=["responses*"], tokens_per_day=5))
    data = b"event: response.completed\n" + event({"response": {"usage": {"total_tokens": 7}}})
    model.will(stream(data))

    first, second = (gateway.http.post("/v1/responses", json={"model": "m", "stream": True}) for _ in range(2))

    assert (first.content, second.status_code) == (data, 429)


@pytest.mark.parametrize(
    ("path", "body", "status", "complaint"),
    [
        ("embeddings", {"model": "agent"}, 400, "is an agent"),
        ("embeddings", {"model": "big"}, 403, "not permitted to use the model"),
        ("embeddings/%2e%2e/files", {"model": "small"}, 400, "not a path"),
    ],
)
def test_what_is_refused_never_reaches_the_upstream(serve, path, body, status, complaint):
    gateway = serve(**keyed(models=["small", "agent"], relay_paths=["embeddings*"]))

    response = gateway.http.post(f"/v1/{path}", json=body)

    assert response.status_code == status
    assert complaint in response.json()["error"]["message"]


def test_a_failure_is_retried_but_never_sent_to_the_fallback(serve, model, new_model):
    upstreams = [
        {"name": "main", "base_url": model.url, "retries": 1, "fallback": "spare"},
        {"name": "spare", "base_url": new_model().url},
    ]
    model.always(fail(503, "Busy.", headers={"retry-after": "0"}))

    response = serve(upstreams=upstreams).http.post("/v1/embeddings", json={"model": "small", "input": "Hi"})

    assert (response.status_code, response.json()["error"]["message"], len(model.requests)) == (503, "Busy.", 2)
