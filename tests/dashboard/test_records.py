"""From a figure to its cause: the pages that read the ledger."""

import re
import time
from concurrent.futures import ThreadPoolExecutor
from datetime import datetime

import pytest

from gateway import tool
from tests.dashboard.pages import Page
from tests.support.background import eventually
from tests.support.model import CUT, call, chunk, say, stream, whole

ADMIN = {"name": "ops", "key": "admin-secret-for-tests", "admin": True}
PRICED = {"prices": {"test-model": {"input": 1000, "output": 2000}}}
REFUSALS = {
    401: {
        "message": "Incorrect API key provided: sk-abc***",
        "type": "invalid_request_error",
        "code": "invalid_api_key",
    },
    429: {"message": "You exceeded your current quota", "type": "insufficient_quota", "code": "insufficient_quota"},
    500: {"message": "The server had an error while processing your request.", "type": "server_error", "code": None},
}


@tool(approval=True)
async def refund(order: str) -> str:
    """Refund an order."""
    return {"A1": "Refunded"}[order]


def upstream_health(gateway):
    return Page(gateway, "/traffic").texts(".health li")[0]


@pytest.mark.parametrize("status", REFUSALS)
def test_every_error_count_leads_to_the_providers_words_and_health_has_them_too(gateway, model, status):
    words = REFUSALS[status]["message"]
    model.will(say("Hi"), whole({"error": REFUSALS[status]}, status, {"x-request-id": "req_theirs"}))
    gateway.post_chat()
    gateway.post_chat(model="first-use")

    traffic = Page(gateway, "/traffic")

    for count in (".stat", "#key-default", "#model-first-use", "#upstream-main"):
        [cause] = traffic.follow(f"{count} .errors").texts("tbody th")
        assert words in cause
    assert "req_theirs" in traffic.follow(".stat .errors").follow("a.name").texts(".fall")[0]
    assert re.fullmatch(rf"main Upstream down .*{re.escape(words)}.* As of \d\d:\d\d:\d\d .*", upstream_health(gateway))


def test_an_upstream_that_answers_404_to_everything_is_not_called_up(serve, model):
    gateway = serve(upstream={"base_url": f"{serve().url}/nowhere"})

    assert "404" in eventually(lambda: "waiting" not in (text := upstream_health(gateway)) and text)
    assert "Upstream unsure" in upstream_health(gateway)
    gateway.post_chat()
    assert "Upstream down" in upstream_health(gateway)


def test_only_the_apis_failures_are_errors_and_each_is_under_its_key_after_a_restart(serve, model):
    keys = [ADMIN, {"name": "web", "key": "web-secret-for-tests", "requests_per_minute": 2}]
    gateway, text = serve(keys=keys), chunk({"content": "So far"})
    model.will(stream(text, {"error": REFUSALS[500]}), stream(text, CUT))
    for _ in range(3):
        gateway.using("web-secret-for-tests").post_chat(stream=True)
    gateway.http.post("/dashboard/sign-in", data={"key": "wrong"})
    gateway.http.get("/favicon.ico")
    gateway.stop()

    page = Page(serve(keys=keys), "/traffic")

    assert (page.stats["Requests"], page.stats["Errors"]) == ("3", "3")
    assert (page.texts("#by-key tbody th"), page.texts("#key-web .errors")) == (["web"], ["3"])


def test_a_quiet_key_that_fails_is_shown_and_choosing_it_narrows_the_tables(serve, model):
    busy = [{"name": f"app{number}", "key": f"secret-for-tests-{number}"} for number in range(21)]
    gateway = serve(keys=[ADMIN, *busy, {"name": "quiet", "key": "quiet-secret-for-tests", "models": []}])
    model.always(say("Hi"))
    for key in busy:
        gateway.post_chat(headers={"authorization": f"Bearer {key['key']}"})
    gateway.using("quiet-secret-for-tests").post_chat(model="rare")

    chosen = Page(gateway, "/traffic").follow("#key-quiet a.name")

    assert chosen.texts("tbody th") == ["quiet", "rare"]


