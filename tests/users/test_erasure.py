"""Listing, exporting and erasing users. Each user's words hold their name, so one search finds both."""

import asyncio
import io
import json
import sqlite3
import threading
import zipfile
from concurrent.futures import ThreadPoolExecutor

import pytest

from gateway import ToolContext, tool
from tests.dashboard.pages import Page
from tests.support import runs
from tests.support.background import eventually
from tests.support.gateways import function, result, toolway
from tests.support.issuer import STAFF
from tests.support.model import call, say
from tests.users.conftest import ADMIN, KEYS

pytestmark = pytest.mark.slow

ANN = "annika"
BOB = "bobbin"
only_sqlite = pytest.mark.parametrize("kind", ["sqlite"])


def as_user(name, **more):
    return {"x-user-id": name} | more


def erase(gateway, name, **params):
    return gateway.api("DELETE", f"/api/users/{name}", params=params)


def listed(gateway, **params):
    return [each["user"] for each in gateway.api("GET", "/api/users", params=params)["users"]]


def exported(gateway, name):
    reply = gateway.http.get(f"/api/users/{name}/export")
    assert (reply.status_code, reply.headers["content-type"]) == (200, "application/zip")
    with zipfile.ZipFile(io.BytesIO(reply.content)) as archive:
        return {name: archive.read(name).decode() for name in archive.namelist()}


def wait_for_approval(gateway, name):
    response = gateway.openai.responses.create(model="agent", input=f"refund for {name}", user=name, background=True)
    admin = gateway.using(ADMIN)
    return response, eventually(lambda: next((each for each in admin.approvals() if each["user"] == name), None))


def use_everything(gateway, name):
    """Names the user in every way that there is. Returns the id of a stored response."""
    create = gateway.openai.responses.create
    header = as_user(name)
    gateway.chat(f"relayed for {name}", user=name)
    gateway.chat(f"look_up for {name}", model="agent", session=f"chat-of-{name}", safety_identifier=name)
    gateway.chat(f"file_write for {name}", model="agent", session=f"chat-of-{name}", headers=header)
    gateway.chat(f"file_write without a session for {name}", model="agent", user=name)
    gateway.chat(f"once for {name}", model="agent", headers=as_user(name, **{"idempotency-key": "k"}))
    gateway.chat(f"locate for {name}", model="agent", user=name, tools=[function("locate", text="string")])
    gateway.chat(f"large for {name} " * 5000, session=f"large-of-{name}", user=name, model="agent")
    message = {"role": "user", "content": f"by Messages for {name}"}
    body = {"model": "agent", "max_tokens": 9, "messages": [message], "metadata": {"user_id": name}}
    gateway.api("POST", "/v1/messages", body | {"gateway": {"session_id": f"messages-of-{name}"}})
    token = gateway.create_session(f"own-of-{name}", user=name, context={"about": name})["token"]
    gateway.using(token).chat(f"look_up by token for {name}", model="agent")
    gateway.create_session(f"deleted-of-{name}", user=name)
    gateway.using(ADMIN).api("DELETE", f"/api/sessions/deleted-of-{name}?key=web")
    gateway.api("PUT", f"/api/sessions/files-of-{name}/files/{name}.txt", content=f"By {name}", headers=header)
    gateway.api("POST", "/v1/conversations", {"metadata": {"about": name}}, headers=header)
    gateway.api("PUT", f"/api/users/{name}/credentials/shop", {"value": f"credential-of-{name}"})
    gateway.api("PUT", f"/api/users/{name}/credentials/old", {"value": "an-old-credential"})
    gateway.api("DELETE", f"/api/users/{name}/credentials/old")
    gateway.call_tool("look_up", {"text": f"directly for {name}"}, headers=as_user(name, **{"idempotency-key": "d"}))
    first = create(model="agent", input=f"look_up first for {name}", extra_headers=header)
    second = create(model="agent", input=f"second for {name}", previous_response_id=first.id, safety_identifier=name)
    create(model="agent", input=f"look_up unstored for {name}", store=False, user=name)
    response, approval = wait_for_approval(gateway, name)
    gateway.using(ADMIN).api("POST", f"/api/approvals/{approval['id']}", {"approve": True, "reason": f"For {name}"})
    runs.ended(gateway, response)
    wait_for_approval(gateway, name)
    return second.id


