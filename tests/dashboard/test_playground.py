"""The playground and the Approvals page, in Chromium."""

import asyncio
import threading
from concurrent.futures import ThreadPoolExecutor
from contextlib import closing
from urllib.parse import quote

import pytest

from gateway import Attachment, ToolContext, ToolResult, tool
from tests.support import needs
from tests.support.background import BackgroundLoop, eventually
from tests.support.browser import PNG, button, text_behind
from tests.support.citing import WIKI, will_cite_both
from tests.support.model import call, fail, say
from tests.tools.mcp.showcase import Showcase

pytestmark = pytest.mark.slow

KEYS = [
    {"name": "ops", "key": "admin-secret-for-tests", "admin": True},
    {"name": "web", "key": "web-secret-for-tests", "tools": ["calculator"]},
]
MARKUP = '<img src=x onerror="alert(1)"><b id="injected">'


@tool(approval=True)
async def refund(order: str) -> str:
    """Refund an order."""
    return f"Refunded {order}"


@tool(approval=True)
async def close_account(account_id: int) -> str:
    """Close an account."""
    return f"Closed {account_id}"


@tool
async def report() -> ToolResult:
    """Make a chart and its table."""
    files = [Attachment(data=PNG, name="chart #1.png"), Attachment(data=b"a,b\n", name="table.csv")]
    return ToolResult(True, "Made.", attachments=files)


@pytest.fixture
def playground(new_page):
    return lambda gateway, **options: new_page(f"{gateway.url}/dashboard/playground", **options)


def send(page, text):
    page.get_by_label("Message").fill(text)
    button(page, "Send").click()


def test_each_step_is_shown_as_it_happens(serve, model, playground, expect):
    go_on = threading.Event()
    answer = say(f"Done **now** {MARKUP} ![x](/x)").but(until=go_on)
    model.will(call("refund", order=MARKUP), answer, fail(400, "Broken"))
    page = playground(serve(refund))

    send(page, "Refund it")
    expect(page.locator(".step")).to_contain_text("waiting")
    button(page, "Approve").click()
    expect(page.locator(".step")).to_contain_text("Refunded")
    expect(page.locator(".answer")).to_have_text("Done")
    go_on.set()

    expect(page.locator(".answer strong")).to_have_text("now")
    expect(page.locator(".answer")).to_contain_text(MARKUP)
    assert page.locator("#injected, main img").count() == 0
    send(page, "Again")
    expect(page.locator(".notice.failed")).to_contain_text("Broken")
    page.get_by_role("link", name="Timeline").click()
    expect(page.locator(".timeline")).to_contain_text("Refund it")


def test_the_chat_and_its_approval_outlast_a_reload_and_a_visit_to_other_pages(serve, model, playground, expect):
    model.will(say("Adding.") + call("calculator", expression="6*7"), call("refund", order="A1"), say("Done."))
    page = playground(serve(refund))
    page.get_by_label("Agent or model").fill("test-model")
    send(page, "Refund it")

    def visit(name):
        page.get_by_role("link", name=name).click()
        expect(page.locator("#chat")).to_have_count(0)

    def check():
        expect(page.locator(".step")).to_contain_text(["calculator", "waiting"])
        expect(page.locator(".question, .answer, .step code")).to_have_text(
            ["Refund it", "Adding.", "calculator", "refund"]
        )
        expect(page.locator(".wait dd")).to_contain_text("A1")

    check()
    page.reload()
    check()
    for name in ("Approvals", "Timeline"):
        visit(name)
        page.go_back()
        check()
    visit("Approvals")
    page.get_by_role("link", name="Playground", exact=True).click()
    check()
    button(page, "Approve").click()

    expect(page.locator(".answer")).to_have_text(["Adding.", "Done."])
    expect(page.get_by_label("Agent or model")).to_have_value("test-model")
    page.get_by_role("link", name="New chat").click()
    expect(page.get_by_text("Ask something that needs a tool")).to_be_visible()


