import itertools
from typing import Literal

import pytest

from gateway import Plugin, Tool, tool
from tests.support.apis import every_api, in_chat
from tests.support.gateways import function
from tests.support.model import call, say

api = every_api()

VERBS = "create delete list update archive export import approve search merge".split()  # noqa: SIM905
THINGS = "invoice customer ticket order shipment contract employee project payment warehouse".split()  # noqa: SIM905
SYSTEMS = ["crm", "erp", "desk", "shop", "hr"]
PAIR = ["search_tools", "call_tool"]


class Action(Tool):
    parameters = {"type": "object", "properties": {"id": {"type": "string"}}}

    def __init__(self, name, description):
        self.name, self.description = name, description

    async def execute(self, **_):
        return f"{self.name} ran."


@pytest.fixture
def many():
    """500 tools."""
    return [
        Action(f"{system}_{verb}_{thing}", f"{verb.title()} the {thing} in the {system} system.")
        for system, verb, thing in itertools.product(SYSTEMS, VERBS, THINGS)
    ]


def search(query):
    return call("search_tools", query=query)


def through(name, arguments):
    return call("call_tool", {"name": name, "arguments": arguments})


def found(text):
    return [line[2:].partition(":")[0] for line in text.splitlines()[1:]]


def test_among_500_tools_the_model_searches_and_then_calls(serve, model, many, streamed):
    model.will(search("archive invoices in the ERP"), through("erp_archive_invoice", {"id": "7"}), say("Archived."))

    reply = serve(*many).chat("Archive invoice 7", mode="auto", stream=streamed)

    first, second, third = model.requests
    assert (first.tool_names, len(first.raw) < 2000) == (PAIR, True)
    assert first["tools"] == second["tools"] == third["tools"]
    assert len(found(second.texts[-1])) == 8
    assert second.texts[-1].splitlines()[1] == (
        "- erp_archive_invoice: Archive the invoice in the erp system. "
        'Arguments: {"type":"object","properties":{"id":{"type":"string"}}}'
    )
    assert third["messages"][-2]["tool_calls"][0]["function"]["name"] == "call_tool"
    assert reply.results[1]["data"] == "erp_archive_invoice ran."


@pytest.mark.parametrize(
    "way",
    [through("hr_list_order", {"id": "7"}), through("hr_list_order", '{"id": "7"}'), call("hr_list_order", id="7")],
    ids=["object", "text", "directly"],
)
def test_hooks_and_the_tape_see_the_real_call(serve, model, many, way):
    seen = []

    class Watcher(Plugin):
        def before_call(self, call):
            seen.append((call.name, call.arguments))

    gateway = serve(*many, Watcher())
    model.will(way, say("Done."))

    gateway.chat("Go", mode="auto", session="s1")

    taped = [(each["call"]["tool_name"], each["call"]["arguments"]) for each in gateway.entries("s1") if "call" in each]
    assert seen == taped == [("hr_list_order", {"id": "7"})]


@pytest.mark.parametrize(
    ("bad", "problem"),
    [
        (through("nothing", {}), "Unknown tool 'nothing'"),
        (through("hr_list_order", {"id": []}), "Invalid arguments for hr_list_order"),
        (through("hr_list_order", "{"), "not valid JSON"),
        (through("mine", {}), "Call 'mine' directly"),
        (through(7, None), "Invalid arguments for call_tool"),
        (call("call_tool", {"name": "hr_list_order", "id": "7"}), "Invalid arguments for call_tool"),
    ],
)
@in_chat
def test_a_bad_call_through_call_tool_is_explained(serve, model, many, bad, problem):
    model.will(bad, say("Sorry."))

    reply = serve(*many[-100:]).chat("Go", mode="auto", tools=[function("mine")])

    assert problem in reply.results[0]["error"]


def test_a_tool_that_is_named_call_tool_keeps_its_name(serve, model, many):
    model.will(call("call_tool_", {"name": "call_tool", "arguments": {}}), say("Done."))

    reply = serve(*many, Action("call_tool", "Ring a toolmaker.")).chat("Go", mode="auto")

    assert model.last.tool_names == ["search_tools", "call_tool_"]
    assert reply.results[0]["data"] == "call_tool ran."


def test_the_model_is_told_what_there_is_to_search_for(serve, model, many):
    model.will(say("Hello."))

    serve(*many).chat("Hi", allow=["crm_*", "erp_*", "calculator"])

    assert "201 tools" in (description := model.last["tools"][0]["function"]["description"])
    assert description.endswith("crm (100), erp (100), calculator.")


