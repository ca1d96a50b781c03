"""Export and import."""

import json
from datetime import UTC
from pathlib import Path

import pytest

from gateway.errors import BadRequestError, ConflictError, GoneError
from gateway.session import SessionManager
from gateway.session.transfer import export_session, import_sessions
from tests.support.gateways import user
from tests.support.model import say

pytestmark = pytest.mark.anyio

EXPORT = (Path(__file__).parents[1] / "fixtures" / "format-1" / "sessions.jsonl").read_bytes()


async def exported(sessions):
    every = sessions.list_sessions(key=None, deleted=True)
    return b"".join([lines async for session in every async for lines in export_session(session, UTC)])


def lasting(export):
    """Its lines, less the fields that an import renews, and with those that format 1 leaves out."""
    lines = [json.loads(line) for line in export.splitlines()]
    for line in lines:
        for name in ("uid", "stamp", "last_active"):
            line.get("session", {}).pop(name, None)
        if line.get("version") == 1:
            line.update(version=2, usd_spent=0, session={"collections": None, "max_usd": None} | line["session"])
            if line["session"]["last_entry"] and not line["session"]["user"]:
                line["unattributed"] = line["session"]["last_entry"]
    return lines


def changed(change):
    """The export, after `change` has had the lines of the session `trip`."""
    lines = [json.loads(line) for line in EXPORT.splitlines()]
    change(lines[max(index for index, line in enumerate(lines) if "format" in line) :])
    return "\n".join(map(json.dumps, lines)).encode()


async def test_an_export_goes_into_any_store_and_comes_out_the_same(sessions):
    assert await import_sessions(sessions, EXPORT) == ["long", "trip"]

    assert lasting(await exported(sessions)) == lasting(EXPORT)
    with pytest.raises(GoneError):
        await sessions.get_or_create_session("deleted")


async def test_a_long_tape_moves_whole_and_finds_its_files(sessions, tmp_path):
    source = SessionManager(workspaces=tmp_path / "workspaces")
    session = await source.create_session("s1")
    for number in range(1200):
        await session.add_message(user(str(number)))

    await import_sessions(sessions, await exported(source))

    moved = await sessions.get_session("s1")
    assert await moved.get_messages() == await session.get_messages()
    assert moved.workspace == session.workspace


@pytest.mark.parametrize("store", ["sqlite", "redis"])
def test_a_budget_moves_with_what_was_spent_of_it(serve, model, request, store):
    redis_url = request.getfixturevalue("redis_url") if store == "redis" else None
    gateway = serve(upstream={"prices": {"test-model": {"input": 1000, "output": 2000}}}, redis_url=redis_url)
    model.always(say("Hi"))
    gateway.create_session("s1", max_usd=0.03, collections=["hr"])
    gateway.post_chat(gateway={"session_id": "s1"})
    export = gateway.http.get("/api/sessions/s1/export").content
    gateway.api("DELETE", "/api/sessions/s1")

    gateway.api("POST", "/api/session-imports", content=export)

    moved = gateway.api("GET", "/api/sessions/s1")
    assert (moved["max_usd"], moved["collections"], lasting(export)[0]["usd_spent"]) == (0.03, ["hr"], 0.02)
    assert [gateway.post_chat(text, gateway={"session_id": "s1"}).status_code for text in "AB"] == [200, 429]


async def test_an_import_under_another_key_does_not_reach_the_files():
    sessions = SessionManager()
    await import_sessions(sessions, EXPORT)
    await import_sessions(sessions, EXPORT, key="other")

    first, second = [await sessions.get_session("trip", key=key) for key in ("default", "other")]

    assert first.workspace != second.workspace
    assert first.record.uid != second.record.uid


async def test_an_export_saved_on_windows_reads_the_same():
    sessions = SessionManager()

    await import_sessions(sessions, b"\xef\xbb\xbf" + EXPORT.replace(b"\n", b"\r\n\r\n"))

    assert lasting(await exported(sessions)) == lasting(EXPORT)


async def test_an_id_in_use_adds_nothing():
    sessions = SessionManager()
    await sessions.create_session("trip")

    with pytest.raises(ConflictError, match="'trip' already exists"):
        await import_sessions(sessions, EXPORT)
    with pytest.raises(ConflictError, match="twice"):
        await import_sessions(sessions, EXPORT * 2)

    assert await sessions.get_session("long") is None


FAULTS = {
    "is empty": b"\n",
    "not UTF-8": EXPORT.decode().encode("utf-16"),
    "not valid JSON": EXPORT[:-20],
    "cut short": EXPORT.rstrip().rpartition(b"\n")[0],
    "Line 1 of the export: format is missing": b'{"role": "user", "content": "Hi"}',
    "format version 3": changed(lambda lines: lines[0].update(version=3)),
    "usd_spent": changed(lambda lines: lines[0].update(usd_spent=-1)),
    "session_id must be": changed(lambda lines: lines[0]["session"].update(session_id="../x")),
    "the next entry is 2": changed(lambda lines: lines[2].update(id=7)),
    "parent_id is not an earlier message": changed(lambda lines: lines[2].update(parent_id=2)),
    "created_at is out of range": changed(lambda lines: lines[2].update(created_at="0001-01-01T00:00:00+14:00")),
    "the result of no waiting call": changed(lambda lines: lines[4]["message"].update(tool_call_id="other")),
    "a call that has no result": changed(lambda lines: lines[4].update(message=user("Hi"))),
    "summary stands for": changed(lambda lines: lines[3].update(summary={"text": "", "start": 0, "end": 99})),
}


@pytest.mark.parametrize("complaint", FAULTS)
async def test_a_fault_is_named_and_adds_nothing(complaint):
    sessions = SessionManager()

    with pytest.raises(BadRequestError, match=complaint):
        await import_sessions(sessions, FAULTS[complaint])

    assert await exported(sessions) == b""


@pytest.mark.parametrize(
    ("context", "cause"), [([0] * 2000, "limits.json_values"), ("x" * 300_000, "context")], ids=["values", "bytes"]
)
def test_a_line_past_a_requests_limits_is_imported_only_by_the_operator(serve, context, cause):
    gateway = serve(limits={"json_values": 1000})
    export = changed(lambda lines: lines[0]["session"].update(context=context))

    refused = gateway.http.post("/api/session-imports", content=export)

    assert (refused.status_code, cause in refused.text, "toolway sessions import" in refused.text) == (413, True, True)
    assert gateway.api("GET", "/api/sessions")["sessions"] == []
    assert gateway.run(import_sessions(gateway.kit.sessions, export))