def test_the_number_that_is_approved_is_the_one_that_runs(serve, model, playground, expect):
    model.will(call("close_account", account_id=1234567890123456789), say("Done."))
    page = playground(serve(close_account))

    send(page, "Close it")
    expect(page.locator(".wait dt, .wait dd")).to_have_text(["Account id", "1234567890123456789"])
    button(page, "Approve").click()
    page.locator(".step.done summary").click()

    expect(page.locator(".step pre")).to_contain_text(
        ['"account_id": 1234567890123456789', "Closed 1234567890123456789"]
    )


@pytest.mark.slow
def test_the_user_confirms_a_call_and_then_it_waits_for_approval(serve, model, playground, expect):
    model.will(call("refund", order="A1"), say("Done."))
    page = playground(serve(refund, tools={"refund": {"confirm": True}}))

    send(page, "Refund it")
    expect(page.locator(".wait")).to_contain_text("Please confirm")
    button(page, "Confirm").click()
    expect(page.locator(".wait")).to_contain_text("Needs approval")
    button(page, "Approve").click()

    expect(page.locator(".answer")).to_have_text("Done.")


def test_a_refusal_takes_a_reason_and_an_approved_call_shows_as_running(serve, model, playground, expect):
    go_on = threading.Event()

    @tool(approval=True)
    async def ship(order: str, ctx: ToolContext) -> str:
        """Ship an order, slowly."""
        await ctx.progress("Packing")
        await asyncio.to_thread(go_on.wait, 120)
        return "Shipped"

    model.will(call("ship", order="A1"), call("ship", order="B2"), say("Done."))
    page = playground(serve(ship))

    send(page, "Ship it")
    page.get_by_label("Reason").fill("It is B2")
    button(page, "Refuse").click()
    expect(page.locator(".wait dd")).to_contain_text(["B2"])
    assert "did not run. It is B2" in model.last.texts[-1]
    expect(page.locator(".step .state")).to_have_text(["declined", "waiting"])
    button(page, "Approve").click()

    expect(page.locator(".step").last).to_contain_text("running")
    expect(page.locator(".reply")).to_contain_text("Packing")
    expect(button(page, "Approve")).to_have_count(0)
    go_on.set()
    expect(page.locator(".answer")).to_have_text("Done.")


def test_after_stop_the_model_has_the_question_that_is_on_screen(gateway, model, playground, expect):
    model.will(say("One two").but(until=threading.Event()), say("Three."))
    page = playground(gateway)

    button(page, "What is 17.5% of 2,340?").click()
    expect(page.locator(".reply")).to_contain_text("One")
    button(page, "Stop").click()
    expect(page.locator(".reply")).to_contain_text("Stopped.")
    assert eventually(lambda: model.last.abandoned)
    send(page, "go on")

    expect(page.locator(".answer").last).to_have_text("Three.")
    asked = " ".join(each["content"] for each in model.last["messages"] if each["role"] == "user")
    assert asked.split() == ["What", "is", "17.5%", "of", "2,340?", "go", "on"]


def test_stop_withdraws_an_approval(serve, model, playground, expect):
    model.will(call("refund", order="A1"))
    gateway = serve(refund)
    page = playground(gateway)
    send(page, "Refund it")
    expect(button(page, "Approve")).to_be_visible()

    button(page, "Stop").click()

    expect(page.locator(".step .state")).to_have_text("not done")
    expect(button(page, "Approve")).to_have_count(0)
    assert gateway.approvals() == []
    page.reload()
    expect(page.locator(".reply")).to_contain_text("Stopped.")


