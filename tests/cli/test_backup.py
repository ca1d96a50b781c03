import io
import json
import os
import signal
import subprocess
import tarfile
import threading
from concurrent.futures import ThreadPoolExecutor

import pytest

from gateway import ToolContext, backup, tool
from gateway.config import Config
from gateway.core.decoding import convert
from gateway.errors import BadRequestError, ConflictError
from tests.support import needs
from tests.support.background import eventually
from tests.support.gateways import TOOLWAY, clean_environment, toolway
from tests.support.model import call, say
from tests.support.runs import ended, start, tool_results, waiting_for

PRICED = {"prices": {"test-model": {"input": 1000, "output": 2000}}}


@tool
async def credential_length(ctx: ToolContext) -> int:
    return len(await ctx.credential("shop"))


def saved(config):
    backup.save(config, output := io.BytesIO())
    return output.getvalue()


def files_in(folder):
    return {str(path.relative_to(folder)): path.read_bytes() for path in folder.rglob("*") if path.is_file()}


@pytest.fixture
def machine(tmp_path):
    """`machine(name, **files)` is a configuration whose workspaces hold these files."""

    def make(name, **files):
        config = Config(data_dir=tmp_path / name)
        config.workspaces.mkdir(parents=True)
        for file, content in files.items():
            (config.workspaces / file).write_bytes(content)
        return config

    return make


@pytest.mark.slow
def test_a_backup_taken_beside_a_busy_server_brings_everything_back_elsewhere(serve, model, tmp_path):
    model.always(say("Hi"))
    gateway = serve(credential_length, upstream=PRICED)
    admin_key = gateway.api("POST", "/api/keys", {"name": "ops", "admin": True})["key"]
    admin = gateway.using(admin_key)
    web_key = admin.api("POST", "/api/keys", {"name": "web", "usd_per_day": 0.02})["key"]
    web = gateway.using(web_key)
    token = web.create_session("s1", user="ann")["token"]
    web.api("PUT", "/api/users/ann/credentials/shop", {"value": "eight888"})
    web.http.put("/api/sessions/s1/files/notes/größe.txt", content=b"Kept").raise_for_status()
    request_id = web.post_chat("Remember this", headers={"x-session-id": "s1"}).headers["x-request-id"]
    admin.api("GET", f"/api/requests/{request_id}")
    done = threading.Event()

    def keep_busy():
        while not done.is_set():
            admin.chat("More", session="busy")

    with ThreadPoolExecutor() as pool:
        busy = pool.submit(keep_busy)
        made = toolway("backup", "all.tar.gz", cwd=tmp_path)
        refused = toolway("restore", "all.tar.gz", "--replace", cwd=tmp_path)
        done.set()
        busy.result()
    gateway.stop()
    restarted = {"upstream": PRICED, "data_dir": "new", "workspace_dir": "new-files"}
    serve(**restarted).stop()
    unasked = toolway("restore", "all.tar.gz", cwd=tmp_path)
    with (tmp_path / "all.tar.gz").open("rb") as file:
        restored = toolway("restore", "-", "--replace", cwd=tmp_path, stdin=file)
    gateway = serve(credential_length, **restarted)
    admin, web = gateway.using(admin_key), gateway.using(web_key)

    assert (made.returncode, restored.returncode) == (0, 0), made.stderr + restored.stderr
    assert (tmp_path / "all.tar.gz").stat().st_mode & 0o077 == 0
    assert "A running Toolway is using" in refused.stderr
    assert "Add --replace" in unasked.stderr
    assert gateway.post_chat().status_code == 401
    assert "Remember this" in str(web.entries("s1"))
    assert web.http.get("/api/sessions/s1/files/notes/größe.txt").content == b"Kept"
    assert gateway.using(token).call_tool("credential_length")["result"]["data"] == 8
    assert web.post_chat().json()["error"]["code"] == "insufficient_quota"
    assert admin.api("GET", f"/api/requests/{request_id}")["usd"] == 0.02
    assert admin.chat("And on", session="busy").text == "Hi"


