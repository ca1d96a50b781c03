"""The playground and the Approvals page, in Chromium."""

import asyncio
import base64
import threading
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path
from urllib.parse import quote

import pytest

from gateway import Attachment, ToolContext, ToolResult, tool
from tests.support import needs
from tests.support.background import eventually
from tests.support.browser import PNG, button, distance_from_end, text_behind
from tests.support.citing import WIKI, will_cite_both
from tests.support.model import call, fail, say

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
    page.wait_for_selector("#chat:not([aria-busy])", state="attached")
    page.get_by_label("Message").fill(text)
    page.keyboard.press("Enter")


def test_each_step_is_shown_as_it_happens(serve, model, playground, expect):
    go_on = threading.Event()
    answer = say(f"Done **now** {MARKUP} ![x](/x)").but(until=go_on)
    model.will(call("refund", order=MARKUP), answer, fail(400, "Broken"))
    page = playground(serve(refund))

    send(page, "Refund it")
    expect(page.locator(".step")).to_contain_text("needs approval")
    button(page, "Approve").click()
    expect(page.locator(".step")).to_contain_text("Refunded")
    expect(page.locator(".answer")).to_have_text("Done")
    go_on.set()

    expect(page.locator(".prose strong")).to_have_text("now")
    expect(page.locator(".prose")).to_contain_text(MARKUP)
    assert page.locator("#injected, main img").count() == 0
    send(page, "Again")
    expect(page.locator("#chat .notice")).to_contain_text("Broken")
    expect(page.get_by_label("Message")).to_have_value("Again")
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
        expect(page.locator(".step")).to_contain_text(["calculator", "needs approval"])
        expect(page.locator(".question, .answer, .step code")).to_have_text(
            ["Refund it", "Adding.", "calculator", "refund"]
        )
        expect(page.locator("#waiting pre")).to_contain_text("A1")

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


def test_an_answer_goes_on_after_a_crash_without_the_text_that_was_cut(spawn, model, playground, expect):
    model.will(call("calculator", expression="6*7"), say("Perhaps 41").but(until=threading.Event()), say("It is 42."))
    gateway = spawn()
    page = playground(gateway)
    send(page, "6*7?")
    expect(page.locator(".answer")).to_have_text("Perhaps")

    gateway.kill()
    expect(page.locator("#chat .notice")).to_contain_text("Trying again")
    spawn("--port", gateway.url.rpartition(":")[2])

    expect(page.locator(".step code, .answer, #chat .notice")).to_have_text(["calculator", "It is 42."])


def test_the_number_that_is_approved_is_the_one_that_runs(serve, model, playground, expect):
    model.will(call("close_account", account_id=1234567890123456789), say("Done."))
    page = playground(serve(close_account))

    send(page, "Close it")
    expect(page.locator("#waiting pre")).to_have_text('{ "account_id": 1234567890123456789 }')
    button(page, "Approve").click()
    page.locator(".step summary").click()

    expect(page.locator(".step summary")).to_contain_text("1234567890123456789")
    expect(page.locator(".step pre")).to_contain_text(
        ['"account_id": 1234567890123456789', "Closed 1234567890123456789"]
    )


@pytest.mark.slow
def test_the_user_confirms_a_call_and_then_it_waits_for_approval(serve, model, playground, expect):
    model.will(call("refund", order="A1"), say("Done."))
    page = playground(serve(refund, tools={"refund": {"confirm": True}}))

    send(page, "Refund it")
    expect(page.locator(".step")).to_contain_text("needs confirmation")
    button(page, "Confirm").click()
    expect(page.locator(".step")).to_contain_text("needs approval")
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
    expect(page.locator("#waiting pre")).to_contain_text(["B2"])
    assert "did not run. It is B2" in model.last.texts[-1]
    expect(page.locator(".step .badge").last).to_have_text("needs approval")
    button(page, "Approve").click()

    expect(page.locator(".step .badge").last).to_have_text("running")
    expect(page.locator(".reply")).to_contain_text("Packing")
    expect(button(page, "Approve")).to_have_count(0)
    go_on.set()
    expect(page.locator(".answer")).to_have_text("Done.")


def test_answers_are_shown_as_written_also_after_a_reload(gateway, model, playground, expect):
    answers = ["2*3*4 = 24", "7006652.", "Ann Lee\n12 High Street\nLondon"]
    model.will(*map(say, answers))
    page = playground(gateway, viewport={"width": 390, "height": 800})

    for number in range(3):
        send(page, f"Question {number}")

    for _ in range(2):
        expect(page.locator(".prose")).to_have_count(3)
        assert [text.strip() for text in page.locator(".prose").all_inner_texts()] == answers
        assert page.locator(".marker").bounding_box()["x"] >= page.locator(".prose").first.bounding_box()["x"]
        page.reload()


def test_a_long_answer_stays_in_view_until_the_reader_scrolls_away(gateway, model, playground, expect):
    go_on, lines = threading.Event(), "\n".join(["line"] * 100)
    model.will(say(f"{lines} {lines} end").but(until=go_on), say(f"{lines} last"))
    page = playground(gateway)
    send(page, "Talk")
    expect(page.locator(".answer")).to_contain_text("line")
    go_on.set()
    expect(page.locator(".prose")).to_contain_text("end")
    assert distance_from_end(page, "#scroller") < 2

    page.locator(".question").scroll_into_view_if_needed()
    send(page, "More")

    expect(page.locator(".prose").last).to_contain_text("last")
    assert distance_from_end(page, "#scroller") < 2


