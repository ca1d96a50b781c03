"""The dashboard as a person uses it, in Chromium."""

import json
from concurrent.futures import ThreadPoolExecutor
from typing import Literal

import pytest

from gateway import tool
from tests.support.background import eventually
from tests.support.browser import button
from tests.support.model import call, say

KEYS = [{"name": "ops", "key": "admin-secret-for-tests", "admin": True}, {"name": "web", "key": "web-secret-for-tests"}]
MARKUP = '<img src=x onerror="alert(1)"><b id="injected">'


@tool(cache=True)
async def stock(sku: str, batch: int = 0, site: Literal["east", "west"] = "east") -> dict:
    """Units in stock."""
    return {"sku": sku, "batch": str(batch), "site": site}


@tool(approval=True)
async def refund(order: str) -> str:
    """Refund an order."""
    return f"Refunded {order}"


def test_signing_in_by_keyboard_leads_back_to_the_page_and_signing_out_ends_it(serve, new_page, expect):
    gateway = serve(keys=KEYS)
    page = new_page(f"{gateway.url}/dashboard/tool?name=calculator")

    for key, answer in (("web-secret-for-tests", "may not use this part"), ("admin-secret-for-tests", "Try it")):
        expect(page.get_by_label("API key")).to_be_focused()
        page.keyboard.type(f"{key}\n")
        expect(page.locator("main")).to_contain_text(answer)

    assert page.url == f"{gateway.url}/dashboard/tool?name=calculator"
    assert page.evaluate("document.cookie") == ""
    page.get_by_label("expression").fill("6*7")
    button(page, "Run").click()
    expect(page.locator(".outcome pre")).to_have_text("42")
    button(page, "Sign out").click()
    expect(page.get_by_label("API key")).to_be_visible()


@pytest.mark.slow
def test_the_cache_page_updates_around_what_is_being_typed_and_makes_changes(serve, new_page, expect):
    gateway = serve(stock)
    page = new_page(f"{gateway.url}/dashboard")
    page.get_by_label("TTL in seconds").fill("45")

    for _ in range(2):
        gateway.call_tool("stock", {"sku": "A1"})

    expect(page.locator("#tool-stock")).to_contain_text("50%")
    expect(page.get_by_label("TTL in seconds")).to_be_focused()
    page.keyboard.press("Enter")
    expect(page.locator("#toasts")).to_contain_text("saved")
    assert gateway.api("GET", "/api/cache")["ttl"] == 45
    button(page, "Clear stock").click()
    button(page, "Confirm").click()
    eventually(lambda: gateway.api("GET", "/api/cache")["size"] == 0)
    gateway.call_tool("stock", {"sku": "A1"})
    button(page, "Clear all").click()
    button(page, "Confirm").click()
    eventually(lambda: gateway.api("GET", "/api/cache")["size"] == 0)


@pytest.mark.slow
def test_a_tool_is_tried_in_each_format(serve, new_page, expect):
    gateway = serve(stock)
    page = new_page(f"{gateway.url}/dashboard/tool?name=stock")
    arguments = {"sku": MARKUP, "batch": 12345678901234567891, "site": "west"}
    page.get_by_label("sku").fill(MARKUP)
    page.get_by_label("site").select_option(label="west")

    page.get_by_label("batch").fill("twelve")
    button(page, "Run").click()
    expect(page.locator(".outcome")).to_have_text("batch must be a whole number.")

    page.get_by_label("batch").fill(str(arguments["batch"]))
    for name in ("json", "markdown", "text", "html"):
        expect(page.locator("form[aria-busy]")).to_have_count(0)
        page.get_by_role("radio", name=name).check()
        button(page, "Run").click()
        formatted = gateway.call_tool("stock", arguments, headers={"x-output-format": name})["formatted"]
        expect(page.locator(".outcome pre")).to_have_text(formatted)
    assert page.locator("#injected").count() == 0


