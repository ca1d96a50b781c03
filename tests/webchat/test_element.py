"""<toolway-chat> in Chromium, on a shop's page, with a session's token."""

import base64
import json
import threading

import pytest

from tests.support.background import eventually
from tests.support.browser import PNG, button, distance_from_end
from tests.support.model import call, fail, say

pytestmark = pytest.mark.slow

AS_WRITTEN = [
    "2*3*4 = 24",
    "2**3**2 and (a+b)*(c+d)*e, or 2 * 3 * 4",
    "7006652.",
    "1984. That was the year.",
    "3) Stir\n7) Serve",
    "Ann Lee\n12 High Street\nLondon N1 9GU",
    "Total\n=====",
    "Edit __init__.py and _private_",
    r"\\server\share\*.txt and \(x\)",
    "Write &amp; or <br> or <img src=x onerror=alert(1)>",
    "[1]: setup.py",
    "-",
    "***",
]

MARKDOWN = """# Stock

(**`A1`**): *low*, 这是**重点**内容, see [the list](https://shop.example/a_b) or https://shop.example/x_y_z.

- one
- two

| a |
|---|
| 2*3*4 |

```py
x = 1
  y
```

[bad](javascript:alert(1)) [worse](JaVaScRiPt&#58;alert(1)) [odd](data:text/html,x) [near](/admin)
![spy](SITE/pixel.png)
<script>alert(1)</script>"""

GIVE_FILES = """(target, [kind, name]) => {
    const data = new DataTransfer();
    data.items.add(new File(["Kettles: 3"], name, { type: "text/plain" }));
    const options = { bubbles: true, cancelable: true, dataTransfer: data, clipboardData: data };
    target.dispatchEvent(kind === "drop" ? new DragEvent(kind, options) : new ClipboardEvent(kind, options));
}"""


def send(page, text):
    page.get_by_label("Message").fill(text)
    button(page, "Send").click()


def lines_of(page):
    return page.get_by_role("log").locator(".question, .step .title, .answer")


def test_a_refund_that_was_paid_is_shown_after_a_failure_and_a_retry_does_not_pay_again(shop, expect):
    shop.model.will(call("pay_back", order="A1"), fail(400, "Secret fault"), say("It is refunded."))
    page = shop.visit()

    send(page, "Refund A1")

    for _ in range(2):
        expect(page.get_by_role("log")).to_contain_text("The steps that are ticked above did go through.")
        expect(page.locator(".step")).to_have_text("Refund your order done")
        with page.expect_download() as download:
            page.get_by_role("link", name="receipt #1.csv").click()
        assert download.value.path().read_bytes() == b"a,b\n"
        page.reload()
    path = f"/api/sessions/{shop.session['session_id']}/chat"
    for detail in ("Secret fault", "pay_back", "Paid."):
        assert detail in shop.gateway.http.get(path).text
        assert detail not in shop.gateway.using(shop.session["token"]).http.get(path).text
    button(page, "Retry").click()
    expect(lines_of(page)).to_have_text(["Refund A1", "Refund your order", "It is refunded."])
    expect(page.locator(".notice")).to_have_count(0)
    assert shop.paid == ["A1"]


@pytest.mark.parametrize("text", ["Refund A1", ""])
def test_a_retry_after_a_reload_has_the_messages_files_and_does_not_pay_again(shop, expect, text):
    shop.model.will(call("pay_back", order="A1"), fail(400), say("It is refunded."))
    page = shop.visit()
    bill = {"name": "bill.csv", "mimeType": "text/csv", "buffer": b"a,b\n"}
    page.locator("input[type=file]").set_input_files([bill, {"name": "a.png", "mimeType": "image/png", "buffer": PNG}])
    send(page, text)
    expect(button(page, "Retry")).to_be_visible()

    page.reload()
    button(page, "Retry").click()

    expect(page.locator(".answer")).to_have_text("It is refunded.")
    assert shop.model.last["messages"] == shop.model.requests[-2]["messages"]
    assert shop.paid == ["A1"]


