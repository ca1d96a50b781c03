"""Runs the tests of `coding_agents.py` in a network namespace that has only loopback."""

import subprocess
import sys

import pytest

from tests.support import needs
from tests.support.node import node_program


@pytest.mark.slow
@pytest.mark.parametrize(("program", "tests"), [("claude", "TestClaudeCode"), ("codex", "TestCodex")])
def test_a_coding_agent_works_through_a_provider_that_speaks_only_chat(program, tests, tmp_path):
    node_program(program)
    isolated = [needs.program("bwrap"), "--unshare-user", "--unshare-net", "--die-with-parent", "--dev-bind", "/", "/"]
    inner = ["-m", "pytest", "-q", "-m", "", f"--basetemp={tmp_path}/inner", f"tests/clients/coding_agents.py::{tests}"]

    done = subprocess.run([*isolated, sys.executable, *inner], cwd=needs.ROOT, capture_output=True, text=True)

    assert done.returncode == 0, done.stdout + done.stderr
    assert "skipped" not in done.stdout
