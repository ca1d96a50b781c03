"""All that a reply reports is paid for: relayed or translated, whole or streamed."""

import threading

import pytest

from gateway.identity import meter
from tests.support import messages_api, responses_api
from tests.support.background import eventually
from tests.support.gateways import user
from tests.support.model import DONE, chunk, named_event, say, stream, whole

HAIKU = "claude-haiku-4-5"
PATHS = {"chat": "/v1/chat/completions", "responses": "/v1/responses", "messages": "/v1/messages"}
SEARCH = {"type": "web_search_call", "id": "ws_1", "status": "completed", "action": {"type": "search"}}
OPENED = SEARCH | {"id": "ws_2", "action": {"type": "open_page"}}
FILE_SEARCH = {"type": "file_search_call", "id": "fs_1", "status": "completed"}
OWN_KEY = {"cost": 0, "is_byok": True, "cost_details": {"upstream_inference_cost": 0.04}}


def chat(prompt, output, **more):
    return {"prompt_tokens": prompt, "completion_tokens": output} | more


def tokens(given, output, **more):
    return {"input_tokens": given, "output_tokens": output} | more


def for_an_hour(count):
    return {"cache_creation_input_tokens": count, "cache_creation": {"ephemeral_1h_input_tokens": count}}


AUDIO = chat(10_000, 100, prompt_tokens_details={"audio_tokens": 10_000})
CACHED_AUDIO = chat(10_000, 0, prompt_tokens_details={"audio_tokens": 8000, "cached_tokens": 5000})
TWELVE_HOURS = {"cache_write_tokens": 100_000, "cache_write_tokens_details": {"ttl_12h_tokens": 100_000}}
COMPACTED = [tokens(180_000, 3000, type="compaction"), tokens(1000, 500, type="message")]
ADVISED = [tokens(1000, 0, type="message"), tokens(10_000, 1000, type="advisor_message", model="claude-opus-5-5")]
DECLINED = [
    tokens(1000, 100, type="message", model="claude-opus-5-5"),
    tokens(1000, 200, type="fallback_message", model=HAIKU),
]
CASES = {
    "own key": ("chat", "openai/gpt-5", chat(10, 5, **OWN_KEY), {}, 0.04),
    "own key and a fee": ("responses", "gpt-5", tokens(10, 5, **OWN_KEY | {"cost": 0.002}), {}, 0.042),
    "their key": ("chat", "gpt-5", chat(10, 5, **OWN_KEY | {"cost": 0.05, "is_byok": False}), {}, 0.05),
    "an hour": ("messages", HAIKU, tokens(0, 1000, **for_an_hour(100_000)), {}, 0.205),
    "twelve hours": ("responses", "gpt-6.2-sol", tokens(100_000, 0, input_tokens_details=TWELVE_HOURS), {}, 0.4),
    "priority in Chat": ("chat", "gpt-5", chat(100_000, 10_000), {"service_tier": "priority"}, 0.45),
    "priority": ("responses", "gpt-5", tokens(100_000, 10_000), {"service_tier": "priority"}, 0.45),
    "speed": ("messages", "claude-opus-5-5", tokens(100_000, 10_000, speed="fast"), {}, 1.2),
    "searches": ("messages", HAIKU, tokens(5000, 1000, server_tool_use={"web_search_requests": 5}), {}, 0.06),
    "search items": ("responses", "gpt-5", tokens(8000, 0), {"output": [SEARCH, OPENED, FILE_SEARCH]}, 0.0225),
    "audio": ("chat", "gpt-audio", AUDIO, {}, 0.321),
    "cached audio": ("chat", "gpt-realtime", CACHED_AUDIO, {}, 0.162),
    "compaction": ("messages", "claude-opus-5-5", tokens(1000, 500, iterations=COMPACTED), {}, 0.794),
    "only compaction": ("messages", "claude-opus-5-5", tokens(0, 0, iterations=COMPACTED[:1]), {}, 0.78),
    "advisor": ("messages", HAIKU, tokens(1000, 0, iterations=ADVISED), {}, 0.061),
    "declined": ("messages", "claude-opus-5-5", tokens(1000, 200, iterations=DECLINED), {}, 0.008),
    "DeepSeek's hits": ("chat", "gpt-5", chat(100_000, 0, prompt_cache_hit_tokens=80_000), {}, 0.035),
    "Kimi's hits": ("chat", "gpt-5", chat(100_000, 0, cached_tokens=80_000), {}, 0.035),
}


@pytest.fixture
def model(model):
    model.checks_other_apis = False
    return model


