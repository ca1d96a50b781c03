"""Neither a large result nor a costly schema keeps the event loop busy."""

import sqlite3
from concurrent.futures import ThreadPoolExecutor
from dataclasses import dataclass

import psutil
import pytest

from gateway import Plugin, Tool, ToolResultFormatter, tool
from gateway.executor import arguments
from gateway.executor.arguments import Schema
from tests.support.background import eventually
from tests.support.work import lines_on_the_loop

pytestmark = pytest.mark.slow


@dataclass
class Table:
    rows: list


def table(count):
    return [{"id": number, "name": f"*row* {number}"} for number in range(count)]


@tool(side_effects=False)
async def rows(count: int, wrapped: bool = False):
    return Table(ROWS[:count]) if wrapped else ROWS[:count]


ROWS = table(50_000)


@pytest.mark.parametrize("output_format", ["json", "markdown", "text", "html"])
def test_the_loop_does_no_more_for_many_rows_than_for_a_few(serve, output_format):
    gateway = serve(rows, Plugin())
    replies = []

    def ask(count, **more):
        replies.append(gateway.call_tool("rows", {"count": count, **more}, headers={"x-output-format": output_format}))

    ask(1)
    few, many = (lines_on_the_loop(gateway, lambda count=count: ask(count)) for count in (20, 50_000))

    assert many < 2 * few
    assert replies[-1]["result"]["data"] == ROWS
    shown = replies[-1]["formatted"].partition("\n\n[Cut at")[0]
    assert len(shown) > 30_000
    assert ToolResultFormatter().format_result(ROWS, output_format).formatted.startswith(shown)


def test_nor_for_rows_inside_an_object(serve):
    gateway = serve(rows)

    def cost(count):
        return lines_on_the_loop(gateway, lambda: gateway.call_tool("rows", {"count": count, "wrapped": True}))

    assert cost(20) * 2 > cost(20_000)


def test_a_cursor_is_read_on_the_thread_that_opened_it(serve):
    @tool
    async def numbers():
        query = "WITH RECURSIVE n(i) AS (SELECT 1 UNION ALL SELECT i + 1 FROM n WHERE i < 2000) SELECT i FROM n"
        return sqlite3.connect(":memory:").execute(query)

    assert serve(numbers).call_tool("numbers")["result"]["data"] == [[number] for number in range(1, 2001)]


def doubling(keyword, levels):
    steps = {f"d{n}": {keyword: [{"$ref": f"#/$defs/d{n + 1}"}] * 2} for n in range(levels)}
    return {"properties": {"x": {"$ref": "#/$defs/d0"}}, "$defs": steps | {f"d{levels}": {"type": "integer"}}}


def nested(levels):
    return [nested(levels - 1)] if levels else "x"


def of_x(schema):
    return {"properties": {"x": schema}}


TWO_WAYS = {"anyOf": [{"type": "array", "items": {"$ref": "#/properties/x"}, "minItems": n} for n in (0, 1)]}
LOOKS_AHEAD = of_x({"type": "array", "items": {"type": "string", "pattern": "(?=.*x)a"}})
COSTLY = {
    "allOf": (doubling("allOf", 40), 1),
    "anyOf": (doubling("anyOf", 40), "one"),
    "recursion": (of_x(TWO_WAYS), nested(40)),
    "look-ahead": (LOOKS_AHEAD, ["a" * 300_000]),
    "large pattern": (of_x({"pattern": "a[ab]{20000}c"}), "ab"),
    "pattern on long text": (of_x({"pattern": "a[ab]{300}c"}), "ab" * 50_000),
    "pattern on names": (of_x({"patternProperties": {"(?=.*x)a": {}}}), {"a" * 300_000: 1}),
    "many errors": (of_x({"items": {"type": "string"}}), [[]] * 5000),
    "unevaluated": (of_x({"unevaluatedProperties": False}), {}),
}


def checked_by(schema):
    class Checked(Tool):
        name = "checked"
        parameters = schema

        async def execute(self, **given):
            return given

    return Checked()


@pytest.mark.parametrize("case", COSTLY)
def test_a_check_that_may_be_costly_is_known_beforehand(case):
    schema, value = COSTLY[case]

    assert not Schema("checked", schema).is_quick({"x": value})


@pytest.mark.parametrize(
    ("schema", "value"),
    [
        (doubling("anyOf", 3), 1),
        (of_x({"type": "array", "items": {"$ref": "#/properties/x"}}), nested(40)),
        (of_x({"pattern": r"^[\w.-]{1,64}$"}), "report.csv"),
        (of_x({"type": "string"}), "x" * 200_000),
        (of_x({"items": {"properties": {"id": {"type": "integer"}}}}), table(200)),
        (LOOKS_AHEAD, []),
    ],
    ids=["references", "recursion", "pattern", "long text", "records", "unused pattern"],
)
def test_an_ordinary_check_needs_no_process(schema, value):
    assert Schema("checked", schema).is_quick({"x": value})


def test_a_check_in_its_own_process_converts_and_explains_as_any_other(serve):
    schema = {"properties": {"n": {"type": "integer"}, "mail": {"pattern": r"^(?!\.)\S+@\S+$"}}}
    gateway = serve(checked_by(schema))

    good, bad = (gateway.call_tool("checked", {"n": "5", "mail": mail})["result"] for mail in ("a@b", ".a@b"))

    assert good["data"] == {"n": 5, "mail": "a@b"}
    assert bad["error"].startswith('Invalid arguments for checked: mail: ".a@b" does not match')


@pytest.mark.parametrize("case", ["allOf", "look-ahead"])
def test_an_endless_check_is_stopped_and_others_are_served_meanwhile(serve, monkeypatch, case):
    monkeypatch.setattr(arguments, "CHECK_SECONDS", 1)
    schema, value = COSTLY[case]
    gateway = serve(checked_by(schema))
    before = set(psutil.Process().children())

    with ThreadPoolExecutor() as pool:
        costly = pool.submit(gateway.call_tool, "checked", {"x": value})
        [checker] = eventually(lambda: set(psutil.Process().children()) - before)
        checker.suspend()
        try:
            assert gateway.call_tool("calculator", {"expression": "6*7"})["formatted"] == "42"
        finally:
            checker.resume()

    assert "needs more than 1 s" in costly.result()["result"]["error"]
    assert not checker.is_running()
