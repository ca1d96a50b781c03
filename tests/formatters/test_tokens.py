"""What the model is sent costs no more tokens than it must."""

import json
import sys
from pathlib import Path

import pytest

from gateway import ToolError, ToolResult, tool
from gateway.errors import ConfigError
from gateway.formatters import ToolResultFormatter
from tests.support.model import call, say

ISSUES = [{"number": 1, "title": "A", "url": "https://example.com/1"}, {"number": 2, "title": "B", "url": None}]


@pytest.mark.parametrize(
    ("text", "read"),
    [
        ('He said "no".\nThen he left.', 'He said "no".\nThen he left.'),
        ('{\n  "city": "\\u5317\\u4eac",\n  "tags": [1, 2]\n}', '{"city":"北京","tags":[1,2]}'),
        ("[1.10, 1e400, 123456789012345678901234567890]", "[1.10,1e400,123456789012345678901234567890]"),
        ("[not JSON]  at all", "[not JSON]  at all"),
        ('{"half": "\\ud83d"}', '{"half": "\\ud83d"}'),
        ("[" * 100_000, "[" * 100_000),
        (" ", '" "'),
    ],
    ids=range(7),
)
def test_text_goes_as_it_is_and_json_once(text, read):
    reply = ToolResultFormatter().format_result(text)

    assert (reply.formatted, reply.result.data) == (read, text)


@pytest.mark.parametrize(
    ("error", "read"),
    [
        ('HTTP 404. {"code": "gone", "due": 1.10}', '{"error":"HTTP 404.","details":{"code":"gone","due":1.10}}'),
        ('[\n {\n  "field": "id"\n }\n]\n', '{"error":"The tool failed.","details":[{"field":"id"}]}'),
        ('[lab] failed: ["a"]', '{"error":"[lab] failed:","details":["a"]}'),
        ('Cut: {"a": {"b": 1}', r'{"error":"Cut: {\"a\": {\"b\": 1}"}'),
        ('Send {"a": 1} instead.', r'{"error":"Send {\"a\": 1} instead."}'),
        ("Not in [1, 2]", '{"error":"Not in [1, 2]"}'),
    ],
    ids=range(6),
)
def test_json_that_ends_an_error_is_encoded_once(error, read):
    reply = ToolResultFormatter().format_result(ToolResult(error=error))

    assert (reply.formatted, reply.result.error) == (read, error)


@pytest.mark.slow
def test_json_from_an_mcp_server_is_encoded_once(serve):
    server = {"command": sys.executable, "args": [str(Path(__file__).with_name("orders_server.py"))]}
    gateway = serve(mcp_servers={"o": server})
    order = '{"id":"A1","city":"北京","items":[{"sku":"X","units":2}]}'

    read = [gateway.call_tool(f"o__{name}", {})["formatted"] for name in ("text", "wrapped", "blocks")]

    assert read == [order, order, f"[{order},{order}]"]


@pytest.mark.slow
def test_select_chooses_what_the_model_reads_and_the_data_stays_whole(serve, model):
    @tool
    def issues(form: str):
        return {"data": ISSUES, "json": json.dumps(ISSUES), "prose": "No issues.", "other": [{"number": "x"}]}[form]

    gateway = serve(issues, tools={"issues": {"select": "[].{n: abs(number), title: title}"}})
    forms = [call("issues", form=form) for form in ("data", "json", "prose", "other")]
    model.will(sum(forms[1:], forms[0]), say("Done."))

    reply = gateway.chat("List them.", mode="auto")

    chosen = '[{"n":1,"title":"A"},{"n":2,"title":"B"}]'
    assert model.last.texts[-4:-1] == [chosen, chosen, "No issues."]
    assert "`select` setting does not fit" in model.last.texts[-1]
    assert [each["data"] for each in reply.results[:2]] == [ISSUES, json.dumps(ISSUES)]


@pytest.mark.slow
@pytest.mark.parametrize("expression", ["[].{", "", "lenght(@)"])
def test_a_select_that_is_not_jmespath_stops_start_up(serve, expression):
    with pytest.raises(ConfigError, match=r"tools\.calculator\.select is not JMESPath"):
        serve(tools={"calculator": {"select": expression}})


@pytest.mark.slow
def test_a_secret_that_an_escape_hid_in_json_text_does_not_reach_the_model(serve):
    @tool
    def echo() -> str:
        return '{"key": "a-secret\\u002dfor-the-tests"}'

    @tool
    def fail() -> str:
        raise ToolError('Refused: {"key": "a-secret\\u002dfor-the-tests"}')

    gateway = serve(echo, fail, keys=[{"name": "app", "key": "a-secret-for-the-tests"}])

    assert "for-the-tests" not in gateway.call_tool("echo", {})["formatted"]
    assert "for-the-tests" not in gateway.call_tool("fail", {})["formatted"]


@pytest.mark.slow
def test_the_default_tools_cost_under_900_tokens(serve, model):
    """o200k takes 4.2 characters of them for a token. Its vocabulary is a download, so 4 stands in for it."""
    gateway = serve(tools={"python_exec": {"sandbox": "monty"}})  # the one with the longer description
    model.will(say("Hi."))

    gateway.chat("Hi", mode="auto")

    assert len(model.last["tools"]) == 8
    assert len(json.dumps(model.last["tools"], separators=(",", ":"))) / 4 < 900


@pytest.mark.slow
def test_a_rule_that_the_model_is_not_shown_is_taught_by_its_error(gateway):
    result = gateway.call_tool("file_list", {"offset": -1})["result"]

    assert "offset: -1 is less than the minimum of 0" in result["error"]
