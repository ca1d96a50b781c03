import sys

import msgspec
import pytest

from gateway import Config
from gateway.cli.probes import findings

HOW = 'data_analysis needs the data extra. Run `pip install ".[data]"` in your clone of Toolway.'


@pytest.fixture(autouse=True)
def without_the_extra(monkeypatch):
    monkeypatch.setitem(sys.modules, "duckdb", None)


def test_the_gateway_starts_without_the_tool_and_a_call_says_how_to_get_it(serve):
    gateway = serve(tools={"data_analysis": {"max_rows": 10}})

    listed = [each["name"] for each in gateway.api("GET", "/api/tools")["tools"]]
    refusal = gateway.http.post("/api/tools/data_analysis", json={"arguments": {"path": "a.csv"}})

    assert "calculator" in listed
    assert "data_analysis" not in listed
    assert refusal.status_code == 404
    assert refusal.json()["error"]["message"].endswith(HOW)


@pytest.mark.anyio
@pytest.mark.parametrize(
    ("settings", "expected"),
    [
        ({}, {"Data analysis": True}),
        ({"tools": {"data_analysis": {"enabled": True}}}, {"Data analysis": False}),
        ({"tools": {"data_analysis": {"enabled": False}}}, {}),
        ({"agents": {"analyst": {"tools": ["data_analysis"]}}}, {"Data analysis": True, "Agent analyst": False}),
    ],
)
async def test_check_says_how_to_get_it_and_fails_where_it_is_asked_for(tmp_path, settings, expected):
    config = msgspec.convert({"data_dir": tmp_path, **settings}, Config)

    said = {each.subject: each.ok async for each in findings(config, None) if each.advice == HOW}

    assert said == expected
