"""What the pages say, as the server renders them."""

import re

import pytest
from bs4 import BeautifulSoup

from gateway import Tool, ToolResult, tool
from gateway.dashboard import figures
from gateway.dashboard.pages import sessions
from tests.dashboard.pages import Page
from tests.support.background import eventually
from tests.support.gateways import assistant, user
from tests.support.model import call, fail, say

KEYS = [{"name": "ops", "key": "admin-secret-for-tests", "admin": True}, {"name": "web", "key": "web-secret-for-tests"}]


@tool(cache=True)
async def stock(sku: str) -> int:
    """Units in stock."""
    return {"A1": 3}[sku]


def test_each_empty_page_says_what_to_do_next(serve):
    gateway = serve(upstreams=[])
    advice = {
        "": "@tool(cache=True)",
        "/traffic": "playground",
        "/requests": "playground",
        "/audit": "Try a tool",
        "/keys": "first key",
        "/sessions": "X-Session-Id",
        "/approvals": "approval: true",
        "/knowledge": "rag: {enabled: true}",
        "/playground": "LLM_BASE_URL",
    }

    for path, words in advice.items():
        assert words in " ".join(Page(gateway, path).texts(".empty, .quiet")), path


def test_the_cache_and_tools_pages_count_calls(serve):
    gateway = serve(stock)

    for sku in ("A1", "A1", "A1", "Z9"):
        gateway.call_tool("stock", {"sku": sku})

    cache = Page(gateway, period="24h")
    assert [cache.stats[name] for name in ("Hit rate", "Hits", "Misses", "Size")] == ["50%", "2", "2", "1"]
    assert cache.texts("#tool-stock td")[:5] == ["50%", "2", "2", "0", "1"]
    assert max(cache.readings(r"Hit rate ([\d.]+)%")) >= 50
    assert Page(gateway, "/tools").texts("#tool-stock td")[:3] == ["4", "1", "2"]


def test_a_reading_with_no_neighbour_is_drawn_as_a_dot(serve):
    gateway = serve(stock)

    gateway.call_tool("stock", {"sku": "A1"})

    assert Page(gateway).soup.select_one(".plot .dots")["d"].count("M") == 1


def test_traffic_is_that_of_every_server_on_the_ledger_by_key_model_and_upstream(serve, model):
    first, second = (serve(keys=KEYS) for _ in range(2))
    model.will(say("Hi"), say("Hi"), fail(500))

    first.post_chat()
    second.using("web-secret-for-tests").post_chat(model="agent")
    second.using("web-secret-for-tests").post_chat()

    eventually(lambda: Page(first, "/traffic").stats["Requests"] == "3")
    page = Page(first, "/traffic")
    assert [page.stats[name] for name in ("Errors", "Input tokens", "Output tokens")] == ["1", "20", "10"]
    assert (sum(page.readings(r"OK (\d+)")), sum(page.readings(r"Errors (\d+)"))) == (2, 1)
    assert page.texts("tbody th") == ["web", "ops", "test-model", "agent", "main"]
    assert Page(first, "/traffic", by="key", name="web").stats["Requests"] == "2"
    assert Page(first, "/traffic", by="model", name="agent").stats["Input tokens"] == "10"


def test_health_names_what_is_down(serve, model, new_model):
    gone = new_model()
    gone.close()
    upstreams = [{"name": "good", "base_url": model.url}, {"name": "gone", "base_url": gone.url}]
    gateway = serve(upstreams=upstreams, mcp_servers={"absent": {"url": gone.url}})

    eventually(lambda: "waiting" not in Page(gateway, "/traffic").texts(".health .badge"))

    assert Page(gateway, "/traffic").texts(".health li > div") == [
        "good Upstream up",
        "gone Upstream down",
        "SQLite Store up",
        "SQLite Ledger up",
        "absent MCP server down",
    ]


def test_without_redis_traffic_still_shows_and_other_pages_say_why_not(serve, model, own_redis):
    gateway = serve(redis_url=own_redis.url)
    model.will(say("Hi"))
    own_redis.kill()

    gateway.post_chat()

    eventually(lambda: Page(gateway, "/traffic").stats["Requests"] == "1")
    page = Page(gateway, "/traffic")
    assert "only its own share" in page.texts(".stack > .notice")[0]
    assert "Redis Store down" in page.texts(".health li > div")
    assert "Redis is unavailable" in Page(gateway, "/sessions", status=503).texts(".empty h2")[0]