def test_the_chats_turns_use_the_tools_cache(shop, expect):
    shop.model.will(call("price", sku="A1"), say("It is 3."), call("price", sku="A1"), say("Still 3."))
    page = shop.visit()

    send(page, "How much?")
    expect(button(page, "Copy")).to_be_visible()
    send(page, "And now?")

    expect(page.locator(".answer").last).to_have_text("Still 3.")
    assert shop.paid == ["A1"]


def test_a_row_with_more_cells_than_its_table_has_columns_loses_none(shop, expect):
    shop.model.will(say("| a | b |\n|---|---|\n| x\\|y | `1|2` |\n| 1 | 2 | 3 |\n\n> c | d\n> --|--\n> 4 | 5"))
    page = shop.visit()

    send(page, "A table?")

    expect(page.locator(".answer td")).to_have_text(["x|y", "1|2", "1", "2 | 3", "4", "5"])


def test_a_message_whose_reply_was_lost_makes_one_turn_however_often_it_is_sent(shop, expect):
    shop.model.will(call("pay_back", order="A1"), say("Refunded."), say("Welcome."))
    page = shop.visit()
    cut = []

    def lose_the_reply(route):
        cut.append(route.fetch())
        route.abort()

    page.route("**/chat?stream=true", lambda route: route.abort())
    page.route("**/v1/responses", lose_the_reply)
    page.reload()
    send(page, "Refund A1")
    expect(page.get_by_text("Not sent yet. Still trying…")).to_be_visible()
    eventually(lambda: len(shop.gateway.entries(shop.session["session_id"])) == 4)
    button(page, "Stop").click()
    expect(page.get_by_label("Message")).to_have_value("Refund A1")
    page.unroute_all(behavior="wait")
    button(page, "Send").click()
    send(page, "Thanks")

    expect(lines_of(page)).to_have_text(["Refund A1", "Refund your order", "Refunded.", "Thanks", "Welcome."])
    assert cut[0].ok
    assert shop.paid == ["A1"]


def test_a_second_tab_follows_and_either_can_confirm(shop, expect):
    closing = call("close_account", account_id=1234567890123456789, body={"amount": 450, "note": "a\u202eb"})
    shop.model.will(closing, say("Closed."), closing, say("As you wish."))
    first = shop.visit()
    second = shop.visit(shop.session)

    send(first, "Close it")
    expect(lines_of(second)).to_have_text(["Close it", "Close account"])
    fields = ["Account id", "1234567890123456789", "Amount", "450", "Note", r"a\u202eb"]
    expect(second.get_by_role("form", name="Please confirm: Close account").locator("dt, dd")).to_have_text(fields)
    second.get_by_label("Message").fill("yes")
    second.keyboard.press("Enter")
    expect(second.get_by_role("alert")).to_contain_text("Please answer the question above first")
    button(second, "Confirm").click()
    expect(first.get_by_role("log")).to_contain_text("Someone on our team has to approve this.")
    expect(first.get_by_role("log").get_by_role("button")).to_have_count(0)
    shop.gateway.approve(shop.gateway.approvals()[0])
    send(second, "Again")
    button(first, "Decline").click()

    for page in (first, second):
        expect(page.locator(".answer")).to_have_text(["Closed.", "As you wish."])
        expect(page.locator(".step")).to_have_text(["Close account done", "Close account declined"])
    assert shop.paid == [1234567890123456789]


def test_each_answer_keeps_its_own_chart(shop, expect):
    shop.model.will(call("draw", width=2), say("One."), call("draw", width=3), say("Two."))
    page = shop.visit()

    page.get_by_label("Message").fill("Draw")
    button(page, "Send").dblclick()
    send(page, "Wider")

    for _ in range(2):
        expect(page.locator(".answer")).to_have_text(["One.", "Two."])
        for index, width in enumerate((2, 3)):
            expect(page.get_by_role("img", name="chart.png").nth(index)).to_have_js_property("naturalWidth", width)
        page.reload()
    link = page.get_by_role("link", name="chart.png").first.get_attribute("href")
    assert shop.gateway.http.get(link[:-9]).status_code == 403
    shop.gateway.api("DELETE", f"/api/sessions/{shop.session['session_id']}")
    assert shop.gateway.http.get(link).status_code == 404


