"""The Cache page says why calls missed, and what to do about it."""

import pytest
import yaml

from gateway import ToolContext, tool
from tests.dashboard.pages import Page
from tests.support.background import eventually
from tests.support.browser import button
from tests.support.gateways import assistant, system, user
from tests.support.model import say

pytestmark = pytest.mark.slow


@tool(cache=True)
def price(sku: str) -> str:
    return f"<b>{sku}</b> costs 5"


@tool(cache=True, cache_scope="caller")
def basket(ctx: ToolContext) -> str:
    return f"The basket of {ctx.user}"


@tool(cache=True, cache_ttl=0.001)
def rate() -> float:
    return 1.1


@tool(side_effects=False)
def countries() -> list[str]:
    return ["FR", "JP"]


@tool(side_effects=True, invalidates=[])
def ring() -> str:
    return "rung"


@pytest.fixture(params=["memory", "redis"])
def settings(request):
    return {"redis_url": request.getfixturevalue("redis_url")} if request.param == "redis" else {}


def test_advice_follows_the_traffic_and_can_be_pasted(serve, settings):
    draws = iter(range(100))
    lottery = tool(name="lottery", side_effects=False)(lambda: next(draws) // 5)
    tools = (price, basket, rate, countries, ring, lottery)
    gateway = serve(*tools, **settings)
    for name in "abcdefgh":
        gateway.call_tool("price", {"sku": "A1"}, headers={"x-user-id": name})
        gateway.call_tool("basket", headers={"x-user-id": name})
        eventually(lambda: not gateway.call_tool("rate")["metadata"]["cached"])
        for each in "countries", "ring", "lottery":
            gateway.call_tool(each)

    page = Page(gateway)

    assert page.texts("#misses-price td") == ["caller", "1", "7", "0", "0", "0"]
    assert page.texts("#misses-rate td") == ["caller", "1", "0", "7", "0", "0"]
    advised = {}
    for snippet in page.soup.select("#advice pre"):
        advised |= yaml.safe_load(snippet.text)["tools"]
    assert advised == {"price": {"cache_scope": "key"}, "rate": {"cache_ttl": 60}, "countries": {"cache": True}}
    assert not Page(serve(*tools, tools=advised, **settings)).texts("#advice pre")


def test_it_says_where_an_agents_prompt_first_differs(serve, model, settings):
    gateway = serve(
        agents={name: {"system_prompt": "Be brief."} for name in ("clock", "steady", "forgetful")}, **settings
    )
    model.always(say("Hi"))
    history = [user("Hello")]
    for minute in range(4):
        gateway.chat([system(f"It is 10:0{minute}."), user("Hello")], model="clock")
        gateway.chat(history, model="steady")
        gateway.chat([user("Hello"), assistant(f"Summary {minute}"), user("Go on")], model="forgetful")
        history += [assistant("Hi"), user(f"And {minute}?")]

    page = Page(gateway)

    assert "The system message changes on every request, mostly at line" in page.texts("#agent-clock p")[0]
    assert "Each prompt begins as an earlier one did" in page.texts("#agent-steady p")[0]
    assert "Earlier messages change on every request" in page.texts("#agent-forgetful p")[0]
    assert gateway.api("GET", "/api/cache")["tools"] == {}


def test_an_operator_opens_a_tools_entries_and_ends_one(serve, new_page, expect):
    gateway = serve(price)
    for sku in "A1", "B2":
        gateway.call_tool("price", {"sku": sku})
    page = new_page(f"{gateway.url}/dashboard")

    page.get_by_role("link", name="2 entries of price").click()
    button(page.locator("#entries section", has_text="<b>A1</b>"), "End").click()

    expect(page.locator("#entries section")).to_have_count(1)
    assert [gateway.call_tool("price", {"sku": sku})["metadata"]["cached"] for sku in ("A1", "B2")] == [False, True]
