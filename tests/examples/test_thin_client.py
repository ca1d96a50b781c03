import threading

import pytest

from tests.support.gateways import OwnProcess
from tests.support.model import call, fail, say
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


def test_a_page_with_only_a_token_holds_a_streamed_conversation(checkout, gateway, site, model, new_page):
    from playwright.sync_api import expect

    def send(text):
        page.get_by_label("Message").fill(text)
        page.get_by_role("button", name="Send").click()

    rest = threading.Event()
    model.will(call("calculator", expression="6*7"), say("It is 42.").but(until=rest), say(MARKUP), fail(400, "No."))
    session = gateway.create_session(model="helper", user="ann", max_tokens=50_000)
    url = site.page("/", (checkout / "examples/thin_client/index.html").read_bytes(), content_type="text/html")
    page = new_page(f"{url}#token={session['token']}&gateway={gateway.url}")
    lines = page.get_by_role("log").locator("p")

    send("What is 6*7?")
    expect(lines).to_have_text(["What is 6*7?", "→ calculator", "It"])
    rest.set()
    send("Thanks")
    expect(lines).to_have_text(["What is 6*7?", "→ calculator", "It is 42.", "Thanks", MARKUP])
    assert model.last.texts[-3:] == ["42", "It is 42.", "Thanks"]

    send("More")
    expect(lines.last).to_contain_text("answered 400: No.")
    gateway.api("DELETE", f"/api/sessions/{session['session_id']}")
    send("Hello?")
    expect(lines.last).to_contain_text("The session token is not valid")
    expect(page.get_by_label("Message")).to_have_value("Hello?")
