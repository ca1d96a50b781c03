"""Every toolway.yaml in the manual and the examples is one that the gateway accepts."""

import re
from difflib import get_close_matches

import pytest

from gateway import Config, ToolRegistry
from gateway.assembly.toolbox import TOOL_SETTINGS
from tests.docs.pages import PAGES, Block, blocks, name_of
from tests.support.needs import ROOT


def is_ours(block):
    """Others are Compose's or Prometheus's. A misspelt section is still ours."""
    names = re.findall(r"^(\w+):", block.text, re.MULTILINE)
    return any(get_close_matches(name, Config.__struct_fields__, cutoff=0.8) for name in names)


def value_of(variable):
    if "REDIS" in variable:
        return "redis://127.0.0.1:1"
    return "http://127.0.0.1:1" if re.search("URL|HOOK|ORIGIN", variable) else f"the-value-of-{variable}"


EXAMPLES = [Block(name_of(file), file.read_text()) for file in sorted(ROOT.glob("examples/*/toolway.yaml"))]
SNIPPETS = [block for page in PAGES for block in blocks(page, "yaml", "yml") if is_ours(block)]


@pytest.mark.parametrize("block", SNIPPETS + EXAMPLES, ids=lambda block: block.where)
def test_the_settings_are_accepted(block, tmp_path):
    """This reads them as start-up would, but connects to nothing and loads no plugin."""
    (tmp_path / "ca.pem").touch()
    (tmp_path / "toolway.yaml").write_text(re.sub(r"(ca_file: )[^\s,}]+", r"\1ca.pem", block.text), encoding="utf-8")
    variables = {name: value_of(name) for name in re.findall(r"\$\{(\w+)\}", block.text)}

    registry = ToolRegistry(Config.from_env(tmp_path / "toolway.yaml", variables).tools)

    registry.check_options(["*"], list(TOOL_SETTINGS))
    for name, settings in TOOL_SETTINGS.items():
        assert isinstance(registry.settings(name, settings), settings)
