"""A provider's hosted tools, served by the gateway's own for a model that has none."""

import json
import sys

import pytest

from tests.support.model import call, say
from tests.support.wire import own_function, post_response, respond, send_message
from tests.tools.mcp import lab
from tests.tools.sites import serving

INTERPRETER = {"type": "code_interpreter", "container": {"type": "auto"}}
PYTHON = {"python_exec": {"enabled": True}}
KEY = {"name": "web", "key": "web-secret-for-tests"}


def offered(request):
    return set(request.tool_names) - {"read_result"}


@pytest.mark.slow
def test_code_interpreter_works_on_a_plain_model(serve, model, streamed):
    """With no keys and no `apis`, a request is usually tried at the provider's own route, which would drop the tool."""
    gateway = serve(tools=PYTHON)
    model.will(call("python_exec", code="print(6 * 7)"), say("It is 42."))

    response = respond(gateway, model="test-model", tools=[INTERPRETER], stream=streamed)

    assert (response.text, "42" in response["output"][0]["output"]) == ("It is 42.", True)
    assert (model.last.path, offered(model.last)) == ("/v1/chat/completions", {"python_exec"})
    assert response["gateway"]["ignored"] == []


def test_web_search_is_served_in_both_apis_and_brings_no_other_tool(serve, model):
    with serving() as site:
        site.page(
            "/search", json.dumps({"results": [{"title": "Tapirs", "url": "https://zoo.test", "content": "Trunk."}]})
        )
        gateway = serve(tools={"web_search": {"enabled": True, "searxng_url": site.url}})
        model.will(*[call("web_search", query="tapir") + call("calculator", expression="1"), say("A trunk.")] * 2)

        response = respond(
            gateway,
            model="test-model",
            tools=[{"type": "web_search_preview", "search_context_size": "low"}, own_function("locate")],
            tool_choice={"type": "web_search_preview"},
        )
        message = send_message(
            gateway, model="test-model", tools=[{"type": "web_search_20250305", "name": "web_search"}]
        )

    for reply in (response, message):
        searched, other = (each["result"] for each in reply["gateway"]["tool_results"])
        assert ("Trunk." in json.dumps(searched), "not permitted" in other["error"]) == (True, True)
    assert (offered(model.requests[0]), offered(model.last)) == ({"web_search", "locate"}, {"web_search"})
    assert model.requests[0]["tool_choice"]["function"]["name"] == "web_search"
    assert response["gateway"]["ignored"] == ["tools[0].search_context_size"]


@pytest.mark.parametrize(
    ("key", "fields"),
    [({"tools": ["calculator"]}, {}), ({}, {"gateway": {"mode": "standard"}})],
    ids=["not permitted", "standard mode is asked for"],
)
def test_one_that_cannot_be_served_is_named_and_cannot_be_forced(serve, model, key, fields):
    gateway = serve(keys=[KEY | key], tools={"web_search": {"enabled": True}})
    model.will(say("I cannot look."))
    fields = fields | {"model": "test-model", "tools": [{"type": "web_search"}]}

    response = respond(gateway, **fields)
    forced = post_response(gateway, tool_choice={"type": "web_search"}, **fields)

    assert (response["gateway"]["ignored"], model.last.tool_names) == (["web_search"], [])
    assert (forced.status_code, forced.json()["error"]["param"]) == (400, "tool_choice")


@pytest.mark.parametrize("api", ["responses"])
def test_a_provider_that_has_the_api_runs_its_own(serve, model):
    model.checks_other_apis = False
    model.will(say("Found."))

    respond(serve(keys=[KEY]), model="test-model", tools=[{"type": "web_search"}])

    assert model.last["tools"] == [{"type": "web_search"}]


@pytest.mark.slow
def test_mcp_is_the_configured_server_of_that_label_and_never_the_clients_url(serve, model):
    gateway = serve(mcp_servers={"lab": {"command": sys.executable, "args": [lab.__file__]}})
    model.will(call("lab__echo", n=1), say("Done."), call("lab__echo", n=2))

    with serving() as site:
        known = {"type": "mcp", "server_label": "lab", "server_url": site.url, "authorization": "private"}
        tools = [known | {"allowed_tools": ["echo"], "require_approval": "never"}, known | {"server_label": "absent"}]
        response = respond(gateway, model="test-model", tools=tools)
        asking = post_response(gateway, model="test-model", tools=[known | {"require_approval": "always"}])

    assert (response["output"][0]["server_label"], response["output"][0]["status"]) == ("lab", "completed")
    assert (offered(model.requests[0]), site.requests, "private" in json.dumps(response)) == ({"lab__echo"}, [], False)
    assert {"tools[0].server_url", "mcp:absent"} <= set(response["gateway"]["ignored"])
    assert [(item["type"], item["server_label"]) for item in asking.json()["output"]] == [
        ("mcp_approval_request", "lab")
    ]
