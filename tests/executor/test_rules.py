from dataclasses import dataclass
from types import SimpleNamespace
from typing import Any

import pytest

from gateway import Plugin, Tool, ToolContext, tool
from gateway.errors import ConfigError
from tests.support.model import call, say

DENIED = "a rule denies it"


@dataclass
class Line:
    sku: str
    count: int = 500


@pytest.fixture
def shop():
    paid = []

    @tool
    def pay(amount: float = 2000, note: Any = None, lines: list[Line] = []) -> str:  # noqa: B006
        paid.append(amount)
        return "Paid."

    return SimpleNamespace(pay=pay, paid=paid)


def error_of(gateway, name, arguments=None, **body):
    return gateway.api("POST", f"/api/tools/{name}", {"arguments": arguments or {}, **body})["result"]["error"]


def test_a_rule_sees_the_arguments_as_they_will_run(serve, shop):
    class Fees(Plugin):
        def before_call(self, call):
            if call.arguments.get("note") == "express":
                call.arguments["amount"] += 50

    rule = "arguments.amount > 1000 || arguments.lines.exists(line, line.count > 100)"
    gateway = serve(shop.pay, Fees(), tools={"pay": {"deny": rule}})

    for arguments in (
        {"amount": 1000.5},
        {"amount": "1001"},
        {},
        {"amount": None},
        {"amount": 990, "note": "express"},
        {"amount": 1, "lines": [{"sku": "A"}]},
    ):
        assert DENIED in error_of(gateway, "pay", arguments), arguments
    assert error_of(gateway, "pay", {"amount": 1000, "lines": [{"sku": "A", "count": 1}]}) is None
    assert shop.paid == [1000]


@pytest.mark.parametrize(
    "rule", ["arguments.absent > 1", "arguments.note > 1", "arguments.amount", "context.tier == 1"]
)
def test_a_rule_that_fails_counts_as_true_and_logs_no_argument(serve, shop, rule, caplog):
    gateway = serve(shop.pay, tools={"pay": {"deny": rule}})

    assert DENIED in error_of(gateway, "pay", {"amount": 0, "note": "private words"})

    assert shop.paid == []
    assert "tools.pay.deny" in caplog.text
    assert "private words" not in caplog.text


@pytest.mark.parametrize(
    ("pattern", "rule", "message"),
    [
        ("pay", "arguments.amount >", "tools.pay.confirm is not a CEL expression"),
        ("pay", "", "tools.pay.confirm is not a CEL expression"),
        ("pay", "argumnets.amount > 1", "unknown variable 'argumnets'. Did you mean arguments"),
        ("p*", "true || amount > 1", r"tools.p\*.confirm names the unknown variable 'amount'"),
        ("pay", "user.startswith('a')", "unknown function 'startswith'. Did you mean startsWith"),
        ("pay", ["a"], "must be true, false or a CEL expression"),
        ("pya*", True, r"tools.pya\* names no tool, so it guards nothing"),
    ],
)
def test_a_wrong_rule_stops_start_up(serve, shop, pattern, rule, message):
    with pytest.raises(ConfigError, match=message):
        serve(shop.pay, tools={pattern: {"confirm": rule}})


def test_a_rule_holds_on_a_cached_call_and_sees_the_user_and_the_context(serve):
    @tool(cache=True, cache_scope="global", deny="user != 'ann' && !has(context.staff)")
    def salary() -> int:
        return 100

    gateway = serve(salary)

    assert gateway.call_tool("salary", headers={"x-user-id": "ann"})["result"]["data"] == 100
    assert DENIED in gateway.call_tool("salary", headers={"x-user-id": "bob"})["result"]["error"]
    staff = gateway.api("POST", "/api/tools/salary", {"gateway": {"context": {"staff": True}}})
    assert staff["metadata"]["cached"]


@pytest.mark.slow
def test_a_rule_sees_a_persons_groups(serve, shop, issuer):
    roles = {"staff": {"groups": ["*"], "tools": ["pay"]}}
    gateway = serve(shop.pay, identity=issuer.settings, roles=roles, tools={"pay": {"deny": "!('finance' in groups)"}})

    assert DENIED in error_of(gateway.using(issuer.token("bob", ["sales"])), "pay")
    assert error_of(gateway.using(issuer.token("ann", ["finance"])), "pay") is None


