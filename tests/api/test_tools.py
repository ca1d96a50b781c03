"""Calling a tool directly, and the cache behind it."""

import datetime
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import pydantic
import pytest

from gateway import Tool, ToolResult, tool


class Echo(Tool):
    name = "echo"
    description = "Say it back."
    parameters = {
        "type": "object",
        "properties": {
            "count": {"type": "integer"},
            "price": {"type": "number"},
            "code": {"type": "string"},
            "urgent": {"type": "boolean"},
            "sizes": {"type": "array", "items": {"type": "integer"}},
        },
        "additionalProperties": False,
    }

    async def execute(self, **arguments):
        return ToolResult(success=True, content=arguments)


def counting_tool(**options):
    runs = []

    @tool(**options)
    async def stock(sku: str) -> int:
        runs.append(sku)
        return len(runs)

    return stock


def test_tools_are_listed_with_their_schemas(serve):
    listed = serve(Echo()).api("GET", "/api/tools")["tools"]

    assert {"name": "echo", "description": "Say it back.", "parameters": Echo.parameters} in listed
    assert {"calculator", "current_time"} <= {each["name"] for each in listed}


def test_arguments_are_converted_only_where_nothing_is_lost(serve):
    gateway = serve(Echo())
    given = {"count": "6", "price": "1.5", "code": 42, "urgent": "true", "sizes": '["1", 2]'}

    assert gateway.call_tool("echo", given)["result"]["data"] == {
        "count": 6,
        "price": 1.5,
        "code": "42",
        "urgent": True,
        "sizes": [1, 2],
    }
    assert gateway.call_tool("echo", {"count": None, "code": "007"})["result"]["data"] == {"code": "007"}
    for lossy in ({"count": "6.5"}, {"count": True}, {"price": "0.10000000000000000001"}, {"urgent": 1}, {"code": 1.5}):
        assert next(iter(lossy)) in gateway.call_tool("echo", lossy)["result"]["error"]


def test_a_function_gets_its_annotated_types(serve):
    @tool()
    def weekday(day: datetime.date, offset: int = 0) -> str:
        return (day + datetime.timedelta(offset)).strftime("%A")

    assert serve(weekday).call_tool("weekday", {"day": "2026-01-01", "offset": "1"})["result"]["data"] == "Friday"


def test_a_failing_tool_answers_200_and_a_missing_or_forbidden_one_does_not(gateway):
    def status(name, **headers):
        return gateway.http.post(
            f"/api/tools/{name}", json={"arguments": {"expression": "1/0"}}, headers=headers
        ).status_code

    assert not gateway.call_tool("calculator", {"expression": "1/0"})["result"]["success"]
    assert (status("nonesuch"), status("calculator", **{"X-Tools": "current_time"})) == (404, 403)


def test_the_format_header_is_honoured(serve):
    ran = serve(Echo()).call_tool("echo", {"code": "<b>"}, headers={"X-Output-Format": "html"})

    assert ran["metadata"]["format"] == "html"
    assert "&lt;b&gt;" in ran["formatted"]


def test_our_credentials_are_taken_out_of_a_result(serve):
    assert serve(Echo()).call_tool("echo", {"code": "it is upstream-secret"})["result"]["data"] == {
        "code": "it is [redacted]"
    }


@pytest.mark.parametrize(("options", "runs"), [({}, 2), ({"cache": True}, 1)])
def test_a_tool_is_cached_only_if_it_says_so(serve, options, runs):
    gateway = serve(counting_tool(**options))

    gateway.call_tool("stock", {"sku": "A1"})
    again = gateway.call_tool("stock", {"sku": "A1"})

    assert (again["result"]["data"], again["metadata"]["cached"]) == (runs, runs == 1)


def test_identical_calls_at_once_run_once(serve):
    gateway = serve(counting_tool(cache=True))

    with ThreadPoolExecutor(8) as pool:
        answers = pool.map(lambda _: gateway.call_tool("stock", {"sku": "A1"})["result"]["data"], range(16))

    assert set(answers) == {1}


def test_the_cache_can_be_read_tuned_and_cleared(serve):
    gateway = serve(counting_tool(cache=True))
    for sku in ("A1", "A1", "B2"):
        gateway.call_tool("stock", {"sku": sku})

    stats = gateway.api("GET", "/api/cache")
    assert (stats["hits"], stats["misses"], stats["size"], stats["tools"]["stock"]["hits"]) == (1, 2, 2, 1)
    tuned = gateway.api("PATCH", "/api/cache", {"max_size": 1, "ttl": 60})
    assert (tuned["size"], tuned["evictions"], tuned["ttl"]) == (1, 1, 60)
    assert gateway.http.patch("/api/cache", json={"ttl": -1}).json()["error"]["param"] == "ttl"
    assert gateway.api("DELETE", "/api/cache")["size"] == 0


def test_a_function_may_take_a_pydantic_model_and_a_path(serve):
    class Line(pydantic.BaseModel):
        units: pydantic.PositiveInt

    class Order(pydantic.BaseModel):
        lines: list[Line]

    @tool()
    def place(order: Order, receipt: Path) -> list:
        return [order.lines[0].units, receipt.suffix]

    def place_units(units):
        return gateway.call_tool("place", {"order": {"lines": [{"units": units}]}, "receipt": "a.pdf"})["result"]

    gateway = serve(place)

    assert place_units("2")["data"] == [2, ".pdf"]
    assert "order.lines.0.units" in place_units(0)["error"]