def test_sessions_are_listed_by_activity_and_found_by_name_or_message(gateway, model):
    model.always(say("Hi"))
    gateway.create_session("c", user="Zoë")
    for name, text in (("a", "Where is my KETTLE?"), ("b", "Hello")):
        gateway.chat(text, session=name)

    def found(words):
        return Page(gateway, "/sessions", q=words).texts("a.name")

    assert [found(words) for words in ("", " kettle ", "ZOË", "absent")] == [["b", "a", "c"], ["a"], ["c"], []]


def test_every_session_can_be_reached_through_the_pages(gateway, monkeypatch):
    monkeypatch.setattr(sessions, "_SHOWN", 2)
    monkeypatch.setattr(sessions, "_SCANNED", 3)
    for name in "abcde":
        gateway.create_session(name)

    seen, query = [], ""
    while query is not None:
        soup = BeautifulSoup(gateway.http.get(f"/dashboard/sessions{query}").text, "lxml")
        seen += [each.text for each in soup.select("a.name")]
        query = next((each["href"] for each in soup.select('main a[href^="?"]')), None)

    assert sorted(seen) == list("abcde")


def test_the_timeline_has_messages_calls_timings_and_old_branches(serve, model, monkeypatch):
    gateway = serve(stock)
    model.will(call("stock", sku="A1"), say("Three."), say("Fine."), say("Better."))
    first = [user("In stock?"), assistant("Three.")]
    gateway.chat(first[:1], model="agent", session="s1")
    for text in ("Thanks", "Many thanks"):
        gateway.chat([*first, user(text)], model="agent", session="s1")
    gateway.call_tool("stock", {"sku": "Z9"}, session="s1")

    page = Page(gateway, "/session", key="default", id="s1")

    assert page.texts(".timeline strong")[:4] == ["User", "Assistant", "Tool", "Assistant"]
    assert page.texts(".replaced .text") == ["Thanks", "Fine."]
    worked, failed = page.texts("summary")
    assert re.fullmatch(r'stock { "sku": "A1" } [\d.]+ m?s', worked)
    assert "failed" in failed
    monkeypatch.setattr(sessions, "_TIMELINE", 2)
    assert Page(gateway, "/session", key="default", id="s1", before=3).texts(".timeline strong") == [
        "User",
        "Assistant",
    ]


def test_a_tool_with_an_unusual_schema_still_has_a_form(serve):
    class Odd(Tool):
        name, description = "odd", "Odd."
        parameters = {
            "type": "object",
            "properties": {
                "anything": True,
                "either": {"type": ["string", "integer"]},
                "maybe": {"anyOf": [{"type": "integer"}, {"type": "null"}]},
                'a"b': {"enum": ['<">', 1, None]},
            },
        }

        async def execute(self, **arguments):
            return ToolResult(data=arguments)

    inputs = Page(serve(Odd()), "/tool", name="odd").soup.select('[data-in="arguments"]')

    assert [each["data-field"] for each in inputs] == ["anything", "either", "maybe", 'a"b']
    assert [each["data-type"] for each in inputs] == ["JSON", "JSON", "integer", "JSON"]


def test_a_bad_address_gets_a_page_that_says_so(gateway):
    assert "no tool named 'x'" in Page(gateway, "/tool", status=404, name="x").texts(".empty h2")[0]
    assert "15m, 1h, 24h" in Page(gateway, status=400, period="1y").texts(".empty h2")[0]
    assert Page(gateway, "/session", status=404, key="default", id="x").texts("h1") == ["Not found"]
    assert Page(gateway, "/no/such/page", status=404).texts("h1") == ["Not found"]


@pytest.mark.parametrize(
    ("seconds", "shown"),
    [(None, "–"), (0, "0 ms"), (0.00042, "0.42 ms"), (0.25, "250 ms"), (1.5, "1.5 s"), (90, "1.5 min")],
)
def test_durations_are_short(seconds, shown):
    assert figures.duration(seconds) == shown


def test_invisible_characters_in_arguments_are_spelt_out():
    assert figures.pretty("付\u202etxt.exe") == '"付\\u202etxt.exe"'
