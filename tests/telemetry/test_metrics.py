import pytest
from prometheus_client.parser import text_string_to_metric_families

from gateway import tool
from gateway.records.histograms import BOUNDS, quantile
from gateway.records.labels import MOST_LEARNT
from tests.support.background import eventually
from tests.support.model import call, fail, say

CHAT = "/v1/chat/completions"


@tool(cache=True)
async def stock(sku: str) -> int:
    """Units in stock."""
    return {"A1": 3}[sku]


class Scrape:
    def __init__(self, gateway):
        response = gateway.http.get("/metrics")
        assert response.status_code == 200
        self.text = response.text
        self.samples = [each for family in text_string_to_metric_families(self.text) for each in family.samples]

    def named(self, name):
        return [each for each in self.samples if each.name == f"toolway_{name}"]

    def sum(self, name, /, **labels):
        return sum(each.value for each in self.named(name) if labels.items() <= each.labels.items())

    def values(self, name, label):
        return {each.labels.get(label) for each in self.named(name)}


def test_a_turn_is_counted_with_its_tokens_tools_and_cache(serve, model, streamed):
    gateway = serve(stock)
    model.will(call("stock", sku="A1"), call("stock", sku="Z9"), say("There are 3."))

    gateway.chat("Is A1 in stock?", model="agent", stream=streamed)
    gateway.call_tool("stock", {"sku": "A1"})

    eventually(lambda: Scrape(gateway).sum("requests_total", method="POST", status="200", key="default") == 2)
    scrape = Scrape(gateway)
    assert scrape.sum("turns_total", model="agent", mode="auto", outcome="ok") == 1
    assert scrape.sum("upstream_requests_total", upstream="main", model="test-model", outcome="ok") == 3
    assert (scrape.sum("tokens_total", type="input"), scrape.sum("tokens_total", type="output")) == (30, 15)
    assert scrape.sum("time_to_first_token_seconds_count") == (3 if streamed else 0)
    assert [scrape.sum("tool_calls_total", tool="stock", outcome=o) for o in ("ok", "cached", "error")] == [1, 1, 1]
    assert scrape.sum("tool_duration_seconds_bucket", tool="stock", le="+Inf") == 3
    assert (scrape.sum("cache_hits_total", tool="stock"), scrape.sum("cache_entries")) == (1, 1)


@pytest.mark.parametrize(("status", "outcome"), [(400, "rejected"), (429, "rate_limited"), (500, "error")])
def test_a_providers_failure_is_labelled_by_its_status_alone(gateway, model, status, outcome):
    model.will(fail(status, code="private-code"))

    gateway.post_chat()

    scrape = Scrape(gateway)
    assert scrape.sum("upstream_requests_total", outcome=outcome) == 1
    assert "private" not in scrape.text


def test_what_clients_and_models_make_up_never_becomes_a_label(gateway, model):
    model.models.append("listed-model")
    model.will(call("private_tool"), say("No such tool."))
    model.always(say("Hi"))

    gateway.chat("Hi", model="agent", session="private-session", user="private-user")
    for number in range(5):
        gateway.post_chat(model=f"private-model-{number}")
        gateway.http.get(f"/private-path-{number}")
        gateway.http.get(f"/api/sessions/private-{number}")
    gateway.post_chat(model="listed-model")

    scrape = Scrape(gateway)
    assert "private" not in scrape.text
    assert scrape.values("upstream_requests_total", "model") == {"test-model", "listed-model", "other"}
    assert scrape.sum("tool_calls_total", tool="(unknown)") == 1


def test_even_listed_models_are_labelled_only_up_to_a_limit(gateway, model):
    model.models = [f"model-{number}" for number in range(MOST_LEARNT + 5)]
    model.always(say("Hi"))

    for name in model.models:
        gateway.post_chat(model=name)

    assert eventually(lambda: Scrape(gateway).sum("turns_total", model="other") == 5)


def test_metrics_need_an_admin_key(serve):
    gateway = serve(
        keys=[
            {"name": "ops", "key": "admin-secret-for-tests", "admin": True},
            {"name": "web", "key": "web-secret-for-tests"},
        ]
    )

    statuses = [
        gateway.using(key).http.get("/metrics").status_code
        for key in (None, "web-secret-for-tests", "admin-secret-for-tests")
    ]

    assert statuses == [401, 403, 200]


