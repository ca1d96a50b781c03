import io
import os
import threading
from concurrent.futures import ThreadPoolExecutor
from contextlib import suppress

import pytest

from gateway.tools.files import Workspace, WorkspaceError
from gateway.tools.files.media import save_new


@pytest.fixture
def workspace(tmp_path):
    (tmp_path / "root").mkdir()
    (tmp_path / "outside").mkdir()
    (tmp_path / "outside/secret.txt").write_text("secret")
    return Workspace(tmp_path / "root", quota_bytes=100)


def read(workspace, path):
    with workspace.open(path) as file:
        return file.read()


def refusal(action, *arguments):
    with pytest.raises(WorkspaceError) as caught:
        action(*arguments)
    return caught.value


def test_write_makes_parents_and_is_listed_read_and_deleted(workspace):
    written = workspace.write("./报告/2024//a b.txt", io.BytesIO(b"hello"))

    assert (written.path, written.size) == ("报告/2024/a b.txt", 5)
    assert read(workspace, written.path) == b"hello"
    assert [(f.path, f.type) for f in workspace.list()] == [("报告", "folder")]
    assert [f.path for f in workspace.list("报告", recursive=True)] == ["报告/2024", "报告/2024/a b.txt"]
    workspace.delete(written.path)
    assert refusal(workspace.open, written.path).status == 404


def test_workspace_that_was_never_used_is_empty(tmp_path):
    workspace = Workspace(tmp_path / "new", 100)

    assert workspace.list() == []
    assert refusal(workspace.delete, "a").status == 404
    assert workspace.write("a", b"").size == 0


@pytest.mark.parametrize(
    "path", ["../outside/secret.txt", "a/../../outside/secret.txt", "{outside}/secret.txt", "a\0b", "\ud800", "x" * 300]
)
def test_bad_paths_are_refused_by_every_method(workspace, tmp_path, path):
    path = path.replace("{outside}", str(tmp_path / "outside"))

    for action in (workspace.open, workspace.delete, workspace.list, lambda path: workspace.write(path, b"x")):
        error = refusal(action, path)
        assert error.status == 400
        assert str(tmp_path) not in str(error)
    assert (tmp_path / "outside/secret.txt").read_text() == "secret"


@pytest.mark.parametrize("path", ["absolute", "relative", "folder/secret.txt", "chain"])
def test_links_that_lead_out_are_refused(workspace, tmp_path, path):
    (workspace.root / "absolute").symlink_to(tmp_path / "outside/secret.txt")
    (workspace.root / "relative").symlink_to("../outside/secret.txt")
    (workspace.root / "folder").symlink_to("../outside")
    (workspace.root / "chain").symlink_to("relative")

    assert "leads out" in str(refusal(workspace.open, path))
    assert "leads out" in str(refusal(workspace.write, path, b"x"))
    assert "leads out" in str(refusal(workspace.list, path))
    assert {f.type for f in workspace.list(recursive=True)} == {"link"}
    assert (tmp_path / "outside/secret.txt").read_text() == "secret"


def test_link_inside_is_followed_and_deleting_it_keeps_its_target(workspace):
    workspace.write("data/v1.txt", b"one")
    workspace.write("other/keep", b"")
    (workspace.root / "other/latest").symlink_to("../data/v1.txt")

    assert read(workspace, "other/latest") == b"one"
    workspace.delete("other/latest")
    assert read(workspace, "data/v1.txt") == b"one"


def test_what_code_may_plant_neither_hangs_nor_breaks_anything(workspace):
    os.mkfifo(workspace.root / "pipe")
    (workspace.root / "loop").symlink_to("loop")
    (workspace.root / "old").touch()
    os.utime(workspace.root / "old", (0, 2**40))

    assert "not a regular file" in str(refusal(workspace.open, "pipe"))
    assert "too many" in str(refusal(workspace.open, "loop"))
    assert [f.type for f in workspace.list()] == ["link", "file", "other"]


def test_folder_swapped_for_a_link_during_reads_never_leads_out(workspace):
    workspace.write("real/secret.txt", b"mine")
    (workspace.root / "link").symlink_to("../outside")
    stop = threading.Event()

    def swap():
        while not stop.is_set():
            for name in ("real", "link"):
                (workspace.root / name).rename(workspace.root / "door")
                (workspace.root / "door").rename(workspace.root / name)

    seen = []
    with ThreadPoolExecutor() as pool:
        swapping = pool.submit(swap)
        while len(seen) < 50 and not swapping.done():
            with suppress(WorkspaceError):
                seen.append(read(workspace, "door/secret.txt"))
        stop.set()

    assert set(seen) == {b"mine"}


def test_write_past_the_quota_changes_nothing(workspace):
    workspace.write("a", b"x" * 60)

    assert refusal(workspace.write, "new/b", b"x" * 41).status == 413
    assert refusal(workspace.write, "a", b"y" * 101).status == 413
    assert os.listdir(workspace.root) == ["a"]  # noqa: PTH208
    assert read(workspace, "a") == b"x" * 60
    assert workspace.write("a", b"y" * 100).size == 100


def test_writers_at_once_share_one_quota(workspace):
    def write(number):
        with suppress(WorkspaceError):
            workspace.write(f"file{number}", b"x" * 30)

    with ThreadPoolExecutor(8) as pool:
        list(pool.map(write, range(8)))

    assert len(workspace.list()) == 3


def test_file_keeps_its_old_content_until_a_write_is_whole(workspace):
    workspace.write("a", b"old")
    during = []

    class Upload(io.BytesIO):
        def read(self, size):
            during.append((read(workspace, "a"), len(workspace.list())))
            return super().read(1)

    workspace.write("a", Upload(b"new"))

    assert set(during) == {(b"old", 1)}
    assert read(workspace, "a") == b"new"


def test_folders_and_files_are_not_mistaken_for_each_other(workspace):
    workspace.write("folder/file", b"x")

    assert "a folder" in str(refusal(workspace.open, "folder"))
    assert "names a folder" in str(refusal(workspace.write, "new/", b"x"))
    assert refusal(workspace.write, "folder", b"x").status == 400
    assert refusal(workspace.write, "folder/file/below", b"x").status == 400
    assert "not empty" in str(refusal(workspace.delete, "folder"))


def test_remains_of_a_killed_write_do_not_hold_the_quota(workspace):
    (workspace.root / ".toolway-partial-0123").write_bytes(b"x" * 90)

    assert workspace.write("a", b"x" * 100).size == 100
    assert "reserved" in str(refusal(workspace.write, ".toolway-partial-mine", b""))


def test_a_file_that_is_sent_again_replaces_no_copy_that_has_been_edited(workspace):
    edited = []
    for number in range(3):
        edited.append(save_new(workspace, "sales.csv", b"original"))
        workspace.write(edited[-1], f"edit {number}".encode())

    latest = save_new(workspace, "sales.csv", b"original")

    assert [read(workspace, path) for path in [*edited, latest]] == [b"edit 0", b"edit 1", b"edit 2", b"original"]
    assert save_new(workspace, "sales.csv", b"original") == latest
