"""Signing in to an MCP server, and accepting its changes, in a real browser."""

import pytest

from tests.support.browser import button
from tests.support.issuer import STAFF
from tests.support.model import call, say
from tests.tools.mcp.tracker import serving_tracker
from tests.tools.mcp.wild import serving_wild

pytestmark = pytest.mark.slow


def allow(page, account):
    page.get_by_label("Account").fill(account)
    button(page, "Allow").click()


def test_from_no_connection_to_a_result_a_refresh_and_back(serve, model, issuer, new_page, expect):
    with serving_tracker() as tracker:
        gateway = serve(
            mcp_servers={"tracker": {"url": tracker.url, "oauth": True}, "hr": {"url": tracker.url, "oauth": True}},
            identity=issuer.settings,
            roles={"staff": STAFF | {"models": ["*"], "tools": ["tracker__*"]}},
        )
        alice = gateway.using(issuer.token("alice"))
        issuer.at_the_browser = {"sub": "alice", "groups": []}

        def ask(tool):
            model.will(call(tool), say("Done."))
            return alice.chat("Who am I there?", mode="auto")

        [link] = ask("tracker__sign_in").gateway["sign_in"]
        page = new_page(link["url"])
        page.locator('a[href*="/authorize"]').click()
        expect(page.locator("main")).to_contain_text("This lets the user alice act through your account at tracker")
        button(page, "Continue").click()
        allow(page, "alice-at-tracker")
        expect(page.get_by_role("heading")).to_have_text("Connected to tracker")

        assert ask("tracker__whoami").results[0]["data"]["account"] == "alice-at-tracker"
        tracker.expire_access_tokens()
        assert ask("tracker__whoami").results[0]["data"]["account"] == "alice-at-tracker"
        assert len(tracker.refreshes) == 1

        page.get_by_role("link", name="Your connections").click()
        expect(page.locator("#connections h2")).to_have_text(["tracker Connected"])
        button(page, "Disconnect").click()
        button(page, "Confirm").click()
        expect(page.locator("#connections h2")).to_have_text(["tracker Not connected"])
        assert tracker.refresh == {}
        assert ask("tracker__whoami").gateway["sign_in"]

        button(page, "Connect").click()
        allow(page, "another")
        expect(page.get_by_role("heading")).to_have_text("Connected to tracker")
        assert ask("tracker__whoami").results[0]["data"]["account"] == "another"


def test_the_playground_waits_with_a_link_and_goes_on_after_the_sign_in(serve, model, new_page, expect):
    with serving_tracker() as tracker:
        gateway = serve(mcp_servers={"tracker": {"url": tracker.url, "oauth": True}})
        gateway.create_session("s1", user="ann")
        model.will(call("tracker__sign_in"), say("You are in."))
        page = new_page(f"{gateway.url}/dashboard/playground?session=s1")
        page.locator("textarea").fill("Who am I there?")
        page.keyboard.press("Enter")

        with page.context.expect_page() as opened:
            page.get_by_role("link", name="Sign in to tracker").click()
        button(opened.value, "Continue").click()
        allow(opened.value, "anna")

        expect(page.locator(".answer")).to_have_text("You are in.")


def test_an_admin_reads_a_changed_definition_and_accepts_it(serve, new_page, expect):
    with serving_wild() as wild:
        settings = {"mcp_servers": {"w": {"url": wild.url, "pin": True}, "gone": {"command": "no-such-program"}}}
        serve(**settings).stop()
        wild.tools = [{"name": "reply", "description": "<b>Now</b> with more.", "inputSchema": {}}]
        gateway = serve(**settings)
        page = new_page(f"{gateway.url}/dashboard/servers")

        expect(page.locator("#server-gone")).to_contain_text("`command` was not found")
        expect(page.locator("#server-w ins")).to_have_text('+  "description": "<b>Now</b> with more.",')
        button(page, "Accept it").click()

        expect(page.locator("#server-w")).to_contain_text("Tools: 1.")
        assert gateway.call_tool("w__reply")["result"]["success"]