@pytest.mark.parametrize(
    ("query", "first"),
    [
        ("hr_merge_ticket", "hr_merge_ticket"),
        ("Weather forecasts", "getWeatherForecast"),
        ("天气", "tianqi"),
        ("погода", "pogoda"),
        ("météo", "meteo"),
        ("saving queries", "saved"),
        ("repos", "clone"),
        ("youtube", "findYouTubeClip"),
        ("in Fahrenheit", "reading"),
        ("postcode", "reading"),
    ],
)
def test_the_best_match_comes_first(serve, model, many, query, first):
    more = {
        "getWeatherForecast": "",
        "tianqi": "查询城市天气",
        "pogoda": "Погода в городе",
        "decoy": "Догоп m t o é",
        "meteo": "La météo",
        "saved": "Run a saved query",
        "clone": "Copy a repository",
        "findYouTubeClip": "",
    }

    @tool
    def reading(postcode: str, unit: Literal["celsius", "fahrenheit"]) -> int:
        return 20

    model.will(search(query), say("Found."))

    serve(*many, reading, *itertools.starmap(Action, more.items())).chat("Go", mode="auto")

    assert found(model.last.texts[-1])[0] == first
    assert "decoy" not in found(model.last.texts[-1])


@pytest.mark.parametrize("query", ["zebra", "", "(*"])
def test_a_search_that_finds_nothing_says_so(serve, model, many, query):
    model.will(search(query), say("There is none."))

    serve(*many).chat("Go", mode="auto")

    assert (model.last.texts[-1], model.last.tool_names) == ("No tool matches. Try other words.", PAIR)


def test_only_permitted_tools_are_found(serve, model, many):
    gateway = serve(*many, keys=[{"name": "web", "key": "web-secret-for-tests", "tools": ["crm_*", "erp_*"]}])
    gateway.create_session("s1")
    gateway.disallow("crm_delete_employee", session="s1")
    model.will(search("hr_delete_employee crm_delete_employee"), through("hr_delete_employee", {}), say("I may not."))

    reply = gateway.chat("Go", mode="auto", session="s1")

    shown = found(reply.results[0]["data"])
    assert "erp_delete_employee" in shown
    assert not [name for name in shown if name.startswith("hr_") or name == "crm_delete_employee"]
    assert "not permitted" in reply.results[1]["error"]


@pytest.mark.parametrize(("limit", "shown"), [(10, 10), (9, 2)])
def test_it_is_the_permitted_tools_that_count_towards_the_limit(serve, model, many, limit, shown):
    model.will(say("Hello."))

    serve(*many, limits={"tools_shown": limit}).chat("Hi", allow=["crm_list_*"])

    assert len(model.last.tool_names) == shown
    assert ("search_tools" in model.last.tool_names) is (shown == 2)


@in_chat
@pytest.mark.parametrize("count", [124, 125, 126])
def test_the_clients_own_tools_stay_and_the_request_stays_legal(serve, model, many, count):
    theirs = [function(f"mine_{n}") for n in range(count)]
    model.will(search("invoice"), say("Done."))

    serve(*many).chat("Go", mode="auto", tools=theirs)

    assert model.last["tools"][:count] == theirs
    assert model.last.tool_names[count:] == PAIR
    assert len(model.last["tools"]) <= 128


def test_a_later_turn_has_the_same_tools(serve, model, many):
    gateway = serve(*many)
    model.will(search("shop export order"), through("shop_export_order", {}), say("Done."), say("Hello."))

    gateway.chat("Export it", mode="auto", session="s1")
    gateway.chat("And again", mode="auto", session="s1")

    assert model.last["tools"] == model.requests[0]["tools"]


def test_tools_are_in_the_same_order_whichever_source_came_first(serve, model):
    tools = [Action("git__log", ""), Action("shop__buy", "")]
    model.always(say("Hello."))

    for order in (tools, tools[::-1]):
        serve(*order).chat("Hi", mode="auto")

    assert model.requests[0]["tools"] == model.requests[1]["tools"]


def test_a_tool_that_tool_choice_names_needs_no_search(serve, model, many):
    model.will(call("hr_list_project"), say("Done."))

    serve(*many).chat("Go", mode="auto", tool_choice={"type": "function", "function": {"name": "hr_list_project"}})

    assert model.requests[0].tool_names == ["hr_list_project", *PAIR]
