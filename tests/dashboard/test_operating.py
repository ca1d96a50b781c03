"""An operator's work, in Chromium."""

import pytest

from gateway import tool
from tests.support.model import fail, say

pytestmark = pytest.mark.slow

MARKUP = '<img src=x onerror="alert(1)"><b id="injected">'


@tool(cache=True)
async def look_up_the_stock_of_one_article(sku: str) -> int:
    """Units in stock."""
    return 3


@pytest.fixture
def expect(chromium):
    from playwright.sync_api import expect

    return expect


def press(page, *names):
    for name in names:
        page.get_by_role("button", name=name, exact=True).click()


def test_two_admins_edit_the_limits_without_undoing_each_other(gateway, new_page, expect):
    first, second = (new_page(f"{gateway.url}/dashboard") for _ in range(2))
    press(second, "Live")

    first.get_by_label("Most bytes").press_sequentially("x")
    press(first, "Save limits")
    expect(first.locator("#toasts")).to_contain_text("Most bytes must be a number of bytes, or a size")
    first.get_by_label("Most bytes").fill("64MB")
    first.get_by_label("TTL in seconds").fill("45")
    press(first, "Save limits")
    expect(first.get_by_label("Most bytes")).to_have_value("64 MB")
    second.get_by_label("Most entries").fill("7")
    press(second, "Save limits")

    expect(first.get_by_label("Most entries")).to_have_value("7")
    limits = gateway.api("GET", "/api/cache")
    assert (limits["ttl"], limits["max_size"], limits["max_bytes"]) == (45, 7, 64_000_000)
    gateway.api("PATCH", "/api/cache", {"ttl": 60})
    expect(first.get_by_label("TTL in seconds")).to_have_value("60")


def test_focus_stays_on_a_row_that_moves_and_on_one_that_newer_rows_would_push_out(gateway, model, new_page, expect):
    model.always(say("Hi"))
    *_, newest = [gateway.post_chat(model=name) for name in ("a", "a", "b")]
    traffic, requests = (new_page(f"{gateway.url}/dashboard/{name}") for name in ("traffic", "requests"))
    traffic.locator("#model-b a.name").focus()
    requests.locator("tbody a.name").first.focus()

    for _ in range(55):
        gateway.post_chat(model="b")

    expect(traffic.locator("#by-model tbody th")).to_have_text(["b", "a"])
    expect(requests.locator("#older")).to_be_visible()
    for page in (traffic, requests):
        page.keyboard.press("Enter")
    expect(traffic.locator(".heading")).to_contain_text("Only the model b")
    expect(requests.locator("h1")).to_have_text(newest.headers["x-request-id"])


def test_a_short_name_keeps_to_one_line_and_a_long_one_wraps(gateway, model, new_page):
    model.will(say("Hi"))
    gateway.post_chat(user="customer-8", model="m" * 120)

    page = new_page(f"{gateway.url}/dashboard/requests")

    short, long = (page.locator(f'[data-label="{name}"] bdi').bounding_box() for name in ("User", "Model"))
    assert short["height"] < 30 < long["height"]
    assert page.locator(".scroll").evaluate("box => box.scrollWidth <= box.clientWidth")


def test_the_open_page_of_a_deleted_session_says_that_it_is_gone(gateway, new_page, expect):
    gateway.create_session("s1")
    page = new_page(f"{gateway.url}/dashboard/session?key=default&id=s1")

    gateway.api("DELETE", "/api/sessions/s1")

    expect(page.locator("main")).to_contain_text("is gone")


def test_on_a_phone_names_errors_and_buttons_are_in_view_together(serve, model, new_page, expect):
    gateway = serve(look_up_the_stock_of_one_article)
    model.will(fail(500, MARKUP))
    failed = gateway.post_chat(model=MARKUP, user=MARKUP, headers={"x-session-id": "s1"})
    gateway.call_tool("look_up_the_stock_of_one_article", {"sku": MARKUP})
    page = new_page(f"{gateway.url}/dashboard", viewport={"width": 390, "height": 800})
    out_of_view = """() => [...document.querySelectorAll("main :is(th, td, button, input, a), #menu a")]
        .filter((each) => each.getBoundingClientRect().right > 390).map((each) => each.outerHTML)"""

    request = f"/request?id={failed.headers['x-request-id']}"
    for path in ("", "/traffic", "/requests", request, "/spend?by=user", "/tools", "/sessions", "/audit", "/keys"):
        page.goto(f"{gateway.url}/dashboard{path}")
        assert page.evaluate(out_of_view) == [], path
        assert page.locator("#injected").count() == 0

    page.goto(f"{gateway.url}/dashboard/requests?failed=true")
    expect(page.locator("tbody tr").first).to_be_in_viewport(ratio=1)
    page.get_by_text("Filters").click()
    expect(page.get_by_label("Failed only")).to_be_checked()
    page.goto(f"{gateway.url}/dashboard{request}")
    assert page.locator(".fall svg").bounding_box()["width"] > 280
    press(page, "Menu")
    page.get_by_role("group", name="Access").get_by_role("link", name="Keys").click()
    expect(page.locator("h1")).to_have_text("Keys")
