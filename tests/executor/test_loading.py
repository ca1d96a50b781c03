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


def test_a_file_may_keep_an_array_beside_its_tools(serve, write):
    source = """
        import gateway, numpy
        PRICES = numpy.array([5, 7])
        total = gateway.tool(name="total")(lambda: int(PRICES.sum()))
    """

    assert serve(plugins=[write("prices.py", source)]).call_tool("total")["result"]["data"] == 12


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
    ("ending", "settings", "most"),
    [
        ("    def __init__(self): self.seen = []", {"most": 3}, 3),
        ("    def __init__(self): super().__init__()", {"most": 3}, 3),
        ("    def __init__(self, config): self.settings = config", {"most": 3}, 3),
        ("    def __init__(self, spare=0): assert spare == 0", {}, 1),
        ("policy = Policy()", {}, 1),
    ],
)
def test_a_plugin_has_its_settings_however_it_is_made(serve, write, ending, settings, most):
    source = """
        import dataclasses, gateway

        class Policy(gateway.Plugin):
            Settings = dataclasses.make_dataclass("Settings", [("most", int, 1)])

            def after_call(self, call, result):
                return self.settings.most
    """
    gateway = serve(plugins=[{"source": write("policy.py", dedent(source) + ending), "settings": settings}])

    assert gateway.call_tool("current_time")["result"]["data"] == most


@pytest.mark.parametrize("listing", ["", "def tools(self): return [self.times]", "tools = []"])
def test_a_method_under_the_decorator_is_a_tool(serve, write, listing):
    source = f"""
        import gateway

        class Sums(gateway.Plugin):
            @gateway.tool(name="multiply", cache=True)
            async def times(self, x: int) -> int:
                return x * self.settings["factor"]

            {listing}
    """
    gateway = serve(plugins=[{"source": write("sums.py", source), "settings": {"factor": 3}}])

    first, second = (gateway.call_tool("multiply", {"x": 2}) for _ in range(2))

    assert (first["result"]["data"], second["metadata"]["cached"]) == (6, True)


def test_a_plugin_makes_a_tool_of_its_file_which_starts_and_closes_with_plain_methods(serve, write, tmp_path):
    source = """
        import pathlib, gateway

        class Lookup(gateway.Tool):
            name = "lookup"

            def __init__(self, file): self.file = pathlib.Path(file)
            def start(self): self.file.write_text("open")
            def execute(self): return self.file.read_text()
            def close(self): self.file.write_text("closed")

        class Shop(gateway.Plugin):
            def tools(self): return [Lookup(self.settings["file"])]
    """
    gateway = serve(plugins=[{"source": write("shop.py", source), "settings": {"file": tmp_path / "state"}}])

    assert gateway.call_tool("lookup")["result"]["data"] == "open"
    gateway.stop()
    assert (tmp_path / "state").read_text() == "closed"


def test_a_hook_may_return_the_call_that_it_changed(serve, write):
    source = """
        import gateway

        class Double(gateway.Plugin):
            def before_call(self, call):
                call.arguments["expression"] += "*2"
                return call
    """
    gateway = serve(plugins=[write("double.py", source)])

    assert gateway.call_tool("calculator", {"expression": "21"})["result"]["data"] == 42


def test_a_package_in_the_current_folder_is_found(serve, write, tmp_path, monkeypatch):
    write("local_kit/__init__.py", TOOLS)
    monkeypatch.chdir(tmp_path)
    monkeypatch.setattr(sys, "path", [entry for entry in sys.path if entry not in ("", ".")])

    assert "stock" in names(serve(plugins=["local_kit"]))


@pytest.mark.parametrize(
    ("source", "settings", "message"),
    [
        (None, {}, "bad.py does not exist"),
        ("x = 1\ndef (", {}, "bad.py failed to load at line 2"),
        ("\n\nimport no_such_package", {}, "at line 3.*no_such_package"),
        ("raise SystemExit", {}, "bad.py failed to load"),
        ("def stock(): ...", {}, "defines no Tool and no Plugin"),
        ("import gateway\n@gateway.tool\ndef calculator(): ...", {}, "Two tools are named 'calculator'"),
        ("import gateway\nclass T(gateway.Tool):\n def __init__(self, db): ...", {}, "T could not be made.*db"),
        ("import gateway\nclass P(gateway.Plugin):\n def prompt(self): ...", {}, "prompt must be a string"),
        ("import gateway\nclass P(gateway.Plugin):\n class Settings: a: int", {"a": 1}, "must be a dataclass"),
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
    manual = (needs.ROOT / "docs/tools/plugins.md").read_text()
    for source, name in re.findall(r"```python\n(# (\w+\.py)\n.*?)```", manual, re.DOTALL):
        write(name, source)
    gateway = serve(plugins=["shop.py", "refunds.py", {"source": "policy.py", "settings": {"most": 100}}])

    assert gateway.call_tool("stock", {"sku": "A1"})["result"]["data"] == {"A1": 3}
    assert gateway.call_tool("refund_limit")["result"]["data"] == 100
    assert "manager" in gateway.call_tool("refund", {"amount": 101})["result"]["error"]