def test_another_keys_session_is_continued_from_its_page_with_that_keys_rights(serve, model, new_page, expect):
    gateway, name = serve(refund, keys=KEYS), "<i>a b?&#%41"
    model.will(call("calculator", expression="6*7"), say("It is **42**."), say("Welcome."))
    gateway.using("web-secret-for-tests").chat("6*7?", model="agent", session=name)
    page = new_page(
        f"{gateway.url}/dashboard/sessions", extra_http_headers={"authorization": "Bearer admin-secret-for-tests"}
    )

    page.get_by_role("link", name=name).click()
    page.get_by_role("link", name="Continue in the playground").click()
    expect(page.locator("main p.notice")).to_contain_text("belongs to the key web")
    expect(page.locator(".step")).to_contain_text("calculator")
    expect(page.locator(".answer strong")).to_have_text("42")
    send(page, "Thanks")

    expect(page.locator(".answer").last).to_have_text("Welcome.")
    assert model.last.texts[-3:] == ["42", "It is **42**.", "Thanks"]
    assert model.last.tool_names == ["calculator"]
    assert gateway.using("web-secret-for-tests").entries(quote(name))[-1]["message"]["content"] == "Welcome."


def test_a_turn_that_begins_elsewhere_appears_and_a_deleted_session_becomes_a_new_chat(serve, model, new_page, expect):
    model.will(call("refund", order="A1"), say("Done."))
    gateway = serve(refund)
    request = {"model": "agent", "input": "Refund it", "background": True, "gateway": {"session_id": "s"}}
    page = new_page(f"{gateway.url}/dashboard/playground?session=s")
    expect(button(page, "What time is it in Tokyo?")).to_be_visible()

    gateway.api("POST", "/v1/responses", request)
    expect(page.locator(".question, .wait h3")).to_have_text(["Refund it", "Refund"])
    button(page, "Approve").click()

    expect(page.locator(".question, .step.done .title, .answer")).to_have_text(["Refund it", "Refund", "Done."])
    expect(page.locator(".step")).to_contain_text("Refunded A1")

    gateway.api("DELETE", "/api/sessions/s")
    expect(page.locator(".question")).to_have_count(0)
    model.will(say("Hello."))
    send(page, "Anybody?")
    expect(page.locator(".question, .answer")).to_have_text(["Anybody?", "Hello."])


def test_a_session_is_continued_with_the_agent_that_it_had(serve, model, new_page, expect):
    gateway = serve(refund, agents={"sums": {"tools": ["calculator"], "system_prompt": "Only sums."}})
    model.will(say("Hello."), say("Still me."))
    gateway.chat("Hi", model="sums", session="s")
    page = new_page(f"{gateway.url}/dashboard/session?id=s&key=default")

    page.get_by_role("link", name="Continue in the playground").click()
    expect(page.get_by_label("Agent or model")).to_have_value("sums")
    send(page, "And now?")

    expect(page.locator(".answer").last).to_have_text("Still me.")
    assert (model.last.texts[0], model.last.tool_names) == ("Only sums.", ["calculator"])


def test_an_admin_confirms_the_calls_of_their_own_message_and_not_a_customers(serve, model, new_page, expect):
    gateway = serve(keys=KEYS, tools={"calculator": {"confirm": True}})
    web = gateway.using("web-secret-for-tests")
    web.create_session("s", user="ann")
    model.will(call("calculator", expression="1+1"), call("calculator", expression="6*7"), say("42."))
    request = {"model": "agent", "input": "1+1?", "background": True, "gateway": {"session_id": "s"}}
    path = f"/v1/responses/{web.api('POST', '/v1/responses', request)['id']}"
    admin = {"authorization": "Bearer admin-secret-for-tests"}
    page = new_page(f"{gateway.url}/dashboard/playground?session=s&key=web", extra_http_headers=admin)

    expect(page.locator(".wait")).to_contain_text("It waits for the person who sent the message.")
    expect(button(page, "Confirm")).to_have_count(0)
    [customers] = web.api("GET", path)["gateway"]["waiting_for"]
    assert gateway.http.post(f"/api/approvals/{customers['id']}", json={"approve": True}).status_code == 403
    button(page, "Stop").click()
    send(page, "6*7?")
    button(page, "Confirm").click()

    expect(page.locator(".answer")).to_have_text("42.")
    assert model.last.texts[-1] == "42"

    def confirmers():
        events = gateway.api("GET", "/api/audit?kind=confirmation")["events"]
        return [each["approver"] for each in events if each["outcome"] == "approved"]

    assert eventually(confirmers) == ["ops"]