def test_a_turn_from_elsewhere_appears_and_a_deleted_session_gives_way_to_a_new_chat(shop, expect):
    shop.model.will(say("By phone."), say("Hello again."))
    fresh = shop.gateway.create_session(model="helper")
    shop.site.page("/token", json.dumps({"token": fresh["token"]}))
    plain = shop.visit()
    page = shop.visit(shop.session, 'token-url="/token"')
    page.get_by_label("Message").fill("A draft")

    shop.gateway.chat("Elsewhere", model="helper", session=shop.session["session_id"])
    expect(lines_of(page)).to_have_text(["Elsewhere", "By phone."])
    shop.gateway.api("DELETE", f"/api/sessions/{shop.session['session_id']}")

    expect(page.get_by_role("alert")).to_have_text("Your earlier chat has ended, so this is a new one.")
    button(page, "Send").click()
    expect(lines_of(page)).to_have_text(["A draft", "Hello again."])
    assert len(shop.gateway.entries(fresh["session_id"])) == 2
    expect(button(plain, "Start a new chat")).to_be_visible()
    expect(lines_of(plain)).to_have_count(0)


def test_markdown_is_rendered_and_can_be_copied_but_runs_and_fetches_nothing(shop, expect):
    text = MARKDOWN.replace("SITE", shop.site.url)
    shop.model.will(say(text))
    page = shop.visit(permissions=["clipboard-read", "clipboard-write"])

    send(page, "<b>Stock</b>?")
    button(page, "Copy").click()

    assert page.evaluate("navigator.clipboard.readText()") == text
    answer = page.locator(".answer")
    tags = {"h3": ["Stock"], "strong": ["A1", "重点"], "em": ["low"], "li div": ["one", "two"], "td": ["2*3*4"]}
    assert {tag: answer.locator(tag).all_inner_texts() for tag in tags} == tags
    links = ["https://shop.example/a_b", "https://shop.example/x_y_z", f"{shop.site.url}/pixel.png"]
    assert answer.locator("a").evaluate_all("links => links.map(each => each.href)") == links
    expect(answer).to_contain_text("<script>alert(1)</script>")
    expect(page.get_by_role("log").locator("img, script, b")).to_have_count(0)
    button(page, "Copy code").click()
    assert page.evaluate("navigator.clipboard.readText()") == "x = 1\n  y"


def test_plain_text_stays_as_written_and_earlier_messages_are_loaded(shop, expect):
    session = shop.gateway.create_session(model="helper")
    answers = [*AS_WRITTEN, *(f"Answer {number}" for number in range(10)), "**<b>**\n" * 20_000]
    for text in answers:
        shop.gateway.api(
            "POST",
            f"/v1/conversations/{session['session_id']}/items",
            {"items": [{"role": "user", "content": "Say"}, {"role": "assistant", "content": text}]},
        )
    page = shop.visit(session)

    expect(page.locator(".answer")).to_have_count(20)
    assert distance_from_end(page, ".scroller") < 2
    page.locator(".scroller").evaluate("box => box.scrollTop = -box.scrollHeight")

    expect(page.locator(".answer")).to_have_count(len(answers))
    expect(button(page, "Show earlier messages")).to_be_hidden()
    assert [text.split() for text in page.locator(".answer").all_inner_texts()] == [text.split() for text in answers]
    assert "Ann Lee\n12 High Street\nLondon N1 9GU" in page.locator(".answer").all_inner_texts()
    button(page, "Go to the latest").click()
    assert distance_from_end(page, ".scroller") < 2