def test_nothing_is_left_of_an_erased_user_and_others_lose_nothing(start, site, broken_receiver):
    gateway = start(webhooks=[{"url": broken_receiver, "secret": "a-webhook-secret"}])
    admin = gateway.using(ADMIN)
    hers = use_everything(gateway, ANN)
    his = use_everything(gateway, BOB)
    gateway.using(KEYS[2]["key"]).chat("Of another key", session="s", user=BOB)
    for name in (ANN, BOB):  # the refunds have emptied the cache
        gateway.call_tool("look_up", {"text": f"directly for {name}"}, headers=as_user(name))
    assert listed(gateway) == listed(admin, key="web") == [ANN, BOB]
    assert len(gateway.api("GET", "/api/sessions", params={"user": ANN})["sessions"]) == 9
    assert site.traces(ANN)
    spent = admin.api("GET", "/api/usage?group_by=user&key=web")["rows"]
    his_export = exported(gateway, BOB)

    pseudonym = erase(gateway, ANN)["pseudonym"]

    assert site.traces(ANN) == []
    assert listed(gateway) == [BOB]
    assert gateway.http.get(f"/v1/responses/{hers}").status_code == 404
    assert gateway.api("GET", f"/api/users/{ANN}/credentials") == {"credentials": []}
    assert [each["user"] for each in admin.approvals()] == [BOB]
    now = {row["user"]: row for row in admin.api("GET", "/api/usage?group_by=user&key=web")["rows"]}
    assert now == {BOB: spent[1], pseudonym: spent[0] | {"user": pseudonym}}
    [decision] = admin.api("GET", f"/api/audit?user={pseudonym}&kind=decision")["events"]
    assert (decision["tool_name"], decision["approver"], decision["arguments"]) == ("refund", "ops", None)
    assert exported(gateway, BOB) | {"user.json": ""} == his_export | {"user.json": ""}
    assert gateway.openai.responses.retrieve(his).status == "completed"
    assert gateway.call_tool("look_up", {"text": f"directly for {BOB}"}, headers=as_user(BOB))["metadata"]["cached"]

    assert erase(gateway, ANN)["deleted"]
    erase(admin, BOB, key="web")
    assert listed(admin, key="other") == [BOB]
    erase(admin, BOB, key="other")
    admin.api("GET", "/api/usage")
    assert site.traces(ANN) == site.traces(BOB) == []
    assert gateway.post_chat(gateway={"session_id": f"own-of-{ANN}"}).status_code == 410


@only_sqlite
def test_an_export_has_all_of_one_user_and_no_secret(start):
    gateway = start()
    use_everything(gateway, ANN)
    gateway.chat(f"look_up for {BOB}", model="agent", session="his", user=BOB)
    gateway.chat(f"Mine is credential-of-{ANN}, not {ADMIN}", session="careless", user=ANN)

    files = exported(gateway, ANN)

    assert json.loads(files["user.json"])["credentials"] == ["shop"]
    assert files["files/note.txt"] == f"file_write without a session for {ANN}"
    assert files[f"sessions/files-of-{ANN}/files/{ANN}.txt"] == f"By {ANN}"
    assert f"Found look_up for {ANN}" in files[f"sessions/chat-of-{ANN}/session.jsonl"]
    assert f"relayed for {ANN}" in files["ledger/requests.jsonl"]
    assert f"refund for {ANN}" in files["ledger/audit.jsonl"]
    assert any(f"second for {ANN}" in text for name, text in files.items() if name.endswith("responses.jsonl"))
    header = json.loads(files[f"sessions/own-of-{ANN}/session.jsonl"].splitlines()[0])["session"]
    assert (header["token_hash"], header["context"]) == (None, None)
    sessions = "".join(text for name, text in files.items() if name != "ledger/requests.jsonl")
    assert f"credential-of-{ANN}" not in "".join(files.values())
    assert [secret for secret in (ADMIN, BOB) if secret in sessions] == []


