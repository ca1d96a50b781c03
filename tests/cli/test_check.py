import socket

import pytest

from tests.support import needs
from tests.support.gateways import toolway
from tests.support.model import fail, say
from tests.tools.sites import serving


@pytest.fixture
def closed_port():
    with socket.socket() as held:
        held.bind(("127.0.0.1", 0))
        yield held.getsockname()[1]


def test_a_sound_setup_passes_beside_a_server_and_costs_no_tokens(project, gateway, model):
    gateway.api("POST", "/api/keys", {"name": "ops", "admin": True})

    done = toolway("check", cwd=project())

    assert (done.returncode, done.stderr) == (0, "")
    assert "✓ Upstream main: serves test-model" in done.stdout
    assert "✓ Keys: 1 key" in done.stdout
    assert "✓ Sessions: in SQLite" in done.stdout
    assert "✓ Ledger: in SQLite" in done.stdout
    assert "refund, echo, wait" in done.stdout
    assert model.requests == []


def test_every_fault_is_named_in_one_run_with_its_remedy(project, new_model, closed_port):
    misnamed, unlisted = new_model(), new_model()
    misnamed.will(fail(404, "No such model."))
    unlisted.will(say("H"))
    with serving() as site:
        for path in ("models", "chat/completions"):
            site.page(f"/v1/{path}", "Bad key wrong-secret \x1b[2J", 401)
        upstreams = [
            {"name": "down", "base_url": f"http://127.0.0.1:{closed_port}/v1"},
            {"name": "locked", "base_url": f"{site.url}/v1", "api_key": "wrong-secret", "default_model": "m"},
            {"name": "no-v1", "base_url": site.url, "default_model": "m"},
            {"name": "misnamed", "base_url": misnamed.url, "default_model": "test-modle"},
            {"name": "unlisted", "base_url": unlisted.url, "default_model": "private"},
        ]
        settings = {"redis_url": f"redis://:redis-secret@127.0.0.1:{closed_port}", "workspace_dir": "shop.py/x"}
        settings["ledger"] = {"url": f"postgresql://toolway:ledger-secret@127.0.0.1:{closed_port}/toolway"}
        done = toolway("check", cwd=project(upstreams=upstreams, plugins=["absent.py"], **settings))

    findings = done.stdout.replace("\n  ", " ").splitlines()
    for subject, remedy in {
        "Upstream down": "the server is running",
        "Upstream locked": "api_key",
        "Upstream no-v1": "ends in /v1",
        "Upstream misnamed": "It lists test-model",
        "Sessions": "redis_url",
        "Ledger": "ledger.url",
        "Workspaces": "workspace_dir",
        "Tools": "absent.py does not exist",
    }.items():
        assert any(line.startswith(f"✗ {subject}:") and remedy in line for line in findings), done.stdout
    assert "✓ Upstream unlisted: serves private" in findings
    assert (done.returncode, findings[-1]) == (1, "8 problems.")
    assert not any(
        text in done.stdout + done.stderr for text in ("wrong-secret", "redis-secret", "ledger-secret", "\x1b")
    )


def test_a_tool_that_an_agent_or_a_key_names_must_exist(project):
    agents = {"clerk": {"tools": ["calculater", "refund", "later_*"]}}
    keys = [{"name": "web", "key": "web-secret-for-tests", "tools": ["http_request"]}]

    done = toolway("check", cwd=project(agents=agents, keys=keys))

    assert "✗ Agent clerk: its tools name calculater" in done.stdout
    assert "Did you mean calculator?" in done.stdout
    assert "✗ Key web: its tools name http_request" in done.stdout
    assert (done.returncode, done.stdout.splitlines()[-1]) == (1, "2 problems.")


@pytest.mark.slow
def test_each_mcp_server_is_tried(project):
    needs.module("mcp_server_time")
    servers = {"time": {"command": "mcp-server-time"}, "typo": {"command": "no-such-program"}}

    done = toolway("check", cwd=project(mcp_servers=servers))

    assert done.returncode == 1
    assert "✓ MCP server time: 2 tools" in done.stdout
    assert "✗ MCP server typo" in done.stdout
    assert "command, args and env of mcp_servers.typo" in done.stdout


@pytest.mark.slow
def test_a_knowledge_base_that_cannot_be_opened_is_a_problem(project, closed_port):
    needs.module("qdrant_client")

    done = toolway("check", cwd=project(rag={"enabled": True, "qdrant_url": f"http://127.0.0.1:{closed_port}"}))

    assert done.returncode == 1
    assert "✗ Knowledge base: Qdrant failed; check rag.qdrant_url" in done.stdout


def test_an_operation_that_is_left_out_is_named(project, tmp_path, closed_port):
    (tmp_path / "api.yaml").write_text("openapi: 3.1.0\npaths: {/orders: {get: {}, delete: {$ref: purge.yaml}}}")
    api = {"spec": str(tmp_path / "api.yaml"), "base_url": f"http://127.0.0.1:{closed_port}"}

    done = toolway("check", cwd=project(openapi={"shop": api}))

    assert done.returncode == 1
    assert "delete_orders is left out: it refers to the file 'purge.yaml'" in " ".join(done.stdout.split())


def test_it_says_how_to_enable_web_search(project):
    done = toolway("check", cwd=project(agents={"scout": {"tools": ["web_search"]}}))

    how = "\n  To turn web_search on, write `tools: {web_search: {enabled: true}}`"
    assert f"✓ Web search: off, so no query leaves for a search engine{how}" in done.stdout
    assert f"✗ Agent scout: its tools name web_search, which is off{how}" in done.stdout