def test_files_are_attached_by_button_drop_and_paste(shop, expect):
    shop.model.will(call("file_read", path="pasted.txt"), say("Read."))
    with_limit = shop.gateway.create_session(model="helper")
    shop.gateway.api(
        "POST",
        f"/v1/conversations/{with_limit['session_id']}/items",
        {"items": [{"role": "assistant", "content": "Hi."}]},
    )
    page = shop.visit(with_limit)
    expect(page.locator(".answer")).to_have_text("Hi.")
    files = {"café #1.txt": b"", "photo.png": PNG, "wrong.txt": b"x", "huge.txt": b"x" * 400_000}

    with page.expect_file_chooser() as chooser:
        button(page, "Attach").click()
    kinds = {"txt": "text/plain", "png": "image/png"}
    chooser.value.set_files([{"name": name, "mimeType": kinds[name[-3:]], "buffer": files[name]} for name in files])
    expect(page.get_by_role("alert")).to_contain_text("huge.txt is too large")
    button(page, "Remove wrong.txt").click()
    page.get_by_role("log").evaluate(GIVE_FILES, ["drop", "dropped.txt"])
    page.get_by_label("Message").evaluate(GIVE_FILES, ["paste", "pasted.txt"])
    send(page, "Read these")

    expect(page.locator(".answer").last).to_have_text("Read.")
    assert "Kettles: 3" in shop.model.last.texts[-1]
    assert base64.b64encode(PNG).decode() in str(shop.model.last.texts[-3])
    page.reload()
    expect(page.locator(".asked .chip")).to_have_text(["café #1.txt", "dropped.txt", "pasted.txt"])
    expect(page.locator(".asked img")).to_have_js_property("naturalWidth", 1)


def test_it_works_by_keyboard_on_a_phone_in_the_dark(shop, expect):
    never = threading.Event()
    wide = "| " + " | ".join(["column"] * 20) + " |\n" + "|---" * 20 + "|\n\n" + "x" * 300
    shop.model.will(say("").but(until=never), say(wide).but(finish_reason="length"), say(""))
    asked = len(shop.model.requests)
    page = shop.visit(attributes="autofocus", viewport={"width": 390, "height": 700}, color_scheme="dark")
    expect(page.get_by_label("Message")).to_be_focused()

    for key in ("a", "Shift+Enter", "b", "Enter"):
        page.keyboard.press(key)
    expect(page.get_by_role("region", name="Shop support")).to_match_aria_snapshot("""
        - heading "Shop support"
        - region "Conversation":
          - paragraph: Hello! How can I help?
          - log "Conversation":
            - text: "You:"
            - paragraph: a b
            - text: "Assistant: The assistant is writing"
        - textbox "Message"
        - button "Attach"
        - button "Stop"
    """)
    eventually(lambda: len(shop.model.requests) > asked)
    for key in ("Tab", "Tab", "Enter"):
        page.keyboard.press(key)
    expect(page.get_by_role("log")).to_contain_text("Stopped.")
    expect(page.get_by_label("Message")).to_be_focused()
    assert shop.model.last.texts[-1] == "a\nb"
    send(page, "Wide")
    send(page, "Nothing")

    expect(page.locator(".notice p")).to_have_text(["Stopped.", "This answer was cut short.", "The answer was empty."])
    assert page.locator(".scroller").evaluate("box => box.scrollWidth <= box.clientWidth")
    expect(page.locator(".frame")).to_have_css("background-color", "rgb(23, 26, 33)")
    page.locator("toolway-chat").evaluate("chat => chat.style.setProperty('--toolway-accent', 'rgb(1, 2, 3)')")
    expect(page.locator(".question").first).to_have_css("background-color", "rgb(1, 2, 3)")


def test_a_spent_budget_is_told_in_a_customers_words_and_the_message_is_kept(shop, expect):
    page = shop.visit(shop.gateway.create_session(model="helper", max_tokens=0))

    send(page, "Hello")

    expect(page.get_by_role("alert")).to_have_text("This chat has reached its limit.")
    expect(page.get_by_label("Message")).to_have_value("Hello")
