"""The /api/sessions routes."""

import json
from urllib.parse import quote

import pytest

from tests.support.background import eventually
from tests.support.model import call, say

KEYS = [{"name": name, "key": f"{name}-secret-for-tests", "admin": name == "ops"} for name in ("web", "app", "ops")]


def test_a_session_is_created_read_and_deleted(gateway):
    spec = {"allowed_tools": ["calculator"], "mode": "auto", "user": "ann", "context": [1], "ttl": 60, "max_tokens": 9}
    made = gateway.create_session(**spec)
    path = f"/api/sessions/{made['session_id']}"

    assert made.pop("token")
    assert made.items() >= spec.items()
    assert gateway.api("GET", path) == made
    assert gateway.http.post("/api/sessions", json={"session_id": made["session_id"]}).status_code == 409
    assert gateway.api("DELETE", path)["deleted"]
    assert [gateway.http.get(each).status_code for each in (path, "/api/sessions/nonesuch")] == [410, 404]


def test_a_mistyped_restriction_is_refused_not_ignored(gateway):
    gateway.create_session("s1", allowed_tools=[])

    for body in ({"allowed_tool": []}, {"allowed_tools": "calculator"}, {"ttl": -1}, {"mode": "automatic"}):
        assert gateway.http.post("/api/sessions", json=body).status_code == 400
    assert gateway.http.put("/api/sessions/s1/tools", json={}).status_code == 400
    assert [each["allowed_tools"] for each in gateway.api("GET", "/api/sessions")["sessions"]] == [[]]


def test_a_denial_wins_until_it_is_lifted_or_reset(gateway):
    gateway.create_session("s1", allowed_tools=["file_*"])

    def after(method, path, body=None):
        gateway.api(method, f"/api/sessions/s1/tools{path}", body)
        return {each["name"] for each in gateway.api("GET", "/api/tools", headers={"x-session-id": "s1"})["tools"]}

    assert after("DELETE", "/file_write") == {"file_read", "file_list"}
    assert after("PUT", "", {"allowed_tools": ["file_write", "file_read"]}) == {"file_read"}
    assert after("PUT", "/file_write") == {"file_read", "file_write"}
    assert after("DELETE", "/file_*") == set()
    assert after("PUT", "", {"allowed_tools": None}) > {"file_read", "calculator"}


def test_sessions_and_entries_are_paged(gateway):
    for name in "cab":
        gateway.create_session(name)
        gateway.call_tool("calculator", {"expression": "1"}, session="c")

    for path, name, field, expected in [
        ("", "sessions", "session_id", "abc"),
        ("/c/entries", "entries", "id", (1, 2, 3)),
    ]:
        first = gateway.api("GET", f"/api/sessions{path}?limit=2")
        second = gateway.api("GET", f"/api/sessions{path}?limit=2&after={first['next']}")
        assert ([each[field] for each in first[name] + second[name]], second["next"]) == (list(expected), None)


def test_ids_are_per_key_and_only_an_admin_reaches_anothers(serve, model):
    web = serve(keys=KEYS)
    app, ops = web.using("app-secret-for-tests"), web.using("ops-secret-for-tests")
    model.always(say("Noted."))
    web.chat("Private", session="s1")

    assert [each.http.get("/api/sessions/s1").status_code for each in (app, ops)] == [404, 404]
    app.chat("Hi", session="s1")
    assert model.last.texts == ["Hi"]
    for request in ("GET /s1", "GET /s1/entries", "GET /s1/export", "DELETE /s1", "POST /s1/token", "POST ", "GET "):
        method, path = request.split(" ")
        assert app.http.request(method, f"/api/sessions{path}?key=web").status_code == 403
    assert app.http.post("/api/session-imports?key=web").status_code == 403
    assert "Private" in ops.http.get("/api/sessions/s1/entries?key=web").text