@only_sqlite
def test_a_user_who_comes_back_begins_afresh(start, model):
    gateway = start()
    gateway.chat("Before", session="s", user=ANN)
    erase(gateway, ANN)

    gateway.chat("After", session="s", user=ANN)

    assert model.last.texts == ["After"]
    assert listed(gateway) == [ANN]
    assert len(gateway.using(ADMIN).api("GET", f"/api/requests?user={ANN}")["requests"]) == 1


@only_sqlite
def test_a_shared_session_loses_only_that_users_part(start, site, model):
    gateway = start()
    create = gateway.openai.responses.create
    gateway.chat(f"One from {BOB}", session="room", user=BOB, model="agent")
    gateway.chat(f"file_write from {ANN}", session="room", user=ANN, model="agent")
    gateway.api("PUT", "/api/sessions/room/files/his.txt", content="His", headers=as_user(BOB))
    gateway.api("PUT", "/api/sessions/room/files/hers.txt", content=ANN, headers=as_user(ANN))
    gateway.call_tool(
        "look_up", {"text": ANN * 10_000}, session="room", headers=as_user(ANN, **{"idempotency-key": "k"})
    )
    create(model="agent", input=f"Stored from {ANN}", conversation="room", user=ANN)
    his = create(model="agent", input=f"Two from {BOB}", conversation="room", user=BOB)
    create(model="agent", input=f"refund from {ANN}", conversation="room", user=ANN, background=True)
    eventually(gateway.using(ADMIN).approvals)
    assert BOB not in "".join(text for name, text in exported(gateway, ANN).items() if name.startswith("sessions"))

    erase(gateway, ANN)

    assert site.traces(ANN) == []
    assert [each["path"] for each in gateway.api("GET", "/api/sessions/room/files")["files"]] == ["his.txt"]
    assert gateway.openai.responses.retrieve(his.id).status == "completed"
    gateway.chat("Three", session="room", user=BOB, model="agent")
    asked = [each["content"] for each in model.last["messages"] if each["role"] == "user"]
    assert asked == [f"One from {BOB}", f"Two from {BOB}", "Three"]
    copy = gateway.http.get("/api/sessions/room/export").content
    assert gateway.using(ADMIN).api("POST", "/api/session-imports", content=copy) == {"imported": ["room"]}


@only_sqlite
@pytest.mark.parametrize("erased", [ANN, BOB])
def test_each_call_keeps_its_one_result_where_another_user_gave_that(start, model, erased):
    gateway = start()
    fields = {"session": "room", "model": "agent", "tools": [function("locate")]}
    gateway.chat("Hello", user="cyril", **fields)
    model.will(call("locate") + call("locate"))
    calls = gateway.chat(f"Asked by {ANN}", user=ANN, **fields).calls
    gateway.chat([result(each["id"], f"From {BOB}") for each in calls], user=BOB, **fields)
    gateway.chat("Thanks", user="cyril", **fields)

    erase(gateway, erased)

    assert gateway.chat("Again", user="cyril", **fields).text == "You said: Again"
    assert model.last.roles.count("tool") == {ANN: 0, BOB: 2}[erased]


@only_sqlite
def test_an_imported_session_still_knows_whose_part_is_whose(start, site, model):
    gateway = start()
    gateway.chat(f"One from {BOB}", session="room", user=BOB, model="agent")
    gateway.chat(f"look_up from {ANN}", session="room", user=ANN, model="agent")
    gateway.chat("From nobody", session="room", model="agent")
    copy = gateway.http.get("/api/sessions/room/export").content
    gateway.api("DELETE", "/api/sessions/room")
    damaged = copy.replace(f'"writes":[["{BOB}"'.encode(), b'"writes":[["stranger"')
    assert "writes names a user or an entry" in gateway.http.post("/api/session-imports", content=damaged).text
    gateway.api("POST", "/api/session-imports", content=copy)

    assert f"look_up from {ANN}" in exported(gateway, ANN)["sessions/room/entries.jsonl"]
    erase(gateway, ANN)

    assert site.traces(ANN) == []
    gateway.chat("Two", session="room", user=BOB, model="agent")
    asked = [each["content"] for each in model.last["messages"] if each["role"] == "user"]
    assert asked == [f"One from {BOB}", "From nobody", "Two"]


