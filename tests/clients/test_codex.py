"""The real Codex, set up as docs/clients.md says, in front of a provider that speaks only Chat."""

import subprocess
import tempfile
from pathlib import Path

import pytest

from tests.clients.test_snippets import ADDRESS, SNIPPETS
from tests.support.background import eventually
from tests.support.gateways import clean_environment
from tests.support.model import call, fail, say
from tests.support.node import node_folder, node_program
from tests.telemetry.test_metrics import Scrape
from tests.tools.sites import serving

pytestmark = pytest.mark.slow

PATCH = "*** Begin Patch\n*** Update File: notes.txt\n@@\n-The total is unknown.\n+The total is 42.\n*** End Patch\n"
OFFLINE = """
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


@pytest.fixture
def gateway(shop):
    return shop.open(keys=[{"name": "codex", "key": "codex-secret-for-tests", "admin": True}])


@pytest.fixture
def codex(gateway, tmp_path):
    """Its home may not be in the system's temporary folder. The proxy keeps it on this machine."""
    [settings] = (code for heading, _, code in SNIPPETS if heading == "Codex")
    (project := tmp_path / "project").mkdir()
    (project / "notes.txt").write_text("The total is unknown.\n")

    with tempfile.TemporaryDirectory(dir=node_folder() / "node_modules") as home, serving() as proxy:
        Path(home, "config.toml").write_text(settings.replace(ADDRESS, gateway.url) + OFFLINE)
        env = clean_environment(CODEX_HOME=home, HOME=home, TOOLWAY_API_KEY=gateway.key)
        for name, value in {"http": proxy.url, "https": proxy.url, "all": proxy.url, "no": "127.0.0.1"}.items():
            env |= {f"{name}_proxy": value, f"{name}_proxy".upper(): value}
        command = [node_program("codex"), "exec", "--skip-git-repo-check", "--sandbox", "workspace-write"]
        options = {"cwd": project, "env": env, "stdin": subprocess.DEVNULL, "timeout": 120}
        yield lambda task: subprocess.run([*command, task], capture_output=True, text=True, **options)


def test_it_edits_a_file_with_what_a_gateway_tool_worked_out(codex, gateway, model, tmp_path):
    edit = call("exec_command", cmd=f"apply_patch <<'END'\n{PATCH}END\n")
    model.will(call("calculator", expression="6*7"), edit, say("I wrote it down."))

    done = codex("Put 6*7 into notes.txt.")

    assert (done.returncode, done.stdout.strip()) == (0, "I wrote it down."), done.stderr
    assert (tmp_path / "project" / "notes.txt").read_text() == "The total is 42.\n", model.last.texts[-1]
    assert (model.last.roles[-4:], model.last.texts[-3]) == (["assistant", "tool"] * 2, "42")
    assert {each.path for each in model.requests} == {"/v1/chat/completions"}
    eventually(lambda: not gateway.kit.gate)
    assert Scrape(gateway).values("turns_total", "outcome") == {"ok"}


def test_it_does_not_retry_a_turn_that_failed_after_a_side_effect(codex, shop, model):
    model.will(call("pay"), fail(500))

    done = codex("Pay the bill.")

    assert (done.returncode, "(pay)" in done.stderr, shop.paid) == (1, True, [1]), done.stderr
