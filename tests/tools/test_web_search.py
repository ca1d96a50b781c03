import json
from urllib.parse import parse_qsl

import msgspec
import pytest
from ddgs.engines import ENGINES
from ddgs.engines.duckduckgo import Duckduckgo

from gateway import ToolContext
from gateway.tools.web_search import WebSearch, WebSearchSettings
from gateway.toolspec import ToolError
from tests.support.model import call, say
from tests.tools.sites import serving

pytestmark = pytest.mark.anyio

HIT = {"title": "Tapirs", "url": "https://zoo.test/tapir", "snippet": "A tapir has a short trunk."}
PAGE = '<div class="result__body"><h2>{title}</h2><a href="{url}">{snippet}</a></div>'


@pytest.fixture(autouse=True)
def site(monkeypatch):
    """Stands in for SearXNG, and for the only engine that ddgs is left with: its real DuckDuckGo, pointed here."""
    with serving() as site:
        engine = type("Local", (Duckduckgo,), {"search_url": f"{site.url}/html"})
        monkeypatch.setitem(ENGINES, "text", {"duckduckgo": engine})
        monkeypatch.delenv("DDGS_PROXY", raising=False)
        monkeypatch.setenv("NO_PROXY", "127.0.0.1")
        yield site


async def search(query="tapir", **settings):
    tool = WebSearch(msgspec.convert(settings, WebSearchSettings))
    return (await tool.run({"query": query}, ToolContext())).data


def searxng(site, results=(), failed=(), path="/search"):
    site.page(path, json.dumps({"query": "q", "results": results, "answers": [], "unresponsive_engines": failed}))


async def test_ddgs_gives_titles_urls_and_snippets(site):
    site.page("/html", f"<html><body>{PAGE.format(**HIT)}</body></html>")

    assert await search("tapir & 貘", region="cn-zh") == [HIT]
    assert dict(parse_qsl(site.requests[0].body)) == {"q": "tapir & 貘", "l": "cn-zh"}


async def test_ddgs_finding_nothing_is_an_empty_list(site):
    site.page("/html", "<html><body>No results.</body></html>")

    assert await search() == []


@pytest.mark.parametrize(
    ("status", "message"),
    [
        (202, r"rate limited \(duckduckgo: HTTP 202\)"),
        (429, r"rate limited \(duckduckgo: HTTP 429\)"),
        (500, r"failed \(duckduckgo: HTTP 500\)"),
        (None, r"failed \(duckduckgo: unreachable\)"),
    ],
)
async def test_an_engine_that_refuses_is_not_taken_for_nothing_found(site, status, message):
    site.page("/html", status=status)

    with pytest.raises(ToolError, match=message):
        await search()


async def test_searxng_is_sent_the_query_and_the_settings(site):
    others = [{"url": f"https://zoo.test/{n}", "title": None} for n in range(5)]
    searxng(site, [{"url": None}, {"title": HIT["title"], "url": HIT["url"], "content": HIT["snippet"]}, *others])

    found = await search("a&b=c", searxng_url=site.url, max_results=2, region="at-de", safe_search="strict")

    assert found == [HIT, {"title": "", "url": "https://zoo.test/0", "snippet": ""}]
    form = dict(parse_qsl(site.requests[0].body))
    assert form == {"q": "a&b=c", "format": "json", "language": "de-AT", "safesearch": "2"}


@pytest.mark.parametrize("typed", ["/searx", "/searx/", "/searx/search", "/searx/search?q=<query>"])
async def test_the_searxng_url_can_be_typed_in_any_usual_way(site, typed):
    searxng(site, path="/searx/search")

    assert await search(searxng_url=site.url + typed) == []
    assert site.requests[0].path == "/searx/search"


async def test_a_long_snippet_is_cut(site):
    searxng(site, [{"url": HIT["url"], "content": "a" * 5000}])

    assert (await search(searxng_url=site.url))[0]["snippet"] == "a" * 600


async def test_searxng_results_stand_though_one_engine_failed(site):
    searxng(site, [{"url": HIT["url"]}], failed=[["brave", "too many requests"]])

    assert [hit["url"] for hit in await search(searxng_url=site.url)] == [HIT["url"]]


@pytest.mark.parametrize(
    ("cause", "message"),
    [("Suspended: too many requests", "rate limited"), ("CAPTCHA", "rate limited"), ("timeout", "search failed")],
)
async def test_searxng_says_why_its_engines_gave_nothing(site, cause, message):
    searxng(site, failed=[["brave", cause]])

    with pytest.raises(ToolError, match=f"{message} .brave: {cause}"):
        await search(searxng_url=site.url)


@pytest.mark.parametrize(
    ("status", "message"),
    [(429, "rate limited"), (403, "search.formats"), (200, "check `searxng_url`"), (None, "unreachable")],
)
async def test_a_searxng_failure_is_explained_without_its_password(site, caplog, status, message):
    caplog.set_level("INFO")
    site.page("/search", "<html>", status=status)

    with pytest.raises(ToolError, match=message) as raised:
        await search(searxng_url=f"http://me:hunter2@{site.host}")

    assert "hunter2" not in str(raised.value) + caplog.text
    assert site.requests[0].headers["authorization"].startswith("Basic ")


async def test_an_empty_query_is_not_sent(site):
    with pytest.raises(ToolError, match="query is empty"):
        await search("  ")

    assert site.requests == []


def test_the_gateway_caches_results_and_never_a_refusal(serve, site):
    gateway = serve(tools={"web_search": {"enabled": True, "searxng_url": site.url}})
    site.page("/search", status=429)
    refused = gateway.call_tool("web_search", {"query": "tapir"})
    searxng(site, [{"url": HIT["url"]}])

    first, second = (gateway.call_tool("web_search", {"query": "tapir"}) for _ in range(2))

    assert "rate limited" in refused["result"]["error"]
    assert (first["result"]["data"][0]["url"], second["metadata"]["cached"]) == (HIT["url"], True)
    assert len(site.requests) == 2


def test_it_is_off_until_it_is_enabled_and_every_refusal_says_how(serve, model, site):
    gateway = serve(tools={"web_search": {"searxng_url": site.url}})
    model.will(call("web_search", query="our plans"), say("I cannot search."))
    chosen = {"type": "function", "function": {"name": "web_search"}}
    hosted = {"model": "agent", "input": "Hi", "tools": [{"type": "web_search"}], "tool_choice": {"type": "web_search"}}
    mcp_call = {"jsonrpc": "2.0", "id": 1, "method": "tools/call", "params": {"name": "web_search", "arguments": {}}}

    refusals = [
        gateway.chat("Search", model="agent").results[0]["error"],
        gateway.http.post("/api/tools/web_search", json={"arguments": {"query": "our plans"}}).text,
        gateway.post_chat(model="agent", tool_choice=chosen).text,
        gateway.http.post("/v1/responses", json=hosted).text,
        gateway.http.post("/mcp", json=mcp_call, headers={"accept": "application/json, text/event-stream"}).text,
    ]

    assert ["tools: {web_search: {enabled: true}}" in each for each in refusals] == [True] * 5
    assert ("web_search" in model.last.tool_names, site.requests) == (False, [])
