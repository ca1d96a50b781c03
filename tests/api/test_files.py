"""A session's files, over HTTP and through the tools."""

import http.client
import os
import random
from contextlib import closing
from urllib.parse import quote

import pytest

from tests.support.model import call, say

FILES = "/api/sessions/s1/files"
KEYS = [{"name": "ops", "key": "ops-secret-for-tests", "admin": True}, {"name": "web", "key": "web-secret-for-tests"}]
SALES = "\ufeffSales 2024;\r\n\r\nregion;amount\r\nNorth;1.200,50\r\nSouth;80,00\r\nNorth;99,50\r\n".encode()


def upload(gateway, path, content):
    response = gateway.http.put(f"{FILES}/{quote(path)}", content=content)
    assert response.status_code == 200, response.text
    return response.json()


def names(gateway, **options):
    return [file["path"] for file in gateway.api("GET", FILES, **options)["files"]]


def begin_upload(gateway, path, length, start=b""):
    """A connection that has sent only the start of its body, to the path exactly as it is given."""
    connection = http.client.HTTPConnection(gateway.url.removeprefix("http://"), timeout=60)
    connection.request("PUT", f"{FILES}/{path}", start, {"content-length": str(length)})
    return closing(connection)


def test_user_uploads_sales_asks_for_a_report_and_downloads_it(serve, model):
    gateway = serve(keys=KEYS, tools={"python_exec": {}})
    browser = gateway.using(gateway.create_session("s1", model="agent")["token"])
    model.will(
        call("file_list"),
        call(
            "data_analysis", path="sales.csv", sql="SELECT region, sum(amount) AS total FROM data GROUP BY 1 ORDER BY 1"
        ),
        call("file_write", path="out/report.md", content="North: 1300\nSouth: 80\n"),
        call("python_exec", code="with open('out/report.md', 'a') as file: file.write(f'All: {1300 + 80}')"),
        say("The report is in out/report.md."),
    )

    upload(browser, "sales.csv", SALES)
    reply = browser.chat("Write a report on my sales.", model="agent")

    listing, totals, *_ = (result["data"] for result in reply.results)
    assert [file["path"] for file in listing["files"]] == ["sales.csv"]
    assert totals["rows"] == [{"region": "North", "total": 1300}, {"region": "South", "total": 80}]
    assert names(browser) == ["out", "out/report.md", "sales.csv"]
    assert browser.http.get(f"{FILES}/out/report.md").text == "North: 1300\nSouth: 80\nAll: 1380"


@pytest.mark.parametrize(("tool", "arguments"), [("file_read", {}), ("data_analysis", {"sql": "FROM data"})])
def test_cached_read_follows_changes_to_the_file(gateway, tool, arguments):
    def read():
        answer = gateway.call_tool(tool, {"path": "a.csv", **arguments}, session="s1")
        return answer["formatted"], answer["metadata"]["cached"]

    upload(gateway, "a.csv", b"word\none\n")
    first, second = read(), read()
    upload(gateway, "a.csv", b"word\ntwo\n")
    uploaded = read()
    gateway.call_tool("file_write", {"path": "a.csv", "content": "word\nsix\n"}, session="s1")
    written = read()
    gateway.api("DELETE", f"{FILES}/a.csv")

    assert "one" in first[0]
    assert second == (first[0], True)
    assert uploaded == (first[0].replace("one", "two"), False)
    assert written == (first[0].replace("one", "six"), False)
    assert "does not exist" in read()[0]


@pytest.mark.parametrize("size", [0, 3_000_000])
def test_bytes_come_back_unchanged(gateway, size):
    content = random.Random(1).randbytes(size)

    assert upload(gateway, "a.bin", iter([content[:1000], content[1000:]]))["size"] == size
    download = gateway.http.get(f"{FILES}/a.bin")

    assert download.content == content
    assert download.headers["content-length"] == str(size)


def test_a_form_is_refused_rather_than_stored_as_the_file(gateway):
    path = "/api/sessions/s1/files/sales.csv"

    response = gateway.http.put(path, files={"file": ("sales.csv", b"a,b\n1,2\n")})

    assert (response.status_code, "not a form" in response.text) == (400, True)
    assert gateway.http.get(path).status_code == 404


def test_names_are_kept_as_they_were_sent(gateway):
    sent = ["100% #1?.csv", "a b+c.txt", "a%20b+c.txt", "files", "报告.md"]

    for name in sent:
        assert upload(gateway, name, name.encode())["path"] == name

    assert names(gateway) == sent
    assert [gateway.http.get(f"{FILES}/{quote(name)}").text for name in sent] == sent