def test_the_timeline_charges_a_wait_to_the_person_and_names_them(serve, model):
    gateway = serve(refund, keys=[ADMIN])
    model.will(call("refund", order="A1"), say("I could not."))
    with ThreadPoolExecutor() as pool:
        pool.submit(gateway.chat, "Refund A1", model="agent", session="s1")
        [approval] = eventually(gateway.approvals)
        time.sleep(0.3)
        gateway.api("POST", f"/api/approvals/{approval['id']}", {"approve": False, "reason": "Too old"})

    page = Page(gateway, "/session", key="ops", id="s1")

    assert re.fullmatch(r"Waited [\d.]+ m?s for approval. Refused by ops: Too old", page.texts(".waited")[0])
    assert page.texts("summary .badge") == ["refused"]
    asked, step = (entry["created_at"] for entry in gateway.entries("s1")[:2])
    whole_step = (datetime.fromisoformat(step) - datetime.fromisoformat(asked)).total_seconds()
    number, unit = page.texts(".took")[0].split()
    assert float(number) / (1000 if unit == "ms" else 1) < whole_step - 0.25


def test_a_tools_failures_lead_to_their_calls(gateway):
    for expression in ("1/0", "6*7"):
        gateway.call_tool("calculator", {"expression": expression})

    audit = Page(gateway, "/tools").follow("#tool-calculator .errors")

    [row] = audit.texts("tbody th")
    assert "1/0" in row
    assert audit.follow("td a").texts(".fall code") == ["calculator"]


def test_sessions_are_found_by_a_tools_name_or_argument_and_by_words_in_any_order(gateway, model):
    model.will(call("calculator", expression="1234*2"), say("That is plenty."), say("Hello"))
    gateway.chat("Count my kettles", model="agent", session="a")
    gateway.chat("kettles", session="b")

    for words in ("calculator", "1234", "kettles count", "plenty KETTLES"):
        assert Page(gateway, "/sessions", q=words).texts("a.name") == ["a"]


def test_a_session_that_pins_an_agent_shows_what_it_can_really_call(serve):
    gateway = serve(agents={"sums": {"tools": ["calculator"]}})
    gateway.create_session("s1", model="sums")

    switches = Page(gateway, "/session", key="default", id="s1").soup.select('[aria-checked="true"]')

    assert [each["aria-label"] for each in switches] == ["calculator"]


def test_the_caches_limits_outlast_a_restart_until_the_file_changes_them(serve):
    serve().api("PATCH", "/api/cache", {"ttl": 45, "max_size": 7})

    limits = serve(cache={"max_size": 500}).api("GET", "/api/cache")

    assert (limits["ttl"], limits["max_size"]) == (45, 500)


def test_spend_is_shown_by_key_user_and_model_and_says_what_has_no_price(serve, model):
    gateway = serve(upstream=PRICED)
    model.always(say("Hi"))
    for name in "abcdee":
        gateway.post_chat(user=name)
    gateway.post_chat(model="no-price")

    page = Page(gateway, "/spend", by="user")

    assert (page.stats["Cost"], page.texts("#spender-e td")[:3]) == ("$0.12", ["$0.04", "33.3%", "2"])
    assert page.readings(r"\(others\) \$(0.0[1-9])") == [0.02]
    assert "15 tokens went to models with no known price" in page.texts(".stack > .notice")[0]
    assert Page(gateway, "/spend", by="model").texts("tbody th") == ["test-model", "no-price no price"]


def test_the_cache_page_shows_the_providers_cached_share_and_what_it_saved(serve, model):
    gateway = serve(upstream={"prices": {"test-model": {"input": 1000, "cached_input": 100, "cache_write": 1250}}})

    def answer(**details):
        usage = {"prompt_tokens": 1000, "completion_tokens": 5, "prompt_tokens_details": details}
        model.will(say("Hi").but(usage=usage))
        gateway.post_chat()
        return Page(gateway, "/").texts("#prompts-main td")

    assert answer(cache_write_tokens=1000) == ["0%", "1,000", "0", "-$0.25"]
    assert answer(cached_tokens=900) == ["45%", "2,000", "900", "$0.56"]
    assert Page(gateway, "/").texts("#prompts .stat dd:not(.note)") == ["45%", "900", "$0.56"]