def test_after_stop_the_model_has_the_question_that_is_on_screen(gateway, model, playground, expect):
    model.will(say("One two").but(until=threading.Event()), say("Three."))
    page = playground(gateway)

    page.locator("[data-example]").first.click()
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

    expect(page.locator(".step .badge")).to_have_text("stopped")
    expect(button(page, "Approve")).to_have_count(0)
    assert gateway.approvals() == []
    page.reload()
    expect(page.locator(".reply")).to_contain_text("This turn has no answer")


def test_an_answer_that_was_cut_or_empty_is_marked(gateway, model, playground, expect):
    model.will(say("It began").but(finish_reason="length"), say(""), say("Whole."))
    page = playground(gateway)

    for question in ("One", "Two", "Three"):
        send(page, question)

    for _ in range(2):
        expect(page.locator(".answer").last).to_have_text("Whole.")
        expect(page.locator("#chat .notice")).to_contain_text(["cut short", "was empty"])
        expect(page.locator("#chat .notice")).to_have_count(2)
        page.reload()


def test_another_keys_session_is_continued_from_its_page_with_that_keys_rights(serve, model, new_page, expect):
    gateway, name = serve(refund, keys=KEYS), "<i>a b?&#%41"
    model.will(call("calculator", expression="6*7"), say("It is **42**."), say("Welcome."))
    gateway.using("web-secret-for-tests").chat("6*7?", model="agent", session=name)
    page = new_page(
        f"{gateway.url}/dashboard/sessions", extra_http_headers={"authorization": "Bearer admin-secret-for-tests"}
    )

    page.get_by_role("link", name=name).click()
    page.get_by_role("link", name="Continue in the playground").click()
    expect(page.locator(".notice")).to_contain_text("belongs to the key web")
    expect(page.locator(".step")).to_contain_text("calculator")
    expect(page.locator(".prose strong")).to_have_text("42")
    send(page, "Thanks")

    expect(page.locator(".answer").last).to_have_text("Welcome.")
    assert model.last.texts[-3:] == ["42", "It is **42**.", "Thanks"]
    assert model.last.tool_names == ["calculator"]
    assert gateway.using("web-secret-for-tests").entries(quote(name))[-1]["message"]["content"] == "Welcome."


def test_a_turn_that_another_client_began_is_followed(serve, model, new_page, expect):
    model.will(call("refund", order="A1"), say("Done."))
    gateway = serve(refund)
    request = {"model": "agent", "input": "Refund it", "background": True, "gateway": {"session_id": "s"}}
    gateway.api("POST", "/v1/responses", request)
    page = new_page(f"{gateway.url}/dashboard/playground?session=s")

    expect(page.locator(".step .badge")).to_have_text("needs approval")
    button(page, "Approve").click()

    expect(page.locator(".question, .step .badge, .answer")).to_have_text(["Refund it", "done", "Done."])
    expect(page.locator(".step")).to_contain_text("Refunded A1")


def test_files_are_attached_to_a_message(serve, model, playground, expect):
    model.will(call("file_read", path="café #1.txt"), say("Read."))
    page = playground(serve(limits={"body_bytes": 40_000}))
    files = {
        "café #1.txt": b"Kettles: 3",
        "photo.png": PNG,
        "empty.txt": b"",
        "wrong.txt": b"x",
        "huge.txt": b"x" * 40_000,
    }

    with page.expect_file_chooser() as chooser:
        button(page, "Attach").click()
    kinds = {".txt": "text/plain", ".png": "image/png"}
    chooser.value.set_files([{"name": n, "mimeType": kinds[Path(n).suffix], "buffer": b} for n, b in files.items()])
    expect(page.locator("#toasts")).to_contain_text("huge.txt is too large")
    button(page, "Remove wrong.txt").click()
    send(page, "Read these")

    expect(page.locator(".answer")).to_have_text("Read.")
    assert "Kettles: 3" in model.last.texts[-1]
    assert base64.b64encode(PNG).decode() in str(model.last.texts[-3])
    expect(page.locator("#attached button")).to_have_count(0)
    page.reload()
    expect(page.locator(".question .badge")).to_have_text(["café #1.txt", "image", "empty.txt"])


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


def test_sources_are_links(serve, model, playground, expect):
    needs.module("sentence_transformers")
    gateway = serve(rag={"enabled": True}, public_url="https://gateway.example")
    will_cite_both(gateway, model)
    page = playground(gateway)

    send(page, "How often?")

    for _ in range(2):
        expect(page.get_by_role("link", name="Leave")).to_have_attribute("href", WIKI)
        assert "Oil the chain weekly." in text_behind(page.get_by_role("link", name="<b>Bikes"))
        page.reload()


def test_code_is_reviewed_with_its_line_breaks(serve, new_page, expect):
    gateway, code = serve(tools={"python_exec": {"approval": True}}), "for n in range(3):\n    print('<b>', n)"
    page = new_page(f"{gateway.url}/dashboard/approvals")

    with ThreadPoolExecutor() as pool:
        called = pool.submit(gateway.call_tool, "python_exec", {"code": code})
        shown = page.locator("form pre").first.inner_text()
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