def test_download_is_an_attachment_never_a_page(gateway):
    upload(gateway, 'out/é";.html', b"<script>alert(1)</script>")

    headers = gateway.http.get(FILES + quote('/out/é";.html')).headers

    assert headers["content-disposition"] == "attachment; filename=\"___.html\"; filename*=UTF-8''%C3%A9%22%3B.html"
    assert headers["content-type"] == "application/octet-stream"
    assert headers["x-content-type-options"] == "nosniff"
    assert "sandbox" in headers["content-security-policy"]


def test_bad_paths_are_refused(gateway, tmp_path):
    gateway.create_session("s1")

    for path in ["../a", "%2E%2E%2Fa", quote(str(tmp_path / "a"), safe=""), "folder/", "a%00b", "a%0Ab", "%FF"]:
        with begin_upload(gateway, path, 1, b"x") as connection:
            assert (path, connection.getresponse().status) == (path, 400)

    assert names(gateway) == []
    assert not (tmp_path / "a").exists()


def test_link_that_leads_out_is_not_served(gateway, tmp_path):
    upload(gateway, "mine.txt", b"")
    next(tmp_path.rglob("mine.txt")).with_name("link").symlink_to(gateway.config_file)

    response = gateway.http.get(f"{FILES}/link")

    assert response.status_code == 400
    assert "leads out" in response.json()["error"]["message"]


def test_missing_file_or_session_is_404(gateway):
    assert gateway.http.get(FILES).status_code == 404
    upload(gateway, "a", b"x")

    assert gateway.api("DELETE", f"{FILES}/a") == {"path": "a", "deleted": True}
    assert [gateway.http.request(method, f"{FILES}/a").status_code for method in ("GET", "DELETE")] == [404, 404]


def test_upload_past_the_limit_is_refused_before_its_body_is_sent(serve):
    with begin_upload(serve(limits={"upload_bytes": 1000}), "a", 1001) as connection:
        response = connection.getresponse()

        assert response.status == 413
        assert b"limits.upload_bytes" in response.read()


@pytest.mark.parametrize(("limit", "named"), [("upload_bytes", "limits.upload_bytes"), ("workspace_bytes", "quota")])
def test_upload_of_unknown_length_that_is_too_large_leaves_the_old_file(serve, limit, named):
    gateway = serve(limits={limit: 1000, "body_bytes": 10})
    upload(gateway, "a", b"x" * 1000)

    response = gateway.http.put(f"{FILES}/a", content=iter([b"y" * 1000, b"y"]))

    assert response.status_code == 413
    assert named in response.json()["error"]["message"]
    assert gateway.http.get(f"{FILES}/a").content == b"x" * 1000


def test_stalled_upload_holds_up_no_other_and_leaves_nothing(gateway, tmp_path):
    upload(gateway, "a", b"old")

    with begin_upload(gateway, "a", 1000, b"new"):
        upload(gateway, "b", b"")

    assert gateway.http.get(f"{FILES}/a").content == b"old"
    assert sorted(name for _, _, files in os.walk(tmp_path / ".toolway/workspaces") for name in files) == ["a", "b"]


def test_files_are_private_to_their_key_and_session(serve):
    ops = serve(keys=KEYS)
    web = ops.using("web-secret-for-tests")
    upload(web, "web.txt", b"")
    upload(ops, "ops.txt", b"")
    other = web.using(web.create_session("s2")["token"])

    assert (names(web), names(ops), names(ops, params={"key": "web"})) == (["web.txt"], ["ops.txt"], ["web.txt"])
    for method in ("GET", "PUT", "DELETE"):
        assert web.http.request(method, f"{FILES}/ops.txt?key=ops").status_code == 403
        assert other.http.request(method, f"{FILES}/web.txt").status_code == 403
        assert ops.using(None).http.request(method, f"{FILES}/ops.txt").status_code == 401


def test_files_end_with_their_session_and_no_upload_revives_a_restricted_one(gateway):
    gateway.create_session("s1", allowed_tools=["file_read"])
    upload(gateway, "a", b"x")

    gateway.api("DELETE", "/api/sessions/s1")

    assert gateway.http.put(f"{FILES}/a", content=b"x").status_code == 410
    gateway.create_session("s1")
    assert names(gateway) == []


def test_code_that_runs_too_long_is_stopped(serve):
    gateway = serve(tools={"python_exec": {"timeout": 0.5}})

    result = gateway.call_tool("python_exec", {"code": "while True: pass"}, session="s1")["result"]

    assert "timed out after 0.5 s" in result["error"]