def test_the_images_that_tools_made_are_shown_and_their_files_offered(serve, model, playground, expect):
    model.strict = False  # it takes a tool's image
    model.will(call("report"), say("Here."))
    page = playground(serve(report, public_url="https://gateway.example"))

    send(page, "Report")

    for _ in range(2):
        expect(page.get_by_role("img", name="chart #1.png")).to_have_js_property("naturalWidth", 1)
        with page.expect_download() as download:
            page.get_by_role("link", name="table.csv").click()
        assert (download.value.suggested_filename, download.value.path().read_bytes()) == ("table.csv", b"a,b\n")
        page.reload()


def test_a_servers_question_is_a_form(serve, model, playground, expect):
    model.will(call("s__test_input_required_result_multi_round"), call("s__detailed"), say("Done."))
    with closing(BackgroundLoop()) as loop:
        server = loop.run(Showcase().__aenter__())
        page = playground(serve(mcp_servers={"s": {"url": server.url}}))

        send(page, "Go")
        expect(page.locator(".wait")).to_contain_text("s asks: What is your name?")
        page.locator(".wait").get_by_label("name").fill("Ann")
        button(page, "Submit").click()
        expect(page.locator(".wait")).to_contain_text("favorite color")
        button(page, "Decline").click()

        expect(page.locator(".answer")).to_have_text("Done.")
        expect(page.locator(".step .title").last).to_have_text("A detailed tool")
        assert server.answers == [("accept", {"name": "Ann"}), ("decline", None)]
        loop.run(server.__aexit__())


def test_sources_are_links(serve, model, playground, expect):
    needs.module("sentence_transformers")
    gateway = serve(rag={"enabled": True}, public_url="https://gateway.example")
    will_cite_both(gateway, model)
    page = playground(gateway)

    send(page, "How often?")

    for _ in range(2):
        expect(page.get_by_role("link", name="Leave")).to_have_attribute("href", WIKI)
        expect(page.locator(".answer")).to_have_text("Weekly 1, and 25 days 2.")
        expect(page.get_by_role("link", name="Source 2")).to_have_attribute("href", WIKI)
        assert "Oil the chain weekly." in text_behind(page.get_by_role("link", name="<b>Bikes"))
        page.reload()


def test_code_is_reviewed_with_its_line_breaks(serve, new_page, expect):
    gateway, code = serve(tools={"python_exec": {"approval": True}}), "for n in range(3):\n    print('<b>', n)"
    page = new_page(f"{gateway.url}/dashboard/approvals")

    with ThreadPoolExecutor() as pool:
        called = pool.submit(gateway.call_tool, "python_exec", {"code": code})
        shown = page.locator("main form pre").first.inner_text()
        button(page, "Refuse").click()

    assert shown == code
    assert not called.result()["result"]["success"]


def test_the_approver_sees_the_conversation_and_can_page_through_many(serve, model, new_page, expect):
    model.always(call("refund", order="A1"))
    gateway = serve(refund)
    for number in range(26):
        gateway.api("POST", "/v1/responses", {"model": "agent", "input": f"{MARKUP}\nNo. {number}", "background": True})
        eventually(lambda number=number: len(gateway.approvals()) > number)
    page = new_page(f"{gateway.url}/dashboard/approvals")
    expect(button(page, "Approve")).to_have_count(25)

    page.get_by_role("link", name="Newer").click()
    expect(button(page, "Approve")).to_have_count(1)
    page.locator(".conversation summary").click()

    assert page.locator(".conversation dd").last.inner_text() == f"{MARKUP}\nNo. 25"
    assert page.locator("#injected").count() == 0
