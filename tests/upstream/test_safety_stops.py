"""What a provider has blocked is not sent again, to it or to another."""

import pytest

from tests.support.model import fail, say, stream, whole
from tests.support.wire import post_message, post_response

CODE = "misalignment_policy_violation"


def inside_a_stream(code):
    return stream({"type": "error", "error": {"type": "server_error", "code": code, "message": "Blocked."}})


def failed_response(code):
    error = {"code": code, "message": "Blocked."}
    return stream({"type": "response.failed", "response": {"status": "failed", "error": error}})


STOPS = [
    (inside_a_stream(CODE), 400),
    (inside_a_stream("cyber_policy"), 400),
    (failed_response(CODE), 400),
    (failed_response("bio_policy"), 400),
    (failed_response("invalid_image"), 400),
    (fail(403, code=CODE), 403),
    (fail(500, code="content_filter"), 400),
    (fail(403, "Blocked. Use /v1/responses, or reduce the length.", code=CODE), 403),
    (whole({"error": {"code": 403, "message": "Flagged.", "metadata": {"flagged_input": "Hi"}}}, 403), 403),
]


@pytest.fixture
def gateway(serve, model):
    """Each member of the pool, and the fallback, is the same model under another key."""
    member = {"base_url": model.url, "apis": [model.api], "retries": 2, "default_model": "test-model"}
    pool = [member | {"name": name, "api_key": f"pool-{name}", "pool": "p", "fallback": "spare"} for name in "ab"]
    return serve(upstreams=[*pool, member | {"name": "spare", "api_key": "spare-key"}])


@pytest.mark.parametrize("api", ["chat", "responses", "messages"])
def test_a_stop_is_final_and_rests_no_upstream(gateway, model, streamed):
    for stop, status in STOPS:
        model.requests.clear()
        model.will(stop, say("Yes."))

        refused = gateway.post_chat(model="agent", stream=streamed)
        assert (refused.status_code, len(model.requests)) == (status, 1), stop

        assert gateway.chat("Hi", model="agent").text == "Yes."
        assert len({each.headers.get("x-api-key") or each.headers["authorization"] for each in model.requests}) == 1


@pytest.mark.parametrize("api", ["responses"])
@pytest.mark.parametrize("post", [post_response, post_message])
def test_a_client_of_another_api_is_told_of_it(gateway, model, post):
    model.checks_other_apis = False
    model.will(fail(403, "Blocked.", code=CODE))

    refused = post(gateway, model="test-model")

    assert (refused.status_code, "Blocked." in refused.text, len(model.requests)) == (403, True, 1)