def reply_in(api, usage, fields):
    def reply(request):
        streams = request.get("stream")
        if api == "chat":
            if streams:
                return stream(chunk({"content": "Hi"}, "stop", **fields), chunk(usage=usage, choices=[]), DONE)
            choice = {"index": 0, "message": {"role": "assistant", "content": "Hi"}, "finish_reason": "stop"}
            return whole(chunk(choices=[choice], usage=usage, **fields))
        if api == "responses":
            body = responses_api.whole(say("Hi"), [], request, "")
            body |= fields | {"usage": usage, "output": fields.get("output", []) + body["output"]}
            events = [{"type": "response.completed", "response": body}]
        else:
            body = messages_api.whole(say("Hi"), [], request, "") | {"usage": usage}
            start = body | {"stop_reason": None, "usage": {"input_tokens": usage["input_tokens"], "output_tokens": 0}}
            events = [
                {"type": "message_start", "message": start},
                {"type": "message_delta", "delta": {"stop_reason": "end_turn"}, "usage": usage},
                {"type": "message_stop"},
            ]
        return stream(*map(named_event, events)) if streams else whole(body)

    return reply


def request_in(api, name, **fields):
    if api == "responses":
        return {"model": name, "input": "Hi"} | fields
    return {"model": name, "messages": [user("Hi")], "max_tokens": 100} | fields


def record_of(gateway, answer):
    """A request is recorded just after its answer has gone out."""
    path = f"/api/requests/{answer.headers['x-request-id']}"
    eventually(lambda: gateway.http.get(path).is_success)
    return gateway.api("GET", path)


@pytest.mark.parametrize("api", PATHS)
def test_a_call_costs_all_that_its_reply_reports(serve, model, api):
    gateway = serve()
    booked = {}
    right = {}

    for case, (spoken, name, usage, fields, usd) in CASES.items():
        if spoken != api:
            continue
        model.always(reply_in(api, usage, fields))
        for client_api, path in PATHS.items():
            for streamed in (False, True):
                answer = gateway.http.post(path, json=request_in(client_api, name, stream=streamed))
                booked[case, client_api, streamed] = answer.status_code, record_of(gateway, answer)["usd"]
                right[case, client_api, streamed] = 200, pytest.approx(usd)

    assert booked == right


@pytest.mark.parametrize("api", ["messages"])
def test_a_compactions_tokens_count_against_a_budget(serve, model):
    gateway = serve(keys=[{"name": "ops", "key": "a-secret-of-the-admin", "admin": True, "tokens_per_day": 100_000}])
    model.always(reply_in("messages", tokens(1000, 500, iterations=COMPACTED), {}))

    first, second = (gateway.http.post("/v1/messages", json=request_in("messages", HAIKU)) for _ in range(2))

    assert (record_of(gateway, first)["input_tokens"], second.status_code) == (181_000, 429)


def test_an_images_tokens_have_their_own_rates(serve, model):
    usage = tokens(3000, 1000, total_tokens=4000, input_tokens_details={"image_tokens": 2000, "text_tokens": 1000})
    model.will(whole({"data": [], "usage": usage}))
    gateway = serve()

    answer = gateway.http.post("/v1/images/generations", json={"model": "gpt-image-1", "prompt": "A cat"})

    assert record_of(gateway, answer)["usd"] == pytest.approx(0.065)


def test_a_stream_that_is_cut_pays_for_the_tier_that_it_asked_for(serve, model):
    model.always(stream(chunk({"content": "Hi"})))
    gateway = serve()

    usual, fast = (
        record_of(gateway, gateway.post_chat(model="gpt-5", stream=True, service_tier=tier))
        for tier in ("standard", "priority")
    )

    assert fast["usd"] == pytest.approx(2 * usual["usd"])
    assert usual["usd"] > 0


def test_a_running_call_holds_the_price_of_its_tier(serve, model, monkeypatch):
    monkeypatch.setattr(meter, "_ROOM_WAIT_SECONDS", 0.05)
    gateway = serve(keys=[{"name": "web", "key": "a-secret-of-the-web-app", "usd_per_day": 0.15}])
    done = threading.Event()
    model.will(say("Slow").but(until=done))
    fields = {"model": "gpt-5", "max_tokens": 10_000, "service_tier": "priority"}

    running = threading.Thread(target=gateway.post_chat, kwargs=fields)
    running.start()
    eventually(lambda: model.requests)
    refusal = gateway.post_chat(model="gpt-5")
    done.set()
    running.join()

    assert refusal.json()["error"]["code"] == "budget_in_flight"


@pytest.mark.slow
@pytest.mark.parametrize(
    ("usage", "booked", "usd"),
    [(chat(1000, 5, total_tokens=1100), (1000, 100), 0.00225), ({"total_tokens": 1000}, (1000, 0), 0.00125)],
    ids=["reasoning", "only a total"],
)
def test_tokens_that_are_only_in_the_total_are_booked_as_they_are_priced(serve, model, usage, booked, usd):
    gateway = serve()
    model.always(reply_in("chat", usage, {}))

    record = record_of(gateway, gateway.post_chat(model="gpt-5"))

    assert ((record["input_tokens"], record["output_tokens"]), record["usd"]) == (booked, pytest.approx(usd))
