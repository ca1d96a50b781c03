"""Several upstreams: routing, retries, fallback and the limits on time."""

import threading
import time
from email.utils import formatdate

import pytest

from tests.support.background import eventually
from tests.support.gateways import payloads
from tests.support.model import CUT, Raw, call, chunk, fail, say, stream

MODES = pytest.mark.parametrize("mode", ["standard", "auto"])
AT_ONCE = {"retry-after": "0"}


@pytest.fixture
def spare(new_model):
    return new_model()


@pytest.fixture
def pair(serve, model, spare):
    """A gateway whose upstream `main` falls back to `spare`, and that to `main`."""

    def start(retries=1, **config):
        main = {"name": "main", "base_url": model.url, "models": ["test-*"], "default_model": "test-model"}
        other = {"name": "spare", "base_url": spare.url, "models": ["big*"], "default_model": "big", "retries": 0}
        upstreams = [main | {"retries": retries, "fallback": "spare"}, other | {"fallback": "main"}]
        return serve(upstreams=upstreams, **config)

    return start


def test_the_first_upstream_whose_models_match_serves(pair, model, spare):
    gateway = pair()
    model.will(say("Main."))
    spare.will(say("Spare."))

    assert [gateway.chat("Hi", model=name).text for name in ("big-2", "test-2")] == ["Spare.", "Main."]
    assert gateway.post_chat(model="other").json()["error"]["code"] == "model_not_found"


def test_models_are_merged_and_survive_an_upstream_that_is_down(pair, model, spare):
    gateway = pair()
    model.models, spare.models = ["test-2", "big-3"], ["big-2", "test-2"]
    assert [each.id for each in gateway.openai.models.list()] == ["agent", "test-2", "test-model", "big-2", "big"]

    model.close()

    assert [each.id for each in gateway.openai.models.list()] == ["agent", "test-model", "big-2", "big"]


@MODES
def test_passing_failures_are_retried(serve, model, mode, streamed):
    failures = [fail(status, headers=AT_ONCE) for status in (408, 409, 429, 500, 529)]
    model.will(Raw((CUT,)), *failures, say("Hello."))

    assert serve(upstream={"retries": 6}).chat("Hi", mode=mode, stream=streamed).text == "Hello."


@pytest.mark.parametrize("failure", [fail(400), fail(401), fail(404), fail(500, "The prompt is too long.")])
def test_a_failure_that_would_only_recur_is_neither_retried_nor_passed_to_the_fallback(pair, model, failure):
    model.will(failure)

    assert pair().post_chat().status_code == failure.status


@pytest.mark.parametrize("headers", [{"retry-after": "0.4"}, {"retry-after-ms": "400", "retry-after": "0"}])
def test_retry_after_is_obeyed(pair, model, headers):
    times = []

    def at(reply):
        return lambda _: times.append(time.monotonic()) or reply

    model.will(at(fail(429, headers=headers)), at(say("Hello.")))

    assert pair().chat("Hi").text == "Hello."
    assert times[1] - times[0] >= 0.39


@pytest.mark.parametrize(
    "headers",
    [{"retry-after": "3600"}, {"retry-after": formatdate(4e9, usegmt=True)}, {"x-should-retry": "false"}],
    ids=["seconds", "date", "no retry"],
)
def test_an_upstream_that_will_not_be_back_soon_is_left_for_the_fallback_at_once(pair, model, spare, headers):
    model.will(fail(429, headers=headers))
    spare.will(say("Spare."))

    assert pair().chat("Hi").text == "Spare."


@pytest.mark.slow
def test_a_date_that_is_out_of_range_asks_for_no_wait(pair, model):
    model.will(fail(429, headers={"retry-after": "Thu, 01 Jan 99999999999999999999 00:00:00 GMT"}), say("Hello."))

    assert pair().chat("Hi").text == "Hello."


@MODES
def test_after_the_retries_the_fallback_answers_with_its_default_model(pair, model, spare, mode, streamed):
    model.always(fail(503, headers=AT_ONCE))
    spare.will(say("Spare."))

    assert pair().chat("Hi", mode=mode, stream=streamed).text == "Spare."
    assert (len(model.requests), spare.last["model"]) == (2, "big")


def test_a_circle_of_fallbacks_ends_with_the_last_error(pair, model, spare):
    model.will(fail(500))
    spare.will(fail(503, "Also down."))

    response = pair(retries=0).post_chat(model="agent")

    assert response.status_code == 503
    assert response.json()["error"]["message"] == "The upstream 'spare' answered 503: Also down."


def test_only_the_failed_step_is_retried(pair, model, streamed):
    half = stream(chunk({"tool_calls": [{"id": "a", "function": {"name": "calculator", "arguments": "{"}}]}), CUT)
    model.will(say("Let me see.") + call("calculator", expression="6*7"), half, say("42."))

    reply = pair().chat("6*7?", mode="auto", stream=streamed)

    assert (reply.text, len(reply.results), reply.gateway["steps"]) == ("Let me see.\n\n42.", 1, 2)
    assert model.requests[1] == model.requests[2]


@MODES
def test_a_step_whose_text_has_reached_the_client_is_not_retried(pair, model, mode):
    model.will(stream(chunk({"content": "Half"}), CUT))

    *_, text, last = payloads(pair().post_chat(stream=True, gateway={"mode": mode}).text.splitlines())

    assert (text["choices"][0]["delta"]["content"], last["error"]["code"]) == ("Half", "upstream_disconnected")


def test_text_that_the_client_never_saw_is_not_doubled_by_a_retry(pair, model):
    model.will(stream(chunk({"content": "Half"}), CUT), say("Whole."))

    assert pair().chat("Hi", mode="auto").text == "Whole."


@MODES
@pytest.mark.parametrize("limit", ["upstream_header_seconds", "turn_seconds"])
def test_an_upstream_that_never_answers_is_a_504_that_names_the_limit(serve, model, mode, limit):
    model.will(Raw((threading.Event(),)))

    response = serve(limits={limit: 0.2}).post_chat(gateway={"mode": mode})

    assert response.status_code == 504
    assert f"limits.{limit}" in response.json()["error"]["message"]
    eventually(lambda: all(each.abandoned for each in model.requests))


@MODES
@pytest.mark.parametrize("limit", ["stream_silence_seconds", "turn_seconds"])
def test_a_stream_that_stalls_ends_with_an_error_that_names_the_limit(serve, model, mode, limit):
    model.will(stream(chunk({"content": "Half"}), threading.Event()))

    response = serve(limits={limit: 0.3}).post_chat(stream=True, gateway={"mode": mode})

    assert f"limits.{limit}" in response.text.strip().splitlines()[-1]
    eventually(lambda: all(each.abandoned for each in model.requests))