@pytest.mark.slow
def test_the_knowledge_base_comes_back_with_its_uploads_and_its_folder(serve, tmp_path):
    needs.module("sentence_transformers")
    (tmp_path / "knowledge").mkdir()
    (tmp_path / "knowledge/leave.md").write_text("Everybody has 30 days of holiday.")
    gateway = serve()
    document = {"doc_id": "returns", "content": "Goods may be returned within a fortnight."}
    gateway.api("POST", "/api/knowledge/documents", {"documents": [document]})

    content = saved(gateway.kit.config)
    gateway.stop()
    moved = {"data_dir": tmp_path / "new", "rag": {"knowledge_dir": tmp_path / "new-documents"}}
    backup.restore(convert(moved, Config), io.BytesIO(content))
    gateway = serve(data_dir="new", rag={"knowledge_dir": "new-documents"})

    assert gateway.api("POST", "/api/knowledge/search", {"query": "fortnight"})["results"][0]["doc_id"] == "returns"
    assert files_in(tmp_path / "new-documents") == files_in(tmp_path / "knowledge")


def test_links_in_a_workspace_are_named_and_not_followed(machine, tmp_path):
    old, new = machine("old", **{"caf\udce9": b"Not UTF-8"}), machine("new")
    (tmp_path / "private").mkdir()
    (tmp_path / "private/secret").write_text("Not the workspace's")
    (old.workspaces / "folder").symlink_to(tmp_path / "private")
    (old.workspaces / "file").symlink_to(tmp_path / "private/secret")
    os.mkfifo(old.workspaces / "pipe")
    os.utime(old.workspaces / "caf\udce9", (1000, 1000))

    left_out = backup.save(old, output := io.BytesIO()).left_out
    backup.restore(new, io.BytesIO(output.getvalue()))

    assert sorted(path.name for path in left_out) == ["file", "folder", "pipe"]
    assert files_in(new.workspaces) == {"caf\udce9": b"Not UTF-8"}
    assert (new.workspaces / "caf\udce9").stat().st_mtime == 1000


def test_what_a_restore_replaces_is_kept_and_is_in_no_later_backup(machine):
    content, here = saved(machine("old", a=b"Old")), machine("here", b=b"Here")
    (here.data_dir / "sessions.db").write_text("Damaged")

    with pytest.raises(ConflictError):
        backup.restore(here, io.BytesIO(content))
    restored = backup.restore(here, io.BytesIO(content), replace=True)

    assert [files_in(folder) for folder in restored.set_aside] == [{"sessions.db": b"Damaged"}, {"b": b"Here"}]
    with tarfile.open(fileobj=io.BytesIO(saved(here))) as later:
        assert later.getnames()[1:] == ["workspaces", "workspaces/a"]


@pytest.mark.slow
def test_a_backup_can_replace_sessions_that_no_longer_open(serve):
    gateway = serve()
    gateway.create_session("s1")
    config = gateway.kit.config
    content = saved(config)
    gateway.stop()
    (config.data_dir / "sessions.db").write_text("Damaged")

    restored = backup.restore(config, io.BytesIO(content), replace=True)

    assert files_in(restored.set_aside[0])["sessions.db"] == b"Damaged"
    assert serve().api("GET", "/api/sessions/s1")["session_id"] == "s1"


def test_a_secret_that_was_withdrawn_since_the_backup_stays_withdrawn(serve, tmp_path):
    config = Config(data_dir=tmp_path / "here")
    gateway = serve(data_dir=config.data_dir)
    secrets = {"ops": gateway.api("POST", "/api/keys", {"name": "ops", "admin": True})["key"]}
    admin = gateway.using(secrets["ops"])
    for name in ("revoked", "rotated", "reused"):
        secrets[name] = admin.api("POST", "/api/keys", {"name": name})["key"]
    content = saved(config)
    admin.api("DELETE", "/api/keys/revoked")
    admin.api("DELETE", "/api/keys/reused")
    secrets["new"] = admin.api("POST", "/api/keys/rotated/rotate", {})["key"]
    secrets["namesake"] = admin.api("POST", "/api/keys", {"name": "reused", "reuse_name": True})["key"]
    gateway.stop()

    backup.restore(config, io.BytesIO(content), replace=True)

    gateway = serve(data_dir=config.data_dir)
    working = [name for name, secret in secrets.items() if gateway.using(secret).http.get("/api/tools").is_success]
    assert working == ["ops", "new"]


