"""The real Claude Code and Codex, set up as docs/start/clients.md says, in front of a provider that speaks only Chat.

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
    command = [node_program("codex"), "exec", "--skip-git-repo-check"]

    def start(*arguments, sandbox="workspace-write"):
        return run([*command, "--sandbox", sandbox, *arguments], {"TOOLWAY_API_KEY": gateway.key})

    return start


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


def check_fifty_turns(model):
    share = repeated_share(model.requests)
    reminders = [text for text in model.last.texts[1:] if str(text).startswith("<system-reminder>")]
    print(f"{share:.1%} of {len(model.requests)} prompts is repeated, with {len(reminders)} later instructions")
    assert (len(model.requests), model.last.roles.count("tool")) == (50, 45)
    assert len(reminders) >= 4
    assert share >= 0.9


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

    def test_it_searches_for_an_mcp_tool_uses_it_and_edits_a_file(self, codex, model, notes):
        model.will(call("tool_search", query="warehouse stock"), call("mcp__stock__count_stock", sku="A1"))
        model.will(call("apply_patch", patch=PATCH), say("I wrote it down."))

        done = codex("--model", SEARCHING_MODEL, "Put the stock of A1 into notes.txt.")

        assert (done.returncode, done.stdout.strip()) == (0, "I wrote it down."), done.stderr
        assert notes.read_text() == "The total is 42.\n", model.last.texts[-1]
        assert ["mcp__stock__count_stock" in each.tool_names for each in model.requests] == [False, True, True, True]
        assert "There are 42 of A1." in model.requests[2].texts[-1]
        assert {each.path for each in model.requests} == {"/v1/chat/completions"}

    def test_fifty_turns_each_repeat_the_start_of_the_last_prompt(self, codex, model):
        """Five prompts, and the sandbox changes between them, which Codex tells in a developer message."""
        model.will(call("tool_search", query="warehouse stock"))
        for prompt in range(5):
            model.will(*(call("mcp__stock__count_stock", sku=f"A{step}") for step in range(9 if prompt else 8)))
            model.will(say("Counted."))
            sandbox = "read-only" if prompt % 2 else "workspace-write"
            resume = ["resume", "--last"] if prompt else []
            done = codex("--model", SEARCHING_MODEL, *resume, f"Count shelf {prompt}.", sandbox=sandbox)
            assert done.returncode == 0, done.stderr

        check_fifty_turns(model)

    def test_it_compacts_its_history_and_goes_on(self, codex, model, home):
        settings = home / ".codex" / "config.toml"
        as_openai = settings.read_text().replace('name = "Toolway"', 'name = "OpenAI"')
        settings.write_text(f"model_auto_compact_token_limit = 50000\n{as_openai}")
        full = {"prompt_tokens": 60_000, "completion_tokens": 5}
        model.will(call("exec_command", cmd="echo many words").but(usage=full), say("We echoed."), say("Done."))

        done = codex("--model", SEARCHING_MODEL, "Echo something.")

        assert (done.returncode, done.stdout.strip()) == (0, "Done."), done.stderr
        assert "Summary of the conversation so far:\nWe echoed." in model.last.texts
        assert "tool" not in model.last.roles


class TestClaudeCode:
    @pytest.mark.parametrize("name", ["agent", "claude-sonnet-5-5"])
    def test_it_searches_for_an_mcp_tool_uses_it_and_edits_a_file(self, claude, model, notes, name):
        model.strict = False  # its reminders follow results
        total = "The total is 42." + " That is all of them." * 20
        model.will(
            call("ToolSearch", query="select:mcp__stock__count_stock"), call("mcp__stock__count_stock", sku="A1")
        )
        model.will(call("Read", file_path=str(notes)))
        model.will(call("Edit", file_path=str(notes), old_string="The total is unknown.", new_string=total))
        model.will(say("I wrote it down."))

        done = claude("Put the stock of A1 into notes.txt.", "--model", name)

        assert (done.returncode, done.stdout.strip()) == (0, "I wrote it down."), done.stdout + done.stderr
        assert notes.read_text() == f"{total}\n", model.last.texts[-1]
        assert ["mcp__stock__count_stock" in each.tool_names for each in model.requests] == [False] + [True] * 4
        assert b"There are 42 of A1." in model.requests[2].raw
        assert b"interrupted" not in json.dumps(model.last["messages"][1:]).encode()
        assert {each.path for each in model.requests} == {"/v1/chat/completions"}

    def test_fifty_turns_each_repeat_the_start_of_the_last_prompt(self, claude, model):
        """Five prompts, and a hook adds to each, which Claude Code tells in a system message."""
        model.strict = False
        hooks = {"UserPromptSubmit": [{"hooks": [{"type": "command", "command": "date +%s%N"}]}]}
        model.will(call("ToolSearch", query="select:mcp__stock__count_stock"))
        for prompt in range(5):
            model.will(*(call("mcp__stock__count_stock", sku=f"A{step}") for step in range(9 if prompt else 8)))
            model.will(say("Counted."))
            options = ["--model", "claude-sonnet-5-5", "--settings", json.dumps({"hooks": hooks})]
            done = claude(f"Count shelf {prompt}.", *options, *(["--continue"] if prompt else []))
            assert done.returncode == 0, done.stdout + done.stderr

        check_fifty_turns(model)