@pytest.mark.parametrize("redis", ["redis_url", pytest.param("cluster_url", marks=pytest.mark.slow)])
def test_replicas_report_their_sum_and_keep_what_a_stopped_one_counted(serve, model, request, redis):
    url = request.getfixturevalue(redis)
    first, second = serve(redis_url=url), serve(redis_url=url)
    model.always(say("Hi"))

    for gateway in (first, second, second):
        gateway.post_chat()
    second.stop()

    assert eventually(lambda: Scrape(first).sum("requests_total", route=CHAT) == 3)
    assert Scrape(first).sum("tokens_total", type="input") == 30


@pytest.mark.slow
def test_workers_report_their_sum(spawn, model, redis_url):
    gateway = spawn("--workers", 2, redis_url=redis_url)
    model.always(say("Hi"))

    for _ in range(40):
        gateway.post_chat(headers={"connection": "close"})

    eventually(lambda: Scrape(gateway).sum("requests_total", route=CHAT) == 40)
    assert {Scrape(gateway.using(None)).sum("requests_total", route=CHAT) for _ in range(10)} == {40}


def test_counts_made_while_redis_hangs_are_reported_apart_and_then_added_once(serve, model, own_redis):
    gateway = serve(redis_url=own_redis.url)
    model.always(say("Hi"))
    gateway.post_chat()
    eventually(lambda: Scrape(gateway).sum("requests_total", route=CHAT) == 1)

    own_redis.pause()  # it will run the flush whose sender has given up on it
    assert [gateway.post_chat().status_code for _ in range(2)] == [200, 200]
    during = Scrape(gateway)
    own_redis.resume()
    eventually(lambda: Scrape(gateway).sum("redis_up") == 1)

    assert (during.sum("redis_up"), during.sum("requests_total", route=CHAT)) == (0, 3)
    assert None not in during.values("requests_total", "worker")
    assert Scrape(gateway).sum("requests_total", route=CHAT) == 3
    assert Scrape(gateway).values("requests_total", "worker") == {None}


def test_quantiles_are_interpolated_within_their_bucket():
    buckets = [50 if bound in (1, 10) else 0 for bound in BOUNDS]

    assert [quantile(buckets, 500, share) for share in (0.25, 0.5, 0.95)] == pytest.approx([0.875, 1, 9.75])
    assert quantile([], 0, 0.5) is None


@pytest.mark.slow
@pytest.mark.parametrize("is_shared", [False, True], ids=["alone", "redis"])
def test_money_budgets_approvals_and_webhooks_are_reported(serve, model, new_model, is_shared, request):
    receiver = new_model()
    receiver.always(fail(500))
    key = {"name": "ops", "key": "admin-secret-for-tests", "admin": True, "usd_per_day": 1, "tokens_per_day": 10_000}
    gateway = serve(
        stock,
        keys=[key],
        tools={"stock": {"approval": True}},
        upstream={"prices": {"test-model": {"input": 1000, "cached_input": 100, "output": 2000}}},
        webhooks=[{"url": f"{receiver.url}/events", "secret": "a-webhook-secret"}],
        redis_url=request.getfixturevalue("redis_url") if is_shared else None,
    )
    assert [each.value for each in Scrape(gateway).named("webhooks_failed_total")] == [0, 0]
    usage = {"prompt_tokens": 10, "completion_tokens": 5, "prompt_tokens_details": {"cached_tokens": 4}}
    model.will(call("stock", sku="A1").but(usage=usage))

    gateway.openai.responses.create(model="agent", input="A1?", background=True)

    eventually(lambda: Scrape(gateway).sum("webhooks_failed_total", outcome="retrying"))
    scrape = Scrape(gateway)
    assert scrape.sum("approvals_pending") == 1
    assert scrape.sum("cached_tokens_total", key="ops", upstream="main", model="test-model") == 4
    assert scrape.sum("usd_total", key="ops", upstream="main", model="test-model") == pytest.approx(0.0164)
    assert scrape.sum("budget_left_usd", key="ops", budget="usd_per_day") == pytest.approx(0.9836)
    assert scrape.sum("budget_left_tokens", key="ops", budget="tokens_per_day") == 9985
