"""The real Claude Code and Codex, set up as docs/clients.md says, in front of a provider that speaks only Chat.

`test_coding_agents.py` runs this file, in a network namespace that also holds the gateway and the provider.
"""

import json
import os
import shutil
import socket
import subprocess
import sys
import tempfile
from itertools import pairwise
from pathlib import Path

import pytest

from tests.clients.test_snippets import ADDRESS, SNIPPETS
from tests.support.background import eventually
from tests.support.model import call, fail, say
from tests.support.node import node_folder, node_program
from tests.telemetry.test_metrics import Scrape

PATCH = "*** Begin Patch\n*** Update File: notes.txt\n@@\n-The total is unknown.\n+The total is 42.\n*** End Patch\n"
STOCK_SERVER = {"command": sys.executable, "args": [str(Path(__file__).with_name("stock_server.py"))]}
SEARCHING_MODEL = "gpt-5.5"
"""Codex knows this name, and puts its MCP tools behind `tool_search` for it."""
CODEX_OFFLINE = """
[analytics]
enabled = false

[features]
apps = false
plugins = false
remote_plugin = false
daemon_auto_start = false
daemon_updates = false
system_proxy_fallback = false
shell_snapshot = false
"""
CODEX_STOCK = f"""
[mcp_servers.stock]
command = {json.dumps(STOCK_SERVER["command"])}
args = {json.dumps(STOCK_SERVER["args"])}
required = true
"""
CLAUDE_OFFLINE = dict.fromkeys(
    ("CLAUDE_CODE_DISABLE_NONESSENTIAL_TRAFFIC", "DISABLE_TELEMETRY", "DISABLE_ERROR_REPORTING", "DISABLE_AUTOUPDATER"),
    "1",
)


@pytest.fixture
def gateway(shop):
    return shop.open(keys=[{"name": "coder", "key": "coder-secret-for-tests", "admin": True}])


@pytest.fixture
def notes(tmp_path):
    (tmp_path / "project").mkdir()
    path = tmp_path / "project" / "notes.txt"
    path.write_text("The total is unknown.\n")
    return path


@pytest.fixture
def home():
    """Codex refuses one that is in the system's temporary folder."""
    with tempfile.TemporaryDirectory(dir=node_folder() / "node_modules") as folder:
        yield Path(folder)


@pytest.fixture
def run(home, notes):
    assert [name for _, name in socket.if_nameindex()] == ["lo"], "run these through test_coding_agents.py"
    bare = {"HOME": str(home), "PATH": f"{Path(shutil.which('node')).parent}:/usr/bin:/bin"}

    def start(command, env, given=""):
        options = {"cwd": notes.parent, "env": bare | env, "input": given, "timeout": 240}
        return subprocess.run(command, capture_output=True, text=True, **options)

    return start


@pytest.fixture
def codex(gateway, home, run):
    [settings] = (code for heading, _, code in SNIPPETS if heading == "Codex")
    settings = settings.replace(ADDRESS, gateway.url)
    (home / ".codex").mkdir()
    (home / ".codex" / "config.toml").write_text(
        f"check_for_update_on_startup = false\n{settings}{CODEX_OFFLINE}{CODEX_STOCK}"
    )
    command = [node_program("codex"), "exec", "--skip-git-repo-check", "--sandbox", "workspace-write"]
    return lambda *arguments: run([*command, *arguments], {"TOOLWAY_API_KEY": gateway.key})


@pytest.fixture
def claude(gateway, run):
    [program] = node_folder().glob("node_modules/@anthropic-ai/claude-code-linux-*64/claude")
    env = {"ANTHROPIC_BASE_URL": gateway.url, "ANTHROPIC_AUTH_TOKEN": gateway.key, "ENABLE_TOOL_SEARCH": "true"}
    command = [program, "--print", "--permission-mode", "acceptEdits", "--allowedTools", "mcp__stock__count_stock"]
    command += ["--mcp-config", json.dumps({"mcpServers": {"stock": STOCK_SERVER}})]
    return lambda given, *arguments: run([*command, *arguments], env | CLAUDE_OFFLINE, given)


def repeated_share(requests):
    """Of all that the provider was sent, the part that repeats the start of the prompt before it."""
    prompts = [json.dumps([each.get("tools"), each["messages"]]) for each in requests]
    repeated = sum(len(os.path.commonprefix(pair)) for pair in pairwise(prompts))  # noqa: RUF071 - they are no paths
    return repeated / sum(map(len, prompts))


class TestCodex:
    def test_it_edits_a_file_with_what_a_gateway_tool_worked_out(self, codex, gateway, model, notes):
        edit = call("exec_command", cmd=f"apply_patch <<'END'\n{PATCH}END\n")
        model.will(call("calculator", expression="6*7"), edit, say("I wrote it down."))

        done = codex("Put 6*7 into notes.txt.")

        assert (done.returncode, done.stdout.strip()) == (0, "I wrote it down."), done.stderr
        assert notes.read_text() == "The total is 42.\n", model.last.texts[-1]
        assert (model.last.roles[-4:], model.last.texts[-3]) == (["assistant", "tool"] * 2, "42")
        assert {each.path for each in model.requests} == {"/v1/chat/completions"}
        eventually(lambda: not gateway.kit.gate)
        assert Scrape(gateway).values("turns_total", "outcome") == {"ok"}

    def test_it_does_not_retry_a_turn_that_failed_after_a_side_effect(self, codex, shop, model):
        model.will(call("pay"), fail(500))

        done = codex("Pay the bill.")

        assert (done.returncode, "(pay)" in done.stderr, shop.paid) == (1, True, [1]), done.stderr