@pytest.mark.slow
@pytest.mark.parametrize("way", ["sqlite", "redis", "redis alone"])
def test_runs_that_were_unfinished_come_back_as_failed_and_do_nothing_again(shop, model, tmp_path, request, way):
    redis = None if way == "sqlite" else request.getfixturevalue("own_redis")
    settings = {"redis_url": redis and redis.url, "tools": {"pay": {"approval": True}}, "approvals": {"timeout": 9999}}
    gateway = shop.open(**settings)
    model.will(say("Early."), call("pay", amount=1), call("wait"))
    early = ended(gateway, start(gateway))
    waiting = start(gateway, session="s1")
    [approval] = waiting_for(gateway, waiting)
    working = start(gateway)
    shop.waiting.wait()
    gateway.api("PUT", "/api/sessions/s2/files/a", content=b"A file")
    toolway("backup", "all.tar.gz", cwd=tmp_path, check=True)
    if redis:
        names = [name for name in redis.client.scan_iter() if not name.startswith(b"toolway:lease:")]
        dump = {name: redis.client.dump(name) for name in names}
    model.always(say("Done."))
    shop.go_on.set()
    gateway.approve(approval)
    assert [ended(gateway, each).status for each in (waiting, working)] == ["completed"] * 2
    gateway.stop()
    asked = len(model.requests)

    if redis:
        redis.flush()
        for name, value in dump.items():
            redis.client.restore(name, 0, value)
    arguments = ["--runs-only"] if way == "redis alone" else ["all.tar.gz", "--replace"]
    toolway("restore", *arguments, cwd=tmp_path, check=True)
    gateway = shop.open(**settings)

    assert gateway.http.post(f"/api/approvals/{approval['id']}", json={"approve": True}).status_code == 404
    for response in (ended(gateway, waiting), ended(gateway, working)):
        assert (response.status, "backup that has been restored" in response.error.message) == ("failed", True)
    assert (shop.paid, len(model.requests), gateway.approvals()) == ([1], asked, [])
    assert ended(gateway, early).output_text == "Early."
    assert ended(gateway, start(gateway, "Was it paid?", session="s1")).status == "completed"
    assert "may or may not have taken effect" in tool_results(model.last)[0]


@pytest.mark.parametrize("depth", [16, 32])
def test_a_path_that_is_too_long_for_the_system_comes_back(serve, tmp_path, depth):
    route = "/api/sessions/s1/files/" + "/".join(["n" * 255] * depth)
    gateway = serve()
    gateway.api("PUT", route, content=b"Deep")

    backup.restore(Config(data_dir=tmp_path / "new"), io.BytesIO(saved(gateway.kit.config)))

    assert serve(data_dir="new").http.get(route).content == b"Deep"


def test_folders_without_end_are_named_and_spoil_nothing(machine):
    old, new = machine("old", z=b"Kept"), machine("new")
    folder = old.workspaces
    for _ in range(300):
        folder /= "d"
        folder.mkdir()

    [left_out] = backup.save(old, output := io.BytesIO()).left_out
    backup.restore(new, io.BytesIO(output.getvalue()))

    assert folder.is_relative_to(left_out)
    assert files_in(new.workspaces) == {"z": b"Kept"}


@pytest.mark.slow
def test_a_file_that_cannot_be_read_is_named_and_spoils_nothing(machine, tmp_path):
    old = machine(".toolway", locked=b"Locked", z=b"Kept")
    (old.workspaces / "locked").chmod(0)
    (old.workspaces / "shut").mkdir(mode=0)
    unprivileged = (needs.program("unshare"), "-U") if os.geteuid() == 0 else ()

    command = [*unprivileged, *TOOLWAY, "backup", "-"]
    made = subprocess.run(command, cwd=tmp_path, env=clean_environment(), capture_output=True, check=True)
    backup.restore(new := machine("new"), io.BytesIO(made.stdout))

    assert b"Left out 2" in made.stderr
    assert files_in(new.workspaces) == {"z": b"Kept"}


