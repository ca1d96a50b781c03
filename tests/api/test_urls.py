"""Query parameters and ids under /api."""

import re

import pytest

from gateway.specification.document import describe


def test_every_route_refuses_a_parameter_that_it_does_not_take(gateway):
    paths = {path: methods for path, methods in describe()["paths"].items() if path.startswith("/api/")}
    routes = [(method, re.sub(r"{\w+}", "x", path)) for path, methods in paths.items() for method in methods]
    assert len(routes) > 40

    for method, path in routes:
        refused = gateway.http.request(method, path, params={"usr": ""})
        assert (refused.status_code, refused.json()["error"]["param"]) == (400, "usr"), (method, path)


@pytest.mark.parametrize("prefix", ["", "/dashboard"])
@pytest.mark.parametrize(
    ("query", "complaint"),
    [
        ("user=x", "'user' is not a query parameter of this route. It takes tag, tool."),
        ("tool=a&tool=b", "given twice"),
    ],
)
def test_a_filter_that_would_be_lost_deletes_nothing(gateway, prefix, query, complaint):
    gateway.call_tool("calculator", {"expression": "1"})

    refused = gateway.http.delete(f"{prefix}/api/cache?{query}")

    assert (refused.status_code, complaint in refused.json()["error"]["message"]) == (400, True)
    assert gateway.call_tool("calculator", {"expression": "1"})["metadata"]["cached"]


def test_the_providers_routes_pass_over_what_their_clients_add(gateway):
    assert gateway.http.get("/v1/models?api-version=2024-10-21").status_code == 200


@pytest.mark.parametrize("prefix", ["", "/dashboard"])
def test_a_slash_in_an_id_leads_to_no_other_route(gateway, prefix):
    gateway.create_session("s1")

    refused = gateway.http.delete(f"{prefix}/api/sessions/s1%2Ftools%2Fcalculator")

    assert (refused.status_code, refused.json()["error"]["param"]) == (400, "session_id")
    assert gateway.call_tool("calculator", {"expression": "1"}, session="s1")["result"]["success"]