@only_sqlite
def test_the_ledger_tells_whose_part_is_whose_in_an_earlier_export_however_often_it_moves(start, site, model):
    gateway = start()
    gateway.chat(f"One from {BOB}", session="room", user=BOB, model="agent")
    gateway.chat(f"One from {ANN}", session="room", user=ANN, model="agent")
    header, entries = gateway.http.get("/api/sessions/room/export").text.split("\n", 1)
    record = json.loads(header)["session"]
    del record["users"]
    copy = json.dumps({"format": "toolway-session", "version": 1, "session": record}) + "\n" + entries
    for _ in range(2):
        gateway.api("DELETE", "/api/sessions/room")
        gateway.api("POST", "/api/session-imports", content=copy)
        copy = gateway.http.get("/api/sessions/room/export").text

    erase(gateway, ANN)

    assert site.traces(ANN) == []
    gateway.chat("Two", session="room", user=BOB, model="agent")
    assert [each["content"] for each in model.last["messages"] if each["role"] == "user"] == [f"One from {BOB}", "Two"]


def test_an_admins_change_is_exported_for_the_user_whom_it_concerns_and_for_no_namesake(start):
    gateway = start()
    admin = gateway.using(ADMIN)
    gateway.chat("Hi", session="hers", user=ANN, model="agent")
    admin.chat("Hi", user=ANN)
    admin.api("DELETE", "/api/sessions/hers", params={"key": "web"})

    assert "/api/sessions/hers" not in "".join(exported(admin, ANN).values())
    assert "/api/sessions/hers" in exported(gateway, ANN)["ledger/audit.jsonl"]


@pytest.mark.parametrize("kind", ["sqlite", "redis", "redis with a disk each"])
def test_work_under_way_on_another_replica_ends_and_writes_nothing_back(start, site, model, kind):
    released = threading.Event()
    began = []

    @tool
    async def slow(text: str, ctx: ToolContext) -> str:
        """It cannot be stopped."""
        began.append(text)
        await asyncio.to_thread(released.wait)
        ctx.workspace.mkdir(parents=True, exist_ok=True)
        (ctx.workspace / "late.txt").write_text(text)
        began.remove(text)
        return text

    first = start()
    second = start(slow, data_dir=site.folder / "second" if "each" in kind else site.folder)
    second.chat(f"file_write for {ANN}", model="agent", user=ANN)
    model.will(*[say(f"Late for {ANN}").but(until=released)] * 3)
    with ThreadPoolExecutor() as pool:
        try:
            stopped = [
                pool.submit(second.post_chat, ANN, user=ANN, model="agent", gateway={"session_id": "s"}),
                pool.submit(second.http.post, "/v1/responses", json={"model": "agent", "input": ANN, "user": ANN}),
            ]
            background = second.openai.responses.create(model="agent", input=ANN, user=ANN, background=True)
            eventually(lambda: len(model.requests) == 5)
            stopped.append(pool.submit(second.post_chat, f"refund {ANN}", user=ANN, model="agent"))
            late = pool.submit(
                second.post_chat, f"slow {ANN}", model="agent", headers=as_user(ANN, **{"idempotency-key": "k"})
            )
            eventually(lambda: began and first.using(ADMIN).approvals())

            erase(first, ANN)

            assert [each.result(30).json()["error"]["code"] for each in stopped] == ["user_erased"] * 3
            assert first.using(ADMIN).approvals() == []
        finally:
            released.set()
        assert late.result().status_code >= 400
    assert second.http.get(f"/v1/responses/{background.id}").status_code == 404
    eventually(lambda: not (len(second.kit.gate) or site.traces(ANN)), 8)
    second.stop()
    first.stop()
    assert site.traces(ANN) == []
    assert len(model.requests) == 7


@only_sqlite
def test_an_erasure_is_finished_after_a_kill(spawn, start, site):
    victim = spawn(**site.settings)
    victim.chat(f"file_write for {ANN}", model="agent", session="s", user=ANN)
    victim.using(ADMIN).api("GET", "/api/usage")
    ledger = sqlite3.connect(site.folder / "ledger.db", isolation_level=None)
    ledger.execute("BEGIN IMMEDIATE")  # the erasure gets no further than this
    with ThreadPoolExecutor() as pool:
        pool.submit(victim.http.delete, f"/api/users/{ANN}")
        eventually(lambda: not any(site.folder.rglob("note.txt")))
        victim.kill()
    ledger.close()
    assert site.traces(ANN)

    start()

    eventually(lambda: not site.traces(ANN), 20)


