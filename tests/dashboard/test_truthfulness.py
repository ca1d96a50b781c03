"""Each badge, row and link says what is so."""

import time
from concurrent.futures import ThreadPoolExecutor
from decimal import Decimal

import pytest

from gateway import tool
from gateway.dashboard import health
from tests.dashboard.pages import Page
from tests.support.background import eventually
from tests.support.model import call, fail, say

pytestmark = pytest.mark.slow

ADMIN = {"name": "ops", "key": "admin-secret-for-tests", "admin": True}
PRICED = {"prices": {"test-model": {"input": 1111, "output": 2000}}}
CODE = "for n in range(3):\n    print(n)"


@tool(approval=True)
async def refund(order: str) -> str:
    """Refund an order."""
    return "Refunded"


@tool
async def run_code(code: str) -> dict:
    """Run code."""
    return {"stdout": "0\n1\n2"}


def state_of_upstream(gateway):
    return Page(gateway, "/traffic").texts(".health .badge")[0]


@pytest.mark.parametrize(("status", "afterwards"), [(503, "up"), (429, "down")])
def test_the_next_probe_ends_an_outage_but_not_a_lack_of_credit(gateway, model, monkeypatch, status, afterwards):
    eventually(lambda: state_of_upstream(gateway) == "up")
    model.will(fail(status))
    gateway.post_chat()
    assert state_of_upstream(gateway) == "down"

    monkeypatch.setattr(health, "monotonic", lambda: time.monotonic() + 31)

    Page(gateway, "/traffic")
    eventually(lambda: state_of_upstream(gateway) == afterwards)


@pytest.mark.parametrize("code", ["model_not_found", None])
def test_a_mistyped_model_leaves_its_upstream_up(gateway, model, code):
    eventually(lambda: state_of_upstream(gateway) == "up")
    model.will(fail(404, "No such model.", code=code))

    gateway.post_chat(model="tset-model")

    assert state_of_upstream(gateway) == "up"


def test_a_decision_leads_to_the_request_that_made_the_call_also_before_it_ends(serve, model):
    gateway = serve(refund, keys=[ADMIN])
    model.will(call("refund", order="A1"), call("refund", order="A2"), say("Done."))
    with ThreadPoolExecutor() as pool:
        asking = pool.submit(gateway.post_chat, model="agent", headers={"x-request-id": "the-asker"})
        [first] = eventually(gateway.approvals)
        gateway.approve(first)
        [second] = eventually(lambda: [each for each in gateway.approvals() if each != first])
        still_open = [Page(gateway, "/audit", kind=kind).follow("td a") for kind in ("decision", "tool_call")]
        gateway.approve(second)
        asking.result()

    for page in still_open:
        assert page.texts("h1") == ["the-asker"]
        assert page.texts("#request summary code") == ["refund", "refund"]
    ended = Page(gateway, "/audit", kind="decision").follow("td a")
    assert (ended.texts("h1"), ended.texts(".fall .what code")) == (["the-asker"], ["refund", "refund"])


def test_a_call_that_waits_in_the_background_leads_to_its_request(serve, model):
    gateway = serve(refund, keys=[ADMIN])
    model.will(call("refund", order="A1"))
    body = {"model": "agent", "input": "Refund A1", "background": True}
    gateway.api("POST", "/v1/responses", body, headers={"x-request-id": "the-asker"})
    eventually(lambda: Page(gateway, "/audit", kind="tool_call").texts("tbody .badge") == ["waiting"])

    assert Page(gateway, "/audit", kind="tool_call").follow("td a").texts("h1") == ["the-asker"]


def test_long_names_with_one_prefix_are_told_apart(gateway, model):
    names = [f"accounts/fireworks/models/llama-v3p1-{size}-instruct-with-a-long-ending" for size in ("70b", "8b")]
    model.always(say("Hi"))
    for name in names:
        gateway.post_chat(model=name)

    assert sorted(Page(gateway, "/spend", by="model").texts("#spenders .name")) == names
    assert sorted(Page(gateway, "/requests").texts('[data-label="Model"]')) == names


def test_the_rows_of_spend_add_up_to_its_total(serve, model):
    gateway = serve(upstream=PRICED)
    model.always(say("Hi"))
    for user in [*range(53), *[0] * 6]:
        gateway.post_chat(user=f"user-{user}")

    page = Page(gateway, "/spend", by="user")

    for label in ("Cost", "Requests", "Input"):
        *rows, total = (Decimal(text.strip("$")) for text in page.texts(f'#spenders [data-label="{label}"]'))
        assert (len(rows), sum(rows)) == (51, total)
    assert page.texts("#total td")[:3] == ["$1.245", "100%", "59"]


def test_a_used_up_key_has_a_badge_and_a_withdrawn_keys_requests_have_its_name(serve, model):
    gateway = serve(keys=[ADMIN])
    web = gateway.using(gateway.api("POST", "/api/keys", {"name": "web", "tokens_per_day": 10})["key"])
    model.will(say("Hi"))
    web.post_chat()

    assert Page(gateway, "/keys").texts("#key-api-web .badge") == ["used up"]
    assert Page(gateway, "/spend").texts("#spender-web .bad") == ["used up"]
    rotated = gateway.using(gateway.api("POST", "/api/keys/web/rotate")["key"])
    gateway.api("DELETE", "/api/keys/web")
    assert [each.post_chat().status_code for each in (web, rotated, gateway.using("twk_never"))] == [401] * 3
    refused = Page(gateway, "/requests", failed="true")
    assert refused.texts('[data-label="Key"]') == ["–", "web", "web"]
    assert "revoked" in refused.texts(".cause")[1]


def test_a_request_that_fell_back_says_so(serve, model, new_model):
    spare = new_model()
    first = {"name": "first", "base_url": model.url, "retries": 0, "fallback": "spare", "rest_seconds": 600}
    gateway = serve(upstreams=[first, {"name": "spare", "base_url": spare.url}])
    model.will(fail(503))
    spare.always(say("Hi"))
    gateway.post_chat()
    gateway.post_chat()  # while the first rests

    page = Page(gateway, "/requests")

    assert page.texts("tbody .badge") == ["200", "fell back"] * 2
    stood_in = "test-model stood in at spare."
    assert page.texts("tbody p") == [stood_in, "test-model failed at first (503).", stood_in]


def test_code_keeps_its_lines_wherever_a_call_is_shown(serve, model):
    gateway = serve(run_code)
    model.will(call("run_code", code=CODE), say("Done."))
    gateway.chat("Count", model="agent", session="s1")

    timeline, audit = Page(gateway, "/session", key="default", id="s1"), Page(gateway, "/audit")

    for page in (timeline, audit, audit.follow("td a")):
        assert CODE in [each.text for each in page.soup.select("main pre")]
        assert "\\n" not in page.soup.main.text
    assert "0\n1\n2" in [each.text for each in timeline.soup.select("pre")]
