"""Managing keys, in Chromium."""

import pytest

from tests.support.browser import button

pytestmark = pytest.mark.slow


def press(page, *names):
    for name in names:
        button(page, name).click()


def take_secret(page, expect):
    shown = page.locator("#secret pre")
    expect(shown).to_be_in_viewport(ratio=1)
    expect(page.locator("form[aria-busy]")).to_have_count(0)
    expect(page.locator("main")).not_to_contain_text("There are no keys")
    secret = shown.inner_text()
    press(page, "I have kept it")
    return secret


@pytest.fixture
def admin(gateway):
    return gateway.using(gateway.api("POST", "/api/keys", {"name": "ops", "admin": True})["key"])


@pytest.fixture
def signed_in(admin, new_page):
    def open_page(path):
        page = new_page(f"{admin.url}/dashboard/{path}")
        page.get_by_label("API key").fill(admin.key)
        page.keyboard.press("Enter")
        return page

    return open_page


def test_keys_are_made_changed_rotated_and_revoked(gateway, new_page, expect):
    page = new_page(f"{gateway.url}/dashboard/keys", viewport={"width": 900, "height": 450})

    def make(name):
        page.get_by_label("Name", exact=True).fill(name)
        press(page, "Make the key")
        return gateway.using(take_secret(page, expect))

    admin = make("ops")
    expect(button(page, "Sign out")).to_be_visible()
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
    rotated = gateway.using(take_secret(page, expect))
    assert [each.http.get("/api/tools").status_code for each in (web, rotated)] == [401, 200]
    press(page, "Revoke", "Confirm")
    expect(page.locator("#key-api-web")).to_contain_text("revoked")


def test_a_keys_rights_and_user_are_set_and_cleared_in_its_form(gateway, new_page, expect):
    admin = gateway.using(gateway.api("POST", "/api/keys", {"name": "ops", "admin": True})["key"])
    page = new_page(f"{gateway.url}/dashboard/keys", extra_http_headers={"authorization": f"Bearer {admin.key}"})

    def saved():
        desk = admin.api("GET", "/api/keys")["keys"][0]
        return [desk[name] for name in ("approver", "auditor", "user", "identity_users")]

    page.get_by_label("Name", exact=True).fill("desk")
    page.get_by_label("Approves only").fill("refund*, pay")
    page.get_by_label("Always acts as").fill("42")
    page.get_by_label("Auditor").check()
    page.get_by_label("They are the company's people").check()
    press(page, "Make the key", "I have kept it")
    page.get_by_role("link", name="desk", exact=True).click()
    assert saved() == [["refund*", "pay"], True, "42", True]
    page.get_by_label("Approves only").fill("")
    page.get_by_label("Always acts as").fill("")
    press(page, "Save")
    expect(page.locator("#toasts")).to_contain_text("saved")

    assert saved() == [False, True, None, True]


def test_the_only_admin_stays_one_and_stays_signed_in_through_a_rotation(admin, signed_in, expect):
    page = signed_in("key?name=ops")

    page.get_by_role("checkbox", name="Admin").uncheck()
    press(page, "Save")
    expect(page.locator("#toasts")).to_contain_text("would lock everybody out")
    assert admin.http.patch("/api/keys/ops", json={"expires_at": 1}).status_code == 409
    press(page, "Rotate", "Confirm")
    with page.expect_navigation():
        rotated = admin.using(take_secret(page, expect))

    expect(page.get_by_role("checkbox", name="Admin")).to_be_checked()
    rotated.api("POST", "/api/keys", {"name": "second", "admin": True})
    assert rotated.api("PATCH", "/api/keys/ops", {"admin": False})["admin"] is False


def test_sums_are_read_as_people_write_them_and_each_change_is_one_audit_row(admin, signed_in, expect):
    admin.api("POST", "/api/keys", {"name": "web"})
    page = signed_in("key?name=web")

    def save(text):
        page.get_by_label("Dollars a day").fill(text)
        press(page, "Save")
        expect(page.locator("form[aria-busy]")).to_have_count(0)
        return admin.api("GET", "/api/keys")["keys"][1]["usd_per_day"]

    assert [save(text) for text in ("$5", ".5", "1,000", "1,5", "0")] == [5, 0.5, 1000, 1000, 1000]
    expect(page.locator("#toasts .bad").last).to_contain_text("Dollars a day must be a sum above 0")
    actions = [event["action"] for event in admin.api("GET", "/api/audit")["events"]]
    assert actions.count("PATCH /api/keys/web") == 3


def test_the_form_has_every_field_of_the_api_in_words(admin, signed_in, expect):
    admin.api("POST", "/api/keys", {"name": "web"})
    admin.api("DELETE", "/api/keys/web")
    page = signed_in("keys")
    page.get_by_label("Name", exact=True).fill("web")
    schemas = admin.api("GET", "/openapi.json")["components"]["schemas"]
    fields = page.locator("main [data-field]").evaluate_all("inputs => inputs.map((each) => each.dataset.field)")
    assert set(fields) == set(schemas["NewKey"]["properties"])

    page.get_by_label("Collections to change").fill("hr")
    page.get_by_label("Who runs a call").select_option("auto")
    page.get_by_label("Tools", exact=True).fill("(none)")
    press(page, "Make the key")
    expect(page.locator(".outcome")).to_contain_text('or set "Take over from an earlier key"')
    page.get_by_label("Take over from an earlier key").check()
    press(page, "Make the key", "I have kept it")

    def saved():
        web = admin.api("GET", "/api/keys")["keys"][1]
        return [web[name] for name in ("writable_collections", "mode", "relay_paths", "tools")]

    assert saved() == [["hr"], "auto", ["embeddings"], []]
    page.get_by_role("link", name="web", exact=True).click()
    page.get_by_label("Collections to change").fill("")
    page.get_by_label("Other OpenAI paths").fill("")
    page.get_by_label("Who runs a call").select_option("")
    press(page, "Save")
    expect(page.locator("#toasts")).to_contain_text("saved")
    assert saved() == [[], None, [], []]