@only_sqlite
def test_rows_that_were_set_aside_are_erased_once_the_ledger_is_back(start, site):
    obstacle = site.folder / "ledger.db"
    obstacle.mkdir(parents=True)
    gateway = start()
    gateway.chat(f"file_write for {ANN}", model="agent", session="s", user=ANN)

    refusal = gateway.http.delete(f"/api/users/{ANN}")

    assert refusal.status_code == 503
    assert "will be finished" in refusal.text
    assert gateway.http.get("/api/sessions/s").status_code == 404
    obstacle.rmdir()
    eventually(lambda: not site.traces(ANN), 30)
    assert gateway.using(ADMIN).api("GET", "/api/usage")["rows"][0]["requests"] == 1


@only_sqlite
def test_the_trail_names_both_people_and_forgets_either(start, site, issuer):
    roles = {"staff": STAFF, "finance": {"groups": ["finance"], "approver": ["refund"]}}
    app = {"name": "app", "key": "app-secret-for-tests", "identity_users": True}
    gateway = start(identity=issuer.settings, roles=roles, keys=[*KEYS, app])
    admin = gateway.using(ADMIN)
    ann = gateway.using(issuer.token(ANN, []))
    bob = gateway.using(issuer.token(BOB, ["finance"]))
    bob.chat("Hello", session="s")
    gateway.using(app["key"]).chat(f"Through the app, {BOB}", session="s", user=BOB)
    response, approval = wait_for_approval(ann, ANN)
    bob.api("POST", f"/api/approvals/{approval['id']}", {"approve": True, "reason": "Fine"})
    runs.ended(ann, response)

    def trail(**filters):
        events = admin.api("GET", "/api/audit", params={"tool": "refund"} | filters)["events"]
        return [(each["user"], each["approver"], each["arguments"]) for each in events]

    arguments = {"text": f"refund for {ANN}"}
    assert trail(user=ANN, approver=BOB) == [(ANN, BOB, arguments)] * 2
    assert trail(approver=ANN) == []
    assert len(Page(admin, "/audit", approver=BOB).texts("tbody tr")) == 2
    rows = admin.api("GET", "/api/usage?group_by=role,agent&key=identity")["rows"]
    assert [(row["role"], row["agent"], row["requests"]) for row in rows] == [
        ("finance,staff", None, 1),
        ("staff", "agent", 1),
    ]
    assert "finance,staff" in Page(admin, "/spend", by="role").texts("#spenders .name")
    assert Page(admin, "/users", key="identity", q="bo").texts("tbody .name") == [BOB]
    assert bob.http.delete(f"/api/users/{BOB}").status_code == 403
    assert listed(ann) == [ANN]
    assert listed(admin, key="identity") == [ANN, BOB]
    assert ann.http.delete(f"/api/users/{BOB}").status_code == 403
    assert ann.http.get(f"/api/users/{BOB}/export").status_code == 403
    assert gateway.http.delete(f"/api/users/{BOB}?key=identity").status_code == 403

    pseudonym = erase(admin, BOB, key="identity")["pseudonym"]

    assert trail() == [(ANN, pseudonym, arguments)] * 2
    assert [each for each in site.traces(BOB) if "ledger" in each[0]] == []  # her run has his decision
    erase(ann, ANN)
    ann.using(ADMIN).api("GET", "/api/usage")
    assert site.traces(ANN) == site.traces(BOB) == []


@only_sqlite
def test_odd_names_are_listed_in_pages_and_erased(start):
    gateway = start()
    names = sorted(["a/b", "a%2Fb", "ann smith", "李", "x" * 180])
    for number, name in enumerate(names):
        gateway.chat("Hi", user=name, session=f"s{number}" if number % 2 else None)

    first = gateway.api("GET", "/api/users?limit=3")
    assert [each["user"] for each in first["users"]] + listed(gateway, after=first["next"]) == names
    erase(gateway, "a%2Fb")
    assert listed(gateway) == [name for name in names if name != "a/b"]
    assert gateway.http.delete("/api/users/%FF").status_code == 400
    assert gateway.http.delete("/api/users/ann?ky=web").status_code == 400


