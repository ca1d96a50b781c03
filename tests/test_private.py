"""All that the gateway stores is for its own user alone, whichever part of it comes first."""

import os

import pytest

from gateway import ToolContext, tool
from tests.support import needs
from tests.support.gateways import toolway, write_config
from tests.support.model import call, say

CODE = "import os\nos.mkdir('made')\nopen('made/copy.txt', 'w').write(open('notes/a.txt').read())"


@pytest.fixture(autouse=True)
def usual_umask():
    before = os.umask(0o022)
    yield
    os.umask(before)


@tool
def where(ctx: ToolContext) -> str:
    return str(ctx.workspace)


def is_open(path):
    return bool(path.stat().st_mode & 0o077)


def open_to_others(folder):
    return [str(path) for path in (folder, *folder.rglob("*")) if is_open(path)]


def store_files(gateway, model):
    gateway.call_tool("where", headers={"x-user-id": "ann"})
    gateway.http.put("/api/sessions/s1/files/notes/a.txt", content=b"Mine").raise_for_status()
    model.will(call("file_write", path="reports/b.txt", content="Mine"), say("Done."))
    assert gateway.chat("Go", mode="auto").results[0]["success"]


@pytest.mark.parametrize("store", ["sqlite", "memory", pytest.param("redis", marks=pytest.mark.slow)])
def test_a_gateway_stores_nothing_that_others_can_read(serve, model, tmp_path, request, store):
    settings = {"redis_url": request.getfixturevalue("redis_url")} if store == "redis" else {}

    store_files(serve(where, data_dir="var/data", sessions={"store": store}, **settings), model)

    assert open_to_others(tmp_path / "var") == []


@pytest.mark.slow
def test_the_knowledge_bases_index_is_private(spawn, tmp_path):
    needs.module("sentence_transformers")
    gateway = spawn(rag={"enabled": True})

    gateway.api("POST", "/api/knowledge/documents", {"documents": [{"doc_id": "pay", "content": "Ann earns 90,000."}]})

    assert list((tmp_path / ".toolway/knowledge").rglob("*.sqlite"))
    assert open_to_others(tmp_path / ".toolway") == []


@pytest.mark.slow
@pytest.mark.parametrize("command", ["check", "keys create ops --admin", "kb list"])
def test_a_command_that_comes_first_makes_it_private(model, tmp_path, command):
    if command == "kb list":
        needs.module("sentence_transformers")
    model.always(say("Hi"))
    write_config(tmp_path, model, {"sessions": {"store": "memory"}} if command == "check" else {})

    toolway(*command.split(), cwd=tmp_path)

    assert open_to_others(tmp_path / ".toolway") == []


@pytest.mark.slow
def test_a_restore_makes_private_what_was_saved_open(serve, model, tmp_path):
    gateway = serve(where)
    store_files(gateway, model)
    gateway.stop()
    for path in (tmp_path / ".toolway").rglob("*"):
        path.chmod(0o755 if path.is_dir() else 0o644)
    assert toolway("backup", "all.tar.gz", cwd=tmp_path).returncode == 0
    write_config(tmp_path, model, {"data_dir": "new"})
    (tmp_path / "new").mkdir()

    assert toolway("restore", "all.tar.gz", cwd=tmp_path).returncode == 0

    assert list((tmp_path / "new").rglob("a.txt"))
    assert open_to_others(tmp_path / "new") == []


@pytest.mark.slow
@pytest.mark.parametrize("sandbox", ["bubblewrap", "monty"])
def test_code_reads_private_files_and_makes_private_ones(serve, tmp_path, sandbox):
    if sandbox == "bubblewrap":
        needs.program("bwrap")
    gateway = serve(tools={"python_exec": {"sandbox": sandbox}})
    gateway.http.put("/api/sessions/s1/files/notes/a.txt", content=b"Mine")

    ran = gateway.call_tool("python_exec", {"code": CODE}, session="s1")

    assert ran["result"]["success"], ran["formatted"]
    assert gateway.http.get("/api/sessions/s1/files/made/copy.txt").text == "Mine"
    assert open_to_others(tmp_path / ".toolway") == []


def test_folders_that_were_open_are_closed_at_the_start(serve, tmp_path):
    for folder in ("data/knowledge", "files/callers"):
        (tmp_path / folder).mkdir(parents=True)

    serve(data_dir="data", workspace_dir=tmp_path / "files")

    assert open_to_others(tmp_path / "data") + open_to_others(tmp_path / "files") == []


def test_a_folder_that_holds_other_things_stays_open_and_ours_in_it_do_not(serve, tmp_path):
    project = tmp_path / "project"
    (project / "workspaces").mkdir(parents=True)
    (project / "index.html").touch()

    serve(data_dir="project")

    assert open_to_others(project) == [str(project), str(project / "index.html")]


def test_files_in_a_folder_of_the_users_own_follow_the_umask(gateway, model, tmp_path):
    (tmp_path / "mine").mkdir()
    model.will(call("file_write", path="notes/a.txt", content="Mine"), say("Done."))

    gateway.run(gateway.kit.agent.run("Go", workspace=tmp_path / "mine"))

    assert (tmp_path / "mine/notes/a.txt").stat().st_mode & 0o777 == 0o644
