import json
import subprocess
from urllib.parse import urljoin

import httpx
import pytest
from bs4 import BeautifulSoup
from starlette.applications import Starlette
from starlette.routing import Mount

from gateway.specification.document import describe
from tests.support import needs
from tests.support.gateways import clean_environment
from tests.support.model import call, say

pytestmark = pytest.mark.slow


@pytest.fixture
def page(serve):
    response = serve(keys=[{"name": "ops", "key": "ops-secret-for-tests"}]).using(None).http.get("/docs")
    assert response.headers["content-type"] == "text/html; charset=utf-8"
    return BeautifulSoup(response.text, "lxml")


def test_the_page_needs_no_key_and_shows_every_route_and_field(page):
    for path, operations in describe()["paths"].items():
        for method, operation in operations.items():
            assert page.find(id=operation["operationId"]).h3.text.split()[:2] == [method.upper(), path]
    for name, schema in describe()["components"]["schemas"].items():
        assert [each.text for each in page.find(id=name).select("dt code")] == list(schema.get("properties", ()))
    chat = page.find(id="create_chat_completion").text
    assert all(word in chat for word in ("X-Session-Id", "GatewayOptions", "EventChunk", "1234 * 5678"))


def test_every_link_leads_to_a_part_of_the_page_the_document_or_the_dashboard(page):
    ids = [each["id"] for each in page.select("[id]")]

    assert len(set(ids)) == len(ids)
    assert {each["href"] for each in page.select("a")} - {f"#{each}" for each in ids} == {
        "#",
        "openapi.json",
        "dashboard",
    }


@pytest.mark.parametrize("path", ["/docs", "/docs/"])
def test_under_a_prefix_the_page_finds_the_document_and_the_document_the_routes(gateway, path):
    host = httpx.ASGITransport(Starlette(routes=[Mount("/ai", gateway.kit.app)]))

    async def follow():
        async with httpx.AsyncClient(transport=host, base_url="http://localhost") as client:
            link = BeautifulSoup((await client.get(f"/ai{path}")).text, "lxml").select_one("a.download")["href"]
            [server] = (await client.get(urljoin(f"/ai{path}", link))).json()["servers"]
            return server["url"], (await client.get(f"{server['url']}/health")).json()

    assert gateway.run(follow()) == ("/ai", {"status": "ok"})


@pytest.mark.parametrize("path", ["/docs", "/docs/"])
def test_under_a_prefix_the_page_and_the_dashboard_link_to_each_other(gateway, path):
    host = httpx.ASGITransport(Starlette(routes=[Mount("/ai", gateway.kit.app)]))

    async def follow(url, text):
        async with httpx.AsyncClient(transport=host, base_url="http://localhost") as client:
            links = BeautifulSoup((await client.get(url)).text, "lxml").select("a")
        return urljoin(url, next(link["href"] for link in links if link.text.strip() == text))

    assert gateway.run(follow(f"/ai{path}", "Dashboard")) == "/ai/dashboard"
    assert gateway.run(follow("/ai/dashboard", "API docs")) == "/ai/docs"


def test_the_example_of_a_session_says_that_it_pins_the_model(page):
    example = page.find(id="create_session").pre

    assert '"model": "agent"' in example.text
    assert "pins the session to the model agent" in example.find_previous("p").text


@pytest.mark.parametrize("width", [1280, 375])
def test_a_browser_loads_nothing_but_the_page_and_need_not_scroll_sideways(gateway, chromium, width):
    requests, messages = [], []
    with chromium.new_page(viewport={"width": width, "height": 800}) as page:
        page.on("request", lambda request: requests.append(request.url))
        page.on("console", lambda message: messages.append(message.text))

        page.goto(f"{gateway.url}/docs")
        page.locator("#create_chat_completion").get_by_role("link", name="GatewayOptions").click()

        assert 0 <= page.locator("#GatewayOptions").bounding_box()["y"] < 100
        assert page.evaluate("document.documentElement.scrollWidth") <= width
    assert (requests, messages) == ([f"{gateway.url}/docs"], [])


def only_fields_of(shown, actual):
    if isinstance(shown, dict):
        return {name: only_fields_of(value, actual[name]) for name, value in shown.items()}
    if isinstance(shown, list):
        return [only_fields_of(*pair) for pair in zip(shown, actual, strict=True)]
    return actual


def test_the_pages_example_of_a_turn_gives_the_reply_that_it_shows(gateway, model):
    needs.program("curl")
    model.will(call("calculator", expression="6*7"), say("It is 42."))
    page = BeautifulSoup(gateway.http.get("/docs").text, "lxml")
    commands = [each.text.replace("http://127.0.0.1:8000", gateway.url) for each in page.select("code.language-sh")]
    shown = json.loads(page.select_one("code.language-json").text)

    session, reply, tape = (
        json.loads(subprocess.check_output(["sh", "-c", command], env=clean_environment())) for command in commands
    )

    assert session["allowed_tools"] == ["calculator"]
    assert only_fields_of(shown, reply) == shown
    assert [entry["message"]["role"] for entry in tape["entries"]] == ["user", "assistant", "tool", "assistant"]