@only_sqlite
def test_the_command_lists_exports_and_erases_beside_a_server(start, site, tmp_path):
    gateway = start()
    gateway.chat(f"look_up for {ANN}", model="agent", session="s", user=ANN)
    wait_for_approval(gateway, ANN)

    assert toolway("users", "list", cwd=tmp_path).stdout == f"web\t{ANN}\n"
    assert toolway("users", "export", ANN, "ann.zip", cwd=tmp_path).returncode == 0
    assert "sessions/s/session.jsonl" in zipfile.ZipFile(tmp_path / "ann.zip").namelist()
    assert "The ledger now calls them erased-" in toolway("users", "erase", ANN, cwd=tmp_path).stdout

    assert site.traces(ANN) == []
    eventually(lambda: gateway.using(ADMIN).api("GET", "/api/cache")["size"] == 0, 10)


@only_sqlite
def test_a_provider_stored_response_goes_too(start, site, new_model):
    provider = new_model(api="responses")
    provider.checks_other_apis = False
    provider.always(say(f"Hello, {ANN}"))
    gateway = start(upstreams=[{"base_url": provider.url, "apis": ["responses"], "default_model": "test-model"}])
    response = gateway.openai.responses.create(model="test-model", input=f"I am {ANN}", user=ANN)
    assert any(f"I am {ANN}" in text for name, text in exported(gateway, ANN).items() if "responses" in name)
    assert gateway.api("GET", "/api/sessions", params={"user": ANN})["sessions"] == []

    erase(gateway, ANN)

    assert site.traces(ANN) == []
    assert gateway.http.get(f"/v1/responses/{response.id}").status_code == 404


@only_sqlite
def test_a_key_that_names_the_issuers_people_erases_what_it_stored_of_them(start, site, issuer):
    app = {"name": "app", "key": "app-secret-for-tests", "identity_users": True}
    gateway = start(identity=issuer.settings, roles={"staff": STAFF}, keys=[app, *KEYS])
    bob = gateway.using(issuer.token(BOB))
    bob.chat("My own", session="s")
    for name in (ANN, BOB):
        gateway.api("PUT", f"/api/users/{name}/credentials/shop", {"value": "a-long-credential"})

        erase(gateway, name)

    assert site.traces(ANN) == []
    assert bob.api("GET", f"/api/users/{BOB}/credentials") == {"credentials": []}
    assert bob.entries("s")


@only_sqlite
def test_a_question_to_the_user_goes_with_them(start, site):
    gateway = start(tools={"look_up": {"confirm": True}})
    asked = gateway.chat(f"look_up for {ANN}", model="agent", user=ANN)
    assert asked.gateway["stop_reason"] == "confirmation"
    gateway.openai.responses.create(model="agent", input=f"look_up again for {ANN}", user=ANN)

    erase(gateway, ANN)

    assert site.traces(ANN) == []


@pytest.mark.parametrize("kind", ["redis with a disk each"])
def test_a_replica_that_was_down_erases_its_own_disk(start, site):
    away = start(data_dir=site.folder / "away")
    away.chat(f"file_write for {ANN}", model="agent", user=ANN)
    away.stop()
    erase(start(), ANN)
    assert site.traces(ANN)

    start(data_dir=site.folder / "away")

    eventually(lambda: not site.traces(ANN), 20)


@only_sqlite
@pytest.mark.parametrize("beginning", ["x" * 200, "twk_" + "x" * 30], ids=["cut", "masked"])
def test_names_that_the_ledger_changes_stay_apart(start, beginning):
    gateway = start()
    gateway.chat("Hi", user=f"{beginning}1", model="first-model")
    gateway.chat("Hi", user=f"{beginning}2", model="second-model")

    erase(gateway, f"{beginning}1")

    rows = exported(gateway, f"{beginning}2")["ledger/requests.jsonl"]
    assert ("first-model" in rows, "second-model" in rows, len(listed(gateway))) == (False, True, 1)
