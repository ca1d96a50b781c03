import threading

import pytest

from tests.support.browser import button
from tests.support.gateways import OwnProcess
from tests.support.model import call, say
from tests.tools.sites import serving

KEY = "the-web-servers-own-key"
MARKUP = "<img src=x onerror=alert(1)> 貘"


@pytest.fixture
def site():
    with serving() as site:
        yield site


@pytest.fixture
def gateway(checkout, provider, site):
    variables = provider | {"WEB_KEY": KEY, "PAGE_ORIGIN": site.url}
    started = OwnProcess(checkout, ["--config", "examples/thin_client/toolway.yaml"], variables, KEY)
    yield started
    started.stop()


@pytest.fixture
def visit(checkout, site, new_page):
    url = site.page("/", (checkout / "examples/thin_client/index.html").read_bytes(), content_type="text/html")

    def open_page(gateway, session):
        address = f"{url}#token={session['token']}&gateway={gateway.url}"
        return new_page(address, viewport={"width": 390, "height": 700})

    return open_page


def send(page, text):
    page.get_by_label("Message").fill(text)
    button(page, "Send").click()


def lines_of(page):
    return page.get_by_role("log").locator(".question, .step .title, .answer")


@pytest.mark.slow
def test_a_page_with_only_a_token_holds_a_streamed_conversation(gateway, model, visit, expect):
    rest = threading.Event()
    model.will(call("calculator", expression="6*7"), say("It is 42.").but(until=rest), say(MARKUP), say("Hello, Bob."))
    ann, bob = (gateway.create_session(f"café ?#{name}", model="helper", user=name) for name in ("ann", "bob"))
    page = visit(gateway, ann)
    lines = lines_of(page)

    send(page, "What is 6*7?")
    expect(lines).to_have_text(["What is 6*7?", "Calculator", "It"])
    rest.set()
    send(page, "Thanks")
    expect(lines).to_have_text(["What is 6*7?", "Calculator", "It is 42.", "Thanks", MARKUP])
    assert model.last.texts[-3:] == ["42", "It is 42.", "Thanks"]

    page.goto(page.url.replace(ann["token"], bob["token"]))
    expect(lines).to_have_count(0)
    send(page, "I am Bob")
    expect(lines).to_have_text(["I am Bob", "Hello, Bob."])
    assert "Thanks" not in model.last.texts
    page.goto(page.url.replace(bob["token"], "tws_cut"))
    expect(page.get_by_role("alert")).to_contain_text("This chat has ended.")


@pytest.mark.slow
def test_a_first_visit_during_a_restart_waits_and_an_answer_outlives_a_crash(spawn, site, model, visit, expect):
    never = threading.Event()
    model.will(say("Perhaps 41").but(until=never), say("Surely 42").but(until=never))
    config = {"cors_origins": [site.url], "agents": {"helper": {}}}
    gateway = spawn(**config)
    session = gateway.create_session(model="helper")
    page = visit(gateway, session)
    send(page, "6*7?")
    expect(lines_of(page)).to_have_text(["6*7?", "Perhaps"])

    gateway.kill()
    expect(page.get_by_role("status")).to_have_text("Connection lost. Reconnecting…")
    newcomer = visit(gateway, session)
    expect(newcomer.get_by_text("Connecting…")).to_be_visible()
    page.reload()  # the browser has kept the scripts
    expect(page.get_by_role("status")).to_have_text("Connection lost. Reconnecting…")
    spawn("--port", gateway.url.rpartition(":")[2], **config)

    for each in (page, newcomer):
        expect(lines_of(each)).to_have_text(["6*7?", "Surely"])
        expect(each.get_by_role("status")).to_be_empty()
    button(newcomer, "Stop").click()
    expect(page.get_by_role("log")).to_contain_text("Stopped.")