def test_the_folders_of_collections_and_names_like_our_own_are_included(tmp_path):
    def configured(root, **folders):
        collections = {name: {"dir": root / folder} for name, folder in folders.items()}
        return convert(
            {"data_dir": root / "data", "rag": {"knowledge_dir": root / "all", "collections": collections}}, Config
        )

    folders = {"hr": "all/teams/hr", "law": "law"}
    names = ["all/a.md", "all/teams/b.md", "all/teams/hr/c.md", "law/d.md", "all/.toolway-x", "law/.toolway-y/e.md"]
    names += ["data/workspaces/s/.toolway-x", "data/workspaces/s/.toolway-replaced-1/f"]
    for name in names:
        (tmp_path / "old" / name).parent.mkdir(parents=True, exist_ok=True)
        (tmp_path / "old" / name).write_text(name)
    content = saved(configured(tmp_path / "old", **folders))

    backup.restore(configured(tmp_path / "new", **folders), io.BytesIO(content))
    again = backup.restore(configured(tmp_path / "new", law="law"), io.BytesIO(content), replace=True)

    assert {name: text for name, text in files_in(tmp_path / "new").items() if name in names} == files_in(
        tmp_path / "old"
    )
    assert (again.unplaced, again.kept_documents) == ({"hr"}, {tmp_path / "new/all", tmp_path / "new/law"})


@pytest.mark.slow
@pytest.mark.parametrize("command", ["backup", "restore"])
@pytest.mark.parametrize("stop", [signal.SIGTERM, signal.SIGHUP, signal.SIGINT, signal.SIGKILL])
def test_a_stopped_command_leaves_no_scratch_folder(machine, tmp_path, command, stop):
    """Each waits on its pipe, half way. What a killed one leaves goes with the next."""
    content = saved(machine(".toolway", a=os.urandom(2_000_000)))
    (tmp_path / "whole.tar.gz").write_bytes(content)
    (tmp_path / "temporary").mkdir()
    environment = {"TMPDIR": str(tmp_path / "temporary")}
    options = ["--replace"] if command == "restore" else []

    def scratch():
        return list(tmp_path.rglob(".toolway-scratch-*"))

    with subprocess.Popen(
        ["env", "--default-signal", *TOOLWAY, command, "-", *options],
        cwd=tmp_path,
        env=clean_environment(**environment),
        stdin=subprocess.PIPE,
        stdout=subprocess.PIPE,
    ) as process:
        if command == "restore":
            process.stdin.write(content[:1_000_000])
            process.stdin.flush()
        else:
            process.stdout.read(1)
        eventually(scratch)
        process.send_signal(stop)
        process.stdout.read()

    assert process.returncode != 0
    if stop == signal.SIGKILL:
        with (tmp_path / "whole.tar.gz").open("rb") as whole:
            toolway(command, "-", *options, cwd=tmp_path, env=environment, stdin=whole, errors="replace", check=True)
    assert scratch() == []
    assert (tmp_path / ".toolway/workspaces/a").stat().st_size == 2_000_000


def archive(version, name, kind=tarfile.REGTYPE):
    manifest = json.dumps({"version": version, "created_at": "2026-01-01T00:00:00Z"}).encode()
    with tarfile.open(fileobj=(output := io.BytesIO()), mode="w:gz") as tar:
        first, second = tarfile.TarInfo("toolway-backup.json"), tarfile.TarInfo(name)
        first.size, second.type = len(manifest), kind
        tar.addfile(first, io.BytesIO(manifest))
        tar.addfile(second)
    return output.getvalue()


@pytest.mark.parametrize(
    ("spoil", "problem"),
    [
        (lambda whole: b"", "not a whole backup"),
        (lambda whole: b"Some text", "not a whole backup"),
        (lambda whole: whole[:-4], "not a whole backup"),
        (lambda whole: whole[:50_000] + bytes([whole[50_000] ^ 1]) + whole[50_001:], "not a whole backup"),
        (lambda whole: archive(1, "workspaces/../../outside"), "it holds"),
        (lambda whole: archive(1, "data/toolway.yaml"), "it holds"),
        (lambda whole: archive(1, "workspaces/link", tarfile.SYMTYPE), "it holds"),
        (lambda whole: archive(3, "workspaces/a"), "Upgrade Toolway"),
    ],
)
def test_a_backup_that_is_not_whole_changes_nothing(machine, tmp_path, spoil, problem):
    content, here = spoil(saved(machine("old", a=os.urandom(100_000)))), machine("here", b=b"Here")
    before = sorted(tmp_path.rglob("*"))

    with pytest.raises(BadRequestError, match=problem):
        backup.restore(here, io.BytesIO(content), replace=True)

    assert sorted(tmp_path.rglob("*")) == before
