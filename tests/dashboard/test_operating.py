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
    expect(first.locator("#toasts")).to_contain_text("is not a size")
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


def test_keys_are_made_changed_rotated_and_revoked(gateway, new_page, expect):
    page = new_page(f"{gateway.url}/dashboard/keys")

    def make(name):
        page.get_by_label("Name").fill(name)
        press(page, "Make the key")
        return gateway.using(page.locator(".outcome pre").inner_text())

    admin = make("ops")
    expect(page.locator("#live")).to_have_text("Signed out")
    expect(page.locator(".outcome pre")).to_have_text(admin.key)
    page.reload()
    page.get_by_label("API key").fill(admin.key)
    page.keyboard.press("Enter")
    page.get_by_label("Models").fill("agent, gpt-*")
    page.get_by_label("Dollars a day").fill("2.5")
    web = make("web")
    page.get_by_role("link", name="web", exact=True).click()
    page.get_by_label("Dollars a day").fill("")
    page.get_by_label("Expires").fill("2099-01-31T12:00")
    press(page, "Save")
    expect(page.locator("#toasts")).to_contain_text("saved")

    saved = admin.api("GET", "/api/keys")["keys"][1]
    assert (saved["admin"], saved["models"], saved["usd_per_day"]) == (False, ["agent", "gpt-*"], None)
    assert saved["expires_at"] == "2099-01-31T12:00:00Z"
    press(page, "Rotate", "Confirm")
    rotated = gateway.using(page.locator(".outcome pre").inner_text())
    assert [each.http.get("/api/tools").status_code for each in (web, rotated)] == [401, 200]
    press(page, "Revoke", "Confirm")
    expect(page.locator("#key-api-web")).to_contain_text("revoked")


def test_a_keys_rights_and_user_are_set_and_cleared_in_its_form(gateway, new_page, expect):
    admin = gateway.using(gateway.api("POST", "/api/keys", {"name": "ops", "admin": True})["key"])
    page = new_page(f"{gateway.url}/dashboard/keys", extra_http_headers={"authorization": f"Bearer {admin.key}"})

    def saved():
        desk = admin.api("GET", "/api/keys")["keys"][0]
        return [desk[name] for name in ("approver", "auditor", "user", "identity_users")]

    page.get_by_label("Name").fill("desk")
    page.get_by_label("Approves only").fill("refund*, pay")
    page.get_by_label("Always acts as").fill("42")
    page.get_by_label("Auditor").check()
    page.get_by_label("Identity users").check()
    press(page, "Make the key")
    page.get_by_role("link", name="desk", exact=True).click()
    assert saved() == [["refund*", "pay"], True, "42", True]
    page.get_by_label("Approves only").fill("")
    page.get_by_label("Always acts as").fill("")
    press(page, "Save")
    expect(page.locator("#toasts")).to_contain_text("saved")

    assert saved() == [False, True, None, True]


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


def test_the_open_page_of_a_deleted_session_says_that_it_is_gone(gateway, new_page, expect):
    gateway.create_session("s1")
    page = new_page(f"{gateway.url}/dashboard/session?key=default&id=s1")

    gateway.api("DELETE", "/api/sessions/s1")

    expect(page.locator("main")).to_contain_text("is gone")


def test_a_file_is_attached_and_its_table_keeps_its_lines(gateway, new_page, expect, tmp_path):
    columns = [f"a_column_with_a_long_name_{number}" for number in range(8)]
    (file := tmp_path / "net sales #1.csv").write_text(f"{','.join(columns)}\n1,2,3,4,5,6,7,8\n")
    page = new_page(f"{gateway.url}/dashboard/tool?name=data_analysis")
    shown = page.locator(".outcome pre").first

    page.get_by_label("Attach a file").set_input_files(file)
    expect(page.locator('[data-field="path"]')).to_have_value(file.name)
    page.get_by_label("markdown").check()
    page.locator('[data-field="sql"]').fill("SELECT * FROM data")
    press(page, "Run")

    expect(shown).to_contain_text(columns[-1])
    assert shown.evaluate("block => block.scrollWidth > block.clientWidth"), "it scrolls, and is not wrapped"
    page.get_by_role("radio", name="json").check()
    page.locator('[data-field="sql"]').fill("SELECT nothing, FROM FROM")
    press(page, "Run")
    expect(shown).to_contain_text("syntax error")
    assert "\\n" not in shown.inner_text()


def test_on_a_phone_names_errors_and_buttons_are_in_view_together(serve, model, new_page):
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
