import re
import sys
from textwrap import dedent

import pytest

from gateway import ConfigError
from tests.support import needs
from tests.support.model import call, say

TOOLS = '''
    from gateway import Tool, ToolResult, tool

    @tool(cache=True)
    async def stock(sku: str) -> dict[str, int]:
        """Units in stock."""
        return {sku: 3}

    class Refund(Tool):
        name = "refund"
        parameters = {"type": "object", "properties": {"order": {"type": "string"}}, "required": ["order"]}

        async def execute(self, order: str) -> ToolResult:
            return ToolResult(success=True, data={"order": order})

    @tool
    def _hidden(): ...
'''

GREETER = """
    from __future__ import annotations
    from dataclasses import dataclass
    from gateway import Plugin, tool

    class Greeter(Plugin):
        @dataclass
        class Settings:
            greeting: str
            times: int = 1

        def start(self):
            self.prompt = f"Greet with {self.settings.greeting}."

        def tools(self):
            return [tool(self.greet)]

        def greet(self) -> str:
            return self.settings.greeting * self.settings.times
"""


@pytest.fixture(autouse=True)
def write(tmp_path, monkeypatch):
    """Writes a file beside toolway.yaml, or under `site`, which is on the import path. Imports are undone."""
    (tmp_path / "site").mkdir()
    monkeypatch.syspath_prepend(tmp_path / "site")

    def write(name, source, encoding="utf-8"):
        (tmp_path / name).parent.mkdir(parents=True, exist_ok=True)
        (tmp_path / name).write_text(dedent(source), encoding)
        return name

    yield write
    for name, module in list(sys.modules.items()):
        if str(vars(module).get("__file__")).startswith(str(tmp_path)):
            del sys.modules[name]


def names(gateway):
    return {each["name"] for each in gateway.api("GET", "/api/tools")["tools"]}


def test_every_public_tool_of_a_file_is_registered(serve, write, model):
    built_in = names(serve())
    gateway = serve(plugins=[write("shop/my_tools.py", TOOLS)])
    model.will(call("stock", sku="A1") + call("refund", order="7"), say("Done."))

    assert [each["data"] for each in gateway.chat("Go", mode="auto").results] == [{"A1": 3}, {"order": "7"}]
    assert names(gateway) - built_in == {"stock", "refund"}


def test_a_file_saved_on_windows_loads(serve, write):
    assert "stock" in names(serve(plugins=[write("my tools.py", dedent(TOOLS).replace("\n", "\r\n"), "utf-8-sig")]))


def test_a_file_imports_its_neighbours_and_hides_no_real_module(serve, write):
    write("shop_prices.py", "PRICE = 5")
    source = """
        import email.utils, gateway, shop_prices
        price = gateway.tool(name="price")(lambda: [shop_prices.PRICE, email.utils.unquote("<a>")])
    """

    assert serve(plugins=[write("email.py", source)]).call_tool("price")["result"]["data"] == [5, "a"]


def test_a_module_is_loaded_by_its_name(serve, write):
    write("site/shop_kit/__init__.py", "")
    write("site/shop_kit/tools.py", TOOLS)

    assert {"stock", "refund"} <= names(serve(plugins=["shop_kit.tools"]))


@pytest.mark.parametrize("target", ["shop_greeter", "shop_greeter:Greeter"])
def test_an_entry_point_is_loaded_only_where_it_is_named(serve, write, target):
    write("site/shop_greeter.py", GREETER)
    write("site/shop-1.0.dist-info/METADATA", "Metadata-Version: 2.1\nName: shop\nVersion: 1.0\n")
    write("site/shop-1.0.dist-info/entry_points.txt", f"[toolway.plugins]\ngreeter = {target}\n")

    gateway = serve(plugins=[{"source": "greeter", "settings": {"greeting": "Hej"}}])

    assert gateway.call_tool("greet")["result"]["data"] == "Hej"
    assert "greet" not in names(serve())


def test_settings_shape_a_plugins_tools_and_prompt(serve, write, model):
    gateway = serve(plugins=[{"source": write("greeter.py", GREETER), "settings": {"greeting": "Hej", "times": "2"}}])
    model.will(call("greet"), say("Done."))

    assert gateway.chat("Go", mode="auto").results[0]["data"] == "HejHej"
    assert model.last.texts[0] == "Greet with Hej."


def test_settings_with_no_declared_shape_are_a_dict(serve, write):
    source = """
        import gateway

        class Fixed(gateway.Plugin):
            def after_call(self, call, result):
                return self.settings
    """
    gateway = serve(plugins=[{"source": write("fixed.py", source), "settings": {"a": [1]}}])

    assert gateway.call_tool("current_time")["result"]["data"] == {"a": [1]}


@pytest.mark.parametrize(
    ("source", "settings", "message"),
    [
        (None, {}, "bad.py does not exist"),
        ("x = 1\ndef (", {}, "bad.py failed to load at line 2"),
        ("\n\nimport no_such_package", {}, "at line 3.*no_such_package"),
        ("raise SystemExit", {}, "bad.py failed to load"),
        ("def stock(): ...", {}, "defines no Tool and no Plugin"),
        ("import gateway\n@gateway.tool\ndef calculator(): ...", {}, "Two tools are named 'calculator'"),
        (TOOLS, {"a": 1}, "has no Plugin class to take them"),
        (GREETER, {}, "settings.greeting is missing"),
        (GREETER, {"greeting": "Hej", "times": "often"}, "settings.times"),
        (GREETER, {"greeting": "Hej", "tiems": 2}, "settings.tiems"),
    ],
    ids=lambda value: value if isinstance(value, str) and "\n" not in value else "",
)
def test_a_plugin_that_cannot_load_stops_start_up_and_says_why(serve, write, source, settings, message):
    if source:
        write("bad.py", source)

    with pytest.raises(ConfigError, match=message):
        serve(plugins=[{"source": "bad.py", "settings": settings}])


def test_the_manuals_examples_work_as_written(serve, write):
    manual = (needs.ROOT / "docs" / "plugins.md").read_text()
    for source, name in re.findall(r"```python\n(# (\w+\.py)\n.*?)```", manual, re.DOTALL):
        write(name, source)
    gateway = serve(plugins=["shop.py", {"source": "policy.py", "settings": {"most": 100}}])

    assert gateway.call_tool("stock", {"sku": "A1"})["result"]["data"] == {"A1": 3}
    assert gateway.call_tool("refund_limit")["result"]["data"] == 100
    assert "manager" in gateway.call_tool("refund", {"order": "7", "amount": 101})["result"]["error"]