@pytest.mark.slow
def test_rules_hold_in_a_turn_in_code_and_over_mcp(serve, shop, model):
    @tool
    async def checkout(amount: int, ctx: ToolContext) -> str:
        return (await ctx.host.call_tool("pay", {"amount": amount})).error or "ran"

    rules = {"deny": "arguments.amount > 1000", "confirm": "arguments.amount > 100"}
    gateway = serve(shop.pay, checkout, tools={"pay": rules})
    model.will(call("pay", amount=5000), say("No."))

    def over_mcp(amount):
        params = {"name": "pay", "arguments": {"amount": amount}}
        body = {"jsonrpc": "2.0", "id": 1, "method": "tools/call", "params": params}
        return gateway.http.post("/mcp", json=body, headers={"accept": "application/json, text/event-stream"}).text

    assert DENIED in gateway.chat("Pay", mode="auto").results[0]["error"]
    assert DENIED in gateway.call_tool("checkout", {"amount": 5000})["result"]["data"]
    assert DENIED in over_mcp(5000)
    assert "confirm" in over_mcp(500)
    confirmed_outside = gateway.api("POST", "/api/tools/checkout", {"arguments": {"amount": 500}, "confirmed": True})
    assert "needs the user's confirmation" in confirmed_outside["result"]["data"]
    assert shop.paid == []


def test_a_direct_call_says_that_it_is_confirmed_and_still_meets_the_other_rules(serve, shop):
    rules = {"deny": "arguments.amount > 1000", "confirm": True, "approval": "arguments.amount > 100"}
    gateway = serve(shop.pay, tools={"pay": rules}, approvals={"timeout": 0.01})

    assert "send it again with `confirmed: true`" in error_of(gateway, "pay", {"amount": 5})
    assert DENIED in error_of(gateway, "pay", {"amount": 5000}, confirmed=True)
    assert error_of(gateway, "pay", {"amount": 5}, confirmed=True) is None
    assert "not approved" in error_of(gateway, "pay", {"amount": 500}, confirmed=True)
    assert shop.paid == [5]


@pytest.mark.parametrize(
    "rule",
    [
        "arguments.note.size() == 2",
        "arguments.note.a == 1 && size(arguments.note) == 2",
        "arguments.note.exists(name, name == 'b') && arguments['amount'] == 2000",
        "arguments\n.note.b.c == 2 && 'b' in arguments.note",
        "arguments.note.size // how many\n() == 2",
        "arguments.note.b.c / 2 == 1 && !has(arguments.note.d)",
    ],
)
def test_a_rule_sees_all_that_it_reads(serve, shop, rule):
    gateway = serve(shop.pay, tools={"pay": {"deny": f"!({rule})"}})

    assert error_of(gateway, "pay", {"note": {"a": 1, "b": {"c": 2}}}) is None


@pytest.mark.parametrize("pointer", ["#/$defs/how", "#/$defs/a~1b%20c", "#/$defs/deep/anyOf/0"])
def test_a_rule_and_a_conversion_follow_any_pointer_into_the_schema(serve, pointer):
    how = {"properties": {"depth": {"$ref": "#/$defs/depth"}}}

    class Delete(Tool):
        name = "delete"
        deny = "has(arguments.how.depth) && arguments.how.depth > 5"
        parameters = {
            "properties": {"how": {"$ref": pointer}},
            "$defs": {"how": how, "a/b c": how, "deep": {"anyOf": [how]}, "depth": {"type": "integer", "default": 9}},
        }

        async def execute(self, how):
            return how

    gateway = serve(Delete())

    assert DENIED in error_of(gateway, "delete", {"how": {}})
    assert gateway.call_tool("delete", {"how": {"depth": "2"}})["result"]["data"] == {"depth": 2}


def test_a_rule_sees_the_defaults_of_every_part_of_an_object_but_not_of_a_choice(serve):
    def part(name, **keywords):
        return {"properties": {name: keywords}}

    class Delete(Tool):
        name = "delete"
        deny = "has(arguments.depth) && arguments.depth > 5 && !has(arguments.dry_run)"
        parameters = {
            "allOf": [part("depth", type="integer"), part("depth", default=9), part("path")],
            "anyOf": [part("dry_run", default=True), part("other")],
        }

        async def execute(self, **arguments):
            return "Deleted."

    gateway = serve(Delete())

    assert DENIED in error_of(gateway, "delete")
    assert error_of(gateway, "delete", {"depth": 1}) is None