@pytest.mark.slow
def test_a_session_is_found_restricted_exported_and_deleted(serve, model, new_page, expect):
    gateway = serve(stock, keys=KEYS)
    web, name = gateway.using("web-secret-for-tests"), "<i>a b?&#%41'\""
    model.will(call("stock", sku=MARKUP), say(MARKUP))
    web.chat(f"kettle {MARKUP}", model="agent", session=name)
    page = new_page(
        f"{gateway.url}/dashboard/sessions", extra_http_headers={"authorization": "Bearer admin-secret-for-tests"}
    )

    page.get_by_label("Search sessions").fill("kettle")
    button(page, "Search").click()
    page.wait_for_url("**q=kettle")
    page.get_by_role("link", name=name).click()
    page.locator("summary").click()
    switch = page.get_by_role("switch", name="stock")
    switch.click()

    expect(switch).not_to_be_checked()
    expect(switch).to_be_focused()
    expect(page.locator(".step pre").first).to_be_visible()
    assert web.api("GET", "/api/sessions")["sessions"][0]["denied_tools"] == ["stock"]
    assert page.locator("#injected, main img, main i").count() == 0
    exported = page.request.get(page.get_by_role("link", name="Export").evaluate("link => link.href"))
    assert json.dumps(MARKUP) in exported.text()
    button(page, "Delete").click()
    button(page, "Confirm").click()
    expect(page.locator("main")).to_contain_text("There are no sessions yet")


@pytest.mark.slow
def test_approvals_appear_and_each_is_decided_by_its_own_buttons(serve, new_page, expect):
    gateway = serve(refund)
    page = new_page(f"{gateway.url}/dashboard/approvals")

    with ThreadPoolExecutor() as pool:
        first = pool.submit(gateway.call_tool, "refund", {"order": "first"})
        eventually(lambda: gateway.api("GET", "/api/approvals")["approvals"])
        second = pool.submit(gateway.call_tool, "refund", {"order": MARKUP})
        expect(page.locator("#menu .count")).to_have_text("2")
        page.get_by_label("Reason").last.fill("Too late")
        button(page, "Approve").first.click()
        expect(page.locator("#menu .count")).to_have_text("1")
        assert page.locator("#injected").count() == 0
        page.get_by_label("Reason").press("Enter")

        assert first.result()["result"]["data"] == "Refunded first"
        assert second.result()["result"]["error"].endswith("did not run. Too late")
    expect(page.locator("main")).to_contain_text("Nothing is waiting")


@pytest.mark.slow
def test_every_page_fits_a_phone_and_asks_nothing_of_another_host(serve, model, new_page):
    gateway, asked = serve(stock), []
    model.will(call("stock", sku="x" * 300), say("y" * 300))
    gateway.chat("z" * 300, model="agent", session="s" * 200)
    page = new_page("about:blank", viewport={"width": 360, "height": 740})
    page.on("request", lambda request: asked.append(request.url))

    details = ["tool?name=stock", f"session?key=default&id={'s' * 200}"]
    for path in ["", "traffic", "tools", "sessions", "approvals", "knowledge", "playground", *details]:
        page.goto(f"{gateway.url}/dashboard/{path}")
        assert page.evaluate("document.documentElement.scrollWidth") == 360, path

    own = (f"{gateway.url}/dashboard", f"{gateway.url}/chat")  # the playground loads the chat element
    assert [url for url in asked if not url.startswith(own)] == []


@pytest.mark.slow
def test_the_theme_follows_the_system_until_one_is_chosen(gateway, new_page, expect):
    page = new_page(f"{gateway.url}/dashboard", color_scheme="dark")
    expect(page.locator("body")).to_have_css("background-color", "rgb(14, 16, 21)")

    button(page, "Switch between light and dark").click()
    page.reload()

    expect(page.locator("body")).to_have_css("background-color", "rgb(246, 247, 249)")


@pytest.mark.slow
def test_an_open_page_notices_a_revoked_key_and_a_stopped_gateway(serve, new_page, expect):
    gateway = serve(keys=KEYS)
    page = new_page(f"{gateway.url}/dashboard", extra_http_headers={"authorization": "Bearer admin-secret-for-tests"})
    gateway.kit.access.keyring.replace([])
    expect(page.get_by_label("API key")).to_be_visible()

    gateway = serve()
    page.goto(f"{gateway.url}/dashboard")
    gateway.stop()
    expect(page.locator("#live")).to_have_text("Offline")