def test_an_import_goes_to_the_key_that_sends_it_whatever_the_file_says(serve):
    web = serve(keys=KEYS)
    token = web.create_session("s1")["token"]
    export = web.http.get("/api/sessions/s1/export").content
    web.api("DELETE", "/api/sessions/s1")
    app = web.using("app-secret-for-tests")

    assert app.api("POST", "/api/session-imports", content=export) == {"imported": ["s1"]}

    assert app.api("GET", "/api/sessions/s1")["key"] == "app"
    assert web.http.get("/api/sessions/s1").status_code == 404
    assert web.using(token).http.get("/api/tools").status_code == 401


def test_times_are_shown_in_the_configured_zone(serve):
    gateway = serve(sessions={"timezone": "Asia/Shanghai"})
    gateway.call_tool("calculator", {"expression": "1"}, session="s1")

    session, [entry] = gateway.api("GET", "/api/sessions/s1"), gateway.entries("s1")
    header, line = map(json.loads, gateway.http.get("/api/sessions/s1/export").text.splitlines())

    times = [session["last_active"], *(each["created_at"] for each in (session, entry, header["session"], line))]
    assert [each[-6:] for each in times] == ["+08:00"] * 5


def test_an_id_is_never_a_path(gateway, tmp_path):
    write = {"path": "note", "content": "x"}
    for bad in ("../../x", "..", ".", "a/b", "a\\b", "/etc", "x" * 10_000, "a\0b", "a\nb", " a", ""):
        body = {"arguments": write, "gateway": {"session_id": bad}}
        assert gateway.http.post("/api/tools/file_write", json=body).status_code == 400
        assert gateway.http.post("/api/sessions", json={"session_id": bad}).status_code == 400
    assert gateway.post_chat(headers={"x-session-id": "x" * 10_000}).status_code == 400

    odd = ["..x", "会话 1", "a?b#c", "%2e%2e%2f", "a%41", "{a}", "*", "'; --", "x" * 200]
    for session_id in odd:
        gateway.call_tool("file_write", write, headers={"x-session-id": session_id.encode()})
        assert gateway.api("GET", f"/api/sessions/{quote(session_id, safe='')}")["session_id"] == session_id
    folders = [note.parent for note in tmp_path.rglob("note")]
    assert len(folders) == len(odd)
    assert all(folder.name.isalnum() and folder.parent.name == "sessions" for folder in folders)


@pytest.mark.parametrize("store", ["sqlite", "redis"])
def test_nothing_of_a_deleted_session_is_left_but_its_audit_trail(
    serve, model, tmp_path, redis_url, shared_redis, store
):
    gateway = serve(redis_url=redis_url if store == "redis" else None)
    gateway.create_session("s1", allowed_tools=["file_*"], user="zebra", context="zebra")
    model.will(call("file_write", path="a", content="zebra " * 9000), call("file_read", path="a"), say("zebra said"))
    gateway.chat("zebra said", mode="auto", session="s1", headers={"Idempotency-Key": "1"})

    def holders(text=b"zebra"):
        shared_redis.client.config_set("rdbcompression", "no")
        keys = [key for key in shared_redis.client.scan_iter() if text in (shared_redis.client.dump(key) or b"")]
        return keys + [file.stem for file in tmp_path.rglob("*") if file.is_file() and text in file.read_bytes()]

    assert len([each for each in holders() if each != "ledger"]) >= 2
    gateway.api("DELETE", "/api/sessions/s1")
    assert set(holders()) == {"ledger"}, "it keeps the user's name, and the calls' arguments"
    assert holders(b"zebra said") == []
    assert gateway.api("GET", "/api/cache")["size"] == 0


def test_expired_sessions_are_cleaned_up_without_being_asked_for(serve, tmp_path):
    gateway = serve(sessions={"ttl": 0.5})
    gateway.create_session("s1", ttl=1.5)
    assert gateway.call_tool("file_write", {"path": "note", "content": "x"}, session="s1")["result"]["success"]

    assert eventually(lambda: not any((tmp_path / ".toolway/workspaces/sessions").iterdir()))
